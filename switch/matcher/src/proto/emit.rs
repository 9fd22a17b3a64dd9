//! Builds the frames that the switch itself sends.

use usnet_packet::{Layout, Sum};

use crate::Matcher;
use crate::address::Address;
use crate::packet::Packet;

/// The fields of an IP header that the switch chooses.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub(super) source: Address,
    pub(super) destination: Address,
    pub(super) protocol: u8,
    pub(super) hop_limit: u8,
}

impl Header {
    pub(super) fn new(source: Address, destination: Address, protocol: u8) -> Self {
        Self {
            source,
            destination,
            protocol,
            hop_limit: 64,
        }
    }

    /// Appends the header of a packet that carries `len` bytes. They must fit its length field.
    #[expect(clippy::cast_possible_truncation, reason = "bounded by the caller")]
    pub(super) fn emit(&self, len: usize, out: &mut Vec<u8>) {
        let (source, destination) = (self.source.v6().octets(), self.destination.v6().octets());
        if self.source.is_v4() {
            let start = out.len();
            out.extend([0x45, 0]);
            out.extend(((len + 20) as u16).to_be_bytes());
            // Don't fragment, so the identifier may be zero (RFC 6864).
            out.extend([0, 0, 0x40, 0, self.hop_limit, self.protocol, 0, 0]);
            out.extend([&source[12..], &destination[12..]].into_iter().flatten());
            let checksum = Sum::of(&out[start..]).finish();
            out[start + 10..start + 12].copy_from_slice(&checksum.to_be_bytes());
        } else {
            out.extend([0x60, 0, 0, 0]);
            out.extend((len as u16).to_be_bytes());
            out.extend([self.protocol, self.hop_limit]);
            out.extend(source.into_iter().chain(destination));
        }
    }
}

/// The destination and source MAC addresses of a frame.
pub(super) type Macs<'a> = [&'a [u8]; 2];

/// Replaces `out` with a frame of TCP or ICMP that is made of `parts`, and fills in its checksum.
pub(super) fn emit(macs: Macs<'_>, header: Header, parts: &[&[u8]], out: &mut Vec<u8>) {
    let ether_type: u16 = if header.source.is_v4() {
        0x0800
    } else {
        0x86dd
    };
    out.clear();
    out.extend(macs.into_iter().flatten());
    out.extend(ether_type.to_be_bytes());
    header.emit(parts.iter().map(|part| part.len()).sum(), out);
    parts.iter().for_each(|part| out.extend_from_slice(part));
    if let Ok(layout) = Layout::parse(out, out.len()) {
        layout.finish_checksum(out);
    }
}

impl Matcher {
    /// Builds the answer to `packet`, of the given protocol, in the outbox.
    pub(super) fn build_answer(&mut self, packet: &Packet<'_>, protocol: u8, parts: &[&[u8]]) {
        let header = Header::new(packet.destination, packet.source, protocol);
        emit(
            [&packet.bytes[6..12], &self.config.mac],
            header,
            parts,
            &mut self.outbox.built,
        );
    }
}
