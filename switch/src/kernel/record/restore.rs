//! Makes again what records hold, on cards that the kernel has back.

use usnet_tapdev::{Link, Netlink};

use super::{Bond, Error, Record};
use crate::kernel::snapshot::{Successors, restore_entries};

/// Restores as much as it can on each card's interface, and returns the first failure. What is
/// there already stays, so it can be tried again.
pub(crate) fn restore(netlink: &mut Netlink, cards: &[(&Record, Link)]) -> Result<(), Error> {
    // A card's interface may have come back under another name.
    let successors = Successors::from_iter(cards.iter().filter_map(|(record, link)| {
        Some((record.interface.as_ref()?.name.clone(), link.name.clone()))
    }));
    let mut outcome = Ok(());
    // A route may lead by several of the interfaces, so all come first.
    for (record, link) in cards {
        outcome = outcome.and(record.restore_interfaces(netlink, link, &successors));
    }
    let snapshots = Vec::from_iter(cards.iter().flat_map(|(record, _)| {
        let port = record.interface.iter().filter(|_| record.bond.is_some());
        port.chain(record.links())
    }));
    outcome.and(restore_entries(netlink, &snapshots, &successors))
}

impl Record {
    fn restore_interfaces(
        &self,
        netlink: &mut Netlink,
        card: &Link,
        successors: &Successors,
    ) -> Result<(), Error> {
        let Some(former) = &self.interface else {
            return Ok(());
        };
        let bond = self.bond.as_ref();
        let bond = bond
            .map(|bond| bond.make(netlink, successors))
            .transpose()?;
        let mut outcome = self.rejoin(netlink, card);
        outcome = outcome.and(former.restore_settings(netlink, card));
        if let Some((former, bond)) = self.bond.as_ref().zip(bond.as_ref()) {
            // Its first port has given it a MAC address.
            let bond = netlink.link(&bond.name)?;
            outcome = outcome.and(former.interface.restore_settings(netlink, &bond));
        }
        let trunk = bond.as_ref().unwrap_or(card).index;
        for vlan in &self.vlans {
            let name = &vlan.interface.name;
            let link = match netlink.find_link(name)? {
                Some(link) => Ok(link),
                None => netlink.add_vlan(name, trunk, &vlan.definition),
            };
            let link = link.map_err(Error::from);
            outcome =
                outcome.and(link.and_then(|it| vlan.interface.restore_settings(netlink, &it)));
        }
        outcome
    }

    fn rejoin(&self, netlink: &mut Netlink, card: &Link) -> Result<(), Error> {
        if let (Some(master), None) = (&self.master, card.master) {
            let master = netlink.link(master)?;
            netlink.set_up(card.index, false)?;
            netlink.set_master(card.index, &master)?;
        }
        Ok(())
    }

    /// Deletes the bond and the VLANs, whose names and addresses the daemon's links are to have.
    pub(crate) fn remove_upper_interfaces(&self) -> Result<(), Error> {
        let bond = self.bond.iter().map(|bond| &bond.interface);
        for former in self.vlans.iter().map(|vlan| &vlan.interface).chain(bond) {
            let mut netlink = Netlink::open()?;
            // An earlier daemon's interface may have the name by now.
            let link = netlink.find_link(&former.name)?;
            if let Some(link) =
                link.filter(|it| matches!(it.kind.as_deref(), Some("vlan" | "bond")))
            {
                netlink.delete_link(link.index)?;
            }
        }
        Ok(())
    }
}

impl Bond {
    fn make(&self, netlink: &mut Netlink, successors: &Successors) -> Result<Link, Error> {
        let name = &self.interface.name;
        if let Some(link) = netlink.find_link(name)? {
            return Ok(link);
        }
        let primary = self.primary.as_ref().and_then(|name| successors.get(name));
        let primary = primary.map(|name| netlink.link(name)).transpose()?;
        Ok(netlink.add_bond(name, &self.definition, primary.map(|port| port.index))?)
    }
}
