//! A file of the driver's memory, mapped so that the card can reach it.
//!
//! The driver changes this memory at any time, so no reference to it is ever formed: bytes are
//! copied in and out, and descriptor words are atomic.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{self, MapFlags, ProtFlags};

pub(crate) struct Memory {
    base: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and every access allows for concurrent writers.
unsafe impl Send for Memory {}
// SAFETY: as for `Send`.
unsafe impl Sync for Memory {}

impl Memory {
    /// Maps the first `len` bytes of `file`. A service's is sealed against new writable mappings.
    pub(crate) fn new(file: BorrowedFd<'_>, len: usize, is_writable: bool) -> io::Result<Self> {
        let mut protection = ProtFlags::READ;
        protection.set(ProtFlags::WRITE, is_writable);
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0) };
        let base = base?.cast();
        Ok(Self { base, len })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.base.wrapping_add(offset)
    }

    pub(crate) fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `at` checked the bounds, and `into` cannot lie in a mapping that is never lent.
        unsafe {
            ptr::copy_nonoverlapping(self.at(offset, into.len()), into.as_mut_ptr(), into.len())
        }
    }

    pub(crate) fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), self.at(offset, from.len()), from.len()) }
    }

    /// Stores a little-endian word in one piece, after everything written before it.
    pub(crate) fn publish(&self, offset: usize, word: u64) {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the word is aligned and inside the mapping, which outlives this call.
        let atomic = unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) };
        atomic.store(word.to_le(), Ordering::Release);
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `new`, and nothing points into it any more.
        let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
    }
}
