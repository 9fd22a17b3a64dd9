//! The engine on a virtual clock.

use usnet_channel::{Network, SwitchEnd};
use usnet_packet::ethernet;
use usnet_tcp::{ConnectionId, Error, Flow, Options};

use super::*;
use crate::ip::Outgoing;

const STEP: Duration = Duration::from_millis(50);

/// What the cable between two hosts loses.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Loss {
    Nothing,
    Arp,
    Everything,
}

/// Two hosts with a connection between them.
struct Pair {
    hosts: [(Engine, SwitchEnd); 2],
    connection: [ConnectionId; 2],
}

fn host(number: u8) -> (Engine, SwitchEnd) {
    let (switch, handover) = usnet_channel::pair(usnet_channel::MIN_PAGES).unwrap();
    let mut engine = Engine::new(&Settings::default()).unwrap();
    engine.plug(ServiceEnd::open(handover).unwrap(), None);
    engine.ip.has_no_switch = true;
    let mut network = Network::default();
    network.mac = [2, 0, 0, 0, 0, number];
    network.mtu = 1500;
    network.link_up = true;
    let address = format!("192.0.2.{number}/24").parse().unwrap();
    engine.set_routes(Routes::new(&network, Some(&[address]), &[]));
    (engine, switch)
}

fn datagram(from: std::net::SocketAddr, to: std::net::SocketAddr) -> Outgoing {
    Outgoing {
        from,
        to,
        query: Ip::default().query(protocol::UDP, from, to, 0),
        ttl: Some(1),
        traffic_class: 0,
        dont_fragment: false,
    }
}

fn step(hosts: &mut [(Engine, SwitchEnd); 2], loss: Loss) {
    for _ in 0..2 {
        take_turn(hosts, STEP, loss);
    }
}

/// After a `pause`, the first host receives and sends. Then it becomes the second.
fn take_turn(hosts: &mut [(Engine, SwitchEnd); 2], pause: Duration, loss: Loss) {
    let [(engine, near), (_, far)] = hosts;
    engine.set_time(engine.now() + pause);
    engine.receive();
    engine.transmit();
    while let Some(sent) = near.inlet.peek().unwrap() {
        let (mut frame, offload) = (vec![0; sent.len()], sent.offload());
        sent.copy_to(0, &mut frame);
        near.inlet.finish().unwrap();
        let is_arp = ethernet::Header::parse(&frame).unwrap().ether_type == ethernet::ARP;
        if loss == Loss::Nothing || (loss == Loss::Arp && !is_arp) {
            far.outlet.deliver(&frame, offload).unwrap();
        }
    }
    near.inlet.flush();
    far.outlet.flush();
    hosts.swap(0, 1);
}

impl Pair {
    fn new() -> Self {
        Self::with_delay(STEP)
    }

    fn with_delay(delay: Duration) -> Self {
        let mut hosts = [host(1), host(2)];
        let [local, remote] = ["192.0.2.1:7", "192.0.2.2:7"].map(|end| end.parse().unwrap());
        let listener = (hosts[1].0.tcp).listen(remote, false, 1, Options::default());
        let (flow, context) = (Flow { local, remote }, Connection::default());
        let near = (hosts[0].0.tcp).connect(Duration::ZERO, flow, Options::default(), context);
        (0..20).for_each(|_| take_turn(&mut hosts, delay, Loss::Nothing));
        let (far, _) = hosts[1].0.tcp.accept(listener.unwrap()).unwrap();
        let connection = [near.unwrap(), far];
        Self { hosts, connection }
    }

    /// The first host has given up on the second, with nothing in flight.
    fn with_silent_neighbour() -> Self {
        let mut pair = Self::new();
        assert!(pair.read_within(0, 60.0, Loss::Nothing).is_err());
        let datagram = &datagram(
            "192.0.2.1:9".parse().unwrap(),
            "192.0.2.2:9".parse().unwrap(),
        );
        (pair.hosts[0]
            .0
            .ip
            .send_udp(datagram, &mut Path::default(), b"x"))
        .unwrap();
        assert!(pair.read_within(0, 10.0, Loss::Everything).is_err());
        pair
    }

    fn write(&mut self, host: usize) {
        assert_eq!(
            self.hosts[host].0.tcp.write(self.connection[host], b"x"),
            Ok(1)
        );
    }

    /// Runs until a read of `host` does not block, or for `seconds`.
    fn read_within(&mut self, host: usize, seconds: f64, loss: Loss) -> Result<usize, Error> {
        let deadline = self.hosts[host].0.now() + Duration::from_secs_f64(seconds);
        loop {
            step(&mut self.hosts, loss);
            let engine = &mut self.hosts[host].0;
            match engine.tcp.read(self.connection[host], &mut [0]) {
                Err(Error::WouldBlock) if engine.now() < deadline => {}
                result => return result,
            }
        }
    }
}

#[test]
fn a_neighbour_that_carries_a_conversation_need_not_answer_arp() {
    let mut pair = Pair::new();
    while pair.hosts[0].0.now() < Duration::from_secs(120) {
        for speaker in [0, 1] {
            pair.write(speaker);
            assert_eq!(pair.read_within(1 - speaker, 0.5, Loss::Arp), Ok(1));
        }
    }
}

#[test]
fn a_connection_resumes_with_its_neighbour_and_remembers_nothing() {
    for outage in [1.0, 4.0, 7.0, 20.0, 45.0, 200.0] {
        let mut pair = Pair::with_silent_neighbour();
        pair.write(0);
        assert_eq!(
            pair.read_within(1, outage, Loss::Everything),
            Err(Error::WouldBlock)
        );
        assert_eq!(pair.hosts[0].0.tcp.take_error(pair.connection[0]), None);
        assert_eq!(
            pair.read_within(1, 1.5, Loss::Nothing),
            Ok(1),
            "after {outage} s"
        );
    }
}

#[test]
fn a_connection_whose_neighbour_is_gone_for_good_times_out() {
    let mut pair = Pair::with_silent_neighbour();
    pair.write(0);
    assert_eq!(
        pair.read_within(0, 1200.0, Loss::Everything),
        Err(Error::TimedOut)
    );
    assert_eq!(pair.hosts[0].0.tcp.counters().undelivered, 1);
}

#[test]
fn room_for_a_refused_datagram_is_activity() {
    let (mut switch, handover) = usnet_channel::pair(usnet_channel::MIN_PAGES).unwrap();
    let (mut engine, mut routes) = (
        Engine::new(&Settings::default()).unwrap(),
        Routes::default(),
    );
    engine.plug(ServiceEnd::open(handover).unwrap(), None);
    routes.links[0].mtu = 1500;
    engine.set_routes(routes);
    let datagram = &datagram(
        "192.0.2.1:7".parse().unwrap(),
        "224.0.0.1:7".parse().unwrap(),
    );
    let mut send = || engine.ip.send_udp(datagram, &mut Path::default(), b"x");
    assert!((0..1000).any(|_| send().is_err()));
    let before = engine.activity();
    engine.transmit();
    assert_eq!(engine.activity(), before);

    assert!(switch.inlet.peek().unwrap().is_some());
    switch.inlet.finish().unwrap();
    switch.inlet.flush();
    engine.transmit();
    assert_ne!(engine.activity(), before);
}

#[test]
fn a_datagram_gets_its_turn_on_a_channel_that_tcp_keeps_full() {
    let (mut engine, mut switch) = host(1);
    // The SYNs are for the host itself, which needs no neighbour.
    let remote: std::net::SocketAddr = "192.0.2.1:7".parse().unwrap();
    for port in 1000..2000 {
        let local = (remote.ip(), port).into();
        let (options, context) = Default::default();
        (engine
            .tcp
            .connect(Duration::ZERO, Flow { local, remote }, options, context))
        .unwrap();
    }
    engine.transmit();
    assert!(engine.tcp.wants_transmit() && engine.ip.has_room_for_datagram());
    let datagram = &datagram(remote, remote);
    (engine.ip.send_udp(datagram, &mut Path::default(), b"x")).unwrap();
    let mut take_all = || {
        let mut protocols = Vec::new();
        while let Some(sent) = switch.inlet.peek().unwrap() {
            let mut frame = vec![0; sent.len()];
            sent.copy_to(0, &mut frame);
            switch.inlet.finish().unwrap();
            protocols.extend(ParsedFrame::parse(&frame).map(|it| it.layout().protocol()));
        }
        switch.inlet.flush();
        protocols
    };
    assert!(!take_all().contains(&protocol::UDP));
    engine.transmit();
    assert_eq!(take_all()[..2], [protocol::UDP, protocol::TCP]);
}

#[test]
fn an_acknowledgement_that_was_slept_through_is_neither_lost_nor_late() {
    let mut pair = Pair::with_delay(Duration::from_micros(100));
    pair.write(0);
    take_turn(&mut pair.hosts, Duration::ZERO, Loss::Nothing);
    let sleeper = &mut pair.hosts[1].0;
    assert!(sleeper.can_acks_wait() && sleeper.arm());
    // More than one turn takes comes before it.
    for _ in 0..=RECEIVE_BYTES / 4096 {
        (pair.hosts[1].1.outlet.deliver(&[0; 4096], Offload::NONE)).unwrap();
    }
    take_turn(&mut pair.hosts, Duration::ZERO, Loss::Nothing);

    let (sleeper, id) = (&mut pair.hosts[0].0, pair.connection[0]);
    let before = sleeper.tcp.status(id).unwrap();
    sleeper.set_time(sleeper.now() + Duration::from_millis(60));
    sleeper.transmit();
    let after = sleeper.tcp.status(id).unwrap();
    assert_eq!((before.unacknowledged, after.unacknowledged), (1, 0));
    assert_eq!((after.retransmissions, after.rtt), (0, before.rtt));
}

#[test]
fn an_acknowledgement_that_was_slept_through_wakes_no_loop() {
    for sleeps in [false, true] {
        let mut pair = Pair::with_delay(Duration::from_micros(100));
        pair.write(0);
        take_turn(&mut pair.hosts, Duration::ZERO, Loss::Nothing);
        assert!(!sleeps || pair.hosts[1].0.arm());
        take_turn(&mut pair.hosts, Duration::ZERO, Loss::Nothing);
        let engine = &mut pair.hosts[0].0;
        let before = engine.activity();
        assert!(engine.receive());
        assert_eq!(engine.activity() == before, sleeps);
    }
}
