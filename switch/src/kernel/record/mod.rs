//! How a card was configured before usnetd took it, kept in a file until it is given back.

mod first_version;
mod restore;
mod survey;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use usnet_tapdev::Definition;
use usnet_vfio::PciAddress;

pub(crate) use self::restore::restore;
pub(crate) use self::survey::{Loss, Severity, Survey};
use super::Error;
pub(crate) use super::snapshot::Snapshot;
use crate::config::{BondMode, Nic};

const VERSION: u32 = 2;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    /// The kernel driver that had the card.
    pub(crate) driver: Option<String>,
    /// The card's own interface.
    pub(crate) interface: Option<Snapshot>,
    /// The bridge or bond that it was a port of.
    pub(crate) master: Option<String>,
    /// That bond, if usnetd takes it whole. Each port's record has it.
    pub(crate) bond: Option<Bond>,
    /// The VLANs on that bond, or else on the card.
    pub(super) vlans: Vec<Vlan>,
    /// The former values of the settings with which a macvtap's interface is shut.
    pub(super) shutters: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Bond {
    pub(crate) interface: Snapshot,
    definition: Definition,
    /// The PCI addresses of its ports. If one has given the bond its MAC address, that is the first.
    ports: Vec<String>,
    /// The name of the port that it preferred.
    primary: Option<String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Vlan {
    pub(super) interface: Snapshot,
    pub(super) definition: Definition,
}

impl Bond {
    pub(crate) fn ports(&self) -> impl Iterator<Item = PciAddress> {
        self.ports.iter().filter_map(|port| port.parse().ok())
    }

    pub(super) fn mode(&self) -> Option<BondMode> {
        mode_of(&self.definition)
    }
}

/// The mode of a bond that usnetd can be.
fn mode_of(definition: &Definition) -> Option<BondMode> {
    match definition.bond_mode()? {
        1 => Some(BondMode::ActiveBackup),
        4 => Some(BondMode::Lacp),
        _ => None,
    }
}

impl Record {
    /// The record of a card without an interface.
    pub(crate) fn new(driver: Option<String>) -> Self {
        Self {
            version: VERSION,
            driver,
            interface: None,
            master: None,
            bond: None,
            vlans: Vec::new(),
            shutters: BTreeMap::new(),
        }
    }

    /// The interface that the card's link takes the place of: its bond, or its own.
    pub(crate) fn trunk(&self) -> Option<&Snapshot> {
        let bond = self.bond.as_ref().map(|bond| &bond.interface);
        bond.or(self.interface.as_ref())
    }

    /// The [trunk](Self::trunk), and the VLANs on it.
    pub(crate) fn links(&self) -> impl Iterator<Item = &Snapshot> {
        let vlans = self.vlans.iter().map(|vlan| &vlan.interface);
        self.trunk().into_iter().chain(vlans)
    }

    pub(crate) fn load(dir: &Path, nic: &Nic) -> Result<Option<Self>, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let path = path(dir, nic);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result.map_err(Error::file(&path))?,
        };
        let record = match serde_json::from_slice(&bytes) {
            Ok(Versioned { version: 1 }) => first_version::parse(&bytes),
            Ok(Versioned { version }) if version != VERSION => {
                let reason = format!("version {version}");
                return Err(Error::Record { path, reason });
            }
            _ => serde_json::from_slice(&bytes),
        };
        record.map(Some).map_err(|error| Error::Record {
            path,
            reason: error.to_string(),
        })
    }

    /// Writes the record whole or not at all.
    pub(crate) fn save(&self, dir: &Path, nic: &Nic) -> Result<(), Error> {
        let path = path(dir, nic);
        let draft = path.with_extension("new");
        let write = || {
            fs::create_dir_all(dir)?;
            fs::write(&draft, serde_json::to_vec(self)?)?;
            fs::rename(&draft, &path)
        };
        write().map_err(Error::file(&path))
    }

    pub(crate) fn remove(dir: &Path, nic: &Nic) {
        // A daemon that has dropped its privileges may fail here. The next record replaces this one.
        let _ = fs::remove_file(path(dir, nic));
    }
}

fn path(dir: &Path, nic: &Nic) -> PathBuf {
    dir.join(format!("{nic}.json"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_read_back_unless_it_is_of_a_later_version() {
        let (dir, nic) = (tempfile::tempdir().unwrap(), "03:00.0".parse().unwrap());
        let load = || Record::load(dir.path(), &nic);
        assert_eq!(load().unwrap(), None);
        let mut record = Record::new(Some("ixgbe".into()));
        record.save(dir.path(), &nic).unwrap();
        assert_eq!(load().unwrap().as_ref(), Some(&record));
        record.version = 3;
        record.save(dir.path(), &nic).unwrap();
        assert!(load().unwrap_err().to_string().contains("version 3"));
    }
}
