//! Lets an event loop's own thread drive the engine.
//!
//! While traffic is dense, the non-blocking calls after a [`EventLoop::turn`] form a batch: they read
//! no clock and make no system call, and what they send leaves together. The loop takes another turn
//! when it has served its sockets. Should it not, the background thread takes over within a tick.
//!
//! Sparse traffic is not worth those ticks. Each call then sends for itself, and the background
//! thread only checks now and then that the loop still hears the doorbell.

#![cfg_attr(not(all(feature = "mio", feature = "tokio")), allow(dead_code))]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use rustix::io::Errno;

use super::{Mode, Runtime, State};
use crate::engine::{Engine, Interest};

/// The longest that frames go unattended if a loop stalls while traffic is sparse.
const PROMISE: Duration = Duration::from_millis(64);
/// With this much activity within a [`PERIOD`], traffic is dense: some dozen frames to a tick.
const DENSE: u64 = 256;
const PERIOD: Duration = Duration::from_millis(16);

/// Whatever keeps a stack running.
pub(crate) trait HasRuntime {
    fn runtime(&self) -> &Runtime;
}

/// What a turn found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turn {
    /// A socket may have become ready.
    Busy,
    /// The same, but traffic is so sparse that the loop may sleep as soon as it has served them.
    Sparse,
    /// Nothing, but it is worth looking again.
    Idle,
    /// Nothing, for so long that the loop should sleep.
    Sleep,
}

/// One event loop's hold on a stack, which `S` keeps alive.
pub(crate) struct EventLoop<S> {
    stack: S,
    /// The engine's activity at the last turn.
    seen: u64,
    /// Whether the doorbell can wake the loop itself.
    hears_doorbell: bool,
    pace: Pace,
}

/// Tells dense traffic from sparse.
#[derive(Default)]
struct Pace {
    period_ends: Duration,
    activity_at_start: u64,
    was_dense: bool,
}

impl Pace {
    fn is_dense(&mut self, now: Duration, activity: u64) -> bool {
        let is_dense = activity - self.activity_at_start >= DENSE;
        if now >= self.period_ends {
            self.was_dense = is_dense && now < self.period_ends + PERIOD;
            self.period_ends = now + PERIOD;
            self.activity_at_start = activity;
        }
        is_dense || self.was_dense
    }
}

impl<S: HasRuntime> EventLoop<S> {
    pub(crate) fn new(stack: S) -> Self {
        Self {
            stack,
            seen: 0,
            hears_doorbell: true,
            pace: Pace::default(),
        }
    }

    /// Lets `watch` make the doorbell end the loop's [`rest`](Self::rest), if it can.
    pub(crate) fn watch_doorbell<T>(
        &mut self,
        watch: impl FnOnce(BorrowedFd<'_>) -> Option<T>,
    ) -> Option<T> {
        let watched = watch(self.stack.runtime().bell.as_fd());
        self.hears_doorbell = watched.is_some();
        if !self.hears_doorbell {
            self.stack.runtime().lock().driver.add_deaf_task();
        }
        watched
    }

    /// Sends the last batch and receives the next, waking the sockets concerned.
    pub(crate) fn turn(&mut self) -> io::Result<Turn> {
        let runtime = self.stack.runtime();
        runtime.check_caller()?;
        let mut state = runtime.lock_now();
        let now = state.engine.now();
        let promise = self.hears_doorbell.then_some(now + PROMISE);
        let batch = self.pace.is_dense(now, state.engine.activity()) || promise.is_none();
        let (driver, io) = runtime.driver(&mut state);
        driver.begin_turn(promise, batch, io);
        state.engine.transmit();
        runtime.receive(&mut state);

        let activity = state.engine.activity();
        let has_news = std::mem::replace(&mut self.seen, activity) != activity;
        match has_news {
            true => state.spin.end_wait(now),
            false => state.spin.begin_wait(now),
        }
        let spins = runtime.settings.busy_poll || state.spin.goes_on(now);
        let turn = match has_news {
            true if spins || batch => Turn::Busy,
            true => Turn::Sparse,
            false if spins => Turn::Idle,
            false => Turn::Sleep,
        };
        let (driver, io) = runtime.driver(&mut state);
        driver.ensure_attended(io);
        runtime.unlock(state);
        Ok(turn)
    }

    /// Lets other threads have the core, between two idle turns.
    pub(crate) fn yield_now(&self) {
        let runtime = self.stack.runtime();
        runtime.unlock(runtime.yield_now(runtime.lock_now()));
    }

    /// Leaves the timers to the background thread, and has `waker` woken when a turn is due for any
    /// cause but a doorbell that the loop watches.
    pub(crate) fn rest(&self, waker: &Waker) {
        let runtime = self.stack.runtime();
        let mut state = runtime.lock_now();
        let now = state.engine.now();
        state.spin.begin_wait(now);
        let (driver, io) = runtime.driver(&mut state);
        driver.end_turns(io);
        match state.engine.activity() == self.seen {
            true => state.engine.register(Interest::Anything, waker),
            false => state.engine.woken.push(waker.clone()),
        }
        runtime.finish(state, false);
    }

    /// Has the calling thread `sleep`, which must end when `waker` is woken.
    ///
    /// If no other thread leads, `sleep` is given the doorbell and a time limit, and must end for
    /// those too. Frames then wake the loop itself, with no background thread in between. A turn
    /// must follow.
    pub(crate) fn sleep(
        &self,
        waker: &Waker,
        sleep: impl FnOnce(Option<BorrowedFd<'_>>, Duration),
    ) {
        let runtime = self.stack.runtime();
        let mut state = runtime.lock_now();
        let (driver, io) = runtime.driver(&mut state);
        driver.end_turns(io);
        state.engine.transmit();
        let until = runtime.next_duty(&state);
        let timeout = until.saturating_sub(state.engine.now());
        let (driver, io) = runtime.driver(&mut state);
        if let Some(lead) = driver.try_lead(io) {
            let (driver, io) = runtime.driver(&mut state);
            if !timeout.is_zero() && driver.fall_asleep(&lead, until, io) {
                runtime.unlock(state);
                sleep(Some(runtime.bell.as_fd()), timeout);
                let mut ready = Vec::new();
                runtime.bell.wait(Duration::ZERO, &mut ready);
                state = runtime.lock_now();
                let (driver, io) = runtime.driver(&mut state);
                driver.wake_up(&lead, io);
                runtime.dispatch(&mut state, &ready);
            }
            state.driver.resign(lead);
        } else {
            let (driver, io) = runtime.driver(&mut state);
            driver.follow(waker, io);
            runtime.unlock(state);
            sleep(None, Duration::MAX);
            state = runtime.lock();
            state.driver.stop_following();
        }
        let State { engine, driver, .. } = &mut *state;
        driver.stop_waiting(&mut engine.woken);
        runtime.unlock(state);
    }
}

impl Runtime {
    /// Drives the engine until a frame has come, a kernel socket is ready or the time is up.
    ///
    /// What came since the last call counts too: a call on any socket may have received it.
    pub(crate) fn drive(&self, timeout: Option<Duration>) {
        let seen = self.driven_activity.load(Relaxed);
        let _ = self.run(Mode::Block(timeout), Interest::Anything, |engine| {
            self.driven_activity.store(engine.activity(), Relaxed);
            match engine.activity() == seen {
                true => Err(Errno::AGAIN.into()),
                false => Ok(()),
            }
        });
    }

    /// Runs `subscribe`, after which someone waits for the engine without being in a call, and
    /// perhaps with no [`EventLoop`] to hear the doorbell.
    pub(crate) fn subscribe(
        &self,
        has_loop: bool,
        subscribe: impl FnOnce(&mut Engine),
    ) -> io::Result<()> {
        self.check_caller()?;
        let mut state = self.lock();
        let is_batched = self.begin(&mut state, Mode::Now);
        match has_loop {
            true => state.driver.add_task(),
            false => state.driver.add_deaf_task(),
        }
        subscribe(&mut state.engine);
        self.finish(state, is_batched);
        Ok(())
    }
}
