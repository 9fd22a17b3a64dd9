//! What acknowledgements mean to the sender.

use super::Sender;
use super::scoreboard::Delivery;
use super::undo::{Finding, Reductions};
use crate::Counters;
use crate::connection::Shared;
use crate::segment::{Header, Segment};
use crate::seq::{Seq, Span};
use crate::time::{MILLISECOND, Micros};
use crate::timestamps::Timestamps;

/// DupThresh of RFC 5681, 3.2.
pub(super) const DUPLICATE_THRESHOLD: u32 = 3;

/// A stretch of losses, which costs the congestion window once.
#[derive(Clone, Copy)]
pub(super) struct Episode {
    /// RecoveryPoint of RFC 6675: the episode is over when this is acknowledged.
    pub(super) end: Seq,
    pub(super) timed_out: bool,
}

#[derive(Default)]
pub(super) struct Recovery {
    pub(super) episode: Option<Episode>,
    pub(super) reductions: Reductions,
    /// Counted only for peers without SACK.
    pub(super) duplicate_acks: u32,
    /// One segment may go whatever the congestion window says.
    pub(super) owes_segment: bool,
    /// A loss probe that may have repaired a loss unnoticed (RFC 8985, 7.4).
    pub(super) loss_probe: Option<Span>,
    /// SND.NXT when the window was last reduced for a router's mark, until that is acknowledged.
    marked_until: Option<Seq>,
    /// Whether the next new data must tell the peer of that reduction (RFC 3168, 6.1.2).
    pub(super) owes_cwr: bool,
}

impl Sender {
    /// `ack` must not be beyond SND.NXT. Returns whether it acknowledges anything new.
    pub(crate) fn on_ack(
        &mut self,
        shared: &mut Shared,
        ack: Seq,
        segment: &Segment<'_>,
        timestamps: Option<&Timestamps>,
    ) -> bool {
        let (now, header) = (shared.now, &segment.header);
        let advances = ack > self.snd_una;
        let old_window = self.snd_wnd;
        // RFC 9293, 3.10.7.4: an older segment must not overrule the window of a newer one. But
        // any may open a closed window: a peer whose own was taken back uses lower numbers again.
        let is_current = header.seq >= self.snd_wl1 || old_window == 0;
        if advances || ack == self.snd_una && is_current {
            self.snd_wnd = u32::from(header.window) << self.window_shift;
            self.snd_wl1 = header.seq;
            self.max_snd_wnd = self.max_snd_wnd.max(self.snd_wnd);
        }
        // Data or a SACK would have woken the owner.
        let lag = match segment.span().len() == 0 && header.sacks[0].is_none() {
            true => shared.ack_lag,
            false => 0,
        };
        let mut delivery = self.board.begin_delivery();
        if advances {
            self.board.on_ack(now, ack, &self.rtt, &mut delivery);
            self.queue.pop(&mut shared.pool, ack.since(self.snd_una));
            self.snd_una = ack;
            self.oldest_ack = self.oldest_ack.max(ack - self.max_snd_wnd);
            self.is_starved = false;
            self.short_end.take_if(|end| *end <= ack);
            self.path.on_ack(ack);
        }
        if self.sack && header.sacks[0].is_some() {
            self.on_sacks(now, &header.sacks, &mut delivery);
            self.on_dsack(now, ack, &header.sacks, &mut shared.counters);
        }
        if delivery.bytes > 0 {
            if self.recovery.episode.is_some() && self.was_only_late(header, &delivery, timestamps)
            {
                self.undo(&mut shared.counters);
            }
            self.on_delivery(now, &delivery, lag);
            if advances && delivery.rtt().is_none() {
                let age = timestamps.and_then(|stamps| stamps.echo_age(now, header));
                self.sample_echo(now, age.map(|age| age.saturating_sub(lag)));
            }
        }
        if advances {
            self.on_advance(now);
        } else if !self.sack && ack == self.snd_una {
            // RFC 5681, 2.
            if segment.span().len() == 0 && self.snd_wnd == old_window {
                self.on_duplicate_ack();
            }
        }
        if delivery.bytes > 0 {
            self.timers.loss_probes = 0;
            self.arm_loss_probe(now.saturating_sub(lag).max(self.sent_at));
        }
        advances
    }

    #[inline(never)]
    fn on_sacks(&mut self, now: Micros, sacks: &[Option<Span>; 3], delivery: &mut Delivery) {
        for &span in sacks.iter().flatten() {
            let is_sent = span.start.is_within(self.snd_una, self.snd_nxt)
                && span.end.is_within(span.start, self.snd_nxt);
            if is_sent && span.len() > 0 {
                self.board.on_sack(now, span, &self.rtt, delivery);
            }
        }
    }

    /// Acts on the first block, if it reports data that the peer got twice (RFC 2883, 5).
    #[inline(never)]
    pub(crate) fn on_dsack(
        &mut self,
        now: Micros,
        ack: Seq,
        sacks: &[Option<Span>; 3],
        counters: &mut Counters,
    ) {
        let is_dsack =
            |first: &Span| first.end <= ack || sacks[1].is_some_and(|s| s.contains(*first));
        let Some(span) = sacks[0].filter(is_dsack) else {
            return;
        };
        self.recovery
            .loss_probe
            .take_if(|probe| probe.touches(span));
        match self.recovery.reductions.on_dsack(span) {
            Finding::Nothing => return,
            Finding::NeedlessResend => {}
            Finding::NeedlessReduction => self.undo(counters),
        }
        self.board.reordering.on_needless_resend(now, &self.rtt);
    }

    /// Whether the acknowledgement shows, without a D-SACK, that the episode began in error.
    #[cold]
    fn was_only_late(
        &self,
        header: &Header,
        delivery: &Delivery,
        timestamps: Option<&Timestamps>,
    ) -> bool {
        // Data that timed out has arrived without being sent again (after RFC 5682).
        let timed_out = self
            .recovery
            .episode
            .is_some_and(|episode| episode.timed_out);
        // It covers all that we sent again, yet answers something that left before (RFC 3522).
        let answers_original = |(resent, since): (Span, Micros)| {
            resent.end <= self.snd_una
                && delivery.is_ambiguous
                && timestamps.is_some_and(|timestamps| timestamps.echoes_before(header, since))
        };
        timed_out && delivery.loss_was_false && self.sack
            || self
                .recovery
                .reductions
                .latest_resent()
                .is_some_and(answers_original)
    }

    pub(super) fn undo(&mut self, counters: &mut Counters) {
        if let Some(before) = self.recovery.reductions.pop() {
            counters.reductions_undone += 1;
            self.congestion.restore(before);
            self.recovery.episode = None;
            self.board.unlose_all();
        }
    }

    /// A timestamp measures the round trip where Karn's rule forbids our own clock. It is coarse, so
    /// it counts only if it shows that the path has become slower.
    #[cold]
    fn sample_echo(&mut self, now: Micros, age: Option<Micros>) {
        if let Some(age) = age {
            if age > self.rtt.smoothed() + 2 * MILLISECOND {
                self.rtt.sample(now, age);
            }
            self.timers.on_rtt_sample();
        }
    }

    /// The acknowledgement may have come up to `lag` before `now`.
    fn on_delivery(&mut self, now: Micros, delivery: &Delivery, lag: Micros) {
        let mss = self.mss();
        if let Some(sample) = delivery.rtt().and_then(|it| self.rtt.without_lag(it, lag)) {
            self.rtt.sample(now, sample);
            self.timers.on_rtt_sample();
            self.congestion.on_rtt(now, sample, mss);
        }
        let may_grow = match self.recovery.episode {
            Some(episode) => episode.timed_out,
            None => self.recovery.marked_until.is_none(),
        };
        if may_grow {
            (self.congestion).on_delivered(now, delivery.bytes, self.used, mss);
        }
        // Looking once per batch of acknowledgements is enough.
        if self.sack && (self.board.sacked() > 0 || self.recovery.episode.is_some()) {
            self.timers.detect_at = now;
        }
    }

    fn on_advance(&mut self, now: Micros) {
        let (snd_una, mss) = (self.snd_una, self.mss());
        self.restart_retransmission_timer(now);
        let recovery = &mut self.recovery;
        recovery.duplicate_acks = 0;
        recovery.owes_segment = false;
        recovery.episode.take_if(|episode| episode.end <= snd_una);
        recovery.marked_until.take_if(|end| *end < snd_una);
        if let Some(probe) = recovery.loss_probe.take_if(|probe| probe.end < snd_una) {
            // Its D-SACK may yet come, if the path reorders.
            recovery.reductions.push(self.congestion);
            recovery.reductions.on_resent(now, probe);
            self.congestion.on_loss(mss);
        }
        // Without SACK, a partial acknowledgement is what points at the next hole (RFC 6582).
        if !self.sack && recovery.episode.is_some_and(|episode| !episode.timed_out) {
            self.board.lose_first(mss);
            recovery.owes_segment = true;
        }
    }

    fn on_duplicate_ack(&mut self) {
        let mss = self.mss();
        let recovery = &mut self.recovery;
        if recovery.duplicate_acks < self.board.in_flight() / mss {
            recovery.duplicate_acks += 1;
            if recovery.duplicate_acks == DUPLICATE_THRESHOLD && recovery.episode.is_none() {
                self.board.lose_first(mss);
                self.begin_episode();
            }
        }
    }

    pub(super) fn begin_episode(&mut self) {
        if self.recovery.episode.is_some() {
            return;
        }
        self.recovery.reductions.push(self.congestion);
        self.recovery.episode = Some(Episode {
            end: self.snd_nxt,
            timed_out: false,
        });
        self.recovery.loss_probe = None;
        self.recovery.owes_segment = true;
        self.board.reordering.on_recovery();
        if self.recovery.marked_until.is_none() {
            self.congestion.on_loss(self.mss());
        }
    }

    /// The peer echoes a router's mark. Like a loss, that costs the window once in a round trip
    /// (RFC 3168, 6.1.2), and it shows that the reductions before it were called for.
    #[cold]
    pub(crate) fn on_congestion_echo(&mut self, ack: Seq, counters: &mut Counters) {
        let recovery = &mut self.recovery;
        if ack < self.snd_una || recovery.marked_until.is_some_and(|end| ack <= end) {
            return;
        }
        recovery.marked_until = Some(self.snd_nxt);
        recovery.owes_cwr = true;
        recovery.reductions = Reductions::default();
        if recovery.episode.is_none() {
            counters.congestion_echoes += 1;
            self.congestion.on_loss(self.mss());
        }
    }

    /// A router dropped a packet for its size, which says nothing about congestion.
    pub(crate) fn on_too_big(&mut self, now: Micros, mtu: u32) {
        if self.path.on_too_big(now, mtu) {
            self.board.lose_all();
        }
    }
}
