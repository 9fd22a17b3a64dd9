//! Devices that stall, paths that fall silent, and windows that close.

use super::network::{Interruption, Outage, Scenario};
use super::peer::{Bench, MSS, Peer, controls};
use super::{ms, secs};
use crate::segment::Control;
use crate::{Blocked, ConnectionId, Error, IcmpError, State};

/// The outage begins at each stage of the connections' lives in turn.
#[test]
fn an_outage_of_twelve_seconds_resets_nothing() {
    for kind in [
        Interruption::Holds,
        Interruption::Drops,
        Interruption::Refuses,
    ] {
        for start in 0..12 {
            let scenario = Scenario {
                connections: 40,
                lengths: [20_000; 2],
                delay: ms(1),
                outage: Some(Outage {
                    kind,
                    during: ms(start)..ms(start) + secs(12),
                }),
                ..Scenario::default()
            };
            scenario.run();
        }
    }
}

#[test]
fn a_peer_that_believes_itself_connected_is_not_reset_for_a_lost_neighbour() {
    let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
    peer.stack_start = bench.exchange(peer.syn())[0].header.seq + 1;
    let blocked = Blocked::Unreachable(Error::HostUnreachable);
    bench.ring.obstacle = Some((peer.flow.remote.ip(), blocked));
    bench.wait(secs(12));
    bench.ring.obstacle = None;
    assert_eq!(
        controls(&bench.exchange(peer.data(0, b"hi"))),
        [Control::None]
    );
    let (id, _) = bench.tcp.accept(bench.listener).unwrap();
    assert_eq!(bench.tcp.take_error(id), None);
}

#[test]
fn what_the_link_held_back_is_tried_again_without_being_asked() {
    let (mut bench, peer, id) = Bench::connected();
    bench.wait(secs(1));
    bench.ring.obstacle = Some((peer.flow.remote.ip(), Blocked::Unresolved));
    bench.send(id, 10);
    bench
        .tcp
        .connect(bench.now, Peer::new(2).flow, Default::default(), ())
        .unwrap();
    bench.wait(secs(12));
    bench.ring.obstacle = None;
    let sent = controls(&bench.wait(secs(15)));
    assert!(sent.contains(&Control::Psh) && sent.contains(&Control::Syn));
}

#[test]
fn a_closed_window_is_probed_however_it_closed() {
    type Cause = fn(&mut Bench, Peer, ConnectionId);
    let causes: [Cause; 4] = [
        // Under data in flight.
        |bench, peer, id| {
            bench.send(id, 3 * MSS);
            bench.inject(peer.ack(MSS));
        },
        // Before only a FIN.
        |bench, peer, id| {
            bench.inject(peer.ack(0));
            bench.tcp.shutdown(id, std::net::Shutdown::Write).unwrap();
        },
        // While the link holds back an acknowledgement with SACK blocks.
        |bench, peer, id| {
            bench.inject(peer.data(10, b"early"));
            bench.inject(peer.data(15, b"too"));
            bench.ring.obstacle = Some((peer.flow.remote.ip(), Blocked::Unresolved));
            bench.send(id, 1);
        },
        // While the link is full.
        |bench, peer, id| {
            bench.inject(peer.ack(0));
            bench.ring.room = 0;
            bench.send(id, 1);
        },
    ];
    for cause in causes {
        let (mut bench, mut peer, id) = Bench::connected();
        peer.window = 0;
        cause(&mut bench, peer, id);
        bench.wait(secs(1));
        bench.ring.obstacle = None;
        bench.ring.room = usize::MAX;
        for _ in 0..5 {
            assert!(!bench.wait(secs(121)).is_empty());
        }
    }
}

#[test]
fn a_window_that_opens_after_an_hour_finds_the_connection_alive() {
    let (mut bench, mut peer, id) = Bench::connected();
    peer.window = 0;
    bench.inject(peer.ack(0));
    bench.send(id, 10);
    for _ in 0..60 {
        bench.wait(secs(60));
        bench.inject(peer.ack(0));
    }
    peer.window = 100;
    assert_eq!(peer.ranges(&bench.exchange(peer.ack(0))), [(0, 10)]);
    bench.wait(secs(1));
    assert_eq!(bench.tcp.state(id), State::Connected);
}

/// Plays a path that carries segments of up to `most` bytes, for so many round trips. Returns the
/// segment size at the end.
fn converse(bench: &mut Bench, peer: Peer, id: ConnectionId, most: usize, rounds: u32) -> u32 {
    let mut acked = bench
        .tcp
        .status(id)
        .unwrap()
        .snd_una
        .wrapping_sub(peer.stack_start.0);
    for _ in 0..rounds {
        let _ = bench.tcp.write(id, &[0; 3000]);
        for packet in bench.wait(ms(50)) {
            let size = if packet.segment_size == 0 {
                packet.data.len()
            } else {
                packet.segment_size.into()
            };
            if let [(start, end)] = peer.ranges(&[packet])[..]
                && start <= acked
                && size <= most
            {
                acked = acked.max(end);
            }
        }
        bench.inject(peer.ack(acked));
    }
    bench.tcp.status(id).unwrap().mss
}

#[test]
fn the_segment_size_recovers_with_the_path_and_no_further() {
    for (most, is_reported, recovered) in
        [(1460, false, 1460), (1300, false, 1240), (1360, true, 1360)]
    {
        let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
        peer.offer.mss = Some(1460);
        let id = bench.accept(&mut peer);
        let packets = bench.send(id, 5000);
        if is_reported {
            bench.complain(&packets[0], IcmpError::PacketTooBig { mtu: 1400 });
        }
        bench.wait(secs(5));
        assert_eq!(bench.tcp.status(id).unwrap().mss, 536);
        assert_eq!(converse(&mut bench, peer, id, most, 60), recovered);
        bench.wait(ms(1));
        assert_eq!(converse(&mut bench, peer, id, 1460, 13_000), 1460);
    }
}

#[test]
fn a_path_that_has_become_slower_is_measured_again() {
    for clock in [None, Some(1)] {
        let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
        peer.clock = clock;
        let id = bench.accept(&mut peer);
        let copies: Vec<_> = (1..=30)
            .map(|round| {
                let reply = bench.send(id, 100).remove(0);
                let copies = bench.wait(ms(300)).len();
                peer.echo = reply.header.timestamps.map_or(0, |option| option.value);
                bench.inject(peer.ack(100 * round));
                copies
            })
            .collect();
        assert!(copies[0] > 0 && copies[20..] == [0; 10], "{copies:?}");
    }
}

#[test]
fn on_a_long_path_neither_a_lost_head_nor_a_lost_tail_needs_a_timeout() {
    for round_trip in [ms(150), ms(300)] {
        for loses_head in [false, true] {
            let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
            let id = bench.connect(&mut peer);
            bench.now += round_trip;
            bench.exchange(peer.syn_ack());
            // Until the timeout has no margin for variance left.
            for acked in 1..=20 {
                bench.send(id, 1);
                bench.now += round_trip;
                bench.exchange(peer.ack(acked));
            }
            bench.send(id, 5000);
            bench.wait(round_trip);
            let mut repairs = match loses_head {
                true => bench.exchange(peer.sack(20, &[(1020, 5020)])),
                false => bench.exchange(peer.ack(3020)),
            };
            while repairs.is_empty() {
                repairs = bench.wait(ms(1));
            }
            bench.wait(round_trip);
            assert_eq!(bench.tcp.counters().timeouts, 0);
        }
    }
}
