//! The flow table: who holds each flow, how many each may hold, and when they end.

use std::collections::HashMap;
use std::hint::black_box;
use std::time::Duration;

use hashbrown::HashTable;
use usnet_packet::protocol::TCP;
use usnet_packet::tcp::Flags;

use super::FlowState;
use crate::address::{Address, Tuple};
use crate::keyed::Keyed;
use crate::table::{Claim, ClaimId, Site};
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

/// A [`Tuple`] with the local address as its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(Rust, packed)]
pub(crate) struct FlowKey {
    pub(crate) remote: Address,
    pub(crate) site: Site,
    pub(crate) local_port: u16,
    pub(crate) remote_port: u16,
    pub(crate) protocol: u8,
}

impl FlowKey {
    #[inline(always)]
    pub(crate) fn new(site: Site, tuple: &Tuple) -> Self {
        Self {
            remote: tuple.remote,
            site,
            local_port: tuple.local_port,
            remote_port: tuple.remote_port,
            protocol: tuple.protocol,
        }
    }

    #[inline(always)]
    fn hash(self, keyed: &Keyed) -> u64 {
        let rest = u64::from(self.protocol) << 48
            | u64::from(self.site.0) << 32
            | u64::from(self.remote_port) << 16
            | u64::from(self.local_port);
        keyed.hash(self.remote, rest)
    }
}

/// Whose a flow is: a service's by one of its claims, or the kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Holder(u32);

impl Holder {
    /// No [`ClaimId`] has this bit, or is zero.
    pub(crate) const KERNEL: u32 = 1 << 31;

    #[inline(always)]
    pub(crate) fn service(claim: &Claim) -> Self {
        Self(claim.id.0)
    }

    /// The kernel, which sends in spite of a service's `claim` on the port if there is one.
    #[inline]
    pub(crate) fn kernel(claim: Option<&Claim>) -> Self {
        Self(Self::KERNEL | claim.map_or(0, |claim| claim.id.0))
    }

    #[inline(always)]
    pub(crate) fn is_kernel(self) -> bool {
        self.0 & Self::KERNEL != 0
    }

    #[inline(always)]
    pub(crate) fn claim(self) -> ClaimId {
        ClaimId(self.0 & !Self::KERNEL)
    }
}

/// Half a cache line, so that finding it costs one miss.
#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
pub(crate) struct Flow {
    pub(crate) key: FlowKey,
    pub(crate) state: FlowState,
    pub(crate) holder: Holder,
    /// The second from which its timeout counts.
    pub(crate) since: u32,
}

const _: () = assert!(size_of::<Flow>() == 32);

/// A stack that is to have a flow, and its quotas.
#[derive(Clone, Copy)]
pub(crate) struct Opener {
    pub(crate) holder: Holder,
    user: u32,
    user_limit: usize,
    limit: usize,
}

impl Opener {
    pub(crate) fn new(table: &Table, holder: Holder, user: Option<u32>) -> Self {
        let (user_limit, limit) = match user {
            Some(user) => (
                table.quotas_of(user).flows_per_user,
                table.quotas.service_flows,
            ),
            None => (usize::MAX, table.quotas.kernel_flows),
        };
        Self {
            holder,
            user: user.unwrap_or_default(),
            user_limit,
            limit,
        }
    }
}

/// What happens to a flow.
#[derive(Clone, Copy)]
pub(crate) enum Update {
    Sent(Opener, Flags),
    /// A packet has arrived, with a payload or not.
    Received(Flags, bool),
    /// The kernel has a socket for it.
    Listed(Opener),
    /// A listener that shares its port has sent on it.
    Steered(Opener),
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

/// All that is counted about the flows.
struct Ledger {
    /// By local port, so that a listener's packets need not look for a flow.
    by_port: Box<[u32; 1 << 16]>,
    /// Those of services, the kernel's of TCP, and the kernel's others.
    by_pool: [usize; 3],
    /// Each claim's user, and its flows.
    by_claim: HashMap<ClaimId, (u32, usize)>,
    by_user: HashMap<u32, usize>,
    /// Whether a flow has been refused since the last sweep.
    is_at_quota: bool,
}

impl Flows {
    pub(super) fn new(keyed: Keyed) -> Self {
        Self {
            shards: Box::new([const { HashTable::new() }; SHARDS]),
            keyed,
            ledger: Ledger {
                by_port: vec![0; 1 << 16].try_into().expect("the lengths are equal"),
                by_pool: [0; 3],
                by_claim: HashMap::new(),
                by_user: HashMap::new(),
                is_at_quota: false,
            },
            listings: [0; 2],
            next_shard: 0,
        }
    }

    /// How many flows take up room, expired ones included.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.ledger.by_pool.iter().sum()
    }

    pub(crate) fn count_of(&self, claim: ClaimId) -> usize {
        self.ledger
            .by_claim
            .get(&claim)
            .map_or(0, |&(_, count)| count)
    }

    pub(crate) fn memory(&self) -> usize {
        self.shards.iter().map(HashTable::allocation_size).sum()
    }

    /// The flows of one shard that have not expired.
    pub(crate) fn shard(&self, shard: usize, now: u32) -> impl Iterator<Item = &Flow> {
        let flows = self.shards.get(shard).into_iter().flatten();
        flows.filter(move |flow| is_live(flow, self.listings, now))
    }

    /// The flow of `key`, unless it has expired.
    #[inline(always)]
    pub(crate) fn find(&self, key: FlowKey, now: u32) -> Option<Flow> {
        let hash = self.hash_if_possible(key)?;
        let flow = self.shards[shard_of(hash)].find(hash, |flow| flow.key == key)?;
        is_live(flow, self.listings, now).then_some(*flow)
    }

    /// The hash of `key`, unless it is plain without a search that it has no flow.
    #[inline(always)]
    pub(crate) fn hash_if_possible(&self, key: FlowKey) -> Option<u64> {
        (self.ledger.by_port[usize::from(key.local_port)] != 0).then(|| key.hash(&self.keyed))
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
        let live = live.filter(|flow| is_live(flow, self.listings, now));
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
            Update::Sent(opener, flags) => {
                FlowState::after_sending(state_for(opener), key.protocol, flags).zip(Some(opener))
            }
            Update::Listed(opener) => Some((
                FlowState::after_listing(state_for(opener), key.protocol),
                opener,
            )),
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
                !is_live(flow, self.listings, now)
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

impl Flow {
    /// The claim that holds a service's flow, if that is still in force.
    pub(crate) fn claim<'a>(&self, table: &'a Table) -> Option<&'a Claim> {
        let ports = table.ports(self.key.site)?;
        let mut claims = ports.on(self.key.local_port).iter().chain(ports.on(0));
        claims.find(|claim| Holder::service(claim) == self.holder)
    }

    /// Only the end of a connection restarts the clock, and its timeout is the shortest.
    fn receive(&mut self, state: Option<FlowState>, now: u32) {
        if let Some(state) = state.filter(|&state| state != self.state) {
            self.state = state;
            if state.has_ended() {
                self.since = now;
            }
        }
    }
}

/// hashbrown takes the lowest bits and the highest.
#[inline(always)]
fn shard_of(hash: u64) -> usize {
    (hash >> 32) as usize % SHARDS
}

#[inline(always)]
fn is_live(flow: &Flow, listings: [u32; 2], now: u32) -> bool {
    let is_unlisted =
        flow.holder.is_kernel() && flow.state.follows_socket() && flow.since < listings[0];
    now.saturating_sub(flow.since) <= flow.state.timeout() && !is_unlisted
}

impl Ledger {
    fn pool_of(flow: &Flow) -> usize {
        match (flow.holder.is_kernel(), flow.key.protocol) {
            (false, _) => 0,
            (true, TCP) => 1,
            (true, _) => 2,
        }
    }

    fn charge(&mut self, flow: &Flow, opener: Opener) -> Result<(), DropReason> {
        let of_user = self.by_user.get(&opener.user).copied().unwrap_or(0);
        if self.by_pool[Self::pool_of(flow)] >= opener.limit || of_user >= opener.user_limit {
            self.is_at_quota = true;
            return Err(DropReason::FlowQuota);
        }
        self.by_pool[Self::pool_of(flow)] += 1;
        self.by_port[usize::from(flow.key.local_port)] += 1;
        if !flow.holder.is_kernel() {
            self.by_user.insert(opener.user, of_user + 1);
            self.by_claim
                .entry(flow.holder.claim())
                .or_insert((opener.user, 0))
                .1 += 1;
        }
        Ok(())
    }

    fn refund(&mut self, flow: &Flow) {
        self.by_pool[Self::pool_of(flow)] -= 1;
        self.by_port[usize::from(flow.key.local_port)] -= 1;
        let claim = flow.holder.claim();
        if !flow.holder.is_kernel()
            && let Some((user, count)) = self.by_claim.remove(&claim)
        {
            if count > 1 {
                self.by_claim.insert(claim, (user, count - 1));
            }
            if let Some(count @ 2..) = self.by_user.remove(&user) {
                self.by_user.insert(user, count - 1);
            }
        }
    }
}
