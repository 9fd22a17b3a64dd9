//! Frames for the driver's tests.

use std::net::SocketAddr;

use usnet_hw_tests::{CLIENT_MAC, Pattern, packet};
use usnet_ixgbe::{IpVersion, MacAddress, Packet, Transport, TxOffload};
use usnet_packet::{Layout, protocol};

/// The flow of the published RSS test vector, and an IPv6 one.
pub(crate) fn flows() -> [(SocketAddr, SocketAddr); 2] {
    [
        ("66.9.149.187:2794", "161.142.100.80:1766"),
        ("[2001:db8::2]:2794", "[2001:db8::1]:1766"),
    ]
    .map(|(from, to)| (from.parse().unwrap(), to.parse().unwrap()))
}

pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Pattern::new(seed as u64).fill(&mut bytes);
    bytes
}

/// A frame of exactly `len` bytes, of the EtherType for experiments. It differs with `seed`.
pub(crate) fn raw(to: MacAddress, seed: usize, len: usize) -> Vec<u8> {
    let mut frame = [&to[..], &CLIENT_MAC, &[0x88, 0xB5], &pattern(seed, len)].concat();
    frame.truncate(len);
    frame
}

pub(crate) fn udp(
    mac: MacAddress,
    (from, to): (SocketAddr, SocketAddr),
    payload: &[u8],
) -> Vec<u8> {
    ethernet(mac, &packet::udp(from, to, payload))
}

pub(crate) fn tcp(
    mac: MacAddress,
    (from, to): (SocketAddr, SocketAddr),
    payload: &[u8],
) -> Vec<u8> {
    let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
    let with_ack = [0, 0, 0, 0, 0, 0, 0, 1, 0x50, 0x10, 0xFF, 0xFF, 0, 0, 0, 0];
    let segment = [&ports[..], &with_ack, payload].concat();
    let mut frame = ethernet(
        mac,
        &packet::ip(from.ip(), to.ip(), protocol::TCP, &segment),
    );
    layout(&frame).finish_checksum(&mut frame);
    frame
}

fn ethernet(to: MacAddress, ip: &[u8]) -> Vec<u8> {
    let kind = if ip[0] >> 4 == 4 {
        [0x08, 0x00]
    } else {
        [0x86, 0xDD]
    };
    [&to[..], &CLIENT_MAC, &kind, ip].concat()
}

pub(crate) fn layout(frame: &[u8]) -> Layout {
    Layout::parse(frame, frame.len()).unwrap()
}

/// Leaves the checksum of a packet to the card, and its segmentation if a size is given.
pub(crate) fn offload(packet: &mut Packet, segment_size: Option<u16>) {
    let layout = Layout::parse(packet, packet.frame_len()).unwrap();
    match segment_size {
        Some(_) => layout.prepare_segmentation_offload(packet),
        None => layout.prepare_checksum_offload(packet),
    }
    packet.set_offload(TxOffload {
        ethernet_len: 14,
        ip_len: (layout.transport_offset() - 14).try_into().unwrap(),
        ip: match layout.version() {
            usnet_packet::IpVersion::V4 => IpVersion::V4,
            usnet_packet::IpVersion::V6 => IpVersion::V6,
        },
        transport: match (layout.protocol(), segment_size) {
            (protocol::UDP, _) => Transport::Udp,
            (_, None) => Transport::Tcp,
            (_, Some(segment_size)) => Transport::TcpSegments {
                header_len: 20,
                segment_size,
            },
        },
    });
}

pub(crate) fn bytes_of(packet: &Packet) -> Vec<u8> {
    packet.pages().collect::<Vec<_>>().concat()
}

/// A memory file that holds `bytes`, as a service's pages would.
pub(crate) fn shared_file(bytes: &[u8]) -> std::fs::File {
    let file = rustix::fs::memfd_create("payload", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    let mut file = std::fs::File::from(file);
    std::io::Write::write_all(&mut file, bytes).unwrap();
    file
}
