//! Headers, checksums, segmentation and reassembly, shared by the switch and the socket library.
//!
//! Frames are untagged Ethernet. [`Layout::parse`] checks a frame's lengths once and locates its
//! headers, and a [`ParsedFrame`] reads their fields. Each protocol's module has the one parser and
//! the one builder for its messages.

#![forbid(unsafe_code)]

pub mod arp;
mod checksum;
mod coalesce;
pub mod ethernet;
mod fragment;
pub mod icmp;
pub mod ip;
mod layout;
pub mod ndp;
mod offload;
mod parsed;
mod reassembly;
mod segment;
mod sum;
pub mod tcp;
#[cfg(test)]
mod tests;
pub mod udp;

pub use coalesce::Run;
pub use fragment::fragment;
pub use layout::{IpVersion, Layout, ParseError};
pub use offload::{Checksum, Offload};
pub use parsed::ParsedFrame;
pub use reassembly::{Datagram, Reassembler, ReassemblyError};
pub use segment::Segment;
pub use sum::Sum;

/// The length of an Ethernet header, and so the offset of the IP header in every frame.
pub const ETHERNET_LEN: usize = 14;

/// The longest frame that any port carries: an Ethernet header, an IPv6 header and the longest IP payload.
pub const MAX_FRAME_LEN: usize = 14 + 40 + 65_535;

/// IP protocol numbers.
pub mod protocol {
    /// The IPv6 hop-by-hop options header.
    pub const HOP_BY_HOP: u8 = 0;
    /// ICMP for IPv4.
    pub const ICMP: u8 = 1;
    /// IPv4 multicast group management.
    pub const IGMP: u8 = 2;
    /// TCP.
    pub const TCP: u8 = 6;
    /// UDP.
    pub const UDP: u8 = 17;
    /// The Datagram Congestion Control Protocol.
    pub const DCCP: u8 = 33;
    /// The IPv6 routing header.
    pub const ROUTING: u8 = 43;
    /// The IPv6 fragment header.
    pub const FRAGMENT: u8 = 44;
    /// ICMP for IPv6.
    pub const ICMPV6: u8 = 58;
    /// The IPv6 destination options header.
    pub const DESTINATION_OPTIONS: u8 = 60;
    /// The Stream Control Transmission Protocol.
    pub const SCTP: u8 = 132;
    /// UDP with a checksum that may cover only a part.
    pub const UDP_LITE: u8 = 136;
}
