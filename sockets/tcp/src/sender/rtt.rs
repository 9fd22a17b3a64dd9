//! The round-trip time and the retransmission timeout (RFC 6298).

use crate::time::{MILLISECOND, Micros, SECOND};

/// Linux's margin over the round trip, which covers a delayed acknowledgement.
pub(super) const MIN_TIMEOUT: Micros = 200 * MILLISECOND;
const MAX_TIMEOUT: Micros = 120 * SECOND;
/// How long a minimum stands, in case the path has become longer.
const MIN_LIFETIME: Seconds = 300;
/// For so long after a sample that bore out the average, no other is worth waking for.
const SAMPLE_LIFETIME: Seconds = 10;

/// Coarse times keep a connection small.
type Seconds = u32;

fn seconds(time: Micros) -> Seconds {
    (time / SECOND).try_into().unwrap_or(Seconds::MAX)
}

#[derive(Default)]
pub(crate) struct Rtt {
    /// 0 until the first sample.
    smoothed: Micros,
    pub(crate) deviation: Micros,
    pub(super) min: Micros,
    min_at: Seconds,
    fresh_until: Seconds,
}

impl Rtt {
    pub(crate) fn sample(&mut self, now: Micros, sample: Micros) {
        let sample = sample.clamp(1, MAX_TIMEOUT);
        if self.smoothed == 0 {
            self.smoothed = sample;
            self.deviation = sample / 2;
            self.min = sample;
        } else {
            self.deviation = (3 * self.deviation + self.smoothed.abs_diff(sample)) / 4;
            self.smoothed = (7 * self.smoothed + sample) / 8;
        }
        let now = seconds(now);
        self.fresh_until = match self.smoothed.abs_diff(sample) <= MILLISECOND.max(sample / 4) {
            true => now.saturating_add(SAMPLE_LIFETIME),
            false => 0,
        };
        if sample <= self.min || now - self.min_at > MIN_LIFETIME {
            self.min = sample;
            self.min_at = now;
        }
    }

    /// What a round trip that took `longest`, or up to `lag` less, is good for as a sample. If the
    /// lag matters, only a bound that contradicts the average says anything.
    pub(super) fn without_lag(&self, longest: Micros, lag: Micros) -> Option<Micros> {
        if lag <= longest / 8 || longest < self.smoothed {
            return Some(longest);
        }
        Some(longest.saturating_sub(lag)).filter(|&shortest| shortest > self.smoothed)
    }

    pub(super) fn is_fresh(&self, now: Micros) -> bool {
        seconds(now) < self.fresh_until
    }

    pub(crate) fn measured(&self) -> Option<Micros> {
        (self.smoothed != 0).then_some(self.smoothed)
    }

    /// The average, or before any sample a guess.
    pub(crate) fn smoothed(&self) -> Micros {
        match self.smoothed {
            0 => 100 * MILLISECOND,
            smoothed => smoothed,
        }
    }

    /// The timeout after `backoff` earlier ones in a row.
    pub(crate) fn timeout(&self, backoff: u8) -> Micros {
        let base = match self.smoothed {
            0 => SECOND,
            smoothed => smoothed + MIN_TIMEOUT.max(4 * self.deviation),
        };
        (base << backoff.min(16)).min(MAX_TIMEOUT)
    }
}
