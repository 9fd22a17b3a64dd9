//! The connections that the kernel translates, as for containers, by its connection tracking.

use std::net::SocketAddr;

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use usnet_packet::protocol::{TCP, UDP};

use super::{exchange, open_socket};
use crate::Result;
use crate::error::Context;

const ENTRY_COUNT: &str = "/proc/sys/net/netfilter/nf_conntrack_count";
/// Connection tracking's states of a TCP connection that is over: `TIME_WAIT` and `CLOSE`.
const ENDED: [u8; 2] = [7, 8];

/// A TCP or UDP connection whose addresses the kernel rewrites. No socket of this namespace need
/// have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Translation {
    /// The IP protocol number.
    pub protocol: u8,
    /// The source and destination of the packets from whoever began it, as they reach the kernel.
    pub original: [SocketAddr; 2],
    /// The same for the packets from the other end.
    pub reply: [SocketAddr; 2],
}

/// Every live connection of this network namespace that is masqueraded or redirected.
pub fn translations() -> Result<Vec<Translation>> {
    // Asking would load the modules on a host that has no use for them.
    if !std::fs::read_to_string(ENTRY_COUNT).is_ok_and(|count| count.trim() != "0") {
        return Ok(Vec::new());
    }
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let request = NetfilterMessage::new(header, ConntrackMessage::Get(Vec::new()));
    let mut translations = Vec::new();
    exchange(
        &open_socket(NETLINK_NETFILTER)?,
        1,
        request,
        NLM_F_DUMP,
        |reply| {
            if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) = reply.inner {
                translations.extend(Translation::of(&entry));
            }
        },
    )
    .doing(
        "list the kernel's translated connections, which the nf_conntrack_netlink module does",
    )?;
    Ok(translations)
}

impl Translation {
    fn of(entry: &[ConntrackAttribute]) -> Option<Self> {
        let (mut original, mut reply) = (None, None);
        for attribute in entry {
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
        let is_translated = original != [reply[1], reply[0]];
        (is_translated && matches!(protocol, TCP | UDP)).then_some(Self {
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
    let (mut protocol, mut addresses, mut ports) = (None, [None; 2], [None; 2]);
    for part in tuple {
        match part {
            Tuple::Ip(fields) => fields.iter().for_each(|field| match field {
                IPTuple::SourceAddress(address) => addresses[0] = Some(*address),
                IPTuple::DestinationAddress(address) => addresses[1] = Some(*address),
                _ => {}
            }),
            Tuple::Proto(fields) => fields.iter().for_each(|field| match field {
                ProtoTuple::Protocol(number) => protocol = Some(u8::from(*number)),
                ProtoTuple::SourcePort(port) => ports[0] = Some(*port),
                ProtoTuple::DestinationPort(port) => ports[1] = Some(*port),
                _ => {}
            }),
            _ => {}
        }
    }
    let end = |index: usize| Some(SocketAddr::new(addresses[index]?, ports[index]?));
    Some((protocol?, [end(0)?, end(1)?]))
}
