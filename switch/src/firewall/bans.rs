//! The list of bans. Its times are seconds since 1970, so that they outlive the daemon.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use usnet_matcher::PrefixSet;

pub(crate) const MAX_BANS: usize = 4_000_000;
/// From this many on, merging two sorted lists is quicker than inserting each.
const MANY: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Ban {
    pub(crate) until: Option<NonZeroU64>,
    /// Who asked for it.
    pub(crate) uid: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    /// It replaces an earlier ban of the same network.
    Ban(Ban, Vec<IpNet>),
    /// It lifts the bans of these networks, and of all within them.
    Unban(Vec<IpNet>),
}

impl Change {
    pub(crate) fn networks(&self) -> &[IpNet] {
        let (Self::Ban(_, networks) | Self::Unban(networks)) = self;
        networks
    }
}

#[derive(Default)]
pub(crate) struct Bans {
    list: BTreeMap<IpNet, Ban>,
    /// The same, as the matcher takes it.
    set: PrefixSet,
    /// No ban ends earlier.
    next_end: Option<NonZeroU64>,
}

impl Bans {
    /// The bans that a history of changes has led to.
    pub(super) fn after(changes: impl IntoIterator<Item = Change>) -> Self {
        let mut bans = Self::default();
        changes.into_iter().for_each(|change| bans.enter(&change));
        bans.set = bans.list.keys().copied().collect();
        bans
    }

    pub(crate) fn len(&self) -> usize {
        self.list.len()
    }

    pub(crate) fn set(&self) -> &PrefixSet {
        &self.set
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (IpNet, Ban)> {
        self.list.iter().map(|(&network, &ban)| (network, ban))
    }

    pub(crate) fn next_end(&self) -> Option<u64> {
        self.next_end.map(u64::from)
    }

    /// How many of `networks` are not listed yet.
    pub(crate) fn count_new(&self, networks: &[IpNet]) -> usize {
        let is_new = |network: &&IpNet| !self.list.contains_key(network);
        networks.iter().filter(is_new).count()
    }

    /// The narrowest ban that takes in more than `network`.
    pub(crate) fn wider_than(&self, network: IpNet) -> Option<IpNet> {
        wider(&self.list, network).next()
    }

    pub(crate) fn apply(&mut self, change: &Change) {
        self.enter(change);
        self.refresh(change.networks());
    }

    /// Lifts the bans whose time is up, and returns their networks.
    pub(crate) fn expire(&mut self, now: u64) -> Vec<IpNet> {
        if self.next_end().is_none_or(|end| now < end) {
            return Vec::new();
        }
        let is_over = |_: &IpNet, ban: &mut Ban| ban.until.is_some_and(|end| end.get() <= now);
        let ended = Vec::from_iter(self.list.extract_if(.., is_over).map(|(it, _)| it));
        self.next_end = self.list.values().filter_map(|ban| ban.until).min();
        self.refresh(&ended);
        ended
    }

    /// The fewest changes that lead from no bans to these.
    pub(super) fn as_changes(&self) -> Vec<Change> {
        let mut alike: BTreeMap<Ban, Vec<IpNet>> = BTreeMap::new();
        (self.iter()).for_each(|(network, ban)| alike.entry(ban).or_default().push(network));
        let changes = alike.into_iter().map(|(ban, all)| Change::Ban(ban, all));
        changes.collect()
    }

    fn enter(&mut self, change: &Change) {
        let networks = change.networks().iter().map(IpNet::trunc);
        match *change {
            Change::Ban(ban, _) => {
                let bans = networks.map(|network| (network, ban));
                match bans.len() {
                    ..MANY => self.list.extend(bans),
                    _ => self.list.append(&mut bans.collect()),
                }
                self.next_end = self.next_end.into_iter().chain(ban.until).min();
            }
            Change::Unban(_) => networks.for_each(|network| {
                (self.list.extract_if(within(network), |_, _| true)).for_each(drop);
            }),
        }
    }

    fn refresh(&mut self, changed: &[IpNet]) {
        let list = &self.list;
        self.set.update(changed.iter().copied(), |block| {
            let inside = list.range(within(block)).map(|(&network, _)| network);
            wider(list, block).chain(inside)
        });
    }
}

/// Networks sort by their first address and then by length, so those within one follow it.
fn within(network: IpNet) -> std::ops::RangeInclusive<IpNet> {
    network..=network.broadcast().into()
}

fn wider(list: &BTreeMap<IpNet, Ban>, network: IpNet) -> impl Iterator<Item = IpNet> {
    std::iter::successors(network.supernet(), IpNet::supernet).filter(|it| list.contains_key(it))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::firewall) fn nets(text: &str) -> Vec<IpNet> {
        text.split(' ').map(|net| net.parse().unwrap()).collect()
    }

    pub(in crate::firewall) fn ban(text: &str, until: u64) -> Change {
        let until = NonZeroU64::new(until);
        Change::Ban(Ban { until, uid: 0 }, nets(text))
    }

    fn bars(bans: &Bans, address: &str) -> bool {
        bans.set().contains(address.parse().unwrap())
    }

    #[test]
    fn an_unban_lifts_what_is_within_it_and_nothing_wider() {
        let all = "128.0.0.0/1 192.0.2.0/23 192.0.2.0/24 192.0.2.255/32 192.0.3.0/32 ::/0";
        let mut bans = Bans::after([ban(all, 0)]);
        bans.apply(&Change::Unban(nets("192.0.2.0/24")));
        let left = Vec::from_iter(bans.iter().map(|(network, _)| network));
        assert_eq!(left, nets("128.0.0.0/1 192.0.2.0/23 192.0.3.0/32 ::/0"));
        assert_eq!(bans.wider_than(nets("192.0.2.0/24")[0]), Some(left[1]));
        bans.apply(&Change::Unban(nets("192.0.0.0/16")));
        assert!(bars(&bans, "192.0.2.1"));
        bans.apply(&Change::Unban(nets("0.0.0.0/0")));
        assert!(!bars(&bans, "192.0.2.1") && bars(&bans, "2001:db8::1"));
    }

    #[test]
    fn each_ban_ends_at_the_time_that_it_was_last_given() {
        let mut bans = Bans::default();
        bans.apply(&ban("192.0.2.0/24 192.0.2.7/32 192.0.2.8/32", 10));
        bans.apply(&ban("192.0.2.7/32", 20));
        bans.apply(&ban("192.0.2.8/32", 0));
        assert_eq!(bans.expire(9), []);
        assert_eq!(bans.expire(10), nets("192.0.2.0/24"));
        assert!(!bars(&bans, "192.0.2.1") && bars(&bans, "192.0.2.7"));
        assert_eq!(bans.expire(99), nets("192.0.2.7/32"));
        assert!(bars(&bans, "192.0.2.8") && bans.next_end().is_none());
    }
}
