//! ARP and IPv6 neighbour discovery, as one protocol.

use std::net::IpAddr;

use usnet_packet::ethernet::{self, BROADCAST, Mac};
use usnet_packet::{ParsedFrame, arp, ndp};

use super::Ip;
use crate::counters::Dropped;

impl Ip {
    pub(super) fn input_arp(&mut self, frame: &[u8]) -> Result<(), Dropped> {
        let message = arp::Message::parse(frame).ok_or(Dropped::Malformed)?;
        let is_for_us = message.is_request && self.routes.has_address(message.target.into());
        self.learn(message.sender.into(), message.sender_mac, is_for_us);
        if is_for_us && self.has_no_switch && !message.is_announcement() {
            self.enqueue(message.reply(self.routes.mac).frame(message.sender_mac));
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
                    self.enqueue(ndp::advertisement(self.routes.mac, target, asker));
                }
            }
            _ => return Err(Dropped::NotForUs),
        }
        Ok(())
    }

    /// A neighbour that we have not asked for is remembered only if it has asked for us.
    fn learn(&mut self, neighbour: IpAddr, mac: Mac, has_asked: bool) {
        if !ethernet::is_group(mac)
            && self.routes.is_unicast(neighbour)
            && self.neighbours.learn(self.now, neighbour, mac, has_asked)
        {
            self.settle(neighbour, Some(mac));
        }
    }

    /// Asks the link who has `neighbour`.
    pub(super) fn probe(&mut self, neighbour: IpAddr) {
        let mac = self.routes.mac;
        match (self.routes.source(neighbour, neighbour), neighbour) {
            (Some(IpAddr::V4(source)), IpAddr::V4(target)) => {
                self.enqueue(arp::Message::request(mac, source, target).frame(BROADCAST));
            }
            (Some(IpAddr::V6(source)), IpAddr::V6(target)) => {
                self.enqueue(ndp::solicitation(mac, source, target));
            }
            _ => {}
        }
    }

    /// Tells the link that we have `address`.
    pub(super) fn announce(&mut self, address: IpAddr) {
        let mac = self.routes.mac;
        self.enqueue(match address {
            IpAddr::V4(ours) => arp::Message::request(mac, ours, ours).frame(BROADCAST),
            IpAddr::V6(ours) => ndp::advertisement(mac, ours, None),
        });
    }
}
