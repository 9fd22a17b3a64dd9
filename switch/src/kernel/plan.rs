//! What the interface should have, and the steps from what it has to that.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use usnet_tapdev::{Address, Mac, Netlink, Route};

use super::Error;
use super::heritage::Heritage;
use super::view::View;
use crate::config::{DEFAULT_MTU, LinkKind, Nic, Settings, is_link_local};

/// The inner leg has no SACK, so a frame that a full queue drops can cost the kernel a timeout.
const SHIELD_QUEUE_LEN: u32 = 8192;

/// The `proto` of the daemon's own addresses, routes and rules, by which the next daemon knows them.
pub(super) const MARK: u8 = 117;
pub(super) const MAX_MTU: u32 = 9000;

/// What the settings and the card's record ask of the kernel's interface.
pub(crate) struct Plan {
    pub(crate) mtu: u32,
    /// What a record has of the interface that this one stands in for.
    pub(super) heritage: Option<Heritage>,
    /// The cards under the link, or under its parent.
    pub(super) nics: Vec<Nic>,
    pub(super) kind: LinkKind,
    /// A VLAN's is its parent's MTU.
    pub(super) max_mtu: u32,
    /// Added to its routes' metrics, so that of two links' default routes the earlier one's wins.
    rank: u32,
    pub(super) interface: String,
    pub(super) remove_on_exit: bool,
    /// How many of the kernel's frames may wait, if not as many as Linux chooses.
    pub(super) queue_len: Option<u32>,
    addresses: Vec<IpNet>,
    /// The last that Linux made. It makes none in place of one that is deleted.
    link_local: Option<Address>,
    /// One per destination, those on the link first.
    routes: Vec<Route>,
}

impl Plan {
    /// The plan for the link at `position`. A VLAN needs the plan of its `parent`.
    pub(crate) fn new(
        settings: &Settings,
        position: usize,
        parent: Option<&Self>,
    ) -> Result<Self, Error> {
        let link = &settings.links[position];
        let nics = parent.map_or(link.nics(), |parent| &parent.nics);
        let heritage = Heritage::find(settings, position)?;
        let present = Netlink::open()?.find_link(&link.interface)?;
        let mtu = (link.mtu)
            .or(present.map(|link| link.mtu))
            .or(heritage.as_ref().map(|heritage| heritage.former.mtu));
        let max_mtu = parent.map_or(MAX_MTU, |parent| parent.mtu);
        let mut plan = Self {
            mtu: mtu
                .unwrap_or(parent.map_or(DEFAULT_MTU, |parent| parent.mtu))
                .min(max_mtu),
            max_mtu,
            heritage,
            nics: nics.to_vec(),
            kind: link.kind.clone(),
            rank: position.try_into().unwrap_or(u32::MAX),
            interface: link.interface.clone(),
            remove_on_exit: settings.cleanup_on_exit,
            queue_len: settings.shield.then_some(SHIELD_QUEUE_LEN),
            addresses: link.addresses.clone(),
            link_local: None,
            routes: Vec::new(),
        };
        for net in plan.addresses.clone() {
            if net.prefix_len() < net.max_prefix_len() {
                let mut route = Route::on_link(0, net);
                // Or IPv4 would send from the interface's first address, whatever its network.
                route.source = Some(net.addr()).filter(IpAddr::is_ipv4);
                plan.add_route(route);
            }
        }
        for &gateway in &link.gateways {
            let mut route = Route::default_via(0, gateway);
            let near = plan.addresses.iter().any(|net| net.contains(&gateway));
            route.onlink = !near && !is_link_local(gateway);
            plan.add_route(route);
        }
        plan.routes.sort_by_key(|route| route.gateway.is_some());
        Ok(plan)
    }

    /// Whether it is the first link's, whose routes are the ones that services are told of.
    pub(super) fn is_first(&self) -> bool {
        self.rank == 0
    }

    fn add_route(&mut self, mut route: Route) {
        if self.routes.iter().any(|other| compete(other, &route)) {
            return;
        }
        route.protocol = MARK;
        // The lowest there is: to IPv6, 0 means 1024.
        route.metric = u32::from(route.destination.addr().is_ipv6()) + self.rank;
        self.routes.push(route);
    }

    /// Deletes what an earlier daemon configured and this one was not asked for. A daemon that
    /// was given no address carries on with what it finds.
    pub(super) fn remove_stale(&self, netlink: &mut Netlink, view: &View) -> Result<(), Error> {
        let planned = |route: &Route| self.routes.iter().find(|ours| compete(ours, route));
        let replaces_all = !self.addresses.is_empty();
        view.remove_ours(
            netlink,
            |address| replaces_all && !self.addresses.contains(&address.net),
            |route| planned(route).map_or(replaces_all, |ours| ours.gateway != route.gateway),
        )
    }

    /// Remembers the link-local address, without which planned IPv6 addresses stop working:
    /// routers and snooping switches heed only solicitations and reports that come from one.
    pub(super) fn note_link_local(&mut self, view: &View) {
        let has_ipv6 = self.addresses.iter().any(|net| net.addr().is_ipv6())
            || self.heritage.as_ref().is_some_and(Heritage::has_ipv6);
        if let Some(address) = view.link_local().filter(|found| has_ipv6 && found.usable) {
            self.link_local = Some(address);
        }
    }

    /// What must be done, in order, for `view` to be as planned.
    pub(super) fn fixes(&self, view: &View, mac: Mac) -> Vec<Fix> {
        let link = &view.link;
        let mut fixes = Vec::new();
        fixes.extend((link.mac != Some(mac)).then_some(Fix::Mac(mac)));
        fixes.extend((link.mtu > self.max_mtu).then_some(Fix::Mtu(self.max_mtu)));
        fixes.extend((!link.up).then_some(Fix::Up));
        let present = |ip| {
            view.addresses
                .iter()
                .any(|address| address.net.addr() == ip)
        };
        let missing = self.addresses.iter().filter(|net| !present(net.addr()));
        fixes.extend(missing.copied().map(Fix::Address));
        // An interface that comes up gets a new one.
        if link.up && link.carrier && view.link_local().is_none() {
            fixes.extend(self.link_local.map(Fix::LinkLocal));
        }
        let losing = self.routes.iter().filter(|route| !wins(view, route));
        fixes.extend(losing.copied().map(Fix::Route));
        fixes
    }
}

fn compete(a: &Route, b: &Route) -> bool {
    (a.table, a.destination) == (b.table, b.destination)
}

/// Whether the best route to this one's destination leads through the interface, whoever added it.
/// Daemons on several cards do not fight over first place.
fn wins(view: &View, route: &Route) -> bool {
    let rivals = view.routes.iter().filter(|other| compete(other, route));
    let mut rivals = rivals.filter(|other| other.protocol != MARK || view.leads_here(other));
    rivals.next().is_some_and(|best| view.leads_here(best))
}

/// One step towards the plan.
#[derive(Clone, Copy, Debug)]
pub(super) enum Fix {
    Mac(Mac),
    Mtu(u32),
    Up,
    Address(IpNet),
    LinkLocal(Address),
    Route(Route),
}

impl Fix {
    pub(super) fn apply(self, netlink: &mut Netlink, index: u32) -> usnet_tapdev::Result<()> {
        match self {
            Self::Mac(mac) => netlink.set_mac(index, mac),
            Self::Mtu(mtu) => netlink.set_mtu(index, mtu),
            Self::Up => netlink.set_up(index, true),
            Self::Address(net) => {
                let mut address = Address::new(index, net);
                address.protocol = MARK;
                netlink.add_address(&address)
            }
            Self::LinkLocal(mut address) => {
                address.link = index;
                netlink.add_address(&address)
            }
            Self::Route(mut route) => {
                route.link = Some(index);
                // Only a new route goes before others of the same metric.
                netlink.delete_route(&route)?;
                netlink.add_route(&route)
            }
        }
    }
}

impl fmt::Display for Fix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mac(_) => f.write_str("the card's MAC address"),
            Self::Mtu(mtu) => write!(f, "an MTU of at most {mtu}"),
            Self::Up => f.write_str("the state up"),
            Self::Address(net) => write!(f, "the address {net}"),
            Self::LinkLocal(address) => write!(f, "the address {}", address.net),
            Self::Route(route) => write!(f, "the route to {route}"),
        }
    }
}
