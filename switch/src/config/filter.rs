//! `[[filter]]`: who may reach some ports, and how often.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU32;

use ipnet::IpNet;
use serde::Deserialize;

use super::file::one_or_many;
use super::values::Rate;
use super::{LocalPorts, Prefix};

/// A list that is longer than this is shown as a count.
const MOST_SHOWN: usize = 4;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "FilterEntry")]
pub(crate) struct Filter {
    /// None stands for all.
    pub(crate) ports: Vec<LocalPorts>,
    pub(crate) allow: Option<Vec<IpNet>>,
    pub(crate) deny: Vec<IpNet>,
    pub(crate) new_per_second: Option<NonZeroU32>,
}

impl Filter {
    /// Whether its lists would stop a new connection from `peer` to a local port.
    pub(crate) fn keeps_out(&self, peer: IpAddr, protocol: u8, port: u16) -> bool {
        let has_port = |it: &LocalPorts| it.protocol == protocol && it.ports.all().contains(&port);
        let has_peer = |list: &[IpNet]| list.iter().any(|network| network.contains(&peer));
        (self.ports.is_empty() || self.ports.iter().any(has_port))
            && (has_peer(&self.deny) || self.allow.as_deref().is_some_and(|it| !has_peer(it)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct FilterEntry {
    ports: Option<List<LocalPorts>>,
    allow: Option<List<Prefix>>,
    deny: Option<List<Prefix>>,
    #[serde(alias = "new_per_second")]
    new_per_second: Option<Rate>,
}

#[derive(Deserialize)]
#[serde(transparent, bound = "T: Deserialize<'de>")]
struct List<T>(#[serde(deserialize_with = "one_or_many")] Vec<T>);

impl TryFrom<FilterEntry> for Filter {
    type Error = &'static str;

    fn try_from(entry: FilterEntry) -> Result<Self, Self::Error> {
        if entry.allow.is_none() && entry.deny.is_none() && entry.new_per_second.is_none() {
            return Err("a filter needs `allow`, `deny` or `new-per-second`");
        }
        if entry.ports.as_ref().is_some_and(|ports| ports.0.is_empty()) {
            return Err("a filter's `ports` is empty; name some, or leave it out for every port");
        }
        let networks = |list: List<Prefix>| Vec::from_iter(list.0.iter().map(|prefix| prefix.0));
        Ok(Self {
            ports: entry.ports.map_or_else(Vec::new, |ports| ports.0),
            allow: entry.allow.map(networks),
            deny: entry.deny.map_or_else(Vec::new, networks),
            new_per_second: entry.new_per_second.and_then(|it| NonZeroU32::new(it.0)),
        })
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            (self.allow.as_ref()).map(|nets| format!("allow {}", show(nets, "nobody"))),
            (!self.deny.is_empty()).then(|| format!("deny {}", show(&self.deny, "nobody"))),
            (self.new_per_second).map(|rate| format!("{rate} new a second for each peer")),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        write!(
            f,
            "{}: {}",
            show(&self.ports, "every port"),
            parts.join("; ")
        )
    }
}

fn show(items: &[impl ToString], if_empty: &str) -> String {
    let shown = Vec::from_iter(items.iter().take(MOST_SHOWN).map(ToString::to_string));
    match items.len() {
        0 => if_empty.into(),
        1..=MOST_SHOWN => shown.join(", "),
        all => format!("{} and {} more", shown.join(", "), all - MOST_SHOWN),
    }
}
