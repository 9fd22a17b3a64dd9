//! What has changed about routing, and which packets the routes and rules tell apart.
//!
//! Only the selectors of a route or rule are read, and from its bytes. So one with an attribute that
//! no parser knows is still seen, and a table of a million routes needs no memory.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_DUMP, NetlinkMessage, NetlinkPayload, NlasIterator};
use netlink_packet_route::RouteNetlinkMessage::{self, NewNeighbour};
use netlink_packet_route::link::LinkMessage;
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourState};
use netlink_sys::Socket;
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::raw::Raw;
use super::{DATAGRAM_LEN, NeighbourEntry, Netlink, exchange, split};
use crate::error::Context;
use crate::{LOOPBACK_INDEX, Result};

/// The fixed part of a route, a rule and an address label alike.
const HEADER_LEN: usize = 12;
/// `RTA_DST`, `FRA_DST` and `IFAL_ADDRESS`.
const DESTINATION: u16 = 1;
const FRA_SPORT_RANGE: u16 = 23;
const FRA_DPORT_RANGE: u16 = 24;
const FRA_SPORT_MASK: u16 = 28;
const FRA_DPORT_MASK: u16 = 29;
/// `FRA_DSCP_MASK`, the newest selector of Linux 6.15.
const LAST_KNOWN_SELECTOR: u16 = 30;
const RTNLGRP_NEXTHOP: u32 = 32;
/// Room for the notices of some thousand routes.
const QUEUE_LEN: usize = 4 << 20;

/// The destinations and ports that a route or rule singles out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Selector {
    /// The destinations.
    pub destination: IpNet,
    /// The first and the last of the source's ports, and of the destination's.
    pub ports: [Option<[u16; 2]>; 2],
    /// Whether it also selects in a way that no range describes, such as by a mask on ports.
    pub is_irregular: bool,
}

/// A change that may send packets another way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// A route has come or changed.
    Route(Selector),
    /// A route has gone.
    RouteRemoved(Selector),
    /// A rule has come.
    Rule(Selector),
    /// A rule has gone.
    RuleRemoved,
    /// The kernel has an address for a neighbour, or an administrator has taken it away.
    Neighbour {
        /// The index of the interface.
        interface: u32,
        /// The neighbour.
        address: IpAddr,
        /// What is now known of it.
        entry: NeighbourEntry,
    },
    /// An interface, address, next hop or setting has changed. Routes may go with it unannounced.
    Other,
    /// Notices were lost.
    Overrun,
}

impl Raw {
    /// None unless it is about IPv4 or IPv6.
    fn selector(&self) -> Option<Selector> {
        let (header, attributes) = self.payload.split_first_chunk::<HEADER_LEN>()?;
        let mut address: IpAddr = match header[0].into() {
            libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
            libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let mut selector = Selector::default();
        let is_rule = self.kind == libc::RTM_NEWRULE;
        for attribute in NlasIterator::new(attributes).flatten() {
            match (attribute.kind(), attribute.value()) {
                (DESTINATION, &[a, b, c, d]) => address = [a, b, c, d].into(),
                (DESTINATION, bytes) => address = <[u8; 16]>::try_from(bytes).ok()?.into(),
                _ if !is_rule => {}
                (kind @ (FRA_SPORT_RANGE | FRA_DPORT_RANGE), &[a, b, c, d]) => {
                    let range = [[a, b], [c, d]].map(u16::from_ne_bytes);
                    selector.ports[usize::from(kind - FRA_SPORT_RANGE)] = Some(range);
                }
                (FRA_SPORT_MASK | FRA_DPORT_MASK, mask) => {
                    selector.is_irregular |= mask != [0xff; 2];
                }
                (kind, _) => selector.is_irregular |= kind > LAST_KNOWN_SELECTOR,
            }
        }
        let prefix_len = header[1 + usize::from(self.kind == libc::RTM_NEWADDRLABEL)];
        selector.destination = IpNet::new(address, prefix_len).ok()?.trunc();
        Some(selector)
    }
}

impl Notice {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let NetlinkPayload::InnerMessage(raw) =
            NetlinkMessage::<Raw>::deserialize(bytes).ok()?.payload
        else {
            return None;
        };
        match raw.kind {
            libc::RTM_NEWROUTE => raw.selector().map(Self::Route),
            libc::RTM_DELROUTE => raw.selector().map(Self::RouteRemoved),
            libc::RTM_NEWRULE => raw.selector().map(Self::Rule),
            libc::RTM_DELRULE => Some(Self::RuleRemoved),
            libc::RTM_NEWNEIGH => Self::parse_neighbour(bytes),
            // Either the kernel has merely tidied up, or another notice has come first.
            libc::RTM_DELNEIGH | libc::RTM_GETNEIGH => None,
            _ => Some(Self::Other),
        }
    }

    fn parse_neighbour(bytes: &[u8]) -> Option<Self> {
        let whole = NetlinkMessage::<RouteNetlinkMessage>::deserialize(bytes).ok()?;
        let NetlinkPayload::InnerMessage(NewNeighbour(message)) = &whole.payload else {
            return None;
        };
        let entry = NeighbourEntry::parse(message);
        let is_removed =
            message.header.state == NeighbourState::Failed && whole.header.port_number != 0;
        let address = message.attributes.iter().find_map(|it| match *it {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some(ip.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some(ip.into()),
            _ => None,
        })?;
        (entry.mac.is_some() || is_removed).then_some(Self::Neighbour {
            interface: message.header.ifindex,
            address,
            entry,
        })
    }
}

/// Becomes readable when there is a [`Notice`].
#[derive(Debug)]
pub struct Notices(Socket);

impl Notices {
    /// Starts listening in the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        let socket = super::open_socket(super::NETLINK_ROUTE)?;
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_IPV4_NETCONF,
            libc::RTNLGRP_IPV6_NETCONF,
            RTNLGRP_NEXTHOP,
        ];
        super::subscribe(&socket, &groups).doing("watch the routes")?;
        // In a user namespace the usual size has to do.
        let _ = rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, QUEUE_LEN);
        Ok(Self(socket))
    }

    /// Shows `visit` the notices that wait, from up to `limit` datagrams. Never blocks.
    pub fn receive(&self, limit: usize, mut visit: impl FnMut(Notice)) {
        let mut datagram = Vec::with_capacity(DATAGRAM_LEN);
        for _ in 0..limit {
            datagram.clear();
            let room = rustix::buffer::spare_capacity(&mut datagram);
            match rustix::net::recv(&self.0, room, RecvFlags::DONTWAIT) {
                Ok(_) => split(&datagram)
                    .filter_map(Notice::parse)
                    .for_each(&mut visit),
                Err(Errno::AGAIN) => return,
                Err(_) => visit(Notice::Overrun),
            }
        }
    }
}

impl AsFd for Notices {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Netlink {
    /// Shows `visit` the selector of every route and rule. It may miss those that change meanwhile,
    /// of which [`Notices`] tells.
    pub fn visit_selectors(&mut self, mut visit: impl FnMut(Selector)) -> Result<()> {
        (self.list_selectors(libc::RTM_GETRULE, &mut visit)).doing("list rules")?;
        (self.list_selectors(libc::RTM_GETROUTE, &mut visit)).doing("list routes")
    }

    /// The destinations that each rule is for.
    pub fn rule_destinations(&mut self) -> Result<Vec<IpNet>> {
        let mut prefixes = Vec::new();
        self.list_selectors(libc::RTM_GETRULE, |it| prefixes.push(it.destination))
            .doing("list rules")?;
        Ok(prefixes)
    }

    /// The prefixes whose labels have a say in the choice of an IPv6 source address.
    pub fn labelled_prefixes(&mut self) -> Result<Vec<IpNet>> {
        let mut prefixes = Vec::new();
        self.list_selectors(libc::RTM_GETADDRLABEL, |it| prefixes.push(it.destination))
            .doing("list address labels")?;
        Ok(prefixes)
    }

    /// Waits until the changes that have been announced are complete. Linux announces some before
    /// it makes them, under a lock that a look-up does not take and this request does.
    pub fn await_changes(&mut self) -> Result<()> {
        let mut loopback = LinkMessage::default();
        loopback.header.index = LOOPBACK_INDEX;
        let reply = self.request(RouteNetlinkMessage::GetLink(loopback), 0);
        reply.map(drop).doing("look up the loopback interface")
    }

    fn list_selectors(
        &mut self,
        kind: u16,
        mut visit: impl FnMut(Selector),
    ) -> std::io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut payload = vec![0; HEADER_LEN];
        // Routes and rules are listed for all families at once, and labels only for their own.
        if kind == libc::RTM_GETADDRLABEL {
            payload[0] = libc::AF_INET6.try_into().unwrap_or_default();
        }
        let request = Raw { kind, payload };
        exchange(&self.socket, self.sequence, request, NLM_F_DUMP, |raw| {
            raw.selector().map(&mut visit);
        })
    }
}
