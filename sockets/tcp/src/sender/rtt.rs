//! The round-trip time and the retransmission timeout (RFC 6298).

use crate::time::{MILLISECOND, Micros, SECOND};

/// Linux's margin over the round trip, which covers a delayed acknowledgement.
pub(super) const MIN_TIMEOUT: Micros = 200 * MILLISECOND;
const MAX_TIMEOUT: Micros = 120 * SECOND;
/// How long a minimum stands, in case the path has become longer.
const MIN_LIFETIME: Micros = 300 * SECOND;

#[derive(Default)]
pub(crate) struct Rtt {
    /// 0 until the first sample.
    smoothed: Micros,
    pub(crate) deviation: Micros,
    pub(super) min: Micros,
    min_at: Micros,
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
        if sample <= self.min || now > self.min_at + MIN_LIFETIME {
            self.min = sample;
            self.min_at = now;
        }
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
