//! The tables that only the file can hold: grants, quotas and static endpoints.

use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use serde::Deserialize;
use usnet_tapdev::Credentials;

use super::PortRule;
use super::accounts::{Group, User};
use super::file::one_or_many;
use super::values::{Limit, Prefix, Unicast};

/// Each port of an endpoint takes a kernel socket, which keeps Linux from using that port.
const MAX_ENDPOINT_RANGES: usize = 4096;

/// Leave for a user or a group to take what otherwise needs privilege.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "GrantEntry")]
pub(crate) struct Grant {
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    /// Ports below 1024, and protocols without ports.
    pub(crate) ports: Vec<PortRule>,
    /// The ranges from which a service may take addresses of its own.
    pub(crate) addresses: Vec<IpNet>,
}

impl Grant {
    pub(crate) fn applies_to(&self, who: &Credentials) -> bool {
        self.uid == Some(who.uid) || self.gid.is_some_and(|gid| who.is_in_group(gid))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GrantEntry {
    user: Option<User>,
    group: Option<Group>,
    #[serde(deserialize_with = "one_or_many")]
    ports: Vec<PortRule>,
    #[serde(deserialize_with = "one_or_many")]
    addresses: Vec<Prefix>,
}

impl TryFrom<GrantEntry> for Grant {
    type Error = &'static str;

    fn try_from(entry: GrantEntry) -> Result<Self, Self::Error> {
        if entry.user.is_some() == entry.group.is_some() {
            return Err("a grant needs either `user` or `group`");
        }
        if entry.ports.is_empty() && entry.addresses.is_empty() {
            return Err("a grant needs `ports` or `addresses`");
        }
        if entry.ports.iter().any(|rule| rule.remote.is_some()) {
            return Err("a granted port is open to all peers; leave out the remote address");
        }
        Ok(Self {
            uid: entry.user.map(|user| user.0),
            gid: entry.group.map(|group| group.0),
            ports: entry.ports,
            addresses: entry.addresses.iter().map(|prefix| prefix.0).collect(),
        })
    }
}

/// What all of one user's services may hold together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Quota {
    pub(crate) channels: usize,
    pub(crate) claims: usize,
    pub(crate) flows: usize,
}

impl Quota {
    const DEFAULT: Self = Self {
        channels: 1024,
        claims: 16_384,
        flows: 262_144,
    };
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct QuotaEntry {
    user: Option<User>,
    channels: Option<Limit>,
    claims: Option<Limit>,
    flows: Option<Limit>,
}

/// Every user's [`Quota`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Quotas(Vec<QuotaEntry>);

impl Quotas {
    pub(super) fn new(mut entries: Vec<QuotaEntry>) -> Self {
        // Later entries win, and one that names its user must win over one for everybody.
        entries.sort_by_key(|entry| entry.user.is_some());
        Self(entries)
    }

    pub(crate) fn of(&self, uid: u32) -> Quota {
        let entries = self
            .0
            .iter()
            .filter(|entry| entry.user.is_none_or(|user| user.0 == uid));
        entries.fold(Quota::DEFAULT, |quota, entry| Quota {
            channels: entry.channels.map_or(quota.channels, |limit| limit.0),
            claims: entry.claims.map_or(quota.claims, |limit| limit.0),
            flows: entry.flows.map_or(quota.flows, |limit| limit.0),
        })
    }
}

/// A datagram socket that carries frames for a stack that knows nothing of the switch.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "EndpointEntry")]
pub(crate) struct Endpoint {
    /// The socket that the daemon binds.
    pub(crate) path: PathBuf,
    /// The stack's socket. Without it, frames go to the last sender.
    pub(crate) peer: Option<PathBuf>,
    /// Who may send to `path`, besides root. Without it, the user who starts the daemon.
    pub(crate) uid: Option<u32>,
    pub(crate) ports: Vec<PortRule>,
    /// An address of the stack's own, in place of the shared ones.
    pub(crate) address: Option<IpAddr>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EndpointEntry {
    path: PathBuf,
    peer: Option<PathBuf>,
    user: Option<User>,
    #[serde(default, deserialize_with = "one_or_many")]
    ports: Vec<PortRule>,
    address: Option<Unicast>,
}

impl TryFrom<EndpointEntry> for Endpoint {
    type Error = &'static str;

    fn try_from(entry: EndpointEntry) -> Result<Self, Self::Error> {
        if entry.ports.is_empty() && entry.address.is_none() {
            return Err("an endpoint needs `ports` or an `address`");
        }
        let count = |rule: &PortRule| rule.ports.map_or(1, |ports| ports.all().len());
        let ranges = entry.ports.iter().map(count).filter(|&count| count > 1);
        if ranges.sum::<usize>() > MAX_ENDPOINT_RANGES {
            return Err(
                "an endpoint's ranges may have 4096 ports; for more, give it an `address` and no `ports`",
            );
        }
        Ok(Self {
            path: entry.path,
            peer: entry.peer,
            uid: entry.user.map(|user| user.0),
            ports: entry.ports,
            address: entry.address.map(|address| address.0),
        })
    }
}
