//! Link-local addresses. All others are the host's on every link, but one of these may be ours on
//! one link and the router's on the next.

use std::collections::HashMap;

use super::{Site, Table};
use crate::LinkId;
use crate::address::Address;

/// The links that have each of the kernel's link-local addresses. One that is not listed is on all.
pub(crate) type Scopes = HashMap<Address, Vec<LinkId>>;

impl Table {
    /// [`Self::site`], as seen from `link`.
    #[inline(always)]
    pub(crate) fn site_on(&self, link: LinkId, address: Address) -> Option<Site> {
        self.site(address)
            .filter(|_| !self.is_elsewhere(link, address))
    }

    /// [`Self::unicast_site`], as seen from `link`.
    #[inline(always)]
    pub(crate) fn unicast_site_on(&self, link: LinkId, address: Address) -> Option<Site> {
        self.site_on(link, address)
            .filter(|&site| site != Site::BROADCAST)
    }

    /// Whether `address` can be that of another host on `link`.
    #[inline(always)]
    pub(crate) fn is_remote_on(&self, link: LinkId, address: Address) -> bool {
        address.is_unicast() && self.site_on(link, address).is_none()
    }

    /// Whether `address` is a link-local one that this host has only on other links.
    #[inline(always)]
    pub(crate) fn is_elsewhere(&self, link: LinkId, address: Address) -> bool {
        address.is_link_local() && self.lacks(link, address)
    }

    #[cold]
    fn lacks(&self, link: LinkId, address: Address) -> bool {
        (self.scopes.get(&address)).is_some_and(|links| !links.contains(&link))
    }
}
