//! Socket buffers, whose pages cost memory only between their first use and soon after their last.
//!
//! Buffers are cut from large anonymous mappings, so that even very many stay far below
//! `vm.max_map_count`. A returned buffer stays warm for the next taker, and after a second its
//! pages go back to the kernel.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer};

use crate::Error;
use crate::time::{Micros, NEVER, SECOND};

/// One for each bit of [`Region::cold`].
const BUFFERS_PER_MAPPING: usize = u64::BITS as usize;
/// Buffers are a multiple of this, so that no two share a page on x86-64 or ARM.
const MAX_PAGE_SIZE: usize = 64 << 10;
const KEEP_WARM: Micros = SECOND;
/// Bounds the time that one call spends in system calls.
const TRIM_BATCH: usize = 256;

struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a `Mapping` gives no access to its memory. Only a `Buffer` does, to its own part.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize) -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, access, flags) }.ok()?;
        // Otherwise one byte could cost 2 MiB. It fails only on kernels without huge pages.
        // SAFETY: the range was just mapped, and this advice changes no contents.
        let _ = unsafe { madvise(start, len, Advice::LinuxNoHugepage) };
        let start = NonNull::new(start.cast())?;
        Some(Self { start, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every `Buffer` keeps its mapping alive, so none is left.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// The sole owner of one part of a mapping. It may hold what an earlier owner left there.
pub(crate) struct Buffer {
    mapping: Arc<Mapping>,
    index: usize,
}

impl Buffer {
    fn raw(&self) -> (*mut u8, usize) {
        let len = self.mapping.len / BUFFERS_PER_MAPPING;
        let start = self.mapping.start.as_ptr();
        (start.wrapping_add(self.index * len), len)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        let (start, len) = self.raw();
        // SAFETY: the part is mapped and initialised, and the pool hands each index out once.
        unsafe { slice::from_raw_parts(start, len) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        let (start, len) = self.raw();
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    fn release_pages(&mut self) {
        let (start, len) = self.raw();
        // SAFETY: this amounts to writing zeros to whole pages that `self` owns.
        let _ = unsafe { madvise(start.cast(), len, Advice::LinuxDontNeed) };
    }
}

struct Region {
    mapping: Arc<Mapping>,
    /// A bit for each part that has no owner and no pages.
    cold: u64,
}

/// Lends buffers of one size.
pub(crate) struct Pool {
    size: usize,
    /// The size of all buffers that are in use.
    lent: usize,
    /// With the time of their return, oldest first.
    warm: VecDeque<(Buffer, Micros)>,
    /// The mappings that have a cold part, by address.
    regions: BTreeMap<usize, Region>,
    now: Micros,
}

impl Pool {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            size: size.next_multiple_of(MAX_PAGE_SIZE),
            lent: 0,
            warm: VecDeque::new(),
            regions: BTreeMap::new(),
            now: 0,
        }
    }

    pub(crate) fn take(&mut self) -> Result<Buffer, Error> {
        let buffer = match self.warm.pop_back() {
            Some((buffer, _)) => buffer,
            None => self.take_cold().ok_or(Error::OutOfMemory)?,
        };
        self.lent += self.size;
        Ok(buffer)
    }

    pub(crate) fn lent(&self) -> usize {
        self.lent
    }

    fn take_cold(&mut self) -> Option<Buffer> {
        if self.regions.is_empty() {
            let mapping = Arc::new(Mapping::new(self.size.checked_mul(BUFFERS_PER_MAPPING)?)?);
            let (address, cold) = (mapping.start.addr().get(), u64::MAX);
            self.regions.insert(address, Region { mapping, cold });
        }
        let mut entry = self.regions.first_entry()?;
        let region = entry.get_mut();
        let index = region.cold.trailing_zeros() as usize;
        let mapping = Arc::clone(&region.mapping);
        region.cold &= !(1 << index);
        if region.cold == 0 {
            entry.remove();
        }
        Some(Buffer { mapping, index })
    }

    pub(crate) fn give(&mut self, buffer: Buffer) {
        self.lent -= self.size;
        self.warm.push_back((buffer, self.now));
    }

    /// When [`Self::trim`] next has work.
    pub(crate) fn deadline(&self) -> Micros {
        (self.warm.front()).map_or(NEVER, |(_, since)| since + KEEP_WARM)
    }

    /// Gives the kernel the pages of buffers that nobody has wanted lately.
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
        for (mut buffer, _) in self.warm.drain(..stale.min(TRIM_BATCH)) {
            buffer.release_pages();
            let Buffer { mapping, index } = buffer;
            let address = mapping.start.addr().get();
            let region = (self.regions.entry(address)).or_insert(Region { mapping, cold: 0 });
            region.cold |= 1 << index;
            if region.cold == u64::MAX {
                self.regions.remove(&address);
            }
        }
    }
}

/// A smoltcp socket together with the buffer that it borrows for received data.
pub(crate) struct HostedSocket {
    // Declared first, so dropped before the buffer.
    set: SocketSet<'static>,
    buffer: Buffer,
}

impl HostedSocket {
    pub(crate) fn new(buffer: Buffer) -> Self {
        let (start, len) = buffer.raw();
        // SAFETY: the memory does not move, and nothing else reaches it until `set` is dropped.
        // The false lifetime never shows: the closures below must accept any lifetime.
        let bytes = unsafe { slice::from_raw_parts_mut(start, len) };
        let socket = Socket::new(SocketBuffer::new(bytes), SocketBuffer::new(Vec::new()));
        let mut set = SocketSet::new(Vec::with_capacity(1));
        set.add(socket);
        Self { set, buffer }
    }

    pub(crate) fn with_set<R>(&mut self, f: impl FnOnce(&mut SocketSet<'_>) -> R) -> R {
        f(&mut self.set)
    }

    pub(crate) fn with<R>(&mut self, f: impl FnOnce(&mut Socket<'_>) -> R) -> R {
        f(self.set.get_mut(SocketHandle::default()))
    }

    pub(crate) fn into_buffer(self) -> Buffer {
        drop(self.set);
        self.buffer
    }
}
