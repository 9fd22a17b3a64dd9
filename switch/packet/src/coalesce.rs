//! Joins consecutive TCP segments of a connection, so that their receiver handles them as one.

use std::ops::Range;

use byteorder::{BE, ByteOrder};

use crate::layout::{v4, v6};
use crate::protocol::TCP;
use crate::tcp::{ACK, FLAGS, PSH, SEQUENCE};
use crate::{Checksum, ETHERNET_LEN, IpVersion, Offload, ParsedFrame};

const MAX_SEGMENTS: usize = 48;
/// The longest frame that the length field of either version of IP can describe.
const MAX_LEN: usize = ETHERNET_LEN + u16::MAX as usize;
const TCP_CHECKSUM: Range<usize> = 16..18;

/// Segments that follow one another, and differ in nothing that their receiver would act on.
///
/// Cutting the result by its segment size gives the same segments again, IPv4's identifiers aside.
#[derive(Debug)]
pub struct Run<'a> {
    first: ParsedFrame<'a>,
    payloads: [&'a [u8]; MAX_SEGMENTS],
    count: usize,
    /// Of the joined frame.
    len: usize,
    /// The flags of the last segment.
    flags: u8,
}

impl<'a> Run<'a> {
    /// Starts with a whole frame whose TCP checksum has been verified, if others can follow it.
    pub fn start(first: ParsedFrame<'a>) -> Option<Self> {
        let layout = first.layout();
        let is_plain = first.is(TCP) && !layout.has_options() && is_intact(&first);
        (is_plain && first.tcp_flags().0 == ACK && first.payload_len() > 0).then(|| Self {
            first,
            payloads: [first.payload(); _],
            count: 1,
            len: layout.frame_len(),
            flags: ACK,
        })
    }

    /// Whether `frame` has the same addresses and ports, and so must not overtake the run.
    #[inline]
    pub fn has_flow_of(&self, frame: &ParsedFrame<'_>) -> bool {
        frame.is(TCP)
            && frame.ports() == self.first.ports()
            && frame.source() == self.first.source()
            && frame.destination() == self.first.destination()
    }

    /// Appends a whole frame whose TCP checksum has been verified. Returns false if it does not fit.
    #[inline]
    pub fn extend(&mut self, next: ParsedFrame<'a>) -> bool {
        let (size, flags) = (self.first.payload_len(), next.tcp_flags().0);
        let joined_len = self.len - self.first.layout().payload_offset();
        let is_open = self.flags == ACK && joined_len == self.count * size;
        let fits = self.count < MAX_SEGMENTS
            && (1..=size).contains(&next.payload_len())
            && self.len + next.payload_len() <= MAX_LEN;
        let continues = is_open
            && fits
            && flags & !PSH == ACK
            && have_same_headers(&self.first, &next)
            && is_intact(&next)
            && sequence(&next).wrapping_sub(sequence(&self.first)) as usize == joined_len;
        if continues {
            self.payloads[self.count] = next.payload();
            self.count += 1;
            self.len += next.payload_len();
            self.flags = flags;
        }
        continues
    }

    /// How many segments it has.
    pub fn segments(&self) -> usize {
        self.count
    }

    /// Replaces `out` with the run as one frame. Its checksum is pending, since each segment's was
    /// right and the whole has none.
    pub fn join(&self, out: &mut Vec<u8>) -> Offload {
        let layout = self.first.layout();
        out.clear();
        out.extend(&self.first.bytes()[..layout.payload_offset()]);
        out[layout.transport_offset() + FLAGS] = self.flags;
        layout.resize(out, self.len);
        (self.payloads[..self.count].iter()).for_each(|payload| out.extend(*payload));
        Offload {
            checksum: Checksum::Pending,
            segment_size: self.first.payload_len().try_into().unwrap_or(u16::MAX),
        }
    }
}

fn is_intact(segment: &ParsedFrame<'_>) -> bool {
    segment.is_whole() && segment.layout().verify_header(segment.bytes())
}

fn sequence(segment: &ParsedFrame<'_>) -> u32 {
    BE::read_u32(&segment.transport()[SEQUENCE..])
}

/// Compares all but lengths, identifiers, sequence numbers, flags and checksums.
#[inline]
fn have_same_headers(first: &ParsedFrame<'_>, next: &ParsedFrame<'_>) -> bool {
    let (layout, ours, theirs) = (first.layout(), first.bytes(), next.bytes());
    let same = |range: Range<usize>| ours[range.clone()] == theirs[range];
    let tcp = layout.transport_offset();
    let same_ip = || match layout.version() {
        // Without this flag the identifiers matter, and those of cut segments would be others.
        IpVersion::V4 => {
            same(0..v4::LEN)
                && same(v4::FRAGMENT..v4::CHECKSUM)
                && same(v4::SOURCE..v4::END)
                && BE::read_u16(&ours[v4::FRAGMENT..]) == v4::DONT_FRAGMENT
        }
        IpVersion::V6 => same(0..v6::LEN) && same(v6::NEXT_HEADER..v6::END),
    };
    next.layout().payload_offset() == layout.payload_offset()
        && same_ip()
        && same(tcp..tcp + SEQUENCE)
        && same(tcp + SEQUENCE + 4..tcp + FLAGS)
        && same(tcp + FLAGS + 1..tcp + TCP_CHECKSUM.start)
        && same(tcp + TCP_CHECKSUM.end..layout.payload_offset())
}
