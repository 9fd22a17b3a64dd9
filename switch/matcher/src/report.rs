//! What a matcher holds, for the operator.

use std::net::SocketAddr;
use std::time::Duration;

use crate::matcher::seconds;
use crate::{FLOW_PARTS, FlowState, Matcher, Rule, StackId};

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

/// A rule, with this worker's counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleInfo {
    /// Who holds it.
    pub stack: StackId,
    /// The rule.
    pub rule: Rule,
    /// The unicast packets that it has let in.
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
    /// The whole seconds since it was last used, or listed by the kernel.
    pub idle: Duration,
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
    /// The memory that the flow table takes.
    pub flow_bytes: usize,
    /// The memory that fragments take.
    pub fragment_bytes: usize,
    /// Datagrams whose fragments timed out or had to make room, since the start.
    pub abandoned_datagrams: u64,
}

impl Matcher {
    /// The rules of all stacks, in no order.
    pub fn rules(&self) -> impl Iterator<Item = RuleInfo> {
        self.rules.iter().map(|entry| {
            let (flows, packets) = self.flows.counts(entry.holder);
            RuleInfo {
                stack: entry.stack,
                rule: entry.rule,
                packets,
                flows,
            }
        })
    }

    /// The flows of this worker's stacks, in no order.
    pub fn flows(&self, now: Duration) -> impl Iterator<Item = FlowInfo> {
        (0..FLOW_PARTS).flat_map(move |part| self.flows_in(part, now))
    }

    /// One of the [`FLOW_PARTS`] parts of [`Self::flows`], to list many without a long pause.
    pub fn flows_in(&self, part: usize, now: Duration) -> impl Iterator<Item = FlowInfo> {
        self.flows
            .part(part, seconds(now))
            .filter_map(move |(key, flow)| {
                Some(FlowInfo {
                    stack: flow.stack,
                    connection: Connection {
                        protocol: key.protocol,
                        local: (self.addresses.address_of(key.site)?.ip(), key.local_port).into(),
                        remote: (key.remote.ip(), key.remote_port).into(),
                    },
                    state: flow.state,
                    idle: Duration::from_secs(seconds(now).saturating_sub(flow.seen).into()),
                })
            })
    }

    /// How full the tables are.
    pub fn usage(&self) -> Usage {
        Usage {
            stacks: self.stacks.ids().len(),
            rules: self.rules.iter().count(),
            flows: self.flows.len(),
            flow_bytes: self.flows.memory(),
            fragment_bytes: self.fragment_bytes(),
            abandoned_datagrams: self.arriving_fragments.abandoned()
                + self.departing_fragments.abandoned(),
        }
    }
}
