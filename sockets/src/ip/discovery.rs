//! ARP and IPv6 neighbour discovery, as one protocol, for a stack that does not leave them to the kernel.

use std::net::IpAddr;

use usnet_channel::control::routing::Neighbour;
use usnet_packet::ethernet::{self, BROADCAST, Mac};
use usnet_packet::{ParsedFrame, arp, ndp};

use super::Ip;
use super::held::Awaited;
use crate::counters::Dropped;

impl Ip {
    pub(super) fn input_arp(&mut self, frame: &[u8]) -> Result<(), Dropped> {
        let message = arp::Message::parse(frame).ok_or(Dropped::Malformed)?;
        let is_for_us = message.is_request && self.routes.has_address(message.target.into());
        self.learn(message.sender.into(), message.sender_mac, is_for_us);
        if is_for_us && self.has_no_switch && !message.is_announcement() {
            self.enqueue(
                0,
                message
                    .reply(self.routes.link(0).mac)
                    .frame(message.sender_mac),
            );
        }
        Ok(())
    }

    pub(super) fn input_ndp(&mut self, frame: &ParsedFrame<'_>) -> Result<(), Dropped> {
        let message = ndp::Message::parse(frame).ok_or(Dropped::Malformed)?;
        let mac = message.mac.map_or(frame.source_mac(), |(mac, _)| mac);
        match (message.kind, frame.source()) {
            (ndp::Kind::Advertisement(target), _) => self.learn(target.into(), mac, false),
            (ndp::Kind::Solicitation(target), IpAddr::V6(sender)) => {
                let is_for_us = self.routes.has_address(target.into());
                self.learn(sender.into(), mac, is_for_us);
                if is_for_us && self.has_no_switch && sender != target {
                    let asker = Some((mac, sender));
                    self.enqueue(
                        0,
                        ndp::advertisement(self.routes.link(0).mac, target, asker),
                    );
                }
            }
            _ => return Err(Dropped::NotForUs),
        }
        Ok(())
    }

    /// A neighbour that we have not asked for is remembered only if it has asked for us.
    fn learn(&mut self, address: IpAddr, mac: Mac, has_asked: bool) {
        let link = self.arrived_by;
        let neighbour = Neighbour { link, address };
        if !self.routes.has_kernels_neighbours()
            && !ethernet::is_group(mac)
            && self.routes.is_unicast(address)
            && self.neighbours.learn(self.now, neighbour, mac, has_asked)
        {
            self.note_neighbour_changed();
            self.release(Awaited::Neighbour(neighbour));
        }
    }

    /// Asks the link who `neighbour` is.
    pub(super) fn solicit(&mut self, Neighbour { link, address }: Neighbour) {
        let mac = self.routes.link(link).mac;
        let request = match (self.routes.source(address, address), address) {
            (Some(IpAddr::V4(source)), IpAddr::V4(target)) => {
                arp::Message::request(mac, source, target).frame(BROADCAST)
            }
            (Some(IpAddr::V6(source)), IpAddr::V6(target)) => {
                ndp::solicitation(mac, source, target)
            }
            _ => return,
        };
        self.enqueue(link, request);
    }

    /// Tells the link that we have `address`.
    pub(super) fn announce(&mut self, address: IpAddr) {
        let mac = self.routes.link(0).mac;
        self.enqueue(
            0,
            match address {
                IpAddr::V4(ours) => arp::Message::request(mac, ours, ours).frame(BROADCAST),
                IpAddr::V6(ours) => ndp::advertisement(mac, ours, None),
            },
        );
    }
}
