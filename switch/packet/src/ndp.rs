//! IPv6 neighbour discovery (RFC 4861).

use std::net::{IpAddr, Ipv6Addr};

use crate::ethernet::{self, Mac};
use crate::protocol::ICMPV6;
use crate::{ParsedFrame, ip};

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
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

/// What a message says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Asks for routers.
    RouterSolicitation,
    /// Offers a router.
    RouterAdvertisement,
    /// Asks who has this address.
    Solicitation(Ipv6Addr),
    /// Says that the sender has this address.
    Advertisement(Ipv6Addr),
}

/// A message that has passed the checks of RFC 4861 6.1 and 7.1, but for its checksum.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Message {
    /// What it says.
    pub kind: Kind,
    /// The MAC address that the sender gives, and its offset in the frame.
    pub mac: Option<(Mac, usize)>,
}

impl Message {
    /// The message in a whole frame, if it is a valid one.
    pub fn parse(frame: &ParsedFrame<'_>) -> Option<Self> {
        let IpAddr::V6(source) = frame.source() else {
            return None;
        };
        let body = frame.transport();
        let target = || Some(Ipv6Addr::from(*body.get(8..)?.first_chunk::<16>()?));
        let (kind, fixed_len) = match *body.first_chunk().filter(|_| frame.is(ICMPV6))? {
            [ROUTER_SOLICITATION, 0] => (Kind::RouterSolicitation, 8),
            [ROUTER_ADVERTISEMENT, 0] => (Kind::RouterAdvertisement, 16),
            [SOLICITATION, 0] => (Kind::Solicitation(target()?), 24),
            [ADVERTISEMENT, 0] => (Kind::Advertisement(target()?), 24),
            _ => return None,
        };
        let mac = check_options(body.get(fixed_len..)?, frame.layout().frame_len())?;
        let to_group = frame.destination().is_multicast();
        let may_ask = is_unicast(source) || source.is_unspecified() && to_group && mac.is_none();
        let addresses_fit = match kind {
            Kind::RouterSolicitation => may_ask,
            Kind::RouterAdvertisement => source.is_unicast_link_local(),
            Kind::Solicitation(target) => may_ask && is_unicast(target),
            Kind::Advertisement(target) => {
                is_unicast(source) && is_unicast(target) && !(to_group && body[4] & SOLICITED != 0)
            }
        };
        let is_from_link = frame.hop_limit() == ON_LINK && !frame.layout().has_options();
        (addresses_fit && is_from_link).then_some(Self { kind, mac })
    }
}

/// Nothing in `::/64` is a host's on a link: it holds the loopback and the mapped addresses.
fn is_unicast(address: Ipv6Addr) -> bool {
    address.to_bits() >> 64 != 0 && !address.is_multicast()
}

/// If `options`, which end at the offset `end`, are well formed: the MAC address among them.
fn check_options(mut options: &[u8], end: usize) -> Option<Option<(Mac, usize)>> {
    let mut mac = None;
    while let Some(&[option, words, rest @ ..]) = options.first_chunk::<8>() {
        match (option, words) {
            (SOURCE_MAC | TARGET_MAC, 1) if mac.is_none() => {
                mac = Some((rest, end - options.len() + 2));
            }
            (PREFIX, 4) | (ROUTE, 1..=3) if rest[0] <= 128 => {}
            (MTU, 1) => {}
            (SOURCE_MAC | TARGET_MAC | PREFIX | MTU | ROUTE, _) | (_, 0) => return None,
            _ => {}
        }
        options = options.get(usize::from(words) * 8..)?;
    }
    options.is_empty().then_some(mac)
}

/// The group on which `address` is asked for (RFC 4291 2.7.1).
pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(SOLICITED_NODES.to_bits() | address.to_bits() & 0xff_ffff)
}

/// The frame in which `source`, at `mac`, asks who has `target`.
pub fn solicitation(mac: Mac, source: Ipv6Addr, target: Ipv6Addr) -> Vec<u8> {
    let group = solicited_node(target);
    let to = (ethernet::multicast_mac(group.into()), group);
    build([SOLICITATION, 0, SOURCE_MAC], (mac, source), to, target)
}

/// The frame in which `source`, at `mac`, checks that `target` is still at `target_mac`.
pub fn confirmation(mac: Mac, source: Ipv6Addr, target_mac: Mac, target: Ipv6Addr) -> Vec<u8> {
    let to = (target_mac, target);
    build([SOLICITATION, 0, SOURCE_MAC], (mac, source), to, target)
}

/// The frame that says that `target` is at `mac`: to an asker that has an address, or else to all.
pub fn advertisement(mac: Mac, target: Ipv6Addr, asker: Option<(Mac, Ipv6Addr)>) -> Vec<u8> {
    let everyone = (ethernet::multicast_mac(ALL_NODES.into()), ALL_NODES);
    let (to, flags) = match asker {
        Some(asker) if !asker.1.is_unspecified() => (asker, OVERRIDE | SOLICITED),
        _ => (everyone, OVERRIDE),
    };
    build(
        [ADVERTISEMENT, flags, TARGET_MAC],
        (mac, target),
        to,
        target,
    )
}

/// The frame that tells all nodes, unasked, that `target` is at `mac`.
pub fn announcement(mac: Mac, target: Ipv6Addr, is_router: bool) -> Vec<u8> {
    const ROUTER: u8 = 0x80;
    let flags = if is_router {
        OVERRIDE | ROUTER
    } else {
        OVERRIDE
    };
    let everyone = (ethernet::multicast_mac(ALL_NODES.into()), ALL_NODES);
    build(
        [ADVERTISEMENT, flags, TARGET_MAC],
        (mac, target),
        everyone,
        target,
    )
}

fn build(
    [kind, flags, option]: [u8; 3],
    (source_mac, source): (Mac, Ipv6Addr),
    (destination_mac, destination): (Mac, Ipv6Addr),
    target: Ipv6Addr,
) -> Vec<u8> {
    let mut header = ip::Header::new(source.into(), destination.into(), ICMPV6);
    header.hop_limit = ON_LINK;
    let start = [kind, 0, 0, 0, flags, 0, 0, 0];
    let parts = [&start[..], &target.octets(), &[option, 1], &source_mac];
    header.frame(source_mac, destination_mac, &parts)
}
