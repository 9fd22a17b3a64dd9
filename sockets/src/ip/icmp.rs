//! ICMP of both versions: errors about what we sent, and the few answers that we give.

use std::net::{IpAddr, SocketAddr};

use smoltcp::wire::{Ipv4Packet, Ipv6Packet};
use usnet_packet::{ETHERNET_LEN, IpVersion, Layout};
use usnet_tcp::{Error, IcmpError};

use super::wire::{self, DEFAULT_TTL, Header};

/// How much of a packet an error quotes: what fits in the 576 bytes that every host accepts.
const QUOTE_LEN: usize = 520;

/// An error about one of our packets.
pub(crate) struct Report<'a> {
    pub(crate) protocol: u8,
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    /// The start of the packet's TCP or UDP header.
    pub(crate) transport: &'a [u8],
    pub(crate) error: IcmpError,
    /// Whether trying again is pointless. Linux tells UDP sockets of no other errors.
    pub(crate) lasting: bool,
}

pub(super) fn parse_error(version: IpVersion, message: &[u8]) -> Option<Report<'_>> {
    let (&[kind, code, _, _, a, b, c, d], quote) = message.split_first_chunk()?;
    let too_big = |mtu| (IcmpError::PacketTooBig { mtu }, false);
    let unreachable = |error, lasting| (IcmpError::Unreachable(error), lasting);
    let (error, lasting) = match (version, kind, code) {
        (IpVersion::V4, 3, 4) => too_big(u16::from_be_bytes([c, d]).into()),
        (IpVersion::V6, 2, _) => too_big(u32::from_be_bytes([a, b, c, d])),
        (IpVersion::V4, 3, 2 | 3) | (IpVersion::V6, 1, 4) => {
            unreachable(Error::ConnectionRefused, true)
        }
        (IpVersion::V4, 3, 0 | 11) | (IpVersion::V6, 1, 0) => {
            unreachable(Error::NetworkUnreachable, false)
        }
        (IpVersion::V4, 3, 6 | 9) => unreachable(Error::NetworkUnreachable, true),
        (IpVersion::V4, 3, 7 | 10 | 13..=15) => unreachable(Error::HostUnreachable, true),
        (IpVersion::V6, 1, 1 | 5 | 6) => unreachable(Error::PermissionDenied, true),
        (IpVersion::V4, 3 | 11, _) | (IpVersion::V6, 1 | 3, _) => {
            unreachable(Error::HostUnreachable, false)
        }
        _ => return None,
    };
    let (source, destination, protocol, transport) = parse_quote(version, quote)?;
    let (source_port, destination_port) = wire::ports(transport)?;
    Some(Report {
        protocol,
        local: SocketAddr::new(source, source_port),
        remote: SocketAddr::new(destination, destination_port),
        transport,
        error,
        lasting,
    })
}

fn parse_quote(version: IpVersion, quote: &[u8]) -> Option<(IpAddr, IpAddr, u8, &[u8])> {
    let (header, transport) = quote.split_at_checked(version.header_end() - ETHERNET_LEN)?;
    match version {
        IpVersion::V4 => {
            let ip = Ipv4Packet::new_unchecked(header);
            let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
            let plain = ip.header_len() == 20 && ip.frag_offset() == 0;
            plain.then_some((source, destination, ip.next_header().into(), transport))
        }
        IpVersion::V6 => {
            let ip = Ipv6Packet::new_unchecked(header);
            let (protocol, transport) = match ip.next_header().into() {
                usnet_packet::protocol::FRAGMENT => (*transport.first()?, transport.get(8..)?),
                protocol => (protocol, transport),
            };
            let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
            Some((source, destination, protocol, transport))
        }
    }
}

/// The reply to `frame`, if it is a ping.
pub(super) fn echo_reply(layout: Layout, frame: &[u8]) -> Option<Vec<u8>> {
    let (&[kind, ..], rest) = frame[layout.transport_offset()..].split_first_chunk::<4>()?;
    let reply = match (layout.version(), kind) {
        (IpVersion::V4, 8) => 0,
        (IpVersion::V6, 128) => 129,
        _ => return None,
    };
    Some(reply_header(layout, frame).frame(0, &[&[reply, 0, 0, 0], rest]))
}

pub(super) fn port_unreachable(layout: Layout, frame: &[u8]) -> Vec<u8> {
    let (kind, code) = match layout.version() {
        IpVersion::V4 => (3, 3),
        IpVersion::V6 => (1, 4),
    };
    let quote = &frame[ETHERNET_LEN..frame.len().min(ETHERNET_LEN + QUOTE_LEN)];
    reply_header(layout, frame).frame(0, &[&[kind, code, 0, 0, 0, 0, 0, 0], quote])
}

fn reply_header(layout: Layout, frame: &[u8]) -> Header {
    Header {
        source: layout.destination(frame),
        destination: layout.source(frame),
        protocol: layout.version().icmp(),
        ttl: DEFAULT_TTL,
        traffic_class: 0,
        dont_fragment: false,
    }
}
