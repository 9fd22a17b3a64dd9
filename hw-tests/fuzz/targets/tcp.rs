//! One TCP connection against a peer that knows its sequence numbers and aims near every edge.
//!
//! Each byte of either stream follows from its position, so however segments overlap, there is
//! only one right thing to read and to send.
#![no_main]

use std::net::{IpAddr, Shutdown};
use std::sync::LazyLock;
use std::time::Duration;

use arbitrary::Arbitrary;
use smoltcp::wire::TcpPacket;
use usnet_fuzz::{Pick, Size};
use usnet_tcp::{
    Blocked, Config, ConnectionId, Ecn, Error, Event, Flow, IcmpError, Keepalive, Link, ListenerId,
    Options, Packet, State, Tcp,
};

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const ECE: u8 = 0x40;
const CWR: u8 = 0x80;
const PERIOD: usize = 251;
/// More packets than any one call can have a reason to send.
const ENDLESS: usize = 200_000;

#[derive(Arbitrary, Debug)]
struct Input {
    v6: bool,
    is_client: bool,
    /// The peer's initial sequence number, counted back from where they wrap.
    start: Size,
    buffer: Pick,
    has_offload: bool,
    memory_limit: Pick,
    /// Whether the handshake agrees on timestamps and ECN.
    has_extensions: bool,
    /// What the peer's SYN offers. With none, the steps must finish the handshake.
    handshake: Option<(Size, u8, bool)>,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Segment(Segment),
    /// The same, several times, each after the one before.
    Burst(Segment, u8),
    /// An honest acknowledgement of all that has been sent.
    Acknowledge,
    /// A segment of another connection, or of none.
    Stray {
        port: Pick,
        segment: Segment,
    },
    Icmp {
        seq: Near,
        mtu: Option<Size>,
    },
    Read(Size),
    Write(Size),
    Wait(Size),
    NextTimer,
    /// The link takes only so many packets at the next call.
    Congest(u8),
    Shutdown(Pick),
    Close,
    Tune {
        nodelay: bool,
        keepalive: bool,
        user_timeout: Option<u8>,
    },
    Prompt,
}

#[derive(Arbitrary, Clone, Debug, Default)]
struct Segment {
    flags: Option<u8>,
    seq: Near,
    ack: Near,
    /// Whether `ack` and the SACK blocks count from the last one sent, or from the newest data.
    is_duplicate: bool,
    window: Option<Size>,
    len: Option<Size>,
    tos: u8,
    options: Vec<TcpOption>,
}

#[derive(Arbitrary, Clone, Debug)]
enum TcpOption {
    Mss(Size),
    WindowShift(u8),
    SackPermitted,
    Sack(Vec<(Near, Near)>),
    Timestamps(u8, u32),
    Raw([u8; 4]),
}

/// A sequence number, relative to the one that is expected.
#[derive(Arbitrary, Clone, Copy, Debug, Default)]
enum Near {
    #[default]
    Exact,
    After(Size),
    Before(Size),
    Opposite(i8),
}

impl Near {
    fn to(self, base: u32) -> u32 {
        match self {
            Self::Exact => base,
            Self::After(size) => base.wrapping_add(size.get() as u32),
            Self::Before(size) => base.wrapping_sub(size.get() as u32),
            Self::Opposite(by) => (base ^ 1 << 31).wrapping_add_signed(by.into()),
        }
    }
}

/// `len` bytes of either stream, from `position` on.
fn stream(position: i64, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        (0..PERIOD + (1 << 16))
            .map(|at| (at % PERIOD) as u8)
            .collect()
    });
    &BYTES[position.rem_euclid(PERIOD as i64) as usize..][..len]
}

fn distance(from: u32, to: u32) -> i64 {
    to.wrapping_sub(from).cast_signed().into()
}

/// What the peer knows. The stack's context for the connection under test is `true`.
struct Peer {
    flow: Flow,
    /// The sequence numbers of the first byte of data, the peer's and the stack's.
    first: u32,
    stack_first: u32,
    /// What the stack has last acknowledged, and where its data ends.
    expected: u32,
    newest: u32,
    acknowledged: u32,
    written: i64,
    room: usize,
}

impl Link<bool> for Peer {
    fn send(&mut self, context: Option<&mut bool>, packet: &Packet<'_>) -> Result<(), Blocked> {
        self.room = self.room.checked_sub(1).ok_or(Blocked::Full)?;
        let ip_len = if packet.flow.local.is_ipv4() { 20 } else { 40 };
        let header = TcpPacket::new_checked(&packet.headers[ip_len..]).unwrap();
        let (seq, data) = (
            header.seq_number().0.cast_unsigned(),
            packet.payload.concat(),
        );
        let longest = match usize::from(packet.offload.segment_size) {
            0 => data.len(),
            size => size.min(data.len()),
        };
        assert!(packet.headers.len() + longest <= 1500 && packet.ip_len() <= 65_535);
        let is_under_test = context.is_some_and(|context| *context);
        if *packet.flow == self.flow && header.syn() && self.written == 0 {
            self.stack_first = seq.wrapping_add(1);
            (self.newest, self.acknowledged) = (self.stack_first, self.stack_first);
        }
        if !is_under_test {
            assert!(data.is_empty());
            return Ok(());
        }
        if header.ack() {
            self.expected = header.ack_number().0.cast_unsigned();
        }
        let position = distance(self.stack_first, seq);
        if !data.is_empty() {
            assert!(position >= 0 && position + data.len() as i64 <= self.written);
            assert!(data == stream(position, data.len()), "wrong data sent");
        }
        assert!(!header.fin() || position + data.len() as i64 == self.written);
        let end = seq.wrapping_add(data.len() as u32 + u32::from(header.fin()));
        if distance(self.newest, end) > 0 && !header.rst() {
            self.newest = end;
        }
        Ok(())
    }
}

struct Bench {
    tcp: Tcp<bool>,
    peer: Peer,
    listener: ListenerId,
    id: Option<ConnectionId>,
    now: Duration,
    read: i64,
    /// The end of the furthest data that the peer has sent.
    offered: i64,
    /// Whether the stream has been given a reason to end.
    may_end: bool,
    is_released: bool,
    memory_limit: usize,
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let mut bench = Bench::new(&input);
    if let Some((mss, shift, sack)) = input.handshake {
        let mut options = vec![TcpOption::Mss(mss), TcpOption::WindowShift(shift % 16)];
        options.extend(sack.then_some(TcpOption::SackPermitted));
        options.extend(input.has_extensions.then_some(TcpOption::Timestamps(0, 0)));
        let (flags, ecn) = match input.is_client {
            true => (SYN | ACK, ECE),
            false => (SYN, ECE | CWR),
        };
        let flags = Some(flags | if input.has_extensions { ecn } else { 0 });
        bench.step(Step::Segment(Segment {
            flags,
            options,
            ..Segment::default()
        }));
        bench.step(Step::Acknowledge);
        assert_eq!(bench.tcp.state(bench.id.unwrap()), State::Connected);
    }
    input.steps.into_iter().for_each(|step| bench.step(step));
    bench.wind_down();
});

impl Bench {
    fn new(input: &Input) -> Self {
        let address = |host: u8| match input.v6 {
            false => IpAddr::from([192, 0, 2, host]),
            true => IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()]),
        };
        let flow = Flow {
            local: (address(1), 80).into(),
            remote: (address(2), 40_000).into(),
        };
        let mut config = Config::new([7; 16]);
        config.receive_buffer = input.buffer.of(&[4 << 10, 16 << 10, 128 << 10]);
        config.send_buffer = config.receive_buffer;
        config.memory_limit = input.memory_limit.of(&[1 << 30, 100_000, 8192, 0]);
        config.ecn = Ecn::Request;
        config.max_packet_len *= u16::from(input.has_offload);
        let memory_limit = config.memory_limit;
        let (mut tcp, now, options) =
            (Tcp::new(config), Duration::from_secs(1), Options::default());
        let listener = tcp.listen(flow.local, false, 2, options).unwrap();
        let id = input
            .is_client
            .then(|| tcp.connect(now, flow, options, true).unwrap());
        let first = (input.start.get() as u32).wrapping_neg();
        let peer = Peer {
            flow,
            first,
            stack_first: 0,
            expected: first,
            newest: 0,
            acknowledged: 0,
            written: 0,
            room: ENDLESS,
        };
        let mut bench = Self {
            tcp,
            peer,
            listener,
            id,
            now,
            read: 0,
            offered: 0,
            may_end: false,
            is_released: false,
            memory_limit,
        };
        bench.settle();
        bench
    }

    fn step(&mut self, step: Step) {
        let Flow { local, remote } = self.peer.flow;
        match (step, self.id) {
            (Step::Segment(segment), _) => self.arrive(remote.port(), &segment, 0),
            (Step::Burst(segment, count), _) => {
                (0..count % 40).for_each(|index| self.arrive(remote.port(), &segment, index.into()))
            }
            (Step::Acknowledge, _) => self.arrive(remote.port(), &Segment::default(), 0),
            (Step::Stray { port, segment }, _) => {
                self.arrive(port.of(&[0, 1, 2, 3, 4]), &segment, 0)
            }
            (Step::Icmp { seq, mtu }, _) => {
                let ports = [local.port(), remote.port()].map(u16::to_be_bytes);
                let quoted = [
                    ports.as_flattened(),
                    &seq.to(self.peer.acknowledged).to_be_bytes(),
                ]
                .concat();
                let error = mtu.map_or(IcmpError::Unreachable(Error::HostUnreachable), |mtu| {
                    IcmpError::PacketTooBig {
                        mtu: mtu.get() as u32,
                    }
                });
                self.tcp
                    .receive_icmp(self.now, local.ip(), remote.ip(), &quoted, error);
            }
            (Step::Wait(time), _) => self.now += Duration::from_millis(time.get() as u64),
            (Step::NextTimer, _) => {
                self.now = self.now.max(self.tcp.deadline().unwrap_or_default())
            }
            (Step::Congest(room), _) => return self.peer.room = usize::from(room % 4),
            (Step::Prompt, _) => self.tcp.prompt_all(),
            (Step::Read(len), Some(id)) => self.read(id, len.get().max(1)),
            (Step::Write(len), Some(id)) => {
                let is_writable = self.tcp.is_writable(id);
                let result = self
                    .tcp
                    .write(id, stream(self.peer.written, len.get().max(1)));
                assert!(
                    !is_writable || result != Err(Error::WouldBlock) || !self.tcp.is_writable(id)
                );
                self.may_end |= result.is_err_and(|error| error != Error::WouldBlock);
                self.peer.written += result.unwrap_or(0) as i64;
            }
            (Step::Shutdown(how), Some(id)) => {
                let how = how.of(&[Shutdown::Write, Shutdown::Read, Shutdown::Both]);
                self.may_end |= how != Shutdown::Write || self.tcp.state(id) == State::Connecting;
                let _ = self.tcp.shutdown(id, how);
            }
            (Step::Close, Some(id)) => self.tcp.close(id),
            (
                Step::Tune {
                    nodelay,
                    keepalive,
                    user_timeout,
                },
                Some(id),
            ) => {
                let mut options = Options::default();
                options.nodelay = nodelay;
                options.keepalive = keepalive.then(Keepalive::default);
                options.user_timeout =
                    user_timeout.map(|seconds| Duration::from_secs(seconds.into()));
                self.tcp.set_options(id, options);
            }
            (_, None) => {}
        }
        self.settle();
    }

    fn read(&mut self, id: ConnectionId, len: usize) {
        let (mut buffer, is_readable) = (vec![0; len], self.tcp.is_readable(id));
        match self.tcp.read(id, &mut buffer) {
            Ok(0) => assert!(self.may_end, "the stream ended for no reason"),
            Ok(len) => {
                assert!(buffer[..len] == *stream(self.read, len), "wrong data read");
                self.read += len as i64;
                assert!(is_readable && self.read <= self.offered);
            }
            Err(Error::WouldBlock) => assert!(!is_readable),
            Err(_) => self.may_end = true,
        }
    }

    /// Sends the stack `segment`, moved on by `index` times its length.
    fn arrive(&mut self, port: u16, segment: &Segment, index: usize) {
        let (peer, flags) = (&mut self.peer, segment.flags.unwrap_or(ACK));
        let (Flow { local, remote }, len) = (peer.flow, segment.len.map_or(0, Size::get));
        let is_open = self
            .id
            .is_some_and(|id| self.tcp.state(id) != State::Connecting);
        let seq = match flags & SYN != 0 && !is_open {
            true => peer.first.wrapping_sub(1),
            false => segment
                .seq
                .to(peer.expected)
                .wrapping_add((index * len) as u32),
        };
        let base = if segment.is_duplicate {
            peer.acknowledged
        } else {
            peer.newest
        };
        let ack = segment.ack.to(base);
        let mut options: Vec<u8> = segment
            .options
            .iter()
            .flat_map(|option| option.bytes(base))
            .take(40)
            .collect();
        options.resize(options.len().next_multiple_of(4), 1);
        let window = segment
            .window
            .map_or(u16::MAX, |window| window.get() as u16);
        let mut header = [port, local.port()].map(u16::to_be_bytes).concat();
        header.extend([seq, ack].map(u32::to_be_bytes).concat());
        header.extend([(5 + options.len() as u8 / 4) << 4, flags]);
        header.extend([&window.to_be_bytes()[..], &[0; 4], &options].concat());
        let position = distance(peer.first, seq) + i64::from(flags & SYN != 0);
        if port == remote.port() {
            self.offered = self.offered.max(position + len as i64);
            self.may_end |= flags & (FIN | RST) != 0;
            if distance(peer.acknowledged, ack) > 0 && distance(ack, peer.newest) >= 0 {
                peer.acknowledged = ack;
            }
        }
        let bytes = [&header, stream(position, len)].concat();
        (self.tcp).receive_with_tos(self.now, remote.ip(), local.ip(), segment.tos, &bytes);

        while let Ok((id, flow)) = self.tcp.accept(self.listener) {
            if flow == peer.flow && self.id.is_none() {
                *self.tcp.context(id).unwrap() = true;
                (self.id, peer.stack_first, peer.newest, peer.acknowledged) =
                    (Some(id), ack, ack, ack);
            } else {
                self.tcp.close(id);
            }
        }
    }

    fn settle(&mut self) {
        let is_congested = self.peer.room < ENDLESS;
        self.tcp.transmit(self.now, &mut self.peer);
        assert!(is_congested || self.peer.room > 0, "it sends without end");
        self.peer.room = ENDLESS;
        while let Some(event) = self.tcp.next_event() {
            self.is_released |= matches!(event, Event::Released { context: true, .. });
        }
        assert_eq!(self.tcp.counters().panics, 0);
        assert!(self.tcp.memory_used() <= self.memory_limit);
        let is_waiting = self.id.is_some_and(|id| !self.tcp.is_flushed(id));
        let will_act = self.tcp.wants_transmit() || self.tcp.deadline().is_some();
        assert!(will_act || !is_waiting, "no timer runs");
    }

    /// Once the peer falls silent, nothing that it has done keeps a closed connection alive.
    fn wind_down(mut self) {
        self.tcp.close_all();
        self.settle();
        self.settle();
        let end = self.now + Duration::from_secs(3600);
        while let Some(deadline) = self.tcp.deadline().filter(|&deadline| deadline < end) {
            self.now = deadline.max(self.now + Duration::from_millis(1));
            self.settle();
        }
        assert!(self.tcp.all_flushed() && self.is_released == self.id.is_some());
        // A cancelled timer may still cause one needless call.
        self.now = self.tcp.deadline().unwrap_or(self.now);
        self.settle();
        assert_eq!(self.tcp.deadline(), None);
    }
}

impl TcpOption {
    fn bytes(&self, base: u32) -> Vec<u8> {
        match self {
            Self::Mss(size) => [[2, 4], (size.get() as u16).to_be_bytes()].concat(),
            Self::WindowShift(shift) => vec![3, 3, *shift],
            Self::SackPermitted => vec![4, 2],
            Self::Sack(blocks) => {
                let edges = blocks
                    .iter()
                    .take(4)
                    .flat_map(|(start, len)| [start.to(base), len.to(start.to(base))]);
                let edges: Vec<u8> = edges.flat_map(u32::to_be_bytes).collect();
                [&[5, 2 + edges.len() as u8], &edges[..]].concat()
            }
            Self::Timestamps(value, echo) => {
                [&[8, 10, 0, 0, 0, *value][..], &echo.to_be_bytes()].concat()
            }
            Self::Raw(bytes) => bytes.into(),
        }
    }
}
