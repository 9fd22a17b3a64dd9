//! The fixed headers of IPv4 and IPv6, and the frames that are built around them.

use std::net::{IpAddr, Ipv6Addr};

use byteorder::{BE, ByteOrder};

use crate::ethernet::{self, Mac};
use crate::layout::v4::{DONT_FRAGMENT, FRAGMENT, ID};
use crate::{ETHERNET_LEN, IpVersion, Layout, ParsedFrame, Sum};

/// The fields of an IP header that a sender chooses. Its addresses are of one version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// Who sends the packet.
    pub source: IpAddr,
    /// Whom it is for.
    pub destination: IpAddr,
    /// What it carries.
    pub protocol: u8,
    /// IPv4's time to live, or IPv6's hop limit.
    pub hop_limit: u8,
    /// The DSCP in the high six bits, and ECN in the low two.
    pub traffic_class: u8,
    /// IPv4's identification. It may be zero if the packet is never fragmented (RFC 6864).
    pub id: u16,
    /// Whether IPv4's routers must not fragment the packet.
    pub dont_fragment: bool,
}

impl Header {
    /// A header with the usual hop limit, for a packet that routers must not fragment.
    #[inline]
    pub fn new(source: IpAddr, destination: IpAddr, protocol: u8) -> Self {
        Self {
            source,
            destination,
            protocol,
            hop_limit: 64,
            traffic_class: 0,
            id: 0,
            dont_fragment: true,
        }
    }

    /// The fields of the fixed header of `frame`, with the protocol that follows any extensions.
    pub fn of(frame: &ParsedFrame<'_>) -> Self {
        let layout = frame.layout();
        let mut header = Self::new(frame.source(), frame.destination(), layout.protocol());
        header.hop_limit = frame.hop_limit();
        header.traffic_class = frame.traffic_class();
        if layout.version() == IpVersion::V4 {
            header.id = BE::read_u16(&frame.bytes()[ID..]);
            header.dont_fragment = BE::read_u16(&frame.bytes()[FRAGMENT..]) & DONT_FRAGMENT != 0;
        }
        header
    }

    /// The version of its addresses.
    #[inline]
    pub fn version(&self) -> IpVersion {
        match (self.source, self.destination) {
            (IpAddr::V4(_), IpAddr::V4(_)) => IpVersion::V4,
            _ => IpVersion::V6,
        }
    }

    /// The Ethernet header that goes before this one.
    #[inline]
    pub fn ethernet(&self, source: Mac, destination: Mac) -> ethernet::Header {
        let ether_type = match self.version() {
            IpVersion::V4 => ethernet::IPV4,
            IpVersion::V6 => ethernet::IPV6,
        };
        ethernet::Header {
            destination,
            source,
            ether_type,
        }
    }

    /// Writes the header of a packet that carries `payload_len` bytes at the start of `out`, which
    /// must have room for it. A length that does not fit its field is written as the largest.
    #[inline]
    pub fn write(&self, payload_len: usize, out: &mut [u8]) {
        let length = |len: usize| u16::try_from(len).unwrap_or(u16::MAX);
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.source, self.destination) {
            let out = &mut out[..20];
            let flags = if self.dont_fragment { DONT_FRAGMENT } else { 0 };
            out[..2].copy_from_slice(&[0x45, self.traffic_class]);
            BE::write_u16(&mut out[2..], length(20 + payload_len));
            BE::write_u16(&mut out[4..], self.id);
            BE::write_u16(&mut out[6..], flags);
            out[8..12].copy_from_slice(&[self.hop_limit, self.protocol, 0, 0]);
            out[12..16].copy_from_slice(&source.octets());
            out[16..].copy_from_slice(&destination.octets());
            let checksum = Sum::of(out).finish();
            BE::write_u16(&mut out[10..], checksum);
        } else {
            let out = &mut out[..40];
            BE::write_u32(out, 6 << 28 | u32::from(self.traffic_class) << 20);
            BE::write_u16(&mut out[4..], length(payload_len));
            out[6..8].copy_from_slice(&[self.protocol, self.hop_limit]);
            out[8..24].copy_from_slice(&as_v6(self.source).octets());
            out[24..].copy_from_slice(&as_v6(self.destination).octets());
        }
    }

    /// A finished frame that carries `parts`, with their TCP, UDP or ICMP checksum filled in.
    pub fn frame(&self, source: Mac, destination: Mac, parts: &[&[u8]]) -> Vec<u8> {
        let headers_len = self.version().header_end();
        let payload_len = parts.iter().map(|part| part.len()).sum();
        let mut frame = Vec::with_capacity(headers_len + payload_len);
        frame.resize(headers_len, 0);
        self.ethernet(source, destination).write(&mut frame);
        self.write(payload_len, &mut frame[ETHERNET_LEN..]);
        parts.iter().for_each(|part| frame.extend_from_slice(part));
        if let Ok(layout) = Layout::parse(&frame, frame.len()) {
            layout.finish_checksum(&mut frame);
        }
        frame
    }
}

#[inline]
fn as_v6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}
