//! UDP through the switch.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::panic::{AssertUnwindSafe, catch_unwind};

use usnet_hw_tests::*;
use usnet_sockets::{Datagram, Stack};

use crate::{address, connection, kernel_udp, next_datagram, our_udp};

fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Pattern::new(len as u64).fill(&mut bytes);
    bytes
}

#[test]
fn datagrams_of_every_size_cross_both_ways_and_come_from_local_senders() {
    isolated(|| {
        let net = Network::start();
        let ours = our_udp("[::]:7000");
        for host in [&net.client, &net.server] {
            let theirs = kernel_udp(host, "[::]:0");
            for server in [IpAddr::from(SERVER_V4), SERVER_V6.into()] {
                for sent in [0, 1, 1452, 1472, 1473, 4000, 5000, 65_507].map(pattern) {
                    theirs.send_to(&sent, (server, 7000)).unwrap();
                    let (received, from) = next_datagram!(ours);
                    assert!(received == sent, "{} bytes to {server}", sent.len());
                    ours.send_to(&received, from).unwrap();
                    assert!(next_datagram!(theirs).0 == sent);
                }
            }
        }
    });
}

#[test]
fn broadcast_and_multicast_reach_those_who_asked() {
    isolated(|| {
        let net = Network::start();
        let (ours, theirs) = (our_udp("[::]:7000"), kernel_udp(&net.client, "[::]:7000"));
        let (v4, v6) = (
            Ipv4Addr::new(233, 252, 0, 1),
            "ff02::db8:1".parse::<Ipv6Addr>().unwrap(),
        );
        let sender = kernel_udp(&net.client, "192.0.2.2:0");
        sender.set_broadcast(true).unwrap();
        sender.set_multicast_loop_v4(false).unwrap();
        theirs.set_multicast_loop_v6(false).unwrap();
        let heard_after = |text: &[u8]| {
            sender.send_to(text, (v4, 7000)).unwrap();
            theirs.send_to(text, (v6, 7000)).unwrap();
            sender.send_to(b"marker", (SERVER_V4, 7000)).unwrap();
            (0..).take_while(|_| next_datagram!(ours).0 == text).count()
        };
        assert_eq!(heard_after(b"before"), 0);
        ours.join_multicast_v4(&v4, &Ipv4Addr::UNSPECIFIED).unwrap();
        ours.join_multicast_v6(&v6, 0).unwrap();
        assert_eq!(heard_after(b"during"), 2);

        net.client.run(|| {
            theirs.join_multicast_v4(&v4, &CLIENT_V4).unwrap();
            theirs.join_multicast_v6(&v6, 0).unwrap();
        });
        ours.set_broadcast(true).unwrap();
        for to in [
            IpAddr::from(v4),
            v6.into(),
            [192, 0, 2, 255].into(),
            [255; 4].into(),
        ] {
            ours.send_to(b"out", (to, 7000)).unwrap();
            assert_eq!(next_datagram!(theirs).0, b"out", "{to}");
            assert_eq!(next_datagram!(ours).0, b"out", "{to}");
        }
        ours.leave_multicast_v4(&v4, &Ipv4Addr::UNSPECIFIED)
            .unwrap();
        ours.leave_multicast_v6(&v6, 0).unwrap();
        assert_eq!(heard_after(b"after"), 0);
        sender.send_to(b"all", "192.0.2.255:7000").unwrap();
        assert_eq!(next_datagram!(ours).0, b"all");
    });
}

#[test]
fn lent_datagrams_are_edited_resized_and_sent_back() {
    isolated(|| {
        let net = Network::start();
        let ours = our_udp("[::]:7000");
        for host in [&net.client, &net.server] {
            let theirs = kernel_udp(host, "[::]:0");
            for server in [IpAddr::from(SERVER_V4), SERVER_V6.into()] {
                for (len, new_len) in [(10, 10), (10, 3), (10, 1400), (10, 9000), (9000, 10)] {
                    theirs.send_to(&vec![1; len], (server, 7000)).unwrap();
                    let served = ours.recv_batch(|batch| {
                        let mut datagram = batch.next().unwrap();
                        assert_eq!(
                            datagram.peer_addr().port(),
                            theirs.local_addr().unwrap().port()
                        );
                        datagram.payload_mut().fill(2);
                        assert!(datagram.set_len(70_000).is_err());
                        datagram.set_len(new_len).unwrap();
                        datagram.reply();
                    });
                    served.unwrap();
                    let mut expected = vec![2; len];
                    expected.resize(new_len, 0);
                    assert!(next_datagram!(theirs).0 == expected, "{len} to {new_len}");
                }
            }
        }
    });
}

#[test]
fn lent_pages_come_back_whatever_the_borrower_does() {
    isolated(|| {
        let net = Network::tap().start();
        let (ours, theirs) = (
            our_udp("0.0.0.0:7000"),
            kernel_udp(&net.client, "0.0.0.0:0"),
        );
        // In each of the three ways, more datagrams than the channel has pages to receive in.
        for round in 0..120 {
            (0..64).for_each(|_| drop(theirs.send_to(b"x", (SERVER_V4, 7000))));
            let mut seen = 0;
            while seen < 64 {
                let serve = AssertUnwindSafe(|| {
                    let served = ours.recv_batch(|batch| {
                        seen += batch.len();
                        match round % 3 {
                            0 => batch.for_each(Datagram::reply),
                            1 => batch.for_each(|mut datagram| datagram.set_len(5000).unwrap()),
                            _ => std::panic::resume_unwind(Box::new(())),
                        }
                    });
                    served.map_err(|error| error.kind())
                });
                assert_eq!(
                    catch_unwind(serve).unwrap_or(Ok(())),
                    Ok(()),
                    "round {round}"
                );
            }
        }
    });
}

#[test]
fn sockets_that_nobody_reads_drop_and_cost_tcp_nothing() {
    isolated(|| {
        let net = Network::tap().start();
        let ignored: Vec<_> = (0..10).map(|_| our_udp("192.0.2.1:0")).collect();
        let (theirs, (stream, peer)) = (kernel_udp(&net.client, "0.0.0.0:0"), connection(&net));
        let round_trip = || {
            send_pattern(&peer, 1, 100);
            expect_pattern(&stream, 1, 100);
        };
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        for (number, socket) in ignored.iter().enumerate() {
            for _ in 0..if number == 0 { 12 } else { 1 } {
                let to = socket.local_addr().unwrap();
                (0..260).for_each(|_| drop(theirs.send_to(&[0; 1400], to)));
                round_trip();
            }
        }
        let counters = Stack::global().unwrap().counters();
        assert!(
            counters
                .iter()
                .any(|&(name, count)| name == "receive_queue_full" && count > 0)
        );
    });
}

#[test]
fn datagrams_shrink_to_the_path_mtu() {
    isolated(|| {
        let (net, far) = (Network::start(), Host::new("far"));
        net.client.join("narrow", &far, "far");
        net.client
            .netlink()
            .set_mtu(net.client.link("narrow").index, 1280)
            .unwrap();
        net.client.configure("narrow", &["2001:db8:1::1/64"]);
        net.client.sysctl("net.ipv6.conf.all.forwarding", "1");
        far.configure("far", &["2001:db8:1::2/64"]);
        let (ours, theirs) = (our_udp("[::]:0"), kernel_udp(&far, "[::]:7000"));
        theirs.set_nonblocking(true).unwrap();
        eventually("a datagram to pass the narrow link", || {
            ours.send_to(&[0; 1400], address("[2001:db8:1::2]:7000"))
                .unwrap();
            theirs.recv(&mut [0; 1500]).is_ok_and(|len| len == 1400)
        });
    });
}
