//! Timestamps, ECN and the options of a socket.

use super::peer::{Bench, MSS, Peer, controls};
use super::{Wired, config, flow, ms, secs};
use crate::segment::{Control, ECN_CAPABLE, ECN_MASK};
use crate::{Ecn, Error, Options};

/// A connection whose peer's clock is about to wrap.
fn with_timestamps() -> (Bench, Peer, crate::ConnectionId) {
    let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
    peer.clock = Some(u32::MAX - 5);
    let id = bench.accept(&mut peer);
    (bench, peer, id)
}

fn at(clock: u32, peer: Peer) -> Peer {
    let clock = Some(clock);
    Peer { clock, ..peer }
}

fn echo(packets: &[Wired]) -> u32 {
    packets[0].header.timestamps.unwrap().echo
}

#[test]
fn timestamps_are_used_only_if_both_ends_offer_them_and_take_room_from_data() {
    for (ours, theirs) in [(true, true), (true, false), (false, true)] {
        let mut config = config();
        config.timestamps = ours;
        let (mut bench, mut peer) = (Bench::with(config), Peer::new(1));
        peer.clock = theirs.then_some(1);
        let id = bench.accept(&mut peer);
        let packet = &bench.send(id, 3 * MSS)[0];
        assert_eq!(packet.header.timestamps.is_some(), ours && theirs);
        assert_eq!(packet.segment_size, if ours && theirs { 988 } else { 1000 });
    }
}

#[test]
fn the_echo_is_of_the_oldest_segment_that_is_being_acknowledged() {
    let (mut bench, peer, _) = with_timestamps();
    bench.inject(at(10, peer).data(0, b"a"));
    assert_eq!(echo(&bench.exchange(at(20, peer).data(1, b"b"))), 10);
    assert_eq!(echo(&bench.exchange(at(40, peer).data(3, b"d"))), 10);
    assert_eq!(echo(&bench.exchange(at(50, peer).data(2, b"c"))), 50);
}

#[test]
fn paws_keeps_out_old_data_until_the_clock_may_have_wrapped() {
    let (mut bench, peer, id) = with_timestamps();
    bench.exchange(at(1000, peer).data(0, b"new"));
    let old = at(900, peer).data(3, b"old");
    assert_eq!(peer.acked(&bench.exchange(old.clone())), Some(3));
    assert_eq!(bench.read(id).unwrap(), b"new");
    bench.wait(secs(25 * 24 * 3600));
    assert_eq!(peer.acked(&bench.exchange(old)), Some(6));
    bench.read(id).unwrap();
    bench.inject(at(1, peer).reset(6));
    assert_eq!(bench.read(id), Err(Error::ConnectionReset));
}

#[test]
fn time_wait_goes_by_timestamps_before_sequence_numbers() {
    let (mut bench, mut peer, id) = with_timestamps();
    bench.tcp.close(id);
    bench.output();
    bench.exchange(at(100, peer).fin(0, 1));
    peer.start += 1000;
    assert_eq!(
        controls(&bench.exchange(at(50, peer).syn())),
        [Control::None]
    );
    peer.start = peer.start - 5000;
    assert_eq!(
        controls(&bench.exchange(at(101, peer).syn())),
        [Control::Syn]
    );
}

#[test]
fn a_cookie_keeps_timestamps() {
    let (mut bench, mut peer) = (Bench::new(), at(7, Peer::new(1)));
    (100..200).for_each(|port| bench.inject(Peer::new(port).syn()));
    bench.output();
    let id = bench.accept(&mut peer);
    assert_eq!(bench.tcp.counters().cookies_accepted, 1);
    let option = bench.send(id, 1)[0].header.timestamps.unwrap();
    assert_eq!((option.value, option.echo), (peer.echo.wrapping_add(1), 7));
}

#[test]
fn an_old_echo_undoes_a_retransmission_for_data_that_was_only_late() {
    for is_late in [true, false] {
        let (mut bench, mut peer, id) = with_timestamps();
        let original = bench.send(id, 5000).remove(0);
        bench.now += ms(5);
        let repair = bench.exchange(peer.sack(0, &[(988, 5000)])).remove(0);
        let arrived = if is_late { original } else { repair };
        peer.echo = arrived.header.timestamps.unwrap().value;
        bench.exchange(peer.ack(5000));
        assert_eq!(bench.tcp.counters().reductions_undone, is_late.into());
    }
}

fn with_ecn(ecn: Ecn) -> Bench {
    let mut config = config();
    config.ecn = ecn;
    Bench::with(config)
}

fn flagged(mut packet: Wired, ece: bool, cwr: bool) -> Wired {
    packet.header.ece = ece;
    packet.header.cwr = cwr;
    packet
}

#[test]
fn ecn_is_agreed_only_on_a_proper_request_and_answer() {
    for (ecn, cwr, agrees) in [
        (Ecn::Accept, true, true),
        (Ecn::Accept, false, false),
        (Ecn::Off, true, false),
    ] {
        let answer = with_ecn(ecn).exchange(flagged(Peer::new(1).syn(), true, cwr));
        assert_eq!(
            (answer[0].header.ece, answer[0].header.cwr),
            (agrees, false)
        );
    }
    for (ecn, cwr, agrees) in [
        (Ecn::Request, false, true),
        (Ecn::Request, true, false),
        (Ecn::Accept, false, false),
    ] {
        let (mut bench, mut peer) = (with_ecn(ecn), Peer::new(1));
        let id = bench.connect(&mut peer);
        assert!(
            !bench.wait(secs(2))[0].header.ece,
            "a second SYN does not ask"
        );
        bench.exchange(flagged(peer.syn_ack(), true, cwr));
        assert_eq!(bench.send(id, 1)[0].ip.tos == ECN_CAPABLE, agrees);
    }
}

fn connected_with_ecn() -> (Bench, Peer, crate::ConnectionId) {
    let (mut bench, mut peer) = (with_ecn(Ecn::Request), Peer::new(1));
    let id = bench.connect(&mut peer);
    bench.exchange(flagged(peer.syn_ack(), true, false));
    (bench, peer, id)
}

#[test]
fn a_mark_is_echoed_until_the_sender_has_reacted() {
    let (mut bench, peer, _) = connected_with_ecn();
    let mut marked = peer.data(0, b"a");
    marked.ip.tos = ECN_MASK;
    let packets = [
        marked,
        peer.data(1, b"b"),
        flagged(peer.data(2, b"c"), false, true),
    ];
    let answers = packets.map(|packet| bench.exchange(packet).remove(0));
    assert_eq!(
        answers.map(|ack| (ack.header.ece, ack.ip.tos)),
        [(true, 0), (true, 0), (false, 0)]
    );
}

#[test]
fn echoes_cost_the_window_once_in_a_round_trip_and_no_retransmission() {
    let (mut bench, peer, id) = connected_with_ecn();
    bench.send(id, 50 * MSS);
    for acked in [2000, 6000, 10_000] {
        bench.inject(flagged(peer.ack(acked), true, false));
    }
    let packets = bench.output();
    assert_eq!(peer.ranges(&packets), [(10_000, 11_000), (11_000, 17_000)]);
    assert!(packets[0].header.cwr && !packets[1].header.cwr);
    assert_eq!(bench.tcp.counters().congestion_echoes, 1);
    assert!(
        bench
            .wait(secs(1))
            .iter()
            .skip(2)
            .all(|resent| resent.ip.tos == 0)
    );
}

#[test]
fn every_packet_of_a_connection_has_its_tos_and_ttl() {
    for flow in [
        Peer::new(1).flow,
        flow("[2001:db8::1]:80", "[2001:db8::2]:1"),
    ] {
        let (mut bench, mut peer) = (
            Bench::new(),
            Peer {
                flow,
                ..Peer::new(1)
            },
        );
        let options = Options {
            tos: 0xb8 | ECN_MASK,
            ttl: 255,
            ..Options::default()
        };
        bench.tcp.set_listener_options(bench.listener, options);
        let mut packets = bench.exchange(peer.syn());
        let id = bench.accept(&mut peer);
        packets.extend(bench.exchange(peer.data(5, b"early")));
        packets.extend(bench.send(id, 1));
        bench.tcp.close(id);
        packets.extend(bench.output());
        packets.extend(bench.exchange(peer.fin(0, 2)));
        packets.extend(bench.exchange(peer.fin(0, 2)));
        assert!(packets.len() >= 6);
        assert!(
            packets
                .iter()
                .all(|packet| (packet.ip.tos, packet.ip.ttl) == (0xb8, 255))
        );
    }
}

#[test]
fn fixed_buffer_sizes_hold_and_can_be_changed() {
    let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
    let options = Options {
        receive_buffer: Some(8000),
        send_buffer: Some(1),
        ..Options::default()
    };
    bench.tcp.set_listener_options(bench.listener, options);
    let id = bench.accept(&mut peer);
    assert_eq!(
        peer.acked(&bench.exchange(peer.data(0, &[0; 9000]))),
        Some(8000)
    );
    assert_eq!(bench.tcp.write(id, &[0; 9000]), Ok(4096));
    bench.output();
    bench.events();
    bench.set(id, |options| options.receive_buffer = Some(20_000));
    assert_eq!(bench.output()[0].header.window, 12_000);
    bench.set(id, |options| options.send_buffer = Some(5000));
    assert_eq!(bench.events().len(), 1);
    assert_eq!(bench.tcp.write(id, &[0; 9000]), Ok(904));
}

#[test]
fn a_send_buffer_that_was_made_too_small_tells_when_it_has_room() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 5000);
    bench.set(id, |options| options.send_buffer = Some(4096));
    assert!(!bench.tcp.is_writable(id));
    bench.inject(peer.ack(5000));
    assert_eq!(bench.events().len(), 1);
}

#[test]
fn quickack_sends_a_delayed_acknowledgement() {
    let (mut bench, peer, id) = Bench::connected();
    assert!(bench.tcp.quickack(id));
    bench.tcp.set_quickack(id, false);
    assert!(bench.exchange(peer.data(0, b"a")).is_empty());
    bench.tcp.set_quickack(id, true);
    assert_eq!(peer.acked(&bench.output()), Some(1));
}
