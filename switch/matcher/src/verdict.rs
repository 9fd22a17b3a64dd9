//! What is to be done with a frame.

use std::net::IpAddr;
use std::slice::Chunks;

use usnet_packet::{Checksum, Layout, Offload};

use crate::{DropReason, StackId};

/// What is to be done with a frame.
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub(crate) origin: Origin,
    /// How often the frame has been handed over.
    pub(crate) hops: u8,
    /// Whether its receiver is decided, so that it is not matched again.
    pub(crate) settled: bool,
}

/// Where a frame entered the switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Wire,
    Stack(StackId),
}

impl Origin {
    /// A card's word that a checksum is right is taken, but not a stack's.
    #[inline]
    pub(crate) fn trusted_part(self, mut offload: Offload) -> Offload {
        if self != Self::Wire && offload.checksum == Checksum::Verified {
            offload.checksum = Checksum::Unverified;
        }
        offload
    }
}

impl Ticket {
    pub(crate) const SETTLED: Self = Self {
        settled: true,
        ..Self::new(Origin::Wire)
    };

    /// The ticket for one more hop. Two are enough: to the kernel's worker, which sorts out
    /// fragments and ICMP, and on to the owner's.
    #[inline]
    pub(crate) fn onward(self) -> Option<Self> {
        let hops = self.hops + 1;
        (hops <= 2).then_some(Self { hops, ..self })
    }

    #[inline]
    pub(crate) const fn new(origin: Origin) -> Self {
        Self {
            origin,
            hops: 0,
            settled: false,
        }
    }
}
