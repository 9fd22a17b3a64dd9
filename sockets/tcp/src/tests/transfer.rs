//! Sending, receiving and recovery, segment by segment.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::peer::{Bench, MSS, Peer, controls};
use super::{config, flow, ms, secs};
use crate::segment::Control;
use crate::seq::Span;
use crate::{Blocked, Config, Error, IcmpError};

#[test]
fn the_first_flight_is_ten_segments() {
    let (mut bench, peer, id) = Bench::connected();
    assert_eq!(peer.ranges(&bench.send(id, 50 * MSS)), [(0, 10 * MSS)]);
    let next = bench.exchange(peer.ack(10 * MSS));
    assert_eq!(peer.ranges(&next), [(10 * MSS, 30 * MSS)]);
}

#[test]
fn only_a_second_short_segment_waits_and_not_with_nodelay() {
    let (mut bench, peer, id) = Bench::connected();
    assert_eq!(peer.ranges(&bench.send(id, 1500)), [(0, 1500)]);
    assert!(bench.send(id, 1).is_empty());
    bench.set(id, |options| (options.nodelay, options.ttl) = (true, 9));
    let packets = bench.output();
    assert_eq!(
        (peer.ranges(&packets), packets[0].ip.ttl),
        (vec![(1500, 1501)], 9)
    );
}

#[test]
fn several_losses_are_repaired_in_one_round_trip() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 10_000);
    bench.now += ms(1);
    let repairs = bench.exchange(peer.sack(1000, &[(7000, 10_000), (4000, 6000), (2000, 3000)]));
    assert_eq!(
        peer.ranges(&repairs),
        [(1000, 2000), (3000, 4000), (6000, 7000)]
    );

    // The first repair is lost too.
    bench.now += ms(1);
    let repairs = bench.exchange(peer.sack(1000, &[(2000, 10_000)]));
    assert_eq!(peer.ranges(&repairs), [(1000, 2000)]);
}

#[test]
fn a_lost_tail_is_probed_within_a_few_round_trips() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 10_000);
    bench.now += ms(1);
    bench.inject(peer.ack(7000));
    assert_eq!(peer.ranges(&bench.wait(ms(5))), [(9000, 10_000)]);
    bench.now += ms(1);
    let repairs = bench.exchange(peer.sack(7000, &[(9000, 10_000)]));
    assert_eq!(peer.ranges(&repairs), [(7000, 8000), (8000, 9000)]);
}

#[test]
fn a_path_that_has_lost_a_packet_is_probed_sooner() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 5000);
    bench.now += ms(1);
    bench.exchange(peer.sack(0, &[(1000, 5000)]));
    bench.now += ms(1);
    bench.inject(peer.ack(5000));
    bench.send(id, 3000);
    assert_eq!(peer.ranges(&bench.wait(ms(3))), [(7000, 8000)]);
}

#[test]
fn a_lone_segment_waits_for_a_delayed_acknowledgement_unless_more_could_follow() {
    for (len, probes) in [(1000, vec![]), (3000, vec![(0, 1000)])] {
        let (mut bench, mut peer, id) = Bench::connected();
        peer.window = 1024 >> 7;
        bench.inject(peer.ack(0));
        assert_eq!(peer.ranges(&bench.send(id, len)), [(0, 1000)]);
        assert_eq!(peer.ranges(&bench.wait(ms(5))), probes);
    }
}

#[test]
fn a_burst_that_fills_the_link_goes_on_where_it_stopped() {
    let mut config = config();
    config.max_packet_len = 0;
    let (mut bench, mut peer) = (Bench::with(config), Peer::new(1));
    let id = bench.accept(&mut peer);
    bench.tcp.write(id, &[0; 3500]).unwrap();
    bench.tcp.close(id);
    bench.ring.room = 2;
    let first = bench.output();
    assert_eq!(peer.ranges(&first), [(0, 1000), (1000, 2000)]);
    bench.ring.room = 2;
    let rest = bench.output();
    assert_eq!(peer.ranges(&rest), [(2000, 3000), (3000, 3500)]);
    let none = Control::None;
    assert_eq!(
        controls(&[first, rest].concat()),
        [none, none, none, Control::Fin]
    );
}

#[test]
fn reordered_data_follows_what_was_already_waiting() {
    let (mut bench, peer, id) = Bench::connected();
    for (offset, data) in [(0, b"ab"), (4, b"ef"), (2, b"cd"), (6, b"gh")] {
        bench.inject(peer.data(offset, data));
    }
    let mut buffer = [0; 7];
    assert_eq!(
        (bench.tcp.peek(id, &mut buffer), &buffer),
        (Ok(7), b"abcdefg")
    );
    assert_eq!(bench.read(id).unwrap(), b"abcdefgh");
    assert_eq!(peer.acked(&bench.exchange(peer.data(8, b"ij"))), Some(10));
    assert_eq!(bench.read(id).unwrap(), b"ij");
}

#[test]
fn without_sack_each_round_trip_repairs_one_loss() {
    let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
    peer.offer.sack = false;
    let id = bench.accept(&mut peer);
    bench.send(id, 10_000);
    (0..2).for_each(|_| assert!(bench.exchange(peer.ack(0)).is_empty()));
    assert_eq!(peer.ranges(&bench.exchange(peer.ack(0))), [(0, 1000)]);
    assert_eq!(peer.ranges(&bench.exchange(peer.ack(4000))), [(4000, 5000)]);
}

#[test]
fn a_timeout_for_data_that_was_only_late_is_undone() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 10_000);
    bench.wait(ms(300));
    assert_eq!(bench.tcp.counters().timeouts, 1);
    assert!(bench.exchange(peer.ack(5000)).is_empty());
    assert_eq!(peer.ranges(&bench.send(id, 5000)), [(10_000, 15_000)]);
}

#[test]
fn data_that_the_peer_reported_and_then_dropped_is_sent_again() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 2000);
    bench.exchange(peer.sack(0, &[(1000, 2000)]));
    bench.exchange(peer.ack(1000));
    assert!(peer.ranges(&bench.wait(secs(1))).contains(&(1000, 2000)));
}

#[test]
fn holes_and_duplicates_are_reported() {
    let (mut bench, peer, id) = Bench::connected();
    let span = |offset| Some(Span::new(peer.start + offset, 10));
    for offset in [20, 40, 60, 80] {
        bench.inject(peer.data(offset, &[1; 10]));
    }
    let acks = bench.output();
    assert_eq!(acks[0].header.sacks, [span(20), None, None]);
    assert_eq!(acks[3].header.sacks, [span(80), span(60), span(40)]);
    bench.inject(peer.fin(90, 0));
    bench.wait(secs(5));
    assert_eq!(
        peer.acked(&bench.exchange(peer.data(0, &[1; 80]))),
        Some(91)
    );
    assert_eq!(bench.read(id).unwrap(), [1; 90]);
    let acks = bench.exchange(peer.data(0, &[1; 10]));
    assert_eq!(acks[0].header.sacks, [span(0), None, None]);
}

#[test]
fn each_duplicate_is_reported_even_beyond_a_hole() {
    let (mut bench, peer, _) = Bench::connected();
    let span = |offset, len| Some(Span::new(peer.start + offset, len));
    bench.inject(peer.data(0, &[1; 10]));
    bench.exchange(peer.data(20, &[1; 20]));
    for offset in [0, 30] {
        bench.inject(peer.data(offset, &[1; 10]));
    }
    let acks = bench.output();
    assert_eq!(acks[0].header.sacks, [span(0, 10), span(20, 20), None]);
    assert_eq!(acks[1].header.sacks, [span(30, 10), span(20, 20), None]);
    let acks = bench.exchange(peer.data(10, &[1; 15]));
    assert_eq!(acks[0].header.sacks, [span(20, 5), None, None]);
}

#[test]
fn two_reductions_in_a_row_are_both_undone_by_late_dsacks() {
    let (mut bench, peer, id) = Bench::connected();
    for start in [0, 5000] {
        bench.send(id, 5000);
        bench.now += ms(1);
        let repair = bench.exchange(peer.sack(start, &[(start + 1000, start + 5000)]));
        assert_eq!(peer.ranges(&repair), [(start, start + 1000)]);
        bench.exchange(peer.ack(start + 5000));
    }
    for start in [0, 5000] {
        bench.inject(peer.sack(10_000, &[(start, start + 1000)]));
    }
    assert_eq!(peer.ranges(&bench.send(id, 20_000)), [(10_000, 20_000)]);
}

#[test]
fn an_acknowledgement_waits_for_a_reply_only_in_a_conversation() {
    let (mut bench, peer, id) = Bench::connected();
    assert_eq!(peer.acked(&bench.exchange(peer.data(0, b"a"))), Some(1));
    bench.send(id, 1);
    assert!(
        bench
            .exchange(peer.segment(Control::Psh, 1, 1, b"b"))
            .is_empty()
    );
    assert_eq!(peer.acked(&bench.wait(ms(41))), Some(2));
    assert_eq!(peer.acked(&bench.exchange(peer.data(2, b"c"))), Some(3));
}

#[test]
fn a_window_update_is_sent_and_its_loss_survived() {
    let mut config = config();
    config.receive_buffer = 5000;
    let (mut bench, mut peer) = (Bench::with(config), Peer::new(1));
    let id = bench.accept(&mut peer);
    assert_eq!(bench.exchange(peer.data(0, &[0; 5000]))[0].header.window, 0);
    bench.wait(secs(60));
    bench.read(id).unwrap();
    assert!(bench.tcp.wants_transmit());
    assert_eq!(bench.output()[0].header.window, 5000);
    let probe = peer.segment(Control::None, 4999, 0, &[]);
    assert_eq!(bench.exchange(probe)[0].header.window, 5000);
}

#[test]
fn a_closed_window_is_probed_until_it_opens() {
    let (mut bench, mut peer, id) = Bench::connected();
    peer.window = 0;
    bench.inject(peer.ack(0));
    assert!(bench.send(id, 10).is_empty());
    assert_eq!(controls(&bench.wait(secs(1))), [Control::None; 2]);
    peer.window = 1;
    assert_eq!(peer.ranges(&bench.exchange(peer.ack(0))), [(0, 10)]);
}

#[test]
fn a_reader_that_never_reads_holds_only_the_initial_window() {
    let (mut bench, peer, _) = Bench::connected();
    let mut acked = 0;
    for _ in 0..100 {
        bench.wait(ms(10));
        acked = peer
            .acked(&bench.exchange(peer.data(acked, &[0; 60_000])))
            .unwrap();
    }
    assert!(acked <= 128 << 10, "{acked}");
}

#[test]
fn an_icmp_error_must_quote_data_in_flight_and_cannot_shrink_segments_far() {
    let (mut bench, peer, id) = Bench::connected();
    let mut packet = bench.send(id, MSS).remove(0);
    let error = IcmpError::PacketTooBig { mtu: 68 };
    packet.header.seq += 2 * MSS;
    bench.complain(&packet, error);
    assert!(bench.output().is_empty());
    packet.header.seq = peer.stack_start;
    bench.complain(&packet, error);
    assert_eq!(bench.output()[0].segment_size, 536);
    bench.inject(peer.ack(MSS));
    bench.wait(secs(601));
    let probe = &bench.send(id, 2 * MSS)[0];
    assert_eq!((probe.data.len(), probe.segment_size), (1000, 0));
}

#[test]
fn an_unresolved_neighbour_holds_up_nobody_else() {
    let (mut bench, slow_peer, slow) = Bench::connected();
    let flow = flow("192.0.2.1:80", "192.0.2.3:1");
    let quick = bench.accept(&mut Peer { flow, ..slow_peer });
    bench.ring.obstacle = Some((slow_peer.flow.remote.ip(), Blocked::Unresolved));
    bench.tcp.write(slow, b"slow").unwrap();
    assert_eq!(bench.send(quick, 1).len(), 1);
    assert!(!bench.tcp.wants_transmit());
    bench.ring.obstacle = None;
    bench.tcp.retry_unresolved();
    assert_eq!(bench.output()[0].data, b"slow");
}

#[test]
fn connections_take_turns_on_a_full_link() {
    let mut config = config();
    config.max_packet_len = 0;
    let mut bench = Bench::with(config);
    for id in [1, 2].map(|port| bench.accept(&mut Peer::new(port))) {
        bench.tcp.write(id, &[0; 9000]).unwrap();
    }
    let ports = [(); 4].map(|()| {
        bench.ring.room = 1;
        bench.output()[0].flow.remote.port()
    });
    assert_eq!(ports.iter().filter(|&&port| port == 1).count(), 2);
}

#[test]
fn a_prompt_ends_the_backoff_after_an_outage() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 5000);
    bench.wait(secs(30));
    bench.tcp.prompt_all();
    let packets = bench.output();
    assert_eq!(peer.ranges(&packets), [(0, 5000)]);
    assert_eq!(u32::from(packets[0].segment_size), MSS);
}

#[test]
fn peeks_and_closures_see_the_same_stream() {
    let (mut bench, peer, id) = Bench::connected();
    bench.inject(peer.data(0, b"hello"));
    let mut buffer = [0; 4];
    assert_eq!((bench.tcp.peek(id, &mut buffer), &buffer), (Ok(4), b"hell"));
    let greedy = AssertUnwindSafe(|| bench.tcp.read_with(id, |_| (6, ())));
    assert!(catch_unwind(greedy).is_err());
    assert_eq!(bench.tcp.read_with(id, |data| (2, data.len())), Ok(5));
    assert_eq!(bench.read(id).unwrap(), b"llo");
    assert_eq!(bench.tcp.peek(id, &mut buffer), Err(Error::WouldBlock));
    let fill = |room: &mut [u8]| (2, room[..2].copy_from_slice(b"ok"));
    bench.tcp.write_with(id, fill).unwrap();
    assert_eq!(bench.output()[0].data, b"ok");
}

#[test]
fn a_window_that_was_only_rounded_does_not_move_our_acknowledgements_back() {
    let (mut bench, mut peer, id) = Bench::connected();
    bench.send(id, 1000);
    peer.window = 1000 >> 7;
    let ack = bench.exchange(peer.data(0, b"x"));
    assert_eq!(ack[0].header.seq, peer.stack_start + 1000);
}

#[test]
fn a_retransmission_still_acknowledges() {
    let (mut bench, peer, id) = Bench::connected();
    bench.inject(peer.data(0, b"twice"));
    bench.send(id, 10);
    bench.inject(peer.segment(Control::Psh, 0, 10, b"twice"));
    assert!(bench.tcp.is_flushed(id));
}

#[test]
fn a_proxys_window_covers_a_millisecond_of_a_short_path() {
    let window = |config| {
        let (mut bench, mut peer) = (Bench::with(config), Peer::new(1));
        let answer = bench.exchange(peer.syn());
        peer.stack_start = answer[0].header.seq + 1;
        bench.inject(peer.ack(0));
        let id = bench.tcp.accept(bench.listener).unwrap().0;
        // 8 Gbit/s.
        for number in 0..100 {
            bench.now += ms(1) / 20;
            bench.exchange(peer.data(number * 50_000, &[0; 50_000]));
            bench.read(id).unwrap();
        }
        bench.tcp.status(id).unwrap().receive_buffer
    };
    let configs = [Config::new, Config::for_proxy].map(|new| new([7; 16]));
    assert_eq!(configs.map(window), [625_000, 2_500_000]);
}
