//! IPv6 neighbour discovery (RFC 4861), divided among the stacks as ARP is.

use std::net::{IpAddr, Ipv6Addr};

use byteorder::{BE, ByteOrder};
use usnet_packet::protocol::ICMPV6;
use usnet_packet::{Layout, Offload};

use crate::address::Address;
use crate::inbound::vet_for_kernel;
use crate::packet::Packet;
use crate::proto::emit::{Header, emit};
use crate::route::{Outcome, Plan, Route};
use crate::verdict::Origin;
use crate::{DropReason, Matcher, StackId};

const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

const SOURCE_MAC: u8 = 1;
const TARGET_MAC: u8 = 2;
const PREFIX: u8 = 3;
const MTU: u8 = 5;
const ROUTE: u8 = 24;

const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;

/// No router forwards a packet and leaves it this hop limit.
const ON_LINK: u8 = 255;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const ALL_NODES_MAC: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];

/// A message that has passed the checks of RFC 4861 6.1 and 7.1, but for its checksum.
struct Message {
    kind: u8,
    /// Of a solicitation or advertisement for a neighbour.
    target: Option<Address>,
    /// Where in the frame the sender gives its MAC address.
    mac_at: Option<usize>,
}

impl Message {
    fn parse(packet: &Packet<'_>) -> Option<Self> {
        let body = packet.transport();
        let kind = body[0];
        let fixed_len = match kind {
            ROUTER_SOLICITATION => 8,
            ROUTER_ADVERTISEMENT => 16,
            _ => 24,
        };
        let mut options = body.get(fixed_len..)?;
        let mut mac_at = None;
        while let [option, words, ..] = *options {
            match (option, words) {
                (SOURCE_MAC | TARGET_MAC, 1) if mac_at.is_none() => {
                    mac_at = Some(packet.layout.frame_len() - options.len() + 2);
                }
                (PREFIX, 4) | (ROUTE, 1..=3) if *options.get(2)? <= 128 => {}
                (MTU, 1) => {}
                (SOURCE_MAC | TARGET_MAC | PREFIX | MTU | ROUTE, _) | (_, 0) => return None,
                _ => {}
            }
            options = options.get(usize::from(words) * 8..)?;
        }
        let target =
            (fixed_len == 24).then(|| Address::from(IpAddr::V6(BE::read_u128(&body[8..]).into())));
        let (source, to_group) = (packet.source, packet.destination.is_multicast());
        let addresses_fit = match kind {
            ROUTER_ADVERTISEMENT => source.is_v6_link_local(),
            ADVERTISEMENT => source.is_unicast() && !(to_group && body[4] & SOLICITED != 0),
            _ => source.is_unicast() || source.is_unspecified() && to_group && mac_at.is_none(),
        };
        let is_valid = addresses_fit
            && target.is_none_or(|target| target.is_unicast() && !target.is_v4())
            && options.is_empty()
            && body[1] == 0
            && packet.hop_limit() == ON_LINK
            && !packet.layout.has_options();
        is_valid.then_some(Self {
            kind,
            target,
            mac_at,
        })
    }
}

impl Matcher {
    pub(crate) fn neighbor_message_arrives(&mut self, packet: &Packet<'_>) -> Outcome {
        let message = Message::parse(packet).ok_or(DropReason::BadLinkControl)?;
        let is_ours = self.addresses.find(packet.destination).is_some();
        DropReason::OtherHost.unless(is_ours || packet.destination.is_multicast())?;
        vet_for_kernel(packet)?;
        let plan = Plan::given(packet.layout.frame_len(), Offload::NONE);
        let site = message
            .target
            .and_then(|target| self.addresses.find(target));
        Ok(match (message.kind, message.target, site) {
            (ROUTER_SOLICITATION, ..) => return Err(DropReason::UnwantedIcmp),
            (SOLICITATION, Some(target), Some(site)) if site.is_own() => {
                self.advertise(packet, target, Origin::Wire)
            }
            // The switch follows the kernel's routes, so services have no use for routers' messages.
            (ROUTER_ADVERTISEMENT, ..) | (SOLICITATION, _, None) => {
                self.outbox.deliver(plan, [StackId::KERNEL])
            }
            _ => self.outbox.deliver(plan, self.stacks.ids()),
        })
    }

    /// What goes to the wire never comes back to a stack, so none can fail the kernel's own probe
    /// for a duplicate address.
    pub(crate) fn neighbor_message_departs(
        &mut self,
        from: StackId,
        frame: &mut [u8],
        layout: Layout,
    ) -> Outcome {
        let packet = Packet::new(frame, layout, Offload::NONE)?;
        let message = Message::parse(&packet).ok_or(DropReason::BadLinkControl)?;
        let asks = message.kind == SOLICITATION && !packet.source.is_unspecified();
        if from != StackId::KERNEL {
            let target = message.target.ok_or(DropReason::KernelOnly)?;
            self.check_speaker(from, asks.then_some(packet.source), target, asks)?;
            if message.kind == ADVERTISEMENT {
                self.check_speaker(from, Some(packet.source), target, true)?;
            }
        }
        if let Some(target) = message.target
            && asks
            && self.addresses.find(target).is_some()
        {
            return Ok(self.advertise(&packet, target, Origin::Stack(from)));
        }
        if let Some(at) = message.mac_at {
            frame[at..at + 6].copy_from_slice(&self.config.mac);
        }
        layout.finish_checksum(frame);
        Ok(self.outbox.transmit(layout.frame_len()))
    }

    fn advertise(&mut self, solicitation: &Packet<'_>, target: Address, to: Origin) -> Route {
        let (destination, destination_mac, flags) = if solicitation.source.is_unspecified() {
            (IpAddr::V6(ALL_NODES).into(), &ALL_NODES_MAC[..], OVERRIDE)
        } else {
            (
                solicitation.source,
                &solicitation.bytes[6..12],
                OVERRIDE | SOLICITED,
            )
        };
        let header = Header {
            hop_limit: ON_LINK,
            ..Header::new(target, destination, ICMPV6)
        };
        let mac = &self.config.mac;
        let parts = [
            &[ADVERTISEMENT, 0, 0, 0, flags, 0, 0, 0][..],
            &target.v6().octets(),
            &[TARGET_MAC, 1],
            mac,
        ];
        emit(
            [destination_mac, mac],
            header,
            &parts,
            &mut self.outbox.built,
        );
        self.outbox.send_built(to, None)
    }
}
