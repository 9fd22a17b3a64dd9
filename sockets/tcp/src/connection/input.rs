//! Segments and ICMP errors for a connection.

use super::{Connection, Shared};
use crate::receiver::{Arrival, DUE};
use crate::segment::{Control, Header, Segment};
use crate::seq::{Seq, count};
use crate::time::{MILLISECOND, Micros, NEVER, SECOND};
use crate::{Error, IcmpError, TcpState};

/// The least time between answers to segments that may be forged, or part of a loop. It is per
/// connection, as a shared limit would tell an attacker about other connections.
const CHALLENGE_INTERVAL: Micros = 500 * MILLISECOND;
/// How soon an acknowledgement follows a reset that was ignored. The switch knows no sequence
/// numbers, and would otherwise forget the flow.
const SIGN_OF_LIFE: Micros = SECOND;

impl Connection {
    /// The event SEGMENT ARRIVES (RFC 9293, 3.10.7).
    pub(crate) fn on_segment(&mut self, shared: &mut Shared, segment: &Segment<'_>) {
        let is_synchronized = match self.state {
            TcpState::SynSent => return self.on_segment_in_syn_sent(shared, segment),
            TcpState::SynReceived => self.on_segment_in_syn_received(shared, segment),
            _ => true,
        };
        if is_synchronized && let Some(ack) = self.screen(shared, segment) {
            shared.counters.memory_pressure += u64::from(shared.pool.is_under_pressure());
            self.note_arrival(shared.now, segment);
            self.process_ack(shared, ack, segment);
            if segment.span().len() > 0 && !self.is_over() {
                self.process_text_and_fin(shared, segment);
            }
            if self.is_over() && self.error.is_none() {
                self.end(shared, None);
            }
        }
    }

    /// The checks of RFC 9293, 3.10.7.4, up to the fifth, which with RFC 5961 keep out all that a
    /// blind attacker could send. Returns SEG.ACK if the segment passes.
    fn screen(&mut self, shared: &mut Shared, segment: &Segment<'_>) -> Option<Seq> {
        let header = &segment.header;
        let oldest_ack = self.sender.oldest_ack;
        match (header.control, header.ack) {
            (Control::Rst, _) => self.on_reset(shared, segment),
            // RFC 5961, 4.2. A peer that has restarted answers the challenge with a reset.
            (Control::Syn, _) => self.challenge(shared),
            (_, None) => shared.counters.unacceptable += 1,
            (_, Some(ack)) if self.fails_paws(shared.now, header) => {
                self.on_outdated(shared, ack, segment);
            }
            _ if !self.receiver.is_acceptable(segment.span()) => {
                self.on_unacceptable(shared, segment)
            }
            (_, Some(ack)) if !ack.is_within(oldest_ack, self.sender.snd_nxt) => {
                self.challenge(shared)
            }
            (_, Some(ack)) => return Some(ack),
        }
        None
    }

    pub(super) fn fails_paws(&self, now: Micros, header: &Header) -> bool {
        (self.timestamps.as_ref()).is_some_and(|timestamps| timestamps.rejects(now, header))
    }

    /// Takes from a segment that passed what concerns neither half's sequence numbers.
    fn note_arrival(&mut self, now: Micros, segment: &Segment<'_>) {
        let header = &segment.header;
        self.heard_at = now;
        self.keepalives = 0;
        self.is_idle = false;
        // RFC 7323, 4.3: the echo is of the oldest segment that we have yet to acknowledge.
        if let (Some(timestamps), Some(option)) = (&mut self.timestamps, header.timestamps)
            && header.seq <= self.receiver.last_ack_sent
        {
            timestamps.set_recent(now, option.value);
        }
        // RFC 3168, 6.1.3. A sender that reacts has a small window, so it should not have to wait.
        if header.cwr && self.uses_ecn {
            self.receiver.echoes_congestion = false;
            if !segment.payload.is_empty() {
                self.receiver.ack_at = DUE;
            }
        }
    }

    /// The fifth step.
    fn process_ack(&mut self, shared: &mut Shared, ack: Seq, segment: &Segment<'_>) {
        let was_window_closed = self.sender.snd_wnd == 0;
        if self.uses_ecn && segment.header.ece {
            self.sender.on_congestion_echo(ack, &mut shared.counters);
        }
        let advances = (self.sender).on_ack(shared, ack, segment, self.timestamps.as_ref());
        if advances {
            self.waiting_since = NEVER;
            self.soft_error = None;
            if self.sender.is_fin_acked() {
                self.state = self.state.after_ack_of_fin();
                self.news.writable = true;
            }
        } else if was_window_closed && self.waits_on_closed_window() {
            self.waiting_since = NEVER;
        }
        if self.writer_waits {
            self.sender.tune(shared.allowance());
            self.writer_waits = !self.sender.has_ample_room();
            self.news.writable |= !self.writer_waits;
        }
    }

    /// The seventh and eighth steps. Urgent data, the sixth, is read in line like any other.
    fn process_text_and_fin(&mut self, shared: &mut Shared, segment: &Segment<'_>) {
        let (now, before) = (shared.now, self.receiver.rcv_nxt);
        if !self.state.takes_text() {
            if segment.header.seq < before {
                self.on_duplicate(shared, segment);
            }
            return;
        }
        // Nobody will read new data, and the peer should know (RFC 1122, 4.2.2.13). Old data is only
        // a sign that our acknowledgement was lost, and perhaps our answer with it.
        if self.is_read_shut && self.sender.is_closed() {
            let data_end = segment.header.seq + count(segment.payload.len());
            if data_end > before {
                self.reply(shared, segment.refusal());
                return self.end(shared, Some(Error::ConnectionReset));
            }
        }
        if segment.is_marked && self.uses_ecn && segment.span().end > before {
            self.receiver.echoes_congestion = true;
            self.receiver.ack_at = DUE;
        }
        let period = self.sender.rtt.smoothed().max(shared.config.reader_delay);
        self.receiver.tune(now, period, shared.allowance());
        let arrival = self.receiver.receive(now, &mut shared.pool, segment);
        self.news.readable |= self.receiver.rcv_nxt != before;
        if self.receiver.has_fin {
            self.state = self.state.after_fin();
        }
        shared.counters.out_of_memory += u64::from(arrival == Arrival::NoMemory);
        if arrival == Arrival::Irregular || self.is_over() {
            self.acknowledge_now(shared);
        }
    }

    /// RFC 5961, 3.2: only the exact sequence number resets. PAWS does not apply (RFC 7323, 5.2).
    #[cold]
    pub(super) fn on_reset(&mut self, shared: &mut Shared, segment: &Segment<'_>) {
        if self.receiver.may_be_peers_next(segment.header.seq) {
            let error = match self.state {
                TcpState::CloseWait => Error::BrokenPipe,
                _ => Error::ConnectionReset,
            };
            shared.counters.resets_received += 1;
            return self.end(shared, Some(error));
        }
        self.receiver.ack_at = self.receiver.ack_at.min(shared.now + SIGN_OF_LIFE);
        match self.receiver.is_acceptable(segment.span()) {
            true => self.challenge(shared),
            false => shared.counters.unacceptable += 1,
        }
    }

    /// A segment that failed PAWS. It may be an acknowledgement that was merely overtaken: that
    /// needs no answer if data overtook it, and may be the only one to carry a D-SACK.
    #[cold]
    fn on_outdated(&mut self, shared: &mut Shared, ack: Seq, segment: &Segment<'_>) {
        let (span, snd_una) = (segment.span(), self.sender.snd_una);
        let is_bare = span.len() == 0 && self.receiver.is_recent(span.start);
        if is_bare && ack.is_within(self.sender.oldest_ack, snd_una) {
            (self.sender).on_dsack(shared.now, ack, &segment.header.sacks, &mut shared.counters);
        }
        match span.len() == 0 && span.start < self.receiver.rcv_nxt {
            true => shared.counters.unacceptable += 1,
            false => self.on_unacceptable(shared, segment),
        }
    }

    #[cold]
    pub(super) fn on_unacceptable(&mut self, shared: &mut Shared, segment: &Segment<'_>) {
        if segment.span().len() == 0 {
            return self.challenge(shared);
        }
        // A retransmission or a probe: its sender waits for an answer, and cannot loop on it.
        shared.counters.unacceptable += 1;
        self.on_duplicate(shared, segment);
    }

    fn on_duplicate(&mut self, shared: &mut Shared, segment: &Segment<'_>) {
        self.receiver.note_duplicate(segment.span());
        self.acknowledge_now(shared);
    }

    /// Answers without waiting for the connection's turn, which the whole batch would share.
    fn acknowledge_now(&mut self, shared: &mut Shared) {
        self.reply(shared, self.acknowledgement(shared.now));
        self.receiver.on_ack_sent();
    }

    /// Drops a segment, and tells the peer where we stand (RFC 5961, 7).
    #[cold]
    pub(super) fn challenge(&mut self, shared: &mut Shared) {
        if self.may_challenge(shared) {
            self.acknowledge_now(shared);
        }
    }

    pub(super) fn may_challenge(&mut self, shared: &mut Shared) -> bool {
        shared.counters.unacceptable += 1;
        let is_allowed = shared.now >= self.challenge_at;
        if is_allowed {
            self.challenge_at = shared.now + CHALLENGE_INTERVAL;
        }
        is_allowed
    }

    /// Repeats our SYN, or else our acknowledgement.
    pub(super) fn resend_syn_or_ack(&mut self) {
        match &mut self.opening {
            Some(opening) => opening.is_due = true,
            None => self.receiver.ack_at = DUE,
        }
    }

    /// Stops waiting for timers that backed off during an outage.
    pub(crate) fn prompt(&mut self, shared: &mut Shared) {
        self.sender.prompt(&mut shared.counters);
        self.resend_syn_or_ack();
        // The peer may have backed off too, or opened its window unheard.
        self.owes_probe = !self.is_opening() && self.sender.snd_wnd == 0;
    }

    /// `seq` is that of the quoted segment, which only someone on the path knows (RFC 5927).
    pub(crate) fn on_icmp(&mut self, shared: &mut Shared, seq: Seq, error: IcmpError) {
        let oldest = self.sender.snd_una - u32::from(self.is_opening());
        match error {
            _ if !seq.is_within(oldest, self.sender.snd_nxt) => shared.counters.icmp_ignored += 1,
            IcmpError::PacketTooBig { mtu } => self.sender.on_too_big(shared.now, mtu),
            IcmpError::Unreachable(error) => self.on_unreachable(shared, error),
        }
    }

    /// A caller who is connecting wants to know at once (RFC 5461, 4). Any other connection may
    /// have a peer that believes in it, and outlasts the trouble if it can (RFC 1122, 4.2.3.9).
    pub(super) fn on_unreachable(&mut self, shared: &mut Shared, error: Error) {
        match &self.opening {
            Some(opening) if !opening.is_passive => self.end(shared, Some(error)),
            _ => self.soft_error = Some(error),
        }
    }
}
