//! Free pages.

use std::sync::Arc;

use usnet_vfio::DmaSpace;

use super::buffer::{self, Arena, CAPACITY};
use super::rx::Received;
use crate::{Error, Packet};

/// The longest frame that can be handed to the card for segmentation.
const LONGEST_CHAIN: usize = 256 * 1024;

/// A stack of free pages, for one thread. The page freed last, still in the cache, is taken first.
pub struct Pool {
    arena: Arc<Arena>,
    free: Vec<Packet>,
    released_tags: Vec<u64>,
}

impl Pool {
    /// The memory that each packet takes.
    pub(crate) const PAGE_LEN: usize = buffer::PAGE_LEN;

    /// Maps `pages` pages as one region, on huge pages if there are any.
    pub fn new(space: &DmaSpace, pages: usize) -> Result<Self, Error> {
        let mut pool = Self::of(Arena::new(space, pages)?, Vec::with_capacity(pages));
        pool.gather_dropped();
        Ok(pool)
    }

    fn of(arena: Arc<Arena>, free: Vec<Packet>) -> Self {
        Self {
            arena,
            free,
            released_tags: Vec::new(),
        }
    }

    /// Moves up to `pages` pages into a second pool. Either takes back the other's packets.
    pub fn split_off(&mut self, pages: usize) -> Self {
        let free = self.free.split_off(self.free.len().saturating_sub(pages));
        Self::of(Arc::clone(&self.arena), free)
    }

    /// Whether its packets are copied to and from the card, because the card is not
    /// [claimed](crate::Device::claim).
    pub fn is_bounced(&self) -> bool {
        self.arena.is_bounced()
    }

    /// How many pages are free.
    pub fn available(&mut self) -> usize {
        self.gather_dropped();
        self.free.len()
    }

    /// A packet of `len` bytes, chained if need be. It holds whatever its pages held before.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<Packet> {
        if len > CAPACITY {
            return self.take_chain(len);
        }
        let mut packet = self.take_page()?;
        packet.0.len = len;
        packet.0.received = Received::default();
        Some(packet)
    }

    /// A packet that holds a copy of `frame`.
    pub fn copy_of(&mut self, frame: &[u8]) -> Option<Packet> {
        let mut packet = self.take(frame.len())?;
        for (page, part) in packet.pages_mut().zip(frame.chunks(CAPACITY)) {
            page.copy_from_slice(part);
        }
        Some(packet)
    }

    /// Frees a packet. One that came from another region goes back there.
    #[inline]
    pub fn put(&mut self, mut packet: Packet) {
        if self.makes_free_page(&mut packet) {
            self.free.push(packet);
        } else {
            self.put_any(packet);
        }
    }

    /// Frees every packet of `batch`, faster than one by one.
    pub fn put_all(&mut self, batch: &mut Vec<Packet>) {
        if batch.iter_mut().all(|packet| self.makes_free_page(packet)) {
            self.free.append(batch);
        } else {
            batch.drain(..).for_each(|packet| self.put(packet));
        }
    }

    /// Like [`Self::put_all`], for single pages of one region that have no offload request or
    /// foreign payload. It looks at only the first.
    pub(super) fn put_bare(&mut self, pages: &mut Vec<Packet>) {
        if pages.first().is_some_and(|page| self.is_home_of(page)) {
            self.free.append(pages);
        } else {
            pages.clear();
        }
    }

    /// The tags given to [`Packet::attach`] by the packets freed since the last call. The card no
    /// longer reads their payloads.
    pub fn released_tags(&mut self) -> impl Iterator<Item = u64> {
        self.released_tags.drain(..)
    }

    #[inline]
    pub(super) fn take_page(&mut self) -> Option<Packet> {
        self.free.pop().or_else(|| {
            self.gather_dropped();
            self.free.pop()
        })
    }

    /// Forgets the packet's offload request, and tells whether that leaves a bare page of this pool.
    #[inline]
    fn makes_free_page(&self, packet: &mut Packet) -> bool {
        packet.0.offload = None;
        !packet.is_chained() && self.is_home_of(packet)
    }

    #[inline]
    pub(super) fn is_home_of(&self, page: &Packet) -> bool {
        Arc::ptr_eq(page.0.buffer.arena(), &self.arena)
    }

    /// The free pages, without those that were dropped. The last is the next to be taken.
    #[inline]
    pub(super) fn at_hand(&mut self) -> &mut Vec<Packet> {
        &mut self.free
    }

    #[inline]
    pub(super) fn space(&self) -> &DmaSpace {
        self.arena.space()
    }

    fn take_chain(&mut self, len: usize) -> Option<Packet> {
        let pages = len.div_ceil(CAPACITY);
        if len > LONGEST_CHAIN || self.available() < pages {
            return None;
        }
        (0..pages).rev().try_fold(None, |next, page| {
            let mut packet = self.take(CAPACITY.min(len - page * CAPACITY))?;
            packet.0.next = next;
            Some(Some(packet))
        })?
    }

    #[inline(never)]
    fn put_any(&mut self, mut packet: Packet) {
        if let Some(loan) = packet.0.loan.take() {
            self.released_tags.push(loan.tag);
            packet.0.spans.clear();
        }
        let mut rest = Some(packet);
        while let Some(mut page) = rest {
            rest = page.0.next.take();
            if self.is_home_of(&page) {
                self.free.push(page);
            }
        }
    }

    #[cold]
    fn gather_dropped(&mut self) {
        self.arena
            .adopt(|buffer| self.free.push(Packet::new(buffer)));
    }
}
