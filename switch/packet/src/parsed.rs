//! A frame together with the places of its headers.

use std::net::IpAddr;

use byteorder::{BE, ByteOrder};

use crate::ethernet::Mac;
use crate::layout::{v4, v6};
use crate::protocol::{TCP, UDP};
use crate::{ETHERNET_LEN, IpVersion, Layout, ParseError, ip, tcp};

/// An IP frame whose lengths have been checked: all of it, or at least its headers.
#[derive(Clone, Copy, Debug)]
pub struct ParsedFrame<'a> {
    bytes: &'a [u8],
    layout: Layout,
}

impl<'a> ParsedFrame<'a> {
    /// Parses a whole frame.
    #[inline]
    pub fn parse(frame: &'a [u8]) -> Result<Self, ParseError> {
        Ok(Self::new(frame, Layout::parse(frame, frame.len())?))
    }

    /// Joins `bytes` to the `layout` that was parsed from them.
    #[inline(always)]
    pub fn new(bytes: &'a [u8], layout: Layout) -> Self {
        Self { bytes, layout }
    }

    /// Where its headers are.
    #[inline(always)]
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// As much of the frame as is at hand, without Ethernet padding.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        &self.bytes[..self.bytes.len().min(self.layout.frame_len())]
    }

    /// Whether all of the frame is at hand.
    #[inline]
    pub fn is_whole(&self) -> bool {
        self.bytes.len() >= self.layout.frame_len()
    }

    /// Whether this is a packet of `protocol`, rather than a fragment of one.
    #[inline(always)]
    pub fn is(&self, protocol: u8) -> bool {
        self.layout.protocol() == protocol && !self.layout.is_fragment()
    }

    /// The MAC address that the frame is for.
    #[inline]
    pub fn destination_mac(&self) -> Mac {
        self.bytes.first_chunk().copied().unwrap_or_default()
    }

    /// The MAC address that sent it.
    #[inline]
    pub fn source_mac(&self) -> Mac {
        self.bytes[6..].first_chunk().copied().unwrap_or_default()
    }

    /// The source address.
    #[inline(always)]
    pub fn source(&self) -> IpAddr {
        self.layout.source(self.bytes)
    }

    /// The destination address.
    #[inline(always)]
    pub fn destination(&self) -> IpAddr {
        self.layout.destination(self.bytes)
    }

    /// IPv4's time to live, or IPv6's hop limit.
    #[inline]
    pub fn hop_limit(&self) -> u8 {
        match self.layout.version() {
            IpVersion::V4 => self.bytes[v4::TIME_TO_LIVE],
            IpVersion::V6 => self.bytes[v6::HOP_LIMIT],
        }
    }

    /// The DSCP in the high six bits, and ECN in the low two.
    #[inline]
    pub fn traffic_class(&self) -> u8 {
        let [first, second] = [self.bytes[ETHERNET_LEN], self.bytes[ETHERNET_LEN + 1]];
        match self.layout.version() {
            IpVersion::V4 => second,
            IpVersion::V6 => first << 4 | second >> 4,
        }
    }

    /// Whether the flag of IPv4 that must be zero is set.
    pub fn has_reserved_flag(&self) -> bool {
        self.layout.version() == IpVersion::V4
            && BE::read_u16(&self.bytes[v4::FRAGMENT..]) & v4::RESERVED != 0
    }

    /// What follows the IP header, as far as it is at hand.
    #[inline]
    pub fn transport(&self) -> &'a [u8] {
        &self.bytes()[self.layout.transport_offset()..]
    }

    /// What follows the TCP, UDP or ICMP header, as far as it is at hand.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        &self.bytes()[self.layout.payload_offset()..]
    }

    /// The length of the whole payload.
    #[inline(always)]
    pub fn payload_len(&self) -> usize {
        self.layout.frame_len() - self.layout.payload_offset()
    }

    /// The source and the destination port of TCP or UDP.
    #[inline(always)]
    pub fn ports(&self) -> Option<[u16; 2]> {
        if !self.is(TCP) && !self.is(UDP) {
            return None;
        }
        let header = &self.bytes[self.layout.transport_offset()..];
        Some([BE::read_u16(header), BE::read_u16(&header[2..])])
    }

    /// [`Self::ports`], if this is the fragment of such a packet that has them.
    pub fn first_fragment_ports(&self) -> Option<[u16; 2]> {
        let at = self.layout.transport_offset();
        if !self.layout.is_fragment() || !matches!(self.layout.protocol(), TCP | UDP) {
            return None;
        }
        let offset = match self.layout.version() {
            IpVersion::V4 => BE::read_u16(&self.bytes[v4::FRAGMENT..]) & v4::OFFSET_MASK,
            IpVersion::V6 => BE::read_u16(&self.bytes[at - v6::FRAGMENT_HEADER_LEN + 2..]) >> 3,
        };
        let header = self.transport().get(..4).filter(|_| offset == 0)?;
        Some([BE::read_u16(header), BE::read_u16(&header[2..])])
    }

    /// The number that a fragment shares with the others of its packet.
    pub fn fragment_id(&self) -> Option<u32> {
        let is_fragment = self.layout.is_fragment();
        is_fragment.then(|| match self.layout.version() {
            IpVersion::V4 => BE::read_u16(&self.bytes[v4::ID..]).into(),
            IpVersion::V6 => BE::read_u32(&self.bytes[self.layout.transport_offset() - 4..]),
        })
    }

    /// The flags of TCP. Other protocols have none set.
    #[inline(always)]
    pub fn tcp_flags(&self) -> tcp::Flags {
        match self.is(TCP) {
            true => tcp::Flags(self.bytes[self.layout.transport_offset() + tcp::FLAGS]),
            false => tcp::Flags(0),
        }
    }

    /// A finished frame that carries `parts` from `mac` back to this one's sender.
    pub(crate) fn answer(&self, mac: Mac, protocol: u8, parts: &[&[u8]]) -> Vec<u8> {
        let header = ip::Header::new(self.destination(), self.source(), protocol);
        header.frame(mac, self.source_mac(), parts)
    }
}
