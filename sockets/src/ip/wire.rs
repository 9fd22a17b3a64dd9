//! Writes Ethernet and IP headers.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use smoltcp::wire::{Ipv4Packet, Ipv6Packet};
use usnet_packet::{ETHERNET_LEN, IpVersion, Layout};

pub(crate) type Mac = [u8; 6];

pub(crate) const BROADCAST: Mac = [0xff; 6];
pub(crate) const ARP: [u8; 2] = [0x08, 0x06];
pub(crate) const UDP_HEADER_LEN: usize = 8;
pub(crate) const DEFAULT_TTL: u8 = 64;

/// What an IP header says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) source: IpAddr,
    pub(crate) destination: IpAddr,
    pub(crate) protocol: u8,
    pub(crate) ttl: u8,
    pub(crate) traffic_class: u8,
    pub(crate) dont_fragment: bool,
}

impl Header {
    /// The length of the Ethernet and IP headers together.
    pub(crate) fn end(&self) -> usize {
        ETHERNET_LEN + if self.source.is_ipv4() { 20 } else { 40 }
    }

    /// Writes the IP header of `frame`, all of which the packet fills.
    pub(crate) fn write(&self, id: u16, frame: &mut [u8]) {
        let length = |from: usize| u16::try_from(frame.len() - from).unwrap_or(u16::MAX);
        let (total_len, payload_len) = (length(ETHERNET_LEN), length(self.end()));
        let bytes = &mut frame[ETHERNET_LEN..self.end()];
        bytes.fill(0);
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.source, self.destination) {
            let mut packet = Ipv4Packet::new_unchecked(bytes);
            packet.set_version(4);
            packet.set_header_len(20);
            packet.set_total_len(total_len);
            packet.set_dscp(self.traffic_class >> 2);
            packet.set_ecn(self.traffic_class & 0b11);
            packet.set_ident(id);
            packet.set_dont_frag(self.dont_fragment);
            packet.set_hop_limit(self.ttl);
            packet.set_next_header(self.protocol.into());
            packet.set_src_addr(source);
            packet.set_dst_addr(destination);
            packet.fill_checksum();
        } else {
            let mut packet = Ipv6Packet::new_unchecked(bytes);
            packet.set_version(6);
            packet.set_traffic_class(self.traffic_class);
            packet.set_payload_len(payload_len);
            packet.set_hop_limit(self.ttl);
            packet.set_next_header(self.protocol.into());
            packet.set_src_addr(as_v6(self.source));
            packet.set_dst_addr(as_v6(self.destination));
        }
    }

    /// A finished frame around `message`, but for its MAC addresses.
    pub(crate) fn frame(&self, id: u16, message: &[&[u8]]) -> Vec<u8> {
        let mut frame = vec![0; self.end()];
        message.iter().for_each(|part| frame.extend(*part));
        write_ethernet(&mut frame, [0; 6], [0; 6], self.destination);
        self.write(id, &mut frame);
        finish_checksum(&mut frame);
        frame
    }
}

fn as_v6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped(),
        IpAddr::V6(v6) => v6,
    }
}

pub(crate) fn write_ethernet(frame: &mut [u8], from: Mac, to: Mac, carrying: IpAddr) {
    let ether_type = match carrying {
        IpAddr::V4(_) => [0x08, 0x00],
        IpAddr::V6(_) => [0x86, 0xdd],
    };
    write_macs(frame, from, to);
    frame[12..ETHERNET_LEN].copy_from_slice(&ether_type);
}

pub(crate) fn write_macs(frame: &mut [u8], from: Mac, to: Mac) {
    frame[..6].copy_from_slice(&to);
    frame[6..12].copy_from_slice(&from);
}

/// A UDP header with no checksum.
pub(crate) fn udp_header(from: SocketAddr, to: SocketAddr, payload_len: usize) -> [u8; 8] {
    let len = u16::try_from(UDP_HEADER_LEN + payload_len).unwrap_or(u16::MAX);
    let ([a, b], [c, d]) = (from.port().to_be_bytes(), to.port().to_be_bytes());
    let [e, f] = len.to_be_bytes();
    [a, b, c, d, e, f, 0, 0]
}

/// The source and destination port of a TCP or UDP header.
pub(crate) fn ports(transport: &[u8]) -> Option<(u16, u16)> {
    let &[a, b, c, d] = transport.first_chunk()?;
    Some((u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])))
}

/// The DSCP and ECN bits of the packet in `frame`.
pub(crate) fn traffic_class(layout: Layout, frame: &[u8]) -> u8 {
    let packet = &frame[ETHERNET_LEN..];
    match layout.version() {
        IpVersion::V4 => packet[1],
        IpVersion::V6 => Ipv6Packet::new_unchecked(packet).traffic_class(),
    }
}

pub(crate) fn finish_checksum(frame: &mut [u8]) {
    if let Ok(layout) = Layout::parse(frame, frame.len()) {
        layout.finish_checksum(frame);
    }
}

/// RFC 1112, section 6.4, and RFC 2464, section 7.
pub(crate) fn multicast_mac(group: IpAddr) -> Mac {
    let [.., a, b, c, d] = as_v6(group).octets();
    match group {
        IpAddr::V4(_) => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
        IpAddr::V6(_) => [0x33, 0x33, a, b, c, d],
    }
}

/// The group on which `address` is asked for (RFC 4291, section 2.7.1).
pub(crate) fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | (address.to_bits() & 0xff_ffff))
}
