//! What a bond says after a change of card, so that the switches on each VLAN learn where its MAC
//! address is now, without waiting for the host to speak.

use std::net::IpAddr;

use ipnet::IpNet;
use usnet_channel::Network;
use usnet_packet::{arp, ethernet, ndp};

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

/// Neighbours stop routing through a host whose advertisement denies this (RFC 4861 7.2.5).
fn is_router(interface: &str) -> bool {
    let setting = std::fs::read(format!("/proc/sys/net/ipv6/conf/{interface}/forwarding"));
    setting.is_ok_and(|value| value.trim_ascii() != b"0")
}
