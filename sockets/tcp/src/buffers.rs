//! The chunks of memory that queues are made of, and the limit on them all.
//!
//! Chunks are cut from large anonymous mappings, so that even very many stay far below
//! `vm.max_map_count`. A page costs memory only once it is written, so each chunk is charged for as
//! many pages as its owners have asked for. A returned chunk stays warm for the next taker, and
//! after a second its pages go back to the kernel.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::param::page_size;

use crate::time::{Micros, NEVER, SECOND};

/// As long as any packet, so that a packet's data lies in at most two chunks. It is a whole number
/// of pages on x86-64 and ARM.
pub(crate) const CHUNK_LEN: usize = 64 << 10;
/// One chunk for each bit of [`Region::cold`].
const MAPPING_LEN: usize = u64::BITS as usize * CHUNK_LEN;
const KEEP_WARM: Micros = SECOND;
/// Bounds the time that one call spends in system calls.
const TRIM_BATCH: usize = 256;

struct Mapping {
    start: NonNull<u8>,
}

// SAFETY: a `Mapping` gives no access to its memory. Only a `Chunk` does, to its own part.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new() -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), MAPPING_LEN, access, flags) }.ok()?;
        // Otherwise one byte could cost 2 MiB. It fails only on kernels without huge pages.
        // SAFETY: the range was just mapped, and this advice changes no contents.
        let _ = unsafe { madvise(start, MAPPING_LEN, Advice::LinuxNoHugepage) };
        let start = NonNull::new(start.cast())?;
        Some(Self { start })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every `Chunk` keeps its mapping alive, so none is left.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), MAPPING_LEN) };
    }
}

/// The sole owner of one part of a mapping. It may hold what an earlier owner left there.
pub(crate) struct Chunk {
    mapping: Arc<Mapping>,
    index: usize,
    /// How much of it, from the start, counts against the limit. No page beyond is resident.
    charged: usize,
}

impl Chunk {
    fn start(&self) -> *mut u8 {
        (self.mapping.start.as_ptr()).wrapping_add(self.index * CHUNK_LEN)
    }

    /// The part that has been charged for.
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the part is mapped and initialised, `charged` is at most its length, and the pool
        // hands each index out once.
        unsafe { slice::from_raw_parts(self.start(), self.charged) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.charged) }
    }

    fn release_pages(&mut self) {
        // SAFETY: this amounts to writing zeros to whole pages that `self` owns.
        let _ = unsafe { madvise(self.start().cast(), CHUNK_LEN, Advice::LinuxDontNeed) };
    }
}

struct Region {
    mapping: Arc<Mapping>,
    /// A bit for each part that has no owner and no pages.
    cold: u64,
}

/// Lends chunks. Their pages together never exceed the limit.
pub(crate) struct ChunkPool {
    limit: usize,
    /// Three quarters of the limit.
    pressure_from: usize,
    /// The charges of the chunks that are lent, and of those that are warm.
    lent_len: usize,
    warm_len: usize,
    /// With the time of their return, oldest first.
    warm: VecDeque<(Chunk, Micros)>,
    /// The mappings that have a cold part, by address.
    regions: BTreeMap<usize, Region>,
    now: Micros,
}

impl ChunkPool {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            limit,
            pressure_from: limit - limit / 4,
            lent_len: 0,
            warm_len: 0,
            warm: VecDeque::new(),
            regions: BTreeMap::new(),
            now: 0,
        }
    }

    /// What the chunks in use and the warm ones take together.
    pub(crate) fn resident(&self) -> usize {
        self.lent_len + self.warm_len
    }

    /// How much more may be lent.
    pub(crate) fn available(&self) -> usize {
        self.limit - self.lent_len
    }

    pub(crate) fn is_under_pressure(&self) -> bool {
        self.lent_len >= self.pressure_from
    }

    /// A chunk with room for at least `len` bytes, unless the limit or the kernel refuses.
    pub(crate) fn take(&mut self, len: usize) -> Option<Chunk> {
        if len > self.available() {
            return None;
        }
        // A warm chunk would bring all its pages to a queue that may need only one.
        let is_frugal = self.is_under_pressure() && len < CHUNK_LEN / 4;
        let cold = is_frugal.then(|| self.take_cold()).flatten();
        let mut chunk = (cold.or_else(|| self.take_warm())).or_else(|| self.take_cold())?;
        if self.grow(&mut chunk, len) {
            return Some(chunk);
        }
        self.give(chunk);
        None
    }

    /// Makes room in `chunk` for `len` bytes, or for all that it holds, unless the limit refuses.
    #[inline]
    pub(crate) fn grow(&mut self, chunk: &mut Chunk, len: usize) -> bool {
        len.min(CHUNK_LEN) <= chunk.charged || self.charge(chunk, len)
    }

    fn charge(&mut self, chunk: &mut Chunk, len: usize) -> bool {
        let more = len.next_multiple_of(page_size()).min(CHUNK_LEN) - chunk.charged;
        if more > self.available() {
            return false;
        }
        chunk.charged += more;
        self.lent_len += more;
        while self.resident() > self.limit {
            self.release_oldest();
        }
        true
    }

    fn take_warm(&mut self) -> Option<Chunk> {
        let (chunk, _) = self.warm.pop_back()?;
        self.warm_len -= chunk.charged;
        self.lent_len += chunk.charged;
        Some(chunk)
    }

    fn take_cold(&mut self) -> Option<Chunk> {
        if self.regions.is_empty() {
            let mapping = Arc::new(Mapping::new()?);
            let (address, cold) = (mapping.start.addr().get(), u64::MAX);
            self.regions.insert(address, Region { mapping, cold });
        }
        let mut entry = self.regions.first_entry()?;
        let region = entry.get_mut();
        let chunk = Chunk {
            mapping: Arc::clone(&region.mapping),
            index: region.cold.trailing_zeros() as usize,
            charged: 0,
        };
        region.cold &= !(1 << chunk.index);
        if region.cold == 0 {
            entry.remove();
        }
        Some(chunk)
    }

    pub(crate) fn give(&mut self, chunk: Chunk) {
        self.lent_len -= chunk.charged;
        self.warm_len += chunk.charged;
        self.warm.push_back((chunk, self.now));
    }

    /// When [`Self::trim`] next has work.
    pub(crate) fn deadline(&self) -> Micros {
        (self.warm.front()).map_or(NEVER, |(_, since)| since + KEEP_WARM)
    }

    /// Gives the kernel the pages of chunks that nobody has wanted lately.
    #[inline]
    pub(crate) fn trim(&mut self, now: Micros) {
        self.now = now;
        if now >= self.deadline() {
            self.release_stale(now);
        }
    }

    #[cold]
    fn release_stale(&mut self, now: Micros) {
        // Taking those that are half-way to their deadline too saves a wake-up for each.
        let stale = (self.warm).partition_point(|(_, since)| since + KEEP_WARM / 2 <= now);
        for _ in 0..stale.min(TRIM_BATCH) {
            self.release_oldest();
        }
    }

    fn release_oldest(&mut self) {
        let Some((mut chunk, _)) = self.warm.pop_front() else {
            return;
        };
        chunk.release_pages();
        self.warm_len -= chunk.charged;
        let Chunk { mapping, index, .. } = chunk;
        let address = mapping.start.addr().get();
        let region = (self.regions.entry(address)).or_insert(Region { mapping, cold: 0 });
        region.cold |= 1 << index;
        if region.cold == u64::MAX {
            self.regions.remove(&address);
        }
    }
}
