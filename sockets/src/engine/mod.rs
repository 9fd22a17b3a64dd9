//! The protocol state of one stack. It takes its time as an argument and never blocks.

pub(crate) mod datagrams;
mod listeners;
pub(crate) mod observers;
mod published;
pub(crate) mod source_ports;
#[cfg(test)]
mod tests;
mod waiters;
mod waiting_acks;

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use slab::Slab;
use usnet_channel::connections::Table;
use usnet_channel::control::routing::Answers;
use usnet_channel::{Buffer, Pool, ServiceEnd};
use usnet_packet::{Offload, ParsedFrame, protocol, tcp};
use usnet_tcp::{Blocked, Event, IcmpError, Packet, Tcp};

pub(crate) use crate::ip::lease::{Claim, Lease, LeaseIssuer};
pub(crate) use listeners::Stray;
pub(crate) use waiters::{Direction, Interest};

use crate::device::Device;
use crate::ip::routes::Routes;
use crate::ip::{Input, Ip, Path, Report};
use crate::settings::Settings;
use datagrams::Datagrams;
use listeners::Listeners;
use observers::Ready;
use source_ports::SourcePorts;
use waiters::{BothWays, Slot, Waiters};
use waiting_acks::WaitingAcks;

/// The most frames of one turn, so that a flood cannot keep a caller from its socket.
const RECEIVE_BUDGET: usize = 256;
/// A turn also ends after this much, which is then still in the cache when the caller reads it.
const RECEIVE_BYTES: usize = 64 << 10;

/// What the library keeps beside each TCP connection.
#[derive(Default)]
pub(crate) struct Connection {
    waiters: BothWays,
    pub(crate) path: Path,
    /// Keeps the port claimed until the last segment is through.
    pub(crate) lease: Option<Arc<Lease>>,
}

pub(crate) struct Engine {
    pub(crate) ip: Ip,
    pub(crate) tcp: Tcp<Connection>,
    pub(crate) udp: Datagrams,
    pub(crate) source_ports: SourcePorts,
    pub(crate) slots: Slab<Slot>,
    /// To be woken once the lock is released.
    pub(crate) woken: Vec<Waker>,
    /// Where the connections are published, if there is a daemon to read it.
    pub(crate) table: Option<Arc<Table>>,
    published: Option<published::Statistics>,
    /// The pages of `ip`'s channel, which can so be read while it sends.
    pool: Option<Pool>,
    device: Option<Device>,
    listeners: Listeners,
    waiting_for_room: Waiters,
    waiting_for_anything: Waiters,
    activity: u64,
    waiting_acks: WaitingAcks,
}

impl usnet_tcp::Link<Connection> for Ip {
    fn send(&mut self, owner: Option<&mut Connection>, packet: &Packet<'_>) -> Result<(), Blocked> {
        match owner {
            Some(connection) => self.send_tcp(&mut connection.path, packet),
            None => self.send_tcp_reply(packet),
        }
    }
}

impl Engine {
    pub(crate) fn new(settings: &Settings) -> io::Result<Self> {
        let mut secret = [0; 16];
        rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
        let mut config = usnet_tcp::Config::new(secret);
        config.ecn = usnet_tcp::Ecn::Accept;
        config.memory_limit = settings.memory_limit.unwrap_or(config.memory_limit);
        if !settings.offloads {
            config.max_packet_len = 0;
        }
        Ok(Self {
            ip: Ip::new(settings.offloads),
            tcp: Tcp::new(config),
            udp: Datagrams::default(),
            source_ports: SourcePorts::default(),
            slots: Slab::new(),
            listeners: Listeners::default(),
            woken: Vec::new(),
            table: None,
            published: None,
            pool: None,
            device: None,
            waiting_for_room: Waiters::default(),
            waiting_for_anything: Waiters::default(),
            activity: 0,
            waiting_acks: WaitingAcks::default(),
        })
    }

    pub(crate) fn now(&self) -> Duration {
        self.ip.now
    }

    pub(crate) fn set_time(&mut self, now: Duration) {
        self.ip.now = self.ip.now.max(now);
    }

    /// A number that grows with each frame, and whenever else a socket may have become ready.
    pub(crate) fn activity(&self) -> u64 {
        self.activity
    }

    pub(crate) fn pool(&self) -> Option<&Pool> {
        self.pool.as_ref()
    }

    pub(crate) fn awaits_lease(&self) -> bool {
        self.device.as_ref().is_some_and(Device::awaits_lease)
    }

    pub(crate) fn plug(&mut self, channel: ServiceEnd, device: Option<Device>) {
        self.pool = Some(channel.pool().clone());
        self.ip.channel = Some(channel);
        self.ip.has_no_switch = device.is_some();
        self.device = device;
        self.adopt_device_network();
    }

    fn adopt_device_network(&mut self) {
        if let Some((network, gateways)) = self.device.as_ref().map(Device::network) {
            self.set_routes(Routes::new(&network, Some(&network.addresses), &gateways));
        }
    }

    /// Gives up the channel. Connections wait for the next one; datagrams are lost meanwhile.
    pub(crate) fn unplug(&mut self) -> Option<ServiceEnd> {
        if let Some(pool) = self.pool.take() {
            self.udp.leave_pages(&pool);
        }
        self.device = None;
        self.waiting_for_room.wake(&mut self.woken);
        self.ip.detach()
    }

    pub(crate) fn set_routes(&mut self, routes: Routes) {
        if routes.max_mtu != self.ip.routes().max_mtu {
            self.tcp.set_mtu(routes.max_mtu);
        }
        if self.ip.set_routes(routes) {
            self.tcp.prompt_all();
        }
        self.note_activity();
    }

    /// Takes the daemon's answers about routes and neighbours.
    pub(crate) fn hear(&mut self, answers: Answers) {
        self.ip.hear(answers);
        if std::mem::take(&mut self.ip.has_stalled_sender) {
            self.waiting_for_room.wake(&mut self.woken);
        }
        self.note_activity();
    }

    /// Handles a batch of frames. Returns whether there were any.
    pub(crate) fn receive(&mut self) -> bool {
        if let Some(device) = &mut self.device {
            if self.ip.channel.as_mut().is_some_and(ServiceEnd::has_frames) {
                device.defer();
            } else if device.receive(self.ip.now, &mut self.ip.counters) {
                self.adopt_device_network();
            }
        }
        let (mut count, mut bytes, now) = (0, 0, self.ip.now);
        self.tcp.set_ack_lag(self.waiting_acks.lag(now));
        while count < RECEIVE_BUDGET
            && bytes < RECEIVE_BYTES
            && let Some(channel) = &mut self.ip.channel
            && let Some((link, page, offload)) = channel.receive_with_link()
        {
            count += 1;
            bytes += page.len();
            if let Some(page) = self.input(link, page, offload) {
                self.ip.recycle(page);
            }
        }
        if count < RECEIVE_BUDGET && bytes < RECEIVE_BYTES {
            self.waiting_acks.note_empty_channel(now);
        }
        if self.waiting_acks.end_turn(count) {
            // An event loop's driver is woken first, so that the tasks after it form a batch.
            self.note_activity();
            self.activity += count as u64;
        }
        if count > 0 {
            self.deliver_events();
        }
        count > 0
    }

    /// Returns the page, unless a socket keeps it.
    fn input(&mut self, link: u8, page: Buffer, offload: Offload) -> Option<Buffer> {
        let pool = self.pool.as_ref()?;
        let frame = pool.bytes(&page);
        match self.ip.input(link, frame, offload) {
            Input::Nothing => {}
            Input::Tcp(layout) => {
                let frame = ParsedFrame::new(frame, layout);
                let (from, to, class) =
                    (frame.source(), frame.destination(), frame.traffic_class());
                self.waiting_acks.received += usize::from(tcp::is_bare_ack(&frame));
                let strays = self.tcp.counters().no_connection;
                (self.tcp).receive_with_tos(self.ip.now, from, to, class, frame.transport());
                if self.tcp.counters().no_connection != strays {
                    self.listeners.hold_stray(&frame);
                }
            }
            Input::Udp(layout) => {
                let wake = |slot: usize| self.slots[slot].wake_readers(&mut self.woken);
                return self.udp.deliver(&mut self.ip, pool, (page, layout), wake);
            }
            Input::Error(report) if report.protocol == protocol::TCP => {
                let (local, remote) = (report.local.ip(), report.remote.ip());
                (self.tcp).receive_icmp(
                    self.ip.now,
                    local,
                    remote,
                    &report.transport,
                    report.error,
                );
            }
            Input::Error(report) => {
                if let Some(slot) = report_to_udp(&mut self.ip, &mut self.udp, &report) {
                    self.slots[slot].waiters.notify(Ready::ERROR, Ready::ERROR);
                    self.slots[slot].wake(&mut self.woken);
                }
            }
        }
        Some(page)
    }

    /// Runs the timers, after receiving what has waited for them, and sends all that can be sent.
    pub(crate) fn transmit(&mut self) {
        self.receive_before_timers();
        if self.ip.resume() {
            self.waiting_for_room.wake(&mut self.woken);
            self.note_activity();
        }
        self.ip.heed_changes();
        if self.ip.take_should_retry() {
            self.tcp.retry_unresolved();
        }
        self.tcp.transmit(self.ip.now, &mut self.ip);
        if !self.ip.oversized.is_empty() {
            self.shorten_segments();
        }
        // First, so that no peer is ever further on than the table says.
        self.publish_changes();
        self.ip.flush();
        if let Some(device) = &mut self.device {
            device.transmit(self.ip.now, &mut self.ip.counters);
        }
        if self.deliver_events() {
            self.note_activity();
        }
    }

    #[cold]
    fn shorten_segments(&mut self) {
        for (flow, mtu) in self.ip.oversized.drain(..) {
            self.tcp.limit_mtu(&flow, mtu);
        }
        self.tcp.transmit(self.ip.now, &mut self.ip);
    }

    fn deliver_events(&mut self) -> bool {
        let mut any = false;
        while let Some(event) = self.tcp.next_event() {
            any = true;
            match event {
                Event::Acceptable(id) => self.wake_acceptors(id),
                Event::Ready {
                    id,
                    readable,
                    writable,
                } => {
                    let Some(Connection { waiters, path, .. }) = self.tcp.context(id) else {
                        continue;
                    };
                    path.note_progress();
                    if readable {
                        waiters.readers.wake(&mut self.woken);
                    }
                    if writable {
                        waiters.writers.wake(&mut self.woken);
                    }
                    if !waiters.observers.is_empty() {
                        self.notify_observers(id, readable, writable);
                    }
                }
                Event::Released { mut context, .. } => context.waiters.wake(&mut self.woken),
            }
        }
        any
    }

    fn note_activity(&mut self) {
        self.activity += 1;
        self.waiting_for_anything.wake(&mut self.woken);
    }

    pub(crate) fn kernel_ready(&mut self, slot: usize) {
        if let Some(slot) = self.slots.get_mut(slot) {
            slot.kernel_ready = true;
            slot.wake(&mut self.woken);
            self.note_activity();
        }
    }

    pub(crate) fn wake_readers(&mut self, slot: usize) {
        self.slots[slot].wake_readers(&mut self.woken);
        self.note_activity();
    }

    pub(crate) fn free_slot(&mut self, slot: usize) {
        self.slots.remove(slot).wake(&mut self.woken);
    }

    /// When [`transmit`](Self::transmit) is next due, frames and room aside.
    pub(crate) fn deadline(&self) -> Duration {
        let device = self.device.as_ref().and_then(Device::deadline);
        let deadlines = [self.tcp.deadline(), self.ip.deadline(), device];
        deadlines
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(Duration::MAX)
    }

    /// Asks for the doorbell. Returns false if there is work already.
    pub(crate) fn arm(&mut self) -> bool {
        self.waiting_acks.are_unheard = self.can_acks_wait();
        let is_armed = self.ip.arm(self.waiting_acks.are_unheard);
        if is_armed {
            self.waiting_acks.note_empty_channel(self.ip.now);
        }
        is_armed && !self.device.as_ref().is_some_and(Device::has_more)
    }

    pub(crate) fn disarm(&mut self) {
        self.waiting_acks.are_unheard = false;
        self.ip.disarm();
    }

    /// Whether peers have all that was written.
    pub(crate) fn is_flushed(&mut self) -> bool {
        !self.tcp.wants_transmit() && self.tcp.all_flushed() && self.ip.is_drained()
    }

    pub(crate) fn register(&mut self, interest: Interest, waker: &Waker) {
        match self.waiters(interest) {
            Some(waiters) => waiters.add(waker),
            None => self.woken.push(waker.clone()),
        }
    }

    pub(crate) fn unregister(&mut self, interest: Interest, waker: &Waker) {
        if let Some(waiters) = self.waiters(interest) {
            waiters.remove(waker);
        }
    }

    /// Whether the calling thread's `waker` was about to be woken, which it now need not be.
    pub(crate) fn take_woken(&mut self, waker: &Waker) -> bool {
        let position = self.woken.iter().position(|woken| woken.will_wake(waker));
        position.map(|at| self.woken.remove(at)).is_some()
    }

    fn waiters(&mut self, interest: Interest) -> Option<&mut Waiters> {
        Some(match interest {
            Interest::Connection(id, direction) => self.tcp.context(id)?.waiters.of(direction),
            Interest::Slot(slot, direction) => self.slots.get_mut(slot)?.waiters.of(direction),
            Interest::Turn(slot) => &mut self.slots.get_mut(slot)?.turns,
            Interest::Room => &mut self.waiting_for_room,
            Interest::Anything => &mut self.waiting_for_anything,
        })
    }
}

/// Acts on an error about a datagram. Returns the slot of the socket that must hear of it.
fn report_to_udp(ip: &mut Ip, udp: &mut Datagrams, report: &Report) -> Option<usize> {
    let binding = udp.find(report.local, report.remote);
    let binding = binding.filter(|_| report.protocol == protocol::UDP)?;
    match report.error {
        IcmpError::PacketTooBig { mtu } => ip.lower_path_mtu(report.remote.ip(), mtu),
        IcmpError::Unreachable(error) if report.lasting && binding.peer.is_some() => {
            binding.error = Some(error);
            return Some(binding.slot);
        }
        IcmpError::Unreachable(_) => {}
    }
    None
}
