//! The thread that drives the engine when no caller does.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Barrier, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::driver::Pause;
use super::poller::Token;
use super::{Runtime, TICK, process, try_lock};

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
        let mut state = self.lock();
        let (driver, io) = self.driver(&mut state);
        driver.stop_background(io);
    }

    fn run_background(&self) {
        let mut ready = Vec::new();
        let mut pause = Pause::Until(Duration::ZERO);
        loop {
            let wake_at = match pause {
                Pause::Tick => self.next_tick(),
                Pause::Until(time) => time,
            };
            let timeout = wake_at.min(self.upkeep.due()).saturating_sub(self.clock());
            ready.clear();
            self.events.wait(timeout, &mut ready);
            if ready.contains(&Token::Control) || self.upkeep.due() <= self.clock() {
                match try_lock(&self.control) {
                    Some(control) => self.do_upkeep(control),
                    // A caller is waiting for the daemon, and sockets must not wait with it.
                    None => self.upkeep.postpone(self.clock() + TICK),
                }
            }
            // While calls keep coming, the lock is left to them.
            if pause == Pause::Tick && ready.is_empty() && self.clock() < self.next_tick() {
                continue;
            }
            ready.retain(|&token| token != Token::Control);
            let mut state = self.lock_now();
            self.dispatch(&mut state, &ready);
            let now = state.engine.now();
            let (driver, io) = self.driver(&mut state);
            match driver.stand_in(
                now,
                ready.contains(&Token::Bell),
                now < self.next_tick(),
                io,
            ) {
                Some(next) => pause = next,
                None => return,
            }
            self.unlock(state);
        }
    }

    fn next_tick(&self) -> Duration {
        Duration::from_nanos(self.last_call.load(Ordering::Relaxed)) + TICK
    }
}
