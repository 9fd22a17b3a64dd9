//! The thread that drives the engine when no caller does.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Barrier, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::poller::Token;
use super::{Leader, Runtime, State, TICK, process};

impl Runtime {
    pub(crate) fn spawn_background(self: &Arc<Self>) -> io::Result<JoinHandle<()>> {
        let (runtime, (report, pinning)) = (self.clone(), mpsc::channel());
        // A blocking `recv` would use up the calling thread's `unpark` token.
        let reported = Arc::new(Barrier::new(2));
        let reporting = reported.clone();
        let run = move || {
            let pinned = runtime.settings.pin_thread();
            let goes_on = pinned.is_ok();
            let is_heard = report.send(pinned).is_ok();
            reporting.wait();
            if is_heard && goes_on {
                runtime.run_background();
            }
        };
        let builder = thread::Builder::new().name("usnet".into());
        let thread = process::without_signals(|| builder.spawn(run))?;
        reported.wait();
        pinning.try_recv().map_err(io::Error::other)??;
        Ok(thread)
    }

    pub(crate) fn stop_background(&self) {
        self.lock().stopping = true;
        self.events.interrupt();
    }

    fn run_background(&self) {
        let (mut ready, mut wake_at, mut ticking) = (Vec::new(), Duration::ZERO, false);
        loop {
            ready.clear();
            let timeout = wake_at.min(self.chores.due()).saturating_sub(self.clock());
            self.events.wait(timeout, &mut ready);
            if ready.contains(&Token::Control) || self.chores.due() <= self.clock() {
                self.control().do_chores(self);
            }
            if ticking && ready.is_empty() && self.clock() < self.next_tick() {
                wake_at = self.next_tick();
                continue;
            }
            let mut state = self.relock();
            if state.stopping {
                return;
            }
            ready.retain(|&token| token != Token::Control);
            wake_at = self.stand_in(&mut state, &mut ready);
            ticking = state.ticking && !wake_at.is_zero();
            self.unlock(state);
        }
    }

    fn next_tick(&self) -> Duration {
        Duration::from_nanos(self.last_turn.load(Ordering::Relaxed)) + TICK
    }

    /// Does what the callers have left undone, and returns when to look again.
    fn stand_in(&self, state: &mut State, ready: &mut Vec<Token>) -> Duration {
        let (rang, next_tick) = (ready.contains(&Token::Bell), self.next_tick());
        self.dispatch(state, ready);
        // A sleeping leader must find its own wake-up there.
        if rang && !matches!(state.leader, Leader::Asleep { .. }) {
            self.bell.wait(Duration::ZERO, ready);
            state.disarm();
        }
        state.ticking = state.engine.now() < next_tick;
        state.looping &= state.ticking;
        state.background_wakes = Duration::MAX;
        let leaderless = state.leader == Leader::Nobody;
        if leaderless {
            state.engine.receive();
            state.engine.transmit();
            state.background_wakes = state.engine.deadline();
        } else {
            // An event loop may have left a batch behind.
            state.engine.transmit();
            self.cover(state);
        }
        if leaderless && state.needs_doorbell() {
            if !self.watch(state) {
                return Duration::ZERO;
            }
        } else if rang {
            self.set_watching(state, false);
        }
        match state.ticking {
            true => next_tick,
            false => state.background_wakes,
        }
    }
}
