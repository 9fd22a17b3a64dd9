//! The types of the earlier interface.

use std::net::IpAddr;
use std::slice::Chunks;

use usnet_packet::{Layout, Offload};

use crate::packet::Origin;
use crate::{ClosedPorts, DropReason, Quotas, StackId};

/// What is to be done with a frame.
#[deprecated(note = "use `Action`")]
#[derive(Clone, Debug)]
#[must_use]
pub enum Verdict<'a> {
    /// Give it to a stack of this worker.
    Stack {
        /// The stack.
        to: StackId,
        /// Its headers, and its length without padding.
        layout: Layout,
        /// What to tell the stack, in place of what came with the frame.
        offload: Offload,
    },
    /// Put it on the wire, with the offload that it came with. It is TCP or UDP, and fits the MTU
    /// once segmented.
    Wire {
        /// Its headers, and its length without padding.
        layout: Layout,
    },
    /// Pass it whole to another worker, for [`handle_handover`](crate::Matcher::handle_handover).
    Handover {
        /// The stack whose worker is meant.
        to: StackId,
        /// To go with the frame.
        ticket: Ticket,
    },
    /// Anything less common: several receivers, or a frame that the matcher has built.
    Deliver(Delivery<'a>),
    /// Call [`handle_stack`](crate::Matcher::handle_stack) again with the whole frame.
    NeedWhole,
    /// It is a fragment, and has been kept.
    Held,
    /// A service sent it from a port that it has not claimed. Count it as
    /// [`DropReason::UnclaimedPort`], or claim the port for the service and try again.
    Unclaimed {
        /// The IP protocol.
        protocol: u8,
        /// The source address, which is shared or the service's own.
        address: IpAddr,
        /// The source port, if the protocol has ports.
        port: Option<u16>,
    },
    /// Drop it.
    Drop(DropReason),
}

/// Frames for any number of stacks and the wire.
#[deprecated(note = "use `Outbox`")]
#[derive(Clone, Debug)]
pub struct Delivery<'a> {
    /// The frame for `stacks`: the one given, or one built or reassembled.
    pub frame: &'a [u8],
    /// What goes with `frame`.
    pub offload: Offload,
    /// Who gets `frame`. For a stack of another worker, hand it over with `ticket`.
    pub stacks: &'a [StackId],
    /// To go with a frame that is handed over.
    pub ticket: Ticket,
    /// Finished frames for the wire: none, one, or the fragments of one.
    pub wire: Chunks<'a, u8>,
    /// Why the given frame was dropped, if this is the answer that says so.
    pub refused: Option<DropReason>,
}

/// What one worker's matcher tells another's about a frame.
#[deprecated(note = "matchers from `Matcher::for_workers` hand no frames over")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub(super) origin: Origin,
    /// How often the frame has been handed over.
    pub(super) hops: u8,
    /// Whether its receiver is decided, so that it is not matched again.
    pub(super) settled: bool,
}

/// Which worker serves a stack.
#[deprecated(note = "every matcher from `Matcher::for_workers` serves every stack")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The one that owns this matcher.
    Here,
    /// Another.
    Elsewhere,
}

/// The settings of a [`Matcher`](crate::Matcher) that has a registry of its own.
#[deprecated(note = "use a `Registry`")]
#[derive(Clone, Copy)]
pub struct Config {
    /// The card's MAC address, which all stacks share.
    pub mac: [u8; 6],
    /// The longest IP packet that the wire carries.
    pub mtu: u16,
    /// Random bits that key the tables against chosen collisions.
    pub secret: [u64; 4],
    /// Which worker serves the kernel.
    pub kernel: Place,
    /// How closed ports answer.
    pub closed: ClosedPorts,
    /// Bounds on the tables.
    pub quotas: Quotas,
}

impl Config {
    /// The defaults for a single worker.
    pub fn new(mac: [u8; 6], secret: [u64; 4]) -> Self {
        Self {
            mac,
            mtu: 1500,
            secret,
            kernel: Place::Here,
            closed: ClosedPorts::default(),
            quotas: Quotas::default(),
        }
    }
}
