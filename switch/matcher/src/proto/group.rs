//! Broadcast and multicast, and the routers' queries about who listens.

use byteorder::{BE, ByteOrder};
use usnet_packet::protocol::{HOP_BY_HOP, TCP};
use usnet_packet::{IpVersion, Offload, Sum};

use crate::address::{Address, Tuple};
use crate::inbound::vet_for_kernel;
use crate::packet::{Direction, Packet};
use crate::proto::icmp::Kind;
use crate::route::{Outcome, Plan, Route};
use crate::tables::Space;
use crate::{DropReason, Matcher, StackId};

const IGMP_QUERY: u8 = 0x11;
const MLD_QUERY: u8 = 130;
const ROUTER_ALERT_V4: [u8; 4] = [0x94, 4, 0, 0];
/// A hop-by-hop header with a router alert for MLD, after its first byte. The rest is padding.
const ROUTER_ALERT_V6: [u8; 5] = [0, 5, 2, 0, 0];

impl Matcher {
    pub(crate) fn group_packet_arrives(&mut self, packet: &Packet<'_>) -> Outcome {
        self.list_subscribers(packet);
        DropReason::NoSubscriber.unless(!self.outbox.stacks.is_empty())?;
        let mut offload = packet.offload;
        if self.outbox.stacks.contains(&StackId::KERNEL) {
            offload = vet_for_kernel(packet)?;
        }
        Ok(Route::Deliver(Plan::given(
            packet.layout.frame_len(),
            offload,
        )))
    }

    pub(crate) fn group_packet_departs(&mut self, from: StackId, packet: &Packet<'_>) -> Route {
        self.list_subscribers(packet);
        // The kernel would drop what comes from an address of its own.
        let is_foreign = self.addresses.find_shared(packet.source).is_none();
        self.outbox.stacks.retain(|&stack| {
            stack != from
                && (stack != StackId::KERNEL || is_foreign && vet_for_kernel(packet).is_ok())
        });
        Route::Deliver(Plan::given(packet.layout.frame_len(), Offload::NONE).and_wire())
    }

    /// Lists in the outbox the stacks that have a listener for `packet` and want its group.
    fn list_subscribers(&mut self, packet: &Packet<'_>) {
        let subscribers = &mut self.outbox.stacks;
        subscribers.clear();
        if packet.is(TCP) || Kind::of(packet) != Kind::NotIcmp || packet.layout.has_options() {
            return;
        }
        let tuple = packet.tuple(Direction::In);
        let is_broadcast = !tuple.local.is_multicast();
        let group = if is_broadcast {
            Address::BROADCAST
        } else {
            tuple.local
        };
        let members = self.members.get(&group).map_or(&[][..], Vec::as_slice);

        for entry in self
            .rules
            .on_port(Space::SHARED, tuple.protocol, tuple.local_port)
        {
            let wants_group = match entry.address {
                Some(address) if entry.is_group() => address == tuple.local,
                // As in Linux, a wildcard listener hears broadcasts. The kernel knows its own groups.
                None if is_broadcast || entry.stack == StackId::KERNEL => true,
                _ => members.contains(&entry.stack),
            };
            if wants_group
                && entry.is_listener()
                && entry.has_family_of(tuple.local)
                && entry.accepts_remote(&tuple)
            {
                subscribers.push(entry.stack);
            }
        }
        for &member in members {
            let mut addresses = self
                .stacks
                .get(member)
                .into_iter()
                .flat_map(|stack| &stack.addresses);
            let listens = addresses.any(|(&local, site)| {
                let rule = self.rules.receiver(site.space, &Tuple { local, ..tuple });
                local.is_v4() == tuple.local.is_v4()
                    && rule.is_some_and(|rule| rule.stack == member && rule.is_listener())
            });
            subscribers.extend(listens.then_some(member));
        }
        subscribers.sort_unstable();
        subscribers.dedup();
    }

    /// Gives a router's query to the kernel, which reports for the whole host.
    pub(crate) fn membership_message_arrives(&mut self, packet: &Packet<'_>) -> Outcome {
        let (layout, message) = (packet.layout, packet.transport());
        let options = &packet.bytes[layout.version().header_end()..layout.transport_offset()];
        let is_valid = match (layout.version(), message.first()) {
            (IpVersion::V4, Some(&IGMP_QUERY)) => {
                (options.is_empty() || options == ROUTER_ALERT_V4)
                    && (packet.source.is_unicast() || packet.source.is_unspecified())
                    && is_query_of_right_length(message, 8, 4)
                    && Sum::of(message).finish() == 0
            }
            (IpVersion::V6, Some(&MLD_QUERY)) if layout.is_icmp() => {
                packet.bytes[20] == HOP_BY_HOP
                    && options.len() == 8
                    && options[1..6] == ROUTER_ALERT_V6
                    && matches!(options[6..], [0 | 1, 0])
                    && packet.source.is_v6_link_local()
                    && is_query_of_right_length(message, 24, 16)
            }
            _ => return Err(DropReason::UnwantedIcmp),
        };
        DropReason::BadLinkControl
            .unless(is_valid && packet.hop_limit() == 1 && packet.destination.is_multicast())?;
        vet_for_kernel(packet)?;
        let plan = Plan::given(layout.frame_len(), Offload::NONE);
        Ok(self.outbox.deliver(plan, [StackId::KERNEL]))
    }
}

/// A query is either the old, fixed one, or that and a counted list of sources.
fn is_query_of_right_length(query: &[u8], fixed_len: usize, address_len: usize) -> bool {
    match query.get(fixed_len..) {
        Some([]) => true,
        Some(rest @ [_, _, _, _, sources @ ..]) => {
            sources.len() == usize::from(BE::read_u16(&rest[2..])) * address_len
        }
        _ => false,
    }
}
