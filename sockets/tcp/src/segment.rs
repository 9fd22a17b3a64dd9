//! TCP segments from and to bytes.
//!
//! The fixed headers are handled here, at a quarter of the cost of smoltcp's representations.

use std::net::IpAddr;

pub(crate) use smoltcp::wire::TcpControl as Control;
use smoltcp::wire::TcpOption;
use usnet_packet::{Checksum, Offload, protocol};

use crate::seq::{Seq, Span, count};
use crate::{Blocked, Flow, Link, Packet};

/// A TCP header without options.
const BARE_LEN: usize = 20;
/// Room for three SACK blocks, or for the options of a SYN.
const MAX_OPTIONS_LEN: usize = 28;
const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
/// RFC 7323, 2.3.
const MAX_WINDOW_SHIFT: u8 = 14;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;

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

    fn parse_options(&mut self, mut bytes: &[u8]) -> Option<()> {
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

    fn has_options(&self) -> bool {
        self.control == Control::Syn || self.sacks != [None; 3]
    }

    /// Returns their length, with the padding that the zeros in `bytes` provide.
    fn emit_options(&self, bytes: &mut [u8]) -> usize {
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
        (MAX_OPTIONS_LEN - rest.len()).next_multiple_of(4)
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
        bytes[13] = control | if self.ack.is_some() { ACK } else { 0 };
        bytes[14..16].copy_from_slice(&self.window.to_be_bytes());
    }
}

/// A received segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment<'a> {
    pub(crate) header: Header,
    pub(crate) payload: &'a [u8],
}

impl<'a> Segment<'a> {
    /// The checksum is not looked at.
    #[inline]
    pub(crate) fn parse(from: IpAddr, to: IpAddr, bytes: &'a [u8]) -> Option<(Flow, Self)> {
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
        if !options.is_empty() {
            header.parse_options(options)?;
        }
        let flow = Flow::new((to, to_port), (from, from_port));
        Some((flow, Self { header, payload }))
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
        // Either IP header ends where the TCP header starts.
        let mut headers = [0; IPV6_LEN + BARE_LEN + MAX_OPTIONS_LEN];
        let (ip, tcp) = headers.split_at_mut(IPV6_LEN);
        let options_len = match self.header.has_options() {
            true => self.header.emit_options(&mut tcp[BARE_LEN..]),
            false => 0,
        };
        self.header.emit(self.flow, options_len, tcp);
        let tcp_len = BARE_LEN + options_len;
        let ip_len = self.emit_ip(tcp_len + self.payload[0].len() + self.payload[1].len(), ip);
        let packet = Packet {
            flow: self.flow,
            headers: &headers[IPV6_LEN - ip_len..IPV6_LEN + tcp_len],
            payload: self.payload,
            offload: Offload {
                checksum: Checksum::Pending,
                segment_size: self.segment_size,
            },
        };
        link.send(context, &packet)
    }

    /// Writes the IP header for `len` bytes of TCP at the end of `bytes`, and returns its length.
    #[inline]
    #[expect(
        clippy::cast_possible_truncation,
        reason = "packets are planned to fit"
    )]
    fn emit_ip(&self, len: usize, bytes: &mut [u8]) -> usize {
        match (self.flow.local.ip(), self.flow.remote.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut words = [
                    0x4500_0000 | (IPV4_LEN + len) as u32,
                    // Don't fragment.
                    0x0000_4000,
                    u32::from_be_bytes([self.ttl, protocol::TCP, 0, 0]),
                    from.to_bits(),
                    to.to_bits(),
                ];
                let sum: u64 = words.iter().copied().map(u64::from).sum();
                words[2] |= (0xffff - sum % 0xffff) as u32 % 0xffff;
                let words = words.map(u32::to_be_bytes);
                bytes[IPV6_LEN - IPV4_LEN..].copy_from_slice(words.as_flattened());
                IPV4_LEN
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let [high, low] = (len as u16).to_be_bytes();
                bytes[..8].copy_from_slice(&[0x60, 0, 0, 0, high, low, protocol::TCP, self.ttl]);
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
    use smoltcp::wire::{TcpPacket, TcpRepr};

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
            let ours = Segment::parse(address, address, &bytes);
            assert_eq!(ours.is_some(), theirs.is_some(), "{bytes:?}");
            if let (Some((flow, Segment { header, payload })), Some(theirs)) = (ours, theirs) {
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
                    timestamp: theirs.timestamp,
                    payload,
                };
                assert_eq!(ours, theirs);
                parsed += 1;
            }
        }
        assert!(parsed > 1000, "{parsed}");
    }
}
