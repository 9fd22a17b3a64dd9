//! Ping, errors, and the answers of closed ports.

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{Icmpv4Packet, Icmpv4Repr, Icmpv6Packet, Icmpv6Repr};

use super::*;

/// Whether smoltcp takes the frame for a valid ICMP message.
fn is_valid_icmp(frame: &[u8]) -> bool {
    let (layout, checks) = (layout(frame), ChecksumCapabilities::default());
    match (layout.source(frame), layout.destination(frame)) {
        (IpAddr::V6(from), IpAddr::V6(to)) => Icmpv6Repr::parse(
            &from,
            &to,
            &Icmpv6Packet::new_unchecked(&frame[54..]),
            &checks,
        )
        .is_ok(),
        _ => Icmpv4Repr::parse(&Icmpv4Packet::new_unchecked(&frame[34..]), &checks).is_ok(),
    }
}

#[test]
fn the_switch_answers_each_ping_once() {
    each(|net| {
        net.claim_own(A);
        for address in [net.shared, net.own] {
            let request = icmp(net.peer, address, ECHO_REQUEST, 0x0007_0001, b"hello");
            let reply = net.arrive(&request).only_wire();
            let expected = icmp(address, net.peer, ECHO_REPLY, 0x0007_0001, b"hello");
            assert!(is_valid_icmp(&reply) && reply[..6] == PEER_MAC);
            assert_eq!(transport(&reply), transport(&expected));
            net.arrive(&corrupt(request)).silently(BadChecksum);
        }
        net.arrive(&icmp(net.peer, net.group, ECHO_REQUEST, 0, b""))
            .silently(NoSubscriber);
    });
}

#[test]
fn a_big_ping_is_answered_in_fragments_no_bigger_than_its_own() {
    each(|net| {
        let request = icmp(net.peer, net.shared, ECHO_REQUEST, 1, &[7; 4000]);
        let pieces = fragments(&request, 1280, 1);
        let replies: Vec<_> = pieces
            .iter()
            .flat_map(|piece| net.arrive(piece).wire)
            .collect();
        let lengths = |frames: &[Vec<u8>]| frames.iter().map(Vec::len).collect::<Vec<_>>();
        assert_eq!(lengths(&replies), lengths(&pieces));
    });
}

#[test]
fn echo_replies_go_to_whoever_asked() {
    each(|net| {
        let protocol = layout(&icmp(net.peer, net.shared, ECHO_REPLY, 0, b"")).protocol();
        let reply = |net: &Net, id: u32| icmp(net.peer, net.shared, ECHO_REPLY, id << 16, b"");
        net.arrive(&reply(net, 1)).silently(NoFlow);
        net.claim(A, Rule::replies_only(protocol, Local::Shared, None))
            .unwrap();
        for (stack, id) in [(KERNEL, 1), (A, 2)] {
            net.send(
                stack,
                &icmp(net.shared, net.peer, ECHO_REQUEST, id << 16, b""),
            )
            .only_wire();
            for _ in 0..3 {
                net.arrive(&reply(net, id)).only_to(stack);
                net.arrive(&icmp(net.peer, net.shared, ECHO_REQUEST, id << 16, b""))
                    .only_wire();
            }
        }
        net.arrive(&reply(net, 3)).silently(NoFlow);
    });
}

#[test]
fn errors_are_rebuilt_for_the_sender_of_the_quoted_packet() {
    each(|net| {
        net.claim(A, listener(TCP, 80)).unwrap();
        net.claim(B, replies(TCP, 5000)).unwrap();
        for (stack, port) in [(KERNEL, 40_000), (A, 80), (B, 5000)] {
            let sent = tcp_with(net.here(port), net.there(443), ACK, &[], &[0xee; 400]);
            let error = icmp(net.router, net.shared, TOO_BIG, 1280, &sent[14..]);
            if stack != A {
                net.arrive(&error).silently(UnknownIcmpError);
            }
            net.send(stack, &sent).only_wire();
            net.arrive(&corrupt(error.clone())).silently(BadChecksum);

            let rebuilt = net.arrive(&error).only_to(stack);
            let (original, message) = (transport(&error), transport(&rebuilt));
            let quoted_ends = layout(&sent).transport_offset() - 14 + 8;
            assert_eq!(message.len(), 8 + quoted_ends);
            assert_eq!(
                (&message[..2], &message[4..8]),
                (&original[..2], &original[4..8])
            );
            assert_eq!(message[20..], original[20..message.len()]);
            assert_eq!(layout(&rebuilt).source(&rebuilt), net.router);
        }
    });
}

#[test]
fn an_error_may_quote_the_first_fragment_of_a_datagram() {
    each(|net| {
        let sent = net
            .send(KERNEL, &udp(net.here(5000), net.there(53), &[0; 3000]))
            .wire;
        let error = |piece: &[u8]| icmp(net.router, net.shared, TOO_BIG, 1280, &piece[14..200]);
        let (first, second) = (error(&sent[0]), error(&sent[1]));
        net.arrive(&first).only_to(KERNEL);
        assert!(net.arrive(&second).stacks.is_empty());
    });
}

#[test]
fn other_icmp_never_reaches_the_kernel() {
    each(|net| {
        let sent = udp(net.here(5000), net.there(53), b"?");
        net.send(KERNEL, &sent).only_wire();
        let protocol = layout(&icmp(net.peer, net.shared, ECHO_REPLY, 0, b"")).protocol();
        net.expose(&[
            Rule::listener(protocol, Local::Shared, None),
            listener(TCP, 22),
        ]);
        let (redirect, timestamp, odd_code) =
            ([[5, 1], [137, 0]], [[13, 0], [139, 0]], [[3, 99], [1, 99]]);
        for (kinds, word) in [(redirect, 0), (timestamp, 0), (odd_code, 0), (TOO_BIG, 60)] {
            net.arrive(&icmp(net.peer, net.shared, kinds, word, &sent[14..]))
                .silently(UnwantedIcmp);
        }
        let unconnected = tcp(net.here(22), net.there(9), ACK);
        let of_another_host = udp((net.own, 5000).into(), net.there(53), b"?");
        for quoted in [unconnected, of_another_host] {
            net.arrive(&icmp(net.peer, net.shared, TOO_BIG, 1280, &quoted[14..]))
                .silently(UnknownIcmpError);
        }
        net.arrive(&icmp(net.peer, net.shared, ECHO_REQUEST, 0, b""))
            .only_to(KERNEL);
    });
}

#[test]
fn closed_ports_answer_within_a_rate_or_not_at_all() {
    each(|net| {
        let syn = tcp(net.there(9), net.here(81), SYN);
        let reset = net.arrive(&syn).refused();
        assert_eq!(
            transport(&reset)[..14],
            [0, 81, 0, 9, 0, 0, 0, 0, 0, 0, 0, 101, 0x50, RST | ACK]
        );
        let datagram = udp(net.there(9), net.here(81), b"anyone?");
        let error = net.arrive(&datagram).refused();
        assert!(is_valid_icmp(&error));
        assert_eq!(
            transport(&error)[..2],
            PORT_UNREACHABLE[usize::from(net.shared.is_ipv6())]
        );
        assert_eq!(transport(&error)[8..], datagram[14..]);
        net.arrive(&corrupt(datagram)).silently(BadChecksum);

        net.wait(1);
        assert!((200..300).contains(&(0..1000).flat_map(|_| net.arrive(&syn).wire).count()));
        net.wait(1);
        net.arrive(&syn).refused();
        net.edit(|it| it.set_closed_ports(ClosedPorts::Drop));
        net.arrive(&syn).silently(ClosedPort);
    });
}
