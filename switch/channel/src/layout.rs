//! Where everything lies in a channel's memory. `docs/protocol.md` describes the same for others.

use std::io;

use serde::{Deserialize, Serialize};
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
/// The most ring sets in one channel. The pool has at least [`MIN_PAGES`] for each.
pub const MAX_RING_SETS: usize = (MAX_PAGES / MIN_PAGES) as usize;

/// The pages that the longest frame fills.
pub(crate) const RUN_PAGES: usize = MAX_FRAME_LEN.div_ceil(PAGE_SIZE);
/// The most descriptors in one frame: a full run, after a header in a page of its own.
pub(crate) const MAX_CHAIN: usize = RUN_PAGES + 1;

/// How many entries ahead a page is fetched, to hide the time it takes from the other core.
pub(crate) const PREFETCH_DISTANCE: u64 = 16;

/// Shared indices lie 128 bytes apart, because processors fetch cache lines in pairs.
const SPACING: usize = 128 / size_of::<u64>();
const HEADER_WORDS: usize = PAGE_SIZE / size_of::<u64>();

/// Set by the service, to the `WAKE_FOR_` bits of what it waits for. All ring sets go by this one
/// flag, so that a sleeper is rung for once; a worker writes it only as it rings.
pub(crate) const SERVICE_ASLEEP: Flag = Flag::at(9 * SPACING);
pub(crate) const WAKE_FOR_FRAMES: u64 = 1;
pub(crate) const WAKE_FOR_ROOM: u64 = 2;
/// An exception to [`WAKE_FOR_FRAMES`]. A switch that does not know it only rings more often.
pub(crate) const NOT_FOR_ACKS: u64 = 4;

/// The four rings of a set, in the order of their place in memory.
#[derive(Clone, Copy)]
pub(crate) enum RingName {
    Fill,
    Receive,
    Transmit,
    Completion,
}

impl RingName {
    pub(crate) const ALL: [Self; 4] = [Self::Fill, Self::Receive, Self::Transmit, Self::Completion];
}

/// The dimensions of a channel, which the switch chooses and tells the service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shape {
    /// The size of the pool.
    pub pages: u32,
    /// The number of ring sets. With one the channel has layout 1, and with more layout 2.
    pub ring_sets: usize,
    /// The ring set on which the service should send.
    pub home: usize,
}

impl Shape {
    /// The shape for a service that asks for `pages`: a power of two from [`MIN_PAGES`] to
    /// [`MAX_PAGES`]. With several ring sets the pool is larger, since they divide it.
    pub fn new(pages: u32, ring_sets: usize, home: usize) -> io::Result<Self> {
        let mut shape = Self::single(pages);
        shape.layout()?;
        if (2..=MAX_RING_SETS).contains(&ring_sets) {
            while shape.pages < MAX_PAGES && (shape.pages == pages || !shape.holds(ring_sets)) {
                shape.pages *= 2;
            }
        }
        shape.ring_sets = ring_sets;
        shape.home = home;
        shape.layout().map(|_| shape)
    }

    pub(crate) fn single(pages: u32) -> Self {
        Self {
            pages,
            ring_sets: 1,
            home: 0,
        }
    }

    fn holds(self, ring_sets: usize) -> bool {
        ring_sets <= (self.pages / MIN_PAGES) as usize
    }

    /// Checks the fields, which anyone may have set.
    pub(crate) fn layout(self) -> io::Result<Layout> {
        let Self {
            pages,
            ring_sets,
            home,
        } = self;
        let flaw = if !pages.is_power_of_two() || !(MIN_PAGES..=MAX_PAGES).contains(&pages) {
            format!("{pages} pages; ask for a power of two from {MIN_PAGES} to {MAX_PAGES}")
        } else if !self.holds(ring_sets) || home >= ring_sets {
            format!(
                "{ring_sets} ring sets with number {home} as its home; \
                 ask for 1 to {MAX_RING_SETS}, and number them from 0"
            )
        } else {
            return Ok(Layout::new(pages as usize, ring_sets));
        };
        let cause = format!("a channel cannot have {flaw}");
        Err(io::Error::new(io::ErrorKind::InvalidInput, cause))
    }
}

/// For each ring set a page of indices and flags and then its four rings; after them, the pool.
/// Each ring has a slot for every page, so an honest end never finds one full.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) pages: usize,
    pub(crate) sets: usize,
    words: usize,
}

impl Layout {
    pub(crate) fn new(pages: usize, sets: usize) -> Self {
        let words = sets * words_per_set(pages);
        Self { pages, sets, words }
    }

    /// For a file that has only `words`.
    pub(crate) fn without_pool(words: usize) -> Self {
        Self {
            pages: 0,
            sets: 0,
            words,
        }
    }

    pub(crate) fn ring(self, set: usize, name: RingName) -> Ring {
        let header = set * words_per_set(self.pages);
        let position = name as usize;
        Ring {
            produced: header + 2 * position * SPACING,
            consumed: header + (2 * position + 1) * SPACING,
            slots: header + HEADER_WORDS + position * self.pages,
            size: self.pages as u64,
        }
    }

    /// Set by the switch while it does not look at this set's transmit ring.
    pub(crate) fn switch_asleep(self, set: usize) -> Flag {
        Flag::at(set * words_per_set(self.pages) + 8 * SPACING)
    }

    /// The number of 64-bit words before the pool.
    pub(crate) fn words(self) -> usize {
        self.words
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

fn words_per_set(pages: usize) -> usize {
    HEADER_WORDS + RingName::ALL.len() * pages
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
