//! The kernel's flows that no socket on a shared address accounts for: those that it forwards or
//! translates, and those whose packets leave by another interface.

use std::time::Duration;

use usnet_packet::icmp::{self, Kind};
use usnet_packet::protocol::{DCCP, ICMP, ICMPV6, SCTP, UDP_LITE};

use crate::address::{Address, Direction, Tuple, has_ports};
use crate::matcher::Verdict;
use crate::packet::Packet;
use crate::table::Site;
use crate::tracker::{Change, Flow, FlowKey, Holder, Opener, Update, seconds};
use crate::{Connection, DropReason, FlowState, Matcher, StackId};

/// The protocols that the switch does not parse, but that begin with two ports as UDP does.
const WITH_PORTS: [u8; 3] = [DCCP, SCTP, UDP_LITE];

impl Matcher {
    /// Refreshes the flows of connections that the kernel's connection tracking has listed, for all
    /// workers. Returns those that have no flow, and could have one.
    pub fn keep_tracked_flows(&mut self, listed: &[Connection], now: Duration) -> Vec<Connection> {
        self.journal.catch_up(&mut self.tracker);
        let mut missing = Vec::new();
        for connection in listed {
            let Some(tuple) = self.kernel_tuple(connection) else {
                continue;
            };
            let holder = match self.flow_of(&tuple, now).map(|flow| flow.holder) {
                None => {
                    missing.push(*connection);
                    continue;
                }
                Some(Holder::UNLISTED) => Holder::kernel(None),
                Some(holder) if holder.is_kernel() => holder,
                // Connection tracking remembers ports that have since become a service's.
                Some(_) => continue,
            };
            let update = Update::Tracked(Opener::new(&self.table, holder, None));
            // If this fails, the flow lasts until the next listing all the same.
            let _ = self.update_kernel_flow(tuple, update, now);
        }
        missing
    }

    /// Opens flows for connections that the kernel has begun, unless they have one, for all workers.
    /// Their local address may be one that the kernel forwards for.
    ///
    /// Returns whether it opened any. Each worker may then have [`Self::early_replies`].
    pub fn open_kernel_flows(&mut self, begun: &[Connection], now: Duration) -> bool {
        self.journal.catch_up(&mut self.tracker);
        let mut opened_any = false;
        for connection in begun {
            if let Some(tuple) = self.kernel_tuple(connection)
                && self.flow_of(&tuple, now).is_none()
            {
                let request = (!self.is_exposed(&tuple)).then_some(Direction::Out);
                let holder = Holder::kernel(None).exempt_if(self.is_exempt(&tuple, request, now));
                let update = Update::Begun(Opener::new(&self.table, holder, None));
                // Over the quota it goes without, and its replies are counted as drops.
                opened_any |= self.update_kernel_flow(tuple, update, now).is_ok();
            }
        }
        opened_any
    }

    /// The ends of `connection` as its packets show them, if the kernel can have it on the wire.
    fn kernel_tuple(&self, connection: &Connection) -> Option<Tuple> {
        let Connection {
            protocol,
            local,
            remote,
        } = *connection;
        let (local_port, remote_port) = match protocol {
            _ if has_ports(protocol) || WITH_PORTS.contains(&protocol) => {
                (local.port(), remote.port())
            }
            ICMP | ICMPV6 => (0, remote.port()),
            _ => (0, 0),
        };
        let (local, remote) = (Address::from(local.ip()), Address::from(remote.ip()));
        let is_kernels = local.is_unicast() && self.table.site(local).is_none_or(Site::is_shared);
        (is_kernels && self.table.is_remote(remote)).then_some(Tuple {
            protocol,
            local,
            local_port,
            remote,
            remote_port,
        })
    }

    /// The number of a unicast address of this host's, or of one that the kernel has flows for.
    pub(crate) fn known_site(&self, address: Address) -> Option<Site> {
        let forwarded = || self.tracker.flows.forwarded().site(address);
        self.table.unicast_site(address).or_else(forwarded)
    }

    /// The [`known_site`](Self::known_site) of a packet's destination, as seen from its link.
    pub(crate) fn destination_site(&self, packet: &Packet<'_>) -> Option<Site> {
        let is_elsewhere = (self.table).is_elsewhere(packet.context.link, packet.destination);
        self.known_site(packet.destination)
            .filter(|_| !is_elsewhere)
    }

    pub(crate) fn flow_of(&self, tuple: &Tuple, now: Duration) -> Option<Flow> {
        let key = FlowKey::new(self.known_site(tuple.local)?, tuple);
        self.tracker.flows.find(key, seconds(now))
    }

    fn update_kernel_flow(
        &mut self,
        tuple: Tuple,
        update: Update,
        now: Duration,
    ) -> Result<(), DropReason> {
        let change = match self.table.site(tuple.local) {
            Some(site) => Change::Flow(FlowKey::new(site, &tuple), update),
            None => Change::Forwarded(Box::new((tuple, update))),
        };
        self.record(change, now)
    }

    /// Opens and closes the flow of `tuple`, by a `packet` that the kernel sends from an address
    /// that is not this host's.
    pub(crate) fn follow_forwarded(
        &mut self,
        packet: Packet<'_>,
        tuple: Tuple,
    ) -> Result<(), DropReason> {
        let (flags, now) = (packet.frame.tcp_flags(), packet.context.now);
        let flow = self.flow_of(&tuple, now);
        let state = flow.map(|flow| flow.state);
        let next = FlowState::after_sending(state, tuple.protocol, flags);
        let next = next.filter(|_| packet.kind != Kind::Error);
        let is_current = next == state && flow.is_none_or(|flow| seconds(now) <= flow.since);
        if is_current || tuple.local != packet.source || !tuple.local.is_unicast() {
            return Ok(());
        }
        let holder = flow.map_or(Holder::UNLISTED, |flow| flow.holder);
        let update = match next {
            Some(_) => Update::Sent(Opener::new(&self.table, holder, None), flags),
            None => Update::Closed,
        };
        self.update_kernel_flow(tuple, update, now)
    }

    /// Delivers a packet that is not for one of this host's unicast addresses.
    pub(crate) fn deliver_elsewhere(&mut self, packet: Packet<'_>) -> Verdict {
        match self.destination_site(&packet) {
            Some(site) => self.deliver(packet, Some(site)),
            None => {
                if self.table.is_remote(packet.destination) {
                    self.keep_stray(&packet);
                }
                self.deliver_to_group(packet)
            }
        }
    }

    /// Whether `packet` is on a flow of the kernel's, by ports that only connection tracking reads.
    pub(crate) fn is_on_tracked_ports(&self, packet: &Packet<'_>) -> bool {
        let tuple = tracked_tuple(packet);
        WITH_PORTS.contains(&tuple.protocol) && self.is_kernels(&tuple, packet.context.now)
    }

    /// Whether the flow of `tuple` is the kernel's, and has not been left to a service.
    pub(crate) fn is_kernels(&self, tuple: &Tuple, now: Duration) -> bool {
        let flow = self.flow_of(tuple, now);
        let owner = flow.and_then(|flow| self.table.port(flow.key.site, tuple).owner(&flow));
        owner.is_some_and(|(stack, _)| stack == StackId::KERNEL)
    }
}

/// The ends of a packet that arrives, as connection tracking sees them.
pub(crate) fn tracked_tuple(packet: &Packet<'_>) -> Tuple {
    let tuple = packet.tuple(Direction::In);
    with_tracked_ports(tuple, packet.frame.transport(), Direction::In)
}

/// The ends of the packet that `error` quotes, as connection tracking sees them.
pub(crate) fn tracked_quote(error: &icmp::Error) -> Tuple {
    let tuple = Tuple::quoted(error, Direction::Out);
    with_tracked_ports(tuple, &error.quoted_transport, Direction::Out)
}

fn with_tracked_ports(tuple: Tuple, transport: &[u8], direction: Direction) -> Tuple {
    let (&[a, b, c, d, ..], true) = (transport, WITH_PORTS.contains(&tuple.protocol)) else {
        return tuple;
    };
    let [source, destination] = [[a, b], [c, d]].map(u16::from_be_bytes);
    let (local_port, remote_port) = match direction {
        Direction::In => (destination, source),
        Direction::Out => (source, destination),
    };
    Tuple {
        local_port,
        remote_port,
        ..tuple
    }
}
