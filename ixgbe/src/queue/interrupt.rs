//! The eventfd behind an MSI-X vector.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use crate::Error;

/// Its calls cannot fail in a way that matters: at worst the sleeper looks again too early.
pub(crate) struct Interrupt(OwnedFd);

impl Interrupt {
    pub(crate) fn new() -> Result<Self, Error> {
        let created = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self(
            created.map_err(usnet_vfio::Error::during("create an eventfd"))?,
        ))
    }

    pub(crate) fn wait(&self, timeout: Duration) {
        let mut readable = [PollFd::new(&self.0, PollFlags::IN)];
        let _ = poll(&mut readable, timeout.try_into().ok().as_ref());
    }

    pub(crate) fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub(crate) fn raise(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl AsFd for Interrupt {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
