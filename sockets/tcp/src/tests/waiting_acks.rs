//! An owner that sleeps through bare acknowledgements.

use std::net::Shutdown;

use super::peer::{Bench, MSS, Peer};
use super::{config, ms, secs};
use crate::Error;

#[test]
fn the_acknowledgement_of_a_reply_can_wait_but_only_for_a_timer_that_is_near() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 64);
    assert!(bench.tcp.can_acks_wait());
    bench.exchange(peer.ack(64));
    bench.wait(secs(10));
    assert!(!bench.tcp.can_acks_wait());
}

#[test]
fn none_waits_while_any_connection_depends_on_one() {
    type Need = fn(&mut Bench, &mut Peer);
    let needs: [(&str, Need); 6] = [
        ("a handshake", |bench, peer| {
            drop(bench.exchange(peer.syn()))
        }),
        ("unsent data", |bench, peer| {
            let id = bench.accept(peer);
            bench.send(id, 11 * MSS);
        }),
        ("a FIN", |bench, peer| {
            let id = bench.accept(peer);
            bench.tcp.shutdown(id, Shutdown::Write).unwrap();
        }),
        ("a peer without SACK", |bench, peer| {
            peer.offer.sack = false;
            let id = bench.accept(peer);
            bench.send(id, 64);
        }),
        ("a loss probe", |bench, peer| {
            let id = bench.accept(peer);
            bench.send(id, 2 * MSS);
            assert_eq!(bench.wait(ms(5)).len(), 1);
        }),
        ("a full buffer", |bench, peer| {
            let id = bench.accept(peer);
            bench.send(id, 9 * MSS);
            // Unread data makes memory scarce, and the buffer shrinks.
            bench.exchange(peer.data(0, &[0; 60_000]));
            assert_eq!(bench.tcp.write(id, b"x"), Err(Error::WouldBlock));
        }),
    ];
    for (name, need) in needs {
        let mut config = config();
        config.memory_limit = 96 << 10;
        let mut bench = Bench::with(config);
        let id = bench.accept(&mut Peer::new(1));
        bench.send(id, 64);
        let mut other = Peer::new(2);
        need(&mut bench, &mut other);
        bench.output();
        assert!(!bench.tcp.can_acks_wait(), "{name}");
        bench
            .tcp
            .abort_where(Error::TimedOut, |flow| *flow == other.flow);
        bench.output();
        assert!(bench.tcp.can_acks_wait(), "{name}");
    }
}

#[test]
fn the_wait_is_no_part_of_the_round_trip() {
    let rtt_after = |lag| {
        let (mut bench, peer, id) = Bench::connected();
        bench.send(id, 64);
        bench.now += ms(41);
        bench.tcp.set_ack_lag(lag);
        bench.exchange(peer.ack(64));
        bench.tcp.status(id).unwrap().rtt.unwrap()
    };
    // The handshake took 1 ms, and each sample counts for an eighth.
    assert_eq!([41, 32, 0].map(ms).map(rtt_after), [1, 2, 6].map(ms));
}
