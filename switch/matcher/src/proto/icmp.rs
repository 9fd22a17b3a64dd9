//! ICMP of both versions: ping, and errors.

use std::net::IpAddr;

use byteorder::{BE, ByteOrder};
use usnet_packet::IpVersion::{self, V4, V6};
use usnet_packet::protocol::{FRAGMENT, IGMP, TCP};

use crate::address::{Address, Tuple};
use crate::inbound::Owner;
use crate::matcher::seconds;
use crate::packet::{Direction, Packet};
use crate::proto::emit::{Header, emit};
use crate::route::{Outcome, Route};
use crate::tables::{FlowKey, Site};
use crate::verdict::Origin;
use crate::{DropReason, Matcher, StackId, Ticket};

/// What a packet is, as far as ICMP and its relatives go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    NotIcmp,
    EchoRequest,
    EchoReply,
    Error,
    /// Neighbour discovery, without redirects.
    Neighbor,
    /// IGMP or MLD.
    Membership,
    /// What else only a router sends: redirects, source quench and IPv4's router advertisements.
    Redirect,
    Other,
}

impl Kind {
    #[inline]
    pub(crate) fn of(packet: &Packet<'_>) -> Self {
        let version = packet.layout.version();
        if packet.is(version.icmp()) {
            Self::of_type(version, packet.transport()[0])
        } else if packet.is(IGMP) {
            Self::Membership
        } else {
            Self::NotIcmp
        }
    }

    fn of_type(version: IpVersion, kind: u8) -> Self {
        match (version, kind) {
            (V4, 8) | (V6, 128) => Self::EchoRequest,
            (V4, 0) | (V6, 129) => Self::EchoReply,
            (V4, 3 | 11 | 12) | (V6, 1..=4) => Self::Error,
            (V6, 133..=136) => Self::Neighbor,
            (V6, 130..=132 | 143) => Self::Membership,
            (V4, 4 | 5 | 9) | (V6, 137) => Self::Redirect,
            _ => Self::Other,
        }
    }
}

/// The checked fields of an ICMP error. Nothing else of it is passed on.
pub(crate) struct Quote {
    /// The error's type and code, no checksum, and its MTU or pointer.
    error: [u8; 8],
    /// Of the packet that caused it.
    header: Header,
    len: u16,
    transport: [u8; 8],
}

impl Quote {
    pub(crate) fn parse(error: &Packet<'_>) -> Result<Self, DropReason> {
        let version = error.layout.version();
        let quoted = error.payload();
        let parsed = match version {
            V4 => parse_v4(quoted),
            V6 => parse_v6(quoted),
        };
        let (header, len, rest) = parsed.ok_or(DropReason::Malformed)?;
        Ok(Self {
            error: check_error(version, error.transport()).ok_or(DropReason::UnwantedIcmp)?,
            header,
            len,
            transport: *rest.first_chunk().ok_or(DropReason::Malformed)?,
        })
    }

    pub(crate) fn says_port_is_closed(&self) -> bool {
        self.error[..2] == port_unreachable(self.version())
    }

    fn version(&self) -> IpVersion {
        if self.header.source.is_v4() { V4 } else { V6 }
    }

    fn is_of_icmp(&self) -> bool {
        self.header.protocol == self.version().icmp()
    }

    /// The ends of the quoted packet, which was going in `direction`.
    pub(crate) fn tuple(&self, direction: Direction) -> Tuple {
        let Header {
            source,
            destination,
            protocol,
            ..
        } = self.header;
        Tuple::new(
            direction,
            source,
            destination,
            protocol,
            self.is_of_icmp(),
            &self.transport,
        )
    }
}

pub(super) fn port_unreachable(version: IpVersion) -> [u8; 2] {
    match version {
        V4 => [3, 3],
        V6 => [1, 4],
    }
}

/// The header of an error of a known type and code, with its unused bytes cleared.
fn check_error(version: IpVersion, header: &[u8]) -> Option<[u8; 8]> {
    let (kind, code, word) = (header[0], header[1], BE::read_u32(&header[4..]));
    let word = match (version, kind, code) {
        // Too big: a router may leave IPv4's MTU out, but no link has less than these.
        (V4, 3, 4) if !(1..68).contains(&(word & 0xffff)) => word & 0xffff,
        (V6, 2, 0) if word >= 1280 => word,
        // Unreachable, and time exceeded.
        (V4, 3, 0..=3 | 5..=15) | (V6, 1, 0..=8) | (V4, 11, 0..=1) | (V6, 3, 0..=1) => 0,
        // Parameter problem, with a pointer.
        (V4, 12, 0..=2) => word & 0xff00_0000,
        (V6, 4, 0..=10) => word.min(1280),
        _ => return None,
    };
    let [a, b, c, d] = word.to_be_bytes();
    Some([kind, code, 0, 0, a, b, c, d])
}

/// A quoted header, the length that it gives to what follows, and what is left of that.
fn parse_v4(quoted: &[u8]) -> Option<(Header, u16, &[u8])> {
    let fixed = quoted.first_chunk::<20>()?;
    let is_first = BE::read_u16(&fixed[6..]) & 0x1fff == 0;
    if !(0x45..=0x4f).contains(&fixed[0]) || !is_first {
        return None;
    }
    let header_len = (fixed[0] & 0xf) * 4;
    let address = |at| Address::from(IpAddr::V4(BE::read_u32(&fixed[at..]).into()));
    let header = Header {
        hop_limit: fixed[8],
        ..Header::new(address(12), address(16), fixed[9])
    };
    let len = BE::read_u16(&fixed[2..]).checked_sub(header_len.into())?;
    Some((header, len, quoted.get(header_len.into()..)?))
}

fn parse_v6(quoted: &[u8]) -> Option<(Header, u16, &[u8])> {
    let (fixed, mut rest) = quoted.split_first_chunk::<40>()?;
    let address = |at| Address::from(IpAddr::V6(BE::read_u128(&fixed[at..]).into()));
    let mut header = Header {
        hop_limit: fixed[7],
        ..Header::new(address(8), address(24), fixed[6])
    };
    if let (FRAGMENT, &[protocol, _, 0, 0..8, _, _, _, _, ref data @ ..]) = (header.protocol, rest)
    {
        (header.protocol, rest) = (protocol, data);
    }
    let is_v6 = fixed[0] >> 4 == 6 && !header.source.is_v4() && !header.destination.is_v4();
    is_v6.then_some((header, BE::read_u16(&fixed[4..]), rest))
}

impl Matcher {
    pub(crate) fn answer_ping(&mut self, request: &Packet<'_>, to: Origin) -> Outcome {
        request.verify()?;
        let version = request.layout.version();
        let kind = match version {
            V4 => 0,
            V6 => 129,
        };
        self.build_answer(
            request,
            version.icmp(),
            &[&[kind, 0, 0, 0], &request.transport()[4..]],
        );
        Ok(self.outbox.send_built(to, None))
    }

    /// Rebuilds an error for the stack that sent the packet that it quotes.
    pub(crate) fn icmp_error_arrives(
        &mut self,
        packet: &Packet<'_>,
        site: Site,
        ticket: Ticket,
    ) -> Outcome {
        packet.verify()?;
        let quote = Quote::parse(packet)?;
        let tuple = quote.tuple(Direction::Out);
        let can_have_flow = !quote.is_of_icmp()
            || Kind::of_type(quote.version(), quote.transport[0]) == Kind::EchoRequest;
        DropReason::UnknownIcmpError.unless(can_have_flow && tuple.local == packet.destination)?;
        let flow = self
            .flows
            .find(FlowKey::new(site, &tuple), seconds(self.now));
        let stack = match self.owner(site, &tuple, flow) {
            Owner::Flow(stack) => stack,
            // A listener has no flows to go by, except that the kernel's connections have.
            Owner::Listener(stack, _) if stack != StackId::KERNEL || tuple.protocol != TCP => stack,
            Owner::Elsewhere(stack) => return Route::handover(stack, ticket),
            _ => return Err(DropReason::UnknownIcmpError),
        };
        let mut quoted = Vec::with_capacity(40);
        quote.header.emit(quote.len.max(8).into(), &mut quoted);
        let header = Header::new(packet.source, packet.destination, packet.layout.protocol());
        let parts = [&quote.error[..], &quoted, &quote.transport];
        emit(
            [&self.config.mac, &packet.bytes[6..12]],
            header,
            &parts,
            &mut self.outbox.built,
        );
        Ok(self.outbox.send_built(Origin::Stack(stack), None))
    }
}
