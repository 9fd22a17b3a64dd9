//! A scripted peer: a test says each segment that it sends, and looks at each answer.

use std::time::Duration;

use super::{Ring, Wired, config, flow, ms, reverse};
use crate::segment::{Control, Header, Offer, TimestampsOption};
use crate::seq::{Seq, Span, count};
use crate::{Config, ConnectionId, Error, Event, Flow, IcmpError, ListenerId, Options, Tcp};

pub(super) const MSS: u32 = 1000;
/// Close to the wrap, so that tests cross it.
const PEER_INITIAL: Seq = Seq(u32::MAX - 500);

/// The stack under test, listening on port 80.
pub(super) struct Bench {
    pub(super) tcp: Tcp<()>,
    pub(super) listener: ListenerId,
    pub(super) ring: Ring,
    pub(super) now: Duration,
}

/// What the peer knows of one connection. Offsets count from the first byte of data.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    /// As the stack sees it.
    pub(super) flow: Flow,
    pub(super) offer: Offer,
    pub(super) window: u16,
    /// The sequence number of the peer's first byte, and of the stack's.
    pub(super) start: Seq,
    pub(super) stack_start: Seq,
    /// Its timestamp, if it sends them, and the one of the stack's that it echoes.
    pub(super) clock: Option<u32>,
    pub(super) echo: u32,
}

impl Peer {
    pub(super) fn new(port: u16) -> Self {
        let mut flow = flow("192.0.2.1:80", "192.0.2.2:0");
        flow.remote.set_port(port);
        Self {
            flow,
            offer: Offer {
                mss: MSS.try_into().ok(),
                window_shift: Some(7),
                sack: true,
            },
            window: u16::MAX,
            start: PEER_INITIAL + 1,
            stack_start: Seq(0),
            clock: None,
            echo: 0,
        }
    }

    pub(super) fn segment(&self, control: Control, offset: u32, acked: u32, data: &[u8]) -> Wired {
        let (seq, ack) = (self.start + offset, self.stack_start + acked);
        let mut header = Header::new(control, seq, Some(ack), self.window);
        let echo = self.echo;
        header.timestamps = self.clock.map(|value| TimestampsOption { value, echo });
        Wired {
            flow: reverse(self.flow),
            ip: Options::default().ip_fields(),
            header,
            data: data.to_vec(),
            segment_size: 0,
        }
    }

    pub(super) fn syn(&self) -> Wired {
        let mut syn = self.syn_ack();
        syn.header.ack = None;
        syn
    }

    pub(super) fn syn_ack(&self) -> Wired {
        let mut syn = self.segment(Control::Syn, u32::MAX, 0, &[]);
        syn.header.offer = self.offer;
        syn
    }

    pub(super) fn ack(&self, acked: u32) -> Wired {
        self.segment(Control::None, 0, acked, &[])
    }

    pub(super) fn sack(&self, acked: u32, blocks: &[(u32, u32)]) -> Wired {
        let mut ack = self.ack(acked);
        for (slot, &(start, end)) in ack.header.sacks.iter_mut().zip(blocks) {
            *slot = Some(Span::new(self.stack_start + start, end - start));
        }
        ack
    }

    pub(super) fn data(&self, offset: u32, data: &[u8]) -> Wired {
        self.segment(Control::Psh, offset, 0, data)
    }

    pub(super) fn fin(&self, offset: u32, acked: u32) -> Wired {
        self.segment(Control::Fin, offset, acked, &[])
    }

    pub(super) fn reset(&self, offset: u32) -> Wired {
        self.segment(Control::Rst, offset, 0, &[])
    }

    /// Where the data of the stack's packets starts and ends.
    pub(super) fn ranges(&self, packets: &[Wired]) -> Vec<(u32, u32)> {
        let with_data = packets.iter().filter(|packet| !packet.data.is_empty());
        let range = |packet: &Wired| {
            let start = packet.header.seq.since(self.stack_start);
            (start, start + count(packet.data.len()))
        };
        with_data.map(range).collect()
    }

    /// How much the last of the stack's packets acknowledges.
    pub(super) fn acked(&self, packets: &[Wired]) -> Option<u32> {
        Some(packets.last()?.header.ack?.since(self.start))
    }
}

pub(super) fn controls(packets: &[Wired]) -> Vec<Control> {
    packets.iter().map(|packet| packet.header.control).collect()
}

impl Bench {
    pub(super) fn new() -> Self {
        Self::with(config())
    }

    pub(super) fn with(config: Config) -> Self {
        let mut tcp = Tcp::new(config);
        let address = "[::]:80".parse().unwrap();
        let listener = tcp.listen(address, false, 16, Options::default()).unwrap();
        Self {
            tcp,
            listener,
            ring: Ring::new(usize::MAX),
            now: ms(1000),
        }
    }

    /// A stack with one connection, from port 1.
    pub(super) fn connected() -> (Self, Peer, ConnectionId) {
        let (mut bench, mut peer) = (Self::new(), Peer::new(1));
        let id = bench.accept(&mut peer);
        (bench, peer, id)
    }

    /// Runs a handshake with a round trip of 1 ms.
    pub(super) fn handshake(&mut self, peer: &mut Peer) {
        let answer = self.exchange(peer.syn())[0].header;
        peer.stack_start = answer.seq + 1;
        peer.echo = answer.timestamps.map_or(0, |option| option.value);
        self.now += ms(1);
        self.inject(peer.ack(0));
    }

    pub(super) fn accept(&mut self, peer: &mut Peer) -> ConnectionId {
        self.handshake(peer);
        self.events();
        self.tcp.accept(self.listener).unwrap().0
    }

    /// Sends a SYN to the peer.
    pub(super) fn connect(&mut self, peer: &mut Peer) -> ConnectionId {
        let id = (self.tcp).connect(self.now, peer.flow, Options::default(), ());
        let packets = self.output();
        assert_eq!(controls(&packets), [Control::Syn]);
        peer.stack_start = packets[0].header.seq + 1;
        id.unwrap()
    }

    pub(super) fn set(&mut self, id: ConnectionId, change: impl FnOnce(&mut Options)) {
        let mut options = self.tcp.options(id).unwrap();
        change(&mut options);
        self.tcp.set_options(id, options);
    }

    pub(super) fn inject(&mut self, packet: Wired) {
        packet.deliver(self.now, &mut self.tcp);
    }

    pub(super) fn complain(&mut self, packet: &Wired, error: IcmpError) {
        packet.bounce(self.now, &mut self.tcp, error);
    }

    pub(super) fn output(&mut self) -> Vec<Wired> {
        self.tcp.transmit(self.now, &mut self.ring);
        std::mem::take(&mut self.ring.packets)
    }

    pub(super) fn exchange(&mut self, packet: Wired) -> Vec<Wired> {
        self.inject(packet);
        self.output()
    }

    /// Writes so many bytes, and returns what leaves at once.
    pub(super) fn send(&mut self, id: ConnectionId, len: u32) -> Vec<Wired> {
        let data = vec![0; len as usize];
        assert_eq!(self.tcp.write(id, &data), Ok(data.len()));
        self.output()
    }

    /// Sleeps as an owner does, waking only at deadlines, and returns what was sent meanwhile.
    pub(super) fn wait(&mut self, duration: Duration) -> Vec<Wired> {
        let (end, mut packets) = (self.now + duration, self.output());
        while let Some(deadline) = self.tcp.deadline().filter(|&deadline| deadline <= end) {
            self.now = self.now.max(deadline);
            packets.extend(self.output());
        }
        self.now = end;
        packets
    }

    pub(super) fn read(&mut self, id: ConnectionId) -> Result<Vec<u8>, Error> {
        let mut buffer = vec![0; 1 << 18];
        let len = self.tcp.read(id, &mut buffer)?;
        buffer.truncate(len);
        Ok(buffer)
    }

    pub(super) fn events(&mut self) -> Vec<Event<()>> {
        std::iter::from_fn(|| self.tcp.next_event()).collect()
    }

    pub(super) fn was_released(&mut self) -> bool {
        (self.events().iter()).any(|event| matches!(event, Event::Released { .. }))
    }
}
