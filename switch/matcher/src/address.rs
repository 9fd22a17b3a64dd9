//! One representation for the addresses of both families, and the two ends of a packet.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::{ParsedFrame, icmp};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    /// Whether it is in fe80::/10, and so means something only on one link.
    #[inline]
    pub(crate) fn is_link_local(self) -> bool {
        self.high >> 54 == 0xfe80 >> 6
    }

    /// Its version and its last byte, as a number below 512.
    #[inline]
    pub(crate) fn ending(self) -> usize {
        usize::from(self.is_v4()) << 8 | usize::from(self.low.to_le_bytes()[0])
    }

    pub(crate) fn is_unspecified(self) -> bool {
        self.ip().is_unspecified()
    }

    pub(crate) fn ip(self) -> IpAddr {
        Ipv6Addr::from_bits(u128::from(self.high) << 64 | u128::from(self.low)).to_canonical()
    }
}

impl Hash for Address {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u128(u128::from(self.high) << 64 | u128::from(self.low));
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

/// Which way a packet is going, seen from the stack whose end is the local one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    In,
    Out,
}

impl Tuple {
    /// `addresses` and `ports` are the source's and then the destination's.
    #[inline(always)]
    fn new(
        direction: Direction,
        protocol: u8,
        addresses: [Address; 2],
        ports: Option<[u16; 2]>,
        kind: icmp::Kind,
    ) -> Self {
        let (local, remote) = match direction {
            Direction::In => (1, 0),
            Direction::Out => (0, 1),
        };
        let (local_port, remote_port) = match (ports, kind) {
            (Some(ports), _) => (ports[local], ports[remote]),
            (_, icmp::Kind::EchoRequest(id) | icmp::Kind::EchoReply(id)) => (0, id),
            _ => (0, 0),
        };
        Self {
            protocol,
            local: addresses[local],
            local_port,
            remote: addresses[remote],
            remote_port,
        }
    }

    /// The ends of a packet that is not a fragment.
    #[inline(always)]
    pub(crate) fn of(frame: &ParsedFrame<'_>, direction: Direction) -> Self {
        let addresses = [frame.source().into(), frame.destination().into()];
        let (ports, kind) = (frame.ports(), icmp::Kind::of(frame));
        Self::new(direction, frame.layout().protocol(), addresses, ports, kind)
    }

    /// The ends of the packet that `error` quotes, which was going in `direction`.
    pub(crate) fn quoted(error: &icmp::Error, direction: Direction) -> Self {
        let addresses = [error.quoted.source.into(), error.quoted.destination.into()];
        let (ports, kind) = (error.quoted_ports(), error.quoted_kind());
        Self::new(direction, error.quoted.protocol, addresses, ports, kind)
    }
}

#[inline]
pub(crate) fn has_ports(protocol: u8) -> bool {
    matches!(protocol, TCP | UDP)
}
