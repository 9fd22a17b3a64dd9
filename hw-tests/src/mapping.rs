//! A file mapped shared, for tests that play a service without the channel's own code.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use rustix::mm::{Advice, MapFlags, ProtFlags};

/// All of a file, mapped until the process ends.
#[derive(Debug)]
pub struct Mapping {
    address: usize,
    len: usize,
    memory: File,
}

impl Mapping {
    /// Maps `file` for reading and writing.
    pub fn new(file: impl AsFd) -> Self {
        let len = rustix::fs::fstat(&file)
            .unwrap()
            .st_size
            .try_into()
            .unwrap();
        let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let address = unsafe { rustix::mm::mmap(anywhere, len, access, MapFlags::SHARED, file, 0) };
        Self {
            address: address.unwrap().expose_provenance(),
            len,
            memory: File::options().write(true).open("/proc/self/mem").unwrap(),
        }
    }

    /// Writes `bytes` at `offset`.
    pub fn write(&self, offset: u64, bytes: &[u8]) {
        assert!(offset + bytes.len() as u64 <= self.len as u64);
        let address = self.address as u64 + offset;
        self.memory.write_all_at(bytes, address).unwrap();
    }

    /// Asks the kernel to free the memory under the whole mapping.
    pub fn remove_pages(&self) -> rustix::io::Result<()> {
        let address = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the range is this mapping, to which no reference exists.
        unsafe { rustix::mm::madvise(address, self.len, Advice::LinuxRemove) }
    }
}
