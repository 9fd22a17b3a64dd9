//! Frames that arrive, from the wire or from another stack.

use std::time::Duration;

use usnet_packet::protocol::TCP;
use usnet_packet::{Checksum, Datagram, ETHERNET_LEN, IpVersion, Offload, Reassembler};

use crate::address::Tuple;
use crate::matcher::seconds;
use crate::packet::{Direction, Packet, has_ports};
use crate::proto::icmp::Kind;
use crate::proto::tcp::{self, FIN, RST};
use crate::proto::{arp, dhcp};
use crate::route::{Outcome, Route};
use crate::tables::{Entry, FlowKey, HolderId, LiveFlow, Site};
use crate::verdict::Origin;
use crate::{DropReason, Matcher, Place, StackId, Ticket};

/// The least that Linux lowers a path's MTU to.
const MIN_PATH_MTU: usize = 552;

/// Whose a packet is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Owner {
    Flow(StackId),
    Listener(StackId, HolderId),
    /// Only that stack's worker can tell.
    Elsewhere(StackId),
    /// The port is claimed for replies, and this is none.
    Unexpected,
    Nobody,
}

impl Matcher {
    pub(crate) fn arrive(&mut self, frame: &[u8], offload: Offload, ticket: Ticket) -> Outcome {
        DropReason::Malformed.unless(frame.len() >= ETHERNET_LEN)?;
        DropReason::OtherHost.unless(frame[..6] == self.config.mac || is_group_mac(frame))?;
        if arp::is_arp(frame) {
            return self.arp_arrives(frame);
        }
        let packet = Packet::parse(frame, ticket.origin.trusted_part(offload))?;
        match Kind::of(&packet) {
            Kind::Neighbor => self.neighbor_message_arrives(&packet),
            Kind::Membership => self.membership_message_arrives(&packet),
            _ => {
                let is_plausible = ticket.origin != Origin::Wire
                    || self.addresses.is_remote(packet.source)
                    || dhcp::is_from_unconfigured_host(&packet);
                DropReason::BadSource.unless(is_plausible)?;
                self.receive(&packet, ticket)
            }
        }
    }

    /// Routes a packet whose source has been accepted.
    pub(crate) fn receive(&mut self, packet: &Packet<'_>, ticket: Ticket) -> Outcome {
        let layout = packet.layout;
        // These are genuine only as they come off the link, not out of fragments (RFC 6980).
        DropReason::BadLinkControl.unless(!matches!(
            Kind::of(packet),
            Kind::Neighbor | Kind::Membership
        ))?;
        DropReason::IpOptions.unless(layout.version() == IpVersion::V6 || !layout.has_options())?;
        let site = self.addresses.find(packet.destination);
        if site.is_none() && !packet.destination.is_multicast() {
            // A lease is offered to the address that it is for.
            return self
                .dhcp_reply_arrives(packet, ticket)
                .unwrap_or(Err(DropReason::OtherHost));
        }
        if layout.is_fragment() {
            return self.fragment_arrives(packet, ticket);
        }
        if layout.has_options() {
            // Parsing has found nothing in them but options that may be skipped.
            let frame = layout.without_options(packet.bytes);
            return self.receive_rebuilt(frame, packet.offload, usize::MAX, ticket);
        }
        match site {
            Some(site) if !site.is_broadcast() => self.receive_unicast(packet, site, ticket),
            _ => self
                .dhcp_reply_arrives(packet, ticket)
                .unwrap_or_else(|| self.group_packet_arrives(packet)),
        }
    }

    fn fragment_arrives(&mut self, packet: &Packet<'_>, ticket: Ticket) -> Outcome {
        if self.config.kernel == Place::Elsewhere {
            return Route::handover(StackId::KERNEL, ticket);
        }
        match reassemble(&mut self.arriving_fragments, 0, packet, self.now)? {
            Some(Datagram { frame, mtu }) => {
                self.receive_rebuilt(frame, Offload::NONE, mtu, ticket)
            }
            None => Ok(Route::Held),
        }
    }

    fn receive_rebuilt(
        &mut self,
        frame: Vec<u8>,
        offload: Offload,
        mtu: usize,
        ticket: Ticket,
    ) -> Outcome {
        let packet = Packet::parse(&frame, offload)?;
        DropReason::BadFragment.unless(!packet.layout.is_fragment())?;
        let route = self.receive(&packet, ticket)?;
        Ok(self.outbox.adopt(frame, offload, mtu, route))
    }

    fn receive_unicast(&mut self, packet: &Packet<'_>, site: Site, ticket: Ticket) -> Outcome {
        // With no port to tell them apart, the kernel's flows must be asked before any rule.
        if !packet.has_ports() && ticket.hops == 0 && self.kernel_decides_elsewhere(site) {
            return Route::handover(StackId::KERNEL, ticket);
        }
        let kind = Kind::of(packet);
        if kind == Kind::Error {
            return self.icmp_error_arrives(packet, site, ticket);
        }
        let tuple = packet.tuple(Direction::In);
        let (key, now) = (FlowKey::new(site, &tuple), seconds(self.now));
        let flow = match kind {
            Kind::NotIcmp | Kind::EchoReply => self.flows.find(key, now),
            _ => None,
        };
        let next = flow.and_then(|flow| {
            flow.state
                .after_receiving(packet.flags(), packet.payload_len() > 0)
        });
        let owner = self.owner(site, &tuple, next.and(flow));
        match (owner, next) {
            (Owner::Flow(stack), Some(next)) => {
                if stack != StackId::KERNEL
                    && ticket.origin == Origin::Wire
                    && packet.flags().any(FIN | RST)
                {
                    packet.verify()?;
                }
                let route = self.give(stack, packet)?;
                if !matches!(route, Route::NeedWhole) {
                    self.flows.received(key, next, now);
                }
                Ok(route)
            }
            (Owner::Listener(StackId::KERNEL, _), _)
                if !matches!(kind, Kind::NotIcmp | Kind::EchoRequest) =>
            {
                Err(DropReason::UnwantedIcmp)
            }
            // The kernel would silently drop what comes from an address of its own.
            (Owner::Listener(StackId::KERNEL, _), _)
                if self.addresses.find_shared(packet.source).is_some() =>
            {
                self.refuse(packet, owner, ticket.origin)
            }
            (Owner::Listener(stack, holder), _) => {
                let route = self.give(stack, packet)?;
                if !matches!(route, Route::NeedWhole) {
                    self.flows.count_packet(holder);
                }
                Ok(route)
            }
            (Owner::Elsewhere(stack), _) => Route::handover(stack, ticket),
            _ if kind == Kind::EchoRequest => self.answer_ping(packet, ticket.origin),
            _ => self
                .dhcp_reply_arrives(packet, ticket)
                .unwrap_or_else(|| self.refuse(packet, owner, ticket.origin)),
        }
    }

    /// Decides between `flow`, which is the live one for `tuple` if there is one, and the rules.
    pub(crate) fn owner(&self, site: Site, tuple: &Tuple, flow: Option<LiveFlow>) -> Owner {
        if let Some(flow) = flow
            && !may_be_left_over(flow, tuple.protocol)
        {
            return Owner::Flow(flow.stack);
        }
        let key = FlowKey::new(site, tuple);
        match (flow, self.rules.receiver(site.space, tuple)) {
            (Some(flow), rule) if rule.is_none_or(|rule| !self.gives_way(flow, key, rule)) => {
                Owner::Flow(flow.stack)
            }
            (_, Some(rule)) if rule.place == Place::Elsewhere => Owner::Elsewhere(rule.stack),
            (_, Some(rule)) if rule.is_listener() => Owner::Listener(rule.stack, rule.holder),
            (_, Some(_)) => Owner::Unexpected,
            (_, None) if self.kernel_decides_elsewhere(site) => Owner::Elsewhere(StackId::KERNEL),
            (_, None) => Owner::Nobody,
        }
    }

    /// Whether `flow` is the kernel's, and left over from before a service claimed `rule`.
    ///
    /// A service gets a shared port only if the kernel has no socket there. If the kernel sends from
    /// it later, the service has closed its proof and Linux has given the port to another program.
    pub(crate) fn gives_way(&self, flow: LiveFlow, key: FlowKey, rule: &Entry) -> bool {
        may_be_left_over(flow, key.protocol)
            && rule.stack != StackId::KERNEL
            && !self.flows.outranks(key, rule.serial)
    }

    fn kernel_decides_elsewhere(&self, site: Site) -> bool {
        site.is_shared() && self.config.kernel == Place::Elsewhere
    }

    /// Gives a packet to a stack of this worker. Services check packets themselves.
    pub(crate) fn give(&mut self, stack: StackId, packet: &Packet<'_>) -> Outcome {
        if stack != StackId::KERNEL {
            return Ok(Route::Stack(stack, packet.layout, packet.offload));
        }
        if !packet.is_whole() {
            return Ok(Route::NeedWhole);
        }
        let offload = vet_for_kernel(packet)?;
        let route = Route::Stack(stack, packet.layout, offload);
        if packet.is(TCP)
            && let Some(cleaned) = tcp::vet(packet)?
        {
            let offload = Offload::unsegmented(Checksum::Verified);
            let route = Route::Stack(stack, packet.layout, offload);
            return Ok(self.outbox.adopt(cleaned, offload, usize::MAX, route));
        }
        Ok(route)
    }
}

/// Whether this is a flow of the kernel's that may have outlived its socket.
fn may_be_left_over(flow: LiveFlow, protocol: u8) -> bool {
    flow.stack == StackId::KERNEL && has_ports(protocol) && flow.state.may_be_stale()
}

/// The checks on every whole IP packet for the kernel. Returns the offload that it goes with.
pub(crate) fn vet_for_kernel(packet: &Packet<'_>) -> Result<Offload, DropReason> {
    const RESERVED_FLAG: u8 = 0x80;
    let tuple = packet.tuple(Direction::In);
    let has_zero_port = packet.has_ports() && (tuple.local_port == 0 || tuple.remote_port == 0);
    let has_reserved_flag = packet.source.is_v4() && packet.bytes[20] & RESERVED_FLAG != 0;
    DropReason::Malformed.unless(!has_zero_port && !has_reserved_flag)?;
    DropReason::BadSource.unless(!is_group_mac(&packet.bytes[6..]))?;
    packet.verify()
}

/// Adds a fragment to its datagram.
pub(crate) fn reassemble(
    reassembler: &mut Reassembler,
    sender: u32,
    packet: &Packet<'_>,
    now: Duration,
) -> Result<Option<Datagram>, DropReason> {
    packet.verify()?;
    let mut datagram = reassembler
        .push(sender, packet.bytes, packet.layout, now)
        .map_err(DropReason::unassembled)?;
    if let Some(datagram) = &mut datagram {
        datagram.mtu = datagram.mtu.max(MIN_PATH_MTU);
    }
    Ok(datagram)
}

/// Whether `bytes` begin with a multicast or broadcast MAC address.
pub(crate) fn is_group_mac(bytes: &[u8]) -> bool {
    bytes[0] & 1 != 0
}
