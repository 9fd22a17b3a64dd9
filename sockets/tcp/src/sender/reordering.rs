//! How long an overtaken packet may take before it counts as lost (RFC 8985, 6.2, step 4).

use super::rtt::Rtt;
use crate::time::Micros;

/// After so many recoveries with no sign of reordering, the window returns to its first size.
const PERSISTENCE: u8 = 16;

#[derive(Default)]
pub(super) struct ReorderingWindow {
    /// RACK.reo_wnd_mult, in quarters of the least round trip. It is 0 until reordering is seen.
    quarters: u8,
    recoveries_left: u8,
    /// The longest that an overtaken packet has been late. The RFC's steps alone would take many
    /// needless retransmissions to find it, where the least round trip is far below the usual one.
    longest_delay: u32,
    /// When the window last grew by a step.
    grown_at: Micros,
}

impl ReorderingWindow {
    pub(super) fn has_seen_reordering(&self) -> bool {
        self.quarters > 0
    }

    /// A packet that was sent once arrived `delay` after those that followed it.
    pub(super) fn on_late_arrival(&mut self, delay: Micros) {
        self.quarters = self.quarters.max(1);
        self.longest_delay = self.longest_delay.max(delay.try_into().unwrap_or(u32::MAX));
    }

    /// Data was sent again needlessly. The window grows by at most one step in a round trip.
    pub(super) fn on_needless_resend(&mut self, now: Micros, rtt: &Rtt) {
        self.recoveries_left = PERSISTENCE;
        if self.quarters == 0 || now >= self.grown_at + rtt.smoothed() {
            self.quarters = self.quarters.saturating_add(1);
            self.grown_at = now;
        }
    }

    pub(super) fn on_recovery(&mut self) {
        self.recoveries_left = self.recoveries_left.checked_sub(1).unwrap_or_else(|| {
            self.quarters = self.quarters.min(1);
            self.longest_delay = 0;
            PERSISTENCE
        });
    }

    /// `is_loss_likely` says that the evidence is strong, unless the path is known to reorder.
    pub(super) fn duration(&self, rtt: &Rtt, is_loss_likely: bool) -> Micros {
        if is_loss_likely && !self.has_seen_reordering() {
            return 0;
        }
        let stepped = rtt.min / 4 * Micros::from(self.quarters.max(1));
        let measured = Micros::from(self.longest_delay) * 5 / 4;
        stepped.max(measured).min(rtt.smoothed())
    }
}
