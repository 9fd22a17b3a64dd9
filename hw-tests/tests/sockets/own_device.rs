//! A stack with no daemon, on a TAP or macvtap of its own.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::{Datagram, Stack, StackBuilder};

use crate::{kernel_udp, next_datagram};

fn with_addresses(builder: StackBuilder) -> Stack {
    let builder = builder.address("192.0.2.1/24".parse().unwrap());
    (builder.address("2001:db8::1/64".parse().unwrap()).build()).unwrap()
}

/// The test's own kernel is the client.
fn on_tap(builder: StackBuilder) -> Stack {
    let stack = with_addresses(builder.tap("own"));
    Host::here().configure("own", &["192.0.2.2/24", "2001:db8::2/64"]);
    stack
}

fn echoes_both_ways(stack: &Stack, client: &Host) {
    let listener = stack.tcp_listen("[::]:7").unwrap();
    let far_port = client
        .kernel_echo("[::]:0".parse::<SocketAddr>().unwrap())
        .port();
    let pairs: [(IpAddr, IpAddr); 2] = [
        (SERVER_V4.into(), CLIENT_V4.into()),
        (SERVER_V6.into(), CLIENT_V6.into()),
    ];
    for (ours, theirs) in pairs {
        thread::scope(|scope| {
            scope.spawn(|| check_echo(&client.connect((ours, 7)), 1, 4 << 20));
            let (stream, peer) = listener.accept().unwrap();
            assert_eq!(peer.ip().to_canonical(), theirs);
            assert_eq!(io::copy(&mut &stream, &mut &stream).unwrap(), 4 << 20);
        });
        check_echo(&stack.tcp_connect((theirs, far_port)).unwrap(), 2, 4 << 20);
    }
}

#[test]
fn tcp_works_on_a_tap() {
    isolated(|| echoes_both_ways(&on_tap(Stack::builder()), &Host::here()));
}

#[test]
fn tcp_works_with_no_background_thread_and_no_offloads() {
    isolated(|| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        let builder = Stack::builder().background_thread(false).offloads(false);
        let stack = with_addresses(builder.tap("own"));
        assert_eq!(threads(), before);
        Host::here().configure("own", &["192.0.2.2/24", "2001:db8::2/64"]);
        echoes_both_ways(&stack, &Host::here());
    });
}

#[test]
fn a_macvtap_takes_an_interface_and_gives_it_back() {
    isolated(|| {
        let (server, client) = (Host::here(), Host::new("client"));
        server.join("card", &client, "far");
        client.configure("far", &["192.0.2.2/24", "2001:db8::2/64"]);
        echoes_both_ways(&with_addresses(Stack::builder().macvtap("card")), &client);

        server.configure("card", &["192.0.2.3/24"]);
        let kernel = server.kernel_echo(([192, 0, 2, 3], 0));
        check_echo(&client.connect(kernel), 3, 1000);
    });
}

#[test]
fn the_longest_datagrams_cross_in_fragments_and_closed_ports_refuse() {
    isolated(|| {
        let stack = on_tap(Stack::builder());
        let ours = stack.udp_bind("[::]:9").unwrap();
        for (address, len) in [
            (IpAddr::from(SERVER_V4), 65_507),
            (SERVER_V6.into(), 65_527),
        ] {
            let theirs = std::net::UdpSocket::bind("[::]:0").unwrap();
            theirs.connect((address, 9)).unwrap();
            let (mut sent, mut buffer) = (vec![0; len], vec![0; 1 << 16]);
            Pattern::new(4).fill(&mut sent);
            theirs.send(&sent).unwrap();
            let (len, from) = ours.recv_from(&mut buffer).unwrap();
            ours.send_to(&buffer[..len], from).unwrap();
            let len = theirs.recv(&mut buffer).unwrap();
            assert!(buffer[..len] == sent);

            theirs.connect((address, 10)).unwrap();
            theirs.send(b"anyone?").unwrap();
            let refusal = theirs.recv(&mut buffer).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
        }
        assert!(stack.counters().contains(&("closed_port", 2)));
    });
}

#[test]
fn a_reply_in_place_leaves_out_ethernets_padding() {
    isolated(|| {
        let stack = on_tap(Stack::builder());
        let ours = stack.udp_bind("0.0.0.0:7").unwrap();
        let theirs = kernel_udp(&Host::here(), "192.0.2.2:7000");
        // Only a reply to a known neighbour leaves in place.
        ours.send_to(b"first", (CLIENT_V4, 7000)).unwrap();
        next_datagram!(theirs);

        let mut frame = vec![0xff; 6];
        frame.extend([2, 0, 0, 0, 0, 9, 0x08, 0x00]);
        frame.extend(packet::udp((CLIENT_V4, 7000), (SERVER_V4, 7), b"hi"));
        frame.resize(60, 0);
        Host::here().wire("own").send(&frame);
        let served = ours.recv_batch(|batch| batch.for_each(Datagram::reply));
        served.unwrap();
        assert_eq!(next_datagram!(theirs).0, b"hi");
    });
}

#[test]
fn one_thread_serves_both_ends_of_a_connection_to_its_own_address() {
    isolated(|| {
        let stack = on_tap(Stack::builder().background_thread(false));
        let listener = stack.tcp_listen("0.0.0.0:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let mut client = stack.tcp_connect((SERVER_V4, port)).unwrap();
        client.write_all(b"hello").unwrap();
        drop(client);
        let (mut server, _) = eventually_some("the connection", || {
            stack.drive(Some(Duration::from_millis(10)));
            listener.accept().ok()
        });
        let mut text = String::new();
        server.read_to_string(&mut text).unwrap();
        assert_eq!(text, "hello");
    });
}

#[test]
#[ignore = "needs dnsmasq"]
fn dhcp_gives_an_address_and_a_router() {
    isolated(|| {
        let (server, router) = (Host::here(), Host::new("router"));
        server.join("card", &router, "far");
        router.configure("far", &["192.0.2.2/25"]);
        router.configure("lo", &["192.0.2.200/32"]);
        let _dhcp = router.start(&mut command(
            "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --leasefile-ro \
             --interface=far --dhcp-range=192.0.2.50,192.0.2.50,2m",
        ));
        let stack = Stack::builder().macvtap("card").dhcp().build().unwrap();
        assert_eq!(stack.addresses(), ["192.0.2.50/25".parse().unwrap()]);
        let beyond = router.kernel_echo(([192, 0, 2, 200], 0));
        check_echo(&stack.tcp_connect(beyond).unwrap(), 5, 1000);
    });
}
