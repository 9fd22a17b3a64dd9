//! A thread in a blocking call, as the leader or parked behind it.

use std::io;
use std::task::Waker;
use std::thread;
use std::time::Duration;

use super::favourite::Favourite;
use super::sleeper::Sleeper;
use super::{Guard, Leader, Runtime, State};
use crate::engine::{Engine, Interest};
use crate::error::would_block;

/// One thread's wait, across the wake-ups that turn out to be for nothing.
pub(super) struct Waiting<'a> {
    sleeper: &'a Sleeper,
    waker: &'a Waker,
    deadline: Duration,
    leading: bool,
    idle_since: Duration,
    favourite: Favourite,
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
            leading: false,
            idle_since: now,
            favourite: Favourite::default(),
        };
        loop {
            state.engine.register(interest, &waker);
            state = self.wait(state, &mut waiting);
            // The lead is given up first, in case the attempt panics in a caller's closure.
            if std::mem::take(&mut waiting.leading) {
                state.leader = Leader::Nobody;
            }
            let result = attempt(&mut state.engine);
            if !would_block(&result) || state.engine.now() >= waiting.deadline {
                state.engine.unregister(interest, &waker);
                if state.leader == Leader::Nobody {
                    let state = &mut *state;
                    state.engine.woken.append(&mut state.successors);
                }
                return (state, result);
            }
        }
    }

    /// Returns once the thread was woken or its time is up.
    fn wait<'a>(&'a self, mut state: Guard<'a>, waiting: &mut Waiting<'_>) -> Guard<'a> {
        while !state.engine.take_woken(waiting.waker)
            && !waiting.sleeper.take_wake()
            && state.engine.now() < waiting.deadline
        {
            if state.leader == Leader::Nobody {
                state.leader = Leader::Awake;
                waiting.leading = true;
                state.disarm();
            }
            state.engine.transmit();
            if state.engine.take_woken(waiting.waker) {
                break;
            }
            if waiting.leading && self.should_resign(&state, waiting) {
                (state.leader, waiting.leading) = (Leader::Nobody, false);
            }
            state = match waiting.leading {
                true => self.lead(state, waiting),
                false => self.follow(state, waiting),
            };
        }
        state
    }

    /// The background thread must be there to cover until the favourite waits again. That costs
    /// system calls around each sleep, so it pays only while waits are short enough to spin.
    fn should_resign(&self, state: &State, waiting: &mut Waiting<'_>) -> bool {
        let now = state.engine.now();
        self.settings.background_thread
            && state.parked > 0
            && (self.settings.busy_poll || state.spin.goes_on(now, now))
            && waiting.favourite.should_lead(&state.engine.woken)
    }

    /// Yields or sleeps, and then receives. What that calls for is sent after the caller's attempt.
    fn lead<'a>(&'a self, mut state: Guard<'a>, waiting: &mut Waiting<'_>) -> Guard<'a> {
        let now = state.engine.now();
        state = if self.settings.busy_poll || state.spin.goes_on(waiting.idle_since, now) {
            self.give_way(state)
        } else {
            self.sleep(state, waiting)
        };
        if self.receive(&mut state) {
            let now = state.engine.now();
            state.spin.waited(now.saturating_sub(waiting.idle_since));
            waiting.idle_since = now;
        }
        state
    }

    /// Lets other threads have the lock and the core.
    pub(super) fn give_way<'a>(&'a self, state: Guard<'a>) -> Guard<'a> {
        let before = state.engine.now();
        self.unlock(state);
        thread::yield_now();
        let mut state = self.relock();
        let now = state.engine.now();
        state.spin.yielded(before, now);
        state
    }

    fn sleep<'a>(&'a self, mut state: Guard<'a>, waiting: &Waiting<'_>) -> Guard<'a> {
        let mut until = waiting.deadline.min(state.engine.deadline());
        if !self.settings.background_thread {
            until = until.min(self.chores.due());
        }
        let timeout = until.saturating_sub(state.engine.now());
        let mut ready = Vec::new();
        state.armed = Some(state.engine.ip.wait());
        if state.engine.arm() && !timeout.is_zero() {
            state.leader = Leader::Asleep { until };
            self.set_watching(&mut state, false);
            self.unlock(state);
            (waiting.sleeper).poll(&self.bell, || self.bell.wait(timeout, &mut ready));
        } else {
            self.unlock(state);
        }
        let mut state = self.relock();
        state.leader = Leader::Awake;
        state.engine.ip.disarm();
        state.armed = None;
        self.dispatch(&mut state, &ready);
        state
    }

    fn follow<'a>(&'a self, mut state: Guard<'a>, waiting: &Waiting<'_>) -> Guard<'a> {
        let timeout = waiting.deadline.saturating_sub(state.engine.now());
        let is_known = |successor: &Waker| successor.will_wake(waiting.waker);
        if !self.settings.background_thread && !state.successors.iter().any(is_known) {
            state.successors.push(waiting.waker.clone());
        }
        state.parked += 1;
        self.cover(&mut state);
        self.unlock(state);
        (waiting.sleeper).park((waiting.deadline != Duration::MAX).then_some(timeout));
        let mut state = self.relock();
        state.parked -= 1;
        state
    }

    pub(super) fn relock(&self) -> Guard<'_> {
        let mut state = self.lock();
        state.engine.set_time(self.clock());
        state
    }
}
