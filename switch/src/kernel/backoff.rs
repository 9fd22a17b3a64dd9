//! Keeps the daemon out of an endless fight with a network manager.

use std::time::{Duration, Instant};

/// Repairs that happen at once, before any pause.
const BURST: u32 = 12;
const LONGEST_PAUSE: Duration = Duration::from_secs(64);
/// This long without a repair, beyond the last pause, starts the count afresh.
const QUIET: Duration = Duration::from_secs(30);

pub(super) struct Backoff {
    count: u32,
    next: Instant,
}

impl Backoff {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            count: 0,
            next: now,
        }
    }

    pub(super) fn allows(&self, now: Instant) -> bool {
        self.next <= now
    }

    pub(super) fn next(&self) -> Instant {
        self.next
    }

    /// Counts a repair, and returns the pause before the next.
    pub(super) fn record(&mut self, now: Instant) -> Duration {
        if self.next + QUIET <= now {
            self.count = 0;
        }
        self.count = self.count.saturating_add(1);
        let pause = self
            .count
            .checked_sub(BURST)
            .map_or(Duration::ZERO, |beyond| {
                Duration::from_secs(2u64.saturating_pow(beyond)).min(LONGEST_PAUSE)
            });
        self.next = now + pause;
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_a_limit_and_are_forgiven() {
        let mut backoff = Backoff::new(Instant::now());
        let pauses: Vec<u64> = (0..100)
            .map(|_| backoff.record(backoff.next()).as_secs())
            .collect();
        assert_eq!(pauses[9..14], [0, 0, 1, 2, 4]);
        assert_eq!(pauses[99], 64);
        assert!(!backoff.allows(backoff.next() - Duration::from_secs(1)));
        assert!(backoff.record(backoff.next() + QUIET).is_zero());
    }
}
