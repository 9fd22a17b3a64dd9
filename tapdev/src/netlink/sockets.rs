//! The kernel's own sockets, by sock_diag.

use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{
    AF_INET, AF_INET6, TCP_CLOSE, TCP_ESTABLISHED, TCP_LISTEN, TCP_SYN_RECV, TCP_SYN_SENT,
    TCP_TIME_WAIT,
};
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponseHeader, SocketId, StateFlags,
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use usnet_packet::protocol::{TCP, UDP};

use super::{exchange, open_socket};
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

/// Every TCP and UDP socket in this network namespace.
pub fn tcp_and_udp_sockets() -> Result<Vec<KernelSocket>> {
    list(StateFlags::all(), StateFlags::all())
}

/// The sockets that may be waiting for a peer's first word: those that have sent a SYN, and the
/// connected ones of UDP.
pub fn calling_sockets() -> Result<Vec<KernelSocket>> {
    list(StateFlags::SYN_SENT, StateFlags::ESTABLISHED)
}

fn list(tcp: StateFlags, udp: StateFlags) -> Result<Vec<KernelSocket>> {
    let netlink = open_socket(NETLINK_SOCK_DIAG)?;
    let listings = [
        (AF_INET, TCP),
        (AF_INET6, TCP),
        (AF_INET, UDP),
        (AF_INET6, UDP),
    ];
    let mut sockets = Vec::new();
    for (sequence, (family, protocol)) in (1..).zip(listings) {
        let request = SockDiagMessage::InetRequest(InetRequest {
            family,
            protocol,
            extensions: ExtensionFlags::empty(),
            states: if protocol == TCP { &tcp } else { &udp }.clone(),
            // All zeros, which match any socket of either family.
            socket_id: SocketId::new_v4(),
        });
        exchange(&netlink, sequence, request, NLM_F_DUMP, |reply| {
            if let SockDiagMessage::InetResponse(reply) = reply {
                sockets.push(KernelSocket::new(protocol, &reply.header));
            }
        })
        .doing("list the kernel's sockets, which the tcp_diag and udp_diag modules do")?;
    }
    Ok(sockets)
}

impl KernelSocket {
    fn new(protocol: u8, listed: &InetResponseHeader) -> Self {
        let end = |address: IpAddr, port| SocketAddr::new(address.to_canonical(), port);
        let id = &listed.socket_id;
        let remote = end(id.destination_address, id.destination_port);
        Self {
            protocol,
            local: end(id.source_address, id.source_port),
            remote: (!remote.ip().is_unspecified()).then_some(remote),
            state: match listed.state {
                TCP_ESTABLISHED => SocketState::Established,
                TCP_SYN_SENT | TCP_SYN_RECV => SocketState::Connecting,
                TCP_TIME_WAIT => SocketState::TimeWait,
                TCP_CLOSE => SocketState::Unconnected,
                TCP_LISTEN => SocketState::Listening,
                _ => SocketState::Closing,
            },
            uid: listed.uid,
            inode: listed.inode.into(),
        }
    }
}
