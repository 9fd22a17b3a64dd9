//! Checks each received frame, and says what it is for.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use usnet_packet::{Checksum, Layout, Offload, ParsedFrame, ethernet, icmp, protocol};

use super::held::Unrouted;
use super::icmp::{Report, interpret};
use super::routes::is_link_scoped;
use super::{Ip, scoped};
use crate::counters::Dropped;

/// ICMP errors go at up to 1,000 a second in bursts of 50, as in Linux.
const ERROR_COST: Duration = Duration::from_millis(1);
const ERROR_BURST: Duration = Duration::from_millis(50);
/// RFC 8201, section 4.
const PATH_MTU_LIFETIME: Duration = Duration::from_secs(600);
const MAX_PATH_MTUS: usize = 1024;

/// What a frame holds for the layers above.
pub(crate) enum Input {
    Nothing,
    Tcp(Layout),
    Udp(Layout),
    Error(Report),
}

impl Ip {
    pub(crate) fn input(&mut self, link: u8, frame: &[u8], offload: Offload) -> Input {
        self.arrived_by = link;
        self.classify(frame, offload).unwrap_or_else(|reason| {
            self.counters.count(reason);
            Input::Nothing
        })
    }

    fn classify(&mut self, bytes: &[u8], offload: Offload) -> Result<Input, Dropped> {
        let Ok(frame) = ParsedFrame::parse(bytes) else {
            return match ethernet::Header::parse(bytes).map(|header| header.ether_type) {
                Some(ethernet::ARP) => self.input_arp(bytes).map(|()| Input::Nothing),
                _ => Err(Dropped::Malformed),
            };
        };
        let layout = frame.layout();
        if layout.is_fragment() {
            return Err(Dropped::Malformed);
        }
        if offload.checksum == Checksum::Unverified && !layout.verify(frame.bytes()) {
            return Err(Dropped::BadChecksum);
        }
        let (source, destination) = (frame.source(), frame.destination());
        let unicast = self.routes.has_address(destination) && self.routes.is_unicast(source);
        match layout.protocol() {
            protocol::TCP if unicast => {
                if is_link_scoped(source) {
                    let [port, _] = frame.ports().unwrap_or_default();
                    self.note_scope(
                        (source, port).into(),
                        self.routes.link(self.arrived_by).index,
                    );
                }
                Ok(Input::Tcp(layout))
            }
            protocol::UDP if unicast || self.is_to_many(source, destination) => {
                Ok(Input::Udp(layout))
            }
            _ => self.input_icmp(&frame, unicast),
        }
    }

    /// A host that has no address yet broadcasts from the unspecified one.
    fn is_to_many(&self, source: IpAddr, destination: IpAddr) -> bool {
        (destination.is_multicast() || self.routes.is_broadcast(destination))
            && (source.is_unspecified() || self.routes.is_unicast(source))
    }

    fn input_icmp(&mut self, frame: &ParsedFrame<'_>, unicast: bool) -> Result<Input, Dropped> {
        match icmp::Kind::of(frame) {
            icmp::Kind::Neighbor => self.input_ndp(frame)?,
            icmp::Kind::Error if unicast => {
                let message = icmp::Error::parse(frame).map_err(|_| Dropped::Malformed)?;
                return interpret(&message)
                    .map(Input::Error)
                    .ok_or(Dropped::NotForUs);
            }
            icmp::Kind::EchoRequest(_) if unicast && self.has_no_switch => {
                self.answer(frame, icmp::echo_reply(frame, Default::default()));
            }
            _ => return Err(Dropped::NotForUs),
        }
        Ok(Input::Nothing)
    }

    /// Counts a datagram that no socket wants, and tells its sender if the host's closed ports do.
    pub(crate) fn refuse(&mut self, frame: &ParsedFrame<'_>) {
        self.counters.count(Dropped::ClosedPort);
        let credit = self.error_credit.max(self.now);
        if self.routes.has_address(frame.destination())
            && !self.routes.drops_closed
            && credit < self.now + ERROR_BURST
        {
            self.error_credit = credit + ERROR_COST;
            self.answer(frame, icmp::unreachable(frame, Default::default()));
        }
    }

    /// The sender of the frame that has just come, as users see it.
    #[inline]
    pub(crate) fn sender(&self, address: SocketAddr) -> SocketAddr {
        scoped(address, self.routes.link(self.arrived_by).index)
    }

    /// Sends the ICMP message `reply` to the sender of `frame`.
    fn answer(&mut self, frame: &ParsedFrame<'_>, reply: Vec<u8>) {
        let protocol = match frame.source() {
            IpAddr::V4(_) => protocol::ICMP,
            IpAddr::V6(_) => protocol::ICMPV6,
        };
        let to = self.sender((frame.source(), 0).into());
        let query = self.query(protocol, (frame.destination(), 0).into(), to, 0);
        self.heed_changes();
        self.send_unrouted(Unrouted::Reply(query, reply));
    }

    /// Makes later datagrams for `destination` go in fragments of at most `mtu` bytes.
    pub(crate) fn lower_path_mtu(&mut self, destination: IpAddr, mtu: u32) {
        let least = if destination.is_ipv4() { 552 } else { 1280 };
        let mtu = u16::try_from(mtu).unwrap_or(u16::MAX).max(least);
        if mtu < self.path_mtu(destination, self.routes.max_mtu) {
            if self.path_mtus.len() >= MAX_PATH_MTUS {
                self.path_mtus.clear();
            }
            let until = self.now + PATH_MTU_LIFETIME;
            self.path_mtus.insert(destination, (mtu, until));
        }
    }
}
