//! Listeners, cookies and handshakes.

use std::collections::HashSet;

use super::network::Scenario;
use super::peer::{Bench, MSS, Peer, controls};
use super::{config, flow, ms, secs};
use crate::segment::Control;
use crate::{Blocked, Config, Error, Event, IcmpError, Options, State};

fn flood(bench: &mut Bench) {
    for port in 10_000..12_000 {
        bench.inject(Peer::new(port).syn());
    }
    assert_eq!(bench.output().len(), 2000);
}

#[test]
fn a_burst_beyond_the_backlog_is_never_reset() {
    let mut bench = Bench::new();
    let mut waiting: Vec<_> = (1..=200).map(Peer::new).collect();
    let mut accepted = 0;
    // Half of the clients arrive together, and the rest find the queue full and must retry.
    while accepted < 200 {
        let batch: Vec<_> = waiting.drain(..waiting.len().min(100)).collect();
        let answers: Vec<_> = batch
            .iter()
            .map(|peer| bench.exchange(peer.syn()))
            .collect();
        for (mut peer, answer) in batch.into_iter().zip(answers) {
            if answer.is_empty() {
                waiting.push(peer);
            } else {
                assert_eq!(controls(&answer), [Control::Syn]);
                peer.stack_start = answer[0].header.seq + 1;
                assert_eq!(peer.acked(&bench.exchange(peer.data(0, b"hi"))), Some(2));
            }
        }
        assert!(bench.wait(secs(1)).is_empty());
        while let Ok((id, _)) = bench.tcp.accept(bench.listener) {
            assert_eq!(bench.read(id).unwrap(), b"hi");
            accepted += 1;
            if accepted % 10 == 0 {
                break;
            }
        }
    }
    assert!(bench.tcp.counters().backlog_full > 0);
}

#[test]
fn a_burst_of_clients_is_served_despite_loss() {
    let scenario = Scenario {
        connections: 200,
        lengths: [3000, 3000],
        loss: 0.05,
        ..Scenario::default()
    };
    scenario.run();
}

#[test]
fn a_client_connects_during_a_flood_and_keeps_its_options() {
    let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
    flood(&mut bench);
    assert_eq!(bench.tcp.counters().cookies_sent, 2000 - 17);
    (peer.offer.mss, peer.window) = (Some(1460), 100);
    let id = bench.accept(&mut peer);
    assert_eq!(bench.tcp.counters().cookies_accepted, 1);
    let packets = bench.send(id, 20_000);
    assert_eq!(peer.ranges(&packets), [(0, (100 << 7) / 1460 * 1460)]);
    let answer = bench.exchange(peer.data(10, b"early"));
    assert!(answer[0].header.sacks[0].is_some());
}

#[test]
fn a_forged_or_stale_cookie_opens_nothing() {
    let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
    flood(&mut bench);
    peer.stack_start = bench.exchange(peer.syn())[0].header.seq + 1;
    for bit in 0..32 {
        bench.inject(peer.ack(1 << bit));
        bench.inject(peer.data(1 << bit, b"x"));
    }
    bench.wait(secs(130));
    flood(&mut bench);
    bench.inject(peer.ack(0));
    assert_eq!(bench.tcp.accept(bench.listener), Err(Error::WouldBlock));
}

#[test]
fn half_open_connections_give_up() {
    let (mut bench, peer) = (Bench::new(), Peer::new(1));
    bench.inject(peer.syn());
    assert_eq!(controls(&bench.wait(secs(64))), [Control::Syn; 6]);
    assert_eq!(bench.tcp.deadline(), None);
    assert_eq!(bench.events(), []);
}

#[test]
fn a_reset_frees_a_half_open_connections_place() {
    let mut bench = Bench::new();
    for peer in (1..100).map(Peer::new) {
        bench.exchange(peer.syn());
        bench.inject(peer.reset(0));
    }
    assert_eq!(bench.tcp.counters().cookies_sent, 0);
    assert!(bench.wait(secs(5)).is_empty());
}

#[test]
fn the_limit_on_connections_holds() {
    let mut config = config();
    config.max_connections = 1;
    let mut bench = Bench::with(config);
    bench.accept(&mut Peer::new(1));
    assert!(bench.exchange(Peer::new(2).syn()).is_empty());
    let result = (bench.tcp).connect(bench.now, Peer::new(3).flow, Options::default(), ());
    assert_eq!(result, Err(Error::OutOfMemory));
}

#[test]
fn sequence_numbers_depend_on_secret_and_flow_and_rise_with_time() {
    let first = |secret, port, delay| {
        let mut bench = Bench::with(Config::new([secret; 16]));
        bench.now += delay;
        bench.exchange(Peer::new(port).syn())[0].header.seq
    };
    let steps: HashSet<_> = (1..20)
        .flat_map(|port| [1, 2].map(|secret| (secret, port)))
        .map(|(secret, port)| {
            first(secret, port, ms(0))
                .0
                .wrapping_sub(first(secret, port + 1, ms(0)).0)
        })
        .collect();
    assert_eq!(steps.len(), 38);
    assert!(first(1, 1, ms(1)) > first(1, 1, ms(0)));
}

#[test]
fn listeners_cover_what_linuxs_do() {
    let mut bench = Bench::new();
    let mut listen = |address: &str, only_v6| {
        (bench.tcp).listen(address.parse().unwrap(), only_v6, 1, Options::default())
    };
    assert_eq!(listen("192.0.2.1:80", false), Err(Error::AddrInUse));
    listen("[::]:81", true).unwrap();
    listen("192.0.2.1:81", false).unwrap();
    assert_eq!(listen("0.0.0.0:81", false), Err(Error::AddrInUse));
    for (local, answer) in [
        ("192.0.2.1:81", Control::Syn),
        ("192.0.2.9:81", Control::Rst),
    ] {
        let flow = flow(local, "192.0.2.2:1");
        let syn = Peer {
            flow,
            ..Peer::new(1)
        }
        .syn();
        assert_eq!(controls(&bench.exchange(syn)), [answer]);
    }
}

#[test]
fn closing_a_listener_resets_what_was_not_accepted() {
    let (mut bench, peer, id) = Bench::connected();
    bench.handshake(&mut Peer::new(2));
    bench.exchange(Peer::new(3).syn());
    bench.tcp.close_listener(bench.listener);
    assert_eq!(controls(&bench.output()), [Control::Rst; 2]);
    assert_eq!(
        controls(&bench.exchange(Peer::new(4).syn())),
        [Control::Rst]
    );
    bench.inject(peer.data(0, b"alive"));
    assert_eq!(bench.read(id).unwrap(), b"alive");
}

#[test]
fn a_connect_reports_success_once() {
    let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
    let id = bench.connect(&mut peer);
    assert_eq!(bench.tcp.write(id, b"x"), Err(Error::WouldBlock));
    let again = (bench.tcp).connect(bench.now, peer.flow, Options::default(), ());
    assert_eq!(again, Err(Error::AddrNotAvailable));
    assert_eq!(peer.acked(&bench.exchange(peer.syn_ack())), Some(0));
    let (readable, writable) = (false, true);
    assert_eq!(
        bench.events(),
        [Event::Ready {
            id,
            readable,
            writable
        }]
    );
    // The peer did not get our acknowledgement.
    assert_eq!(peer.acked(&bench.exchange(peer.syn_ack())), Some(0));
    assert_eq!(bench.events(), []);
}

#[test]
fn a_connect_fails_with_the_reason() {
    type Cause = fn(&mut Bench, Peer);
    let causes: [(Error, Cause); 4] = [
        (Error::ConnectionRefused, |bench, peer| {
            bench.inject(peer.reset(0));
        }),
        (Error::TimedOut, |bench, peer| {
            bench.inject(peer.segment(Control::Rst, 0, 1, &[]));
            assert_eq!(controls(&bench.wait(secs(128))), [Control::Syn; 6]);
        }),
        (Error::HostUnreachable, |bench, peer| {
            let blocked = Blocked::Unreachable(Error::HostUnreachable);
            bench.ring.obstacle = Some((peer.flow.remote.ip(), blocked));
            bench.wait(secs(2));
        }),
        (Error::NetworkUnreachable, |bench, _| {
            let syn = &bench.wait(secs(2))[0];
            bench.complain(syn, IcmpError::Unreachable(Error::NetworkUnreachable));
        }),
    ];
    for (error, cause) in causes {
        let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
        let id = bench.connect(&mut peer);
        cause(&mut bench, peer);
        assert_eq!(bench.tcp.state(id), State::Closed);
        assert_eq!(bench.events().len(), 1);
        assert_eq!(bench.tcp.take_error(id), Some(error));
    }
}

#[test]
fn a_connect_times_out_even_if_the_link_never_has_room() {
    let mut bench = Bench::new();
    bench.ring.room = 0;
    let connect =
        |port| (bench.tcp).connect(bench.now, Peer::new(port).flow, Options::default(), ());
    let ids = [1, 2].map(connect);
    bench.wait(secs(128));
    for id in ids {
        assert_eq!(bench.read(id.unwrap()), Err(Error::TimedOut));
    }
}

#[test]
fn a_connect_clears_away_the_peers_old_connection() {
    let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
    bench.connect(&mut peer);
    let answer = bench.exchange(peer.ack(5000));
    assert_eq!(controls(&answer), [Control::Rst]);
    assert_eq!(answer[0].header.seq, peer.stack_start + 5000);
    assert_eq!(controls(&bench.wait(ms(2))), [Control::Syn]);
}

#[test]
fn both_ends_may_connect_at_once() {
    let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
    let id = bench.connect(&mut peer);
    assert_eq!(peer.acked(&bench.exchange(peer.syn())), Some(0));
    bench.inject(peer.syn_ack());
    assert_eq!(peer.ranges(&bench.send(id, MSS)), [(0, MSS)]);
    bench.inject(peer.data(0, b"hello"));
    assert_eq!(bench.read(id).unwrap(), b"hello");
}
