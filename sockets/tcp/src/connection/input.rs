//! Segments and ICMP errors for a connection.

use super::{Connection, Shared};
use crate::engine::{FIN_ACKED, Input, Phase, SYN_ACKED};
use crate::receiver::Urgency;
use crate::segment::{Control, Header, Segment};
use crate::seq::{Seq, Span};
use crate::time::{MILLISECOND, Micros, NEVER, SECOND};
use crate::{Error, IcmpError, handshake};

/// The least time between answers to segments that may be forged, or part of a loop. It is per
/// connection, as a shared limit would tell an attacker about other connections.
const CHALLENGE_INTERVAL: Micros = 500 * MILLISECOND;
/// How soon an acknowledgement follows a reset that was ignored. The switch knows no sequence
/// numbers, and would otherwise forget the flow.
const SIGN_OF_LIFE: Micros = SECOND;
/// How soon to repeat a SYN that met what was left of an earlier connection.
const STALE_PEER_RETRY: Micros = MILLISECOND;

impl Connection {
    pub(crate) fn on_segment(&mut self, shared: &mut Shared, segment: &Segment<'_>) {
        let handled = match self.phase() {
            Phase::SynSent => self.on_answer(shared, segment),
            Phase::SynReceived => self.on_half_open(shared, segment),
            _ => self.on_synchronised(shared, segment),
        };
        if handled.is_err() {
            shared.counters.out_of_memory += 1;
        }
    }

    /// Enters SYN-RECEIVED, as a listener or in a simultaneous open.
    pub(super) fn answer_syn(&mut self, shared: &mut Shared, syn: &Header) {
        if let Some(opening) = &mut self.opening {
            opening.syn = handshake::syn(&shared.config, &self.flow, opening.syn.seq, Some(syn));
            opening.is_due = true;
        }
        self.synchronise(shared, syn);
        self.receiver.discard(&mut shared.host);
        self.receiver.phase = Phase::SynReceived;
    }

    fn synchronise(&mut self, shared: &Shared, syn: &Header) {
        if let Some(opening) = &self.opening {
            let mss = handshake::link_mss(&shared.config, &self.flow);
            self.receiver.synchronise(syn, &opening.syn);
            self.sender.synchronise(&self.flow, syn, mss);
        }
    }

    fn establish(&mut self, now: Micros) {
        if let Some(opening) = self.opening.take().filter(|opening| opening.sends == 1) {
            self.sender.rtt.sample(now, now - opening.sent_at);
        }
        self.receiver.phase = Phase::Established;
        self.news.writable = true;
        (self.heard_at, self.waiting_since) = (now, NEVER);
    }

    fn on_answer(&mut self, shared: &mut Shared, segment: &Segment<'_>) -> Result<(), Error> {
        let header = &segment.header;
        let initial = self.sender.unacked - 1;
        let acked = header.ack.map(|ack| ack.0.wrapping_sub(initial.0));
        let input = Input::bare(header.control.quash_psh(), header.seq, acked);
        let reply = self.receiver.feed(&mut shared.host, input)?;
        match self.phase() {
            Phase::Established => {
                self.synchronise(shared, header);
                self.establish(shared.now);
                self.receiver.ack_at = 0;
            }
            Phase::SynReceived => self.answer_syn(shared, header),
            Phase::Closed => self.end(shared, Some(Error::ConnectionRefused)),
            _ => {
                shared.counters.unacceptable += 1;
                if reply.is_some() {
                    shared.reply(&self.flow, segment.refusal());
                    if let Some(opening) = self.opening.as_mut().filter(|o| o.sends == 1) {
                        opening.resend_at = opening.resend_at.min(shared.now + STALE_PEER_RETRY);
                    }
                }
            }
        }
        Ok(())
    }

    /// Whether the segment is the last of a handshake that we answered.
    pub(crate) fn is_completed_by(&self, segment: &Segment<'_>) -> bool {
        let Header { control, seq, .. } = segment.header;
        let fits = match control {
            Control::Rst => false,
            Control::Syn => seq + 1 == self.receiver.next,
            _ => self.receiver.accepts(segment.span()),
        };
        fits && segment.header.ack == Some(self.sender.next)
    }

    fn on_half_open(&mut self, shared: &mut Shared, segment: &Segment<'_>) -> Result<(), Error> {
        let header = &segment.header;
        if self.is_completed_by(segment) {
            self.establish(shared.now);
            return self.on_synchronised(shared, segment);
        }
        match (header.control, header.ack) {
            (Control::Rst, _) if header.seq == self.receiver.next => {
                self.end(shared, Some(Error::ConnectionRefused));
            }
            (Control::Rst, _) => shared.counters.unacceptable += 1,
            (_, Some(ack)) if ack != self.sender.next => {
                shared.counters.unacceptable += 1;
                shared.reply(&self.flow, segment.refusal());
            }
            _ => self.challenge(shared),
        }
        Ok(())
    }

    /// Screens out all that a blind attacker could send (RFC 5961), and handles the rest.
    fn on_synchronised(&mut self, shared: &mut Shared, segment: &Segment<'_>) -> Result<(), Error> {
        let (header, span) = (&segment.header, segment.span());
        let is_in_window = self.receiver.accepts(span);
        let oldest_ack = self.sender.unacked - self.sender.max_window;
        match (header.control, header.ack) {
            (Control::Rst, _) if self.is_reset_by(header.seq) => {
                let error = match self.phase() {
                    Phase::CloseWait => Error::BrokenPipe,
                    _ => Error::ConnectionReset,
                };
                self.end(shared, Some(error));
            }
            (Control::Rst, _) => {
                self.receiver.ack_at = self.receiver.ack_at.min(shared.now + SIGN_OF_LIFE);
                match is_in_window {
                    true => self.challenge(shared),
                    false => shared.counters.unacceptable += 1,
                }
            }
            (Control::Syn, _) => self.challenge(shared),
            (_, None) => shared.counters.unacceptable += 1,
            (_, Some(ack)) if !ack.is_within(oldest_ack, self.sender.next) => {
                self.challenge(shared);
            }
            (_, Some(ack)) if is_in_window => return self.on_genuine(shared, ack, segment),
            (_, Some(ack)) => {
                self.answer_stray(shared, span);
                // Without this, two ends that both retransmit might never hear each other.
                if self.receiver.is_recent(span) && ack > self.sender.unacked {
                    let payload = &[];
                    let header = Header {
                        control: Control::None,
                        ..*header
                    };
                    return self.on_genuine(shared, ack, &Segment { header, payload });
                }
            }
        }
        Ok(())
    }

    fn on_genuine(
        &mut self,
        shared: &mut Shared,
        ack: Seq,
        segment: &Segment<'_>,
    ) -> Result<(), Error> {
        let (now, was_fin_acked) = (shared.now, self.sender.is_fin_acked());
        (self.heard_at, self.keepalives, self.is_resting) = (now, 0, false);
        if self
            .sender
            .on_ack(now, &mut shared.host.chunks, ack, segment)
        {
            (self.waiting_since, self.soft_error) = (NEVER, None);
        }
        let is_squeezed = shared.is_short_of_memory();
        self.sender.is_squeezed = is_squeezed;
        if is_squeezed {
            shared.counters.memory_pressure += 1;
            self.receiver.squeeze(now);
        }
        if self.writer_waits && self.sender.has_ample_room() {
            (self.writer_waits, self.news.writable) = (false, true);
        }
        let is_fin_acked = self.sender.is_fin_acked();
        self.news.writable |= is_fin_acked != was_fin_acked;
        if segment.span().len() == 0 && is_fin_acked == was_fin_acked {
            return Ok(());
        }

        // Nobody will ever read it, and the peer should know (RFC 1122, 4.2.2.13).
        let is_unwanted = self.read_shut && self.sender.is_closed() && !self.receiver.finished;
        if is_unwanted && !segment.payload.is_empty() {
            self.abort(shared, Error::ConnectionReset);
            return Ok(());
        }
        let (before, acked) = (
            self.receiver.next,
            if is_fin_acked { FIN_ACKED } else { SYN_ACKED },
        );
        self.receiver.tune(now, self.sender.rtt.smoothed());
        let urgency = self
            .receiver
            .receive(&mut shared.host, now, segment, acked)?;
        self.news.readable |= self.receiver.next != before;
        if urgency == Urgency::Immediate || self.is_over() && self.receiver.ack_at != NEVER {
            shared.reply(&self.flow, self.acknowledgement());
            self.receiver.on_sent(now, false);
        }
        if self.is_over() {
            self.end(shared, None);
        }
        Ok(())
    }

    fn answer_stray(&mut self, shared: &mut Shared, span: Span) {
        if span.len() == 0 {
            return self.challenge(shared);
        }
        // A retransmission or a probe: its sender waits for an answer, and cannot loop on it.
        shared.counters.unacceptable += 1;
        self.receiver.note_duplicate(span);
        self.receiver.ack_at = 0;
    }

    /// Some systems reset with the sequence number of their FIN, and Linux accepts that too.
    fn is_reset_by(&self, seq: Seq) -> bool {
        seq == self.receiver.next || self.receiver.finished && seq + 1 == self.receiver.next
    }

    fn challenge(&mut self, shared: &mut Shared) {
        shared.counters.unacceptable += 1;
        if shared.now >= self.challenge_at {
            self.challenge_at = shared.now + CHALLENGE_INTERVAL;
            self.speak_up();
        }
    }

    /// Repeats our SYN, or else our acknowledgement.
    fn speak_up(&mut self) {
        match &mut self.opening {
            Some(opening) => opening.is_due = true,
            None => self.receiver.ack_at = 0,
        }
    }

    /// Stops waiting for timers that backed off during an outage.
    pub(crate) fn prompt(&mut self) {
        self.sender.prompt();
        self.speak_up();
        // The peer may have backed off too, or opened its window unheard.
        self.owes_probe = !self.is_opening() && self.sender.window == 0;
    }

    /// `seq` is that of the quoted segment, which only someone on the path knows (RFC 5927).
    pub(crate) fn on_icmp(&mut self, shared: &mut Shared, seq: Seq, error: IcmpError) {
        let oldest = self.sender.unacked - u32::from(self.is_opening());
        match error {
            _ if !seq.is_within(oldest, self.sender.next) => shared.counters.icmp_ignored += 1,
            IcmpError::PacketTooBig { mtu } => self.sender.on_too_big(shared.now, mtu),
            IcmpError::Unreachable(error) => self.on_unreachable(shared, error),
        }
    }

    pub(super) fn on_unreachable(&mut self, shared: &mut Shared, error: Error) {
        if self.is_opening() {
            self.end(shared, Some(error));
        } else {
            self.soft_error = Some(error);
        }
    }
}
