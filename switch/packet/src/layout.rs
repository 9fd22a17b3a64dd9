//! Checks a frame's lengths and locates its headers.

use std::net::IpAddr;

use byteorder::{BE, ByteOrder};

use crate::ETHERNET_LEN;
use crate::protocol::{DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, ROUTING, TCP, UDP};
use crate::tcp::DATA_OFFSET;

/// Offsets of IPv4 header fields in a frame.
pub(crate) mod v4 {
    pub(crate) const LEN: usize = 16;
    pub(crate) const ID: usize = 18;
    pub(crate) const FRAGMENT: usize = 20;
    pub(crate) const TIME_TO_LIVE: usize = 22;
    pub(crate) const PROTOCOL: usize = 23;
    pub(crate) const CHECKSUM: usize = 24;
    pub(crate) const SOURCE: usize = 26;
    pub(crate) const DESTINATION: usize = 30;
    pub(crate) const END: usize = 34;

    pub(crate) const RESERVED: u16 = 0x8000;
    pub(crate) const DONT_FRAGMENT: u16 = 0x4000;
    pub(crate) const MORE_FRAGMENTS: u16 = 0x2000;
    pub(crate) const OFFSET_MASK: u16 = 0x1fff;
}

/// Offsets of IPv6 header fields in a frame.
pub(crate) mod v6 {
    pub(crate) const LEN: usize = 18;
    pub(crate) const NEXT_HEADER: usize = 20;
    pub(crate) const HOP_LIMIT: usize = 21;
    pub(crate) const SOURCE: usize = 22;
    pub(crate) const DESTINATION: usize = 38;
    pub(crate) const END: usize = 54;

    pub(crate) const FRAGMENT_HEADER_LEN: usize = 8;
}

/// RFC 8200 4.1 has a use for hop-by-hop options, destination options twice, and a routing header.
const MAX_EXTENSION_HEADERS: usize = 4;
/// Bounds the walk over options. The longest real one, a path's telemetry, takes 257 bytes.
const MAX_OPTIONS_LEN: usize = 512;
/// IPv4's loose and strict source routes.
const SOURCE_ROUTES: [u8; 2] = [131, 137];

/// The version of IP that a frame carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IpVersion {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// Why a frame has no [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// The EtherType is neither IPv4 nor IPv6.
    #[error("the frame does not carry IP")]
    NotIp,
    /// The bytes given end within a header.
    #[error("the frame ends within a header")]
    Truncated,
    /// A version or length field is wrong.
    #[error("a version or length field is wrong")]
    Malformed,
    /// There is a route that goes on, an option that may not be skipped, or too long a chain.
    #[error("the IPv6 extension headers are not supported")]
    ExtensionHeader,
}

/// Where the headers of an IP frame are.
///
/// Methods that take `head` need the bytes that were parsed, up to [`Self::payload_offset`]; those
/// that take `frame` need [`Self::frame_len`] bytes. They panic on fewer, and on nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    len: u32,
    transport: u16,
    payload: u16,
    version: IpVersion,
    protocol: u8,
    fragment: bool,
    /// Whether the IP packet goes on after its UDP datagram, with which `len` ends.
    surplus: bool,
}

impl Layout {
    /// Parses a frame of `frame_len` bytes, of which `head` is the beginning or the whole.
    #[inline]
    pub fn parse(head: &[u8], frame_len: usize) -> Result<Self, ParseError> {
        Self::with_plain(head, frame_len, Some).map_or_else(|| Self::parse_any(head, frame_len), Ok)
    }

    /// Calls `then` if the frame is the common case: TCP or UDP straight after a fixed IP header.
    ///
    /// It is called from a place for each version and protocol. Where it is inlined, each copy has
    /// constant offsets, and IPv4's work on 32-bit addresses.
    #[inline(always)]
    pub fn with_plain<T>(
        head: &[u8],
        frame_len: usize,
        mut then: impl FnMut(Self) -> Option<T>,
    ) -> Option<T> {
        let fixed = head.first_chunk::<{ v4::END + 8 }>()?;
        if fixed[12..15] == [0x08, 0x00, 0x45] && !is_v4_fragment(fixed) {
            let len = ETHERNET_LEN + usize::from(BE::read_u16(&fixed[v4::LEN..]));
            return match fixed[v4::PROTOCOL] {
                TCP => then(Self::new(IpVersion::V4, TCP, v4::END, len).plain(head, frame_len)?),
                UDP => then(Self::new(IpVersion::V4, UDP, v4::END, len).plain(head, frame_len)?),
                _ => None,
            };
        }
        let fixed = head.first_chunk::<{ v6::END + 8 }>()?;
        if fixed[12..14] != [0x86, 0xdd] || fixed[14] >> 4 != 6 {
            return None;
        }
        let len = v6::END + usize::from(BE::read_u16(&fixed[v6::LEN..]));
        match fixed[v6::NEXT_HEADER] {
            TCP => then(Self::new(IpVersion::V6, TCP, v6::END, len).plain(head, frame_len)?),
            UDP => then(Self::new(IpVersion::V6, UDP, v6::END, len).plain(head, frame_len)?),
            _ => None,
        }
    }

    #[inline(always)]
    fn plain(self, head: &[u8], frame_len: usize) -> Option<Self> {
        if self.frame_len() > frame_len {
            return None;
        }
        self.with_transport(head).ok()
    }

    fn parse_any(head: &[u8], frame_len: usize) -> Result<Self, ParseError> {
        let layout = match head.get(12..ETHERNET_LEN).ok_or(ParseError::Truncated)? {
            [0x08, 0x00] => Self::parse_v4(head)?,
            [0x86, 0xdd] => Self::parse_v6(head)?,
            _ => return Err(ParseError::NotIp),
        };
        if layout.frame_len() > frame_len || layout.transport_offset() > layout.frame_len() {
            Err(ParseError::Malformed)
        } else if layout.transport_offset() > head.len() {
            Err(ParseError::Truncated)
        } else if layout.fragment {
            Ok(layout)
        } else {
            layout.ending_with_datagram(head).with_transport(head)
        }
    }

    /// Leaves out what follows a UDP datagram in its packet, such as UDP options, as Linux does.
    fn ending_with_datagram(mut self, head: &[u8]) -> Self {
        let at = self.transport_offset();
        if let (UDP, Some(len)) = (self.protocol, head.get(at + 4..at + 6)) {
            let end = u32::from(self.transport) + u32::from(BE::read_u16(len));
            self.surplus = end < self.len;
            self.len = self.len.min(end);
        }
        self
    }

    fn parse_v4(head: &[u8]) -> Result<Self, ParseError> {
        let fixed = head.get(..v4::END).ok_or(ParseError::Truncated)?;
        if !(0x45..=0x4f).contains(&fixed[ETHERNET_LEN]) {
            return Err(ParseError::Malformed);
        }
        let transport = ETHERNET_LEN + usize::from(fixed[ETHERNET_LEN] & 0xf) * 4;
        let len = ETHERNET_LEN + usize::from(BE::read_u16(&fixed[v4::LEN..]));
        Ok(Self {
            fragment: is_v4_fragment(fixed),
            ..Self::new(IpVersion::V4, fixed[v4::PROTOCOL], transport, len)
        })
    }

    fn parse_v6(head: &[u8]) -> Result<Self, ParseError> {
        let fixed = head.get(..v6::END).ok_or(ParseError::Truncated)?;
        if fixed[ETHERNET_LEN] >> 4 != 6 {
            return Err(ParseError::Malformed);
        }
        let len = v6::END + usize::from(BE::read_u16(&fixed[v6::LEN..]));
        let (mut next, mut at) = (fixed[v6::NEXT_HEADER], v6::END);
        for _ in 0..=MAX_EXTENSION_HEADERS {
            match next {
                // RFC 8200 4.4: a route that has no segments left is passed over, whatever its type.
                ROUTING => match *head.get(at..at + 4).ok_or(ParseError::Truncated)? {
                    [following, words, _, 0] => {
                        next = following;
                        at += (usize::from(words) + 1) * 8;
                    }
                    _ => break,
                },
                HOP_BY_HOP if at != v6::END => break,
                HOP_BY_HOP | DESTINATION_OPTIONS => {
                    let (following, header_len) = skip_options(head.get(at..).unwrap_or_default())?;
                    next = following;
                    at += header_len;
                }
                FRAGMENT => {
                    let protocol = *head.get(at).ok_or(ParseError::Truncated)?;
                    return Ok(Self {
                        fragment: true,
                        ..Self::new(IpVersion::V6, protocol, at + v6::FRAGMENT_HEADER_LEN, len)
                    });
                }
                _ => return Ok(Self::new(IpVersion::V6, next, at, len)),
            }
        }
        Err(ParseError::ExtensionHeader)
    }

    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "bounded by 16-bit fields")]
    pub(crate) fn new(version: IpVersion, protocol: u8, transport: usize, len: usize) -> Self {
        Self {
            len: len as u32,
            transport: transport as u16,
            payload: transport as u16,
            version,
            protocol,
            fragment: false,
            surplus: false,
        }
    }

    /// Steps over the header of TCP, UDP or ICMP.
    #[inline(always)]
    fn with_transport(mut self, head: &[u8]) -> Result<Self, ParseError> {
        let at = self.transport_offset();
        let header_len = match self.protocol {
            TCP => match *head.get(at + DATA_OFFSET).ok_or(ParseError::Truncated)? >> 4 {
                0..5 => return Err(ParseError::Malformed),
                words => u16::from(words) * 4,
            },
            UDP => {
                let len = head.get(at + 4..at + 6).ok_or(ParseError::Truncated)?;
                if at + usize::from(BE::read_u16(len)) != self.frame_len() {
                    return Err(ParseError::Malformed);
                }
                8
            }
            _ if self.is_icmp() => 8,
            _ => 0,
        };
        self.payload += header_len;
        if self.payload_offset() > self.frame_len() {
            Err(ParseError::Malformed)
        } else if self.payload_offset() > head.len() {
            Err(ParseError::Truncated)
        } else {
            Ok(self)
        }
    }

    /// The version of IP.
    #[inline]
    pub fn version(self) -> IpVersion {
        self.version
    }

    /// The protocol that follows the IP header and its extensions.
    #[inline]
    pub fn protocol(self) -> u8 {
        self.protocol
    }

    /// Whether the protocol is the ICMP that belongs to this version of IP.
    #[inline]
    pub fn is_icmp(self) -> bool {
        self.protocol == self.version.icmp()
    }

    /// Whether this is a fragment. Both offsets are then that of its data.
    #[inline]
    pub fn is_fragment(self) -> bool {
        self.fragment
    }

    /// Whether there are IPv4 options, IPv6 extension headers, or [a surplus](Self::has_surplus).
    #[inline]
    pub fn has_options(self) -> bool {
        self.transport_offset() != self.version.header_end() || self.surplus
    }

    /// Whether the IP packet goes on after its UDP datagram. [`Self::frame_len`] leaves that out.
    #[inline]
    pub fn has_surplus(self) -> bool {
        self.surplus
    }

    /// The offset of the transport header.
    #[inline]
    pub fn transport_offset(self) -> usize {
        self.transport.into()
    }

    /// The offset of what follows the TCP, UDP or ICMP header.
    #[inline]
    pub fn payload_offset(self) -> usize {
        self.payload.into()
    }

    /// The length of the frame without Ethernet padding.
    #[inline]
    pub fn frame_len(self) -> usize {
        self.len as usize
    }

    /// The source address.
    #[inline]
    pub fn source(self, head: &[u8]) -> IpAddr {
        self.address(head, v4::SOURCE, v6::SOURCE)
    }

    /// The destination address.
    #[inline]
    pub fn destination(self, head: &[u8]) -> IpAddr {
        self.address(head, v4::DESTINATION, v6::DESTINATION)
    }

    #[inline]
    fn address(self, head: &[u8], v4_at: usize, v6_at: usize) -> IpAddr {
        match self.version {
            IpVersion::V4 => IpAddr::V4(BE::read_u32(&head[v4_at..]).into()),
            IpVersion::V6 => IpAddr::V6(BE::read_u128(&head[v6_at..]).into()),
        }
    }

    /// Whether the packet means the same without its IPv4 options: they are well formed, and none
    /// is a source route. Parsing has checked IPv6's.
    pub fn may_skip_options(self, head: &[u8]) -> bool {
        let mut options = match self.version {
            IpVersion::V4 => &head[v4::END..self.transport_offset()],
            IpVersion::V6 => &[],
        };
        loop {
            options = match *options {
                [] | [0, ..] => return true,
                [1, ref rest @ ..] => rest,
                [kind, len @ 2..=255, ..] if !SOURCE_ROUTES.contains(&kind) => {
                    match options.get(len.into()..) {
                        Some(rest) => rest,
                        None => return false,
                    }
                }
                _ => return false,
            };
        }
    }

    /// A copy of the frame without IPv4 options, IPv6 extension headers or a surplus.
    pub fn without_options(self, frame: &[u8]) -> Vec<u8> {
        let data = &frame[self.transport_offset()..self.frame_len()];
        let mut plain = [&frame[..self.version.header_end()], data].concat();
        self.version.make_plain(&mut plain, self.protocol);
        plain
    }

    /// Makes `head` that of a frame of `len` bytes, which its length field must be able to hold.
    #[expect(clippy::cast_possible_truncation, reason = "bounded by the caller")]
    pub(crate) fn resize(mut self, head: &mut [u8], len: usize) -> Self {
        match self.version {
            IpVersion::V4 => {
                BE::write_u16(&mut head[v4::LEN..], (len - ETHERNET_LEN) as u16);
                self.fill_header_checksum(head);
            }
            IpVersion::V6 => BE::write_u16(&mut head[v6::LEN..], (len - v6::END) as u16),
        }
        self.len = len as u32;
        self
    }
}

impl IpVersion {
    /// The offset in a frame of what follows the fixed IP header.
    #[inline]
    pub const fn header_end(self) -> usize {
        match self {
            Self::V4 => v4::END,
            Self::V6 => v6::END,
        }
    }

    /// The protocol number of this version's ICMP.
    #[inline]
    pub const fn icmp(self) -> u8 {
        match self {
            Self::V4 => crate::protocol::ICMP,
            Self::V6 => crate::protocol::ICMPV6,
        }
    }

    /// Makes the fixed IP header say that the rest of `frame` is one whole packet of `protocol`.
    pub(crate) fn make_plain(self, frame: &mut [u8], protocol: u8) {
        match self {
            Self::V4 => {
                frame[ETHERNET_LEN] = 0x45;
                let flags = BE::read_u16(&frame[v4::FRAGMENT..]) & v4::DONT_FRAGMENT;
                BE::write_u16(&mut frame[v4::FRAGMENT..], flags);
            }
            Self::V6 => frame[v6::NEXT_HEADER] = protocol,
        }
        let len = frame.len();
        Layout::new(self, protocol, self.header_end(), len).resize(frame, len);
    }
}

#[inline(always)]
fn is_v4_fragment(head: &[u8]) -> bool {
    BE::read_u16(&head[v4::FRAGMENT..]) & (v4::MORE_FRAGMENTS | v4::OFFSET_MASK) != 0
}

/// Checks an IPv6 options header, and returns the next header and this one's length.
fn skip_options(bytes: &[u8]) -> Result<(u8, usize), ParseError> {
    let &[next, words] = bytes.first_chunk().ok_or(ParseError::Truncated)?;
    let len = (usize::from(words) + 1) * 8;
    if len > MAX_OPTIONS_LEN {
        return Err(ParseError::ExtensionHeader);
    }
    let mut options = bytes.get(2..len).ok_or(ParseError::Truncated)?;
    loop {
        options = match options {
            [] => return Ok((next, len)),
            [0, rest @ ..] => rest,
            // RFC 8200 4.2: only options whose two high bits are clear may be skipped.
            [0x40..=0xff, ..] => return Err(ParseError::ExtensionHeader),
            [_, len, rest @ ..] if usize::from(*len) <= rest.len() => &rest[usize::from(*len)..],
            _ => return Err(ParseError::Malformed),
        };
    }
}
