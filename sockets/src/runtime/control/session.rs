//! The connection to the daemon, and getting it back after a restart.
//!
//! Only the greeting waits for replies. After it the stack never hangs up on a daemon that is
//! merely slow, since that would give up its ports.

use std::collections::HashSet;
use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, SockAddr, Socket, Type};
use usnet_channel::bulletin::Bulletin;
use usnet_channel::control::routing::{Answers, Questions};
use usnet_channel::control::{
    Client, Code, Error, Feature, Refusal, Reply, Request, Rule, VERSION, transport,
};
use usnet_channel::{DEFAULT_PAGES, Network, ServiceEnd};
use usnet_packet::ndp::solicited_node;
use usnet_packet::protocol;
use usnet_tcp::Unaccepted;

use super::claims::Claims;
use super::handover;
use crate::engine::{Engine, Stray};
use crate::ip::routes::Routes;
use crate::runtime::poller::Token;
use crate::runtime::{Runtime, warn_of_no_resets};
use crate::settings::{Attachment, Settings};

/// How often a daemon that has gone is looked for.
const REATTACH_INTERVAL: Duration = Duration::from_millis(100);
/// How long a new daemon gets to answer before it is left until the next look.
const PROBE_PATIENCE: Duration = Duration::from_millis(10);
/// How often a claim that the new daemon refused is made again.
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);

/// How long after a request the daemon's silence no longer holds up a close.
pub(super) const CLOSE_PATIENCE: Duration = Duration::from_secs(1);
/// How long the other holders of a shared port get to return to a new daemon. Until they have, it
/// gives us their connections' segments without saying that the port is shared.
const REJOIN_TIME: Duration = Duration::from_secs(5);

/// News for the engine.
pub(super) enum Change {
    Attached(Box<ServiceEnd>, Option<Bulletin>),
    Answers(Answers),
    Detached,
    Routes(Routes),
    Shared(u16, bool),
    Joinable(u16, bool),
    Strays(Vec<Stray>),
    HandedOver(Vec<Unaccepted>),
}

/// A request that concerns no claim's state.
enum OneOff {
    Unsent(Request, Option<OwnedFd>),
    Sent,
    Answered { is_done: bool },
}

#[derive(Default)]
enum Daemon {
    /// None has been reached yet, or the stack has a device instead.
    #[default]
    Unknown,
    Present(Box<Session>),
    Lost,
}

struct Session {
    client: Client,
    /// The channel, until the claims are restored. The switch would drop what was sent before.
    channel: Option<ServiceEnd>,
    /// It goes to the engine with the channel.
    bulletin: Option<Bulletin>,
    /// The engine's questions until they are sent, and then whether they await their reply.
    questions: Option<Questions>,
    is_resolving: bool,
    /// The network as the engine knows it.
    network: Option<Network>,
    /// When the request that awaits its reply was sent.
    asked_at: Option<Duration>,
    one_off: Option<OneOff>,
    /// Has the kernel report the groups on which our own IPv6 addresses are asked for.
    _memberships: Option<Socket>,
}

#[derive(Default)]
pub(in crate::runtime) struct Control {
    daemon: Daemon,
    pub(super) claims: Claims,
    pub(super) changes: Vec<Change>,
    /// When to look for a lost daemon, or to repeat refused claims.
    retry_at: Duration,
    /// A connection to a new daemon that has yet to answer on it.
    probe: Option<Socket>,
    /// The shared ports as the engine knows them, and until when none is taken off that list.
    shared_ports: Vec<u16>,
    rejoin_until: Duration,
    joinable_ports: HashSet<u16>,
    /// Whether the last daemon was in another network namespace.
    pub(super) is_in_container: bool,
}

impl Control {
    /// Reaches the daemon, unless that is done or the stack has a device instead.
    pub(super) fn attach(&mut self, runtime: &Runtime) -> Result<(), Error> {
        self.exchange(runtime);
        let (Attachment::Daemon(path), false) = (&runtime.settings.attachment, self.is_attached())
        else {
            return Ok(());
        };
        let given = (runtime.settings.connection.lock()).map_or(None, |mut it| it.take());
        let mut client = given.map_or_else(|| Client::connect(path), Client::over)?;
        let channel = client.attach(DEFAULT_PAGES)?;
        match runtime.table.as_ref().map(|table| client.publish(table)) {
            Some(Err(Error::Refused(refusal))) => warn_of_no_resets(&refusal),
            published => published.unwrap_or(Ok(()))?,
        }
        let bulletin = client.follow_routes()?;
        let memberships = add_own_addresses(&mut client, &runtime.settings)?;
        runtime.events.add(&client, Token::Control, false)?;
        runtime.bell.add(&channel, Token::Bell, false)?;
        if matches!(self.daemon, Daemon::Lost) {
            log::info!("attached to usnetd again");
            self.rejoin_until = runtime.clock() + REJOIN_TIME;
        }
        self.probe = None;
        self.is_in_container = client.has(Feature::OtherNamespace);
        self.claims.set_can_share(client.has(Feature::ReusePort));
        self.daemon = Daemon::Present(Box::new(Session {
            client,
            channel: Some(channel),
            bulletin,
            questions: None,
            is_resolving: false,
            network: None,
            asked_at: None,
            one_off: None,
            _memberships: memberships,
        }));
        self.exchange(runtime);
        Ok(())
    }

    pub(super) fn is_attached(&self) -> bool {
        matches!(self.daemon, Daemon::Present(_))
    }

    /// Takes what the engine has to ask about routes and neighbours, which goes ahead of any claim.
    pub(in crate::runtime) fn take_questions(&mut self, engine: &mut Engine) {
        if let Daemon::Present(session) = &mut self.daemon
            && session.channel.is_none()
            && let Some(questions) = engine.ip.take_questions()
        {
            session.questions = Some(questions);
        }
    }

    /// When the daemon was sent the request that it has yet to answer.
    pub(super) fn silent_since(&self) -> Option<Duration> {
        match &self.daemon {
            Daemon::Present(session) => session.asked_at,
            Daemon::Unknown | Daemon::Lost => None,
        }
    }

    /// Takes in what the daemon has said, and sends it the next request. It never waits.
    pub(super) fn exchange(&mut self, runtime: &Runtime) {
        for claim in runtime.upkeep.returned().drain(..) {
            self.claims.review(claim);
        }
        let Daemon::Present(session) = &mut self.daemon else {
            return self.claims.forget_unwanted();
        };
        if let Err(error) = session.exchange(runtime, &mut self.claims, &mut self.changes) {
            log::warn!("{error}; connections wait for it");
            runtime.events.remove(&session.client);
            if let Some(channel) = &session.channel {
                runtime.bell.remove(channel);
            }
            self.hang_up_on_daemon();
            self.claims.forget_grants();
            self.changes.push(Change::Detached);
            self.retry_at = Duration::ZERO;
        }
        self.follow_shared_ports(runtime);
        self.follow_joinable_ports();
        if let Some(due) = self.next_retry() {
            runtime.upkeep.schedule(due);
        }
    }

    fn follow_shared_ports(&mut self, runtime: &Runtime) {
        let Daemon::Present(session) = &self.daemon else {
            return;
        };
        let ports = session.client.shared_ports();
        for &port in ports {
            if !self.shared_ports.contains(&port) {
                self.shared_ports.push(port);
                self.changes.push(Change::Shared(port, true));
            }
        }
        if self.shared_ports.len() > ports.len() && runtime.clock() < self.rejoin_until {
            return runtime.upkeep.schedule(self.rejoin_until);
        }
        let unshared = self
            .shared_ports
            .extract_if(.., |port| !ports.contains(port));
        self.changes
            .extend(unshared.map(|port| Change::Shared(port, false)));
    }

    pub(super) fn follow_joinable_ports(&mut self) {
        let ports = self.claims.joinable_ports();
        let changed = ports.symmetric_difference(&self.joinable_ports);
        (self.changes).extend(changed.map(|&port| Change::Joinable(port, ports.contains(&port))));
        self.joinable_ports = ports;
    }

    pub(super) fn is_shared(&self, port: u16) -> bool {
        self.shared_ports.contains(&port)
    }

    /// Waits until every request has been answered, or one has not been for `patience`. Returns
    /// whether they all have.
    pub(super) fn await_idle(&mut self, runtime: &Runtime, patience: Duration) -> bool {
        loop {
            self.exchange(runtime);
            let Some(since) = self.silent_since() else {
                return self.is_attached();
            };
            let Some(left) = (since + patience).checked_sub(runtime.clock()) else {
                return false;
            };
            self.await_message(left);
        }
    }

    /// Makes a request and waits briefly. Returns whether it was carried out, if that is known.
    pub(super) fn ask(
        &mut self,
        runtime: &Runtime,
        request: Request,
        descriptor: Option<OwnedFd>,
    ) -> Option<bool> {
        let (true, Daemon::Present(session)) =
            (self.await_idle(runtime, CLOSE_PATIENCE), &mut self.daemon)
        else {
            return Some(false);
        };
        session.one_off = Some(OneOff::Unsent(request, descriptor));
        self.await_idle(runtime, CLOSE_PATIENCE);
        match &self.daemon {
            Daemon::Present(session) => match session.one_off {
                Some(OneOff::Answered { is_done }) => Some(is_done),
                _ => None,
            },
            Daemon::Unknown | Daemon::Lost => None,
        }
    }

    /// Waits up to `timeout` for the daemon to say something. Returns whether it has.
    pub(super) fn await_message(&self, timeout: Duration) -> bool {
        let Daemon::Present(session) = &self.daemon else {
            return false;
        };
        is_readable_within(&session.client, timeout)
    }

    /// Does whatever needs the daemon and no caller waits for.
    pub(in crate::runtime) fn maintain(&mut self, runtime: &Runtime) {
        let now = runtime.clock();
        if self.next_retry().is_some_and(|due| due <= now) {
            if self.is_attached() {
                self.retry_at = now + RECLAIM_INTERVAL;
                self.claims.retry_refused();
            } else {
                self.retry_at = now + REATTACH_INTERVAL;
                if self.is_daemon_answering(&runtime.settings)
                    && let Err(error) = self.attach(runtime)
                {
                    log::debug!("{error}");
                }
            }
        }
        self.exchange(runtime);
        if let Some(due) = self.next_retry() {
            runtime.upkeep.schedule(due);
        }
    }

    /// Tells without waiting long whether a greeting would be answered. A daemon may listen and yet
    /// be stopped or busy, and the thread that waited for it would serve no socket meanwhile.
    fn is_daemon_answering(&mut self, settings: &Settings) -> bool {
        let Attachment::Daemon(path) = &settings.attachment else {
            return false;
        };
        let (probe, timeout) = match self.probe.take() {
            Some(probe) => (Ok(probe), Duration::ZERO),
            None => (send_probe(path), PROBE_PATIENCE),
        };
        let Ok(probe) = probe else { return false };
        if !is_readable_within(&probe, timeout) {
            self.probe = Some(probe);
            return false;
        }
        // A hang-up is the last daemon's, and says nothing of the next.
        matches!((&probe).read(&mut [0]), Ok(1))
    }

    fn next_retry(&self) -> Option<Duration> {
        match self.daemon {
            Daemon::Unknown => None,
            Daemon::Present(_) => self.claims.has_refusals().then_some(self.retry_at),
            Daemon::Lost => Some(self.retry_at),
        }
    }

    /// Gives up the daemon and every claim for good.
    pub(in crate::runtime) fn hang_up(&mut self) {
        self.hang_up_on_daemon();
        *self = Self::default();
    }

    fn hang_up_on_daemon(&mut self) {
        if let Daemon::Present(session) = std::mem::replace(&mut self.daemon, Daemon::Lost) {
            // A forked child may have a copy, so closing alone would not tell the daemon.
            let _ = rustix::net::shutdown(&session.client, rustix::net::Shutdown::Both);
        }
    }
}

impl Session {
    fn exchange(
        &mut self,
        runtime: &Runtime,
        claims: &mut Claims,
        changes: &mut Vec<Change>,
    ) -> Result<(), Error> {
        self.receive(claims, changes)?;
        for file in self.client.take_handed_over() {
            match handover::unpack(file) {
                Ok(connections) => changes.push(Change::HandedOver(connections)),
                Err(error) => log::warn!("cannot take over another process's connections: {error}"),
            }
        }
        let is_due =
            |one_off: &mut OneOff| matches!(one_off, OneOff::Unsent(..)) && self.asked_at.is_none();
        if let Some(OneOff::Unsent(request, descriptor)) = self.one_off.take_if(is_due) {
            let descriptors = Vec::from_iter(descriptor.as_ref().map(AsFd::as_fd));
            self.one_off = Some(OneOff::Answered { is_done: false });
            if self.client.submit(&request, &descriptors).is_ok() {
                self.one_off = Some(OneOff::Sent);
                self.asked_at = Some(runtime.clock());
            }
        }
        if let Some(questions) = self.questions.take_if(|_| self.asked_at.is_none()) {
            self.is_resolving = self
                .client
                .submit(&Request::Resolve(questions), &[])
                .is_ok();
            match self.is_resolving {
                true => self.asked_at = Some(runtime.clock()),
                false => changes.push(Change::Answers(Answers::default())),
            }
        }
        while self.asked_at.is_none()
            && let Some((request, proofs)) = claims.next_request()
        {
            // A container's sockets reserve its ports in its own namespace only.
            let proofs = proofs
                .iter()
                .filter(|_| !self.client.has(Feature::OtherNamespace));
            let proofs: Vec<_> = proofs.map(|proof| proof.as_fd()).collect();
            match self.client.submit(&request, &proofs) {
                Ok(()) => self.asked_at = Some(runtime.clock()),
                Err(error @ Error::Io(_)) => claims.answer(Err(Refusal::new(Code::Other, error))),
                Err(error) => return Err(error),
            }
        }
        if let Some(channel) = self.channel.take_if(|_| claims.is_settled()) {
            changes.push(Change::Attached(Box::new(channel), self.bulletin.take()));
        }
        let network = self.client.network();
        if self.channel.is_none() && self.network.as_ref() != Some(network) {
            let settings = &runtime.settings;
            let own = (!settings.shares_addresses()).then_some(&settings.addresses[..]);
            let asks_kernel = self.client.has(Feature::Routing) && settings.gateways.is_empty();
            changes.push(Change::Routes(match asks_kernel {
                true => Routes::asking_kernel(network, own),
                false => Routes::new(network, own, &settings.gateways),
            }));
            self.network = Some(network.clone());
        }
        Ok(())
    }

    fn receive(&mut self, claims: &mut Claims, changes: &mut Vec<Change>) -> Result<(), Error> {
        loop {
            let reply = match self.client.try_receive() {
                Ok(None) => return Ok(()),
                Ok(Some((reply, _))) if std::mem::take(&mut self.is_resolving) => {
                    self.asked_at = None;
                    changes.push(Change::Answers(match reply {
                        Reply::Resolved(answers) => answers,
                        _ => Answers::default(),
                    }));
                    continue;
                }
                Ok(Some((Reply::Done, sockets))) => Ok(sockets),
                Ok(Some((Reply::Refused(refusal), _))) => Err(refusal),
                Ok(Some((other, _))) => {
                    return Err(Error::Protocol(format!("unexpected {other:?}")));
                }
                // The claim was granted, but this process had no descriptor left for its socket.
                Err(Error::Io(_)) if claims.awaits_socket() => Ok(Vec::new()),
                Err(error @ Error::Io(_)) => {
                    log::warn!("{error}");
                    continue;
                }
                Err(error) => return Err(error),
            };
            self.asked_at = None;
            match &mut self.one_off {
                Some(sent @ OneOff::Sent) => {
                    *sent = OneOff::Answered {
                        is_done: reply.is_ok(),
                    }
                }
                _ => claims.answer(reply),
            }
        }
    }
}

fn is_readable_within(socket: &impl AsFd, timeout: Duration) -> bool {
    let mut sockets = [PollFd::new(socket, PollFlags::IN)];
    poll(&mut sockets, timeout.try_into().ok().as_ref()) == Ok(1)
}

fn send_probe(path: &Path) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
    socket.connect(&SockAddr::unix(path)?)?;
    transport::send(&socket, &Request::Hello { version: VERSION }, &[])?;
    Ok(socket)
}

/// Takes the stack's own addresses, if it has any. Returns the socket that holds their groups.
fn add_own_addresses(client: &mut Client, settings: &Settings) -> Result<Option<Socket>, Error> {
    let own = || settings.addresses.iter().map(|net| net.addr());
    let mut memberships = None;
    for address in own() {
        client.add_address(address)?;
        let whole = [protocol::TCP, protocol::UDP].map(|of| Rule::protocol(of, Some(address)));
        client.claim(&whole, &[])?;
        let interface = Routes::asking_kernel(client.network(), None)
            .link_towards(address)
            .index;
        if let Err(error) = report_membership(&mut memberships, address, interface) {
            log::debug!("cannot join the solicited-node group of {address}: {error}");
        }
    }
    if own().any(|address| address.is_ipv4()) {
        let links = client.network().all_links().into_owned();
        for link in links {
            client.join_on(link.number, [255; 4].into())?;
        }
    }
    Ok(memberships)
}

fn report_membership(socket: &mut Option<Socket>, address: IpAddr, index: u32) -> io::Result<()> {
    let IpAddr::V6(address) = address else {
        return Ok(());
    };
    let socket = match socket {
        Some(socket) => socket,
        none => none.insert(Socket::new(Domain::IPV6, Type::DGRAM, None)?),
    };
    socket.join_multicast_v6(&solicited_node(address), index)
}
