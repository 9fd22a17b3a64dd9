//! Puts TCP's segments on the channel.

use rustix::io::Errno;
use usnet_channel::control::routing::RouteQuery;
use usnet_packet::ethernet::Mac;
use usnet_packet::tcp::{Flags, SYN};
use usnet_packet::{ETHERNET_LEN, ip, protocol};
use usnet_tcp::{Blocked, Error, Packet};

use super::held::Unrouted;
use super::inquiry::Asker;
use super::output::{finish_checksum, set_hop_limit};
use super::path::{ECN_BITS, Egress, Obstacle};
use super::{DEFAULT_TTL, Ip, Path};
use crate::counters::Dropped;

const TCP_HEADER_LEN: usize = 20;
const FLAGS_OFFSET: usize = 13;
const NO_OPERATION: u8 = 1;
const MSS: u8 = 2;
/// TCP cuts its segments no smaller, whatever the route says.
const LEAST_MTU: u16 = 128;

impl Ip {
    pub(crate) fn send_tcp(&mut self, path: &mut Path, packet: &Packet<'_>) -> Result<(), Blocked> {
        // A neighbour that cannot be asked must not be given up on.
        if self.channel.is_none() {
            return Err(Blocked::Full);
        }
        let egress = match self.current(path, traffic_class(packet)) {
            Some(egress) => egress,
            None => match self.resolve_tcp(path, packet)? {
                Some(egress) => egress,
                None => return Ok(()),
            },
        };
        self.send_segment(egress, packet)
    }

    /// Gives none if the segment is to be lost in silence.
    #[inline(never)]
    fn resolve_tcp(
        &mut self,
        path: &mut Path,
        packet: &Packet<'_>,
    ) -> Result<Option<Egress>, Blocked> {
        let mut query = self.query_of(packet);
        if path.interface == 0 {
            path.interface = query.interface;
        }
        query.interface = path.interface;
        let is_request = flags(packet).is_request();
        let asker = match flags(packet).any(SYN) && !is_request {
            true => Asker::Stranger,
            false => Asker::Socket,
        };
        let (reason, error) = match self.resolve(query, asker, path) {
            Ok((egress, _)) => return Ok(Some(egress)),
            Err(Obstacle::Awaits(_)) => return Err(Blocked::Unresolved),
            // Data waits and asks on, so that it leaves with the answer and not at a later timeout.
            Err(Obstacle::NoNeighbour) if has_data(packet) => {
                return self.resolve_tcp(path, packet);
            }
            Err(Obstacle::NoNeighbour) => (Dropped::NoNeighbour, Error::HostUnreachable),
            Err(Obstacle::OtherInterface) => (Dropped::OtherInterface, Error::NetworkUnreachable),
            Err(Obstacle::Refused(errno)) => (Dropped::NoRoute, to_error(errno)),
        };
        self.counters.count(reason);
        // An open connection hears of no error, which it might report long after the outage.
        match is_request {
            true => Err(Blocked::Unreachable(error)),
            false => Ok(None),
        }
    }

    /// Sends a segment that no connection would repeat, such as a reset or a SYN cookie. It waits
    /// here if its way is unknown.
    pub(crate) fn send_tcp_reply(&mut self, packet: &Packet<'_>) -> Result<(), Blocked> {
        if self.channel.is_none() {
            return Err(Blocked::Full);
        }
        let query = self.query_of(packet);
        match self.resolve(query, Asker::Stranger, &mut Path::default()) {
            Ok((egress, _)) => return self.send_segment(egress, packet),
            Err(obstacle) => {
                let mut frame = vec![0; ETHERNET_LEN + packet.ip_len()];
                write(packet, Mac::default(), Mac::default(), &mut frame);
                finish_checksum(&mut frame);
                self.obstruct(obstacle, Unrouted::Reply(query, frame));
            }
        }
        Ok(())
    }

    fn query_of(&self, packet: &Packet<'_>) -> RouteQuery {
        let (flow, class) = (packet.flow, traffic_class(packet));
        self.query(protocol::TCP, flow.local, flow.remote, class)
    }

    /// TCP goes by the largest MTU of any link, so the path may ask for less.
    #[inline]
    fn send_segment(&mut self, egress: Egress, packet: &Packet<'_>) -> Result<(), Blocked> {
        let is_special = self.is_special(egress);
        if is_special && has_data(packet) && wire_len(packet) > egress.mtu.max(LEAST_MTU).into() {
            self.oversized
                .push((*packet.flow, egress.mtu.max(LEAST_MTU)));
            self.should_retry = true;
            return Err(Blocked::Unresolved);
        }
        let (from, len) = (
            self.routes.link(egress.link).mac,
            ETHERNET_LEN + packet.ip_len(),
        );
        let is_sent = self.send_with(egress.link, len, packet.offload, |frame| {
            write(packet, from, egress.to, frame);
            if is_special {
                adjust(frame, egress, packet.flow.local.is_ipv4());
            }
        });
        if is_sent { Ok(()) } else { Err(Blocked::Full) }
    }

    /// Whether the path asks for anything that TCP does not do by itself.
    #[inline]
    fn is_special(&self, egress: Egress) -> bool {
        egress.mtu < self.routes.max_mtu
            || egress.advertised_mss.is_some()
            || egress.hop_limit != DEFAULT_TTL
    }
}

/// Gives a segment the path's time to live unless it has its own, and a SYN the path's MSS.
pub(super) fn adjust(frame: &mut [u8], egress: Egress, is_ipv4: bool) {
    set_hop_limit(frame, egress.hop_limit);
    let ip_len = ip_header_len(is_ipv4);
    let tcp = &mut frame[ETHERNET_LEN + ip_len..];
    if Flags(tcp[FLAGS_OFFSET]).any(SYN)
        && let Some(mss) = mss_option(&mut tcp[TCP_HEADER_LEN..])
    {
        let headers_len = u16::try_from(ip_len + TCP_HEADER_LEN).unwrap_or_default();
        let by_mtu = egress.mtu.max(LEAST_MTU) - headers_len;
        let advertised = egress.advertised_mss.unwrap_or(by_mtu);
        *mss = advertised.min(u16::from_be_bytes(*mss)).to_be_bytes();
    }
}

/// The value of the option that states the segment size.
fn mss_option(mut options: &mut [u8]) -> Option<&mut [u8; 2]> {
    loop {
        let len = match *options {
            [MSS, ..] => return options.get_mut(2..)?.first_chunk_mut(),
            [NO_OPERATION, ..] => 1,
            [_, len @ 2..=u8::MAX, ..] => len,
            _ => return None,
        };
        options = options.get_mut(len.into()..)?;
    }
}

#[inline]
fn write(packet: &Packet<'_>, from: Mac, to: Mac, frame: &mut [u8]) {
    let header = ip::Header::new(
        packet.flow.local.ip(),
        packet.flow.remote.ip(),
        protocol::TCP,
    );
    header.ethernet(from, to).write(frame);
    let mut at = ETHERNET_LEN;
    for part in packet.parts() {
        frame[at..at + part.len()].copy_from_slice(part);
        at += part.len();
    }
}

fn ip_header_len(is_ipv4: bool) -> usize {
    if is_ipv4 { 20 } else { 40 }
}

#[inline]
fn traffic_class(packet: &Packet<'_>) -> u8 {
    let class = match packet.flow.local.is_ipv4() {
        true => packet.headers[1],
        false => packet.headers[0] << 4 | packet.headers[1] >> 4,
    };
    class & !ECN_BITS
}

fn flags(packet: &Packet<'_>) -> Flags {
    Flags(packet.headers[ip_header_len(packet.flow.local.is_ipv4()) + FLAGS_OFFSET])
}

fn has_data(packet: &Packet<'_>) -> bool {
    packet.ip_len() > packet.headers.len()
}

/// The length of the longest IP packet that it is cut into.
fn wire_len(packet: &Packet<'_>) -> usize {
    match packet.offload.segment_size {
        0 => packet.ip_len(),
        size => packet.headers.len() + usize::from(size),
    }
}

fn to_error(errno: Errno) -> Error {
    match errno {
        Errno::HOSTUNREACH => Error::HostUnreachable,
        Errno::ACCESS | Errno::PERM => Error::PermissionDenied,
        Errno::INVAL => Error::InvalidInput,
        Errno::ADDRNOTAVAIL => Error::AddrNotAvailable,
        _ => Error::NetworkUnreachable,
    }
}
