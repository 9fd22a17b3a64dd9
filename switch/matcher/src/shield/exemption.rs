//! The connections that the operator leaves to the switch's own checks.
//!
//! An exemption names a listening port. Which end listens shows only as a connection opens, so it is
//! decided then and kept in the flow. A peer that connects *from* such a port gains nothing.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;
use usnet_packet::protocol::TCP;

use crate::address::{Direction, Tuple};
use crate::tracker::{Change, FlowKey, Update, seconds};
use crate::{Connection, Matcher, StackId};

/// Listening TCP ports, this host's or a peer's, whose connections do not go through the shield.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exemption {
    ports: RangeInclusive<u16>,
    peers: Option<IpNet>,
}

impl Exemption {
    /// An exemption for `ports`, with these `peers` or with all.
    pub fn new(ports: RangeInclusive<u16>, peers: Option<IpNet>) -> Self {
        Self { ports, peers }
    }
}

impl Matcher {
    /// Whether the TCP connection of `tuple` is exempt. `request` is the direction of the segment at
    /// hand, if that asks for a new connection.
    pub(crate) fn is_exempt(
        &self,
        tuple: &Tuple,
        request: Option<Direction>,
        now: Duration,
    ) -> bool {
        let [names_ours, names_theirs] = self.exemptions_name(tuple);
        if !names_ours && !names_theirs {
            return false;
        }
        let Some(site) = self.table.site(tuple.local).filter(|it| it.is_shared()) else {
            return false;
        };
        let flow = self
            .tracker
            .flows
            .find(FlowKey::new(site, tuple), seconds(now));
        match (flow.filter(|flow| flow.holder.is_kernel()), request) {
            (Some(flow), None) => flow.holder.is_exempt(),
            (_, Some(Direction::Out)) if names_theirs => true,
            _ => names_ours && self.is_exposed(tuple),
        }
    }

    /// Whether an exemption names the local port of `tuple`, and whether one names the remote port.
    fn exemptions_name(&self, tuple: &Tuple) -> [bool; 2] {
        let exemptions = self.table.shield.as_deref().unwrap_or_default();
        [tuple.local_port, tuple.remote_port].map(|port| {
            exemptions.iter().any(|Exemption { ports, peers }| {
                tuple.protocol == TCP
                    && ports.contains(&port)
                    && peers.is_none_or(|net| net.contains(&tuple.remote.ip()))
            })
        })
    }

    /// Finds the exempt connections again after a restart, when a socket no longer shows which end
    /// opened it. They are those that the shield from before does not have among its `shielded`.
    pub fn recover_exemptions(&mut self, shielded: &HashSet<Connection>, now: Duration) {
        if self.table.shield.as_deref().is_none_or(<[_]>::is_empty) {
            return;
        }
        self.journal.catch_up(&mut self.tracker);
        let flows = self.flows(now).filter(|flow| flow.stack == StackId::KERNEL);
        let changes = Vec::from_iter(flows.filter_map(|flow| {
            let tuple = Tuple::from(&flow.connection);
            let [names_ours, names_theirs] = self.exemptions_name(&tuple);
            let is_exempt = !shielded.contains(&flow.connection)
                && (names_ours || names_theirs && !self.is_exposed(&tuple));
            let key = FlowKey::new(self.table.site(tuple.local)?, &tuple);
            (is_exempt != flow.is_exempt).then_some(Change::Flow(key, Update::Exempt(is_exempt)))
        }));
        for change in changes {
            // If this fails, the shield resets the connection as one that it does not know.
            let _ = self.record(change, now);
        }
    }
}
