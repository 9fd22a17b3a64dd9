//! Spreads a window over its round trip, in bursts that are worth what each costs to send.

use super::Sender;
use crate::time::{MILLISECOND, Micros};

/// Shorter paths are not paced: their bursts are over before a timer could act.
const MIN_PACED_RTT: Micros = 2 * MILLISECOND;
/// A burst holds at least this much time's worth of data.
const BURST: Micros = MILLISECOND;
/// A burst wakes the owner, and its acknowledgements do again. So after slow start, one waits until
/// it has as many segments as a first flight.
const GATHERED_SEGMENTS: u32 = 10;
/// A small window still goes in so many bursts. With fewer, CUBIC would take it for unused.
const BURSTS_PER_RTT: u32 = 4;

impl Sender {
    /// How much of the `free` part of the congestion window may go now.
    pub(super) fn pace(&mut self, now: Micros, free: u32) -> u32 {
        let Some(bytes_per_rtt) = self.paced_bytes_per_rtt().filter(|_| free > 0) else {
            return free;
        };
        let (rtt, gathered) = (self.rtt.smoothed(), self.gathered_len());
        let mut due = self.paced_until.saturating_sub(BURST);
        if free < gathered.min(self.end().since(self.snd_nxt)) {
            due = due.max(self.sent_at + rtt / u64::from(BURSTS_PER_RTT));
        }
        if due > now {
            self.timers.resume_at = due;
            return 0;
        }
        let burst = u32::try_from(bytes_per_rtt * BURST / rtt).unwrap_or(u32::MAX);
        free.min(burst.max(gathered).max(2 * self.mss()))
    }

    /// Takes note of `len` bytes that have gone.
    pub(super) fn on_paced(&mut self, now: Micros, len: u32) {
        if let Some(bytes_per_rtt) = self.paced_bytes_per_rtt() {
            let duration = u64::from(len) * self.rtt.smoothed() / bytes_per_rtt;
            self.paced_until = self.paced_until.max(now) + duration;
        }
    }

    /// What a burst waits for. Short transfers and repairs wait for nothing.
    fn gathered_len(&self) -> u32 {
        match self.congestion.in_slow_start() || self.recovery.episode.is_some() {
            true => 0,
            false => (GATHERED_SEGMENTS * self.mss()).min(self.cwnd() / BURSTS_PER_RTT),
        }
    }

    /// Somewhat above the window, so that pacing spreads it out but never limits it.
    fn paced_bytes_per_rtt(&self) -> Option<u64> {
        if self.rtt.min < MIN_PACED_RTT {
            return None;
        }
        let window = u64::from(self.congestion.window());
        let is_paced = window > 10 * u64::from(self.mss());
        is_paced.then(|| match self.congestion.in_slow_start() {
            true => 2 * window,
            false => window + window / 4,
        })
    }
}
