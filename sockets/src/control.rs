//! The conversation with the daemon: what the stack holds there, and getting it back after a restart.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;
use std::{io, mem};

use socket2::{Domain, Socket, Type};
use usnet_channel::control::{Client, Code, Error, MAX_RULES, Rule};
use usnet_channel::{DEFAULT_PAGES, ServiceEnd};
use usnet_packet::protocol;

use crate::ip::routes::Routes;
use crate::ip::wire::solicited_node;
use crate::runtime::poller::{Poller, Token};
use crate::runtime::{Runtime, nanoseconds};
use crate::settings::Attachment;

/// How often a daemon that has gone is looked for.
const REATTACH_INTERVAL: Duration = Duration::from_millis(100);
/// How often a claim that the new daemon refused is made again.
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Claim {
    Port(Rule),
    Group(IpAddr),
}

/// A claim, which lasts until its last user drops this. That may happen under any lock.
pub(crate) struct Lease {
    claim: Claim,
    chores: Arc<Chores>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.chores.returned().push(self.claim);
        self.chores.schedule(Duration::ZERO);
    }
}

/// Tells when [`Control::do_chores`] is due, without its lock.
pub(crate) struct Chores {
    due: AtomicU64,
    returned: Mutex<Vec<Claim>>,
    sleeper: Arc<Poller>,
}

impl Chores {
    pub(crate) fn new(sleeper: Arc<Poller>) -> Self {
        Self {
            due: AtomicU64::new(u64::MAX),
            returned: Mutex::default(),
            sleeper,
        }
    }

    pub(crate) fn due(&self) -> Duration {
        Duration::from_nanos(self.due.load(Ordering::Acquire))
    }

    pub(crate) fn schedule(&self, at: Duration) {
        if self.due.fetch_min(nanoseconds(at), Ordering::AcqRel) > nanoseconds(at) {
            self.sleeper.interrupt();
        }
    }

    fn returned(&self) -> MutexGuard<'_, Vec<Claim>> {
        self.returned.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Held {
    lease: Weak<Lease>,
    /// The kernel socket that reserves a port, also while the daemon is away.
    proof: Option<Arc<Socket>>,
}

#[derive(Default)]
pub(crate) struct Control {
    client: Option<Client>,
    /// Whether the daemon has gone and is awaited.
    lost: bool,
    held: HashMap<Claim, Held>,
    /// Held claims that the present daemon has yet to grant.
    owed: Vec<Claim>,
    /// Has the kernel report the groups on which our own IPv6 addresses are asked for.
    memberships: Option<Socket>,
}

impl Runtime {
    pub(crate) fn control(&self) -> MutexGuard<'_, Control> {
        self.control.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Control {
    /// Reaches the daemon, unless that is done or the stack has a device instead.
    pub(crate) fn attach(&mut self, runtime: &Runtime) -> Result<(), Error> {
        self.follow(runtime);
        let (Attachment::Daemon(path), None) = (&runtime.settings.attachment, &self.client) else {
            return Ok(());
        };
        let (mut client, channel) = self.greet(runtime, path)?;
        self.owed = self.held.keys().copied().collect();
        self.reclaim(&mut client, true)?;
        let lifeline = client.as_fd().try_clone_to_owned()?;
        runtime.events.add(&client, Token::Control, false)?;
        runtime.bell.add(&channel, Token::Bell, false)?;
        runtime.set_lifeline(Some(lifeline));
        let routes = routes(runtime, &client);
        runtime.reconfigure(|engine| {
            engine.plug(channel, None);
            engine.set_routes(routes);
        });
        if mem::take(&mut self.lost) {
            log::info!("attached to usnetd again");
        }
        self.client = Some(client);
        runtime.chores.schedule(Duration::ZERO);
        Ok(())
    }

    fn greet(&mut self, runtime: &Runtime, path: &Path) -> Result<(Client, ServiceEnd), Error> {
        let mut client = Client::connect(path)?;
        let channel = client.attach(DEFAULT_PAGES)?;
        let own = || runtime.settings.addresses.iter().map(|net| net.addr());
        self.memberships = None;
        for address in own() {
            client.add_address(address)?;
            let whole = [protocol::TCP, protocol::UDP].map(|of| Rule::protocol(of, Some(address)));
            client.claim(&whole, &[])?;
            if let Err(error) = self.report_membership(address, client.network().index) {
                log::debug!("cannot join the solicited-node group of {address}: {error}");
            }
        }
        if own().any(|address| address.is_ipv4()) {
            client.join([255; 4].into())?;
        }
        Ok((client, channel))
    }

    fn report_membership(&mut self, address: IpAddr, interface: u32) -> io::Result<()> {
        let IpAddr::V6(address) = address else {
            return Ok(());
        };
        let socket = match &mut self.memberships {
            Some(socket) => socket,
            none => none.insert(Socket::new(Domain::IPV6, Type::DGRAM, None)?),
        };
        socket.join_multicast_v6(&solicited_node(address), interface)
    }

    /// Makes the claims that are owed. Those that are refused stay owed.
    fn reclaim(&mut self, client: &mut Client, warn: bool) -> Result<(), Error> {
        let mut owed = mem::take(&mut self.owed);
        owed.retain(|claim| self.held.contains_key(claim));
        let (ports, groups): (Vec<_>, Vec<_>) =
            (owed.into_iter()).partition(|claim| matches!(claim, Claim::Port(_)));
        let mut batches: Vec<_> = ports.chunks(MAX_RULES).chain(groups.chunks(1)).collect();
        while let Some(batch) = batches.pop() {
            let proofs = batch.iter().map(|claim| self.held[claim].proof.as_deref());
            match request(client, batch, proofs.flatten()) {
                Ok(()) => {}
                Err(Error::Refused(_)) if batch.len() > 1 => batches.extend(batch.chunks(1)),
                Err(Error::Refused(refusal)) => {
                    if warn {
                        log::warn!("usnetd refuses a claim after its restart: {refusal}");
                    }
                    self.owed.extend(batch);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Makes a request of the daemon, which is reached first if need be.
    fn ask<T>(
        &mut self,
        runtime: &Runtime,
        ask: impl FnOnce(&mut Client) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.attach(runtime)?;
        let result = ask(self.client.as_mut().ok_or(Error::Gone)?);
        // News that came before the reply no longer makes the socket readable.
        self.follow(runtime);
        result
    }

    /// Claims ports that kernel sockets reserve, or one group. What is held already is shared.
    pub(crate) fn claim(
        &mut self,
        runtime: &Runtime,
        wanted: Vec<(Claim, Option<Arc<Socket>>)>,
    ) -> Result<Vec<Arc<Lease>>, Error> {
        self.release_returned(runtime);
        let new = || (wanted.iter()).filter(|(claim, _)| !self.held.contains_key(claim));
        let claims: Vec<_> = new().map(|(claim, _)| *claim).collect();
        let proofs: Vec<_> = new().filter_map(|(_, proof)| proof.clone()).collect();
        let proofs = proofs.iter().map(|proof| &**proof);
        self.ask(runtime, |client| request(client, &claims, proofs))?;
        let leases = wanted.into_iter();
        Ok(leases
            .map(|(claim, proof)| self.hold(runtime, claim, proof))
            .collect())
    }

    /// Claims a port that this process may not bind, on the strength of a grant.
    pub(crate) fn claim_granted(
        &mut self,
        runtime: &Runtime,
        rule: Rule,
    ) -> Result<(Arc<Socket>, Arc<Lease>), Error> {
        self.release_returned(runtime);
        let socket = match self.held.get(&Claim::Port(rule)) {
            Some(held) => held.proof.clone(),
            None => (self
                .ask(runtime, |client| client.claim(&[rule], &[]))?
                .pop())
            .map(|bound| Arc::new(bound.into())),
        };
        let socket = socket.ok_or_else(|| Error::Protocol("no socket for the port".into()))?;
        let lease = self.hold(runtime, Claim::Port(rule), Some(socket.clone()));
        Ok((socket, lease))
    }

    fn hold(&mut self, runtime: &Runtime, claim: Claim, proof: Option<Arc<Socket>>) -> Arc<Lease> {
        let existing = self.held.get(&claim).and_then(|held| held.lease.upgrade());
        let chores = runtime.chores.clone();
        let lease = existing.unwrap_or_else(|| Arc::new(Lease { claim, chores }));
        let held = Held {
            lease: Arc::downgrade(&lease),
            proof,
        };
        self.held.insert(claim, held);
        lease
    }

    /// Gives up the claims that nobody uses any more, and then their reservations.
    pub(crate) fn release_returned(&mut self, runtime: &Runtime) {
        let (mut rules, mut groups, mut proofs) = (Vec::new(), Vec::new(), Vec::new());
        let returned = mem::take(&mut *runtime.chores.returned());
        for claim in returned {
            if let Entry::Occupied(held) = self.held.entry(claim)
                && held.get().lease.strong_count() == 0
            {
                proofs.push(held.remove());
                match claim {
                    Claim::Port(rule) => rules.push(rule),
                    Claim::Group(group) => groups.push(group),
                }
            }
        }
        if let Some(client) = self.client.as_mut().filter(|_| !proofs.is_empty()) {
            // Only a daemon that has gone fails here, and it has forgotten everything.
            let _ = rules
                .chunks(MAX_RULES)
                .try_for_each(|some| client.release(some));
            let _ = groups.into_iter().try_for_each(|group| client.leave(group));
            self.follow(runtime);
        }
    }

    /// Takes in news of the network, or of the daemon's end.
    fn follow(&mut self, runtime: &Runtime) {
        let Some(client) = &mut self.client else {
            return;
        };
        match client.take_change() {
            Ok(false) => {}
            Ok(true) => {
                let routes = routes(runtime, client);
                runtime.reconfigure(|engine| engine.set_routes(routes));
            }
            Err(error) => {
                log::warn!("{error}; connections wait for it");
                runtime.events.remove(&*client);
                (self.client, self.lost) = (None, true);
                runtime.set_lifeline(None);
                runtime.reconfigure(|engine| {
                    if let Some(channel) = engine.unplug() {
                        runtime.bell.remove(channel);
                    }
                });
                runtime.chores.schedule(Duration::ZERO);
            }
        }
    }

    /// Does whatever needs the daemon and no caller waits for.
    pub(crate) fn do_chores(&mut self, runtime: &Runtime) {
        runtime.chores.due.store(u64::MAX, Ordering::Release);
        let now = runtime.clock();
        let mut next = runtime.inspect(|engine| engine.source_ports.expire(now));
        self.release_returned(runtime);
        self.follow(runtime);
        if self.lost
            && let Err(error) = self.attach(runtime)
        {
            log::debug!("{error}");
            next = Some(now + REATTACH_INTERVAL);
        } else if let Some(mut client) = self.client.take_if(|_| !self.owed.is_empty()) {
            let _ = self.reclaim(&mut client, false);
            self.client = Some(client);
            self.follow(runtime);
            next = Some(now + RECLAIM_INTERVAL);
        }
        if let Some(next) = next {
            runtime.chores.schedule(next);
        }
    }
}

fn request<'a>(
    client: &mut Client,
    claims: &[Claim],
    proofs: impl Iterator<Item = &'a Socket>,
) -> Result<(), Error> {
    let mut rules = Vec::new();
    for claim in claims {
        match *claim {
            Claim::Port(rule) => rules.push(rule),
            Claim::Group(group) => client.join(group)?,
        }
    }
    if !rules.is_empty() {
        client.claim(&rules, &proofs.map(AsFd::as_fd).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn routes(runtime: &Runtime, client: &Client) -> Routes {
    let settings = &runtime.settings;
    let own = (!settings.shares_addresses()).then_some(&settings.addresses[..]);
    Routes::new(client.network(), own, &settings.gateways)
}

pub(crate) fn is_refusal(error: &Error, code: Code) -> bool {
    matches!(error, Error::Refused(refusal) if refusal.code == code)
}
