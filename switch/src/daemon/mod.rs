//! `usnetd run`: the control thread. It talks to clients and follows the card, the kernel and
//! signals, and never touches a frame.

mod channels;
mod claims;
mod connection;
mod containers;
mod departure;
mod errands;
mod error;
mod fabric;
mod firewall;
mod flow_list;
mod kernel_flows;
mod links;
mod listing;
mod metrics;
mod publication;
mod queries;
mod readers;
mod recorder;
mod requests;
mod reservation;
mod resets;
mod rounds;
mod rules;
mod services;
mod sharing;
mod shield;
mod socket_file;
mod start;

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::SIGHUP;
use signal_hook_mio::v1_0::Signals;
use usnet_matcher::StackId;

pub(crate) use self::error::Error;
use self::kernel_flows::KernelFlows;
use self::links::Links;
use self::rounds::Rounds;
use self::services::Services;
use self::shield::Shield;
use self::socket_file::SocketFile;
use crate::bridge;
use crate::client_fd::ClientFd;
use crate::config::Settings;
use crate::launcher::Launcher;
use crate::nic::Nic;
use crate::notify::Supervisor;
use crate::routing::Router;
use crate::worker::Notice;

/// How often the cards' links are looked at.
const TICK: Duration = Duration::from_millis(100);
/// How long after a restart a packet for a closed port is dropped, not refused.
const GRACE: Duration = Duration::from_secs(5);
/// How often services are checked for having died without hanging up.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(500);

/// The errands that close descriptors for the bridge go by this id, which no client has.
const FOR_BRIDGE: StackId = StackId(u16::MAX);

/// Runs the switch until a signal stops it, on `nic` or else on the card that `settings` name.
pub(crate) fn run(settings: Settings, nic: Option<Nic>) -> Result<(), Error> {
    let mut daemon = Daemon::start(settings, nic)?;
    let result = daemon.serve_until_stopped();
    daemon.supervisor.stopping();
    if daemon.settings.cleanup_on_exit {
        daemon.dismiss_shield();
    }
    result
}

/// Something that the control thread waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Signals,
    /// The workers, the bridge and errands, since a poll has only one waker.
    Threads,
    Kernel,
    /// The kernel's connection tracking.
    Connections,
    Listener,
    Shield,
    Service(StackId),
}

impl Source {
    const FIXED: [Self; 6] = [
        Self::Signals,
        Self::Threads,
        Self::Kernel,
        Self::Connections,
        Self::Listener,
        Self::Shield,
    ];
}

impl From<Source> for Token {
    fn from(source: Source) -> Self {
        Self(match source {
            Source::Service(id) => Source::FIXED.len() + usize::from(id.0),
            fixed => Source::FIXED
                .iter()
                .take_while(|&&other| other != fixed)
                .count(),
        })
    }
}

impl From<Token> for Source {
    fn from(Token(number): Token) -> Self {
        let service = || {
            Self::Service(StackId(
                (number - Self::FIXED.len()).try_into().unwrap_or_default(),
            ))
        };
        Self::FIXED.get(number).copied().unwrap_or_else(service)
    }
}

/// The first fields stand in the order of shutdown: no new clients, no forwarding, no DMA, and
/// only then the host's configuration.
struct Daemon {
    _socket_files: Vec<SocketFile>,
    services: Services,
    links: Links,
    firewall: firewall::Firewall,
    router: Router,
    settings: Settings,
    poll: Poll,
    signals: Signals,
    listener: ClientFd,
    /// The endpoints have their ports, so the wire and the control socket are served.
    is_open: bool,
    bridge: mpsc::Receiver<bridge::Event>,
    lost_by_bridge: Arc<AtomicU64>,
    noticed: mpsc::Receiver<Notice>,
    supervisor: Supervisor,
    /// If any child is needed.
    launcher: Option<Launcher>,
    shield: Option<Shield>,
    readers: readers::Readers,
    metrics: Option<metrics::Metrics>,
    /// The kernel's interface could not be read, and is being repaired.
    kernel_paused: bool,
    grace_ends: Option<Instant>,
    next_tick: Instant,
    next_liveness_check: Instant,
    kernel_flows: KernelFlows,
}

impl Daemon {
    fn watch(&self, source: Source, descriptor: &impl AsFd) -> io::Result<()> {
        let descriptor = descriptor.as_fd().as_raw_fd();
        self.poll.registry().register(
            &mut SourceFd(&descriptor),
            source.into(),
            Interest::READABLE,
        )
    }

    fn watch_service(&self, id: StackId, descriptor: &impl AsFd) -> io::Result<()> {
        self.watch(Source::Service(id), descriptor)
    }

    /// Takes one message from each ready source in turn, so that no client keeps others waiting.
    fn serve_until_stopped(&mut self) -> Result<(), Error> {
        let mut events = Events::with_capacity(256);
        let (mut ready, mut rounds) = (BTreeSet::new(), Rounds::default());
        loop {
            let now = Instant::now();
            if now >= self.next_tick {
                self.tick(now)?;
                // Accepting may have failed for want of descriptors, and no new edge will say so.
                ready.insert(Source::Listener);
            }
            if now >= self.links.deadline() {
                ready.insert(Source::Kernel);
            }
            self.resume_clients(now, &mut ready);
            let deadline = if !ready.is_empty() {
                now
            } else if self.services.departures.is_empty() {
                self.next_tick.min(self.links.deadline())
            } else {
                now + resets::INTERVAL
            };
            match self
                .poll
                .poll(&mut events, Some(deadline.saturating_duration_since(now)))
            {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return Err(error.into());
                }
                _ => ready.extend(events.iter().map(|event| Source::from(event.token()))),
            }
            // Those who have left go first, so that their successors find their ports free.
            for event in events.iter().filter(|event| event.is_read_closed()) {
                if let Source::Service(id) = event.token().into() {
                    while self.serve(id) {}
                }
            }
            for source in rounds.begin(std::mem::take(&mut ready)) {
                match self.attend(source, &mut rounds)? {
                    ControlFlow::Break(()) => return Ok(()),
                    ControlFlow::Continue(more) => ready.extend(more.then_some(source)),
                }
            }
        }
    }

    /// Adds the clients that have been waiting for an errand, or for a dead service's claims.
    fn resume_clients(&mut self, now: Instant, ready: &mut BTreeSet<Source>) {
        while let Some(id) = self.services.errands.next_finished() {
            ready.insert(match id {
                requests::NOT_ADMITTED => Source::Listener,
                id => Source::Service(id),
            });
        }
        if self.services.advance_departures(now) {
            let waiting =
                (self.services.iter()).filter(|(_, it)| it.connection.postponed.is_some());
            ready.extend(waiting.map(|(id, _)| Source::Service(id)));
        }
    }

    /// Deals with a source once. Goes on with whether it may have more.
    fn attend(
        &mut self,
        source: Source,
        rounds: &mut Rounds,
    ) -> Result<ControlFlow<(), bool>, Error> {
        let more = match source {
            Source::Signals => {
                if self
                    .signals
                    .pending()
                    .filter(|&signal| signal != SIGHUP)
                    .count()
                    > 0
                {
                    return Ok(ControlFlow::Break(()));
                }
                self.reload();
                false
            }
            Source::Threads => self.heed_worker()? | self.heed_bridge()? | self.heed_bans(),
            Source::Kernel => {
                self.follow_kernel();
                self.kernel_flows.follow(&self.links);
                false
            }
            Source::Connections => self.kernel_flows.heed_kernel(&self.services.fabric),
            Source::Listener => self.is_open && self.accept(),
            Source::Shield => self.heed_shield(),
            Source::Service(id) => self.serve_in_turn(id, rounds),
        };
        Ok(ControlFlow::Continue(more))
    }

    /// Deals with one notice, and tells whether there was one.
    fn heed_worker(&mut self) -> Result<bool, Error> {
        match self.noticed.try_recv() {
            Ok(Notice::Failed(StackId::KERNEL, _)) => self.kernel_paused = true,
            Ok(Notice::Failed(id, cause)) => self.services.detach(id, &cause),
            Ok(Notice::WantsPool(id)) => self.map_pool(id),
            Ok(Notice::Lacp(card, message)) => {
                self.links.receive(card, message, &self.services.fabric)
            }
            Ok(Notice::Ended) => return Err(Error::WorkerCrashed),
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    /// Deals with one event, and tells whether there was one.
    fn heed_bridge(&mut self) -> Result<bool, Error> {
        match self.bridge.try_recv() {
            Ok(bridge::Event::Client { socket, who, name }) => _ = self.admit(socket, who, name),
            Ok(bridge::Event::Errand(work)) => self.services.run_errand(FOR_BRIDGE, work),
            Ok(bridge::Event::Started(result)) => {
                result?;
                self.open()?;
            }
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    fn follow_kernel(&mut self) {
        if self.links.follow_kernel(Instant::now()) {
            (self.services.fabric).edit(|registry| self.links.update(registry));
            self.router.set_links(&self.links.network().links);
            self.services.other_networks = self.links.local().of_other_networks;
            self.announce_network(true);
        }
    }

    fn tick(&mut self, now: Instant) -> Result<(), Error> {
        self.next_tick = now + TICK;
        if self.is_open {
            self.supervisor.tick(now);
            self.tend_shield(now)?;
        }
        let own = || {
            self.services
                .iter()
                .flat_map(|(_, it)| it.addresses.clone())
                .collect()
        };
        self.links.tend(now, &self.services.fabric, own)?;
        self.announce_network(false);
        self.services.announce_shared_ports();
        self.tend_firewall(now);
        self.tend_metrics(now);
        self.services.start_channels();
        self.services.errands.start_threads();
        if now >= self.next_liveness_check {
            self.next_liveness_check = now + LIVENESS_INTERVAL;
            self.services.remove_dead();
        }
        if std::mem::take(&mut self.kernel_paused) {
            self.services.fabric.resume_kernel();
        }
        if self.grace_ends.take_if(|end| *end <= now).is_some() {
            let closed = rules::closed_ports(self.settings.closed);
            self.services
                .fabric
                .edit(|registry| registry.set_closed_ports(closed));
        }
        (self.kernel_flows).tick(&self.services.fabric, self.poll.registry(), now);
        Ok(())
    }

    fn reload(&mut self) {
        let settings = match self.settings.reload() {
            Ok(settings) => settings,
            Err(error) => return log::error!("the old settings stay in force: {error}"),
        };
        match self.reload_firewall(&settings) {
            Ok(()) => {
                self.services.reconfigure(&settings);
                self.settings = settings;
                log::info!("reloaded the settings");
            }
            Err(error) => log::error!("the old settings stay in force: {error}"),
        }
    }
}

/// A Unix socket counts as writable while at most a quarter of its send buffer is in use.
fn has_room(socket: &impl AsFd) -> bool {
    let mut watched = [PollFd::new(socket, PollFlags::OUT)];
    poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}
