//! Remote clients, as one thread that never sleeps. It is the same for every server.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use usnet_hw_tests::{CLIENT_MAC, CLIENT_V4, Pattern};
use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::{
    Checksum, ETHERNET_LEN, MAX_FRAME_LEN, Offload, ParsedFrame, arp, ethernet, ip, udp,
};
use usnet_tcp::{Blocked, Config, ConnectionId, Event, Flow, Options, Packet, Tcp};

use super::{Cable, SERVER_MAC};
use crate::blocking::MESSAGE_LEN;
use crate::flood::{self, Flood};
use crate::meter::{self, Unit};
use crate::site::Job;
use crate::web::BODY;

const SYNS_PER_SECOND: u32 = 100_000;
/// The frames that it takes before it answers them, so that the server has work meanwhile.
const BATCH: usize = 32;
/// The datagrams and the stream's bytes that are under way. More would overflow a veth's ring.
const DATAGRAMS: u32 = 200;
const WINDOW: u32 = 320 << 10;
/// After this long without an answer, all datagrams count as lost.
const SILENCE: Duration = Duration::from_millis(20);
const HTTP_REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: 192.0.2.1:8080\r\n\r\n";
const PENDING: Offload = Offload::unsegmented(Checksum::Pending);

/// What the clients do. Each has one request under way at all times.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Load {
    Echo,
    Http,
    Connect,
    ConnectInFlood,
    Udp,
    Upload,
}

impl Load {
    pub(super) fn unit(self) -> Unit {
        match self {
            Self::Upload => Unit::GIGABITS_PER_CORE,
            _ => Unit::REQUESTS_PER_CORE,
        }
    }
}

pub(super) fn run<C: Cable>(load: Load, job: Job, cable: C) {
    meter::pin_to_core(1);
    let mut config = Config::new([1; 16]);
    if !C::SEGMENTS {
        config.max_packet_len = 0;
    }
    let is_flooded = load == Load::ConnectInFlood;
    let mut flood = is_flooded.then(|| Flood::new(job.address, SERVER_MAC, SYNS_PER_SECOND));
    let mut clients = Clients {
        load,
        job,
        link: Link(cable),
        tcp: Tcp::new(config),
        pattern: Pattern::new(1),
        now: Duration::ZERO,
        heard_at: Duration::ZERO,
        ends_used: 0,
        under_way: 0,
        done: 0,
    };
    let (mut buffer, mut start) = (vec![0; MAX_FRAME_LEN], None);
    meter::work(job.effort, || {
        clients.now = start.get_or_insert_with(Instant::now).elapsed();
        for _ in 0..BATCH {
            match clients.link.0.receive(&mut buffer) {
                Some(len) => clients.receive(&buffer[..len]),
                None => break,
            }
        }
        clients.act();
        for syn in flood.iter_mut().flat_map(|flood| flood.due(clients.now)) {
            clients.link.0.send([syn, &[], &[]], PENDING);
        }
        clients.link.0.flush();
        std::mem::take(&mut clients.done)
    });
}

struct Clients<C> {
    load: Load,
    job: Job,
    link: Link<C>,
    /// With each connection, the request that it has sent.
    tcp: Tcp<Option<[u8; MESSAGE_LEN]>>,
    pattern: Pattern,
    now: Duration,
    heard_at: Duration,
    ends_used: u32,
    /// Connections, or datagrams that await their answer.
    under_way: u32,
    /// Requests answered or kilobytes sent, since this was last taken.
    done: u64,
}

impl<C: Cable> Clients<C> {
    fn receive(&mut self, frame: &[u8]) {
        if let Some(request) = arp::Message::parse(frame)
            && request.is_request
            && request.target == CLIENT_V4
        {
            let reply = request.reply(CLIENT_MAC).frame(SERVER_MAC);
            self.link.0.send([&reply, &[], &[]], Offload::NONE);
        }
        let Ok(frame) = ParsedFrame::parse(frame) else {
            return;
        };
        let Some([_, port]) = frame.ports() else {
            return;
        };
        let to = SocketAddr::new(frame.destination(), port);
        if frame.is(TCP) && !flood::is_forged(to) {
            (self.tcp).receive(self.now, frame.source(), to.ip(), frame.transport());
        } else if frame.is(UDP) {
            assert_eq!(frame.payload(), datagram(port), "a datagram is wrong");
            self.under_way = self.under_way.saturating_sub(1);
            self.heard_at = self.now;
            self.done += 1;
        }
    }

    fn act(&mut self) {
        while let Some(event) = self.tcp.next_event() {
            match event {
                Event::Ready { id, .. } if self.load == Load::Upload => self.upload(id),
                Event::Ready { id, .. } => self.converse(id),
                _ => {}
            }
        }
        if self.load == Load::Udp && self.now > self.heard_at + SILENCE {
            self.heard_at = self.now;
            self.under_way = 0;
        }
        let wanted = match self.load {
            Load::Udp => DATAGRAMS,
            Load::Upload => 1,
            _ => self.job.connections.try_into().unwrap(),
        };
        while self.under_way < wanted {
            self.under_way += 1;
            self.ends_used += 1;
            match self.load {
                Load::Udp => self.send_datagram(flood::honest_end(self.ends_used % DATAGRAMS)),
                _ => self.connect(flood::honest_end(self.ends_used)),
            }
        }
        self.tcp.transmit(self.now, &mut self.link);
    }

    fn connect(&mut self, local: SocketAddr) {
        let remote = self.job.address;
        let mut options = Options::default();
        options.nodelay = true;
        options.send_buffer = Some(WINDOW);
        (self
            .tcp
            .connect(self.now, Flow { local, remote }, options, None))
        .unwrap();
    }

    /// Verifies an answer, which is one segment, and asks again or hangs up after the server.
    fn converse(&mut self, id: ConnectionId) {
        let Some(&mut asked) = self.tcp.context(id) else {
            return;
        };
        let Some(request) = asked else {
            return self.ask(id);
        };
        let mut answer = [0; 256];
        while self.tcp.is_readable(id) {
            match (self.tcp.read(id, &mut answer).unwrap(), self.load) {
                (0, _) => {
                    self.under_way -= 1;
                    return self.tcp.close(id);
                }
                (len, Load::Http) => assert!(
                    answer.starts_with(b"HTTP/1.1 200") && answer[..len].ends_with(BODY.as_bytes())
                ),
                (len, _) => assert_eq!(answer[..len], request),
            }
            self.done += 1;
            if matches!(self.load, Load::Echo | Load::Http) {
                self.ask(id);
            }
        }
    }

    fn ask(&mut self, id: ConnectionId) {
        let mut message = [0; MESSAGE_LEN];
        self.pattern.fill(&mut message);
        *self.tcp.context(id).unwrap() = Some(message);
        let request = match self.load {
            Load::Http => HTTP_REQUEST,
            _ => &message,
        };
        assert_eq!(self.tcp.write(id, request), Ok(request.len()));
    }

    fn upload(&mut self, id: ConnectionId) {
        let kilobytes = self.pattern.position() / 1000;
        let mut fill = |room: &mut [u8]| {
            self.pattern.fill(room);
            (room.len(), ())
        };
        while self.tcp.write_with(id, &mut fill).is_ok() {}
        self.done += self.pattern.position() / 1000 - kilobytes;
    }

    fn send_datagram(&mut self, from: SocketAddr) {
        let (to, payload) = (self.job.address, datagram(from.port()));
        let mut head = [0; 20 + udp::HEADER_LEN];
        ip::Header::new(from.ip(), to.ip(), UDP).write(udp::HEADER_LEN + payload.len(), &mut head);
        head[20..].copy_from_slice(&udp::header(from.port(), to.port(), payload.len()));
        self.link.send_ip(&head, [&payload, &[]], PENDING);
    }
}

fn datagram(port: u16) -> [u8; MESSAGE_LEN] {
    [port.to_le_bytes()[0]; _]
}

/// Puts IPv4 packets in frames for the server.
struct Link<C>(C);

impl<C: Cable> Link<C> {
    fn send_ip(&mut self, headers: &[u8], payload: [&[u8]; 2], offload: Offload) {
        let mut head = [0; 128];
        let ethernet = ethernet::Header {
            destination: SERVER_MAC,
            source: CLIENT_MAC,
            ether_type: ethernet::IPV4,
        };
        ethernet.write(&mut head);
        let head = &mut head[..ETHERNET_LEN + headers.len()];
        head[ETHERNET_LEN..].copy_from_slice(headers);
        self.0.send([head, payload[0], payload[1]], offload);
    }
}

impl<C: Cable, T> usnet_tcp::Link<T> for Link<C> {
    fn send(&mut self, _: Option<&mut T>, packet: &Packet<'_>) -> Result<(), Blocked> {
        self.send_ip(packet.headers, packet.payload, packet.offload);
        Ok(())
    }
}
