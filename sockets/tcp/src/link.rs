//! The way out: packets, and whoever takes them.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, SocketAddr};

use usnet_packet::Offload;

use crate::Error;

/// The two ends of a connection, of one address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// Our end.
    pub local: SocketAddr,
    /// The peer's end.
    pub remote: SocketAddr,
}

impl Flow {
    pub(crate) fn new(local: (IpAddr, u16), remote: (IpAddr, u16)) -> Self {
        let (local, remote) = (local.into(), remote.into());
        Self { local, remote }
    }

    /// The length of an IP and a TCP header without options.
    pub(crate) fn header_len(&self) -> u16 {
        if self.local.is_ipv4() { 40 } else { 60 }
    }
}

impl Hash for Flow {
    // Every segment pays for this, and a write per field costs several times as much.
    fn hash<H: Hasher>(&self, state: &mut H) {
        let ports = u32::from(self.local.port()) << 16 | u32::from(self.remote.port());
        match (self.local.ip(), self.remote.ip()) {
            (IpAddr::V4(local), IpAddr::V4(remote)) => {
                state.write([local.octets(), remote.octets(), ports.to_ne_bytes()].as_flattened());
            }
            (local, remote) => (local, remote, ports).hash(state),
        }
    }
}

/// An outgoing IP packet, in pieces.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// From where to where it goes.
    pub flow: &'a Flow,
    /// The IP and TCP headers, complete but for the TCP checksum.
    pub headers: &'a [u8],
    /// The data. Either piece may be empty.
    pub payload: [&'a [u8]; 2],
    /// The checksum and segmentation work left to do.
    pub offload: Offload,
}

impl<'a> Packet<'a> {
    /// The length of the whole packet.
    pub fn ip_len(&self) -> usize {
        self.parts().iter().map(|part| part.len()).sum()
    }

    /// The pieces, in order.
    pub fn parts(&self) -> [&'a [u8]; 3] {
        [self.headers, self.payload[0], self.payload[1]]
    }
}

/// Takes outgoing packets. `T` is the value that the stack's owner keeps with each connection.
pub trait Link<T> {
    /// Copies the packet out, whole or not at all. Replies such as resets have no `context`.
    fn send(&mut self, context: Option<&mut T>, packet: &Packet<'_>) -> Result<(), Blocked>;
}

/// Why a link did not take a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// There is no room. Transmission stops, and the next call carries on from here.
    Full,
    /// The next hop is being looked up. This connection alone waits, for
    /// [`Tcp::retry_unresolved`](crate::Tcp::retry_unresolved) or its next timer.
    Unresolved,
    /// There is no next hop. This fails a connect, and otherwise counts as a lost packet.
    Unreachable(Error),
}
