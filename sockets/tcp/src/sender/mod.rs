//! The sending half: what to send next, and how much.

mod cubic;
mod hystart;
mod pacing;
mod path;
mod proxying;
mod recovery;
mod reordering;
mod rtt;
mod scoreboard;
mod timers;
mod undo;

use self::cubic::Cubic;
use self::path::Path;
use self::recovery::Recovery;
use self::rtt::{MIN_TIMEOUT, Rtt};
use self::scoreboard::Scoreboard;
use self::timers::Timers;
use crate::buffers::ChunkPool;
use crate::handshake::Agreement;
use crate::queue::Queue;
use crate::segment::Control;
use crate::seq::{Seq, Span};
use crate::time::{Micros, NEVER};
use crate::{Error, Flow};

/// How much may be written before the congestion window calls for more.
const MIN_QUEUE: u32 = 256 << 10;

/// The next burst of data.
#[derive(Clone, Copy)]
pub(crate) struct Burst {
    /// Includes the FIN, if any.
    pub(crate) span: Span,
    pub(crate) control: Control,
    pub(crate) is_resend: bool,
    /// The most data in each of its segments. Only a probe of the path exceeds the usual.
    pub(crate) mss: u32,
    /// Whether to set CWR.
    pub(crate) cwr: bool,
}

pub(crate) struct Sender {
    queue: Queue,
    /// How much may be queued, and its bounds while there is memory enough.
    pub(crate) capacity: u32,
    min_queue: u32,
    max_queue: u32,
    /// Whether a write found no memory, and nothing has been acknowledged since.
    is_starved: bool,
    /// SND.UNA, the first sequence number that is not acknowledged, where the queue starts. The SYN
    /// is the connection's concern, and counts as acknowledged here.
    pub(crate) snd_una: Seq,
    /// SND.NXT, the first that was never sent.
    pub(crate) snd_nxt: Seq,
    /// The oldest acknowledgement number that an honest segment can have (RFC 5961, 5.2). It is
    /// never before our first byte.
    pub(crate) oldest_ack: Seq,
    fin: Option<Seq>,
    /// The end of the last short segment, for Nagle's algorithm in Minshall's form.
    short_end: Option<Seq>,

    /// SND.WND, the peer's window, and SND.WL1, the sequence number of the segment that told it.
    pub(crate) snd_wnd: u32,
    snd_wl1: Seq,
    /// MAX.SND.WND of RFC 5961.
    max_snd_wnd: u32,
    pub(crate) window_shift: u8,
    sack: bool,

    path: Path,
    pub(crate) rtt: Rtt,
    congestion: Cubic,
    /// What was in flight after the last send.
    used: u32,
    sent_at: Micros,
    /// When the data sent so far would have left at the paced rate.
    paced_until: Micros,

    board: Scoreboard,
    recovery: Recovery,
    timers: Timers,
}

impl Sender {
    /// The buffer has the size `fixed`, or else grows up to `max`.
    pub(crate) fn new(iss: Seq, fixed: Option<u32>, max: u32) -> Self {
        let mut sender = Self {
            queue: Queue::default(),
            min_queue: 0,
            max_queue: 0,
            capacity: 0,
            is_starved: false,
            snd_una: iss + 1,
            snd_nxt: iss + 1,
            oldest_ack: iss + 1,
            fin: None,
            short_end: None,
            snd_wnd: 0,
            snd_wl1: Seq(0),
            max_snd_wnd: 0,
            window_shift: 0,
            sack: false,
            path: Path::default(),
            rtt: Rtt::default(),
            congestion: Cubic::new(0),
            used: 0,
            sent_at: 0,
            paced_until: 0,
            board: Scoreboard::new(iss + 1),
            recovery: Recovery::default(),
            timers: Timers::STOPPED,
        };
        sender.set_buffer_size(fixed, max);
        sender
    }

    pub(crate) fn set_buffer_size(&mut self, fixed: Option<u32>, max: u32) {
        self.min_queue = fixed.unwrap_or(MIN_QUEUE.min(max));
        self.max_queue = fixed.unwrap_or(max);
        self.capacity = self.min_queue;
    }

    pub(crate) fn synchronize(&mut self, flow: &Flow, agreement: &Agreement) {
        self.path = Path::new(flow, agreement);
        self.congestion = Cubic::new(self.mss());
        self.window_shift = agreement.snd_shift;
        self.sack = agreement.sack;
        self.snd_wnd = agreement.snd_wnd;
        self.snd_wl1 = agreement.irs;
        self.max_snd_wnd = self.snd_wnd;
    }

    /// Sets the capacity to two windows, so that one is ready while the other is in flight, or else
    /// to the `allowance` of a stack that is short of memory.
    pub(crate) fn tune(&mut self, allowance: Option<u32>) {
        self.capacity = match allowance {
            Some(allowance) => allowance.min(self.min_queue),
            None => {
                let window = self.congestion.window().min(self.max_snd_wnd);
                (2 * window).max(self.min_queue).min(self.max_queue)
            }
        };
    }

    pub(crate) fn cwnd(&self) -> u32 {
        self.congestion.window()
    }

    pub(crate) fn queued(&self) -> u32 {
        self.queue.len()
    }

    pub(crate) fn room(&self) -> u32 {
        match self.is_starved {
            true => 0,
            false => self.capacity.saturating_sub(self.queue.len()),
        }
    }

    /// Whether there is enough room to be worth waking a writer.
    pub(crate) fn has_ample_room(&self) -> bool {
        self.room() >= self.capacity / 3
    }

    /// Queues as much of `data`, which is not empty, as there is room and memory for.
    pub(crate) fn write(&mut self, pool: &mut ChunkPool, data: &[u8]) -> Result<usize, Error> {
        let len = data.len().min(self.room() as usize);
        let taken = self.queue.push(pool, &data[..len]);
        self.is_starved |= taken < len;
        match taken {
            0 => Err(self.refusal()),
            _ => Ok(taken),
        }
    }

    /// There must be room.
    pub(crate) fn write_with<R>(
        &mut self,
        pool: &mut ChunkPool,
        f: impl FnOnce(&mut [u8]) -> (usize, R),
    ) -> Result<R, Error> {
        let result = self.queue.push_with(pool, self.room(), f);
        self.is_starved = result.is_none();
        result.ok_or_else(|| self.refusal())
    }

    /// Why nothing could be queued. Waiting helps only if an acknowledgement can free something.
    #[cold]
    fn refusal(&mut self) -> Error {
        if self.queued() > 0 {
            return Error::WouldBlock;
        }
        self.is_starved = false;
        Error::OutOfMemory
    }

    pub(crate) fn close(&mut self) {
        self.fin = Some(self.data_end());
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.fin.is_some()
    }

    pub(crate) fn has_sent_fin(&self) -> bool {
        self.fin.is_some_and(|fin| fin < self.snd_nxt)
    }

    pub(crate) fn is_fin_acked(&self) -> bool {
        self.fin.is_some_and(|fin| fin < self.snd_una)
    }

    /// Whether everything, a FIN included, has been acknowledged.
    pub(crate) fn is_flushed(&self) -> bool {
        self.snd_una == self.end()
    }

    /// Whether it has more to send, or must know at once how what it has sent has fared.
    pub(crate) fn waits_for_ack(&self, now: Micros) -> bool {
        let is_routine = self.snd_nxt == self.end()
            && !self.is_closed()
            && self.sack
            && self.recovery.episode.is_none()
            && !self.board.has_lost()
            && !self.timers.is_unmeasured()
            && self.rtt.is_fresh(now);
        !self.is_flushed() && !is_routine
    }

    fn data_end(&self) -> Seq {
        self.fin.unwrap_or(self.snd_una + self.queue.len())
    }

    fn end(&self) -> Seq {
        self.data_end() + u32::from(self.is_closed())
    }

    /// The sequence number for a segment without data: one that a shrunk window still accepts.
    /// A window that seems to have shrunk by less than its unit has only been rounded.
    pub(crate) fn bare_seq(&self) -> Seq {
        let edge = self.snd_una + self.snd_wnd;
        match self.snd_nxt.since(edge) >> self.window_shift {
            0 => self.snd_nxt,
            _ => edge,
        }
    }

    /// Chooses a burst of at most `max_len` bytes of data, or one segment if that is more.
    #[inline]
    pub(crate) fn plan(&mut self, now: Micros, nodelay: bool, max_len: u32) -> Option<Burst> {
        self.timers.resume_at = NEVER;
        let has_work =
            self.snd_nxt != self.end() || self.board.has_lost() || self.recovery.owes_segment;
        has_work.then(|| self.choose(now, nodelay, max_len))?
    }

    fn choose(&mut self, now: Micros, nodelay: bool, max_len: u32) -> Option<Burst> {
        if self.snd_una == self.snd_nxt {
            self.restart_after_idle(now);
        }
        let mss = self.mss();
        let allowed = match self.recovery.owes_segment {
            true => mss,
            false => self.budget(now).min(max_len.max(mss)),
        };
        if let Some(lost) = self.board.first_lost() {
            return self.fit(lost, allowed, true);
        }
        let Some(mut plan) = self.plan_new(allowed, nodelay) else {
            return self.plan_loss_probe();
        };
        if let Some(len) = self.path.probe_len(now) {
            self.make_path_probe(&mut plan, len);
        }
        // Devices differ in what they make of CWR in a large send, so it goes in a single segment.
        if self.recovery.owes_cwr && self.snd_nxt < self.data_end() {
            if plan.span.len() > plan.mss {
                plan.span = Span::new(self.snd_nxt, plan.mss);
                plan.control = Control::None;
            }
            plan.cwr = true;
        }
        Some(plan)
    }

    /// Turns a burst of new data into one segment of up to `len` bytes, if that exceeds the usual.
    #[cold]
    fn make_path_probe(&self, plan: &mut Burst, len: u32) {
        let end = self.data_end().min(self.snd_una + self.snd_wnd);
        let len = len.min(end.since(self.snd_nxt));
        if len > self.mss() && self.recovery.episode.is_none() {
            plan.span = Span::new(self.snd_nxt, len);
            plan.control = Control::Psh;
            plan.mss = len;
        }
    }

    /// RFC 5681, 4.1.
    fn restart_after_idle(&mut self, now: Micros) {
        let idle = now - self.sent_at;
        if idle > MIN_TIMEOUT && idle > self.rtt.timeout(0) {
            self.congestion
                .after_idle(idle / self.rtt.timeout(0), self.mss());
        }
    }

    /// How much congestion control and pacing let out now.
    fn budget(&mut self, now: Micros) -> u32 {
        let in_flight = self.board.in_flight();
        let in_flight = in_flight.saturating_sub(self.recovery.duplicate_acks * self.mss());
        let window = self.congestion.window().max(self.mss());
        self.pace(now, window.saturating_sub(in_flight))
    }

    fn plan_new(&self, allowed: u32, nodelay: bool) -> Option<Burst> {
        if self.board.is_full() {
            return None;
        }
        let mut unsent = Span {
            start: self.snd_nxt,
            end: self.end(),
        };
        let holds_tail = !nodelay && !self.is_closed() && !self.recovery.owes_segment;
        if holds_tail && self.short_end.is_some() {
            unsent.end = unsent.end - unsent.len() % self.mss();
        }
        self.fit(unsent, allowed, false)
    }

    /// With nothing new to send, a loss probe repeats the last segment (RFC 8985, 7.3).
    fn plan_loss_probe(&self) -> Option<Burst> {
        if !self.recovery.owes_segment {
            return None;
        }
        let mut last = self.board.last_in_flight()?;
        last.start = last.start.max(last.end.min(self.data_end()) - self.mss());
        self.fit(last, self.mss(), true)
    }

    /// The start of `wanted`, as far as `allowed` and the peer's window go.
    #[inline]
    fn fit(&self, wanted: Span, allowed: u32, is_resend: bool) -> Option<Burst> {
        let (start, mss) = (wanted.start, self.mss());
        let data_len = wanted.end.min(self.data_end()).since(start);
        let window = (self.snd_una + self.snd_wnd).since(start);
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
        (span.len() > 0).then_some(Burst {
            span,
            control,
            is_resend,
            mss,
            cwr: false,
        })
    }

    /// The data of a packet.
    #[inline]
    pub(crate) fn payload(&self, start: Seq, len: u32) -> [&[u8]; 2] {
        self.queue.get(start.since(self.snd_una), len)
    }

    pub(crate) fn mss(&self) -> u32 {
        self.path.mss()
    }

    pub(crate) fn agreed_mss(&self) -> u16 {
        self.path.agreed_mss()
    }

    /// The length of a data segment's IP and TCP headers.
    pub(crate) fn headers_len(&self) -> u16 {
        self.path.headers_len()
    }

    /// Nothing more can be sent for now.
    pub(crate) fn on_exhausted(&mut self) {
        self.recovery.owes_segment = false;
    }

    pub(crate) fn on_sent(&mut self, now: Micros, plan: &Burst) {
        let len = plan.span.len();
        if plan.is_resend {
            self.path.on_resent(now, plan.span);
        } else {
            self.snd_nxt = plan.span.end;
            self.recovery.owes_cwr &= !plan.cwr;
            if plan.mss > self.mss() {
                self.path.on_probe_sent(plan.span);
            } else if !len.is_multiple_of(self.mss()) {
                self.short_end = Some(self.snd_nxt);
            }
        }
        self.on_paced(now, len);
        self.board.on_sent(now, plan.span, plan.is_resend);
        self.used = self.board.in_flight();
        self.sent_at = now;
        self.arm_timers(now, plan);
    }

    pub(crate) fn set_link_mss(&mut self, mss: u16) {
        self.path.set_link_mss(mss);
    }

    /// Frees the memory that only a busy sender needs.
    pub(crate) fn shrink(&mut self) {
        self.queue.shrink();
        self.board.shrink();
    }

    pub(crate) fn discard(&mut self, pool: &mut ChunkPool) {
        self.queue.drop_ahead(pool);
        self.queue.pop(pool, u32::MAX);
        self.board = Scoreboard::default();
    }
}
