//! The flow table: finds, changes and expires flows.

use std::hint::black_box;
use std::time::Duration;

use hashbrown::HashTable;
use hashbrown::hash_table::OccupiedEntry;
use usnet_packet::tcp::Flags;

use super::forwarded::ForwardedSites;
use super::ledger::Ledger;
use super::{Flow, FlowKey, FlowState, Holder, Opener};
use crate::address::Tuple;
use crate::keyed::Keyed;
use crate::table::ClaimId;
use crate::{DropReason, Table};

/// The table is in shards that grow and shrink on their own, so a million flows never move at once.
pub(crate) const SHARDS: usize = 256;
/// One sweep ends with the shard in which it has looked at this many flows.
const SWEEP_FLOWS: usize = 2048;
/// About how long it takes to sweep the whole table. Look-ups check the time themselves, so this
/// decides only how soon memory and quota come back.
const SWEEP_PERIOD: Duration = Duration::from_secs(10);
/// The pause after a sweep that found much to remove, or while somebody is at a quota.
const SWEEP_HURRIED: Duration = Duration::from_millis(2);

/// What happens to a flow.
#[derive(Clone, Copy)]
pub(crate) enum Update {
    Sent(Opener, Flags),
    /// A packet has arrived, with a payload or not.
    Received(Flags, bool),
    /// The kernel has a socket for it.
    Listed(Opener),
    /// The kernel's connection tracking has it.
    Tracked(Opener),
    /// The kernel has begun it, perhaps by another interface.
    Begun(Opener),
    /// A listener that shares its port has sent on it.
    Steered(Opener),
    /// It turns out to be exempt from the shield, or not.
    Exempt(bool),
    Closed,
}

pub(crate) struct Flows {
    shards: Box<[HashTable<Flow>; SHARDS]>,
    keyed: Keyed,
    ledger: Ledger,
    /// When the kernel's last two listings of its sockets began, older first. A listing can miss a
    /// socket while others come and go, so a flow ends only when two have missed it.
    listings: [u32; 2],
    next_shard: usize,
}

impl Flows {
    pub(super) fn new(keyed: Keyed) -> Self {
        Self {
            shards: Box::new([const { HashTable::new() }; SHARDS]),
            keyed,
            ledger: Ledger::new(keyed),
            listings: [0; 2],
            next_shard: 0,
        }
    }

    /// How many flows take up room, expired ones included.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.ledger.total()
    }

    pub(crate) fn count_of(&self, claim: ClaimId) -> usize {
        self.ledger.count_of(claim)
    }

    pub(crate) fn memory(&self) -> usize {
        self.shards.iter().map(HashTable::allocation_size).sum()
    }

    /// The flows of one shard that have not expired.
    pub(crate) fn shard(&self, shard: usize, now: u32) -> impl Iterator<Item = &Flow> {
        let flows = self.shards.get(shard).into_iter().flatten();
        flows.filter(move |flow| flow.is_live(self.listings[0], now))
    }

    /// The flow of `key`, unless it has expired.
    #[inline(always)]
    pub(crate) fn find(&self, key: FlowKey, now: u32) -> Option<Flow> {
        let hash = self.hash_if_possible(key)?;
        let flow = self.shards[shard_of(hash)].find(hash, |flow| flow.key == key)?;
        flow.is_live(self.listings[0], now).then_some(*flow)
    }

    /// The hash of `key`, unless it is plain without a search that it has no flow.
    #[inline(always)]
    pub(crate) fn hash_if_possible(&self, key: FlowKey) -> Option<u64> {
        self.ledger
            .has_any_on(key.local_port)
            .then(|| key.hash(&self.keyed))
    }

    /// Brings flows into the cache. Safe Rust has no prefetch, but loads that nothing waits for do.
    #[inline]
    pub(crate) fn fetch(&self, hashes: &[u64]) {
        let flows = hashes
            .iter()
            .filter_map(|&hash| self.shards[shard_of(hash)].find(hash, |_| true));
        black_box(flows.fold(0, |sum, flow| sum ^ flow.since));
    }

    pub(super) fn update(
        &mut self,
        key: FlowKey,
        update: Update,
        now: u32,
    ) -> Result<(), DropReason> {
        let hash = key.hash(&self.keyed);
        let shard = &mut self.shards[shard_of(hash)];
        let entry = shard.find_entry(hash, |flow| flow.key == key).ok();
        let live = entry.as_ref().map(|entry| *entry.get());
        let live = live.filter(|flow| flow.is_live(self.listings[0], now));
        let state_for = |opener: Opener| {
            let is_its = |holder: Holder| {
                holder == opener.holder || holder.is_kernel() && opener.holder.is_kernel()
            };
            live.filter(|flow| is_its(flow.holder))
                .map(|flow| flow.state)
        };
        let next = match update {
            Update::Received(flags, has_payload) => {
                if let (Some(mut entry), Some(flow)) = (entry, live) {
                    entry
                        .get_mut()
                        .receive(flow.state.after_receiving(flags, has_payload), now);
                }
                return Ok(());
            }
            Update::Exempt(is_exempt) => {
                if let Some(flow) = entry.map(OccupiedEntry::into_mut) {
                    flow.holder = flow.holder.exempt_if(is_exempt);
                }
                return Ok(());
            }
            Update::Sent(opener, flags) => {
                FlowState::after_sending(state_for(opener), key.protocol, flags).zip(Some(opener))
            }
            Update::Listed(mut opener) => {
                if let Some(flow) = live.filter(|flow| flow.holder.is_kernel()) {
                    opener.holder = opener.holder.exempt_if(flow.holder.is_exempt());
                }
                let state = FlowState::after_listing(state_for(opener), key.protocol);
                Some((state, opener))
            }
            Update::Tracked(opener) => Some((
                FlowState::after_tracking(state_for(opener), key.protocol),
                opener,
            )),
            // Its first packet may have come through the switch in the meantime.
            Update::Begun(_) if live.is_some() => return Ok(()),
            Update::Begun(opener) => Some((FlowState::Tracked, opener)),
            Update::Steered(opener) => Some((FlowState::Steered, opener)),
            Update::Closed => None,
        };
        let new = |state, opener: Opener| Flow {
            key,
            state,
            holder: opener.holder,
            since: now,
        };
        match (entry, next) {
            (Some(mut entry), Some((state, opener))) if state_for(opener).is_some() => {
                *entry.get_mut() = new(state, opener);
                return Ok(());
            }
            (Some(entry), _) => self.ledger.refund(&entry.remove().0),
            (None, _) => {}
        }
        if let Some((state, opener)) = next {
            let flow = new(state, opener);
            self.ledger.charge(&flow, opener)?;
            shard.insert_unique(hash, flow, |flow| flow.key.hash(&self.keyed));
        }
        Ok(())
    }

    /// [`Self::update`] for a flow of an address that the kernel forwards for.
    pub(super) fn update_forwarded(
        &mut self,
        tuple: &Tuple,
        update: Update,
        now: u32,
    ) -> Result<(), DropReason> {
        let site = self.ledger.forwarded.acquire(tuple.local)?;
        let result = self.update(FlowKey::new(site, tuple), update, now);
        self.ledger.forwarded.release(site);
        result
    }

    pub(crate) fn forwarded(&self) -> &ForwardedSites {
        &self.ledger.forwarded
    }

    pub(super) fn finish_listing(&mut self, began: u32) {
        self.listings = [self.listings[1], began];
    }

    /// Removes some dead flows, and returns how long to wait before the next sweep, or `None` if
    /// there is nothing left.
    pub(super) fn sweep(&mut self, table: &Table, now: u32) -> Option<Duration> {
        let (before, mut seen) = (self.len(), 0);
        for _ in 0..SHARDS {
            let shard = &mut self.shards[self.next_shard];
            self.next_shard = (self.next_shard + 1) % SHARDS;
            seen += shard.len();
            let is_dead = |flow: &mut Flow| {
                !flow.is_live(self.listings[0], now)
                    || !flow.holder.is_kernel() && flow.claim(table).is_none()
            };
            shard
                .extract_if(is_dead)
                .for_each(|flow| self.ledger.refund(&flow));
            shard.shrink_to(2 * shard.len(), |flow| flow.key.hash(&self.keyed));
            if seen >= SWEEP_FLOWS {
                break;
            }
        }
        if std::mem::take(&mut self.ledger.is_at_quota) || before - self.len() >= SWEEP_FLOWS / 8 {
            return Some(SWEEP_HURRIED);
        }
        let sweeps = (self.len() / SWEEP_FLOWS).clamp(10, SHARDS);
        (self.len() > 0).then(|| SWEEP_PERIOD / u32::try_from(sweeps).unwrap_or(1))
    }
}

/// hashbrown takes the lowest bits and the highest.
#[inline(always)]
fn shard_of(hash: u64) -> usize {
    (hash >> 32) as usize % SHARDS
}
