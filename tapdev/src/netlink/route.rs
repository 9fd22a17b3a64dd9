//! Routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{fmt, io};

use ipnet::IpNet;
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{self, DelRoute, GetRoute, NewRoute};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteScope, RouteType,
    RouteVia,
};
use serde::{Deserialize, Serialize};

use super::{Netlink, family};
use crate::Result;
use crate::error::Context;

/// What a [`Route`] does with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RouteKind {
    /// Sends it out of an interface.
    Unicast,
    /// Delivers it to this host.
    Local,
    /// Refuses it: `unreachable`, `prohibit` or `blackhole`.
    Unreachable,
    /// Anything else, such as broadcast and multicast.
    Other,
}

/// A route. One with several next hops is listed once for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Route {
    /// The addresses that it leads to.
    pub destination: IpNet,
    /// The next hop, unless the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// Whether the gateway is taken to be on the link although no route says so.
    pub onlink: bool,
    /// The index of the interface.
    pub link: Option<u32>,
    /// The preferred source address.
    pub source: Option<IpAddr>,
    /// Among routes to one destination, the lowest wins. IPv6 reads 0 as 1024.
    pub metric: u32,
    /// The routing table.
    pub table: u32,
    /// A mark of who added it.
    pub protocol: u8,
    /// What it does with a packet.
    pub kind: RouteKind,
    /// The path's MTU, where it differs from the interface's.
    pub mtu: Option<u32>,
}

impl Route {
    /// The table that is used when no rule names another.
    pub const MAIN_TABLE: u32 = 254;
    /// The [`protocol`](Self::protocol) of routes that the kernel derives from addresses.
    pub const BY_KERNEL: u8 = 2;
    /// The [`protocol`](Self::protocol) of routes that an administrator added.
    pub const BY_ADMINISTRATOR: u8 = 4;
    /// The [`protocol`](Self::protocol) of routes from router advertisements.
    pub const BY_ROUTER: u8 = 9;

    /// A route to addresses on the link itself.
    pub fn on_link(link: u32, destination: IpNet) -> Self {
        Self {
            destination: destination.trunc(),
            gateway: None,
            onlink: false,
            link: Some(link),
            source: None,
            metric: 0,
            table: Self::MAIN_TABLE,
            protocol: Self::BY_ADMINISTRATOR,
            kind: RouteKind::Unicast,
            mtu: None,
        }
    }

    /// A default route.
    pub fn default_via(link: u32, gateway: IpAddr) -> Self {
        Self {
            gateway: Some(gateway),
            ..Self::on_link(link, IpNet::new_assert(gateway, 0))
        }
    }

    fn parse(message: RouteNetlinkMessage) -> Option<Vec<Self>> {
        let NewRoute(message) = message else {
            return None;
        };
        let header = message.header;
        let any: IpAddr = match header.address_family {
            AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
            AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let mut route = Self {
            link: None,
            onlink: header.flags.contains(RouteFlags::Onlink),
            table: header.table.into(),
            protocol: header.protocol.into(),
            kind: match header.kind {
                RouteType::Unicast => RouteKind::Unicast,
                RouteType::Local => RouteKind::Local,
                RouteType::Unreachable | RouteType::Prohibit | RouteType::BlackHole => {
                    RouteKind::Unreachable
                }
                _ => RouteKind::Other,
            },
            ..Self::on_link(0, IpNet::new(any, header.destination_prefix_length).ok()?)
        };
        route.apply(&message.attributes)?;
        for attribute in &message.attributes {
            if let RouteAttribute::MultiPath(hops) = attribute {
                let routes = hops.iter().map(|hop| {
                    let mut route = route;
                    route.link = Some(hop.interface_index);
                    route.apply(&hop.attributes).map(|()| route)
                });
                return routes.collect();
            }
        }
        Some(vec![route])
    }

    fn apply(&mut self, attributes: &[RouteAttribute]) -> Option<()> {
        for attribute in attributes {
            match attribute {
                RouteAttribute::Destination(address) => {
                    let prefix_len = self.destination.prefix_len();
                    self.destination = IpNet::new(ip(address)?, prefix_len).ok()?;
                }
                RouteAttribute::Gateway(address) => self.gateway = ip(address),
                RouteAttribute::Via(RouteVia::Inet6(ip)) => self.gateway = Some((*ip).into()),
                RouteAttribute::PrefSource(address) => self.source = ip(address),
                RouteAttribute::Oif(index) => self.link = Some(*index),
                RouteAttribute::Priority(metric) => self.metric = *metric,
                RouteAttribute::Table(table) => self.table = *table,
                RouteAttribute::Metrics(metrics) => {
                    self.mtu = metrics.iter().find_map(|metric| match metric {
                        RouteMetric::Mtu(mtu) => Some(*mtu),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        Some(())
    }

    pub(super) fn message(&self) -> RouteMessage {
        let mut message = towards(self.destination);
        let header = &mut message.header;
        header.protocol = self.protocol.into();
        header.flags.set(RouteFlags::Onlink, self.onlink);
        (header.kind, header.scope) = match (self.kind, self.gateway) {
            (RouteKind::Unicast, Some(_)) => (RouteType::Unicast, RouteScope::Universe),
            (RouteKind::Unicast, None) => (RouteType::Unicast, RouteScope::Link),
            (RouteKind::Local, _) => (RouteType::Local, RouteScope::Host),
            (RouteKind::Unreachable, _) => (RouteType::Unreachable, RouteScope::Universe),
            (RouteKind::Other, _) => (RouteType::Unspec, RouteScope::Universe),
        };
        let gateway = self.gateway.map(|ip| match (self.destination, ip) {
            (IpNet::V4(_), IpAddr::V6(ip)) => RouteAttribute::Via(RouteVia::Inet6(ip)),
            _ => RouteAttribute::Gateway(ip.into()),
        });
        let attributes = [
            Some(RouteAttribute::Table(self.table)),
            Some(RouteAttribute::Priority(self.metric)),
            gateway,
            self.link.map(RouteAttribute::Oif),
            self.source.map(|ip| RouteAttribute::PrefSource(ip.into())),
            self.mtu
                .map(|mtu| RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)])),
        ];
        message.attributes.extend(attributes.into_iter().flatten());
        message
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.destination)?;
        self.gateway.map_or(Ok(()), |ip| write!(f, " via {ip}"))
    }
}

pub(super) fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some((*ip).into()),
        RouteAddress::Inet6(ip) => Some((*ip).into()),
        _ => None,
    }
}

pub(super) fn towards(destination: IpNet) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(destination.addr());
    message.header.destination_prefix_length = destination.prefix_len();
    message.attributes = vec![RouteAttribute::Destination(destination.addr().into())];
    message
}

impl Netlink {
    /// The IPv4 and IPv6 routes of all tables. Routes to one destination come best first.
    pub fn routes(&mut self) -> Result<Vec<Route>> {
        self.routes_where(|_, _| true)
    }

    /// Like [`routes`](Self::routes), but holds only those to `keep`, which is also told how many
    /// of that version of IP it has kept so far.
    pub fn routes_where(&mut self, keep: impl Fn(&Route, usize) -> bool) -> Result<Vec<Route>> {
        // The listing also has what the kernel remembers of single paths, such as their MTU.
        let is_route = |message: &RouteNetlinkMessage| matches!(message, NewRoute(route) if !route.header.flags.contains(RouteFlags::Cloned));
        let add = |(routes, counts): &mut (Vec<Route>, [usize; 2]), message| {
            let parsed = Some(message).filter(is_route).and_then(Route::parse);
            for route in parsed.unwrap_or_default() {
                let count = &mut counts[usize::from(route.destination.addr().is_ipv6())];
                if keep(&route, *count) {
                    *count += 1;
                    routes.push(route);
                }
            }
        };
        let listing = self.fold_dump(&GetRoute(RouteMessage::default()), add);
        Ok(listing.doing("list routes")?.0)
    }

    /// The route that a packet to `destination` would take now.
    pub fn route_to(&mut self, destination: IpAddr) -> Result<Route> {
        let answer = self.request(GetRoute(towards(destination.into())), 0);
        let route = answer.and_then(|messages| {
            let mut routes = messages.into_iter().filter_map(Route::parse).flatten();
            routes
                .next()
                .ok_or(io::ErrorKind::NetworkUnreachable.into())
        });
        route.doing(format_args!("find a route to {destination}"))
    }

    /// Adds a route, unless it is there already. In IPv4 it goes before others of the same metric.
    pub fn add_route(&mut self, route: &Route) -> Result<()> {
        self.ensure(NewRoute(route.message()), NLM_F_CREATE, libc::EEXIST)
            .doing(format_args!("add the route to {route}"))
    }

    /// Deletes a route, unless it is gone already.
    pub fn delete_route(&mut self, route: &Route) -> Result<()> {
        let mut message = route.message();
        // This scope matches any.
        message.header.scope = RouteScope::NoWhere;
        self.ensure(DelRoute(message), 0, libc::ESRCH)
            .doing(format_args!("delete the route to {route}"))
    }
}
