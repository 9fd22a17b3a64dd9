//! The receiving half: the peer's data, our window, and when and what to acknowledge.

mod reassembly;
mod window;

use self::reassembly::Reassembly;
use self::window::BufferSize;
use crate::buffers::ChunkPool;
use crate::handshake::Agreement;
use crate::queue::{GUARANTEED_LEN, Queue};
use crate::segment::{Control, Header, Segment};
use crate::seq::{Seq, Span, count};
use crate::time::{MILLISECOND, Micros, NEVER};

/// As in Linux. With thousands of busy connections, less would cost each request another packet.
const ACK_DELAY: Micros = 40 * MILLISECOND;
/// The value of [`Receiver::ack_at`] while an acknowledgement waits only for the link.
pub(crate) const DUE: Micros = 0;

/// What became of a segment's data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// The acknowledgement that [`Receiver::ack_at`] schedules will say all there is to say.
    Routine,
    /// It must be acknowledged before the next segment is processed, or the news would be lost.
    Irregular,
    /// Some of it was dropped for want of memory.
    NoMemory,
}

pub(crate) struct Receiver {
    queue: Queue,
    reassembly: Option<Box<Reassembly>>,
    /// RCV.NXT, the next sequence number expected.
    pub(crate) rcv_nxt: Seq,
    /// RCV.NXT + RCV.WND, as last announced.
    window_end: Seq,
    /// The furthest that it has been. A peer may not have heard that the window was taken back.
    furthest_window_end: Seq,
    /// Last.ACK.sent of RFC 7323.
    pub(crate) last_ack_sent: Seq,
    /// Whether RCV.NXT has passed the peer's FIN.
    pub(crate) has_fin: bool,

    pub(crate) window_shift: u8,
    pub(crate) sack: bool,
    /// The most data that one of the peer's segments can hold.
    mss: u32,
    buffer_size: BufferSize,

    /// When an acknowledgement must leave: [`DUE`], a time, or [`NEVER`].
    pub(crate) ack_at: Micros,
    /// Whether data tends to be answered soon enough to carry its acknowledgement.
    pub(crate) delays_acks: bool,
    data_at: Micros,
    /// Data that came twice, to be reported once (RFC 2883).
    dsack: Option<Span>,
    /// Whether the network has marked a packet, and the peer not yet reacted (RFC 3168, 6.1.3).
    pub(crate) echoes_congestion: bool,
}

impl Receiver {
    /// The buffer has the size `fixed`, or else grows up to `max`.
    pub(crate) fn new(fixed: Option<u32>, max: u32) -> Self {
        Self {
            queue: Queue::default(),
            reassembly: None,
            rcv_nxt: Seq(0),
            window_end: Seq(0),
            furthest_window_end: Seq(0),
            last_ack_sent: Seq(0),
            has_fin: false,
            window_shift: 0,
            sack: false,
            mss: 0,
            buffer_size: BufferSize::new(fixed, max),
            ack_at: NEVER,
            delays_acks: false,
            data_at: 0,
            dsack: None,
            echoes_congestion: false,
        }
    }

    pub(crate) fn synchronize(&mut self, agreement: &Agreement) {
        self.rcv_nxt = agreement.irs + 1;
        self.last_ack_sent = self.rcv_nxt;
        self.window_end = self.rcv_nxt + agreement.rcv_wnd;
        self.furthest_window_end = self.window_end;
        self.window_shift = agreement.rcv_shift;
        self.sack = agreement.sack;
        self.mss = agreement
            .link_mss
            .saturating_sub(agreement.options_len())
            .into();
    }

    /// Takes what another stack had received. The window then starts after it. Returns whether
    /// there was memory for it all.
    pub(crate) fn restore(&mut self, pool: &mut ChunkPool, data: &[u8], has_fin: bool) -> bool {
        let len = count(data.len()) + u32::from(has_fin);
        self.rcv_nxt += len;
        self.last_ack_sent = self.rcv_nxt;
        self.set_window_end(self.window_end + len);
        self.has_fin = has_fin;
        self.queue.push(pool, data) == data.len()
    }

    /// RCV.WND.
    pub(crate) fn rcv_wnd(&self) -> u32 {
        self.window_end.since(self.rcv_nxt)
    }

    pub(crate) fn unread(&self) -> u32 {
        self.queue.len()
    }

    pub(crate) fn buffer_size(&self) -> u32 {
        self.buffer_size.current
    }

    /// Takes the arguments of [`Self::new`]. The window that was announced still holds.
    pub(crate) fn set_buffer_size(&mut self, fixed: Option<u32>, max: u32) {
        self.buffer_size = BufferSize::new(fixed, max);
        self.announce_room();
    }

    /// Fits the buffer's size to what the reader takes in a `period`, or to the `allowance` of a
    /// stack short of memory.
    pub(crate) fn tune(&mut self, now: Micros, period: Micros, allowance: Option<u32>) {
        match allowance {
            None => self.buffer_size.tune(now, period),
            Some(allowance) => self.buffer_size.restrict(now, allowance),
        }
    }

    /// The test of RFC 9293, 3.10.7.4, first step. As on Linux, a segment passes if it only touches
    /// the window: otherwise two ends that both retransmit or probe might never hear each other.
    pub(crate) fn is_acceptable(&self, span: Span) -> bool {
        span.start
            .is_within(self.last_ack_sent, self.furthest_window_end)
            || self.last_ack_sent.is_within(span.start, span.end)
    }

    /// Whether a reset at `seq` is exact. Like Linux, this allows for systems that use the number of
    /// their FIN, and for a peer that resets while data before its last is missing.
    pub(crate) fn may_be_peers_next(&self, seq: Seq) -> bool {
        let reassembly = self.reassembly.as_ref().filter(|_| self.sack);
        seq == self.rcv_nxt
            || self.has_fin && seq + 1 == self.rcv_nxt
            || reassembly.is_some_and(|reassembly| reassembly.end() == seq)
    }

    /// Whether `seq` is in the window, or before it by no more than the buffer holds.
    pub(crate) fn is_recent(&self, seq: Seq) -> bool {
        seq.is_within(
            self.rcv_nxt - self.buffer_size.current,
            self.furthest_window_end,
        )
    }

    /// Notes the part of `span` before RCV.NXT for a D-SACK. Returns whether there is one to send.
    pub(crate) fn note_duplicate(&mut self, span: Span) -> bool {
        let is_reported = self.sack && span.start < self.rcv_nxt;
        if is_reported {
            self.dsack = Some(Span {
                start: span.start,
                end: span.end.min(self.rcv_nxt),
            });
        }
        is_reported
    }

    /// Like [`Self::note_duplicate`], for the part of `span` that has come before out of order.
    #[inline(never)]
    fn note_overlap(&mut self, span: Span) -> bool {
        let reassembly = self.reassembly.as_ref().filter(|_| self.sack);
        self.dsack = reassembly.and_then(|reassembly| reassembly.overlap(span));
        self.dsack.is_some()
    }

    /// Takes the data and FIN of an acceptable segment, as far as they are new and in the window.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        now: Micros,
        pool: &mut ChunkPool,
        segment: &Segment<'_>,
    ) -> Arrival {
        let seq = segment.header.seq;
        let data_end = seq + count(segment.payload.len());
        let start = seq.max(self.rcv_nxt);
        let new = (segment.payload.get(start.since(seq) as usize..)).unwrap_or_default();
        let text = &new[..new.len().min(self.window_end.since(start) as usize)];
        let is_whole = start + count(text.len()) == data_end;
        // A FIN behind data that was cut off would end the stream early.
        let has_fin = segment.header.control == Control::Fin && is_whole;
        self.data_at = now;
        if start != self.rcv_nxt {
            return self.hold(now, pool, start, text, has_fin);
        }

        let mut is_duplicate = seq != start && self.note_duplicate(segment.span());
        let taken = self.queue.push(pool, text);
        self.rcv_nxt += count(taken);
        let fills_hole = self.reassembly.is_some();
        if fills_hole && !is_duplicate {
            is_duplicate = self.note_overlap(Span::new(start, count(taken) + u32::from(has_fin)));
        }
        if taken < text.len() {
            return self.close_window(now, pool);
        } else if has_fin {
            self.pass_fin(pool);
        } else if fills_hole {
            self.join_held_data(now, pool);
        }

        // RFC 5681, 4.2: at least every second segment, and at once for anything unusual.
        let is_ordinary = seq == start && is_whole && !fills_hole && !has_fin;
        let is_first = self.rcv_nxt.since(self.last_ack_sent) <= self.mss;
        self.ack_at = match is_ordinary && is_first && self.delays_acks {
            true => self.ack_at.min(now + ACK_DELAY),
            false => DUE,
        };
        match is_duplicate {
            true => Arrival::Irregular,
            false => Arrival::Routine,
        }
    }

    /// Keeps data that came out of order.
    #[inline(never)]
    fn hold(
        &mut self,
        now: Micros,
        pool: &mut ChunkPool,
        start: Seq,
        text: &[u8],
        has_fin: bool,
    ) -> Arrival {
        self.ack_at = DUE;
        let span = Span::new(start, count(text.len()));
        if text.is_empty() && !has_fin {
            return Arrival::Routine;
        }
        if !self
            .queue
            .write_ahead(pool, start.since(self.rcv_nxt), text)
        {
            return Arrival::NoMemory;
        }
        let reassembly =
            (self.reassembly).get_or_insert_with(|| Box::new(Reassembly::new(now, self.rcv_nxt)));
        let whole = Span::new(start, span.len() + u32::from(has_fin));
        let duplicate = reassembly.overlap(whole);
        if !reassembly.insert(span) {
            return Arrival::NoMemory;
        }
        if has_fin {
            reassembly.fin = Some(span.end);
        }
        let is_new_block = reassembly.report(whole);
        self.dsack = duplicate.filter(|_| self.sack);
        // A peer without SACK counts duplicate acknowledgements.
        match is_new_block || duplicate.is_some() || !self.sack {
            true => Arrival::Irregular,
            false => Arrival::Routine,
        }
    }

    /// Moves RCV.NXT past the data that was waiting for what has just come.
    #[inline(never)]
    fn join_held_data(&mut self, now: Micros, pool: &mut ChunkPool) {
        let Some(reassembly) = &mut self.reassembly else {
            return;
        };
        let next_hole = reassembly.advance(now, self.rcv_nxt);
        self.queue.extend(next_hole.since(self.rcv_nxt));
        self.rcv_nxt = next_hole;
        if reassembly.fin == Some(next_hole) {
            self.pass_fin(pool);
        } else if reassembly.is_complete(next_hole) {
            self.drop_held_data(pool);
        }
    }

    fn pass_fin(&mut self, pool: &mut ChunkPool) {
        self.has_fin = true;
        self.rcv_nxt += 1;
        self.set_window_end(self.window_end.max(self.rcv_nxt));
        self.drop_held_data(pool);
    }

    /// Takes back a window for which there is no memory, as Linux does. The peer then probes, where
    /// it would otherwise count its retransmissions towards giving up.
    #[cold]
    fn close_window(&mut self, now: Micros, pool: &mut ChunkPool) -> Arrival {
        self.drop_held_data(pool);
        self.buffer_size.restrict(now, count(GUARANTEED_LEN));
        self.window_end = self.rcv_nxt;
        self.ack_at = DUE;
        Arrival::NoMemory
    }

    /// Since when data has waited behind a hole that does not shrink.
    pub(crate) fn stalled_since(&self) -> Option<Micros> {
        (self.reassembly.as_ref()).map(|reassembly| reassembly.advanced_at)
    }

    /// Forgets what came out of order. The peer keeps it until it is acknowledged (RFC 2018, 8).
    pub(crate) fn drop_held_data(&mut self, pool: &mut ChunkPool) {
        if self.reassembly.take().is_some() {
            self.queue.drop_ahead(pool);
        }
    }

    /// Whether there is more to say than fits in the header of a data segment.
    pub(crate) fn has_sacks(&self) -> bool {
        self.sack && self.reassembly.is_some()
    }

    pub(crate) fn sacks(&self) -> [Option<Span>; 3] {
        let reassembly = self.reassembly.as_ref().filter(|_| self.sack);
        let [first, second, third, _] = reassembly.map_or([None; 4], |held| held.sack_blocks);
        match self.dsack {
            Some(_) => [self.dsack, first, second],
            None => [first, second, third],
        }
    }

    /// The end of the window to announce. It moves in worthwhile steps (RFC 9293, 3.8.6.2.2).
    fn next_window_end(&self) -> Seq {
        let size = self.buffer_size.current;
        let room = size.saturating_sub(self.unread());
        let end = self.rcv_nxt + room.min(u32::from(u16::MAX) << self.window_shift);
        // Without SACK, an acknowledgement counts as a duplicate only if its window is the same.
        let is_frozen = !self.sack && self.reassembly.is_some() && self.rcv_wnd() > 0;
        match !is_frozen && end.since(self.window_end) >= self.mss.min(size / 2) {
            true => end,
            false => self.window_end,
        }
    }

    /// A header with our acknowledgement number and window.
    #[inline]
    pub(crate) fn header(&self, seq: Seq) -> Header {
        let window = self.next_window_end().since(self.rcv_nxt) >> self.window_shift;
        let window = window.try_into().unwrap_or(u16::MAX);
        let mut header = Header::new(Control::None, seq, Some(self.rcv_nxt), window);
        header.ece = self.echoes_congestion;
        header
    }

    /// The last [`Self::header`] went out with data.
    pub(crate) fn on_data_sent(&mut self, now: Micros) {
        self.delays_acks |= now < self.data_at + ACK_DELAY;
        self.on_header_sent();
    }

    /// The last [`Self::header`] went out with [`Self::sacks`].
    pub(crate) fn on_ack_sent(&mut self) {
        self.dsack = None;
        self.on_header_sent();
    }

    fn on_header_sent(&mut self) {
        self.set_window_end(self.next_window_end());
        self.last_ack_sent = self.rcv_nxt;
        self.ack_at = NEVER;
    }

    fn set_window_end(&mut self, end: Seq) {
        self.window_end = end;
        self.furthest_window_end = self.furthest_window_end.max(end);
    }

    pub(crate) fn on_timer(&mut self, now: Micros) {
        if self.ack_at != DUE && self.ack_at <= now {
            self.ack_at = DUE;
            self.delays_acks = false;
        }
    }

    /// There must be something to read.
    pub(crate) fn read_with<R>(
        &mut self,
        pool: &mut ChunkPool,
        f: impl FnOnce(&[u8]) -> (usize, R),
    ) -> R {
        let data = self.queue.contiguous(0);
        let (len, result) = f(data);
        assert!(len <= data.len(), "took more data than was offered");
        self.consume(pool, count(len));
        result
    }

    /// Frees the first `len` unread bytes.
    #[inline]
    pub(crate) fn consume(&mut self, pool: &mut ChunkPool, len: u32) {
        self.queue.pop(pool, len);
        self.buffer_size.on_read(len);
        self.announce_room();
    }

    /// Up to `len` unread bytes from `offset` on, and no more than a packet holds.
    pub(crate) fn unread_at(&self, offset: u32, len: u16) -> [&[u8]; 2] {
        let offset = offset.min(self.unread());
        (self.queue).get(offset, (self.unread() - offset).min(len.into()))
    }

    /// Makes a window update due if the window would double.
    fn announce_room(&mut self) {
        let old = self.rcv_wnd();
        if old <= self.buffer_size.current / 2 && !self.has_fin {
            let new = self.next_window_end().since(self.rcv_nxt);
            if new > old && new / 2 >= old {
                self.ack_at = DUE;
            }
        }
    }

    pub(crate) fn peek(&self, buffer: &mut [u8]) -> usize {
        self.queue.peek(buffer)
    }

    /// Frees the memory that only a busy receiver needs.
    pub(crate) fn shrink(&mut self) {
        self.queue.shrink();
    }

    /// Drops all data.
    pub(crate) fn discard(&mut self, pool: &mut ChunkPool) {
        self.drop_held_data(pool);
        self.queue.pop(pool, u32::MAX);
    }
}
