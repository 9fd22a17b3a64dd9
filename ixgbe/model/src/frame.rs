//! What the card understands of a frame's headers.

use crate::register_file::low_word;

pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;
/// The shortest frame on the wire, without its CRC.
pub(crate) const MIN_LEN: usize = 60;
pub(crate) const CRC_LEN: usize = 4;
/// Where the EtherType, or else a VLAN tag, starts.
pub(crate) const TYPE_OFFSET: usize = 12;
pub(crate) const TAG_LEN: usize = 4;

pub(crate) fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(crate) fn vlan_tag(frame: &[u8]) -> Option<u16> {
    be16(frame, TYPE_OFFSET + 2).filter(|_| be16(frame, TYPE_OFFSET) == Some(0x8100))
}

/// The ones' complement sum of `bytes` and `seed`, not inverted (RFC 1071).
pub(crate) fn sum(bytes: &[u8], seed: u64) -> u16 {
    let (words, rest) = bytes.as_chunks::<8>();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    let mut total = u128::from(seed) + u128::from(u64::from_be_bytes(last));
    for word in words {
        total += u128::from(u64::from_be_bytes(*word));
    }
    // Adding with an end-around carry is adding modulo 0xFFFF, with 0xFFFF in place of zero.
    match (total, u32::try_from(total % 0xFFFF).map_or(0, low_word)) {
        (1.., 0) => 0xFFFF,
        (_, folded) => folded,
    }
}

/// The IP packet in a frame.
pub(crate) struct Packet<'a> {
    pub(crate) is_v6: bool,
    /// Whether it has IPv4 options or IPv6 extension headers.
    pub(crate) is_extended: bool,
    pub(crate) header: &'a [u8],
    /// The source address and then the destination.
    pub(crate) addresses: &'a [u8],
    /// TCP or UDP and its bytes. Fragments and IPv6 packets with extensions have none.
    pub(crate) transport: Option<(u8, &'a [u8])>,
}

impl<'a> Packet<'a> {
    pub(crate) fn parse(frame: &'a [u8]) -> Option<Self> {
        let at = TYPE_OFFSET + vlan_tag(frame).map_or(0, |_| TAG_LEN);
        let ip = frame.get(at + 2..)?;
        match (be16(frame, at)?, ip.first()? >> 4) {
            (0x0800, 4) => {
                let header = ip
                    .get(..usize::from(ip[0] & 0xF) * 4)
                    .filter(|header| header.len() >= 20)?;
                let is_fragment = be16(header, 6)? & 0x3FFF != 0;
                let payload = ip
                    .get(header.len()..be16(header, 2)?.into())
                    .filter(|_| !is_fragment);
                Some(Self {
                    is_v6: false,
                    is_extended: header.len() > 20,
                    header,
                    addresses: &header[12..20],
                    transport: transport(header[9], payload),
                })
            }
            (0x86DD, 6) => {
                let header = ip.get(..40)?;
                Some(Self {
                    is_v6: true,
                    is_extended: matches!(header[6], 0 | 43 | 44 | 60),
                    header,
                    addresses: &header[8..],
                    transport: transport(header[6], ip[40..].get(..be16(header, 4)?.into())),
                })
            }
            _ => None,
        }
    }

    /// Whether the checksum of the TCP or UDP `segment` is right.
    pub(crate) fn verifies(&self, protocol: u8, segment: &[u8]) -> bool {
        let pseudo_header = sum(self.addresses, u64::from(protocol) + segment.len() as u64);
        sum(segment, pseudo_header.into()) == 0xFFFF
    }
}

fn transport(protocol: u8, payload: Option<&[u8]>) -> Option<(u8, &[u8])> {
    let payload = payload?;
    matches!((protocol, payload.len()), (TCP, 20..) | (UDP, 8..)).then_some((protocol, payload))
}
