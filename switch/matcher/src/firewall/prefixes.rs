//! A set of networks, made for a million of them and a look-up for every packet.
//!
//! It is cut into blocks by an address's first byte. A block holds its networks as sorted, disjoint
//! ranges, and an index that leaves one or two of them to compare. Before those stands a sieve, which
//! clears most addresses and is small enough for the processor's cache. Copies of a set share their
//! blocks, so a change rebuilds only the block that it touches.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::address::Address;

/// The prefix length of a block.
const BLOCK_LEN: u8 = 8;
/// A bucket has 2 to the power of this many cells: one for each bit of its byte in the sieve.
const CELL_BITS: u32 = 3;

/// Networks of both families. Those of IPv6 have no IPv4 address, not even `::/0`.
#[derive(Clone)]
pub struct PrefixSet {
    v4: [Option<Arc<Block<u32>>>; 256],
    v6: [Option<Arc<Block<u128>>>; 256],
}

impl PrefixSet {
    /// Whether `address` is in one of the networks.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.has(address.into())
    }

    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "IPv4 has the low half")]
    pub(crate) fn has(&self, address: Address) -> bool {
        if address.is_v4() {
            let bits = address.low as u32;
            let block = &self.v4[usize::from(bits.to_be_bytes()[0])];
            block.as_ref().is_some_and(|block| block.has(bits))
        } else {
            let bits = u128::from(address.high) << 64 | u128::from(address.low);
            let block = &self.v6[usize::from(bits.to_be_bytes()[0])];
            block.as_ref().is_some_and(|block| block.has(bits))
        }
    }

    /// Whether it has no address.
    pub fn is_empty(&self) -> bool {
        self.v4.iter().all(Option::is_none) && self.v6.iter().all(Option::is_none)
    }

    /// How many disjoint ranges its networks amount to.
    pub(super) fn ranges(&self) -> usize {
        let v4 = self.v4.iter().flatten().map(|block| block.ranges.len());
        let v6 = self.v6.iter().flatten().map(|block| block.ranges.len());
        v4.chain(v6).sum()
    }

    /// Catches up with a list to which the `changed` networks have been added, or from which they
    /// have been taken. `overlapping` gives the list's networks that overlap a given one.
    pub fn update<I: IntoIterator<Item = IpNet>>(
        &mut self,
        changed: impl IntoIterator<Item = IpNet>,
        mut overlapping: impl FnMut(IpNet) -> I,
    ) {
        for block in HashSet::<_>::from_iter(changed.into_iter().flat_map(blocks_of)) {
            let (mut v4, mut v6) = (Vec::new(), Vec::new());
            for net in overlapping(block) {
                match if net.contains(&block) { block } else { net } {
                    IpNet::V4(net) => v4.push([net.network(), net.broadcast()].map(u32::from)),
                    IpNet::V6(net) => v6.push([net.network(), net.broadcast()].map(u128::from)),
                }
            }
            match block.addr() {
                IpAddr::V4(start) => self.v4[usize::from(start.octets()[0])] = Block::new(v4),
                IpAddr::V6(start) => self.v6[usize::from(start.octets()[0])] = Block::new(v6),
            }
        }
    }
}

impl Default for PrefixSet {
    fn default() -> Self {
        Self {
            v4: [const { None }; 256],
            v6: [const { None }; 256],
        }
    }
}

impl FromIterator<IpNet> for PrefixSet {
    fn from_iter<I: IntoIterator<Item = IpNet>>(nets: I) -> Self {
        let mut by_block: HashMap<IpNet, Vec<IpNet>> = HashMap::new();
        for net in nets {
            blocks_of(net).for_each(|block| by_block.entry(block).or_default().push(net));
        }
        let mut set = Self::default();
        set.update(by_block.keys().copied(), |block| {
            by_block[&block].iter().copied()
        });
        set
    }
}

/// The blocks that `net` overlaps.
fn blocks_of(net: IpNet) -> impl Iterator<Item = IpNet> {
    let covering = IpNet::new_assert(net.addr(), net.prefix_len().min(BLOCK_LEN));
    covering.trunc().subnets(BLOCK_LEN).into_iter().flatten()
}

/// An address as a number.
trait Bits: Copy + Ord {
    /// As many of its first bits as the index goes by.
    fn leading(self) -> u64;
}

impl Bits for u32 {
    #[inline(always)]
    fn leading(self) -> u64 {
        self.into()
    }
}

impl Bits for u128 {
    #[inline(always)]
    fn leading(self) -> u64 {
        (self >> 64) as u64
    }
}

/// The addresses from `lowest` on are divided into cells of 2 to the power of `shift`, and the cells
/// into about as many buckets as there are ranges.
struct Block<T> {
    /// The first and the last address of each.
    ranges: Box<[[T; 2]]>,
    /// Which cells of each bucket a range touches.
    sieve: Box<[u8]>,
    /// For each bucket, and for one more, the number of ranges that end in an earlier one.
    index: Box<[u32]>,
    lowest: u64,
    shift: u32,
}

impl<T: Bits> Block<T> {
    fn new(mut ranges: Vec<[T; 2]>) -> Option<Arc<Self>> {
        ranges.sort_unstable();
        ranges.dedup_by(|[first, last], [_, end]| {
            let overlaps = first <= end;
            if overlaps {
                *end = (*last).max(*end);
            }
            overlaps
        });
        let lowest = ranges.first()?[0].leading();
        let span = ranges.last()?[1].leading() - lowest;
        let cell_len = (span / ranges.len() as u64) >> CELL_BITS;
        let shift = cell_len.checked_ilog2().unwrap_or(0);
        let (mut sieve, mut index) = (Vec::new(), Vec::new());
        for (earlier, range) in (0..).zip(&ranges) {
            let [first, last] = range.map(|address| (address.leading() - lowest) >> shift);
            let buckets = place_of(last).0 + 1;
            index.resize(buckets, earlier);
            sieve.resize(buckets, 0);
            for (bucket, bit) in (first..=last).map(place_of) {
                sieve[bucket] |= bit;
            }
        }
        index.push(u32::try_from(ranges.len()).ok()?);
        Some(Arc::new(Self {
            ranges: ranges.into(),
            sieve: sieve.into(),
            index: index.into(),
            lowest,
            shift,
        }))
    }

    #[inline(always)]
    fn has(&self, address: T) -> bool {
        let (bucket, bit) = place_of(address.leading().wrapping_sub(self.lowest) >> self.shift);
        if self.sieve.get(bucket).is_none_or(|cells| cells & bit == 0) {
            return false;
        }
        let (start, end) = (self.index[bucket] as usize, self.index[bucket + 1] as usize);
        let passed = self.ranges[start..end].partition_point(|&[_, last]| last < address);
        let next = self.ranges.get(start + passed);
        next.is_some_and(|&[first, last]| first <= address && address <= last)
    }
}

/// The bucket of a cell, and its bit in the sieve.
#[inline(always)]
fn place_of(cell: u64) -> (usize, u8) {
    ((cell >> CELL_BITS) as usize, 1 << (cell % (1 << CELL_BITS)))
}
