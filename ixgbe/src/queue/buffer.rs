//! Exclusive ownership of the pages of a DMA region.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use usnet_vfio::{DmaRegion, DmaSpace};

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
    unowned: Mutex<Vec<usize>>,
}

impl Arena {
    pub(super) fn new(space: &DmaSpace, pages: usize) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            region: space.allocate(pages.saturating_mul(PAGE_LEN))?,
            unowned: Mutex::new((0..pages).rev().collect()),
        }))
    }

    #[inline]
    pub(super) fn space(&self) -> &DmaSpace {
        self.region.space()
    }

    /// Gives an owner to each page that has none. Does nothing rather than wait.
    pub(super) fn adopt(self: &Arc<Self>, mut owner: impl FnMut(Buffer)) {
        let Ok(mut unowned) = self.unowned.try_lock() else {
            return;
        };
        for page in unowned.drain(..) {
            let offset = offset_in_region(page);
            owner(Buffer {
                // SAFETY: the region was made large enough for every page that is ever listed.
                start: unsafe { self.region.memory().start().add(offset) },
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
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let region = self.arena.region.memory().start();
        let page = (self.start.addr().get() - region.addr().get()) / PAGE_LEN;
        let unowned = self.arena.unowned.lock();
        unowned.unwrap_or_else(PoisonError::into_inner).push(page);
    }
}
