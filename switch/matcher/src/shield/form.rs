//! The fixed form: all the TCP that the kernel can get from the shield.
//!
//! It leaves the shield the addresses, ports, sequence numbers, window, timestamps and payload.

use usnet_packet::protocol::TCP;
use usnet_packet::tcp::{ACK, FIN, PSH, RST, SYN};
use usnet_packet::{Checksum, ETHERNET_LEN, IpVersion, Offload, ParsedFrame, icmp, ip};

const HEADER_LEN: usize = 20;
/// What every host must take (RFC 9293 3.7.1).
const MIN_MSS: u16 = 536;
/// The least data that Linux itself puts in each piece of a frame that it cuts up.
const MIN_PIECE_LEN: u16 = 48;

/// Whether a TCP segment, of which at least the headers are at hand, has the fixed form.
pub(super) fn is_fixed(segment: &ParsedFrame<'_>, offload: Offload) -> bool {
    let may_segment = offload.checksum == Checksum::Pending
        && offload.segment_size >= MIN_PIECE_LEN
        && segment.payload_len() > 0;
    has_fixed_ip_header(segment)
        && has_fixed_tcp_header(segment)
        && (offload.segment_size == 0 || may_segment)
}

fn has_fixed_ip_header(segment: &ParsedFrame<'_>) -> bool {
    let layout = segment.layout();
    let header = &segment.bytes()[ETHERNET_LEN..layout.transport_offset()];
    let mut fixed = [0; 40];
    ip::Header::new(segment.source(), segment.destination(), TCP)
        .write(layout.frame_len() - layout.transport_offset(), &mut fixed);
    *header == fixed[..layout.version().header_end() - ETHERNET_LEN]
}

fn has_fixed_tcp_header(segment: &ParsedFrame<'_>) -> bool {
    let (layout, flags) = (segment.layout(), segment.tcp_flags());
    let header = &segment.bytes()[layout.transport_offset()..layout.payload_offset()];
    let (reserved, urgent_pointer) = (header[12] & 0x0f, &header[18..HEADER_LEN]);
    let are_flags_fixed = match flags.0 & !ACK {
        SYN | RST => segment.payload_len() == 0,
        others => flags.any(ACK) && others & !(FIN | PSH) == 0,
    };
    are_flags_fixed
        && reserved == 0
        && urgent_pointer == [0, 0]
        && segment.ports().is_some_and(|ports| !ports.contains(&0))
        && are_options_fixed(&header[HEADER_LEN..], flags.any(SYN))
}

/// A SYN has a segment size, and then perhaps a window scale. Any segment may end with timestamps.
fn are_options_fixed(options: &[u8], is_syn: bool) -> bool {
    let rest = match (options, is_syn) {
        (_, false) => options,
        (&[2, 4, high, low, ref rest @ ..], true) if u16::from_be_bytes([high, low]) >= MIN_MSS => {
            match rest {
                [1, 3, 3, 0..=14, rest @ ..] => rest,
                _ => rest,
            }
        }
        _ => return false,
    };
    matches!(rest, [] | [1, 1, 8, 10, _, _, _, _, _, _, _, _])
}

/// `error` as the kernel may get it, if it says that a peer is unreachable or too far away.
pub(super) fn fixed_error(mut error: icmp::Error) -> Option<icmp::Error> {
    error.quoted = ip::Header::new(error.quoted.source, error.quoted.destination, TCP);
    match (error.quoted.version(), error.kind, error.code) {
        // The inner leg has no path whose MTU could be too small.
        (IpVersion::V4, 3, 4) => None,
        (IpVersion::V4, 3 | 11, _) | (IpVersion::V6, 1 | 3, _) => Some(error),
        _ => None,
    }
}
