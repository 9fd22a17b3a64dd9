//! What the bridge reads in frames, and the work that it does on them for a stack.

use std::collections::VecDeque;
use std::net::IpAddr;

use usnet_packet::protocol::{ICMP, ICMPV6, IGMP, TCP, UDP};
use usnet_packet::{Checksum, ETHERNET_LEN, IpVersion, Layout, Offload};

const ECHO_REQUEST: u8 = 8;
const ECHO_REQUEST_V6: u8 = 128;
const TCP_FLAGS: usize = 13;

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
    /// Zero for other protocols.
    pub(super) tcp_flags: u8,
}

impl Heading {
    /// None for a frame that needs no claim, or whose claim another fragment names.
    pub(super) fn of(frame: &[u8]) -> Option<Self> {
        let layout = Layout::parse(frame, frame.len()).ok()?;
        if layout.is_fragment() && fragment_offset(frame, layout)? != 0 {
            return None;
        }
        let protocol = layout.protocol();
        let header = frame.get(layout.transport_offset()..layout.frame_len())?;
        let (source_port, destination_port) = match protocol {
            TCP | UDP => (Some(word(header, 0)?), Some(word(header, 2)?)),
            ICMP if header.first() != Some(&ECHO_REQUEST) => return None,
            ICMPV6 if header.first() != Some(&ECHO_REQUEST_V6) => return None,
            IGMP => return None,
            _ => (None, None),
        };
        let flags = header.get(TCP_FLAGS).filter(|_| protocol == TCP);
        Some(Self {
            protocol,
            source: End {
                address: layout.source(frame),
                port: source_port,
            },
            destination: End {
                address: layout.destination(frame),
                port: destination_port,
            },
            tcp_flags: flags.copied().unwrap_or(0),
        })
    }
}

fn fragment_offset(frame: &[u8], layout: Layout) -> Option<u16> {
    match layout.version() {
        IpVersion::V4 => Some(word(frame, ETHERNET_LEN + 6)? & 0x1fff),
        // The fragment header is the last eight bytes before the fragment's data.
        IpVersion::V6 => Some(word(frame, layout.transport_offset() - 6)? >> 3),
    }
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

    use super::*;

    proptest! {
        #[test]
        fn no_frame_causes_a_panic(
            is_v6: bool,
            protocol in prop::sample::select(vec![ICMP, TCP, UDP, 0, 44, ICMPV6]),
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
