//! What the control thread asks of a matcher, and tells it, besides a new table.

use std::net::SocketAddr;
use std::time::Duration;

use crate::address::{Direction, Tuple, has_ports};
use crate::table::Claim;
use crate::tracker::{Change, FlowKey, Holder, Opener, SHARDS, Update, seconds};
use crate::{FlowState, Matcher, Rule, StackId, Table};

/// The flows can be listed in this many parts.
pub const FLOW_PARTS: usize = 64;

/// The two ends of a flow. For ping, the remote port is the identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Connection {
    /// The IP protocol.
    pub protocol: u8,
    /// This host's end.
    pub local: SocketAddr,
    /// The other end.
    pub remote: SocketAddr,
}

impl From<&Connection> for Tuple {
    fn from(connection: &Connection) -> Self {
        Self {
            protocol: connection.protocol,
            local: connection.local.ip().into(),
            local_port: connection.local.port(),
            remote: connection.remote.ip().into(),
            remote_port: connection.remote.port(),
        }
    }
}

/// A rule, with its counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleInfo {
    /// Who holds it.
    pub stack: StackId,
    /// The rule.
    pub rule: Rule,
    /// Where a range of the kernel's ends, which starts at the rule's port.
    pub last_port: Option<u16>,
    /// The unicast packets that it has let in by this worker.
    pub packets: u64,
    /// The flows that it has open.
    pub flows: usize,
}

/// A live flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FlowInfo {
    /// Who holds it.
    pub stack: StackId,
    /// Its two ends.
    pub connection: Connection,
    /// How far it has come.
    pub state: FlowState,
    /// The whole seconds since its stack last sent on it, or the kernel listed it.
    pub idle: Duration,
    /// Whether an [`Exemption`](crate::Exemption) keeps it out of the shield.
    pub is_exempt: bool,
}

/// How full the tables are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Stacks, the kernel included.
    pub stacks: usize,
    /// Rules.
    pub rules: usize,
    /// Flows, including those that have expired in the last few seconds.
    pub flows: usize,
    /// The memory that each worker's flow table takes.
    pub flow_bytes: usize,
    /// The memory that fragments take.
    pub fragment_bytes: usize,
    /// Datagrams whose fragments timed out or had to make room, since the start.
    pub abandoned_datagrams: u64,
}

impl Matcher {
    /// Opens or refreshes the flows of the kernel's connected TCP and UDP sockets, for all workers.
    ///
    /// Given before the first frame, this lets connections outlive a restart. Given regularly, it
    /// lets them idle for ever. Sockets that do not use the switch are skipped.
    pub fn keep_kernel_flows(&mut self, sockets: &[Connection], now: Duration) {
        for socket in sockets.iter().filter(|socket| has_ports(socket.protocol)) {
            let tuple = Tuple::from(socket);
            if let Some(site) = self.table.site(tuple.local).filter(|site| site.is_shared())
                && tuple.remote.is_unicast()
                && !self.table.is_shared(tuple.remote)
            {
                let holder = Holder::kernel(self.table.port(site, &tuple).service());
                let holder = holder.exempt_if(self.is_exempt(&tuple, None, now));
                let update = Update::Listed(Opener::new(&self.table, holder, None));
                // Over the quota the socket goes without, and its next frame is counted as a drop.
                let _ = self.record(Change::Flow(FlowKey::new(site, &tuple), update), now);
            }
        }
    }

    /// Says that all sockets of a listing that `began` at that time have been given to
    /// [`Self::keep_kernel_flows`]. An idle connection's flow ends when two listings lack it.
    pub fn finish_kernel_listing(&mut self, began: Duration) {
        // If this fails, such flows last until a later listing.
        let _ = self.record(Change::Listed(seconds(began)), began);
    }

    /// The rules of all stacks, in no order.
    pub fn rules(&self) -> impl Iterator<Item = RuleInfo> {
        self.table.claims().map(|claim| {
            let counter = self
                .packets
                .get(claim.counter)
                .filter(|(id, _)| *id == claim.id);
            RuleInfo {
                stack: claim.stack,
                rule: claim.rule,
                last_port: claim.last_port,
                packets: counter.map_or(0, |&(_, count)| count),
                flows: self.tracker.flows.count_of(claim.id),
            }
        })
    }

    /// The flows of all stacks, in no order, as of this worker's last frame or [`Self::expire`].
    pub fn flows(&self, now: Duration) -> impl Iterator<Item = FlowInfo> {
        (0..FLOW_PARTS).flat_map(move |part| self.flows_in(part, now))
    }

    /// One of the [`FLOW_PARTS`] parts of [`Self::flows`], to list many without a long pause.
    pub fn flows_in(&self, part: usize, now: Duration) -> impl Iterator<Item = FlowInfo> {
        let shards = (0..SHARDS).filter(move |shard| shard % FLOW_PARTS == part);
        let flows = shards.flat_map(move |shard| self.tracker.flows.shard(shard, seconds(now)));
        flows.filter_map(move |flow| {
            let FlowKey {
                remote,
                site,
                local_port,
                remote_port,
                protocol,
            } = flow.key;
            let local = match self.table.own_address(site) {
                Some(own) => own.address,
                None if site.is_forwarded() => self.tracker.flows.forwarded().address(site)?,
                None => *self.table.addresses.shared.get(usize::from(site.0))?,
            };
            Some(FlowInfo {
                stack: match flow.holder.is_kernel() {
                    true => StackId::KERNEL,
                    false => flow.claim(&self.table)?.stack,
                },
                connection: Connection {
                    protocol,
                    local: (local.ip(), local_port).into(),
                    remote: (remote.ip(), remote_port).into(),
                },
                state: flow.state,
                is_exempt: flow.holder.is_exempt(),
                idle: Duration::from_secs(seconds(now).saturating_sub(flow.since).into()),
            })
        })
    }

    /// How full the tables are. It is the same for all workers.
    pub fn usage(&self) -> Usage {
        let mut usage = Usage {
            stacks: self.table.services.len() + 1,
            rules: self.table.claims().count(),
            flows: self.tracker.flows.len(),
            flow_bytes: self.tracker.flows.memory(),
            ..Usage::default()
        };
        for direction in [Direction::In, Direction::Out] {
            let reassembler = self.shared.reassembler(direction);
            usage.fragment_bytes += reassembler.memory();
            usage.abandoned_datagrams += reassembler.abandoned();
        }
        usage
    }
}

impl Table {
    pub(crate) fn claims(&self) -> impl Iterator<Item = &Claim> {
        let own = self
            .own_addresses
            .iter()
            .flat_map(|(_, own)| own.ports.iter());
        self.shared_ports.iter().chain(own)
    }
}
