//! What the bridge reads in frames, and the work that it does on them for a stack.

use std::collections::VecDeque;
use std::net::IpAddr;

use usnet_packet::icmp::Kind;
use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::{Checksum, ETHERNET_LEN, IpVersion, Layout, Offload, ParsedFrame, tcp};

/// One end of a packet. Protocols other than TCP and UDP have no port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct End {
    pub(super) address: IpAddr,
    pub(super) port: Option<u16>,
}

/// The fields of a packet that tell which claim it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Heading {
    pub(super) protocol: u8,
    pub(super) source: End,
    pub(super) destination: End,
    pub(super) tcp_flags: tcp::Flags,
}

impl Heading {
    /// None for a frame that needs no claim, or whose claim another fragment names.
    pub(super) fn of(frame: &[u8]) -> Option<Self> {
        let frame = ParsedFrame::parse(frame).ok()?;
        if !matches!(Kind::of(&frame), Kind::NotIcmp | Kind::EchoRequest(_)) {
            return None;
        }
        let protocol = frame.layout().protocol();
        let ports = match protocol {
            TCP | UDP => Some(frame.ports().or_else(|| first_fragments_ports(&frame))?),
            _ => None,
        };
        Some(Self {
            protocol,
            source: End {
                address: frame.source(),
                port: ports.map(|[source, _]| source),
            },
            destination: End {
                address: frame.destination(),
                port: ports.map(|[_, destination]| destination),
            },
            tcp_flags: frame.tcp_flags(),
        })
    }
}

fn first_fragments_ports(fragment: &ParsedFrame<'_>) -> Option<[u16; 2]> {
    let (bytes, layout) = (fragment.bytes(), fragment.layout());
    let offset = match layout.version() {
        IpVersion::V4 => word(bytes, ETHERNET_LEN + 6)? & 0x1fff,
        // The fragment header is the last eight bytes before the fragment's data.
        IpVersion::V6 => word(bytes, layout.transport_offset() - 6)? >> 3,
    };
    let data = fragment.transport();
    (offset == 0).then_some([word(data, 0)?, word(data, 2)?])
}

fn word(bytes: &[u8], offset: usize) -> Option<u16> {
    let word = bytes.get(offset..)?.first_chunk()?;
    Some(u16::from_be_bytes(*word))
}

/// Appends `frame` to `finished` as a card would send it: cut into segments, with checksums.
pub(super) fn finish(mut frame: Vec<u8>, offload: Offload, finished: &mut VecDeque<Vec<u8>>) {
    let has_work = offload.checksum == Checksum::Pending || offload.segment_size != 0;
    match Layout::parse(&frame, frame.len()) {
        Ok(layout) if offload.segment_size != 0 => {
            for segment in layout.segments(&frame, offload.segment_size) {
                let mut piece = vec![0; layout.payload_offset()];
                let layout = segment.write_header(&mut piece);
                piece.extend_from_slice(&frame[segment.payload()]);
                layout.finish_checksum(&mut piece);
                finished.push_back(piece);
            }
        }
        Ok(layout) if has_work => {
            layout.finish_checksum(&mut frame);
            finished.push_back(frame);
        }
        _ => finished.push_back(frame),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use usnet_packet::protocol::{FRAGMENT, HOP_BY_HOP, ICMP, ICMPV6};

    use super::*;

    proptest! {
        #[test]
        fn no_frame_causes_a_panic(
            is_v6: bool,
            protocol in prop::sample::select(vec![ICMP, TCP, UDP, HOP_BY_HOP, FRAGMENT, ICMPV6]),
            mut frame in prop::collection::vec(any::<u8>(), 54..120),
            cut in 0..240_usize,
        ) {
            let len = u8::try_from(frame.len() - ETHERNET_LEN).unwrap();
            if is_v6 {
                frame[12..21].copy_from_slice(&[0x86, 0xdd, 0x60, 0, 0, 0, 0, len - 40, protocol]);
            } else {
                frame[12..18].copy_from_slice(&[0x08, 0x00, 0x45, 0, 0, len]);
                frame[23] = protocol;
            }
            frame.truncate(cut);
            if let Some(heading) = Heading::of(&frame) {
                let has_ports = matches!(heading.protocol, TCP | UDP);
                prop_assert_eq!(heading.source.port.is_some(), has_ports);
            }
        }
    }
}
