//! Flows: who holds them, how many each may hold, and when they end.

use std::collections::HashMap;
use std::time::Duration;

use slab::Slab;
use usnet_packet::protocol::TCP;

use crate::config::Limits;
use crate::proto::tcp::Flags;
use crate::tables::flow_map::{Flow, FlowMap};
use crate::tables::{FLOW_PARTS, FlowKey, FlowState, Keyed};
use crate::{DropReason, StackId};

/// The slots that one call of [`Flows::sweep`] looks at: 64 KiB.
const SWEEP_SLOTS: u32 = 2048;
/// About how long a sweep over the whole table takes. Look-ups check the time themselves, so this decides
/// only how soon memory and quota come back.
const SWEEP_PERIOD: Duration = Duration::from_secs(10);
/// The pause after a call that found much to remove, as when a service with many flows has left.
const SWEEP_HURRIED: Duration = Duration::from_millis(1);

/// Names what holds flows and counts packets: a rule, or the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HolderId(u32);

impl HolderId {
    /// Of a rule that is not in force yet.
    pub(crate) const UNSET: Self = Self(u32::MAX);
    const KERNEL_TCP: Self = Self(0);
    const KERNEL_DATAGRAMS: Self = Self(1);

    pub(crate) fn kernel(protocol: u8) -> Self {
        match protocol {
            TCP => Self::KERNEL_TCP,
            _ => Self::KERNEL_DATAGRAMS,
        }
    }

    #[inline]
    fn key(self) -> usize {
        self.0 as usize
    }
}

/// Closing a holder ends all its flows at once. It stays until the sweep has removed the last.
struct Holder {
    /// `None` once closed.
    stack: Option<StackId>,
    user: u32,
    flows: usize,
    packets: u64,
}

/// A flow that has not expired.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LiveFlow {
    pub(crate) stack: StackId,
    pub(crate) holder: HolderId,
    pub(crate) state: FlowState,
    pub(crate) seen: u32,
}

/// What the flow table alone can say of a packet.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Passage {
    /// It has passed on a flow of this service.
    Steady(StackId),
    /// There is a flow, but it is dead, another's, or about to change.
    Undecided,
    NoFlow,
}

pub(crate) struct Flows {
    map: FlowMap,
    ledger: Ledger,
}

/// All that is counted about the flows in the map.
struct Ledger {
    holders: Slab<Holder>,
    by_user: HashMap<u32, usize>,
    /// By local port, so that a listener's packets need not look in the map.
    by_port: Box<[u32; 1 << 16]>,
    of_services: usize,
    /// The kernel's flows on ports that services held already, each with the latest such rule's
    /// serial. A flow has no room for it, and honest services cause none.
    outranking: HashMap<FlowKey, u64>,
    /// When the kernel's last two listings of its sockets began, older first. A listing can miss a
    /// socket while others come and go, so a flow ends only when two have missed it.
    listings: [u32; 2],
}

impl Flows {
    pub(crate) fn new(keyed: Keyed) -> Self {
        let by_port = vec![0; 1 << 16].try_into().expect("the lengths are equal");
        let mut flows = Self {
            map: FlowMap::new(keyed),
            ledger: Ledger {
                holders: Slab::new(),
                by_user: HashMap::new(),
                by_port,
                of_services: 0,
                outranking: HashMap::new(),
                listings: [0; 2],
            },
        };
        for expected in [HolderId::KERNEL_TCP, HolderId::KERNEL_DATAGRAMS] {
            assert_eq!(flows.open_holder(StackId::KERNEL, 0), expected);
        }
        flows
    }

    pub(crate) fn open_holder(&mut self, stack: StackId, user: u32) -> HolderId {
        let key = self.ledger.holders.insert(Holder {
            stack: Some(stack),
            user,
            flows: 0,
            packets: 0,
        });
        HolderId(u32::try_from(key).expect("bounded by the quotas"))
    }

    /// The user's quota comes back only as the sweep removes the flows. Otherwise claiming and
    /// releasing in a loop would fill the table.
    pub(crate) fn close_holder(&mut self, id: HolderId) {
        let holder = &mut self.ledger.holders[id.key()];
        holder.stack = None;
        if holder.flows == 0 {
            self.ledger.holders.remove(id.key());
        }
    }

    /// The flows and arrived packets of a holder.
    pub(crate) fn counts(&self, id: HolderId) -> (usize, u64) {
        let holder = &self.ledger.holders[id.key()];
        (holder.flows, holder.packets)
    }

    #[inline]
    pub(crate) fn count_packet(&mut self, id: HolderId) {
        if let Some(holder) = self.ledger.holders.get_mut(id.key()) {
            holder.packets += 1;
        }
    }

    /// Whether there are too few flows for look-ups to miss the processor's caches.
    #[inline]
    pub(crate) fn fit_in_cache(&self) -> bool {
        self.ledger.of_services < 4096
    }

    /// The first slot that a look-up of `key` reads.
    #[inline(always)]
    pub(crate) fn first_slot(&self, key: FlowKey) -> &Option<impl Sized> {
        self.map.first_slot(key)
    }

    /// How many flows take up room, expired ones included.
    pub(crate) fn len(&self) -> usize {
        let kernel = [HolderId::KERNEL_TCP, HolderId::KERNEL_DATAGRAMS];
        self.ledger.of_services + kernel.map(|id| self.counts(id).0).iter().sum::<usize>()
    }

    /// The bytes that the table takes.
    pub(crate) fn memory(&self) -> usize {
        self.map.slots() * size_of::<Flow>()
    }

    pub(crate) fn part(&self, part: usize, now: u32) -> impl Iterator<Item = (FlowKey, LiveFlow)> {
        let flows = self.map.part(part);
        flows.filter_map(move |flow| Some((flow.key(), self.ledger.live(flow, now)?)))
    }

    #[inline]
    pub(crate) fn any_on(&self, local_port: u16) -> bool {
        self.ledger.by_port[usize::from(local_port)] != 0
    }

    pub(crate) fn find(&mut self, key: FlowKey, now: u32) -> Option<LiveFlow> {
        if !self.any_on(key.local_port) {
            return None;
        }
        self.ledger.live(self.map.get_mut(key)?, now)
    }

    /// Lets a packet in on a service's flow, if that changes nothing but the time.
    #[inline(always)]
    pub(crate) fn pass_in(&mut self, key: FlowKey, flags: Flags, now: u32) -> Passage {
        let Some(flow) = self.map.get_mut(key) else {
            return Passage::NoFlow;
        };
        let holder = &mut self.ledger.holders[flow.holder.key()];
        match holder.stack {
            Some(stack)
                if stack != StackId::KERNEL
                    && flow.state.stays_on_receiving(flags)
                    && is_recent(flow, now) =>
            {
                flow.seen = now;
                holder.packets += 1;
                Passage::Steady(stack)
            }
            _ => Passage::Undecided,
        }
    }

    /// Lets a packet out on a flow of the service `from`, if that changes nothing but the time.
    #[inline(always)]
    pub(crate) fn pass_out(
        &mut self,
        key: FlowKey,
        from: StackId,
        flags: Flags,
        now: u32,
    ) -> Passage {
        let Some(flow) = self.map.get_mut(key) else {
            return Passage::NoFlow;
        };
        let is_its_own = self.ledger.holders[flow.holder.key()].stack == Some(from);
        if !is_its_own || !flow.state.stays_on_sending(flags) || !is_recent(flow, now) {
            return Passage::Undecided;
        }
        flow.seen = now;
        Passage::Steady(from)
    }

    /// Records that a packet has arrived on a live flow and left it in `state`.
    pub(crate) fn received(&mut self, key: FlowKey, state: FlowState, now: u32) {
        if let Some(flow) = self.map.get_mut(key) {
            if state != flow.state || state.is_open() {
                flow.seen = now;
            }
            flow.state = state;
            self.ledger.holders[flow.holder.key()].packets += 1;
        }
    }

    /// Makes the flow `holder`'s, in the state that `change` derives from the one it had as such.
    pub(crate) fn update(
        &mut self,
        key: FlowKey,
        holder: HolderId,
        limits: &Limits,
        now: u32,
        change: impl FnOnce(Option<FlowState>) -> Option<FlowState>,
    ) -> Result<(), DropReason> {
        let flow = self.map.get_mut(key);
        let flow =
            flow.filter(|flow| flow.holder == holder && self.ledger.live(flow, now).is_some());
        match (change(flow.as_ref().map(|flow| flow.state)), flow) {
            (Some(state), Some(flow)) => (flow.state, flow.seen) = (state, now),
            (state, _) => {
                self.remove(key);
                if let Some(state) = state {
                    let flow = Flow::new(key, state, holder, now);
                    self.ledger.charge(&flow, limits)?;
                    self.map.insert(flow);
                }
            }
        }
        Ok(())
    }

    /// Puts a flow of the kernel's before the rules up to `serial`, for as long as it lasts.
    pub(crate) fn outrank(&mut self, key: FlowKey, serial: u64) {
        if self.map.get_mut(key).is_some() {
            self.ledger.outranking.insert(key, serial);
        }
    }

    pub(crate) fn outranks(&self, key: FlowKey, serial: u64) -> bool {
        let latest = self.ledger.outranking.get(&key);
        latest.is_some_and(|&latest| serial <= latest)
    }

    pub(crate) fn remove(&mut self, key: FlowKey) {
        if let Some(flow) = self.map.remove(key) {
            self.ledger.refund(&flow);
        }
    }

    /// Removes the flows of an address whose number has gone to another.
    pub(crate) fn remove_site(&mut self, site: u16) {
        let flows = (0..FLOW_PARTS).flat_map(|part| self.map.part(part));
        let keys: Vec<_> = flows
            .map(Flow::key)
            .filter(|key| key.site == site)
            .collect();
        keys.into_iter().for_each(|key| self.remove(key));
    }

    pub(crate) fn finish_listing(&mut self, began: u32) {
        self.ledger.listings = [self.ledger.listings[1], began];
    }

    /// Removes some expired flows, and returns how long to wait before the next call, or `None`
    /// if there is nothing left to remove or to shrink.
    pub(crate) fn sweep(&mut self, now: u32) -> Option<Duration> {
        let before = self.len();
        self.map.sweep(SWEEP_SLOTS as usize, |flow| {
            let is_live = self.ledger.live(flow, now).is_some();
            if !is_live {
                self.ledger.refund(flow);
            }
            is_live
        });
        if before - self.len() >= SWEEP_SLOTS as usize / 16 {
            return Some(SWEEP_HURRIED);
        }
        let calls = u32::try_from(self.map.slots()).unwrap_or(u32::MAX) / SWEEP_SLOTS;
        (self.len() > 0 || calls > 0).then(|| SWEEP_PERIOD / calls.max(10))
    }
}

#[inline]
fn is_recent(flow: &Flow, now: u32) -> bool {
    now.saturating_sub(flow.seen) <= flow.state.timeout()
}

impl Ledger {
    fn live(&self, flow: &Flow, now: u32) -> Option<LiveFlow> {
        let stack = self.holders[flow.holder.key()].stack?;
        let (state, seen) = (flow.state, flow.seen);
        let unlisted =
            stack == StackId::KERNEL && state.follows_socket() && seen < self.listings[0];
        (is_recent(flow, now) && !unlisted).then_some(LiveFlow {
            stack,
            holder: flow.holder,
            state,
            seen,
        })
    }

    fn charge(&mut self, flow: &Flow, limits: &Limits) -> Result<(), DropReason> {
        let holder = &mut self.holders[flow.holder.key()];
        if holder.stack == Some(StackId::KERNEL) {
            DropReason::FlowQuota.unless(holder.flows < limits.general.kernel_flows)?;
        } else {
            let used = self.by_user.get(&holder.user).copied().unwrap_or(0);
            DropReason::FlowQuota.unless(used < limits.of(holder.user).flows_per_user)?;
            DropReason::FlowQuota.unless(self.of_services < limits.general.service_flows)?;
            self.by_user.insert(holder.user, used + 1);
            self.of_services += 1;
        }
        holder.flows += 1;
        self.by_port[usize::from(flow.key().local_port)] += 1;
        Ok(())
    }

    fn refund(&mut self, flow: &Flow) {
        self.by_port[usize::from(flow.key().local_port)] -= 1;
        let holder = &mut self.holders[flow.holder.key()];
        holder.flows -= 1;
        if holder.stack == Some(StackId::KERNEL) {
            self.outranking.remove(&flow.key());
            return;
        }
        self.of_services -= 1;
        if let Some(used @ 2..) = self.by_user.remove(&holder.user) {
            self.by_user.insert(holder.user, used - 1);
        }
        if holder.stack.is_none() && holder.flows == 0 {
            self.holders.remove(flow.holder.key());
        }
    }
}
