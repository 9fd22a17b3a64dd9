//! The Ethernet header.

use std::net::IpAddr;

use crate::ETHERNET_LEN;

/// A MAC address.
pub type Mac = [u8; 6];

/// The address of every host on a link.
pub const BROADCAST: Mac = [0xff; 6];

/// The EtherType of IPv4.
pub const IPV4: u16 = 0x0800;
/// The EtherType of ARP.
pub const ARP: u16 = 0x0806;
/// The EtherType of IPv6.
pub const IPV6: u16 = 0x86dd;

/// The EtherType that begins a VLAN's tag (IEEE 802.1Q).
pub const VLAN: u16 = 0x8100;
/// The length of that tag, which stands between the addresses and the EtherType.
pub const TAG_LEN: usize = 4;

const ADDRESSES_LEN: usize = 12;
const VLAN_ID: u16 = 0x0fff;

/// An Ethernet header without a VLAN tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Whom the frame is for.
    pub destination: Mac,
    /// Who sent it.
    pub source: Mac,
    /// What it carries.
    pub ether_type: u16,
}

impl Header {
    /// The header of `frame`, unless it is too short to have one.
    #[inline]
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (&destination, rest) = frame.split_first_chunk()?;
        let (&source, rest) = rest.split_first_chunk()?;
        Some(Self {
            destination,
            source,
            ether_type: u16::from_be_bytes(*rest.first_chunk()?),
        })
    }

    /// Writes the header at the start of `frame`, which must have room for it.
    #[inline]
    pub fn write(&self, frame: &mut [u8]) {
        frame[12..ETHERNET_LEN].copy_from_slice(&self.ether_type.to_be_bytes());
        set_destination(frame, self.destination);
        set_source(frame, self.source);
    }

    /// Whether a VLAN tag stands where the EtherType should.
    pub fn is_tagged(&self) -> bool {
        matches!(self.ether_type, 0x8100 | 0x88a8 | 0x9100)
    }
}

/// Changes the destination of `frame`, which must have a header.
#[inline]
pub fn set_destination(frame: &mut [u8], destination: Mac) {
    frame[..6].copy_from_slice(&destination);
}

/// Changes the source of `frame`, which must have a header.
#[inline]
pub fn set_source(frame: &mut [u8], source: Mac) {
    frame[6..12].copy_from_slice(&source);
}

/// A copy of `frame` without its outer tag, if that names no VLAN and only gives a priority.
pub fn without_priority_tag(frame: &[u8]) -> Option<Vec<u8>> {
    let (control, rest) = frame.get(ETHERNET_LEN..)?.split_first_chunk()?;
    let is_priority_tag =
        Header::parse(frame)?.is_tagged() && u16::from_be_bytes(*control) & VLAN_ID == 0;
    is_priority_tag.then(|| [&frame[..12], rest].concat())
}

/// The VLAN that `frame` is tagged for, and the two parts that make the frame without its tag.
/// A tag before that one which only gives a priority is left out too.
#[inline]
pub fn split_at_tag(frame: &[u8]) -> Option<(u16, [&[u8]; 2])> {
    let (addresses, mut rest) = frame.split_at_checked(ADDRESSES_LEN)?;
    for _ in 0..2 {
        let (&[a, b, c, d], inner) = rest.split_first_chunk()?;
        match (
            u16::from_be_bytes([a, b]),
            u16::from_be_bytes([c, d]) & VLAN_ID,
        ) {
            (VLAN, id @ 1..) => return Some((id, [addresses, inner])),
            (VLAN | 0x88a8, 0) => rest = inner,
            _ => break,
        }
    }
    None
}

/// Tags for `vlan` the frame that begins [`TAG_LEN`] bytes into `buffer`, so that it fills it.
#[inline]
pub fn insert_tag(buffer: &mut [u8], vlan: u16) {
    buffer.copy_within(TAG_LEN..TAG_LEN + ADDRESSES_LEN, 0);
    let tag = [VLAN, vlan & VLAN_ID].map(u16::to_be_bytes);
    buffer[ADDRESSES_LEN..][..TAG_LEN].copy_from_slice(tag.as_flattened());
}

/// Whether `mac` is a multicast or the broadcast address.
#[inline]
pub fn is_group(mac: Mac) -> bool {
    mac[0] & 1 != 0
}

/// The MAC address of a multicast group (RFC 1112 6.4, RFC 2464 7).
pub fn multicast_mac(group: IpAddr) -> Mac {
    match group {
        IpAddr::V4(group) => {
            let [_, b, c, d] = group.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}
