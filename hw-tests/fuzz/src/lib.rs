//! What several targets need: frames built without the code under test, and choices from a list.

use std::net::IpAddr;

use arbitrary::Arbitrary;
use usnet_packet::protocol::FRAGMENT;

/// The card's MAC address.
pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// That of every other host.
pub const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

/// One of a few values, so that independent choices often agree.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Pick(pub u8);

impl Pick {
    /// The value that this stands for.
    pub fn of<T: Copy>(self, values: &[T]) -> T {
        values[usize::from(self.0) % values.len()]
    }
}

/// A size of up to 65,535 in which every order of magnitude is as likely as the next.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Size(u16, u8);

impl Size {
    /// The size.
    pub fn get(self) -> usize {
        usize::from(self.0) >> (16 - self.1 % 17)
    }
}

/// Where a fragment belongs.
#[derive(Clone, Copy, Debug)]
pub struct Fragment {
    /// The datagram's identifier.
    pub id: u16,
    /// In bytes, a multiple of 8.
    pub offset: u16,
    /// Whether the datagram goes on.
    pub more: bool,
}

/// An IP header of either version.
#[derive(Clone, Debug)]
pub struct Ip {
    /// The source.
    pub from: IpAddr,
    /// The destination.
    pub to: IpAddr,
    /// The transport protocol.
    pub protocol: u8,
    /// The time to live.
    pub hop_limit: u8,
    /// IPv4's options, or IPv6 extension headers that each start with their own type.
    pub options: Vec<[u8; 8]>,
    /// Makes it a fragment.
    pub fragment: Option<Fragment>,
}

impl Ip {
    /// A header with nothing unusual.
    pub fn new(from: IpAddr, to: IpAddr, protocol: u8) -> Self {
        Self {
            from,
            to,
            protocol,
            hop_limit: 64,
            options: Vec::new(),
            fragment: None,
        }
    }

    /// A frame to the card with this header and `data`, whose own checksum is left as it is.
    pub fn frame(&self, data: &[u8]) -> Vec<u8> {
        let header = if self.from.is_ipv4() {
            self.v4(data.len())
        } else {
            self.v6(data.len())
        };
        [&MAC[..], &PEER_MAC, &header, data].concat()
    }

    fn v4(&self, data_len: usize) -> Vec<u8> {
        let (id, place) = self.fragment.map_or((0, 0), |fragment| {
            (
                fragment.id,
                (fragment.offset / 8) | (u16::from(fragment.more) << 13),
            )
        });
        let options = self.options.as_flattened();
        let mut header = vec![0x08, 0x00, 0x45 + (options.len() / 4) as u8, 0];
        for field in [(20 + options.len() + data_len) as u16, id, place] {
            header.extend(field.to_be_bytes());
        }
        header.extend([self.hop_limit, self.protocol, 0, 0]);
        header.extend([&octets(self.from), &octets(self.to), options].concat());
        let sum = checksum(&header[2..]);
        header[12..14].copy_from_slice(&sum);
        header
    }

    fn v6(&self, data_len: usize) -> Vec<u8> {
        let mut extensions = self.options.clone();
        extensions.extend(self.fragment.map(|fragment| {
            let [a, b] = (fragment.offset | u16::from(fragment.more)).to_be_bytes();
            let [c, d] = fragment.id.to_be_bytes();
            [FRAGMENT, 0, a, b, 0, 0, c, d]
        }));
        let mut next = self.protocol;
        for extension in extensions.iter_mut().rev() {
            std::mem::swap(&mut extension[0], &mut next);
        }
        let mut header = vec![0x86, 0xdd, 0x60, 0, 0, 0];
        header.extend(((8 * extensions.len() + data_len) as u16).to_be_bytes());
        header.extend([next, self.hop_limit]);
        header.extend([octets(self.from), octets(self.to), extensions.concat()].concat());
        header
    }
}

/// An address as it is in a header.
pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// The Internet checksum.
pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    (!smoltcp::wire::checksum::data(bytes)).to_be_bytes()
}
