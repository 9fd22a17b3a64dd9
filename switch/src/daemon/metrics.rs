//! Keeps the process that serves `--metrics` running. The daemon binds its port, and reads nothing
//! from that.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};
use usnet_matcher::StackId;
use usnet_tapdev::Credentials;

use super::{Daemon, Error, TICK};
use crate::client_fd::ClientFd;
use crate::exporter::HEARTBEAT;
use crate::inspect::report::EXPORTER_USER;
use crate::launcher::{Child, Restarts};

const NAME: &str = "metrics";
/// After this long without a heartbeat the exporter is replaced.
const MAX_SILENCE: Duration = HEARTBEAT.saturating_mul(5);

pub(super) struct Metrics {
    pub(super) address: SocketAddr,
    /// Held through the exporter's restarts, so that nobody else takes the port.
    bound: Option<ClientFd>,
    /// The exporter's control connections.
    clients: Option<[StackId; 2]>,
    /// Counted in ticks, so that a pause of the daemon's own is not held against the exporter.
    silence: Duration,
    restarts: Restarts,
}

impl Metrics {
    /// A port that cannot be had stops a first start, when someone is there to mend the setting. If
    /// the daemon has `resumed`, the host's network matters more, and the port is tried again.
    pub(super) fn new(address: SocketAddr, resumed: bool) -> Result<Self, Error> {
        Ok(Self {
            address,
            bound: (!resumed).then(|| bind(address)).transpose()?,
            clients: None,
            silence: Duration::ZERO,
            restarts: Restarts::default(),
        })
    }
}

fn bind(address: SocketAddr) -> Result<ClientFd, Error> {
    let bound = TcpListener::bind(address).map(ClientFd::from);
    bound.map_err(|cause| Error::Metrics { address, cause })
}

impl Daemon {
    /// Starts the exporter, unless it runs or has only just been started.
    pub(super) fn tend_metrics(&mut self, now: Instant) {
        let Some(mut metrics) = self.metrics.take_if(|_| self.is_open) else {
            return;
        };
        let has_left =
            |ids: &mut [StackId; 2]| ids.iter().any(|&id| self.services.get(id).is_none());
        if metrics.clients.take_if(has_left).is_some() {
            log::warn!("the metrics process has ended; starting another");
        }
        self.dismiss_exporter_if_hung(&mut metrics);
        if metrics.clients.is_none() && metrics.restarts.allows(now) {
            metrics.silence = Duration::ZERO;
            metrics.restarts.record(now);
            match self.start_exporter(&mut metrics) {
                Ok(clients) => metrics.clients = Some(clients),
                Err(error) => log::error!("{error}"),
            }
        }
        self.metrics = Some(metrics);
    }

    /// The launcher kills it when it starts the next.
    fn dismiss_exporter_if_hung(&mut self, metrics: &mut Metrics) {
        let status = (metrics.clients).and_then(|[_, status]| self.services.get_mut(status));
        metrics.silence = match status.map(|it| std::mem::take(&mut it.connection.has_spoken)) {
            Some(false) => metrics.silence + TICK,
            _ => Duration::ZERO,
        };
        if let Some(clients) = metrics.clients.take_if(|_| metrics.silence > MAX_SILENCE) {
            log::warn!("the metrics process does not answer; starting another");
            clients.into_iter().for_each(|id| self.services.remove(id));
        }
    }

    fn start_exporter(&mut self, metrics: &mut Metrics) -> Result<[StackId; 2], Error> {
        let address = metrics.address;
        let bound = metrics.bound.take().map_or_else(|| bind(address), Ok)?;
        let bound = &*metrics.bound.insert(bound);
        let (stack, for_stack) = self.connect_exporter()?;
        let (status, for_status) = self.connect_exporter()?;
        let descriptors = [bound.as_fd(), for_stack.as_fd(), for_status.as_fd()];
        if let Some(launcher) = &self.launcher {
            (launcher.launch(Child::Metrics, &descriptors)).map_err(Error::Launcher)?;
        }
        Ok([stack, status])
    }

    /// Opens a control connection, and returns the exporter's end.
    fn connect_exporter(&mut self) -> io::Result<(StackId, Socket)> {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        ours.set_nonblocking(true)?;
        let who = Credentials {
            pid: None,
            uid: EXPORTER_USER,
            gid: EXPORTER_USER,
            groups: Vec::new(),
        };
        let id = self.admit(ours, who, Some(NAME.into()));
        Ok((id.ok_or(io::ErrorKind::QuotaExceeded)?, theirs))
    }
}
