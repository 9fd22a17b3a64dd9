//! Whole entries of the kernel's tables, to be stored and then added again on another interface.

mod listing;
mod moving;
mod numbers;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_core::{
    NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NetlinkSerializable,
};
use netlink_packet_route::RouteNetlinkMessage;
use serde::{Deserialize, Serialize};

use self::numbers::*;
use super::Netlink;
use super::raw::{Attributes, Raw, number_at};
use crate::error::Context;
use crate::{Address, Result, Route};

/// The table that an [`Entry`] is from. They stand in the order in which they can be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EntryKind {
    /// As `ip address` shows.
    Address,
    /// As `ip neighbour` shows: a fixed one, or one that the host answers for.
    Neighbour,
    /// As `ip nexthop` shows: one, or a group.
    Nexthop,
    /// As `ip route` shows.
    Route,
    /// As `ip rule` shows.
    Rule,
}

impl EntryKind {
    /// The type of the message that adds one. The next two delete and list.
    fn message_type(self) -> u16 {
        match self {
            Self::Address => 20,
            Self::Route => 24,
            Self::Neighbour => 28,
            Self::Rule => 32,
            Self::Nexthop => 104,
        }
    }

    fn header_len(self) -> usize {
        match self {
            Self::Address | Self::Nexthop => 8,
            Self::Neighbour | Self::Route | Self::Rule => 12,
        }
    }
}

/// Where a route goes among those with the same destination and metric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Place {
    #[default]
    First,
    Last,
    /// In place of what is left of it, or of what the kernel has made instead.
    Instead,
}

/// An address, neighbour, nexthop, route or rule, with every attribute that the kernel has for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    kind: EntryKind,
    /// The shorter headers are filled up with zeros.
    header: [u8; 12],
    attributes: Attributes,
    place: Place,
}

impl Entry {
    fn new(kind: EntryKind, listed: &[u8], attributes: Attributes) -> Self {
        let mut header = [0; 12];
        header[..listed.len()].copy_from_slice(listed);
        Self {
            kind,
            header,
            attributes,
            place: Place::First,
        }
    }

    fn of(kind: EntryKind, message: &RouteNetlinkMessage) -> Self {
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        let (header, attributes) = bytes.split_at(kind.header_len());
        Self::new(kind, header, Attributes::parse(attributes))
    }

    /// The table that it is from.
    pub fn kind(&self) -> EntryKind {
        self.kind
    }

    /// An address with its prefix length, a neighbour's address, or a route's destination.
    pub fn net(&self) -> Option<IpNet> {
        let get = |kind| self.attributes.ip(kind);
        let ip = match self.kind {
            // Where both are present, `ADDRESS` is the peer of a point-to-point link.
            EntryKind::Address => get(address::LOCAL).or(get(address::ADDRESS))?,
            EntryKind::Neighbour => return get(neighbour::DESTINATION).map(IpNet::from),
            EntryKind::Route => get(route::DESTINATION).unwrap_or(match self.is_ipv6() {
                true => Ipv6Addr::UNSPECIFIED.into(),
                false => Ipv4Addr::UNSPECIFIED.into(),
            }),
            EntryKind::Nexthop | EntryKind::Rule => return None,
        };
        IpNet::new(ip, self.header[PREFIX_LEN]).ok()
    }

    /// The table of a route, or the one that a rule looks up.
    pub fn table(&self) -> Option<u32> {
        let short = self.header[route::HEADER_TABLE].into();
        matches!(self.kind, EntryKind::Route | EntryKind::Rule)
            .then(|| self.attributes.number(route::TABLE).unwrap_or(short))
    }

    /// A mark of who added it, or 0.
    pub fn protocol(&self) -> u8 {
        let first = |kind| self.attributes.get(kind).and_then(<[u8]>::first).copied();
        match self.kind {
            EntryKind::Address => first(address::PROTOCOL).unwrap_or(0),
            EntryKind::Rule => first(rule::PROTOCOL).unwrap_or(0),
            EntryKind::Nexthop => self.header[nexthop::PROTOCOL],
            EntryKind::Route => self.header[route::PROTOCOL],
            EntryKind::Neighbour => 0,
        }
    }

    /// Whether it comes from a router's advertisement, or is an address that Linux makes itself.
    pub fn is_automatic(&self) -> bool {
        match self.kind {
            EntryKind::Address => {
                let is_temporary = self.header[address::HEADER_FLAGS] & address::TEMPORARY != 0;
                self.is_ipv6() && (is_temporary || address::AUTOMATIC.contains(&self.protocol()))
            }
            EntryKind::Nexthop | EntryKind::Route => self.protocol() == Route::BY_ROUTER,
            EntryKind::Neighbour | EntryKind::Rule => false,
        }
    }

    /// Whether it is an address or a route that lasts only for a time.
    pub fn expires(&self) -> bool {
        match self.kind {
            EntryKind::Address => (self.attributes.get(address::LIFETIMES))
                .is_some_and(|times| number_at(times, 4) != Some(u32::MAX)),
            EntryKind::Route => self.attributes.get(route::EXPIRES).is_some(),
            _ => false,
        }
    }

    /// Whether it is a nexthop, or a route by one. Linux deletes those when the carrier is lost.
    pub fn needs_carrier(&self) -> bool {
        self.kind == EntryKind::Nexthop || self.nexthop().is_some()
    }

    /// Equal for two entries that have the same job, so that one would replace the other.
    pub fn key(&self) -> impl Eq + std::hash::Hash + use<> {
        let (fields, kinds): (&[usize], &[u16]) = match self.kind {
            EntryKind::Address => (&[], &[]),
            EntryKind::Neighbour => (&[neighbour::FLAGS], &[]),
            EntryKind::Nexthop => (&[], &[nexthop::ID]),
            EntryKind::Route => (&[route::SOURCE_LEN], &[route::SOURCE]),
            EntryKind::Rule => (&[FAMILY], &[rule::PRIORITY]),
        };
        let mut bytes = Vec::from_iter(fields.iter().map(|&at| self.header[at]));
        bytes.extend((kinds.iter().flat_map(|&kind| self.attributes.get(kind))).flatten());
        let is_route = self.kind == EntryKind::Route;
        let metric = self.attributes.number(route::PRIORITY).filter(|_| is_route);
        let kind = self.kind.message_type();
        (kind, self.net(), self.table(), metric.unwrap_or(0), bytes)
    }

    fn is_ipv6(&self) -> bool {
        i32::from(self.header[FAMILY]) == libc::AF_INET6
    }

    /// The nexthop that a route goes by.
    fn nexthop(&self) -> Option<u32> {
        (self.attributes.number(route::NEXTHOP)).filter(|_| self.kind == EntryKind::Route)
    }

    fn gateway(&self) -> Option<IpAddr> {
        (self.attributes.ip(route::GATEWAY)).filter(|_| self.kind == EntryKind::Route)
    }

    fn message(&self, offset: u16) -> Raw {
        let header = &self.header[..self.kind.header_len()];
        Raw::new(self.kind.message_type() + offset, header, &self.attributes)
    }
}

impl From<&Address> for Entry {
    fn from(address: &Address) -> Self {
        let message = RouteNetlinkMessage::NewAddress(address.message());
        Self::of(EntryKind::Address, &message)
    }
}

impl From<&Route> for Entry {
    fn from(route: &Route) -> Self {
        let message = RouteNetlinkMessage::NewRoute(route.message());
        Self::of(EntryKind::Route, &message)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = |kind| self.attributes.number(kind).unwrap_or(0);
        match (self.kind, self.net()) {
            (EntryKind::Nexthop, _) => write!(f, "nexthop {}", number(nexthop::ID)),
            (EntryKind::Rule, _) => write!(f, "rule {}", number(rule::PRIORITY)),
            (_, None) => f.write_str("an entry without an address"),
            (EntryKind::Address, Some(net)) => write!(f, "address {net}"),
            (EntryKind::Neighbour, Some(net)) => write!(f, "neighbour {}", net.addr()),
            (EntryKind::Route, Some(net)) => {
                write!(f, "route to {net}")?;
                self.gateway().map_or(Ok(()), |ip| write!(f, " via {ip}"))?;
                let table = self.table().filter(|&table| table != Route::MAIN_TABLE);
                table.map_or(Ok(()), |table| write!(f, " in table {table}"))
            }
        }
    }
}

impl Netlink {
    /// Adds an entry, unless it is there already. An address is usable at once, and a group of
    /// nexthops gets those of its members that exist.
    pub fn add_entry(&mut self, entry: &Entry) -> Result<()> {
        let flags = match (entry.kind, entry.place) {
            (EntryKind::Rule, _) => NLM_F_EXCL,
            (EntryKind::Route, Place::First) => 0,
            (EntryKind::Route, Place::Last) => NLM_F_APPEND,
            _ => NLM_F_REPLACE,
        };
        let steps = match entry.kind {
            // The flag is needed only as the address appears, and the second step takes it off.
            EntryKind::Address if entry.is_ipv6() => vec![entry.without_dad(), entry.clone()],
            EntryKind::Nexthop => {
                let present = self.entries(EntryKind::Nexthop)?;
                vec![entry.with_members_among(&present)]
            }
            _ => vec![entry.clone()],
        };
        for step in steps {
            self.ensure(step.message(0), NLM_F_CREATE | flags, libc::EEXIST)
                .doing(format_args!("add the {entry}"))?;
        }
        Ok(())
    }

    /// Deletes an entry, unless it is gone already.
    pub fn delete_entry(&mut self, entry: &Entry) -> Result<()> {
        let mut key = entry.clone();
        let gone = match entry.kind {
            EntryKind::Address => libc::EADDRNOTAVAIL,
            EntryKind::Route => libc::ESRCH,
            EntryKind::Neighbour | EntryKind::Rule => libc::ENOENT,
            EntryKind::Nexthop => {
                key.header = [0; 12];
                key.attributes.0.retain(|&(kind, _)| kind == nexthop::ID);
                libc::ENOENT
            }
        };
        self.ensure(key.message(1), 0, gone)
            .doing(format_args!("delete the {entry}"))
    }
}
