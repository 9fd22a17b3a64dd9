//! One interface's configuration, without what the kernel will derive or learn again by itself.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use usnet_tapdev::{Entry, EntryKind, Link, Mac, Netlink};

use super::Error;
use super::plan::MARK;
use super::sysctls::Sysctls;

/// How long a card may take to find its link. Some optics need 8 s.
const CARRIER_TIME: Duration = Duration::from_secs(15);
/// How many entries a summary names.
const SUMMARY_LEN: usize = 12;

/// The interfaces that stand in for former ones, both by name.
pub(crate) type Successors = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) name: String,
    /// None for a bond's port, which has the bond's.
    pub(super) mac: Option<Mac>,
    pub(super) mtu: u32,
    pub(super) up: bool,
    pub(super) sysctls: Sysctls,
    pub(super) entries: Vec<Entry>,
    /// The interfaces that `entries` know by an index.
    pub(super) names: BTreeMap<u32, String>,
    /// Also true of a default route from a router advertisement, which is not among `entries`.
    pub(crate) had_default_route: bool,
    /// Whether it had routes from router advertisements.
    pub(super) heard_router: bool,
}

impl Snapshot {
    pub(crate) fn take(netlink: &mut Netlink, link: &Link) -> Result<Self, Error> {
        let mut entries = netlink.entries_on(link)?;
        let routes = || entries.iter().filter(|it| it.kind() == EntryKind::Route);
        let had_default_route = routes().filter_map(Entry::net).any(is_default);
        let heard_router = routes().any(Entry::is_automatic);
        entries.retain(|entry| !entry.is_automatic());
        let indexes = Vec::from_iter(entries.iter().flat_map(Entry::links));
        let mut others = netlink.links()?;
        others.retain(|other| indexes.contains(&other.index));
        Ok(Self {
            name: link.name.clone(),
            mac: link.mac,
            mtu: link.mtu,
            up: link.up,
            sysctls: Sysctls::read(&link.name),
            entries,
            names: others.into_iter().map(|it| (it.index, it.name)).collect(),
            had_default_route,
            heard_router,
        })
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpNet> {
        let addresses = self.entries.iter();
        (addresses.filter(|it| it.kind() == EntryKind::Address)).filter_map(Entry::net)
    }

    /// The entries, for today's interfaces. Those by another one that is down or gone are left out.
    pub(super) fn entries_for(&self, links: &[Link], successors: &Successors) -> Vec<Entry> {
        let name = |former: &str| successors.get(former).map_or(former, |it| it).to_owned();
        let index = |former| {
            let former = self.names.get(&former)?;
            let link = links.iter().find(|link| link.name == name(former))?;
            (link.up || *former == self.name).then_some(link.index)
        };
        let entries = self.entries.iter();
        entries.filter_map(|it| it.moved(index, name)).collect()
    }

    /// Puts back on `link` as much as it can, and returns the first failure.
    pub(super) fn restore(&self, netlink: &mut Netlink, link: &Link) -> Result<(), Error> {
        let successors = [(self.name.clone(), link.name.clone())].into();
        let settings = self.restore_settings(netlink, link);
        settings.and(restore_entries(netlink, &[self], &successors))
    }

    /// Puts back all but the entries, and returns the first failure.
    pub(super) fn restore_settings(&self, netlink: &mut Netlink, link: &Link) -> Result<(), Error> {
        let mut results = Vec::new();
        if let Some(mac) = self.mac.filter(|&mac| link.mac != Some(mac)) {
            results.push(netlink.set_mac(link.index, mac));
        }
        results.push(netlink.set_mtu(link.index, self.mtu));
        let sysctls = self.sysctls.write(&link.name);
        results.push(netlink.set_up(link.index, self.up));
        results.into_iter().collect::<Result<(), _>>()?;
        sysctls
    }
}

/// Puts back as many of the entries of `snapshots` as it can, and returns the first failure. They go
/// together, since a route of one may need an address of another.
pub(super) fn restore_entries(
    netlink: &mut Netlink,
    snapshots: &[&Snapshot],
    successors: &Successors,
) -> Result<(), Error> {
    let links = netlink.links()?;
    // A daemon has left these copies for an interface of its own.
    let is_gone = |name: &&str| links.iter().all(|link| link.name != *name);
    for rule in netlink.entries(EntryKind::Rule)? {
        if rule.protocol() == MARK && rule.interfaces().iter().any(is_gone) {
            netlink.delete_entry(&rule)?;
        }
    }
    let mut entries = Vec::new();
    for snapshot in snapshots {
        if snapshot.entries.iter().any(Entry::needs_carrier) {
            let name = &snapshot.name;
            await_carrier(netlink, successors.get(name).unwrap_or(name))?;
        }
        entries.extend(snapshot.entries_for(&links, successors));
    }
    let failures = add_all(netlink, &entries);
    failures.into_iter().next().map_or(Ok(()), Err)
}

pub(super) fn is_default(destination: IpNet) -> bool {
    destination.prefix_len() == 0
}

/// Adds as many entries as it can, and returns what went wrong with the others.
pub(super) fn add_all(netlink: &mut Netlink, entries: &[Entry]) -> Vec<Error> {
    // One may need a later one, as a nexthop needs the route to its gateway. All are then added
    // again, since a group has made do without that nexthop.
    let mut refused = entries.len();
    loop {
        let results = entries.iter().map(|entry| netlink.add_entry(entry));
        let failures = Vec::from_iter(results.filter_map(Result::err).map(Error::from));
        if failures.is_empty() || failures.len() >= refused {
            return failures;
        }
        refused = failures.len();
    }
}

fn await_carrier(netlink: &mut Netlink, interface: &str) -> Result<(), Error> {
    let deadline = Instant::now() + CARRIER_TIME;
    while netlink.find_link(interface)?.is_some_and(|it| !it.carrier) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, MTU {}", self.name, self.mtu)?;
        for entry in self.entries.iter().take(SUMMARY_LEN) {
            write!(f, ", {entry}")?;
        }
        match self.entries.len().saturating_sub(SUMMARY_LEN) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}
