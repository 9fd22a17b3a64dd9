//! A first datagram or connect waits for the daemon's answer, however late that is.

use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::Stack;
use usnet_sockets::userspace::TcpStream;

use super::network;
use crate::{kernel_udp, next_datagram, our_udp};

/// Runs `work` while the daemon is stopped for `pause`.
fn while_stopped(net: &Network, pause: Duration, work: impl FnOnce() + Send) {
    net.daemon().pause();
    thread::scope(|scope| {
        scope.spawn(work);
        thread::sleep(pause);
        net.daemon().resume();
    });
}

#[test]
#[ignore = "needs iproute2"]
fn a_late_answer_may_leave_a_datagram_to_the_kernel() {
    isolated(|| {
        let net = network();
        let stack = Stack::builder().other_interfaces(true).build().unwrap();
        let (socket, tunnel) = (
            stack.udp_bind("0.0.0.0:0").unwrap(),
            net.client.wire("tunnel"),
        );
        while_stopped(&net, Duration::from_millis(1500), || {
            socket.send_to(b"first", "198.51.100.66:9").unwrap();
        });
        tunnel.expect("the datagram", |frame| packet::contains(frame, b"first"));
    });
}

#[test]
fn a_sender_waits_when_no_more_datagrams_can() {
    isolated(|| {
        let net = Network::tap().start();
        let socket = our_udp("0.0.0.0:0");
        socket.set_nonblocking(true).unwrap();
        net.daemon().pause();
        let is_taken = |_: &u32| socket.send_to(&[0; 1000], (CLIENT_V4, 9)).is_ok();
        assert!((100..1000).contains(&(0..1000).take_while(is_taken).count()));
        let mut counters = Stack::global().unwrap().counters().into_iter();
        assert!(counters.any(|it| it == ("send_queue_full", 0)));
        net.daemon().resume();
    });
}

#[test]
fn a_neighbour_is_not_blamed_for_the_daemons_silence() {
    isolated(|| {
        let net = Network::tap().start();
        let (socket, theirs) = (our_udp("0.0.0.0:0"), kernel_udp(&net.client, "0.0.0.0:7"));
        socket.connect((CLIENT_V4, 7)).unwrap();
        while_stopped(&net, Duration::from_secs(4), || {
            socket.send(b"first").unwrap();
        });
        assert_eq!(next_datagram!(theirs).0, b"first");
    });
}

#[test]
fn a_connect_to_a_new_peer_outlasts_a_restart() {
    isolated(|| {
        let mut net = Network::tap().start();
        let (socket, echo) = (our_udp("0.0.0.0:0"), net.client.kernel_echo((CLIENT_V6, 0)));
        net.kill_daemon();
        thread::sleep(Duration::from_millis(100));
        let stream = thread::spawn(move || TcpStream::connect(echo));
        let connected = thread::spawn(move || socket.connect((Ipv4Addr::new(192, 0, 2, 3), 7)));
        thread::sleep(Duration::from_millis(200));
        net.start_daemon();
        connected.join().unwrap().unwrap();
        check_echo(&stream.join().unwrap().unwrap(), 1, 1000);
    });
}
