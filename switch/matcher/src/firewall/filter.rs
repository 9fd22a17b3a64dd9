//! The operator's filters, and which of them a packet meets.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use super::PrefixSet;
use super::rates::Limit;
use crate::address::Address;
use crate::keyed::Keyed;

/// Who may reach some ports, and how often. A packet must pass every filter on its port.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Filter {
    /// Local ports, each range with its protocol. With none, it is for every port and protocol.
    pub ports: Vec<(u8, RangeInclusive<u16>)>,
    /// The only peers that pass, if given.
    pub allow: Option<PrefixSet>,
    /// Peers that do not pass, whatever `allow` says.
    pub deny: PrefixSet,
    /// The TCP connections and UDP exchanges that each IPv4 address, and each IPv6 /64, may begin
    /// in a second, or at once.
    pub new_per_second: Option<NonZeroU32>,
}

impl Filter {
    pub(super) fn admits(&self, peer: Address) -> bool {
        !self.deny.has(peer) && self.allow.as_ref().is_none_or(|allow| allow.has(peer))
    }

    fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u32>> {
        let ports = self.ports.iter();
        ports.map(|(protocol, it)| place(*protocol, *it.start())..=place(*protocol, *it.end()))
    }

    /// The same for a filter with the same ports and rate, so that a reload forgives no debt.
    fn limit(&self) -> Option<Limit> {
        let name = self.ranges().fold(0, |name, range| {
            let range = u64::from(*range.start()) << 32 | u64::from(*range.end());
            name ^ Keyed::PUBLIC.hash(Address::BROADCAST, range)
        });
        Some(Limit::new(name, self.new_per_second?))
    }
}

/// Puts the ports of all protocols in one order.
#[inline]
fn place(protocol: u8, port: u16) -> u32 {
    u32::from(protocol) << 16 | u32::from(port)
}

/// All filters, by port.
#[derive(Default)]
pub(super) struct Filters {
    filters: Vec<Filter>,
    /// In order. Each lasts until the next starts.
    stretches: Vec<Stretch>,
}

/// Ports that have the same filters.
pub(super) struct Stretch {
    start: u32,
    filters: Vec<usize>,
    pub(super) limits: Vec<Limit>,
}

impl Filters {
    pub(super) fn new(filters: Vec<Filter>) -> Self {
        let ranges = filters.iter().flat_map(Filter::ranges);
        let mut starts = Vec::from_iter(ranges.flat_map(|it| [*it.start(), *it.end() + 1]));
        starts.extend((!filters.is_empty()).then_some(0));
        starts.sort_unstable();
        starts.dedup();
        let mut stretches = Vec::from_iter(starts.iter().map(|&start| Stretch {
            start,
            filters: Vec::new(),
            limits: Vec::new(),
        }));
        for (number, filter) in filters.iter().enumerate() {
            let everything = filter.ports.is_empty().then_some(0..=u32::MAX);
            let limit = filter.limit();
            for range in filter.ranges().chain(everything) {
                let first = starts.partition_point(|start| start < range.start());
                let count = starts[first..].partition_point(|start| start <= range.end());
                for stretch in &mut stretches[first..first + count] {
                    if stretch.filters.last() != Some(&number) {
                        stretch.filters.push(number);
                    }
                    // Two filters with one limit share its account, and must not both charge it.
                    let limit = limit.filter(|limit| !stretch.limits.contains(limit));
                    stretch.limits.extend(limit);
                }
            }
        }
        Self { filters, stretches }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.filters.is_empty()
    }

    #[inline]
    pub(super) fn on(&self, protocol: u8, port: u16) -> Option<&Stretch> {
        let place = place(protocol, port);
        let begun = self.stretches.partition_point(|it| it.start <= place);
        self.stretches[..begun].last()
    }

    /// Those of `stretch` whose lists keep `peer` out.
    pub(super) fn against<'a>(
        &'a self,
        stretch: &'a Stretch,
        peer: Address,
    ) -> impl Iterator<Item = &'a Filter> {
        let filters = stretch.filters.iter().map(|&number| &self.filters[number]);
        filters.filter(move |filter| !filter.admits(peer))
    }
}
