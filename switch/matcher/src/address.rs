//! One representation for addresses of both families.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use byteorder::{BE, ByteOrder};

use crate::packet::{Direction, has_ports};

/// By an IPv4 address's first byte. A table, as this is asked of every packet.
const STARTS_UNICAST_V4: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0);
    while byte < 256 {
        table[byte] = !matches!(byte, 0 | 127 | 224..=239 | 255);
        byte += 1;
    }
    table
};

/// An IPv6 address, or an IPv4 address mapped into `::ffff:0:0/96`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub(crate) high: u64,
    pub(crate) low: u64,
}

impl Address {
    pub(crate) const BROADCAST: Self = Self::from_v4(Ipv4Addr::BROADCAST);

    #[inline]
    const fn from_v4(address: Ipv4Addr) -> Self {
        Self {
            high: 0,
            low: 0xffff << 32 | address.to_bits() as u64,
        }
    }

    #[inline]
    pub(crate) fn is_v4(self) -> bool {
        self.high == 0 && self.low >> 32 == 0xffff
    }

    /// Whether a host on a wire may have this address.
    #[inline]
    pub(crate) fn is_unicast(self) -> bool {
        if self.is_v4() {
            STARTS_UNICAST_V4[usize::from(self.low.to_le_bytes()[3])]
        } else {
            self.high != 0 && self.high >> 56 != 0xff
        }
    }

    #[inline]
    pub(crate) fn is_multicast(self) -> bool {
        self.high >> 56 == 0xff || self.is_v4() && self.low >> 28 & 0xf == 0xe
    }

    #[inline]
    pub(crate) fn last_byte(self) -> u8 {
        self.low.to_le_bytes()[0]
    }

    pub(crate) fn is_unspecified(self) -> bool {
        self.ip().is_unspecified()
    }

    pub(crate) fn is_v6_link_local(self) -> bool {
        self.v6().is_unicast_link_local()
    }

    pub(crate) fn ip(self) -> IpAddr {
        self.v6().to_canonical()
    }

    pub(crate) fn v6(self) -> Ipv6Addr {
        Ipv6Addr::from_bits(u128::from(self.high) << 64 | u128::from(self.low))
    }
}

impl From<IpAddr> for Address {
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "halves are taken apart")]
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::from_v4(address),
            IpAddr::V6(address) => Self {
                high: (address.to_bits() >> 64) as u64,
                low: address.to_bits() as u64,
            },
        }
    }
}

/// The two ends of a packet, seen from this host.
///
/// Protocols without ports have zeros, but for ping, whose identifier is the remote port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tuple {
    pub(crate) protocol: u8,
    pub(crate) local: Address,
    pub(crate) local_port: u16,
    pub(crate) remote: Address,
    pub(crate) remote_port: u16,
}

impl Tuple {
    /// `header` is the transport header, of which TCP, UDP and ICMP must have 8 bytes.
    #[inline(always)]
    pub(crate) fn new(
        direction: Direction,
        source: Address,
        destination: Address,
        protocol: u8,
        is_icmp: bool,
        header: &[u8],
    ) -> Self {
        let word = |at| BE::read_u16(&header[at..]);
        let ports = if has_ports(protocol) {
            [word(0), word(2)]
        } else {
            [0, 0]
        };
        let mut tuple = Self::between(direction, protocol, [source, destination], ports);
        if is_icmp {
            tuple.remote_port = word(4);
        }
        tuple
    }

    /// `addresses` and `ports` are the source's and then the destination's.
    #[inline(always)]
    pub(crate) fn between(
        direction: Direction,
        protocol: u8,
        addresses: [Address; 2],
        ports: [u16; 2],
    ) -> Self {
        let (local, remote) = match direction {
            Direction::In => (1, 0),
            Direction::Out => (0, 1),
        };
        Self {
            protocol,
            local: addresses[local],
            local_port: ports[local],
            remote: addresses[remote],
            remote_port: ports[remote],
        }
    }
}
