//! A keyed hash that costs one or two multiplications.
//!
//! Both operands of each multiplication are masked with secrets and no table's hash is shown, so a
//! peer cannot choose keys that collide. SipHash would take longer than the rest of the matcher.

use std::hash::{BuildHasher, Hasher};

use crate::address::Address;

#[derive(Clone, Copy)]
pub(crate) struct Keyed([u64; 4]);

impl Keyed {
    /// The fractional parts of the square roots of 3, 5, 7 and 11.
    pub(crate) const PUBLIC: Self = Self([
        0xbb67_ae85_84ca_a73b,
        0x3c6e_f372_fe94_f82b,
        0xa54f_f53a_5f1d_36f1,
        0x510e_527f_ade6_82d1,
    ]);

    pub(crate) fn new(secret: [u64; 4]) -> Self {
        Self(std::array::from_fn(|i| secret[i] ^ Self::PUBLIC.0[i]))
    }

    /// A key for one `purpose`, whose hashes may be shown without giving away another's.
    pub(crate) fn derive(&self, purpose: u64) -> Self {
        Self([0, 1, 2, 3].map(|word| self.hash(Address::BROADCAST, purpose << 2 | word)))
    }

    #[inline]
    pub(crate) fn hash(&self, address: Address, rest: u64) -> u64 {
        let [a, b, c, d] = self.0;
        let inner = multiply(address.low ^ a, address.high ^ b);
        multiply(inner ^ c, rest ^ d)
    }
}

/// The two halves of the full product, folded together.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "halves are taken apart")]
fn multiply(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    (product >> 64) as u64 ^ product as u64
}

/// Hashes the addresses that are the keys of a `HashMap`.
pub(crate) struct KeyedHasher {
    state: u64,
    factor: u64,
}

impl BuildHasher for Keyed {
    type Hasher = KeyedHasher;

    #[inline]
    fn build_hasher(&self) -> KeyedHasher {
        let [state, factor, ..] = self.0;
        KeyedHasher { state, factor }
    }
}

impl Hasher for KeyedHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u128(byte.into()));
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "halves are taken apart")]
    fn write_u128(&mut self, words: u128) {
        self.state = multiply(
            self.state ^ words as u64,
            self.factor ^ (words >> 64) as u64,
        );
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.state
    }
}
