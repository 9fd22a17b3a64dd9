//! TCP segments from and to bytes.
//!
//! The fixed headers are handled here, at a quarter of the cost of smoltcp's representations.

use std::net::IpAddr;

pub(crate) use smoltcp::wire::TcpControl as Control;
use smoltcp::wire::TcpOption;
use usnet_packet::{Checksum, Offload, protocol};

use crate::seq::{Seq, Span, count};
use crate::{Flow, Packet};

/// A TCP header without options.
const BARE_LEN: usize = 20;
const MAX_OPTIONS_LEN: usize = 40;
/// The timestamps option starts so, as RFC 7323, appendix A, recommends: padding, kind and length.
const TIMESTAMPS_PREFIX: [u8; 4] = [1, 1, 8, 10];
pub(crate) const TIMESTAMPS_LEN: u16 = 12;
const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
/// RFC 7323, 2.3.
pub(crate) const MAX_WINDOW_SHIFT: u8 = 14;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const ECE: u8 = 0x40;
const CWR: u8 = 0x80;

/// The ECN field of the TOS byte (RFC 3168, 5). Both bits say that congestion was experienced.
pub(crate) const ECN_MASK: u8 = 0b11;
/// ECT(0): a router may mark this packet where it would otherwise drop it.
pub(crate) const ECN_CAPABLE: u8 = 0b10;

/// TSval and TSecr (RFC 7323, 3.2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TimestampsOption {
    pub(crate) value: u32,
    pub(crate) echo: u32,
}

/// The fields of the IP header that a socket chooses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IpFields {
    pub(crate) ttl: u8,
    pub(crate) tos: u8,
}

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
    /// ECN-Echo and Congestion Window Reduced (RFC 3168, 6.1).
    pub(crate) ece: bool,
    pub(crate) cwr: bool,
    pub(crate) timestamps: Option<TimestampsOption>,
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
            ece: false,
            cwr: false,
            timestamps: None,
            offer: Offer::default(),
            sacks: [None; 3],
        }
    }

    #[inline]
    fn parse_options(&mut self, mut bytes: &[u8]) -> Option<()> {
        if let ([TIMESTAMPS_PREFIX, value, echo, ..], _) = bytes.as_chunks() {
            self.timestamps = Some(TimestampsOption {
                value: u32::from_be_bytes(*value),
                echo: u32::from_be_bytes(*echo),
            });
            bytes = &bytes[TIMESTAMPS_LEN.into()..];
        }
        match bytes {
            [] => Some(()),
            rest => self.parse_other_options(rest),
        }
    }

    #[inline(never)]
    fn parse_other_options(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let option;
            (bytes, option) = TcpOption::parse(bytes).ok()?;
            match option {
                TcpOption::EndOfList => break,
                TcpOption::MaxSegmentSize(mss) => self.offer.mss = Some(mss),
                TcpOption::WindowScale(shift) => {
                    self.offer.window_shift = Some(shift.min(MAX_WINDOW_SHIFT));
                }
                TcpOption::SackPermitted => self.offer.sack = true,
                TcpOption::TimeStamp { tsval, tsecr } => {
                    self.timestamps = Some(TimestampsOption {
                        value: tsval,
                        echo: tsecr,
                    });
                }
                TcpOption::SackRange(blocks) => {
                    let span = |(start, end)| Span {
                        start: Seq(start),
                        end: Seq(end),
                    };
                    self.sacks = blocks.map(|block| block.map(span));
                }
                _ => {}
            }
        }
        Some(())
    }

    /// Returns their length, with the padding that the zeros in `bytes` provide.
    #[inline]
    fn emit_options(&self, bytes: &mut [u8]) -> usize {
        let mut len = 0;
        if let Some(TimestampsOption { value, echo }) = self.timestamps {
            let words = [TIMESTAMPS_PREFIX, value.to_be_bytes(), echo.to_be_bytes()];
            len = TIMESTAMPS_LEN.into();
            bytes[..len].copy_from_slice(words.as_flattened());
        }
        if self.control == Control::Syn || self.sacks[0].is_some() {
            len += self.emit_other_options(&mut bytes[len..]);
        }
        len
    }

    #[inline(never)]
    fn emit_other_options(&self, bytes: &mut [u8]) -> usize {
        let room = bytes.len();
        let blocks = self.sacks.map(|sack| sack.map(|s| (s.start.0, s.end.0)));
        let options = match self.control {
            Control::Syn => [
                self.offer.mss.map(TcpOption::MaxSegmentSize),
                self.offer.window_shift.map(TcpOption::WindowScale),
                self.offer.sack.then_some(TcpOption::SackPermitted),
            ],
            _ => [Some(TcpOption::SackRange(blocks)), None, None],
        };
        let rest = (options.iter().flatten()).fold(bytes, |rest, option| option.emit(rest));
        (room - rest.len()).next_multiple_of(4)
    }

    /// Writes all but the options, which take `options_len` bytes, and the checksum.
    #[expect(clippy::cast_possible_truncation, reason = "headers are short")]
    fn emit(&self, flow: &Flow, options_len: usize, bytes: &mut [u8]) {
        let control = match self.control {
            Control::None => 0,
            Control::Psh => PSH,
            Control::Syn => SYN,
            Control::Fin => FIN,
            Control::Rst => RST,
        };
        bytes[0..2].copy_from_slice(&flow.local.port().to_be_bytes());
        bytes[2..4].copy_from_slice(&flow.remote.port().to_be_bytes());
        bytes[4..8].copy_from_slice(&self.seq.0.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.ack.unwrap_or_default().0.to_be_bytes());
        bytes[12] = ((BARE_LEN + options_len) << 2) as u8;
        let flag = |bit, is_set| if is_set { bit } else { 0 };
        bytes[13] =
            control | flag(ACK, self.ack.is_some()) | flag(ECE, self.ece) | flag(CWR, self.cwr);
        bytes[14..16].copy_from_slice(&self.window.to_be_bytes());
    }
}

/// A received segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment<'a> {
    pub(crate) header: Header,
    pub(crate) payload: &'a [u8],
    /// Whether a router marked its packet with Congestion Experienced.
    pub(crate) is_marked: bool,
}

impl<'a> Segment<'a> {
    /// The checksum is not looked at.
    #[inline]
    pub(crate) fn parse(
        from: IpAddr,
        to: IpAddr,
        tos: u8,
        bytes: &'a [u8],
    ) -> Option<(Flow, Self)> {
        let (fixed, rest) = bytes.split_first_chunk::<BARE_LEN>()?;
        let short = |at: usize| u16::from_be_bytes([fixed[at], fixed[at + 1]]);
        let seq = |at: usize| {
            Seq(u32::from_be_bytes(
                [0, 1, 2, 3].map(|byte| fixed[at + byte]),
            ))
        };
        let (from_port, to_port, flags) = (short(0), short(2), fixed[13]);
        if from.is_ipv4() != to.is_ipv4() || from_port == 0 || to_port == 0 {
            return None;
        }
        let options_len = (usize::from(fixed[12] >> 4) * 4).checked_sub(BARE_LEN)?;
        let (options, payload) = rest.split_at_checked(options_len)?;
        let control = match flags & (SYN | FIN | RST) {
            0 if flags & PSH == 0 => Control::None,
            0 => Control::Psh,
            SYN => Control::Syn,
            FIN => Control::Fin,
            RST => Control::Rst,
            _ => return None,
        };
        let ack = (flags & ACK != 0).then_some(seq(8));
        let mut header = Header::new(control, seq(4), ack, short(14));
        header.ece = flags & ECE != 0;
        header.cwr = flags & CWR != 0;
        header.parse_options(options)?;
        let flow = Flow::new((to, to_port), (from, from_port));
        let is_marked = tos & ECN_MASK == ECN_MASK;
        Some((
            flow,
            Self {
                header,
                payload,
                is_marked,
            },
        ))
    }

    /// The sequence numbers that it takes up, a SYN or FIN included.
    pub(crate) fn span(&self) -> Span {
        let len = count(self.payload.len() + self.header.control.len());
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

/// The IP and TCP headers of a segment to send.
pub(crate) struct Outgoing<'a> {
    flow: &'a Flow,
    /// Either IP header ends where the TCP header starts.
    bytes: [u8; IPV6_LEN + BARE_LEN + MAX_OPTIONS_LEN],
    start: usize,
    end: usize,
}

impl<'a> Outgoing<'a> {
    /// For `len` bytes of data.
    pub(crate) fn new(flow: &'a Flow, ip: IpFields, header: &Header, len: usize) -> Self {
        let mut outgoing = Self::blank(flow);
        outgoing.emit(ip, header, len);
        outgoing
    }

    #[inline]
    pub(crate) fn blank(flow: &'a Flow) -> Self {
        Self {
            flow,
            bytes: [0; _],
            start: 0,
            end: 0,
        }
    }

    /// Writes the headers for `len` bytes of data.
    #[inline(always)]
    pub(crate) fn emit(&mut self, fields: IpFields, header: &Header, len: usize) {
        let (ip, tcp) = self.bytes.split_at_mut(IPV6_LEN);
        let options_len = header.emit_options(&mut tcp[BARE_LEN..]);
        header.emit(self.flow, options_len, tcp);
        let tcp_len = BARE_LEN + options_len;
        self.start = IPV6_LEN - Self::emit_ip(self.flow, fields, tcp_len + len, ip);
        self.end = IPV6_LEN + tcp_len;
    }

    /// Makes the headers serve for another segment of the same length.
    pub(crate) fn set_seq(&mut self, seq: Seq) {
        self.bytes[IPV6_LEN..][4..8].copy_from_slice(&seq.0.to_be_bytes());
    }

    /// The link cuts the data into segments of `segment_size`, unless that is 0.
    #[inline]
    pub(crate) fn packet<'b>(&'b self, payload: [&'b [u8]; 2], segment_size: u16) -> Packet<'b> {
        Packet {
            flow: self.flow,
            headers: &self.bytes[self.start..self.end],
            payload,
            offload: Offload {
                checksum: Checksum::Pending,
                segment_size,
            },
        }
    }

    pub(crate) fn without_data(&self) -> Packet<'_> {
        self.packet([&[]; 2], 0)
    }

    /// Writes the IP header for `len` bytes of TCP at the end of `bytes`, and returns its length.
    #[inline]
    #[expect(
        clippy::cast_possible_truncation,
        reason = "packets are planned to fit"
    )]
    fn emit_ip(flow: &Flow, fields: IpFields, len: usize, bytes: &mut [u8]) -> usize {
        let IpFields { ttl, tos } = fields;
        match (flow.local.ip(), flow.remote.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut words = [
                    0x4500_0000 | u32::from(tos) << 16 | (IPV4_LEN + len) as u32,
                    // Don't fragment.
                    0x0000_4000,
                    u32::from_be_bytes([ttl, protocol::TCP, 0, 0]),
                    from.to_bits(),
                    to.to_bits(),
                ];
                let sum: u64 = words.iter().copied().map(u64::from).sum();
                words[2] |= 0xfffe - ((sum - 1) % 0xffff) as u32;
                let words = words.map(u32::to_be_bytes);
                bytes[IPV6_LEN - IPV4_LEN..].copy_from_slice(words.as_flattened());
                IPV4_LEN
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let [high, low] = (len as u16).to_be_bytes();
                bytes[..4].copy_from_slice(&(0x6000_0000 | u32::from(tos) << 20).to_be_bytes());
                bytes[4..8].copy_from_slice(&[high, low, protocol::TCP, ttl]);
                bytes[8..24].copy_from_slice(&from.octets());
                bytes[24..].copy_from_slice(&to.octets());
                IPV6_LEN
            }
            _ => unreachable!("a flow has one family"),
        }
    }
}

#[cfg(test)]
mod tests {
    use smoltcp::phy::ChecksumCapabilities;
    use smoltcp::wire::{TcpPacket, TcpRepr, TcpTimestampRepr};

    use super::*;

    #[test]
    fn parsing_agrees_with_smoltcp() {
        let (mut random, mut parsed) = (fastrand::Rng::with_seed(0), 0);
        let address = IpAddr::from([192, 0, 2, 1]);
        for _ in 0..100_000 {
            // Small bytes make plausible options.
            let len = random.usize(..70);
            let byte = |at| random.u8(..) >> if at < BARE_LEN { 0 } else { 5 };
            let bytes: Vec<_> = (0..len).map(byte).collect();
            let (packet, ignored) = (
                TcpPacket::new_unchecked(&bytes),
                ChecksumCapabilities::ignored(),
            );
            let theirs = TcpRepr::parse(&packet, &address.into(), &address.into(), &ignored).ok();
            let ours = Segment::parse(address, address, 0, &bytes);
            assert_eq!(ours.is_some(), theirs.is_some(), "{bytes:?}");
            if let (
                Some((
                    flow,
                    Segment {
                        header, payload, ..
                    },
                )),
                Some(theirs),
            ) = (ours, theirs)
            {
                let ours = TcpRepr {
                    src_port: flow.remote.port(),
                    dst_port: flow.local.port(),
                    control: header.control,
                    seq_number: header.seq.into(),
                    ack_number: header.ack.map(Seq::into),
                    window_len: header.window,
                    window_scale: header.offer.window_shift,
                    max_seg_size: header.offer.mss,
                    sack_permitted: header.offer.sack,
                    sack_ranges: header.sacks.map(|sack| sack.map(|s| (s.start.0, s.end.0))),
                    timestamp: (header.timestamps)
                        .map(|option| TcpTimestampRepr::new(option.value, option.echo)),
                    payload,
                };
                assert_eq!(ours, theirs);
                parsed += 1;
            }
        }
        assert!(parsed > 1000, "{parsed}");
    }
}
