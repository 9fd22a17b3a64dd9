//! The sending half: what to send next, and how much.

mod cubic;
mod path;
mod recovery;
mod rtt;
mod scoreboard;

use self::cubic::Cubic;
use self::path::Path;
use self::recovery::Recovery;
use self::rtt::Rtt;
use self::scoreboard::Scoreboard;
use crate::buffers::Pool;
use crate::queue::Queue;
use crate::segment::{Control, Header};
use crate::seq::{Seq, Span, count};
use crate::time::{MILLISECOND, Micros, NEVER};
use crate::{Error, Flow};

/// How much may be written before the congestion window calls for more.
const MIN_QUEUE: u32 = 256 << 10;
/// Shorter paths are not paced: their bursts are over before a timer could act.
const MIN_PACED_RTT: Micros = 2 * MILLISECOND;
/// A paced burst holds this much time's worth of data.
const BURST: Micros = MILLISECOND;

/// The next burst of data.
pub(crate) struct Plan {
    /// Includes the FIN, if any.
    pub(crate) span: Span,
    pub(crate) control: Control,
    pub(crate) resent: bool,
}

pub(crate) struct Sender {
    queue: Queue,
    max_queue: u32,
    /// Whether the stack was short of memory when the peer was last heard.
    pub(crate) is_squeezed: bool,
    /// The first sequence number that is not acknowledged, where the queue starts.
    pub(crate) unacked: Seq,
    /// The first that was never sent.
    pub(crate) next: Seq,
    fin: Option<Seq>,
    /// The end of the last short segment, for Nagle's algorithm in Minshall's form.
    short_end: Option<Seq>,

    /// The peer's window, and the sequence number of the segment that told it.
    pub(crate) window: u32,
    window_seq: Seq,
    pub(crate) max_window: u32,
    shift: u8,
    sack: bool,

    path: Path,
    pub(crate) rtt: Rtt,
    congestion: Cubic,
    /// What was in flight after the last send.
    used: u32,
    sent_at: Micros,
    /// When the data sent so far would have left at the paced rate.
    paced_until: Micros,
    resume_at: Micros,

    board: Scoreboard,
    recovery: Recovery,
}

impl Sender {
    /// A sender whose SYN has the sequence number `initial`.
    pub(crate) fn new(flow: &Flow, initial: Seq, max_queue: usize) -> Self {
        Self {
            queue: Queue::default(),
            max_queue: count(max_queue),
            is_squeezed: false,
            unacked: initial + 1,
            next: initial + 1,
            fin: None,
            short_end: None,
            window: 0,
            window_seq: Seq(0),
            max_window: 0,
            shift: 0,
            sack: false,
            path: Path::new(flow, 0, None),
            rtt: Rtt::default(),
            congestion: Cubic::new(0),
            used: 0,
            sent_at: 0,
            paced_until: 0,
            resume_at: NEVER,
            board: Scoreboard::default(),
            recovery: Recovery::default(),
        }
    }

    /// Takes note of the peer's SYN.
    pub(crate) fn synchronise(&mut self, flow: &Flow, theirs: &Header, our_mss: u16) {
        self.path = Path::new(flow, our_mss, theirs.offer.mss);
        self.congestion = Cubic::new(self.path.mss);
        self.shift = theirs.offer.window_shift.unwrap_or(0);
        self.sack = theirs.offer.sack;
        (self.window, self.window_seq) = (theirs.window.into(), theirs.seq);
        self.max_window = self.window;
    }

    fn capacity(&self) -> u32 {
        let in_use = match self.is_squeezed {
            true => 0,
            false => self.congestion.window().min(self.max_window),
        };
        in_use.saturating_mul(2).max(MIN_QUEUE).min(self.max_queue)
    }

    pub(crate) fn queued(&self) -> u32 {
        self.queue.len()
    }

    pub(crate) fn room(&self) -> u32 {
        self.capacity().saturating_sub(self.queue.len())
    }

    /// Whether there is enough room to be worth waking a writer.
    pub(crate) fn has_ample_room(&self) -> bool {
        self.room() >= self.capacity() / 3
    }

    /// Queues as much as there is room for, and returns how much that is.
    pub(crate) fn write(&mut self, pool: &mut Pool, data: &[u8]) -> Result<usize, Error> {
        let len = data.len().min(self.room() as usize);
        self.queue.push(pool, &data[..len]).map(|()| len)
    }

    /// There must be room.
    pub(crate) fn write_with<R>(
        &mut self,
        pool: &mut Pool,
        f: impl FnOnce(&mut [u8]) -> (usize, R),
    ) -> Result<R, Error> {
        self.queue.push_with(pool, self.room(), f)
    }

    pub(crate) fn close(&mut self) {
        self.fin = Some(self.data_end());
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.fin.is_some()
    }

    pub(crate) fn is_fin_acked(&self) -> bool {
        self.fin.is_some_and(|fin| fin < self.unacked)
    }

    /// Whether everything, a FIN included, has been acknowledged.
    pub(crate) fn is_flushed(&self) -> bool {
        self.unacked == self.end()
    }

    fn data_end(&self) -> Seq {
        self.fin.unwrap_or(self.unacked + self.queue.len())
    }

    fn end(&self) -> Seq {
        self.data_end() + u32::from(self.is_closed())
    }

    /// The sequence number for a segment without data: one that a shrunk window still accepts.
    /// A window that seems to have shrunk by less than its unit has only been rounded.
    pub(crate) fn bare_seq(&self) -> Seq {
        let edge = self.unacked + self.window;
        match self.next.since(edge) >> self.shift {
            0 => self.next,
            _ => edge,
        }
    }

    /// Chooses a burst of at most `max_len` bytes of data, or one segment if that is more.
    #[inline]
    pub(crate) fn plan(&mut self, now: Micros, nodelay: bool, max_len: u32) -> Option<Plan> {
        self.resume_at = NEVER;
        let has_work =
            self.next != self.end() || self.board.has_lost() || self.recovery.owes_segment;
        has_work.then(|| self.choose(now, nodelay, max_len))?
    }

    fn choose(&mut self, now: Micros, nodelay: bool, max_len: u32) -> Option<Plan> {
        if self.unacked == self.next {
            self.restart(now);
        }
        let mss = self.path.mss;
        let allowed = match self.recovery.owes_segment {
            true => mss,
            false => self.allowance(now).min(max_len.max(mss)),
        };
        match self.board.first_lost() {
            Some(lost) => self.fit(lost, allowed, true),
            None => self
                .plan_new(allowed, nodelay)
                .or_else(|| self.plan_probe()),
        }
    }

    fn restart(&mut self, now: Micros) {
        self.path.retry_if_due(now);
        let (idle, timeout) = (now - self.sent_at, self.rtt.timeout(0));
        if idle > timeout {
            self.congestion.after_idle(idle / timeout, self.path.mss);
        }
    }

    /// How much congestion control and pacing let out now.
    fn allowance(&mut self, now: Micros) -> u32 {
        let in_flight = self.board.in_flight();
        let in_flight = in_flight.saturating_sub(self.recovery.duplicate_acks * self.path.mss);
        let window = self.congestion.window().max(self.path.mss);
        let free = window.saturating_sub(in_flight);
        let Some(bytes_per_rtt) = self.paced_bytes_per_rtt() else {
            return free;
        };
        if self.paced_until > now + BURST && free > 0 {
            self.resume_at = self.paced_until - BURST;
            return 0;
        }
        let burst = u32::try_from(bytes_per_rtt * BURST / self.rtt.smoothed());
        free.min(burst.unwrap_or(u32::MAX).max(2 * self.path.mss))
    }

    /// Somewhat above the window, so that pacing spreads it out but never limits it.
    fn paced_bytes_per_rtt(&self) -> Option<u64> {
        let window = u64::from(self.congestion.window());
        let is_paced = self.rtt.min >= MIN_PACED_RTT && window > 10 * u64::from(self.path.mss);
        is_paced.then(|| match self.congestion.in_slow_start() {
            true => 2 * window,
            false => window + window / 4,
        })
    }

    fn plan_new(&self, allowed: u32, nodelay: bool) -> Option<Plan> {
        if self.board.is_full() {
            return None;
        }
        let mut unsent = Span {
            start: self.next,
            end: self.end(),
        };
        let holds_tail = !nodelay && !self.is_closed() && !self.recovery.owes_segment;
        if holds_tail && self.short_end.is_some() {
            unsent.end = unsent.end - unsent.len() % self.path.mss;
        }
        self.fit(unsent, allowed, false)
    }

    /// With nothing new to send, a probe repeats the last segment.
    fn plan_probe(&self) -> Option<Plan> {
        if !self.recovery.owes_segment {
            return None;
        }
        let mut last = self.board.last_in_flight()?;
        last.start = last
            .start
            .max(last.end.min(self.data_end()) - self.path.mss);
        self.fit(last, self.path.mss, true)
    }

    /// The start of `wanted`, as far as `allowed` and the peer's window go.
    fn fit(&self, wanted: Span, allowed: u32, resent: bool) -> Option<Plan> {
        let (start, mss) = (wanted.start, self.path.mss);
        let data_len = wanted.end.min(self.data_end()).since(start);
        let window = (self.unacked + self.window).since(start);
        let mut len = data_len.min(allowed).min(window);
        // A runt goes only if no acknowledgement is coming that could make room for more.
        if len < data_len && (len >= mss || self.board.in_flight() > 0 || len == allowed) {
            len -= len % mss;
        }
        let control = match start + len == self.data_end() {
            true if wanted.end > self.data_end() && len < window => Control::Fin,
            true => Control::Psh,
            false => Control::None,
        };
        let span = Span::new(start, len + u32::from(control == Control::Fin));
        (span.len() > 0).then_some(Plan {
            span,
            control,
            resent,
        })
    }

    /// The data of a packet, and the size to cut it into, or 0 if it is one segment.
    #[inline]
    pub(crate) fn payload(&self, start: Seq, len: u32) -> ([&[u8]; 2], u16) {
        let segment_size = if len > self.mss() { self.mss() } else { 0 };
        let data = self.queue.get(start.since(self.unacked), len);
        (data, segment_size.try_into().unwrap_or(u16::MAX))
    }

    pub(crate) fn mss(&self) -> u32 {
        self.path.mss
    }

    pub(crate) fn on_sent(&mut self, now: Micros, plan: &Plan) {
        let len = plan.span.len();
        if !plan.resent {
            self.next = plan.span.end;
            if !len.is_multiple_of(self.path.mss) {
                self.short_end = Some(self.next);
            }
        }
        if let Some(bytes_per_rtt) = self.paced_bytes_per_rtt() {
            let duration = u64::from(len) * self.rtt.smoothed() / bytes_per_rtt;
            self.paced_until = self.paced_until.max(now) + duration;
        }
        self.board.on_sent(now, plan.span, plan.resent);
        (self.used, self.sent_at) = (self.board.in_flight(), now);
        self.watch(now, plan);
    }

    pub(crate) fn set_link_mss(&mut self, mss: u16) {
        self.path.set_link_mss(mss);
    }

    /// Frees the memory that only a busy sender needs.
    pub(crate) fn shrink(&mut self) {
        self.queue.shrink();
        self.board.shrink();
    }

    pub(crate) fn discard(&mut self, pool: &mut Pool) {
        self.queue.pop(pool, u32::MAX);
        self.board = Scoreboard::default();
    }
}
