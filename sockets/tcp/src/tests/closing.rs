//! Every way that a connection ends, with the results that Linux gives.

use std::net::Shutdown;
use std::time::Duration;

use super::peer::{Bench, Peer, controls};
use super::{ms, secs};
use crate::segment::Control;
use crate::{Error, IcmpError, Keepalive, State};

#[test]
fn after_a_reset_come_the_data_the_error_and_the_end() {
    let (mut bench, peer, id) = Bench::connected();
    bench.inject(peer.data(0, b"last"));
    bench.inject(peer.reset(4));
    assert_eq!(bench.read(id).unwrap(), b"last");
    assert_eq!(bench.read(id), Err(Error::ConnectionReset));
    assert_eq!(bench.read(id).unwrap(), []);
    assert_eq!(bench.tcp.write(id, b"x"), Err(Error::BrokenPipe));
    assert_eq!(
        bench.tcp.shutdown(id, Shutdown::Both),
        Err(Error::NotConnected)
    );
    bench.tcp.close(id);
    assert!(bench.was_released() && bench.output().is_empty());
    assert_eq!(bench.read(id), Err(Error::NotConnected));
}

#[test]
fn a_reset_after_a_fin_breaks_only_the_pipe() {
    let (mut bench, peer, id) = Bench::connected();
    bench.inject(peer.fin(0, 0));
    bench.wait(secs(1));
    bench.send(id, 1);
    bench.inject(peer.reset(1));
    assert_eq!(bench.read(id).unwrap(), []);
    assert_eq!(bench.tcp.take_error(id), Some(Error::BrokenPipe));
}

#[test]
fn closing_with_unread_data_or_no_linger_resets_after_what_was_written() {
    for has_unread in [true, false] {
        let (mut bench, peer, id) = Bench::connected();
        match has_unread {
            true => bench.inject(peer.data(0, b"unread")),
            false => bench.set(id, |options| options.linger = Some(Duration::ZERO)),
        }
        bench.tcp.write(id, b"sorry").unwrap();
        bench.tcp.close(id);
        assert!(!bench.tcp.all_flushed());
        let packets = bench.output();
        assert_eq!(controls(&packets), [Control::Psh, Control::Rst]);
        assert_eq!(packets[1].header.seq, peer.stack_start + 5);
        assert!(bench.was_released() && bench.tcp.all_flushed());
    }
}

#[test]
fn data_for_a_closed_connection_is_answered_with_a_reset() {
    let (mut bench, peer, id) = Bench::connected();
    bench.tcp.close(id);
    bench.output();
    assert_eq!(
        controls(&bench.exchange(peer.data(0, b"x"))),
        [Control::Rst]
    );
}

#[test]
fn a_request_that_is_repeated_after_we_closed_still_gets_its_answer() {
    for (fin_first, fin_again) in [(false, false), (false, true), (true, true)] {
        let (mut bench, peer, id) = Bench::connected();
        let request = |has_fin| {
            let control = if has_fin { Control::Fin } else { Control::Psh };
            peer.segment(control, 0, 0, b"request")
        };
        bench.inject(request(fin_first));
        bench.read(id).unwrap();
        bench.tcp.write(id, b"answer").unwrap();
        bench.tcp.close(id);
        let _lost = bench.output();
        bench.inject(request(fin_again));
        let packets = bench.wait(secs(1));
        assert!(!controls(&packets).contains(&Control::Rst));
        assert!(packets.iter().any(|packet| packet.data == b"answer"));
        assert_eq!(peer.acked(&packets), Some(7 + u32::from(fin_again)));
    }
}

#[test]
fn shutting_down_reads_stops_only_the_waiting() {
    let (mut bench, peer, id) = Bench::connected();
    bench.tcp.shutdown(id, Shutdown::Read).unwrap();
    assert_eq!(bench.read(id).unwrap(), []);
    bench.inject(peer.data(0, b"still"));
    assert_eq!(bench.read(id).unwrap(), b"still");
    assert_eq!(peer.ranges(&bench.send(id, 3)), [(0, 3)]);
}

#[test]
fn a_half_closed_connection_receives_for_as_long_as_it_is_held() {
    let (mut bench, peer, id) = Bench::connected();
    bench.tcp.shutdown(id, Shutdown::Write).unwrap();
    assert_eq!(bench.tcp.write(id, b"x"), Err(Error::BrokenPipe));
    bench.output();
    bench.inject(peer.ack(1));
    assert!(bench.wait(secs(3600)).is_empty());
    let last = peer.segment(Control::Fin, 0, 1, b"late");
    assert_eq!(peer.acked(&bench.exchange(last)), Some(5));
    assert_eq!(bench.read(id).unwrap(), b"late");
    assert_eq!(bench.read(id).unwrap(), []);
}

#[test]
fn fin_wait_2_ends_a_minute_after_closing_whatever_the_peer_sends() {
    let (mut bench, peer, id) = Bench::connected();
    bench.tcp.close(id);
    bench.output();
    for _ in 0..59 {
        bench.inject(peer.ack(1));
        bench.wait(secs(1));
    }
    assert!(!bench.was_released());
    bench.wait(secs(2));
    assert!(bench.was_released());
}

#[test]
fn written_data_outlives_closing_until_it_is_acknowledged() {
    let (mut bench, peer, id) = Bench::connected();
    bench.tcp.write(id, b"bye").unwrap();
    bench.tcp.close_all();
    assert_eq!(controls(&bench.output()), [Control::Fin]);
    bench.exchange(peer.ack(3));
    assert!(!bench.tcp.all_flushed() && bench.events().is_empty());
    bench.exchange(peer.ack(4));
    assert!(bench.tcp.all_flushed() && bench.tcp.is_flushed(id));
    assert_eq!(bench.events().len(), 1);
}

#[test]
fn both_ends_may_close_at_once() {
    let (mut bench, peer, id) = Bench::connected();
    bench.tcp.close(id);
    bench.output();
    assert_eq!(peer.acked(&bench.exchange(peer.fin(0, 0))), Some(1));
    bench.inject(peer.segment(Control::None, 1, 1, &[]));
    assert!(bench.was_released());
}

fn time_wait(bench: &mut Bench, port: u16) -> Peer {
    let mut peer = Peer::new(port);
    let id = bench.accept(&mut peer);
    bench.tcp.close(id);
    bench.output();
    assert_eq!(peer.acked(&bench.exchange(peer.fin(0, 1))), Some(1));
    assert!(bench.was_released());
    peer
}

#[test]
fn time_wait_answers_old_segments_for_a_while() {
    let mut bench = Bench::new();
    let peer = time_wait(&mut bench, 1);
    bench.wait(secs(29));
    for old in [peer.fin(0, 1), peer.syn()] {
        assert_eq!(controls(&bench.exchange(old)), [Control::None]);
    }
    bench.wait(secs(61));
    assert_eq!(controls(&bench.exchange(peer.fin(0, 1))), [Control::Rst]);
}

#[test]
fn time_wait_gives_way_to_a_new_connection_from_either_end() {
    let mut bench = Bench::new();
    let mut peer = time_wait(&mut bench, 1);
    peer.start += 10;
    bench.accept(&mut peer);

    let mut peer = Peer::new(2);
    let id = bench.accept(&mut peer);
    // Faster than the clock of sequence numbers.
    bench.tcp.write(id, &[0; 9000]).unwrap();
    bench.tcp.close(id);
    bench.output();
    bench.exchange(peer.fin(0, 9001));
    let end = peer.stack_start + 9001;
    bench.connect(&mut peer);
    assert!(peer.stack_start - 1 > end);
}

#[test]
fn unacknowledged_data_times_out_but_idleness_does_not() {
    for (user_timeout, limit) in [(Some(secs(5)), secs(5)), (None, secs(924))] {
        let (mut bench, _, id) = Bench::connected();
        bench.set(id, |options| options.user_timeout = user_timeout);
        assert!(bench.wait(secs(3600)).is_empty());
        bench.send(id, 1);
        bench.wait(limit - ms(1));
        assert_eq!(bench.tcp.state(id), State::Connected);
        bench.wait(ms(2));
        assert_eq!(bench.read(id), Err(Error::TimedOut));
    }
}

#[test]
fn an_icmp_error_only_names_the_cause_of_a_timeout() {
    let (mut bench, _, id) = Bench::connected();
    let packets = bench.send(id, 1);
    bench.complain(&packets[0], IcmpError::Unreachable(Error::HostUnreachable));
    assert_eq!(bench.read(id), Err(Error::WouldBlock));
    bench.wait(secs(1000));
    assert_eq!(bench.read(id), Err(Error::HostUnreachable));
}

#[test]
fn a_closed_window_holds_a_connection_only_while_its_owner_does() {
    let (mut bench, mut peer, id) = Bench::connected();
    peer.window = 0;
    bench.inject(peer.ack(0));
    bench.send(id, 1);
    for _ in 0..20 {
        assert!(!bench.wait(secs(121)).is_empty());
        bench.inject(peer.ack(0));
    }
    bench.tcp.close(id);
    for _ in 0..11 {
        assert!(!bench.was_released());
        bench.wait(secs(10));
        bench.inject(peer.ack(0));
    }
    assert!(bench.was_released());
}

#[test]
fn keepalive_ends_a_connection_only_if_the_probes_go_unanswered() {
    let (mut bench, peer, id) = Bench::connected();
    let keepalive = Keepalive {
        idle: secs(10),
        interval: secs(2),
        probes: 3,
    };
    bench.set(id, |options| options.keepalive = Some(keepalive));
    for _ in 0..5 {
        let probes = bench.wait(secs(11));
        assert_eq!(controls(&probes), [Control::None]);
        assert_eq!(probes[0].header.seq, peer.stack_start - 1);
        bench.inject(peer.ack(0));
    }
    assert_eq!(controls(&bench.wait(secs(15))), [Control::None; 3]);
    assert_eq!(controls(&bench.wait(secs(2))), [Control::Rst]);
    assert_eq!(bench.read(id), Err(Error::TimedOut));
}

#[test]
fn the_owner_may_abort_chosen_connections() {
    let (mut bench, _, doomed) = Bench::connected();
    let other = bench.accept(&mut Peer::new(2));
    (bench.tcp).abort_where(Error::ConnectionAborted, |flow| flow.remote.port() == 1);
    assert_eq!(controls(&bench.output()), [Control::Rst]);
    assert_eq!(bench.read(doomed), Err(Error::ConnectionAborted));
    assert_eq!(bench.read(other), Err(Error::WouldBlock));
}

#[test]
fn neither_other_connections_nor_stray_segments_prolong_time_wait() {
    let mut bench = Bench::new();
    let first = time_wait(&mut bench, 1);
    bench.wait(secs(59));
    time_wait(&mut bench, 2);
    bench.exchange(first.reset(7));
    bench.wait(secs(2));
    assert_eq!(bench.tcp.time_wait_len(), 1);
}
