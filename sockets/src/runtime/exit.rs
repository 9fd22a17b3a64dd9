//! Delivers what is still unsent when a stack or the process ends, as the kernel would have.

#![expect(unsafe_code, reason = "std has no way to run code at exit")]

use std::sync::{Arc, Mutex, Once, PoisonError, TryLockError, Weak};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use usnet_tcp::Error;

use super::{Guard, Runtime};

/// How long peers get to acknowledge what was written.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_micros(500);

/// Each stack, with the process that made it: a forked child must leave its parent's alone.
static RUNTIMES: Mutex<Vec<(u32, Weak<Runtime>)>> = Mutex::new(Vec::new());

pub(super) fn drain_at_exit(runtime: &Arc<Runtime>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        // SAFETY: `at_exit` takes no arguments, lives as long as the program and does not unwind.
        unsafe { libc::atexit(at_exit) };
    });
    let mut runtimes = RUNTIMES.lock().unwrap_or_else(PoisonError::into_inner);
    runtimes.retain(|(_, runtime)| runtime.strong_count() > 0);
    runtimes.push((process::id(), Arc::downgrade(runtime)));
}

extern "C" fn at_exit() {
    let all = RUNTIMES.lock().unwrap_or_else(PoisonError::into_inner);
    let ours = all.iter().filter(|(owner, _)| *owner == process::id());
    let runtimes: Vec<_> = ours.filter_map(|(_, weak)| weak.upgrade()).collect();
    drop(all);
    let mut stacks: Vec<_> = (runtimes.iter())
        .filter_map(|runtime| Some((&**runtime, runtime.lock_if_possible()?)))
        .collect();
    drain(&mut stacks);
    // The locks stay taken, so that threads that still run never see their sockets closed.
    mem::forget(stacks);
    mem::forget(runtimes);
}

/// Closes every connection, and drives the stacks until their peers have everything.
fn drain(stacks: &mut [(&Runtime, Guard<'_>)]) {
    let deadline = Instant::now() + PATIENCE;
    for (_, state) in &mut *stacks {
        state.engine.tcp.close_all();
    }
    loop {
        let (mut done, mut busy) = (true, false);
        let late = Instant::now() >= deadline;
        for (runtime, state) in &mut *stacks {
            let engine = &mut state.engine;
            engine.set_time(runtime.clock());
            busy |= engine.receive();
            if late {
                engine.tcp.abort_where(Error::ConnectionAborted, |_| true);
            }
            engine.transmit();
            done &= engine.is_flushed();
        }
        if done || (late && Instant::now() >= deadline + 100 * PAUSE) {
            return;
        }
        if !busy {
            thread::sleep(PAUSE);
        }
    }
}

impl Runtime {
    /// Delivers what is unsent, and lets go of the daemon or the device.
    pub(crate) fn shut_down(&self) {
        let mut stacks = [(self, self.lock())];
        drain(&mut stacks);
        stacks[0].1.engine.unplug();
        drop(stacks);
        *self.control() = Default::default();
    }

    /// The exiting thread itself holds the lock if it exits from a closure that a socket called.
    fn lock_if_possible(&self) -> Option<Guard<'_>> {
        for _ in 0..2000 {
            match self.state.try_lock() {
                Ok(state) => return Some(state),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => thread::sleep(PAUSE),
            }
        }
        None
    }
}
