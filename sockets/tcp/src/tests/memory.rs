//! What queues cost, and what a stack does near its memory limit.

use super::network::Scenario;
use super::peer::{Bench, Peer, controls};
use super::{config, ms, secs};
use crate::segment::Control;
use crate::{ConnectionId, Error, State};

fn with_limit(limit: usize) -> Bench {
    let mut config = config();
    config.memory_limit = limit;
    Bench::with(config)
}

/// A connection that holds four chunks, for a peer that acknowledges nothing.
fn stalled(bench: &mut Bench, port: u16) -> ConnectionId {
    let id = bench.accept(&mut Peer::new(port));
    bench.send(id, 200_000);
    id
}

fn orphans_reset_after(bench: &mut Bench, seconds: u64) -> u64 {
    bench.wait(secs(seconds));
    bench.output();
    bench.tcp.counters().orphans_reset
}

#[test]
fn the_oldest_orphans_are_reset_until_there_is_room() {
    let mut bench = with_limit(768 << 10);
    let [held, newer, older] = [1, 2, 3].map(|port| stalled(&mut bench, port));
    bench.tcp.close(older);
    bench.wait(secs(1));
    bench.tcp.close(newer);
    assert_eq!(orphans_reset_after(&mut bench, 25), 0);
    assert_eq!(orphans_reset_after(&mut bench, 25), 1);
    assert_eq!(
        [held, newer, older].map(|id| bench.tcp.state(id)),
        [State::Connected, State::Connected, State::Closed]
    );
}

#[test]
fn an_exit_spares_orphans() {
    for exits in [false, true] {
        let mut bench = with_limit(200 << 10);
        let id = stalled(&mut bench, 1);
        match exits {
            true => bench.tcp.close_all(),
            false => bench.tcp.close(id),
        }
        assert_eq!(orphans_reset_after(&mut bench, 40), u64::from(!exits));
    }
}

#[test]
fn memory_follows_the_bytes_queued_after_a_loss() {
    let (mut bench, peer, id) = Bench::connected();
    let page = rustix::param::page_size();
    bench.inject(peer.data(1000, &[0; 1000]));
    assert_eq!(bench.tcp.memory_used(), page);
    bench.inject(peer.data(0, &[0; 1000]));
    // A reader that never quite catches up.
    for round in 0..1000 {
        bench.exchange(peer.data(2000 + round * 10_000, &[0; 10_000]));
        assert_eq!(bench.tcp.read(id, &mut [0; 10_000]), Ok(10_000));
        assert!(bench.tcp.memory_used() <= 128 << 10);
    }
    bench.read(id).unwrap();
    bench.wait(secs(2));
    assert_eq!(bench.tcp.memory_used(), 0);
}

#[test]
fn the_limit_bounds_data_in_order_out_of_order_and_written() {
    const LIMIT: usize = 1 << 20;
    for gap in [None, Some(0), Some(1000)] {
        let (mut bench, mut held) = (with_limit(LIMIT), 0);
        for port in 1..=100 {
            let mut peer = Peer::new(port);
            let id = bench.accept(&mut peer);
            held += match gap {
                None => bench.tcp.write(id, &[0; 60_000]).unwrap(),
                Some(gap) => {
                    let header = bench.exchange(peer.data(gap, &[0; 60_000]))[0].header;
                    let in_order = header.ack.unwrap().since(peer.start);
                    (in_order + header.sacks[0].map_or(0, |block| block.len())) as usize
                }
            };
            bench.output();
        }
        assert!(held > LIMIT / 2 && held <= LIMIT + 100 * 4096, "{held}");
        assert!(bench.tcp.memory_used() <= LIMIT);
    }
}

#[test]
fn transfers_finish_with_little_memory_or_none() {
    for memory_limit in [0, 100_000, 1 << 20] {
        let mut scenario = Scenario {
            connections: 20,
            lengths: [200_000; 2],
            loss: 0.01,
            stall: 0.02,
            ..Scenario::default()
        };
        scenario.config.memory_limit = memory_limit;
        scenario.run();
    }
}

#[test]
fn data_behind_a_hole_that_nobody_fills_makes_way() {
    let (mut bench, mut peer) = (with_limit(64 << 10), Peer::new(1));
    let id = bench.accept(&mut peer);
    bench.exchange(peer.data(60_000, b"x"));
    bench.wait(secs(6));
    bench.output();
    assert_eq!(bench.tcp.counters().reassemblies_dropped, 1);
    assert_eq!(
        peer.acked(&bench.exchange(peer.data(0, &[0; 60_000]))),
        Some(60_000)
    );
    assert_eq!(bench.read(id).unwrap().len(), 60_000);
}

/// An idle connection holds nothing else, so each byte here is paid 100,000 times by a big server.
#[test]
fn a_connection_is_small() {
    let size = size_of::<crate::connection::Connection>();
    assert!(size <= 792, "{size}");
}

#[test]
fn scattered_sacks_cannot_inflate_the_scoreboard() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 4000);
    bench.now += ms(1);
    for start in (1..4000).step_by(2) {
        bench.inject(peer.sack(0, &[(start, start + 1)]));
    }
    // Each hole that it remembers is sent again by itself.
    let holes = peer.ranges(&bench.wait(ms(1))).len();
    assert!((1..=32).contains(&holes), "{holes}");
}

#[test]
fn a_fin_beyond_a_window_that_was_taken_back_does_not_keep_it_closed() {
    let (mut bench, mut peer) = (with_limit(64 << 10), Peer::new(1));
    peer.offer.sack = false;
    let id = bench.accept(&mut peer);
    let other = bench.accept(&mut Peer::new(2));
    bench.send(other, 64 << 10);
    bench.inject(peer.data(0, &[0; 5000]));
    (bench.tcp).abort_where(Error::ConnectionAborted, |flow| flow.remote.port() == 2);
    bench.inject(peer.fin(5000, 0));
    bench.read(id).unwrap();
    assert!(bench.output().last().unwrap().header.window > 0);
}

#[test]
fn closing_needs_no_memory() {
    let (mut bench, mut peer) = (with_limit(0), Peer::new(1));
    let id = bench.accept(&mut peer);
    assert_eq!(bench.tcp.write(id, &[0; 9000]), Ok(4096));
    assert_eq!(bench.tcp.write(id, &[0]), Err(Error::WouldBlock));
    bench.tcp.close(id);
    assert_eq!(controls(&bench.output()), [Control::Fin]);
    assert_eq!(peer.acked(&bench.exchange(peer.fin(0, 4097))), Some(1));
    assert!(bench.was_released());
}

#[test]
fn the_send_buffer_grows_only_below_the_limit() {
    let grows = |limit| {
        let (mut bench, mut peer) = (with_limit(limit), Peer::new(1));
        let id = bench.accept(&mut peer);
        let (data, mut written, mut acked) = (vec![0; 1 << 20], 0, 0);
        (0..40).any(|_| {
            written += bench.tcp.write(id, &data).unwrap();
            let queued = written - acked as usize;
            acked = peer.ranges(&bench.output()).last().unwrap().1;
            bench.now += ms(1);
            bench.inject(peer.ack(acked));
            queued > 256 << 10
        })
    };
    assert!(grows(usize::MAX) && !grows(0));
}

#[test]
fn the_window_grows_only_below_the_limit() {
    let window = |limit| {
        let (mut bench, mut peer) = (with_limit(limit), Peer::new(1));
        let id = bench.accept(&mut peer);
        let (data, mut read) = (vec![0; 60_000], 0);
        for _ in 0..10 {
            bench.inject(peer.data(read, &data));
            read += crate::seq::count(bench.read(id).unwrap().len());
            bench.output();
            bench.now += ms(1) / 2;
        }
        assert_eq!(bench.tcp.counters().memory_pressure > 0, limit == 0);
        bench.tcp.status(id).unwrap().receive_buffer
    };
    assert!(window(usize::MAX) > 128 << 10);
    assert_eq!(window(0), 4096);
}
