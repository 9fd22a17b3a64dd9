//! What the library puts on the wire, and what it does when it cannot.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};
use std::thread;
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::Stack;
use usnet_sockets::userspace::{TcpListener, TcpStream};

use crate::{connection, failure, kernel_udp, next_datagram, our_udp};

const TTL_OFFSET: usize = 22;

#[test]
fn each_time_to_live_is_sent_as_set() {
    isolated(|| {
        let net = Network::tap().start();
        let cable = net.cable();
        let ttl_of = |text: &[u8]| cable.expect("it", |f| packet::contains(f, text))[TTL_OFFSET];
        let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
        listener.set_ttl(11).unwrap();
        let _theirs = net.client.connect((SERVER_V4, 7000));
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(b"inherited").unwrap();
        assert_eq!(ttl_of(b"inherited"), 11);
        stream.set_ttl(12).unwrap();
        stream.write_all(b"changed").unwrap();
        assert_eq!(ttl_of(b"changed"), 12);

        let socket = our_udp("0.0.0.0:0");
        socket.set_ttl(13).unwrap();
        socket.set_multicast_ttl_v4(14).unwrap();
        for (to, ttl) in [(CLIENT_V4, 13), (Ipv4Addr::new(233, 252, 0, 1), 14)] {
            socket.send_to(b"datagram", (to, 7000)).unwrap();
            assert_eq!(ttl_of(b"datagram"), ttl);
        }
    });
}

#[test]
fn link_local_peers_come_with_their_interface() {
    isolated(|| {
        let net = Network::tap().start();
        net.server.configure(KERNEL_INTERFACE, &["fe80::1/64"]);
        net.client.configure(CABLE, &["fe80::2/64"]);
        let at = |ip: &str, host: &Host, interface| {
            let index = host.link(interface).index;
            SocketAddr::from(SocketAddrV6::new(ip.parse().unwrap(), 7000, 0, index))
        };
        let (ours, theirs) = (our_udp("[::]:7000"), kernel_udp(&net.client, "[::]:7000"));
        let peer = at("fe80::2", &net.server, KERNEL_INTERFACE);
        let stack = Stack::global().unwrap();
        eventually("the address", || {
            stack.addresses().contains(&"fe80::1/64".parse().unwrap())
        });
        ours.send_to(b"out", peer).unwrap();
        assert_eq!(next_datagram!(theirs).0, b"out");
        net.client
            .kernel_echo("[::]:7000".parse::<SocketAddr>().unwrap());
        let stream = TcpStream::connect(peer).unwrap();
        assert_eq!(stream.peer_addr().unwrap(), peer);
        check_echo(&stream, 1, 10_000);

        let sender = kernel_udp(&net.client, "[::]:0");
        sender
            .send_to(b"in", at("fe80::1", &net.client, CABLE))
            .unwrap();
        let SocketAddr::V6(seen) = next_datagram!(ours).1 else {
            panic!("not IPv6");
        };
        assert_eq!(seen.port(), sender.local_addr().unwrap().port());
        assert_eq!(seen.scope_id(), net.server.link(KERNEL_INTERFACE).index);
    });
}

#[test]
fn a_full_channel_holds_the_sender_back_and_drops_nothing() {
    isolated(|| {
        let net = Network::tap().start();
        let (ours, theirs) = (
            our_udp("0.0.0.0:0"),
            kernel_udp(&net.client, "0.0.0.0:7000"),
        );
        ours.send_to(b"first", (CLIENT_V4, 7000)).unwrap();
        next_datagram!(theirs);
        let before = net.client.counters(CABLE).rx_packets;

        net.daemon().pause();
        ours.set_write_timeout(Some(Duration::from_millis(20)))
            .unwrap();
        let send = || ours.send_to(b"x", (CLIENT_V4, 7000));
        let taken = (0..100_000).take_while(|_| send().is_ok()).count() as u64;
        assert_eq!(failure(send()), ErrorKind::WouldBlock);
        ours.set_write_timeout(None).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| (0..1000).for_each(|_| assert_eq!(send().unwrap(), 1)));
            thread::sleep(Duration::from_millis(20));
            net.daemon().resume();
        });
        eventually("every datagram", || {
            net.client.counters(CABLE).rx_packets >= before + taken + 1000
        });
    });
}

#[test]
fn a_closed_window_opens_again_after_everything_has_gone_to_sleep() {
    isolated(|| {
        let net = Network::tap().start();
        let (ours, theirs) = connection(&net);
        let brief = Some(Duration::from_millis(100));
        ours.set_write_timeout(brief).unwrap();
        theirs.set_write_timeout(brief).unwrap();
        let fill = |to: &mut dyn Write| std::iter::from_fn(|| to.write(&[0; 1 << 16]).ok()).sum();
        let (outwards, inwards) = (fill(&mut &ours), fill(&mut &theirs));
        (&ours).read_exact(&mut vec![0; inwards]).unwrap();
        (&theirs).read_exact(&mut vec![0; outwards]).unwrap();
    });
}

#[test]
fn where_closed_ports_are_silent_so_are_those_of_clients() {
    isolated(|| {
        let net = Network::tap().args("--closed drop").start();
        let echo = net.client.kernel_echo((CLIENT_V4, 0));
        let stream = usnet_sockets::userspace::TcpStream::connect(echo).unwrap();
        let socket = crate::our_udp("0.0.0.0:0");
        socket.connect((CLIENT_V4, 7000)).unwrap();
        let (cable, stranger) = (net.cable(), (CLIENT_V4, 9));
        let syn = packet::syn(stranger, stream.local_addr().unwrap());
        let mut ack = syn.clone();
        let mut segment = smoltcp::wire::TcpPacket::new_unchecked(&mut ack[20..]);
        segment.set_syn(false);
        segment.set_ack(true);
        segment.fill_checksum(&CLIENT_V4.into(), &SERVER_V4.into());
        for probe in [
            syn,
            ack,
            packet::udp(stranger, socket.local_addr().unwrap(), b"anyone?"),
        ] {
            cable.send(&net.frame(&probe));
        }
        // The library has dealt with the probes once it has read what came after them.
        check_echo(&stream, 1, 1);
        std::io::Write::write_all(&mut &stream, b"marker").unwrap();
        for frame in cable.until("the marker", |frame| packet::contains(frame, b"marker")) {
            let is_conversation = packet::contains(&frame, &echo.port().to_be_bytes());
            assert!(
                is_conversation || packet::is_link_upkeep(&frame),
                "{frame:02x?}"
            );
        }
    });
}
