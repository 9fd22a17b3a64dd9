//! The operator's bans and filters. A packet from the wire meets them before its owner is looked
//! for, so they hold for services, the kernel and the shield alike.

mod filter;
mod prefixes;
mod rates;
mod screen;

use std::hint::black_box;
use std::net::IpAddr;
use std::sync::Arc;

use usnet_packet::{Layout, ParsedFrame};

pub use self::filter::Filter;
use self::filter::Filters;
pub use self::prefixes::PrefixSet;
use self::rates::Rates;
use crate::address::{Address, Direction, Tuple};
use crate::matcher::MOST_LOOKED_AHEAD;
use crate::{Registry, Table};

/// With fewer banned ranges than this, looking a peer up does not miss the processor's caches.
pub(crate) const CACHED_BANS: usize = 16_384;

/// A table has one only while there are bans or filters, so that others pay for one test.
#[derive(Clone, Default)]
pub(crate) struct Firewall {
    bans: PrefixSet,
    has_many_bans: bool,
    filters: Arc<Filters>,
    /// Present while any filter has a rate.
    rates: Option<Arc<Rates>>,
}

impl Registry {
    /// Replaces the bans. Nothing passes between a banned peer and this host but the link's upkeep,
    /// and a TCP segment that a stack sends to one is answered with a reset for each end.
    pub fn set_bans(&mut self, bans: PrefixSet) {
        self.edit_firewall(|firewall| {
            firewall.has_many_bans = bans.ranges() >= CACHED_BANS;
            firewall.bans = bans;
        });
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

impl Firewall {
    /// Looks the sources of `frames` up in one short loop, in which their cache misses overlap.
    #[inline(never)]
    fn fetch_bans<'a>(&self, frames: impl Iterator<Item = &'a [u8]>) {
        let (mut sources, mut count) = ([Address::BROADCAST; MOST_LOOKED_AHEAD], 0);
        for frame in frames.take(sources.len()) {
            let source = Layout::with_plain(
                frame,
                frame.len(),
                #[inline(always)]
                |layout| Some(Tuple::of(&ParsedFrame::new(frame, layout), Direction::In).remote),
            );
            if let Some(source) = source {
                sources[count] = source;
                count += 1;
            }
        }
        let banned = sources[..count].iter().filter(|&&it| self.bans.has(it));
        black_box(banned.count());
    }
}

impl Table {
    /// Brings the bans that `frames` will meet into the cache, if there are very many.
    #[inline]
    pub(crate) fn fetch_bans<'a>(&self, frames: impl Iterator<Item = &'a [u8]>) {
        if let Some(firewall) = self.firewall.as_ref().filter(|it| it.has_many_bans) {
            firewall.fetch_bans(frames);
        }
    }

    /// Whether a connection between these addresses uses the wire, and leads to a banned peer.
    pub fn is_cut_off(&self, local: IpAddr, remote: IpAddr) -> bool {
        self.bans(remote.into())
            && self.is_remote(remote.into())
            && self.unicast_site(local.into()).is_some()
    }
}
