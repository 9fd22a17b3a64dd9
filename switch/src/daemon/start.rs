//! Start-up. Whatever fails, the parts made so far undo themselves as they are dropped.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use mio::{Interest, Poll};
use rustix::process::{Resource, getegid, geteuid, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook_mio::v1_0::Signals;
use socket2::Type;
use usnet_matcher::ClosedPorts;
use usnet_tapdev::Credentials;

use super::errands::Errands;
use super::fabric::{Fabric, random_secret};
use super::firewall::{Firewall, Saved};
use super::kernel_flows::KernelFlows;
use super::links::Links;
use super::metrics::Metrics;
use super::services::Services;
use super::shield::{self, Shield};
use super::socket_file::{Access, SocketFile};
use super::{Daemon, Error, GRACE, Source, rules};
use crate::config::Settings;
use crate::kernel::{self, Kernel};
use crate::launcher::Launcher;
use crate::nic::Nic;
use crate::routing::Router;
use crate::sandbox::Role;
use crate::worker::{Notifier, Worker};
use crate::{bridge, client_fd, lockout, notify, sandbox};

const BACKLOG: i32 = 4096;

impl Daemon {
    pub(super) fn start(settings: Settings, given: Option<Nic>) -> Result<Self, Error> {
        let operator = Credentials {
            pid: None,
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            groups: Vec::new(),
        };
        let supervisor = notify::Supervisor::from_env();
        raise_file_limit();
        client_fd::allow_interrupts()?;
        let poll = Poll::new()?;
        let signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;

        // The sockets come first, to find another daemon before anything is changed.
        let mut socket_files = Vec::new();
        let mut bind = |path, kind, user, group| {
            let (file, socket) = SocketFile::bind(path, kind, Access { user, group })?;
            socket_files.push(file);
            Ok::<_, Error>(socket)
        };
        let listener = bind(
            &settings.socket,
            Type::SEQPACKET,
            None,
            settings.allow_group,
        )?;
        listener.listen(BACKLOG)?;
        let legacy = settings
            .legacy_socket
            .as_deref()
            .map(|path| bind(path, Type::DGRAM, None, settings.allow_group))
            .transpose()?;
        // Whoever can send to an endpoint speaks as its stack, so the group of services may not.
        let endpoints = settings
            .endpoints
            .iter()
            .map(|endpoint| bind(&endpoint.path, Type::DGRAM, endpoint.uid, None));
        let endpoints = endpoints.collect::<Result<Vec<_>, _>>()?;

        let (shield, earlier_shield) = Shield::prepare(&settings)?;
        let has_children = shield.is_some() || settings.metrics.is_some();
        let launcher = has_children.then(|| Launcher::start(settings.user, earlier_shield));
        let launcher = launcher.transpose().map_err(Error::Launcher)?;

        let saved = Saved::load(&settings);
        let all_links = kernel::with_recorded_links(&settings)?;
        let (links, wiring) = Links::open(&all_links, given)?;
        let interfaces = Vec::from_iter(all_links.links.into_iter().map(|link| link.interface));
        lockout::warn(&settings, saved.banned(), &interfaces)?;
        let is_restart = links.kernels().iter().any(Kernel::resumed);
        let metrics = (settings
            .metrics
            .map(|address| Metrics::new(address, is_restart)))
        .transpose()?;

        // The control socket goes last, since its appearing says that all is ready. Clients wait in
        // its backlog for the moment that the rest takes, and the sandbox may not allow the renaming.
        socket_files
            .iter_mut()
            .rev()
            .try_for_each(SocketFile::publish)?;
        sandbox::enter(&settings)?;

        // Services of an earlier daemon are on their way back, so their ports are not closed yet.
        let grace_ends = is_restart.then(|| Instant::now() + GRACE);
        let (notices, noticed) = mpsc::channel();
        let waker = Arc::new(mio::Waker::new(poll.registry(), Source::Threads.into())?);
        let (events, bridge_events) = mpsc::channel();
        let lost_by_bridge = Arc::default();
        let switch = bridge::Switch {
            events,
            closing: Arc::default(),
            lost_frames: Arc::clone(&lost_by_bridge),
            waker: Arc::clone(&waker),
        };
        let errands = Errands::new(Arc::clone(&waker));
        let notifier = Notifier { notices, waker };
        let mut registry = links.new_registry(random_secret()?);
        registry.set_closed_ports(
            grace_ends.map_or(rules::closed_ports(settings.closed), |_| ClosedPorts::Drop),
        );
        shield::configure(&mut registry, &settings);
        let waker = Arc::clone(&notifier.waker);
        let firewall = Firewall::start(saved, &settings, is_restart, &mut registry, waker)?;
        let fabric = Fabric::start(&settings, registry, wiring, &notifier)?;
        let kernel_flows = KernelFlows::start(&fabric, &links)?;
        let first = &links.kernels()[0];
        let router = Router::start(&links.network().links)?;
        let mut services = Services::new(
            fabric,
            errands,
            first.network().mac,
            &settings,
            operator.uid,
        )?;
        services.other_networks = links.local().of_other_networks;
        let sockets = bridge::Sockets { legacy, endpoints };
        bridge::start(&settings, sockets, first.former_name(), operator, switch)?;

        let now = Instant::now();
        let daemon = Self {
            _socket_files: socket_files,
            services,
            links,
            firewall,
            router,
            settings,
            poll,
            signals,
            listener: listener.into(),
            is_open: false,
            bridge: bridge_events,
            lost_by_bridge,
            noticed,
            supervisor,
            launcher,
            metrics,
            shield,
            readers: Default::default(),
            kernel_paused: false,
            grace_ends,
            next_tick: now,
            next_liveness_check: now,
            kernel_flows,
        };
        for kernel in daemon.links.kernels() {
            daemon.watch(Source::Kernel, kernel)?;
        }
        // Last, or the bridge could not inherit what only it may do.
        sandbox::confine(Role::Control);
        Ok(daemon)
    }

    /// Ends the start-up. Any earlier, a frame for an endpoint could find its port closed, or a
    /// service could take that port.
    pub(super) fn open(&mut self) -> Result<(), Error> {
        self.services.fabric.call_all(Worker::open_wire);
        self.watch(Source::Listener, &self.listener)?;
        let registry = self.poll.registry();
        registry.register(
            &mut self.signals,
            Source::Signals.into(),
            Interest::READABLE,
        )?;
        self.links.commit();
        self.is_open = true;
        self.firewall.await_services(Instant::now());
        self.watch_shield()?;
        self.tend_shield(Instant::now())?;
        self.tend_metrics(Instant::now());
        log::info!("the control socket is {}", self.settings.socket.display());
        self.supervisor.ready();
        Ok(())
    }
}

/// Each service takes four descriptors and one for each port, and the usual soft limit is a thousand.
fn raise_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}
