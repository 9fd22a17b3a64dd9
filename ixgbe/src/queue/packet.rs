//! A frame in DMA memory.

use std::ops::{Deref, DerefMut, Range};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{fmt, iter};

use usnet_vfio::{DmaRegion, DmaSpace, Memory};

use super::buffer::{Buffer, CAPACITY};
use super::rx::Received;
use crate::{Error, TxOffload};

/// The most that one transmit descriptor carries.
const LONGEST_SPAN: usize = 15 * 1024;

/// A frame, in one page or a chain of them. It dereferences to the bytes in its first page.
///
/// A packet has one owner at a time: you, a [`Pool`](crate::Pool), or a queue on the card's behalf.
/// So it cannot be freed twice,
///
/// ```compile_fail,E0382
/// fn free_twice(pool: &mut usnet_ixgbe::Pool, packet: usnet_ixgbe::Packet) {
///     pool.put(packet);
///     pool.put(packet);
/// }
/// ```
///
/// nor touched once it has been sent,
///
/// ```compile_fail,E0382
/// fn use_after_send(queue: &mut usnet_ixgbe::Queue, mut packet: usnet_ixgbe::Packet) {
///     queue.tx.send(&mut queue.pool, &mut vec![packet]);
///     packet[0] = 0;
/// }
/// ```
///
/// nor outlived by a view of its bytes.
///
/// ```compile_fail,E0505
/// fn read_after_free(pool: &mut usnet_ixgbe::Pool, packet: usnet_ixgbe::Packet) -> u8 {
///     let header = &packet[..14];
///     pool.put(packet);
///     header[0]
/// }
/// ```
///
/// A packet that is dropped finds its own way back to its pool, more slowly than through `put`.
pub struct Packet(pub(super) Box<Page>);

/// What is known about a page. It is kept out of the page, where the card could change it.
pub(super) struct Page {
    pub(super) buffer: Buffer,
    pub(super) len: usize,
    pub(super) received: Received,
    pub(super) next: Option<Packet>,
    pub(super) offload: Option<TxOffload>,
    pub(super) loan: Option<Loan>,
    /// The address and length of each piece of the loan. Its allocation stays with the page.
    pub(super) spans: Vec<(u64, usize)>,
}

pub(super) struct Loan {
    pub(super) memory: ForeignMemory,
    pub(super) tag: u64,
}

impl Packet {
    /// The bytes that one page can hold.
    pub const PAGE_CAPACITY: usize = CAPACITY;

    pub(super) fn new(buffer: Buffer) -> Self {
        Self(Box::new(Page {
            buffer,
            len: 0,
            received: Received::default(),
            next: None,
            offload: None,
            loan: None,
            spans: Vec::new(),
        }))
    }

    /// Whether the frame goes on beyond its first page.
    #[inline]
    pub fn is_chained(&self) -> bool {
        self.0.next.is_some() || self.0.loan.is_some()
    }

    /// The length of the whole frame.
    pub fn frame_len(&self) -> usize {
        self.spans().map(|(_, len)| len).sum()
    }

    /// The most transmit descriptors that it takes: one for each page and foreign range, and one
    /// for an offload request.
    #[inline]
    pub fn descriptors(&self) -> usize {
        self.chain().count() + self.0.spans.len() + usize::from(self.0.offload.is_some())
    }

    /// The bytes in each of its pages.
    pub fn pages(&self) -> impl Iterator<Item = &[u8]> {
        self.chain().map(Deref::deref)
    }

    /// The bytes in each of its pages, to write.
    pub fn pages_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let mut rest = Some(self);
        iter::from_fn(move || {
            let page = &mut *rest.take()?.0;
            rest = page.next.as_mut();
            Some(&mut page.buffer.bytes_mut()[..page.len])
        })
    }

    /// Whether the card found the TCP or UDP checksum right, and IPv4's too. If not, check it
    /// yourself: the 82599 takes a UDP datagram without a checksum for a corrupt one.
    #[inline]
    pub fn is_checksum_verified(&self) -> bool {
        self.0.received.is_checksum_verified()
    }

    /// The hash that chose the queue on which it was received.
    #[inline]
    pub fn rss_hash(&self) -> Option<u32> {
        self.0.received.rss_hash()
    }

    /// Asks the card to finish the frame as it is sent.
    #[inline]
    pub fn set_offload(&mut self, offload: TxOffload) {
        self.0.offload = Some(offload);
    }

    /// Has the card read the rest of the frame straight from `ranges` of `memory`.
    ///
    /// The packet keeps the memory mapped. When it is back in a pool, whether sent or dropped,
    /// `tag` appears in [`Pool::released_tags`](crate::Pool::released_tags).
    ///
    /// Returns false, and changes nothing, if a range is outside the memory or the packet has such
    /// a payload already.
    #[must_use]
    pub fn attach(
        &mut self,
        memory: &ForeignMemory,
        ranges: impl IntoIterator<Item = Range<usize>>,
        tag: u64,
    ) -> bool {
        let (page, region) = (&mut *self.0, &memory.0);
        if page.loan.is_some() {
            return false;
        }
        for range in ranges {
            if range.end > region.memory().size() {
                page.spans.clear();
                return false;
            }
            for start in range.clone().step_by(LONGEST_SPAN) {
                let len = LONGEST_SPAN.min(range.end - start);
                page.spans.push((region.iova() + start as u64, len));
            }
        }
        let memory = memory.clone();
        page.loan = Some(Loan { memory, tag });
        true
    }

    /// The address and length of each piece, in order.
    pub(super) fn spans(&self) -> impl Iterator<Item = (u64, usize)> {
        let pages = self.chain().map(|page| (page.0.buffer.iova(), page.0.len));
        pages.chain(self.0.spans.iter().copied())
    }

    /// Whether its addresses mean anything to a card in `space`. A chain never mixes spaces.
    #[inline]
    pub(super) fn is_in(&self, space: &DmaSpace) -> bool {
        self.0.buffer.arena().space() == space
            && (self.0.loan.as_ref()).is_none_or(|loan| loan.memory.0.space() == space)
    }

    #[inline(never)]
    pub(super) fn copy_to_card(&self) {
        for Self(page) in self.chain() {
            page.buffer.copy_to_card(page.len);
        }
    }

    pub(super) fn append(&mut self, page: Self) {
        let mut end = &mut self.0.next;
        while let Some(next) = end {
            end = &mut next.0.next;
        }
        *end = Some(page);
    }

    fn chain(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |page| page.0.next.as_ref())
    }
}

impl Deref for Packet {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0.buffer.bytes()[..self.0.len]
    }
}

impl DerefMut for Packet {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let page = &mut *self.0;
        &mut page.buffer.bytes_mut()[..page.len]
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packet({} bytes)", self.frame_len())
    }
}

/// Somebody else's memory, which the card may read and never write.
///
/// It is unmapped when the last clone is dropped and the last packet attached to it is freed. The
/// driver never reads it, so its owner can spoil only its own payloads.
#[derive(Clone, Debug)]
pub struct ForeignMemory(Arc<DmaRegion>);

impl ForeignMemory {
    /// Maps and pins the first `len` bytes of a memory file.
    pub fn map(space: &DmaSpace, file: BorrowedFd<'_>, len: usize) -> Result<Self, Error> {
        Ok(Self(Arc::new(space.map(Memory::read_only(file, len)?)?)))
    }
}
