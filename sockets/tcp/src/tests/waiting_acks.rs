//! An owner that sleeps through bare acknowledgements.

use std::net::Shutdown;

use super::peer::{Bench, MSS, Peer};
use super::{config, ms, secs};
use crate::{Error, IcmpError};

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
    let needs: [(&str, Need); 7] = [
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
        ("a path that has narrowed", |bench, peer| {
            let id = bench.accept(peer);
            let packets = bench.send(id, 10 * MSS);
            peer.window = 16;
            bench.exchange(peer.ack(0));
            bench.complain(&packets[0], IcmpError::PacketTooBig { mtu: 700 });
        }),
        ("a full buffer", |bench, peer| {
            let id = bench.accept(peer);
            bench.set(id, |options| options.send_buffer = Some(4096));
            bench.send(id, 4096);
            assert_eq!(bench.tcp.write(id, b"x"), Err(Error::WouldBlock));
        }),
    ];
    for (name, need) in needs {
        let (mut bench, _, id) = Bench::connected();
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
fn none_waits_while_memory_is_scarce_or_the_round_trip_is_stale() {
    let mut config = config();
    config.memory_limit = 64 << 10;
    let (mut bench, mut peer) = (Bench::with(config), Peer::new(1));
    let id = bench.accept(&mut peer);
    bench.exchange(peer.data(0, &[0; 60_000]));
    bench.send(id, 64);
    assert!(!bench.tcp.can_acks_wait());

    let (mut bench, peer, id) = Bench::connected();
    bench.wait(secs(11));
    // The path has become longer meanwhile.
    for count in 1..100 {
        bench.send(id, 64);
        if bench.tcp.can_acks_wait() {
            break;
        }
        bench.now += ms(4);
        bench.exchange(peer.ack(64 * count));
    }
    assert!(bench.tcp.can_acks_wait());
    assert!(bench.tcp.status(id).unwrap().rtt >= Some(ms(3)));
}

#[test]
fn the_wait_does_not_put_off_a_loss_probe() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 4 * MSS);
    bench.now += ms(4);
    bench.tcp.set_ack_lag(ms(4));
    let probe = bench.exchange(peer.ack(2 * MSS));
    assert_eq!(peer.ranges(&probe), [(3 * MSS, 4 * MSS)]);
}

#[test]
fn the_wait_is_no_part_of_the_round_trip() {
    let rtt_after = |lag| {
        let (mut bench, peer, id) = Bench::connected();
        bench.send(id, 64);
        bench.now += ms(41);
        bench.tcp.set_ack_lag(lag);
        bench.exchange(peer.ack(64));
        let status = bench.tcp.status(id).unwrap();
        (status.rtt.unwrap(), status.rtt_variance)
    };
    // The handshake took 1 ms, and each sample counts for an eighth.
    assert_eq!(rtt_after(ms(41)), (ms(1), ms(1) / 2));
    assert_eq!([32, 0].map(|lag| rtt_after(ms(lag)).0), [2, 6].map(ms));
}
