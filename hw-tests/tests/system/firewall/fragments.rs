//! The switch puts fragments together, so the kernel never sees one.

use super::craft::{SYN, fragment, fragments, is_fragment, tcp};
use super::*;

#[track_caller]
fn assert_no_fragment(usnet0: &Wire) {
    let frames = usnet0.drain();
    assert!(frames.iter().any(|frame| frame.len() > 4000));
    assert!(!frames.iter().any(|frame| is_fragment(frame)));
}

fn fragments_arrive_whole_in_any_order(workers: usize) {
    let net = Network::model()
        .args(&format!("--workers {workers}"))
        .start();
    let (cable, usnet0) = (net.cable(), net.usnet0());
    let mut random = fastrand::Rng::with_seed(1);
    for family in [V4, V6] {
        let (kernel, service) = (
            UdpFlow::open(&net, family),
            service_udp(family.server(7000)),
        );
        for id in 0..6 {
            let payload = pattern(id.into(), 4000);
            let for_service = packet::udp(family.client(9), family.server(7000), &payload);
            let mut pieces = fragments(&kernel.reply(&payload), id, 1200);
            pieces.extend(fragments(&for_service, 100 + id, 200));
            match id {
                0 => {}
                1 => pieces.reverse(),
                _ => random.shuffle(&mut pieces),
            }
            pieces
                .iter()
                .for_each(|piece| cable.send(&net.frame(piece)));
            assert!(kernel.receive() == payload);
            assert!(datagram(|bytes| service.recv(bytes)) == payload);
        }
    }
    assert_no_fragment(&usnet0);
}

#[test]
fn fragments_arrive_whole_in_any_order_on_one_queue() {
    isolated(|| fragments_arrive_whole_in_any_order(1));
}

#[test]
fn fragments_arrive_whole_in_any_order_on_four_queues() {
    isolated(|| fragments_arrive_whole_in_any_order(4));
}

#[test]
fn the_longest_datagram_crosses_both_ways() {
    isolated(|| {
        let net = Network::start();
        let usnet0 = net.usnet0();
        for family in [V4, V6] {
            let payload = pattern(1, family.pick(65_507, 65_527));
            let kernel = UdpFlow::open(&net, family);
            kernel.peer.send_to(&payload, kernel.here).unwrap();
            assert!(kernel.receive() == payload);
            kernel.socket.send(&payload).unwrap();
            assert!(datagram(|bytes| kernel.peer.recv(bytes)) == payload);

            let service = service_udp(family.server(7000));
            kernel.peer.send_to(&payload, family.server(7000)).unwrap();
            assert!(datagram(|bytes| service.recv(bytes)) == payload);
            service.send_to(&payload, kernel.there).unwrap();
            assert!(datagram(|bytes| kernel.peer.recv(bytes)) == payload);
        }
        assert_no_fragment(&usnet0);
    });
}

#[test]
fn an_overlap_drops_the_datagram_and_a_duplicate_does_not() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let flow = UdpFlow::open(&net, family);
            let whole = flow.reply(&[7; 88]);
            let overlapping = [
                [0..32, 24..64, 32..96],
                [32..96, 40..48, 0..32],
                [16..32, 0..64, 64..96],
                [0..32, 0..40, 32..96],
            ];
            for (id, ranges) in (0..).zip(overlapping) {
                let frames = ranges.map(|range| net.frame(&fragment(&whole, id, range)));
                probe.drops_frames("fragment_overlap", &frames);
            }
            for range in [0..32, 0..32, 32..96] {
                probe.send(&fragment(&whole, 99, range));
            }
            assert_eq!(flow.receive(), [7; 88]);
        }
    });
}

#[test]
fn a_datagram_in_pieces_meets_the_same_checks_as_a_whole_one() {
    isolated(|| {
        let net = Network::model().args("--kernel-port tcp:22").start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let flow = UdpFlow::open(&net, family);
            let syn = |port, options| tcp(family.client(9), family.server(port), SYN, options, b"");
            let mut corrupt = flow.reply(&[7; 40]);
            *corrupt.last_mut().unwrap() ^= 1;
            let cases = [
                ("closed_port", syn(23, &[])),
                ("bad_tcp_options", syn(22, &[2, 0, 0, 0])),
                ("bad_checksum", corrupt),
            ];
            for (id, (reason, whole)) in (0..).zip(cases) {
                let pieces = fragments(&whole, id, 8);
                let frames: Vec<_> = pieces.iter().map(|piece| net.frame(piece)).collect();
                probe.drops_frames(reason, &frames);
            }
        }
    });
}

#[test]
fn a_flood_of_orphans_stays_within_its_memory() {
    isolated(|| {
        let net = Network::tap().start();
        let probe = Probe::new(&net);
        let flows = [V4, V6].map(|family| UdpFlow::open(&net, family));
        let wholes = flows.each_ref().map(|flow| flow.reply(&[7; 4000]));
        probe.outcome();
        for id in 0..4000 {
            for whole in &wholes {
                probe.send(&fragment(whole, id, 1400..2800));
            }
            if id % 100 == 99 {
                packet::assert_only_link_upkeep(&probe.outcome().kernel);
            }
        }
        let status = net.status();
        assert!((1..=4 << 20).contains(&status["fragment_bytes"].as_u64().unwrap()));
        assert!(status["drops"]["incomplete_datagram"].as_u64().unwrap() > 5000);
        for (flow, whole) in flows.iter().zip(wholes) {
            let pieces = fragments(&whole, 9999, 1400);
            pieces.iter().for_each(|piece| probe.send(piece));
            assert!(flow.receive() == [7; 4000]);
        }
    });
}
