//! The messages of the legacy protocol.

use std::collections::HashSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use usnet_channel::control::Rule;

/// The protocol's limit, in both directions.
pub(super) const MAX_LEN: usize = 4000;

#[derive(Deserialize)]
pub(super) enum Request {
    #[serde(rename = "RequestUDS")]
    Socket(String, serde::de::IgnoredAny),
    #[serde(rename = "RequestNetmapPipe")]
    NetmapPipe(serde::de::IgnoredAny, serde::de::IgnoredAny),
    AddMatch(Match),
    RemoveMatch(Match),
    QueryUsedPorts,
    DeleteClient,
}

#[derive(Serialize)]
enum Answer {
    QueryUsedPortsAnswer {
        listening: Vec<UsedPort>,
        connected: Vec<UsedPort>,
    },
}

type UsedPort = (u8, Address, u16);

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) enum Address {
    Ipv4(std::net::Ipv4Addr),
    Ipv6(std::net::Ipv6Addr),
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        match address {
            Address::Ipv4(address) => address.into(),
            Address::Ipv6(address) => address.into(),
        }
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::Ipv4(address),
            IpAddr::V6(address) => Self::Ipv6(address),
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Match {
    protocol: u8,
    dst_addr: Address,
    dst_port: Option<u16>,
    src_addr: Option<Address>,
    src_port: Option<u16>,
}

impl From<Match> for Rule {
    fn from(wanted: Match) -> Self {
        let mut rule = Self::protocol(wanted.protocol, Some(wanted.dst_addr.into()));
        rule.port = wanted.dst_port;
        rule.remote = wanted.src_addr.map(|address| IpAddr::from(address).into());
        rule.remote_port = wanted.src_port;
        rule
    }
}

/// A port that a stack or the kernel has.
#[derive(Clone, Copy)]
pub(super) struct BoundPort {
    pub(super) listens: bool,
    pub(super) protocol: u8,
    /// None or unspecified for every address.
    pub(super) address: Option<IpAddr>,
    pub(super) port: u16,
}

/// The answer to `QueryUsedPorts`: the first of `ports` on `addresses`, as many as fit.
pub(super) fn used_ports(ports: impl Iterator<Item = BoundPort>, addresses: &[IpAddr]) -> Vec<u8> {
    const LONGEST_ENTRY: usize = r#"[255,{"Ipv4":"255.255.255.255"},65535],"#.len();
    let entries = ports.flat_map(|bound| {
        let only = bound.address.filter(|address| !address.is_unspecified());
        let covered = addresses
            .iter()
            .filter(move |&&address| only.is_none_or(|only| only == address));
        covered.map(move |&address| (bound, address))
    });
    let mut seen = HashSet::new();
    let distinct =
        entries.filter(|(bound, address)| seen.insert((bound.protocol, *address, bound.port)));
    let mut listening = Vec::new();
    let mut connected = Vec::new();
    for (bound, address) in distinct.take(MAX_LEN / LONGEST_ENTRY - 2) {
        let entry = (bound.protocol, address.into(), bound.port);
        if bound.listens {
            listening.push(entry);
        } else {
            connected.push(entry);
        }
    }
    let answer = Answer::QueryUsedPortsAnswer {
        listening,
        connected,
    };
    serde_json::to_vec(&answer).unwrap_or_default()
}
