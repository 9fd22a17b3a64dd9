//! Exclusive ownership of the pages of a DMA region.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use usnet_vfio::{DmaRegion, DmaSpace, Memory, Seal};

use crate::Error;

pub(super) const PAGE_LEN: usize = 4096;

/// What is left of a page after the largest offset. The card takes buffer sizes in whole KiB.
pub(super) const CAPACITY: usize = 3072;

/// Headers that all began a page would compete for the same cache sets, so each page's data starts
/// one cache line later than the last.
const fn offset_in_region(page: usize) -> usize {
    page * PAGE_LEN + page * 64 % (PAGE_LEN - CAPACITY)
}

/// A region cut into pages. Each page is either listed here or owned by exactly one [`Buffer`].
pub(super) struct Arena {
    region: DmaRegion,
    backing: Backing,
    unowned: Mutex<Vec<usize>>,
}

/// Where the bytes are that buffers lend.
enum Backing {
    /// In the region, which only the driver can have the card write to.
    Direct { _seal: Seal },
    /// In a private twin of the region, because safe code can change the region at any time.
    Bounced(Memory),
}

impl Arena {
    pub(super) fn new(space: &DmaSpace, pages: usize) -> Result<Arc<Self>, Error> {
        let len = pages.saturating_mul(PAGE_LEN);
        let backing = match space.seal() {
            Some(seal) => Backing::Direct { _seal: seal },
            None => Backing::Bounced(Memory::new(len)?),
        };
        Ok(Arc::new(Self {
            region: space.allocate(len)?,
            backing,
            unowned: Mutex::new((0..pages).rev().collect()),
        }))
    }

    #[inline]
    pub(super) fn space(&self) -> &DmaSpace {
        self.region.space()
    }

    pub(super) fn is_bounced(&self) -> bool {
        matches!(self.backing, Backing::Bounced(_))
    }

    /// Gives an owner to each page that has none. Does nothing rather than wait.
    pub(super) fn adopt(self: &Arc<Self>, mut owner: impl FnMut(Buffer)) {
        let Ok(mut unowned) = self.unowned.try_lock() else {
            return;
        };
        let memory = match &self.backing {
            Backing::Direct { .. } => self.region.memory(),
            Backing::Bounced(twin) => twin,
        };
        for page in unowned.drain(..) {
            let offset = offset_in_region(page);
            owner(Buffer {
                // SAFETY: the memory was made large enough for every page that is ever listed.
                start: unsafe { memory.start().add(offset) },
                iova: self.region.iova() + offset as u64,
                arena: Arc::clone(self),
            });
        }
    }
}

/// The usable part of one page. It keeps its region mapped, and moving it costs no atomic operation.
///
/// A ring that gives the address to the card holds the buffer until the card is done or stopped,
/// so nobody can borrow the bytes meanwhile.
pub(super) struct Buffer {
    start: NonNull<u8>,
    iova: u64,
    arena: Arc<Arena>,
}

// SAFETY: a buffer is the only way to its bytes, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    #[inline]
    pub(super) fn bytes(&self) -> &[u8; CAPACITY] {
        // SAFETY: the bytes lie in one page, which `arena` keeps mapped and which only `self` owns.
        // Its backing keeps safe code from having the card change them.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8; CAPACITY] {
        // SAFETY: as for `bytes`, and `self` is borrowed exclusively.
        unsafe { self.start.cast().as_mut() }
    }

    #[inline]
    pub(super) fn iova(&self) -> u64 {
        self.iova
    }

    #[inline]
    pub(super) fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    /// Lets the card see the first `len` bytes, if they are bounced.
    pub(super) fn copy_to_card(&self, len: usize) {
        let words = self.bytes().as_chunks().0.iter().take(len.div_ceil(8));
        for (word, shared) in words.zip(Self::cards_copy(&self.arena, self.offset())) {
            shared.store(u64::from_ne_bytes(*word), Ordering::Relaxed);
        }
    }

    /// Takes the first `len` bytes as the card has left them, if they are bounced.
    pub(super) fn copy_from_card(&mut self, len: usize) {
        let (arena, offset) = (Arc::clone(&self.arena), self.offset());
        let words = self
            .bytes_mut()
            .as_chunks_mut()
            .0
            .iter_mut()
            .take(len.div_ceil(8));
        for (word, shared) in words.zip(Self::cards_copy(&arena, offset)) {
            *word = shared.load(Ordering::Relaxed).to_ne_bytes();
        }
    }

    /// What the card reaches in place of the buffer at `offset`. Nothing, unless it is bounced.
    fn cards_copy(arena: &Arena, offset: usize) -> &[AtomicU64] {
        if !arena.is_bounced() {
            return &[];
        }
        // SAFETY: a buffer's offset is aligned and leaves `CAPACITY` bytes of the region, which the
        // driver accesses only through these atomics.
        unsafe {
            let start = arena.region.memory().start().add(offset);
            start.cast::<[AtomicU64; CAPACITY / 8]>().as_ref()
        }
    }

    fn offset(&self) -> usize {
        usize::try_from(self.iova - self.arena.region.iova()).expect("the region is in memory")
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let page = self.offset() / PAGE_LEN;
        let unowned = self.arena.unowned.lock();
        unowned.unwrap_or_else(PoisonError::into_inner).push(page);
    }
}
