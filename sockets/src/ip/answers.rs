//! The kernel's decisions, each kept for the class of packets that it holds for.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use usnet_channel::control::routing::{Decision, RouteAnswer, RouteQuery, Spread};

/// The most classes, and the most single destinations and flows.
const CAPACITY: usize = 16_384;
/// Where forgetting some would take more comparisons than this, all are forgotten.
const MAX_COMPARISONS: usize = 1 << 18;

/// A decision, and when to ask for it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Kept {
    pub(super) decision: Decision,
    pub(super) until: Duration,
}

/// What all packets of a class have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Sender {
    protocol: u8,
    traffic_class: u8,
    interface: u32,
    source: Option<IpAddr>,
}

impl Sender {
    fn of(query: &RouteQuery) -> Self {
        Self {
            protocol: query.protocol,
            traffic_class: query.traffic_class,
            interface: query.interface,
            source: query.source,
        }
    }
}

struct Entry {
    /// The last of the destinations.
    last: IpAddr,
    ports: [[u16; 2]; 2],
    kept: Kept,
    /// The class has several next hops, and this is only one of them.
    is_sample: bool,
}

impl Entry {
    fn covers(&self, query: &RouteQuery) -> bool {
        let mut ports = self.ports.iter().zip(query.ports);
        query.destination <= self.last
            && ports.all(|(&[first, last], port)| (first..=last).contains(&port))
    }
}

/// Ranges of destinations by their first, each with an entry for every range of ports.
#[derive(Default)]
struct Ranges {
    by_first: BTreeMap<(Sender, IpAddr), Vec<Entry>>,
    len: usize,
}

impl Ranges {
    #[inline]
    fn get(&self, query: &RouteQuery) -> Option<&Entry> {
        let key = (Sender::of(query), query.destination);
        let ((sender, _), entries) = self.by_first.range(..=key).next_back()?;
        (entries.iter()).find(|entry| *sender == key.0 && entry.covers(query))
    }

    fn insert(&mut self, query: &RouteQuery, first: IpAddr, new: Entry) {
        if self.len >= CAPACITY {
            *self = Self::default();
        }
        // What is left of finer classes would hide this one.
        let sender = Sender::of(query);
        let inside = (self.by_first).range((sender, first)..=(sender, new.last.max(first)));
        let inside = inside.map(|(&key, _)| key).filter(|key| key.1 != first);
        for key in Vec::from_iter(inside) {
            self.len -= self.by_first.remove(&key).map_or(0, |it| it.len());
        }
        let entries = self.by_first.entry((sender, first)).or_default();
        self.len -= entries.len();
        entries.retain(|old| old.last == new.last && !old.covers(query));
        entries.push(new);
        self.len += entries.len();
    }

    fn forget(&mut self, is_outdated: impl Fn(IpAddr, IpAddr) -> bool) {
        self.by_first.retain(|&(_, first), entries| {
            let goes = entries.iter().any(|entry| is_outdated(first, entry.last));
            self.len -= if goes { entries.len() } else { 0 };
            !goes
        });
    }
}

/// A flood fills only the part for single destinations or flows, if any, and leaves the classes be.
#[derive(Default)]
pub(super) struct Answers {
    classes: Ranges,
    addresses: Ranges,
    flows: HashMap<RouteQuery, Kept>,
}

impl Answers {
    #[inline]
    pub(super) fn get(&self, query: &RouteQuery) -> Option<Kept> {
        let whole = || self.classes.get(query).filter(|entry| !entry.is_sample);
        let entry = self.addresses.get(query).or_else(whole);
        (entry.map(|entry| entry.kept)).or_else(|| self.flows.get(query).copied())
    }

    /// The decision for another packet that takes the same route, which has several next hops.
    pub(super) fn sample(&self, query: &RouteQuery) -> Option<Kept> {
        Some(self.classes.get(query)?.kept)
    }

    pub(super) fn insert(&mut self, query: &RouteQuery, answer: RouteAnswer, until: Duration) {
        let RouteAnswer {
            decision, class, ..
        } = answer;
        let (kept, [first, last]) = (Kept { decision, until }, class.destinations);
        let entry = |last, is_sample| Entry {
            last,
            ports: class.ports,
            kept,
            is_sample,
        };
        let destination = query.destination;
        if class.spread == Spread::ByAddress {
            (self.addresses).insert(query, destination, entry(destination, false));
        } else if self.addresses.get(query).is_some() {
            (self.addresses).forget(|address, _| address == destination);
        }
        if !matches!(class.spread, Spread::None | Spread::ByAddress) {
            if self.flows.len() >= CAPACITY {
                self.flows.clear();
            }
            self.flows.insert(*query, kept);
        }
        if class.spread == Spread::None || first != last {
            (self.classes).insert(query, first, entry(last, class.spread != Spread::None));
        } else if self.classes.get(query).is_some() && class.spread != Spread::ByAddress {
            (self.classes).forget(|first, last| (first..=last).contains(&destination));
        }
    }

    /// Forgets every class that reaches into one of `prefixes`.
    pub(super) fn forget(&mut self, prefixes: &[IpNet]) {
        let len = self.classes.len + self.addresses.len + self.flows.len();
        if len * prefixes.len() > MAX_COMPARISONS {
            return *self = Self::default();
        }
        let is_outdated = |first, last| {
            let mut prefixes = prefixes.iter();
            prefixes.any(|prefix| first <= prefix.broadcast() && prefix.network() <= last)
        };
        self.classes.forget(is_outdated);
        self.addresses.forget(is_outdated);
        (self.flows).retain(|query, _| !is_outdated(query.destination, query.destination));
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use usnet_channel::control::routing::Class;

    use super::*;

    const ANY_PORT: [[u16; 2]; 2] = [[0, u16::MAX]; 2];

    fn host(number: u32) -> IpAddr {
        Ipv4Addr::from_bits(number).into()
    }

    fn to(number: u32, port: u16) -> RouteQuery {
        let mut query = RouteQuery::new(host(number), 6);
        query.ports = [1, port];
        query
    }

    fn answer(mark: i32, range: [u32; 2], ports: [[u16; 2]; 2], spread: Spread) -> RouteAnswer {
        RouteAnswer::new(
            Decision::Refused(mark),
            Class::new(range.map(host), ports, spread),
        )
    }

    fn mark(kept: Option<Kept>) -> Option<i32> {
        match kept?.decision {
            Decision::Refused(mark) => Some(mark),
            _ => None,
        }
    }

    #[test]
    fn an_answer_holds_for_its_class_and_no_further() {
        let mut answers = Answers::default();
        let mut insert = |query, answer| answers.insert(&query, answer, Duration::MAX);
        insert(to(150, 80), answer(9, [140, 159], ANY_PORT, Spread::None));
        insert(
            to(150, 80),
            answer(1, [100, 199], [[0, 9], [80, 89]], Spread::None),
        );
        insert(
            to(150, 90),
            answer(2, [100, 199], [[0, 9], [90, 99]], Spread::None),
        );
        insert(
            to(120, 80),
            answer(3, [120, 120], ANY_PORT, Spread::ByAddress),
        );
        insert(to(250, 80), answer(4, [200, 299], ANY_PORT, Spread::ByFlow));
        let mut from_elsewhere = to(150, 80);
        from_elsewhere.source = Some(host(1));
        for (query, expected) in [
            (to(99, 80), None),
            (to(100, 80), Some(1)),
            (to(199, 89), Some(1)),
            (to(150, 99), Some(2)),
            (to(150, 79), None),
            (to(120, 80), Some(3)),
            (to(121, 80), Some(1)),
            (to(250, 80), Some(4)),
            (to(250, 81), None),
            (from_elsewhere, None),
        ] {
            assert_eq!(mark(answers.get(&query)), expected, "{query:?}");
        }
        assert_eq!(mark(answers.sample(&to(299, 1))), Some(4));
        answers.forget(&[host(199).into()]);
        assert_eq!(mark(answers.get(&to(100, 80))), None);
        assert_eq!(mark(answers.get(&to(250, 80))), Some(4));
    }

    #[test]
    fn a_flood_stays_bounded_and_leaves_the_classes() {
        let mut answers = Answers::default();
        answers.insert(
            &to(5, 1),
            answer(1, [0, 9], ANY_PORT, Spread::None),
            Duration::MAX,
        );
        for number in 10..40_000 {
            let spread = [Spread::ByAddress, Spread::ByFlow][number as usize % 2];
            let answer = answer(2, [10, u32::MAX], ANY_PORT, spread);
            answers.insert(&to(number, 1), answer, Duration::MAX);
        }
        assert!(answers.addresses.by_first.len() <= CAPACITY && answers.flows.len() <= CAPACITY);
        assert_eq!(mark(answers.get(&to(0, 1))), Some(1));
    }
}
