//! Ethernet and IP, between a channel below and TCP and UDP above.

mod discovery;
mod icmp;
mod input;
pub(crate) mod lease;
mod neighbours;
mod output;
pub(crate) mod routes;

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use usnet_channel::{Buffer, ServiceEnd, Wait};
use usnet_packet::ethernet::{self, Mac};
use usnet_packet::{Offload, ParsedFrame};

pub(crate) use icmp::Report;
pub(crate) use input::Input;
pub(crate) use output::{Outgoing, Path};

use crate::counters::{Counters, Dropped};
use lease::Lease;
use neighbours::{Due, Neighbours};
use routes::Routes;

pub(crate) const DEFAULT_TTL: u8 = 64;
/// The most bytes that wait for room on the channel, and the most that wait for neighbours.
const QUEUE_LIMIT: usize = 2 << 20;

/// How long the switch gets to take a closed socket's last frames, if others keep the channel busy.
const LINGER: Duration = Duration::from_millis(20);

/// The IP layer of one stack.
#[derive(Default)]
pub(crate) struct Ip {
    pub(crate) now: Duration,
    pub(crate) counters: Counters,
    /// None while the daemon is away.
    pub(crate) channel: Option<ServiceEnd>,
    /// Whether checksums are left to the switch.
    offloads: bool,
    /// Whether no switch answers ARP, neighbour discovery and ping for us.
    pub(crate) has_no_switch: bool,
    routes: Routes,
    neighbours: Neighbours,
    /// Counts changes of routes and neighbours, each of which makes every [`Path`] stale.
    generation: u64,
    /// Whether a neighbour was found or given up on since the last `take_neighbours_changed`.
    neighbours_changed: bool,
    /// Finished frames that wait for room on the channel.
    backlog: Frames,
    /// Finished frames that wait for a neighbour's address.
    unresolved: HashMap<IpAddr, Frames>,
    unresolved_bytes: usize,
    /// The length of the longest frame that found no room since the last `resume`.
    refused: usize,
    /// Path MTUs learnt from errors about UDP, and when to forget them.
    path_mtus: HashMap<IpAddr, (u16, Duration)>,
    /// The ports of closed sockets whose last frames are on the channel, and when to let them go.
    lingering: VecDeque<(Duration, Arc<Lease>)>,
    next_id: u16,
    /// When the next ICMP error may be sent.
    error_credit: Duration,
}

#[derive(Default)]
struct Frames {
    queue: VecDeque<Vec<u8>>,
    bytes: usize,
    /// The ports of closed sockets that sent some of these.
    leases: Vec<Arc<Lease>>,
}

impl Frames {
    /// Most fragments do not show their port, so any of them counts.
    fn may_have_datagram_from(&self, port: Option<u16>) -> bool {
        let mut frames = self.queue.iter().flat_map(|it| ParsedFrame::parse(it));
        frames.any(|it| it.layout().is_fragment() || it.ports().map(|[source, _]| source) == port)
    }

    fn push(&mut self, frame: Vec<u8>) {
        self.bytes += frame.len();
        self.queue.push_back(frame);
    }

    fn pop(&mut self) -> Option<Vec<u8>> {
        let frame = self.queue.pop_front()?;
        self.bytes -= frame.len();
        Some(frame)
    }
}

impl Ip {
    pub(crate) fn new(offloads: bool) -> Self {
        Self {
            offloads,
            ..Self::default()
        }
    }

    pub(crate) fn recycle(&mut self, page: Buffer) {
        if let Some(channel) = &mut self.channel {
            channel.recycle(page);
        }
    }

    pub(crate) fn routes(&self) -> &Routes {
        &self.routes
    }

    pub(crate) fn set_routes(&mut self, routes: Routes) {
        let old = std::mem::replace(&mut self.routes, routes);
        self.generation += 1;
        self.neighbours_changed = true;
        if self.routes.link_up && !old.link_up {
            self.neighbours.doubt_all();
            for &neighbour in self.unresolved.keys() {
                self.neighbours.lookup(self.now, neighbour);
            }
        }
        let addresses = self.routes.addresses.iter().map(|net| net.addr());
        let unannounced = addresses.filter(|&new| self.has_no_switch && !old.has_address(new));
        for address in unannounced.collect::<Vec<_>>() {
            self.announce(address);
        }
    }

    /// Forgets the channel, and returns it.
    pub(crate) fn detach(&mut self) -> Option<ServiceEnd> {
        self.routes.link_up = false;
        self.lingering.clear();
        self.channel.take()
    }

    /// Whether connections that wait for a neighbour should try again.
    pub(crate) fn take_neighbours_changed(&mut self) -> bool {
        std::mem::take(&mut self.neighbours_changed)
    }

    /// Sends what waited for room. Returns whether anything did wait, here or in a socket.
    pub(crate) fn resume(&mut self) -> bool {
        if self.refused == 0 || !self.has_room_again() {
            return false;
        }
        self.refused = 0;
        self.send_backlog();
        true
    }

    /// Runs the neighbours' timers, and shows the switch all that was sent.
    pub(crate) fn flush(&mut self) {
        if self.channel.is_none() {
            return;
        }
        while let Some(due) = self.neighbours.next_due(self.now) {
            match due {
                Due::Probe(neighbour) => self.probe(neighbour),
                Due::GaveUp(neighbour) => self.settle(neighbour, None),
            }
        }
        if let Some(channel) = &mut self.channel {
            channel.flush();
        }
        if !self.lingering.is_empty() {
            self.end_lingering();
        }
    }

    /// Keeps the port of a UDP socket that has closed for as long as its datagrams have yet to pass
    /// the switch, which would refuse them otherwise.
    pub(crate) fn keep_until_sent(&mut self, lease: &Arc<Lease>) {
        for frames in self.unresolved.values_mut().chain([&mut self.backlog]) {
            if frames.may_have_datagram_from(lease.port()) {
                frames.leases.push(lease.clone());
            }
        }
        if (self.channel.as_mut()).is_some_and(|channel| !channel.is_drained()) {
            self.lingering.push_back((self.now + LINGER, lease.clone()));
        }
    }

    fn end_lingering(&mut self) {
        let is_drained = self.channel.as_mut().is_none_or(ServiceEnd::is_drained);
        while (self.lingering.front()).is_some_and(|(until, _)| is_drained || *until <= self.now) {
            self.lingering.pop_front();
        }
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.channel.as_ref()?;
        match self.neighbours_changed {
            true => Some(Duration::ZERO),
            false => {
                let lingering = self.lingering.front().map(|(until, _)| *until);
                self.neighbours
                    .deadline()
                    .into_iter()
                    .chain(lingering)
                    .min()
            }
        }
    }

    /// What the doorbell should ring for.
    pub(crate) fn wait(&self) -> Wait {
        match self.refused {
            0 => Wait::Frames,
            _ => Wait::FramesOrRoom,
        }
    }

    /// Asks for the doorbell. Returns false if there is work already.
    pub(crate) fn arm(&mut self) -> bool {
        let wait = self.wait();
        let armed = (self.channel.as_mut()).is_none_or(|channel| channel.arm(wait));
        armed && !(self.refused != 0 && self.has_room_again())
    }

    pub(crate) fn disarm(&mut self) {
        if let Some(channel) = &mut self.channel {
            channel.disarm();
        }
    }

    /// Whether the switch has taken all that was sent.
    pub(crate) fn is_drained(&mut self) -> bool {
        let queued = !self.backlog.queue.is_empty() || !self.unresolved.is_empty();
        !queued && self.channel.as_mut().is_none_or(ServiceEnd::is_drained)
    }

    fn has_room_again(&mut self) -> bool {
        let refused = self.refused;
        let channel = self.channel.as_mut();
        channel.is_some_and(|channel| channel.has_room(refused) && channel.has_room(1))
    }

    /// Sends a finished frame, now or when there is room.
    fn enqueue(&mut self, frame: Vec<u8>) {
        if self.channel.is_none() {
            return self.counters.count(Dropped::LinkDown);
        }
        if self.backlog.bytes + frame.len() > QUEUE_LIMIT {
            return self.counters.count(Dropped::SendQueueFull);
        }
        self.backlog.push(frame);
        self.send_backlog();
    }

    fn enqueue_to(&mut self, neighbour: Mac, mut frame: Vec<u8>) {
        ethernet::set_source(&mut frame, self.routes.mac);
        ethernet::set_destination(&mut frame, neighbour);
        self.enqueue(frame);
    }

    fn send_backlog(&mut self) {
        while let Some(channel) = &mut self.channel
            && let Some(frame) = self.backlog.queue.front()
        {
            let Some(mut buffer) = channel.allocate(frame.len()) else {
                self.refused = self.refused.max(frame.len());
                return;
            };
            channel.pool().bytes_mut(&mut buffer).copy_from_slice(frame);
            channel.send(buffer, Offload::NONE);
            self.backlog.pop();
        }
        if self.backlog.queue.is_empty() {
            let until = self.now + LINGER;
            (self.lingering).extend(self.backlog.leases.drain(..).map(|lease| (until, lease)));
        }
    }

    /// Releases what waited for a neighbour that has answered, or never will.
    fn settle(&mut self, neighbour: IpAddr, mac: Option<Mac>) {
        self.generation += 1;
        self.neighbours_changed = true;
        let waiting = self.unresolved.remove(&neighbour).unwrap_or_default();
        self.unresolved_bytes -= waiting.bytes;
        for frame in waiting.queue {
            let Some(mac) = mac else {
                self.counters.count(Dropped::NoNeighbour);
                continue;
            };
            self.enqueue_to(mac, frame);
        }
        self.backlog.leases.extend(waiting.leases);
        self.send_backlog();
    }
}
