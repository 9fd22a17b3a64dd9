//! The Internet checksum (RFC 1071).

use std::net::IpAddr;

/// Below this many bytes, a plain loop is faster than setting up the vectorised one.
const LONG: usize = 64;
/// The most bytes whose 16-bit halves cannot overflow 32 bits.
const RUN: usize = 4 << 16;

/// A running ones' complement sum, which may be fed in pieces of any length.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    /// Of little-endian words: byte order commutes with this sum, so one swap at the end does.
    total: u64,
    /// Whether the next byte is the second of a word.
    odd: bool,
}

impl Sum {
    /// The sum of `bytes`.
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        let mut sum = Self::default();
        sum.add(bytes);
        sum
    }

    /// The sum of the pseudo-header of a transport packet that is `len` bytes long.
    #[inline]
    pub fn pseudo_header(source: IpAddr, destination: IpAddr, protocol: u8, len: usize) -> Self {
        let mut sum = Self::default();
        for address in [source, destination] {
            match address {
                IpAddr::V4(address) => sum.add(&address.octets()),
                IpAddr::V6(address) => sum.add(&address.octets()),
            }
        }
        sum.add_number(u64::from(protocol) + len as u64);
        sum
    }

    /// Adds the bytes that follow those added so far.
    #[inline]
    pub fn add(&mut self, bytes: &[u8]) {
        let part = if bytes.len() < LONG {
            sum_short(bytes)
        } else {
            sum_long(bytes)
        };
        self.total += if self.odd {
            u64::from(fold(part).swap_bytes())
        } else {
            part
        };
        self.odd ^= bytes.len() % 2 == 1;
    }

    /// Adds a number as if it stood in a big-endian field.
    #[inline]
    pub(crate) fn add_number(&mut self, number: u64) {
        // Modulo 0xffff, swapping a word's bytes is multiplying by 256.
        self.total += number << 8;
    }

    /// The sum as 16 bits. It is `0xffff` over data that includes a correct checksum.
    #[inline]
    pub fn fold(self) -> u16 {
        fold(self.total).swap_bytes()
    }

    /// The value for a checksum field.
    #[inline]
    pub fn finish(self) -> u16 {
        !self.fold()
    }
}

#[inline]
fn fold(total: u64) -> u16 {
    let half = (total.wrapping_add(total.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}

#[inline]
fn sum_short(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let mut total = match *rest {
        [a] => u64::from(a),
        [a, b] => u64::from(u16::from_le_bytes([a, b])),
        [a, b, c] => u64::from(u32::from_le_bytes([a, b, c, 0])),
        _ => 0,
    };
    for word in words {
        total += u64::from(u32::from_le_bytes(*word));
    }
    total
}

/// Stays within 32 bits, so that the compiler sums four or more words at a time.
fn sum_long(bytes: &[u8]) -> u64 {
    let mut total = 0;
    for run in bytes.chunks(RUN) {
        let (words, rest) = run.as_chunks::<4>();
        // Whole words may wrap: the exact sum of their high halves recovers that of the low ones.
        let (mut whole, mut high) = (0u32, 0u32);
        for word in words {
            let word = u32::from_le_bytes(*word);
            whole = whole.wrapping_add(word);
            high = high.wrapping_add(word >> 16);
        }
        total += u64::from(whole.wrapping_sub(high << 16)) + u64::from(high) + sum_short(rest);
    }
    total
}
