//! A capture as text: a line for each frame, with what became of it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};

use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionOption;
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::{Block, PcapNgReader, PcapNgState};
use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::{ETHERNET_LEN, Layout};

use super::Error;
use crate::config::protocol_name;

/// From the lowest bit up.
const TCP_FLAGS: [&str; 5] = ["FIN", "SYN", "RST", "PSH", "ACK"];

/// Prints each frame of a pcapng stream as it comes, with the seconds since the first.
/// Returns how many there were.
pub(super) fn print(capture: impl Read, out: &mut impl Write) -> Result<u64, Error> {
    let mut reader = PcapNgReader::new(capture)?;
    let (mut start, mut frames) = (None, 0);
    while let Some(block) = reader.next_block() {
        let (Block::EnhancedPacket(packet), state) = block? else {
            continue;
        };
        let mut fate = "";
        for option in &packet.options {
            match option {
                EnhancedPacketOption::Common(CommonOption::Comment(comment)) => fate = comment,
                EnhancedPacketOption::DropCount(count) => {
                    writeln!(out, "({count} frames came too fast to be shown)")?;
                }
                _ => {}
            }
        }
        let first = *start.get_or_insert(packet.timestamp);
        let seconds = packet.timestamp.saturating_sub(first).as_secs_f64();
        let summary = summarize(&packet.data, packet.original_len as usize);
        let origin = origin(&packet, state);
        writeln!(out, "{seconds:7.3}  from {origin}  {summary}  {fate}")?;
        out.flush()?;
        frames += 1;
    }
    Ok(frames)
}

fn origin<'a>(packet: &EnhancedPacketBlock<'_>, state: &'a PcapNgState) -> &'a str {
    let interface = state.interfaces().get(packet.interface_id as usize);
    match interface.and_then(|interface| interface.options.first()) {
        Some(InterfaceDescriptionOption::IfName(name)) => name,
        _ => "?",
    }
}

/// `frame` is the start of one of `len` bytes.
fn summarize(frame: &[u8], len: usize) -> String {
    let headers = match Layout::parse(frame, len) {
        Ok(layout) => ip(frame, layout),
        Err(_) => link_layer(frame).unwrap_or_else(|| "no header".into()),
    };
    format!("{headers}, {len} bytes")
}

fn ip(frame: &[u8], layout: Layout) -> String {
    let protocol = protocol_name(layout.protocol());
    let (from, to) = (layout.source(frame), layout.destination(frame));
    let transport = frame.get(layout.transport_offset()..).unwrap_or_default();
    match (layout.protocol(), transport) {
        _ if layout.is_fragment() => format!("{protocol} {from} > {to} fragment"),
        (TCP | UDP, &[a, b, c, d, ..]) => {
            let from = SocketAddr::new(from, u16::from_be_bytes([a, b]));
            let to = SocketAddr::new(to, u16::from_be_bytes([c, d]));
            let bits = transport.get(13).filter(|_| layout.protocol() == TCP);
            let flags = TCP_FLAGS.iter().enumerate();
            let set = flags.filter(|(bit, _)| bits.is_some_and(|bits| bits >> bit & 1 == 1));
            let flags: String = set.map(|(_, name)| format!(" {name}")).collect();
            format!("{protocol} {from} > {to}{flags}")
        }
        (_, [kind, code, ..]) if layout.is_icmp() => {
            format!("{protocol} {from} > {to} type {kind} code {code}")
        }
        _ => format!("{protocol} {from} > {to}"),
    }
}

fn link_layer(frame: &[u8]) -> Option<String> {
    let (&[.., high, low], body) = frame.split_first_chunk::<ETHERNET_LEN>()?;
    let address = |at: usize| Some(Ipv4Addr::from(*body.get(at..)?.first_chunk::<4>()?));
    Some(match (u16::from_be_bytes([high, low]), body) {
        (0x0806, [_, _, _, _, _, _, 0, 1, ..]) => {
            format!("arp {} asks for {}", address(14)?, address(24)?)
        }
        (0x0806, [_, _, _, _, _, _, 0, 2, ..]) => {
            format!("arp {} answers {}", address(14)?, address(24)?)
        }
        (0x8100 | 0x88a8, &[high, low, ..]) => {
            format!("vlan {}", u16::from_be_bytes([high, low]) & 0xfff)
        }
        (ether_type, _) => format!("type {ether_type:#06x}"),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn arp_and_vlan_frames_say_what_they_are_about() {
        let mut arp = [0; 42];
        arp[12..14].copy_from_slice(&[8, 6]);
        arp[21] = 1;
        arp[28..32].copy_from_slice(&[192, 0, 2, 2]);
        arp[38..].copy_from_slice(&[192, 0, 2, 1]);
        assert_eq!(
            summarize(&arp, 42),
            "arp 192.0.2.2 asks for 192.0.2.1, 42 bytes"
        );
        arp[12..16].copy_from_slice(&[0x81, 0, 0xe0, 7]);
        assert_eq!(summarize(&arp, 42), "vlan 7, 42 bytes");
    }

    proptest! {
        #[test]
        fn any_frame_has_a_summary(
            start in prop::sample::select(&[[8, 0, 0x45], [8, 6, 0], [0x86, 0xdd, 0x60]][..]),
            rest in prop::collection::vec(prop::sample::select(&[0, 1, 6, 17, 44, 0x50][..]), 0..80),
        ) {
            let frame = [&[0; 12][..], &start, &rest].concat();
            let length = format!(", {} bytes", frame.len());
            prop_assert!(summarize(&frame, frame.len()).ends_with(&length));
        }
    }
}
