//! Finds the entries that rest on an interface, in the form in which the kernel takes them back.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::numbers::*;
use super::{Entry, EntryKind, Netlink, Place, number_at};
use crate::error::Context;
use crate::{Link, Result, Route};

impl Netlink {
    /// The IPv4 and IPv6 entries of one table, without what the kernel has learnt from traffic:
    /// path MTUs, and neighbours that it has asked for.
    pub fn entries(&mut self, kind: EntryKind) -> Result<Vec<Entry>> {
        let mut requests = vec![vec![0; kind.header_len()]];
        if kind == EntryKind::Neighbour {
            let mut proxies = requests[0].clone();
            proxies[neighbour::FLAGS] = neighbour::PROXY;
            requests.push(proxies);
        }
        let mut entries = Vec::new();
        for request in requests {
            let listed = self.list_raw(kind.message_type() + 2, &request);
            let listed = listed.doing(format_args!("list the kernel's {kind:?} table"))?;
            let listed = listed.into_iter();
            entries.extend(listed.map(|(header, rest)| Entry::new(kind, &header, rest)));
        }
        entries.retain(Entry::is_configured);
        entries.iter_mut().for_each(Entry::drop_reports);
        Ok(entries)
    }

    /// All that would be lost or stop working with `link`, in an order in which it can be added.
    /// The routes that the kernel derives from addresses are left out.
    pub fn entries_on(&mut self, link: &Link) -> Result<Vec<Entry>> {
        let is_here = |entry: &Entry| entry.links().contains(&link.index);
        let mut addresses = self.entries(EntryKind::Address)?;
        addresses.retain(is_here);
        // IPv6 lists the newest first.
        let first_v6 = addresses.partition_point(|address| !address.is_ipv6());
        addresses[first_v6..].reverse();
        let mut neighbours = self.entries(EntryKind::Neighbour)?;
        neighbours.retain(is_here);

        let all = self.entries(EntryKind::Nexthop)?;
        let (mut nexthops, mut groups): (Vec<_>, Vec<_>) = all.into_iter().partition(is_here);
        let ids = |nexthops: &[Entry]| HashSet::<u32>::from_iter(nexthops.iter().map(Entry::id));
        let members = ids(&nexthops);
        groups.retain(|group| group.members().any(|id| members.contains(&id)));
        nexthops.append(&mut groups);

        let routes = self.routes_on(link, &addresses, &ids(&nexthops))?;
        let mut tables = HashSet::<u32>::from_iter(routes.iter().filter_map(Entry::table));
        tables.retain(|table| !route::STANDARD_TABLES.contains(table));
        let mut rules = self.entries(EntryKind::Rule)?;
        rules.retain(|rule| {
            let mut ips = addresses.iter().filter_map(Entry::net);
            rule.interfaces().contains(&&*link.name)
                || rule.table().is_some_and(|table| tables.contains(&table))
                || (rule.sources()).is_some_and(|net| ips.any(|ip| net.contains(&ip.addr())))
        });
        Ok([addresses, neighbours, nexthops, routes, rules].concat())
    }

    fn routes_on(
        &mut self,
        link: &Link,
        addresses: &[Entry],
        nexthops: &HashSet<u32>,
    ) -> Result<Vec<Entry>> {
        let owner = |ip: IpAddr| {
            let mut addresses = addresses.iter();
            addresses.find(|address| address.net().is_some_and(|net| net.addr() == ip))
        };
        let (mut routes, mut seen) = (Vec::new(), HashSet::new());
        for mut route in self.entries(EntryKind::Route)? {
            let is_first = seen.insert(route.key());
            let mut source = route.attributes.ip(route::PREFERRED_SOURCE).and_then(owner);
            // An automatic address may not be back in time.
            if source.take_if(|address| address.is_automatic()).is_some() {
                route.attributes.remove(&[route::PREFERRED_SOURCE]);
            }
            let links = route.links();
            let is_by_nexthop = route.nexthop().is_some_and(|id| nexthops.contains(&id));
            if !(links.contains(&link.index) || is_by_nexthop || source.is_some())
                || route.is_derived()
            {
                continue;
            }
            let goes_whole = links.iter().all(|&index| index == link.index);
            route.place = match is_first {
                false => Place::Last,
                true if goes_whole && route.protocol() != Route::BY_KERNEL => Place::First,
                true => Place::Instead,
            };
            routes.push(route);
        }
        // A gateway must be reachable before a route can name it.
        routes.sort_by_key(|route| {
            let mut ways = [route::GATEWAY, route::VIA, route::HOPS, route::NEXTHOP].into_iter();
            ways.any(|kind| route.attributes.get(kind).is_some())
        });
        Ok(routes)
    }
}

impl Entry {
    fn is_configured(&self) -> bool {
        let is_ip = [libc::AF_INET, libc::AF_INET6].contains(&self.header[FAMILY].into());
        match self.kind {
            // A group has no family.
            EntryKind::Nexthop => true,
            EntryKind::Route => is_ip && self.flags(route::FLAGS) & route::CLONED == 0,
            EntryKind::Neighbour => {
                let state = [0, 1].map(|byte| self.header[neighbour::STATE + byte]);
                let is_fixed = u16::from_ne_bytes(state) & neighbour::FIXED != 0
                    && self.header[neighbour::TYPE] == neighbour::UNICAST;
                is_ip && (is_fixed || self.header[neighbour::FLAGS] & neighbour::PROXY != 0)
            }
            EntryKind::Address | EntryKind::Rule => is_ip,
        }
    }

    /// Whether this is a route that the kernel has made for an address, and nobody has changed.
    fn is_derived(&self) -> bool {
        let is_standard = (self.table()).is_some_and(|it| route::STANDARD_TABLES.contains(&it));
        let is_tuned = self.attributes.get(route::METRICS).is_some() && !self.expires();
        self.protocol() == Route::BY_KERNEL && is_standard && !is_tuned
    }

    /// Takes out what only reports its state, which the kernel would refuse or misread.
    fn drop_reports(&mut self) {
        match self.kind {
            EntryKind::Address => {}
            EntryKind::Neighbour => self.attributes.remove(&neighbour::STATISTICS),
            EntryKind::Nexthop => self.drop_nexthop_reports(),
            EntryKind::Route => self.drop_route_reports(),
            EntryKind::Rule => {
                self.keep_flags(route::FLAGS, rule::SETTINGS);
                // Priority 0 is not listed, and without one the kernel chooses.
                let priority = self.attributes.number(rule::PRIORITY).unwrap_or(0);
                self.attributes.set(rule::PRIORITY, priority.to_ne_bytes());
            }
        }
    }

    fn drop_nexthop_reports(&mut self) {
        self.header[nexthop::SCOPE] = 0;
        self.keep_flags(nexthop::FLAGS, ONLINK.into());
        self.attributes.remove(&[nexthop::OPERATION_FLAGS]);
        for (kind, reports) in [
            (nexthop::RESILIENCE, &nexthop::RESILIENCE_REPORTS[..]),
            (nexthop::ENCAPSULATION, &[]),
        ] {
            if self.attributes.get(kind).is_some() {
                let mut inner = self.attributes.nested(kind);
                inner.remove(reports);
                self.attributes.set_nested(kind, &inner);
            }
        }
    }

    fn drop_route_reports(&mut self) {
        self.keep_flags(route::FLAGS, ONLINK.into());
        let statistics = self.attributes.get(route::STATISTICS);
        if let Some(left @ 1..) = statistics.and_then(|it| number_at(it, route::TIME_LEFT)) {
            let seconds = left.cast_signed().max(0).cast_unsigned() / 100 + 1;
            self.attributes.set(route::EXPIRES, seconds.to_ne_bytes());
        }
        self.attributes.remove(&[route::STATISTICS]);
        if self.nexthop().is_some() {
            // These repeat the nexthop's, for programs that do not know of such objects.
            let repeated = [route::LINK, route::GATEWAY, route::VIA, route::HOPS];
            self.attributes.remove(&repeated);
            self.attributes.remove(&[route::REALM]);
            self.attributes.remove(&route::ENCAPSULATION);
            self.keep_flags(route::FLAGS, 0);
        }
        self.edit_hops(|hop| {
            hop[route::HOP_FLAGS] &= ONLINK;
            true
        });
    }

    fn flags(&self, at: usize) -> u32 {
        number_at(&self.header, at).unwrap_or(0)
    }

    fn keep_flags(&mut self, at: usize, mask: u32) {
        let kept = self.flags(at) & mask;
        self.header[at..at + 4].copy_from_slice(&kept.to_ne_bytes());
    }

    /// The sources that a rule is for, unless it is for all.
    fn sources(&self) -> Option<IpNet> {
        let first = self.attributes.ip(route::SOURCE)?;
        IpNet::new(first, self.header[route::SOURCE_LEN]).ok()
    }
}
