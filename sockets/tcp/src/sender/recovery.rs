//! What acknowledgements, and their absence, mean to the sender.

use super::cubic::Cubic;
use super::scoreboard::Delivery;
use super::{Plan, Sender};
use crate::Counters;
use crate::buffers::Pool;
use crate::segment::Segment;
use crate::seq::{Seq, Span};
use crate::time::{MILLISECOND, Micros, NEVER};

const DUPLICATE_THRESHOLD: u32 = 3;
/// What a probe allows the peer beyond two round trips: for scheduling, and for a lone segment
/// also for Linux's delayed acknowledgement.
const PROBE_MARGIN: Micros = 2 * MILLISECOND;
const LONE_PROBE_MARGIN: Micros = 50 * MILLISECOND;
/// On a path that has been losing packets, silence is more likely another loss than a delay.
const LOSSY_PROBE_MARGIN: Micros = 250;
/// A second probe covers the loss of the first, or of its answer.
const MAX_PROBES: u8 = 2;

/// A stretch of losses, which costs the congestion window once.
#[derive(Clone, Copy)]
struct Episode {
    /// It is over when this is acknowledged.
    end: Seq,
    timed_out: bool,
}

pub(super) struct Recovery {
    episode: Option<Episode>,
    /// The window before the last episode, and how much of what was resent in it the peer has not
    /// yet reported as a duplicate.
    undo: Option<(Box<Cubic>, u32)>,
    /// Counted only for peers without SACK.
    pub(super) duplicate_acks: u32,
    /// One segment may go whatever the congestion window says.
    pub(super) owes_segment: bool,
    /// The end of a probe that may have repaired a loss unnoticed (RFC 8985, 7.4).
    probe_end: Option<Seq>,
    probes: u8,
    backoff: u8,
    detect_at: Micros,
    probe_at: Micros,
    timeout_at: Micros,
    window_probe_at: Micros,
    window_probes: u8,
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            episode: None,
            undo: None,
            duplicate_acks: 0,
            owes_segment: false,
            probe_end: None,
            probes: 0,
            backoff: 0,
            detect_at: NEVER,
            probe_at: NEVER,
            timeout_at: NEVER,
            window_probe_at: NEVER,
            window_probes: 0,
        }
    }
}

impl Sender {
    /// `ack` must not be beyond what was sent. Returns whether it acknowledges anything new.
    pub(crate) fn on_ack(
        &mut self,
        now: Micros,
        pool: &mut Pool,
        ack: Seq,
        segment: &Segment<'_>,
    ) -> bool {
        let header = &segment.header;
        if ack < self.unacked {
            return false;
        }
        let (advances, old_window) = (ack > self.unacked, self.window);
        if advances || header.seq >= self.window_seq {
            (self.window, self.window_seq) = (u32::from(header.window) << self.shift, header.seq);
            self.max_window = self.max_window.max(self.window);
        }
        let mut delivery = Delivery::default();
        if advances {
            self.board.on_ack(now, ack, &self.rtt, &mut delivery);
            self.queue.pop(pool, ack.since(self.unacked));
            self.unacked = ack;
            self.short_end.take_if(|end| *end <= ack);
        }
        if self.sack && header.sacks[0].is_some() {
            self.on_sacks(now, &header.sacks, &mut delivery);
        }
        self.on_delivery(now, &delivery);
        if advances {
            self.on_advance(now);
        } else if !self.sack && segment.span().len() == 0 && self.window == old_window {
            self.on_duplicate_ack();
        }
        if delivery.bytes > 0 {
            self.recovery.probes = 0;
            self.arm_probe(now);
        }
        advances
    }

    #[inline(never)]
    fn on_sacks(&mut self, now: Micros, sacks: &[Option<Span>; 3], delivery: &mut Delivery) {
        if let Some(first) = sacks[0] {
            let is_inside = |other: Span| other.start <= first.start && first.end <= other.end;
            if first.end <= self.unacked || sacks[1].is_some_and(is_inside) {
                self.on_needless_resend(first.len());
            }
        }
        for &span in sacks.iter().flatten() {
            let is_sent = span.start.is_within(self.unacked, self.next)
                && span.end.is_within(span.start, self.next);
            if is_sent && span.len() > 0 {
                self.board.on_sack(now, span, &self.rtt, delivery);
            }
        }
    }

    /// The peer got `len` bytes twice. If that goes for all we resent, nothing was lost (RFC 3708).
    fn on_needless_resend(&mut self, len: u32) {
        self.recovery.probe_end = None;
        if let Some((_, resent @ 1..)) = &mut self.recovery.undo {
            *resent = resent.saturating_sub(len);
            if *resent == 0 {
                self.board.tolerate_reordering();
                self.undo();
            }
        }
    }

    fn undo(&mut self) {
        if let Some((before, _)) = self.recovery.undo.take() {
            self.congestion = *before;
            self.recovery.episode = None;
            self.board.unlose_all();
        }
    }

    fn on_delivery(&mut self, now: Micros, delivery: &Delivery) {
        if delivery.bytes == 0 {
            return;
        }
        let mss = self.path.mss;
        if let Some(sample) = delivery.rtt() {
            self.rtt.sample(now, sample);
            self.congestion.on_rtt(sample, self.rtt.min, mss);
        }
        match self.recovery.episode {
            // The data was late, not lost (after RFC 5682).
            Some(episode) if episode.timed_out && delivery.loss_was_false && self.sack => {
                self.undo();
            }
            Some(episode) if !episode.timed_out => {}
            _ => (self.congestion).on_delivered(now, delivery.bytes, self.used, mss),
        }
        // Looking once per batch of acknowledgements is enough.
        if self.sack && (self.board.sacked() > 0 || self.recovery.episode.is_some()) {
            self.recovery.detect_at = now;
        }
    }

    fn on_advance(&mut self, now: Micros) {
        let recovery = &mut self.recovery;
        (recovery.backoff, recovery.duplicate_acks) = (0, 0);
        recovery.owes_segment = false;
        recovery.timeout_at = match self.unacked == self.next {
            true => NEVER,
            false => now + self.rtt.timeout(0),
        };
        recovery
            .episode
            .take_if(|episode| episode.end <= self.unacked);
        if (recovery.probe_end.take_if(|end| *end < self.unacked)).is_some() {
            self.congestion.on_loss(self.path.mss);
        }
        // Without SACK, a partial acknowledgement is what points at the next hole (RFC 6582).
        if !self.sack && recovery.episode.is_some_and(|episode| !episode.timed_out) {
            self.board.lose_first(self.path.mss);
            recovery.owes_segment = true;
        }
    }

    fn on_duplicate_ack(&mut self) {
        let recovery = &mut self.recovery;
        if recovery.duplicate_acks < self.board.in_flight() / self.path.mss {
            recovery.duplicate_acks += 1;
            if recovery.duplicate_acks == DUPLICATE_THRESHOLD && recovery.episode.is_none() {
                self.board.lose_first(self.path.mss);
                self.begin_episode();
            }
        }
    }

    fn begin_episode(&mut self) {
        if self.recovery.episode.is_none() {
            self.recovery.undo = Some((Box::new(self.congestion), 0));
            self.recovery.episode = Some(Episode {
                end: self.next,
                timed_out: false,
            });
            self.recovery.probe_end = None;
            self.recovery.owes_segment = true;
            self.congestion.on_loss(self.path.mss);
        }
    }

    /// Starts the timers for a packet that has just been sent.
    pub(super) fn watch(&mut self, now: Micros, plan: &Plan) {
        let recovery = &mut self.recovery;
        if plan.resent {
            match (recovery.episode, &mut recovery.undo) {
                (Some(_), Some((_, resent))) => *resent = resent.saturating_add(plan.span.len()),
                (None, _) if recovery.owes_segment => recovery.probe_end = Some(plan.span.end),
                _ => {}
            }
        }
        if recovery.timeout_at == NEVER {
            recovery.timeout_at = now + self.rtt.timeout(recovery.backoff);
        }
        recovery.owes_segment = false;
        (recovery.window_probe_at, recovery.window_probes) = (NEVER, 0);
        self.arm_probe(now);
    }

    fn arm_probe(&mut self, now: Micros) {
        let (in_flight, unsent) = (self.board.in_flight(), self.end().since(self.next));
        let recovery = &mut self.recovery;
        // With more data waiting, a probe is of use even if it only ends the peer's delay.
        let is_lone = in_flight <= self.path.mss && unsent < self.path.mss;
        let margin = match recovery.undo {
            _ if is_lone && self.board.sacked() == 0 => LONE_PROBE_MARGIN,
            Some(_) => LOSSY_PROBE_MARGIN,
            None => PROBE_MARGIN,
        };
        let is_useful = self.sack && in_flight > 0 && recovery.backoff == 0;
        recovery.probe_at = match is_useful && recovery.probes < MAX_PROBES {
            true => now + ((2 * self.rtt.smoothed() + margin) << recovery.probes),
            false => NEVER,
        };
    }

    /// Nothing more can be sent for now. If no acknowledgement is on its way to change that, only
    /// probing will find the window open again.
    pub(crate) fn on_exhausted(&mut self, now: Micros) {
        let recovery = &mut self.recovery;
        recovery.owes_segment = false;
        let is_waiting = recovery.timeout_at != NEVER || self.resume_at != NEVER;
        if is_waiting || self.is_flushed() {
            self.recovery.window_probe_at = NEVER;
        } else if self.recovery.window_probe_at == NEVER {
            self.recovery.window_probe_at = now + self.rtt.timeout(self.recovery.window_probes);
        }
    }

    pub(crate) fn deadline(&self) -> Micros {
        let recovery = &self.recovery;
        (recovery.detect_at.min(recovery.probe_at))
            .min(recovery.timeout_at.min(recovery.window_probe_at))
            .min(self.resume_at)
    }

    /// Acts on every timer that is due. Returns whether to probe the peer's window.
    pub(crate) fn on_timer(&mut self, now: Micros, counters: &mut Counters) -> bool {
        let is_due = |timer: &mut Micros| *timer <= now && std::mem::replace(timer, NEVER) != NEVER;
        is_due(&mut self.resume_at);
        if is_due(&mut self.recovery.detect_at) {
            let is_plain = self.recovery.episode.is_some()
                || self.board.sacked() >= DUPLICATE_THRESHOLD * self.path.mss;
            let before = self.board.in_flight();
            self.recovery.detect_at = self.board.detect_losses(now, &self.rtt, is_plain);
            if self.board.in_flight() < before {
                self.begin_episode();
            }
        }
        if is_due(&mut self.recovery.probe_at) {
            counters.loss_probes += 1;
            self.recovery.probes += 1;
            self.recovery.owes_segment = true;
        }
        if is_due(&mut self.recovery.timeout_at) {
            counters.timeouts += 1;
            self.on_timeout(now);
        }
        let probes_window = is_due(&mut self.recovery.window_probe_at);
        let probes = &mut self.recovery.window_probes;
        *probes = probes.saturating_add(probes_window.into());
        probes_window
    }

    fn on_timeout(&mut self, now: Micros) {
        self.begin_episode();
        self.recovery.episode = Some(Episode {
            end: self.next,
            timed_out: true,
        });
        self.recovery.backoff = self.recovery.backoff.saturating_add(1);
        (self.recovery.duplicate_acks, self.recovery.probe_at) = (0, NEVER);
        self.board.lose_all();
        let len = self.board.first_lost().map_or(0, Span::len);
        self.path.on_timeout(now, self.recovery.backoff, len);
        self.congestion.on_timeout(self.path.mss);
    }

    /// A router dropped a packet for its size, which says nothing about congestion.
    pub(crate) fn on_too_big(&mut self, now: Micros, mtu: u32) {
        if self.path.on_too_big(now, mtu) {
            self.board.lose_all();
        }
    }

    /// The link is back after an outage, so there is no point in waiting any longer.
    pub(crate) fn prompt(&mut self) {
        self.undo();
        self.board.lose_all();
        self.path.retry();
        self.recovery = Recovery::default();
    }
}
