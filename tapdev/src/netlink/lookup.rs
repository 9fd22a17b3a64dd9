//! What the kernel would do with one packet: its choice of route, and the neighbour's address.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::RouteNetlinkMessage::{GetNeighbour, GetRoute, NewNeighbour, NewRoute};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourExtFlags, NeighbourFlags, NeighbourMessage,
    NeighbourState,
};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteType, RouteVia,
};

use super::route::{ip, towards};
use super::{Netlink, family};
use crate::error::Context;
use crate::{LOOPBACK_INDEX, Mac, Result};

/// All that routing sees of a packet from a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RouteKey {
    /// Where it goes.
    pub destination: IpAddr,
    /// Where it comes from, unless the route is to choose that.
    pub source: Option<IpAddr>,
    /// TCP's or UDP's number.
    pub protocol: u8,
    /// The source's port and the destination's. Either may be 0.
    pub ports: [u16; 2],
    /// The type of service or traffic class.
    pub traffic_class: u8,
    /// The index of the interface that it must leave by, or 0.
    pub interface: u32,
    /// The socket's owner.
    pub user: u32,
}

impl RouteKey {
    /// A key whose other fields leave the choice open.
    pub fn new(destination: IpAddr, protocol: u8, user: u32) -> Self {
        Self {
            destination,
            source: None,
            protocol,
            ports: [0; 2],
            traffic_class: 0,
            interface: 0,
            user,
        }
    }

    fn message(&self, flags: RouteFlags) -> RouteMessage {
        let mut message = towards(self.destination.into());
        message.header.flags = flags | RouteFlags::LookupTable;
        message.header.tos = self.traffic_class;
        if let Some(source) = self.source {
            message.header.source_prefix_length = IpNet::from(source).prefix_len();
            (message.attributes).push(RouteAttribute::Source(source.into()));
        }
        message.attributes.extend([
            RouteAttribute::IpProto(self.protocol),
            RouteAttribute::Sport(self.ports[0]),
            RouteAttribute::Dport(self.ports[1]),
            RouteAttribute::Oif(self.interface),
            RouteAttribute::Uid(self.user),
        ]);
        message
    }
}

/// The kernel's choice for a packet, or the route that it is derived from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RouteChoice {
    /// The addresses that it is for.
    pub destination: IpNet,
    /// The routing table.
    pub table: u32,
    /// Whether the packet stays on this host.
    pub is_local: bool,
    /// Whether it goes to every host on the link.
    pub is_broadcast: bool,
    /// Whether it is put in a tunnel's headers, or given to a program.
    pub is_encapsulated: bool,
    /// Whether a hash of the packet picks one of several next hops.
    pub is_multipath: bool,
    /// The index of the interface, or 0.
    pub interface: u32,
    /// The next hop, unless the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// The source address for a packet that has none yet.
    pub source: Option<IpAddr>,
    /// The path's MTU, if the route sets it or the kernel has learnt it.
    pub mtu: Option<u32>,
    /// The segment size that TCP advertises, if the route sets it.
    pub advertised_mss: Option<u32>,
    /// The time to live, if the route sets it.
    pub hop_limit: Option<u32>,
}

impl RouteChoice {
    fn parse(message: &RouteMessage, destination: IpAddr) -> Option<Self> {
        let header = &message.header;
        let mut choice = Self {
            destination: (IpNet::new(destination, header.destination_prefix_length).ok()?).trunc(),
            table: header.table.into(),
            is_local: matches!(header.kind, RouteType::Local | RouteType::Anycast),
            is_broadcast: header.kind == RouteType::Broadcast,
            ..Self::default()
        };
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Table(table) => choice.table = *table,
                RouteAttribute::Oif(index) => choice.interface = *index,
                RouteAttribute::Gateway(address) => choice.gateway = ip(address),
                RouteAttribute::Via(RouteVia::Inet6(ip)) => choice.gateway = Some((*ip).into()),
                RouteAttribute::PrefSource(address) => choice.source = ip(address),
                RouteAttribute::EncapType(_) => choice.is_encapsulated = true,
                RouteAttribute::Metrics(metrics) => choice.apply(metrics),
                _ => {}
            }
        }
        choice.is_local |= choice.interface == LOOPBACK_INDEX;
        // A group of next hops, in whichever form it is listed, has no interface of its own.
        choice.is_multipath = choice.interface == 0;
        Some(choice)
    }

    fn apply(&mut self, metrics: &[RouteMetric]) {
        for metric in metrics {
            match *metric {
                RouteMetric::Mtu(mtu) => self.mtu = Some(mtu),
                RouteMetric::Advmss(mss) => self.advertised_mss = Some(mss),
                RouteMetric::Hoplimit(hops) => self.hop_limit = Some(hops),
                _ => {}
            }
        }
    }
}

/// The kernel's entry for a neighbour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NeighbourEntry {
    /// The address to which the kernel sends, if it has one.
    pub mac: Option<Mac>,
    /// Whether that needs no check: it is permanent, or has just been confirmed.
    pub is_confirmed: bool,
    /// Whether the kernel keeps it up to date unasked.
    is_managed: bool,
}

impl NeighbourEntry {
    pub(super) fn parse(message: &NeighbourMessage) -> Self {
        use NeighbourState::{Noarp, Permanent, Reachable};
        let mut attributes = message.attributes.iter();
        let mac = attributes.find_map(|attribute| match attribute {
            NeighbourAttribute::LinkLayerAddress(bytes) => bytes[..].try_into().ok(),
            _ => None,
        });
        // Another program keeps such an entry up to date.
        let is_external = message.header.flags.contains(NeighbourFlags::ExtLearned);
        let is_sure = matches!(message.header.state, Permanent | Noarp | Reachable);
        Self {
            mac,
            is_confirmed: mac.is_some() && (is_sure || is_external),
            is_managed: message.attributes.iter().any(|attribute| {
                matches!(attribute, NeighbourAttribute::ExtFlags(it) if it.contains(NeighbourExtFlags::Managed))
            }),
        }
    }
}

fn neighbour_key(interface: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = family(address);
    message.header.ifindex = interface;
    message.attributes = vec![NeighbourAttribute::Destination(match address {
        IpAddr::V4(address) => NeighbourAddress::Inet(address),
        IpAddr::V6(address) => NeighbourAddress::Inet6(address),
    })];
    message
}

impl Netlink {
    /// What the kernel would do with a packet now. An error is the one that its socket would get.
    pub fn choose_route(&mut self, key: &RouteKey) -> io::Result<RouteChoice> {
        self.look_up(key, RouteFlags::empty())
    }

    /// The route that [`choose_route`](Self::choose_route) goes by, as it stands in its table.
    pub fn matching_route(&mut self, key: &RouteKey) -> io::Result<RouteChoice> {
        self.look_up(key, RouteFlags::FibMatch)
    }

    fn look_up(&mut self, key: &RouteKey, flags: RouteFlags) -> io::Result<RouteChoice> {
        let choice = match self.request(GetRoute(key.message(flags)), 0)?.first() {
            Some(NewRoute(message)) => RouteChoice::parse(message, key.destination),
            _ => None,
        };
        choice.ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP))
    }

    /// The kernel's entry for the neighbour at `address`, which is empty if there is none.
    pub fn neighbour(&mut self, interface: u32, address: IpAddr) -> Result<NeighbourEntry> {
        match self.request(GetNeighbour(neighbour_key(interface, address)), 0) {
            Ok(messages) => Ok(match messages.first() {
                Some(NewNeighbour(message)) => NeighbourEntry::parse(message),
                _ => NeighbourEntry::default(),
            }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(NeighbourEntry::default()),
            Err(error) => Err(error).doing(format_args!("look up the neighbour {address}")),
        }
    }

    /// Like [`neighbour`](Self::neighbour), and has the kernel find or check the neighbour as if
    /// it had a packet for it.
    pub fn use_neighbour(&mut self, interface: u32, address: IpAddr) -> Result<NeighbourEntry> {
        let entry = self.neighbour(interface, address)?;
        // The request would turn a permanent or managed entry into an ordinary one.
        if entry.is_confirmed || entry.is_managed {
            return Ok(entry);
        }
        let mut message = neighbour_key(interface, address);
        message.header.flags = NeighbourFlags::Use;
        self.request(NewNeighbour(message), NLM_F_CREATE)
            .doing(format_args!("find the neighbour {address}"))?;
        self.neighbour(interface, address)
    }
}
