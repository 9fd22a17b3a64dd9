//! How a card was configured before usnetd took it, kept in a file until it is given back.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use usnet_tapdev::{Address, Link, Mac, Netlink, Route, RouteKind};

use super::Error;
use super::view::View;
use crate::config::Nic;

const VERSION: u32 = 1;
/// The marks that Linux puts on addresses that it makes itself: from a router's prefix, link-local.
const AUTOMATIC: [u8; 2] = [2, 3];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    /// The kernel driver that had the card.
    pub(crate) driver: Option<String>,
    pub(crate) interface: Option<Snapshot>,
    /// The former values of the interface's settings under `/proc/sys/net`.
    #[serde(default)]
    pub(super) sysctls: BTreeMap<String, String>,
}

impl Record {
    pub(crate) fn new(driver: Option<String>, interface: Option<Snapshot>) -> Self {
        Self {
            version: VERSION,
            driver,
            interface,
            sysctls: BTreeMap::new(),
        }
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
            Ok(Versioned { version }) if version != VERSION => Err(format!("version {version}")),
            _ => serde_json::from_slice(&bytes).map_err(|error| error.to_string()),
        };
        record
            .map(Some)
            .map_err(|reason| Error::Record { path, reason })
    }

    /// Writes the record whole or not at all.
    pub(crate) fn save(&self, dir: &Path, nic: &Nic) -> Result<(), Error> {
        let path = path(dir, nic);
        let draft = path.with_extension("new");
        let write = || {
            fs::create_dir_all(dir)?;
            fs::write(&draft, serde_json::to_vec_pretty(self)?)?;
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

/// An interface's configuration, without what the kernel will derive or learn again by itself.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) name: String,
    pub(super) mac: Option<Mac>,
    pub(super) mtu: u32,
    up: bool,
    pub(crate) addresses: Vec<SavedAddress>,
    pub(crate) routes: Vec<Route>,
    /// Also true of a default route from a router advertisement, which is not among `routes`.
    pub(crate) had_default_route: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedAddress {
    pub(crate) net: IpNet,
    /// The seconds that its lease had left.
    pub(super) lifetime: Option<u32>,
    protocol: u8,
}

impl Snapshot {
    pub(crate) fn take(netlink: &mut Netlink, link: &Link) -> Result<Self, Error> {
        let view = View::read(netlink, link.clone())?;
        // A temporary address has no mark, but shares its prefix with one that has.
        let is_automatic = |address: &Address| {
            view.addresses.iter().any(|other| {
                AUTOMATIC.contains(&other.protocol)
                    && (other == address
                        || (address.lifetime.is_some() && other.net.trunc() == address.net.trunc()))
            })
        };
        let addresses = view
            .addresses
            .iter()
            .filter(|address| !is_automatic(address));
        let addresses = addresses.map(|address| SavedAddress {
            net: address.net,
            lifetime: address.lifetime,
            protocol: address.protocol,
        });
        let leads_out = |route: &Route| view.leads_here(route) && route.kind == RouteKind::Unicast;
        let mut routes: Vec<Route> = view.routes.iter().copied().filter(leads_out).collect();
        let had_default_route = routes
            .iter()
            .any(|route| route.destination.prefix_len() == 0);
        routes.retain(|route| ![Route::BY_KERNEL, Route::BY_ROUTER].contains(&route.protocol));
        // A gateway must be reachable before a route can name it.
        routes.sort_by_key(|route| route.gateway.is_some());
        Ok(Self {
            name: link.name.clone(),
            mac: link.mac,
            mtu: link.mtu,
            up: link.up,
            addresses: addresses.collect(),
            routes,
            had_default_route,
        })
    }

    /// Puts back on `link` as much as it can, and returns the first failure.
    pub(crate) fn restore(&self, netlink: &mut Netlink, link: &Link) -> Result<(), Error> {
        let index = link.index;
        let mut results = Vec::new();
        if let Some(mac) = self.mac.filter(|&mac| link.mac != Some(mac)) {
            results.push(netlink.set_mac(index, mac));
        }
        results.push(netlink.set_mtu(index, self.mtu));
        results.push(netlink.set_up(index, self.up));
        for saved in &self.addresses {
            let mut address = Address::new(index, saved.net);
            (address.lifetime, address.protocol) = (saved.lifetime, saved.protocol);
            results.push(netlink.add_address(&address));
        }
        for mut route in self.routes.iter().copied() {
            route.link = Some(index);
            // An automatic IPv6 source address may not be back yet.
            route.source.take_if(|ip| {
                ip.is_ipv6() && !self.addresses.iter().any(|saved| saved.net.addr() == *ip)
            });
            results.push(netlink.add_route(&route));
        }
        Ok(results.into_iter().collect::<Result<(), _>>()?)
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, MTU {}", self.name, self.mtu)?;
        self.addresses
            .iter()
            .try_for_each(|address| write!(f, ", {}", address.net))?;
        self.routes
            .iter()
            .try_for_each(|route| write!(f, ", route to {route}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_read_back_unless_it_is_of_another_version() {
        let (dir, nic) = (tempfile::tempdir().unwrap(), "03:00.0".parse().unwrap());
        let load = || Record::load(dir.path(), &nic);
        assert_eq!(load().unwrap(), None);
        let mut record = Record::new(Some("ixgbe".into()), None);
        record.save(dir.path(), &nic).unwrap();
        assert_eq!(load().unwrap().as_ref(), Some(&record));
        record.version = 2;
        record.save(dir.path(), &nic).unwrap();
        assert!(load().unwrap_err().to_string().contains("version 2"));
    }
}
