//! A channel's memory file, and the seals that leave mappings as the only way to change it.
//!
//! The file's size is sealed from birth. That leaves hole punching, by which a service could make a
//! worker fault or wait at will, and `write`, by which safe code could change pages that are lent
//! out. `F_SEAL_FUTURE_WRITE` ends both, but it also ends writable mapping, so it comes last.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals};
use rustix::io::Errno;

pub(crate) fn create(name: &str, len: usize) -> io::Result<OwnedFd> {
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file)
}

/// Adds the last seals, and tells whether this call did: for each file, at most one does.
///
/// It waits for the file's lock, which anyone with a descriptor can hold by a slow `write`.
pub(crate) fn seal(file: BorrowedFd<'_>) -> io::Result<bool> {
    match fcntl_add_seals(file, SealFlags::FUTURE_WRITE | SealFlags::SEAL) {
        Ok(()) => Ok(true),
        Err(Errno::PERM) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Whether only the mappings that exist can change the file. It never waits.
pub(crate) fn is_sealed(file: BorrowedFd<'_>) -> bool {
    fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::FUTURE_WRITE))
}

/// Reads one word without touching a mapping, which would wait while a hole is being punched.
pub(crate) fn read_word(file: impl AsFd, word: usize) -> io::Result<u64> {
    let mut bytes = [0; size_of::<u64>()];
    let position = word * bytes.len();
    rustix::io::pread(file, &mut bytes, position as u64)?;
    Ok(u64::from_ne_bytes(bytes))
}
