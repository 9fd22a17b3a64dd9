//! The mapped memory of a channel, and all of this crate's `unsafe` code.

#![expect(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::SealFlags;
use rustix::mm::{MapFlags, ProtFlags};

use crate::layout::{Layout, PAGE_SIZE};

const CACHE_LINE: usize = 64;

/// A channel's file, mapped. The other process may write any of it at any time, so this type
/// offers only atomic words and copies.
#[derive(Debug)]
pub(crate) struct Region {
    base: NonNull<u8>,
    layout: Layout,
}

// SAFETY: the mapping belongs to no thread, and its contents are shared by design.
unsafe impl Send for Region {}
// SAFETY: as above; every method takes the contents as changing under it.
unsafe impl Sync for Region {}

impl Region {
    pub(crate) fn map(file: BorrowedFd<'_>, layout: Layout) -> io::Result<Self> {
        Self::map_with(file, layout, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// Of such a region, only relaxed loads of its words may be made.
    pub(crate) fn map_read_only(file: BorrowedFd<'_>, layout: Layout) -> io::Result<Self> {
        Self::map_with(file, layout, ProtFlags::READ)
    }

    fn map_with(file: BorrowedFd<'_>, layout: Layout, access: ProtFlags) -> io::Result<Self> {
        // Touching a mapping beyond the end of its file would raise SIGBUS.
        let cannot_shrink = rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        let len = layout.file_len();
        if !cannot_shrink || usize::try_from(rustix::fs::fstat(file)?.st_size) != Ok(len) {
            return Err(io::Error::other(
                "the channel's memory is unsealed or has the wrong size; \
                 is the control socket really usnetd's?",
            ));
        }
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let base =
            unsafe { rustix::mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0)? };
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { base, layout })
    }

    #[inline]
    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    /// The indices, flags and rings.
    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, longer than this and lives as long as `self`.
        // Atomics may change at any time, and every bit pattern is a value.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr().cast(), self.layout.words()) }
    }

    /// A pointer to `len` bytes at `start` in the pool. Callers have checked the range already.
    #[inline]
    fn pool_range(&self, start: usize, len: usize) -> *mut u8 {
        let pool_len = self.layout.pool_len();
        assert!(start <= pool_len && len <= pool_len - start);
        self.base
            .as_ptr()
            .wrapping_add(self.layout.pool_offset() + start)
    }

    #[inline]
    pub(crate) fn read(&self, start: usize, into: &mut [u8]) {
        let source = self.pool_range(start, into.len());
        // SAFETY: the source is mapped, and only a `Pool`, which never reads, lends slices of it.
        // A racing writer changes which bytes arrive, and nothing relies on them before they have.
        unsafe { ptr::copy_nonoverlapping(source, into.as_mut_ptr(), into.len()) }
    }

    #[inline]
    pub(crate) fn write(&self, start: usize, bytes: &[u8]) {
        let target = self.pool_range(start, bytes.len());
        // SAFETY: the target is mapped, and only a `Pool`, which never writes, lends slices of it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) }
    }

    /// Copies from another channel's pool, with no stop in private memory.
    #[inline]
    pub(crate) fn copy_from(&self, start: usize, other: &Self, other_start: usize, len: usize) {
        let (source, target) = (
            other.pool_range(other_start, len),
            self.pool_range(start, len),
        );
        // SAFETY: both ranges are mapped, as in `read` and `write`; `copy` lets them overlap.
        unsafe { ptr::copy(source, target, len) }
    }

    /// Starts fetching the headers of `len` bytes at `start` in the pool. Any position is harmless.
    #[inline]
    pub(crate) fn prefetch(&self, start: usize, len: usize, intent: Intent) {
        let position = self.layout.pool_offset().wrapping_add(start);
        let first = self.base.as_ptr().wrapping_add(position);
        prefetch_line(first, intent);
        if len > CACHE_LINE {
            prefetch_line(first.wrapping_add(CACHE_LINE), intent);
        }
    }
}

/// What prefetched bytes are wanted for. Writing also takes them from the other core's cache.
#[derive(Clone, Copy)]
pub(crate) enum Intent {
    Read,
    Write,
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn prefetch_line(line: *const u8, intent: Intent) {
    use std::arch::asm;
    // SAFETY: neither instruction faults or changes anything, at any address.
    unsafe {
        match intent {
            Intent::Read => {
                asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
            }
            Intent::Write => {
                asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
            }
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_line(_: *const u8, _: Intent) {}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the mapping from `map`, and every borrow of it has ended.
        let _ = unsafe { rustix::mm::munmap(self.base.as_ptr().cast(), self.layout.file_len()) };
    }
}

/// A frame's bytes in a [`Pool`], and the sole right to the pages under them.
///
/// Hand it back with [`send`](crate::ServiceEnd::send) or
/// [`recycle`](crate::ServiceEnd::recycle). Dropping it loses those pages until the channel closes.
#[derive(Debug)]
#[must_use = "a buffer that is neither sent nor recycled is lost to the pool"]
pub struct Buffer {
    start: usize,
    len: usize,
    /// Where the last of its pages ends.
    limit: usize,
    pool: u64,
}

impl Buffer {
    /// The length of the frame.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the frame has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Shortens the frame to `len` bytes, if it is longer.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    #[inline]
    pub(crate) fn start(&self) -> usize {
        self.start
    }

    #[inline]
    pub(crate) fn pages(&self) -> std::ops::Range<usize> {
        self.start / PAGE_SIZE..self.limit / PAGE_SIZE
    }
}

/// A service's view of its pages. Clones are cheap and keep the memory mapped, so a [`Buffer`] can
/// be used away from its channel.
#[derive(Clone, Debug)]
pub struct Pool {
    region: Arc<Region>,
    id: u64,
}

impl Pool {
    pub(crate) fn new(region: Region) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            region: Arc::new(region),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
        }
    }

    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        self.region.words()
    }

    #[inline]
    pub(crate) fn prefetch(&self, start: usize, len: usize, intent: Intent) {
        self.region.prefetch(start, len, intent);
    }

    /// Takes pages that no other buffer has and that the switch has given up. The service's end
    /// calls this once for each page that it takes from a free list or from the receive ring.
    #[inline]
    pub(crate) fn take(&self, start: usize, len: usize) -> Buffer {
        Buffer {
            start,
            len,
            limit: (start + len.max(1)).next_multiple_of(PAGE_SIZE),
            pool: self.id,
        }
    }

    /// Whether `buffer` is from this pool, and not from an earlier channel's.
    #[inline]
    pub fn owns(&self, buffer: &Buffer) -> bool {
        buffer.pool == self.id
    }

    /// The frame.
    ///
    /// # Panics
    /// If `buffer` is from another pool.
    #[inline]
    pub fn bytes<'a>(&'a self, buffer: &'a Buffer) -> &'a [u8] {
        // SAFETY: the range is mapped while `self` lives. The file is sealed, so only two mappings
        // can write it. The switch, which a service trusts, leaves these pages alone in its own,
        // and writing to them in ours takes `&mut Buffer`.
        unsafe { std::slice::from_raw_parts(self.locate(buffer), buffer.len) }
    }

    /// The frame, to edit.
    ///
    /// # Panics
    /// If `buffer` is from another pool.
    #[inline]
    pub fn bytes_mut<'a>(&'a self, buffer: &'a mut Buffer) -> &'a mut [u8] {
        // SAFETY: as in `bytes`, and no other buffer has these pages.
        unsafe { std::slice::from_raw_parts_mut(self.locate(buffer), buffer.len) }
    }

    /// Changes the frame's length, and tells whether its pages had the room. Added bytes are stale.
    #[inline]
    pub fn resize(&self, buffer: &mut Buffer, len: usize) -> bool {
        let fits = len <= buffer.limit - buffer.start;
        if fits {
            buffer.len = len;
        }
        fits
    }

    #[inline]
    fn locate(&self, buffer: &Buffer) -> *mut u8 {
        assert!(self.owns(buffer), "the buffer is from another channel");
        self.region.pool_range(buffer.start, buffer.len)
    }
}
