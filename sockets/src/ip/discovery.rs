//! The messages of ARP and of IPv6 neighbour discovery.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::wire::{ArpOperation, ArpPacket, ArpRepr, EthernetAddress};
use usnet_packet::{ETHERNET_LEN, protocol};

use super::wire::{self, ARP, BROADCAST, Header, Mac};

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// Proves that a message has crossed no router (RFC 4861, section 3.1).
pub(super) const HOP_LIMIT: u8 = 255;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// What a message of either protocol tells and asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Message {
    /// Unspecified in a probe for a duplicate address.
    pub(crate) sender: IpAddr,
    pub(crate) mac: Mac,
    pub(crate) asks_for: Option<IpAddr>,
}

pub(crate) fn parse_arp(frame: &[u8]) -> Option<Message> {
    let packet = ArpPacket::new_checked(frame.get(ETHERNET_LEN..)?).ok()?;
    let Ok(ArpRepr::EthernetIpv4 {
        operation,
        source_hardware_addr,
        source_protocol_addr,
        target_protocol_addr,
        ..
    }) = ArpRepr::parse(&packet)
    else {
        return None;
    };
    Some(Message {
        sender: source_protocol_addr.into(),
        mac: source_hardware_addr.0,
        asks_for: (operation == ArpOperation::Request).then_some(target_protocol_addr.into()),
    })
}

/// Reads an ICMPv6 message that came from `source` in a frame from `frame_mac`.
pub(super) fn parse_icmpv6(source: IpAddr, frame_mac: Mac, message: &[u8]) -> Option<Message> {
    let (&[kind, code, ..], rest) = message.split_first_chunk::<8>()?;
    let (&target, options) = rest.split_first_chunk::<16>()?;
    let (sender, asks_for, option) = match (kind, code) {
        (SOLICITATION, 0) => (source, Some(target.into()), SOURCE_MAC_OPTION),
        (ADVERTISEMENT, 0) => (target.into(), None, TARGET_MAC_OPTION),
        _ => return None,
    };
    Some(Message {
        sender,
        mac: find_mac(options, option).unwrap_or(frame_mac),
        asks_for,
    })
}

fn find_mac(mut options: &[u8], wanted: u8) -> Option<Mac> {
    loop {
        let &[kind, words, mac @ ..] = options.first_chunk::<8>()?;
        if kind == wanted {
            return Some(mac);
        }
        options = options.get(usize::from(words.max(1)) * 8..)?;
    }
}

/// The frame that asks who has `target`.
pub(super) fn question(mac: Mac, source: IpAddr, target: IpAddr) -> Option<Vec<u8>> {
    match (source, target) {
        (IpAddr::V4(source), IpAddr::V4(target)) => {
            let (from, to) = ((mac, source), (BROADCAST, target));
            Some(arp(ArpOperation::Request, from, to))
        }
        (IpAddr::V6(source), IpAddr::V6(target)) => {
            let group = wire::solicited_node(target);
            let to = (wire::multicast_mac(group.into()), group);
            Some(icmpv6(SOLICITATION, 0, (mac, source), to, target))
        }
        _ => None,
    }
}

/// The frame that says that we have `address`: to whoever asked, or else to everyone.
pub(super) fn answer(mac: Mac, address: IpAddr, asker: Option<Message>) -> Vec<u8> {
    match (address, asker.map(|asker| (asker.mac, asker.sender))) {
        (IpAddr::V4(ours), Some((to, IpAddr::V4(sender)))) => {
            arp(ArpOperation::Reply, (mac, ours), (to, sender))
        }
        (IpAddr::V4(ours), _) => arp(ArpOperation::Request, (mac, ours), (BROADCAST, ours)),
        (IpAddr::V6(ours), Some((to, IpAddr::V6(sender)))) if !sender.is_unspecified() => {
            let flags = SOLICITED | OVERRIDE;
            icmpv6(ADVERTISEMENT, flags, (mac, ours), (to, sender), ours)
        }
        (IpAddr::V6(ours), _) => {
            let to = (wire::multicast_mac(ALL_NODES.into()), ALL_NODES);
            icmpv6(ADVERTISEMENT, OVERRIDE, (mac, ours), to, ours)
        }
    }
}

fn arp(operation: ArpOperation, from: (Mac, Ipv4Addr), to: (Mac, Ipv4Addr)) -> Vec<u8> {
    let repr = ArpRepr::EthernetIpv4 {
        operation,
        source_hardware_addr: EthernetAddress(from.0),
        source_protocol_addr: from.1,
        target_hardware_addr: EthernetAddress(if to.0 == BROADCAST { [0; 6] } else { to.0 }),
        target_protocol_addr: to.1,
    };
    let mut frame = [&to.0[..], &from.0, &ARP].concat();
    frame.resize(ETHERNET_LEN + repr.buffer_len(), 0);
    repr.emit(&mut ArpPacket::new_unchecked(&mut frame[ETHERNET_LEN..]));
    frame
}

fn icmpv6(
    kind: u8,
    flags: u8,
    from: (Mac, Ipv6Addr),
    to: (Mac, Ipv6Addr),
    target: Ipv6Addr,
) -> Vec<u8> {
    let header = Header {
        source: from.1.into(),
        destination: to.1.into(),
        protocol: protocol::ICMPV6,
        ttl: HOP_LIMIT,
        traffic_class: 0,
        dont_fragment: false,
    };
    let option = match kind {
        SOLICITATION => SOURCE_MAC_OPTION,
        _ => TARGET_MAC_OPTION,
    };
    let start = [kind, 0, 0, 0, flags, 0, 0, 0];
    let mut frame = header.frame(0, &[&start, &target.octets(), &[option, 1], &from.0]);
    wire::write_macs(&mut frame, from.0, to.0);
    frame
}
