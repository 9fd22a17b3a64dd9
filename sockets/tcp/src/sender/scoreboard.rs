//! What became of each packet in flight: SACK (RFC 2018) and loss detection by time (RFC 8985).

use std::collections::VecDeque;

use super::reordering::ReorderingWindow;
use super::rtt::Rtt;
use crate::seq::{Seq, Span};
use crate::time::{Micros, NEVER};

/// Bounds the memory and time that a peer can cost us by acknowledging scattered bytes.
const MAX_RECORDS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    InFlight,
    Sacked,
    Lost,
}

#[derive(Clone, Copy)]
struct SentRange {
    span: Span,
    sent_at: Micros,
    /// Orders the packets, of which many share a time.
    serial: u64,
    fate: Fate,
    resent: bool,
}

/// What one acknowledgement revealed.
pub(super) struct Delivery {
    /// RACK.fack before it: whatever else it delivers below this came out of order.
    fack: Seq,
    pub(super) bytes: u32,
    rtt: Option<Micros>,
    /// A retransmission may have caused it, long after the rest had arrived (Karn's rule).
    pub(super) is_ambiguous: bool,
    /// Something that was given up for lost arrived without being sent again.
    pub(super) loss_was_false: bool,
}

impl Delivery {
    pub(super) fn rtt(&self) -> Option<Micros> {
        self.rtt.filter(|_| !self.is_ambiguous)
    }
}

#[derive(Default)]
pub(super) struct Scoreboard {
    /// Covers all that was sent and not cumulatively acknowledged, in order.
    records: VecDeque<SentRange>,
    /// The bytes of each [`Fate`].
    totals: [u32; 3],
    serial: u64,
    /// The serial and end of the last packet sent that is known to have arrived.
    newest: (u64, Seq),
    newest_rtt: Micros,
    /// RACK.fack, the end of the furthest data that is known to have arrived.
    fack: Seq,
    pub(super) reordering: ReorderingWindow,
}

impl Scoreboard {
    pub(super) fn new(snd_una: Seq) -> Self {
        Self {
            fack: snd_una,
            ..Self::default()
        }
    }

    pub(super) fn begin_delivery(&self) -> Delivery {
        Delivery {
            fack: self.fack,
            bytes: 0,
            rtt: None,
            is_ambiguous: false,
            loss_was_false: false,
        }
    }

    pub(super) fn in_flight(&self) -> u32 {
        self.totals[Fate::InFlight as usize]
    }

    pub(super) fn sacked(&self) -> u32 {
        self.totals[Fate::Sacked as usize]
    }

    pub(super) fn has_lost(&self) -> bool {
        self.totals[Fate::Lost as usize] > 0
    }

    /// Whether to stop sending new data. The other half of the records is for splitting.
    pub(super) fn is_full(&self) -> bool {
        self.records.len() >= MAX_RECORDS / 2
    }

    pub(super) fn first_lost(&self) -> Option<Span> {
        // Resending splits records too, which a peer could exploit by opening its window in drips.
        if !self.has_lost() || self.records.len() >= 2 * MAX_RECORDS && self.in_flight() > 0 {
            return None;
        }
        let mut lost = (self.records.iter()).skip_while(|record| record.fate != Fate::Lost);
        let mut span = lost.next()?.span;
        // Small writes go again as one segment.
        for record in lost.take_while(|record| record.fate == Fate::Lost).take(64) {
            span.end = record.span.end;
        }
        Some(span)
    }

    pub(super) fn last_in_flight(&self) -> Option<Span> {
        let found = (self.records.iter()).rfind(|record| record.fate == Fate::InFlight);
        found.map(|record| record.span)
    }

    pub(super) fn on_sent(&mut self, now: Micros, span: Span, resent: bool) {
        self.serial += 1;
        let record = SentRange {
            span,
            sent_at: now,
            serial: self.serial,
            fate: Fate::InFlight,
            resent,
        };
        self.totals[Fate::InFlight as usize] += span.len();
        if resent {
            let (first, end) = (self.split(span.start), self.split(span.end));
            for old in self.records.drain(first..end) {
                self.totals[old.fate as usize] -= old.span.len();
            }
            self.records.insert(first, record);
        } else {
            self.records.push_back(record);
        }
    }

    /// Makes `at` a boundary between records, and returns the index of the one after it.
    fn split(&mut self, at: Seq) -> usize {
        let index = self.records.partition_point(|record| record.span.end <= at);
        match self.records.get_mut(index) {
            Some(record) if record.span.start < at => {
                let mut rest = *record;
                record.span.end = at;
                rest.span.start = at;
                self.records.insert(index + 1, rest);
                index + 1
            }
            _ => index,
        }
    }

    pub(super) fn on_ack(&mut self, now: Micros, ack: Seq, rtt: &Rtt, delivery: &mut Delivery) {
        while let Some(first) = self.records.front_mut().filter(|r| r.span.start < ack) {
            let mut record = *first;
            if ack < first.span.end {
                record.span.end = ack;
                first.span.start = ack;
            } else {
                self.records.pop_front();
            }
            self.totals[record.fate as usize] -= record.span.len();
            self.deliver(now, &record, rtt, delivery);
        }
    }

    /// `span` must lie within what is in flight.
    pub(super) fn on_sack(&mut self, now: Micros, span: Span, rtt: &Rtt, delivery: &mut Delivery) {
        // Past what honest blocks could need, only whole records count, so that the peer cannot
        // make a small reply cost much memory.
        let outstanding = self.totals.iter().sum::<u32>() as usize;
        let (mut first, end) = match self.records.len() < MAX_RECORDS.min(16 + outstanding / 256) {
            true => (self.split(span.start), self.split(span.end)),
            false => (
                self.records
                    .partition_point(|record| record.span.start < span.start),
                self.records
                    .partition_point(|record| record.span.end <= span.end),
            ),
        };
        if first >= end {
            return;
        }
        for index in first..end {
            let record = self.records[index];
            self.deliver(now, &record, rtt, delivery);
            self.set_fate(index, Fate::Sacked);
        }
        // One record for the lot, since the peer will repeat this block many times.
        if first > 0 && self.records[first - 1].fate == Fate::Sacked {
            first -= 1;
        }
        self.records[first].span.end = self.records[end - 1].span.end;
        self.records.drain(first + 1..end);
    }

    fn deliver(&mut self, now: Micros, record: &SentRange, rtt: &Rtt, delivery: &mut Delivery) {
        if record.fate == Fate::Sacked {
            return;
        }
        delivery.bytes += record.span.len();
        delivery.is_ambiguous |= record.resent;
        self.fack = self.fack.max(record.span.end);
        let elapsed = now - record.sent_at;
        if record.resent && elapsed < rtt.min {
            // Too soon: it was the first copy that arrived.
            return;
        }
        if !record.resent {
            delivery.rtt = Some(delivery.rtt.map_or(elapsed, |other| other.min(elapsed)));
            delivery.loss_was_false |= record.fate == Fate::Lost;
            if record.span.end < delivery.fack {
                (self.reordering).on_late_arrival(elapsed.saturating_sub(self.newest_rtt));
            }
        }
        if !self.was_overtaken(record) {
            self.newest = (record.serial, record.span.end);
            self.newest_rtt = elapsed;
        }
    }

    fn was_overtaken(&self, record: &SentRange) -> bool {
        (record.serial, record.span.end) < self.newest
    }

    fn set_fate(&mut self, index: usize, fate: Fate) {
        let record = &mut self.records[index];
        self.totals[record.fate as usize] -= record.span.len();
        self.totals[fate as usize] += record.span.len();
        record.fate = fate;
    }

    /// Marks as lost what was overtaken long enough ago, and returns when to look again.
    pub(super) fn detect_losses(&mut self, now: Micros, rtt: &Rtt, is_loss_likely: bool) -> Micros {
        let allowance = self.reordering.duration(rtt, is_loss_likely);
        let mut again_at = NEVER;
        for index in 0..self.records.len() {
            let record = &self.records[index];
            if record.fate == Fate::InFlight && self.was_overtaken(record) {
                match record.sent_at + self.newest_rtt + allowance {
                    due if due <= now => self.set_fate(index, Fate::Lost),
                    due => again_at = again_at.min(due),
                }
            }
        }
        again_at
    }

    pub(super) fn lose_first(&mut self, len: u32) {
        if let Some(first) = self.records.front() {
            self.split(first.span.start + len.min(first.span.len()));
            self.set_fate(0, Fate::Lost);
        }
    }

    pub(super) fn lose_all(&mut self) {
        // A peer that holds the first byte without acknowledging it has dropped what it held.
        let reneged = (self.records.front()).is_some_and(|first| first.fate == Fate::Sacked);
        for index in 0..self.records.len() {
            if reneged || self.records[index].fate == Fate::InFlight {
                self.set_fate(index, Fate::Lost);
            }
        }
    }

    pub(super) fn unlose_all(&mut self) {
        for index in 0..self.records.len() {
            if self.records[index].fate == Fate::Lost {
                self.set_fate(index, Fate::InFlight);
            }
        }
    }

    pub(super) fn shrink(&mut self) {
        self.records.shrink_to_fit();
    }
}
