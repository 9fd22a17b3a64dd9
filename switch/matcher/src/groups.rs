//! Broadcast and multicast, and the routers' queries about who listens.

use usnet_packet::Offload;
use usnet_packet::icmp::{self, Kind};
use usnet_packet::protocol::TCP;

use crate::address::{Address, Direction, Tuple};
use crate::matcher::Verdict;
use crate::packet::Packet;
use crate::{DropReason, Matcher, StackId, Table};

impl Matcher {
    /// Delivers a packet that is not for one of this host's unicast addresses.
    pub(crate) fn deliver_to_group(&mut self, packet: Packet<'_>) -> Verdict {
        if self.answers_dhcp(&packet) {
            return self.give_to_kernel(packet);
        }
        DropReason::OtherHost.unless(self.table.is_group(packet.destination))?;
        let subscribers = subscribers(&self.table, &packet);
        DropReason::NoSubscriber.unless(!subscribers.is_empty())?;
        let mut offload = packet.offload;
        if subscribers.contains(&StackId::KERNEL) {
            offload.checksum = packet.verify_for_kernel()?;
        }
        Ok(self.outbox.copy(packet.frame.bytes(), offload, subscribers))
    }

    pub(crate) fn group_packet_departs(&mut self, from: StackId, packet: Packet<'_>) -> Verdict {
        // The kernel would drop what comes from an address of its own.
        let suits_kernel =
            || !self.table.is_shared(packet.source) && packet.verify_for_kernel().is_ok();
        let mut subscribers = subscribers(&self.table, &packet);
        subscribers.retain(|&stack| stack != from && (stack != StackId::KERNEL || suits_kernel()));
        let _ = self
            .outbox
            .copy(packet.frame.bytes(), packet.offload, subscribers);
        self.also_to_wire(packet.context)
    }

    /// Gives a router's query to the kernel, which reports for the whole host.
    pub(crate) fn group_query_arrives(&mut self, packet: Packet<'_>) -> Verdict {
        let is_from_host = packet.source.is_unicast() || packet.source.is_unspecified();
        DropReason::BadLinkControl
            .unless(is_from_host && icmp::is_valid_group_query(&packet.frame))?;
        packet.verify_for_kernel()?;
        Ok(self
            .outbox
            .copy(packet.frame.bytes(), Offload::NONE, [StackId::KERNEL]))
    }
}

/// The stacks that have a listener for `packet` and want its group.
fn subscribers(table: &Table, packet: &Packet<'_>) -> Vec<StackId> {
    if packet.frame.is(TCP) || packet.kind != Kind::NotIcmp || packet.frame.layout().has_options() {
        return Vec::new();
    }
    let tuple = packet.tuple(Direction::In);
    let is_broadcast = !tuple.local.is_multicast();
    let group = if is_broadcast {
        Address::BROADCAST
    } else {
        tuple.local
    };
    let members = table
        .members
        .get(&(packet.context.link, group))
        .map_or(&[][..], Vec::as_slice);

    let ranges = table.shared_ports.on(0).iter();
    let on_shared_addresses = table
        .shared_ports
        .on(tuple.local_port)
        .iter()
        .filter(|claim| claim.last_port.is_none())
        .chain(ranges.filter(|claim| claim.spans(tuple.local_port)))
        .filter(|claim| {
            let wants_group = match claim.address {
                Some(address) if table.is_group(address) => address == tuple.local,
                // As in Linux, a wildcard listener hears broadcasts. The kernel knows its own groups.
                None if is_broadcast || claim.stack == StackId::KERNEL => true,
                _ => members.contains(&claim.stack),
            };
            let applies = claim.rule.protocol == tuple.protocol && claim.has_family_of(tuple.local);
            wants_group && applies && claim.is_listener() && claim.hears(&tuple)
        });
    let on_own_addresses = members.iter().filter(|member| {
        let mut addresses = table.services.get(member).into_iter().flatten();
        addresses.any(|&local| {
            let site = table
                .site(local)
                .filter(|_| local.is_v4() == tuple.local.is_v4());
            let listener =
                site.and_then(|site| table.port(site, &Tuple { local, ..tuple }).listener());
            listener.is_some_and(|claim| claim.stack == **member)
        })
    });
    let mut subscribers: Vec<_> = on_shared_addresses.map(|claim| claim.stack).collect();
    subscribers.extend(on_own_addresses);
    subscribers.sort_unstable();
    subscribers.dedup();
    subscribers
}
