//! IP fragmentation.

use byteorder::{BE, ByteOrder};

use crate::layout::{v4, v6};
use crate::protocol::FRAGMENT;
use crate::{ETHERNET_LEN, IpVersion, Layout};

/// Cuts a whole frame, with its checksum filled in, into IP fragments of at most `mtu` bytes.
///
/// They are appended to `out` back to back. All but the last have the length that is returned, so
/// `chunks` takes them apart. IP options are left out, and IPv4 uses the low half of `id`.
#[expect(clippy::cast_possible_truncation, reason = "bounded by 16-bit fields")]
pub fn fragment(frame: &[u8], layout: Layout, mtu: usize, id: u32, out: &mut Vec<u8>) -> usize {
    let version = layout.version();
    let header_len = match version {
        IpVersion::V4 => v4::END,
        IpVersion::V6 => v6::END + v6::FRAGMENT_HEADER_LEN,
    };
    let room = (ETHERNET_LEN + mtu.min(65_535)).saturating_sub(header_len);
    let size = (room & !7).max(8);
    let data = &frame[layout.transport_offset()..layout.frame_len()];
    for (index, piece) in data.chunks(size).enumerate() {
        let offset = (index * size) as u16;
        let more = (index + 1) * size < data.len();
        let start = out.len();
        out.extend_from_slice(&frame[..version.header_end()]);
        match version {
            IpVersion::V4 => {
                let header = &mut out[start..];
                let flags = if more { v4::MORE_FRAGMENTS } else { 0 };
                header[ETHERNET_LEN] = 0x45;
                BE::write_u16(&mut header[v4::ID..], id as u16);
                BE::write_u16(&mut header[v4::FRAGMENT..], flags | (offset / 8));
            }
            IpVersion::V6 => {
                out[start + v6::NEXT_HEADER] = FRAGMENT;
                out.extend([layout.protocol(), 0]);
                out.extend((offset | u16::from(more)).to_be_bytes());
                out.extend(id.to_be_bytes());
            }
        }
        out.extend_from_slice(piece);
        let len = header_len + piece.len();
        Layout::new(version, layout.protocol(), header_len, len).resize(&mut out[start..], len);
    }
    header_len + size
}
