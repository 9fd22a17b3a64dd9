//! ARP, neighbour discovery, broadcast and multicast.

use usnet_packet::protocol::{ICMPV6, IGMP};

use super::*;

fn neighbor(kind: u8, from: &str, to: &str, target: &str, options: &[u8]) -> Vec<u8> {
    let body = [
        &[kind, 0, 0, 0, 0, 0, 0, 0][..],
        &octets(ip(target)),
        options,
    ]
    .concat();
    ip_frame(ip(from), ip(to), ICMPV6, 255, &[], &body)
}

fn advertisement(from: &str, hop_limit: u8, options: &[u8]) -> Vec<u8> {
    let body = [&[134][..], &[0; 15], options].concat();
    ip_frame(ip(from), ip("ff02::1"), ICMPV6, hop_limit, &[], &body)
}

#[test]
fn each_arp_request_has_one_answerer() {
    let net = &mut Net::new(false, 4);
    net.claim_own(A);
    net.arrive(&arp(1, "192.0.2.2", "192.0.2.1"))
        .only_to(KERNEL);
    net.send(A, &arp(2, "192.0.2.1", "192.0.2.2"))
        .silently(ForgedNeighbor);
    let reply = net
        .send(KERNEL, &arp(2, "192.0.2.1", "192.0.2.2"))
        .only_wire();
    assert_eq!(reply[22..28], MAC);

    let reply = net.arrive(&arp(1, "192.0.2.2", "192.0.2.9")).only_wire();
    assert_eq!(
        reply[21..],
        [&[2][..], &MAC, &[192, 0, 2, 9], &PEER_MAC, &[192, 0, 2, 2]].concat()
    );

    net.send(B, &arp(1, "192.0.2.1", "192.0.2.2")).only_wire();
    assert_eq!(
        net.arrive(&arp(2, "192.0.2.2", "192.0.2.1")).receivers(),
        [KERNEL, B]
    );
    net.arrive(&arp(3, "192.0.2.2", "192.0.2.1"))
        .silently(BadLinkControl);
    net.arrive(&arp(1, "192.0.2.2", "192.0.2.1")[..41])
        .silently(BadLinkControl);

    net.send(A, &arp(1, "192.0.2.9", "192.0.2.1")).only_to(A);
    net.send(KERNEL, &arp(1, "192.0.2.1", "192.0.2.9"))
        .only_to(KERNEL);
}

#[test]
fn a_service_hears_only_from_the_neighbours_that_it_has_asked_for() {
    let net = &mut Net::new(false, 4);
    net.send(A, &arp(1, "192.0.2.1", "192.0.2.2")).only_wire();
    net.send(
        B,
        &neighbor(135, "2001:db8::1", "ff02::1:ff00:2", "2001:db8::2", &[]),
    )
    .only_wire();
    for (frame, services) in [
        (arp(2, "192.0.2.2", "192.0.2.1"), &[A][..]),
        (arp(1, "192.0.2.2", "192.0.2.1"), &[A]),
        (arp(2, "192.0.2.2", "0.0.0.0"), &[A]),
        (arp(1, "192.0.2.2", "192.0.2.2"), &[A]),
        (arp(2, "192.0.2.2", "192.0.2.2"), &[A]),
        (arp(1, "192.0.2.2", "192.0.2.3"), &[]),
        (arp(2, "192.0.2.2", "192.0.2.3"), &[]),
        (arp(1, "192.0.2.3", "192.0.2.3"), &[]),
        (arp(2, "192.0.2.3", "192.0.2.1"), &[]),
        (
            neighbor(136, "2001:db8::2", "ff02::1", "2001:db8::2", &[]),
            &[B],
        ),
        (
            neighbor(135, "2001:db8::2", "2001:db8::1", "2001:db8::1", &[]),
            &[B],
        ),
        (
            neighbor(135, "2001:db8::2", "ff02::1:ff00:3", "2001:db8::3", &[]),
            &[],
        ),
        (
            neighbor(136, "2001:db8::3", "ff02::1", "2001:db8::3", &[]),
            &[],
        ),
    ] {
        assert_eq!(
            net.arrive(&frame).receivers(),
            [&[KERNEL], services].concat()
        );
    }

    // Past the limit of what is remembered, a service must still get its answers.
    for host in 0x100..0x300 {
        let target = format!("2001:db8::{host:x}");
        net.send(A2, &neighbor(135, "2001:db8::1", "ff02::1", &target, &[]))
            .only_wire();
        let answer = neighbor(136, &target, "2001:db8::1", &target, &[]);
        assert_eq!(net.arrive(&answer).receivers(), [KERNEL, A2]);
    }
}

#[test]
fn a_service_speaks_only_for_its_own_addresses() {
    let net = &mut Net::new(false, 1);
    net.claim_own(A);
    net.send(A, &arp(1, "192.0.2.9", "192.0.2.9")).only_wire();
    for (operation, sender, target) in [
        (2, "192.0.2.9", "192.0.2.2"),
        (1, "192.0.2.254", "192.0.2.2"),
        (1, "192.0.2.1", "192.0.2.1"),
        (1, "0.0.0.0", "192.0.2.1"),
    ] {
        net.send(B, &arp(operation, sender, target))
            .silently(ForgedNeighbor);
    }

    let net = &mut Net::new(true, 1);
    net.claim_own(A);
    let foreign_mac = [2, 1, 2, 9, 9, 9, 9, 9];
    let sent = net.send(
        A,
        &neighbor(136, "2001:db8::9", "ff02::1", "2001:db8::9", &foreign_mac),
    );
    assert_eq!(transport(&sent.only_wire())[26..], MAC);
    for (kind, from, target) in [
        (136, "2001:db8::1", "2001:db8::1"),
        (136, "2001:db8::1", "2001:db8::9"),
        (135, "2001:db8::fe", "2001:db8::2"),
        (135, "::", "2001:db8::1"),
    ] {
        net.send(B, &neighbor(kind, from, "ff02::1", target, &[]))
            .silently(ForgedNeighbor);
    }
    net.send(A, &advertisement("fe80::1", 255, &[]))
        .silently(KernelOnly);
    net.send(A, &icmp(net.own, net.peer, [[5, 0], [137, 0]], 0, b""))
        .silently(KernelOnly);
    net.send(A, &icmp(net.own, net.group, [[0, 0], [132, 0]], 0, b""))
        .silently(KernelOnly);
}

#[test]
fn neighbours_are_found_and_the_kernels_probe_gets_no_local_answer() {
    let net = &mut Net::new(true, 4);
    net.claim_own(A);
    net.send(
        KERNEL,
        &neighbor(135, "::", "ff02::1:ff00:1", "2001:db8::1", &[]),
    )
    .only_wire();
    let asks = |from, target| neighbor(135, from, "ff02::1:ff00:1", target, &[]);
    net.arrive(&asks("2001:db8::2", "2001:db8::1"))
        .only_to(KERNEL);
    net.arrive(&asks("::", "2001:db8::77")).only_to(KERNEL);
    let duplicate = neighbor(136, "2001:db8::1", "ff02::1", "2001:db8::1", &[]);
    net.arrive(&duplicate).only_to(KERNEL);

    for (from, flags) in [("2001:db8::2", 0x60), ("::", 0x20)] {
        let answer = net.arrive(&asks(from, "2001:db8::9")).only_wire();
        assert_eq!(
            transport(&answer)[4..],
            [&[flags, 0, 0, 0][..], &octets(net.own), &[2, 1], &MAC].concat()
        );
    }
    net.send(A, &asks("2001:db8::9", "2001:db8::1")).only_to(A);
    net.send(KERNEL, &asks("2001:db8::1", "2001:db8::9"))
        .only_to(KERNEL);
    net.send(B, &asks("2001:db8::1", "2001:db8::2")).only_wire();
}

#[test]
fn only_sound_router_advertisements_from_the_link_pass() {
    let net = &mut Net::new(true, 4);
    let good = advertisement("fe80::2", 255, &[5, 1, 0, 0, 0, 0, 5, 0]);
    net.arrive(&good).only_to(KERNEL);
    for bad in [
        advertisement("fe80::2", 254, &[]),
        advertisement("2001:db8::2", 255, &[]),
        advertisement("fe80::2", 255, &[25, 0, 0, 0, 0, 0, 0, 0]),
        advertisement("fe80::2", 255, &[25, 2, 0, 0, 0, 0, 0, 0]),
        advertisement("fe80::2", 255, &[3, 1, 64, 0, 0, 0, 0, 0]),
        fragments(&good, 1500, 1).remove(0),
    ] {
        net.arrive(&bad).silently(BadLinkControl);
    }
    net.arrive(&corrupt(good)).silently(BadChecksum);
}

#[test]
fn membership_queries_reach_the_kernel_alone() {
    let net = &mut Net::new(false, 1);
    let igmp = |hop_limit, options: &[u8], body: &[u8]| {
        ip_frame(
            ip("192.0.2.2"),
            ip("224.0.0.1"),
            IGMP,
            hop_limit,
            options,
            body,
        )
    };
    let (alert, query) = ([0x94, 4, 0, 0], [0x11, 100, 0, 0, 0, 0, 0, 0, 2, 125, 0, 0]);
    net.arrive(&igmp(1, &alert, &query)).only_to(KERNEL);
    net.arrive(&igmp(2, &alert, &query))
        .silently(BadLinkControl);
    net.arrive(&igmp(1, &[7, 4, 0, 0], &query))
        .silently(BadLinkControl);
    net.arrive(&igmp(1, &alert, &[&query[..11], &[9]].concat()))
        .silently(BadLinkControl);
    net.arrive(&igmp(1, &alert, &[0x16, 0, 0, 0, 239, 1, 2, 3]))
        .silently(UnwantedIcmp);

    let query = [&[130][..], &[0; 27]].concat();
    let mld = |from, options: &[u8]| ip_frame(ip(from), ip("ff02::1"), ICMPV6, 1, options, &query);
    let alert = [0, 0, 5, 2, 0, 0, 1, 0];
    net.arrive(&mld("fe80::2", &alert)).only_to(KERNEL);
    net.arrive(&mld("fe80::2", &[0, 0, 1, 0, 5, 2, 0, 0]))
        .only_to(KERNEL);
    net.arrive(&mld("2001:db8::2", &alert))
        .silently(BadLinkControl);
    net.arrive(&mld("fe80::2", &[])).silently(BadLinkControl);
    net.arrive(&mld("fe80::2", &[60, 0, 5, 2, 0, 0, 1, 0]))
        .silently(BadLinkControl);
    let report = ip_frame(
        ip("::"),
        ip("ff02::16"),
        ICMPV6,
        1,
        &alert,
        &[143, 0, 0, 0, 0, 0, 0, 0],
    );
    net.send(KERNEL, &report).only_wire();
}

#[test]
fn multicast_goes_to_the_stacks_that_asked() {
    each(|net| {
        let (group, to) = (net.group, SocketAddr::new(net.group, 5353));
        let frame = udp(net.there(9), to, b"hello");
        net.claim(A, listener(UDP, 5353)).unwrap();
        net.claim_own(B);
        net.arrive(&frame).silently(NoSubscriber);

        net.edit(|it| it.join(A, group).and(it.join(B, group)))
            .unwrap();
        net.claim(A2, Rule::listener(UDP, Local::Address(group), Some(5353)))
            .unwrap();
        assert_eq!(net.arrive(&frame).receivers(), [A, B, A2]);

        let pending = Offload::unsegmented(Checksum::Pending);
        let seen = net.send_with(A, &corrupt(udp(net.here(5353), to, &[0; 500])), pending);
        assert_eq!(seen.receivers(), [B, A2]);
        assert_eq!(transport(&seen.wire[0]).len(), 508);

        assert!(net.edit(|it| it.leave(A, group)));
        net.expose(&[Rule::listener(UDP, Local::Address(group), Some(5353))]);
        assert_eq!(net.arrive(&frame).receivers(), [KERNEL, B, A2]);
        net.arrive(&corrupt(frame)).silently(BadChecksum);
    });
}

#[test]
fn broadcast_goes_to_wildcard_listeners() {
    let net = &mut Net::new(false, 4);
    net.claim(A, listener(UDP, 137)).unwrap();
    net.claim(A2, replies(UDP, 138)).unwrap();
    net.claim_own(B);
    for everyone in [ip("255.255.255.255"), ip("192.0.2.255")] {
        net.arrive(&udp(net.there(9), (everyone, 137).into(), b""))
            .only_to(A);
        net.arrive(&udp(net.there(9), (everyone, 138).into(), b""))
            .silently(NoSubscriber);
    }
    net.edit(|it| it.join(B, ip("255.255.255.255"))).unwrap();
    let seen = net.send(
        KERNEL,
        &udp(net.here(9), (ip("192.0.2.255"), 137).into(), b""),
    );
    assert_eq!((seen.receivers(), seen.wire.len()), (vec![A, B], 1));
}

#[test]
fn neighbours_and_groups_are_heard_only_on_the_link_where_they_were_asked_for() {
    let net = &mut Net::new(false, 4);
    let (second, group) = (net.edit(|it| it.add_link(MAC)).unwrap(), net.group);
    net.claim(A, listener(UDP, 5353)).unwrap();
    net.edit(|it| it.join_on(A, second, group)).unwrap();
    assert!(net.edit(|it| it.join_on(A, LinkId(2), group)).is_err());
    let datagram = udp(net.there(9), (group, 5353).into(), b"");
    let answer = arp(2, "192.0.2.2", "192.0.2.1");

    net.link = second;
    net.send(A, &arp(1, "192.0.2.1", "192.0.2.2")).only_wire();
    assert_eq!(net.arrive(&answer).receivers(), [KERNEL, A]);
    net.arrive(&datagram).only_to(A);
    net.link = LinkId::FIRST;
    net.arrive(&answer).only_to(KERNEL);
    net.arrive(&datagram).silently(NoSubscriber);
}

#[test]
fn a_link_local_address_that_is_ours_on_one_link_is_a_neighbours_on_another() {
    let net = &mut Net::new(true, 1);
    let second = net.edit(|it| it.add_link(MAC)).unwrap();
    net.edit(|it| it.set_scopes([(LinkId::FIRST, ip("fe80::1"))]));
    net.claim(A, listener(UDP, 7)).unwrap();
    let (scoped, here) = ((ip("fe80::1"), 7).into(), net.here(7));
    let from_afar = udp(net.there(9), scoped, b"");
    let question = neighbor(135, "2001:db8::1", "ff02::1:ff00:1", "fe80::1", &[]);

    net.arrive(&from_afar).only_to(A);
    net.arrive(&udp(scoped, here, b"")).silently(BadSource);
    net.send(A, &question).only_to(A);
    net.link = second;
    net.arrive(&from_afar).silently(OtherHost);
    net.arrive(&udp(scoped, here, b"")).only_to(A);
    net.send(A, &question).only_wire();
    net.send(A, &udp(here, scoped, b"")).only_wire();
    net.send(A, &udp(scoped, net.there(9), b""))
        .silently(ForeignSource);
}
