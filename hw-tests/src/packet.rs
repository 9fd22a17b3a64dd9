//! Well-formed packets, for tests to send as they are or to spoil, and ways to tell frames apart.
//!
//! Each is IPv4 or IPv6 as its addresses are. [`Network::frame`](crate::Network::frame) adds the
//! Ethernet header.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetProtocol, Icmpv4Packet,
    Icmpv6Packet, IpProtocol, IpRepr, Ipv4Packet, TcpPacket, UdpPacket,
};

use crate::{CLIENT_MAC, CLIENT_V4};

/// An IP packet around any payload.
pub fn ip(from: impl Into<IpAddr>, to: impl Into<IpAddr>, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let (from, to) = (from.into().into(), to.into().into());
    let header = IpRepr::new(from, to, protocol.into(), payload.len(), 64);
    let mut packet = vec![0; header.header_len()];
    header.emit(&mut packet, &ChecksumCapabilities::default());
    packet.extend(payload);
    packet
}

/// A UDP datagram.
pub fn udp(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>, payload: &[u8]) -> Vec<u8> {
    let (from, to) = (from.into(), to.into());
    let mut bytes = [&[0; 8], payload].concat();
    let len = bytes.len().try_into().expect("too long for UDP");
    let mut datagram = UdpPacket::new_unchecked(&mut bytes);
    datagram.set_src_port(from.port());
    datagram.set_dst_port(to.port());
    datagram.set_len(len);
    datagram.fill_checksum(&from.ip().into(), &to.ip().into());
    ip(from.ip(), to.ip(), IpProtocol::Udp.into(), &bytes)
}

/// A TCP SYN without options.
pub fn syn(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>) -> Vec<u8> {
    let (from, to) = (from.into(), to.into());
    let mut bytes = [0; 20];
    let mut segment = TcpPacket::new_unchecked(&mut bytes);
    segment.set_src_port(from.port());
    segment.set_dst_port(to.port());
    segment.set_header_len(20);
    segment.set_syn(true);
    segment.set_window_len(u16::MAX);
    segment.fill_checksum(&from.ip().into(), &to.ip().into());
    ip(from.ip(), to.ip(), IpProtocol::Tcp.into(), &bytes)
}

/// An echo request.
pub fn ping(from: impl Into<IpAddr>, to: impl Into<IpAddr>, id: u16, payload: &[u8]) -> Vec<u8> {
    let (from, to) = (from.into(), to.into());
    let mut bytes = [&[0; 4], &id.to_be_bytes()[..], &[0; 2], payload].concat();
    let protocol = if let (IpAddr::V6(from), IpAddr::V6(to)) = (from, to) {
        let mut message = Icmpv6Packet::new_unchecked(&mut bytes);
        message.set_msg_type(smoltcp::wire::Icmpv6Message::EchoRequest);
        message.fill_checksum(&from, &to);
        IpProtocol::Icmpv6
    } else {
        let mut message = Icmpv4Packet::new_unchecked(&mut bytes);
        message.set_msg_type(smoltcp::wire::Icmpv4Message::EchoRequest);
        message.fill_checksum();
        IpProtocol::Icmp
    };
    ip(from, to, protocol.into(), &bytes)
}

/// An IPv4 packet cut into fragments that carry `size` bytes each, a multiple of 8.
pub fn fragments(packet: &[u8], id: u16, size: usize) -> Vec<Vec<u8>> {
    let whole = Ipv4Packet::new_checked(packet).expect("not an IPv4 packet");
    let (from, to, protocol) = (whole.src_addr(), whole.dst_addr(), whole.next_header());
    let pieces = whole.payload().chunks(size).zip((0..).step_by(size));
    let fragment = |(piece, offset): (&[u8], usize)| {
        let mut bytes = ip(from, to, protocol.into(), piece);
        let mut header = Ipv4Packet::new_unchecked(&mut bytes);
        header.set_ident(id);
        header.set_dont_frag(false);
        header.set_more_frags(offset + size < whole.payload().len());
        header.set_frag_offset(offset.try_into().unwrap());
        header.fill_checksum();
        bytes
    };
    pieces.map(fragment).collect()
}

/// The client's ARP request for `target`, as a whole frame.
pub fn arp_request(target: Ipv4Addr) -> Vec<u8> {
    let request = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr: EthernetAddress(CLIENT_MAC),
        source_protocol_addr: CLIENT_V4,
        target_hardware_addr: EthernetAddress::default(),
        target_protocol_addr: target,
    };
    let mut bytes = vec![0; request.buffer_len()];
    request.emit(&mut ArpPacket::new_unchecked(&mut bytes));
    from_client(EthernetAddress::BROADCAST.0, EthernetProtocol::Arp, &bytes)
}

/// Whether `text` is anywhere in `frame`.
pub fn contains(frame: &[u8], text: &[u8]) -> bool {
    frame.windows(text.len()).any(|window| window == text)
}

/// Whether a frame is ARP, neighbour discovery or MLD, which hosts exchange when they like.
pub fn is_link_upkeep(frame: &[u8]) -> bool {
    const HOP_BY_HOP: u8 = 0;
    const ICMPV6: u8 = 58;
    let byte = |at| frame.get(at).copied();
    match (frame.get(12..14), byte(20)) {
        (Some([0x08, 0x06]), _) => true,
        (Some([0x86, 0xdd]), Some(ICMPV6)) => matches!(byte(54), Some(133..=136)),
        (Some([0x86, 0xdd]), Some(HOP_BY_HOP)) => {
            byte(54) == Some(ICMPV6) && matches!(byte(62), Some(130..=132 | 143))
        }
        _ => false,
    }
}

/// Panics unless every frame [`is_link_upkeep`].
#[track_caller]
pub fn assert_only_link_upkeep(frames: &[Vec<u8>]) {
    if let Some(frame) = frames.iter().find(|frame| !is_link_upkeep(frame)) {
        panic!(
            "an unexpected frame: {:02x?}",
            &frame[..frame.len().min(96)]
        );
    }
}

pub(crate) fn from_client(to: [u8; 6], protocol: EthernetProtocol, payload: &[u8]) -> Vec<u8> {
    let protocol = u16::from(protocol).to_be_bytes();
    [&to[..], &CLIENT_MAC, &protocol, payload].concat()
}
