//! The checks on a TCP header that the kernel is to see.

use byteorder::{BE, ByteOrder};

use crate::DropReason;
use crate::packet::Packet;

pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const ACK: u8 = 0x10;
const URG: u8 = 0x20;
/// The three bits before the flags that accurate ECN has left unused.
const RESERVED: u8 = 0x0e;

const END: u8 = 0;
const NOP: u8 = 1;
/// Linux's own floor. Tiny segments have overflowed its counters (CVE-2019-11477).
const MIN_MSS: u16 = 88;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Flags(pub(crate) u8);

impl Flags {
    #[inline]
    pub(crate) fn any(self, mask: u8) -> bool {
        self.0 & mask != 0
    }

    /// Whether this asks for a new connection.
    pub(crate) fn is_request(self) -> bool {
        self.0 & (SYN | ACK | RST) == SYN
    }

    pub(crate) fn are_valid(self) -> bool {
        let at_most_one = (self.0 & (SYN | FIN | RST)).count_ones() <= 1;
        at_most_one && self.any(SYN | RST | ACK) && !(self.any(URG) && self.any(SYN | RST))
    }
}

/// Checks the flags and options of a whole segment.
///
/// A client may offer options that are unknown here, so those are blanked out of a request, and the
/// cleaned frame is returned. Anywhere else an option is one that the kernel has offered.
pub(crate) fn vet(packet: &Packet<'_>) -> Result<Option<Vec<u8>>, DropReason> {
    let (layout, flags) = (packet.layout, packet.flags());
    DropReason::BadTcpFlags.unless(flags.are_valid() && packet.transport()[12] & RESERVED == 0)?;
    let mut cleaned: Option<Vec<u8>> = None;
    let mut seen = 0u16;
    let (mut at, end) = (layout.transport_offset() + 20, layout.payload_offset());
    while at < end {
        let option = match packet.bytes[at..end] {
            [NOP, ..] => {
                at += 1;
                continue;
            }
            [END, ref padding @ ..] if padding.iter().all(|&byte| byte == 0) => break,
            [2..=255, len @ 2..=255, ..] if usize::from(len) <= end - at => {
                &packet.bytes[at..at + usize::from(len)]
            }
            _ => return Err(DropReason::BadTcpOptions),
        };
        match judge(option, flags.any(SYN)) {
            Some((is_valid, once)) => {
                DropReason::BadTcpOptions.unless(is_valid && seen & once == 0)?;
                seen |= once;
            }
            None if flags.is_request() => {
                let frame =
                    cleaned.get_or_insert_with(|| packet.bytes[..layout.frame_len()].to_vec());
                frame[at..at + option.len()].fill(NOP);
            }
            None => return Err(DropReason::BadTcpOptions),
        }
        at += option.len();
    }
    if let Some(frame) = &mut cleaned {
        layout.finish_checksum(frame);
    }
    Ok(cleaned)
}

/// For an option that Linux uses: whether it is valid, and a bit of its own if it may not repeat.
fn judge(option: &[u8], is_syn: bool) -> Option<(bool, u16)> {
    let len = option.len();
    Some(match option[0] {
        // Maximum segment size, window scale, and selective acknowledgements permitted.
        2 => (
            is_syn && len == 4 && BE::read_u16(&option[2..]) >= MIN_MSS,
            1 << 0,
        ),
        3 => (is_syn && len == 3 && option[2] <= 14, 1 << 1),
        4 => (is_syn && len == 2, 1 << 2),
        // Selective acknowledgement, and timestamps.
        5 => (!is_syn && matches!(len, 10 | 18 | 26 | 34), 1 << 3),
        8 => (len == 10, 1 << 4),
        // MD5 signature, and its successor.
        19 => (len == 18, 1 << 5),
        29 => (len >= 4, 1 << 5),
        // Multipath, which has several kinds under this number.
        30 => (len >= 3, 0),
        // Fast open, and accurate ECN in its two orders.
        34 => (
            is_syn && (len == 2 || (6..=18).contains(&len) && len.is_multiple_of(2)),
            1 << 6,
        ),
        172 | 174 => (matches!(len, 2 | 5 | 8 | 11), 1 << 7),
        _ => return None,
    })
}
