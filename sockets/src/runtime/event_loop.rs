//! Lets an event loop's own thread drive the engine.
//!
//! After a [`Driver::turn`], non-blocking calls form a batch: they read no clock and make no system
//! call, and what they send leaves together. The loop takes another turn when it has served its
//! sockets. Should it not, the background thread takes over within a tick.

#![cfg_attr(not(all(feature = "mio", feature = "tokio")), allow(dead_code))]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use rustix::io::Errno;

use super::{Leader, Mode, Runtime};
use crate::engine::{Engine, Interest};
use crate::stack::Stack;

/// What a turn found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turn {
    /// A socket may have become ready.
    Busy,
    /// Nothing, but it is worth looking again.
    Idle,
    /// Nothing, for so long that the loop should sleep.
    Tired,
}

/// One event loop's hold on a stack.
pub(crate) struct Driver {
    stack: Stack,
    /// The engine's activity at the last turn.
    seen: u64,
    idle_since: Option<Duration>,
}

impl Driver {
    pub(crate) fn new(stack: Stack) -> Self {
        Self {
            stack,
            seen: 0,
            idle_since: None,
        }
    }

    /// Sends the last batch and receives the next, waking the sockets concerned.
    pub(crate) fn turn(&mut self) -> io::Result<Turn> {
        let runtime = self.stack.runtime();
        runtime.check_caller()?;
        let mut state = runtime.relock();
        if state.leader == Leader::Nobody {
            state.disarm();
        }
        state.looping = runtime.settings.background_thread;
        if state.looping && !std::mem::replace(&mut state.ticking, true) {
            runtime.events.interrupt();
        }
        state.batched = 0;
        state.engine.transmit();
        runtime.receive(&mut state);

        let (now, activity) = (state.engine.now(), state.engine.activity());
        let turn = if std::mem::replace(&mut self.seen, activity) != activity {
            if let Some(since) = self.idle_since.take() {
                state.spin.waited(now.saturating_sub(since));
            }
            Turn::Busy
        } else {
            let since = *self.idle_since.get_or_insert(now);
            match runtime.settings.busy_poll || state.spin.goes_on(since, now) {
                true => Turn::Idle,
                false => Turn::Tired,
            }
        };
        runtime.cover(&mut state);
        runtime.unlock(state);
        Ok(turn)
    }

    /// Lets other threads have the core, between two idle turns.
    pub(crate) fn give_way(&self) {
        let runtime = self.stack.runtime();
        runtime.unlock(runtime.give_way(runtime.relock()));
    }

    /// Leaves the engine to the background thread, and has `waker` woken when a turn is due.
    pub(crate) fn rest(&self, waker: &Waker) {
        let runtime = self.stack.runtime();
        let mut state = runtime.relock();
        (state.looping, state.has_tasks) = (false, true);
        match state.engine.activity() == self.seen {
            true => state.engine.register(Interest::Anything, waker),
            false => state.engine.woken.push(waker.clone()),
        }
        runtime.finish(state, false);
    }

    /// Has the calling thread `sleep`, which must end when `waker` is woken.
    ///
    /// If no other thread leads, `sleep` is given the doorbell and a time limit, and must end for
    /// those too. Frames then wake the loop itself, with no background thread in between.
    pub(crate) fn sleep(
        &self,
        waker: &Waker,
        sleep: impl FnOnce(Option<BorrowedFd<'_>>, Duration),
    ) {
        let runtime = self.stack.runtime();
        let mut state = runtime.relock();
        let alone = !runtime.settings.background_thread;
        (state.looping, state.has_tasks) = (false, true);
        state.engine.transmit();
        if state.leader != Leader::Nobody {
            if alone && !state.successors.iter().any(|known| known.will_wake(waker)) {
                state.successors.push(waker.clone());
            }
            runtime.cover(&mut state);
            runtime.unlock(state);
            return sleep(None, Duration::MAX);
        }

        let mut until = state.engine.deadline();
        if alone {
            until = until.min(runtime.chores.due());
        }
        let (timeout, mut ready) = (until.saturating_sub(state.engine.now()), Vec::new());
        state.armed = Some(state.engine.ip.wait());
        if state.engine.arm() && !timeout.is_zero() {
            state.leader = Leader::Asleep { until };
            runtime.set_watching(&mut state, false);
            runtime.unlock(state);
            sleep(Some(runtime.bell.as_fd()), timeout);
            runtime.bell.wait(Duration::ZERO, &mut ready);
            state = runtime.relock();
            state.leader = Leader::Nobody;
        }
        state.engine.ip.disarm();
        state.armed = None;
        runtime.dispatch(&mut state, &ready);
        let successors = std::mem::take(&mut state.successors);
        state.engine.woken.extend(successors);
        runtime.unlock(state);
    }
}

impl Runtime {
    /// Drives the engine until a frame has come, a kernel socket is ready or the time is up.
    ///
    /// What came since the last call counts too: a call on any socket may have received it.
    pub(crate) fn drive(&self, timeout: Option<Duration>) {
        let seen = self.driven.load(Relaxed);
        let _ = self.run(Mode::Block(timeout), Interest::Anything, |engine| {
            self.driven.store(engine.activity(), Relaxed);
            match engine.activity() == seen {
                true => Err(Errno::AGAIN.into()),
                false => Ok(()),
            }
        });
    }

    /// Runs `subscribe`, after which someone waits for the engine without being in a call.
    pub(crate) fn subscribe(&self, subscribe: impl FnOnce(&mut Engine)) -> io::Result<()> {
        self.check_caller()?;
        let mut state = self.lock();
        let batching = self.begin(&mut state, Mode::Now);
        state.has_tasks = true;
        subscribe(&mut state.engine);
        self.finish(state, batching);
        Ok(())
    }
}
