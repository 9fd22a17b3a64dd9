//! Keeps a child that cannot run from being started in a tight loop.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Short, since the host may have no TCP meanwhile.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A child that has run for this long starts the count afresh.
const HEALTHY: Duration = Duration::from_secs(30);

/// When a child may next be started.
#[derive(Default)]
pub(crate) struct Restarts {
    pause: Duration,
    last_start: Option<Instant>,
}

impl Restarts {
    pub(crate) fn allows(&self, now: Instant) -> bool {
        self.last_start.is_none_or(|last| last + self.pause <= now)
    }

    /// Counts a start.
    pub(crate) fn record(&mut self, now: Instant) {
        self.pause = match self.last_start.replace(now) {
            Some(last) if now < last + HEALTHY => LONGEST_PAUSE.min(2 * self.pause),
            _ => FIRST_PAUSE,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_a_long_run_is_forgiven() {
        let (mut restarts, mut now) = (Restarts::default(), Instant::now());
        let mut pauses = Vec::new();
        for _ in 0..8 {
            assert!(restarts.allows(now));
            restarts.record(now);
            now += restarts.pause;
            assert!(!restarts.allows(now - Duration::from_millis(1)));
            pauses.push(restarts.pause.as_millis());
        }
        assert_eq!(pauses, [100, 200, 400, 800, 1600, 3200, 5000, 5000]);
        restarts.record(now + HEALTHY);
        assert_eq!(restarts.pause, FIRST_PAUSE);
    }
}
