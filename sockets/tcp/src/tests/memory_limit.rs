//! What a stack does once its queues have reached the memory limit.

use super::peer::{Bench, Peer};
use super::{config, ms, secs};
use crate::{ConnectionId, State};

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
    let mut bench = with_limit(640 << 10);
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
fn far_past_the_limit_only_an_exit_spares_new_orphans() {
    for exits in [false, true] {
        let mut bench = with_limit(64 << 10);
        let id = stalled(&mut bench, 1);
        match exits {
            true => bench.tcp.close_all(),
            false => bench.tcp.close(id),
        }
        assert_eq!(orphans_reset_after(&mut bench, 2), u64::from(!exits));
    }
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
        let (data, mut window) = (vec![0; 60_000], 0);
        for round in 0..10 {
            bench.inject(peer.data(round * 60_000, &data));
            assert_eq!(bench.read(id).unwrap().len(), data.len());
            window = bench.output().last().unwrap().header.window;
            bench.now += ms(1) / 2;
        }
        assert_eq!(bench.tcp.counters().memory_pressure > 0, limit == 0);
        window
    };
    assert!(window(usize::MAX) > window(0));
}
