//! What the switch learns from frames: flows, DHCP requests, and who asked for which neighbour.
//!
//! A request may leave by one worker and its answer arrive at another. So each worker has a copy of
//! all this, which it reads without a lock, and every [`Change`] goes through one [`Journal`].
//! Each copy makes the same changes in the same order, and nothing else changes it.

mod flow;
mod flow_state;
mod flows;
mod forwarded;
mod journal;
mod ledger;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use usnet_packet::IpVersion;

pub(crate) use self::flow::{Flow, FlowKey, Holder};
pub use self::flow_state::FlowState;
pub(crate) use self::flows::{Flows, SHARDS, Update};
pub(crate) use self::journal::Journal;
pub(crate) use self::ledger::Opener;
use crate::address::{Address, Tuple};
use crate::table::ClaimId;
use crate::{DropReason, LinkId, StackId, Table};

/// How many of the kernel's DHCP requests are remembered.
const DHCP_REQUESTS: usize = 8;
/// How many seconds their answers are let in. A client that still waits asks again sooner.
const DHCP_PATIENCE: u32 = 60;
/// A service that has asked for this many neighbours hears from all.
const MAX_NEIGHBORS: usize = 256;

/// An address on one link.
pub(crate) type Neighbor = (LinkId, Address);

/// A DHCP transaction.
pub(crate) type Transaction = (IpVersion, u32);

#[derive(Clone)]
pub(crate) enum Change {
    Flow(FlowKey, Update),
    /// The same for an address that the kernel forwards for, which may have no number yet.
    Forwarded(Box<(Tuple, Update)>),
    /// The kernel's sockets have all been listed, starting at this second.
    Listed(u32),
    DhcpRequested(Transaction),
    Asked(StackId, Neighbor),
    /// The kernel connects from a port, of which this was the last claim to be given up.
    Reused(u16, ClaimId),
    /// Removes some of what has expired, or has no owner in this table.
    Sweep(Arc<Table>),
}

pub(crate) struct Tracker {
    pub(crate) flows: Flows,
    /// Each with the second at which it was made, oldest first.
    dhcp_requests: Vec<(Transaction, u32)>,
    neighbors: BTreeMap<StackId, HashSet<Neighbor>>,
    /// From [`Change::Reused`].
    reused_ports: HashMap<u16, ClaimId>,
    pub(crate) next_sweep: Option<Duration>,
}

/// Flows keep time in whole seconds, which last for 136 years.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "see above")]
pub(crate) fn seconds(time: Duration) -> u32 {
    time.as_secs() as u32
}

impl Tracker {
    pub(crate) fn new(table: &Table) -> Self {
        Self {
            flows: Flows::new(table.keyed),
            dhcp_requests: Vec::new(),
            neighbors: BTreeMap::new(),
            reused_ports: HashMap::new(),
            next_sweep: None,
        }
    }

    /// Makes a change that some worker asked for at `now`. It fails if a flow is over its quota.
    fn apply(&mut self, change: Change, now: Duration) -> Result<(), DropReason> {
        let due = *self.next_sweep.get_or_insert(now + Duration::from_secs(1));
        match change {
            Change::Flow(key, update) => return self.flows.update(key, update, seconds(now)),
            Change::Forwarded(change) => {
                let (tuple, update) = *change;
                return self.flows.update_forwarded(&tuple, update, seconds(now));
            }
            Change::Listed(began) => self.flows.finish_listing(began),
            Change::DhcpRequested(new) => {
                self.dhcp_requests.retain(|&(known, _)| known != new);
                if self.dhcp_requests.len() == DHCP_REQUESTS {
                    self.dhcp_requests.remove(0);
                }
                self.dhcp_requests.push((new, seconds(now)));
            }
            Change::Asked(stack, neighbor) => {
                self.neighbors.entry(stack).or_default().insert(neighbor);
            }
            Change::Reused(port, claim) => drop(self.reused_ports.insert(port, claim)),
            // Another worker may have asked for the same sweep.
            Change::Sweep(_) if now < due => {}
            Change::Sweep(table) => {
                self.neighbors
                    .retain(|stack, _| table.services.contains_key(stack));
                self.next_sweep = self
                    .flows
                    .sweep(&table, seconds(now))
                    .map(|wait| now + wait);
            }
        }
        Ok(())
    }

    pub(crate) fn awaits_dhcp(&self, transaction: Transaction, now: Duration) -> bool {
        let mut requests = self.dhcp_requests.iter();
        requests.any(|&(known, made)| known == transaction && seconds(now) < made + DHCP_PATIENCE)
    }

    /// The claim that a service last gave up on a shared TCP port, unless the kernel has connected
    /// from that port since.
    pub(crate) fn last_abandoned(&self, table: &Table, port: u16) -> Option<ClaimId> {
        let last = table.abandoned_ports.on(port).first()?.id;
        (self.reused_ports.get(&port) != Some(&last)).then_some(last)
    }

    pub(crate) fn has_asked_for(&self, stack: StackId, neighbor: Neighbor) -> bool {
        let asked = self.neighbors.get(&stack);
        asked.is_some_and(|asked| asked.len() >= MAX_NEIGHBORS || asked.contains(&neighbor))
    }

    /// The services that want to know where `neighbor` is.
    pub(crate) fn askers_for(&self, neighbor: Neighbor) -> impl Iterator<Item = StackId> {
        let stacks = self.neighbors.keys().copied();
        stacks.filter(move |&stack| self.has_asked_for(stack, neighbor))
    }
}
