//! The kernel's interface, `usnet0`: setting it up, following it, repairing it and removing it.
//!
//! The interface is the source of truth. What the settings ask for is put back when it goes
//! missing; whatever else appears there, from DHCP, a router or an administrator, is followed.

mod alias;
mod backoff;
mod corrections;
mod heritage;
mod local;
mod plan;
mod queues;
pub(crate) mod record;
mod recorded_links;
mod snapshot;
mod sysctls;
mod takeover;
mod view;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use usnet_channel::Network;
use usnet_tapdev::{Link, Mac, Netlink, Watcher};

use self::backoff::Backoff;
pub(crate) use self::local::LocalAddresses;
pub(crate) use self::plan::Plan;
pub(crate) use self::queues::Queue;
use self::queues::Queues;
use self::record::Snapshot;
pub(crate) use self::recorded_links::with_recorded_links;
pub(crate) use self::takeover::Takeover;
use self::view::View;
use crate::config::Nic;
use crate::routing::REST_FACTOR;

/// Notices come in bursts, and each look lists every route.
const MIN_INTERVAL: Duration = Duration::from_millis(20);
/// From this many routes on, a look is followed by a rest in proportion.
const LARGE_TABLE: usize = 4096;
/// After a look that failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// When nothing has been announced.
const MAX_INTERVAL: Duration = Duration::from_secs(60);

/// The host's network configuration could not be read or changed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Network(#[from] usnet_tapdev::Error),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{} is not a record that this usnetd can read ({reason}); use the usnetd that wrote it, or delete it", path.display())]
    Record { path: PathBuf, reason: String },
    #[error("a running usnetd holds {0}; stop it first")]
    InUse(Nic),
    #[error("{0} is not an Ethernet interface of its own; name one that is in no bridge or bond")]
    Unsuitable(String),
    #[error("nothing was changed: {0}; remove it first")]
    WouldLose(String),
    #[error(
        "the card's VLAN {0} cannot become a link, since a link has that name or there are too many; give it a [[link]] of its own"
    )]
    NoRoomForVlan(String),
}

impl Error {
    fn file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        let path = path.into();
        |cause| Self::File { path, cause }
    }
}

/// What becomes of the interface when its [`Kernel`] is dropped.
enum Exit {
    Keep,
    Remove,
    /// It is an earlier daemon's, and goes back to how it was found.
    Restore(Snapshot),
}

/// Looks after the kernel's interface. Call [`poll`](Self::poll) when this is readable, and at
/// its [`deadline`](Self::deadline).
pub(crate) struct Kernel {
    plan: Plan,
    /// By which the interface is known if it is renamed.
    index: u32,
    mac: Mac,
    queues: Queues,
    netlink: Netlink,
    watcher: Watcher,
    carrier: bool,
    network: Network,
    all_addresses: Vec<IpNet>,
    local: LocalAddresses,
    resumed: bool,
    last_look: Instant,
    next_look: Instant,
    /// The least time from one look to the next that a notice calls for.
    rest: Duration,
    repairs: Backoff,
    exit: Exit,
}

impl Kernel {
    /// Creates the interface, or adopts an earlier daemon's, and configures it with its carrier off.
    /// Until [`commit`](Self::commit), dropping the result undoes all of that.
    /// The queues are one for each of `workers`.
    pub(crate) fn set_up(
        plan: Plan,
        mac: Mac,
        workers: usize,
    ) -> Result<(Self, Vec<Queue>), Error> {
        let (mut netlink, watcher) = (Netlink::open()?, Watcher::open()?);
        let exit = match netlink.find_link(&plan.interface)? {
            Some(link) => Exit::Restore(Snapshot::take(&mut netlink, &link)?),
            None => Exit::Remove,
        };
        let now = Instant::now();
        let mut kernel = Self {
            queues: Queues::open(&plan.interface, workers)?,
            plan,
            index: 0,
            mac,
            netlink,
            watcher,
            carrier: false,
            network: Network::default(),
            all_addresses: Vec::new(),
            local: LocalAddresses::default(),
            resumed: matches!(exit, Exit::Restore(_)),
            last_look: now,
            next_look: now,
            rest: MIN_INTERVAL,
            repairs: Backoff::new(now),
            exit,
        };
        let link = kernel.prepare()?;
        if let Some(heritage) = &kernel.plan.heritage {
            heritage.prepare(&mut kernel.netlink, &link, !kernel.resumed)?;
        }
        let view = View::read(&mut kernel.netlink, link.clone())?;
        kernel.plan.remove_stale(&mut kernel.netlink, &view)?;
        let view = View::read(&mut kernel.netlink, link)?;
        for fix in kernel.plan.fixes(&view, mac) {
            fix.apply(&mut kernel.netlink, view.link.index)?;
        }
        if let Some(heritage) = &mut kernel.plan.heritage {
            let link = kernel.netlink.link(&kernel.plan.interface)?;
            heritage.begin(&mut kernel.netlink, &link)?;
        }
        kernel.look(now)?;
        let queues = kernel.queues.for_workers(workers)?;
        Ok((kernel, queues))
    }

    /// Sets what is set only once on a new interface.
    fn prepare(&mut self) -> Result<Link, Error> {
        self.queues.first().set_carrier(self.carrier)?;
        let index = self.netlink.link(&self.plan.interface)?.index;
        self.index = index;
        self.netlink.set_alias(index, &alias::of(&self.plan))?;
        self.netlink.set_mtu(index, self.plan.mtu)?;
        if let Some(len) = self.plan.queue_len {
            self.netlink.set_queue_len(index, len)?;
        }
        Ok(self.netlink.link(&self.plan.interface)?)
    }

    /// Start-up has succeeded: from now on the interface outlives the daemon, unless told otherwise.
    pub(crate) fn commit(&mut self) {
        self.exit = if self.plan.remove_on_exit {
            Exit::Remove
        } else {
            Exit::Keep
        };
    }

    /// Shows the card's link on the interface. The next [`poll`](Self::poll) reports the change.
    pub(crate) fn set_carrier(&mut self, up: bool) {
        if std::mem::replace(&mut self.carrier, up) != up {
            self.next_look = self.last_look;
            if let Err(error) = self.queues.first().set_carrier(up) {
                log::warn!("{error}");
            }
        }
    }

    /// Keeps a VLAN's MTU within its parent's, from the next [`poll`](Self::poll) on.
    pub(crate) fn limit_mtu(&mut self, limit: u16) {
        if std::mem::replace(&mut self.plan.max_mtu, limit.into()) != u32::from(limit) {
            self.next_look = self.last_look;
        }
    }

    /// Follows and repairs. Returns whether the network or the addresses changed.
    pub(crate) fn poll(&mut self, now: Instant) -> bool {
        if self.watcher.changed().unwrap_or(true) {
            self.look_by(self.last_look + self.rest);
        }
        if now < self.next_look {
            return false;
        }
        (self.last_look, self.next_look) = (now, now + MAX_INTERVAL);
        self.look(now).unwrap_or_else(|error| {
            log::warn!("{error}");
            self.look_by(now + RETRY_INTERVAL);
            false
        })
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.next_look
    }

    /// The interface, as services are told of it.
    pub(crate) fn network(&self) -> &Network {
        &self.network
    }

    /// The interface's addresses, with those that duplicate address detection is still checking.
    pub(crate) fn all_addresses(&self) -> &[IpNet] {
        &self.all_addresses
    }

    /// The host's other addresses.
    pub(crate) fn local(&self) -> &LocalAddresses {
        &self.local
    }

    /// Whether an earlier daemon had left the interface, so that connections may be under way.
    pub(crate) fn resumed(&self) -> bool {
        self.resumed
    }

    /// What the card's interface was called under the kernel's driver.
    pub(crate) fn former_name(&self) -> Option<&str> {
        let heritage = self.plan.heritage.as_ref();
        heritage.map(|heritage| &*heritage.former.name)
    }

    fn look_by(&mut self, time: Instant) {
        self.next_look = self.next_look.min(time);
    }

    fn look(&mut self, now: Instant) -> Result<bool, Error> {
        let mut view = self.read_view()?;
        self.plan.note_link_local(&view);
        if !self.plan.fixes(&view, self.mac).is_empty() {
            if self.repairs.allows(now) {
                self.repair(&view, now);
                view = self.read_view()?;
            }
            self.look_by(self.repairs.next().max(now + MIN_INTERVAL));
        }
        if let Some(heritage) = &mut self.plan.heritage
            && let Some(next) = heritage.keep(&mut self.netlink, &view.link, now)?
        {
            self.look_by(next.max(now + MIN_INTERVAL));
            view = self.read_view()?;
        }
        let mut network = view.network(self.mac, self.carrier);
        if self.plan.is_first() {
            corrections::apply(&mut network.routes, &view, &mut self.netlink)?;
        }
        if network.addresses != self.network.addresses {
            log::info!(
                "{} has the addresses {:?}",
                network.interface,
                network.addresses
            );
        }
        // A duplicate is a neighbour's, perhaps the gateway's, whose packets must not look forged.
        let ours = view.addresses.iter().filter(|address| !address.duplicate);
        let all_addresses: Vec<IpNet> = ours.map(|address| address.net).collect();
        let local = LocalAddresses::read(&mut self.netlink, &view.routes, self.index)?;
        if let Some(prefix) = local.left_out.filter(|&it| Some(it) != self.local.left_out) {
            log::warn!(
                "there is no room to serve {prefix} or wider local routes; add narrower ones"
            );
        }
        let changed =
            network != self.network || all_addresses != self.all_addresses || local != self.local;
        self.local = local;
        // With a table of the whole Internet, a look takes seconds and notices never end.
        self.rest = match view.routes.len() > LARGE_TABLE {
            true => now.elapsed() * (1 + REST_FACTOR),
            false => MIN_INTERVAL,
        };
        (self.network, self.all_addresses) = (network, all_addresses);
        Ok(changed)
    }

    fn read_view(&mut self) -> Result<View, Error> {
        let link = match self.netlink.find_link(&self.plan.interface)? {
            Some(link) => link,
            None => self.bring_back()?,
        };
        View::read(&mut self.netlink, link)
    }

    /// Gives the interface its name again, or makes a new one if it is gone.
    fn bring_back(&mut self) -> Result<Link, Error> {
        let name = &self.plan.interface;
        let mut links = self.netlink.links()?.into_iter();
        if let Some(renamed) = links.find(|link| link.index == self.index) {
            log::warn!(
                "{name} was renamed to {:?}; restoring its name, which `interface` sets",
                renamed.name
            );
            self.netlink.set_up(self.index, false)?;
            self.netlink.set_name(self.index, name)?;
            return Ok(self.netlink.link(name)?);
        }
        log::warn!("{name} is gone; creating it again");
        self.queues.recreate()?;
        self.prepare()
    }

    fn repair(&mut self, view: &View, now: Instant) {
        let name = &self.plan.interface;
        for fix in self.plan.fixes(view, self.mac) {
            match fix.apply(&mut self.netlink, view.link.index) {
                Ok(()) => log::warn!("{name} was changed from outside; restored {fix}"),
                Err(error) => log::warn!("{name} lacks {fix}: {error}"),
            }
        }
        let pause = self.repairs.record(now);
        if !pause.is_zero() {
            log::warn!(
                "{name} keeps being changed, so the next repair waits {pause:?}; \
                 tell the network manager to leave it alone"
            );
        }
    }

    fn leave(&mut self) -> Result<(), Error> {
        let Some(link) = self.netlink.find_link(&self.plan.interface)? else {
            return Ok(());
        };
        match &self.exit {
            Exit::Keep => Ok(()),
            Exit::Restore(before) => {
                let view = View::read(&mut self.netlink, link)?;
                view.remove_ours(&mut self.netlink, |_| true, |_| true)?;
                before.restore(&mut self.netlink, &view.link)
            }
            Exit::Remove => Ok(self.netlink.delete_link(link.index)?),
        }
    }
}

impl AsFd for Kernel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watcher.as_fd()
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if let Err(error) = self.leave() {
            log::error!("{error}");
        }
    }
}

/// Removes what an earlier daemon left on the cards of these links, and is none of them: it would
/// keep its addresses and routes for good.
pub(crate) fn remove_unplanned(kernels: &[Kernel]) -> Result<(), Error> {
    let mut netlink = Netlink::open()?;
    for link in netlink.links()? {
        let mut nics = kernels.iter().flat_map(|kernel| &kernel.plan.nics);
        let is_planned = kernels.iter().any(|kernel| kernel.index == link.index);
        if !is_planned && nics.any(|nic| alias::rests_on(&link, nic)) {
            log::info!("removing {}, which is no longer a link", link.name);
            netlink.delete_link(link.index)?;
        }
    }
    Ok(())
}

/// Removes the interfaces that a daemon on `nic` left behind, and says whether there were any.
pub(crate) fn remove_interface(nic: &Nic) -> Result<bool, Error> {
    let mut links = Netlink::open()?.links()?;
    links.retain(|link| alias::rests_on(link, nic));
    for link in &links {
        match Queues::open(&link.name, 1) {
            Err(usnet_tapdev::Error::Busy(_)) => return Err(Error::InUse(nic.clone())),
            result => result?.first().set_persistent(false)?,
        }
    }
    Ok(!links.is_empty())
}
