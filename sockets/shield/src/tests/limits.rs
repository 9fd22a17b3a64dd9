//! Floods, slow readers and frames that make no sense.

use usnet_packet::{ETHERNET_LEN, Offload, ip, protocol};
use usnet_tcp::Flow;
use usnet_tcp::proxying::Seq;

use super::world::{HOP, PORT, TRUSTED};
use super::*;
use crate::segment::Header;

/// Sends SYNs to `port` from addresses that never answer.
fn flood(world: &mut World, port: u16, count: u16) {
    for _ in 0..count {
        let remote = ([198, 51, 100, world.random.u8(1..)], world.random.u16(1..)).into();
        let local = (world.addresses[End::Kernel as usize], port).into();
        let syn = Header::new(SYN, Seq(world.random.u32(..)), Seq(0));
        let frame = syn.reply(Leg::Inner, &Flow { local, remote }, HOP).frame;
        (world.proxy).receive_from_wire(0, &frame, TRUSTED, world.now);
    }
}

fn flooded_world() -> World {
    let mut world = World::new();
    let peer = world.addresses[End::Peer as usize];
    world.loses = Box::new(move |it| it.is_to(End::Peer) && it.parsed().destination() != peer);
    world.record = Some(Vec::new());
    world
}

fn syns_to_kernel(world: &World) -> usize {
    let frames = world.record.iter().flatten();
    frames
        .filter(|frame| frame.is_to(End::Kernel) && frame.has(SYN))
        .count()
}

#[test]
fn a_flood_stays_outside_and_honest_peers_get_in() {
    let mut world = flooded_world();
    for _ in 0..10 {
        flood(&mut world, PORT, 500);
        let pair = world.connect(End::Peer);
        world.transfer(pair, End::Kernel, 10_000);
        world.transfer(pair, End::Peer, 10_000);
    }
    assert!(world.now < secs(2));
    assert_eq!(syns_to_kernel(&world), 64 + 10);
    assert_eq!(world.proxy.wire_counters().cookies_accepted, 10);
    world.run_until(secs(70), |world| world.proxy.connections() == 10);
    world.connect(End::Peer);
    assert_eq!(world.proxy.wire_counters().cookies_accepted, 10);
}

#[test]
fn a_flood_over_all_ports_is_bounded_too() {
    let mut world = flooded_world();
    (1..=3000).for_each(|port| flood(&mut world, port, 1));
    world.run_for(ms(5));
    assert_eq!(syns_to_kernel(&world), 1024);
}

#[test]
fn a_flooded_port_that_is_closed_still_refuses() {
    let mut world = flooded_world();
    for expected in [Error::ConnectionReset, Error::ConnectionRefused] {
        let flow = world.flow(End::Peer, PORT + 1);
        let id = world.dial(End::Peer, flow);
        world.run_for(Duration::from_micros(490));
        flood(&mut world, PORT + 1, 100);
        world.run_for(ms(5));
        assert_eq!(world.stack(End::Peer).take_error(id), Some(expected));
    }
}

#[test]
fn peers_that_netfilter_drops_cannot_fill_the_table_by_cookies() {
    let mut world = World::with(settings(|it| it.max_connections = 320), false);
    world.loses = Box::new(|frame| frame.is_to(End::Kernel));
    for _ in 0..500 {
        let flow = world.flow(End::Peer, PORT);
        let id = world.dial(End::Peer, flow);
        world.run_for(ms(2));
        let _ = world.stack(End::Peer).write(id, &vec![0; 200_000]);
    }
    world.run_for(ms(100));
    assert_eq!(world.proxy.connections(), 64 + 10);
    assert!(world.proxy.memory_used() <= 10 << 16);
    world.loses = Box::new(|_| false);
    world.connect(End::Kernel);
}

#[test]
fn one_syn_repeated_without_end_reaches_the_kernel_seldom() {
    let mut world = World::new();
    world.loses = Box::new(|frame| frame.is_to(End::Kernel));
    world.record = Some(Vec::new());
    for _ in 0..1000 {
        world.random.seed(1);
        flood(&mut world, PORT, 1);
        world.run_for(ms(1));
    }
    assert_eq!(syns_to_kernel(&world), 5);
}

#[test]
fn connections_past_the_limit_wait_for_room() {
    let mut world = World::with(settings(|it| it.max_connections = 2), false);
    let pairs = ENDS.map(|from| world.connect(from));
    let ids = ENDS.map(|from| {
        let flow = world.flow(from, PORT);
        world.dial(from, flow)
    });
    world.run_for(ms(5));
    assert_eq!(
        world.proxy.counters().dropped(Reason::TooManyConnections),
        2
    );
    for pair in pairs {
        world.stack(End::Peer).abort(pair.at(End::Peer));
    }
    world.run_for(secs(2));
    for end in ENDS {
        assert_eq!(world.stack(end).state(ids[end as usize]), State::Connected);
    }
}

#[test]
fn memory_stays_within_its_limit_with_slow_readers_at_either_end() {
    const LIMIT: usize = 2 << 20;
    for from in ENDS {
        let mut world = World::with(settings(|it| it.memory_limit = LIMIT), false);
        let pairs: Vec<_> = (0..40).map(|_| world.connect(from)).collect();
        let mut streams: Vec<_> = pairs
            .iter()
            .map(|&it| Stream::new(it, from, 600_000))
            .collect();
        let (end, mut most) = (world.now + secs(120), 0);
        world.run_until(secs(120), |world| {
            streams.iter_mut().for_each(|stream| stream.write(world));
            most = most.max(world.proxy.memory_used());
            world.now >= end
        });
        assert!((LIMIT * 3 / 4..=LIMIT).contains(&most), "{most}");

        let newcomer = world.connect(from);
        ENDS.into_iter()
            .for_each(|end| world.transfer(newcomer, end, 100_000));
        world.run_until(secs(600), |world| {
            assert!(world.proxy.memory_used() <= LIMIT);
            streams
                .iter_mut()
                .map(|it| it.advance(world))
                .filter(|is_done| !is_done)
                .count()
                == 0
        });
        world.run_for(secs(2));
        assert_eq!(world.proxy.memory_used(), 0);
    }
}

#[test]
fn signed_syns_are_dropped_and_counted() {
    let mut world = World::new();
    world.record = Some(Vec::new());
    for kind in [19, 29] {
        let mut tcp = [0; 40];
        tcp[..4].copy_from_slice(&[1, 1, 0, 179]);
        tcp[12..14].copy_from_slice(&[0xa0, SYN]);
        tcp[20..24].copy_from_slice(&[1, 1, kind, 18]);
        let [peer, kernel] = world.addresses;
        let frame =
            ip::Header::new(kernel, peer, protocol::TCP).frame(HOP.local, HOP.next_hop, &[&tcp]);
        (world.proxy).receive_from_kernel(0, &frame, Offload::NONE, world.now);
        (world.proxy).receive_from_wire(0, &frame, Offload::NONE, world.now);
    }
    world.run_for(ms(5));
    assert_eq!(world.proxy.counters().dropped(Reason::SignedSyn), 4);
    assert!(world.record.unwrap().is_empty());
}

/// The world checks the form of all that the kernel gets meanwhile.
#[test]
fn damaged_frames_from_either_leg_cause_no_panic() {
    for seed in 0..40 {
        let mut world = World::with(Settings::default(), seed % 2 == 0);
        world.random.seed(seed);
        world.record = Some(Vec::new());
        let pairs = ENDS.map(|from| world.connect(from));
        for _ in 0..300 {
            let (pair, end) = (
                pairs[world.random.usize(..2)],
                ENDS[world.random.usize(..2)],
            );
            let data = vec![0; world.random.usize(..4000)];
            let _ = world.stack(end).write(pair.at(end), &data);
            let record = world.record.as_ref().unwrap();
            let age = world.random.usize(..record.len()) >> world.random.u32(..8);
            let mut frame = record[record.len() - 1 - age].clone();
            let headers_len = frame.bytes.len().min(ETHERNET_LEN + 80);
            for _ in 0..world.random.u8(..3) {
                frame.bytes[world.random.usize(..headers_len)] ^= 1 << world.random.u8(..8);
            }
            match frame.end {
                End::Peer => (world.proxy).receive_from_wire(0, &frame.bytes, TRUSTED, world.now),
                End::Kernel => {
                    (world.proxy).receive_from_kernel(0, &frame.bytes, TRUSTED, world.now)
                }
            }
            world.run_for(Duration::from_micros(300));
        }
        assert_eq!(world.proxy.wire_counters().panics, 0);
    }
}
