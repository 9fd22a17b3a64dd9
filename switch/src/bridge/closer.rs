//! Closes descriptors that a stack could have made slow to close.
//!
//! The last close of a lingering socket blocks for as long as its owner likes. So does that of a
//! Unix socket in whose queue such a socket waits.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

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
