//! The entry of the receive and transmit rings. It is one word, so one load reads all of it.

use usnet_packet::{Checksum, Offload};

use crate::layout::PAGE_SIZE;

const OFFSET_SHIFT: u32 = 16;
const CHECKSUM_SHIFT: u32 = 28;
const MORE: u64 = 1 << 30;
const LEN_SHIFT: u32 = 32;
const SEGMENT_SHIFT: u32 = 48;

/// The most links that a switch can have, since a descriptor has six bits for the number.
pub const MAX_LINKS: usize = 64;

/// The bits that no page number and no length needs. On a channel that carries links they hold the
/// link's number, lowest bit first.
pub(crate) const LINK_BITS: u64 = 0b11 << 14 | 1 << 31 | 0b111 << 45;

/// The number `link` in the [`LINK_BITS`].
#[inline]
pub(crate) fn encode_link(link: u8) -> u64 {
    let link = u64::from(link);
    // Three copies that do not overlap, each with its part of the number in the right place.
    (link << 14 | link << 29 | link << 42) & LINK_BITS
}

/// The number in the [`LINK_BITS`] of `word`.
#[inline]
pub(crate) fn decode_link(word: u64) -> u8 {
    if word & LINK_BITS == 0 {
        return 0;
    }
    ((word >> 14 & 0b11 | word >> 29 & 0b100 | word >> 42 & 0b11_1000) & 0xff) as u8
}

/// A frame, or one page's part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptor {
    pub(crate) page: usize,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    /// Of the whole frame. Only the first descriptor's counts.
    pub(crate) offload: Offload,
    /// The frame continues in the next descriptor's page.
    pub(crate) more: bool,
}

impl Descriptor {
    #[inline]
    pub(crate) fn encode(self) -> u64 {
        let checksum: u64 = match self.offload.checksum {
            Checksum::Unverified => 0,
            Checksum::Verified => 1,
            Checksum::Pending => 2,
        };
        self.page as u64
            | (self.offset as u64) << OFFSET_SHIFT
            | checksum << CHECKSUM_SHIFT
            | if self.more { MORE } else { 0 }
            | (self.len as u64) << LEN_SHIFT
            | u64::from(self.offload.segment_size) << SEGMENT_SHIFT
    }

    #[inline]
    pub(crate) fn decode(word: u64) -> Self {
        let checksum = match (word >> CHECKSUM_SHIFT) & 3 {
            1 => Checksum::Verified,
            2 => Checksum::Pending,
            _ => Checksum::Unverified,
        };
        Self {
            page: (word & 0xffff) as usize,
            offset: ((word >> OFFSET_SHIFT) & 0xfff) as usize,
            len: ((word >> LEN_SHIFT) & 0xffff) as usize,
            offload: Offload {
                checksum,
                segment_size: (word >> SEGMENT_SHIFT) as u16,
            },
            more: word & MORE != 0,
        }
    }

    /// The position of the first byte in the pool.
    #[inline]
    pub(crate) fn start(self) -> usize {
        self.page * PAGE_SIZE + self.offset
    }

    /// Whether the bytes lie inside one page of a pool of `pages`.
    #[inline]
    pub(crate) fn lies_within(self, pages: usize) -> bool {
        self.page < pages && self.offset + self.len <= PAGE_SIZE
    }
}
