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
