//! Which frames a capture wants. It is decided by their headers, before anything is copied.

use std::collections::VecDeque;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use usnet_matcher::{LinkId, StackId};
use usnet_packet::{ParsedFrame, arp, ethernet, icmp};

use super::{Fate, Origin, Target};
use crate::nic::Frame;

/// How many fragmented datagrams a worker follows at once.
const FOLLOWED_DATAGRAMS: usize = 32;

/// Ports in a row, of TCP or UDP or of both.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ports {
    pub(crate) protocol: Option<u8>,
    pub(crate) first: u16,
    pub(crate) last: u16,
}

impl Ports {
    /// Whether one end of a packet or connection of `protocol` is among them.
    pub(crate) fn meet(self, protocol: u8, ends: [u16; 2]) -> bool {
        self.protocol.is_none_or(|wanted| wanted == protocol)
            && (ends.iter()).any(|port| (self.first..=self.last).contains(port))
    }
}

impl From<u16> for Ports {
    fn from(port: u16) -> Self {
        Self {
            protocol: None,
            first: port,
            last: port,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Protocol {
    Arp,
    Ip(u8),
}

/// Whether `wanted` is empty, which stands for anything, or has an entry that `fits`.
pub(crate) fn any_of<T>(wanted: &[T], fits: impl FnMut(&T) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(fits)
}

/// A frame must fit one entry of each list that is not empty.
#[derive(Clone, Default)]
pub(crate) struct Selection {
    pub(crate) hosts: Vec<IpNet>,
    pub(crate) ports: Vec<Ports>,
    pub(crate) protocols: Vec<Protocol>,
    pub(crate) links: Vec<LinkId>,
    /// Its sender or a receiver.
    pub(crate) stacks: Vec<StackId>,
    /// The names of reasons to drop it.
    pub(crate) reasons: Vec<&'static str>,
    /// The latest datagrams whose first fragment had a wanted port, which the others do not show.
    pub(crate) followed: VecDeque<([IpAddr; 2], u32)>,
}

impl Selection {
    /// `fates` are the frame's own, and those of its copies.
    pub(super) fn admits(
        &mut self,
        origin: Origin,
        frame: &Frame<'_>,
        fates: impl Iterator<Item = Fate> + Clone,
    ) -> bool {
        let involves = |&stack: &StackId| {
            origin == Origin::Stack(stack) || fates.clone().any(|fate| fate.is_for(stack))
        };
        let befell = |&reason: &&str| fates.clone().any(|fate| fate.reason() == Some(reason));
        // The headers come first, or a first fragment that was held would not be followed.
        self.admits_headers(frame)
            && any_of(&self.stacks, involves)
            && any_of(&self.reasons, befell)
    }

    fn admits_headers(&mut self, frame: &Frame<'_>) -> bool {
        if self.hosts.is_empty() && self.ports.is_empty() && self.protocols.is_empty() {
            return true;
        }
        let Some(layout) = frame.layout() else {
            return arp_addresses(frame.head())
                .is_some_and(|hosts| self.admits_packet(Protocol::Arp, &hosts, None));
        };
        let packet = ParsedFrame::new(frame.head(), layout);
        let hosts = [packet.source(), packet.destination()];
        let protocol = Protocol::Ip(layout.protocol());
        if let Some(id) = packet.fragment_id().filter(|_| !self.ports.is_empty()) {
            return self.admits_fragment(protocol, (hosts, id), packet.first_fragment_ports());
        }
        self.admits_packet(protocol, &hosts, packet.ports()) || self.admits_subject(&packet)
    }

    fn admits_packet(&self, protocol: Protocol, hosts: &[IpAddr], ends: Option<[u16; 2]>) -> bool {
        let has_port = |ports: &Ports| match (protocol, ends) {
            (Protocol::Ip(protocol), Some(ends)) => ports.meet(protocol, ends),
            _ => false,
        };
        any_of(&self.protocols, |&wanted| wanted == protocol)
            && any_of(&self.hosts, |net| hosts.iter().any(|ip| net.contains(ip)))
            && any_of(&self.ports, has_port)
    }

    fn admits_fragment(
        &mut self,
        protocol: Protocol,
        datagram: ([IpAddr; 2], u32),
        ends: Option<[u16; 2]>,
    ) -> bool {
        if ends.is_none() {
            return self.followed.contains(&datagram);
        }
        self.followed.retain(|earlier| *earlier != datagram);
        let is_wanted = self.admits_packet(protocol, &datagram.0, ends);
        if is_wanted {
            self.followed.truncate(FOLLOWED_DATAGRAMS - 1);
            self.followed.push_front(datagram);
        }
        is_wanted
    }

    /// An ICMP error also counts as the packet that it quotes, and neighbour discovery as from
    /// the address that it is about.
    fn admits_subject(&self, packet: &ParsedFrame<'_>) -> bool {
        let own = Protocol::Ip(packet.layout().protocol());
        match icmp::Kind::of(packet) {
            icmp::Kind::Error => icmp::Error::parse(packet).is_ok_and(|error| {
                let hosts = [
                    packet.source(),
                    error.quoted.source,
                    error.quoted.destination,
                ];
                let (quoted, ends) = (Protocol::Ip(error.quoted.protocol), error.quoted_ports());
                self.admits_packet(quoted, &hosts, ends) || self.admits_packet(own, &hosts, None)
            }),
            icmp::Kind::Neighbor => {
                match (packet.transport(), packet.payload().first_chunk::<16>()) {
                    ([NEIGHBOR_SOLICITATION | NEIGHBOR_ADVERTISEMENT, ..], Some(&target)) => {
                        self.admits_packet(own, &[target.into()], None)
                    }
                    _ => false,
                }
            }
            _ => false,
        }
    }
}

const NEIGHBOR_SOLICITATION: u8 = 135;
const NEIGHBOR_ADVERTISEMENT: u8 = 136;

fn arp_addresses(frame: &[u8]) -> Option<[IpAddr; 2]> {
    let is_arp = ethernet::Header::parse(frame)?.ether_type == ethernet::ARP;
    let message = arp::Message::parse(frame).filter(|_| is_arp)?;
    Some([message.sender.into(), message.target.into()])
}

impl Fate {
    fn is_for(self, stack: StackId) -> bool {
        matches!(self, Self::Sent(Target::Stack(to)) | Self::Lost(Target::Stack(to), _) if to == stack)
    }

    fn reason(self) -> Option<&'static str> {
        match self {
            Self::Refused(reason) => Some(reason.name()),
            Self::Lost(_, loss) => Some(loss.describe().0),
            _ => None,
        }
    }
}
