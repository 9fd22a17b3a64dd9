//! Bans, and the set that holds them.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::properties::{busy_net, damage, samples};
use super::*;

pub(super) fn set_of(addresses: &[IpAddr]) -> PrefixSet {
    addresses.iter().map(|&it| IpNet::from(it)).collect()
}

pub(super) fn everybody() -> PrefixSet {
    let nets = ["0.0.0.0/0", "::/0"].into_iter();
    nets.map(|net| net.parse().unwrap()).collect()
}

fn ban(net: &mut Net, address: IpAddr) {
    net.edit(|it| it.set_bans(set_of(&[address])));
}

#[test]
fn nothing_of_a_banned_peer_arrives_until_it_is_unbanned() {
    each(|net| {
        net.claim(A, listener(TCP, 80)).unwrap();
        net.claim(B, listener(UDP, 53)).unwrap();
        net.expose(&[listener(TCP, 22)]);
        net.connect(KERNEL, net.here(40_000), net.there(443));
        let datagram = udp(net.there(9), net.here(53), &[7; 300]);
        let mut frames = fragments(&datagram, 200, 1);
        frames.extend([
            datagram,
            tcp(net.there(9), net.here(80), SYN),
            tcp(net.there(9), net.here(22), SYN),
            tcp(net.there(9), net.here(81), SYN),
            tcp(net.there(443), net.here(40_000), ACK),
            icmp(net.peer, net.shared, ECHO_REQUEST, 1, b""),
        ]);
        ban(net, net.peer);
        frames.iter().for_each(|it| net.arrive(it).silently(Banned));
        assert_eq!(net.usage().fragment_bytes, 0);
        let other = (net.router, 9).into();
        net.arrive(&tcp(other, net.here(80), SYN)).only_to(A);

        net.edit(|it| it.set_bans(PrefixSet::default()));
        assert!(net.registry.table().firewall.is_none());
        for frame in &frames {
            assert_ne!(net.arrive(frame).dropped, Some(Banned));
        }
    });
}

#[test]
fn a_segment_for_a_banned_peer_ends_its_connection_at_both_ends() {
    each(|net| {
        net.claim(A, listener(TCP, 80)).unwrap();
        net.connect(KERNEL, net.here(40_000), net.there(443));
        ban(net, net.peer);
        for (stack, port) in [(A, 80), (KERNEL, 40_000)] {
            let sent = tcp_with(net.here(port), net.there(443), ACK, &[], b"secret");
            let (seen, ours) = (net.send(stack, &sent), transport(&sent));
            assert_eq!(
                (seen.receivers(), seen.dropped),
                (vec![stack], Some(Banned))
            );
            let (inward, outward) = (transport(&seen.stacks[0].1), transport(&seen.wire[0]));
            assert_eq!((inward[13], &inward[4..8]), (RST, &ours[8..12]));
            assert_eq!((outward[13], &outward[..12]), (RST | ACK, &ours[..12]));
            assert_eq!((outward.len(), seen.wire.len()), (20, 1));
        }
        let request = tcp(net.here(40_001), net.there(443), SYN);
        net.send(KERNEL, &request).only_to(KERNEL);
        let datagram = udp(net.here(40_001), net.there(53), b"");
        net.send(KERNEL, &datagram).silently(Banned);
        assert_eq!(net.flows(), 0);
        // It is no way to reset another's connection.
        let foreign = tcp(net.here(80), net.there(443), ACK);
        net.send(B, &foreign).silently(UnclaimedPort);
    });
}

#[test]
fn an_error_counts_as_from_the_peer_that_it_is_about() {
    each(|net| {
        net.connect(KERNEL, net.here(40_000), net.there(443));
        let sent = tcp(net.here(40_000), net.there(443), ACK);
        let error = icmp(net.router, net.shared, TOO_BIG, 1280, &sent[14..]);
        ban(net, net.router);
        net.arrive(&error).only_to(KERNEL);
        ban(net, net.peer);
        net.arrive(&error).silently(Banned);
    });
}

#[test]
fn the_links_upkeep_and_local_traffic_pass_whatever_is_banned_or_denied() {
    let mut net = busy_net(false, 1);
    let filter = Filter {
        deny: everybody(),
        ..Filter::default()
    };
    net.edit(|it| it.set_filters(vec![filter]));
    net.edit(|it| it.set_bans(everybody()));
    net.arrive(&arp(1, "192.0.2.2", "192.0.2.1"))
        .only_to(KERNEL);
    let solicitation = samples(&net).remove(2);
    net.arrive(&solicitation).only_to(KERNEL);
    let message = |operation| [vec![operation], vec![7; 239]].concat();
    let renewal = udp(net.here(68), net.there(67), &message(1));
    net.send(KERNEL, &renewal).only_wire();
    net.arrive(&udp(net.there(67), net.here(68), &message(2)))
        .only_to(KERNEL);
    let local = tcp((net.own, 7).into(), net.here(80), SYN);
    net.send(A2, &local).only_to(A);
    let table = net.registry.table();
    assert!(table.is_cut_off(net.shared, net.peer) && !table.is_cut_off(net.shared, net.own));
}

#[test]
fn a_list_too_long_for_the_cache_bans_what_it_names_and_no_neighbor() {
    each(|net| {
        net.claim(A, listener(TCP, 80)).unwrap();
        let is_v4 = net.peer.is_ipv4();
        let host = |number: u32| match is_v4 {
            true => IpAddr::from(Ipv4Addr::from_bits(11 << 24 | number)),
            false => Ipv6Addr::from_bits(0x3fff << 112 | u128::from(number) << 64).into(),
        };
        let listed = (0..).step_by(1000).take(crate::firewall::CACHED_BANS);
        let bans = set_of(&Vec::from_iter(listed.clone().map(host)));
        net.edit(|it| it.set_bans(bans));
        for number in listed.step_by(499) {
            let [banned, near, far] =
                [0, 1, 500].map(|it| tcp((host(number + it), 9).into(), net.here(80), SYN));
            net.arrive(&banned).silently(Banned);
            net.arrive(&near).only_to(A);
            net.arrive(&far).only_to(A);
        }
    });
}

/// Addresses crowd into a few places, so that networks overlap and touch.
fn address() -> impl Strategy<Value = IpAddr> {
    let byte = || prop::sample::select(&[0, 1, 2, 127, 128, 254, 255][..]);
    prop_oneof![
        [byte(), byte(), byte(), byte()].prop_map(|bytes| Ipv4Addr::from(bytes).into()),
        [byte(), byte(), byte(), byte(), byte()].prop_map(|[a, b, c, d, e]| {
            Ipv6Addr::from([a, b, 1, 0, 0, 0, 0, c, d, 0, 0, 0, 0, 0, 0, e]).into()
        }),
    ]
}

fn network() -> impl Strategy<Value = IpNet> {
    let spare_bits = prop_oneof![5 => 0..10_u8, 4 => 0..26_u8, 1 => 0..=128_u8];
    (address(), spare_bits).prop_map(|(address, spare_bits)| {
        let len = IpNet::from(address).prefix_len().saturating_sub(spare_bits);
        IpNet::new_assert(address, len).trunc()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_prefix_set_behaves_like_a_list(
        mut list in prop::collection::vec(network(), 0..60),
        changes in prop::collection::vec(prop::option::of(network()), 6),
        addresses in prop::collection::vec(address(), 60),
    ) {
        let mut set = PrefixSet::from_iter(list.iter().copied());
        for change in changes {
            let changed = change.inspect(|&net| list.insert(0, net)).or_else(|| list.pop());
            set.update(changed, |block| {
                let overlaps = move |net: &IpNet| net.contains(&block) || block.contains(net);
                list.iter().copied().filter(overlaps)
            });
            let ends = list.iter().chain(&changed).flat_map(|net| [net.network(), net.broadcast()]);
            for address in ends.chain(addresses.iter().copied()) {
                let is_listed = list.iter().any(|net| net.contains(&address.to_canonical()));
                prop_assert_eq!(set.contains(address), is_listed, "{}", address);
            }
            prop_assert_eq!(set.is_empty(), list.is_empty());
        }
    }

    #[test]
    fn no_stack_gets_tcp_or_udp_of_a_banned_peer(v6: bool, workers in 1..=4usize, damage in prop::collection::vec(damage(), 100)) {
        let mut net = busy_net(v6, workers);
        let (samples, peer) = (samples(&net), net.peer);
        ban(&mut net, peer);
        for frame in damage.into_iter().map(|damage| damage.apply(&samples)) {
            for (_, given, _) in net.arrive(&frame).stacks {
                let given = usnet_packet::ParsedFrame::parse(&given);
                prop_assert!(!given.is_ok_and(|it| it.source() == peer && it.ports().is_some()));
            }
            net.send(KERNEL, &frame);
            net.send(A2, &frame);
        }
    }
}
