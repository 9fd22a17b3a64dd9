//! What the ends may rely on, though each talks only to the proxy.

use usnet_packet::{ETHERNET_LEN, Offload, ip, protocol};

use super::reported::stall;
use super::world::{Frame, HOP, PORT};
use super::*;
use crate::{Hop, Proxy};

const KERNEL: End = End::Kernel;
const PEER: End = End::Peer;

fn recorded(world: &mut World, to: End) -> Vec<Frame> {
    let record = world.record.replace(Vec::new()).unwrap();
    record.into_iter().filter(|frame| frame.is_to(to)).collect()
}

/// The ICMP error by which the side of the end that `frame` was for turns it back.
fn turn_back(frame: &Frame, kind: u8, code: u8, mtu: u32) -> Frame {
    let parsed = frame.parsed();
    let protocol = parsed.layout().version().icmp();
    let header = ip::Header::new(parsed.destination(), parsed.source(), protocol);
    let quote = &frame.bytes[ETHERNET_LEN..parsed.layout().payload_offset()];
    let parts = [&[kind, code, 0, 0], &mtu.to_be_bytes(), quote];
    Frame {
        is_from_proxy: false,
        bytes: header.frame(parsed.destination_mac(), parsed.source_mac(), &parts),
        offload: Offload::NONE,
        ..*frame
    }
}

#[test]
fn the_kernel_accepts_only_when_the_peer_has_proved_itself() {
    let mut world = World::new();
    world.loses = Box::new(|frame| frame.is_to(PEER));
    let (flow, listener) = (world.flow(PEER, PORT), world.listeners[KERNEL as usize]);
    world.dial(PEER, flow);
    world.run_for(secs(10));
    assert!(!world.stack(KERNEL).can_accept(listener));
    world.loses = Box::new(|_| false);
    world.run_until(secs(10), |world| world.stack(KERNEL).can_accept(listener));
}

#[test]
fn our_syn_is_repeated_only_when_the_kernel_repeats_its_own() {
    let mut world = World::new();
    world.loses = Box::new(|frame| frame.is_to(PEER));
    world.record = Some(Vec::new());
    let flow = world.flow(KERNEL, PORT);
    let id = world.dial(KERNEL, flow);
    world.run_for(secs(4));
    world.stack(KERNEL).close(id);
    world.run_until(secs(130), |world| world.proxy.connections() == 0);
    assert_eq!(recorded(&mut world, PEER).len(), 3);
}

#[test]
fn an_icmp_error_fails_a_connect_from_either_end_and_nothing_later() {
    for (from, is_v6) in ENDS.into_iter().flat_map(|end| [(end, false), (end, true)]) {
        let (kind, code) = if is_v6 { (1, 1) } else { (3, 13) };
        let mut world = World::with(Settings::default(), is_v6);
        let pair = world.connect(from);
        world.run_for(ms(5));
        world.loses = Box::new(move |frame| frame.is_to(from.other()));
        world.record = Some(Vec::new());
        world.stack(from).write(pair.at(from), b"data").unwrap();
        let flow = world.flow(from, PORT);
        let id = world.dial(from, flow);
        world.run_for(ms(5));
        for frame in recorded(&mut world, from.other()) {
            world.carry(turn_back(&frame, kind, code, 0));
        }
        world.run_for(ms(5));
        assert_eq!(
            world.stack(from).take_error(id),
            Some(Error::HostUnreachable)
        );
        let mut errors = recorded(&mut world, from);
        errors.retain(|frame| !frame.parsed().is(protocol::TCP));
        let [error] = &errors[..] else {
            panic!("{} errors", errors.len());
        };
        assert_eq!(error.parsed().transport()[..2], [kind, code]);
        world.loses = Box::new(|_| false);
        assert_eq!(world.read(pair, from.other(), secs(1)), Ok(4));
    }
}

#[test]
fn each_leg_obeys_its_own_too_big() {
    for to in ENDS {
        let mut world = World::new();
        let pair = world.connect(PEER);
        world.loses = Box::new(move |frame| {
            let size = usize::from(frame.offload.segment_size);
            let size = if size > 0 {
                size
            } else {
                frame.parsed().payload_len()
            };
            frame.is_to(to) && size > 1000 - 52
        });
        world.record = Some(Vec::new());
        let mut stream = Stream::new(pair, to.other(), 10_000);
        stall(&mut world, &mut stream, ms(2));
        let frames = recorded(&mut world, to);
        let large = frames
            .iter()
            .find(|frame| frame.parsed().payload_len() > 1000);
        world.carry(turn_back(large.unwrap(), 3, 4, 1000));
        world.run_until(ms(50), |world| stream.advance(world));
        let mut frames = recorded(&mut world, to.other()).into_iter();
        assert!(frames.all(|frame| frame.parsed().is(protocol::TCP)));
    }
}

#[test]
fn a_fin_is_acknowledged_when_the_peer_has_everything() {
    let mut world = World::new();
    let (pair, is_flushed) = (world.connect(KERNEL), usnet_tcp::Tcp::<()>::is_flushed);
    let (id, mut stream) = (pair.at(KERNEL), Stream::new(pair, KERNEL, 200_000));
    stall(&mut world, &mut stream, ms(100));
    world.stack(KERNEL).close(id);
    world.run_for(secs(30));
    assert!(!is_flushed(world.stack(KERNEL), id));
    world.run_until(ms(100), |world| stream.read(world));
    world.run_until(ms(5), |world| is_flushed(world.stack(KERNEL), id));
}

#[test]
fn a_slow_reader_outlasts_the_kernels_closed_socket() {
    let mut world = World::new();
    let pair = world.connect(KERNEL);
    let small = options(|it| it.receive_buffer = Some(8192));
    world.stack(PEER).set_options(pair.at(PEER), small);
    let mut stream = Stream::new(pair, KERNEL, 250_000);
    stall(&mut world, &mut stream, ms(100));
    world.stack(KERNEL).close(pair.at(KERNEL));
    while !stream.read(&mut world) {
        world.run_for(secs(20));
    }
    assert!(world.now > secs(300));
    assert_eq!(world.read(pair, PEER, secs(1)), Ok(0));
    assert_eq!(world.stack(KERNEL).counters().undelivered, 0);
}

#[test]
fn the_user_timeout_works_from_the_write_after_the_peer_is_overdue() {
    let mut world = World::new();
    let pair = world.connect(KERNEL);
    let id = pair.at(KERNEL);
    (world.stack(KERNEL)).set_options(id, options(|it| it.user_timeout = Some(secs(5))));
    world.run_for(ms(5));
    world.loses = Box::new(|frame| frame.end == PEER);
    world.stack(KERNEL).write(id, b"first").unwrap();
    world.run_for(secs(1));
    world.stack(KERNEL).write(id, b"second").unwrap();
    assert_eq!(world.read(pair, KERNEL, ms(5100)), Err(Error::TimedOut));
}

#[test]
fn a_closed_window_is_kept_only_while_the_peer_answers() {
    let mut world = World::new();
    let pair = world.connect(KERNEL);
    let mut stream = Stream::new(pair, KERNEL, 4 << 20);
    stall(&mut world, &mut stream, secs(3600));
    world.loses = Box::new(|frame| frame.end == PEER);
    assert!(world.read(pair, KERNEL, secs(1100)).is_err());
    world.run_until(secs(3), |world| world.proxy.connections() == 0);
}

#[test]
fn a_vanished_kernel_is_given_up() {
    let mut world = World::new();
    let pair = world.connect(PEER);
    world.loses = Box::new(|frame| frame.end == KERNEL);
    assert_eq!(
        world.read(pair, PEER, secs(1000)),
        Err(Error::ConnectionReset)
    );
    assert_eq!(world.proxy.counters().inner_timeouts, 1);
}

#[test]
fn a_socket_that_the_kernel_dropped_in_silence_is_found_out() {
    let mut world = World::new();
    let pair = world.connect(PEER);
    world.loses = Box::new(|frame| frame.end == KERNEL);
    world.stack(KERNEL).abort(pair.at(KERNEL));
    world.run_for(ms(5));
    world.loses = Box::new(|_| false);
    assert_eq!(
        world.read(pair, PEER, secs(61)),
        Err(Error::ConnectionReset)
    );
}

#[test]
fn a_flow_can_be_used_again_at_once_whoever_closed_it() {
    for (from, closer) in ENDS
        .into_iter()
        .flat_map(|end| ENDS.map(|closer| (end, closer)))
    {
        let mut world = World::new();
        let flow = world.flow(from, PORT);
        for _ in 0..5 {
            let start = world.now;
            let pair = world.connect_flow(from, flow);
            assert!(world.now - start < ms(5));
            world.transfer(pair, from, 100_000);
            world.stack(closer).close(pair.at(closer));
            assert_eq!(world.read(pair, closer.other(), ms(5)), Ok(0));
            world.stack(closer.other()).close(pair.at(closer.other()));
            world.run_for(ms(2));
        }
    }
}

#[test]
fn a_socket_left_by_an_earlier_proxy_makes_way_for_a_new_syn() {
    let mut world = World::new();
    let flow = world.flow(PEER, PORT);
    let old = world.connect_flow(PEER, flow);
    world.loses = Box::new(|_| true);
    world.stack(PEER).abort(old.at(PEER));
    world.run_for(ms(5));
    world.loses = Box::new(|_| false);
    world.proxy = Proxy::new(Settings::default(), [8; 16]);
    let start = world.now;
    world.connect_flow(PEER, flow);
    assert!(world.now - start < ms(5));
    assert_eq!(world.read(old, KERNEL, ms(1)), Err(Error::ConnectionReset));
}

#[test]
fn an_unknown_connection_is_reset_on_both_legs_whoever_speaks() {
    for speaker in ENDS {
        let mut world = World::new();
        let pair = world.connect(PEER);
        world.run_for(ms(5));
        world.proxy = Proxy::new(Settings::default(), [8; 16]);
        world
            .stack(speaker)
            .write(pair.at(speaker), b"hello")
            .unwrap();
        for end in ENDS {
            assert_eq!(world.read(pair, end, ms(5)), Err(Error::ConnectionReset));
        }
    }
}

#[test]
fn an_ended_connection_clears_its_row() {
    let mut world = World::new();
    for pair in ENDS.map(|from| world.connect(from)) {
        world.run_for(ms(5));
        world.stack(PEER).abort(pair.at(PEER));
    }
    world.run_for(ms(5));
    let rows = std::iter::from_fn(|| world.proxy.next_change());
    assert_eq!(rows.map(|(_, row)| row).collect::<Vec<_>>(), [None; 2]);
}

#[test]
fn the_wire_follows_the_kernels_route_and_marks() {
    let mut world = World::new();
    let pair = world.connect(PEER);
    let hop = Hop {
        link: 3,
        local: [2; 6],
        next_hop: [4; 6],
    };
    world.proxy.set_mtu(3, 1300);
    world.hops[KERNEL as usize] = hop;
    let marked = options(|it| (it.ttl, it.tos) = (9, 46 << 2));
    world.stack(KERNEL).set_options(pair.at(KERNEL), marked);
    world.record = Some(Vec::new());
    world.transfer(pair, KERNEL, 100_000);
    for frame in world.record.take().unwrap() {
        let parsed = frame.parsed();
        if frame.is_to(PEER) {
            assert_eq!(Hop::of(Leg::Inner, frame.link, &parsed), hop);
            assert_eq!((parsed.hop_limit(), parsed.traffic_class() >> 2), (9, 46));
            assert!(frame.offload.segment_size <= 1300 - 52);
        } else if frame.is_to(KERNEL) {
            assert_eq!(Hop::of(Leg::Wire, frame.link, &parsed), HOP);
        }
    }
    let (_, summary) = world.proxy.next_change().unwrap();
    assert_eq!(summary.map(|it| (it.hop, it.inner_link)), Some((hop, 0)));
}

#[test]
fn data_that_the_kernel_has_handed_over_finds_a_new_next_hop() {
    let mut world = World::new();
    let pair = world.connect(KERNEL);
    world.run_for(secs(10));
    world.loses = Box::new(|frame| frame.is_to(PEER) && frame.bytes.starts_with(&HOP.next_hop));
    (world.stack(KERNEL).write(pair.at(KERNEL), b"request")).unwrap();
    world.run_for(ms(500));
    world.hops[KERNEL as usize].next_hop = [4; 6];
    assert_eq!(world.read(pair, PEER, secs(3)), Ok(7));
}

#[test]
fn a_repeated_syn_takes_the_kernels_new_next_hop() {
    let mut world = World::new();
    world.loses = Box::new(|frame| frame.is_to(PEER) && frame.bytes.starts_with(&HOP.next_hop));
    let (flow, listener) = (world.flow(KERNEL, PORT), world.listeners[PEER as usize]);
    world.dial(KERNEL, flow);
    world.run_for(ms(500));
    world.hops[KERNEL as usize].next_hop = [4; 6];
    world.run_until(secs(1), |world| world.stack(PEER).can_accept(listener));
}

#[test]
fn a_request_and_its_reply_cost_the_kernel_one_frame_each() {
    let mut world = World::new();
    let pair = world.connect(PEER);
    for round in 0..110 {
        if round == 10 {
            world.record = Some(Vec::new());
        }
        world.transfer(pair, PEER, 100);
        world.transfer(pair, KERNEL, 1000);
    }
    assert_eq!(recorded(&mut world, KERNEL).len(), 100);
}

#[test]
fn a_loss_amid_a_stream_is_repaired_without_a_timeout() {
    for from in ENDS {
        let mut world = World::new();
        let pair = world.connect(from);
        world.transfer(pair, from, 4 << 20);
        let mut frames = 0;
        world.loses = Box::new(move |frame| {
            let is_data = frame.end == KERNEL && frame.parsed().payload_len() > 0;
            frames += u32::from(is_data);
            is_data && frames == 5
        });
        let mut stream = Stream::new(pair, from, 4 << 20);
        world.run_until(ms(90), |world| stream.advance(world));
        let counters = world.proxy.counters();
        assert!(counters.inner_retransmissions + counters.inner_out_of_order > 0);
    }
}
