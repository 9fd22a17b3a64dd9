//! The bonds and VLANs that the records ask for, beside the links of the settings.

use usnet_channel::MAX_LINKS;

use super::heritage::record_of;
use super::record::Record;
use super::{Error, Takeover};
use crate::config::{Link, LinkKind, Nic, Settings};

/// `settings`, with each recorded bond in place of its card, and with the recorded VLANs that they
/// do not describe themselves. Those keep their names.
pub(crate) fn with_recorded_links(settings: &Settings) -> Result<Settings, Error> {
    let mut all = settings.clone();
    for (position, link) in settings.links.iter().enumerate() {
        let record = match link.nics() {
            [Nic::Macvtap(interface)] => Some(Takeover::foresee(interface, &settings.state_dir)?.0),
            _ => record_of(settings, link)?,
        };
        if let Some(record) = record {
            add_bond(&mut all.links, position, &record);
            add_vlans(&mut all.links, &link.interface, &record)?;
        }
    }
    Ok(all)
}

fn add_bond(links: &mut [Link], position: usize, record: &Record) {
    let (LinkKind::Card(_), Some(bond)) = (&links[position].kind, &record.bond) else {
        return;
    };
    let members = Vec::from_iter(bond.ports().map(Nic::Pci));
    let uses_member = |link: &&Link| link.nics().iter().any(|nic| members.contains(nic));
    // Whoever gives the ports links of their own wants no bond.
    if let (Some(mode), 1) = (bond.mode(), links.iter().filter(uses_member).count()) {
        links[position].kind = LinkKind::Bond { mode, members };
    }
}

fn add_vlans(links: &mut Vec<Link>, trunk: &str, record: &Record) -> Result<(), Error> {
    for vlan in &record.vlans {
        let (name, on) = (&vlan.interface.name, trunk.to_owned());
        let Some(kind) = vlan.definition.vlan().map(|id| LinkKind::Vlan { on, id }) else {
            continue;
        };
        if links.iter().any(|link| link.kind == kind) || !vlan.interface.up {
            continue;
        }
        if links.len() == MAX_LINKS || links.iter().any(|link| link.interface == *name) {
            return Err(Error::NoRoomForVlan(name.clone()));
        }
        links.push(Link {
            interface: name.clone(),
            kind,
            addresses: Vec::new(),
            gateways: Vec::new(),
            mtu: None,
        });
    }
    Ok(())
}
