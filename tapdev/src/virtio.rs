//! The virtio-net header, which carries a frame's offload state across a TAP device.

use usnet_packet::{Checksum, Layout, Offload, Sum};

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

/// The state of `frame`, or none if no [`Offload`] can describe it.
///
/// The header can leave any checksum pending, and for a tunnel it is the innermost. An `Offload`
/// speaks only of the outer TCP or UDP header, so any other checksum is filled in here. The sender
/// has allowed for it in those around it.
pub(crate) fn decode(header: Header, frame: &mut [u8]) -> Option<Offload> {
    let [flags, gso_type, ..] = header;
    let field = |at: usize| u16::from_ne_bytes([header[at], header[at + 1]]);
    let (start, offset) = (field(6).into(), field(8).into());
    let segment_size = if gso_type == GSO_NONE { 0 } else { field(4) };
    let checksum = if flags & NEEDS_CHECKSUM == 0 {
        match flags & DATA_VALID {
            0 => Checksum::Unverified,
            _ => Checksum::Verified,
        }
    } else {
        match Layout::parse(frame, frame.len()) {
            Ok(outer) if is_checksum_of(outer, start, offset) => Checksum::Pending,
            // Headers that we cannot read, such as a VLAN tag, are the caller's to judge.
            Err(_) if segment_size != 0 => Checksum::Pending,
            Ok(_) if segment_size != 0 => return None,
            _ => {
                fill_checksum(frame.get_mut(start..)?, offset)?;
                Checksum::Unverified
            }
        }
    };
    Some(Offload {
        checksum,
        segment_size,
    })
}

fn is_checksum_of(layout: Layout, start: usize, offset: usize) -> bool {
    layout.transport_offset() == start && layout.checksum_offset() == Some(offset)
}

/// The field at `offset` holds the sum of the pseudo-header.
fn fill_checksum(covered: &mut [u8], offset: usize) -> Option<()> {
    let checksum = match Sum::of(covered).finish() {
        // To UDP zero means none; to TCP the two are the same.
        0 => 0xffff,
        checksum => checksum,
    };
    *covered.get_mut(offset..)?.first_chunk_mut()? = checksum.to_be_bytes();
    Some(())
}

/// The header for a frame that starts with `head`.
pub(crate) fn encode(head: &[u8], offload: Offload, transport: Transport) -> Header {
    let (flags, transport) = match offload.checksum {
        Checksum::Unverified => (0, Transport::default()),
        Checksum::Verified => (DATA_VALID, Transport::default()),
        Checksum::Pending => (NEEDS_CHECKSUM, transport),
    };
    let gso_type = match (offload.segment_size, head.get(12..)) {
        (0, _) => GSO_NONE,
        // The second is behind a VLAN's tag.
        (_, Some([0x86, 0xdd, ..] | [0x81, 0x00, _, _, 0x86, 0xdd, ..])) => GSO_TCPV6,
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

#[cfg(test)]
mod tests {
    use super::*;

    /// A UDP datagram over IPv4, whose header begins at 34 and whose payload begins at 42.
    fn datagram(payload: &[u8]) -> Vec<u8> {
        let len = |headers: usize| {
            u16::try_from(headers + payload.len())
                .unwrap()
                .to_be_bytes()
        };
        let ip = [&[0x45, 0][..], &len(28), &[0, 0, 0, 0, 64, 17], &[0; 10]].concat();
        let udp = [&[0, 1, 0, 2][..], &len(8), &[0, 0]].concat();
        [&[0; 12][..], &[0x08, 0x00], &ip, &udp, payload].concat()
    }

    fn pending(start: u16, checksum_offset: u16, segment_size: u16) -> Header {
        let offload = Offload {
            checksum: Checksum::Pending,
            segment_size,
        };
        let transport = Transport {
            start,
            checksum_offset,
            header_len: 0,
        };
        encode(&[], offload, transport)
    }

    #[test]
    fn only_the_outer_checksum_stays_pending() {
        let original = datagram(&[7; 101]);
        let mut frame = original.clone();
        let outer = decode(pending(34, 6, 0), &mut frame);
        assert_eq!(outer, Some(Offload::unsegmented(Checksum::Pending)));
        assert_eq!(frame, original);

        assert_eq!(decode(pending(60, 16, 0), &mut frame), Some(Offload::NONE));
        assert_eq!(frame[..76], original[..76]);
        // The field held the pseudo-header's sum, which a receiver adds.
        let mut sum = Sum::of(&original[76..78]);
        sum.add(&frame[60..]);
        assert_eq!(sum.finish(), 0);
    }

    #[test]
    fn a_checksum_that_cannot_be_settled_is_refused() {
        let mut frame = datagram(&[7; 100]);
        for header in [pending(143, 0, 0), pending(135, 6, 0), pending(60, 16, 20)] {
            assert_eq!(decode(header, &mut frame), None);
        }
    }
}
