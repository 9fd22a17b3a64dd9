//! Whether a thread with nothing to do looks for work a little longer, or sleeps.

use std::time::Duration;

use nix::time::ClockId;

/// What a sleep and its wake-up cost the two threads, and so what a spin that finds work has saved.
const SAVING: Duration = Duration::from_micros(20);
/// The longest spin.
const LONGEST: Duration = Duration::from_micros(100);
/// What a trial may lose, and the most that can be put by.
const TRIAL_CREDIT: Duration = Duration::from_micros(300);
const FULL_CREDIT: Duration = Duration::from_micros(2000);
/// A wait this short might have been worth a spin, had nobody on its path been asleep.
const NEAR_MISS: Duration = Duration::from_micros(400);
const NEAR_MISSES_FOR_TRIAL: u8 = 8;
/// The pauses after failed trials. They are powers of two of nanoseconds: about 1 and 270 ms.
const FIRST_PAUSE: u64 = 1 << 20;
const LONGEST_PAUSE: u64 = 1 << 28;
/// A yield that takes longer than this gave the core to another thread.
const YIELD: Duration = Duration::from_micros(3);
/// One that takes this long went to a thread that keeps the core for its whole time slice.
const CROWDED: Duration = Duration::from_millis(1);

/// An account of what spinning has saved and cost. A thread spins while it is in credit.
///
/// Spinning often pays only if all threads on a request's path do it. So the pause after a failure
/// ends at a round time of the system's clock, and those threads try again together.
#[derive(Debug)]
pub struct Spin {
    credit: Duration,
    /// When the present wait began.
    idle_since: Option<Duration>,
    /// How much of the present wait other threads have had the core.
    yielded: Duration,
    near_misses: u8,
    pause: u64,
    paused_until: Duration,
    /// The system's time at the caller's zero.
    origin: Duration,
}

impl Spin {
    /// An account with no credit, for a caller whose clock shows `now`.
    pub fn new(now: Duration) -> Self {
        let system = (ClockId::CLOCK_MONOTONIC.now()).map_or(Duration::ZERO, Duration::from);
        Self::with_origin(system.saturating_sub(now))
    }

    fn with_origin(origin: Duration) -> Self {
        Self {
            credit: Duration::ZERO,
            idle_since: None,
            yielded: Duration::ZERO,
            near_misses: 0,
            pause: FIRST_PAUSE,
            paused_until: Duration::ZERO,
            origin,
        }
    }

    /// Whether a wait that began now would be spun.
    #[inline]
    pub fn is_in_credit(&self) -> bool {
        !self.credit.is_zero()
    }

    /// Whether to go on looking.
    #[inline]
    pub fn goes_on(&self, now: Duration) -> bool {
        let longest = self.yielded.min(NEAR_MISS) + LONGEST;
        self.is_in_credit() && self.waited(now).is_none_or(|wait| wait < longest)
    }

    /// How long the present wait has lasted, if there is one.
    #[inline]
    pub fn waited(&self, now: Duration) -> Option<Duration> {
        Some(now.saturating_sub(self.idle_since?))
    }

    /// Takes note of a look that found nothing. A wait that has begun already goes on.
    #[inline]
    pub fn begin_wait(&mut self, now: Duration) {
        self.idle_since.get_or_insert(now);
    }

    /// Settles the present wait, if there is one, whether it was slept or spun.
    #[inline]
    pub fn end_wait(&mut self, now: Duration) {
        if let Some(wait) = self.waited(now) {
            self.settle(wait, now);
            self.idle_since = None;
        }
    }

    fn settle(&mut self, wait: Duration, now: Duration) {
        let was_in_time = self.goes_on(now);
        let spun = wait.saturating_sub(std::mem::take(&mut self.yielded));
        if self.credit.is_zero() {
            return self.consider_trial(wait, now);
        }
        self.credit = match was_in_time {
            true => (self.credit + SAVING).saturating_sub(spun).min(FULL_CREDIT),
            false => self.credit.saturating_sub(LONGEST),
        };
        match self.credit {
            Duration::ZERO => self.give_up(now),
            FULL_CREDIT => self.pause = FIRST_PAUSE,
            _ => {}
        }
    }

    /// Takes note of a yield. On a crowded core it is better to sleep, since a thread that is woken
    /// jumps the queue and one that yields goes to its end.
    pub fn yielded(&mut self, from: Duration, now: Duration) {
        match now.saturating_sub(from) {
            time if time >= CROWDED => self.give_up(now),
            time => self.yielded += time.saturating_sub(YIELD),
        }
    }

    fn consider_trial(&mut self, wait: Duration, now: Duration) {
        self.near_misses = match wait <= NEAR_MISS {
            true => self.near_misses.saturating_add(1),
            false => 0,
        };
        if self.near_misses >= NEAR_MISSES_FOR_TRIAL && now >= self.paused_until {
            self.credit = TRIAL_CREDIT;
        }
    }

    fn give_up(&mut self, now: Duration) {
        let system = u64::try_from((self.origin + now).as_nanos()).unwrap_or(u64::MAX);
        self.paused_until = now + Duration::from_nanos(self.pause - system % self.pause);
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        self.credit = Duration::ZERO;
        self.near_misses = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The share of the second from `start` that goes on spinning, if waits last as `wait` says.
    fn share_spun(spin: &mut Spin, start: Duration, mut wait: impl FnMut() -> Duration) -> f64 {
        let (mut now, mut spun) = (start, Duration::ZERO);
        while now < start + SECOND {
            let wait = wait();
            spin.begin_wait(now);
            if spin.goes_on(now) {
                spun += wait.min(LONGEST);
            }
            now += wait;
            spin.end_wait(now);
        }
        spun.div_duration_f64(SECOND)
    }

    #[test]
    fn waits_shorter_than_a_wake_up_are_spun_and_longer_ones_slept() {
        let mut spin = Spin::with_origin(Duration::ZERO);
        assert!(share_spun(&mut spin, Duration::ZERO, || SAVING / 2) > 0.99);
        for (second, micros) in (1..).zip([35, 50, 200, 1000]) {
            let wait = || Duration::from_micros(micros);
            let share = share_spun(&mut spin, second * SECOND, wait);
            assert!(share < 0.02, "{share} at {micros} µs");
        }
        assert!(share_spun(&mut spin, 5 * SECOND, || SAVING / 2) > 0.7);
    }

    #[test]
    fn time_that_other_threads_have_used_costs_nothing() {
        let (mut spin, mut now) = (Spin::with_origin(Duration::ZERO), Duration::ZERO);
        for _ in 0..1000 {
            spin.begin_wait(now);
            spin.yielded(now, now + LONGEST);
            now += LONGEST;
            spin.end_wait(now);
        }
        assert!(spin.goes_on(now));
    }

    #[test]
    fn threads_with_different_clocks_try_again_together() {
        let retry = |origin: Duration, failure: Duration| {
            let mut spin = Spin::with_origin(origin);
            spin.pause = LONGEST_PAUSE;
            spin.give_up(failure - origin);
            origin + spin.paused_until
        };
        let millis = Duration::from_millis;
        assert_eq!(
            retry(millis(7), millis(900)),
            retry(millis(333), millis(950))
        );
    }

    #[test]
    fn a_core_that_stays_crowded_is_tried_ever_more_rarely() {
        let (mut spin, mut now, mut tries) = (Spin::with_origin(Duration::ZERO), SECOND, 0);
        while now < 3 * SECOND {
            let since = now;
            spin.begin_wait(now);
            if spin.goes_on(now) {
                tries += 1;
                now += 3 * CROWDED;
                spin.yielded(since, now);
            }
            now += SAVING;
            spin.end_wait(now);
        }
        assert!((2..20).contains(&tries), "{tries}");
    }
}
