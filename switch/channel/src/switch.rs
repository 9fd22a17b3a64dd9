//! The switch's end of a channel, which believes nothing that it reads there.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags};

use crate::doorbell;
use crate::inlet::Inlet;
use crate::layout::{Layout, SERVICE_ASLEEP};
use crate::outlet::Outlet;
use crate::region::Region;
use crate::ring::BadIndex;

/// The switch's end of a channel, in halves, so that a frame can go from one channel's inlet to any
/// outlet. No method of either blocks, loops without a bound or allocates.
#[derive(Debug)]
pub struct SwitchEnd {
    /// Frames from the service.
    pub inlet: Inlet,
    /// Frames to the service.
    pub outlet: Outlet,
}

/// What the two halves have in common.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) region: Region,
    service_doorbell: OwnedFd,
}

impl Shared {
    /// After publishing: wakes the service if it sleeps waiting for `reason`.
    #[inline]
    pub(crate) fn wake_service(&self, reason: u64) {
        if SERVICE_ASLEEP.claim(self.region.words(), reason) {
            doorbell::ring(&self.service_doorbell);
        }
    }
}

/// A service broke the rules of its rings. The switch detaches it, and nobody else notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Broken {
    /// An index is further from the switch's own than a ring is long.
    #[error("a ring index is out of range")]
    Index,
    /// An entry names bytes that are not inside one page of the pool.
    #[error("a ring entry points outside its page or the pool")]
    OutsidePage,
    /// A frame has more bytes or descriptors than the longest needs.
    #[error("a frame is longer than the longest allowed")]
    LongChain,
    /// The service has queued more pages than it has.
    #[error("the completion ring is full")]
    Uncollected,
}

impl From<BadIndex> for Broken {
    fn from(_: BadIndex) -> Self {
        Self::Index
    }
}

/// What a service needs to open its end.
#[derive(Debug)]
pub struct Handover {
    /// The size of the pool.
    pub pages: u32,
    /// The memory, the descriptor that the service waits on, and the one that wakes the switch.
    pub descriptors: [OwnedFd; 3],
}

/// Makes a channel with a pool of `pages`: a power of two from [`MIN_PAGES`](crate::MIN_PAGES) to
/// [`MAX_PAGES`](crate::MAX_PAGES).
pub fn pair(pages: u32) -> io::Result<(SwitchEnd, Handover)> {
    let layout = Layout::new(pages)?;
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let memory = rustix::fs::memfd_create("usnet-channel", flags)?;
    rustix::fs::ftruncate(&memory, layout.file_len() as u64)?;
    rustix::fs::fcntl_add_seals(
        &memory,
        SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
    )?;
    let shared = Arc::new(Shared {
        region: Region::map(memory.as_fd(), layout)?,
        service_doorbell: doorbell::new()?,
    });
    let own_doorbell = doorbell::new()?;
    let listener = doorbell::listener(&shared.service_doorbell)?;
    let descriptors = [memory, listener, own_doorbell.try_clone()?];
    let end = SwitchEnd {
        inlet: Inlet::new(Arc::clone(&shared), own_doorbell),
        outlet: Outlet::new(shared),
    };
    Ok((end, Handover { pages, descriptors }))
}

impl Handover {
    /// The memory file and its length.
    pub fn memory(&self) -> (BorrowedFd<'_>, usize) {
        let pages = self.pages as usize;
        (self.descriptors[0].as_fd(), Layout { pages }.file_len())
    }
}
