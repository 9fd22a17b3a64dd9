//! Ethernet and IP, between a channel below and TCP and UDP above.

mod answers;
mod discovery;
mod held;
mod icmp;
mod input;
mod inquiry;
mod kernel;
pub(crate) mod lease;
mod neighbours;
mod output;
mod path;
pub(crate) mod routes;
mod segments;

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use usnet_channel::{Buffer, ServiceEnd, Wait};
use usnet_packet::{Offload, ParsedFrame};
use usnet_tcp::Flow;

pub(crate) use icmp::Report;
pub(crate) use input::Input;
pub(crate) use output::Outgoing;
pub(crate) use path::{Path, Way, scoped};

use crate::counters::{Counters, Dropped};
use held::{Awaited, Held};
use inquiry::Inquiry;
use lease::Lease;
use neighbours::{Due, Neighbours};
use routes::Routes;

pub(crate) const DEFAULT_TTL: u8 = 64;
/// The most bytes that wait for room on the channel, and the most that wait for their way.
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
    /// Whether a datagram was turned away until the daemon's next answers.
    pub(crate) has_stalled_sender: bool,
    routes: Routes,
    neighbours: Neighbours,
    inquiry: Inquiry,
    /// Counts changes of routes and neighbours, each of which makes every [`Path`] stale.
    generation: u32,
    /// Counts those of routes alone.
    routes_version: u32,
    /// Whether a way was found or given up on since the last `take_should_retry`.
    should_retry: bool,
    /// When the kernel last began to seek a neighbour for us, until one is found.
    sought_at: Option<Duration>,
    /// Connections whose segments are too long for their path, with its MTU.
    pub(crate) oversized: Vec<(Flow, u16)>,
    /// The link of the frame that is being handled.
    arrived_by: u8,
    /// The interfaces of link-local peers.
    scoped_peers: HashMap<SocketAddr, u32>,
    /// Finished frames that wait for room on the channel.
    backlog: Frames,
    held: Held,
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
    /// Each after the number of its link.
    queue: VecDeque<(u8, Vec<u8>)>,
    bytes: usize,
    /// The ports of closed sockets that sent some of these.
    leases: Vec<Arc<Lease>>,
}

impl Frames {
    /// Most fragments do not show their port, so any of them counts.
    fn may_have_datagram_from(&self, port: Option<u16>) -> bool {
        let mut frames = self.queue.iter().flat_map(|(_, it)| ParsedFrame::parse(it));
        frames.any(|it| it.layout().is_fragment() || it.ports().map(|[source, _]| source) == port)
    }

    fn push(&mut self, link: u8, frame: Vec<u8>) {
        self.bytes += frame.len();
        self.queue.push_back((link, frame));
    }

    fn pop(&mut self) {
        self.bytes -= self.queue.pop_front().map_or(0, |(_, frame)| frame.len());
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

    /// Returns whether a link has come up.
    pub(crate) fn set_routes(&mut self, routes: Routes) -> bool {
        let old = std::mem::replace(&mut self.routes, routes);
        self.generation = self.generation.wrapping_add(1);
        self.should_retry = true;
        let was_up = |number: u8| {
            old.links
                .get(usize::from(number))
                .is_some_and(|it| it.link_up)
        };
        let has_come_up = (self.routes.links.iter()).any(|it| it.link_up && !was_up(it.number));
        if has_come_up {
            self.neighbours.doubt_all();
            self.release_all();
        }
        let addresses = self.routes.addresses.iter().map(|net| net.addr());
        let unannounced = addresses.filter(|&new| self.has_no_switch && !old.has_address(new));
        for address in unannounced.collect::<Vec<_>>() {
            self.announce(address);
        }
        has_come_up
    }

    fn outdate_routes(&mut self) {
        self.routes_version = self.routes_version.wrapping_add(1);
        self.generation = self.generation.wrapping_add(1);
        self.should_retry = true;
    }

    fn note_neighbour_changed(&mut self) {
        self.generation = self.generation.wrapping_add(1);
        self.should_retry = true;
        self.sought_at.take_if(|_| !self.neighbours.has_sought());
    }

    /// Forgets the channel, and returns it.
    pub(crate) fn detach(&mut self) -> Option<ServiceEnd> {
        (self.routes.links.iter_mut()).for_each(|link| link.link_up = false);
        self.lingering.clear();
        self.inquiry.end();
        self.has_stalled_sender = false;
        self.channel.take()
    }

    /// Whether connections that wait for their way should try again.
    pub(crate) fn take_should_retry(&mut self) -> bool {
        std::mem::take(&mut self.should_retry)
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
        while !self.is_daemon_late()
            && let Some(due) = self.neighbours.next_due(self.now)
        {
            match due {
                Due::Probe(neighbour) if self.routes.has_kernels_neighbours() => {
                    self.inquiry.ask_for_neighbour(neighbour);
                }
                Due::Probe(neighbour) => self.solicit(neighbour),
                Due::GaveUp(neighbour) => {
                    self.note_neighbour_changed();
                    self.give_up(Awaited::Neighbour(neighbour));
                }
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
        self.held.keep(lease);
        if self.backlog.may_have_datagram_from(lease.port()) {
            self.backlog.leases.push(lease.clone());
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
        if self.should_retry {
            return Some(Duration::ZERO);
        }
        let lingering = self.lingering.front().map(|(until, _)| *until);
        let probe = (self.neighbours.deadline()).filter(|_| !self.is_daemon_late());
        let deadlines = [probe, self.next_look(), lingering];
        deadlines.into_iter().flatten().min()
    }

    /// What the doorbell should ring for.
    pub(crate) fn wait(&self) -> Wait {
        match self.refused {
            0 => Wait::Frames,
            _ => Wait::FramesOrRoom,
        }
    }

    /// Asks for the doorbell. Returns false if there is work already.
    pub(crate) fn arm(&mut self, except_for_acks: bool) -> bool {
        let wait = self.wait();
        let armed = (self.channel.as_mut()).is_none_or(|channel| match except_for_acks {
            true => channel.arm_except_for_acks(),
            false => channel.arm(wait),
        });
        armed && !(self.refused != 0 && self.has_room_again())
    }

    pub(crate) fn disarm(&mut self) {
        if let Some(channel) = &mut self.channel {
            channel.disarm();
        }
    }

    /// Whether the switch has taken all that was sent.
    pub(crate) fn is_drained(&mut self) -> bool {
        let queued = !self.backlog.queue.is_empty() || !self.held.is_empty();
        !queued && self.channel.as_mut().is_none_or(ServiceEnd::is_drained)
    }

    fn has_room_again(&mut self) -> bool {
        let refused = self.refused;
        let channel = self.channel.as_mut();
        channel.is_some_and(|channel| channel.has_room(refused) && channel.has_room(1))
    }

    /// Sends a finished frame, now or when there is room.
    fn enqueue(&mut self, link: u8, frame: Vec<u8>) {
        if self.channel.is_none() {
            return self.counters.count(Dropped::LinkDown);
        }
        if self.backlog.bytes + frame.len() > QUEUE_LIMIT {
            return self.counters.count(Dropped::SendQueueFull);
        }
        self.backlog.push(link, frame);
        self.send_backlog();
    }

    fn send_backlog(&mut self) {
        while let Some(channel) = &mut self.channel
            && let Some((link, frame)) = self.backlog.queue.front()
        {
            let Some(mut buffer) = channel.allocate(frame.len()) else {
                self.refused = self.refused.max(frame.len());
                return;
            };
            channel.pool().bytes_mut(&mut buffer).copy_from_slice(frame);
            channel.send_by_link(*link, buffer, Offload::NONE);
            self.backlog.pop();
        }
        if self.backlog.queue.is_empty() {
            let until = self.now + LINGER;
            (self.lingering).extend(self.backlog.leases.drain(..).map(|lease| (until, lease)));
        }
    }
}
