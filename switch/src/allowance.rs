//! A limit on how often something may happen.

use std::time::{Duration, Instant};

/// Allows a burst, and then one event for each interval that passes.
pub(crate) struct Allowance {
    interval: Duration,
    burst: u32,
    /// When all that was allowed so far will have been earned.
    repaid: Instant,
}

impl Allowance {
    pub(crate) fn new(interval: Duration, burst: u32, now: Instant) -> Self {
        Self {
            interval,
            burst,
            repaid: now,
        }
    }

    pub(crate) fn allows(&mut self, now: Instant) -> bool {
        let repaid = self.repaid.max(now) + self.interval;
        let allowed = repaid <= now + self.interval * self.burst;
        if allowed {
            self.repaid = repaid;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_allowed_and_then_the_rate() {
        let start = Instant::now();
        let mut allowance = Allowance::new(Duration::from_millis(100), 5, start);
        let mut allowed_at = |millis| {
            (0..100)
                .filter(|_| allowance.allows(start + Duration::from_millis(millis)))
                .count()
        };
        assert_eq!([0, 50, 200, 60_000].map(&mut allowed_at), [5, 0, 2, 5]);
    }
}
