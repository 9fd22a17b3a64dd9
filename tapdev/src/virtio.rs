//! The virtio-net header, which carries a frame's offload state across a TAP device.

use usnet_packet::{Checksum, Offload};

pub(crate) const HEADER_LEN: u8 = 10;
pub(crate) type Header = [u8; HEADER_LEN as usize];

const NEEDS_CHECKSUM: u8 = 1;
const DATA_VALID: u8 = 2;
const GSO_NONE: u8 = 0;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;

/// Where a frame's TCP or UDP header lies, for the kernel to finish its checksum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transport {
    /// The offset of that header in the frame.
    pub start: u16,
    /// The offset of the checksum field in that header: 16 for TCP, 6 for UDP.
    pub checksum_offset: u16,
    /// The length of all headers, from the Ethernet header to the end of that one.
    pub header_len: u16,
}

pub(crate) fn decode(header: Header) -> Offload {
    let [flags, gso_type, _, _, size @ .., _, _, _, _] = header;
    Offload {
        checksum: if flags & NEEDS_CHECKSUM != 0 {
            Checksum::Pending
        } else if flags & DATA_VALID != 0 {
            Checksum::Verified
        } else {
            Checksum::Unverified
        },
        segment_size: match gso_type {
            GSO_NONE => 0,
            _ => u16::from_ne_bytes(size),
        },
    }
}

/// The header for a frame that starts with `head`.
pub(crate) fn encode(head: &[u8], offload: Offload, transport: Transport) -> Header {
    let (flags, transport) = match offload.checksum {
        Checksum::Unverified => (0, Transport::default()),
        Checksum::Verified => (DATA_VALID, Transport::default()),
        Checksum::Pending => (NEEDS_CHECKSUM, transport),
    };
    let gso_type = match (offload.segment_size, head.get(12..14)) {
        (0, _) => GSO_NONE,
        (_, Some([0x86, 0xdd])) => GSO_TCPV6,
        _ => GSO_TCPV4,
    };
    let fields = [
        transport.header_len,
        offload.segment_size,
        transport.start,
        transport.checksum_offset,
    ];
    let mut header = [flags, gso_type, 0, 0, 0, 0, 0, 0, 0, 0];
    header[2..].copy_from_slice(fields.map(u16::to_ne_bytes).as_flattened());
    header
}
