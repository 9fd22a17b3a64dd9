//! Chooses the next hop and the source address.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use usnet_channel::{Network, Route};
use usnet_packet::ethernet::Mac;

use crate::family::unspecified;

/// How a destination is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    /// By the kernel's loopback.
    Local,
    /// By the kernel, through an interface that is not ours.
    OtherInterface,
    /// On our link, from this source address.
    Link(IpAddr),
    Unreachable,
}

/// The stack's view of the network.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Routes {
    pub(crate) mac: Mac,
    pub(crate) mtu: u16,
    /// The interface's index in the kernel, or 0.
    pub(crate) index: u32,
    pub(crate) link_up: bool,
    /// Whether the host's closed ports give no answer, so that one of ours would stand out.
    pub(crate) drops_closed: bool,
    /// Whether the addresses are the kernel's too.
    pub(crate) shared: bool,
    pub(crate) addresses: Vec<IpNet>,
    /// The best first.
    table: Vec<Route>,
}

impl Routes {
    /// The host's network, for a stack with addresses of its `own` or, if none, the shared ones.
    pub(crate) fn new(network: &Network, own: Option<&[IpNet]>, gateways: &[IpAddr]) -> Self {
        let on_link = own.unwrap_or_default().iter();
        let on_link = on_link.map(|net| Route::new(net.trunc(), None, 0, true));
        let defaults = gateways.iter().map(|&gateway| {
            let everywhere = IpNet::new_assert(unspecified(gateway), 0);
            Route::new(everywhere, Some(gateway), 0, true)
        });
        let mut table: Vec<_> = on_link.chain(defaults).collect();
        table.extend(&network.routes);
        table.sort_by_key(|route| (Reverse(route.destination.prefix_len()), route.metric));
        Self {
            mac: network.mac,
            mtu: network.mtu,
            index: network.index,
            link_up: network.link_up,
            drops_closed: network.drops_closed,
            shared: own.is_none(),
            addresses: own.unwrap_or(&network.addresses).to_vec(),
            table,
        }
    }

    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|net| net.addr() == address)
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

    /// The address as users see it: a link-local one names its interface.
    pub(crate) fn scoped(&self, mut address: SocketAddr) -> SocketAddr {
        if let SocketAddr::V6(v6) = &mut address
            && v6.ip().is_unicast_link_local()
        {
            v6.set_scope_id(self.index);
        }
        address
    }

    pub(crate) fn way(&self, to: SocketAddr) -> Way {
        let destination = to.ip().to_canonical();
        let scope = match to {
            SocketAddr::V6(v6) if is_link_scoped(destination) => v6.scope_id(),
            _ => 0,
        };
        if is_loopback(destination) || (self.shared && self.has_address(destination)) {
            return Way::Local;
        }
        if scope != 0 && self.index != 0 && scope != self.index {
            return Way::OtherInterface;
        }
        match self.next_hop(destination) {
            Some(hop) => (self.source(destination, hop)).map_or(Way::Unreachable, Way::Link),
            None if self.best(destination).is_some() => Way::OtherInterface,
            None => Way::Unreachable,
        }
    }

    /// The neighbour that takes packets for `destination`, if it is on our link.
    pub(crate) fn next_hop(&self, destination: IpAddr) -> Option<IpAddr> {
        let to_many = destination.is_multicast() || self.is_broadcast(destination);
        if to_many || is_link_scoped(destination) {
            return Some(destination);
        }
        let route = self.best(destination).filter(|route| route.shared)?;
        Some(route.gateway.unwrap_or(destination))
    }

    /// The neighbour that takes replies to `destination`, even if the kernel would use another
    /// interface: the conversation began on this one.
    pub(crate) fn reply_hop(&self, destination: IpAddr) -> Option<IpAddr> {
        self.next_hop(destination).or_else(|| {
            let mut ours = self.table.iter().filter(|route| route.shared);
            let route = ours.find(|route| route.destination.contains(&destination))?;
            Some(route.gateway.unwrap_or(destination))
        })
    }

    fn best(&self, destination: IpAddr) -> Option<&Route> {
        (self.table.iter()).find(|route| route.destination.contains(&destination))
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

fn is_link_scoped(address: IpAddr) -> bool {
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

    #[test]
    fn each_destination_gets_its_way_and_source() {
        let routes = Routes::new(&host(), None, &[]);
        let from = |source: &str| Way::Link(source.parse().unwrap());
        for (to, way) in [
            ("127.0.0.2:1", Way::Local),
            ("192.0.2.65:1", Way::Local),
            ("[::ffff:192.0.2.1]:1", Way::Local),
            ("192.0.2.2:1", from("192.0.2.1")),
            ("192.0.2.200:1", from("192.0.2.65")),
            ("192.0.2.130:1", Way::OtherInterface),
            ("[2001:db8:2:5::9]:1", from("2001:db8:2::1")),
            ("[fe80::9%7]:1", from("fe80::1")),
            ("[fe80::9%8]:1", Way::OtherInterface),
            ("[3fff::1]:1", Way::Unreachable),
        ] {
            assert_eq!(routes.way(to.parse().unwrap()), way, "{to}");
        }
    }

    #[test]
    fn an_own_address_reaches_the_shared_one_through_the_switch() {
        let own: IpNet = "192.0.2.9/26".parse().unwrap();
        let routes = Routes::new(&host(), Some(&[own]), &[]);
        let way = routes.way("192.0.2.1:1".parse().unwrap());
        assert_eq!(way, Way::Link(own.addr()));
    }
}
