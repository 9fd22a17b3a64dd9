//! Checks each received frame, and says what it is for.

use std::net::IpAddr;
use std::time::Duration;

use usnet_packet::{Checksum, IpVersion, Layout, Offload, protocol};

use super::discovery::{self, Message};
use super::icmp::{self, Report};
use super::{Ip, wire};
use crate::counters::Dropped;

const V6_HOP_LIMIT_OFFSET: usize = 21;
/// ICMP errors go at up to 1,000 a second in bursts of 50, as in Linux.
const ERROR_COST: Duration = Duration::from_millis(1);
const ERROR_BURST: Duration = Duration::from_millis(50);
/// RFC 8201, section 4.
const PATH_MTU_LIFETIME: Duration = Duration::from_secs(600);
const MAX_PATH_MTUS: usize = 1024;

/// What a frame holds for the layers above.
pub(crate) enum Input<'a> {
    Nothing,
    Tcp(Layout),
    Udp(Layout),
    Error(Report<'a>),
}

impl Ip {
    pub(crate) fn input<'a>(&mut self, frame: &'a [u8], offload: Offload) -> Input<'a> {
        self.classify(frame, offload).unwrap_or_else(|reason| {
            self.counters.count(reason);
            Input::Nothing
        })
    }

    fn classify<'a>(&mut self, frame: &'a [u8], offload: Offload) -> Result<Input<'a>, Dropped> {
        if frame.get(12..14) == Some(&wire::ARP) {
            self.discover(discovery::parse_arp(frame).ok_or(Dropped::Malformed)?);
            return Ok(Input::Nothing);
        }
        let layout = Layout::parse(frame, frame.len()).map_err(|_| Dropped::Malformed)?;
        let frame = &frame[..layout.frame_len()];
        if layout.is_fragment() {
            return Err(Dropped::Malformed);
        }
        if offload.checksum == Checksum::Unverified && !layout.verify(frame) {
            return Err(Dropped::BadChecksum);
        }
        let (source, destination) = (layout.source(frame), layout.destination(frame));
        let unicast = self.routes.has_address(destination) && self.routes.is_unicast(source);
        match layout.protocol() {
            protocol::TCP if unicast => Ok(Input::Tcp(layout)),
            protocol::UDP if unicast || self.is_to_many(source, destination) => {
                Ok(Input::Udp(layout))
            }
            _ if layout.is_icmp() => self.input_icmp(layout, frame, unicast),
            _ => Err(Dropped::NotForUs),
        }
    }

    /// A host that has no address yet broadcasts from the unspecified one.
    fn is_to_many(&self, source: IpAddr, destination: IpAddr) -> bool {
        (destination.is_multicast() || self.routes.is_broadcast(destination))
            && (source.is_unspecified() || self.routes.is_unicast(source))
    }

    fn input_icmp<'a>(
        &mut self,
        layout: Layout,
        frame: &'a [u8],
        unicast: bool,
    ) -> Result<Input<'a>, Dropped> {
        let (source, message) = (layout.source(frame), &frame[layout.transport_offset()..]);
        if layout.version() == IpVersion::V6
            && frame[V6_HOP_LIMIT_OFFSET] == discovery::HOP_LIMIT
            && let Some(&mac) = frame[6..].first_chunk()
            && let Some(message) = discovery::parse_icmpv6(source, mac, message)
        {
            self.discover(message);
        } else if !unicast {
            return Err(Dropped::NotForUs);
        } else if let Some(report) = icmp::parse_error(layout.version(), message) {
            return Ok(Input::Error(report));
        } else {
            let reply = icmp::echo_reply(layout, frame).filter(|_| self.alone);
            self.send_finished(source, reply.ok_or(Dropped::NotForUs)?);
        }
        Ok(Input::Nothing)
    }

    fn discover(&mut self, message: Message) {
        let Message { sender, mac, .. } = message;
        let ours = (message.asks_for).filter(|&asked| self.routes.has_address(asked));
        let is_one_station = mac[0] & 1 == 0;
        if is_one_station
            && self.routes.is_unicast(sender)
            && (self.neighbours).learn(self.now, sender, mac, ours.is_some())
        {
            self.settle(sender, Some(mac));
        }
        if let Some(address) = ours.filter(|&ours| self.alone && ours != sender) {
            self.enqueue(discovery::answer(self.routes.mac, address, Some(message)));
        }
    }

    /// Counts a datagram that no socket wants, and tells its sender.
    pub(crate) fn refuse(&mut self, layout: Layout, frame: &[u8]) {
        self.counters.count(Dropped::ClosedPort);
        let credit = self.error_credit.max(self.now);
        if self.routes.has_address(layout.destination(frame)) && credit < self.now + ERROR_BURST {
            self.error_credit = credit + ERROR_COST;
            let error = icmp::port_unreachable(layout, &frame[..layout.frame_len()]);
            self.send_finished(layout.source(frame), error);
        }
    }

    /// Makes later datagrams for `destination` go in fragments of at most `mtu` bytes.
    pub(crate) fn lower_path_mtu(&mut self, destination: IpAddr, mtu: u32) {
        let least = if destination.is_ipv4() { 552 } else { 1280 };
        let mtu = u16::try_from(mtu).unwrap_or(u16::MAX).max(least);
        if mtu < self.path_mtu(destination) {
            if self.path_mtus.len() >= MAX_PATH_MTUS {
                self.path_mtus.clear();
            }
            let until = self.now + PATH_MTU_LIFETIME;
            self.path_mtus.insert(destination, (mtu, until));
        }
    }
}
