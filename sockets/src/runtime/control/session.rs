//! The connection to the daemon, and getting it back after a restart.
//!
//! Only the greeting waits for replies. After it the stack never hangs up on a daemon that is
//! merely slow, since that would give up its ports.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};
use usnet_channel::control::{Client, Code, Error, Refusal, Reply, Rule};
use usnet_channel::{DEFAULT_PAGES, Network, ServiceEnd};
use usnet_packet::protocol;

use super::claims::Claims;
use crate::ip::routes::Routes;
use crate::ip::wire::solicited_node;
use crate::runtime::poller::Token;
use crate::runtime::{Runtime, warn_of_no_resets};
use crate::settings::{Attachment, Settings};

/// How often a daemon that has gone is looked for.
const REATTACH_INTERVAL: Duration = Duration::from_millis(100);
/// How often a claim that the new daemon refused is made again.
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);

/// News for the engine.
pub(super) enum Change {
    Attached(Box<ServiceEnd>),
    Detached,
    Routes(Routes),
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
    /// The network as the engine knows it.
    network: Option<Network>,
    /// When the request that awaits its reply was sent.
    asked_at: Option<Duration>,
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
}

impl Control {
    /// Reaches the daemon, unless that is done or the stack has a device instead.
    pub(super) fn attach(&mut self, runtime: &Runtime) -> Result<(), Error> {
        self.exchange(runtime);
        let (Attachment::Daemon(path), false) = (&runtime.settings.attachment, self.is_attached())
        else {
            return Ok(());
        };
        let mut client = Client::connect(path)?;
        let channel = client.attach(DEFAULT_PAGES)?;
        match runtime.table.as_ref().map(|table| client.publish(table)) {
            Some(Err(Error::Refused(refusal))) => warn_of_no_resets(&refusal),
            published => published.unwrap_or(Ok(()))?,
        }
        let memberships = add_own_addresses(&mut client, &runtime.settings)?;
        runtime.events.add(&client, Token::Control, false)?;
        runtime.bell.add(&channel, Token::Bell, false)?;
        if matches!(self.daemon, Daemon::Lost) {
            log::info!("attached to usnetd again");
        }
        self.daemon = Daemon::Present(Box::new(Session {
            client,
            channel: Some(channel),
            network: None,
            asked_at: None,
            _memberships: memberships,
        }));
        self.exchange(runtime);
        Ok(())
    }

    pub(super) fn is_attached(&self) -> bool {
        matches!(self.daemon, Daemon::Present(_))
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
        if let Some(due) = self.next_retry() {
            runtime.upkeep.schedule(due);
        }
    }

    /// Waits up to `timeout` for the daemon to say something. Returns whether it has.
    pub(super) fn await_message(&self, timeout: Duration) -> bool {
        let Daemon::Present(session) = &self.daemon else {
            return false;
        };
        let mut sockets = [PollFd::new(&session.client, PollFlags::IN)];
        poll(&mut sockets, timeout.try_into().ok().as_ref()) == Ok(1)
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
                if let Err(error) = self.attach(runtime) {
                    log::debug!("{error}");
                }
            }
        }
        self.exchange(runtime);
        if let Some(due) = self.next_retry() {
            runtime.upkeep.schedule(due);
        }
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
        self.receive(claims)?;
        while let Some((request, proofs)) = claims.next_request() {
            let proofs: Vec<_> = proofs.iter().map(|proof| proof.as_fd()).collect();
            match self.client.submit(&request, &proofs) {
                Ok(()) => self.asked_at = Some(runtime.clock()),
                Err(error @ Error::Io(_)) => claims.answer(Err(Refusal::new(Code::Other, error))),
                Err(error) => return Err(error),
            }
        }
        if let Some(channel) = self.channel.take_if(|_| claims.is_settled()) {
            changes.push(Change::Attached(Box::new(channel)));
        }
        let network = self.client.network();
        if self.channel.is_none() && self.network.as_ref() != Some(network) {
            let settings = &runtime.settings;
            let own = (!settings.shares_addresses()).then_some(&settings.addresses[..]);
            changes.push(Change::Routes(Routes::new(
                network,
                own,
                &settings.gateways,
            )));
            self.network = Some(network.clone());
        }
        Ok(())
    }

    fn receive(&mut self, claims: &mut Claims) -> Result<(), Error> {
        loop {
            let reply = match self.client.try_receive() {
                Ok(None) => return Ok(()),
                Ok(Some((Reply::Done, sockets))) => Ok(sockets),
                Ok(Some((Reply::Refused(refusal), _))) => Err(refusal),
                Ok(Some((other, _))) => {
                    return Err(Error::Protocol(format!("unexpected {other:?}")));
                }
                // The claim was granted, but this process had no descriptor left for its socket.
                Err(Error::Io(_)) => Ok(Vec::new()),
                Err(error) => return Err(error),
            };
            self.asked_at = None;
            claims.answer(reply);
        }
    }
}

/// Takes the stack's own addresses, if it has any. Returns the socket that holds their groups.
fn add_own_addresses(client: &mut Client, settings: &Settings) -> Result<Option<Socket>, Error> {
    let own = || settings.addresses.iter().map(|net| net.addr());
    let mut memberships = None;
    for address in own() {
        client.add_address(address)?;
        let whole = [protocol::TCP, protocol::UDP].map(|of| Rule::protocol(of, Some(address)));
        client.claim(&whole, &[])?;
        if let Err(error) = report_membership(&mut memberships, address, client.network().index) {
            log::debug!("cannot join the solicited-node group of {address}: {error}");
        }
    }
    if own().any(|address| address.is_ipv4()) {
        client.join([255; 4].into())?;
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
