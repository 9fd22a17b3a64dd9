//! Numbers for the addresses that the kernel forwards for, such as those of containers.
//!
//! Nobody announces these addresses. Each has its number for as long as it has a flow.

use slab::Slab;

use crate::DropReason;
use crate::address::Address;
use crate::keyed::Keyed;
use crate::table::Site;

pub(crate) struct ForwardedSites {
    sites: hashbrown::HashMap<Address, Site, Keyed>,
    /// Each address with the count of its flows.
    addresses: Slab<(Address, usize)>,
}

impl ForwardedSites {
    pub(super) fn new(keyed: Keyed) -> Self {
        Self {
            sites: hashbrown::HashMap::with_hasher(keyed),
            addresses: Slab::new(),
        }
    }

    pub(crate) fn site(&self, address: Address) -> Option<Site> {
        self.sites.get(&address).copied()
    }

    pub(crate) fn address(&self, site: Site) -> Option<Address> {
        Some(self.addresses.get(index(site)?)?.0)
    }

    /// The number of `address`, which stays its own at least until [`Self::release`].
    pub(super) fn acquire(&mut self, address: Address) -> Result<Site, DropReason> {
        let site = match self.site(address) {
            Some(site) => site,
            None => {
                let number = self.addresses.vacant_key() + usize::from(Site::FIRST_FORWARDED);
                let site = u16::try_from(number).map(Site).ok();
                let site = site.filter(|site| site.is_forwarded());
                let site = site.ok_or(DropReason::FlowQuota)?;
                self.addresses.insert((address, 0));
                self.sites.insert(address, site);
                site
            }
        };
        self.retain(site);
        Ok(site)
    }

    /// Counts one more user of `site`, if it is one of these.
    pub(super) fn retain(&mut self, site: Site) {
        if let Some((_, count)) = index(site).and_then(|index| self.addresses.get_mut(index)) {
            *count += 1;
        }
    }

    /// Counts one user fewer, and frees the number after the last.
    pub(super) fn release(&mut self, site: Site) {
        if let Some(index) = index(site)
            && let Some((address, count)) = self.addresses.get_mut(index)
        {
            *count -= 1;
            if *count == 0 {
                self.sites.remove(address);
                self.addresses.remove(index);
            }
        }
    }
}

fn index(site: Site) -> Option<usize> {
    site.0.checked_sub(Site::FIRST_FORWARDED).map(usize::from)
}
