//! What an ICMP error about one of our packets means.

use std::net::SocketAddr;

use usnet_packet::{IpVersion, icmp};
use usnet_tcp::{Error, IcmpError};

/// An error about one of our packets.
pub(crate) struct Report {
    pub(crate) protocol: u8,
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    /// The start of the packet's TCP or UDP header.
    pub(crate) transport: [u8; 8],
    pub(crate) error: IcmpError,
    /// Whether trying again is pointless. Linux tells UDP sockets of no other errors.
    pub(crate) lasting: bool,
}

/// None if it concerns no socket.
pub(super) fn interpret(message: &icmp::Error) -> Option<Report> {
    let unreachable = |error, lasting| (IcmpError::Unreachable(error), lasting);
    let (error, lasting) = match (message.quoted.version(), message.kind, message.code) {
        (IpVersion::V4, 3, 4) | (IpVersion::V6, 2, _) => {
            let mtu = message.detail;
            (IcmpError::PacketTooBig { mtu }, false)
        }
        (IpVersion::V4, 3, 2 | 3) | (IpVersion::V6, 1, 4) => {
            unreachable(Error::ConnectionRefused, true)
        }
        (IpVersion::V4, 3, 0 | 11) | (IpVersion::V6, 1, 0) => {
            unreachable(Error::NetworkUnreachable, false)
        }
        (IpVersion::V4, 3, 6 | 9) => unreachable(Error::NetworkUnreachable, true),
        (IpVersion::V4, 3, 7 | 10 | 13..=15) => unreachable(Error::HostUnreachable, true),
        (IpVersion::V6, 1, 1 | 5 | 6) => unreachable(Error::PermissionDenied, true),
        (IpVersion::V4, 3 | 11, _) | (IpVersion::V6, 1 | 3, _) => {
            unreachable(Error::HostUnreachable, false)
        }
        _ => return None,
    };
    let [source_port, destination_port] = message.quoted_ports()?;
    Some(Report {
        protocol: message.quoted.protocol,
        local: SocketAddr::new(message.quoted.source, source_port),
        remote: SocketAddr::new(message.quoted.destination, destination_port),
        transport: message.quoted_transport,
        error,
        lasting,
    })
}
