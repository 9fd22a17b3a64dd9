//! Transmit offloads: checksums, segmentation and VLAN tags.
//!
//! Like the card, this parses nothing. It trusts the context's lengths and sums over whatever the
//! driver left in the checksum fields, so a wrong seed gives a wrong checksum on the wire.

use crate::frame::{TYPE_OFFSET, be16, sum};
use crate::register_file::{field, is_set, low_word};
use crate::{Rule, Violation};

/// Anything shorter hangs the queue.
const SHORTEST_PACKET: usize = 17;
const LONGEST_FRAME: usize = 15_872;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    Udp,
    Tcp,
    Other,
}

/// The contents of a context descriptor.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    /// Where the IP header, the transport header and the payload start.
    ip: usize,
    transport: usize,
    payload: usize,
    is_v4: bool,
    protocol: Transport,
    segment_size: usize,
    vlan_tag: u16,
}

impl Context {
    pub(crate) fn slot(words: [u32; 4]) -> usize {
        usize::from(is_set(words[3], 4))
    }

    pub(crate) fn new(words: [u32; 4]) -> Self {
        let ip = field(words[0], 15, 9) as usize;
        let transport = ip + field(words[0], 8, 0) as usize;
        Self {
            ip,
            transport,
            payload: transport + field(words[3], 15, 8) as usize,
            is_v4: is_set(words[2], 10),
            protocol: match field(words[2], 12, 11) {
                0 => Transport::Udp,
                1 => Transport::Tcp,
                _ => Transport::Other,
            },
            segment_size: field(words[3], 31, 16) as usize,
            vlan_tag: low_word(words[0] >> 16),
        }
    }

    /// The length of the transport header without options, and where its checksum is.
    fn transport_layout(&self) -> (usize, usize) {
        if self.protocol == Transport::Tcp {
            (20, 16)
        } else {
            (8, 6)
        }
    }

    /// Turns a copy of the template headers into those of segment `number`.
    fn adjust_headers(&self, frame: &mut [u8], number: usize, is_last: bool) {
        const FIN_AND_PSH: u8 = 0x09;
        const CWR: u8 = 0x80;
        let (ip_len, transport_len) = (frame.len() - self.ip, frame.len() - self.transport);
        if self.is_v4 {
            let first_id = be16(frame, self.ip + 4).map_or(0, usize::from);
            put16(frame, self.ip + 2, ip_len);
            put16(frame, self.ip + 4, first_id + number);
        } else {
            put16(frame, self.ip + 4, ip_len - 40);
        }
        let header = &mut frame[self.transport..];
        if self.protocol == Transport::Udp {
            return put16(header, 4, transport_len);
        }
        let first = u32::from_be_bytes([header[4], header[5], header[6], header[7]]);
        let sequence = u64::from(first) + (number * self.segment_size) as u64;
        header[4..8].copy_from_slice(&sequence.to_be_bytes()[4..]);
        if number > 0 {
            header[13] &= !CWR;
        }
        if !is_last {
            header[13] &= !FIN_AND_PSH;
        }
    }
}

/// What the first data descriptor of a packet asks for.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    command: u32,
    options: u32,
}

impl Request {
    pub(crate) fn new(words: [u32; 4]) -> Self {
        Self {
            command: words[2],
            options: words[3],
        }
    }

    pub(crate) fn context_slot(self) -> usize {
        usize::from(is_set(self.options, 4))
    }

    pub(crate) fn segments(self) -> bool {
        is_set(self.command, 31)
    }

    fn tags(self) -> bool {
        is_set(self.command, 30)
    }

    pub(crate) fn checks_context(self) -> bool {
        is_set(self.options, 7)
    }

    fn sums_ip(self) -> bool {
        is_set(self.options, 8)
    }

    pub(crate) fn sums_transport(self) -> bool {
        is_set(self.options, 9)
    }

    /// Builds each frame of `packet` in `frame` and passes it to `emit`.
    pub(crate) fn make_frames(
        self,
        context: Option<Context>,
        vlan_type: u32,
        packet: &mut Vec<u8>,
        frame: &mut Vec<u8>,
        mut emit: impl FnMut(&mut Vec<u8>),
    ) -> Result<(), Violation> {
        let needs_context =
            self.segments() || self.tags() || self.sums_ip() || self.sums_transport();
        if self.checks_context() && context.is_none_or(|context| context.ip < 14) {
            let problem = "the context to check a packet by has no Ethernet header";
            return Err(Violation::new(Rule::Descriptor, problem));
        }
        let context = context.filter(|_| needs_context);
        let problem = match context {
            None if needs_context => Some("an offload names a context that was never written"),
            None => None,
            Some(context) => self.context_problem(&context, packet.len()),
        };
        if let Some(problem) =
            problem.or_else(|| self.length_problem(context.as_ref(), packet.len()))
        {
            return Err(Violation::new(Rule::Descriptor, problem));
        }
        match context {
            None => emit(packet),
            Some(context) if !self.segments() => {
                self.finish(&context, vlan_type, packet, 0);
                emit(packet);
            }
            Some(context) => {
                let (headers, payload) = packet.split_at(context.payload);
                let pieces = payload.chunks(context.segment_size);
                let last = pieces.len() - 1;
                for (number, piece) in pieces.enumerate() {
                    frame.clear();
                    frame.extend_from_slice(headers);
                    frame.extend_from_slice(piece);
                    context.adjust_headers(frame, number, number == last);
                    // The driver's seed leaves out the length, which differs between segments.
                    let length = frame.len() - context.transport;
                    self.finish(&context, vlan_type, frame, length as u64);
                    emit(frame);
                }
            }
        }
        Ok(())
    }

    fn context_problem(self, context: &Context, len: usize) -> Option<&'static str> {
        let sums = self.sums_ip() || self.sums_transport();
        let ip_header = context.transport - context.ip;
        let (transport_header, _) = context.transport_layout();
        let segments = self.segments();
        let checks = [
            (
                sums && (context.ip < 14 || ip_header < 20 || context.transport > len),
                "MACLEN and IPLEN do not fit the packet",
            ),
            (
                self.sums_ip() && !context.is_v4,
                "IXSM with a context that is not IPv4",
            ),
            (
                self.sums_transport() && context.protocol == Transport::Other,
                "TXSM with a context that is neither TCP nor UDP",
            ),
            (
                self.sums_transport() && context.transport + transport_header > len,
                "TXSM without a whole transport header",
            ),
            (segments && !self.sums_transport(), "TSE without TXSM"),
            (
                segments && context.is_v4 && !self.sums_ip(),
                "TSE for IPv4 without IXSM",
            ),
            (
                segments && !context.is_v4 && ip_header < 40,
                "TSE for IPv6 with IPLEN under 40",
            ),
            (
                segments && context.payload < context.transport + transport_header,
                "TSE with too small an L4LEN",
            ),
            (
                segments && (context.segment_size == 0 || context.payload >= len),
                "TSE without an MSS or a payload",
            ),
        ];
        checks
            .into_iter()
            .find_map(|(failed, problem)| failed.then_some(problem))
    }

    fn length_problem(self, context: Option<&Context>, len: usize) -> Option<&'static str> {
        let (payload_len, frame_len) = match context {
            Some(context) if self.segments() => (
                len - context.payload,
                len.min(context.payload + context.segment_size),
            ),
            _ => (len, len),
        };
        if len < SHORTEST_PACKET {
            Some("a packet of under 17 bytes")
        } else if frame_len > LONGEST_FRAME {
            Some("a frame of over 15.5 KiB")
        } else if field(self.options, 31, 14) as usize != payload_len {
            Some("PAYLEN disagrees with the buffers")
        } else if !is_set(self.command, 25) {
            Some("IFCS is clear, so the frame would have no CRC")
        } else {
            None
        }
    }

    fn finish(self, context: &Context, vlan_type: u32, frame: &mut Vec<u8>, seed: u64) {
        if self.sums_ip() {
            let checksum = !sum(&frame[context.ip..context.transport], 0);
            put16(frame, context.ip + 10, checksum.into());
        }
        if self.sums_transport() {
            let checksum = match !sum(&frame[context.transport..], seed) {
                0 if context.protocol == Transport::Udp => 0xFFFF,
                checksum => checksum,
            };
            put16(
                frame,
                context.transport + context.transport_layout().1,
                checksum.into(),
            );
        }
        if self.tags() {
            let tag = vlan_type << 16 | u32::from(context.vlan_tag);
            frame.splice(TYPE_OFFSET..TYPE_OFFSET, tag.to_be_bytes());
        }
    }
}

/// Stores the low 16 bits of `value`.
fn put16(bytes: &mut [u8], at: usize, value: usize) {
    bytes[at..at + 2].copy_from_slice(&(value as u64).to_be_bytes()[6..]);
}
