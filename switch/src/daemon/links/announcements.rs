//! What a bond says after a change of card, so that the switches on each VLAN learn where its MAC
//! address and its groups are now, without waiting for the host to speak.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use usnet_channel::Network;
use usnet_packet::ethernet::{self, Mac};
use usnet_packet::protocol::{ICMPV6, IGMP};
use usnet_packet::{ETHERNET_LEN, arp, ip, ndp};

/// An announcement of each of `link`'s addresses, and of the services' `own` addresses that belong
/// there: those in its networks, and those in no network of `all` the links.
pub(super) fn frames(link: &Network, all: &[IpNet], own: &[IpAddr]) -> Vec<Vec<u8>> {
    let is_in = |nets: &[IpNet], address: &IpAddr| nets.iter().any(|net| net.contains(address));
    let own = own
        .iter()
        .filter(|it| is_in(&link.addresses, it) || !is_in(all, it));
    let is_router = is_router(&link.interface);
    let shared = link.addresses.iter().map(|net| (net.addr(), is_router));
    let addresses = shared.chain(own.map(|&address| (address, false)));
    let frames = addresses.map(|(address, is_router)| match address {
        IpAddr::V4(ip) => arp::Message::request(link.mac, ip, ip).frame(ethernet::BROADCAST),
        IpAddr::V6(ip) => ndp::announcement(link.mac, ip, is_router),
    });
    frames.collect()
}

/// General queries of IGMPv3 and MLDv2, for the kernel. It answers within a second with reports of
/// all its groups, which snooping switches need to hear by the new card.
pub(super) fn group_queries(mac: Mac) -> [Vec<u8>; 2] {
    // The standards' defaults for robustness and for the seconds between queries, and no sources.
    const DEFAULTS: [u8; 4] = [2, 125, 0, 0];
    const IGMP_QUERY: [u8; 8] = [0x11, 10, 0xec, 0x78, 0, 0, 0, 0];
    const MLD_QUERY: [u8; 8] = [130, 0, 0, 0, 0x03, 0xe8, 0, 0];
    const ROUTER_ALERT: [u8; 8] = [ICMPV6, 0, 5, 2, 0, 0, 1, 0];
    let query = |from: IpAddr, to: IpAddr, protocol, parts: &[&[u8]]| {
        let mut header = ip::Header::new(from, to, protocol);
        header.hop_limit = 1;
        header.frame(mac, ethernet::multicast_mac(to), parts)
    };
    let (from, to) = (Ipv4Addr::UNSPECIFIED, Ipv4Addr::new(224, 0, 0, 1));
    let igmp = query(from.into(), to.into(), IGMP, &[&IGMP_QUERY, &DEFAULTS]);

    let [from, to] = [(0xfe80, 0), (0xff02, 1)].map(|(a, z)| Ipv6Addr::new(a, 0, 0, 0, 0, 0, 0, z));
    let mut mld = query(
        from.into(),
        to.into(),
        ICMPV6,
        &[&MLD_QUERY, &[0; 16], &DEFAULTS],
    );
    // MLD is heeded only behind this option, which the payload length and next header must show.
    mld.splice(ETHERNET_LEN + 40..ETHERNET_LEN + 40, ROUTER_ALERT);
    mld[ETHERNET_LEN + 4..][..3].copy_from_slice(&[0, 36, 0]);
    [igmp, mld]
}

/// Neighbours stop routing through a host whose advertisement denies this (RFC 4861 7.2.5).
fn is_router(interface: &str) -> bool {
    let setting = std::fs::read(format!("/proc/sys/net/ipv6/conf/{interface}/forwarding"));
    setting.is_ok_and(|value| value.trim_ascii() != b"0")
}
