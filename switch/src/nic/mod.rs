//! What the switch needs of a network card, whatever kind it is.

pub(crate) mod absent;
pub mod card;
pub(crate) mod tap;

use std::num::NonZeroU16;
use std::os::fd::{AsFd, BorrowedFd};

use usnet_channel::Sent;
use usnet_ixgbe::ForeignMemory;
use usnet_packet::{Checksum, Layout, Offload, ParsedFrame, ethernet, tcp};

/// An open card. Its queues are dropped before its control, which stops it.
pub struct Nic {
    /// The address that every stack shares.
    pub mac: [u8; 6],
    /// One for each worker.
    pub queues: Vec<QueuePair>,
    /// The rest of the card.
    pub control: Box<dyn Control>,
}

/// One worker's share of a card.
pub struct QueuePair {
    /// Frames from the wire.
    pub receiver: Box<dyn Receiver>,
    /// Frames to the wire.
    pub transmitter: Box<dyn Transmitter>,
}

/// The most frames that one port moves before the next has its turn.
pub const FRAMES_PER_TURN: usize = 64;

/// A whole frame from the wire, and what the card knows of it.
pub type Arrival<'a> = (&'a [u8], Offload);

/// A receive queue. Its descriptor is watched edge-triggered, and signals after [`arm`](Self::arm).
pub trait Receiver: Send + AsFd {
    /// Lends up to [`FRAMES_PER_TURN`] frames to `deliver`, in as few batches as it can, and tells
    /// how many. It never blocks.
    fn receive(&mut self, deliver: &mut dyn FnMut(&[Arrival<'_>])) -> usize;

    /// Asks for a signal at the next frame. Returns false if one waits already.
    fn arm(&mut self) -> bool;
}

/// A transmit queue. No method blocks.
pub trait Transmitter: Send {
    /// Whether any one frame fits. While the link is down this is true and sending fails, so that
    /// no stack is held up.
    fn has_room(&mut self) -> bool;

    /// Queues a frame, and sees to the work that its [`Offload`] names.
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError>;

    /// Queues a service's frame so that the card reads its payload from `pool`, which is that
    /// service's. Returns false, having done nothing, if the frame has to be copied instead.
    fn send_in_place(&mut self, _frame: &Frame<'_>, _pool: &ForeignMemory, _tag: usize) -> bool {
        false
    }

    /// Gives the tags of the frames sent in place that the card no longer reads.
    fn released(&mut self, _each: &mut dyn FnMut(usize)) {}

    /// Starts on the frames queued so far, and tells whether some must wait for another call.
    fn flush(&mut self) -> bool;
}

/// The part of a card that the control thread talks to. No method blocks.
pub trait Control: Send {
    /// The card as it was last seen.
    fn status(&self) -> Status;

    /// Makes the card take IP packets of up to `mtu` bytes.
    fn set_mtu(&mut self, mtu: u16);

    /// Lets the card read, and only read, the `len` bytes of a service's `file`, if it can and may.
    fn map_pool(&mut self, _file: BorrowedFd<'_>, _len: usize) -> Option<ForeignMemory> {
        None
    }
}

/// The state of a card.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// What and where it is.
    pub description: String,
    /// The link's speed, or none while it is down.
    pub link_mbps: Option<u32>,
    /// Why it is gone for good, if it is. The daemon exits with this if it has no other card.
    pub failure: Option<String>,
    /// Its own counters, by name.
    pub counters: Vec<(&'static str, u64)>,
}

/// Why a frame did not leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendError {
    /// There is no link.
    LinkDown,
    /// The queue has no room.
    Full,
    /// The card could not send such a frame.
    Invalid,
}

/// The room to leave before a frame for `vlan`, which [`apply_tag`] then uses.
#[inline]
fn tag_len(vlan: Option<NonZeroU16>) -> usize {
    vlan.map_or(0, |_| ethernet::TAG_LEN)
}

#[inline]
fn apply_tag(buffer: &mut [u8], vlan: Option<NonZeroU16>) {
    if let Some(vlan) = vlan {
        ethernet::insert_tag(buffer, vlan.get());
    }
}

/// A frame on its way out of the switch, in private memory or mostly still in a service's pages.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub(crate) bytes: Bytes<'a>,
    offload: Offload,
    layout: Option<Layout>,
    /// The VLAN that the transmitter is to tag it for. Its bytes and layout have no tag.
    vlan: Option<NonZeroU16>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Bytes<'a> {
    Private(&'a [u8]),
    Shared(&'a Sent<'a>),
}

impl<'a> Frame<'a> {
    #[inline]
    pub(crate) fn private(bytes: &'a [u8], offload: Offload) -> Self {
        let bytes = Bytes::Private(bytes);
        Self {
            bytes,
            offload,
            layout: None,
            vlan: None,
        }
    }

    #[inline]
    pub(crate) fn shared(sent: &'a Sent<'a>, offload: Offload) -> Self {
        let bytes = Bytes::Shared(sent);
        Self {
            bytes,
            offload,
            layout: None,
            vlan: None,
        }
    }

    /// The frame without padding, and with the `layout` that the matcher has found. One in a
    /// service's pages must have been cut to that length.
    #[inline(always)]
    pub(crate) fn parsed(mut self, layout: Layout) -> Self {
        if let Bytes::Private(bytes) = &mut self.bytes {
            *bytes = &bytes[..layout.frame_len()];
        }
        self.layout = Some(layout);
        self
    }

    #[inline(always)]
    pub(crate) fn with_checksum(mut self, checksum: Checksum) -> Self {
        self.offload.checksum = checksum;
        self
    }

    #[inline]
    pub(crate) fn on_vlan(mut self, vlan: Option<NonZeroU16>) -> Self {
        self.vlan = vlan;
        self
    }

    /// Where its headers are, if it is an IP frame.
    #[inline]
    pub(crate) fn layout(&self) -> Option<Layout> {
        self.layout
            .or_else(|| Layout::parse(self.head(), self.len()).ok())
    }

    #[inline(always)]
    pub(crate) fn is_bare_ack(&self) -> bool {
        (self.layout).is_some_and(|layout| tcp::is_bare_ack(&ParsedFrame::new(self.head(), layout)))
    }

    /// The length of the whole frame.
    #[inline]
    pub fn len(&self) -> usize {
        match self.bytes {
            Bytes::Private(bytes) => bytes.len(),
            Bytes::Shared(sent) => sent.len(),
        }
    }

    /// Whether the frame has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The work that is left to do.
    #[inline]
    pub fn offload(&self) -> Offload {
        self.offload
    }

    /// The part in private memory, which has all the headers.
    #[inline]
    pub fn head(&self) -> &'a [u8] {
        match self.bytes {
            Bytes::Private(bytes) => bytes,
            Bytes::Shared(sent) => sent.head(),
        }
    }

    /// Fills `into` with the bytes from position `from` on, which the frame must have.
    #[inline]
    pub fn copy_to(&self, from: usize, into: &mut [u8]) {
        match self.bytes {
            Bytes::Private(bytes) => into.copy_from_slice(&bytes[from..from + into.len()]),
            Bytes::Shared(sent) => sent.copy_to(from, into),
        }
    }

    /// The whole frame in one piece, copied to `spare` if it is not so already.
    #[inline]
    pub(crate) fn gather<'b>(&'b self, spare: &'b mut [u8]) -> &'b [u8] {
        if self.head().len() == self.len() {
            return self.head();
        }
        let whole = &mut spare[..self.len()];
        self.copy_to(0, whole);
        whole
    }
}
