//! What the absence of acknowledgements means to the sender.
//!
//! While anything is unsent or unacknowledged, the retransmission timer or the persist timer runs.

use super::recovery::{DUPLICATE_THRESHOLD, Episode};
use super::{Burst, Sender};
use crate::Counters;
use crate::time::{MILLISECOND, Micros, NEVER};

/// What a loss probe allows the peer beyond two round trips: for scheduling, and for a lone segment
/// also for Linux's delayed acknowledgement.
const PROBE_MARGIN: Micros = 2 * MILLISECOND;
const LONE_PROBE_MARGIN: Micros = 50 * MILLISECOND;
/// On a path that has been losing packets, silence is more likely another loss than a delay.
const LOSSY_PROBE_MARGIN: Micros = 250;
/// A second probe covers the loss of the first, or of its answer.
const MAX_LOSS_PROBES: u8 = 2;

pub(super) struct Timers {
    /// When to look for packets that were overtaken long enough ago (RFC 8985, 6.3).
    pub(super) detect_at: Micros,
    /// The probe timeout (RFC 8985, 7.2).
    loss_probe_at: Micros,
    /// The retransmission timer (RFC 6298, 5).
    retransmit_at: Micros,
    /// The persist timer (RFC 9293, 3.8.6.1).
    persist_at: Micros,
    /// When pacing lets the next burst go.
    pub(super) resume_at: Micros,
    /// How often in a row the three have fired.
    pub(super) loss_probes: u8,
    pub(super) timeouts: u8,
    window_probes: u8,
    /// The timeouts, and whether there was a loss probe, since the round trip was last measured.
    /// Until it is again, the timer stays backed off (RFC 6298, 5) and no new flight is probed
    /// (RFC 8985, 7.3), or a path that has become slower could never be measured.
    backoff: u8,
    has_probed: bool,
}

impl Timers {
    pub(super) const STOPPED: Self = Self {
        detect_at: NEVER,
        loss_probe_at: NEVER,
        retransmit_at: NEVER,
        persist_at: NEVER,
        resume_at: NEVER,
        loss_probes: 0,
        timeouts: 0,
        window_probes: 0,
        backoff: 0,
        has_probed: false,
    };

    pub(super) fn is_unmeasured(&self) -> bool {
        self.has_probed || self.backoff > 0
    }

    pub(super) fn on_rtt_sample(&mut self) {
        self.backoff = 0;
        self.has_probed = false;
    }
}

/// Stops `timer` if it is due, and returns whether it was.
fn expire(timer: &mut Micros, now: Micros) -> bool {
    let is_due = *timer <= now;
    if is_due {
        *timer = NEVER;
    }
    is_due
}

impl Sender {
    /// Starts the timers for a burst that has just been sent.
    pub(super) fn arm_timers(&mut self, now: Micros, plan: &Burst) {
        let recovery = &mut self.recovery;
        if plan.is_resend && recovery.episode.is_some() {
            recovery.reductions.on_resent(now, plan.span);
        } else if plan.is_resend && recovery.owes_segment {
            recovery.loss_probe = Some(plan.span);
        }
        recovery.owes_segment = false;
        let timers = &mut self.timers;
        // A repair of the oldest data needs its round trip too.
        if timers.retransmit_at == NEVER || plan.span.start == self.snd_una {
            timers.retransmit_at = now + self.rtt.timeout(timers.backoff);
        }
        timers.persist_at = NEVER;
        timers.window_probes = 0;
        self.arm_loss_probe(now);
    }

    /// RFC 6298, 5.2 and 5.3.
    pub(super) fn restart_retransmission_timer(&mut self, now: Micros) {
        self.timers.timeouts = 0;
        self.timers.retransmit_at = match self.snd_una == self.snd_nxt {
            true => NEVER,
            false => now + self.rtt.timeout(self.timers.backoff),
        };
    }

    pub(super) fn arm_loss_probe(&mut self, now: Micros) {
        let in_flight = self.board.in_flight();
        let is_useful = in_flight > 0 && self.sack && self.timers.timeouts == 0;
        let is_new_flight = self.timers.loss_probes == 0 && self.recovery.episode.is_none();
        if !is_useful
            || self.timers.is_unmeasured() && is_new_flight
            || self.timers.loss_probes >= MAX_LOSS_PROBES
        {
            self.timers.loss_probe_at = NEVER;
            return;
        }
        // With more data waiting, a probe is of use even if it only ends the peer's delay.
        let is_lone = in_flight <= self.mss() && self.end().since(self.snd_nxt) < self.mss();
        let margin = if is_lone && self.board.sacked() == 0 {
            LONE_PROBE_MARGIN
        } else if self.recovery.reductions.is_empty() {
            PROBE_MARGIN
        } else {
            LOSSY_PROBE_MARGIN
        };
        let timeout = 2 * self.rtt.smoothed() + margin;
        self.timers.loss_probe_at = match self.timers.loss_probes {
            // RFC 8985, 7.2: the first probe goes before a timeout, however long the path.
            0 => (now + timeout).min(self.timers.retransmit_at),
            probes => now + (timeout << probes),
        };
    }

    /// Ends every turn, however it went. If something waits and no acknowledgement is on its way
    /// to let it out, only probing will find the window open again.
    pub(crate) fn arm_persist_timer(&mut self, now: Micros) {
        if self.timers.retransmit_at != NEVER || self.is_flushed() {
            self.timers.persist_at = NEVER;
        } else if self.timers.persist_at == NEVER {
            self.timers.persist_at = now + self.rtt.timeout(self.timers.window_probes);
        }
    }

    pub(crate) fn deadline(&self) -> Micros {
        let timers = &self.timers;
        (timers.detect_at.min(timers.loss_probe_at))
            .min(timers.retransmit_at.min(timers.persist_at))
            .min(timers.resume_at)
    }

    /// Acts on every timer that is due. Returns whether to probe the peer's window.
    pub(crate) fn on_timer(&mut self, now: Micros, counters: &mut Counters) -> bool {
        expire(&mut self.timers.resume_at, now);
        if expire(&mut self.timers.detect_at, now) {
            self.detect_losses(now);
        }
        if expire(&mut self.timers.loss_probe_at, now) {
            counters.loss_probes += 1;
            self.timers.loss_probes += 1;
            self.timers.has_probed = true;
            // RFC 8985, 7.3.
            if self.snd_una != self.snd_nxt {
                self.timers.retransmit_at = now + self.rtt.timeout(self.timers.backoff);
            }
            self.recovery.owes_segment = true;
        }
        if expire(&mut self.timers.retransmit_at, now) {
            counters.timeouts += 1;
            self.on_timeout();
        }
        let persists = expire(&mut self.timers.persist_at, now);
        self.timers.window_probes = self.timers.window_probes.saturating_add(persists.into());
        persists
    }

    fn detect_losses(&mut self, now: Micros) {
        let is_loss_likely = self.recovery.episode.is_some()
            || self.board.sacked() >= DUPLICATE_THRESHOLD * self.mss();
        let before = self.board.in_flight();
        self.timers.detect_at = self.board.detect_losses(now, &self.rtt, is_loss_likely);
        if self.board.in_flight() < before {
            self.begin_episode();
        }
    }

    fn on_timeout(&mut self) {
        self.begin_episode();
        self.recovery.episode = Some(Episode {
            end: self.snd_nxt,
            timed_out: true,
        });
        self.recovery.duplicate_acks = 0;
        self.timers.timeouts = self.timers.timeouts.saturating_add(1);
        self.timers.backoff = self.timers.backoff.saturating_add(1);
        self.timers.loss_probe_at = NEVER;
        self.board.lose_all();
        let len = self.board.first_lost().map_or(0, |lost| lost.len());
        self.path.on_timeout(self.timers.timeouts, len);
        self.congestion.on_timeout(self.mss());
    }

    /// The link is back after an outage, so there is no point in waiting any longer.
    pub(crate) fn prompt(&mut self, counters: &mut Counters) {
        if self.recovery.episode.is_some() {
            self.undo(counters);
        }
        self.recovery.episode = None;
        self.recovery.duplicate_acks = 0;
        self.board.lose_all();
        self.path.reset();
        self.timers = Timers::STOPPED;
    }
}
