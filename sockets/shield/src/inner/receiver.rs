//! The kernel's data on its way to the peer, and what we tell the kernel of it.
//!
//! Data is acknowledged once we hold it. But a FIN is acknowledged only once the peer has, a probe
//! is answered only once the peer is heard, and nothing is said while the peer is overdue. So
//! lingering, keepalive and the user timeout still tell a program about its peer.

use usnet_packet::tcp::FIN;
use usnet_tcp::proxying::{Progress, Seq};
use usnet_tcp::{ConnectionId, Tcp};

use crate::segment::{Segment, count};
use crate::time::{MILLISECOND, Micros, NEVER, SECOND, micros};
use crate::{Counters, Reason};

/// Enough for the largest send buffer.
pub(crate) const WINDOW_SHIFT: u8 = 7;
/// A little data waits this long for the peer's reply or acknowledgement, so that a request and its
/// reply cost the kernel one frame each way. Without us it would wait for the peer too.
const ACK_DELAY: Micros = 10 * MILLISECOND;
/// So many full segments, or frames of any size, are acknowledged at once.
const ACK_EVERY: u8 = 4;
/// Linux gives up on a closed socket's FIN after about 100 s, however alive a slow reader is.
const FIN_PATIENCE: Micros = 60 * SECOND;
/// A peer that was heard so lately needs no probe, and Linux would not answer a second one.
const FRESH: Micros = 500 * MILLISECOND;
/// As many duplicate acknowledgements as make the kernel retransmit.
const DUPLICATES: u8 = 3;
const MAX_HELD_RANGES: usize = 16;
/// The value of [`Receiver::ack_at`] while an acknowledgement waits only for its turn.
const DUE: Micros = 0;

pub(crate) struct Receiver {
    /// RCV.NXT. It passes a FIN when that arrives.
    rcv_nxt: Seq,
    /// The last acknowledgement number that we sent.
    pub(crate) acked: Seq,
    /// The end of the window, as last announced.
    window_end: Seq,
    window_shift: u8,
    /// The starts and ends of what has come out of order, sorted and apart.
    held: Vec<(Seq, Seq)>,
    held_fin: Option<Seq>,
    /// When RCV.NXT passed the kernel's FIN.
    fin_at: Micros,
    ack_at: Micros,
    /// How many frames with data have come since the last acknowledgement.
    frames: u8,
    owed_duplicates: u8,
    /// Since when a probe has waited for a sign of the peer.
    probed_at: Micros,
}

impl Receiver {
    /// The window of our SYN, which is never scaled.
    pub(crate) const FIRST_WINDOW: u16 = u16::MAX;

    /// `irs` is the sequence number of the kernel's SYN.
    pub(crate) fn new(irs: Seq, is_scaled: bool) -> Self {
        Self {
            rcv_nxt: irs + 1,
            acked: irs + 1,
            window_end: irs + 1 + Self::FIRST_WINDOW.into(),
            window_shift: if is_scaled { WINDOW_SHIFT } else { 0 },
            held: Vec::new(),
            held_fin: None,
            fin_at: NEVER,
            ack_at: NEVER,
            frames: 0,
            owed_duplicates: 0,
            probed_at: NEVER,
        }
    }

    pub(crate) fn is_scaled(&self) -> bool {
        self.window_shift > 0
    }

    pub(crate) fn has_fin(&self) -> bool {
        self.fin_at != NEVER
    }

    pub(crate) fn is_fin_acked(&self) -> bool {
        self.has_fin() && self.acked == self.rcv_nxt
    }

    /// Whether a reset at `seq` is of this connection. After a shrunk window or a loss the kernel may
    /// be anywhere in the largest window.
    pub(crate) fn is_current(&self, seq: Seq) -> bool {
        seq.is_within(self.acked - 1, self.acked + self.max_window() + 1)
    }

    fn max_window(&self) -> u32 {
        u32::from(u16::MAX) << self.window_shift
    }

    pub(crate) fn owe_ack(&mut self) {
        self.ack_at = DUE;
    }

    /// The kernel asks whether the peer is alive, or its window open. Returns whether to ask the peer.
    pub(crate) fn on_probe(&mut self, now: Micros, wire: &Progress) -> bool {
        let is_fresh = now < micros(wire.heard_at) + FRESH;
        match is_fresh || wire.is_over {
            true => self.owe_ack(),
            false => self.probed_at = self.probed_at.min(now),
        }
        !is_fresh
    }

    /// Writes the data of `segment` to the connection `id`, as far as it is new and in the window.
    pub(crate) fn receive(
        &mut self,
        now: Micros,
        (tcp, id): (&mut Tcp<usize>, ConnectionId),
        segment: &Segment<'_>,
        mss: u16,
        counters: &mut Counters,
    ) {
        let seq = segment.header.seq;
        let (start, end) = (seq.max(self.rcv_nxt), seq + count(segment.payload.len()));
        if self.has_fin() || end < self.rcv_nxt {
            return self.owe_ack();
        }
        let new = (segment.payload.get(start.since(seq) as usize..)).unwrap_or_default();
        let text = &new[..new.len().min(self.window_end.since(start) as usize)];
        let gap = start.since(self.rcv_nxt);
        let is_storable = !text.is_empty() && (gap == 0 || self.held.len() < MAX_HELD_RANGES);
        let taken = match is_storable {
            true => count(tcp.place(id, gap, text)),
            false => 0,
        };
        if (taken as usize) < new.len() {
            counters.count(match is_storable && taken < count(text.len()) {
                true => Reason::OutOfMemory,
                false => Reason::Unacceptable,
            });
        }
        if segment.has(FIN) && start + taken == end && end <= self.window_end {
            self.held_fin = Some(end);
        }
        if gap > 0 {
            counters.inner_out_of_order += 1;
            return self.hold(start, taken, count(text.len()).div_ceil(mss.into()));
        }

        self.rcv_nxt += taken;
        self.frames = self.frames.saturating_add(1);
        let is_routine = self.held.is_empty() && taken as usize == segment.payload.len();
        let is_little = self.frames < ACK_EVERY
            && self.rcv_nxt.since(self.acked) < u32::from(ACK_EVERY) * u32::from(mss);
        self.ack_at = match is_routine && is_little {
            true => self.ack_at.min(now + ACK_DELAY),
            false => DUE,
        };
        self.join_held(tcp, id);
        if taken < count(text.len()) {
            // The memory limit outranks the window that we offered. The kernel then probes.
            self.window_end = self.rcv_nxt;
        }
        if self.held_fin == Some(self.rcv_nxt) {
            self.rcv_nxt += 1;
            self.window_end = self.window_end.max(self.rcv_nxt);
            self.fin_at = now;
            self.held = Vec::new();
            let _ = tcp.shutdown(id, std::net::Shutdown::Write);
        }
    }

    /// Notes `len` bytes that wait behind a hole, and that they came in so many `segments`.
    #[cold]
    fn hold(&mut self, start: Seq, len: u32, segments: u32) {
        let segments = u8::try_from(segments).unwrap_or(u8::MAX).max(1);
        self.owed_duplicates = (self.owed_duplicates.saturating_add(segments)).min(DUPLICATES);
        if len == 0 {
            return;
        }
        let mut range = (start, start + len);
        self.held.retain(|&(start, end)| {
            let touches = start <= range.1 && range.0 <= end;
            if touches {
                range = (range.0.min(start), range.1.max(end));
            }
            !touches
        });
        let position = self.held.partition_point(|&(start, _)| start < range.0);
        self.held.insert(position, range);
    }

    /// Moves RCV.NXT past the data that was waiting for what has just come.
    fn join_held(&mut self, tcp: &mut Tcp<usize>, id: ConnectionId) {
        while let Some(&(start, end)) = self.held.first()
            && start <= self.rcv_nxt
        {
            tcp.join_placed(id, end.since(self.rcv_nxt));
            self.rcv_nxt = self.rcv_nxt.max(end);
            self.window_end = self.window_end.max(end);
            self.owed_duplicates = 0;
            self.held.remove(0);
        }
    }

    /// How far the kernel may be told that its data has come.
    fn next_ack(&self, now: Micros, wire: &Progress) -> Seq {
        if is_mute(wire) {
            return self.acked;
        }
        let holds_fin = self.has_fin() && !wire.is_flushed && now < self.fin_at + FIN_PATIENCE;
        self.acked.max(self.rcv_nxt - u32::from(holds_fin))
    }

    fn next_window_end(&self, ack: Seq, wire: &Progress) -> Seq {
        // The kernel counts an acknowledgement as a duplicate only if its window is the same.
        let is_frozen = !self.held.is_empty() && self.window_end > self.rcv_nxt;
        match is_frozen || self.has_fin() {
            true => self.window_end,
            false => (self.window_end).max((self.rcv_nxt + wire.room).min(ack + self.max_window())),
        }
    }

    /// The acknowledgement number and the window for a segment that leaves now.
    pub(crate) fn announcement(&self, now: Micros, wire: &Progress) -> (Seq, u16) {
        let ack = self.next_ack(now, wire);
        let window = self.next_window_end(ack, wire).since(ack) >> self.window_shift;
        (ack, window.try_into().unwrap_or(u16::MAX))
    }

    /// The last [`Self::announcement`] went out, with data or `is_bare`.
    pub(crate) fn on_announced(&mut self, now: Micros, wire: &Progress, is_bare: bool) {
        let ack = self.next_ack(now, wire);
        if is_bare && ack == self.acked {
            self.owed_duplicates = self.owed_duplicates.saturating_sub(1);
        }
        self.window_end = self.next_window_end(ack, wire);
        self.acked = ack;
        if !is_mute(wire) {
            self.ack_at = NEVER;
            self.frames = 0;
            self.probed_at = NEVER;
        }
    }

    /// Whether there is something to say that cannot wait for data to carry it.
    pub(crate) fn owes_ack(&self, now: Micros, wire: &Progress) -> bool {
        if is_mute(wire) {
            return false;
        }
        let ack = self.next_ack(now, wire);
        let buffer = wire.send_buffer.min(self.max_window());
        let opens_window = self.window_end.since(self.rcv_nxt) < buffer / 2
            && self.next_window_end(ack, wire).since(self.window_end) >= buffer / 4;
        let peer_is_ahead = ack.since(self.acked) > wire.unacknowledged;
        let passes_fin = self.has_fin() && ack == self.rcv_nxt && ack != self.acked;
        let peer_answered = micros(wire.heard_at) >= self.probed_at;
        now >= self.ack_at
            || self.owed_duplicates > 0
            || opens_window
            || peer_is_ahead
            || passes_fin
            || peer_answered
    }

    /// When [`Self::owes_ack`] may change by time alone.
    pub(crate) fn deadline(&self, wire: &Progress) -> Micros {
        match self.has_fin() && !self.is_fin_acked() {
            _ if is_mute(wire) => NEVER,
            true => self.ack_at.min(self.fin_at + FIN_PATIENCE),
            false => self.ack_at,
        }
    }
}

/// Whether the peer has stopped acknowledging, so that we must too.
fn is_mute(wire: &Progress) -> bool {
    wire.is_overdue || wire.error.is_some()
}
