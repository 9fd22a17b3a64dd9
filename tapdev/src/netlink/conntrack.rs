//! The connections that the kernel's connection tracking has, such as those of containers.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{NLM_F_DUMP, NetlinkMessage, NetlinkPayload, Nla};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::{exchange, open_socket, split};
use crate::Result;
use crate::error::Context;

/// It exists once the module is loaded. Asking by netlink would load that on a host that has no use
/// for it.
const ENTRY_COUNT: &str = "/proc/sys/net/netfilter/nf_conntrack_count";
/// Connection tracking's states of a TCP connection that is over: `TIME_WAIT` and `CLOSE`.
const ENDED: [u8; 2] = [7, 8];
/// `CTA_PROTO_ICMP_ID` and `CTA_PROTO_ICMPV6_ID`.
const PING_IDENTIFIERS: [u16; 2] = [4, 7];
/// `NFNLGRP_CONNTRACK_NEW`.
const NEW_CONNECTIONS: u32 = 1;
/// An announcement takes a few hundred bytes.
const ANNOUNCEMENT_LEN: usize = 4096;

/// A connection that the kernel tracks. No socket of this namespace need have it.
///
/// A ping has its identifier for every port, and a protocol without ports has zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrackedConnection {
    /// The IP protocol number.
    pub protocol: u8,
    /// The source and destination of the packets from whoever began it, as they reach the kernel.
    pub original: [SocketAddr; 2],
    /// The same for the packets from the other end.
    pub reply: [SocketAddr; 2],
}

/// Every live connection that the kernel tracks in this network namespace.
pub fn tracked_connections() -> Result<Vec<TrackedConnection>> {
    if !std::fs::read_to_string(ENTRY_COUNT).is_ok_and(|count| count.trim() != "0") {
        return Ok(Vec::new());
    }
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let request = NetfilterMessage::new(header, ConntrackMessage::Get(Vec::new()));
    let mut connections = Vec::new();
    let socket = open_socket(NETLINK_NETFILTER)?;
    exchange(&socket, 1, request, NLM_F_DUMP, |reply| {
        connections.extend(TrackedConnection::of(reply));
    })
    .doing("list the kernel's tracked connections, which the nf_conntrack_netlink module does")?;
    Ok(connections)
}

/// Becomes readable when the kernel begins to track a connection.
#[derive(Debug)]
pub struct ConnectionWatcher(Socket);

impl ConnectionWatcher {
    /// Starts watching the calling thread's network namespace, if the kernel can track connections.
    pub fn open() -> Result<Option<Self>> {
        if !std::fs::exists(ENTRY_COUNT).unwrap_or(false) {
            return Ok(None);
        }
        let socket = open_socket(NETLINK_NETFILTER)?;
        let joined = socket.add_membership(NEW_CONNECTIONS);
        joined.doing("watch the kernel's connection tracking")?;
        Ok(Some(Self(socket)))
    }

    /// The next connections, or none if no more are waiting. Never blocks, and stops once it has
    /// `limit`. Those that the kernel had no room to announce are missed.
    pub fn take(&mut self, limit: usize) -> Result<Vec<TrackedConnection>> {
        let (mut connections, mut buffer) = (Vec::new(), [0; ANNOUNCEMENT_LEN]);
        while connections.len() < limit {
            let len = match rustix::net::recv(&self.0, &mut buffer, RecvFlags::DONTWAIT) {
                Ok((len, _)) => len,
                Err(Errno::NOBUFS | Errno::INTR) => continue,
                Err(Errno::AGAIN) => break,
                Err(error) => {
                    return Err(io::Error::from(error))
                        .doing("watch the kernel's connection tracking");
                }
            };
            for message in split(&buffer[..len]).flat_map(NetlinkMessage::deserialize) {
                if let NetlinkPayload::InnerMessage(message) = message.payload {
                    connections.extend(TrackedConnection::of(message));
                }
            }
        }
        Ok(connections)
    }
}

impl AsFd for ConnectionWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl TrackedConnection {
    /// Whether the kernel rewrites its addresses or ports, to masquerade or redirect it.
    pub fn is_translated(&self) -> bool {
        self.original != [self.reply[1], self.reply[0]]
    }

    fn of(message: NetfilterMessage) -> Option<Self> {
        let NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) = message.inner else {
            return None;
        };
        let (mut original, mut reply) = (None, None);
        for attribute in &entry {
            match attribute {
                ConntrackAttribute::CtaTupleOrig(tuple) => original = ends(tuple),
                ConntrackAttribute::CtaTupleReply(tuple) => reply = ends(tuple),
                ConntrackAttribute::CtaProtoInfo(info) if info.iter().any(has_ended) => {
                    return None;
                }
                _ => {}
            }
        }
        let ((protocol, original), (_, reply)) = original.zip(reply)?;
        Some(Self {
            protocol,
            original,
            reply,
        })
    }
}

fn has_ended(info: &ProtoInfo) -> bool {
    let is_final =
        |part: &ProtoInfoTCP| matches!(part, ProtoInfoTCP::State(state) if ENDED.contains(state));
    matches!(info, ProtoInfo::TCP(parts) if parts.iter().any(is_final))
}

/// The protocol, and the source and destination.
fn ends(tuple: &[Tuple]) -> Option<(u8, [SocketAddr; 2])> {
    let (mut protocol, mut addresses, mut ports) = (None, [None; 2], [0; 2]);
    for part in tuple {
        match part {
            Tuple::Ip(fields) => fields.iter().for_each(|field| match field {
                IPTuple::SourceAddress(address) => addresses[0] = Some(*address),
                IPTuple::DestinationAddress(address) => addresses[1] = Some(*address),
                _ => {}
            }),
            Tuple::Proto(fields) => fields.iter().for_each(|field| match field {
                ProtoTuple::Protocol(number) => protocol = Some(u8::from(*number)),
                ProtoTuple::SourcePort(port) => ports[0] = *port,
                ProtoTuple::DestinationPort(port) => ports[1] = *port,
                _ if PING_IDENTIFIERS.contains(&field.kind()) && field.value_len() == 2 => {
                    let mut identifier = [0; 2];
                    field.emit_value(&mut identifier);
                    ports = [u16::from_be_bytes(identifier); 2];
                }
                _ => {}
            }),
            _ => {}
        }
    }
    let end = |index: usize| Some(SocketAddr::new(addresses[index]?, ports[index]));
    Some((protocol?, [end(0)?, end(1)?]))
}
