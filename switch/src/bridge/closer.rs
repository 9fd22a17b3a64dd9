//! Closes descriptors that a stack could have made slow to close.
//!
//! [`ClientFd`] cuts lingering short, but a file in the stack's own file system may still block.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::client_fd::ClientFd;
use crate::sandbox::{self, Role};

const MAX_THREADS: usize = 256;

static THREADS: AtomicUsize = AtomicUsize::new(0);

/// A place among the [`MAX_THREADS`].
struct Place;

impl Drop for Place {
    fn drop(&mut self) {
        THREADS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Whether [`close`] would have to do its work on the caller's thread.
pub(super) fn is_backed_up() -> bool {
    THREADS.load(Ordering::Relaxed) >= MAX_THREADS
}

/// Closes `descriptors` on a thread of their own, if one can be had.
pub(super) fn close(descriptors: Vec<OwnedFd>) {
    let descriptors = Vec::from_iter(descriptors.into_iter().map(ClientFd::from));
    if descriptors.is_empty() || is_backed_up() {
        return;
    }
    THREADS.fetch_add(1, Ordering::Relaxed);
    let work = (descriptors, Place);
    let builder = thread::Builder::new().name("bridge-close".into());
    let _ = builder.spawn(move || {
        sandbox::confine(Role::Closer);
        drop(work);
    });
}
