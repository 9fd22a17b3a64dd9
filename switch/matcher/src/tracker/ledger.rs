//! Counts flows, and holds each stack to its quota of them.

use std::collections::HashMap;

use usnet_packet::protocol::TCP;

use super::forwarded::ForwardedSites;
use super::{Flow, Holder};
use crate::keyed::Keyed;
use crate::table::ClaimId;
use crate::{DropReason, Table};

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

/// All that is counted about the flows.
pub(super) struct Ledger {
    /// By local port, so that a listener's packets need not look for a flow.
    by_port: Box<[u32; 1 << 16]>,
    /// Those of services, the kernel's of TCP, and the kernel's others.
    by_pool: [usize; 3],
    /// Each claim's user, and its flows.
    by_claim: HashMap<ClaimId, (u32, usize)>,
    by_user: HashMap<u32, usize>,
    pub(super) forwarded: ForwardedSites,
    /// Whether a flow has been refused since the last sweep.
    pub(super) is_at_quota: bool,
}

impl Ledger {
    pub(super) fn new(keyed: Keyed) -> Self {
        Self {
            by_port: vec![0; 1 << 16].try_into().expect("the lengths are equal"),
            by_pool: [0; 3],
            by_claim: HashMap::new(),
            by_user: HashMap::new(),
            forwarded: ForwardedSites::new(keyed),
            is_at_quota: false,
        }
    }

    #[inline]
    pub(super) fn total(&self) -> usize {
        self.by_pool.iter().sum()
    }

    pub(super) fn count_of(&self, claim: ClaimId) -> usize {
        self.by_claim.get(&claim).map_or(0, |&(_, count)| count)
    }

    #[inline(always)]
    pub(super) fn has_any_on(&self, local_port: u16) -> bool {
        self.by_port[usize::from(local_port)] != 0
    }

    fn pool_of(flow: &Flow) -> usize {
        match (flow.holder.is_kernel(), flow.key.protocol) {
            (false, _) => 0,
            (true, TCP) => 1,
            (true, _) => 2,
        }
    }

    pub(super) fn charge(&mut self, flow: &Flow, opener: Opener) -> Result<(), DropReason> {
        let of_user = self.by_user.get(&opener.user).copied().unwrap_or(0);
        if self.by_pool[Self::pool_of(flow)] >= opener.limit || of_user >= opener.user_limit {
            self.is_at_quota = true;
            return Err(DropReason::FlowQuota);
        }
        self.by_pool[Self::pool_of(flow)] += 1;
        self.by_port[usize::from(flow.key.local_port)] += 1;
        self.forwarded.retain(flow.key.site);
        if !flow.holder.is_kernel() {
            self.by_user.insert(opener.user, of_user + 1);
            self.by_claim
                .entry(flow.holder.claim())
                .or_insert((opener.user, 0))
                .1 += 1;
        }
        Ok(())
    }

    pub(super) fn refund(&mut self, flow: &Flow) {
        self.by_pool[Self::pool_of(flow)] -= 1;
        self.by_port[usize::from(flow.key.local_port)] -= 1;
        self.forwarded.release(flow.key.site);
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
