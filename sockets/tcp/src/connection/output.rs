//! A connection's turn on the link.

use super::{Connection, Shared};
use crate::receiver::DUE;
use crate::segment::{Control, ECN_CAPABLE, Header, Outgoing};
use crate::sender::Burst;
use crate::seq::Seq;
use crate::time::Micros;
use crate::{Blocked, Error, Link, Packet};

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
        let turn = self.take_turn(shared, |packet| match link.send(Some(context), packet) {
            Err(Blocked::Unreachable(error)) => {
                complaint = Some(error);
                Ok(())
            }
            other => other,
        });
        if let Some(error) = complaint {
            self.on_unreachable(shared, error);
        }
        if self.owes_reset && !matches!(turn, Ok(Turn::More)) {
            self.abort(shared, Error::ConnectionAborted);
        }
        turn
    }

    /// Whether anything but the freeing of memory depends on the next bare acknowledgement.
    pub(crate) fn waits_for_ack(&self, now: Micros) -> bool {
        self.is_opening() || self.writer_waits || self.sender.waits_for_ack(now)
    }

    fn take_turn(
        &mut self,
        shared: &mut Shared,
        mut send: impl FnMut(&Packet<'_>) -> Result<(), Blocked>,
    ) -> Result<Turn, Blocked> {
        let now = shared.now;
        if self.is_over() {
            return Ok(Turn::Done);
        }
        if self.is_opening() {
            return self.send_syn_if_due(now, &mut send).map(|()| Turn::Done);
        }
        self.start_waiting(now);
        if self.sender.deadline() <= now {
            self.owes_probe |= self.sender.on_timer(now, &mut shared.counters);
        }
        let turn = self.send_segments(shared, &mut send);
        self.sender.arm_persist_timer(now);
        turn
    }

    fn send_segments(
        &mut self,
        shared: &mut Shared,
        send: &mut impl FnMut(&Packet<'_>) -> Result<(), Blocked>,
    ) -> Result<Turn, Blocked> {
        // Data segments have no room for SACK blocks.
        if self.receiver.has_sacks() {
            self.send_ack_if_due(shared, send)?;
        }
        if let Turn::More = self.send_data(shared, send)? {
            return Ok(Turn::More);
        }
        self.send_ack_if_due(shared, send)?;
        if self.owes_probe {
            // An old sequence number gets an answer from any live peer, whatever its window.
            let header = self.header(shared.now, self.sender.snd_una - 1);
            self.send_without_data(&header, send)?;
            self.owes_probe = false;
        }
        Ok(Turn::Done)
    }

    fn send_data(
        &mut self,
        shared: &mut Shared,
        send: &mut impl FnMut(&Packet<'_>) -> Result<(), Blocked>,
    ) -> Result<Turn, Blocked> {
        let now = shared.now;
        let max_len = (shared.config.max_packet_len).saturating_sub(self.sender.headers_len());
        let nodelay = self.options.nodelay || self.owes_reset;
        // Without large sends, a burst is still planned and recorded as one.
        let (burst_len, packet_len) = match u32::from(max_len) {
            max_len if max_len > self.sender.mss() => (max_len, max_len),
            _ => (TURN_LEN, 0),
        };
        let mut sent = 0;
        while let Some(mut plan) = self.sender.plan(now, nodelay, burst_len) {
            if sent >= TURN_LEN {
                return Ok(Turn::More);
            }
            let outcome = self.send_burst(shared, &mut plan, packet_len, send);
            if plan.span.len() > 0 {
                self.sender.on_sent(now, &plan);
                self.receiver.on_data_sent(now);
            }
            outcome?;
            sent += plan.span.len();
        }
        self.sender.on_exhausted();
        Ok(Turn::Done)
    }

    /// If the link refuses a packet, `plan` is cut down to what went before it.
    fn send_burst(
        &mut self,
        shared: &mut Shared,
        plan: &mut Burst,
        packet_len: u32,
        send: &mut impl FnMut(&Packet<'_>) -> Result<(), Blocked>,
    ) -> Result<(), Blocked> {
        let packet_len = packet_len.max(plan.mss);
        let mut header = self.header(shared.now, plan.span.start);
        header.cwr = plan.cwr;
        let mut ip = self.options.ip_fields();
        let mut left = plan.span.len() - u32::from(plan.control == Control::Fin);
        // RFC 3168, 6.1.4 and 6.1.5: only new data may be marked rather than dropped.
        if self.uses_ecn && !plan.is_resend && left > 0 {
            ip.tos |= ECN_CAPABLE;
        }
        let mut outgoing = Outgoing::blank(&self.flow);
        loop {
            let len = left.min(packet_len);
            left -= len;
            if left == 0 {
                header.control = plan.control;
            }
            // The packets between the first and the last differ only in their sequence number.
            match left == 0 || header.seq == plan.span.start {
                true => outgoing.emit(ip, &header, len as usize),
                false => outgoing.set_seq(header.seq),
            }
            let segment_size = if len > plan.mss { plan.mss } else { 0 };
            let segment_size = segment_size.try_into().unwrap_or(u16::MAX);
            let packet = outgoing.packet(self.sender.payload(header.seq, len), segment_size);
            send(&packet).inspect_err(|_| plan.span.end = header.seq)?;
            if plan.is_resend {
                shared.counters.retransmissions += 1;
                self.retransmissions = self.retransmissions.saturating_add(1);
            }
            if left == 0 {
                return Ok(());
            }
            header.seq += len;
        }
    }

    fn send_ack_if_due(
        &mut self,
        shared: &Shared,
        send: &mut impl FnMut(&Packet<'_>) -> Result<(), Blocked>,
    ) -> Result<(), Blocked> {
        if self.receiver.ack_at == DUE {
            let header = self.acknowledgement(shared.now);
            self.send_without_data(&header, send)?;
        }
        Ok(())
    }

    fn send_without_data(
        &mut self,
        header: &Header,
        send: &mut impl FnMut(&Packet<'_>) -> Result<(), Blocked>,
    ) -> Result<(), Blocked> {
        send(&Outgoing::new(&self.flow, self.options.ip_fields(), header, 0).without_data())?;
        self.receiver.on_ack_sent();
        Ok(())
    }

    /// The header that every segment after the handshake starts from.
    #[inline]
    pub(super) fn header(&self, now: Micros, seq: Seq) -> Header {
        let mut header = self.receiver.header(seq);
        header.timestamps = self.timestamps.map(|timestamps| timestamps.option(now));
        header
    }

    pub(super) fn acknowledgement(&self, now: Micros) -> Header {
        let mut header = self.header(now, self.sender.bare_seq());
        header.sacks = self.receiver.sacks();
        header
    }
}
