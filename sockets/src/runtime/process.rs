//! The hooks into the process that std does not offer: exit, fork and signal masks.

#![expect(unsafe_code, reason = "these exist only in the C library")]

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells a process from its forked children, without a system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Generation(u32);

impl Generation {
    pub(super) fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }
}

/// Has `at_exit` run when the process exits, and starts to count forks. Only the first call counts.
pub(super) fn hook(at_exit: extern "C" fn()) {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    static HOOKS: Once = Once::new();
    // SAFETY: both functions take no arguments, live as long as the program and do not unwind.
    // `in_child` neither locks nor allocates.
    HOOKS.call_once(|| unsafe {
        libc::atexit(at_exit);
        libc::pthread_atfork(None, None, Some(in_child));
    });
}

/// Runs `spawn` with every signal blocked, which the threads that it starts inherit.
///
/// A program that blocks a signal in all of its own threads, to wait for it, would otherwise be
/// killed by it through ours.
pub(super) fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and `before` is only written.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = spawn();
    // SAFETY: the call above, which cannot fail with these arguments, has initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    spawned
}
