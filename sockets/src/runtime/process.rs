//! The hooks into the process that std does not offer: exit, fork and signal masks.

#![expect(unsafe_code, reason = "these exist only in the C library")]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells a process from its forked children, without a system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Generation(u32);

impl Generation {
    pub(super) fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }
}

/// A static of which a forked child gets a new one, since a thread of its parent may have had the
/// old one locked or half made.
pub(crate) struct ProcessLocal<T: 'static> {
    /// Null, or a box that is never freed or written again.
    current: AtomicPtr<(Generation, T)>,
    shares: PhantomData<&'static T>,
}

impl<T: Default> ProcessLocal<T> {
    pub(crate) const fn new() -> Self {
        Self {
            current: AtomicPtr::new(ptr::null_mut()),
            shares: PhantomData,
        }
    }

    pub(crate) fn get(&self) -> &'static T {
        loop {
            let old = self.current.load(Ordering::Acquire);
            // SAFETY: it is null or a leaked box, whose writing the load is ordered after.
            if let Some((generation, value)) = unsafe { old.as_ref() }
                && *generation == Generation::current()
            {
                return value;
            }
            let new = Box::into_raw(Box::new((Generation::current(), T::default())));
            // A thread that loses this race leaks one empty value.
            let _ = (self.current).compare_exchange(old, new, Ordering::AcqRel, Ordering::Relaxed);
        }
    }
}

/// A constructor, so that no fork can fall in the middle of it.
#[used]
// SAFETY: the section holds pointers to functions that may ignore their arguments and do not unwind.
#[unsafe(link_section = ".init_array.00101")]
static AT_START: extern "C" fn() = count_forks;

/// A destructor, which unlike an `atexit` handler runs after all of those, so that they can use
/// sockets. The low number puts it after the program's other destructors too.
#[used]
// SAFETY: the section holds pointers to functions that take no arguments and do not unwind.
#[unsafe(link_section = ".fini_array.00101")]
static AT_EXIT: extern "C" fn() = super::exit::at_exit;

extern "C" fn count_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: `in_child` takes no arguments, lives as long as the program and does not unwind.
    // It neither locks nor allocates.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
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
