//! Chooses device addresses. They are never virtual addresses, which a 39-bit IOMMU cannot take.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// Every region starts on a huge page, so that the IOMMU can use its large entries.
const ALIGNMENT: u64 = 2 << 20;

/// Below this nothing is mapped, so a null or truncated address faults.
const LOWEST: u64 = 4 << 30;

/// A first-fit allocator over the ranges that an IOMMU offers.
#[derive(Debug)]
pub(crate) struct IovaAllocator {
    ranges: Vec<RangeInclusive<u64>>,
    /// The length of each region in use, by its address.
    used: BTreeMap<u64, u64>,
}

impl IovaAllocator {
    pub(crate) fn new(ranges: Vec<RangeInclusive<u64>>) -> Self {
        Self {
            ranges,
            used: BTreeMap::new(),
        }
    }

    pub(crate) fn allocate(&mut self, len: u64) -> Option<u64> {
        let iova = self.ranges.iter().find_map(|range| self.gap(range, len))?;
        self.used.insert(iova, len);
        Some(iova)
    }

    pub(crate) fn free(&mut self, iova: u64) {
        self.used.remove(&iova);
    }

    pub(crate) fn bytes_in_use(&self) -> u64 {
        self.used.values().sum()
    }

    /// An unmapped gap follows each region, so that a DMA that overruns one cannot reach the next.
    fn gap(&self, range: &RangeInclusive<u64>, len: u64) -> Option<u64> {
        let align = |address: u64| address.checked_next_multiple_of(ALIGNMENT);
        let mut candidate = align(LOWEST.max(*range.start()))?;
        for (&start, &used) in self.used.range(range.clone()) {
            if candidate.checked_add(len)? < start {
                break;
            }
            candidate = align(start + used + 1)?;
        }
        (candidate.checked_add(len)? < *range.end()).then_some(candidate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_stay_apart_and_inside_the_ranges() {
        let ranges = vec![
            0..=0xFEDF_FFFF,
            0xFEF0_0000..=(5 << 30) - 1,
            (6 << 30) + 4096..=(8 << 30) - 1,
        ];
        let mut allocator = IovaAllocator::new(ranges.clone());
        let mut random = fastrand::Rng::with_seed(1);
        let mut live: Vec<(u64, u64)> = Vec::new();
        for _ in 0..10_000 {
            if live.len() == 40 {
                allocator.free(live.swap_remove(random.usize(..40)).0);
            }
            let len = random.u64(1..16_384) * 4096;
            let iova = allocator.allocate(len).unwrap();
            assert!(iova >= LOWEST && iova.is_multiple_of(ALIGNMENT));
            let inside = |r: &RangeInclusive<u64>| r.contains(&iova) && r.contains(&(iova + len));
            assert!(ranges.iter().any(inside));
            assert!(live.iter().all(|&(at, n)| at + n < iova || iova + len < at));
            live.push((iova, len));
        }
        assert_eq!(allocator.allocate(4 << 30), None);
        assert_eq!(allocator.allocate(u64::MAX), None);
    }

    #[test]
    fn a_region_needs_a_spare_byte_after_it() {
        const MIB: u64 = 1 << 20;
        const START: u64 = 4096 * MIB;
        let mut allocator = IovaAllocator::new(vec![0..=START + 8 * MIB]);
        assert_eq!(allocator.allocate(8 * MIB), None);
        assert_eq!(allocator.allocate(2 * MIB), Some(START));
        assert_eq!(allocator.allocate(MIB), Some(START + 4 * MIB));
        allocator.free(START);
        assert_eq!(allocator.allocate(4 * MIB), None);
        assert_eq!(allocator.allocate(4 * MIB - 1), Some(START));
    }
}
