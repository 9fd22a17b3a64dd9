//! Frames to test a card with. They have no IP or TCP options.

use std::fs::File;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};

use rustix::fs::{MemfdFlags, memfd_create};
use usnet_ixgbe::{IpVersion, MacAddress, Packet, Transport, TxOffload};

const SENDER: MacAddress = [2, 0, 0, 0, 0, 2];
const ETHERNET_LEN: usize = 14;
const TCP_LEN: u8 = 20;
const TCP: u8 = 6;
const UDP: u8 = 17;
const IPV4_CHECKSUM: usize = ETHERNET_LEN + 10;

/// Where a packet comes from, and where it goes.
pub type Flow = (SocketAddr, SocketAddr);

/// The flow of the published RSS test vector, and an IPv6 one.
pub fn flows() -> [Flow; 2] {
    let v6 = |host| IpAddr::from([0x2001, 0xDB8, 0, 0, 0, 0, 0, host]);
    [
        (
            IpAddr::from([66, 9, 149, 187]),
            IpAddr::from([161, 142, 100, 80]),
        ),
        (v6(2), v6(1)),
    ]
    .map(|(from, to)| ((from, 2794).into(), (to, 1766).into()))
}

/// `len` bytes that differ with `seed`.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

/// A frame of exactly `len` bytes, of the EtherType for experiments. It differs with `seed`.
pub fn raw(to: MacAddress, seed: usize, len: usize) -> Vec<u8> {
    let mut frame = [&to[..], &SENDER, &[0x88, 0xB5], &pattern(seed, len)].concat();
    frame.truncate(len);
    frame
}

/// A datagram for the card at `mac`.
pub fn udp(mac: MacAddress, flow: Flow, payload: &[u8]) -> Vec<u8> {
    let rest = [&length(8 + payload.len())[..], &[0, 0], payload].concat();
    build(mac, flow, UDP, &rest)
}

/// A segment for the card at `mac`.
pub fn tcp(mac: MacAddress, flow: Flow, payload: &[u8]) -> Vec<u8> {
    let with_ack = [0, 0, 0, 0, 0, 0, 0, 1, 0x50, 0x10, 0xFF, 0xFF, 0, 0, 0, 0];
    build(mac, flow, TCP, &[&with_ack, payload].concat())
}

/// `rest` is what follows the ports.
fn build(mac: MacAddress, (from, to): Flow, protocol: u8, rest: &[u8]) -> Vec<u8> {
    let segment = [&from.port().to_be_bytes(), &to.port().to_be_bytes(), rest].concat();
    let type_and_ip = match from {
        SocketAddr::V4(_) => {
            let len = length(20 + segment.len());
            [
                &[0x08, 0x00, 0x45, 0][..],
                &len,
                &[0, 0, 0x40, 0, 64, protocol, 0, 0],
            ]
            .concat()
        }
        SocketAddr::V6(_) => [
            &[0x86, 0xDD, 0x60, 0, 0, 0][..],
            &length(segment.len()),
            &[protocol, 64],
        ]
        .concat(),
    };
    let addresses = [from, to].map(|end| match end.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    });
    let mut frame = [
        &mac[..],
        &SENDER,
        &type_and_ip,
        &addresses.concat(),
        &segment,
    ]
    .concat();
    let headers = Headers::of(&frame);
    if headers.ip == IpVersion::V4 {
        let checksum = !sum(&frame[ETHERNET_LEN..headers.transport]);
        store(&mut frame, IPV4_CHECKSUM, checksum);
    }
    let checksum = !headers.transport_sum(&frame);
    store(&mut frame, headers.checksum(), checksum);
    frame
}

/// Where things are in a frame from [`tcp`] or [`udp`].
struct Headers {
    ip: IpVersion,
    protocol: u8,
    addresses: usize,
    transport: usize,
}

impl Headers {
    fn of(frame: &[u8]) -> Self {
        let (ip, protocol, addresses, transport) = match frame[ETHERNET_LEN] >> 4 {
            4 => (IpVersion::V4, 9, 12, 20),
            _ => (IpVersion::V6, 6, 8, 40),
        };
        Self {
            ip,
            protocol: frame[ETHERNET_LEN + protocol],
            addresses: ETHERNET_LEN + addresses,
            transport: ETHERNET_LEN + transport,
        }
    }

    fn checksum(&self) -> usize {
        self.transport + if self.protocol == TCP { 16 } else { 6 }
    }

    fn pseudo_header(&self, frame: &[u8], len: usize) -> Vec<u8> {
        [
            &frame[self.addresses..self.transport],
            &[0, self.protocol],
            &length(len),
        ]
        .concat()
    }

    fn transport_sum(&self, frame: &[u8]) -> u16 {
        let segment = &frame[self.transport..];
        sum(&[&self.pseudo_header(frame, segment.len()), segment].concat())
    }
}

/// The payload of a TCP segment of `len` payload bytes, if its checksums are right.
pub fn verified_payload(frame: &[u8], flow: Flow, len: usize) -> Option<&[u8]> {
    let headers = Headers::of(&tcp([0; 6], flow, &[]));
    let start = headers.transport + usize::from(TCP_LEN);
    let frame = frame.get(..start + len)?;
    let is_ip_right =
        headers.ip == IpVersion::V6 || sum(&frame[ETHERNET_LEN..headers.transport]) == 0xFFFF;
    (is_ip_right && headers.transport_sum(frame) == 0xFFFF).then(|| &frame[start..])
}

/// Leaves the checksum of a packet to the card, and its segmentation if a size is given.
pub fn offload(packet: &mut Packet, segment_size: Option<u16>) {
    let headers = Headers::of(packet);
    let (transport, len) = match segment_size {
        Some(segment_size) => (
            Transport::TcpSegments {
                header_len: TCP_LEN,
                segment_size,
            },
            0,
        ),
        None if headers.protocol == TCP => (Transport::Tcp, packet.frame_len() - headers.transport),
        None => (Transport::Udp, packet.frame_len() - headers.transport),
    };
    let seed = sum(&headers.pseudo_header(packet, len));
    store(packet, headers.checksum(), seed);
    if segment_size.is_some() && headers.ip == IpVersion::V4 {
        store(packet, IPV4_CHECKSUM, 0);
    }
    packet.set_offload(TxOffload {
        ethernet_len: 14,
        ip_len: u16::from_be_bytes(length(headers.transport - ETHERNET_LEN)),
        ip: headers.ip,
        transport,
    });
}

/// The one's complement sum of RFC 1071.
fn sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, pair| {
        let word = u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]);
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

fn store(frame: &mut [u8], at: usize, word: u16) {
    frame[at..at + 2].copy_from_slice(&word.to_be_bytes());
}

fn length(len: usize) -> [u8; 2] {
    u16::try_from(len)
        .expect("test packets are below 64 KiB")
        .to_be_bytes()
}

/// All the pages of a packet in one piece.
pub fn bytes_of(packet: &Packet) -> Vec<u8> {
    packet.pages().collect::<Vec<_>>().concat()
}

/// A memory file that holds `bytes`, as a service's pages would.
pub fn shared_file(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("payload", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    Ok(file)
}
