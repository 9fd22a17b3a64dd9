//! Puts datagrams and finished frames on the channel.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use usnet_channel::control::routing::RouteQuery;
use usnet_channel::{Buffer, ServiceEnd};
use usnet_packet::ethernet::{self, Mac};
use usnet_packet::{Checksum, ETHERNET_LEN, IpVersion, Layout, Offload, ip, protocol, udp};

use super::held::Unrouted;
use super::inquiry::Asker;
use super::path::{Egress, Obstacle};
use super::{DEFAULT_TTL, Ip, Path, segments};
use crate::counters::Dropped;

/// How many datagrams may wait for a full channel. They get its next room, all of which a bulk
/// transfer would take otherwise.
const DATAGRAM_BACKLOG: usize = 16;
/// What every IPv4 link carries (RFC 791), and so the least that datagrams are cut to.
const LEAST_MTU: u16 = 68;

/// What a UDP datagram's headers say.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing {
    /// Its address is unspecified while the route has yet to choose one.
    pub(crate) from: SocketAddr,
    pub(crate) to: SocketAddr,
    /// What it is routed by.
    pub(crate) query: RouteQuery,
    /// None for the route's.
    pub(crate) ttl: Option<u8>,
    pub(crate) traffic_class: u8,
    /// Also makes the link's MTU its limit, whatever is known of the path.
    pub(crate) dont_fragment: bool,
}

impl Outgoing {
    fn header(&self, id: u16, egress: Egress) -> ip::Header {
        let mut header = ip::Header::new(self.from.ip(), self.to.ip(), protocol::UDP);
        header.hop_limit = self.ttl.unwrap_or(egress.hop_limit);
        header.traffic_class = self.traffic_class;
        header.id = id;
        header.dont_fragment = self.dont_fragment;
        header
    }

    fn udp_header(&self, payload_len: usize) -> [u8; udp::HEADER_LEN] {
        udp::header(self.from.port(), self.to.port(), payload_len)
    }

    fn payload_offset(&self) -> usize {
        let version = if self.to.is_ipv4() {
            IpVersion::V4
        } else {
            IpVersion::V6
        };
        version.header_end() + udp::HEADER_LEN
    }

    /// Writes every header before the payload that `frame` holds.
    fn write(&self, from: Mac, egress: Egress, id: u16, frame: &mut [u8]) {
        let (header, offset) = (self.header(id, egress), self.payload_offset());
        let payload_len = frame.len() - offset;
        header.ethernet(from, egress.to).write(frame);
        header.write(udp::HEADER_LEN + payload_len, &mut frame[ETHERNET_LEN..]);
        frame[offset - udp::HEADER_LEN..offset].copy_from_slice(&self.udp_header(payload_len));
    }
}

impl Ip {
    /// Sends the `len` bytes that `fill` writes, if the channel has room.
    #[inline]
    pub(super) fn send_with(
        &mut self,
        link: u8,
        len: usize,
        offload: Offload,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        if let Some(channel) = &mut self.channel
            && let Some(mut buffer) = channel.allocate(len)
        {
            fill(channel.pool().bytes_mut(&mut buffer));
            send(channel, link, buffer, offload, self.offloads);
            return true;
        }
        self.refused = self.refused.max(len);
        false
    }

    /// Sends a datagram, or loses it as a network may. Fails with `WouldBlock` if there is no room.
    pub(crate) fn send_udp(
        &mut self,
        datagram: &Outgoing,
        path: &mut Path,
        payload: &[u8],
    ) -> io::Result<()> {
        if self.channel.is_none() {
            self.counters.count(Dropped::LinkDown);
            return Ok(());
        }
        let egress = self.egress_of(datagram, path);
        if datagram.dont_fragment {
            self.check_fit(datagram, egress, payload.len())?;
        }
        if !self.has_room_for_datagram() {
            return Err(Errno::AGAIN.into());
        }
        let offset = datagram.payload_offset();
        let (len, id) = (offset + payload.len(), self.next_id());
        let egress =
            egress.filter(|&it| self.backlog.queue.is_empty() && self.fits(datagram, it, len));
        let is_sent = egress.is_some_and(|egress| {
            let from = self.routes.link(egress.link).mac;
            let pending = Offload::unsegmented(Checksum::Pending);
            self.send_with(egress.link, len, pending, |frame| {
                frame[offset..].copy_from_slice(payload);
                datagram.write(from, egress, id, frame);
            })
        });
        if !is_sent {
            self.send_unrouted(Unrouted::Datagram(*datagram, payload.into()));
        }
        Ok(())
    }

    /// Whether a UDP socket is writable.
    pub(crate) fn has_room_for_datagram(&self) -> bool {
        self.channel.is_none() || self.backlog.queue.len() < DATAGRAM_BACKLOG
    }

    /// Sends `payload` as datagrams of `size` bytes. Only the first can fail for lack of room: the
    /// others then wait in the backlog, so that a caller never has to send half of them again.
    pub(crate) fn send_udp_segments(
        &mut self,
        datagram: &Outgoing,
        path: &mut Path,
        payload: &[u8],
        size: usize,
    ) -> io::Result<()> {
        let egress = self.egress_of(datagram, path);
        self.check_fit(datagram, egress, size)?;
        for (index, segment) in payload.chunks(size).enumerate() {
            match self.send_udp(datagram, path, segment) {
                Err(_) if index > 0 => {
                    self.send_unrouted(Unrouted::Datagram(*datagram, segment.into()));
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// Sends the datagram whose payload lies in `page` from `offset` on, or gives the page back if
    /// it cannot go as it lies.
    pub(crate) fn send_udp_in_place(
        &mut self,
        datagram: &Outgoing,
        path: &mut Path,
        (mut page, offset): (Buffer, usize),
    ) -> Result<(), Buffer> {
        let id = self.next_id();
        if offset == datagram.payload_offset()
            && let Some(egress) = self.egress_of(datagram, path)
            && self.fits(datagram, egress, page.len())
            && let Some(channel) = &mut self.channel
            && channel.pool().owns(&page)
        {
            let from = self.routes.link(egress.link).mac;
            datagram.write(from, egress, id, channel.pool().bytes_mut(&mut page));
            let pending = Offload::unsegmented(Checksum::Pending);
            send(channel, egress.link, page, pending, self.offloads);
            return Ok(());
        }
        Err(page)
    }

    /// How the datagram leaves, if it can at once.
    #[inline]
    fn egress_of(&mut self, datagram: &Outgoing, path: &mut Path) -> Option<Egress> {
        self.heed_changes();
        if datagram.from.ip().is_unspecified() {
            return None;
        }
        let current = self.current(path, datagram.query.traffic_class);
        current.or_else(|| Some(self.resolve(datagram.query, Asker::Socket, path).ok()?.0))
    }

    /// The longest IP packet that leaves in one piece.
    fn udp_mtu(&self, datagram: &Outgoing, egress: Egress) -> u16 {
        match datagram.dont_fragment {
            true => self.routes.link(egress.link).mtu,
            false => self.path_mtu(datagram.to.ip(), egress.mtu),
        }
    }

    /// `mtu`, or less if a router has said so.
    pub(super) fn path_mtu(&self, destination: IpAddr, mtu: u16) -> u16 {
        match self.path_mtus.get(&destination) {
            Some(&(learnt, until)) if self.now < until => learnt.min(mtu),
            _ => mtu,
        }
    }

    /// Whether a frame of `len` bytes needs no cutting.
    fn fits(&self, datagram: &Outgoing, egress: Egress, len: usize) -> bool {
        len <= ETHERNET_LEN + usize::from(self.udp_mtu(datagram, egress))
    }

    fn check_fit(
        &self,
        datagram: &Outgoing,
        egress: Option<Egress>,
        payload_len: usize,
    ) -> Result<(), Errno> {
        let mtu = egress.map_or(self.routes.max_mtu, |it| self.udp_mtu(datagram, it));
        let len = datagram.payload_offset() - ETHERNET_LEN + payload_len;
        (len <= mtu.into()).then_some(()).ok_or(Errno::MSGSIZE)
    }

    fn next_id(&mut self) -> u16 {
        self.next_id = self.next_id.wrapping_add(1);
        self.next_id
    }

    /// The slow way out: in fragments if need be, and once the route and the neighbour are known.
    pub(super) fn send_unrouted(&mut self, packet: Unrouted) {
        let (Unrouted::Datagram(Outgoing { query, .. }, _) | Unrouted::Reply(query, _)) = packet;
        let (egress, source) = match self.resolve(query, packet.asker(), &mut Path::default()) {
            Ok(found) => found,
            Err(obstacle) => return self.obstruct(obstacle, packet),
        };
        let from = self.routes.link(egress.link).mac;
        let (frame, mtu) = match packet {
            Unrouted::Datagram(mut datagram, payload) => {
                if datagram.from.ip().is_unspecified() {
                    let Some(source) = source else {
                        return self.counters.count(Dropped::NoRoute);
                    };
                    datagram.from.set_ip(source);
                }
                let parts = [&datagram.udp_header(payload.len())[..], &payload];
                let frame =
                    (datagram.header(self.next_id(), egress)).frame(from, egress.to, &parts);
                (frame, self.udp_mtu(&datagram, egress))
            }
            Unrouted::Reply(_, mut frame) => {
                ethernet::set_source(&mut frame, from);
                ethernet::set_destination(&mut frame, egress.to);
                if query.protocol == protocol::TCP {
                    segments::adjust(&mut frame, egress, query.destination.is_ipv4());
                    finish_checksum(&mut frame);
                }
                (frame, self.path_mtu(query.destination, egress.mtu))
            }
        };
        for frame in cut(frame, mtu.max(LEAST_MTU).into()) {
            self.enqueue(egress.link, frame);
        }
    }

    pub(super) fn obstruct(&mut self, obstacle: Obstacle, packet: Unrouted) {
        match obstacle {
            Obstacle::Awaits(awaited) => self.hold(awaited, packet),
            Obstacle::NoNeighbour => self.counters.count(Dropped::NoNeighbour),
            Obstacle::OtherInterface => self.counters.count(Dropped::OtherInterface),
            Obstacle::Refused(_) => self.counters.count(Dropped::NoRoute),
        }
    }
}

/// Replaces the usual time to live, and leaves any other.
pub(super) fn set_hop_limit(frame: &mut [u8], hop_limit: u8) {
    let Ok(layout) = Layout::parse(frame, frame.len()) else {
        return;
    };
    let offset = if layout.version() == IpVersion::V4 {
        8
    } else {
        7
    };
    if frame[ETHERNET_LEN + offset] == DEFAULT_TTL {
        frame[ETHERNET_LEN + offset] = hop_limit;
        layout.fill_header_checksum(frame);
    }
}

pub(super) fn finish_checksum(frame: &mut [u8]) {
    if let Ok(layout) = Layout::parse(frame, frame.len()) {
        layout.finish_checksum(frame);
    }
}

fn send(
    channel: &mut ServiceEnd,
    link: u8,
    mut buffer: Buffer,
    mut offload: Offload,
    offloads: bool,
) {
    if !offloads {
        finish_checksum(channel.pool().bytes_mut(&mut buffer));
        offload = Offload::NONE;
    }
    channel.send_by_link(link, buffer, offload);
}

fn cut(frame: Vec<u8>, mtu: usize) -> Vec<Vec<u8>> {
    match Layout::parse(&frame, frame.len()) {
        Ok(layout) if frame.len() > ETHERNET_LEN + mtu => {
            let mut all = Vec::new();
            let stride = usnet_packet::fragment(&frame, layout, mtu, crate::random(), &mut all);
            all.chunks(stride).map(<[u8]>::to_vec).collect()
        }
        _ => vec![frame],
    }
}
