//! What a service needs to hand its port over, and to have its peers told if it dies.

use super::peer::{Bench, Peer, controls};
use super::{ms, secs};
use crate::segment::Control;
use crate::{Change, Event, TcpState};

#[test]
fn a_draining_listener_finishes_its_handshakes_and_begins_none() {
    let mut bench = Bench::new();
    let [mut slow, dead, late] = [1, 2, 3].map(Peer::new);
    slow.stack_start = bench.exchange(slow.syn())[0].header.seq + 1;
    bench.exchange(dead.syn());
    bench.tcp.drain_listener(bench.listener);
    assert!(bench.exchange(late.syn()).is_empty());
    assert_eq!(controls(&bench.exchange(slow.syn())), [Control::Syn]);
    bench.inject(slow.data(0, b"hi"));
    let (id, _) = bench.tcp.accept(bench.listener).unwrap();
    assert_eq!(bench.read(id).unwrap(), b"hi");
    bench.events();
    assert!(!bench.tcp.is_drained(bench.listener));
    bench.wait(secs(64));
    assert_eq!(bench.events(), [Event::Acceptable(bench.listener)]);
    assert!(bench.tcp.is_drained(bench.listener));
}

#[test]
fn a_shared_port_never_resets_the_connections_of_others() {
    let (mut bench, stranger) = (Bench::new(), Peer::new(1));
    bench.tcp.set_port_shared(80, true);
    assert!(bench.exchange(stranger.data(0, b"x")).is_empty());
    bench.tcp.close_listener(bench.listener);
    for packet in [stranger.syn(), stranger.ack(0), stranger.fin(0, 0)] {
        assert!(bench.exchange(packet).is_empty());
    }
    assert_eq!(bench.tcp.counters().no_connection, 4);
    bench.tcp.set_port_shared(80, false);
    assert_eq!(controls(&bench.exchange(stranger.ack(0))), [Control::Rst]);
}

fn changes(bench: &mut Bench) -> Vec<Change> {
    bench.output();
    std::iter::from_fn(|| bench.tcp.next_change()).collect()
}

#[test]
fn each_change_is_reported_once_and_idle_connections_never() {
    let (mut bench, ..) = Bench::connected();
    changes(&mut bench);
    let mut peer = Peer::new(2);
    let only = |bench: &mut Bench| match changes(bench)[..] {
        [change] => change.status,
        ref others => panic!("{others:?}"),
    };
    peer.stack_start = bench.exchange(peer.syn())[0].header.seq + 1;
    assert_eq!(only(&mut bench).unwrap().state, TcpState::SynReceived);

    bench.now += ms(3);
    bench.inject(peer.data(0, b"hello"));
    let (id, _) = bench.tcp.accept(bench.listener).unwrap();
    bench.send(id, 7);
    let status = only(&mut bench).unwrap();
    assert_eq!((status.flow, status.rtt), (peer.flow, Some(ms(3))));
    assert_eq!((status.unread, status.unacknowledged), (5, 7));
    assert_eq!(
        [status.snd_una, status.snd_nxt, status.rcv_nxt],
        [
            peer.stack_start.0,
            (peer.stack_start + 7).0,
            (peer.start + 5).0
        ]
    );
    assert_eq!(changes(&mut bench), []);

    bench.read(id).unwrap();
    assert_eq!(only(&mut bench).unwrap().unread, 0);
    bench.tcp.close(id);
    assert_eq!(only(&mut bench).unwrap().state, TcpState::FinWait1);
    bench.inject(peer.fin(5, 8));
    assert_eq!(only(&mut bench), None);
}
