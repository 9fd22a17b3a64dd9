//! Reads the records of version 1, which had one interface with its addresses and plain routes.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::Deserialize;
use usnet_tapdev::{Address, Entry, Mac, Route};

use super::{Record, Snapshot};

/// The index that the entries give their interface. Any would do.
const INDEX: u32 = 1;

#[derive(Deserialize)]
struct OldRecord {
    driver: Option<String>,
    interface: Option<OldInterface>,
    #[serde(default)]
    sysctls: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct OldInterface {
    name: String,
    mac: Option<Mac>,
    mtu: u32,
    up: bool,
    addresses: Vec<OldAddress>,
    routes: Vec<Route>,
    had_default_route: bool,
}

#[derive(Deserialize)]
struct OldAddress {
    net: IpNet,
    lifetime: Option<u32>,
    protocol: u8,
}

pub(super) fn parse(bytes: &[u8]) -> serde_json::Result<Record> {
    let old: OldRecord = serde_json::from_slice(bytes)?;
    Ok(Record {
        interface: old.interface.map(snapshot),
        shutters: old.sysctls,
        ..Record::new(old.driver)
    })
}

fn snapshot(old: OldInterface) -> Snapshot {
    let addresses = old.addresses.iter().map(|saved| {
        let mut address = Address::new(INDEX, saved.net);
        address.lifetime = saved.lifetime;
        address.protocol = saved.protocol;
        Entry::from(&address)
    });
    let routes = old.routes.iter().copied().map(|mut route| {
        route.link = Some(INDEX);
        // An automatic IPv6 source address may not be back yet.
        let is_saved = |ip| old.addresses.iter().any(|saved| saved.net.addr() == ip);
        route.source.take_if(|ip| ip.is_ipv6() && !is_saved(*ip));
        Entry::from(&route)
    });
    Snapshot {
        entries: addresses.chain(routes).collect(),
        names: [(INDEX, old.name.clone())].into(),
        name: old.name,
        mac: old.mac,
        mtu: old.mtu,
        up: old.up,
        had_default_route: old.had_default_route,
        ..Snapshot::default()
    }
}
