//! Leaves slow start when a queue builds, before it overflows: HyStart++ (RFC 9406, 4.2).
//!
//! It goes by the least round trip of each round, so packets that are late by chance do not mislead
//! it. A round lasts as long as that round trip.

use crate::time::Micros;

/// N_RTT_SAMPLE, CSS_ROUNDS and CSS_GROWTH_DIVISOR of RFC 9406, 4.3.
const SAMPLES: u8 = 8;
const CONSERVATIVE_ROUNDS: u8 = 5;
const CONSERVATIVE_GROWTH: f64 = 0.25;
/// The bounds of the rise that counts as a queue, in microseconds like all round trips here.
const MIN_RISE: u32 = 4_000;
const MAX_RISE: u32 = 16_000;
const UNKNOWN: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub(super) struct HyStart {
    round_began_at: Micros,
    round_min: u32,
    last_round_min: u32,
    samples: u8,
    /// The round trip that began conservative slow start, and how many rounds that has lasted.
    baseline: u32,
    conservative_rounds: u8,
}

impl HyStart {
    pub(super) const NEW: Self = Self {
        round_began_at: 0,
        round_min: UNKNOWN,
        last_round_min: UNKNOWN,
        samples: 0,
        baseline: UNKNOWN,
        conservative_rounds: 0,
    };

    fn is_conservative(&self) -> bool {
        self.baseline != UNKNOWN
    }

    /// How much the window grows for each byte that is delivered.
    pub(super) fn growth(&self) -> f64 {
        if self.is_conservative() {
            CONSERVATIVE_GROWTH
        } else {
            1.0
        }
    }

    /// Returns whether slow start should end.
    pub(super) fn on_rtt(&mut self, now: Micros, sample: Micros) -> bool {
        if self.samples == 0 || now - self.round_began_at >= self.round_min.into() {
            self.round_began_at = now;
            self.last_round_min = std::mem::replace(&mut self.round_min, UNKNOWN);
            self.samples = 0;
            self.conservative_rounds += u8::from(self.is_conservative());
        }
        self.round_min = self.round_min.min(sample.try_into().unwrap_or(UNKNOWN));
        self.samples = self.samples.saturating_add(1);
        if self.samples >= SAMPLES {
            let rise = (self.last_round_min / 8).clamp(MIN_RISE, MAX_RISE);
            if self.is_conservative() && self.round_min < self.baseline {
                self.baseline = UNKNOWN;
                self.conservative_rounds = 0;
            } else if !self.is_conservative()
                && self.round_min >= self.last_round_min.saturating_add(rise)
            {
                self.baseline = self.round_min;
            }
        }
        self.conservative_rounds >= CONSERVATIVE_ROUNDS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes ten samples in each of twelve rounds, and returns whether slow start ends.
    fn ends(milliseconds: impl Fn(u64, u64) -> u64) -> bool {
        let (mut hystart, mut now) = (HyStart::NEW, 0);
        (0..120).any(|index| {
            now += milliseconds(index / 10, 0) * 100;
            hystart.on_rtt(now, milliseconds(index / 10, index % 10) * 1000)
        })
    }

    #[test]
    fn only_a_lasting_queue_ends_slow_start() {
        assert!(ends(|round, _| if round < 3 { 20 } else { 10 * round }));
        assert!(!ends(|round, _| if round == 3 { 40 } else { 20 }));
        assert!(!ends(|_, index| if index == 0 { 20 } else { 30 }));
    }
}
