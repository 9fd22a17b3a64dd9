//! What a client asks about the kernel's routes and neighbours, and what the switch answers.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The most routes in one [`Questions`].
pub const MAX_ROUTE_QUESTIONS: usize = 96;
/// The most neighbours in one [`Questions`].
pub const MAX_NEIGHBOUR_QUESTIONS: usize = 32;

/// The content of a [`Request::Resolve`](super::Request::Resolve).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Questions {
    /// Packets whose way is wanted.
    pub routes: Vec<RouteQuery>,
    /// Neighbours that the client has packets for. The kernel finds or checks them.
    pub neighbours: Vec<Neighbour>,
}

/// The content of a [`Reply::Resolved`](super::Reply::Resolved), in the order of the questions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Answers {
    /// The position of the [bulletin](crate::bulletin) before the kernel was asked. Any change
    /// from there on may have outdated these.
    pub position: u64,
    /// The packets' ways.
    pub routes: Vec<RouteAnswer>,
    /// The neighbours' addresses.
    pub neighbours: Vec<NeighbourAnswer>,
}

/// All that routing sees of a packet, but for its user: that is the client's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RouteQuery {
    /// Where it goes.
    pub destination: IpAddr,
    /// Where it comes from, unless the route is to choose that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<IpAddr>,
    /// TCP's or UDP's number.
    pub protocol: u8,
    /// The source's port and the destination's.
    #[serde(default)]
    pub ports: [u16; 2],
    /// The type of service or traffic class, without ECN's bits.
    #[serde(default)]
    pub traffic_class: u8,
    /// The index of the interface that is the destination's scope, or 0.
    #[serde(default)]
    pub interface: u32,
}

impl RouteQuery {
    /// A query whose other fields leave the choice open.
    #[inline]
    pub fn new(destination: IpAddr, protocol: u8) -> Self {
        Self {
            destination,
            source: None,
            protocol,
            ports: [0; 2],
            traffic_class: 0,
            interface: 0,
        }
    }
}

/// The kernel's decision, and the packets that it holds for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RouteAnswer {
    /// What becomes of the packet.
    pub decision: Decision,
    /// The packets that no route or rule tells from this one.
    pub class: Class,
}

impl RouteAnswer {
    /// An answer with these fields.
    pub fn new(decision: Decision, class: Class) -> Self {
        Self { decision, class }
    }
}

/// What becomes of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decision {
    /// It leaves by one of the switch's links.
    Link(Hop),
    /// It stays on this host.
    Local,
    /// Only the kernel can send it: by another interface, or in a tunnel.
    Elsewhere,
    /// A socket would fail with this number of Linux's.
    Refused(i32),
}

/// How a packet leaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Hop {
    /// The number of the link.
    pub link: u8,
    /// The neighbour that takes it, unless that is the destination.
    pub gateway: Option<IpAddr>,
    /// Whether it goes to every host on the link.
    pub is_broadcast: bool,
    /// The source address, for a packet that has none yet.
    pub source: Option<IpAddr>,
    /// The longest IP packet, if that may differ from the link's.
    pub mtu: Option<u16>,
    /// The segment size that TCP advertises, unless that follows from the MTU.
    pub advertised_mss: Option<u16>,
    /// The time to live, for a socket that has not set one.
    pub hop_limit: Option<u8>,
}

/// Packets that differ from a [`RouteQuery`] only in their destination and ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Class {
    /// The first destination and the last.
    pub destinations: [IpAddr; 2],
    /// The first and the last of the source's ports, and of the destination's.
    pub ports: [[u16; 2]; 2],
    /// Whether the route has several next hops, and what picks one.
    pub spread: Spread,
}

impl Class {
    /// A class with these fields.
    pub fn new(destinations: [IpAddr; 2], ports: [[u16; 2]; 2], spread: Spread) -> Self {
        Self {
            destinations,
            ports,
            spread,
        }
    }
}

/// How far one packet's decision holds within its [`Class`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Spread {
    /// For all of it.
    None,
    /// For the same destination.
    ByAddress,
    /// For the same destination and ports.
    #[serde(other)]
    ByFlow,
}

/// A host on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Neighbour {
    /// The number of the link.
    pub link: u8,
    /// Its address there.
    pub address: IpAddr,
}

/// What the kernel knows of a [`Neighbour`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NeighbourAnswer {
    /// The address to which the kernel sends, if it has one.
    pub mac: Option<[u8; 6]>,
    /// Whether that needs no check: it is permanent, or has just been confirmed.
    pub is_confirmed: bool,
}

impl NeighbourAnswer {
    /// An answer with these fields.
    pub fn new(mac: Option<[u8; 6]>, is_confirmed: bool) -> Self {
        Self { mac, is_confirmed }
    }
}
