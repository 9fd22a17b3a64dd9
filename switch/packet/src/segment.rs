//! TCP segmentation in software, for ports that cannot do it.

use std::ops::Range;

use byteorder::{BE, ByteOrder};

use crate::layout::v4;
use crate::protocol::TCP;
use crate::tcp::{CWR, FIN, FLAGS, PSH, SEQUENCE};
use crate::{IpVersion, Layout};

/// One segment of a large TCP frame: a header to write, and a part of the payload to put after it.
#[derive(Clone, Debug)]
pub struct Segment<'a> {
    header: &'a [u8],
    whole: Layout,
    index: usize,
    payload: Range<usize>,
}

impl Layout {
    /// Cuts a TCP frame into segments of at most `segment_size` bytes of payload.
    ///
    /// Any other frame, and any frame when `segment_size` is 0, is its own single segment.
    pub fn segments(self, head: &[u8], segment_size: u16) -> impl Iterator<Item = Segment<'_>> {
        let (start, end) = (self.payload_offset(), self.frame_len());
        let size = match segment_size {
            1.. if self.protocol() == TCP && !self.is_fragment() => segment_size.into(),
            _ => end,
        };
        (0..(end - start).div_ceil(size).max(1)).map(move |index| Segment {
            header: &head[..start],
            whole: self,
            index,
            payload: start + index * size..end.min(start + (index + 1) * size),
        })
    }
}

impl Segment<'_> {
    /// Where this segment's payload is in the large frame.
    pub fn payload(&self) -> Range<usize> {
        self.payload.clone()
    }

    /// Writes the headers, which are as long as the large frame's, at the start of `out`.
    /// The TCP checksum is left pending.
    #[expect(clippy::cast_possible_truncation, reason = "bounded by 16-bit fields")]
    pub fn write_header(&self, out: &mut [u8]) -> Layout {
        let out = &mut out[..self.header.len()];
        out.copy_from_slice(self.header);
        let tcp = self.whole.transport_offset();
        if self.index > 0 {
            let sent = (self.payload.start - self.header.len()) as u32;
            let sequence = &mut out[tcp + SEQUENCE..];
            BE::write_u32(sequence, BE::read_u32(sequence).wrapping_add(sent));
            out[tcp + FLAGS] &= !CWR;
            if self.whole.version() == IpVersion::V4 {
                let id = &mut out[v4::ID..];
                BE::write_u16(id, BE::read_u16(id).wrapping_add(self.index as u16));
            }
        }
        if self.payload.end < self.whole.frame_len() {
            out[tcp + FLAGS] &= !(FIN | PSH);
        }
        self.whole.resize(out, out.len() + self.payload.len())
    }
}
