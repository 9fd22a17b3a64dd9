//! Memory shared with a device: its registers, and the files that it reaches by DMA.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use volatile::VolatilePtr;

use crate::{Access, Error};

const HUGE_PAGE: usize = 2 << 20;

/// A shared mapping of part of a file.
#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and gives out nothing but raw and volatile pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: BorrowedFd<'_>, offset: u64, len: usize, access: Access) -> Result<Self, Errno> {
        let protection = match access {
            Access::Read => ProtFlags::READ,
            Access::ReadWrite => ProtFlags::READ | ProtFlags::WRITE,
        };
        let anywhere = ptr::null_mut();
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let start = unsafe { mmap(anywhere, len, protection, MapFlags::SHARED, file, offset) }?;
        let start = NonNull::new(start.cast()).ok_or(Errno::FAULT)?;
        Ok(Self { start, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is exactly what `new` mapped, and no reference into it outlives `self`.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// A memory file and its mapping. The file lets a simulated device map the same pages.
#[derive(Debug)]
pub struct Memory {
    file: OwnedFd,
    mapping: Mapping,
    access: Access,
}

impl Memory {
    /// At least `len` zeroed bytes, on huge pages if it would fill one and enough are free.
    pub fn new(len: usize) -> Result<Self, Error> {
        let huge = MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
        if len >= HUGE_PAGE
            && let Ok(memory) = Self::create(round_up(len, HUGE_PAGE), huge)
        {
            return Ok(memory);
        }
        Self::create(whole_pages(len), MemfdFlags::empty())
            .map_err(Error::during("allocate DMA memory"))
    }

    /// The first `len` bytes of somebody else's file, for a device to read and never write.
    pub fn read_only(file: BorrowedFd<'_>, len: usize) -> Result<Self, Error> {
        rustix::io::fcntl_dupfd_cloexec(file, 0)
            .and_then(|file| Self::map(file, whole_pages(len), Access::Read))
            .map_err(Error::during("map shared memory"))
    }

    fn create(len: usize, flags: MemfdFlags) -> Result<Self, Errno> {
        let file = memfd_create(
            "usnet-dma",
            flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        ftruncate(&file, len as u64)?;
        // Whoever is shown the file could otherwise cut it short under the mapping.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Self::map(file, len, Access::ReadWrite)
    }

    fn map(file: OwnedFd, len: usize, access: Access) -> Result<Self, Errno> {
        Ok(Self {
            mapping: Mapping::new(file.as_fd(), 0, len, access)?,
            file,
            access,
        })
    }

    /// The first byte, which is page-aligned.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.mapping.start
    }

    /// The length in bytes, a whole number of pages.
    #[inline]
    pub fn size(&self) -> usize {
        self.mapping.len
    }

    pub(crate) fn access(&self) -> Access {
        self.access
    }
}

impl AsFd for Memory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn whole_pages(len: usize) -> usize {
    // SAFETY: the call takes and returns plain integers.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    round_up(len, page.try_into().unwrap_or(4096))
}

/// A length that would overflow stays too long, for the kernel to refuse.
fn round_up(len: usize, unit: usize) -> usize {
    len.checked_next_multiple_of(unit).unwrap_or(usize::MAX)
}

/// A device's 32-bit little-endian registers.
#[derive(Debug)]
pub(crate) struct Bar(Mapping);

impl Bar {
    pub(crate) fn map(device: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self, Errno> {
        Mapping::new(device, offset, len, Access::ReadWrite).map(Self)
    }

    /// Reads all ones where there is no register, as the bus does.
    pub(crate) fn read(&self, offset: u32) -> u32 {
        let register = self.register(offset);
        register.map_or(u32::MAX, |register| u32::from_le(register.read()))
    }

    pub(crate) fn write(&self, offset: u32, value: u32) {
        if let Some(register) = self.register(offset) {
            register.write(value.to_le());
        }
    }

    fn register(&self, offset: u32) -> Option<VolatilePtr<'_, u32>> {
        let index = offset as usize / 4;
        // SAFETY: the index is that of an aligned word inside the mapping, which `self` keeps alive.
        (index < self.0.len / 4)
            .then(|| unsafe { VolatilePtr::new(self.0.start.cast().add(index)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_cannot_be_cut_short_through_its_file() {
        let memory = Memory::new(5000).unwrap();
        assert_eq!(ftruncate(&memory, 0), Err(Errno::PERM));
    }

    #[test]
    fn the_seals_are_final_and_no_other_program_inherits_the_file() {
        let memory = Memory::new(1).unwrap();
        assert_eq!(fcntl_add_seals(&memory, SealFlags::WRITE), Err(Errno::PERM));
        assert_eq!(
            rustix::io::fcntl_getfd(&memory),
            Ok(rustix::io::FdFlags::CLOEXEC)
        );
    }

    #[test]
    fn memory_is_unmapped_when_it_is_dropped() {
        let file = memfd_create("dropped", MemfdFlags::CLOEXEC).unwrap();
        let is_mapped = || {
            std::fs::read_to_string("/proc/self/maps")
                .unwrap()
                .contains("memfd:dropped")
        };
        let memory = Memory::read_only(file.as_fd(), 1).unwrap();
        assert!(is_mapped());
        drop(memory);
        assert!(!is_mapped());
    }
}
