//! What services may send, and how they reach each other.

use super::*;

fn large(segment_size: u16) -> Offload {
    Offload {
        checksum: Checksum::Pending,
        segment_size,
    }
}

#[test]
fn a_service_sends_only_from_what_it_holds() {
    each(|net| {
        net.claim(A, listener(TCP, 80)).unwrap();
        net.claim_own(A);
        net.claim(
            B,
            Rule {
                remote_port: Some(443),
                ..listener(TCP, 81)
            },
        )
        .unwrap();
        net.send(B, &tcp(net.here(81), net.there(443), SYN))
            .only_wire();
        for port in [80, 81, 82] {
            net.send(B, &tcp(net.here(port), net.there(9), SYN))
                .silently(UnclaimedPort);
        }
        for source in [net.own, net.router] {
            net.send(B, &tcp((source, 81).into(), net.there(443), SYN))
                .silently(ForeignSource);
        }
        let error = |port| {
            icmp(
                net.shared,
                net.peer,
                PORT_UNREACHABLE,
                0,
                &tcp(net.there(443), net.here(port), ACK)[14..],
            )
        };
        let (about_another, about_itself) = (error(80), error(81));
        net.send(B, &about_another).silently(ForeignSource);
        net.send(B, &about_itself).only_wire();
    });
}

#[test]
fn fragments_hide_no_port() {
    each(|net| {
        net.claim(A, listener(UDP, 53)).unwrap();
        let whole = udp(net.here(53), net.there(9), &[7; 3000]);
        let pieces = fragments(&whole, 1280, 1);
        let send_all = |net: &mut Net, stack| {
            pieces
                .iter()
                .flat_map(|piece| net.send(stack, piece).wire)
                .collect::<Vec<_>>()
        };
        assert!(send_all(net, B).is_empty());
        let sent = send_all(net, A);
        assert_eq!(sent.len(), 3);
        assert!(sent.iter().all(|piece| piece.len() <= 14 + 1280));
    });
}

#[test]
fn the_head_decides_ordinary_frames() {
    let net = &mut Net::new(true, 1);
    net.claim(A, listener(TCP, 80)).unwrap();
    net.claim_own(B);
    for to in [net.peer, net.own] {
        let frame = tcp_with(net.here(80), (to, 9).into(), ACK, &[1; 40], &[7; 60_000]);
        let mut head = frame[..HEAD_LEN].to_vec();
        let (layout, checksum) = (layout(&frame), Checksum::Pending);
        let expected = match to == net.peer {
            true => Action::Wire { layout },
            false => Action::Stack {
                to: B,
                layout,
                checksum,
            },
        };
        let verdict = net.workers[0].depart(
            A,
            LinkId::FIRST,
            &mut head,
            frame.len(),
            large(1400),
            net.now,
        );
        assert_eq!(verdict, Ok(expected));
    }
}

#[test]
fn nothing_impossible_goes_to_the_wire() {
    each(|net| {
        net.claim_own(A);
        let (here, there) = (SocketAddr::new(net.own, 80), net.there(9));
        let long = tcp_with(here, there, ACK, &[], &[7; 3000]);
        net.send(A, &long).silently(TooLong);
        net.send_with(A, &long, large(1500)).silently(TooLong);
        net.send_with(A, &long, large(1)).silently(BadOffload);
        net.send_with(A, &udp(here, there, b""), large(1400))
            .silently(BadOffload);
        net.send(A, &long[..13]).silently(Malformed);
        net.send(A, &long[..1000]).silently(Malformed);
        net.send(A, &[&long[..12], &[0x81, 0, 0, 1], &long[12..100]].concat())
            .silently(Vlan);
        net.send(A, &tcp(here, (net.group, 9).into(), SYN))
            .silently(BadDestination);
        let padding = if net.own.is_ipv4() {
            [1; 8]
        } else {
            [60, 0, 1, 4, 0, 0, 0, 0]
        };
        net.send(
            A,
            &ip_frame(
                net.own,
                net.peer,
                UDP,
                64,
                &padding,
                &udp_bytes(here, there, b""),
            ),
        )
        .silently(IpOptions);
        net.edit(|it| it.set_mtu(LinkId::FIRST, 9000));
        net.send(A, &long).only_wire();
    });
}

#[test]
fn a_long_datagram_is_cut_to_the_mtu() {
    each(|net| {
        net.claim(A, listener(UDP, 53)).unwrap();
        let whole = udp(net.here(53), net.there(9), &[7; 65_507]);
        let mut reassembler = usnet_packet::Reassembler::new(1 << 20);
        let mut pieces = net.send_with(A, &whole, large(0)).wire.into_iter();
        let datagram = pieces
            .find_map(|piece| {
                reassembler
                    .push(0, &piece, layout(&piece), net.now)
                    .unwrap()
            })
            .unwrap();
        assert!(datagram.mtu <= 1500 && transport(&datagram.frame) == transport(&whole));
    });
}

#[test]
fn local_stacks_reach_each_other_or_fail_at_once() {
    each(|net| {
        net.edit(|it| it.set_closed_ports(ClosedPorts::Drop));
        net.claim_own(A);
        net.claim(B, listener(TCP, 80)).unwrap();
        net.claim(A2, replies(TCP, 5000)).unwrap();
        net.expose(&[listener(TCP, 22)]);
        let own = SocketAddr::new(net.own, 7);
        for ((client, from), (server, to)) in [
            ((A, own), (B, net.here(80))),
            ((A, own), (KERNEL, net.here(22))),
            ((KERNEL, net.here(40_000)), (A, own)),
            ((A2, net.here(5000)), (B, net.here(80))),
        ] {
            net.send(client, &tcp(from, to, SYN)).only_to(server);
            net.send(server, &tcp_with(to, from, SYN | ACK, &[], &[7; 500]))
                .only_to(client);
        }
        for (client, from, port) in [(A, own, 25), (A2, net.here(5000), 22)] {
            let reset = net
                .send(client, &tcp(from, net.here(port), SYN))
                .only_to(client);
            assert_eq!(transport(&reset)[13], RST | ACK);
        }
        let lie = Offload::unsegmented(Checksum::Verified);
        net.send_with(A, &corrupt(tcp(own, net.here(22), SYN)), lie)
            .silently(BadChecksum);
    });
}

#[test]
fn protocols_without_ports_match_on_protocol_alone() {
    each(|net| {
        net.claim(A, Rule::listener(47, Local::Shared, None))
            .unwrap();
        net.claim(B, Rule::replies_only(132, Local::Shared, None))
            .unwrap();
        net.expose(&[Rule::listener(50, Local::Shared, None)]);
        net.arrive(&raw(net.peer, net.shared, 47, b"gre"))
            .only_to(A);
        net.arrive(&raw(net.peer, net.shared, 50, b"esp"))
            .only_to(KERNEL);
        net.arrive(&raw(net.peer, net.shared, 132, b""))
            .silently(NoFlow);
        net.send(B, &raw(net.shared, net.peer, 132, b""))
            .only_wire();
        net.arrive(&raw(net.peer, net.shared, 132, b"")).only_to(B);
        net.send(B, &raw(net.shared, net.peer, 47, b""))
            .silently(UnclaimedPort);
    });
}

#[test]
fn a_source_port_hears_only_its_peers() {
    each(|net| {
        net.edit(|it| it.set_closed_ports(ClosedPorts::Drop));
        net.claim(A, replies(TCP, 5000)).unwrap();
        let (here, stranger) = (net.here(5000), net.there(444));
        net.connect(A, here, net.there(443));
        net.arrive(&tcp(stranger, here, SYN)).silently(ClosedPort);
        net.arrive(&tcp(stranger, here, ACK)).silently(NoFlow);
        net.edit(|it| it.set_closed_ports(ClosedPorts::Reject));
        net.arrive(&tcp(stranger, here, SYN)).refused();
    });
}

#[test]
fn a_frame_of_an_unknown_link_is_dropped() {
    let net = &mut Net::new(false, 1);
    let mut frame = udp(net.here(9), net.there(9), b"");
    let (matcher, len) = (&mut net.workers[0], frame.len());
    assert_eq!(
        matcher.arrive(LinkId(1), &frame, Offload::NONE, net.now),
        Err(UnknownLink)
    );
    let verdict = matcher.depart(KERNEL, LinkId(1), &mut frame, len, Offload::NONE, net.now);
    assert_eq!(verdict, Err(UnknownLink));
}
