//! A first datagram or connect waits for the daemon's answer, however late that is.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::thread;
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::Stack;
use usnet_sockets::userspace::TcpStream;

use super::{change, network};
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
#[ignore = "needs iproute2"]
fn hundreds_of_new_neighbours_take_one_route_and_keep_their_first_datagrams() {
    isolated(|| {
        let net = network();
        let peer = |it| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 1, it);
        let (socket, cable) = (our_udp("[::]:0"), net.cable());
        // A change of the host would void the answer, and one may still be under way.
        eventually("the link-local addresses", || {
            let listed = net
                .server
                .script("ip -6 address show scope link -tentative");
            listed.matches("inet6").count() == 3
        });
        change(&net, "", "link set vpn0 arp off");
        socket.send_to(b"first", (peer(0), 9)).unwrap();
        net.daemon().pause();
        for number in 1..300 {
            socket.send_to(b"first", (peer(number), 9)).unwrap();
        }
        let mut counters = Stack::global().unwrap().counters().into_iter();
        assert!(counters.any(|it| it == ("no_neighbour", 0)));
        socket.connect((peer(300), 9)).unwrap();
        net.daemon().resume();
        let found = format!(
            "neighbour replace {} dev usnet0 lladdr 02:00:00:00:09:01",
            peer(299)
        );
        change(&net, "-6", &found);
        cable.expect("the datagram", |frame| packet::contains(frame, b"first"));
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
