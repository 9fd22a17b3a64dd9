//! Sequence numbers, which wrap around.

use std::cmp::Ordering;
use std::ops::{Add, AddAssign, Sub};

use smoltcp::wire::TcpSeqNumber;

/// Ordered by the shorter way round the circle. No operation panics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seq(pub u32);

impl Seq {
    /// The later of the two.
    #[inline]
    pub fn max(self, other: Self) -> Self {
        if self < other { other } else { self }
    }

    /// The earlier of the two.
    #[inline]
    pub fn min(self, other: Self) -> Self {
        if self < other { self } else { other }
    }

    /// The distance from `earlier`, or 0 if that is in fact later.
    #[inline]
    pub fn since(self, earlier: Self) -> u32 {
        (self.0.wrapping_sub(earlier.0).cast_signed().max(0)).cast_unsigned()
    }

    /// Whether this lies on the way from `first` to `last`, both included.
    #[inline]
    pub fn is_within(self, first: Self, last: Self) -> bool {
        self.0.wrapping_sub(first.0) <= last.0.wrapping_sub(first.0)
    }
}

impl From<TcpSeqNumber> for Seq {
    fn from(number: TcpSeqNumber) -> Self {
        Self(number.0.cast_unsigned())
    }
}

#[cfg(test)]
impl From<Seq> for TcpSeqNumber {
    fn from(seq: Seq) -> Self {
        Self(seq.0.cast_signed())
    }
}

impl PartialOrd for Seq {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.0.wrapping_sub(other.0).cast_signed().cmp(&0))
    }

    // Spelt out, since through `partial_cmp` each costs several more instructions.
    fn lt(&self, other: &Self) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() < 0
    }

    fn le(&self, other: &Self) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() <= 0
    }

    fn gt(&self, other: &Self) -> bool {
        !self.le(other)
    }

    fn ge(&self, other: &Self) -> bool {
        !self.lt(other)
    }
}

impl Add<u32> for Seq {
    type Output = Self;

    fn add(self, count: u32) -> Self {
        Self(self.0.wrapping_add(count))
    }
}

impl AddAssign<u32> for Seq {
    fn add_assign(&mut self, count: u32) {
        *self = *self + count;
    }
}

impl Sub<u32> for Seq {
    type Output = Self;

    fn sub(self, count: u32) -> Self {
        Self(self.0.wrapping_sub(count))
    }
}

/// The sequence numbers from `start` up to, but without, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) start: Seq,
    pub(crate) end: Seq,
}

impl Span {
    pub(crate) fn new(start: Seq, len: u32) -> Self {
        let end = start + len;
        Self { start, end }
    }

    pub(crate) fn len(self) -> u32 {
        self.end.since(self.start)
    }

    /// The shortest span that covers both.
    pub(crate) fn hull(self, other: Self) -> Self {
        Self {
            start: self.start.min(other.start),
            end: self.end.max(other.end),
        }
    }

    pub(crate) fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// Whether the two overlap or adjoin.
    pub(crate) fn touches(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }
}

/// A length in memory as a length in sequence space.
#[expect(
    clippy::cast_possible_truncation,
    reason = "no queue or packet is that long"
)]
pub(crate) fn count(len: usize) -> u32 {
    len as u32
}
