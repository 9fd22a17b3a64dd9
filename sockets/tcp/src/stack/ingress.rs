//! Finding whom a segment is for: a connection, a TIME-WAIT record, a listener, or nobody.

use std::net::IpAddr;
use std::time::Duration;

use smoltcp::wire::TcpPacket;

use super::{Holder, Tcp};
use crate::connection::Connection;
use crate::handshake::{self, COOKIE_LIFETIME, Origin};
use crate::segment::{Control, Header, Segment};
use crate::seq::{Seq, Span};
use crate::time_wait::TimeWaitRecord;
use crate::{Flow, IcmpError, Options};

/// As much of a TCP header as an ICMP error is sure to quote.
const QUOTED_LEN: usize = 8;

impl<T: Default> Tcp<T> {
    /// Handles a unicast segment whose checksum is good, as if its packet had no ECN mark.
    pub fn receive(&mut self, now: Duration, source: IpAddr, destination: IpAddr, segment: &[u8]) {
        self.receive_with_tos(now, source, destination, 0, segment);
    }

    /// Handles a unicast segment whose checksum is good. `tos` is the TOS or traffic class byte of
    /// its packet.
    pub fn receive_with_tos(
        &mut self,
        now: Duration,
        source: IpAddr,
        destination: IpAddr,
        tos: u8,
        segment: &[u8],
    ) {
        self.set_time(now);
        let Some((flow, segment)) = Segment::parse(source, destination, tos, segment) else {
            self.shared.counters.malformed += 1;
            return;
        };
        match self.find(&flow) {
            Some(index) => self.deliver(index, &segment),
            None => match self.time_wait.get_mut(&flow).copied() {
                Some(record) => self.on_time_wait(&flow, record, &segment),
                None => self.on_unknown_flow(&flow, &segment, None),
            },
        }
    }

    /// Handles an ICMP error, given the addresses and the TCP header of the packet that it quotes.
    pub fn receive_icmp(
        &mut self,
        now: Duration,
        source: IpAddr,
        destination: IpAddr,
        quoted: &[u8],
        error: IcmpError,
    ) {
        self.set_time(now);
        let found = quoted.get(..QUOTED_LEN).and_then(|quoted| {
            let tcp = TcpPacket::new_unchecked(quoted);
            let flow = Flow::new((source, tcp.src_port()), (destination, tcp.dst_port()));
            Some((self.find(&flow)?, Seq::from(tcp.seq_number())))
        });
        match found {
            Some((index, seq)) => self.visit(index, |connection, shared| {
                connection.on_icmp(shared, seq, error);
            }),
            None => self.shared.counters.icmp_ignored += 1,
        }
    }

    pub(super) fn find(&mut self, flow: &Flow) -> Option<usize> {
        let recent = self.entries.get(self.recent);
        if !recent.is_some_and(|entry| entry.is_routed && entry.connection.flow == *flow) {
            self.recent = *self.flows.get(flow)?;
        }
        Some(self.recent)
    }

    fn deliver(&mut self, index: usize, segment: &Segment<'_>) {
        let entry = &self.entries[index];
        if let Holder::HalfOpen(listener) = entry.holder
            && !self.listeners.all[listener].takes_connection()
            && entry.connection.is_completed_by(self.shared.now, segment)
        {
            self.shared.counters.backlog_full += 1;
            return;
        }
        self.visit(index, |connection, shared| {
            connection.on_segment(shared, segment);
        });
    }

    /// RFC 9293, 3.10.7.4, for TIME-WAIT.
    pub(super) fn on_time_wait(
        &mut self,
        flow: &Flow,
        mut record: TimeWaitRecord,
        segment: &Segment<'_>,
    ) {
        let (header, now) = (&segment.header, self.shared.now);
        let is_newer = (record.timestamps).is_some_and(|stamps| stamps.is_newer(header));
        let repeats_fin = header.control == Control::Fin && segment.span().end == record.rcv_nxt;
        let is_new = record.gives_way_to(now, header);
        match (header.control, header.ack) {
            (Control::Syn, None) if is_new && self.listeners.find(flow.local).is_some() => {
                return self.on_unknown_flow(flow, segment, Some(record));
            }
            (Control::Rst, _) if header.seq == record.rcv_nxt => {
                self.time_wait.take(flow);
                return;
            }
            (Control::None | Control::Psh, _)
                if is_newer && segment.span() == Span::new(record.rcv_nxt, 0) =>
            {
                if let (Some(stamps), Some(option)) = (&mut record.timestamps, header.timestamps) {
                    stamps.set_recent(now, option.value);
                }
                if let Some(stored) = self.time_wait.get_mut(flow) {
                    *stored = record;
                }
            }
            // Answering a segment that takes up no sequence number could start a loop.
            _ if segment.span().len() == 0 || header.control == Control::Rst => {}
            // It may be for a new connection in another stack, which an answer would disturb.
            _ if !repeats_fin && self.shared_ports.contains(&flow.local.port()) => {}
            _ => {
                let mut ack = Header::new(Control::None, record.snd_nxt, Some(record.rcv_nxt), 0);
                ack.timestamps = record.timestamps.map(|stamps| stamps.option(now));
                self.shared.reply(flow, record.ip, ack);
            }
        }
        self.shared.counters.unacceptable += 1;
        if repeats_fin {
            self.time_wait.take(flow);
            self.time_wait.insert(now, *flow, record);
        }
    }

    /// RFC 9293, 3.10.7.1 and 3.10.7.2: the states CLOSED and LISTEN.
    fn on_unknown_flow(
        &mut self,
        flow: &Flow,
        segment: &Segment<'_>,
        last: Option<TimeWaitRecord>,
    ) {
        let (header, now) = (&segment.header, self.shared.now);
        let listener = self.listeners.find(flow.local);
        match (listener, header.control, header.ack) {
            (Some(listener), Control::Syn, None) => self.on_syn(listener, flow, header, last),
            (Some(listener), Control::None | Control::Psh | Control::Fin, Some(ack))
                if now < self.listeners.all[listener].cookies_until =>
            {
                self.on_cookie(listener, flow, ack - 1, segment);
            }
            (Some(_), _, None) => self.shared.counters.no_connection += 1,
            _ => {
                self.shared.counters.no_connection += 1;
                if !self.shared_ports.contains(&flow.local.port()) {
                    let ip = Options::default().ip_fields();
                    self.shared.reply(flow, ip, segment.refusal());
                }
            }
        }
    }

    fn on_syn(&mut self, index: usize, flow: &Flow, syn: &Header, last: Option<TimeWaitRecord>) {
        let (now, is_full) = (self.shared.now, self.is_full());
        let listener = &mut self.listeners.all[index];
        if listener.is_draining {
            self.shared.counters.no_connection += 1;
        } else if !listener.takes_syn() {
            self.shared.counters.backlog_full += 1;
        } else if is_full {
            self.shared.counters.out_of_memory += 1;
        } else if listener.needs_cookie() {
            listener.cookies_until = now + COOKIE_LIFETIME;
            let options = listener.options;
            self.reply_with_cookie(flow, &options, syn);
        } else {
            let origin = self.secret.origin(now, flow, last);
            self.open_half(index, flow, origin, syn);
            if last.is_some() {
                self.time_wait.take(flow);
            }
        }
    }

    pub(super) fn reply_with_cookie(&mut self, flow: &Flow, options: &Options, syn: &Header) {
        let now = self.shared.now;
        let origin = (self.secret).cookie_origin(flow, self.secret.cookie(now, flow, syn));
        let mut answer = handshake::syn(now, &self.shared.config, options, flow, origin, Some(syn));
        // A cookie has no bit left to recall ECN.
        answer.ece = false;
        self.shared.reply(flow, options.ip_fields(), answer);
        self.shared.counters.cookies_sent += 1;
        self.time_wait.take(flow);
    }

    fn on_cookie(&mut self, listener: usize, flow: &Flow, cookie: Seq, segment: &Segment<'_>) {
        match self.secret.redeem(self.shared.now, flow, &segment.header) {
            // No reset: it may be a real client's second segment, whose first will come again.
            None => self.shared.counters.no_connection += 1,
            Some(_) if self.is_full() => self.shared.counters.out_of_memory += 1,
            Some(_) if !self.listeners.all[listener].takes_connection() => {
                self.shared.counters.backlog_full += 1;
            }
            Some(syn) => {
                self.shared.counters.cookies_accepted += 1;
                let origin = self.secret.cookie_origin(flow, cookie);
                let index = self.open_half(listener, flow, origin, &syn);
                self.deliver(index, segment);
            }
        }
    }

    fn open_half(&mut self, index: usize, flow: &Flow, origin: Origin, syn: &Header) -> usize {
        let listener = &mut self.listeners.all[index];
        listener.half_open += 1;
        let connection = Connection::open(&self.shared, *flow, listener.options, origin, Some(syn));
        self.insert(connection, T::default(), Holder::HalfOpen(index))
    }
}
