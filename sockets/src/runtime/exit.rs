//! Delivers what is still unsent when a stack or the process ends, as the kernel would have.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{mem, thread};

use usnet_tcp::Error;

use super::control::Control;
use super::process::ProcessLocal;
use super::{Guard, Runtime, try_lock};
use crate::settings::Attachment;

/// How long peers get to acknowledge any of what was written, and a daemon that has gone to return.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often they get that, if they keep reading. It ends well before systemd would kill us.
const MAX_ROUNDS: usize = 6;
/// How long the resets for the remaining peers then get to leave.
const RESET_PATIENCE: Duration = Duration::from_millis(50);
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_micros(500);

static RUNTIMES: ProcessLocal<Mutex<Vec<Weak<Runtime>>>> = ProcessLocal::new();

fn runtimes() -> MutexGuard<'static, Vec<Weak<Runtime>>> {
    RUNTIMES
        .get()
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
}

/// A stack that no other thread drives any more.
struct LockedStack<'a> {
    runtime: &'a Runtime,
    /// None while another thread is stuck in greeting a daemon.
    control: Option<MutexGuard<'a, Control>>,
    state: Guard<'a>,
}

pub(super) fn drain_at_exit(runtime: &Arc<Runtime>) {
    if runtime.has_outside_peers() {
        let mut runtimes = runtimes();
        runtimes.retain(|runtime| runtime.strong_count() > 0);
        runtimes.push(Arc::downgrade(runtime));
    }
}

pub(super) extern "C" fn at_exit() {
    let runtimes: Vec<_> = runtimes().iter().filter_map(Weak::upgrade).collect();
    let mut stacks: Vec<_> = (runtimes.iter())
        .filter_map(|runtime| {
            Some(LockedStack {
                runtime,
                control: lock_if_possible(&runtime.control),
                state: lock_if_possible(&runtime.state)?,
            })
        })
        .collect();
    drain(&mut stacks);
    // The locks stay taken, so that threads that still run never see their sockets closed.
    mem::forget(stacks);
    mem::forget(runtimes);
}

/// The exiting thread itself holds a stack's lock if it exits from a closure that a socket called.
fn lock_if_possible<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match try_lock(mutex) {
            None if Instant::now() < deadline => thread::sleep(PAUSE),
            guard => return guard,
        }
    }
}

/// Closes every connection, and drives the stacks until their peers have everything.
fn drain(stacks: &mut [LockedStack<'_>]) {
    let undelivered = |stacks: &[LockedStack<'_>]| -> u64 {
        (stacks
            .iter()
            .map(|it| it.state.engine.tcp.counters().undelivered))
        .sum()
    };
    let before = undelivered(stacks);
    for stack in &mut *stacks {
        stack.hand_over_queues();
        stack.state.engine.tcp.close_all();
    }
    if !drive_while_peers_read(stacks) {
        for stack in &mut *stacks {
            (stack.state.engine.tcp).abort_where(Error::ConnectionAborted, |_| true);
        }
        drive_until_flushed(stacks, RESET_PATIENCE);
    }
    if let lost @ 1.. = undelivered(stacks) - before {
        log::warn!("{lost} connections have ended with written data that no peer acknowledged");
    }
}

/// Returns whether the peers have everything.
fn drive_while_peers_read(stacks: &mut [LockedStack<'_>]) -> bool {
    let unacknowledged = |stacks: &[LockedStack<'_>]| -> u64 {
        stacks
            .iter()
            .map(|it| it.state.engine.tcp.unacknowledged())
            .sum()
    };
    for _ in 0..MAX_ROUNDS {
        let before = unacknowledged(stacks);
        if drive_until_flushed(stacks, PATIENCE) {
            return true;
        }
        if unacknowledged(stacks) >= before {
            break;
        }
    }
    false
}

fn drive_until_flushed(stacks: &mut [LockedStack<'_>], patience: Duration) -> bool {
    let deadline = Instant::now() + patience;
    loop {
        let mut is_flushed = true;
        let mut is_busy = false;
        for stack in &mut *stacks {
            let engine = &mut stack.state.engine;
            engine.set_time(stack.runtime.clock());
            is_busy |= engine.receive();
            engine.transmit();
            if !engine.is_flushed() {
                is_flushed = false;
                stack.follow_daemon();
            }
        }
        if is_flushed || Instant::now() >= deadline {
            return is_flushed;
        }
        if !is_busy {
            thread::sleep(PAUSE);
        }
    }
}

impl LockedStack<'_> {
    fn hand_over_queues(&mut self) {
        if let Some(control) = &mut self.control {
            let engine = &mut self.state.engine;
            for listener in engine.claimed_listeners().collect::<Vec<_>>() {
                control.hand_over(self.runtime, engine, listener);
            }
            self.runtime.apply_changes(control, &mut self.state);
        }
    }

    /// Does the background thread's part, so that a restart of the daemon loses nothing.
    fn follow_daemon(&mut self) {
        if let Some(control) = &mut self.control {
            control.take_questions(&mut self.state.engine);
            control.maintain(self.runtime);
            self.runtime.apply_changes(control, &mut self.state);
        }
    }
}

impl Runtime {
    /// Delivers what is unsent, and lets go of the daemon or the device.
    pub(crate) fn shut_down(&self) {
        let mut stacks = [LockedStack {
            runtime: self,
            control: Some(self.lock_control()),
            state: self.lock(),
        }];
        if self.has_outside_peers() {
            drain(&mut stacks);
        }
        let [mut stack] = stacks;
        stack.state.engine.unplug();
        if let Some(control) = &mut stack.control {
            control.hang_up();
        }
    }

    /// The two stacks of a pair end together, which leaves nobody to deliver to.
    fn has_outside_peers(&self) -> bool {
        !matches!(self.settings.attachment, Attachment::Memory)
    }
}
