//! Asks the kernel where services' packets go.
//!
//! No route or rule is interpreted here. The kernel decides for one packet, as it would for a socket
//! of the service's user, and the [`boundaries`] say for which other packets that holds. A service
//! keeps the answer until the [`follower`] publishes a change.

mod boundaries;
mod defaults;
mod follower;
mod ipsec;
pub(crate) mod report;

use std::io;
use std::net::{IpAddr, Ipv6Addr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use usnet_channel::Link;
use usnet_channel::bulletin::Change;
use usnet_channel::control::routing::{
    Answers, Class, Decision, Hop, MAX_NEIGHBOUR_QUESTIONS, MAX_ROUTE_QUESTIONS, Neighbour,
    NeighbourAnswer, Questions, RouteAnswer, RouteQuery, Spread,
};
use usnet_channel::control::{Code, Refusal};
use usnet_tapdev::{IpsecAction, Netlink, RouteChoice, RouteKey};

use self::boundaries::Boundaries;
pub(crate) use self::boundaries::SPECIAL;
use self::defaults::Defaults;
use self::follower::{Follower, Known};
use self::ipsec::Ipsec;

/// How long the [`Defaults`] are kept.
const DEFAULTS_LIFETIME: Duration = Duration::from_secs(1);
/// After reading all routes, the control thread has this many times as long for other work.
pub(crate) const REST_FACTOR: u32 = 10;

pub(crate) struct Router {
    netlink: Netlink,
    follower: Follower,
    links: Vec<Link>,
    ipsec: Ipsec,
    defaults: Defaults,
    defaults_until: Instant,
    /// The earliest time at which the boundaries are read anew.
    next_reading: Instant,
}

/// The kernel's decision for one packet, and what it rests on.
struct Finding {
    decision: Decision,
    chosen: Option<RouteChoice>,
    route: Option<RouteChoice>,
}

impl Router {
    pub(crate) fn start(links: &[Link]) -> io::Result<Self> {
        let now = Instant::now();
        let mut router = Self {
            netlink: Netlink::open()?,
            follower: Follower::start()?,
            links: Vec::new(),
            ipsec: Ipsec::default(),
            defaults: Defaults::default(),
            defaults_until: now,
            next_reading: now,
        };
        router.set_links(links);
        Ok(router)
    }

    pub(crate) fn set_links(&mut self, links: &[Link]) {
        self.links = links.into();
        let interfaces: Vec<_> = links.iter().map(|link| link.index).collect();
        let mut known = self.follower.known();
        if known.interfaces != interfaces {
            known.interfaces = interfaces;
            known.bulletin.publish(Change::Everything);
        }
    }

    /// The bulletin's file, for a client.
    pub(crate) fn bulletin(&self) -> Result<OwnedFd, Refusal> {
        let file = self.follower.known().bulletin.as_fd().try_clone_to_owned();
        file.map_err(|error| {
            let message = format!("cannot pass the bulletin on: {error}; see usnetd's limits");
            Refusal::new(Code::Other, message)
        })
    }

    pub(crate) fn resolve(&mut self, questions: &Questions, user: u32) -> Result<Answers, Refusal> {
        let Questions {
            routes, neighbours, ..
        } = questions;
        if routes.len() > MAX_ROUTE_QUESTIONS || neighbours.len() > MAX_NEIGHBOUR_QUESTIONS {
            let message = format!(
                "a request has at most {MAX_ROUTE_QUESTIONS} routes and \
                 {MAX_NEIGHBOUR_QUESTIONS} neighbours; split it"
            );
            return Err(Refusal::new(Code::Invalid, message));
        }
        let mut answers = Answers::default();
        answers.position = self.catch_up();
        for query in routes {
            let finding = self.find(query, user);
            let class = self.class_of(query, &finding);
            (answers.routes).push(RouteAnswer::new(finding.decision, class));
        }
        answers.neighbours = neighbours
            .iter()
            .map(|&it| self.use_neighbour(it))
            .collect();
        Ok(answers)
    }

    /// Returns a position of the bulletin before which every change has taken effect.
    fn catch_up(&mut self) -> u64 {
        let now = Instant::now();
        let mut known = self.follower.caught_up();
        let position = known.bulletin.position();
        let has_new_settings = std::mem::take(&mut known.has_new_settings);
        let has_changed = std::mem::take(&mut known.has_new_routes) || has_new_settings;
        let needs_reading = known.is_incomplete || known.removals >= Known::MANY_REMOVALS;
        let has_new_policies = std::mem::take(&mut known.has_new_policies);
        drop(known);
        if has_new_policies || self.ipsec.is_unknown {
            self.ipsec = Ipsec::read();
        }
        if has_changed && let Err(error) = self.netlink.await_changes() {
            log::warn!("{error}");
        }
        if has_new_settings || now >= self.defaults_until {
            self.defaults = Defaults::default();
            self.defaults_until = now + DEFAULTS_LIFETIME;
        }
        if needs_reading && now >= self.next_reading {
            self.read_boundaries();
            self.next_reading = Instant::now() + now.elapsed() * REST_FACTOR;
        }
        position
    }

    /// The follower adds those that come meanwhile.
    fn read_boundaries(&mut self) {
        let mut known = self.follower.known();
        known.boundaries = Boundaries::default();
        known.is_incomplete = false;
        known.removals = 0;
        drop(known);
        let add = |selector| self.follower.known().boundaries.add(selector);
        if let Err(error) = self.netlink.visit_selectors(add) {
            log::debug!("{error}");
            self.follower.known().is_incomplete = true;
        }
    }

    fn find(&mut self, query: &RouteQuery, user: u32) -> Finding {
        let mut key = RouteKey::new(query.destination, query.protocol, user);
        key.source = query.source;
        key.ports = query.ports;
        key.traffic_class = query.traffic_class;
        key.interface = query.interface;
        match self.choose(&mut key) {
            Ok(chosen) => Finding {
                decision: self.decide(&key, &chosen),
                chosen: Some(chosen),
                route: self.netlink.matching_route(&key).ok(),
            },
            Err(error) => Finding {
                decision: Decision::Refused(error.raw_os_error().unwrap_or(libc::ENETUNREACH)),
                chosen: None,
                route: None,
            },
        }
    }

    /// An IPv6 socket that finds no route picks a source all the same, and looks again with that,
    /// which `key` then has.
    fn choose(&mut self, key: &mut RouteKey) -> io::Result<RouteChoice> {
        if key
            .source
            .is_some_and(|it| it.is_ipv4() != key.destination.is_ipv4())
        {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        let first = self.netlink.choose_route(key);
        if first.is_ok() || key.source.is_some() || key.destination.is_ipv4() {
            return first;
        }
        match source_of_a_socket(key) {
            Ok(source) => key.source = Some(source),
            // Our own user may be refused for another reason than the service's.
            Err(error) if first.as_ref().is_err_and(has_no_route) => return Err(error),
            Err(_) => return first,
        }
        self.netlink.choose_route(key)
    }

    fn decide(&mut self, key: &RouteKey, chosen: &RouteChoice) -> Decision {
        let link = self
            .links
            .iter()
            .find(|link| link.index == chosen.interface);
        let link = match link {
            _ if chosen.is_local => return Decision::Local,
            Some(link) if !chosen.is_encapsulated => link,
            _ => return Decision::Elsewhere,
        };
        let (destination, name) = (key.destination, &link.interface);
        let narrow = |number: u32| u16::try_from(number).unwrap_or(u16::MAX);
        let mut hop = Hop::default();
        hop.link = link.number;
        hop.gateway = chosen.gateway;
        hop.is_broadcast = chosen.is_broadcast;
        hop.source = key.source.or(chosen.source);
        hop.mtu = (chosen.mtu.or_else(|| self.defaults.mtu(destination, name))).map(narrow);
        hop.advertised_mss = chosen.advertised_mss.map(narrow);
        hop.hop_limit = (chosen.hop_limit.and_then(|hops| hops.try_into().ok()))
            .or_else(|| self.defaults.hop_limit(destination, name));
        match (hop.source).map(|source| self.ipsec.action(key, source, link.index)) {
            Some(IpsecAction::Bypass) => Decision::Link(hop),
            Some(IpsecAction::Protect) => Decision::Elsewhere,
            Some(IpsecAction::Block) => Decision::Refused(libc::EPERM),
            None => Decision::Refused(libc::EADDRNOTAVAIL),
        }
    }

    fn class_of(&mut self, query: &RouteQuery, finding: &Finding) -> Class {
        let destination = query.destination;
        let known = self.follower.known();
        let (routes, policies) = (&known.boundaries, &self.ipsec.boundaries);
        let destinations = [routes, policies].map(|it| it.destinations_like(destination));
        let mut destinations = overlap(destinations);
        let [ports, policies_ports] = [routes, policies].map(|it| it.ports_like(query.ports));
        let ports = [0, 1].map(|end| overlap([ports[end], policies_ports[end]]));
        if known.is_incomplete || routes.is_irregular || policies.is_irregular {
            return Class::new(
                [destination; 2],
                query.ports.map(|it| [it; 2]),
                Spread::ByFlow,
            );
        }
        drop(known);
        if let (IpAddr::V6(destination), None) = (destination, query.source) {
            let alike = self
                .defaults
                .with_same_source(&mut self.netlink, destination);
            destinations = overlap([destinations, [alike.network(), alike.broadcast()]]);
        }
        // A redirect or a learnt MTU holds for one address, and so does a group's membership.
        let is_exception = match (finding.chosen, finding.route) {
            (_, Some(route)) if route.is_multipath => {
                let spread = self.defaults.multipath_spread(destination);
                return Class::new(destinations, ports, spread);
            }
            (Some(chosen), Some(route)) => {
                (chosen.gateway, chosen.mtu) != (route.gateway, route.mtu)
            }
            (chosen, _) => chosen.is_some(),
        };
        match is_exception || destination.is_multicast() {
            true => Class::new([destination; 2], ports, Spread::ByAddress),
            false => Class::new(destinations, ports, Spread::None),
        }
    }

    /// A service can have the kernel look for neighbours on the switch's links only.
    fn use_neighbour(&mut self, neighbour: Neighbour) -> NeighbourAnswer {
        let link = self.links.get(usize::from(neighbour.link));
        let entry = link.and_then(|link| {
            let entry = self.netlink.use_neighbour(link.index, neighbour.address);
            entry.inspect_err(|error| log::debug!("{error}")).ok()
        });
        let entry = entry.unwrap_or_default();
        NeighbourAnswer::new(entry.mac, entry.is_confirmed)
    }
}

fn overlap<T: Ord>([[first, last], [other_first, other_last]]: [[T; 2]; 2]) -> [T; 2] {
    [first.max(other_first), last.min(other_last)]
}

fn has_no_route(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NetworkUnreachable
}

/// Connecting a UDP socket sends nothing.
fn source_of_a_socket(key: &RouteKey) -> io::Result<IpAddr> {
    let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?;
    let mut to = std::net::SocketAddr::new(key.destination, key.ports[1]);
    if let std::net::SocketAddr::V6(to) = &mut to {
        to.set_scope_id(key.interface);
    }
    socket.connect(to)?;
    Ok(socket.local_addr()?.ip())
}
