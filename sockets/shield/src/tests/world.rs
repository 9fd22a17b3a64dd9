//! A peer, the proxy and a kernel, and the faulty paths between them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use fastrand::Rng;
use usnet_packet::{Checksum, ETHERNET_LEN, Offload, ParsedFrame, icmp, ip, protocol};
use usnet_tcp::{Blocked, Config, ConnectionId, Flow, IcmpError, Link, ListenerId, Packet, Tcp};

use super::*;
use crate::segment::Segment;
use crate::{Full, Hop, Legs, Proxy};

/// Both ends listen on it.
pub(super) const PORT: u16 = 80;
pub(super) const HOP: Hop = Hop {
    link: 0,
    local: [2, 0, 0, 0, 0, 1],
    next_hop: [2, 0, 0, 0, 0, 2],
};
pub(super) const TRUSTED: Offload = Offload::unsegmented(Checksum::Pending);
/// The pattern's period, which divides no buffer or segment size.
const PERIOD: usize = 65_521;
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    Rng::with_seed(0).fill(&mut period);
    period.repeat(3)
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Peer,
    Kernel,
}

impl End {
    pub(super) fn other(self) -> Self {
        ENDS[1 - self as usize]
    }

    fn leg(self) -> Leg {
        [Leg::Wire, Leg::Inner][self as usize]
    }
}

/// A connection as each [`End`] names it.
#[derive(Clone, Copy)]
pub(super) struct Pair(pub(super) [ConnectionId; 2]);

impl Pair {
    pub(super) fn at(self, end: End) -> ConnectionId {
        self.0[end as usize]
    }
}

/// A frame between the proxy and an end.
#[derive(Clone)]
pub(super) struct Frame {
    pub(super) end: End,
    pub(super) is_from_proxy: bool,
    pub(super) link: u8,
    pub(super) bytes: Vec<u8>,
    pub(super) offload: Offload,
}

impl Frame {
    pub(super) fn parsed(&self) -> ParsedFrame<'_> {
        ParsedFrame::parse(&self.bytes).unwrap()
    }

    pub(super) fn segment(&self) -> Segment<'_> {
        Segment::parse(Leg::Wire, &self.parsed()).unwrap()
    }

    pub(super) fn has(&self, flag: u8) -> bool {
        self.parsed().tcp_flags().any(flag)
    }

    pub(super) fn is_to(&self, end: End) -> bool {
        self.is_from_proxy && self.end == end
    }
}

#[derive(Clone, Copy)]
pub(super) struct Path {
    pub(super) delay: Duration,
    pub(super) loss: f64,
    /// The chance that a frame takes up to three times as long.
    pub(super) reordering: f64,
    /// The chance that the proxy finds the leg full.
    pub(super) congestion: f64,
}

pub(super) struct World {
    pub(super) now: Duration,
    pub(super) proxy: Proxy,
    pub(super) stacks: [Tcp<()>; 2],
    pub(super) listeners: [ListenerId; 2],
    pub(super) addresses: [IpAddr; 2],
    /// By end: the path to it, and the hop that its frames show.
    pub(super) paths: [Path; 2],
    pub(super) hops: [Hop; 2],
    /// Sees every frame, and says whether it is lost.
    pub(super) loses: Box<dyn FnMut(&Frame) -> bool>,
    /// Every frame from the moment when this is set.
    pub(super) record: Option<Vec<Frame>>,
    pub(super) random: Rng,
    under_way: BTreeMap<(Duration, u64), Frame>,
    serial: u64,
    next_port: u16,
    deadline: Option<Duration>,
}

impl World {
    pub(super) fn new() -> Self {
        Self::with(Settings::default(), false)
    }

    pub(super) fn with(settings: Settings, is_v6: bool) -> Self {
        let addresses = match is_v6 {
            true => ["2001:db8::2", "2001:db8::1"],
            false => ["192.0.2.2", "192.0.2.1"],
        };
        let addresses = addresses.map(|address| address.parse().unwrap());
        let mut stacks = ENDS.map(|end| {
            let mut config = Config::new([end as u8; 16]);
            if end == End::Peer {
                config.max_packet_len = settings.max_packet_len;
            }
            Tcp::new(config)
        });
        let listeners = ENDS.map(|end| {
            let address = SocketAddr::new(addresses[end as usize], PORT);
            (stacks[end as usize].listen(address, false, 20_000, Options::default())).unwrap()
        });
        let path = |micros| Path {
            delay: Duration::from_micros(micros),
            loss: 0.0,
            reordering: 0.0,
            congestion: 0.0,
        };
        Self {
            now: secs(1),
            proxy: Proxy::new(settings, [7; 16]),
            stacks,
            listeners,
            addresses,
            paths: [path(500), path(20)],
            hops: [HOP; 2],
            loses: Box::new(|_| false),
            record: None,
            random: Rng::with_seed(0),
            under_way: BTreeMap::new(),
            serial: 0,
            next_port: 10_000,
            deadline: None,
        }
    }

    pub(super) fn stack(&mut self, end: End) -> &mut Tcp<()> {
        &mut self.stacks[end as usize]
    }

    /// A flow from a new port of `from` to `port`, as `from` sees it.
    pub(super) fn flow(&mut self, from: End, port: u16) -> Flow {
        self.next_port += 1;
        Flow {
            local: SocketAddr::new(self.addresses[from as usize], self.next_port),
            remote: SocketAddr::new(self.addresses[from.other() as usize], port),
        }
    }

    pub(super) fn dial(&mut self, from: End, flow: Flow) -> ConnectionId {
        let now = self.now;
        (self.stack(from).connect(now, flow, Options::default(), ())).unwrap()
    }

    pub(super) fn connect(&mut self, from: End) -> Pair {
        let flow = self.flow(from, PORT);
        self.connect_flow(from, flow)
    }

    pub(super) fn connect_flow(&mut self, from: End, flow: Flow) -> Pair {
        let (to, mut ids) = (from.other(), [self.dial(from, flow); 2]);
        let listener = self.listeners[to as usize];
        self.run_until(secs(120), |world| world.stack(to).can_accept(listener));
        let (id, seen) = self.stack(to).accept(listener).unwrap();
        assert_eq!((seen.remote, seen.local), (flow.local, flow.remote));
        ids[to as usize] = id;
        Pair(ids)
    }

    /// Sends `len` bytes and checks that they arrive.
    pub(super) fn transfer(&mut self, pair: Pair, from: End, len: usize) {
        let mut stream = Stream::new(pair, from, len);
        self.run_until(secs(600), |world| stream.advance(world));
    }

    /// Waits for the next read at `end` that does not block.
    pub(super) fn read(&mut self, pair: Pair, end: End, limit: Duration) -> Result<usize, Error> {
        self.run_until(limit, |world| world.stack(end).is_readable(pair.at(end)));
        self.stack(end).read(pair.at(end), &mut vec![0; 1 << 20])
    }

    pub(super) fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        while self.now < end {
            self.send_all();
            self.advance(end);
        }
    }

    /// Calls `is_done`, which may act as the programs do, after everything that happens. Returns how
    /// long it took.
    #[track_caller]
    pub(super) fn run_until(
        &mut self,
        limit: Duration,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> Duration {
        let start = self.now;
        while !is_done(self) {
            assert!(self.now < start + limit, "not done within {limit:?}");
            if !self.send_all() {
                self.advance(start + limit);
            }
        }
        self.now - start
    }

    /// Returns whether the ends had news for their programs.
    fn send_all(&mut self) -> bool {
        let mut has_news = false;
        let mut sink = Sink {
            frames: Vec::new(),
            paths: self.paths,
            random: self.random.fork(),
            sender: (End::Peer, HOP),
        };
        for end in ENDS {
            sink.sender = (end, self.hops[end as usize]);
            self.stacks[end as usize].transmit(self.now, &mut sink);
            while self.stack(end).next_event().is_some() {
                has_news = true;
            }
        }
        self.deadline = self.proxy.poll(self.now, &mut sink);
        assert!(self.deadline.is_none_or(|deadline| deadline > self.now));
        sink.frames.into_iter().for_each(|frame| self.carry(frame));
        has_news
    }

    pub(super) fn carry(&mut self, frame: Frame) {
        if frame.is_to(End::Kernel) {
            check_form(&frame);
        }
        self.record
            .iter_mut()
            .for_each(|record| record.push(frame.clone()));
        let path = self.paths[frame.end as usize];
        if !(self.loses)(&frame) && self.random.f64() >= path.loss {
            let is_late = self.random.f64() < path.reordering;
            let lateness = if is_late {
                2.0 * self.random.f64()
            } else {
                0.0
            };
            self.serial += 1;
            let arrival = self.now + path.delay.mul_f64(1.0 + lateness);
            self.under_way.insert((arrival, self.serial), frame);
        }
    }

    /// Moves to the next arrival or timer, or to `limit`.
    fn advance(&mut self, limit: Duration) {
        let arrival = self.under_way.keys().next().map(|(at, _)| *at);
        let retry = (self.proxy.wants_transmit()).then(|| self.now + Duration::from_micros(20));
        let timers = self.stacks.iter().map(Tcp::deadline);
        let next = timers
            .chain([arrival, retry, self.deadline])
            .flatten()
            .min();
        self.now = next.map_or(limit, |next| next.min(limit)).max(self.now);
        while let Some(first) = (self.under_way.first_entry()).filter(|e| e.key().0 <= self.now) {
            let frame = first.remove();
            self.deliver(&frame);
        }
    }

    fn deliver(&mut self, frame: &Frame) {
        let (now, parsed) = (self.now, frame.parsed());
        let (link, bytes, offload) = (frame.link, &frame.bytes, frame.offload);
        match frame.end {
            end if frame.is_from_proxy && parsed.is(protocol::TCP) => {
                let (from, to) = (parsed.source(), parsed.destination());
                self.stack(end).receive(now, from, to, parsed.transport());
            }
            end if frame.is_from_proxy => {
                let error = icmp::Error::parse(&parsed).unwrap();
                let (from, to) = (error.quoted.source, error.quoted.destination);
                let meaning = IcmpError::Unreachable(Error::HostUnreachable);
                (self.stack(end)).receive_icmp(now, from, to, &error.quoted_transport, meaning);
            }
            End::Peer => self.proxy.receive_from_wire(link, bytes, offload, now),
            End::Kernel => self.proxy.receive_from_kernel(link, bytes, offload, now),
        }
    }
}

/// One direction of a connection, with a program at each end.
pub(super) struct Stream {
    pair: Pair,
    from: End,
    pub(super) len: usize,
    pub(super) written: usize,
    pub(super) read: usize,
    pub(super) max_write: usize,
}

impl Stream {
    pub(super) fn new(pair: Pair, from: End, len: usize) -> Self {
        Self {
            pair,
            from,
            len,
            written: 0,
            read: 0,
            max_write: 2 * PERIOD,
        }
    }

    /// Each connection starts at a place of its own in the pattern.
    fn pattern(&self, position: usize) -> &'static [u8] {
        &PATTERN[(position + 1000 * self.pair.at(self.from).index()) % PERIOD..]
    }

    pub(super) fn write(&mut self, world: &mut World) {
        while self.written < self.len {
            let data = &self.pattern(self.written)[..self.max_write.min(self.len - self.written)];
            match world.stack(self.from).write(self.pair.at(self.from), data) {
                Err(Error::WouldBlock) => break,
                result => self.written += result.unwrap(),
            }
        }
    }

    /// Returns whether all has been read.
    pub(super) fn read(&mut self, world: &mut World) -> bool {
        let to = self.from.other();
        while self.read < self.len {
            let outcome = world.stack(to).read_with(self.pair.at(to), |data| {
                assert!(!data.is_empty(), "the stream ended at byte {}", self.read);
                let data = &data[..data.len().min(self.len - self.read)];
                assert!(self.pattern(self.read).starts_with(data), "wrong data");
                (data.len(), data.len())
            });
            match outcome {
                Err(Error::WouldBlock) => return false,
                result => self.read += result.unwrap(),
            }
        }
        true
    }

    pub(super) fn advance(&mut self, world: &mut World) -> bool {
        self.write(world);
        self.read(world)
    }
}

struct Sink {
    frames: Vec<Frame>,
    paths: [Path; 2],
    random: Rng,
    sender: (End, Hop),
}

impl Link<()> for Sink {
    fn send(&mut self, _: Option<&mut ()>, packet: &Packet<'_>) -> Result<(), Blocked> {
        let (end, hop) = self.sender;
        let ip = ip::Header::new(packet.flow.local.ip(), packet.flow.remote.ip(), 0);
        let mut ethernet = [0; ETHERNET_LEN];
        match end {
            End::Peer => ip.ethernet(hop.next_hop, hop.local).write(&mut ethernet),
            End::Kernel => ip.ethernet(hop.local, hop.next_hop).write(&mut ethernet),
        }
        self.frames.push(Frame {
            end,
            is_from_proxy: false,
            link: hop.link,
            bytes: [
                &ethernet,
                packet.headers,
                packet.payload[0],
                packet.payload[1],
            ]
            .concat(),
            offload: packet.offload,
        });
        Ok(())
    }
}

impl Legs for Sink {
    fn send(&mut self, leg: Leg, link: u8, parts: &[&[u8]], offload: Offload) -> Result<(), Full> {
        let end = ENDS.into_iter().find(|end| end.leg() == leg).unwrap();
        if self.random.f64() < self.paths[end as usize].congestion {
            return Err(Full);
        }
        self.frames.push(Frame {
            end,
            is_from_proxy: true,
            link,
            bytes: parts.concat(),
            offload,
        });
        Ok(())
    }
}

/// Panics unless a frame for the kernel has the fixed form.
fn check_form(frame: &Frame) {
    let parsed = frame.parsed();
    assert_eq!((parsed.hop_limit(), parsed.traffic_class()), (64, 0));
    assert!(frame.bytes.len() <= ETHERNET_LEN + 65_000);
    if !parsed.is(protocol::TCP) {
        return;
    }
    let (tcp, len) = (parsed.transport(), parsed.payload_len());
    let mut options = &tcp[20..tcp.len() - len];
    assert!(tcp[12] & 0xf == 0 && tcp[18..20] == [0, 0]);
    if [SYN, SYN | ACK].contains(&tcp[13]) {
        options = &options.strip_prefix(&[2, 4]).unwrap()[2..];
        options = options.strip_prefix(&[1, 3, 3, 7]).unwrap_or(options);
    } else {
        assert!(tcp[13] & !(FIN | PSH) == ACK || tcp[13] & !ACK == RST);
    }
    assert!(len == 0 || !frame.has(SYN | RST));
    assert!(matches!(
        options,
        [] | [1, 1, 8, 10, _, _, _, _, _, _, _, _]
    ));
    assert!(len <= 1460 || frame.offload.segment_size > 0);
}
