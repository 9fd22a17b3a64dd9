//! The library follows the daemon's restarts and the host's addresses.

use std::io;
use std::net::Ipv4Addr;
use std::thread;

use usnet_hw_tests::*;
use usnet_sockets::Stack;
use usnet_sockets::userspace::{TcpListener, TcpStream};
use usnet_tapdev::Address;

use crate::{address, connection, kernel_udp, next_datagram, our_udp};

pub(crate) fn exchange(ours: &TcpStream, theirs: &std::net::TcpStream) {
    send_pattern(ours, 1, 5000);
    expect_pattern(theirs, 1, 5000);
    send_pattern(theirs, 2, 5000);
    expect_pattern(ours, 2, 5000);
}

#[test]
fn everything_is_claimed_again_after_a_restart() {
    isolated(|| {
        let mut net = Network::tap().start();
        let listener = TcpListener::bind("[::]:7000").unwrap();
        let (orphan, orphans_peer) = connection(&net);
        let echo = net.client.kernel_echo((CLIENT_V4, 0));
        let outgoing = TcpStream::connect(echo).unwrap();
        let own = Stack::builder().address("192.0.2.9/24".parse().unwrap());
        let from_own = own
            .background_thread(false)
            .build()
            .unwrap()
            .tcp_connect(echo)
            .unwrap();
        let (ours, theirs) = (
            our_udp("0.0.0.0:7000"),
            kernel_udp(&net.client, "192.0.2.2:0"),
        );
        let group = Ipv4Addr::new(233, 252, 0, 1);
        ours.join_multicast_v4(&group, &SERVER_V4).unwrap();
        theirs.send_to(b"queued", (SERVER_V4, 7000)).unwrap();
        ours.peek(&mut []).unwrap();

        net.kill_daemon();
        let refusal = TcpListener::bind("0.0.0.0:7001").unwrap_err().to_string();
        assert!(refusal.contains(CONTROL_SOCKET), "{refusal}");
        ours.send_to(b"lost", (CLIENT_V4, 9)).unwrap();
        send_pattern(&orphan, 3, 100);
        net.start_daemon();

        expect_pattern(&orphans_peer, 3, 100);
        exchange(&orphan, &orphans_peer);
        check_echo(&outgoing, 4, 100_000);
        check_echo(&from_own, 5, 100_000);
        let new = net.client.connect((SERVER_V6, 7000));
        exchange(&listener.accept().unwrap().0, &new);
        theirs.send_to(b"group", (group, 7000)).unwrap();
        assert_eq!(next_datagram!(ours).0, b"queued");
        assert_eq!(next_datagram!(ours).0, b"group");
    });
}

#[test]
fn a_batch_may_stay_lent_across_a_restart() {
    isolated(|| {
        let mut net = Network::tap().start();
        let (ours, theirs) = (
            our_udp("0.0.0.0:7000"),
            kernel_udp(&net.client, "0.0.0.0:0"),
        );
        let (stream, peer) = connection(&net);
        theirs.send_to(b"patient", (SERVER_V4, 7000)).unwrap();
        let served = ours.recv_batch(|batch| {
            net.kill_daemon();
            net.start_daemon();
            exchange(&stream, &peer);
            batch.for_each(usnet_sockets::Datagram::reply);
        });
        served.unwrap();
        assert_eq!(next_datagram!(theirs).0, b"patient");
    });
}

#[test]
fn new_addresses_serve_and_removed_ones_do_not() {
    isolated(|| {
        let net = Network::tap().start();
        let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                thread::spawn(move || io::copy(&mut &stream, &mut &stream));
            }
        });
        let (stack, second) = (
            Stack::global().unwrap(),
            "2001:db8:7::1/64".parse().unwrap(),
        );
        net.server
            .configure(KERNEL_INTERFACE, &["192.0.2.5/24", "2001:db8:7::1/64"]);
        net.client.configure(CABLE, &["2001:db8:7::2/64"]);
        eventually("the new address", || stack.addresses().contains(&second));
        check_echo(&net.client.connect(address("192.0.2.5:7000")), 1, 1000);
        let echo = net.client.kernel_echo(address("[2001:db8:7::2]:0"));
        let source = || TcpStream::connect(echo).unwrap().local_addr().unwrap().ip();
        assert_eq!(source(), second.addr());

        let index = net.server.link(KERNEL_INTERFACE).index;
        net.server
            .netlink()
            .delete_address(&Address::new(index, second))
            .unwrap();
        eventually("its removal", || !stack.addresses().contains(&second));
        assert_eq!(source(), SERVER_V6);
    });
}

#[test]
fn a_blocked_reader_hears_a_peer_that_speaks_first_after_a_restart() {
    isolated(|| {
        let mut net = Network::tap().start();
        let (ours, theirs) = connection(&net);
        let reader = thread::spawn(move || expect_pattern(&ours, 1, 100_000));
        net.stop_daemon();
        net.start_daemon();
        send_pattern(&theirs, 1, 100_000);
        reader.join().unwrap();
    });
}
