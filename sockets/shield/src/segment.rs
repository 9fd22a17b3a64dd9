//! The segments that the proxy reads and writes itself.
//!
//! A [`Header`] can hold no more than the fixed form of inner frames allows, so there is no way to
//! say SACK, URG or ECN to the kernel.

use std::net::SocketAddr;

use smoltcp::wire::TcpOption;
use usnet_packet::tcp::{ACK, FIN, Flags, RST, SYN};
use usnet_packet::{Checksum, ETHERNET_LEN, Offload, ParsedFrame, ip, protocol};
use usnet_tcp::Flow;
use usnet_tcp::proxying::Seq;

use crate::legs::Reply;
use crate::{Hop, Leg};

/// A TCP header without options.
const BARE_LEN: usize = 20;
/// How each option starts: with its padding, its kind and its length.
const MSS: [u8; 2] = [2, 4];
const WINDOW_SCALE: [u8; 3] = [1, 3, 3];
const TIMESTAMPS: [u8; 4] = [1, 1, 8, 10];
pub(crate) const TIMESTAMPS_LEN: u16 = 12;
/// The kinds of TCP-MD5 and TCP-AO.
const SIGNATURES: [u8; 2] = [19, 29];
/// RFC 7323, 2.3.
const MAX_WINDOW_SHIFT: u8 = 14;
/// Ethernet, IPv6, and TCP with all three options.
const MAX_HEADERS_LEN: usize = ETHERNET_LEN + 40 + BARE_LEN + 20;

/// The length of an IP and a TCP header without options.
pub(crate) fn headers_len(flow: &Flow) -> u16 {
    if flow.local.is_ipv4() { 40 } else { 60 }
}

/// TSval and TSecr (RFC 7323, 3.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timestamps {
    pub(crate) value: u32,
    pub(crate) echo: u32,
}

/// A TCP header, less its ports.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) flags: Flags,
    pub(crate) seq: Seq,
    pub(crate) ack: Seq,
    pub(crate) window: u16,
    pub(crate) mss: Option<u16>,
    pub(crate) window_shift: Option<u8>,
    pub(crate) timestamps: Option<Timestamps>,
}

impl Header {
    pub(crate) fn new(flags: u8, seq: Seq, ack: Seq) -> Self {
        Self {
            flags: Flags(flags),
            seq,
            ack,
            window: 0,
            mss: None,
            window_shift: None,
            timestamps: None,
        }
    }

    /// The reset that refuses the SYN numbered `seq`.
    pub(crate) fn refusal(seq: Seq) -> Self {
        Self::new(RST | ACK, Seq(0), seq + 1)
    }

    /// The headers of a frame for `leg` that carries `payload_len` bytes.
    #[inline]
    pub(crate) fn write(&self, leg: Leg, flow: &Flow, hop: Hop, payload_len: usize) -> Headers {
        let ((from_mac, from), (to_mac, to)) = match leg {
            Leg::Wire => ((hop.local, flow.local), (hop.next_hop, flow.remote)),
            Leg::Inner => ((hop.next_hop, flow.remote), (hop.local, flow.local)),
        };
        let ip = ip::Header::new(from.ip(), to.ip(), protocol::TCP);
        let start = ip.version().header_end();
        let mut headers = Headers {
            bytes: [0; _],
            len: start,
        };
        headers.push(from.port().to_be_bytes());
        headers.push(to.port().to_be_bytes());
        headers.push(self.seq.0.to_be_bytes());
        headers.push(self.ack.0.to_be_bytes());
        // The header's length, in words, is in the high half of this byte.
        let mut words = 0x50;
        words += 0x10 * (u8::from(self.mss.is_some()) + u8::from(self.window_shift.is_some()));
        words += 0x30 * u8::from(self.timestamps.is_some());
        headers.push([words, self.flags.0]);
        headers.push(self.window.to_be_bytes());
        // The checksum, and the urgent pointer.
        headers.push([0; 4]);
        if let Some(mss) = self.mss {
            headers.push(MSS);
            headers.push(mss.to_be_bytes());
        }
        if let Some(shift) = self.window_shift {
            headers.push(WINDOW_SCALE);
            headers.push([shift]);
        }
        if let Some(Timestamps { value, echo }) = self.timestamps {
            headers.push(TIMESTAMPS);
            headers.push(value.to_be_bytes());
            headers.push(echo.to_be_bytes());
        }
        ip.ethernet(from_mac, to_mac).write(&mut headers.bytes);
        let len = headers.len - start + payload_len;
        ip.write(len, &mut headers.bytes[ETHERNET_LEN..]);
        headers
    }

    /// A frame without data, to be sent later.
    pub(crate) fn reply(&self, leg: Leg, flow: &Flow, hop: Hop) -> Reply {
        Reply {
            link: hop.link,
            frame: self.write(leg, flow, hop, 0).bytes().to_vec(),
            offload: Offload::unsegmented(Checksum::Pending),
        }
    }
}

/// The Ethernet, IP and TCP headers of a frame, complete but for the TCP checksum.
pub(crate) struct Headers {
    bytes: [u8; MAX_HEADERS_LEN],
    len: usize,
}

impl Headers {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    fn push<const N: usize>(&mut self, field: [u8; N]) {
        self.bytes[self.len..][..N].copy_from_slice(&field);
        self.len += N;
    }
}

/// A received segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment<'a> {
    pub(crate) flow: Flow,
    pub(crate) header: Header,
    pub(crate) is_signed: bool,
    pub(crate) payload: &'a [u8],
}

impl<'a> Segment<'a> {
    /// The segment in a whole TCP `frame` that came from `leg`.
    #[inline]
    pub(crate) fn parse(leg: Leg, frame: &ParsedFrame<'a>) -> Option<Self> {
        let ([from_port, to_port], flags) = (frame.ports()?, frame.tcp_flags());
        let from = SocketAddr::new(frame.source(), from_port);
        let to = SocketAddr::new(frame.destination(), to_port);
        let (local, remote) = match leg {
            Leg::Wire => (to, from),
            Leg::Inner => (from, to),
        };
        let (transport, payload) = (frame.transport(), frame.payload());
        let header = transport.get(..transport.len() - payload.len())?;
        let (&[_, seq, ack, [.., high, low], _], options) =
            header.as_chunks::<4>().0.split_first_chunk()?;
        let [seq, ack] = [seq, ack].map(|bytes| Seq(u32::from_be_bytes(bytes)));
        let mut segment = Self {
            flow: Flow { local, remote },
            header: Header::new(flags.0, seq, ack),
            is_signed: false,
            payload,
        };
        segment.header.window = u16::from_be_bytes([high, low]);
        match *options {
            [] => {}
            [TIMESTAMPS, value, echo] => {
                let [value, echo] = [value, echo].map(u32::from_be_bytes);
                segment.header.timestamps = Some(Timestamps { value, echo });
            }
            _ => segment.parse_options(options.as_flattened())?,
        }
        (flags.are_valid() && from_port != 0 && to_port != 0).then_some(segment)
    }

    #[inline(never)]
    fn parse_options(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let option;
            (bytes, option) = TcpOption::parse(bytes).ok()?;
            match option {
                TcpOption::EndOfList => break,
                TcpOption::MaxSegmentSize(mss) => self.header.mss = Some(mss),
                TcpOption::WindowScale(shift) => {
                    self.header.window_shift = Some(shift.min(MAX_WINDOW_SHIFT));
                }
                TcpOption::TimeStamp { tsval, tsecr } => {
                    self.header.timestamps = Some(Timestamps {
                        value: tsval,
                        echo: tsecr,
                    });
                }
                TcpOption::Unknown { kind, .. } => self.is_signed |= SIGNATURES.contains(&kind),
                _ => {}
            }
        }
        Some(())
    }

    pub(crate) fn has(&self, flag: u8) -> bool {
        self.header.flags.any(flag)
    }

    /// Whether it takes up no sequence number.
    pub(crate) fn is_bare(&self) -> bool {
        self.payload.is_empty() && !self.has(SYN | FIN)
    }

    /// The reset for a segment whose acknowledgement fits nothing (RFC 9293, 3.10.7.1).
    pub(crate) fn reset(&self) -> Header {
        Header::new(RST, self.header.ack, Seq(0))
    }
}

/// A length in a frame as a length in sequence space.
pub(crate) fn count(len: usize) -> u32 {
    u32::try_from(len).unwrap_or(u32::MAX)
}
