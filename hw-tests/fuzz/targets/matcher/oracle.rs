//! Who may get and send what, judged by another parser and with no regard to time.

use std::net::IpAddr;

use smoltcp::wire::{Ipv4Packet, Ipv6Packet, TcpPacket, UdpPacket};
use usnet_fuzz::{MAC, Pick};
use usnet_matcher::{Local, Rule, StackId};
use usnet_packet::protocol::{FRAGMENT, HOP_BY_HOP, ICMP, ICMPV6, IGMP, TCP, UDP};
use usnet_packet::{Checksum, Layout, Offload};

use crate::frames::address;

/// The kernel's open ports.
pub const EXPOSED: [(u8, u16); 2] = [(TCP, 22), (UDP, 123)];

/// What has been granted or asked for so far.
#[derive(Default)]
pub struct Oracle {
    pub rules: Vec<(StackId, Rule)>,
    pub addresses: Vec<(StackId, IpAddr)>,
    pub banned: Option<IpAddr>,
    /// What the kernel has sent: protocol, source, destination, and the first four bytes.
    requests: Vec<(u8, IpAddr, IpAddr, Vec<u8>)>,
}

struct Packet<'a> {
    protocol: u8,
    from: IpAddr,
    to: IpAddr,
    hop_limit: u8,
    is_plain: bool,
    is_fragment: bool,
    data: &'a [u8],
}

impl<'a> Packet<'a> {
    /// None for ARP. Anything else that the matcher has passed must be IP.
    fn parse(frame: &'a [u8]) -> Option<Self> {
        match frame[12..14] {
            [0x08, 0x06] => None,
            [0x08, 0x00] => {
                let ip = Ipv4Packet::new_checked(&frame[14..]).unwrap();
                Some(Self {
                    protocol: ip.next_header().into(),
                    from: ip.src_addr().into(),
                    to: ip.dst_addr().into(),
                    hop_limit: ip.hop_limit(),
                    is_plain: ip.header_len() == 20 && ip.verify_checksum(),
                    is_fragment: ip.more_frags() || ip.frag_offset() != 0,
                    data: ip.payload(),
                })
            }
            [0x86, 0xdd] => {
                let ip = Ipv6Packet::new_checked(&frame[14..]).unwrap();
                Some(Self {
                    protocol: ip.next_header().into(),
                    from: ip.src_addr().into(),
                    to: ip.dst_addr().into(),
                    hop_limit: ip.hop_limit(),
                    is_plain: true,
                    is_fragment: u8::from(ip.next_header()) == FRAGMENT,
                    data: ip.payload(),
                })
            }
            _ => panic!("neither IP nor ARP: {frame:02x?}"),
        }
    }

    fn port(&self, at: usize) -> u16 {
        u16::from_be_bytes([self.data[at], self.data[at + 1]])
    }

    fn is_intact(&self) -> bool {
        let (from, to) = (self.from.into(), self.to.into());
        match self.protocol {
            TCP => {
                TcpPacket::new_checked(self.data).is_ok_and(|tcp| tcp.verify_checksum(&from, &to))
            }
            _ => UdpPacket::new_checked(self.data).is_ok_and(|udp| udp.verify_checksum(&from, &to)),
        }
    }
}

impl Oracle {
    pub fn kernel_sends(&mut self, frame: &[u8]) {
        if let Ok(layout) = Layout::parse(frame, frame.len()) {
            let start = frame[layout.transport_offset()..]
                .iter()
                .take(4)
                .copied()
                .collect();
            self.requests.push((
                layout.protocol(),
                layout.source(frame),
                layout.destination(frame),
                start,
            ));
        }
    }

    /// Whether `frame` is TCP or UDP from the banned peer, and no DHCP.
    pub fn is_banned(&self, frame: &[u8]) -> bool {
        Packet::parse(frame).is_some_and(|packet| {
            let is_udp = packet.protocol == UDP && ![67, 68, 546].contains(&packet.port(2));
            Some(packet.from) == self.banned && (packet.protocol == TCP || is_udp)
        })
    }

    /// Whether `to` may get `frame`, which somebody else has caused.
    pub fn may_get(&self, to: StackId, frame: &[u8], offload: Offload) -> bool {
        let Some(packet) = Packet::parse(frame) else {
            return frame.len() == 42;
        };
        if to == StackId::KERNEL {
            return !packet.is_fragment && self.kernel_may_get(&packet, offload);
        }
        let has_ports = matches!(packet.protocol, TCP | UDP);
        !packet.is_fragment && (!has_ports || self.holds(to, packet.protocol, packet.port(2), None))
    }

    fn kernel_may_get(&self, packet: &Packet<'_>, offload: Offload) -> bool {
        let asked = |protocol, to: Option<IpAddr>, start: &[u8]| {
            self.requests.iter().any(|request| {
                (request.0, request.1) == (protocol, packet.to)
                    && to.is_none_or(|to| to == request.2)
                    && request.3.starts_with(start)
            })
        };
        let is_about_its_own = |protocol: u8, quoted: &[u8]| match (protocol, quoted) {
            (UDP, [0, 123, ..]) => true,
            (TCP | UDP, _) => asked(protocol, None, &quoted[..4]),
            _ => asked(protocol, None, &[]),
        };
        let data = packet.data;
        match (packet.from.is_ipv4(), packet.protocol, data) {
            (true, IGMP, [0x11, ..])
            | (false, HOP_BY_HOP, [ICMPV6, 0, _, _, _, _, _, _, 130, ..]) => packet.hop_limit == 1,
            _ if !packet.is_plain => false,
            (_, protocol @ (TCP | UDP), _) => {
                let is_lease = protocol == UDP
                    && matches!(packet.port(2), 68 | 546)
                    && self
                        .requests
                        .iter()
                        .any(|request| request.3.starts_with(&data[2..4]));
                let is_reply = asked(
                    protocol,
                    Some(packet.from),
                    &[&data[2..4], &data[..2]].concat(),
                );
                (is_reply || is_lease || EXPOSED.contains(&(protocol, packet.port(2))))
                    && (offload.checksum == Checksum::Pending || packet.is_intact())
            }
            (true, ICMP, [0, ..]) => asked(ICMP, Some(packet.from), &[8]),
            (false, ICMPV6, [129, ..]) => asked(ICMPV6, Some(packet.from), &[128]),
            (true, ICMP, [3 | 11 | 12, ..]) => {
                data.len() == 36 && is_about_its_own(data[17], &data[28..])
            }
            (false, ICMPV6, [1..=4, ..]) => {
                data.len() == 56 && is_about_its_own(data[14], &data[48..])
            }
            (false, ICMPV6, [134..=136, ..]) => packet.hop_limit == 255,
            _ => false,
        }
    }

    /// Whether a service may put `frame` on the wire.
    pub fn may_send(&self, from: StackId, frame: &[u8]) -> bool {
        let may_use = |ip: IpAddr| {
            ip == address(ip.is_ipv6(), Pick(0)) || self.addresses.contains(&(from, ip))
        };
        let Some(packet) = Packet::parse(frame) else {
            let sender = IpAddr::from(<[u8; 4]>::try_from(&frame[28..32]).unwrap());
            return frame[22..28] == MAC && (sender.is_unspecified() || may_use(sender));
        };
        match packet.protocol {
            TCP | UDP if !packet.is_fragment => {
                let is_a_request_for_a_lease = packet.from.is_unspecified() && packet.port(0) == 68;
                is_a_request_for_a_lease
                    || may_use(packet.from)
                        && self.holds(from, packet.protocol, packet.port(0), Some(packet.from))
            }
            ICMPV6 if packet.from.is_unspecified() => matches!(packet.data, [133 | 135, ..]),
            _ => may_use(packet.from),
        }
    }

    fn holds(&self, stack: StackId, protocol: u8, port: u16, on: Option<IpAddr>) -> bool {
        self.rules.iter().any(|(owner, rule)| {
            let is_elsewhere = matches!((rule.local, on), (Local::Address(own), Some(on)) if own != on && rule.port.is_none());
            (*owner, rule.protocol) == (stack, protocol) && rule.port.is_none_or(|claimed| claimed == port) && !is_elsewhere
        })
    }
}
