//! The operator's bans and filters. A packet from the wire meets them before its owner is looked
//! for, so they hold for services, the kernel and the shield alike.

mod filter;
mod prefixes;
mod rates;
mod screen;

use std::net::IpAddr;
use std::sync::Arc;

pub use self::filter::Filter;
use self::filter::Filters;
pub use self::prefixes::PrefixSet;
use self::rates::Rates;
use crate::{Registry, Table};

/// A table has one only while there are bans or filters, so that others pay for one test.
#[derive(Clone, Default)]
pub(crate) struct Firewall {
    bans: PrefixSet,
    filters: Arc<Filters>,
    /// Present while any filter has a rate.
    rates: Option<Arc<Rates>>,
}

impl Registry {
    /// Replaces the bans. Nothing passes between a banned peer and this host but the link's upkeep,
    /// and a TCP segment that a stack sends to one is answered with a reset for each end.
    pub fn set_bans(&mut self, bans: PrefixSet) {
        self.edit_firewall(|firewall| firewall.bans = bans);
    }

    /// Replaces the filters. What they still admit goes on, and a peer's rate counts on under a
    /// filter whose ports and rate are the same.
    pub fn set_filters(&mut self, filters: Vec<Filter>) {
        let keyed = self.table().keyed.derive(3);
        self.edit_firewall(|firewall| {
            let has_rate = filters.iter().any(|it| it.new_per_second.is_some());
            let rates = firewall.rates.take();
            firewall.rates = has_rate.then(|| rates.unwrap_or_else(|| Rates::new(keyed).into()));
            firewall.filters = Arc::new(Filters::new(filters));
        });
    }

    fn edit_firewall(&mut self, edit: impl FnOnce(&mut Firewall)) {
        let table = self.edit();
        let mut firewall = Arc::unwrap_or_clone(table.firewall.take().unwrap_or_default());
        edit(&mut firewall);
        let is_idle = firewall.bans.is_empty() && firewall.filters.is_empty();
        table.firewall = (!is_idle).then(|| Arc::new(firewall));
    }
}

impl Table {
    /// Whether a connection between these addresses uses the wire, and leads to a banned peer.
    pub fn is_cut_off(&self, local: IpAddr, remote: IpAddr) -> bool {
        self.bans(remote.into())
            && self.is_remote(remote.into())
            && self.unicast_site(local.into()).is_some()
    }
}
