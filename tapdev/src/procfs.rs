//! The kernel's own sockets, from `/proc`.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use crate::Result;
use crate::error::Context;

/// A TCP, UDP or ping socket of the kernel's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelSocket {
    /// The IP protocol number.
    pub protocol: u8,
    /// The bound address, with IPv4-mapped addresses as IPv4. A ping socket's port is its identifier.
    pub local: SocketAddr,
    /// The peer, if connected.
    pub remote: Option<SocketAddr>,
    /// How far the connection has come.
    pub state: SocketState,
    /// The user who made the socket.
    pub uid: u32,
    /// The socket's inode, or 0 if no process holds it.
    pub inode: u64,
}

/// The state of a [`KernelSocket`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketState {
    /// Waiting for TCP connections.
    Listening,
    /// In the TCP handshake.
    Connecting,
    /// Connected.
    Established,
    /// One side has sent its FIN, or both have and one is unacknowledged.
    Closing,
    /// Closed, and waiting for stray segments.
    TimeWait,
    /// Bound, with no peer.
    Unconnected,
}

/// Every TCP, UDP and ping socket in this network namespace.
pub fn kernel_sockets() -> Result<Vec<KernelSocket>> {
    let tables = [
        ("tcp", 6),
        ("tcp6", 6),
        ("udp", 17),
        ("udp6", 17),
        ("icmp", 1),
        ("icmp6", 58),
    ];
    let mut sockets = Vec::new();
    for (table, protocol) in tables {
        for_each_line(table, |line| sockets.extend(parse_socket(protocol, line)))?;
    }
    Ok(sockets)
}

fn for_each_line(table: &str, mut visit: impl FnMut(&str)) -> Result<()> {
    let path = format!("/proc/thread-self/net/{table}");
    let file = match File::open(&path) {
        // A kernel without IPv6 has no tables for it.
        Err(error) if error.kind() == io::ErrorKind::NotFound && table.ends_with('6') => {
            return Ok(());
        }
        result => result.doing(format_args!("read {path}"))?,
    };
    for line in BufReader::new(file).split(b'\n') {
        visit(&String::from_utf8_lossy(
            &line.doing(format_args!("read {path}"))?,
        ));
    }
    Ok(())
}

fn parse_socket(protocol: u8, line: &str) -> Option<KernelSocket> {
    let mut fields = line.split_whitespace();
    let local = parse_endpoint(fields.nth(1)?)?;
    let remote = parse_endpoint(fields.next()?)?;
    Some(KernelSocket {
        protocol,
        local,
        remote: (!remote.ip().is_unspecified()).then_some(remote),
        state: match fields.next()? {
            "01" => SocketState::Established,
            "02" | "03" | "0C" => SocketState::Connecting,
            "06" => SocketState::TimeWait,
            "07" => SocketState::Unconnected,
            "0A" => SocketState::Listening,
            _ => SocketState::Closing,
        },
        uid: fields.nth(3)?.parse().ok()?,
        inode: fields.nth(1)?.parse().ok()?,
    })
}

fn parse_endpoint(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    Some((parse_ip(ip)?, u16::from_str_radix(port, 16).ok()?).into())
}

/// Linux prints an address as 32-bit words in the machine's byte order.
fn parse_ip(text: &str) -> Option<IpAddr> {
    let word = |at: usize| {
        let digits = text.get(at * 8..at * 8 + 8)?;
        u32::from_str_radix(digits, 16).ok().map(u32::to_ne_bytes)
    };
    if text.len() == 8 {
        return word(0).map(IpAddr::from);
    }
    let words = [word(0)?, word(1)?, word(2)?, word(3)?];
    let octets: [u8; 16] = words.as_flattened().try_into().ok()?;
    Some(IpAddr::from(octets).to_canonical())
}
