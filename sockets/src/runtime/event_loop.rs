//! Lets an event loop's own thread drive the engine.
//!
//! After [`Runtime::spin`] has returned true, non-blocking calls form a batch: they read no clock
//! and make no system call, and what they send leaves together. The loop calls `spin` again when it
//! has served its sockets. Should it not, the background thread takes over within a tick.

use std::time::Duration;

use rustix::io::Errno;

use super::{Leader, Mode, Runtime};
use crate::engine::Interest;

impl Runtime {
    /// Sends the last batch and receives the next, waking the sockets concerned. If no frame is
    /// there, it looks for a short while, unless `hurry` says that the loop has other work.
    ///
    /// Returns false if none came. The loop may then sleep in its own way: the background thread
    /// has taken over and will call the wakers.
    pub(crate) fn spin(&self, mut hurry: impl FnMut() -> bool) -> bool {
        if self.is_inherited() {
            return false;
        }
        let mut state = self.relock();
        let idle_since = state.rested_since.take().unwrap_or(state.engine.now());
        if state.leader == Leader::Nobody {
            state.disarm();
        }
        state.looping = self.settings.background_thread;
        if state.looping && !std::mem::replace(&mut state.ticking, true) {
            self.events.interrupt();
        }
        loop {
            state.batched = 0;
            state.engine.transmit();
            let now = state.engine.now();
            if self.receive(&mut state) {
                state.spin.waited(now.saturating_sub(idle_since));
                break;
            }
            if !state.engine.woken.is_empty() || hurry() {
                break;
            }
            if !self.settings.busy_poll && !state.spin.goes_on(idle_since, now) {
                state.looping = false;
                state.rested_since = Some(idle_since);
                self.finish(state, false);
                return false;
            }
            state = self.give_way(state);
        }
        self.finish(state, self.settings.background_thread);
        true
    }

    /// Drives the engine until a frame has come, a kernel socket is ready or the time is up.
    pub(crate) fn drive(&self, timeout: Option<Duration>) {
        let mut seen = None;
        let _ = self.run(Mode::Block(timeout), Interest::Anything, |engine| {
            match *seen.get_or_insert(engine.activity()) == engine.activity() {
                true => Err(Errno::AGAIN.into()),
                false => Ok(()),
            }
        });
    }
}
