//! A client and a server stack, joined by a perfect link.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use usnet_tcp::{Blocked, Config, ConnectionId, Flow, Link, ListenerId, Options, Packet, Tcp};

const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const IP_HEADER_LEN: usize = 20;

#[derive(Default)]
struct Wire {
    bytes: Vec<u8>,
    /// The flow and length of each TCP segment in `bytes`.
    segments: Vec<(Flow, usize)>,
}

impl Link<()> for Wire {
    fn send(&mut self, _: Option<&mut ()>, packet: &Packet<'_>) -> Result<(), Blocked> {
        (self.segments).push((*packet.flow, packet.ip_len() - IP_HEADER_LEN));
        for part in [
            &packet.headers[IP_HEADER_LEN..],
            packet.payload[0],
            packet.payload[1],
        ] {
            self.bytes.extend_from_slice(part);
        }
        Ok(())
    }
}

pub(crate) struct Pair {
    /// The client, then the server.
    stacks: [Tcp<()>; 2],
    listener: ListenerId,
    wire: Wire,
    now: Duration,
}

impl Pair {
    pub(crate) fn new(config: Config) -> Self {
        let mut stacks = [Tcp::new(config.clone()), Tcp::new(config)];
        let listener = stacks[1].listen((SERVER, 80).into(), false, 128, Options::default());
        Self {
            stacks,
            listener: listener.unwrap(),
            wire: Wire::default(),
            now: Duration::ZERO,
        }
    }

    /// Carries what one side has to send to the other.
    fn carry(&mut self, from: usize) {
        self.now += Duration::from_micros(1);
        self.stacks[from].transmit(self.now, &mut self.wire);
        let (to, mut bytes) = (&mut self.stacks[1 - from], &self.wire.bytes[..]);
        for (flow, len) in self.wire.segments.drain(..) {
            let segment = bytes.split_off(..len).unwrap();
            to.receive(self.now, flow.local.ip(), flow.remote.ip(), segment);
        }
        while to.next_event().is_some() {}
        self.wire.bytes.clear();
    }

    /// Each `number` makes a different flow. Returns the connection's names on both sides.
    pub(crate) fn connect(&mut self, number: u32) -> [ConnectionId; 2] {
        let [.., host, port] = number.to_be_bytes();
        let port = u16::from_be_bytes([1 + u8::try_from(number >> 16).unwrap(), port]);
        let flow = Flow {
            local: SocketAddr::from(([198, 51, 100, host], port)),
            remote: SocketAddr::from((SERVER, 80)),
        };
        let client = self.stacks[0].connect(self.now, flow, Options::default(), ());
        [0, 1, 0].into_iter().for_each(|from| self.carry(from));
        [
            client.unwrap(),
            self.stacks[1].accept(self.listener).unwrap().0,
        ]
    }

    /// Writes what fits, and carries what leaves at once.
    pub(crate) fn write(&mut self, ids: [ConnectionId; 2], from: usize, data: &[u8]) -> usize {
        let len = self.stacks[from].write(ids[from], data).unwrap_or(0);
        self.carry(from);
        len
    }

    pub(crate) fn read(&mut self, ids: [ConnectionId; 2], to: usize, buffer: &mut [u8]) -> usize {
        self.stacks[to].read(ids[to], buffer).unwrap_or(0)
    }

    /// Sends the contents of `buffer` from one side, and reads them back into it on the other.
    pub(crate) fn transfer(&mut self, ids: [ConnectionId; 2], from: usize, buffer: &mut [u8]) {
        let (mut written, mut read, to) = (0, 0, 1 - from);
        loop {
            written += self.write(ids, from, &buffer[written..]);
            read += self.read(ids, to, &mut buffer[read..]);
            if read == buffer.len() {
                return;
            }
            self.carry(to);
        }
    }

    pub(crate) fn close_one(&mut self, ids: [ConnectionId; 2], side: usize) {
        self.stacks[side].close(ids[side]);
        self.carry(side);
    }

    pub(crate) fn close(&mut self, ids: [ConnectionId; 2]) {
        self.close_one(ids, 0);
        self.close_one(ids, 1);
        self.carry(0);
    }

    /// Lets time pass, in steps of a millisecond.
    pub(crate) fn rest(&mut self, duration: Duration) {
        for _ in 0..duration.as_millis() {
            self.now += Duration::from_millis(1);
            [0, 1].into_iter().for_each(|from| self.carry(from));
        }
    }
}
