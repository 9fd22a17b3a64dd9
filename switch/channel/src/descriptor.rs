//! The entry of the receive and transmit rings. It is one word, so one load reads all of it.

use usnet_packet::{Checksum, Offload};

use crate::layout::PAGE_SIZE;

const OFFSET_SHIFT: u32 = 16;
const CHECKSUM_SHIFT: u32 = 28;
const MORE: u64 = 1 << 30;
const LEN_SHIFT: u32 = 32;
const SEGMENT_SHIFT: u32 = 48;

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
