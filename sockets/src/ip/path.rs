//! From a packet's addresses and ports to its link, next hop and limits, and remembering those.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use usnet_channel::control::routing::{Decision, Hop, Neighbour, RouteQuery};
use usnet_packet::ethernet::{self, Mac};

use super::answers::Kept;
use super::held::Awaited;
use super::inquiry::{Asker, RECHECK};
use super::neighbours::Lookup;
use super::routes::{is_link_scoped, is_loopback};
use super::{DEFAULT_TTL, Ip};

/// The bits of a traffic class that are ECN's, and that routing ignores.
pub(super) const ECN_BITS: u8 = 0b11;
/// The most link-local peers whose link is remembered until their first answer.
const MAX_SCOPED_PEERS: usize = 4096;

/// How a destination is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    /// By the kernel's loopback.
    Local,
    /// By the kernel, through an interface that is not ours.
    OtherInterface,
    /// By one of our links, from this source address.
    Link(IpAddr),
    /// The same, to every host on the link.
    Broadcast(IpAddr),
    Refused(Errno),
    /// The kernel is being asked.
    Unknown,
}

/// How a packet leaves.
#[derive(Clone, Copy)]
pub(crate) struct Egress {
    pub(crate) link: u8,
    pub(crate) to: Mac,
    pub(super) mtu: u16,
    pub(super) advertised_mss: Option<u16>,
    pub(super) hop_limit: u8,
}

/// Why a packet cannot leave.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    Awaits(Awaited),
    NoNeighbour,
    OtherInterface,
    Refused(Errno),
}

/// A remembered [`Egress`], which spares each packet of a flow the look-ups.
#[derive(Clone, Copy, Default)]
pub(crate) struct Path {
    state: State,
    /// [`Ip::routes_version`] when the route was last looked up.
    routes_version: u32,
    /// The index of the interface that is the peer's scope, or 0.
    pub(super) interface: u32,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Unknown,
    Known {
        egress: Egress,
        traffic_class: u8,
        health: Health,
        is_unbound: bool,
        generation: u32,
        until: Duration,
    },
    /// The route or neighbour is being asked for, and a neighbour's failure will be reported.
    Waiting { since: Duration, is_unbound: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Sure,
    Doubted,
    /// The neighbour was doubted, and the connection has made progress since.
    Confirmed,
}

impl Path {
    /// Takes note that the peer has sent new data, or acknowledged ours.
    pub(crate) fn note_progress(&mut self) {
        if let State::Known { health, until, .. } = &mut self.state
            && *health == Health::Doubted
        {
            *health = Health::Confirmed;
            *until = Duration::ZERO;
        }
    }

    /// Where the flow's packets last went.
    #[inline]
    pub(crate) fn last_egress(&self) -> Option<Egress> {
        match self.state {
            State::Known { egress, .. } => Some(egress),
            _ => None,
        }
    }

    fn is_unbound(&self) -> bool {
        match self.state {
            State::Known { is_unbound, .. } | State::Waiting { is_unbound, .. } => is_unbound,
            State::Unknown => false,
        }
    }
}

impl Ip {
    /// The query for a packet to `to`, whose scope counts.
    #[inline]
    pub(crate) fn query(
        &self,
        protocol: u8,
        from: SocketAddr,
        to: SocketAddr,
        class: u8,
    ) -> RouteQuery {
        let mut query = RouteQuery::new(to.ip().to_canonical(), protocol);
        let source = from.ip().to_canonical();
        query.source = (!source.is_unspecified()).then_some(source);
        query.ports = [from.port(), to.port()];
        query.traffic_class = class & !ECN_BITS;
        query.interface = self.scope_of(to);
        query
    }

    /// The index of the interface that `peer` is on, or 0 if its address needs none.
    #[inline]
    fn scope_of(&self, peer: SocketAddr) -> u32 {
        match peer {
            _ if !is_link_scoped(peer.ip()) => 0,
            SocketAddr::V6(v6) if v6.scope_id() != 0 => v6.scope_id(),
            _ => (self.scoped_peers.get(&peer).copied()).unwrap_or(self.routes.link(0).index),
        }
    }

    /// Remembers the interface of a link-local `peer`, since TCP knows of none.
    pub(super) fn note_scope(&mut self, peer: SocketAddr, interface: u32) {
        if self.scoped_peers.len() >= MAX_SCOPED_PEERS {
            self.scoped_peers.clear();
        }
        self.scoped_peers.insert(peer, interface);
    }

    /// Until the routes change, Linux keeps an IPv6 socket on the route that it found before it had
    /// a source address. For a socket that connects by `query`, this is the version that it lasts for.
    pub(crate) fn unbound_in(&self, query: &RouteQuery) -> Option<u32> {
        (query.source.is_none() && query.destination.is_ipv6()).then_some(self.routes_version)
    }

    pub(crate) fn routes_version(&self) -> u32 {
        self.routes_version
    }

    /// The path of a connection that begins by the answer to `query`.
    pub(crate) fn connected_path(&self, query: &RouteQuery) -> Path {
        Path {
            state: State::Waiting {
                since: self.now,
                is_unbound: self.unbound_in(query).is_some(),
            },
            routes_version: self.routes_version,
            interface: query.interface,
        }
    }

    /// The index of the interface that is the scope of a connection's link-local addresses.
    pub(crate) fn interface_of(&self, path: &Path) -> u32 {
        match path.interface {
            0 => {
                self.routes
                    .link(path.last_egress().map_or(0, |it| it.link))
                    .index
            }
            index => index,
        }
    }

    pub(crate) fn way(&mut self, query: &RouteQuery) -> Way {
        let destination = query.destination;
        if is_loopback(destination) || (self.routes.shared && self.routes.has_address(destination))
        {
            return Way::Local;
        }
        self.heed_changes();
        match self.decide(query, Asker::Socket).map(|kept| kept.decision) {
            None => Way::Unknown,
            Some(Decision::Link(hop)) => match query.source.or(hop.source) {
                Some(source) if hop.is_broadcast => Way::Broadcast(source),
                Some(source) => Way::Link(source),
                None => Way::Refused(Errno::NETUNREACH),
            },
            Some(Decision::Local) => Way::Local,
            Some(Decision::Refused(errno)) => Way::Refused(to_errno(errno)),
            Some(_) => Way::OtherInterface,
        }
    }

    fn decide(&mut self, query: &RouteQuery, asker: Asker) -> Option<Kept> {
        if let Some(decision) = self.routes.decide(query) {
            let until = Duration::MAX;
            return Some(Kept { decision, until });
        }
        if self.routes.shared {
            return self.inquiry.route(self.now, query, asker);
        }
        // The kernel would refuse a source that is not its own.
        let mut asked = *query;
        asked.source = None;
        let mut kept = self.inquiry.route(self.now, &asked, asker)?;
        if let Decision::Link(hop) = &mut kept.decision {
            let next_hop = hop.gateway.unwrap_or(query.destination);
            hop.source = self.routes.source(query.destination, next_hop);
        }
        Some(kept)
    }

    /// What `path` remembers, if that still holds.
    #[inline]
    pub(super) fn current(&self, path: &Path, class: u8) -> Option<Egress> {
        match path.state {
            State::Known {
                egress,
                traffic_class,
                generation,
                until,
                ..
            } if generation == self.generation && self.now < until && traffic_class == class => {
                Some(egress)
            }
            _ => None,
        }
    }

    /// Looks up how the packet of `query` leaves, and its source. `path` must always be its flow's.
    pub(super) fn resolve(
        &mut self,
        mut query: RouteQuery,
        asker: Asker,
        path: &mut Path,
    ) -> Result<(Egress, Option<IpAddr>), Obstacle> {
        let has_same_routes = path.routes_version == self.routes_version;
        let is_unbound = has_same_routes && path.is_unbound();
        if is_unbound {
            query.source = None;
        }
        let kept = self.decide(&query, asker);
        // A flood may have pushed the answer out, but has not made it wrong.
        if let State::Known {
            egress,
            traffic_class,
            generation,
            until,
            ..
        } = &mut path.state
            && (kept, *generation, *traffic_class) == (None, self.generation, query.traffic_class)
        {
            *until = self.now + RECHECK;
            return Ok((*egress, query.source));
        }
        path.routes_version = self.routes_version;
        let since = match path.state {
            State::Waiting { since, .. } => since,
            _ => self.now,
        };
        let before = std::mem::replace(&mut path.state, State::Waiting { since, is_unbound });
        let kept = kept.ok_or(Obstacle::Awaits(Awaited::Route))?;
        let hop = match kept.decision {
            Decision::Link(hop) => hop,
            Decision::Refused(errno) => return Err(Obstacle::Refused(to_errno(errno))),
            _ => return Err(Obstacle::OtherInterface),
        };
        let neighbour = Neighbour {
            link: hop.link,
            address: hop.gateway.unwrap_or(query.destination),
        };
        if matches!(before, State::Known { health: Health::Confirmed, egress, .. } if Some(egress.to) == self.neighbours.last_known(neighbour))
        {
            self.neighbours.confirm(self.now, neighbour);
        } else if self.neighbours.has_failed_since(neighbour, since) {
            path.state = State::Unknown;
            return Err(Obstacle::NoNeighbour);
        }
        let (to, until, health) = match self.look_up(neighbour, hop.is_broadcast) {
            Lookup::Found(mac, until) => (mac, until, Health::Sure),
            Lookup::Doubted(mac, until) => (mac, until, Health::Doubted),
            Lookup::Pending => return Err(Obstacle::Awaits(Awaited::Neighbour(neighbour))),
        };
        let egress = self.egress(hop, to);
        path.state = State::Known {
            egress,
            traffic_class: query.traffic_class,
            health,
            is_unbound,
            generation: self.generation,
            until: until.min(kept.until),
        };
        Ok((egress, query.source.or(hop.source)))
    }

    fn egress(&self, hop: Hop, to: Mac) -> Egress {
        let link_mtu = self.routes.link(hop.link).mtu;
        Egress {
            link: hop.link,
            to,
            mtu: hop.mtu.map_or(link_mtu, |mtu| mtu.min(link_mtu)),
            advertised_mss: hop.advertised_mss,
            hop_limit: hop.hop_limit.unwrap_or(DEFAULT_TTL),
        }
    }

    fn look_up(&mut self, neighbour: Neighbour, is_broadcast: bool) -> Lookup {
        let link = self.routes.link(neighbour.link);
        let is_ours = |address| match is_link_scoped(address) && self.routes.shared {
            true => link.addresses.iter().any(|net| net.addr() == address),
            false => self
                .routes
                .addresses
                .iter()
                .any(|net| net.addr() == address),
        };
        let mac = if is_broadcast {
            ethernet::BROADCAST
        } else if neighbour.address.is_multicast() {
            ethernet::multicast_mac(neighbour.address)
        } else if is_ours(neighbour.address) {
            link.mac
        } else {
            return self.neighbours.lookup(self.now, neighbour);
        };
        Lookup::Found(mac, Duration::MAX)
    }
}

fn to_errno(number: i32) -> Errno {
    match number {
        1..4096 => Errno::from_raw_os_error(number),
        _ => Errno::NETUNREACH,
    }
}

/// The address as users see it: a link-local one names its `interface`.
pub(crate) fn scoped(mut address: SocketAddr, interface: u32) -> SocketAddr {
    if let SocketAddr::V6(v6) = &mut address
        && v6.ip().is_unicast_link_local()
    {
        v6.set_scope_id(interface);
    }
    address
}
