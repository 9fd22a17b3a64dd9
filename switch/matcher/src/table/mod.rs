//! Who owns what, at one moment.
//!
//! Its parts are shared with the tables before and after it, so a change copies only the part that
//! it touches.

mod ports;
mod scope;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use slab::Slab;
use usnet_packet::ethernet::Mac;

pub(crate) use self::ports::{Claim, ClaimId, Port, Ports, share_of};
use crate::address::{Address, Tuple};
use crate::firewall::Firewall;
use crate::keyed::Keyed;
use crate::shield::{Exemption, Legs};
use crate::{ClosedPorts, DropReason, LinkId, Local, Quotas, StackId};

/// Who owns each address and port. It never changes: a [`Registry`](crate::Registry) makes the next.
#[derive(Clone)]
pub struct Table {
    pub(crate) keyed: Keyed,
    pub(crate) links: Vec<Link>,
    pub(crate) scopes: Arc<scope::Scopes>,
    /// The shared addresses on networks that no link leads to.
    pub(crate) of_other_networks: Arc<HashSet<Address>>,
    pub(crate) closed: ClosedPorts,
    pub(crate) firewall: Option<Arc<Firewall>>,
    pub(crate) quotas: Quotas,
    pub(crate) user_quotas: Arc<HashMap<u32, Quotas>>,
    pub(crate) addresses: Arc<Addresses>,
    /// The claims on all shared addresses, and on groups.
    pub(crate) shared_ports: Ports,
    /// The claims that services have lately given up on shared TCP ports, the last first.
    pub(crate) abandoned_ports: Ports,
    /// By their [`Site::own_index`].
    pub(crate) own_addresses: Arc<Slab<OwnAddress>>,
    /// Every service, with its own addresses.
    pub(crate) services: Arc<HashMap<StackId, Vec<Address>>>,
    /// The services that have joined each multicast group, or the broadcast address, on each link.
    pub(crate) members: Arc<HashMap<(LinkId, Address), Vec<StackId>>>,
    /// No [`Claim::counter`] is this high.
    pub(crate) counters: usize,
    /// If the shield is raised, what is exempt from it.
    pub(crate) shield: Option<Arc<[Exemption]>>,
    /// The stacks of each of the shield's threads.
    pub(crate) legs: Vec<Legs>,
}

#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) mac: Mac,
    pub(crate) mtu: u16,
}

/// An address that only the services of one user have.
#[derive(Clone)]
pub(crate) struct OwnAddress {
    pub(crate) address: Address,
    pub(crate) user: u32,
    pub(crate) stacks: Vec<StackId>,
    pub(crate) ports: Ports,
}

/// The number of a local address, which stands for it in flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site(pub(crate) u16);

impl Site {
    /// Shared addresses have the numbers below this, and services' addresses those from it on.
    pub(crate) const FIRST_OWN: u16 = 4096;
    /// The addresses that the kernel forwards for have the numbers from this on. Only the tracker
    /// knows them.
    pub(crate) const FIRST_FORWARDED: u16 = 0x8000;
    /// Of every broadcast address.
    pub(crate) const BROADCAST: Self = Self(u16::MAX);

    #[inline]
    pub(crate) fn is_shared(self) -> bool {
        self.0 < Self::FIRST_OWN
    }

    #[inline]
    pub(crate) fn is_forwarded(self) -> bool {
        self.0 >= Self::FIRST_FORWARDED && self != Self::BROADCAST
    }

    #[inline]
    pub(crate) fn own_index(self) -> Option<usize> {
        let index = self.0.checked_sub(Self::FIRST_OWN)?;
        (self != Self::BROADCAST).then_some(index.into())
    }
}

/// The addresses that are local to this host.
#[derive(Clone)]
pub(crate) struct Addresses {
    pub(crate) sites: hashbrown::HashMap<Address, Site, Keyed>,
    /// By [`Address::ending`], which tells most addresses apart without a search.
    pub(crate) endings: [Ending; 512],
    /// The shared addresses, by their sites. It has some that are gone.
    pub(crate) shared: Vec<Address>,
}

/// The local addresses that end alike.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    None,
    One(Address, Site),
    Several,
}

impl Addresses {
    #[inline(never)]
    fn search(&self, address: Address) -> Option<Site> {
        self.sites.get(&address).copied()
    }
}

impl Table {
    #[inline(always)]
    pub(crate) fn link(&self, link: LinkId) -> Result<Link, DropReason> {
        let link = self.links.get(usize::from(link.0));
        link.copied().ok_or(DropReason::UnknownLink)
    }

    #[inline(always)]
    pub(crate) fn site(&self, address: Address) -> Option<Site> {
        match self.addresses.endings[address.ending()] {
            Ending::None => None,
            Ending::One(only, site) => (only == address).then_some(site),
            Ending::Several => self.addresses.search(address),
        }
    }

    /// [`Self::site`] without the broadcast addresses.
    #[inline(always)]
    pub(crate) fn unicast_site(&self, address: Address) -> Option<Site> {
        self.site(address).filter(|&site| site != Site::BROADCAST)
    }

    pub(crate) fn is_shared(&self, address: Address) -> bool {
        self.site(address).is_some_and(Site::is_shared)
    }

    /// Whether `address` is a multicast or a broadcast address.
    pub(crate) fn is_group(&self, address: Address) -> bool {
        address.is_multicast() || self.site(address) == Some(Site::BROADCAST)
    }

    /// Whether `address` can be that of another host.
    #[inline(always)]
    pub(crate) fn is_remote(&self, address: Address) -> bool {
        address.is_unicast() && self.site(address).is_none()
    }

    #[inline(always)]
    pub(crate) fn own_address(&self, site: Site) -> Option<&OwnAddress> {
        self.own_addresses.get(site.own_index()?)
    }

    /// Whether `stack` may send from the address at `site`.
    pub(crate) fn may_use(&self, stack: StackId, site: Site) -> bool {
        let own = self.own_address(site);
        site.is_shared() || own.is_some_and(|own| own.stacks.contains(&stack))
    }

    #[inline(always)]
    pub(crate) fn ports(&self, site: Site) -> Option<&Ports> {
        match site.is_shared() {
            true => Some(&self.shared_ports),
            false => Some(&self.own_address(site)?.ports),
        }
    }

    /// The claims on the local end of `tuple`, whose address is at `site`.
    #[inline(always)]
    pub(crate) fn port(&self, site: Site, tuple: &Tuple) -> Port<'_> {
        Port::new(self.ports(site), *tuple)
    }

    /// Whether `claim` exposes a port of the kernel's on `address`, which it covers.
    pub(crate) fn exposes(&self, claim: &Claim, address: Address) -> bool {
        let names_it = matches!(claim.rule.local, Local::Address(_));
        claim.stack == StackId::KERNEL && (names_it || !self.of_other_networks.contains(&address))
    }

    pub(crate) fn quotas_of(&self, user: u32) -> &Quotas {
        self.user_quotas.get(&user).unwrap_or(&self.quotas)
    }
}
