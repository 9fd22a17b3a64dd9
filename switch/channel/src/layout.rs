//! Where everything lies in a channel's memory. `docs/protocol.md` describes the same for others.

use std::io;

use usnet_packet::MAX_FRAME_LEN;

use crate::ring::{Flag, Ring};

/// The size of each page of the pool.
pub const PAGE_SIZE: usize = 4096;
/// The smallest pool, in pages.
pub const MIN_PAGES: u32 = 256;
/// The pool that suits most services: 16 MiB, of which only the pages in use take memory.
pub const DEFAULT_PAGES: u32 = 4096;
/// The largest pool, in pages.
pub const MAX_PAGES: u32 = 16_384;

/// The pages that the longest frame fills.
pub(crate) const RUN_PAGES: usize = MAX_FRAME_LEN.div_ceil(PAGE_SIZE);
/// The most descriptors in one frame: a full run, after a header in a page of its own.
pub(crate) const MAX_CHAIN: usize = RUN_PAGES + 1;

/// How many entries ahead a page is fetched, to hide the time it takes from the other core.
pub(crate) const PREFETCH_DISTANCE: u64 = 16;

/// Shared indices lie 128 bytes apart, because processors fetch cache lines in pairs.
const SPACING: usize = 128 / size_of::<u64>();
const HEADER_WORDS: usize = PAGE_SIZE / size_of::<u64>();

/// Set by the switch while it does not look at the transmit ring.
pub(crate) const SWITCH_ASLEEP: Flag = Flag::at(8 * SPACING);
/// Set by the service, to the `WAKE_FOR_` bits of what it waits for.
pub(crate) const SERVICE_ASLEEP: Flag = Flag::at(9 * SPACING);
pub(crate) const WAKE_FOR_FRAMES: u64 = 1;
pub(crate) const WAKE_FOR_ROOM: u64 = 2;

/// The four rings, in the order of their place in memory.
#[derive(Clone, Copy)]
pub(crate) enum RingName {
    Fill,
    Receive,
    Transmit,
    Completion,
}

/// A page of indices and flags, then the rings, then the pool. Each ring has a slot for every
/// page, so an honest end never finds one full.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) pages: usize,
}

impl Layout {
    pub(crate) fn new(pages: u32) -> io::Result<Self> {
        if !pages.is_power_of_two() || !(MIN_PAGES..=MAX_PAGES).contains(&pages) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!(
                    "a channel cannot have {pages} pages; \
                     ask for a power of two from {MIN_PAGES} to {MAX_PAGES}"
                ),
            ));
        }
        Ok(Self {
            pages: pages as usize,
        })
    }

    pub(crate) fn ring(self, name: RingName) -> Ring {
        let position = name as usize;
        Ring {
            produced: 2 * position * SPACING,
            consumed: (2 * position + 1) * SPACING,
            slots: HEADER_WORDS + position * self.pages,
            size: self.pages as u64,
        }
    }

    /// The number of 64-bit words before the pool.
    pub(crate) fn words(self) -> usize {
        HEADER_WORDS + 4 * self.pages
    }

    pub(crate) fn pool_offset(self) -> usize {
        self.words() * size_of::<u64>()
    }

    pub(crate) fn pool_len(self) -> usize {
        self.pages * PAGE_SIZE
    }

    pub(crate) fn file_len(self) -> usize {
        self.pool_offset() + self.pool_len()
    }
}

/// Where in `page` a frame of `len` bytes begins. Headers that all began at offset 0 would fight
/// over the same few cache sets. The steps are uneven because, with even ones, the reader's
/// processor guesses the next pages and takes them from under the writer, at seven times the cost.
#[inline]
pub(crate) fn staggered_offset(page: usize, len: usize) -> usize {
    let offset = page * (page + 1) / 2 % 32 * 64;
    if offset + len <= PAGE_SIZE { offset } else { 0 }
}

/// The same place, counted from the start of the pool.
#[inline]
pub(crate) fn staggered_start(page: usize, len: usize) -> usize {
    page * PAGE_SIZE + staggered_offset(page, len)
}
