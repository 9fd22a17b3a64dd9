//! Hosts behind the client, and SYNs that are forged in their names.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use usnet_hw_tests::{CLIENT_MAC, CLIENT_V4, Host, command, packet};
use usnet_packet::ethernet::{self, Mac};

use crate::method::Program;

pub(crate) const IP: Program = Program {
    name: "ip",
    package: "iproute2",
};

/// The most SYNs that go at once, after a stall.
const BURST: u64 = 64;
/// More than any queue of handshakes holds, so that a SYN is forgotten before it comes again.
const DISTINCT_SYNS: u32 = 1 << 18;

/// The end of an honest client. Each `number` below three million has another.
pub(crate) fn honest_end(number: u32) -> SocketAddr {
    end(128, number)
}

pub(crate) fn is_forged(end: SocketAddr) -> bool {
    matches!(end, SocketAddr::V4(end) if end.ip().octets()[3] >= 192)
}

fn end(first_host: u32, number: u32) -> SocketAddr {
    let (host, port) = (first_host + number % 63, 1024 + number / 63 % 60_000);
    let address = Ipv4Addr::new(192, 0, 2, host.try_into().unwrap());
    (address, port.try_into().unwrap()).into()
}

/// Has `server` reach those hosts through the client.
pub(crate) fn add_route(server: &Host) {
    let line = format!("ip route add 192.0.2.128/25 via {CLIENT_V4}");
    assert!(server.output(&mut command(&line)).status.success());
}

/// SYNs at a steady rate.
pub(crate) struct Flood {
    frames: Vec<Vec<u8>>,
    per_second: u32,
    sent: u64,
}

impl Flood {
    pub(crate) fn new(server: SocketAddr, mac: Mac, per_second: u32) -> Self {
        let header = [&mac[..], &CLIENT_MAC, &ethernet::IPV4.to_be_bytes()].concat();
        let frame = |number| [&header[..], &packet::syn(end(192, number), server)].concat();
        Self {
            frames: (0..DISTINCT_SYNS).map(frame).collect(),
            per_second,
            sent: 0,
        }
    }

    /// The frames whose time has come.
    pub(crate) fn due(&mut self, now: Duration) -> impl Iterator<Item = &[u8]> {
        let due = u64::try_from((now * self.per_second).as_millis() / 1000).unwrap();
        self.sent = self.sent.max(due.saturating_sub(16 * BURST));
        let numbers = self.sent..due.min(self.sent + BURST);
        self.sent = numbers.end;
        numbers.map(|number| &self.frames[usize::try_from(number).unwrap() % self.frames.len()][..])
    }
}
