//! Bare acknowledgements that came without a ring of the doorbell, and wait to be received.

use std::time::Duration;

use usnet_channel::Wait;

use super::Engine;

/// Enough turns for those that can wait on all ring sets.
const CATCH_UP_TURNS: usize = 8;

#[derive(Default)]
pub(super) struct WaitingAcks {
    /// Whether the doorbell is armed for all frames but these.
    pub(super) are_unheard: bool,
    /// Since when any that are still in the channel may have waited.
    since: Option<Duration>,
    /// How many this turn has received.
    pub(super) received: usize,
}

impl WaitingAcks {
    /// The longest that one which is received at `now` may have waited.
    pub(super) fn lag(&self, now: Duration) -> Duration {
        now - self.since.unwrap_or(now)
    }

    pub(super) fn note_empty_channel(&mut self, now: Duration) {
        self.since = self.are_unheard.then_some(now);
    }

    /// Ends a turn of `frames`, and tells whether any of them would have rung the doorbell.
    pub(super) fn end_turn(&mut self, frames: usize) -> bool {
        let acks = std::mem::take(&mut self.received);
        frames > if self.are_unheard { acks } else { 0 }
    }
}

impl Engine {
    /// Whether the doorbell need not ring for bare acknowledgements.
    pub(crate) fn can_acks_wait(&self) -> bool {
        self.ip.wait() == Wait::Frames && self.tcp.can_acks_wait()
    }

    /// A timer must not take an acknowledgement for lost that has only been slept through.
    pub(super) fn receive_before_timers(&mut self) {
        let now = self.now();
        for _ in 0..CATCH_UP_TURNS {
            if self.waiting_acks.lag(now).is_zero()
                || self.tcp.deadline().is_none_or(|due| due > now)
            {
                return;
            }
            self.receive();
        }
    }
}
