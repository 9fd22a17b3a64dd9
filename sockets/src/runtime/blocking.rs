//! A thread in a blocking call, as the leader or parked behind it.

use std::io;
use std::task::Waker;
use std::thread;
use std::time::Duration;

use super::driver::Lead;
use super::poller::Poller;
use super::sleeper::Sleeper;
use super::streak::Streak;
use super::{Guard, Runtime, State};
use crate::engine::{Engine, Interest};
use crate::error::would_block;

/// One thread's wait, across the wake-ups that turn out to be for nothing.
struct Waiting<'a> {
    sleeper: &'a Sleeper,
    waker: &'a Waker,
    deadline: Duration,
    streak: Streak,
}

/// Calls for a stand-in if a caller's closure panics, since that thread may have been the leader.
struct WakeOnPanic<'a>(&'a Poller);

impl Drop for WakeOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.interrupt();
        }
    }
}

impl Runtime {
    pub(super) fn block<'a, T>(
        &'a self,
        mut state: Guard<'a>,
        interest: Interest,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Engine) -> io::Result<T>,
    ) -> (Guard<'a>, io::Result<T>) {
        let (sleeper, waker) = Sleeper::current();
        let now = state.engine.now();
        let mut waiting = Waiting {
            sleeper: &sleeper,
            waker: &waker,
            deadline: now.saturating_add(timeout.unwrap_or(Duration::MAX)),
            streak: Streak::default(),
        };
        let _stand_in = WakeOnPanic(&self.events);
        loop {
            state.engine.register(interest, &waker);
            state = self.wait(state, &mut waiting);
            let result = attempt(&mut state.engine);
            if !would_block(&result) || state.engine.now() >= waiting.deadline {
                let State { engine, driver, .. } = &mut *state;
                engine.unregister(interest, &waker);
                driver.stop_waiting(&mut engine.woken);
                return (state, result);
            }
        }
    }

    /// Returns, without the lead, once the thread was woken or its time is up.
    fn wait<'a>(&'a self, mut state: Guard<'a>, waiting: &mut Waiting<'_>) -> Guard<'a> {
        let mut lead = None;
        while !state.engine.take_woken(waiting.waker)
            && !waiting.sleeper.take_wake()
            && state.engine.now() < waiting.deadline
        {
            let (driver, io) = self.driver(&mut state);
            lead = lead.or_else(|| driver.try_lead(io));
            state.engine.transmit();
            if state.engine.take_woken(waiting.waker) {
                break;
            }
            if let Some(lead) = lead.take_if(|_| self.should_resign(&state, waiting)) {
                state.driver.resign(lead);
            }
            state = match &lead {
                Some(lead) => self.lead(state, lead, waiting),
                None => self.follow(state, waiting),
            };
        }
        if let Some(lead) = lead {
            // A wait that has timed out is charged too.
            let now = state.engine.now();
            state.spin.end_wait(now);
            state.driver.resign(lead);
        }
        state
    }

    /// The background thread must stand in until the busy thread waits again. That costs system
    /// calls around each sleep, so it pays only while waits are short enough to spin.
    fn should_resign(&self, state: &State, waiting: &mut Waiting<'_>) -> bool {
        self.settings.background_thread
            && state.driver.has_followers()
            && (self.settings.busy_poll || state.spin.is_in_credit())
            && waiting.streak.extend(&state.engine.woken)
    }

    /// Yields or sleeps, and then receives. What that calls for is sent after the caller's attempt.
    fn lead<'a>(&'a self, mut state: Guard<'a>, lead: &Lead, waiting: &Waiting<'_>) -> Guard<'a> {
        let now = state.engine.now();
        state.spin.begin_wait(now);
        let mut state = if self.settings.busy_poll || state.spin.goes_on(now) {
            self.yield_now(state)
        } else {
            self.sleep(state, lead, waiting)
        };
        if self.receive_as_leader(&mut state) {
            let now = state.engine.now();
            state.spin.end_wait(now);
        }
        state
    }

    /// Lets other threads have the lock and the core.
    pub(super) fn yield_now<'a>(&'a self, state: Guard<'a>) -> Guard<'a> {
        let before = state.engine.now();
        self.unlock(state);
        thread::yield_now();
        let mut state = self.lock_now();
        let now = state.engine.now();
        state.spin.yielded(before, now);
        state
    }

    fn sleep<'a>(&'a self, mut state: Guard<'a>, lead: &Lead, waiting: &Waiting<'_>) -> Guard<'a> {
        let until = waiting.deadline.min(self.next_duty(&state));
        let timeout = until.saturating_sub(state.engine.now());
        let (driver, io) = self.driver(&mut state);
        let may_sleep = !timeout.is_zero() && driver.fall_asleep(lead, until, io);
        self.unlock(state);
        let mut ready = Vec::new();
        if may_sleep {
            (waiting.sleeper).poll(&self.bell, || self.bell.wait(timeout, &mut ready));
        }
        let mut state = self.lock_now();
        let (driver, io) = self.driver(&mut state);
        driver.wake_up(lead, io);
        self.dispatch(&mut state, &ready);
        state
    }

    fn follow<'a>(&'a self, mut state: Guard<'a>, waiting: &Waiting<'_>) -> Guard<'a> {
        let timeout = waiting.deadline.saturating_sub(state.engine.now());
        let (driver, io) = self.driver(&mut state);
        driver.follow(waiting.waker, io);
        self.unlock(state);
        (waiting.sleeper).park((waiting.deadline != Duration::MAX).then_some(timeout));
        let mut state = self.lock_now();
        state.driver.stop_following();
        state
    }
}
