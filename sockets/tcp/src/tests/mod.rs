//! Tests of the whole crate on a virtual clock: against a scripted peer, and against itself.

mod closing;
mod deploys;
mod extensions;
mod hostile;
mod memory;
mod network;
mod opening;
mod outages;
mod peer;
mod simulation;
mod transfer;
mod waiting_acks;

use std::net::IpAddr;
use std::time::Duration;

use smoltcp::wire::{Ipv4Packet, Ipv6Packet};

use crate::segment::{Header, IpFields, Outgoing, Segment};
use crate::{Blocked, Config, Flow, IcmpError, Link, Packet, Tcp};

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn config() -> Config {
    Config::new([7; 16])
}

fn flow(local: &str, remote: &str) -> Flow {
    let (local, remote) = (local.parse().unwrap(), remote.parse().unwrap());
    Flow { local, remote }
}

fn reverse(flow: Flow) -> Flow {
    let (local, remote) = (flow.remote, flow.local);
    Flow { local, remote }
}

/// A segment on the wire. Its flow is as its sender sees it.
#[derive(Clone, Debug)]
struct Wired {
    flow: Flow,
    ip: IpFields,
    header: Header,
    data: Vec<u8>,
    segment_size: u16,
}

impl Wired {
    /// Parses the packet, and checks its IP header on the way.
    fn new(packet: &Packet<'_>) -> Self {
        let bytes = packet.parts().concat();
        let (from, to, ttl, tos, tcp): (IpAddr, IpAddr, _, _, _) = if packet.flow.local.is_ipv4() {
            let ip = Ipv4Packet::new_checked(&bytes[..]).unwrap();
            assert!(ip.verify_checksum() && ip.dont_frag());
            let (from, to) = (ip.src_addr().into(), ip.dst_addr().into());
            (
                from,
                to,
                ip.hop_limit(),
                ip.dscp() << 2 | ip.ecn(),
                ip.payload(),
            )
        } else {
            let ip = Ipv6Packet::new_checked(&bytes[..]).unwrap();
            let (from, to) = (ip.src_addr().into(), ip.dst_addr().into());
            (from, to, ip.hop_limit(), ip.traffic_class(), ip.payload())
        };
        let (flow, segment) = Segment::parse(from, to, tos, tcp).unwrap();
        assert_eq!(reverse(flow), *packet.flow);
        let data = packet.payload.concat();
        assert_eq!(segment.payload, data);
        Self {
            flow: *packet.flow,
            ip: IpFields { ttl, tos },
            header: segment.header,
            data,
            segment_size: packet.offload.segment_size,
        }
    }

    /// The TCP header and data.
    fn bytes(&self) -> Vec<u8> {
        let outgoing = Outgoing::new(&self.flow, self.ip, &self.header, self.data.len());
        let ip_len = usize::from(self.flow.header_len()) - 20;
        [&outgoing.without_data().headers[ip_len..], &self.data].concat()
    }

    /// Tells its sender of an ICMP error about it.
    fn bounce(&self, now: Duration, sender: &mut Tcp<()>, error: IcmpError) {
        let (from, to) = (self.flow.local.ip(), self.flow.remote.ip());
        sender.receive_icmp(now, from, to, &self.bytes()[..8], error);
    }

    fn deliver(&self, now: Duration, to: &mut Tcp<()>) {
        let bytes = self.bytes();
        let Flow { local, remote } = self.flow;
        to.receive_with_tos(now, local.ip(), remote.ip(), self.ip.tos, &bytes);
    }
}

/// A transmit ring that takes `room` more packets.
struct Ring {
    packets: Vec<Wired>,
    room: usize,
    /// What to say of packets for this address.
    obstacle: Option<(IpAddr, Blocked)>,
}

impl Ring {
    fn new(room: usize) -> Self {
        Self {
            packets: Vec::new(),
            room,
            obstacle: None,
        }
    }
}

impl Link<()> for Ring {
    fn send(&mut self, _: Option<&mut ()>, packet: &Packet<'_>) -> Result<(), Blocked> {
        match self.obstacle {
            Some((address, blocked)) if address == packet.flow.remote.ip() => return Err(blocked),
            _ => self.room = self.room.checked_sub(1).ok_or(Blocked::Full)?,
        }
        self.packets.push(Wired::new(packet));
        Ok(())
    }
}
