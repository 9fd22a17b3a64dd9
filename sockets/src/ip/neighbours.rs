//! The neighbour cache, whether the kernel is asked or the link. Each neighbour has its own timer.
//!
//! The times are Linux's. An unknown neighbour gets three seconds to answer, and a known one that is
//! due for a check gets eight, during which its address stays in use. A failure concerns only those
//! who were waiting: the next packet asks afresh.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use usnet_channel::control::routing::Neighbour;
use usnet_packet::ethernet::Mac;

/// The most neighbours held. Linux's default limit is 1,024.
const CAPACITY: usize = 4096;
/// RFC 4861, section 10: `REACHABLE_TIME`, `RETRANS_TIMER` and `MAX_MULTICAST_SOLICIT`.
const REACHABLE_TIME: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PROBES: u8 = 3;
/// `DELAY_FIRST_PROBE_TIME` and `MAX_UNICAST_SOLICIT` together. We ask during the delay too, since
/// the switch passes on the announcements of only those neighbours that a service asks about.
const MAX_CHECKS: u8 = 5 + 3;

/// What is known of a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lookup {
    /// Its address, which may be used without asking again until the given time.
    Found(Mac, Duration),
    /// The same, while it is being asked whether that address still holds.
    Doubted(Mac, Duration),
    /// It is being asked.
    Pending,
}

/// What a timer asks of the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Due {
    Probe(Neighbour),
    GaveUp(Neighbour),
}

#[derive(Clone, Copy)]
struct Entry {
    mac: Option<Mac>,
    /// Probes sent since the last answer, while it is being asked.
    probes: Option<u8>,
    /// When the next probe is due, or else when the answer goes stale.
    until: Duration,
    /// When it was last given up on, or zero.
    failed_at: Duration,
}

#[derive(Default)]
pub(crate) struct Neighbours {
    entries: HashMap<Neighbour, Entry>,
    /// Neighbours whose first probe is yet to be sent.
    fresh: VecDeque<Neighbour>,
    /// Later probes, in order of time because the interval is constant.
    timers: VecDeque<(Duration, Neighbour)>,
}

impl Neighbours {
    /// Looks a neighbour up, and starts asking if it is unknown or stale. A stale address stays in use meanwhile.
    pub(crate) fn lookup(&mut self, now: Duration, neighbour: Neighbour) -> Lookup {
        let entry = self.entry(neighbour);
        let stale = entry.probes.is_none() && entry.until <= now;
        if stale {
            entry.probes = Some(0);
            entry.until = now;
        }
        let found = match (entry.mac, entry.probes) {
            (Some(mac), None) => Lookup::Found(mac, entry.until),
            (Some(mac), Some(_)) => Lookup::Doubted(mac, entry.until),
            (None, _) => Lookup::Pending,
        };
        if stale && self.fresh.len() < CAPACITY {
            self.fresh.push_back(neighbour);
        } else if stale {
            self.entries.remove(&neighbour);
        }
        found
    }

    /// The address that a neighbour last gave, however stale.
    pub(crate) fn last_known(&self, neighbour: Neighbour) -> Option<Mac> {
        self.entries.get(&neighbour)?.mac
    }

    /// Whether a neighbour is unknown, and has been given up on after `since`.
    pub(crate) fn has_failed_since(&self, neighbour: Neighbour, since: Duration) -> bool {
        (self.entries.get(&neighbour)).is_some_and(|it| it.mac.is_none() && it.failed_at > since)
    }

    /// Ends a check, because a connection through the neighbour makes progress (RFC 4861, section 7.3.1).
    pub(crate) fn confirm(&mut self, now: Duration, neighbour: Neighbour) {
        if let Some(mac) = self.entries.get(&neighbour).and_then(|entry| entry.mac) {
            self.learn(now, neighbour, mac, false);
        }
    }

    /// Records an answer, for an unknown neighbour only if `create`. Returns whether its address changed.
    pub(crate) fn learn(
        &mut self,
        now: Duration,
        neighbour: Neighbour,
        mac: Mac,
        create: bool,
    ) -> bool {
        if !create && !self.entries.contains_key(&neighbour) {
            return false;
        }
        let entry = self.entry(neighbour);
        entry.probes = None;
        entry.until = now + REACHABLE_TIME;
        entry.mac.replace(mac) != Some(mac)
    }

    /// Records an address that has yet to be checked. Returns whether it is a change.
    pub(crate) fn suggest(&mut self, neighbour: Neighbour, mac: Mac) -> bool {
        (self.entries.get_mut(&neighbour)).is_some_and(|it| it.mac.replace(mac) != Some(mac))
    }

    /// Makes a known neighbour unknown. Returns whether it was known.
    pub(crate) fn forget(&mut self, neighbour: Neighbour) -> bool {
        self.last_known(neighbour).is_some() && self.entries.remove(&neighbour).is_some()
    }

    /// Whether a neighbour is unknown, and being asked.
    fn is_sought(&self, neighbour: Neighbour) -> bool {
        (self.entries.get(&neighbour)).is_some_and(|it| it.mac.is_none() && it.probes.is_some())
    }

    /// Whether that may hold for any. Of a long list, it is assumed.
    pub(crate) fn has_sought(&self) -> bool {
        let mut asked = self.timers.iter().map(|&(_, neighbour)| neighbour);
        asked.len() > 16 || asked.any(|neighbour| self.is_sought(neighbour))
    }

    /// Makes every neighbour due for a new probe on its next use, as after a change of link.
    pub(crate) fn doubt_all(&mut self) {
        self.fresh.clear();
        self.timers.clear();
        for entry in self.entries.values_mut() {
            entry.probes = None;
            entry.until = Duration::ZERO;
        }
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        if self.fresh.is_empty() {
            self.timers.front().map(|&(at, _)| at)
        } else {
            Some(Duration::ZERO)
        }
    }

    pub(crate) fn next_due(&mut self, now: Duration) -> Option<Due> {
        while self.deadline()? <= now {
            let neighbour = match self.fresh.pop_front() {
                Some(neighbour) => neighbour,
                None => self.timers.pop_front()?.1,
            };
            let Some(entry) = self.entries.get_mut(&neighbour) else {
                continue;
            };
            let Some(probes) = entry.probes.filter(|_| entry.until <= now) else {
                continue;
            };
            if probes == entry.mac.map_or(MAX_PROBES, |_| MAX_CHECKS) {
                entry.mac = None;
                entry.probes = None;
                entry.failed_at = now;
                return Some(Due::GaveUp(neighbour));
            }
            entry.until = now + PROBE_INTERVAL;
            entry.probes = Some(probes + 1);
            self.timers.push_back((entry.until, neighbour));
            return Some(Due::Probe(neighbour));
        }
        None
    }

    fn entry(&mut self, neighbour: Neighbour) -> &mut Entry {
        if self.entries.len() >= CAPACITY && !self.entries.contains_key(&neighbour) {
            self.evict_half();
        }
        self.entries.entry(neighbour).or_insert(Entry {
            mac: None,
            probes: None,
            until: Duration::ZERO,
            failed_at: Duration::ZERO,
        })
    }

    /// Silent neighbours go first, so that a scan of the subnet cannot push out the router.
    fn evict_half(&mut self) {
        let mut ranked: Vec<_> = (self.entries.iter())
            .map(|(&neighbour, entry)| (entry.mac.is_some(), entry.until, neighbour))
            .collect();
        ranked.select_nth_unstable(CAPACITY / 2);
        for (_, _, neighbour) in &ranked[..CAPACITY / 2] {
            self.entries.remove(neighbour);
        }
        let entries = &self.entries;
        self.fresh
            .retain(|neighbour| entries.contains_key(neighbour));
        self.timers
            .retain(|(_, neighbour)| entries.contains_key(neighbour));
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    const MAC: Mac = [2, 0, 0, 0, 0, 1];

    fn host(number: u128) -> Neighbour {
        let address = Ipv6Addr::from_bits((0x2001_0db8 << 96) + number).into();
        Neighbour { link: 0, address }
    }

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn a_silent_neighbour_is_asked_three_times_and_holds_up_no_other() {
        let mut cache = Neighbours::default();
        for number in [1, 2] {
            assert_eq!(cache.lookup(seconds(0), host(number)), Lookup::Pending);
            assert_eq!(cache.next_due(seconds(0)), Some(Due::Probe(host(number))));
        }
        assert!(cache.learn(seconds(0), host(2), MAC, false));
        for time in [1, 2] {
            assert_eq!(cache.next_due(seconds(time)), Some(Due::Probe(host(1))));
            assert_eq!(cache.next_due(seconds(time)), None);
        }
        assert_eq!(cache.next_due(seconds(3)), Some(Due::GaveUp(host(1))));
        assert_eq!(cache.lookup(seconds(3), host(1)), Lookup::Pending);
        assert_eq!(cache.next_due(seconds(3)), Some(Due::Probe(host(1))));
        assert!(cache.has_failed_since(host(1), seconds(0)));
        assert!(!cache.has_failed_since(host(1), seconds(3)));
    }

    #[test]
    fn a_stale_address_is_used_for_the_eight_seconds_of_its_check() {
        let mut cache = Neighbours::default();
        cache.learn(seconds(0), host(1), MAC, true);
        assert_eq!(cache.deadline(), None);
        for time in (31..39).map(seconds) {
            let found = cache.lookup(time, host(1));
            assert!(matches!(found, Lookup::Doubted(MAC, _)));
            assert_eq!(cache.next_due(time), Some(Due::Probe(host(1))));
        }
        assert_eq!(cache.next_due(seconds(39)), Some(Due::GaveUp(host(1))));
    }

    #[test]
    fn a_scan_stays_bounded_and_keeps_the_router() {
        let mut cache = Neighbours::default();
        cache.learn(seconds(0), host(0), MAC, true);
        for number in 1..50_000 {
            cache.lookup(seconds(1), host(number));
            cache.next_due(seconds(1));
        }
        assert!(cache.entries.len() <= CAPACITY && cache.timers.len() <= CAPACITY);
        let found = cache.lookup(seconds(1), host(0));
        assert!(matches!(found, Lookup::Found(MAC, _)));
    }
}
