//! A worker's turns, one at a time, on a wire that takes only what the test lets it.

mod trunks;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Mutex;

use usnet_channel::{MIN_PAGES, ServiceEnd};
use usnet_matcher::{Local, Registry, Rule};
use usnet_packet::{Checksum, Offload, ip, protocol, tcp, udp};

use super::*;
use crate::nic::absent::Silent;
use crate::nic::{Frame, Receiver, SendError, Transmitter};

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const SHARED: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const REMOTE: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 2), 9);

#[derive(Default)]
struct Line {
    room: usize,
    /// The source port of each frame sent.
    senders: Vec<u16>,
}

impl Transmitter for Arc<Mutex<Line>> {
    fn has_room(&mut self) -> bool {
        self.lock().unwrap().room > 0
    }

    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        let mut line = self.lock().unwrap();
        line.room -= 1;
        line.senders
            .push(u16::from_be_bytes([frame.head()[34], frame.head()[35]]));
        Ok(())
    }

    fn flush(&mut self) -> bool {
        false
    }
}

fn lone_card() -> Trunk {
    Trunk {
        link: LinkId::FIRST,
        vlans: Vec::new(),
        bond: None,
        cards: vec![(0, MAC)],
    }
}

struct Bench {
    registry: Registry,
    worker: Worker,
    line: Arc<Mutex<Line>>,
}

impl Bench {
    fn new() -> Self {
        Self::with(Box::new(Silent::new().unwrap()), &lone_card())
    }

    fn with(receiver: Box<dyn Receiver>, trunk: &Trunk) -> Self {
        let line = Arc::<Mutex<Line>>::default();
        let queues = QueuePair {
            receiver,
            transmitter: Box::new(Arc::clone(&line)),
        };
        let waker = Arc::new(mio::Waker::new(Poll::new().unwrap().registry(), ALARM).unwrap());
        let notifier = Notifier {
            notices: mpsc::channel().0,
            waker,
        };
        let mut registry = Registry::new(MAC, [1, 2, 3, 4]);
        registry.set_addresses(&["192.0.2.1/24".parse().unwrap()]);
        for _ in &trunk.vlans {
            registry.add_link(MAC);
        }
        let workers = Worker::for_queues(
            vec![vec![queues]],
            std::slice::from_ref(trunk),
            &registry.table(),
            &notifier,
            Instant::now(),
            true,
        );
        let (worker, _) = workers.unwrap().remove(0);
        Self {
            registry,
            worker,
            line,
        }
    }

    /// A service of `user` whose id is also its UDP port.
    fn service(&mut self, port: u16, user: u32) -> Service {
        let (id, (end, handover)) = (StackId(port), usnet_channel::pair(8 * MIN_PAGES).unwrap());
        let rule = Rule::listener(protocol::UDP, Local::Shared, Some(port));
        self.registry.add_stack(id, user).unwrap();
        self.registry.claim(id, rule).unwrap();
        self.worker.matcher().set_table(self.registry.table());
        self.worker
            .add_outlet(id, Some(user), Sink::Channel(end.outlet));
        self.worker
            .add_inlet(id, Some(user), Source::Channel(end.inlet))
            .unwrap();
        Service {
            port,
            end: ServiceEnd::open(handover).unwrap(),
        }
    }

    fn turn(&mut self, room: usize, now: Duration) {
        self.line.lock().unwrap().room = room;
        self.worker.turn(now);
    }

    fn sent_by(&self, service: &Service) -> usize {
        self.line
            .lock()
            .unwrap()
            .senders
            .iter()
            .filter(|&&port| port == service.port)
            .count()
    }

    fn lost(&self) -> u64 {
        self.worker.drops().iter().map(|(_, _, count)| count).sum()
    }
}

struct Service {
    port: u16,
    end: ServiceEnd,
}

impl Service {
    /// Queues up to `count` empty datagrams.
    fn send(&mut self, to: SocketAddrV4, count: usize) {
        self.send_payloads(to, &[], count);
    }

    /// Queues up to `count` datagrams.
    fn send_payloads(&mut self, to: SocketAddrV4, payload: &[u8], count: usize) {
        let ip = ip::Header::new(SHARED.into(), (*to.ip()).into(), protocol::UDP);
        let frame = ip.frame(
            MAC,
            [2; 6],
            &[&udp::header(self.port, to.port(), payload.len()), payload],
        );
        self.send_frames(&frame, count);
    }

    fn send_frames(&mut self, frame: &[u8], count: usize) {
        for _ in 0..count {
            if let Some(mut buffer) = self.end.allocate(frame.len()) {
                self.end
                    .pool()
                    .bytes_mut(&mut buffer)
                    .copy_from_slice(frame);
                self.end
                    .send(buffer, Offload::unsegmented(Checksum::Pending));
            }
        }
        self.end.flush();
    }
}

#[test]
fn a_flooding_service_gets_an_equal_share_of_a_full_wire() {
    for room in [1, 10, 100] {
        let mut bench = Bench::new();
        let mut services = [1, 2, 3].map(|port| bench.service(port, port.into()));
        for _ in 0..300 {
            services[0].send(REMOTE, 1000);
            services[1..]
                .iter_mut()
                .for_each(|service| service.send(REMOTE, 50));
            bench.turn(room, Duration::ZERO);
        }
        for service in &services {
            let share = bench.sent_by(service) as f64 / (300 * room) as f64;
            assert!(
                (0.32..0.35).contains(&share),
                "{share} with room for {room}"
            );
        }
        assert_eq!(bench.lost(), 0, "a full wire holds senders back");
    }
}

#[test]
fn large_and_multicast_datagrams_wait_for_a_full_wire() {
    let group = SocketAddrV4::new(Ipv4Addr::new(239, 1, 2, 3), 9);
    for (to, len, pieces) in [(REMOTE, 4000, 3), (group, 100, 1), (group, 4000, 3)] {
        let mut bench = Bench::new();
        let (mut service, mut other) = (bench.service(1, 1), bench.service(2, 2));
        // The line takes a later fragment's first two bytes for its port.
        service.send_payloads(to, &[0, 1].repeat(len / 2), 10);
        other.send(REMOTE, 100);
        bench.turn(0, Duration::ZERO);
        (0..20 * pieces).for_each(|_| bench.turn(1, Duration::ZERO));
        let sent = (bench.sent_by(&service), bench.sent_by(&other));
        assert_eq!((sent, bench.lost()), ((10 * pieces, 10 * pieces), 0));
    }
}

#[test]
fn a_full_service_holds_up_only_its_own_user_and_only_briefly() {
    for (user, waits) in [(1, true), (2, false)] {
        let mut bench = Bench::new();
        let (mut sender, _stopped) = (bench.service(1, user), bench.service(2, 1));
        for _ in 0..20 {
            sender.send(SocketAddrV4::new(SHARED, 2), FRAMES_PER_TURN);
            bench.turn(1, Duration::ZERO);
        }
        sender.send(REMOTE, 1);
        bench.turn(1, Duration::ZERO);
        assert_eq!(
            (bench.lost() == 0, bench.sent_by(&sender) == 0),
            (waits, waits)
        );

        (0..20).for_each(|_| bench.turn(1, Duration::from_millis(20)));
        assert_eq!(
            (bench.lost(), bench.sent_by(&sender)),
            (4 * FRAMES_PER_TURN as u64, 1)
        );
    }
}

#[test]
fn the_kernel_waits_for_a_full_shield_but_only_briefly() {
    let mut bench = Bench::new();
    let _stopped = [1, 2].map(|port| bench.service(port, SHIELD_USER));
    bench.registry.raise_shield(&[]);
    bench.registry.set_legs(&[[StackId(1), StackId(2)]]);
    bench.worker.matcher().set_table(bench.registry.table());
    let (end, handover) = usnet_channel::pair(8 * MIN_PAGES).unwrap();
    let source = Source::Channel(end.inlet);
    (bench.worker.add_inlet(StackId::KERNEL, None, source)).unwrap();
    let end = ServiceEnd::open(handover).unwrap();
    let mut kernel = Service { port: 3, end };

    let segment = tcp::stray_ack((MAC, (SHARED, 22).into()), ([2; 6], REMOTE.into()), 0);
    for _ in 0..20 {
        kernel.send_frames(&segment, FRAMES_PER_TURN);
        bench.turn(1, Duration::ZERO);
    }
    kernel.send(REMOTE, 1);
    bench.turn(1, Duration::ZERO);
    assert_eq!((bench.lost(), bench.sent_by(&kernel)), (0, 0));

    (0..20).for_each(|_| bench.turn(1, Duration::from_millis(20)));
    assert_eq!(
        (bench.lost(), bench.sent_by(&kernel)),
        (4 * FRAMES_PER_TURN as u64, 1)
    );
}

#[test]
fn what_a_departed_service_could_not_send_is_counted() {
    let mut bench = Bench::new();
    let mut service = bench.service(1, 1);
    service.send(REMOTE, 10);
    bench.turn(3, Duration::ZERO);
    bench.worker.remove_inlet(StackId(1));
    assert_eq!((bench.sent_by(&service), bench.lost()), (3, 7));
}

#[test]
fn only_a_bare_acknowledgement_leaves_a_service_asleep() {
    const TIMESTAMP: &[u8] = &[1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 2];
    const SACK: &[u8] = &[1, 1, 5, 10, 0, 0, 0, 1, 0, 0, 0, 2];
    const ECE: u8 = 0x40;
    let wakes = |flags, options: &[u8], data: &[u8]| {
        let mut bench = Bench::new();
        let mut service = bench.service(1, 1);
        let rule = Rule::listener(protocol::TCP, Local::Shared, Some(1));
        bench.registry.claim(StackId(1), rule).unwrap();
        bench.worker.matcher().set_table(bench.registry.table());
        let mut doorbell = Poll::new().unwrap();
        watch(&doorbell, &service.end, Token(0)).unwrap();
        assert!(service.end.arm_except_for_acks());

        let mut header = [0; 20];
        header[..4].copy_from_slice(&[0, 9, 0, 1]);
        header[12..14].copy_from_slice(&[u8::try_from(20 + options.len()).unwrap() * 4, flags]);
        let ip = ip::Header::new((*REMOTE.ip()).into(), SHARED.into(), protocol::TCP);
        let mut frame = ip.frame([2; 6], MAC, &[&header, options, data]);
        frame.resize(frame.len().max(60), 0);
        (bench.worker.forwarder).forward_from_wire(LinkId::FIRST, &[(&frame, Offload::NONE)]);
        bench.turn(0, Duration::ZERO);

        let mut events = mio::Events::with_capacity(1);
        doorbell.poll(&mut events, Some(Duration::ZERO)).unwrap();
        assert!(service.end.has_frames());
        !events.is_empty()
    };
    assert!(!wakes(tcp::ACK, &[], &[]) && !wakes(tcp::ACK, TIMESTAMP, &[]));
    assert!(wakes(tcp::ACK, &[], b"x") && wakes(tcp::ACK, SACK, &[]));
    for flag in [tcp::FIN, tcp::RST, ECE] {
        assert!(wakes(tcp::ACK | flag, &[], &[]), "{flag}");
    }
}
