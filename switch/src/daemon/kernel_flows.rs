//! Tells the workers of the kernel's connections, so that they last however long they are silent,
//! outlive a restart, and get their replies even if their own packets leave by another interface.
//!
//! The kernel is asked at fixed times, or speaks by itself. No packet from the wire has it asked.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use usnet_matcher::{Connection, Matcher};
use usnet_packet::protocol::{ICMP, ICMPV6, TCP, UDP};
use usnet_tapdev::{
    ConnectionWatcher, KernelSocket, Netlink, RouteKind, SocketState, TrackedConnection,
};

use super::fabric::Fabric;
use super::links::Links;
use super::{Error, Source};
use crate::config::is_link_local;
use crate::worker::Worker;

/// How often all of the kernel's connections are listed.
const LISTING_INTERVAL: Duration = Duration::from_secs(30);
/// How often, at most, a host with other interfaces is searched for sockets that are calling.
const SEARCH_INTERVAL: Duration = Duration::from_millis(200);
/// After a search there is a pause of this many times its length, up to [`MAX_PAUSE`].
const SEARCH_PAUSE: u32 = 100;
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// How many connections a worker is given between two turns.
const PER_CALL: usize = 256;
/// How many answers about routes are remembered.
const MAX_PEERS: usize = 4096;

pub(super) struct KernelFlows {
    netlink: Netlink,
    watcher: Option<ConnectionWatcher>,
    /// The indexes of the links' interfaces.
    links: Vec<u32>,
    /// The host's addresses on networks that no link leads to, such as a VPN's.
    of_other_networks: Vec<IpAddr>,
    /// Whether an interface besides the links has an address, or `None` until that is looked up again.
    has_other_ways: Option<bool>,
    /// Whether each of some peers may be beyond a link.
    peers: HashMap<IpAddr, bool>,
    is_first_listing: bool,
    next_listing: Instant,
    next_search: Instant,
}

impl KernelFlows {
    /// Opens the flows of the connections that an earlier daemon let through.
    pub(super) fn start(fabric: &Fabric, links: &Links) -> Result<Self, Error> {
        let now = Instant::now();
        let mut flows = Self {
            netlink: Netlink::open()?,
            watcher: None,
            links: Vec::new(),
            of_other_networks: Vec::new(),
            has_other_ways: None,
            peers: HashMap::new(),
            is_first_listing: true,
            next_listing: now + LISTING_INTERVAL,
            next_search: now,
        };
        flows.follow(links);
        flows.list(fabric)?;
        Ok(flows)
    }

    /// Forgets what it has learnt of interfaces and routes, which may have changed.
    pub(super) fn follow(&mut self, links: &Links) {
        let network = links.network();
        (self.of_other_networks).clone_from(&links.local().of_other_networks);
        self.links = network.all_links().iter().map(|link| link.index).collect();
        self.has_other_ways = None;
        self.peers.clear();
    }

    /// Does what is due. `poll` is to report [`Source::Connections`].
    pub(super) fn tick(&mut self, fabric: &Fabric, poll: &Registry, now: Instant) {
        let mut outcome = Ok(());
        if now >= self.next_search {
            outcome = self.search(fabric, poll);
            self.next_search = match outcome {
                Ok(()) => now + (now.elapsed() * SEARCH_PAUSE).clamp(SEARCH_INTERVAL, MAX_PAUSE),
                Err(_) => now + LISTING_INTERVAL,
            };
        }
        if now >= self.next_listing {
            self.next_listing = now + LISTING_INTERVAL;
            outcome = outcome.and(self.list(fabric));
        }
        if let Err(error) = outcome {
            log::warn!("{error}");
        }
    }

    /// Opens flows for some of the connections that the kernel has announced, and tells whether
    /// there may be more.
    pub(super) fn heed_kernel(&mut self, fabric: &Fabric) -> bool {
        let taken = self.watcher.as_mut().map(|watcher| watcher.take(PER_CALL));
        let taken = taken.and_then(|taken| taken.inspect_err(|error| log::warn!("{error}")).ok());
        let announced = taken.unwrap_or_default();
        let begun = announced.iter().filter_map(|it| begun_here(it, fabric));
        self.open(fabric, begun.collect());
        announced.len() >= PER_CALL
    }

    /// Keeps the flows of the kernel's live sockets and tracked connections, and lets the others
    /// expire.
    pub(super) fn list(&mut self, fabric: &Fabric) -> Result<(), Error> {
        let Some(began) = fabric.workers()[0].call(|worker| worker.now()) else {
            return Ok(());
        };
        // Sockets are still worth listing on a kernel that cannot list these.
        let tracked = usnet_tapdev::tracked_connections();
        let tracked = tracked.inspect_err(|error| log::warn!("{error}"));
        let (mut own, mut forwarded) = (Vec::new(), Vec::new());
        for connection in tracked.iter().flatten() {
            let is_hosts = !connection.is_translated() && is_shared(connection.original[0], fabric);
            let list = if is_hosts { &mut own } else { &mut forwarded };
            list.extend(begun_here(connection, fabric));
            forwarded.extend(published(connection, fabric));
        }
        own.retain(|connection| connection.protocol != TCP);
        // Connection tracking outlasts a socket, so a flow that the kernel has closed stays closed.
        if std::mem::take(&mut self.is_first_listing) {
            forwarded.append(&mut own);
        }
        let missing = in_turns(fabric, &forwarded, Matcher::keep_tracked_flows).concat();
        // What a peer has begun must not count as the kernel's call, which may be exempt from the shield.
        let by_peers = tracked.iter().flatten().filter(|it| it.protocol == TCP);
        let by_peers: HashSet<_> = by_peers.flat_map(|it| published(it, fabric)).collect();
        let (by_peers, missing): (Vec<_>, _) = missing
            .into_iter()
            .partition(|it| by_peers.contains(it) && self.faces_wire(it, fabric));
        in_turns(fabric, &by_peers, Matcher::keep_kernel_flows);
        own.extend(self.open(fabric, missing));

        let sockets = connections(usnet_tapdev::tcp_and_udp_sockets()?);
        let (shared, others): (Vec<_>, Vec<_>) =
            sockets.partition(|socket| self.faces_wire(socket, fabric));
        own.extend(others);
        in_turns(fabric, &own, Matcher::keep_tracked_flows);
        in_turns(fabric, &shared, Matcher::keep_kernel_flows);
        fabric.workers()[0].call(move |worker| worker.matcher().finish_kernel_listing(began));
        Ok(())
    }

    /// Finds what the kernel has begun by other interfaces, even if it tracks no connections.
    fn search(&mut self, fabric: &Fabric, poll: &Registry) -> Result<(), Error> {
        if self.has_other_ways.is_none() {
            let mut addresses = self.netlink.addresses()?.into_iter();
            self.has_other_ways = Some(addresses.any(|address| {
                let ip = address.net.addr();
                !self.links.contains(&address.link) && !ip.is_loopback() && !is_link_local(ip)
            }));
        }
        if self.has_other_ways != Some(true) {
            return Ok(());
        }
        if self.watcher.is_none()
            && let Some(watcher) = ConnectionWatcher::open()?
        {
            let source = &mut SourceFd(&watcher.as_fd().as_raw_fd());
            poll.register(source, Source::Connections.into(), Interest::READABLE)?;
            self.watcher = Some(watcher);
            // Those that began before are found by a listing.
            self.is_first_listing = true;
            self.next_listing = Instant::now();
        }
        let calling = connections(usnet_tapdev::calling_sockets()?);
        self.open(fabric, calling.collect());
        Ok(())
    }

    /// Opens flows for those of `begun` whose replies can come by a link, and returns them.
    fn open(&mut self, fabric: &Fabric, mut begun: Vec<Connection>) -> Vec<Connection> {
        begun.retain(|it| self.faces_wire(it, fabric) || self.may_be_beyond_link(it.remote.ip()));
        if in_turns(fabric, &begun, Matcher::open_kernel_flows).contains(&true) {
            fabric.call_all(Worker::forward_early_replies);
        }
        begun
    }

    /// Whether the wire's peers know this host by the local address of `connection`.
    fn faces_wire(&self, connection: &Connection, fabric: &Fabric) -> bool {
        let local = connection.local;
        is_shared(local, fabric) && !self.of_other_networks.contains(&local.ip())
    }

    /// False for the host itself, and for what is right on another interface, such as a container
    /// or the inside of a VPN. The wire must not be able to speak for those.
    fn may_be_beyond_link(&mut self, peer: IpAddr) -> bool {
        if self.peers.len() >= MAX_PEERS {
            self.peers.clear();
        }
        *self.peers.entry(peer).or_insert_with(|| {
            // Without a route for everyone, there may still be one for some sources.
            self.netlink.route_to(peer).ok().is_none_or(|route| {
                let is_by_link = route.link.is_some_and(|link| self.links.contains(&link));
                route.kind == RouteKind::Unicast && (is_by_link || route.gateway.is_some())
            })
        })
    }
}

/// The connections of the kernel's sockets, and both sides of those that it translates.
pub(super) fn all_connections() -> Result<Vec<Connection>, Error> {
    // A listing says so if the kernel cannot list these.
    let tracked = usnet_tapdev::tracked_connections().unwrap_or_default();
    let translated = (tracked.iter().filter(|it| it.is_translated()))
        .flat_map(|it| [it.original, it.reply].map(|ends| flow_of(it, ends)));
    let sockets = connections(usnet_tapdev::tcp_and_udp_sockets()?);
    Ok(sockets.chain(translated).collect())
}

fn is_shared(end: SocketAddr, fabric: &Fabric) -> bool {
    fabric.registry().is_shared(end.ip())
}

/// The flow of the replies to a connection that the host has begun, or forwards for whoever has.
fn begun_here(tracked: &TrackedConnection, fabric: &Fabric) -> Option<Connection> {
    let [source, destination] = tracked.original;
    // Linux's own code for the other protocols stays out of reach unless they are exposed.
    let is_admitted = matches!(tracked.protocol, TCP | UDP | ICMP | ICMPV6)
        || tracked.is_translated() && tracked.reply[1].ip() != source.ip()
        || !is_shared(source, fabric);
    (is_admitted && !is_shared(destination, fabric)).then(|| flow_of(tracked, tracked.reply))
}

/// The flows of a connection to a published port. Where that leads may be on the wire too.
fn published(tracked: &TrackedConnection, fabric: &Fabric) -> Vec<Connection> {
    if !tracked.is_translated() || !is_shared(tracked.original[1], fabric) {
        return Vec::new();
    }
    let flows = [tracked.original, tracked.reply].map(|ends| flow_of(tracked, ends));
    let flows = flows.into_iter();
    flows.filter(|flow| is_shared(flow.local, fabric)).collect()
}

/// The flow that lets in the packets from `remote` to `local`.
fn flow_of(tracked: &TrackedConnection, [remote, local]: [SocketAddr; 2]) -> Connection {
    Connection {
        protocol: tracked.protocol,
        local,
        remote,
    }
}

fn connections(sockets: Vec<KernelSocket>) -> impl Iterator<Item = Connection> {
    let live = (sockets.into_iter()).filter(|socket| socket.state != SocketState::TimeWait);
    live.filter_map(|socket| {
        Some(Connection {
            protocol: socket.protocol,
            local: socket.local,
            remote: socket.remote?,
        })
    })
}

/// Gives `connections` to the matchers in parts. They take turns, so that none falls far behind.
fn in_turns<T: Send + 'static>(
    fabric: &Fabric,
    connections: &[Connection],
    call: fn(&mut Matcher, &[Connection], Duration) -> T,
) -> Vec<T> {
    let parts = connections.chunks(PER_CALL).map(<[_]>::to_vec);
    let answers = parts.zip(fabric.workers().iter().cycle());
    let answers = answers.filter_map(|(part, worker)| {
        worker.call(move |worker| {
            let now = worker.now();
            call(worker.matcher(), &part, now)
        })
    });
    answers.collect()
}
