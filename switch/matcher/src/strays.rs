//! Packets that found no flow, but may be replies that have overtaken the news of one.
//!
//! When the kernel's request leaves by another interface, the switch hears of it from the control
//! thread, which a near peer can beat. Asking the kernel about each such packet would let any
//! stranger cause a system call. So the packet is dropped as usual, and a copy is kept for a moment.

use std::collections::VecDeque;
use std::time::Duration;

use usnet_packet::icmp::Kind;
use usnet_packet::protocol::TCP;
use usnet_packet::tcp::{ACK, RST, SYN};
use usnet_packet::{ETHERNET_LEN, Offload};

use crate::address::Tuple;
use crate::forwarding::tracked_tuple;
use crate::packet::{Origin, Packet};
use crate::{LinkId, Matcher};

/// How many copies a worker keeps. The newest push the oldest out.
const MAX_STRAYS: usize = 64;
/// Longer frames than a card takes are not kept, which bounds the memory.
const MAX_LEN: usize = ETHERNET_LEN + 9000;
/// After this long, the kernel has asked again or given up.
const MAX_AGE: Duration = Duration::from_secs(3);

pub(crate) type Strays = VecDeque<Stray>;

pub(crate) struct Stray {
    tuple: Tuple,
    link: LinkId,
    frame: Vec<u8>,
    offload: Offload,
    arrived: Duration,
}

impl Matcher {
    /// Keeps a copy of a unicast packet that nobody has, if it can be the first reply of a flow.
    pub(crate) fn keep_stray(&mut self, packet: &Packet<'_>) {
        let (bytes, flags) = (packet.frame.bytes(), packet.frame.tcp_flags());
        let can_be_first_reply = match packet.kind {
            Kind::NotIcmp if packet.frame.is(TCP) => flags.any(ACK) && flags.any(SYN | RST),
            kind => matches!(kind, Kind::NotIcmp | Kind::EchoReply(_)),
        };
        if !can_be_first_reply || packet.context.origin != Origin::Wire || bytes.len() > MAX_LEN {
            return;
        }
        let is_full = self.strays.len() == MAX_STRAYS;
        let oldest = is_full.then(|| self.strays.pop_front()).flatten();
        let mut frame = oldest.map(|stray| stray.frame).unwrap_or_default();
        bytes.clone_into(&mut frame);
        self.strays.push_back(Stray {
            tuple: tracked_tuple(packet),
            link: packet.context.link,
            frame,
            offload: packet.offload,
            arrived: packet.context.now,
        });
    }

    /// The frames that this worker has lately dropped, and whose flows the kernel has opened since.
    /// Show them to [`Self::arrive`] again.
    pub fn early_replies(&mut self, now: Duration) -> Vec<(LinkId, Vec<u8>, Offload)> {
        self.journal.catch_up(&mut self.tracker);
        let mut strays = std::mem::take(&mut self.strays);
        strays.retain(|stray| now <= stray.arrived + MAX_AGE);
        let is_awaited = |stray: &Stray| self.is_kernels(&stray.tuple, now);
        let (awaited, others): (Strays, Strays) = strays.into_iter().partition(is_awaited);
        self.strays = others;
        let frames = awaited.into_iter();
        frames.map(|it| (it.link, it.frame, it.offload)).collect()
    }
}
