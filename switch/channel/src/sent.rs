//! A frame that a service has sent, as the switch holds it.

use std::ops::Range;

use usnet_packet::{Checksum, MAX_FRAME_LEN, Offload};

use crate::descriptor::Descriptor;
use crate::layout::MAX_CHAIN;
use crate::region::Region;
use crate::switch::Broken;

/// How much of each sent frame the switch copies before it looks at it.
pub const HEAD_LEN: usize = 128;

/// The switch's private record of the frame that it is taking from the transmit ring.
#[derive(Debug)]
pub(crate) struct Chain {
    head: [u8; HEAD_LEN],
    /// Checked ranges of the pool, one for each descriptor.
    spans: Vec<Range<usize>>,
    len: usize,
    offload: Offload,
    link: u8,
    whole: bool,
}

impl Chain {
    pub(crate) fn new() -> Self {
        Self {
            head: [0; HEAD_LEN],
            spans: Vec::with_capacity(MAX_CHAIN),
            len: 0,
            offload: Offload::NONE,
            link: 0,
            whole: false,
        }
    }

    #[inline]
    pub(crate) fn is_whole(&self) -> bool {
        self.whole
    }

    #[inline]
    pub(crate) fn spans(&self) -> &[Range<usize>] {
        &self.spans
    }

    /// Checks a descriptor and adds its bytes to the frame.
    #[inline]
    pub(crate) fn extend(
        &mut self,
        region: &Region,
        descriptor: Descriptor,
        link: u8,
    ) -> Result<(), Broken> {
        if !descriptor.lies_within(region.layout().pages) {
            return Err(Broken::OutsidePage);
        }
        if self.spans.len() == MAX_CHAIN || self.len + descriptor.len > MAX_FRAME_LEN {
            return Err(Broken::LongChain);
        }
        if self.spans.is_empty() {
            self.link = link;
            self.offload = descriptor.offload;
            if self.offload.segment_size != 0 {
                // Each segment will need a checksum of its own.
                self.offload.checksum = Checksum::Pending;
            } else if self.offload.checksum == Checksum::Verified {
                // A service cannot vouch for a checksum.
                self.offload.checksum = Checksum::Unverified;
            }
        }
        let start = descriptor.start();
        let end = self.len + descriptor.len;
        if let Some(head) = self.head.get_mut(self.len..end.min(HEAD_LEN)) {
            region.read(start, head);
        }
        self.spans.push(start..start + descriptor.len);
        self.len = end;
        self.whole = !descriptor.more;
        Ok(())
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.spans.clear();
        self.len = 0;
        self.whole = false;
    }
}

/// A frame from a service: its first [`HEAD_LEN`] bytes in the switch's own memory, and the rest
/// still in the service's pages.
///
/// Every way of reading it takes those first bytes from the copy, so the header that was checked
/// is the header that is sent.
#[derive(Debug)]
pub struct Sent<'a> {
    pub(crate) region: &'a Region,
    pub(crate) chain: &'a mut Chain,
}

impl Sent<'_> {
    /// The length of the whole frame.
    #[inline]
    pub fn len(&self) -> usize {
        self.chain.len
    }

    /// Whether the frame has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.chain.len == 0
    }

    /// The work that the service left to the switch.
    #[inline]
    pub fn offload(&self) -> Offload {
        self.chain.offload
    }

    /// The number of the link that it is to leave by. The switch need not have such a link.
    #[inline]
    pub fn link(&self) -> u8 {
        self.chain.link
    }

    /// The private copy: the whole frame, or its first [`HEAD_LEN`] bytes.
    #[inline]
    pub fn head(&self) -> &[u8] {
        &self.chain.head[..self.chain.len.min(HEAD_LEN)]
    }

    /// The private copy, to correct.
    #[inline]
    pub fn head_mut(&mut self) -> &mut [u8] {
        &mut self.chain.head[..self.chain.len.min(HEAD_LEN)]
    }

    /// Cuts off padding beyond `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.chain.len = self.chain.len.min(len);
    }

    /// Fills `into` with the frame's bytes from position `from` on, as far as the frame goes.
    #[inline]
    pub fn copy_to(&self, from: usize, into: &mut [u8]) {
        let wanted = from..from + into.len();
        let head = self.head_part(&wanted);
        into[..head.len()].copy_from_slice(head);
        let mut done = head.len();
        for span in self.spans(wanted) {
            self.region
                .read(span.start, &mut into[done..done + span.len()]);
            done += span.len();
        }
    }

    /// Where in the channel's memory file the bytes after the head lie, in order.
    pub fn rest_in_file(&self) -> impl Iterator<Item = Range<usize>> {
        let offset = self.region.layout().pool_offset();
        self.spans(0..self.len())
            .map(move |span| offset + span.start..offset + span.end)
    }

    /// Where in the pool those bytes of `wanted` lie that the head does not hold, in order.
    #[inline]
    pub(crate) fn spans(&self, wanted: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let wanted = wanted.start.max(HEAD_LEN)..wanted.end.min(self.len());
        let mut position = 0;
        self.chain.spans.iter().filter_map(move |span| {
            let first = position;
            position += span.len();
            let (from, to) = (wanted.start.max(first), wanted.end.min(position));
            (from < to).then(|| span.start + (from - first)..span.start + (to - first))
        })
    }

    /// Those bytes of `wanted` that the head holds.
    #[inline]
    pub(crate) fn head_part(&self, wanted: &Range<usize>) -> &[u8] {
        let head = self.head();
        head.get(wanted.start..wanted.end.min(head.len()))
            .unwrap_or_default()
    }
}
