//! The UDP header, and the one field of DHCP that ties an answer to its request.

use byteorder::{BE, ByteOrder};

use crate::protocol::UDP;
use crate::{IpVersion, ParsedFrame};

/// The length of the header.
pub const HEADER_LEN: usize = 8;

/// The port of DHCP servers for IPv4.
pub const DHCP_SERVER: u16 = 67;
const DHCP_CLIENT: u16 = 68;
const DHCPV6_CLIENT: u16 = 546;
const DHCPV6_SERVER: u16 = 547;
/// The fixed fields of DHCP for IPv4.
const DHCP_MIN_LEN: usize = 236;

/// A header whose checksum has yet to be filled in.
#[inline]
pub fn header(source_port: u16, destination_port: u16, payload_len: usize) -> [u8; HEADER_LEN] {
    let len = u16::try_from(HEADER_LEN + payload_len).unwrap_or(u16::MAX);
    let mut header = [0; HEADER_LEN];
    BE::write_u16_into(&[source_port, destination_port, len, 0], &mut header);
    header
}

/// Whether `frame` is a datagram whose sender has left the checksum out.
#[inline]
pub fn lacks_checksum(frame: &ParsedFrame<'_>) -> bool {
    frame.is(UDP) && frame.transport()[6..8] == [0, 0]
}

/// A DHCP or DHCPv6 message, with its transaction number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dhcp {
    /// From a client.
    Request(u32),
    /// To a client.
    Reply(u32),
}

impl Dhcp {
    /// The message in a whole frame, if it has one.
    #[inline]
    pub fn parse(frame: &ParsedFrame<'_>) -> Option<Self> {
        let ports = frame.ports().filter(|_| frame.is(UDP))?;
        let message = frame.payload();
        let number_v4 = |operation| {
            let is_valid = message.len() >= DHCP_MIN_LEN && message[0] == operation;
            is_valid.then(|| BE::read_u32(&message[4..]))
        };
        let number_v6 = || Some(BE::read_u24(message.get(1..4)?));
        match (frame.layout().version(), ports) {
            (IpVersion::V4, [DHCP_CLIENT, DHCP_SERVER]) => number_v4(1).map(Self::Request),
            (IpVersion::V4, [DHCP_SERVER, DHCP_CLIENT]) => number_v4(2).map(Self::Reply),
            (IpVersion::V6, [DHCPV6_CLIENT, DHCPV6_SERVER]) => number_v6().map(Self::Request),
            // A DHCPv6 server may answer from any port.
            (IpVersion::V6, [_, DHCPV6_CLIENT]) => number_v6().map(Self::Reply),
            _ => None,
        }
    }
}
