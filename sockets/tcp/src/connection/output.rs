//! A connection's turn on the link.

use super::{Connection, Shared};
use crate::segment::{Control, Header, Outgoing};
use crate::sender::Plan;
use crate::{Blocked, Error, Link};

/// After sending this many bytes, a connection lets the others go first.
const TURN_LEN: u32 = 64 << 10;

/// How a turn ended, if the link did not end it.
pub(crate) enum Turn {
    Done,
    More,
}

impl Connection {
    /// Changes no state for a packet that the link did not take, so nothing is lost.
    pub(crate) fn transmit<T>(
        &mut self,
        shared: &mut Shared,
        link: &mut impl Link<T>,
        context: &mut T,
    ) -> Result<Turn, Blocked> {
        let mut complaint = None;
        let turn = self.take_turn(shared, |outgoing| {
            match outgoing.send(link, Some(context)) {
                Err(Blocked::Unreachable(error)) => {
                    complaint = Some(error);
                    Ok(())
                }
                other => other,
            }
        });
        if let Some(error) = complaint {
            self.on_unreachable(shared, error);
        }
        if self.resets && !matches!(turn, Ok(Turn::More)) {
            self.abort(shared, Error::ConnectionAborted);
        }
        turn
    }

    fn take_turn(
        &mut self,
        shared: &mut Shared,
        mut send: impl FnMut(Outgoing<'_>) -> Result<(), Blocked>,
    ) -> Result<Turn, Blocked> {
        let (now, ttl) = (shared.now, self.options.ttl);
        if self.is_over() {
            return Ok(Turn::Done);
        }
        if let Some(opening) = &mut self.opening {
            if opening.is_due {
                send(Outgoing::bare(&self.flow, ttl, &opening.syn))?;
                opening.resend_at = now + self.sender.rtt.timeout(opening.sends);
                opening.sends = opening.sends.saturating_add(1);
                (opening.is_due, opening.sent_at) = (false, now);
            }
            return Ok(Turn::Done);
        }
        self.start_waiting(now);
        if self.sender.deadline() <= now {
            self.owes_probe |= self.sender.on_timer(now, &mut shared.counters);
        }

        // Data segments have no room for SACK blocks.
        if self.receiver.has_sacks() {
            self.send_ack_if_due(shared, &mut send)?;
        }
        if let Turn::More = self.send_data(shared, &mut send)? {
            return Ok(Turn::More);
        }
        self.send_ack_if_due(shared, &mut send)?;
        if self.owes_probe {
            // An old sequence number gets an answer from any live peer, whatever its window.
            let header = self.receiver.header(Control::None, self.sender.unacked - 1);
            send(Outgoing::bare(&self.flow, ttl, &header))?;
            self.receiver.on_sent(now, false);
            self.owes_probe = false;
        }
        Ok(Turn::Done)
    }

    fn send_data(
        &mut self,
        shared: &mut Shared,
        send: &mut impl FnMut(Outgoing<'_>) -> Result<(), Blocked>,
    ) -> Result<Turn, Blocked> {
        let now = shared.now;
        let max_len = (shared.config.max_packet_len).saturating_sub(self.flow.header_len());
        let nodelay = self.options.nodelay || self.resets;
        // Without large sends, a burst is still planned and recorded as one.
        let (burst_len, packet_len) = match u32::from(max_len) {
            max_len if max_len > self.sender.mss() => (max_len, max_len),
            _ => (TURN_LEN, self.sender.mss()),
        };
        let mut sent = 0;
        while let Some(mut plan) = self.sender.plan(now, nodelay, burst_len) {
            if sent >= TURN_LEN {
                return Ok(Turn::More);
            }
            let outcome = self.send_burst(shared, &mut plan, packet_len, send);
            if plan.span.len() > 0 {
                self.sender.on_sent(now, &plan);
                self.receiver.on_sent(now, true);
            }
            outcome?;
            sent += plan.span.len();
        }
        self.sender.on_exhausted(now);
        Ok(Turn::Done)
    }

    /// If the link refuses a packet, `plan` is cut down to what went before it.
    fn send_burst(
        &self,
        shared: &mut Shared,
        plan: &mut Plan,
        packet_len: u32,
        send: &mut impl FnMut(Outgoing<'_>) -> Result<(), Blocked>,
    ) -> Result<(), Blocked> {
        let mut header = self.receiver.header(Control::None, plan.span.start);
        let mut left = plan.span.len() - u32::from(plan.control == Control::Fin);
        loop {
            let len = left.min(packet_len);
            left -= len;
            if left == 0 {
                header.control = plan.control;
            }
            let (payload, segment_size) = self.sender.payload(header.seq, len);
            let outgoing = Outgoing {
                flow: &self.flow,
                ttl: self.options.ttl,
                header: &header,
                payload,
                segment_size,
            };
            send(outgoing).inspect_err(|_| plan.span.end = header.seq)?;
            shared.counters.retransmissions += u64::from(plan.resent);
            if left == 0 {
                return Ok(());
            }
            header.seq += len;
        }
    }

    fn send_ack_if_due(
        &mut self,
        shared: &Shared,
        send: &mut impl FnMut(Outgoing<'_>) -> Result<(), Blocked>,
    ) -> Result<(), Blocked> {
        if self.receiver.ack_at == 0 {
            let header = self.acknowledgement();
            send(Outgoing::bare(&self.flow, self.options.ttl, &header))?;
            self.receiver.on_sent(shared.now, false);
        }
        Ok(())
    }

    pub(super) fn acknowledgement(&self) -> Header {
        let mut header = self.receiver.header(Control::None, self.sender.bare_seq());
        header.sacks = self.receiver.sacks();
        header
    }
}
