//! Delivers what is still unsent when a stack or the process ends, as the kernel would have.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, TryLockError, Weak};
use std::time::{Duration, Instant};
use std::{mem, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use usnet_tcp::Error;

use super::{Guard, Runtime, process};

/// How long peers get to acknowledge what was written.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_micros(500);

static RUNTIMES: Mutex<Vec<Weak<Runtime>>> = Mutex::new(Vec::new());

pub(super) fn drain_at_exit(runtime: &Arc<Runtime>) {
    process::count_forks();
    let mut runtimes = RUNTIMES.lock().unwrap_or_else(PoisonError::into_inner);
    runtimes.retain(|runtime| runtime.strong_count() > 0);
    runtimes.push(Arc::downgrade(runtime));
}

pub(super) extern "C" fn at_exit() {
    let all = RUNTIMES.lock().unwrap_or_else(PoisonError::into_inner);
    let runtimes: Vec<_> = all.iter().filter_map(Weak::upgrade).collect();
    drop(all);
    let mut stacks: Vec<_> = (runtimes.iter())
        .filter(|runtime| !runtime.is_inherited())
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
            if state.lifeline.as_ref().is_some_and(has_hung_up) {
                continue;
            }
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

fn has_hung_up(socket: &OwnedFd) -> bool {
    let mut sockets = [PollFd::new(socket, PollFlags::RDHUP)];
    poll(&mut sockets, Some(&Timespec::default())) == Ok(1)
}

impl Runtime {
    /// Sets the socket whose hang-up ends any draining.
    pub(crate) fn set_lifeline(&self, socket: Option<OwnedFd>) {
        self.lock().lifeline = socket;
    }

    /// Delivers what is unsent, and lets go of the daemon or the device.
    pub(crate) fn shut_down(&self) {
        let mut stacks = [(self, self.lock())];
        drain(&mut stacks);
        let [(_, mut state)] = stacks;
        state.engine.unplug();
        if let Some(lifeline) = state.lifeline.take() {
            // A forked child may have a copy, so closing alone would not tell the daemon.
            let _ = rustix::net::shutdown(lifeline, rustix::net::Shutdown::Both);
        }
        drop(state);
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
