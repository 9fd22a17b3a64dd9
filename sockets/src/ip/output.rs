//! Puts packets on the channel.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use usnet_channel::{Buffer, ServiceEnd};
use usnet_packet::ethernet::{self, Mac};
use usnet_packet::{Checksum, ETHERNET_LEN, Layout, Offload, ParsedFrame, ip, protocol, udp};
use usnet_tcp::{Blocked, Error, Packet};

use super::neighbours::Lookup;
use super::{Ip, QUEUE_LIMIT};
use crate::counters::Dropped;

/// The most bytes that wait for one neighbour, as in Linux.
const NEIGHBOUR_QUEUE_LIMIT: usize = 212_992;
/// How many datagrams may wait for a full channel. They get its next room, all of which a bulk
/// transfer would take otherwise.
const DATAGRAM_BACKLOG: usize = 16;
/// The most neighbours that have frames waiting.
const MAX_WAITING: usize = 256;

/// A remembered next hop, which spares each packet the route and neighbour look-ups.
#[derive(Clone, Copy, Default)]
pub(crate) enum Path {
    #[default]
    Unknown,
    Known {
        mac: Mac,
        generation: u64,
        until: Duration,
        is_doubted: bool,
    },
    /// The neighbour was doubted, and the connection has made progress since.
    Confirmed,
    /// The neighbour is being asked, and its failure will be reported.
    Waiting { since: Duration },
}

impl Path {
    /// Takes note that the peer has sent new data, or acknowledged ours.
    pub(crate) fn note_progress(&mut self) {
        if matches!(
            self,
            Self::Known {
                is_doubted: true,
                ..
            }
        ) {
            *self = Self::Confirmed;
        }
    }
}

/// What a UDP datagram's headers say.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing {
    pub(crate) from: SocketAddr,
    pub(crate) to: SocketAddr,
    pub(crate) ttl: u8,
    pub(crate) traffic_class: u8,
    /// Also makes the link's MTU its limit, whatever is known of the path.
    pub(crate) dont_fragment: bool,
}

impl Outgoing {
    fn header(&self, id: u16) -> ip::Header {
        let mut header = ip::Header::new(self.from.ip(), self.to.ip(), protocol::UDP);
        header.hop_limit = self.ttl;
        header.traffic_class = self.traffic_class;
        header.id = id;
        header.dont_fragment = self.dont_fragment;
        header
    }

    fn udp_header(&self, payload_len: usize) -> [u8; udp::HEADER_LEN] {
        udp::header(self.from.port(), self.to.port(), payload_len)
    }

    fn payload_offset(&self) -> usize {
        self.header(0).version().header_end() + udp::HEADER_LEN
    }

    /// Writes every header before the payload that `frame` holds.
    fn write(&self, (from, to): (Mac, Mac), id: u16, frame: &mut [u8]) {
        let (header, offset) = (self.header(id), self.payload_offset());
        let payload_len = frame.len() - offset;
        header.ethernet(from, to).write(frame);
        header.write(udp::HEADER_LEN + payload_len, &mut frame[ETHERNET_LEN..]);
        frame[offset - udp::HEADER_LEN..offset].copy_from_slice(&self.udp_header(payload_len));
    }
}

impl Ip {
    /// The MAC address to which packets for `destination` go. `path` must always be for that one.
    #[inline]
    fn resolve(&mut self, destination: IpAddr, path: &mut Path) -> Result<Mac, Blocked> {
        match *path {
            Path::Known {
                mac,
                generation,
                until,
                ..
            } if generation == self.generation && self.now < until => Ok(mac),
            _ => self.resolve_anew(destination, path),
        }
    }

    /// Where packets for `destination` last went, as far as that is known without asking anyone.
    #[inline]
    pub(crate) fn known_next_hop(&self, destination: IpAddr, path: &Path) -> Option<Mac> {
        match *path {
            Path::Known { mac, .. } => Some(mac),
            _ => self
                .neighbours
                .last_known(self.routes.reply_hop(destination)?),
        }
    }

    fn resolve_anew(&mut self, destination: IpAddr, path: &mut Path) -> Result<Mac, Blocked> {
        let hop = (self.routes.reply_hop(destination))
            .ok_or(Blocked::Unreachable(Error::NetworkUnreachable))?;
        match *path {
            Path::Confirmed => self.neighbours.confirm(self.now, hop),
            Path::Waiting { since } if self.neighbours.has_failed_since(hop, since) => {
                *path = Path::Unknown;
                return Err(Blocked::Unreachable(Error::HostUnreachable));
            }
            _ => {}
        }
        let found = self.look_up(hop);
        let (Lookup::Found(mac, until) | Lookup::Doubted(mac, until)) = found else {
            if !matches!(path, Path::Waiting { .. }) {
                *path = Path::Waiting { since: self.now };
            }
            return Err(Blocked::Unresolved);
        };
        *path = Path::Known {
            mac,
            generation: self.generation,
            until,
            is_doubted: matches!(found, Lookup::Doubted(..)),
        };
        Ok(mac)
    }

    fn look_up(&mut self, hop: IpAddr) -> Lookup {
        let mac = if hop.is_multicast() {
            ethernet::multicast_mac(hop)
        } else if self.routes.is_broadcast(hop) {
            ethernet::BROADCAST
        } else if self.routes.has_address(hop) {
            self.routes.mac
        } else {
            return self.neighbours.lookup(self.now, hop);
        };
        Lookup::Found(mac, Duration::MAX)
    }

    pub(super) fn path_mtu(&self, destination: IpAddr) -> u16 {
        match self.path_mtus.get(&destination) {
            Some(&(mtu, until)) if self.now < until => mtu.min(self.routes.mtu),
            _ => self.routes.mtu,
        }
    }

    /// Sends the `len` bytes that `fill` writes, if the channel has room.
    fn send_with(&mut self, len: usize, offload: Offload, fill: impl FnOnce(&mut [u8])) -> bool {
        if let Some(channel) = &mut self.channel
            && let Some(mut buffer) = channel.allocate(len)
        {
            fill(channel.pool().bytes_mut(&mut buffer));
            send(channel, buffer, offload, self.offloads);
            return true;
        }
        self.refused = self.refused.max(len);
        false
    }

    pub(crate) fn send_tcp(&mut self, path: &mut Path, packet: &Packet<'_>) -> Result<(), Blocked> {
        let destination = packet.flow.remote.ip();
        // A neighbour that cannot be asked must not be given up on.
        if self.channel.is_none() {
            return Err(Blocked::Full);
        }
        let to = match self.resolve(destination, path) {
            // An open connection hears of no error, which it might report long after the outage. Its
            // data waits and asks on, so that it leaves with the answer and not at a later timeout.
            Err(Blocked::Unreachable(Error::HostUnreachable)) if has_data(packet) => {
                self.resolve(destination, path)?
            }
            Err(Blocked::Unreachable(Error::HostUnreachable)) if !is_syn(packet) => {
                self.counters.count(Dropped::NoNeighbour);
                return Ok(());
            }
            result => result?,
        };
        let from = self.routes.mac;
        let len = ETHERNET_LEN + packet.ip_len();
        let sent = self.send_with(len, packet.offload, |frame| {
            write_tcp(packet, from, to, frame)
        });
        if sent { Ok(()) } else { Err(Blocked::Full) }
    }

    /// Sends a segment that no connection would repeat, such as a reset or a SYN cookie. It waits
    /// here if its neighbour is unknown.
    pub(crate) fn send_tcp_reply(&mut self, packet: &Packet<'_>) -> Result<(), Blocked> {
        let result = self.send_tcp(&mut Path::Unknown, packet);
        // Strangers can provoke these, so they leave room for what sockets send.
        if result != Err(Blocked::Unresolved) || self.unresolved.len() >= MAX_WAITING / 2 {
            return result;
        }
        let mut frame = vec![0; ETHERNET_LEN + packet.ip_len()];
        write_tcp(packet, Mac::default(), Mac::default(), &mut frame);
        finish_checksum(&mut frame);
        self.send_finished(packet.flow.remote.ip(), frame);
        Ok(())
    }

    /// Sends a datagram, or loses it as a network may. Fails with `WouldBlock` if there is no room.
    pub(crate) fn send_udp(
        &mut self,
        datagram: Outgoing,
        path: &mut Path,
        payload: &[u8],
    ) -> io::Result<()> {
        if self.channel.is_none() {
            self.counters.count(Dropped::LinkDown);
            return Ok(());
        }
        if datagram.dont_fragment {
            self.check_fit(datagram, payload.len())?;
        }
        if !self.has_room_for_datagram() {
            return Err(Errno::AGAIN.into());
        }
        let offset = datagram.payload_offset();
        let (len, id) = (offset + payload.len(), self.next_id());
        let is_sent = self.backlog.queue.is_empty()
            && self.direct(datagram, path, len).is_some_and(|macs| {
                self.send_with(len, Offload::unsegmented(Checksum::Pending), |frame| {
                    frame[offset..].copy_from_slice(payload);
                    datagram.write(macs, id, frame);
                })
            });
        if !is_sent {
            self.queue_udp(datagram, payload);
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
        datagram: Outgoing,
        path: &mut Path,
        payload: &[u8],
        size: usize,
    ) -> io::Result<()> {
        self.check_fit(datagram, size)?;
        for (index, segment) in payload.chunks(size).enumerate() {
            match self.send_udp(datagram, path, segment) {
                Err(_) if index > 0 => self.queue_udp(datagram, segment),
                result => result?,
            }
        }
        Ok(())
    }

    /// The longest IP packet that leaves in one piece.
    fn udp_mtu(&self, datagram: Outgoing) -> usize {
        match datagram.dont_fragment {
            true => self.routes.mtu.into(),
            false => self.path_mtu(datagram.to.ip()).into(),
        }
    }

    fn check_fit(&self, datagram: Outgoing, payload_len: usize) -> Result<(), Errno> {
        let len = datagram.payload_offset() - ETHERNET_LEN + payload_len;
        (len <= self.udp_mtu(datagram))
            .then_some(())
            .ok_or(Errno::MSGSIZE)
    }

    /// Sends a datagram that may need cutting, its neighbour's address or room on the channel.
    fn queue_udp(&mut self, datagram: Outgoing, payload: &[u8]) {
        let parts = [&datagram.udp_header(payload.len())[..], payload];
        let frame = (datagram.header(self.next_id())).frame(Mac::default(), Mac::default(), &parts);
        self.send_frames(datagram.to.ip(), cut(frame, self.udp_mtu(datagram)));
    }

    /// Sends the datagram whose payload lies in `page` from `offset` on, or gives the page back if
    /// it cannot go as it lies.
    pub(crate) fn send_udp_in_place(
        &mut self,
        datagram: Outgoing,
        path: &mut Path,
        (mut page, offset): (Buffer, usize),
    ) -> Result<(), Buffer> {
        let id = self.next_id();
        if offset == datagram.payload_offset()
            && let Some(macs) = self.direct(datagram, path, page.len())
            && let Some(channel) = &mut self.channel
            && channel.pool().owns(&page)
        {
            datagram.write(macs, id, channel.pool().bytes_mut(&mut page));
            let pending = Offload::unsegmented(Checksum::Pending);
            send(channel, page, pending, self.offloads);
            return Ok(());
        }
        Err(page)
    }

    /// The MAC addresses for a frame of `len` bytes, if it needs neither cutting nor waiting.
    fn direct(&mut self, datagram: Outgoing, path: &mut Path, len: usize) -> Option<(Mac, Mac)> {
        let fits = len <= ETHERNET_LEN + self.udp_mtu(datagram);
        let to = self.resolve(datagram.to.ip(), path).ok().filter(|_| fits)?;
        Some((self.routes.mac, to))
    }

    fn next_id(&mut self) -> u16 {
        self.next_id = self.next_id.wrapping_add(1);
        self.next_id
    }

    /// The slow way out: in fragments if need be, and after the neighbour has answered.
    pub(super) fn send_finished(&mut self, destination: IpAddr, frame: Vec<u8>) {
        self.send_frames(destination, cut(frame, self.path_mtu(destination).into()));
    }

    fn send_frames(&mut self, destination: IpAddr, frames: Vec<Vec<u8>>) {
        let Some(hop) = self.routes.reply_hop(destination) else {
            return self.counters.count(Dropped::NoRoute);
        };
        match self.look_up(hop) {
            Lookup::Found(mac, _) | Lookup::Doubted(mac, _) => {
                frames
                    .into_iter()
                    .for_each(|frame| self.enqueue_to(mac, frame));
            }
            Lookup::Pending => self.hold(hop, frames),
        }
    }

    /// Keeps frames until `hop` answers. When too much waits, the longest queue gives way.
    fn hold(&mut self, hop: IpAddr, frames: Vec<Vec<u8>>) {
        let bytes: usize = frames.iter().map(Vec::len).sum();
        while self.unresolved_bytes + bytes > QUEUE_LIMIT
            || (self.unresolved.len() >= MAX_WAITING && !self.unresolved.contains_key(&hop))
        {
            let longest = self.unresolved.iter().max_by_key(|(_, held)| held.bytes);
            let Some((&victim, _)) = longest else { break };
            self.settle(victim, None);
        }
        let held = self.unresolved.entry(hop).or_default();
        if held.bytes + bytes > NEIGHBOUR_QUEUE_LIMIT {
            return self.counters.count(Dropped::SendQueueFull);
        }
        self.unresolved_bytes += bytes;
        frames.into_iter().for_each(|frame| held.push(frame));
    }
}

#[inline]
fn write_tcp(packet: &Packet<'_>, from: Mac, to: Mac, frame: &mut [u8]) {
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

fn has_data(packet: &Packet<'_>) -> bool {
    packet.ip_len() > packet.headers.len()
}

fn is_syn(packet: &Packet<'_>) -> bool {
    let mut frame = vec![0; ETHERNET_LEN + packet.ip_len()];
    write_tcp(packet, Mac::default(), Mac::default(), &mut frame);
    ParsedFrame::parse(&frame).is_ok_and(|frame| frame.tcp_flags().is_request())
}

fn finish_checksum(frame: &mut [u8]) {
    if let Ok(layout) = Layout::parse(frame, frame.len()) {
        layout.finish_checksum(frame);
    }
}

fn send(channel: &mut ServiceEnd, mut buffer: Buffer, mut offload: Offload, offloads: bool) {
    if !offloads {
        finish_checksum(channel.pool().bytes_mut(&mut buffer));
        offload = Offload::NONE;
    }
    channel.send(buffer, offload);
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
