//! The links, as the control thread keeps them: the cards and bonds below, and the kernel's
//! interface on each.

mod announcements;
mod card;
mod open;
mod report;
mod trunk;

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use ipnet::IpNet;
use usnet_channel::Network;
use usnet_matcher::{LinkId, Registry};

pub(super) use self::open::Wiring;
use self::trunk::TrunkKeeper;
use super::Error;
use super::fabric::Fabric;
use crate::bond::message::Lacpdu;
use crate::config::Nic;
use crate::kernel::{self, Kernel, LocalAddresses, Takeover};
use crate::worker::Pools;

/// The fields stand in the order of shutdown: no DMA, and only then the host's configuration.
pub(super) struct Links {
    trunks: Vec<TrunkKeeper>,
    /// One for each link, in the order of their numbers. There is at least one.
    kernels: Vec<Kernel>,
    takeovers: Vec<Takeover>,
    epoch: Instant,
}

impl Links {
    /// The kernel's interface on each link, in the order of their numbers.
    pub(super) fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// A registry that has these links.
    pub(super) fn new_registry(&self, secret: [u64; 4]) -> Registry {
        let mut registry = Registry::new(self.kernels[0].network().mac, secret);
        for kernel in &self.kernels[1..] {
            registry.add_link(kernel.network().mac);
        }
        self.update(&mut registry);
        registry
    }

    /// Gives `registry` the links' addresses and MTUs as they are now.
    pub(super) fn update(&self, registry: &mut Registry) {
        let (mut addresses, local) = (self.all_addresses(), self.local());
        addresses.extend(local.each());
        registry.set_addresses(&addresses);
        registry.set_other_networks(&local.of_other_networks);
        let mut scopes = Vec::new();
        for (id, kernel) in (0..).map(LinkId).zip(&self.kernels) {
            registry.set_mtu(id, kernel.network().mtu);
            scopes.extend(kernel.all_addresses().iter().map(|net| (id, net.addr())));
        }
        registry.set_scopes(scopes);
    }

    /// The addresses of all links, with those that duplicate address detection is still checking.
    pub(super) fn all_addresses(&self) -> Vec<IpNet> {
        let addresses = self.kernels.iter().flat_map(Kernel::all_addresses);
        addresses.copied().collect()
    }

    /// The host's addresses that no link has ready for use.
    pub(super) fn local(&self) -> LocalAddresses {
        let mut local = self.kernels[0].local().clone();
        let of_links = self.kernels.iter().flat_map(|it| &it.network().addresses);
        let is_on_link = |address| of_links.clone().any(|net| net.addr() == address);
        (local.prefixes).retain(|it| *it != IpNet::from(it.addr()) || !is_on_link(it.addr()));
        local.of_other_networks.retain(|&it| !is_on_link(it));
        local
    }

    /// The links, as services are told of them.
    pub(super) fn network(&self) -> Network {
        let mut network = self.kernels[0].network().clone();
        let links = self.kernels.iter().flat_map(|it| &it.network().links);
        network.links = links.cloned().collect();
        network.local = self.local().prefixes;
        for (number, link) in (0..).zip(&mut network.links) {
            link.number = number;
        }
        network
    }

    /// Start-up has succeeded: from now on the interfaces outlive the daemon, unless told otherwise.
    pub(super) fn commit(&mut self) {
        self.kernels.iter_mut().for_each(Kernel::commit);
        if let Err(error) = kernel::remove_unplanned(&self.kernels) {
            log::warn!("{error}");
        }
        for keeper in &self.trunks {
            let cards = keeper.cards.iter().map(|card| &*card.status.description);
            let interfaces = keeper
                .trunk
                .links()
                .map(|id| &*self.interface(id).interface);
            log::info!(
                "serving {} as {}",
                cards.collect::<Vec<_>>().join(" and "),
                interfaces.collect::<Vec<_>>().join(", "),
            );
        }
    }

    /// When [`follow_kernel`](Self::follow_kernel) is due, unless an interface is readable before.
    pub(super) fn deadline(&self) -> Instant {
        let deadlines = self.kernels.iter().map(Kernel::deadline);
        deadlines.min().unwrap_or(self.epoch)
    }

    /// Follows and repairs the interfaces. Returns whether the network or the addresses changed.
    pub(super) fn follow_kernel(&mut self, now: Instant) -> bool {
        let mut changed = false;
        for keeper in &mut self.trunks {
            let parent = &mut self.kernels[usize::from(keeper.trunk.link.0)];
            let has_changed = parent.poll(now);
            let mtu = parent.network().mtu;
            if has_changed {
                (keeper.cards.iter_mut()).for_each(|card| card.control.set_mtu(mtu));
            }
            changed |= has_changed;
            for (_, link) in &keeper.trunk.vlans {
                let vlan = &mut self.kernels[usize::from(link.0)];
                vlan.limit_mtu(mtu);
                changed |= vlan.poll(now);
            }
        }
        changed
    }

    /// Follows the cards and runs the bonds. `own` lists the services' addresses. It fails once
    /// every card has, since a new process then has the better chance.
    pub(super) fn tend(
        &mut self,
        now: Instant,
        fabric: &Fabric,
        own: impl Fn() -> Vec<IpAddr>,
    ) -> Result<(), Error> {
        self.follow_cards(now);
        let now = now.saturating_duration_since(self.epoch);
        for at in 0..self.trunks.len() {
            self.trunks[at].direct(fabric, now);
            if let Some(card) = self.trunks[at].take_announcement(now) {
                let (all, own) = (self.all_addresses(), own());
                for link in self.trunks[at].trunk.links() {
                    let frames = announcements::frames(self.interface(link), &all, &own);
                    let queries = announcements::group_queries(self.trunks[at].mac);
                    fabric.workers()[0].post(move |worker| {
                        worker.send_own(card, link, frames);
                        worker.tell_kernel(link, &queries);
                    });
                }
            }
        }
        let mut cards = self.trunks.iter().flat_map(|keeper| &keeper.cards);
        let first = &self.trunks[0].cards[0].status;
        match &first.failure {
            Some(cause) if cards.all(|card| card.status.failure.is_some()) => {
                Err(Error::CardFailed {
                    card: first.description.clone(),
                    cause: cause.clone(),
                })
            }
            _ => Ok(()),
        }
    }

    /// Takes what the card with this number has heard from its partner, and answers.
    pub(super) fn receive(&mut self, card: usize, message: Lacpdu, fabric: &Fabric) {
        let now = self.epoch.elapsed();
        for keeper in &mut self.trunks {
            keeper.receive(card, message, now);
            keeper.direct(fabric, now);
        }
    }

    /// Lets each card read a service's pages, if it can and may.
    pub(super) fn map_pool(&mut self, file: BorrowedFd<'_>, len: usize) -> Pools {
        // The PCI cards have one address space.
        let mut on_bus = None;
        let cards = self.trunks.iter_mut().flat_map(|keeper| &mut keeper.cards);
        let pools = cards.map(|card| match card.name {
            Nic::Pci(_) => {
                on_bus = on_bus.take().or_else(|| card.control.map_pool(file, len));
                on_bus.clone()
            }
            _ => card.control.map_pool(file, len),
        });
        pools.collect()
    }

    /// Shows on each interface whether a card sends for it.
    fn follow_cards(&mut self, now: Instant) {
        for keeper in &mut self.trunks {
            keeper.follow_cards(now.saturating_duration_since(self.epoch));
            let is_up = keeper.senders().next().is_some();
            for link in keeper.trunk.links() {
                self.kernels[usize::from(link.0)].set_carrier(is_up);
            }
        }
    }

    fn interface(&self, link: LinkId) -> &Network {
        self.kernels[usize::from(link.0)].network()
    }

    fn trunk_of(&self, link: LinkId) -> &TrunkKeeper {
        let mut trunks = self.trunks.iter();
        let found = trunks.find(|keeper| keeper.trunk.links().any(|it| it == link));
        found.expect("the settings give every VLAN a parent")
    }
}
