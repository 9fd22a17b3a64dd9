//! The host's addresses: those that all stacks share, and those of services.

use ipnet::IpNet;
use slab::Slab;

use crate::address::Address;
use crate::{ClaimError, StackId};

/// Shared addresses have the numbers below this, and services' addresses those from it on.
const MAX_SHARED: u16 = 4096;
const MAX_OWN: usize = 16_384;

/// A set of ports that rules compete for: one for all shared addresses, and one per own address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Space(pub(crate) u16);

impl Space {
    pub(crate) const SHARED: Self = Self(0);
    const NONE: Self = Self(u16::MAX);
}

/// What a local address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    /// Stands for the address in flows.
    pub(crate) id: u16,
    pub(crate) space: Space,
}

impl Site {
    const BROADCAST: Self = Self::numbered(Space::NONE.0);

    const fn numbered(id: u16) -> Self {
        let space = if id < MAX_SHARED {
            Space::SHARED
        } else {
            Space(id)
        };
        Self { id, space }
    }

    fn own(key: usize) -> Self {
        Self::numbered(MAX_SHARED + u16::try_from(key).expect("bounded by MAX_OWN"))
    }

    pub(crate) fn is_shared(self) -> bool {
        self.space == Space::SHARED
    }

    pub(crate) fn is_broadcast(self) -> bool {
        self == Self::BROADCAST
    }

    pub(crate) fn is_own(self) -> bool {
        !self.is_shared() && !self.is_broadcast()
    }
}

pub(crate) struct Addresses {
    /// Open addressing, at most a quarter full.
    index: Vec<Option<(Address, Site)>>,
    /// Whether any address in the index ends in this byte.
    endings: [bool; 256],
    /// By number. One that is removed keeps its number for as long as possible, so that its flows
    /// are still there when a lease or a repair brings it back.
    shared: Vec<Shared>,
    broadcasts: Vec<Address>,
    own: Slab<Own>,
}

struct Shared {
    address: Address,
    present: bool,
}

struct Own {
    address: Address,
    user: u32,
    stacks: Vec<StackId>,
}

impl Addresses {
    pub(crate) fn new() -> Self {
        let mut addresses = Self {
            index: Vec::new(),
            endings: [false; 256],
            shared: Vec::new(),
            broadcasts: Vec::new(),
            own: Slab::new(),
        };
        addresses.set_shared(&[]);
        addresses
    }

    #[inline(always)]
    pub(crate) fn find(&self, address: Address) -> Option<Site> {
        let mut at = home(address);
        loop {
            let (known, site) = (*self.index.get(at & self.index.len().wrapping_sub(1))?)?;
            if known == address {
                return Some(site);
            }
            at += 1;
        }
    }

    /// Whether `address` can be that of another host.
    #[inline(always)]
    pub(crate) fn is_remote(&self, address: Address) -> bool {
        address.is_unicast()
            && (!self.endings[usize::from(address.last_byte())] || self.find(address).is_none())
    }

    /// [`Self::find`] without the broadcast addresses.
    pub(crate) fn find_unicast(&self, address: Address) -> Option<Site> {
        self.find(address).filter(|site| !site.is_broadcast())
    }

    /// [`Self::find`] among the shared addresses.
    pub(crate) fn find_shared(&self, address: Address) -> Option<Site> {
        self.find(address).filter(|site| site.is_shared())
    }

    pub(crate) fn is_group(&self, address: Address) -> bool {
        address.is_multicast() || self.find(address).is_some_and(Site::is_broadcast)
    }

    pub(crate) fn address_of(&self, id: u16) -> Option<Address> {
        match id.checked_sub(MAX_SHARED) {
            None => Some(self.shared.get(usize::from(id))?.address),
            Some(key) => Some(self.own.get(key.into())?.address),
        }
    }

    /// The stacks whose own address this is.
    pub(crate) fn holders(&self, site: Site) -> &[StackId] {
        let key = site.id.checked_sub(MAX_SHARED);
        key.and_then(|key| self.own.get(key.into()))
            .map_or(&[], |own| &own.stacks)
    }

    /// The site of `address`, if `stack` may send from it.
    pub(crate) fn usable_by(&self, stack: StackId, address: Address) -> Option<Site> {
        self.find(address)
            .filter(|&site| site.is_shared() || self.holders(site).contains(&stack))
    }

    pub(crate) fn is_own_of(&self, stack: StackId, address: Address) -> bool {
        self.usable_by(stack, address).is_some_and(Site::is_own)
    }

    /// Returns the numbers that have gone from an old address to a new one.
    pub(crate) fn set_shared(&mut self, networks: &[IpNet]) -> Vec<u16> {
        let mut reused = Vec::new();
        let addresses = networks.iter().map(|net| Address::from(net.addr()));
        let mut addresses: Vec<_> = addresses.filter(|address| address.is_unicast()).collect();
        for shared in &mut self.shared {
            shared.present = addresses.contains(&shared.address);
            addresses.retain(|&address| address != shared.address);
        }
        for address in addresses {
            let present = true;
            if self.shared.len() < MAX_SHARED.into() {
                self.shared.push(Shared { address, present });
            } else if let Some((id, spare)) = (0..)
                .zip(&mut self.shared)
                .find(|(_, shared)| !shared.present)
            {
                *spare = Shared { address, present };
                reused.push(id);
            }
        }
        let directed = networks.iter().filter_map(|net| match net {
            IpNet::V4(v4) if v4.prefix_len() < 31 => Some(Address::from(net.broadcast())),
            _ => None,
        });
        self.broadcasts = directed.chain([Address::BROADCAST]).collect();
        self.reindex();
        reused
    }

    pub(crate) fn claim(
        &mut self,
        stack: StackId,
        user: u32,
        address: Address,
    ) -> Result<Site, ClaimError> {
        let in_use = |owner| ClaimError::AddressInUse {
            address: address.ip(),
            owner,
        };
        if !address.is_unicast() || self.is_group(address) {
            return Err(ClaimError::Invalid(
                "a service's address must be a unicast address",
            ));
        }
        match self.find(address) {
            Some(site) if site.is_shared() => Err(in_use(StackId::KERNEL)),
            Some(site) => {
                let own = &mut self.own[usize::from(site.id - MAX_SHARED)];
                if own.user != user || own.stacks.contains(&stack) {
                    return Err(in_use(own.stacks[0]));
                }
                own.stacks.push(stack);
                Ok(site)
            }
            None => {
                ClaimError::check_quota("addresses of services", self.own.len(), MAX_OWN)?;
                let key = self.own.insert(Own {
                    address,
                    user,
                    stacks: vec![stack],
                });
                self.reindex();
                Ok(Site::own(key))
            }
        }
    }

    /// Gives up own addresses that `stack` has claimed.
    pub(crate) fn release(&mut self, stack: StackId, sites: impl IntoIterator<Item = Site>) {
        let before = self.own.len();
        for site in sites {
            let key = usize::from(site.id - MAX_SHARED);
            self.own[key].stacks.retain(|&holder| holder != stack);
            if self.own[key].stacks.is_empty() {
                self.own.remove(key);
            }
        }
        if self.own.len() != before {
            self.reindex();
        }
    }

    /// An address listed twice is found as the first, so the kernel's come before the services'.
    fn reindex(&mut self) {
        let shared = (0..).zip(&self.shared).filter(|(_, shared)| shared.present);
        let entries: Vec<_> = shared
            .map(|(id, shared)| (shared.address, Site::numbered(id)))
            .chain(
                self.broadcasts
                    .iter()
                    .map(|&address| (address, Site::BROADCAST)),
            )
            .chain(
                self.own
                    .iter()
                    .map(|(key, own)| (own.address, Site::own(key))),
            )
            .collect();
        let len = (entries.len() * 4).next_power_of_two().max(64);
        self.index = vec![None; len];
        self.endings.fill(false);
        for entry in entries {
            self.endings[usize::from(entry.0.last_byte())] = true;
            let mut at = home(entry.0);
            while self.index[at % len].is_some() {
                at += 1;
            }
            self.index[at % len] = Some(entry);
        }
    }
}

/// Needs no key, as peers add nothing to this table.
#[inline(always)]
fn home(address: Address) -> usize {
    ((address.high ^ address.low).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize
}
