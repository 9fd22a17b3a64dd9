//! The congestion window: CUBIC (RFC 9438), counted in bytes.

use super::hystart::HyStart;
use crate::time::{Micros, SECOND};

/// The first flight, in segments (RFC 6928).
const INITIAL_SEGMENTS: f64 = 10.0;
const BETA: f64 = 0.7;
/// Segments per second cubed.
const C: f64 = 0.4;
/// Makes the average rate that of Reno, given `BETA`.
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
/// A smaller window builds no queue worth leaving slow start for.
const HYSTART_SEGMENTS: f64 = 16.0;

#[derive(Clone, Copy)]
pub(super) struct Cubic {
    window: f64,
    threshold: f64,
    /// The window at the last loss, around which the curve is flat.
    plateau: f64,
    /// When the curve reaches the plateau, in seconds. Infinite until growth starts.
    plateau_at: f64,
    /// The window that Reno would have.
    reno: f64,
    hystart: HyStart,
}

impl Cubic {
    pub(super) fn new(mss: u32) -> Self {
        Self {
            window: INITIAL_SEGMENTS * f64::from(mss),
            threshold: f64::INFINITY,
            plateau: 0.0,
            plateau_at: f64::INFINITY,
            reno: 0.0,
            hystart: HyStart::NEW,
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "whole bytes are wanted")]
    pub(super) fn window(&self) -> u32 {
        self.window as u32
    }

    pub(super) fn in_slow_start(&self) -> bool {
        self.window < self.threshold
    }

    /// `used` is how much was in flight after the last send. An unused window does not grow.
    pub(super) fn on_delivered(&mut self, now: Micros, bytes: u32, used: u32, mss: u32) {
        let (bytes, used, mss) = (f64::from(bytes), f64::from(used), f64::from(mss));
        if self.in_slow_start() {
            let limit = self.threshold.min(2.0 * used).max(self.window);
            self.window = (self.window + bytes * self.hystart.growth()).min(limit);
        } else if used + mss < 0.75 * self.window {
            self.plateau_at = f64::INFINITY;
        } else {
            self.follow_curve(now as f64 / SECOND as f64, bytes / self.window, mss);
        }
    }

    /// `share` is the part of a window that was delivered.
    fn follow_curve(&mut self, now: f64, share: f64, mss: f64) {
        if self.plateau_at.is_infinite() {
            self.reno = self.window;
            self.plateau = self.plateau.max(self.window);
            self.plateau_at = now + ((self.plateau - self.window) / (C * mss)).cbrt();
        }
        let curve = self.plateau + C * mss * (now - self.plateau_at).powi(3);
        let target = curve.clamp(self.window, 1.5 * self.window);
        self.reno += share * mss * if self.reno < self.plateau { ALPHA } else { 1.0 };
        self.window += (target - self.window) * share.min(1.0);
        self.window = self.window.max(self.reno);
    }

    pub(super) fn on_rtt(&mut self, now: Micros, sample: Micros, mss: u32) {
        // Later slow starts have a threshold to stop at (RFC 9406, 4.3).
        let applies =
            self.window >= HYSTART_SEGMENTS * f64::from(mss) && self.threshold.is_infinite();
        if applies && self.hystart.on_rtt(now, sample) {
            self.threshold = self.window;
            self.hystart = HyStart::NEW;
        }
    }

    pub(super) fn on_loss(&mut self, mss: u32) {
        self.hystart = HyStart::NEW;
        // A window that is losing ground leaves some room to newcomers.
        self.plateau = match self.window < self.plateau {
            true => self.window * (1.0 + BETA) / 2.0,
            false => self.window,
        };
        self.threshold = (self.window * BETA).max(f64::from(2 * mss));
        self.window = self.threshold;
        self.plateau_at = f64::INFINITY;
    }

    pub(super) fn on_timeout(&mut self, mss: u32) {
        self.window = mss.into();
        self.plateau_at = f64::INFINITY;
    }

    /// Takes back a reduction (RFC 9438, 4.9), unless the window has outgrown it since.
    pub(super) fn restore(&mut self, before: Self) {
        if before.window >= self.window {
            *self = before;
        }
    }

    /// What was learnt about the path fades by half with each timeout's worth of silence.
    pub(super) fn after_idle(&mut self, timeouts: u64, mss: u32) {
        let floor = self.window.min(INITIAL_SEGMENTS * f64::from(mss));
        self.hystart = HyStart::NEW;
        self.threshold = self.threshold.max(0.75 * self.window);
        self.window = floor.max(self.window / f64::from(1 << timeouts.min(30)));
        self.plateau_at = f64::INFINITY;
    }
}
