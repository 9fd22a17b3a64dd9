//! The handshake: SYN-SENT and SYN-RECEIVED.

use super::{Connection, Shared};
use crate::handshake::{self, Agreement, Origin};
use crate::receiver::DUE;
use crate::segment::{Control, Header, Outgoing, Segment};
use crate::time::{MILLISECOND, Micros, NEVER};
use crate::{Blocked, Error, Packet, TcpState};

/// How soon to repeat a SYN that met what was left of an earlier connection.
const STALE_PEER_RETRY: Micros = MILLISECOND;

/// Our SYN, until it is acknowledged.
pub(super) struct Opening {
    syn: Header,
    origin: Origin,
    /// Whether a listener began it, so that no caller waits for the outcome.
    pub(super) is_passive: bool,
    pub(super) is_due: bool,
    /// Whether the owner says when to repeat it, in place of the timer.
    pub(super) is_repeated_by_owner: bool,
    pub(super) sends: u8,
    sent_at: Micros,
    pub(super) resend_at: Micros,
}

impl Opening {
    pub(super) fn new(syn: Header, origin: Origin) -> Self {
        Self {
            syn,
            origin,
            is_passive: syn.ack.is_some(),
            is_due: true,
            is_repeated_by_owner: false,
            sends: 0,
            sent_at: 0,
            resend_at: NEVER,
        }
    }
}

impl Connection {
    pub(super) fn send_syn_if_due(
        &mut self,
        now: Micros,
        send: &mut impl FnMut(&Packet<'_>) -> Result<(), Blocked>,
    ) -> Result<(), Blocked> {
        let Some(opening) = self.opening.as_mut().filter(|opening| opening.is_due) else {
            return Ok(());
        };
        let mut syn = opening.syn;
        syn.timestamps = self.timestamps.map(|timestamps| timestamps.option(now));
        // Some firewalls drop a SYN that asks for ECN (RFC 3168, 6.1.1.1).
        if opening.sends > 0 && syn.cwr {
            syn.ece = false;
            syn.cwr = false;
        }
        // Set first, so that a SYN which the link holds back is tried again too.
        if !opening.is_repeated_by_owner {
            opening.resend_at = now + self.sender.rtt.timeout(opening.sends);
        }
        send(&Outgoing::new(&self.flow, self.options.ip_fields(), &syn, 0).without_data())?;
        opening.sends = opening.sends.saturating_add(1);
        opening.sent_at = now;
        opening.is_due = false;
        Ok(())
    }

    /// Sets both halves up by what the two SYNs say.
    pub(super) fn synchronize(&mut self, shared: &Shared, ours: &Header, theirs: &Header) {
        let link_mss = handshake::link_mss(&shared.config, &self.flow);
        let link_mss = link_mss.min(ours.offer.mss.unwrap_or(link_mss));
        self.apply(&Agreement::between(ours, theirs, link_mss));
        match (&mut self.timestamps, theirs.timestamps) {
            (Some(timestamps), Some(option)) => timestamps.set_recent(shared.now, option.value),
            _ => self.timestamps = None,
        }
    }

    pub(super) fn apply(&mut self, agreement: &Agreement) {
        self.receiver.synchronize(agreement);
        self.sender.synchronize(&self.flow, agreement);
        self.uses_ecn = agreement.ecn;
    }

    pub(super) fn establish(&mut self, now: Micros) {
        // As on Linux, what a listener has answered does not count against the connection.
        if self
            .opening
            .as_ref()
            .is_some_and(|opening| opening.is_passive)
        {
            self.challenge_at = 0;
        }
        // Karn's rule: the answer to a repeated SYN measures nothing.
        if let Some(opening) = self.opening.take().filter(|opening| opening.sends == 1) {
            self.sender.rtt.sample(now, now - opening.sent_at);
        }
        self.state = TcpState::Established;
        self.news.writable = true;
        self.soft_error = None;
        self.heard_at = now;
        self.waiting_since = NEVER;
    }

    /// RFC 9293, 3.10.7.3. Data on a SYN is not taken: the peer sends it again.
    #[inline(never)]
    pub(super) fn on_segment_in_syn_sent(&mut self, shared: &mut Shared, segment: &Segment<'_>) {
        let header = &segment.header;
        let Some(opening) = &mut self.opening else {
            return;
        };
        match (header.control, header.ack) {
            (control, Some(ack)) if ack != self.sender.snd_nxt => {
                // The reset clears away the peer's old connection (RFC 9293, 3.5.1).
                if control != Control::Rst && opening.sends == 1 {
                    opening.resend_at = opening.resend_at.min(shared.now + STALE_PEER_RETRY);
                }
                shared.counters.unacceptable += 1;
                self.reply(shared, segment.refusal());
            }
            (Control::Rst, Some(_)) => self.end(shared, Some(Error::ConnectionRefused)),
            (Control::Syn, Some(_)) => {
                let ours = opening.syn;
                self.synchronize(shared, &ours, header);
                self.establish(shared.now);
                self.receiver.ack_at = DUE;
            }
            // Both ends have opened at once.
            (Control::Syn, None) => {
                let (flow, options) = (&self.flow, &self.options.get());
                let (now, config) = (shared.now, &shared.config);
                let mut ours =
                    handshake::syn(now, config, options, flow, opening.origin, Some(header));
                ours.offer.mss = ours.offer.mss.min(opening.syn.offer.mss);
                opening.syn = ours;
                opening.is_due = true;
                self.synchronize(shared, &ours, header);
                self.state = TcpState::SynReceived;
            }
            _ => shared.counters.unacceptable += 1,
        }
    }

    /// Whether the segment is the last of a handshake in SYN-RECEIVED.
    pub(crate) fn is_completed_by(&self, now: Micros, segment: &Segment<'_>) -> bool {
        let header = &segment.header;
        let fits = match header.control {
            Control::Rst => false,
            Control::Syn => self.is_peers_syn(header),
            _ => self.receiver.is_acceptable(segment.span()),
        };
        fits && header.ack == Some(self.sender.snd_nxt) && !self.fails_paws(now, header)
    }

    fn is_peers_syn(&self, header: &Header) -> bool {
        header.control == Control::Syn && header.seq + 1 == self.receiver.rcv_nxt
    }

    /// RFC 9293, 3.10.7.4, as far as it is particular to SYN-RECEIVED. Returns whether the
    /// connection is now established, with the rest of the segment still to be processed.
    #[inline(never)]
    pub(super) fn on_segment_in_syn_received(
        &mut self,
        shared: &mut Shared,
        segment: &Segment<'_>,
    ) -> bool {
        let header = &segment.header;
        if self.is_completed_by(shared.now, segment) {
            self.establish(shared.now);
            return true;
        }
        match (header.control, header.ack) {
            (Control::Rst, _) => self.on_reset(shared, segment),
            (Control::Syn, None)
                if self.is_peers_syn(header) && !self.fails_paws(shared.now, header) =>
            {
                if self.may_challenge(shared) {
                    self.resend_syn_or_ack();
                }
            }
            (_, Some(ack)) if ack != self.sender.snd_nxt => {
                shared.counters.unacceptable += 1;
                self.reply(shared, segment.refusal());
            }
            (Control::None | Control::Psh | Control::Fin, None) => {
                shared.counters.unacceptable += 1
            }
            (Control::Syn, _) => self.challenge(shared),
            _ => self.on_unacceptable(shared, segment),
        }
        false
    }
}
