//! Finds all that rests on a card's interface, and what of that usnetd cannot carry over.

use std::fmt;

use usnet_tapdev::{EntryKind, Link, LinkDetails, Mac, Netlink, Route};
use usnet_vfio::PciAddress;

use super::{Bond, Error, Record, Snapshot, Vlan, mode_of};

/// With more entries than this on one interface, a routing daemon is at work.
const MAX_ENTRIES: usize = 10_000;
/// The marks of routes that no routing daemon has made: the kernel's, `boot`, `static` and `dhcp`.
const WRITTEN: [u8; 4] = [Route::BY_KERNEL, 3, Route::BY_ADMINISTRATOR, 16];

/// How bad a [`Loss`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    /// The link works without it.
    Detail,
    /// Traffic stops until the card is given back.
    Outage,
    /// An interface stops working, and giving the card back does not mend that.
    Lasting,
}

/// Something that does not come along.
#[derive(Debug, PartialEq)]
pub(crate) struct Loss {
    pub(crate) severity: Severity,
    text: String,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The host's interfaces, and the losses that have been found so far. It changes nothing.
pub(crate) struct Survey {
    netlink: Netlink,
    links: Vec<(Link, LinkDetails)>,
    pub(crate) losses: Vec<Loss>,
}

impl Survey {
    pub(crate) fn begin() -> Result<Self, Error> {
        let mut netlink = Netlink::open()?;
        let links = netlink.links()?.into_iter();
        // One that has gone in the meantime is of no concern.
        let links =
            links.filter_map(|it| netlink.link_details(it.index).ok().map(|more| (it, more)));
        Ok(Self {
            links: links.collect(),
            netlink,
            losses: Vec::new(),
        })
    }

    /// The record of the card whose interface this is. `card_of` finds a supported card by its
    /// interface, and finds none if the kernel is to keep driving this one.
    pub(crate) fn record(
        &mut self,
        interface: &str,
        driver: Option<String>,
        card_of: &dyn Fn(&str) -> Option<PciAddress>,
    ) -> Result<Record, Error> {
        let card = self.netlink.link(interface)?;
        let mut record = Record::new(driver);
        let mut own = self.snapshot(&card)?;
        let mut trunk = card.clone();
        let master = self.links.iter().find(|it| Some(it.0.index) == card.master);
        if let Some((master, details)) = master.cloned() {
            own.mac
                .take_if(|_| details.definition.bond_mode().is_some());
            record.master = Some(master.name.clone());
            record.bond = self.bond(&card, &master, details, card_of)?;
            if record.bond.is_some() {
                self.lose_uppers(&card, &[]);
                trunk = master;
            }
        } else if card_of(interface).is_some() {
            let permanent = self.netlink.link_details(card.index)?.permanent_mac;
            self.compare_macs(&card, permanent);
        }
        record.interface = Some(own);
        record.vlans = self.vlans(&trunk)?;
        Ok(record)
    }

    fn bond(
        &mut self,
        card: &Link,
        master: &Link,
        LinkDetails { definition, .. }: LinkDetails,
        card_of: &dyn Fn(&str) -> Option<PciAddress>,
    ) -> Result<Option<Bond>, Error> {
        let mut ports = self.links.clone();
        ports.retain(|(port, _)| port.master == Some(master.index));
        ports.sort_by_key(|(_, details)| details.permanent_mac != master.mac);
        let stranger = ports.iter().find(|(port, _)| card_of(&port.name).is_none());
        let obstacle = match (definition.bond_mode(), mode_of(&definition), stranger) {
            (None, ..) => Some("usnetd cannot stand in for".to_owned()),
            (_, None, _) => Some("is neither active-backup nor LACP".to_owned()),
            (_, _, Some((port, _))) => {
                Some(format!("also has {}, another kind of card", port.name))
            }
            _ if master.master.is_some() => Some("is itself a port".to_owned()),
            _ => None,
        };
        let name = &master.name;
        if let Some(obstacle) = obstacle {
            let text = format!("{} is a port of {name}, which {obstacle}", card.name);
            self.lose(Severity::Outage, text);
            return Ok(None);
        }
        self.compare_macs(master, ports.first().and_then(|it| it.1.permanent_mac));
        if definition.monitors_by_arp() {
            let text = format!("{name} tests its ports by ARP, and usnetd goes by their links");
            self.lose(Severity::Detail, text);
        }
        let primary = (ports.iter()).find(|(port, _)| Some(port.index) == definition.primary());
        let primary = primary.map(|(port, _)| port.name.clone());
        if let Some(port) = &primary {
            let text = format!("{name} prefers {port}, and usnetd keeps to any port that works");
            self.lose(Severity::Detail, text);
        }
        let ports = ports.iter().filter_map(|(port, _)| card_of(&port.name));
        Ok(Some(Bond {
            ports: ports.map(|address| address.to_string()).collect(),
            interface: self.snapshot(master)?,
            definition,
            primary,
        }))
    }

    fn vlans(&mut self, trunk: &Link) -> Result<Vec<Vlan>, Error> {
        let (mut vlans, mut carried) = (Vec::new(), Vec::new());
        for (link, details) in self.links.clone() {
            let is_vlan = details.definition.vlan().is_some_and(|id| id > 0);
            if details.lower == Some(trunk.index) && is_vlan && link.master.is_none() {
                self.compare_macs(&link, trunk.mac);
                self.lose_uppers(&link, &[]);
                carried.push(link.index);
                vlans.push(Vlan {
                    interface: self.snapshot(&link)?,
                    definition: details.definition,
                });
            }
        }
        self.lose_uppers(trunk, &carried);
        Ok(vlans)
    }

    fn snapshot(&mut self, link: &Link) -> Result<Snapshot, Error> {
        let (name, mut snapshot) = (&link.name, Snapshot::take(&mut self.netlink, link)?);
        let entries = &mut snapshot.entries;
        if entries.len() > MAX_ENTRIES {
            entries.retain(|it| it.kind() != EntryKind::Route || WRITTEN.contains(&it.protocol()));
            let text =
                format!("{name} has over {MAX_ENTRIES} routes, so a routing daemon's stay out");
            self.lose(Severity::Detail, text);
        }
        let mut details = Vec::new();
        let leases = (entries.iter()).filter(|it| it.kind() == EntryKind::Address && it.expires());
        details.extend(leases.map(|lease| format!("a lease on the {lease}, which nothing renews")));
        if self.netlink.has_traffic_control(link.index)? {
            details.push("queueing disciplines or filters of `tc`".to_owned());
        }
        if self.netlink.link_details(link.index)?.has_xdp {
            details.push("an XDP program".to_owned());
        }
        // A kernel that cannot list them has none.
        if usnet_tapdev::firewall_names(name).unwrap_or(false) {
            details
                .push("firewall rules, which match only while an interface has that name".into());
        }
        for detail in details {
            self.lose(Severity::Detail, format!("{name} has {detail}"));
        }
        Ok(snapshot)
    }

    fn compare_macs(&mut self, link: &Link, successor: Option<Mac>) {
        if successor.is_some() && link.mac != successor {
            let text = format!(
                "{} has a MAC address of its own, and gets the card's",
                link.name
            );
            self.lose(Severity::Detail, text);
        }
    }

    /// Notes the interfaces that rest on `lower`, but for those that are `carried` over.
    fn lose_uppers(&mut self, lower: &Link, carried: &[u32]) {
        for (upper, details) in self.links.clone() {
            if details.lower == Some(lower.index) && !carried.contains(&upper.index) {
                let kind = upper.kind.as_deref().unwrap_or("interface");
                let role = upper.master.map_or("", |_| " in a bridge or bond");
                let text = format!(
                    "{} carries {}, a {kind}{role} that usnetd does not make again",
                    lower.name, upper.name
                );
                self.lose(Severity::Lasting, text);
            }
        }
    }

    fn lose(&mut self, severity: Severity, text: String) {
        // Each port of a bond leads to the same ones.
        let loss = Loss { severity, text };
        if !self.losses.contains(&loss) {
            self.losses.push(loss);
        }
    }
}
