//! How long a thread with nothing to do looks for work before it sleeps.

use std::time::Duration;

/// A sleep and its wake-up cost two threads about 25 µs in all, so spinning for much longer gains little.
const LONGEST: Duration = Duration::from_micros(100);
const SHORTEST: Duration = Duration::from_micros(10);
/// A wait shorter than this would probably have ended in time, had nobody on its path been asleep.
const NEAR_MISS: Duration = Duration::from_micros(300);
/// A yield that takes this long went to a thread that keeps the core for its whole time slice.
const CROWDED: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// A budget that grows while waits are short and shrinks to nothing while they are long.
#[derive(Default)]
pub(super) struct Spin {
    budget: Duration,
    paused_until: Duration,
    pause: Duration,
}

impl Spin {
    /// Whether to go on looking, having found nothing since `idle_since`.
    pub(super) fn goes_on(&self, idle_since: Duration, now: Duration) -> bool {
        now < idle_since + self.budget && now >= self.paused_until
    }

    /// Takes note of how long a wait lasted, asleep or not.
    pub(super) fn waited(&mut self, time: Duration) {
        self.budget = if time <= NEAR_MISS {
            (self.budget * 2).clamp(SHORTEST, LONGEST)
        } else if self.budget > SHORTEST {
            self.budget / 2
        } else {
            Duration::ZERO
        };
    }

    /// Takes note of a yield. On a crowded core it is better to sleep, since a thread that is woken
    /// jumps the queue and one that yields goes to its end.
    pub(super) fn yielded(&mut self, from: Duration, now: Duration) {
        if now < from + CROWDED {
            return;
        }
        let again = from < self.paused_until + 4 * CROWDED;
        self.pause = match again {
            true => (self.pause * 4).clamp(CROWDED, LONGEST_PAUSE),
            false => CROWDED,
        };
        self.paused_until = now + self.pause;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn eager() -> Spin {
        let mut spin = Spin::default();
        (0..8).for_each(|_| spin.waited(Duration::from_micros(40)));
        spin
    }

    #[test]
    fn short_waits_start_the_spinning_and_long_ones_end_it() {
        let mut spin = eager();
        assert!(spin.goes_on(Duration::ZERO, LONGEST / 2));
        assert!(!spin.goes_on(Duration::ZERO, LONGEST));
        (0..8).for_each(|_| spin.waited(Duration::from_millis(5)));
        assert!(!spin.goes_on(Duration::ZERO, Duration::ZERO));
    }

    #[test]
    fn a_core_that_stays_crowded_is_tried_ever_more_rarely() {
        let (mut spin, mut now, mut tries) = (eager(), Duration::from_secs(1), 0);
        while now < Duration::from_secs(3) {
            if spin.goes_on(now, now) {
                tries += 1;
                spin.yielded(now, now + 3 * CROWDED);
                now += 3 * CROWDED;
            }
            now += SHORTEST;
        }
        assert!((2..12).contains(&tries), "{tries}");
    }
}
