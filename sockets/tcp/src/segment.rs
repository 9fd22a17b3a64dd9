//! TCP segments from and to bytes.

use std::net::IpAddr;

use smoltcp::phy::ChecksumCapabilities;
pub(crate) use smoltcp::wire::TcpControl as Control;
use smoltcp::wire::{IpProtocol, IpRepr, TcpPacket, TcpRepr};
use usnet_packet::{Checksum, Offload};

use crate::seq::{Seq, Span, count};
use crate::{Blocked, Flow, Link, Packet};

/// IPv6 and TCP headers with every option that we send.
const MAX_HEADERS_LEN: usize = 100;

/// The options of a SYN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) mss: Option<u16>,
    pub(crate) window_shift: Option<u8>,
    pub(crate) sack: bool,
}

/// A TCP header, less its ports.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) control: Control,
    pub(crate) seq: Seq,
    pub(crate) ack: Option<Seq>,
    pub(crate) window: u16,
    pub(crate) offer: Offer,
    pub(crate) sacks: [Option<Span>; 3],
}

impl Header {
    pub(crate) fn new(control: Control, seq: Seq, ack: Option<Seq>, window: u16) -> Self {
        Self {
            control,
            seq,
            ack,
            window,
            offer: Offer::default(),
            sacks: [None; 3],
        }
    }

    fn repr(&self, flow: &Flow) -> TcpRepr<'static> {
        TcpRepr {
            src_port: flow.local.port(),
            dst_port: flow.remote.port(),
            control: self.control,
            seq_number: self.seq.into(),
            ack_number: self.ack.map(Seq::into),
            window_len: self.window,
            window_scale: self.offer.window_shift,
            max_seg_size: self.offer.mss,
            sack_permitted: self.offer.sack,
            sack_ranges: self.sacks.map(|sack| sack.map(|s| (s.start.0, s.end.0))),
            timestamp: None,
            payload: &[],
        }
    }
}

/// Data that lies in pieces: `len` bytes, starting `skip` bytes into them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Payload<'a> {
    pieces: &'a [&'a [u8]],
    skip: usize,
    pub(crate) len: u32,
}

impl<'a> Payload<'a> {
    pub(crate) fn new(pieces: &'a [&'a [u8]], skip: usize) -> Self {
        let len = count(pieces.iter().map(|piece| piece.len()).sum::<usize>() - skip);
        Self { pieces, skip, len }
    }

    /// At most `len` bytes, from `offset` on.
    pub(crate) fn part(self, offset: u32, len: u32) -> Self {
        Self {
            pieces: self.pieces,
            skip: self.skip + offset as usize,
            len: len.min(self.len.saturating_sub(offset)),
        }
    }

    pub(crate) fn append_to(self, bytes: &mut Vec<u8>) {
        let (mut skip, mut left) = (self.skip, self.len as usize);
        for piece in self.pieces {
            let rest = piece.get(skip..).unwrap_or_default();
            let wanted = &rest[..left.min(rest.len())];
            bytes.extend_from_slice(wanted);
            skip = skip.saturating_sub(piece.len());
            left -= wanted.len();
        }
    }
}

/// A received segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment<'a> {
    pub(crate) header: Header,
    pub(crate) payload: Payload<'a>,
}

impl<'a> Segment<'a> {
    /// The header must lie whole in the first piece. The checksum is not looked at.
    pub(crate) fn parse(from: IpAddr, to: IpAddr, pieces: &'a [&'a [u8]]) -> Option<(Flow, Self)> {
        if from.is_ipv4() != to.is_ipv4() {
            return None;
        }
        let packet = TcpPacket::new_unchecked(*pieces.first()?);
        let checksums = ChecksumCapabilities::ignored();
        let repr = TcpRepr::parse(&packet, &from.into(), &to.into(), &checksums).ok()?;

        let span = |(start, end)| Span {
            start: Seq(start),
            end: Seq(end),
        };
        let header = Header {
            control: repr.control,
            seq: repr.seq_number.into(),
            ack: repr.ack_number.map(Seq::from),
            window: repr.window_len,
            offer: Offer {
                mss: repr.max_seg_size,
                window_shift: repr.window_scale,
                sack: repr.sack_permitted,
            },
            sacks: repr.sack_ranges.map(|range| range.map(span)),
        };
        let payload = Payload::new(pieces, packet.header_len().into());
        let flow = Flow::new((to, repr.dst_port), (from, repr.src_port));
        Some((flow, Self { header, payload }))
    }

    /// The sequence numbers that it takes up, a SYN or FIN included.
    pub(crate) fn span(&self) -> Span {
        let len = self.payload.len + count(self.header.control.len());
        Span::new(self.header.seq, len)
    }

    /// The answer of a port with no such connection (RFC 9293, 3.10.7.1).
    pub(crate) fn refusal(&self) -> Option<Header> {
        match (self.header.control, self.header.ack) {
            (Control::Rst, _) => None,
            (_, Some(ack)) => Some(Header::new(Control::Rst, ack, None, 0)),
            (_, None) => Some(Header::new(Control::Rst, Seq(0), Some(self.span().end), 0)),
        }
    }
}

/// A segment to send.
pub(crate) struct Outgoing<'a> {
    pub(crate) flow: &'a Flow,
    pub(crate) ttl: u8,
    pub(crate) header: &'a Header,
    pub(crate) payload: [&'a [u8]; 2],
    pub(crate) segment_size: u16,
}

impl<'a> Outgoing<'a> {
    pub(crate) fn bare(flow: &'a Flow, ttl: u8, header: &'a Header) -> Self {
        Self {
            flow,
            ttl,
            header,
            payload: [&[]; 2],
            segment_size: 0,
        }
    }

    pub(crate) fn send<T>(
        &self,
        link: &mut impl Link<T>,
        context: Option<&mut T>,
    ) -> Result<(), Blocked> {
        let mut headers = [0; MAX_HEADERS_LEN];
        let len = self.emit_headers(&mut headers);
        let packet = Packet {
            flow: self.flow,
            headers: &headers[..len],
            payload: self.payload,
            offload: Offload {
                checksum: Checksum::Pending,
                segment_size: self.segment_size,
            },
        };
        link.send(context, &packet)
    }

    fn emit_headers(&self, bytes: &mut [u8; MAX_HEADERS_LEN]) -> usize {
        let (from, to) = (self.flow.local.ip().into(), self.flow.remote.ip().into());
        let tcp = self.header.repr(self.flow);
        let tcp_len = tcp.header_len();
        let len = tcp_len + self.payload[0].len() + self.payload[1].len();
        let ip = IpRepr::new(from, to, IpProtocol::Tcp, len, self.ttl);
        let (ip_bytes, tcp_bytes) = bytes.split_at_mut(ip.header_len());
        ip.emit(ip_bytes, &ChecksumCapabilities::default());
        let mut packet = TcpPacket::new_unchecked(&mut tcp_bytes[..tcp_len]);
        tcp.emit(&mut packet, &from, &to, &ChecksumCapabilities::ignored());
        ip.header_len() + tcp_len
    }
}
