//! What bans and filters make of a packet.

use std::time::Duration;

use usnet_packet::icmp::{self, Kind};
use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::tcp::{self, Flags, RST, SYN};
use usnet_packet::udp::Dhcp;

use super::filter::Stretch;
use super::{Filter, Firewall};
use crate::address::{Address, Direction, Tuple};
use crate::packet::{Origin, Packet};
use crate::tracker::{Change, FlowKey, Update, seconds};
use crate::{Action, DropReason, FlowState, Matcher, StackId, Table};

impl Table {
    /// Whether [`Matcher::screen`] has to see a packet. Most pass without that.
    #[inline(always)]
    pub(crate) fn screens(&self, packet: &Packet<'_>) -> bool {
        let (Origin::Wire, Some(firewall)) = (packet.context.origin, &self.firewall) else {
            return false;
        };
        let (protocol, flags) = (packet.frame.layout().protocol(), packet.frame.tcp_flags());
        let port = packet.frame.ports().map_or(0, |[_, port]| port);
        packet.kind == Kind::Error || firewall.may_object(packet.source, protocol, port, flags)
    }

    #[inline(always)]
    pub(crate) fn bans(&self, peer: Address) -> bool {
        self.firewall.as_ref().is_some_and(|it| it.bans(peer))
    }

    /// Notes what a stack sends from a listener's port, and tells whether that needs a flow after
    /// all, because the replies would not pass the filters without one.
    #[inline(always)]
    pub(crate) fn needs_flow(&self, packet: &Packet<'_>, has_flow: bool) -> bool {
        self.firewall.as_ref().is_some_and(|firewall| {
            let asks = may_be_new(packet.frame.layout().protocol(), packet.frame.tcp_flags());
            let is_ours = asks || has_flow || packet.frame.ports().is_none();
            is_ours && firewall.note_sent(packet.tuple(Direction::Out), packet.context.now)
        })
    }
}

impl Firewall {
    #[inline(never)]
    fn bans(&self, peer: Address) -> bool {
        self.bans.has(peer)
    }

    #[inline(never)]
    fn may_object(&self, peer: Address, protocol: u8, port: u16, flags: Flags) -> bool {
        self.bans.has(peer)
            || !self.filters.is_empty() && self.may_filter(peer, protocol, port, flags)
    }

    #[inline(never)]
    fn may_filter(&self, peer: Address, protocol: u8, port: u16, flags: Flags) -> bool {
        self.filters.on(protocol, port).is_some_and(|stretch| {
            may_be_new(protocol, flags) && !stretch.limits.is_empty()
                || self.filters.against(stretch, peer).next().is_some()
        })
    }

    /// Returns whether a filter without ports keeps the remote end out.
    #[inline(never)]
    fn note_sent(&self, tuple: Tuple, now: Duration) -> bool {
        let Some(stretch) = self.filters.on(tuple.protocol, tuple.local_port) else {
            return false;
        };
        // What the host has begun does not count against the peer's rate.
        if let (UDP, [_, ..], Some(rates)) = (tuple.protocol, &stretch.limits[..], &self.rates)
            && let Some(vacancy) = rates.meet(&tuple, now)
        {
            vacancy.fill();
        }
        let mut against = self.filters.against(stretch, tuple.remote);
        against.any(|filter| filter.ports.is_empty())
    }
}

#[inline(always)]
fn may_be_new(protocol: u8, flags: Flags) -> bool {
    protocol == UDP || protocol == TCP && flags.is_request()
}

impl Matcher {
    /// Drops a packet from the wire if a ban or a filter says so.
    pub(crate) fn screen(&self, packet: Packet<'_>) -> Result<(), DropReason> {
        let Some(firewall) = &self.table.firewall else {
            return Ok(());
        };
        // Its ports are judged once it has been rebuilt, but a banned peer gets no room for fragments.
        if packet.frame.layout().is_fragment() || packet.frame.layout().has_options() {
            return DropReason::Banned.unless(!firewall.bans(packet.source));
        }
        // Without DHCP a host loses its address, and blocklists often have the private networks.
        if packet.source.is_unspecified() || self.answers_dhcp(&packet) {
            return Ok(());
        }
        // An error counts as from the peer that it is about, or a listed router would break path
        // MTU discovery for all peers behind it.
        let tuple = match packet.kind {
            Kind::Error => {
                let error = icmp::Error::parse(&packet.frame);
                Tuple::quoted(&error.map_err(DropReason::bad_icmp_error)?, Direction::Out)
            }
            _ => packet.tuple(Direction::In),
        };
        DropReason::Banned.unless(!firewall.bans(tuple.remote))?;
        let is_for_host = self.table.site(tuple.local).is_some() || tuple.local.is_multicast();
        let stretch = firewall.filters.on(tuple.protocol, tuple.local_port);
        let Some(stretch) = stretch.filter(|_| is_for_host) else {
            return Ok(());
        };
        let mut against = firewall.filters.against(stretch, tuple.remote);
        DropReason::Filtered.unless(against.all(|it| self.is_reply(&packet, &tuple, Some(it))))?;
        DropReason::RateLimited.unless(self.is_within_rates(firewall, stretch, &packet, &tuple))
    }

    fn is_within_rates(
        &self,
        firewall: &Firewall,
        stretch: &Stretch,
        packet: &Packet<'_>,
        tuple: &Tuple,
    ) -> bool {
        let (Some(rates), [_, ..]) = (&firewall.rates, &stretch.limits[..]) else {
            return true;
        };
        let now = packet.context.now;
        let charge = || (stretch.limits.iter()).all(|&it| rates.charge(tuple.remote, it, now));
        if !packet.frame.is(UDP) {
            return !(packet.frame.is(TCP) && packet.frame.tcp_flags().is_request()) || charge();
        }
        if self.is_reply(packet, tuple, None) {
            return true;
        }
        let vacancy = rates.meet(tuple, now);
        vacancy.is_none_or(|vacancy| charge().then(|| vacancy.fill()).is_some())
    }

    /// Whether a packet is on a flow that this host has begun, as far as `filter` has to care.
    fn is_reply(&self, packet: &Packet<'_>, tuple: &Tuple, filter: Option<&Filter>) -> bool {
        if self.is_on_tracked_ports(packet) {
            return true;
        }
        let Some(site) = self.table.unicast_site(tuple.local) else {
            return false;
        };
        let (key, port) = (FlowKey::new(site, tuple), self.table.port(site, tuple));
        let (flags, has_payload) = (packet.frame.tcp_flags(), packet.frame.payload_len() > 0);
        let flow = self.tracker.flows.find(key, seconds(packet.context.now));
        let is_on_flow = flow.is_some_and(|flow| {
            let fits = match packet.kind {
                Kind::NotIcmp => flow.state.after_receiving(flags, has_payload).is_some(),
                kind => matches!(kind, Kind::Error | Kind::EchoReply(_)),
            };
            fits && flow.state != FlowState::Steered && port.owner(&flow).is_some()
        });
        // Where somebody listens, a filter that names the port makes no exception. Nor does any on a
        // TCP port of the kernel's, which has flows for its peers' connections too, unless the port
        // is in a range, from which Linux may connect out.
        is_on_flow
            && port.listener().is_none_or(|claim| {
                let has_peers_flows = claim.stack == StackId::KERNEL
                    && tuple.protocol == TCP
                    && claim.last_port.is_none();
                filter.is_none_or(|filter| filter.ports.is_empty()) && !has_peers_flows
            })
    }

    /// Stops what a stack sends to a banned peer, and ends its connection at both ends. Returns
    /// nothing for a packet that may leave all the same.
    pub(crate) fn cut_off(&mut self, packet: Packet<'_>) -> Result<Option<Action>, DropReason> {
        let (flags, context) = (packet.frame.tcp_flags(), packet.context);
        let is_tcp = packet.frame.is(TCP);
        if is_tcp && flags.any(RST) || matches!(Dhcp::parse(&packet.frame), Some(Dhcp::Request(_)))
        {
            return Ok(None);
        }
        if let Some(site) = self.table.unicast_site(packet.source) {
            let key = FlowKey::new(site, &packet.tuple(Direction::Out));
            if self.tracker.flows.find(key, seconds(context.now)).is_some() {
                self.record(Change::Flow(key, Update::Closed), context.now)?;
            }
        }
        DropReason::Banned.unless(is_tcp)?;
        let reset = tcp::reset(&packet.frame, context.mac);
        let action = self.answer(&reset, context, Some(DropReason::Banned))?;
        if !flags.any(SYN) {
            self.outbox.add_for_wire(&tcp::abort_instead(&packet.frame));
        }
        Ok(Some(action))
    }
}
