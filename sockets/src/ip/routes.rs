//! The stack's links and addresses, and the few routes that it does not leave to the kernel.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use usnet_channel::control::routing::{Decision, Hop, RouteQuery};
use usnet_channel::{Link, Network, Route};

use crate::family::unspecified;

/// The stack's view of the network.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Routes {
    /// In the order of their numbers. There is at least one.
    pub(crate) links: Vec<Link>,
    /// The largest MTU of any.
    pub(crate) max_mtu: u16,
    /// Whether the host's closed ports give no answer, so that one of ours would stand out.
    pub(crate) drops_closed: bool,
    /// Whether the addresses are the kernel's too.
    pub(crate) shared: bool,
    /// The stack's own addresses, or else those of all links.
    pub(crate) addresses: Vec<IpNet>,
    /// The host's further addresses, if the stack shares them.
    local: Vec<IpNet>,
    /// The best first.
    table: Vec<Route>,
    /// Whether the kernel is asked about all that `table` lacks.
    asks_kernel: bool,
}

impl Default for Routes {
    fn default() -> Self {
        Self::new(&Network::default(), Some(&[]), &[])
    }
}

impl Routes {
    /// The host's network, for a stack with addresses of its `own` or, if none, the shared ones.
    /// It routes by its `gateways` and the network's list of routes.
    pub(crate) fn new(network: &Network, own: Option<&[IpNet]>, gateways: &[IpAddr]) -> Self {
        let defaults = gateways.iter().map(|&gateway| {
            let everywhere = IpNet::new_assert(unspecified(gateway), 0);
            Route::new(everywhere, Some(gateway), 0, true)
        });
        let mut routes = Self::asking_kernel(network, own);
        routes.asks_kernel = false;
        (routes.table).extend(defaults.chain(network.routes.iter().copied()));
        (routes.table).sort_by_key(|it| (Reverse(it.destination.prefix_len()), it.metric));
        routes
    }

    /// The same, for a stack that leaves all but its own subnets to the kernel.
    pub(crate) fn asking_kernel(network: &Network, own: Option<&[IpNet]>) -> Self {
        let links = network.all_links().into_owned();
        let on_link = own.unwrap_or_default().iter();
        let of_links = || links.iter().flat_map(|it| &it.addresses).copied().collect();
        Self {
            max_mtu: links.iter().map(|link| link.mtu).max().unwrap_or_default(),
            drops_closed: network.drops_closed,
            shared: own.is_none(),
            addresses: own.map_or_else(of_links, Vec::from),
            local: own.map_or_else(|| network.local.clone(), |_| Vec::new()),
            table: on_link
                .map(|it| Route::new(it.trunc(), None, 0, true))
                .collect(),
            asks_kernel: true,
            links,
        }
    }

    #[inline]
    pub(crate) fn link(&self, number: u8) -> &Link {
        (self.links.get(usize::from(number))).unwrap_or(&self.links[0])
    }

    /// Whether the kernel finds neighbours for the stack. It may have no address in an own subnet.
    pub(super) fn has_kernels_neighbours(&self) -> bool {
        self.asks_kernel && self.shared
    }

    #[inline]
    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|net| net.addr() == address)
            || self.local.iter().any(|net| net.contains(&address))
    }

    pub(crate) fn is_broadcast(&self, address: IpAddr) -> bool {
        let IpAddr::V4(v4) = address else {
            return false;
        };
        let of_subnet = |net: &IpNet| net.prefix_len() < 31 && net.broadcast() == address;
        v4.is_broadcast() || self.addresses.iter().any(of_subnet)
    }

    /// Whether `address` can be one host's on a wire.
    pub(crate) fn is_unicast(&self, address: IpAddr) -> bool {
        let special = address.is_multicast() || address.is_unspecified() || address.is_loopback();
        !special && address == address.to_canonical() && !self.is_broadcast(address)
    }

    /// The first link that has `address` in one of its subnets, or else the first of all.
    pub(crate) fn link_towards(&self, address: IpAddr) -> &Link {
        let is_its = |link: &&Link| link.addresses.iter().any(|net| net.contains(&address));
        self.links.iter().find(is_its).unwrap_or(self.link(0))
    }

    /// What becomes of a packet, unless that is for the kernel to say.
    #[inline]
    pub(super) fn decide(&self, query: &RouteQuery) -> Option<Decision> {
        match self.has_kernels_neighbours() {
            true => None,
            false => self.decide_by_table(query),
        }
    }

    fn decide_by_table(&self, query: &RouteQuery) -> Option<Decision> {
        let destination = query.destination;
        let mut hop = Hop::default();
        hop.is_broadcast = self.is_broadcast(destination);
        let mut of_links = self.links.iter().flat_map(|link| &link.addresses);
        let needs_no_route = hop.is_broadcast
            || destination.is_multicast()
            || is_link_scoped(destination)
            || of_links.any(|net| net.addr() == destination);
        if !needs_no_route {
            match self
                .table
                .iter()
                .find(|it| it.destination.contains(&destination))
            {
                Some(route) if route.shared => hop.gateway = route.gateway,
                Some(_) => return Some(Decision::Elsewhere),
                None if self.asks_kernel => return None,
                None => return Some(Decision::Refused(libc::ENETUNREACH)),
            }
        }
        let next_hop = hop.gateway.unwrap_or(destination);
        let link = match query.interface {
            // A device of the stack's own has no index, and any scope means it.
            index if index == 0 || self.link(0).index == 0 => Some(self.link_towards(next_hop)),
            index => self.links.iter().find(|link| link.index == index),
        };
        let Some(link) = link else {
            return Some(Decision::Elsewhere);
        };
        hop.link = link.number;
        hop.source = self.source(destination, next_hop);
        Some(Decision::Link(hop))
    }

    /// RFC 6724, section 5, rules 2 and 8, with the next hop's subnet between them as in Linux.
    pub(crate) fn source(&self, destination: IpAddr, hop: IpAddr) -> Option<IpAddr> {
        let candidates = self.addresses.iter().filter(|net| {
            let too_narrow = is_link_scoped(net.addr()) && !is_link_scoped(destination);
            net.addr().is_ipv4() == destination.is_ipv4() && !too_narrow
        });
        let best = candidates.min_by_key(|net| {
            let same_scope = is_link_scoped(net.addr()) == is_link_scoped(destination);
            let common = match (net.addr(), destination) {
                (IpAddr::V6(a), IpAddr::V6(b)) => common_prefix(a, b).min(net.prefix_len().into()),
                _ => 0,
            };
            Reverse((same_scope, net.contains(&hop), common))
        });
        best.map(IpNet::addr)
    }
}

/// Whether the kernel takes `address` to mean this host, whatever its interfaces.
pub(crate) fn is_loopback(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback() || address.is_unspecified()
}

#[inline]
pub(super) fn is_link_scoped(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local() || v6.segments()[0] & 0xff0f == 0xff02)
}

fn common_prefix(a: Ipv6Addr, b: Ipv6Addr) -> u32 {
    (a.to_bits() ^ b.to_bits()).leading_zeros()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Network {
        let route = |to: &str, via: Option<&str>, metric, shared| {
            let via = via.map(|via| via.parse().unwrap());
            Route::new(to.parse().unwrap(), via, metric, shared)
        };
        let addresses = [
            "192.0.2.1/26",
            "192.0.2.65/26",
            "fe80::1/64",
            "2001:db8:1::1/64",
            "2001:db8:2::1/64",
        ];
        let mut network = Network::default();
        network.index = 7;
        network.addresses = addresses.map(|net| net.parse().unwrap()).into();
        network.routes = vec![
            route("0.0.0.0/0", Some("192.0.2.129"), 100, false),
            route("0.0.0.0/0", Some("192.0.2.66"), 1, true),
            route("192.0.2.0/26", None, 0, true),
            route("192.0.2.128/26", None, 0, false),
            route("2001:db8::/32", Some("fe80::2"), 0, true),
        ];
        network
    }

    fn source_for(routes: &Routes, to: &str, interface: u32) -> Option<Result<IpAddr, Decision>> {
        let mut query = RouteQuery::new(to.parse().unwrap(), 6);
        query.interface = interface;
        Some(match routes.decide(&query)? {
            Decision::Link(hop) => Ok(hop.source.unwrap()),
            other => Err(other),
        })
    }

    #[test]
    fn each_destination_gets_its_way_and_source() {
        let routes = Routes::new(&host(), None, &[]);
        let from = |source: &str| Ok(source.parse().unwrap());
        for (to, interface, way) in [
            ("192.0.2.2", 0, from("192.0.2.1")),
            ("192.0.2.200", 0, from("192.0.2.65")),
            ("192.0.2.130", 0, Err(Decision::Elsewhere)),
            ("2001:db8:2:5::9", 0, from("2001:db8:2::1")),
            ("fe80::9", 7, from("fe80::1")),
            ("fe80::9", 8, Err(Decision::Elsewhere)),
            ("3fff::1", 0, Err(Decision::Refused(libc::ENETUNREACH))),
        ] {
            assert_eq!(source_for(&routes, to, interface), Some(way), "{to}");
        }
    }

    #[test]
    fn an_own_address_leaves_all_but_its_subnet_and_the_host_to_the_kernel() {
        let own: IpNet = "192.0.2.9/26".parse().unwrap();
        let routes = Routes::asking_kernel(&host(), Some(&[own]));
        for to in ["192.0.2.2", "192.0.2.65"] {
            assert_eq!(source_for(&routes, to, 0), Some(Ok(own.addr())));
        }
        assert_eq!(source_for(&routes, "192.0.2.200", 0), None);
    }
}
