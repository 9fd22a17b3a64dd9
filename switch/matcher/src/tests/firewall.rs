//! What reaches the kernel.

use super::*;

#[test]
fn only_replies_and_exposed_ports_reach_the_kernel() {
    each(|net| {
        let (here, there) = (net.here(40_000), net.there(443));
        net.connect(KERNEL, here, there);
        net.arrive(&tcp(net.there(444), here, ACK)).silently(NoFlow);
        net.arrive(&tcp((net.router, 443).into(), here, ACK))
            .silently(NoFlow);
        net.arrive(&udp(there, here, b"")).refused();
        net.arrive(&tcp(there, here, SYN)).refused();

        net.expose(&[Rule {
            remote: Some(net.peer.into()),
            ..listener(TCP, 22)
        }]);
        net.arrive(&tcp(there, net.here(22), SYN)).only_to(KERNEL);
        net.arrive(&tcp((net.router, 443).into(), net.here(22), SYN))
            .refused();
    });
}

#[test]
fn the_kernel_gets_verified_frames_without_padding() {
    each(|net| {
        net.expose(&[listener(UDP, 53)]);
        let frame = udp(net.there(9), net.here(53), b"x");
        let verified = Offload::unsegmented(Checksum::Verified);
        let seen = net.arrive(&[&frame[..], &[0xaa; 20]].concat());
        assert_eq!(seen.stacks, [(KERNEL, frame, verified)]);
    });
}

/// The kinds of frame behind the kernel bugs in table 2.1 of Lüke's thesis.
#[test]
fn frames_behind_known_kernel_bugs_are_stopped() {
    each(|net| {
        let (here, there) = (net.here(40_000), net.there(443));
        net.connect(KERNEL, here, there);
        net.send(KERNEL, &udp(here, there, b"?")).only_wire();
        for sctp_or_dccp in [132, 33] {
            net.send(KERNEL, &raw(net.shared, net.peer, sctp_or_dccp, &[0; 32]))
                .only_wire();
            net.arrive(&raw(net.peer, net.shared, sctp_or_dccp, &[0; 32]))
                .refused();
        }
        let reply = udp(there, here, &[7; 2000]);
        for (tag, reason) in [
            ([0x88, 0x47], EtherType),
            ([0x81, 0], Vlan),
            ([0x88, 0xa8], Vlan),
        ] {
            net.arrive(&[&reply[..12], &tag, &[0, 1], &reply[12..]].concat())
                .silently(reason);
        }
        net.arrive(&corrupt(reply.clone())).silently(BadChecksum);
        assert_eq!(net.arrive(&fragments(&reply, 1500, 1)[0]), Seen::default());
        net.arrive(&fragments(&reply, 1280, 1)[1])
            .silently(FragmentOverlap);
        net.arrive(&tcp_with(there, here, ACK, &[2, 0, 0, 0], b""))
            .silently(BadTcpOptions);
        net.arrive(&reply).only_to(KERNEL);
    });
}

#[test]
fn tcp_flags_and_options_are_checked() {
    each(|net| {
        net.expose(&[listener(TCP, 22)]);
        let (here, there) = (net.here(22), net.there(9));
        for flags in [
            0,
            FIN,
            SYN | FIN,
            SYN | RST,
            FIN | RST | ACK,
            SYN | 0x20,
            0x29,
        ] {
            net.arrive(&tcp(there, here, flags)).silently(BadTcpFlags);
        }
        for (flags, options) in [
            (SYN, &[2, 4, 0, 48][..]),
            (SYN, &[2, 3, 5, 1]),
            (SYN, &[3, 3, 15, 1]),
            (SYN, &[1, 1, 1, 99]),
            (SYN, &[99, 1, 1, 1]),
            (ACK, &[8, 10, 0, 0]),
            (ACK, &[5, 4, 0, 0]),
        ] {
            net.arrive(&tcp_with(there, here, flags, options, b""))
                .silently(BadTcpOptions);
        }
        let linux = [
            2, 4, 5, 180, 4, 2, 8, 10, 0, 0, 0, 1, 0, 0, 0, 0, 1, 3, 3, 7,
        ];
        net.arrive(&tcp_with(there, here, SYN | 0xc0, &linux, b""))
            .only_to(KERNEL);
        let cleaned = net.arrive(&tcp_with(there, here, SYN, &[76, 6, 9, 9, 9, 9, 4, 2], b""));
        assert_eq!(
            transport(&cleaned.only_to(KERNEL))[20..],
            [1, 1, 1, 1, 1, 1, 4, 2]
        );
    });
}

#[test]
fn what_middleboxes_add_to_a_segment_is_blanked() {
    each(|net| {
        net.expose(&[listener(TCP, 22)]);
        let segment =
            |flags, options| tcp_with(net.there(9), net.here(22), flags, options, b"data");
        let cases = [
            (ACK, [254, 8, 1, 2, 192, 0, 2, 7], [1; 8]),
            (ACK, [2, 4, 5, 180, 3, 3, 7, 1], [1; 8]),
            (SYN, [2, 4, 5, 180, 2, 4, 5, 0], [2, 4, 5, 180, 1, 1, 1, 1]),
            (SYN, [4, 2, 0, 9, 9, 9, 9, 9], [4, 2, 1, 1, 1, 1, 1, 1]),
        ];
        let mut frames: Vec<_> = cases
            .iter()
            .map(|(flags, sent, got)| (segment(*flags, sent), segment(*flags, got)))
            .collect();
        let (plain, mut reserved) = (segment(ACK, &[]), segment(ACK, &[]));
        reserved[layout(&plain).transport_offset() + 12] |= 0x0e;
        layout(&plain).finish_checksum(&mut reserved);
        frames.push((reserved, plain));
        for (sent, got) in frames {
            assert_eq!(net.arrive(&sent).only_to(KERNEL), got);
        }
    });
}

#[test]
fn what_routers_add_to_a_packet_is_taken_out() {
    each(|net| {
        net.expose(&[listener(UDP, 53)]);
        net.claim(A, listener(UDP, 54)).unwrap();
        let options: &[&[u8]] = match net.shared {
            // Record route, router alert, and a load balancer's note of the client.
            IpAddr::V4(_) => &[
                &[7, 7, 4, 0, 0, 0, 0, 0],
                &[0x94, 4, 0, 0],
                &[0x1f, 8, 0, 9, 192, 0, 2, 7],
            ],
            // A segment route that has ended, and the longest option of telemetry.
            IpAddr::V6(_) => &[
                &[43, 0, 4, 0, 0, 0, 0, 0],
                &[&[0, 32, 0x31, 255][..], &[0; 260]].concat(),
            ],
        };
        for (stack, port) in [(KERNEL, 53), (A, 54)] {
            let (datagram, peer, shared) = (
                udp_bytes(net.there(9), net.here(port), b"x"),
                net.peer,
                net.shared,
            );
            let with = |options| ip_frame(peer, shared, UDP, 64, options, &datagram);
            for options in options {
                assert_eq!(net.arrive(&with(options)).only_to(stack), with(&[]));
            }
            if shared.is_ipv4() {
                net.arrive(&with(&[7, 9, 4, 0])).silently(IpOptions);
                let mut damaged = with(&[1; 4]);
                damaged[22] ^= 1;
                net.arrive(&damaged).silently(BadChecksum);
            }
        }
    });
}

#[test]
fn what_follows_a_datagram_is_taken_out() {
    each(|net| {
        net.expose(&[listener(UDP, 53)]);
        net.claim(A, listener(UDP, 54)).unwrap();
        let with_surplus = |plain: &[u8], surplus: usize| {
            let mut frame = [plain, &vec![0xaa; surplus]].concat();
            let (at, uncounted) = if frame[14] == 0x45 {
                (16, 14)
            } else {
                (18, 54)
            };
            let len = be16(frame.len() - uncounted);
            frame[at..at + 2].copy_from_slice(&len);
            layout(plain).fill_header_checksum(&mut frame);
            frame
        };
        for (stack, port) in [(KERNEL, 53), (A, 54)] {
            let plain = udp(net.there(9), net.here(port), b"x");
            assert_eq!(net.arrive(&with_surplus(&plain, 7)).only_to(stack), plain);
        }
        let damaged = corrupt(udp(net.there(9), net.here(53), b"x"));
        let verified = Offload::unsegmented(Checksum::Verified);
        net.arrive_with(&with_surplus(&damaged, 7), verified)
            .silently(BadChecksum);

        let query = with_surplus(&udp(net.here(40_000), net.there(9), b"?"), 7);
        assert_eq!(net.send(KERNEL, &query).only_wire()[12..], query[12..]);
        net.arrive(&udp(net.there(9), net.here(40_000), b"!"))
            .only_to(KERNEL);
        let hidden = with_surplus(&udp(net.here(54), net.there(9), b"?"), 7);
        net.send(A, &hidden).silently(Malformed);
    });
}

#[test]
fn an_error_may_quote_what_routers_have_added() {
    each(|net| {
        let (here, there) = (net.here(40_000), net.there(443));
        net.send(KERNEL, &udp(here, there, b"?")).only_wire();
        let added: &[u8] = match net.shared {
            IpAddr::V4(_) => &[7, 7, 4, 0, 0, 0, 0, 0],
            IpAddr::V6(_) => &[0, 0, 0x31, 4, 0, 0, 0, 0],
        };
        let datagram = udp_bytes(here, there, b"?");
        let quoted = ip_frame(here.ip(), there.ip(), UDP, 64, added, &datagram);
        net.arrive(&icmp(net.router, net.shared, TOO_BIG, 1280, &quoted[14..]))
            .only_to(KERNEL);
    });
}

#[test]
fn marks_of_congestion_and_class_arrive_as_they_are() {
    each(|net| {
        net.expose(&[listener(TCP, 22)]);
        for flags in [SYN | 0xc0, ACK | 0x40, ACK | 0x80] {
            let mut segment = tcp(net.there(9), net.here(22), flags);
            let layout = layout(&segment);
            // The traffic class or a part of it, with both bits of ECN; and accurate ECN's flag.
            segment[15] = 0xff;
            segment[layout.transport_offset() + 12] |= 1;
            layout.fill_header_checksum(&mut segment);
            layout.finish_checksum(&mut segment);
            assert_eq!(net.arrive(&segment).only_to(KERNEL), segment);
        }
    });
}

#[test]
fn the_kernel_gets_no_urgent_data_and_no_multipath() {
    each(|net| {
        let (here, there) = (net.here(40_000), net.there(443));
        net.send(KERNEL, &tcp(here, there, SYN)).only_wire();
        let offer = tcp_with(there, here, SYN | ACK, &[30, 4, 1, 0x81], b"");
        assert_eq!(
            net.arrive(&offer).only_to(KERNEL),
            tcp_with(there, here, SYN | ACK, &[1; 4], b"")
        );
        net.send(KERNEL, &tcp(here, there, ACK)).only_wire();

        let urgent = tcp_with(there, here, ACK | usnet_packet::tcp::URG, &[], &[7; 3000]);
        assert_eq!(
            net.arrive(&urgent).only_to(KERNEL),
            tcp_with(there, here, ACK, &[], &[7; 3000])
        );
        let large = Offload {
            checksum: Checksum::Pending,
            segment_size: 1400,
        };
        let (_, frame, offload) = net.arrive_with(&urgent, large).stacks.remove(0);
        assert_eq!(
            (frame[layout(&frame).transport_offset() + 13], offload),
            (ACK, large)
        );
    });
}

#[test]
fn the_budget_for_refusals_cannot_be_counted() {
    let net = &mut Net::new(false, 4);
    let probe = udp(net.there(9), net.here(9), b"");
    let mut bursts = Vec::new();
    for _ in 0..50 {
        net.wait(1);
        bursts.push(
            (0..1000)
                .filter(|_| !net.arrive(&probe).wire.is_empty())
                .count(),
        );
    }
    assert!(
        bursts.iter().all(|burst| (200..300).contains(burst)),
        "{bursts:?}"
    );
    bursts.sort_unstable();
    bursts.dedup();
    assert!(bursts.len() > 15, "{bursts:?}");
}

#[test]
fn ip_options_smuggle_nothing() {
    each(|net| {
        net.expose(&[listener(UDP, 53)]);
        let (here, there) = (net.here(53), net.there(9));
        let with = |options: &[u8]| {
            ip_frame(
                there.ip(),
                here.ip(),
                UDP,
                64,
                options,
                &udp_bytes(there, here, b"x"),
            )
        };
        if net.shared.is_ipv4() {
            net.arrive(&with(&[131, 7, 4, 192, 0, 2, 7, 0]))
                .silently(IpOptions);
        } else {
            net.arrive(&with(&[43, 0, 4, 1, 0, 0, 0, 0]))
                .silently(IpOptions);
            let stripped = net
                .arrive(&with(&[60, 0, 7, 4, 1, 2, 3, 4]))
                .only_to(KERNEL);
            assert_eq!(stripped, with(&[]));
        }
    });
}

#[test]
fn impossible_sources_reach_nobody() {
    let net = &mut Net::new(false, 1);
    net.claim(A, listener(UDP, 53)).unwrap();
    net.claim_own(B);
    let from = |source: &str, to: &str| udp((ip(source), 9).into(), (ip(to), 53).into(), b"");
    for source in [
        "127.0.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "192.0.2.255",
        "192.0.2.1",
        "192.0.2.9",
    ] {
        net.arrive(&from(source, "192.0.2.1")).silently(BadSource);
    }
    for source in ["::1", "::", "ff02::1", "fe80::1"] {
        net.arrive(&from(source, "2001:db8::1")).silently(BadSource);
    }
    net.arrive(&from("::ffff:192.0.2.2", "::ffff:192.0.2.1"))
        .silently(Malformed);
    net.arrive(&from("192.0.2.2", "192.0.2.3"))
        .silently(OtherHost);
    let mut frame = from("192.0.2.2", "192.0.2.1");
    frame[5] = 9;
    net.arrive(&frame).silently(OtherHost);
}

#[test]
fn a_missing_udp_checksum_passes_only_in_ipv4() {
    each(|net| {
        net.expose(&[listener(UDP, 53)]);
        let mut frame = udp(net.there(9), net.here(53), b"");
        frame.iter_mut().rev().take(2).for_each(|byte| *byte = 0);
        for checksum in [Checksum::Unverified, Checksum::Verified] {
            let seen = net.arrive_with(&frame, Offload::unsegmented(checksum));
            assert_eq!(seen.receivers() == [KERNEL], net.shared.is_ipv4());
        }
    });
}

#[test]
fn fragments_reach_their_owner_whole_in_any_order() {
    each(|net| {
        net.claim(B, replies(UDP, 5000)).unwrap();
        for (stack, port) in [(KERNEL, 40_000), (B, 5000)] {
            net.send(stack, &udp(net.here(port), net.there(53), b"?"))
                .only_wire();
            for (len, reversed) in [(4000, false), (4000, true), (65_507, true)] {
                let whole = udp(net.there(53), net.here(port), &vec![7; len]);
                let mut pieces = fragments(&whole, 1500, 1);
                if reversed {
                    pieces.reverse();
                }
                let last = pieces.pop().unwrap();
                pieces
                    .iter()
                    .for_each(|piece| assert_eq!(net.arrive(piece), Seen::default()));
                assert!(transport(&net.arrive(&last).only_to(stack)) == transport(&whole));
            }
        }
    });
}

#[test]
fn orphan_fragments_are_bounded_and_expire() {
    let net = &mut Net::new(false, 1);
    let whole = udp(net.there(9), net.here(9), &[0; 2000]);
    for id in 0..5000 {
        net.arrive(&fragments(&whole, 1500, id)[0]);
    }
    assert!((1..=4 << 20).contains(&net.workers[0].usage().fragment_bytes));
    net.wait(17);
    let usage = net.workers[0].usage();
    assert_eq!((usage.fragment_bytes, usage.abandoned_datagrams), (0, 5000));
    assert_eq!(net.workers[0].expire(net.now), None);
}

#[test]
fn a_fragment_inside_a_fragment_is_dropped() {
    let net = &mut Net::new(true, 1);
    net.expose(&[listener(UDP, 53)]);
    let inner = fragments(&udp(net.there(9), net.here(53), b""), 1500, 1).remove(0);
    let outer = [&[44, 0, 0, 0, 0, 0, 0, 2], &inner[54..]].concat();
    net.arrive(&raw(net.peer, net.shared, 44, &outer))
        .silently(BadFragment);
    net.arrive(&inner).only_to(KERNEL);
}

#[test]
fn dhcp_answers_pass_only_for_the_kernels_transaction() {
    each(|net| {
        let v4 = net.shared.is_ipv4();
        let [client, servers, server, offered, everyone]: [SocketAddr; 5] = match v4 {
            true => [
                "0.0.0.0:68",
                "255.255.255.255:67",
                "192.0.2.2:67",
                "192.0.2.77:68",
                "255.255.255.255:68",
            ],
            false => [
                "[fe80::1]:546",
                "[ff02::1:2]:547",
                "[fe80::2]:547",
                "[fe80::1]:546",
                "[fe80::1]:546",
            ],
        }
        .map(|address| address.parse().unwrap());
        let message = |operation, number| [vec![operation], vec![number; 239]].concat();
        let passes = |net: &mut Net, to, number| {
            net.arrive(&udp(server, to, &message(2, number)))
                .receivers()
                == [KERNEL]
        };

        assert!(!passes(net, offered, 7));
        net.send(KERNEL, &udp(client, servers, &message(1, 7)))
            .only_wire();
        for _ in 0..3 {
            assert!(passes(net, offered, 7) && passes(net, everyone, 7));
        }
        assert!(!passes(net, offered, 8) && !passes(net, everyone, 8));
        net.wait(61);
        assert!(!passes(net, offered, 7));
    });
}
