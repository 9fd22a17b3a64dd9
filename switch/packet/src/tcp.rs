//! The TCP header, as far as it matters without a connection: flags, options and resets.

use std::net::SocketAddr;

use byteorder::{BE, ByteOrder};

use crate::ParsedFrame;
use crate::ethernet::Mac;
use crate::protocol::TCP;

/// The sender has no more data.
pub const FIN: u8 = 0x01;
/// The sender opens the connection.
pub const SYN: u8 = 0x02;
/// The sender aborts it.
pub const RST: u8 = 0x04;
/// The receiver should not wait for more data.
pub const PSH: u8 = 0x08;
/// The acknowledgement number counts.
pub const ACK: u8 = 0x10;
/// The urgent pointer counts.
pub const URG: u8 = 0x20;
pub(crate) const CWR: u8 = 0x80;

pub(crate) const SEQUENCE: usize = 4;
const ACKNOWLEDGEMENT: usize = 8;
pub(crate) const DATA_OFFSET: usize = 12;
pub(crate) const FLAGS: usize = 13;
const URGENT_POINTER: usize = 18;
const OPTIONS: usize = 20;
/// The three bits before the flags that accurate ECN has left unused.
const RESERVED: u8 = 0x0e;

const END: u8 = 0;
const NOP: u8 = 1;
/// Linux's own floor. Tiny segments have overflowed its counters (CVE-2019-11477).
const MIN_MSS: u16 = 88;

/// The flags of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flags(pub u8);

impl Flags {
    /// Whether any flag of `mask` is set.
    #[inline]
    pub fn any(self, mask: u8) -> bool {
        self.0 & mask != 0
    }

    /// Whether the segment asks for a new connection.
    #[inline]
    pub fn is_request(self) -> bool {
        self.0 & (SYN | ACK | RST) == SYN
    }

    /// Whether a stack may send this combination.
    pub fn are_valid(self) -> bool {
        let at_most_one = (self.0 & (SYN | FIN | RST)).count_ones() <= 1;
        at_most_one && self.any(SYN | RST | ACK) && !(self.any(URG) && self.any(SYN | RST))
    }
}

/// Whether a segment only acknowledges: it has no data, no other flag, and no option but a
/// timestamp. So it tells of no loss and no congestion.
#[inline]
pub fn is_bare_ack(segment: &ParsedFrame<'_>) -> bool {
    segment.tcp_flags().0 == ACK
        && segment.payload_len() == 0
        && matches!(
            segment.transport().get(OPTIONS..),
            Some([] | [NOP, NOP, 8, 10, _, _, _, _, _, _, _, _])
        )
}

/// Why a segment cannot be made harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BadSegment {
    /// No stack sends such flags.
    #[error("the flags are a combination that no stack sends")]
    Flags,
    /// An option is malformed, or has a value that harms Linux.
    #[error("an option is malformed, or has a value that harms Linux")]
    Options,
}

/// Checks the flags and options of a whole segment, and takes out what leads into Linux's rarely
/// used code: urgent data, multipath, and whatever middleboxes have added that Linux would ignore.
///
/// Returns a changed copy if there was any, whose checksum has yet to be filled in.
pub fn sanitize(segment: &ParsedFrame<'_>) -> Result<Option<Vec<u8>>, BadSegment> {
    let (bytes, flags) = (segment.bytes(), segment.tcp_flags());
    let header = segment.layout().transport_offset();
    if !flags.are_valid() {
        return Err(BadSegment::Flags);
    }
    let mut copy = None;
    let is_urgent = flags.any(URG) || BE::read_u16(&bytes[header + URGENT_POINTER..]) != 0;
    if is_urgent || bytes[header + DATA_OFFSET] & RESERVED != 0 {
        let copy = copy.insert(bytes.to_vec());
        copy[header + DATA_OFFSET] &= !RESERVED;
        copy[header + FLAGS] &= !URG;
        BE::write_u16(&mut copy[header + URGENT_POINTER..], 0);
    }
    let mut seen = 0;
    let (mut at, end) = (header + OPTIONS, segment.layout().payload_offset());
    while at < end {
        let option = match bytes[at..end] {
            [NOP, ..] => &bytes[at..=at],
            [END, ref padding @ ..] if padding.iter().all(|&byte| byte == 0) => break,
            [END, ..] => &bytes[at..end],
            [2..=255, len @ 2..=255, ..] if usize::from(len) <= end - at => {
                &bytes[at..at + usize::from(len)]
            }
            _ => return Err(BadSegment::Options),
        };
        let known = check_option(option, flags.any(SYN)).transpose()?;
        match known.filter(|bit| seen & bit == 0) {
            Some(bit) => seen |= bit,
            None => copy.get_or_insert_with(|| bytes.to_vec())[at..at + option.len()].fill(NOP),
        }
        at += option.len();
    }
    Ok(copy)
}

/// If such a segment has a use for `option`: a bit that stands for its kind, unless it is malformed.
fn check_option(option: &[u8], is_syn: bool) -> Option<Result<u8, BadSegment>> {
    let len = option.len();
    let (is_valid, bit) = match (option[0], is_syn) {
        (NOP, _) => (true, 0),
        // Maximum segment size, window scale, and selective acknowledgements permitted.
        (2, true) => (len == 4 && BE::read_u16(&option[2..]) >= MIN_MSS, 1 << 0),
        (3, true) => (len == 3 && option[2] <= 14, 1 << 1),
        (4, true) => (len == 2, 1 << 2),
        // Selective acknowledgement, and timestamps.
        (5, false) => (matches!(len, 10 | 18 | 26 | 34), 1 << 3),
        (8, _) => (len == 10, 1 << 4),
        // MD5 signature, and its successor.
        (19, _) => (len == 18, 1 << 5),
        (29, _) => (len >= 4, 1 << 5),
        // Fast open, and accurate ECN in its two orders.
        (34, true) => (matches!(len, 2 | 6..=18) && len.is_multiple_of(2), 1 << 6),
        (172 | 174, _) => (matches!(len, 2 | 5 | 8 | 11), 1 << 7),
        _ => return None,
    };
    Some(is_valid.then_some(bit).ok_or(BadSegment::Options))
}

/// The reset by which the end `from` aborts its connection to the end `to` (RFC 9293 3.10.5).
pub fn abort(
    from: (Mac, SocketAddr),
    to: (Mac, SocketAddr),
    sequence: u32,
    acknowledgement: u32,
) -> Vec<u8> {
    bare_segment(from, to, RST | ACK, [sequence, acknowledgement])
}

/// The reset by which the sender of `segment` would abort its connection in place of sending it.
pub fn abort_instead(segment: &ParsedFrame<'_>) -> Vec<u8> {
    let (header, [ours, theirs]) = (segment.transport(), segment.ports().unwrap_or_default());
    abort(
        (segment.source_mac(), (segment.source(), ours).into()),
        (
            segment.destination_mac(),
            (segment.destination(), theirs).into(),
        ),
        BE::read_u32(&header[SEQUENCE..]),
        BE::read_u32(&header[ACKNOWLEDGEMENT..]),
    )
}

/// A segment that makes the end `to` of an open connection send an acknowledgement, whatever its
/// sequence numbers are, and changes nothing else: a SYN (RFC 5961 4.2).
pub fn provocation(from: (Mac, SocketAddr), to: (Mac, SocketAddr)) -> Vec<u8> {
    bare_segment(from, to, SYN, [0, 0])
}

/// An acknowledgement that the end `to` of an open connection must correct, if `sequence` is outside
/// its window. Unlike a [`provocation`], it opens nothing where there is no connection.
pub fn stray_ack(from: (Mac, SocketAddr), to: (Mac, SocketAddr), sequence: u32) -> Vec<u8> {
    bare_segment(from, to, ACK, [sequence, 0])
}

fn bare_segment(
    from: (Mac, SocketAddr),
    to: (Mac, SocketAddr),
    flags: u8,
    [sequence, acknowledgement]: [u32; 2],
) -> Vec<u8> {
    let ((our_mac, local), (next_hop, remote)) = (from, to);
    let mut header = [0; OPTIONS];
    BE::write_u16_into(&[local.port(), remote.port()], &mut header[..SEQUENCE]);
    BE::write_u32(&mut header[SEQUENCE..], sequence);
    BE::write_u32(&mut header[ACKNOWLEDGEMENT..], acknowledgement);
    header[DATA_OFFSET] = 5 << 4;
    header[FLAGS] = flags;
    crate::ip::Header::new(local.ip(), remote.ip(), TCP).frame(our_mac, next_hop, &[&header])
}

/// The reset from `mac` for a segment that belongs to no connection (RFC 9293 3.10.7.1).
pub fn reset(segment: &ParsedFrame<'_>, mac: Mac) -> Vec<u8> {
    let (theirs, flags) = (segment.transport(), segment.tcp_flags());
    let mut ours = [0; OPTIONS];
    ours[..2].copy_from_slice(&theirs[2..4]);
    ours[2..4].copy_from_slice(&theirs[..2]);
    ours[DATA_OFFSET] = 5 << 4;
    if flags.any(ACK) {
        ours[FLAGS] = RST;
        BE::write_u32(
            &mut ours[SEQUENCE..],
            BE::read_u32(&theirs[ACKNOWLEDGEMENT..]),
        );
    } else {
        let len = segment.payload_len() + usize::from(flags.any(SYN | FIN));
        let end = BE::read_u32(&theirs[SEQUENCE..]).wrapping_add(len.try_into().unwrap_or(0));
        ours[FLAGS] = RST | ACK;
        BE::write_u32(&mut ours[ACKNOWLEDGEMENT..], end);
    }
    segment.answer(mac, TCP, &[&ours])
}
