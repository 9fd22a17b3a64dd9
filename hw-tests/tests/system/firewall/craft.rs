//! Packets that no ordinary socket would send. Their checksums are right unless spoilt afterwards.

use std::ops::Range;

use smoltcp::wire::{Icmpv4Packet, Icmpv6Packet, Ipv4Packet, TcpPacket};
use usnet_packet::protocol::{FRAGMENT, ICMP, ICMPV6};

use super::*;

pub(super) const FIN: u8 = 0x01;
pub(super) const SYN: u8 = 0x02;
pub(super) const RST: u8 = 0x04;
pub(super) const ACK: u8 = 0x10;
pub(super) const URG: u8 = 0x20;

pub(super) fn be16(number: usize) -> [u8; 2] {
    u16::try_from(number).unwrap().to_be_bytes()
}

pub(super) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn is_v4(packet: &[u8]) -> bool {
    packet[0] >> 4 == 4
}

/// The length of the fixed IP header.
pub(super) fn header_len(packet: &[u8]) -> usize {
    if is_v4(packet) { 20 } else { 40 }
}

/// The protocol of a frame without options, and what follows its IP header.
pub(super) fn transport(frame: &[u8]) -> (u8, &[u8]) {
    let packet = &frame[14..];
    let protocol = packet[if is_v4(packet) { 9 } else { 6 }];
    (protocol, &packet[header_len(packet)..])
}

pub(super) fn is_fragment(frame: &[u8]) -> bool {
    match frame[12..14] {
        [0x08, 0x00] => frame[20] & 0x3f != 0 || frame[21] != 0,
        [0x86, 0xdd] => frame[20] == FRAGMENT,
        _ => false,
    }
}

/// A TCP segment. `options` must be whole words.
pub(super) fn tcp(
    from: SocketAddr,
    to: SocketAddr,
    flags: u8,
    options: &[u8],
    data: &[u8],
) -> Vec<u8> {
    let mut bytes = [&[0; 20], options, data].concat();
    bytes[13] = flags;
    let mut segment = TcpPacket::new_unchecked(&mut bytes);
    segment.set_src_port(from.port());
    segment.set_dst_port(to.port());
    segment.set_header_len((20 + options.len()).try_into().unwrap());
    segment.set_window_len(u16::MAX);
    segment.fill_checksum(&from.ip().into(), &to.ip().into());
    packet::ip(from.ip(), to.ip(), TCP, &bytes)
}

/// An ICMP message of a type and code. `body` is what follows its checksum.
pub(super) fn icmp(from: IpAddr, to: IpAddr, kind: [u8; 2], body: &[u8]) -> Vec<u8> {
    let mut bytes = [&kind[..], &[0; 2], body].concat();
    if let (IpAddr::V6(source), IpAddr::V6(destination)) = (from, to) {
        Icmpv6Packet::new_unchecked(&mut bytes).fill_checksum(&source, &destination);
        packet::ip(from, to, ICMPV6, &bytes)
    } else {
        Icmpv4Packet::new_unchecked(&mut bytes).fill_checksum();
        packet::ip(from, to, ICMP, &bytes)
    }
}

/// Makes the IP header's length and checksum fit.
fn mend(mut packet: Vec<u8>) -> Vec<u8> {
    let len = packet.len();
    if is_v4(&packet) {
        packet[2..4].copy_from_slice(&be16(len));
        Ipv4Packet::new_unchecked(&mut packet).fill_checksum();
    } else {
        packet[4..6].copy_from_slice(&be16(len - 40));
    }
    packet
}

pub(super) fn with_hop_limit(mut packet: Vec<u8>, limit: u8) -> Vec<u8> {
    let at = if is_v4(&packet) { 8 } else { 7 };
    packet[at] = limit;
    mend(packet)
}

/// Adds whole words of options to an IPv4 packet.
pub(super) fn with_options(packet: &[u8], options: &[u8]) -> Vec<u8> {
    let mut longer = [&packet[..20], options, &packet[20..]].concat();
    longer[0] += u8::try_from(options.len() / 4).unwrap();
    mend(longer)
}

/// Puts an extension header first in an IPv6 packet. `body` follows its next header and length.
pub(super) fn with_extension(packet: &[u8], kind: u8, body: &[u8]) -> Vec<u8> {
    let start = [packet[6], u8::try_from(body.len() / 8).unwrap()];
    let mut longer = [&packet[..40], &start, body, &packet[40..]].concat();
    longer[6] = kind;
    mend(longer)
}

/// The fragment that carries `range` of what follows the IP header.
pub(super) fn fragment(packet: &[u8], id: u16, range: Range<usize>) -> Vec<u8> {
    let (header, data) = packet.split_at(header_len(packet));
    let (offset, more) = (range.start, usize::from(range.end < data.len()));
    let mut piece = [header, &data[offset..range.end.min(data.len())]].concat();
    let id = id.to_be_bytes();
    if is_v4(packet) {
        piece[4..8].copy_from_slice([id, be16((more << 13) | (offset / 8))].as_flattened());
        mend(piece)
    } else {
        with_extension(
            &piece,
            FRAGMENT,
            [be16(offset | more), [0; 2], id].as_flattened(),
        )
    }
}

/// All fragments of `size` bytes, in order.
pub(super) fn fragments(packet: &[u8], id: u16, size: usize) -> Vec<Vec<u8>> {
    let offsets = (0..packet.len() - header_len(packet)).step_by(size);
    offsets
        .map(|at| fragment(packet, id, at..at + size))
        .collect()
}

/// An IP packet as a frame from the client to its destination, a multicast or broadcast address.
pub(super) fn group_frame(net: &Network, packet: &[u8]) -> Vec<u8> {
    let mac = match (is_v4(packet), &packet[16..20]) {
        (true, &[224..=239, b, c, d]) => [1, 0, 0x5e, b & 0x7f, c, d],
        (true, _) => [0xff; 6],
        (false, _) => [0x33, 0x33, packet[36], packet[37], packet[38], packet[39]],
    };
    [&mac, &net.frame(packet)[6..]].concat()
}
