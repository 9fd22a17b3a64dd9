//! The host's addresses beyond its links. Linux takes a packet for any of them on any interface, and
//! anycast and direct server return rely on that.

use std::net::IpAddr;

use ipnet::IpNet;
use usnet_tapdev::{LOOPBACK_INDEX, Netlink, Route, RouteKind};

use super::Error;
use crate::config::is_link_local;

pub(super) const LOCAL_TABLE: u32 = 255;
/// The most prefixes, so that they fit in a message to services.
const MAX_PREFIXES: usize = 512;
/// The most addresses in them, which leaves the links a quarter of those that the matcher holds.
const MAX_ADDRESSES: usize = 3072;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LocalAddresses {
    /// All that are served, the narrowest first.
    pub(crate) prefixes: Vec<IpNet>,
    /// Those of them whose interface leads to a network of its own, such as a VPN's.
    pub(crate) of_other_networks: Vec<IpAddr>,
    /// The first prefix that there was no room for.
    pub(super) left_out: Option<IpNet>,
}

impl LocalAddresses {
    /// The kernel keeps a `local` route for each of its addresses, as it does those of AnyIP.
    pub(super) fn read(netlink: &mut Netlink, routes: &[Route], link: u32) -> Result<Self, Error> {
        let is_wanted = |route: &&Route| {
            let address = route.destination.addr();
            route.kind == RouteKind::Local
                && matches!(route.table, LOCAL_TABLE | Route::MAIN_TABLE)
                && !(address.is_loopback() || is_link_local(address))
                && !(route.protocol == Route::BY_KERNEL && route.link == Some(link))
        };
        let mut routes: Vec<_> = routes.iter().filter(is_wanted).collect();
        let mut holders = vec![LOOPBACK_INDEX];
        if routes.iter().any(|it| it.link != Some(LOOPBACK_INDEX)) {
            let links = netlink.links()?.into_iter();
            let dummies = links.filter(|link| link.kind.as_deref() == Some("dummy"));
            holders.extend(dummies.map(|link| link.index));
        }
        let leads_elsewhere = |route: &Route| {
            route.protocol == Route::BY_KERNEL
                && route.link.is_some_and(|it| !holders.contains(&it))
        };
        routes.sort_by_key(|it| (size(it.destination), leads_elsewhere(it), it.destination));
        let (mut local, mut room) = (Self::default(), MAX_ADDRESSES);
        for route in routes {
            let prefix = route.destination;
            if size(prefix) > room || local.prefixes.len() == MAX_PREFIXES {
                local.left_out = Some(prefix);
                break;
            }
            if !local.prefixes.contains(&prefix) {
                room -= size(prefix);
                local.prefixes.push(prefix);
                (local.of_other_networks).extend(leads_elsewhere(route).then_some(prefix.addr()));
            }
        }
        Ok(local)
    }

    /// Each address as a network of its own.
    pub(crate) fn each(&self) -> impl Iterator<Item = IpNet> {
        (self.prefixes.iter()).flat_map(|it| it.subnets(it.max_prefix_len()).into_iter().flatten())
    }
}

fn size(prefix: IpNet) -> usize {
    let host_bits = prefix.max_prefix_len() - prefix.prefix_len();
    1_usize.checked_shl(host_bits.into()).unwrap_or(usize::MAX)
}
