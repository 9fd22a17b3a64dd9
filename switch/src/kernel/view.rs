//! The interface and the host's routes, as they are at one moment.

use usnet_channel::Network;
use usnet_channel::control::MAX_ROUTES;
use usnet_tapdev::{Address, Link, Mac, Netlink, Route, RouteKind};

use super::Error;
use super::plan::MARK;
use crate::config::is_link_local;

/// Beyond this many routes of a family, as in a table of the whole Internet, few are kept.
const ENOUGH_ROUTES: usize = 16_384;

/// Whether a route is the daemon's own, may compete with those, or stands for addresses.
fn is_vital(route: &Route) -> bool {
    route.protocol == MARK || route.destination.prefix_len() == 0 || route.kind == RouteKind::Local
}

pub(super) struct View {
    pub(super) link: Link,
    /// The interface's addresses.
    pub(super) addresses: Vec<Address>,
    /// The routes of all interfaces, best first for each destination.
    pub(super) routes: Vec<Route>,
}

impl View {
    pub(super) fn read(netlink: &mut Netlink, link: Link) -> Result<Self, Error> {
        let mut addresses = netlink.addresses()?;
        addresses.retain(|address| address.link == link.index);
        Ok(Self {
            link,
            addresses,
            routes: netlink
                .routes_where(|route, count| count < ENOUGH_ROUTES || is_vital(route))?,
        })
    }

    pub(super) fn leads_here(&self, route: &Route) -> bool {
        route.link == Some(self.link.index)
    }

    pub(super) fn link_local(&self) -> Option<Address> {
        let mut addresses = self.addresses.iter().copied();
        addresses.find(|address| is_link_local(address.net.addr()))
    }

    /// Deletes those of the daemon's own addresses and routes that the predicates pick.
    pub(super) fn remove_ours(
        &self,
        netlink: &mut Netlink,
        pick_address: impl Fn(&Address) -> bool,
        pick_route: impl Fn(&Route) -> bool,
    ) -> Result<(), Error> {
        for route in &self.routes {
            if route.protocol == MARK && self.leads_here(route) && pick_route(route) {
                netlink.delete_route(route)?;
            }
        }
        for address in &self.addresses {
            if address.protocol == MARK && pick_address(address) {
                netlink.delete_address(address)?;
            }
        }
        Ok(())
    }

    pub(super) fn network(&self, mac: Mac, link_up: bool) -> Network {
        let mut addresses: Vec<&Address> = self.addresses.iter().filter(|a| a.usable).collect();
        addresses.sort_by_key(|address| address.deprecated);

        let matters = |route: &&Route| {
            let elsewhere = !self.leads_here(route);
            let counts = match route.kind {
                RouteKind::Unicast | RouteKind::Unreachable => route.table == Route::MAIN_TABLE,
                // The host's addresses on other interfaces.
                RouteKind::Local => elsewhere,
                RouteKind::Other => false,
            };
            counts && !(elsewhere && is_link_local(route.destination.addr()))
        };
        let mut routes: Vec<&Route> = self.routes.iter().filter(matters).collect();
        if routes.len() > MAX_ROUTES {
            routes.sort_by_key(|route| (!self.leads_here(route), route.destination.prefix_len()));
            routes.truncate(MAX_ROUTES);
        }

        let mut network = Network::default();
        network.interface.clone_from(&self.link.name);
        network.index = self.link.index;
        network.mac = mac;
        network.mtu = self
            .link
            .mtu
            .min(super::plan::MAX_MTU)
            .try_into()
            .unwrap_or(u16::MAX);
        network.link_up = link_up;
        network.addresses = addresses.iter().map(|address| address.net).collect();
        network.routes.extend(routes.iter().map(|route| {
            let shared = self.leads_here(route);
            usnet_channel::Route::new(route.destination, route.gateway, route.metric, shared)
        }));
        network.links = network.all_links().into_owned();
        network
    }
}
