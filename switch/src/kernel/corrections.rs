//! Makes a list of routes agree with the kernel, for the stacks that go by that list and cannot ask.
//!
//! The list is the main table, which a VPN's rule overrides. So the kernel is asked about one address
//! of each prefix that any route or rule names, and where it disagrees the list gets a route.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::IpAddr;

use ipnet::{IpAdd, IpNet};
use usnet_channel::Route;
use usnet_channel::control::MAX_ROUTES;
use usnet_packet::protocol::TCP;
use usnet_tapdev::{Netlink, RouteKey, RouteKind};

use super::Error;
use super::local::LOCAL_TABLE;
use super::view::View;
use crate::routing::SPECIAL;

/// One list serves all, so it is that of a user for whom no rule makes an exception.
const NOBODY: u32 = 65_534;

pub(super) fn apply(
    routes: &mut Vec<Route>,
    view: &View,
    netlink: &mut Netlink,
) -> Result<(), Error> {
    let special = Vec::from_iter(SPECIAL.iter().flat_map(|it| it.parse::<IpNet>()));
    let mut named = BTreeSet::from_iter(netlink.rule_destinations()?);
    let leading = view
        .routes
        .iter()
        .filter(|it| it.table != LOCAL_TABLE && it.kind != RouteKind::Local);
    named.extend(leading.map(|it| it.destination));
    named.retain(|prefix| !special.iter().any(|it| it.contains(prefix)));
    let mut all = named.clone();
    all.extend(view.routes.iter().map(|it| it.destination).chain(special));

    // A correction also covers narrower prefixes, so those come after it.
    let mut named = Vec::from_iter(named);
    named.sort_by_key(IpNet::prefix_len);
    for prefix in named.into_iter().take(2 * MAX_ROUTES) {
        let Some(address) = sample(prefix, &all) else {
            continue;
        };
        let choice = match netlink.choose_route(&RouteKey::new(address, TCP, NOBODY)) {
            Ok(choice) => Some(choice),
            // There may be a route for the stack's source address.
            Err(error) if error.kind() == ErrorKind::NetworkUnreachable => continue,
            Err(_) => None,
        };
        let here = choice.filter(|it| it.interface == view.link.index && !it.is_encapsulated);
        let matching = routes.iter().filter(|it| it.destination.contains(&address));
        let listed = matching.min_by_key(|it| (Reverse(it.destination.prefix_len()), it.metric));
        if listed.is_some_and(|it| it.shared) != here.is_some() {
            // Of two with the same metric, the earlier wins.
            let gateway = here.and_then(|it| it.gateway);
            routes.insert(0, Route::new(prefix, gateway, 0, here.is_some()));
        }
    }
    routes.truncate(MAX_ROUTES);
    Ok(())
}

/// The first address of `prefix` that is in no narrower one of `all`.
fn sample(prefix: IpNet, all: &BTreeSet<IpNet>) -> Option<IpAddr> {
    let mut address = prefix.network();
    for inner in all.range(prefix..).filter(|&&it| it != prefix) {
        match inner.broadcast() {
            _ if inner.network() > address => break,
            last if last < address => {}
            last if last == prefix.broadcast() => return None,
            IpAddr::V4(last) => address = last.saturating_add(1).into(),
            IpAddr::V6(last) => address = last.saturating_add(1).into(),
        }
    }
    Some(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_avoids_every_narrower_prefix() {
        let all = "0.0.0.0/0 0.0.0.0/1 9.0.0.0/8 128.0.0.0/32 192.0.2.0/31 192.0.2.0/32 \
                   192.0.2.1/32 ::/0 ::/127";
        let all = BTreeSet::from_iter(all.split(' ').map(|it| it.parse::<IpNet>().unwrap()));
        for (prefix, expected) in [
            ("0.0.0.0/0", "128.0.0.1"),
            ("0.0.0.0/1", "0.0.0.0"),
            ("192.0.2.0/31", "none"),
            ("::/0", "::2"),
        ] {
            assert_eq!(sample(prefix.parse().unwrap(), &all), expected.parse().ok());
        }
    }
}
