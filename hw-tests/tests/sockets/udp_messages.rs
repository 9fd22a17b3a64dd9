//! A datagram's source, destination, marks and segments, on the link and through the kernel.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use usnet_hw_tests::*;
use usnet_sockets::userspace::UdpSocket;
use usnet_sockets::{Ecn, RecvInfo, Transmit};

use crate::{failure, kernel_udp, next_datagram, our_udp};

const MARKS: [Ecn; 4] = [Ecn::NotEct, Ecn::Ect1, Ecn::Ect0, Ecn::Ce];
const EXPEDITED: u8 = 46 << 2;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A server with two addresses of each family.
fn network() -> Network {
    let more = "--address 192.0.2.3/24 --address 2001:db8::3/64";
    Network::tap().args(more).start()
}

fn next_info(socket: &UdpSocket, room: usize) -> RecvInfo {
    let (mut buffer, mut info) = (vec![0; room], [RecvInfo::default()]);
    let count = socket.recv_msgs(&mut [IoSliceMut::new(&mut buffer)], &mut info);
    assert_eq!(count.unwrap(), 1);
    info[0]
}

/// The IP packet of the next frame on `wire` that holds `text`.
fn next_packet(wire: &Wire, text: &[u8]) -> Vec<u8> {
    wire.expect("a datagram", |frame| packet::contains(frame, text))[14..].to_vec()
}

fn traffic_class(packet: &[u8]) -> u8 {
    match packet[0] >> 4 {
        4 => packet[1],
        _ => packet[0] << 4 | packet[1] >> 4,
    }
}

#[track_caller]
fn errno(result: io::Result<usize>) -> Errno {
    Errno::from_io_error(&result.unwrap_err()).unwrap()
}

#[test]
fn a_datagram_tells_its_destination_and_mark_and_is_answered_from_there() {
    isolated(|| {
        let net = network();
        let ours = our_udp("[::]:7000");
        for host in [&net.client, &net.server] {
            let theirs = kernel_udp(host, "[::]:0");
            let options = socket2::SockRef::from(&theirs);
            let addresses = [
                "::ffff:192.0.2.1",
                "::ffff:192.0.2.3",
                "2001:db8::1",
                "2001:db8::3",
            ];
            for (local, ecn) in addresses
                .map(ip)
                .into_iter()
                .flat_map(|at| MARKS.map(|ecn| (at, ecn)))
            {
                let class = (EXPEDITED | ecn as u8).into();
                options.set_tos_v4(class).unwrap();
                options.set_tclass_v6(class).unwrap();
                for (len, fits) in [(100, true), (3000, false)] {
                    theirs.send_to(&vec![0; len], (local, 7000)).unwrap();
                    let info = next_info(&ours, 100);
                    assert_eq!((info.local_ip, info.ecn), (local, ecn));
                    assert_eq!((info.len, info.truncated), (100, !fits));

                    let mut reply = Transmit::new(b"reply", Some(info.peer));
                    reply.source = Some(info.local_ip);
                    ours.send_msg(&reply).unwrap();
                    assert_eq!(next_datagram!(theirs).1, (local, 7000).into());
                }
                theirs.send_to(b"lent", (local, 7000)).unwrap();
                let lent =
                    ours.recv_batch(|batch| batch.next().map(|it| (it.local_ip(), it.ecn())));
                assert_eq!(lent.unwrap(), Some((local, ecn)));
            }
        }
    });
}

#[test]
fn the_traffic_class_and_the_mark_are_in_the_header() {
    isolated(|| {
        let net = network();
        let _sinks = [&net.client, &net.server].map(|host| kernel_udp(host, "[::]:9"));
        for (host, interface, to, class) in [
            (&net.client, CABLE, "192.0.2.2", EXPEDITED | 1),
            (&net.client, CABLE, "2001:db8::2", 0x20),
            (&net.server, "lo", "::ffff:127.0.0.1", EXPEDITED | 1),
            (&net.server, "lo", "::1", 0x20),
        ] {
            let wire = host.wire(interface);
            let ours = our_udp("[::]:7000");
            ours.set_tos_v4((EXPEDITED | 1).into()).unwrap();
            ours.set_tclass_v6(0x20).unwrap();
            assert_eq!(failure(ours.set_tclass_v6(256)), ErrorKind::InvalidInput);
            ours.connect((ip(to), 9)).unwrap();
            ours.send(b"plain").unwrap();
            assert_eq!(traffic_class(&next_packet(&wire, b"plain")), class, "{to}");
            for ecn in MARKS {
                let mut marked = Transmit::new(b"marked", None);
                marked.ecn = Some(ecn);
                ours.send_msg(&marked).unwrap();
                let seen = traffic_class(&next_packet(&wire, b"marked"));
                assert_eq!(seen, class & !3 | ecn as u8, "{to}");
            }
        }
    });
}

#[test]
fn a_source_that_is_not_the_sockets_is_refused() {
    isolated(|| {
        let _net = network();
        let send = |socket: &UdpSocket, from, to| {
            let mut transmit = Transmit::new(b"x", Some((ip(to), 9).into()));
            transmit.source = Some(ip(from));
            socket.send_msg(&transmit)
        };
        let (wildcard, bound) = (our_udp("[::]:0"), our_udp("192.0.2.1:0"));
        // Linux answers for the second of each pair.
        for to in ["192.0.2.2", "192.0.2.1"] {
            assert_eq!(errno(send(&wildcard, "192.0.2.77", to)), Errno::NETUNREACH);
            assert_eq!(errno(send(&wildcard, "224.0.0.1", to)), Errno::INVAL);
            assert_eq!(
                failure(send(&wildcard, "2001:db8::1", to)),
                ErrorKind::InvalidInput
            );
            assert_eq!(errno(send(&bound, "192.0.2.3", to)), Errno::ADDRNOTAVAIL);
            send(&bound, "0.0.0.0", to).unwrap();
        }
        for to in ["2001:db8::2", "2001:db8::1"] {
            assert_eq!(errno(send(&wildcard, "2001:db8::77", to)), Errno::INVAL);
        }
    });
}

#[test]
fn dont_fragment_sets_the_bit_and_refuses_what_does_not_fit() {
    isolated(|| {
        let net = network();
        let (ours, theirs) = (our_udp("[::]:0"), kernel_udp(&net.client, "[::]:9"));
        let cable = net.cable();
        ours.set_dont_fragment(true).unwrap();
        for (to, most) in [(ip("192.0.2.2"), 1472), (ip("2001:db8::2"), 1452)] {
            assert_eq!(
                errno(ours.send_to(&vec![b'a'; most + 1], (to, 9))),
                Errno::MSGSIZE
            );
            ours.send_to(&vec![b'a'; most], (to, 9)).unwrap();
            assert_eq!(next_datagram!(theirs).0.len(), most);
        }
        assert_eq!(next_packet(&cable, b"aaaa")[6], 0x40);
        // Loopback's MTU is 65,536.
        let local = || ours.send_to(&[0; 65_500], "[::1]:9");
        assert_eq!(errno(local()), Errno::MSGSIZE);

        ours.set_dont_fragment(false).unwrap();
        local().unwrap();
        ours.send_to(&[0; 1473], (CLIENT_V4, 9)).unwrap();
        assert_eq!(next_datagram!(theirs).0.len(), 1473);
    });
}

fn segmented(data: &[u8], to: impl Into<SocketAddr>, size: usize) -> Transmit<'_> {
    let mut transmit = Transmit::new(data, Some(to.into()));
    transmit.segment_size = Some(size);
    transmit
}

#[test]
fn a_transmit_is_cut_into_datagrams() {
    isolated(|| {
        let net = network();
        let ours = our_udp("[::]:0");
        let mut data = vec![0; 12_345];
        Pattern::new(1).fill(&mut data);
        for (host, to) in [
            (&net.client, ip("192.0.2.2")),
            (&net.client, ip("2001:db8::2")),
            (&net.server, ip("192.0.2.1")),
            (&net.server, ip("::1")),
        ] {
            let theirs = kernel_udp(host, "[::]:9");
            for size in [193, 1200, 12_345, 0] {
                let sent = ours.send_msg(&segmented(&data, (to, 9), size));
                assert_eq!(sent.unwrap(), data.len());
                for expected in data.chunks(if size == 0 { data.len() } else { size }) {
                    assert!(next_datagram!(theirs).0 == expected, "{size} to {to}");
                }
            }
            let too_many = ours.send_msg(&segmented(&data, (to, 9), 192));
            assert_eq!(failure(too_many), ErrorKind::InvalidInput);
            let too_much = ours.send_msg(&segmented(&[0; 66_000], (to, 9), 1200));
            assert_eq!(errno(too_much), Errno::MSGSIZE);
        }
        let too_wide = ours.send_msg(&segmented(&data, (CLIENT_V4, 9), 1473));
        assert_eq!(errno(too_wide), Errno::MSGSIZE);
    });
}

#[test]
fn a_transmit_that_fills_the_channel_is_sent_whole_or_not_at_all() {
    isolated(|| {
        let net = network();
        let (ours, _theirs) = (our_udp("[::]:0"), kernel_udp(&net.client, "[::]:9"));
        let cable = net.cable();
        ours.send_to(b"resolved", (CLIENT_V4, 9)).unwrap();
        next_packet(&cable, b"resolved");

        net.daemon().pause();
        ours.set_nonblocking(true).unwrap();
        let data = b"segment!".repeat(61);
        let transmit = segmented(&data, (CLIENT_V4, 9), 8);
        let accepted = (0..10_000)
            .take_while(|_| ours.send_msg(&transmit).is_ok())
            .count();
        assert_eq!(failure(ours.send_msg(&transmit)), ErrorKind::WouldBlock);
        net.daemon().resume();
        ours.set_nonblocking(false).unwrap();
        ours.send_to(b"marker", (CLIENT_V4, 9)).unwrap();
        let frames = cable.until("the marker", |frame| packet::contains(frame, b"marker"));
        let segments = frames
            .iter()
            .filter(|frame| packet::contains(frame, b"segment!"));
        assert_eq!(segments.count(), accepted * 61);
    });
}

#[test]
fn one_call_takes_many_datagrams() {
    isolated(|| {
        let net = network();
        let (ours, marker) = (our_udp("[::]:7000"), our_udp("[::]:7001"));
        let theirs = kernel_udp(&net.client, "192.0.2.2:0");
        for byte in 0..5 {
            theirs.send_to(&[byte], (SERVER_V4, 7000)).unwrap();
        }
        theirs.send_to(b"", (SERVER_V4, 7001)).unwrap();
        next_datagram!(marker);

        let (mut bytes, mut infos) = ([0; 4], [RecvInfo::default(); 3]);
        let mut buffers: Vec<_> = bytes.chunks_mut(1).map(IoSliceMut::new).collect();
        assert_eq!(
            failure(ours.recv_msgs(&mut buffers, &mut [])),
            ErrorKind::InvalidInput
        );
        assert_eq!(ours.recv_msgs(&mut buffers, &mut infos).unwrap(), 3);
        assert_eq!(ours.recv_msgs(&mut buffers, &mut infos).unwrap(), 2);
        assert_eq!(bytes, [3, 4, 2, 0]);
    });
}
