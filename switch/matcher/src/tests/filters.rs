//! Filters: their lists, their rates, and floods against those.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU32;

use super::bans::{everybody, set_of};
use super::*;

fn on(ports: &[(u8, u16, u16)]) -> Filter {
    let ports = ports.iter().map(|&(protocol, a, b)| (protocol, a..=b));
    Filter {
        ports: ports.collect(),
        ..Filter::default()
    }
}

fn limited(ports: &[(u8, u16, u16)], per_second: u32) -> Filter {
    Filter {
        new_per_second: NonZeroU32::new(per_second),
        ..on(ports)
    }
}

impl Net {
    fn filter(&mut self, filters: &[Filter]) {
        self.edit(|it| it.set_filters(filters.into()));
    }

    /// Whether the first packet of an exchange gets to a stack.
    fn admits(&mut self, protocol: u8, from: SocketAddr, port: u16) -> bool {
        let frame = match protocol {
            TCP => tcp(from, self.here(port), SYN),
            _ => udp(from, self.here(port), b"?"),
        };
        !self.arrive(&frame).stacks.is_empty()
    }

    /// How many of a hundred new exchanges get to a stack.
    fn share_of(&mut self, protocol: u8, peer: IpAddr, port: u16) -> usize {
        let first = 1000 + u16::try_from(self.turn % 60_000).unwrap();
        let sources = (first..first + 100).map(|port| (peer, port).into());
        sources
            .filter(|&it| self.admits(protocol, it, port))
            .count()
    }
}

#[test]
fn a_peer_must_pass_every_filter_on_its_port_whoever_has_that() {
    each(|net| {
        net.claim(A, listener(TCP, 80)).unwrap();
        net.claim(A, listener(UDP, 80)).unwrap();
        net.claim(B, listener(UDP, 90)).unwrap();
        net.expose(&[listener(TCP, 22), listener(TCP, 81)]);
        let (peer, router, stranger) = (net.peer, net.router, net.own);
        net.filter(&[
            Filter {
                allow: Some(set_of(&[peer, router])),
                ..on(&[(TCP, 22, 80), (UDP, 90, 90)])
            },
            Filter {
                allow: Some(everybody()),
                deny: set_of(&[peer]),
                ..on(&[(TCP, 80, 80)])
            },
        ]);
        for (protocol, port, expected) in [
            (TCP, 22, [true, true, false]),
            (TCP, 80, [false, true, false]),
            (TCP, 81, [true; 3]),
            (UDP, 80, [true; 3]),
            (UDP, 90, [true, true, false]),
        ] {
            let seen =
                [peer, router, stranger].map(|it| net.admits(protocol, (it, 9).into(), port));
            assert_eq!(seen, expected, "{protocol}:{port}");
        }
        let pieces = fragments(&udp((stranger, 9).into(), net.here(90), &[7; 300]), 200, 1);
        let mut seen = Vec::from_iter(pieces.iter().map(|piece| net.arrive(piece)));
        seen.pop().unwrap().silently(Filtered);
    });
}

#[test]
fn new_filters_cut_off_only_the_connections_that_they_no_longer_admit() {
    each(|net| {
        net.claim(A, listener(TCP, 80)).unwrap();
        net.expose(&[listener(TCP, 22)]);
        let ends = [net.there(9), (net.router, 9).into()];
        for there in ends {
            net.send(KERNEL, &tcp(net.here(22), there, ACK)).only_wire();
        }
        for ports in [&[][..], &[(TCP, 1, 100)]] {
            net.filter(&[Filter {
                deny: set_of(&[net.router]),
                ..limited(ports, 1)
            }]);
            for (stack, port) in [(A, 80), (KERNEL, 22)].repeat(3) {
                let [admitted, denied] = ends.map(|there| tcp(there, net.here(port), ACK));
                net.arrive(&admitted).only_to(stack);
                net.arrive(&denied).silently(Filtered);
            }
        }
    });
}

#[test]
fn a_filter_without_ports_lets_in_the_replies_to_what_the_host_began() {
    each(|net| {
        net.claim(A, replies(TCP, 5000)).unwrap();
        net.claim(B, listener(UDP, 5001)).unwrap();
        net.claim_own(A2);
        let range = Exposure::new(listener(TCP, 50_000), Some(60_000));
        net.edit(|it| it.expose(&[range])).unwrap();
        net.filter(&[Filter {
            allow: Some(PrefixSet::default()),
            ..limited(&[], 1)
        }]);
        let there = net.there(443);
        for (stack, here) in [
            (KERNEL, net.here(40_000)),
            (KERNEL, net.here(55_000)),
            (A, net.here(5000)),
            (A2, (net.own, 7).into()),
        ] {
            net.arrive(&tcp(there, here, ACK)).silently(Filtered);
            net.connect(stack, here, there);
            net.wait(60);
            net.arrive(&tcp(there, here, ACK)).only_to(stack);
            net.arrive(&tcp(there, here, SYN)).silently(Filtered);
            let quote = &tcp(here, there, ACK)[14..];
            net.arrive(&icmp(net.router, here.ip(), TOO_BIG, 1280, quote))
                .only_to(stack);
        }
        for (stack, here) in [(KERNEL, net.here(40_000)), (B, net.here(5001))] {
            for there in [net.there(53), net.there(54)] {
                net.arrive(&udp(there, here, b"")).silently(Filtered);
                net.send(stack, &udp(here, there, b"")).only_wire();
                net.arrive(&udp(there, here, b"")).only_to(stack);
            }
        }
        let (host, peer) = (net.shared, net.peer);
        let ping = |from, to, kind| icmp(from, to, kind, 1 << 16, b"");
        net.arrive(&ping(peer, host, ECHO_REQUEST))
            .silently(Filtered);
        net.send(KERNEL, &ping(host, peer, ECHO_REQUEST))
            .only_wire();
        net.arrive(&ping(peer, host, ECHO_REPLY)).only_to(KERNEL);
    });
}

#[test]
fn each_peer_gets_its_rate_whichever_worker_is_asked() {
    for protocol in [TCP, UDP] {
        each(|net| {
            net.claim(A, listener(protocol, 80)).unwrap();
            net.claim(A, listener(protocol, 82)).unwrap();
            net.expose(&[listener(protocol, 81)]);
            let filters = [limited(&[(protocol, 80, 81), (protocol, 81, 81)], 20)];
            net.filter(&filters);
            let peer = net.peer;
            assert!(net.admits(protocol, net.there(9), 80));
            assert_eq!(net.share_of(protocol, peer, 81), 19);
            assert_eq!(net.share_of(protocol, peer, 82), 100);
            // What has begun goes on.
            let more = match protocol {
                TCP => tcp(net.there(9), net.here(80), ACK),
                _ => udp(net.there(9), net.here(80), b""),
            };
            net.arrive(&more).only_to(A);

            let neighbor = net.share_of(protocol, net.router, 80);
            assert_eq!(neighbor, if peer.is_ipv4() { 20 } else { 0 });
            if peer.is_ipv6() {
                assert_eq!(net.share_of(protocol, ip("2001:db8:0:1::2"), 80), 20);
            }
            net.filter(&filters);
            assert_eq!(net.share_of(protocol, peer, 80), 0);
            net.now += Duration::from_millis(250);
            assert_eq!(net.share_of(protocol, peer, 80), 5);
            net.wait(3600);
            assert_eq!(net.share_of(protocol, peer, 80), 20);
        });
    }
}

#[test]
fn answers_to_an_unconnected_socket_do_not_count_as_new() {
    each(|net| {
        net.claim(A, listener(UDP, 5000)).unwrap();
        net.filter(&[limited(&[], 1)]);
        for port in 1..10 {
            net.send(A, &udp(net.here(5000), net.there(port), b""))
                .only_wire();
            assert!(net.admits(UDP, net.there(port), 5000));
        }
        assert_eq!(net.flows(), 0);
    });
}

/// Ten million forged sources a second, until there have been `USNET_TEST_FLOOD_MILLIONS`, or one.
fn flood(protocol: u8, v6: bool) {
    const RATE: u32 = 20;
    let millions = std::env::var("USNET_TEST_FLOOD_MILLIONS").map_or(1, |it| it.parse().unwrap());
    let host = |number: u32| match v6 {
        false => IpAddr::from(Ipv4Addr::from_bits(11 << 24 | number)),
        true => Ipv6Addr::from_bits(0x3fff << 112 | u128::from(number) << 64).into(),
    };
    let mut net = Net::new(v6, 2);
    net.claim(A, listener(protocol, 80)).unwrap();
    net.filter(&[limited(&[(protocol, 80, 80)], RATE)]);
    let [greedy, regular, caller, latecomer] = [1, 2, 3, 4].map(host);
    let calls = Vec::from_iter((1..=20).map(|port| SocketAddr::from((caller, port))));
    assert!(calls.iter().all(|&call| net.admits(protocol, call, 80)));
    let mut forged = match protocol {
        TCP => tcp((greedy, 9).into(), net.here(80), SYN),
        _ => udp((greedy, 9).into(), net.here(80), b""),
    };
    let (mut greedys, source) = (0, if v6 { 22..38 } else { 26..30 });
    for step in 0..1000 * millions {
        net.now += Duration::from_micros(100);
        for number in 0..1000 {
            let address = host(1_000_000 + step * 1000 + number);
            forged[source.clone()].copy_from_slice(&octets(address));
            let worker = &mut net.workers[number as usize % 2];
            let verdict = worker.arrive(LinkId::FIRST, &forged, Offload::NONE, net.now);
            assert!(verdict.is_ok(), "the first request of {address}");
        }
        let port = 1000 + u16::try_from(step).unwrap();
        greedys += u32::from(net.admits(protocol, (greedy, port).into(), 80));
        // Its whole burst while the tables fill, and then its rate.
        if step % 500 == 0 || step < 950 && step % 50 == 0 {
            assert!(net.admits(protocol, (regular, port).into(), 80));
        }
        if protocol == UDP {
            // The caller has no credit left, so none of its exchanges may count as new again.
            assert!(net.admits(UDP, calls[step as usize % calls.len()], 80));
            assert!(step < 600 || net.admits(UDP, (latecomer, 9).into(), 80));
        }
    }
    let earned = RATE * millions / 10;
    assert!(
        protocol == UDP || (RATE..=RATE + earned).contains(&greedys),
        "{greedys}"
    );
    assert_eq!(net.flows(), 0);
    net.wait(30);
    assert_eq!(net.share_of(protocol, greedy, 80), RATE as usize);
}

#[test]
fn forged_requests_take_no_peers_share_and_free_no_peer_of_its_limit() {
    flood(TCP, false);
    flood(TCP, true);
}

#[test]
fn forged_datagrams_take_no_peers_share_and_end_no_exchange() {
    flood(UDP, false);
}
