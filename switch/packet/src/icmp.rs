//! ICMP of both versions, and the group queries of IGMP and MLD.

use std::net::IpAddr;

use byteorder::{BE, ByteOrder};

use crate::IpVersion::{self, V4, V6};
use crate::ethernet::Mac;
use crate::layout::{v4, v6};
use crate::protocol::{DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, IGMP, ROUTING, TCP, UDP};
use crate::{ETHERNET_LEN, ParsedFrame, Sum, ip};

const IGMP_QUERY: u8 = 0x11;
const MLD_QUERY: u8 = 130;

/// What a packet is, as far as ICMP and its relatives go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// TCP, UDP, any other protocol, or a fragment.
    NotIcmp,
    /// A ping, with its identifier.
    EchoRequest(u16),
    /// The answer to a ping, with its identifier.
    EchoReply(u16),
    /// An [`Error`].
    Error,
    /// Neighbour discovery, without redirects.
    Neighbor,
    /// A router's IGMP or MLD query.
    GroupQuery,
    /// Any other message of IGMP or MLD.
    GroupReport,
    /// What else only a router sends: redirects, source quench and IPv4's router advertisements.
    Redirect,
    /// Any other type.
    Other,
}

impl Kind {
    /// The kind of `frame`.
    #[inline(always)]
    pub fn of(frame: &ParsedFrame<'_>) -> Self {
        let version = frame.layout().version();
        if frame.is(version.icmp()) {
            Self::of_header(version, frame.transport())
        } else if !frame.is(IGMP) {
            Self::NotIcmp
        } else if version == V4 && frame.transport().first() == Some(&IGMP_QUERY) {
            Self::GroupQuery
        } else {
            Self::GroupReport
        }
    }

    fn of_header(version: IpVersion, header: &[u8]) -> Self {
        match (version, header[0]) {
            (V4, 8) | (V6, 128) => Self::EchoRequest(BE::read_u16(&header[4..])),
            (V4, 0) | (V6, 129) => Self::EchoReply(BE::read_u16(&header[4..])),
            (V4, 3 | 11 | 12) | (V6, 1..=4) => Self::Error,
            (V6, 133..=136) => Self::Neighbor,
            (V6, MLD_QUERY) => Self::GroupQuery,
            (V6, 131 | 132 | 143) => Self::GroupReport,
            (V4, 4 | 5 | 9) | (V6, 137) => Self::Redirect,
            _ => Self::Other,
        }
    }
}

/// An error, with the start of the packet that caused it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Error {
    /// Its type.
    pub kind: u8,
    /// Its code.
    pub code: u8,
    /// The MTU or the pointer, as it stands in the header's last four bytes, or else zero.
    pub detail: u32,
    /// The IP header of the quoted packet.
    pub quoted: ip::Header,
    /// The first bytes after that header.
    pub quoted_transport: [u8; 8],
    quoted_len: u16,
}

/// Why a frame has no [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BadError {
    /// It does not quote the start of a packet of its own version.
    #[error("the quoted packet is malformed")]
    Quote,
    /// Its type and code are unknown, or its MTU is one that no link has.
    #[error("the error is of no known kind")]
    Kind,
}

impl Error {
    /// The error in a whole frame of [`Kind::Error`].
    pub fn parse(frame: &ParsedFrame<'_>) -> Result<Self, BadError> {
        let version = frame.layout().version();
        let quote = match version {
            V4 => parse_v4(frame.payload()),
            V6 => parse_v6(frame.payload()),
        };
        let (quoted, quoted_len, rest) = quote.ok_or(BadError::Quote)?;
        let &[kind, code, _, _, detail @ ..] =
            frame.transport().first_chunk::<8>().ok_or(BadError::Kind)?;
        let detail = check_detail(version, kind, code, u32::from_be_bytes(detail));
        Ok(Self {
            kind,
            code,
            detail: detail.ok_or(BadError::Kind)?,
            quoted,
            quoted_transport: *rest.first_chunk().ok_or(BadError::Quote)?,
            quoted_len,
        })
    }

    /// Whether it says that nobody has the quoted packet's port.
    pub fn is_port_unreachable(&self) -> bool {
        [self.kind, self.code] == port_unreachable(self.quoted.version())
    }

    /// The kind of the quoted packet.
    pub fn quoted_kind(&self) -> Kind {
        let version = self.quoted.version();
        match self.quoted.protocol == version.icmp() {
            true => Kind::of_header(version, &self.quoted_transport),
            false => Kind::NotIcmp,
        }
    }

    /// The source and the destination port of a quoted TCP or UDP packet.
    pub fn quoted_ports(&self) -> Option<[u16; 2]> {
        let ports = [0, 2].map(|at| BE::read_u16(&self.quoted_transport[at..]));
        matches!(self.quoted.protocol, TCP | UDP).then_some(ports)
    }

    /// A frame to `mac` that has the addresses of the `original` and nothing but these fields.
    pub fn rebuild(&self, original: &ParsedFrame<'_>, mac: Mac) -> Vec<u8> {
        let version = self.quoted.version();
        let mut quoted = [0; 40];
        self.quoted
            .write(self.quoted_len.max(8).into(), &mut quoted);
        let parts = [
            &[self.kind, self.code, 0, 0][..],
            &self.detail.to_be_bytes(),
            &quoted[..version.header_end() - ETHERNET_LEN],
            &self.quoted_transport,
        ];
        let header = ip::Header::new(original.source(), original.destination(), version.icmp());
        header.frame(original.source_mac(), mac, &parts)
    }
}

/// The part of an error's last header word that its type and code have a use for.
fn check_detail(version: IpVersion, kind: u8, code: u8, word: u32) -> Option<u32> {
    Some(match (version, kind, code) {
        // Too big: a router may leave IPv4's MTU out, but no link has less than these.
        (V4, 3, 4) if !(1..68).contains(&(word & 0xffff)) => word & 0xffff,
        (V6, 2, 0) if word >= 1280 => word,
        // Unreachable, and time exceeded.
        (V4, 3, 0..=3 | 5..=15) | (V6, 1, 0..=8) | (V4, 11, 0..=1) | (V6, 3, 0..=1) => 0,
        // Parameter problem, with a pointer.
        (V4, 12, 0..=2) => word & 0xff00_0000,
        (V6, 4, 0..=10) => word.min(1280),
        _ => return None,
    })
}

/// A quoted header, the length that it gives to what follows, and what is left of that.
fn parse_v4(quote: &[u8]) -> Option<(ip::Header, u16, &[u8])> {
    let fixed = quote.first_chunk::<20>()?;
    let is_first = BE::read_u16(&fixed[6..]) & v4::OFFSET_MASK == 0;
    if !(0x45..=0x4f).contains(&fixed[0]) || !is_first {
        return None;
    }
    let header_len = (fixed[0] & 0xf) * 4;
    let address = |at| IpAddr::V4(BE::read_u32(&fixed[at..]).into());
    let mut header = ip::Header::new(address(12), address(16), fixed[9]);
    header.hop_limit = fixed[8];
    let len = BE::read_u16(&fixed[2..]).checked_sub(header_len.into())?;
    Some((header, len, quote.get(header_len.into()..)?))
}

fn parse_v6(quote: &[u8]) -> Option<(ip::Header, u16, &[u8])> {
    let (fixed, mut rest) = quote.split_first_chunk::<40>()?;
    let addresses = [8, 24].map(|at| IpAddr::V6(BE::read_u128(&fixed[at..]).into()));
    let mut header = ip::Header::new(addresses[0], addresses[1], fixed[6]);
    header.hop_limit = fixed[7];
    // A router on the way may have added these, and the next one found the packet too big.
    while let (HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS, &[next, words, ..]) =
        (header.protocol, rest)
    {
        header.protocol = next;
        rest = rest.get((usize::from(words) + 1) * 8..)?;
    }
    if let (FRAGMENT, &[protocol, _, 0, 0..8, _, _, _, _, ref data @ ..]) = (header.protocol, rest)
    {
        header.protocol = protocol;
        rest = data;
    }
    let is_v6 = fixed[0] >> 4 == 6 && addresses.iter().all(|it| it.to_canonical().is_ipv6());
    is_v6.then_some((header, BE::read_u16(&fixed[4..]), rest))
}

fn port_unreachable(version: IpVersion) -> [u8; 2] {
    match version {
        V4 => [3, 3],
        V6 => [1, 4],
    }
}

/// The answer from `mac` to a whole frame of [`Kind::EchoRequest`].
pub fn echo_reply(request: &ParsedFrame<'_>, mac: Mac) -> Vec<u8> {
    let version = request.layout().version();
    let kind = match version {
        V4 => 0,
        V6 => 129,
    };
    let rest = request.transport().get(4..).unwrap_or_default();
    request.answer(mac, version.icmp(), &[&[kind, 0, 0, 0], rest])
}

/// The error from `mac` that says that nobody has `packet`'s UDP port, or else its protocol.
///
/// It quotes as much as every host can receive (RFC 1812 4.3.2.3, RFC 4443 2.4).
pub fn unreachable(packet: &ParsedFrame<'_>, mac: Mac) -> Vec<u8> {
    let version = packet.layout().version();
    let ([kind, code], pointer) = match version {
        _ if packet.is(UDP) => (port_unreachable(version), 0),
        V4 => ([3, 2], 0),
        V6 => ([4, 1], 6),
    };
    let room = match version {
        V4 => 576 - 28,
        V6 => 1280 - 48,
    };
    let quote = &packet.bytes()[ETHERNET_LEN..];
    let header = [kind, code, 0, 0, 0, 0, 0, pointer];
    packet.answer(
        mac,
        version.icmp(),
        &[&header, &quote[..quote.len().min(room)]],
    )
}

/// Whether a whole frame of [`Kind::GroupQuery`] is well formed, and has crossed no router.
pub fn is_valid_group_query(frame: &ParsedFrame<'_>) -> bool {
    let (layout, query) = (frame.layout(), frame.transport());
    let options = &frame.bytes()[layout.version().header_end()..layout.transport_offset()];
    // The only option that a query may have is the router alert, which IPv6 pads on either side.
    let is_well_formed = match frame.source() {
        IpAddr::V4(_) => {
            matches!(options, [] | [0x94, 4, 0, 0])
                && has_query_length(query, 8, 4)
                && Sum::of(query).finish() == 0
        }
        IpAddr::V6(source) => {
            frame.bytes()[v6::NEXT_HEADER] == HOP_BY_HOP
                && matches!(
                    options,
                    [_, 0, 5, 2, 0, 0, 0 | 1, 0] | [_, 0, 0 | 1, 0, 5, 2, 0, 0]
                )
                && source.is_unicast_link_local()
                && has_query_length(query, 24, 16)
        }
    };
    is_well_formed && frame.hop_limit() == 1 && frame.destination().is_multicast()
}

/// A query is either the old, fixed one, or that and a counted list of sources.
fn has_query_length(query: &[u8], fixed_len: usize, address_len: usize) -> bool {
    match query.get(fixed_len..) {
        Some([]) => true,
        Some(rest @ [_, _, _, _, sources @ ..]) => {
            sources.len() == usize::from(BE::read_u16(&rest[2..])) * address_len
        }
        _ => false,
    }
}
