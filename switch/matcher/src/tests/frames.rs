//! Builds frames, with a checksum that shares no code with the matcher's.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use usnet_packet::Layout;
use usnet_packet::protocol::{ICMP, ICMPV6, IGMP, TCP, UDP};

pub(super) const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub(super) const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

pub(super) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub(super) fn be16(number: usize) -> [u8; 2] {
    u16::try_from(number).unwrap().to_be_bytes()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes
        .chunks(2)
        .map(|word| usize::from(word[0]) << 8 | usize::from(*word.get(1).unwrap_or(&0)));
    be16(0xffff - words.sum::<usize>() % 0xffff)
}

/// An IP frame. `options` are IPv4's, or else an IPv6 extension header that starts with its own type.
pub(super) fn ip_frame(
    from: IpAddr,
    to: IpAddr,
    protocol: u8,
    hop_limit: u8,
    options: &[u8],
    data: &[u8],
) -> Vec<u8> {
    let addresses = [octets(from), octets(to)].concat();
    let (mut options, mut data) = (options.to_vec(), data.to_vec());
    let pseudo = [&addresses[..], &[0, protocol], &be16(data.len())].concat();
    let field = match protocol {
        TCP => Some((16, &pseudo[..])),
        UDP => Some((6, &pseudo[..])),
        ICMPV6 => Some((2, &pseudo[..])),
        ICMP | IGMP => Some((2, &[][..])),
        _ => None,
    };
    if let Some((at, pseudo)) = field {
        let sum = checksum(&[pseudo, &data].concat());
        data[at..at + 2].copy_from_slice(&sum);
    }
    let len = options.len() + data.len();
    let header = if from.is_ipv4() {
        let version = 0x45 + be16(options.len() / 4)[1];
        let rest = [0, 0, 0, 0, hop_limit, protocol, 0, 0];
        let mut header = [
            &[0x08, 0, version, 0][..],
            &be16(20 + len),
            &rest,
            &addresses,
        ]
        .concat();
        let sum = checksum(&[&header[2..], &options].concat());
        header[12..14].copy_from_slice(&sum);
        header
    } else {
        let next = options
            .first_mut()
            .map_or(protocol, |first| std::mem::replace(first, protocol));
        [
            &[0x86, 0xdd, 0x60, 0, 0, 0][..],
            &be16(len),
            &[next, hop_limit],
            &addresses,
        ]
        .concat()
    };
    [&MAC[..], &PEER_MAC, &header, &options, &data].concat()
}

pub(super) fn raw(from: IpAddr, to: IpAddr, protocol: u8, data: &[u8]) -> Vec<u8> {
    ip_frame(from, to, protocol, 64, &[], data)
}

pub(super) fn udp_bytes(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let header = [
        from.port().to_be_bytes(),
        to.port().to_be_bytes(),
        be16(8 + payload.len()),
        [0, 0],
    ];
    [header.as_flattened(), payload].concat()
}

pub(super) fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    raw(from.ip(), to.ip(), UDP, &udp_bytes(from, to, payload))
}

/// A segment with sequence number 100 and acknowledgement number 200.
pub(super) fn tcp_with(
    from: SocketAddr,
    to: SocketAddr,
    flags: u8,
    options: &[u8],
    payload: &[u8],
) -> Vec<u8> {
    let offset = (5 + be16(options.len() / 4)[1]) << 4;
    let rest = [0, 0, 0, 100, 0, 0, 0, 200, offset, flags, 1, 0, 0, 0, 0, 0];
    let segment = [
        &from.port().to_be_bytes()[..],
        &to.port().to_be_bytes(),
        &rest,
        options,
        payload,
    ];
    raw(from.ip(), to.ip(), TCP, &segment.concat())
}

pub(super) fn tcp(from: SocketAddr, to: SocketAddr, flags: u8) -> Vec<u8> {
    tcp_with(from, to, flags, &[], &[])
}

/// An ICMP message with the first `[type, code]` for IPv4 and the second for IPv6.
pub(super) fn icmp(
    from: IpAddr,
    to: IpAddr,
    kinds: [[u8; 2]; 2],
    word: u32,
    body: &[u8],
) -> Vec<u8> {
    let (protocol, kind) = if from.is_ipv4() {
        (ICMP, kinds[0])
    } else {
        (ICMPV6, kinds[1])
    };
    raw(
        from,
        to,
        protocol,
        &[&kind[..], &[0, 0], &word.to_be_bytes(), body].concat(),
    )
}

pub(super) const ECHO_REQUEST: [[u8; 2]; 2] = [[8, 0], [128, 0]];
pub(super) const ECHO_REPLY: [[u8; 2]; 2] = [[0, 0], [129, 0]];
pub(super) const TOO_BIG: [[u8; 2]; 2] = [[3, 4], [2, 0]];
pub(super) const PORT_UNREACHABLE: [[u8; 2]; 2] = [[3, 3], [1, 4]];

pub(super) fn arp(operation: u8, sender: &str, target: &str) -> Vec<u8> {
    let [sender, target] = [sender, target].map(|ip| ip.parse::<Ipv4Addr>().unwrap().octets());
    let preamble = [0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0, operation];
    [
        &[0xff; 6][..],
        &PEER_MAC,
        &preamble,
        &PEER_MAC,
        &sender,
        &[0; 6],
        &target,
    ]
    .concat()
}

pub(super) fn layout(frame: &[u8]) -> Layout {
    Layout::parse(frame, frame.len()).unwrap()
}

/// What follows the IP header of a frame whose checksums must be right.
#[track_caller]
pub(super) fn transport(frame: &[u8]) -> &[u8] {
    assert!(layout(frame).verify(frame));
    &frame[layout(frame).transport_offset()..]
}

pub(super) fn fragments(frame: &[u8], mtu: usize, id: u32) -> Vec<Vec<u8>> {
    let mut out = Vec::new();
    let stride = usnet_packet::fragment(frame, layout(frame), mtu, id, &mut out);
    out.chunks(stride).map(<[u8]>::to_vec).collect()
}

pub(super) fn corrupt(mut frame: Vec<u8>) -> Vec<u8> {
    *frame.last_mut().unwrap() ^= 1;
    frame
}
