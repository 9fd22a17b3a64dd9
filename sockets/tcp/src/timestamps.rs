//! The timestamps option, and protection against wrapped sequence numbers (PAWS, RFC 7323).

use crate::segment::{Header, TimestampsOption};
use crate::seq::Seq;
use crate::time::{MILLISECOND, Micros, SECOND};

/// After so long the peer's clock may have wrapped, and TS.Recent proves nothing (RFC 7323, 5.5).
const RECENT_LIFETIME_SECONDS: u32 = 24 * 24 * 3600;

/// One connection's clock, and what it knows of the peer's.
#[derive(Clone, Copy)]
pub(crate) struct Timestamps {
    /// Hides the age of the stack, and that two connections share it (RFC 7323, 7.1).
    offset: u32,
    /// TS.Recent, the value to echo. Timestamps wrap and compare as sequence numbers do.
    recent: Seq,
    recent_at_second: u32,
}

#[expect(clippy::cast_possible_truncation, reason = "the clocks wrap")]
impl Timestamps {
    /// `recent` is the value in the peer's SYN, or 0 before that.
    pub(crate) fn new(now: Micros, offset: u32, recent: u32) -> Self {
        Self {
            offset,
            recent: Seq(recent),
            recent_at_second: (now / SECOND) as u32,
        }
    }

    /// Carries on where another stack, with another clock, left off.
    pub(crate) fn resume(now: Micros, last: TimestampsOption) -> Self {
        let offset = last.value.wrapping_sub((now / MILLISECOND) as u32);
        Self::new(now, offset, last.echo)
    }

    fn clock(&self, now: Micros) -> Seq {
        Seq(self.offset) + (now / MILLISECOND) as u32
    }

    /// The option for a segment that leaves now.
    pub(crate) fn option(&self, now: Micros) -> TimestampsOption {
        TimestampsOption {
            value: self.clock(now).0,
            echo: self.recent.0,
        }
    }

    /// Makes `value` the one to echo.
    pub(crate) fn set_recent(&mut self, now: Micros, value: u32) {
        *self = Self::new(now, self.offset, value);
    }

    /// Whether the segment is older than one that came before it (RFC 7323, 5.3, R1). Like Linux,
    /// this allows one tick for reordering, and lets a segment without the option pass.
    pub(crate) fn rejects(&self, now: Micros, header: &Header) -> bool {
        let is_older = |option: TimestampsOption| Seq(option.value) + 1 < self.recent;
        header.timestamps.is_some_and(is_older)
            && (now / SECOND) as u32 - self.recent_at_second < RECENT_LIFETIME_SECONDS
    }

    /// Whether the segment was sent after all that we have seen.
    pub(crate) fn is_newer(&self, header: &Header) -> bool {
        (header.timestamps).is_some_and(|option| Seq(option.value) > self.recent)
    }

    /// How long ago we sent what the segment echoes, to a tick (RFC 7323, 4.1).
    pub(crate) fn echo_age(&self, now: Micros, header: &Header) -> Option<Micros> {
        let echo = Seq(header.timestamps?.echo);
        Some(Micros::from(self.clock(now).since(echo)) * MILLISECOND)
    }

    /// Whether the segment answers something that we sent before `time`.
    pub(crate) fn echoes_before(&self, header: &Header, time: Micros) -> bool {
        (header.timestamps).is_some_and(|option| Seq(option.echo) < self.clock(time))
    }
}
