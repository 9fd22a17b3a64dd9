//! Peers that overrun, forge or contradict themselves.

use std::net::Shutdown;

use super::peer::{Bench, MSS, Peer, controls};
use super::{config, ms, secs};
use crate::segment::Control;
use crate::seq::{Seq, Span};
use crate::{Blocked, Error, Link, Packet, State};

fn with_buffer(size: usize) -> Bench {
    let mut config = config();
    config.receive_buffer = size;
    Bench::with(config)
}

#[test]
fn data_beyond_the_window_is_dropped() {
    // With its first segment last, all of it waits for reassembly.
    for first in [0, 1] {
        let (mut bench, mut peer) = (with_buffer(1 << 16), Peer::new(1));
        let id = bench.accept(&mut peer);
        for index in (first..200).chain(0..200) {
            bench.inject(peer.data(index * 1400, &[1; 1400]));
        }
        assert_eq!(peer.acked(&bench.output()), Some(65_535));
        assert_eq!(bench.read(id).unwrap().len(), 65_535);
        assert_eq!(bench.tcp.counters().panics, 0);
    }
}

#[test]
fn more_holes_than_can_be_tracked_are_acknowledged_and_filled() {
    let (mut bench, peer, id) = Bench::connected();
    let stream: Vec<u8> = (0..200).collect();
    let byte = |offset: u32| peer.data(offset, &stream[offset as usize..][..1]);
    for offset in (1..200).step_by(2) {
        assert_eq!(peer.acked(&bench.exchange(byte(offset))), Some(0));
    }
    (0..200).for_each(|offset| bench.inject(byte(offset)));
    assert_eq!(bench.read(id).unwrap(), stream);
}

#[test]
fn a_fin_behind_data_that_did_not_fit_does_not_end_the_stream() {
    let (mut bench, mut peer) = (with_buffer(5000), Peer::new(1));
    let id = bench.accept(&mut peer);
    bench.inject(peer.data(0, &[1; 4000]));
    let last = peer.segment(Control::Fin, 4000, 0, &[2; 1400]);
    assert_eq!(peer.acked(&bench.exchange(last.clone())), Some(5000));
    assert_eq!(bench.read(id).unwrap().len(), 5000);
    assert_eq!(bench.read(id), Err(Error::WouldBlock));
    bench.output();
    assert_eq!(peer.acked(&bench.exchange(last)), Some(5401));
    assert_eq!(bench.read(id).unwrap(), [2; 400]);
    assert_eq!(bench.read(id).unwrap(), []);
}

#[test]
fn a_fast_retransmission_waits_for_room_on_the_link() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 5 * MSS);
    bench.ring.room = 0;
    bench.now += ms(1);
    bench.exchange(peer.sack(0, &[(MSS, 5 * MSS)]));
    assert!(bench.tcp.wants_transmit());
    bench.ring.room = usize::MAX;
    assert_eq!(peer.ranges(&bench.output()), [(0, MSS)]);
    assert!(peer.ranges(&bench.wait(secs(1))).contains(&(0, MSS)));
}

#[test]
fn data_cut_off_by_a_shrunk_window_is_sent_again() {
    for closed_for in [ms(1), secs(5)] {
        let (mut bench, mut peer, id) = Bench::connected();
        bench.send(id, 2 * MSS);
        peer.window = 0;
        bench.inject(peer.ack(MSS));
        assert_eq!(peer.ranges(&bench.wait(closed_for)), []);
        peer.window = 100;
        bench.inject(peer.ack(MSS));
        assert!(peer.ranges(&bench.wait(secs(1))).contains(&(MSS, 2 * MSS)));
    }
}

#[test]
fn a_lost_fin_is_sent_again_after_duplicate_acknowledgements() {
    for sack in [false, true] {
        let (mut bench, mut peer) = (Bench::new(), Peer::new(1));
        peer.offer.sack = sack;
        let id = bench.accept(&mut peer);
        bench.tcp.shutdown(id, Shutdown::Write).unwrap();
        assert_eq!(controls(&bench.output()), [Control::Fin]);
        for _ in 0..4 {
            bench.exchange(peer.ack(0));
        }
        assert!(controls(&bench.wait(ms(300))).contains(&Control::Fin));
    }
}

#[test]
fn large_sends_work_in_both_families() {
    for flow in [
        Peer::new(1).flow,
        super::flow("[2001:db8::1]:80", "[2001:db8::2]:1"),
    ] {
        let (mut bench, mut peer) = (
            Bench::new(),
            Peer {
                flow,
                ..Peer::new(1)
            },
        );
        let id = bench.accept(&mut peer);
        let packets = bench.send(id, 8 * MSS);
        assert_eq!(peer.ranges(&packets), [(0, 8 * MSS)]);
        assert_eq!(u32::from(packets[0].segment_size), MSS);
    }
}

#[test]
fn only_a_reset_with_the_exact_sequence_number_counts() {
    let (mut bench, peer, id) = Bench::connected();
    assert!(bench.exchange(peer.reset(1 << 20)).is_empty());
    assert_eq!(peer.acked(&bench.exchange(peer.reset(1))), Some(0));
    assert!(bench.exchange(peer.reset(2)).is_empty(), "rate limit");
    assert_eq!(bench.tcp.state(id), State::Connected);
    assert!(bench.exchange(peer.reset(0)).is_empty());
    assert_eq!(bench.read(id), Err(Error::ConnectionReset));
}

#[test]
fn an_ignored_reset_is_followed_by_one_sign_of_life() {
    let (mut bench, peer, _) = Bench::connected();
    for offset in [1 << 20, 1, 2] {
        bench.exchange(peer.reset(offset));
    }
    let later = bench.wait(secs(4));
    assert_eq!(controls(&later), [Control::None]);
}

#[test]
fn a_syn_on_an_open_connection_is_challenged() {
    let (mut bench, mut peer, id) = Bench::connected();
    let start = peer.start;
    peer.start += 12_345;
    let answer = bench.exchange(peer.syn());
    assert_eq!(controls(&answer), [Control::None]);
    assert_eq!(answer[0].header.ack, Some(start));
    assert_eq!(bench.tcp.state(id), State::Connected);
}

#[test]
fn data_needs_a_plausible_acknowledgement_number_but_not_the_latest() {
    let (mut bench, peer, id) = Bench::connected();
    bench.send(id, 100);
    bench.inject(peer.ack(100));
    for acked in [101, 1 << 30, 3 << 30, u32::MAX - 10] {
        bench.inject(peer.segment(Control::Psh, 0, acked, b"forged"));
    }
    bench.inject(peer.segment(Control::Psh, 0, 50, b"late"));
    assert_eq!(bench.read(id).unwrap(), b"late");
}

#[test]
fn a_panic_ends_its_own_connection_only() {
    struct Trap;
    impl Link<()> for Trap {
        fn send(&mut self, context: Option<&mut ()>, packet: &Packet<'_>) -> Result<(), Blocked> {
            assert!(
                context.is_none() || packet.flow.remote.port() != 1,
                "a planted fault"
            );
            Ok(())
        }
    }
    let (mut bench, _, doomed) = Bench::connected();
    let mut peer = Peer::new(2);
    let other = bench.accept(&mut peer);
    bench.tcp.write(doomed, b"x").unwrap();
    bench.tcp.transmit(bench.now, &mut Trap);
    assert_eq!(bench.read(doomed), Err(Error::ConnectionAborted));
    assert_eq!(bench.tcp.counters().panics, 1);
    bench.inject(peer.data(0, b"alive"));
    assert_eq!(bench.read(other).unwrap(), b"alive");
}

#[test]
fn arbitrary_bytes_are_counted_and_dropped() {
    let (mut bench, peer, id) = Bench::connected();
    let (from, to) = (peer.flow.remote.ip(), peer.flow.local.ip());
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..20_000 {
        let mut bytes = vec![0; random.usize(..80)];
        random.fill(&mut bytes);
        bench.tcp.receive(bench.now, from, to, &bytes);
    }
    let counters = bench.tcp.counters();
    assert_eq!(counters.malformed + counters.no_connection, 20_000);
    assert_eq!(bench.tcp.state(id), State::Connected);
}

/// The peer knows the sequence numbers, and aims near every edge.
#[test]
fn no_peer_causes_a_panic_or_keeps_a_closed_connection_alive() {
    for seed in 0..1500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut bench, mut peer) = (with_buffer(1 << random.u32(12..18)), Peer::new(1));
        peer.offer.mss = Some(random.u16(..) >> random.u32(..16));
        peer.offer.sack = random.u8(..4) > 0;
        peer.clock = random.bool().then_some(0);
        let id = match random.u8(..8) {
            0 => bench.connect(&mut peer),
            _ => bench.accept(&mut peer),
        };
        let (mut seq, mut ack) = (peer.start, peer.stack_start);
        for _ in 0..120 {
            for packet in bench.wait(ms(1 << random.u32(..9)) / 8) {
                seq = packet.header.ack.unwrap_or(seq);
                ack = packet.header.seq;
            }
            let _ = match random.u8(..60) {
                0 => bench.tcp.shutdown(id, Shutdown::Write),
                1..12 => bench.read(id).map(drop),
                12..24 => bench
                    .tcp
                    .write(id, &[0; 9000][..random.usize(..9000)])
                    .map(drop),
                _ => Ok(()),
            };
            peer.clock = peer
                .clock
                .map(|clock| clock.wrapping_add_signed(random.i32(-3..20)));
            bench.inject(hostile_segment(&mut random, &peer, seq, ack));
        }
        assert_eq!(bench.tcp.counters().panics, 0, "seed {seed}");
        let is_silent = bench.wait(secs(1)).is_empty() && bench.wait(secs(121)).is_empty();
        assert!(
            !is_silent || bench.tcp.is_flushed(id),
            "seed {seed}: no timer runs"
        );
        bench.tcp.close(id);
        bench.wait(secs(300));
        assert!(bench.was_released(), "seed {seed}");
        assert_eq!(bench.tcp.memory_used(), 0, "seed {seed}");
    }
}

fn hostile_segment(random: &mut fastrand::Rng, peer: &Peer, seq: Seq, ack: Seq) -> super::Wired {
    let mut near = |seq: Seq| match random.u32(..24) {
        bits @ 0..8 => seq + random.u32(..2 << (2 * bits)),
        bits @ 8..12 => seq - random.u32(..2 << (4 * (bits - 8))),
        12 => seq + (1 << 31) - random.u32(..3),
        _ => seq,
    };
    let mut segment = peer.ack(0);
    (segment.header.seq, segment.header.ack) = (near(seq), Some(near(ack)));
    let sacks = [(); 3].map(|()| Span {
        start: near(ack),
        end: near(ack),
    });
    segment.header.sacks = sacks.map(|span| random.bool().then_some(span));
    segment.header.window = random.u16(..) >> random.u32(..16);
    segment.header.control = match random.u8(..200) {
        0 => Control::Rst,
        1..4 => Control::Fin,
        4..10 => Control::Syn,
        _ => Control::None,
    };
    segment.data = vec![0; random.usize(..30_000) >> random.u32(..24)];
    segment
}
