//! What a link takes over from the interface that it stands in for, and keeps in place.

use std::collections::HashSet;
use std::time::Instant;

use usnet_tapdev::{Entry, EntryKind, Link, Netlink, Route};

use super::Error;
use super::backoff::Backoff;
use super::plan::MARK;
use super::record::{Record, Snapshot};
use super::snapshot::{Successors, add_all, is_default};
use crate::config::{self, LinkKind, Settings};

/// The `proto` of inherited addresses, by which the next daemon knows that this one inherited.
const INHERITED: u8 = 118;

pub(super) struct Heritage {
    pub(super) former: Snapshot,
    successors: Successors,
    /// False if the settings give addresses, which leaves only the rules to inherit.
    is_wanted: bool,
    repairs: Backoff,
    /// What could not be added at the last look, and has been logged.
    complaints: Vec<String>,
}

impl Heritage {
    /// That of the link at `position`, if a record has its former interface.
    pub(super) fn find(settings: &Settings, position: usize) -> Result<Option<Self>, Error> {
        let link = &settings.links[position];
        let Some(mut former) = former_interface(settings, link)? else {
            return Ok(None);
        };
        let mut successors = Successors::new();
        for other in &settings.links {
            let former = former_interface(settings, other)?;
            successors.extend(former.map(|former| (former.name, other.interface.clone())));
        }
        former.entries.retain(|entry| {
            let net = entry.net().filter(|&net| is_default(net));
            let is_replaced = |ip: &std::net::IpAddr| net.is_some_and(|net| net.contains(ip));
            entry.table() != Some(Route::MAIN_TABLE) || !link.gateways.iter().any(is_replaced)
        });
        if former.heard_router {
            // A network manager may have listened in the kernel's place, and now nobody would.
            former.sysctls.remove("ipv6/accept_ra");
            former.sysctls.remove("ipv6/addr_gen_mode");
        }
        Ok(Some(Self {
            former,
            successors,
            is_wanted: link.addresses.is_empty(),
            repairs: Backoff::new(Instant::now()),
            complaints: Vec::new(),
        }))
    }

    pub(super) fn has_ipv6(&self) -> bool {
        self.is_wanted && self.former.addresses().any(|net| net.addr().is_ipv6())
    }

    /// Gives a new interface the former one's settings, or takes from an earlier daemon's what is no
    /// longer wanted.
    pub(super) fn prepare(
        &self,
        netlink: &mut Netlink,
        link: &Link,
        is_new: bool,
    ) -> Result<(), Error> {
        if self.is_wanted {
            let written = is_new.then(|| self.former.sysctls.write(&link.name));
            if let Some(Err(error)) = written {
                log::warn!(
                    "{} lacks a setting of {}: {error}",
                    link.name,
                    self.former.name
                );
            }
            return Ok(());
        }
        let mut addresses = netlink.addresses()?.into_iter();
        if addresses.any(|it| it.link == link.index && it.protocol == INHERITED) {
            for entry in self.entries(netlink)?.iter().rev() {
                if entry.kind() != EntryKind::Rule {
                    netlink.delete_entry(entry)?;
                }
            }
        }
        Ok(())
    }

    /// Adds what is missing to the interface, which is up, and has the rules name it.
    pub(super) fn begin(&mut self, netlink: &mut Netlink, link: &Link) -> Result<(), Error> {
        let mut entries = self.missing(netlink, link)?;
        let is_rule = |entry: &&Entry| entry.kind() == EntryKind::Rule;
        let rules = self.entries(netlink)?;
        let former_rules = self.former.entries.iter().filter(is_rule);
        for (former, rule) in former_rules.zip(rules.iter().filter(is_rule)) {
            if former == rule {
                entries.extend(self.is_wanted.then(|| rule.clone()));
            } else {
                // An inverted rule would match all once its interface is gone, so it cannot stay.
                netlink.add_entry(&rule.clone().marked(MARK))?;
                netlink.delete_entry(former)?;
            }
        }
        self.add(netlink, link, &entries);
        let leases = self.former.entries.iter().filter(|it| it.expires());
        for lease in leases.filter(|it| self.is_wanted && it.kind() == EntryKind::Address) {
            log::warn!(
                "the {lease} was leased to {}, and nothing renews it: run the DHCP client on {}",
                self.former.name,
                link.name
            );
        }
        Ok(())
    }

    /// Puts back what has gone missing. If there was any, returns when to look again.
    pub(super) fn keep(
        &mut self,
        netlink: &mut Netlink,
        link: &Link,
        now: Instant,
    ) -> Result<Option<Instant>, Error> {
        let mut missing = self.missing(netlink, link)?;
        missing.retain(|entry| !entry.expires());
        let Some(first) = missing.first().map(Entry::to_string) else {
            return Ok(None);
        };
        if self.repairs.allows(now) {
            let is_expected = missing.iter().all(Entry::needs_carrier);
            let count = missing.len();
            // What the kernel refuses is tried again when something changes.
            if self.add(netlink, link, &missing) == count {
                return Ok(None);
            }
            if !is_expected {
                let name = &link.name;
                log::warn!(
                    "{name} was changed from outside; restored the {first} ({count} in all)"
                );
                self.repairs.record(now);
            }
        }
        Ok(Some(self.repairs.next()))
    }

    fn entries(&self, netlink: &mut Netlink) -> Result<Vec<Entry>, Error> {
        let entries = self.former.entries_for(&netlink.links()?, &self.successors);
        let entries = entries.into_iter().map(|entry| match entry.kind() {
            EntryKind::Address => entry.fixed().marked(INHERITED),
            _ => entry,
        });
        Ok(entries.collect())
    }

    /// The entries that the interface lacks and could have now, but for rules. One that somebody
    /// has replaced is not missing.
    fn missing(&self, netlink: &mut Netlink, link: &Link) -> Result<Vec<Entry>, Error> {
        if !self.is_wanted || !link.up {
            return Ok(Vec::new());
        }
        let present: HashSet<_> = netlink.entries_on(link)?.iter().map(Entry::key).collect();
        let mut entries = self.entries(netlink)?;
        entries.retain(|entry| {
            entry.kind() != EntryKind::Rule
                && (link.carrier || !entry.needs_carrier())
                && !present.contains(&entry.key())
        });
        Ok(entries)
    }

    /// Returns how many of `entries` the kernel has refused.
    fn add(&mut self, netlink: &mut Netlink, link: &Link, entries: &[Entry]) -> usize {
        let complaints = Vec::from_iter(add_all(netlink, entries).iter().map(Error::to_string));
        for complaint in complaints.iter().filter(|it| !self.complaints.contains(it)) {
            log::warn!(
                "{} lacks what {} had: {complaint}",
                link.name,
                self.former.name
            );
        }
        self.complaints = complaints;
        self.complaints.len()
    }
}

/// The record of the first of a link's cards that has one.
pub(super) fn record_of(settings: &Settings, link: &config::Link) -> Result<Option<Record>, Error> {
    let records = (link.nics().iter()).map(|nic| Record::load(&settings.state_dir, nic));
    records.filter_map(Result::transpose).next().transpose()
}

fn former_interface(settings: &Settings, link: &config::Link) -> Result<Option<Snapshot>, Error> {
    let (LinkKind::Vlan { id, .. }, Some(parent)) = (&link.kind, link.parent(&settings.links))
    else {
        return Ok(record_of(settings, link)?.and_then(|record| record.trunk().cloned()));
    };
    let record = record_of(settings, &settings.links[parent])?;
    let mut vlans = record.into_iter().flat_map(|record| record.vlans);
    let vlan = vlans.find(|vlan| vlan.definition.vlan() == Some(*id));
    Ok(vlan.map(|vlan| vlan.interface))
}
