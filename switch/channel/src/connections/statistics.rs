//! The named numbers that a table holds before its rows.

/// The most statistics of each kind.
pub const MAX_STATISTICS: usize = 64;

const NAME_WORDS: usize = 4;
const NAME_LEN: usize = NAME_WORDS * size_of::<u64>();
/// A name, padded with zeros, and then its value.
pub(super) const SLOT_WORDS: usize = NAME_WORDS + 1;

/// A kind of number that a service publishes under names of its choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Statistic {
    /// How often something has happened in its TCP. It only grows.
    Event,
    /// How many packets it has dropped for one reason. It only grows.
    Drop,
    /// How much it has of something now.
    Level,
}

impl Statistic {
    pub(super) const KINDS: usize = 3;

    /// The word at which the slots of this kind begin.
    pub(super) fn first_word(self) -> usize {
        super::FIRST_SLOT + self as usize * MAX_STATISTICS * SLOT_WORDS
    }
}

pub(super) fn encode_name(name: &str) -> [u64; NAME_WORDS] {
    debug_assert!(decode_name(name.as_bytes()).is_some(), "{name:?}");
    let mut words = [[0; size_of::<u64>()]; NAME_WORDS];
    for (byte, letter) in words.as_flattened_mut().iter_mut().zip(name.bytes()) {
        *byte = letter;
    }
    words.map(u64::from_ne_bytes)
}

/// The name, if it can stand in any report as it is.
pub(super) fn decode_name(padded: &[u8]) -> Option<&str> {
    let name = padded.split(|&byte| byte == 0).next()?;
    let is_plain = |byte: &u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    let is_valid = (1..=NAME_LEN).contains(&name.len()) && name.iter().all(is_plain);
    str::from_utf8(name).ok().filter(|_| is_valid)
}
