//! Two stacks, a faulty path between them, and applications that act only on events.

use std::collections::{BTreeMap, HashMap};
use std::net::Shutdown;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::{Ring, Wired, config, flow, ms, secs};
use crate::segment::{Control, ECN_CAPABLE, ECN_MASK};
use crate::seq::count;
use crate::{Config, ConnectionId, Counters, Error, Event, IcmpError, Options, Tcp};

/// The pattern's period, which divides no buffer or segment size.
const PERIOD: usize = 65_521;

/// What an outage does with packets.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interruption {
    /// They all arrive at its end.
    Holds,
    Drops,
    /// The rings have no room.
    Refuses,
}

#[derive(Clone)]
pub(super) struct Outage {
    pub(super) kind: Interruption,
    pub(super) during: Range<Duration>,
}

#[derive(Clone)]
pub(super) struct Scenario {
    pub(super) seed: u64,
    pub(super) config: Config,
    pub(super) ipv6: bool,
    pub(super) connections: u16,
    /// How much each client sends, and each server.
    pub(super) lengths: [usize; 2],
    pub(super) max_write: usize,
    /// The chance that a reader, instead of reading, sleeps for up to 3 s.
    pub(super) stall: f64,
    pub(super) loss: f64,
    pub(super) duplication: f64,
    /// The chance that a packet takes up to twice as long.
    pub(super) reordering: f64,
    pub(super) delay: Duration,
    /// How long the link takes for each packet, and how many may wait for it.
    pub(super) packet_time: Duration,
    pub(super) ring: u32,
    /// Whether large sends arrive in one piece.
    pub(super) large_frames: bool,
    pub(super) strips_sack: bool,
    pub(super) path_mtu: usize,
    pub(super) sends_icmp: bool,
    /// The chance that a packet which allows it is marked for congestion.
    pub(super) marking: f64,
    pub(super) outage: Option<Outage>,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            seed: 0,
            config: config(),
            ipv6: false,
            connections: 1,
            lengths: [1 << 20, 0],
            max_write: PERIOD,
            stall: 0.0,
            loss: 0.0,
            duplication: 0.0,
            reordering: 0.0,
            delay: Duration::from_micros(50),
            packet_time: Duration::from_micros(1),
            ring: 256,
            large_frames: false,
            strips_sack: false,
            path_mtu: usize::MAX,
            sends_icmp: false,
            marking: 0.0,
            outage: None,
        }
    }
}

pub(super) struct Outcome {
    /// Until the last byte was read.
    pub(super) duration: Duration,
    /// The clients' counters.
    pub(super) counters: Counters,
    /// How often the clients had anything to send.
    pub(super) bursts: u32,
}

#[derive(Default)]
struct Application {
    written: usize,
    read: usize,
    wrote_all: bool,
    read_all: bool,
    is_asleep: bool,
}

struct Side {
    tcp: Tcp<()>,
    applications: HashMap<ConnectionId, Application>,
    /// When the link will have sent all that it was given.
    busy_until: Duration,
    released: u16,
    bursts: u32,
}

enum Happening {
    Arrival(Wired),
    TooBig(Wired),
    Waking(ConnectionId),
}

struct Network {
    scenario: Scenario,
    random: Rng,
    pattern: Vec<u8>,
    now: Duration,
    last_read_at: Duration,
    sides: [Side; 2],
    agenda: BTreeMap<(Duration, u64), (usize, Happening)>,
    serial: u64,
}

impl Scenario {
    /// Panics unless every byte arrives, every connection closes, and all then falls silent.
    pub(super) fn run(self) -> Outcome {
        let mut random = Rng::with_seed(self.seed);
        let mut side = || {
            let mut config = self.config.clone();
            random.fill(&mut config.secret);
            Side {
                tcp: Tcp::new(config),
                applications: HashMap::new(),
                busy_until: Duration::ZERO,
                released: 0,
                bursts: 0,
            }
        };
        let sides = [side(), side()];
        let mut pattern = vec![0; PERIOD];
        random.fill(&mut pattern);
        let mut network = Network {
            scenario: self,
            random,
            pattern: pattern.repeat(2),
            now: Duration::ZERO,
            last_read_at: Duration::ZERO,
            sides,
            agenda: BTreeMap::new(),
            serial: 0,
        };
        network.open();
        while network.step() {}
        network.finish()
    }
}

impl Network {
    fn open(&mut self) {
        let mut flow = match self.scenario.ipv6 {
            true => flow("[2001:db8::1]:0", "[2001:db8::2]:80"),
            false => flow("192.0.2.1:0", "192.0.2.2:80"),
        };
        let [client, server] = &mut self.sides;
        let mut options = Options::default();
        server.tcp.listen(flow.remote, false, 16, options).unwrap();
        for port in 1..=self.scenario.connections {
            flow.local.set_port(port);
            options.nodelay = self.random.bool();
            let id = client.tcp.connect(self.now, flow, options, ()).unwrap();
            client.applications.insert(id, Application::default());
        }
    }

    fn finish(self) -> Outcome {
        let seed = self.scenario.seed;
        for side in &self.sides {
            assert_eq!(side.released, self.scenario.connections, "{seed}: hangs");
            assert_eq!(side.tcp.waiting_for_acks, 0, "{seed}: miscounts");
            assert_eq!(side.tcp.counters().panics, 0, "{seed}: panics");
        }
        Outcome {
            duration: self.last_read_at,
            counters: *self.sides[0].tcp.counters(),
            bursts: self.sides[0].bursts,
        }
    }

    /// Does all that is due, and moves the clock on. Returns whether anything is left to happen.
    fn step(&mut self) -> bool {
        while let Some(first) = self.agenda.first_entry().filter(|e| e.key().0 <= self.now) {
            let (side, happening) = first.remove();
            self.handle(side, happening);
        }
        let mut next = self.agenda.keys().next().map(|(at, _)| *at);
        for side in 0..2 {
            self.dispatch_events(side);
            self.transmit(side);
            self.dispatch_events(side);
            let Side { tcp, .. } = &self.sides[side];
            let room_at = self.outage_end(Interruption::Refuses);
            let room_at = room_at.unwrap_or(self.now + self.scenario.packet_time);
            let retry = tcp.wants_transmit().then_some(room_at);
            assert!(tcp.memory_used() <= self.scenario.config.memory_limit);
            let arrival = self.agenda.keys().next().map(|(at, _)| *at);
            next = ([next, retry, arrival, tcp.deadline()].into_iter().flatten()).min();
        }
        self.now = next.unwrap_or(self.now).max(self.now);
        assert!(self.now < secs(36_000), "{}: endless", self.scenario.seed);
        next.is_some()
    }

    /// When the outage ends, if there is one of this kind now.
    fn outage_end(&self, kind: Interruption) -> Option<Duration> {
        let outage = self.scenario.outage.as_ref()?;
        (outage.kind == kind && outage.during.contains(&self.now)).then_some(outage.during.end)
    }

    fn schedule(&mut self, at: Duration, side: usize, happening: Happening) {
        self.serial += 1;
        self.agenda.insert((at, self.serial), (side, happening));
    }

    fn handle(&mut self, side: usize, happening: Happening) {
        let Side {
            tcp, applications, ..
        } = &mut self.sides[side];
        match happening {
            Happening::Arrival(packet) => packet.deliver(self.now, tcp),
            Happening::TooBig(packet) => {
                let mtu = count(self.scenario.path_mtu);
                packet.bounce(self.now, tcp, IcmpError::PacketTooBig { mtu });
            }
            Happening::Waking(id) => {
                applications.get_mut(&id).unwrap().is_asleep = false;
                self.serve(side, id, true, false);
            }
        }
    }

    fn dispatch_events(&mut self, side: usize) {
        while let Some(event) = self.sides[side].tcp.next_event() {
            match event {
                Event::Acceptable(listener) => {
                    while let Ok((id, _)) = self.sides[side].tcp.accept(listener) {
                        (self.sides[side].applications).insert(id, Application::default());
                        self.serve(side, id, true, true);
                    }
                }
                Event::Ready {
                    id,
                    readable,
                    writable,
                } => self.serve(side, id, readable, writable),
                Event::Released { .. } => self.sides[side].released += 1,
            }
        }
    }

    fn serve(&mut self, side: usize, id: ConnectionId, readable: bool, writable: bool) {
        let Some(mut application) = self.sides[side].applications.remove(&id) else {
            return;
        };
        if writable {
            self.write(side, id, &mut application);
        }
        if readable {
            self.read(side, id, &mut application);
        }
        if application.read_all && application.wrote_all {
            self.sides[side].tcp.close(id);
        } else {
            self.sides[side].applications.insert(id, application);
        }
    }

    fn write(&mut self, side: usize, id: ConnectionId, application: &mut Application) {
        let (tcp, total) = (&mut self.sides[side].tcp, self.scenario.lengths[side]);
        while application.written < total {
            let len = self.random.usize(1..=self.scenario.max_write);
            let len = len.min(total - application.written);
            match tcp.write(id, &self.pattern[application.written % PERIOD..][..len]) {
                Ok(len) => application.written += len,
                Err(Error::WouldBlock) => return,
                Err(error) => panic!("{}: write: {error}", self.scenario.seed),
            }
        }
        if !std::mem::replace(&mut application.wrote_all, true) {
            tcp.shutdown(id, Shutdown::Write).unwrap();
        }
    }

    fn read(&mut self, side: usize, id: ConnectionId, application: &mut Application) {
        let seed = self.scenario.seed;
        while !application.read_all && !application.is_asleep {
            if self.random.f64() < self.scenario.stall {
                application.is_asleep = true;
                let at = self.now + ms(self.random.u64(1..3000));
                return self.schedule(at, side, Happening::Waking(id));
            }
            let expected = &self.pattern[application.read % PERIOD..];
            let most = self.random.usize(1..=PERIOD);
            let result = self.sides[side].tcp.read_with(id, |data| {
                let len = data.len().min(most);
                assert!(data[..len] == expected[..len], "{seed}: wrong data");
                (len, len)
            });
            match result {
                Ok(0) => {
                    let total = self.scenario.lengths[1 - side];
                    assert_eq!(application.read, total, "{seed}: wrong length");
                    application.read_all = true;
                }
                Ok(len) => {
                    (application.read, self.last_read_at) = (application.read + len, self.now)
                }
                Err(Error::WouldBlock) => return,
                Err(error) => panic!("{seed}: read: {error}"),
            }
        }
    }

    fn transmit(&mut self, side: usize) {
        let queued = self.sides[side].busy_until.saturating_sub(self.now);
        let free = (self.scenario.packet_time * self.scenario.ring).saturating_sub(queued);
        let room = free.as_nanos() / self.scenario.packet_time.as_nanos();
        let mut ring = Ring::new(room.try_into().unwrap());
        if self.outage_end(Interruption::Refuses).is_some() {
            ring.room = 0;
        }
        self.sides[side].tcp.transmit(self.now, &mut ring);
        self.sides[side].bursts += u32::from(!ring.packets.is_empty());
        for mut packet in ring.packets {
            packet.header.offer.sack &= !self.scenario.strips_sack;
            if packet.segment_size == 0 || self.scenario.large_frames {
                self.carry(side, packet);
            } else {
                segments(packet).for_each(|segment| self.carry(side, segment));
            }
        }
    }

    fn carry(&mut self, side: usize, mut packet: Wired) {
        if self.outage_end(Interruption::Drops).is_some() {
            return;
        }
        if packet.ip.tos == ECN_CAPABLE && self.random.f64() < self.scenario.marking {
            packet.ip.tos = ECN_MASK;
        }
        let leaves_at = self.outage_end(Interruption::Holds).unwrap_or_default();
        let (scenario, busy_until) = (&self.scenario, &mut self.sides[side].busy_until);
        *busy_until = self.now.max(*busy_until) + scenario.packet_time;
        let at = leaves_at.max(*busy_until) + scenario.delay;
        if scenario.path_mtu != usize::MAX
            && usize::from(packet.flow.header_len()) - 20 + packet.bytes().len() > scenario.path_mtu
        {
            if scenario.sends_icmp {
                self.schedule(at, side, Happening::TooBig(packet));
            }
            return;
        }
        let copies = 1 + usize::from(self.random.f64() < scenario.duplication);
        for copy in std::iter::repeat_n(packet, copies) {
            let lateness = match self.random.f64() < self.scenario.reordering {
                true => self.scenario.delay.mul_f64(self.random.f64()),
                false => Duration::ZERO,
            };
            if self.random.f64() >= self.scenario.loss {
                self.schedule(at + lateness, 1 - side, Happening::Arrival(copy));
            }
        }
    }
}

fn segments(mut packet: Wired) -> impl Iterator<Item = Wired> {
    let (data, size) = (std::mem::take(&mut packet.data), packet.segment_size.into());
    (0..data.len()).step_by(size).map(move |offset| {
        let mut segment = packet.clone();
        segment.header.seq += count(offset);
        segment.data = data[offset..data.len().min(offset + size)].to_vec();
        if offset + size < data.len() {
            segment.header.control = Control::None;
        }
        segment
    })
}
