//! What is kept for programs that were written against it. usnetd calls none of it.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use usnet_packet::protocol::{ICMP, ICMPV6};

use crate::error::Context;
use crate::{KernelSocket, Result, SocketState, tcp_and_udp_sockets};

/// Every TCP, UDP and ping socket in this network namespace. Linux lists ping sockets only in `/proc`.
#[deprecated = "use `tcp_and_udp_sockets`, which does not parse /proc"]
pub fn kernel_sockets() -> Result<Vec<KernelSocket>> {
    let mut sockets = tcp_and_udp_sockets()?;
    for (table, protocol) in [("icmp", ICMP), ("icmp6", ICMPV6)] {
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
            _ => SocketState::Unconnected,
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
