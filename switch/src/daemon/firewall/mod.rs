//! Carries out the operator's orders to the firewall, and keeps the matcher's table up to date.

mod eviction;
mod keeper;
mod orders;
mod ports;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use usnet_matcher::Registry;
use usnet_tapdev::Credentials;

use self::eviction::Eviction;
pub(super) use self::keeper::Saved;
use self::keeper::{Keeper, Update};
use self::ports::KernelPorts;
use super::{Daemon, Error, rules};
use crate::cli::AUDIT;
use crate::config::{PortRule, Settings, user_name};
use crate::firewall::Summary;

/// How long services have after a restart to claim their ports and publish their connections again.
const RETURN_TIME: Duration = Duration::from_secs(1);

pub(super) struct Firewall {
    keeper: keeper::Handle,
    updates: mpsc::Receiver<Update>,
    bans: usize,
    eviction: Eviction,
    ports: KernelPorts,
    services_due: Option<Instant>,
}

impl Firewall {
    /// Puts the `saved` bans, the filters and the kernel's ports in force.
    pub(super) fn start(
        saved: Saved,
        settings: &Settings,
        is_restart: bool,
        registry: &mut Registry,
        control_thread: Arc<mio::Waker>,
    ) -> Result<Self, Error> {
        let bans = saved.bans.len();
        registry.set_bans(saved.bans.set().clone());
        registry.set_filters(rules::filters(&settings.filters));
        let (keeper, updates) = Keeper::start(saved, control_thread)?;
        let mut ports = KernelPorts::default();
        ports.configured.clone_from(&settings.kernel_ports);
        ports.holds_ranges_back = is_restart;
        registry.expose(&ports.exposures())?;
        if bans > 0 {
            log::info!("restored the bans of {bans} networks");
        }
        Ok(Self {
            keeper,
            updates,
            bans,
            eviction: Eviction::default(),
            ports,
            services_due: None,
        })
    }

    /// Starts the time that services have to come back, now that they are being served.
    pub(super) fn await_services(&mut self, now: Instant) {
        self.services_due = Some(now + RETURN_TIME);
    }

    pub(super) fn kernel_ports(&self) -> impl Iterator<Item = PortRule> {
        self.ports.all()
    }

    pub(super) fn summary(&self, settings: &Settings) -> Summary {
        Summary {
            filters: settings.filters.iter().map(ToString::to_string).collect(),
            bans: self.bans,
            opened: self.ports.report(Instant::now()),
        }
    }
}

impl Daemon {
    /// Puts one update of the bans in force, and tells whether there was one.
    pub(super) fn heed_bans(&mut self) -> bool {
        let Ok(update) = self.firewall.updates.try_recv() else {
            return false;
        };
        (self.services.fabric).edit(|registry| registry.set_bans(update.set.clone()));
        self.firewall.bans = update.count;
        if update.has_grown {
            self.firewall.eviction.begin(Instant::now());
        }
        true
    }

    pub(super) fn tend_firewall(&mut self, now: Instant) {
        let are_services_back = (self.firewall.services_due.take_if(|due| *due <= now)).is_some();
        // The last daemon may have died between a ban and the end of its connections.
        if are_services_back && self.firewall.bans > 0 {
            self.firewall.eviction.begin(now);
        }
        let macs = || Vec::from_iter(self.links.kernels().iter().map(|it| it.network().mac));
        self.firewall.eviction.step(&self.services, macs, now);
        let ended = self.firewall.ports.expire(now);
        let opens_ranges =
            are_services_back && std::mem::take(&mut self.firewall.ports.holds_ranges_back);
        if (!ended.is_empty() || opens_ranges)
            && let Err(error) = self.set_kernel_ports(self.firewall.ports.clone())
        {
            log::error!("{}", Error::from(error));
        }
        for rule in ended {
            log::info!(target: AUDIT, "the opening of {rule} has run out");
        }
    }

    /// Takes on the kernel's ports and the filters of `settings`, or fails and changes nothing.
    pub(super) fn reload_firewall(&mut self, settings: &Settings) -> Result<(), Error> {
        let mut ports = self.firewall.ports.clone();
        ports.configured.clone_from(&settings.kernel_ports);
        // Both in one table, or a new port would be open for a moment before its filter held.
        let (exposures, filters) = (ports.exposures(), rules::filters(&settings.filters));
        self.keep_kernel_connections();
        self.services.fabric.edit(|registry| {
            (registry.expose(&exposures)).map(|()| registry.set_filters(filters))
        })?;
        self.firewall.ports = ports;
        if settings.filters != self.settings.filters {
            let count = settings.filters.len();
            log::info!(target: AUDIT, "a reload has changed the filters; there are {count} now");
        }
        Ok(())
    }

    fn set_kernel_ports(&mut self, ports: KernelPorts) -> Result<(), usnet_matcher::ClaimError> {
        let exposures = ports.exposures();
        self.keep_kernel_connections();
        (self.services.fabric).edit(|registry| registry.expose(&exposures))?;
        self.firewall.ports = ports;
        Ok(())
    }

    /// A connection on which the kernel has not spoken yet has no flow to outlive its rule.
    fn keep_kernel_connections(&mut self) {
        if let Err(error) = self.kernel_flows.list(&self.services.fabric) {
            log::warn!("{error}");
        }
    }
}

/// Who has given an order.
struct Author {
    uid: u32,
    description: String,
}

impl Author {
    fn new(who: &Credentials) -> Self {
        let name = |uid| user_name(uid).unwrap_or_else(|| format!("user {uid}"));
        // Behind sudo or su, this is who has logged in.
        let login = who.pid.and_then(|pid| {
            let uid = fs::read_to_string(format!("/proc/{pid}/loginuid")).ok()?;
            (uid.parse().ok()).filter(|&uid| uid != u32::MAX && uid != who.uid)
        });
        let details = [
            Some(format!("uid {}", who.uid)),
            who.pid.map(|pid| format!("pid {pid}")),
            login.map(|uid| format!("logged in as {}", name(uid))),
        ];
        let details = Vec::from_iter(details.into_iter().flatten()).join(", ");
        Self {
            uid: who.uid,
            description: format!("{} ({details})", name(who.uid)),
        }
    }
}

impl fmt::Display for Author {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}
