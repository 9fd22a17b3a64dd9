//! What a service needs to hand its port over, and to have its peers told if it dies.

use super::peer::{Bench, Peer, controls};
use super::{ms, secs};
use crate::segment::Control;
use crate::{Change, Config, Error, Event, TcpState, Unaccepted};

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

/// A stack with another secret and another clock.
fn successor() -> Bench {
    let mut bench = Bench::with(Config::new([9; 16]));
    bench.now += secs(12_345);
    bench
}

#[test]
fn unaccepted_connections_carry_on_in_another_stack() {
    let (mut old, mut new) = (Bench::new(), successor());
    let [mut finished, mut talking, mut half_open] = [1, 2, 3].map(Peer::new);
    talking.clock = Some(5);
    old.handshake(&mut finished);
    old.exchange(finished.segment(Control::Fin, 0, 0, b"all"));
    old.handshake(&mut talking);
    old.inject(talking.data(0, b"so"));
    let syn_ack = old.exchange(half_open.syn()).pop().unwrap().header;
    half_open.stack_start = syn_ack.seq + 1;
    for unaccepted in old.tcp.export_unaccepted(old.now, old.listener) {
        let copy = Unaccepted::from_bytes(&unaccepted.to_bytes()).unwrap();
        assert_eq!(copy, unaccepted);
        new.tcp.import(new.now, copy).unwrap();
        assert_eq!(
            new.tcp.import(new.now, unaccepted),
            Err(Error::AddrNotAvailable)
        );
    }
    old.tcp.close_listener(old.listener);
    assert!(old.wait(secs(100)).is_empty());

    let first = new.output();
    assert_eq!(
        controls(&first),
        [Control::None, Control::None, Control::Syn]
    );
    assert_eq!(first[1].header.timestamps.unwrap().value, talking.echo + 1);
    assert_eq!(
        (first[2].header.seq, first[2].header.offer),
        (syn_ack.seq, syn_ack.offer)
    );
    assert_eq!(new.events(), [Event::Acceptable(new.listener)]);
    new.inject(talking.data(2, b"me"));
    new.inject(half_open.data(0, b"late"));
    for (peer, request) in [
        (finished, &b"all"[..]),
        (talking, b"some"),
        (half_open, b"late"),
    ] {
        let (id, flow) = new.tcp.accept(new.listener).unwrap();
        assert_eq!((flow, &new.read(id).unwrap()[..]), (peer.flow, request));
        assert_eq!(new.tcp.is_read_closed(id), flow == finished.flow);
        assert_eq!(peer.ranges(&new.send(id, 5000)), [(0, 5000)]);
    }
}

#[test]
fn a_damaged_record_is_refused_or_harmless() {
    let mut old = Bench::new();
    old.handshake(&mut Peer::new(1));
    let intact = old.tcp.export_unaccepted(old.now, old.listener)[0].to_bytes();
    assert_eq!(Unaccepted::from_bytes(&intact[..intact.len() - 1]), None);
    for bit in 0..8 * intact.len() {
        let (mut bytes, mut new) = (intact.clone(), successor());
        bytes[bit / 8] ^= 1 << (bit % 8);
        let imported = Unaccepted::from_bytes(&bytes).map(|record| new.tcp.import(new.now, record));
        assert!(bit >= 8 || imported.is_none());
        if let Ok((id, _)) = new.tcp.accept(new.listener) {
            new.send(id, 5000);
        }
        new.wait(secs(1));
        assert_eq!(new.tcp.counters().panics, 0);
    }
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

#[test]
fn a_connection_that_cannot_be_imported_is_reset() {
    let (mut old, mut new, mut peer) = (Bench::new(), successor(), Peer::new(1));
    old.handshake(&mut peer);
    let unaccepted = old.tcp.export_unaccepted(old.now, old.listener).remove(0);
    new.tcp.close_listener(new.listener);
    assert_eq!(
        new.tcp.import(new.now, unaccepted),
        Err(Error::ConnectionRefused)
    );
    let reset = new.output()[0].header;
    assert_eq!((reset.control, reset.seq), (Control::Rst, peer.stack_start));
}

#[test]
fn an_imported_handshake_measures_no_round_trip() {
    let (mut old, mut new, mut peer) = (Bench::new(), successor(), Peer::new(1));
    peer.stack_start = old.exchange(peer.syn())[0].header.seq + 1;
    let unaccepted = old.tcp.export_unaccepted(old.now, old.listener).remove(0);
    new.tcp.import(new.now, unaccepted).unwrap();
    new.output();
    new.inject(peer.ack(0));
    let (id, _) = new.tcp.accept(new.listener).unwrap();
    assert_eq!(new.tcp.status(id).unwrap().rtt, None);
}

#[test]
fn time_wait_on_a_shared_port_answers_only_its_own_fin() {
    let (mut bench, peer, id) = Bench::connected();
    bench.tcp.set_port_shared(80, true);
    bench.tcp.close(id);
    bench.output();
    bench.exchange(peer.fin(0, 1));
    assert!(
        bench
            .exchange(peer.data(5000, b"for the next process"))
            .is_empty()
    );
    assert_eq!(peer.acked(&bench.exchange(peer.fin(0, 1))), Some(1));
}
