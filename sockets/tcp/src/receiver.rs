//! The receiving half: what the engine may hear, and which window and acknowledgements go out.

use crate::Error;
use crate::engine::{Engine, Host, Input, MAX_PAYLOAD, Phase};
use crate::queue::Queue;
use crate::segment::{Control, Header, Segment};
use crate::seq::{Seq, Span, count};
use crate::time::{MILLISECOND, Micros, NEVER};

/// The window that a reader gets before it has shown that it keeps up.
const INITIAL_WINDOW: u32 = 128 << 10;
/// As in Linux. With thousands of busy connections, less would cost each request another packet.
const ACK_DELAY: Micros = 40 * MILLISECOND;
/// On a path faster than this, the window must cover scheduling delays rather than the path.
const MIN_TUNING_PERIOD: Micros = 250;
/// Twice the rate of a 10G link. A window beyond that only pushes waiting data out of the cache.
const AMPLE_BYTES_PER_MICRO: u64 = 2500;

/// When the peer needs to hear from us.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// By [`Receiver::ack_at`].
    Normal,
    /// Before the next segment is processed: a later acknowledgement could not say as much.
    Immediate,
}

pub(crate) struct Receiver {
    /// Unread data that went past the engine. What the engine holds comes after it.
    queue: Queue,
    /// Absent while it would hold nothing, to save memory.
    engine: Option<Engine>,
    pub(crate) phase: Phase,
    /// The next sequence number expected.
    pub(crate) next: Seq,
    /// The end of the window that we announced.
    edge: Seq,
    pub(crate) unread: u32,
    /// Whether the peer's FIN has been reached.
    pub(crate) finished: bool,
    /// A FIN that overtook data, which smoltcp would forget.
    early_fin: Option<Seq>,

    shift: u8,
    sack: bool,
    mss: u32,
    /// How much unread data the window allows at present, and at most.
    space: u32,
    max_space: u32,
    tuned_at: Micros,
    read_since_tuning: u32,

    /// When an acknowledgement is due: 0 once it is owed.
    pub(crate) ack_at: Micros,
    acked: Seq,
    /// Whether data tends to be answered soon enough to carry its acknowledgement.
    conversing: bool,
    data_at: Micros,
    /// Data beyond a hole, newest first.
    islands: [Option<Span>; 3],
    /// Data that came twice, to be reported once (RFC 2883).
    duplicate: Option<Span>,
}

impl Receiver {
    pub(crate) fn new(max_space: usize, mss: u16) -> Self {
        Self {
            queue: Queue::default(),
            engine: None,
            phase: Phase::Closed,
            next: Seq(0),
            edge: Seq(0),
            unread: 0,
            finished: false,
            early_fin: None,
            shift: 0,
            sack: false,
            mss: mss.into(),
            space: INITIAL_WINDOW.min(count(max_space)),
            max_space: count(max_space),
            tuned_at: 0,
            read_since_tuning: 0,
            ack_at: NEVER,
            acked: Seq(0),
            conversing: false,
            data_at: 0,
            islands: [None; 3],
            duplicate: None,
        }
    }

    pub(crate) fn connect(&mut self, host: &mut Host) -> Result<(), Error> {
        self.engine = Some(Engine::connect(host)?);
        self.phase = Phase::SynSent;
        Ok(())
    }

    /// Takes note of the peer's SYN, given the options and window of ours.
    pub(crate) fn synchronise(&mut self, theirs: &Header, ours: &Header) {
        self.next = theirs.seq + 1;
        self.acked = self.next;
        self.edge = self.next + u32::from(ours.window);
        let shift = theirs.offer.window_shift.and(ours.offer.window_shift);
        self.shift = shift.unwrap_or(0);
        self.sack = theirs.offer.sack;
    }

    /// Whether any of the segment, if only its acknowledgement number, is worth looking at.
    pub(crate) fn accepts(&self, span: Span) -> bool {
        span.start.is_within(self.next, self.edge.max(self.next))
            || self.next.is_within(span.start, span.end - 1) && span.len() > 0
    }

    /// Whether the segment is old by no more than a window.
    pub(crate) fn is_recent(&self, span: Span) -> bool {
        span.end.is_within(self.next - self.space, self.next)
    }

    pub(crate) fn note_duplicate(&mut self, span: Span) {
        if self.sack && span.end <= self.next {
            let earlier = self.duplicate.filter(|earlier| earlier.end == span.start);
            let start = earlier.unwrap_or(span).start;
            self.duplicate = Some(Span { start, ..span });
        }
    }

    /// Passes a segment to the engine as it is, and returns the engine's answer.
    pub(crate) fn feed(
        &mut self,
        host: &mut Host,
        input: Input<'_>,
    ) -> Result<Option<Header>, Error> {
        let engine = self.wake(host)?;
        let reply = engine.feed(host, input);
        let (phase, held) = engine.status();
        let unread = self.queue.len() + held;
        let finished = matches!(
            phase,
            Phase::CloseWait | Phase::Closing | Phase::LastAck | Phase::TimeWait
        );
        self.next += unread - self.unread + u32::from(finished && !self.finished);
        self.finished |= finished;
        (self.phase, self.unread) = (phase, unread);
        Ok(reply)
    }

    /// Takes in the part of an accepted segment that is new and inside the window.
    pub(crate) fn receive(
        &mut self,
        host: &mut Host,
        now: Micros,
        segment: &Segment<'_>,
        acked: Option<u32>,
    ) -> Result<Urgency, Error> {
        if !self.is_predicted(segment) {
            return self.reassemble(host, now, segment, acked);
        }
        self.retire_engine(host);
        self.queue.push(&mut host.chunks, segment.payload)?;
        let len = count(segment.payload.len());
        self.next += len;
        self.unread += len;
        self.schedule_ack(now, true);
        Ok(Urgency::Normal)
    }

    /// Whether the segment only adds the next bytes, so that the engine would have nothing to decide.
    fn is_predicted(&self, segment: &Segment<'_>) -> bool {
        matches!(self.phase, Phase::Established | Phase::FinWait2)
            && segment.header.control != Control::Fin
            && segment.header.seq == self.next
            && count(segment.payload.len()) <= self.edge.since(self.next)
            && self.is_engine_empty()
            && self.early_fin.is_none()
    }

    #[inline(never)]
    fn reassemble(
        &mut self,
        host: &mut Host,
        now: Micros,
        segment: &Segment<'_>,
        acked: Option<u32>,
    ) -> Result<Urgency, Error> {
        let mut input = Input::bare(Control::None, self.next, acked);
        if self.finished || segment.span().len() == 0 {
            return self.feed(host, input).map(|_| Urgency::Normal);
        }
        // smoltcp must never get more than fits: it would honour the FIN of a segment that it cut.
        input.seq = segment.header.seq.max(self.next);
        let room = self.edge.since(input.seq).min(MAX_PAYLOAD) as usize;
        let old = input.seq.since(segment.header.seq) as usize;
        let new = segment.payload.get(old..).unwrap_or_default();
        input.payload = &new[..new.len().min(room)];
        let is_whole = input.end() == segment.header.seq + count(segment.payload.len());
        if segment.header.control == Control::Fin && is_whole {
            input.control = Control::Fin;
            self.early_fin = Some(input.end());
        }

        let (in_order, had_holes) = (input.seq == self.next, self.has_holes());
        let reply = self.feed(host, input)?;
        if !self.finished && self.early_fin == Some(self.next) {
            self.feed(host, Input::bare(Control::Fin, self.next, acked))?;
        }
        let island = reply.and_then(|reply| reply.sacks[0]);
        let is_news = (had_holes || island.is_some()) && self.note_island(island);

        self.schedule_ack(now, in_order && is_whole && !had_holes && !self.finished);
        // A peer without SACK counts duplicate acknowledgements.
        Ok(match !in_order && (is_news || !self.sack) {
            true => Urgency::Immediate,
            false => Urgency::Normal,
        })
    }

    fn schedule_ack(&mut self, now: Micros, is_routine: bool) {
        let may_wait = is_routine && self.conversing && self.next.since(self.acked) <= self.mss;
        self.ack_at = (self.ack_at).min(if may_wait { now + ACK_DELAY } else { 0 });
        self.data_at = now;
    }

    /// smoltcp reports one island at a time; the peer recovers sooner with three. Returns whether
    /// this one is new.
    fn note_island(&mut self, island: Option<Span>) -> bool {
        let known = std::mem::take(&mut self.islands);
        let known = known.into_iter().flatten();
        let is_new = island.is_some_and(|new| !known.clone().any(|old| old.touches(new)));
        let others = known
            .filter(|old| old.start > self.next && !island.is_some_and(|new| old.touches(new)));
        for (slot, span) in self
            .islands
            .iter_mut()
            .zip(island.into_iter().chain(others))
        {
            *slot = Some(span);
        }
        is_new
    }

    fn has_holes(&self) -> bool {
        self.islands[0].is_some()
    }

    /// Whether there is more to say than fits in the header of a data segment.
    pub(crate) fn has_sacks(&self) -> bool {
        self.sack && (self.has_holes() || self.duplicate.is_some())
    }

    pub(crate) fn sacks(&self) -> [Option<Span>; 3] {
        match self.duplicate {
            _ if !self.sack => [None; 3],
            Some(_) => [self.duplicate, self.islands[0], self.islands[1]],
            None => self.islands,
        }
    }

    /// The end of the window to announce. It moves in worthwhile steps (RFC 9293, 3.8.6.2.2).
    fn next_edge(&self) -> Seq {
        let room = (self.space.saturating_sub(self.unread)).min(u32::from(u16::MAX) << self.shift);
        let edge = self.next + room;
        // Without SACK, an acknowledgement counts as a duplicate only if its window is the same.
        let is_frozen = !self.sack && self.has_holes();
        match !is_frozen && edge.since(self.edge) >= self.mss.min(self.space / 2) {
            true => edge,
            false => self.edge,
        }
    }

    /// A header with our acknowledgement number and window.
    pub(crate) fn header(&self, control: Control, seq: Seq) -> Header {
        let window = self.next_edge().since(self.next) >> self.shift;
        let window = window.try_into().unwrap_or(u16::MAX);
        Header::new(control, seq, Some(self.next), window)
    }

    /// The last [`Self::header`] went out, with data or else with [`Self::sacks`].
    pub(crate) fn on_sent(&mut self, now: Micros, with_data: bool) {
        if with_data {
            self.conversing |= now < self.data_at + ACK_DELAY;
        } else {
            self.duplicate = None;
        }
        (self.edge, self.acked, self.ack_at) = (self.next_edge(), self.next, NEVER);
    }

    pub(crate) fn on_timer(&mut self, now: Micros) {
        if (1..=now).contains(&self.ack_at) {
            (self.ack_at, self.conversing) = (0, false);
        }
    }

    /// Grows the window to three times what the reader takes in a round trip.
    pub(crate) fn tune(&mut self, now: Micros, round_trip: Micros) {
        let (elapsed, period) = (now - self.tuned_at, round_trip.max(MIN_TUNING_PERIOD));
        if elapsed >= period {
            let wanted = 3 * u64::from(self.read_since_tuning) * period / elapsed;
            let wanted = wanted.min(AMPLE_BYTES_PER_MICRO * period);
            let wanted = u32::try_from(wanted).unwrap_or(u32::MAX);
            self.space = wanted.clamp(self.space, self.max_space);
            (self.tuned_at, self.read_since_tuning) = (now, 0);
        }
    }

    /// Returns to the first window, and forgets the case for more. What was announced still holds.
    pub(crate) fn squeeze(&mut self, now: Micros) {
        self.space = self.space.min(INITIAL_WINDOW);
        (self.tuned_at, self.read_since_tuning) = (now, 0);
    }

    /// There must be something to read.
    pub(crate) fn read_with<R>(
        &mut self,
        host: &mut Host,
        f: impl FnOnce(&[u8]) -> (usize, R),
    ) -> R {
        let take = |data: &[u8]| {
            let (len, result) = f(data);
            assert!(len <= data.len(), "took more data than was offered");
            (len, result)
        };
        let (len, result) = match &mut self.engine {
            Some(engine) if self.queue.len() == 0 => engine.read_with(take),
            _ => {
                let (len, result) = take(self.queue.stretch(0));
                self.queue.pop(&mut host.chunks, count(len));
                (count(len), result)
            }
        };
        self.unread -= len;
        self.read_since_tuning = self.read_since_tuning.saturating_add(len);
        if self.is_over() {
            self.park(host);
        }
        let (old, new) = (
            self.edge.since(self.next),
            self.next_edge().since(self.next),
        );
        if new > old && new / 2 >= old && !self.finished && !self.is_over() {
            self.ack_at = 0;
        }
        result
    }

    pub(crate) fn peek(&mut self, buffer: &mut [u8]) -> usize {
        let len = self.queue.peek(buffer);
        len + (self.engine.as_mut()).map_or(0, |engine| engine.peek(&mut buffer[len..]))
    }

    /// Tells the engine that a FIN will follow our data.
    pub(crate) fn close(&mut self, host: &mut Host) -> Result<(), Error> {
        let engine = self.wake(host)?;
        engine.close();
        self.phase = engine.status().0;
        Ok(())
    }

    pub(crate) fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Closed | Phase::TimeWait)
    }

    fn wake(&mut self, host: &mut Host) -> Result<&mut Engine, Error> {
        match &mut self.engine {
            Some(engine) => Ok(engine),
            none => Ok(none.insert(Engine::resume(host, self.phase, self.next)?)),
        }
    }

    fn is_engine_empty(&self) -> bool {
        self.unread == self.queue.len() && !self.has_holes()
    }

    /// Gives up the engine if it holds nothing but what [`Engine::resume`] can restore.
    pub(crate) fn park(&mut self, host: &mut Host) {
        let is_spare = match self.phase {
            Phase::Established | Phase::CloseWait | Phase::FinWait2 => self.is_engine_empty(),
            _ => self.is_over() && self.unread == self.queue.len(),
        };
        if is_spare {
            self.retire_engine(host);
        }
    }

    /// Frees the memory that only a busy receiver needs.
    pub(crate) fn shrink(&mut self, host: &mut Host) {
        self.park(host);
        self.queue.shrink();
    }

    /// Drops all unread data.
    pub(crate) fn discard(&mut self, host: &mut Host) {
        self.retire_engine(host);
        self.queue.pop(&mut host.chunks, u32::MAX);
        self.unread = 0;
    }

    #[inline]
    fn retire_engine(&mut self, host: &mut Host) {
        if let Some(engine) = self.engine.take() {
            engine.retire(host);
        }
    }
}
