//! The peer's data on its way to the kernel. It stays in the wire leg's receive queue until the
//! kernel has acknowledged it, so a slow program closes the peer's window.

use usnet_tcp::proxying::{Progress, Seq};

use crate::segment::Segment;
use crate::time::{MILLISECOND, Micros, NEVER};

/// The most data in a frame, so that with any headers it stays within 65,000 bytes.
const MAX_BURST: u32 = 64_900;
/// Well above the 40 ms for which Linux delays an acknowledgement.
const TIMEOUT: Micros = 100 * MILLISECOND;
/// The timeout stops doubling at 12.8 s.
const MAX_BACKOFF: u8 = 7;
const DUPLICATE_THRESHOLD: u8 = 3;

/// One frame of data.
#[derive(Clone, Copy)]
pub(crate) struct Burst {
    pub(crate) seq: Seq,
    /// Where it starts among the unread bytes.
    pub(crate) offset: u32,
    pub(crate) len: u16,
    pub(crate) has_fin: bool,
    pub(crate) is_resend: bool,
}

/// The repair of a loss, one frame for each acknowledgement (RFC 6582).
#[derive(Clone, Copy)]
struct Recovery {
    end: Seq,
    /// Our timestamp when it began.
    began: Seq,
}

pub(crate) struct Sender {
    /// SND.UNA, where the unread bytes start. Our SYN counts as acknowledged here.
    pub(crate) snd_una: Seq,
    pub(crate) snd_nxt: Seq,
    snd_wnd: u32,
    window_shift: u8,
    /// The most data that one segment may hold.
    pub(crate) mss: u16,
    has_sent_fin: bool,
    duplicate_acks: u8,
    recovery: Option<Recovery>,
    owes_resend: bool,
    backoff: u8,
    /// The retransmission timer, which is also the persist timer.
    pub(crate) timeout_at: Micros,
}

impl Sender {
    pub(crate) fn new(iss: Seq) -> Self {
        Self {
            snd_una: iss + 1,
            snd_nxt: iss + 1,
            snd_wnd: 0,
            window_shift: 0,
            mss: 0,
            has_sent_fin: false,
            duplicate_acks: 0,
            recovery: None,
            owes_resend: false,
            backoff: 0,
            timeout_at: NEVER,
        }
    }

    /// Takes what the kernel's SYN says.
    pub(crate) fn synchronize(&mut self, window: u16, window_shift: u8, mss: u16) {
        self.snd_wnd = window.into();
        self.window_shift = window_shift;
        self.mss = mss;
    }

    fn in_flight(&self) -> u32 {
        self.snd_nxt.since(self.snd_una)
    }

    pub(crate) fn is_fin_acked(&self) -> bool {
        self.has_sent_fin && self.in_flight() == 0
    }

    /// Whether the kernel has all that the peer has sent.
    pub(crate) fn is_flushed(&self, wire: &Progress) -> bool {
        wire.unread == 0 && (!wire.has_fin || self.is_fin_acked())
    }

    /// The sequence number for a segment without data: one that a shrunk window still accepts.
    pub(crate) fn bare_seq(&self) -> Seq {
        self.snd_nxt.min(self.snd_una + self.snd_wnd)
    }

    /// Takes an acknowledgement that is not beyond SND.NXT. Returns how much data it frees.
    pub(crate) fn on_ack(&mut self, clock: u32, segment: &Segment<'_>) -> u32 {
        let header = &segment.header;
        if header.ack < self.snd_una {
            return 0;
        }
        let old_window = self.snd_wnd;
        self.snd_wnd = u32::from(header.window) << self.window_shift;
        let acked = header.ack.since(self.snd_una);
        if acked > 0 || old_window == 0 && self.snd_wnd > 0 {
            self.backoff = 0;
            self.timeout_at = NEVER;
        }
        if acked == 0 {
            if segment.is_bare() && self.snd_wnd == old_window && self.in_flight() > 0 {
                self.duplicate_acks = self.duplicate_acks.saturating_add(1);
                if self.duplicate_acks == DUPLICATE_THRESHOLD && self.recovery.is_none() {
                    self.recover(clock);
                }
            }
            return 0;
        }
        self.snd_una = header.ack;
        self.duplicate_acks = 0;
        // An echo from before the repair shows that the kernel was only slow (RFC 3522).
        let echo = header.timestamps.map(|timestamps| Seq(timestamps.echo));
        self.recovery.take_if(|recovery| {
            header.ack >= recovery.end || echo.is_some_and(|echo| echo < recovery.began)
        });
        self.owes_resend = self.recovery.is_some();
        acked - u32::from(self.is_fin_acked())
    }

    /// Takes the oldest frame in flight for lost.
    pub(crate) fn recover(&mut self, clock: u32) {
        if self.in_flight() > 0 {
            self.owes_resend = true;
            self.recovery = Some(Recovery {
                end: self.snd_nxt,
                began: Seq(clock),
            });
        }
    }

    /// Returns whether to probe the kernel's window.
    pub(crate) fn on_timeout(&mut self, clock: u32) -> bool {
        self.timeout_at = NEVER;
        self.backoff = (self.backoff + 1).min(MAX_BACKOFF);
        self.recover(clock);
        self.snd_wnd == 0
    }

    /// The kernel could not forward a segment of more than `mss` bytes.
    pub(crate) fn on_too_big(&mut self, clock: u32, mss: u16) {
        if mss < self.mss {
            self.mss = mss;
            self.recover(clock);
        }
    }

    /// The next frame to send.
    pub(crate) fn plan(&self, wire: &Progress) -> Option<Burst> {
        let (offset, limit) = match self.owes_resend {
            true => (0, self.snd_wnd.min(self.in_flight())),
            false if self.has_sent_fin => return None,
            false => (self.in_flight(), self.snd_wnd),
        };
        let (waiting, usable) = (wire.unread - offset, limit.saturating_sub(offset));
        let mut len = waiting.min(usable).min(MAX_BURST);
        // A runt goes only if no acknowledgement is coming that could make room for more.
        if len < waiting && (len > self.mss.into() || offset > 0) {
            len -= len % u32::from(self.mss);
        }
        let has_fin = wire.has_fin && len == waiting && len < usable;
        (len > 0 || has_fin).then_some(Burst {
            seq: self.snd_una + offset,
            offset,
            len: len.try_into().ok()?,
            has_fin,
            is_resend: self.owes_resend,
        })
    }

    pub(crate) fn on_sent(&mut self, burst: &Burst) {
        let end = burst.seq + u32::from(burst.len) + u32::from(burst.has_fin);
        self.snd_nxt = self.snd_nxt.max(end);
        self.has_sent_fin |= burst.has_fin;
        self.owes_resend = false;
    }

    /// Ends every turn: while the kernel lacks anything, the timer runs.
    pub(crate) fn arm_timer(&mut self, now: Micros, wire: &Progress) {
        if self.timeout_at == NEVER && !self.is_flushed(wire) {
            self.timeout_at = now + (TIMEOUT << self.backoff);
        }
    }
}
