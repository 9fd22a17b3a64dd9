//! Faults that users of similar proxies have reported, each under the name of its report.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use usnet_tcp::Keepalive;

use super::world::PORT;
use super::*;

#[test]
fn tun2socks_320_closed_and_silent_ports_do_not_look_open() {
    for from in ENDS {
        let mut world = World::new();
        let closed = world.flow(from, PORT + 1);
        let id = world.dial(from, closed);
        world.run_until(ms(5), |world| {
            world.stack(from).state(id) != State::Connecting
        });
        assert_eq!(
            world.stack(from).take_error(id),
            Some(Error::ConnectionRefused)
        );

        world.loses = Box::new(move |frame| frame.is_to(from.other()));
        let silent = world.flow(from, PORT);
        let id = world.dial(from, silent);
        let took = world.run_until(secs(200), |world| {
            world.stack(from).state(id) != State::Connecting
        });
        assert_eq!(world.stack(from).take_error(id), Some(Error::TimedOut));
        assert_eq!(took.as_secs(), 127);
        world.run_until(secs(130), |world| world.proxy.connections() == 0);
    }
}

#[test]
fn gvisor_tap_vsock_127_aborted_handshakes_block_nothing() {
    for from in ENDS {
        let mut world = World::with(settings(|it| it.max_connections = 200), false);
        for _ in 0..100 {
            let flows: Vec<_> = (0..100).map(|_| world.flow(from, PORT)).collect();
            let ids: Vec<_> = flows
                .into_iter()
                .map(|flow| world.dial(from, flow))
                .collect();
            world.run_for(Duration::from_micros(10));
            ids.into_iter().for_each(|id| world.stack(from).close(id));
            world.run_for(ms(5));
            let listener = world.listeners[from.other() as usize];
            while let Ok((id, _)) = world.stack(from.other()).accept(listener) {
                world.stack(from.other()).close(id);
            }
        }
        assert_eq!(world.proxy.connections(), 0);
        let pair = world.connect(from);
        world.transfer(pair, from, 1000);
        assert_eq!(
            world.proxy.counters().dropped(Reason::TooManyConnections),
            0
        );
    }
}

#[test]
fn libslirp_12_a_half_close_lasts() {
    for end in ENDS {
        let mut world = World::new();
        let pair = world.connect(end);
        world
            .stack(end)
            .shutdown(pair.at(end), Shutdown::Write)
            .unwrap();
        assert_eq!(world.read(pair, end.other(), ms(5)), Ok(0));
        world.run_for(secs(3600));
        world.transfer(pair, end.other(), 10 << 20);
        world.stack(end.other()).close(pair.at(end.other()));
        assert_eq!(world.read(pair, end, ms(5)), Ok(0));
        world.run_until(ms(5), |world| world.proxy.connections() == 0);
    }
}

#[test]
fn podman_27179_a_fin_does_not_overtake_lost_data() {
    for from in ENDS {
        let mut world = World::new();
        let pair = world.connect(from);
        let (mut stream, mut seen) = (Stream::new(pair, from, 100_000), 0);
        world.loses = Box::new(move |frame| {
            let len = if frame.end == End::Kernel {
                frame.parsed().payload_len()
            } else {
                0
            };
            seen += len;
            len > 0 && seen == 100_000
        });
        stream.write(&mut world);
        world.run_for(ms(20));
        world.stack(from).close(pair.at(from));
        assert!(!stream.read(&mut world), "nothing was lost");
        world.run_until(secs(2), |world| stream.read(world));
        assert_eq!(world.read(pair, from.other(), secs(1)), Ok(0));
    }
}

#[test]
fn passt_191_a_reset_follows_the_data_and_stays_a_reset() {
    for from in ENDS {
        let mut world = World::new();
        let pair = world.connect(from);
        // The data is still in the proxy when the reset arrives.
        let mut is_first = true;
        world.loses = Box::new(move |frame| {
            let has_data = frame.is_to(from.other()) && frame.parsed().payload_len() > 0;
            has_data && std::mem::take(&mut is_first)
        });
        let mut stream = Stream::new(pair, from, 1000);
        stream.write(&mut world);
        world.run_for(Duration::from_micros(10));
        world.stack(from).abort(pair.at(from));
        world.run_until(secs(2), |world| stream.read(world));
        assert_eq!(
            world.read(pair, from.other(), ms(100)),
            Err(Error::ConnectionReset)
        );
        assert_eq!(world.proxy.connections(), 0);
    }
}

#[test]
fn passt_195_lost_syns_fins_and_window_updates_are_made_up_for() {
    for from in ENDS {
        let mut world = World::new();
        let kinds = Rc::new(RefCell::new(HashSet::new()));
        let (lost, mut is_closed) = (Rc::clone(&kinds), [false; 2]);
        world.loses = Box::new(move |frame| {
            if frame.end == End::Peer {
                return false;
            }
            let is_closed = &mut is_closed[usize::from(frame.is_from_proxy)];
            let was_closed = std::mem::replace(is_closed, frame.segment().header.window == 0);
            let kind = (frame.is_from_proxy, frame.has(SYN), frame.has(FIN));
            let is_victim = frame.has(SYN | FIN) || was_closed && !*is_closed;
            is_victim && lost.borrow_mut().insert(kind)
        });
        let pair = world.connect(from);
        for end in ENDS {
            let mut stream = Stream::new(pair, end, 4 << 20);
            stall(&mut world, &mut stream, secs(1));
            assert!(stream.written < stream.len);
            world.run_until(secs(10), |world| stream.advance(world));
            world
                .stack(end)
                .shutdown(pair.at(end), Shutdown::Write)
                .unwrap();
            assert_eq!(world.read(pair, end.other(), secs(2)), Ok(0));
        }
        world.run_until(secs(2), |world| world.proxy.connections() == 0);
        assert_eq!(kinds.borrow().len(), 6);
    }
}

/// The writer goes on for `span` while the reader does not.
pub(super) fn stall(world: &mut World, stream: &mut Stream, span: Duration) {
    let end = world.now + span;
    world.run_until(span, |world| {
        stream.write(world);
        world.now >= end
    });
}

#[test]
fn slirp4netns_350_fin_wait_2_ends() {
    let mut world = World::new();
    let pair = world.connect(End::Kernel);
    world.stack(End::Kernel).close(pair.at(End::Kernel));
    world.run_for(secs(50));
    assert_eq!(world.proxy.connections(), 1);
    world.run_until(secs(140), |world| world.proxy.connections() == 0);
    // As with Linux, the peer is not told until it writes.
    assert_eq!(
        world.stack(End::Peer).state(pair.at(End::Peer)),
        State::Connected
    );
}

#[test]
fn tailscale_4542_keepalives_tell_of_the_peer() {
    let mut world = World::new();
    let pair = world.connect(End::Kernel);
    let keepalive = Keepalive {
        idle: secs(100),
        interval: secs(30),
        probes: 4,
    };
    let id = pair.at(End::Kernel);
    (world.stack(End::Kernel)).set_options(id, options(|it| it.keepalive = Some(keepalive)));
    world.run_for(secs(3600));
    world.transfer(pair, End::Peer, 1);
    world.loses = Box::new(|frame| frame.end == End::Peer);
    let start = world.now;
    assert_eq!(
        world.read(pair, End::Kernel, secs(300)),
        Err(Error::TimedOut)
    );
    assert_eq!((world.now - start).as_secs(), 100 + 4 * 30);
}

#[test]
fn vpnkit_234_idle_connections_live_across_an_outage() {
    let mut world = World::new();
    let pair = world.connect(End::Kernel);
    world.run_for(secs(24 * 3600));
    world.loses = Box::new(|_| true);
    world.run_for(secs(600));
    // A new switch lets the peer in only once it has seen the flow.
    let mut has_flow = false;
    world.loses = Box::new(move |frame| {
        has_flow |= frame.is_to(End::Peer);
        frame.end == End::Peer && !has_flow
    });
    world.proxy.prompt_all();
    world.run_for(secs(24 * 3600));
    world.transfer(pair, End::Peer, 1000);
}

#[test]
fn podman_20170_a_zero_window_always_reopens() {
    for from in ENDS {
        let mut world = World::new();
        let (pair, to) = (world.connect(from), from.other());
        let small = options(|it| it.receive_buffer = Some(8192));
        world.stack(to).set_options(pair.at(to), small);
        let mut stream = Stream::new(pair, from, usize::MAX);
        for _ in 0..1000 {
            let span = ms(world.random.u64(5..3000));
            stall(&mut world, &mut stream, span);
            stream.read(&mut world);
            world.run_until(ms(5), |world| world.stack(to).is_readable(pair.at(to)));
        }
        assert!(stream.written > stream.read + (256 << 10));
    }
}

#[test]
fn podman_17703_frames_near_64_kib_pass() {
    for (from, is_v6) in ENDS.into_iter().flat_map(|end| [(end, false), (end, true)]) {
        let mut world = World::with(Settings::default(), is_v6);
        let pair = world.connect(from);
        world.transfer(pair, from, 2 << 20);
        for len in (64_200..65_600).step_by(7).chain(64_890..64_910) {
            world.transfer(pair, from, len);
        }
        assert_eq!(world.proxy.counters().inner_retransmissions, 0);
        assert_eq!(world.stack(End::Kernel).counters().retransmissions, 0);
    }
}

#[test]
fn passt_44_a_long_path_is_filled() {
    for from in ENDS {
        let mut world = World::new();
        world.paths[End::Peer as usize].delay = ms(50);
        let pair = world.connect(from);
        world.transfer(pair, from, 16 << 20);
        let start = world.now;
        world.transfer(pair, from, 32 << 20);
        // Windows of 4 MiB, which Linux has too, need eight round trips.
        assert!(world.now - start < ms(1100), "{:?}", world.now - start);
    }
}
