//! How long flows last.

use super::*;

const DAY: u64 = 86_400;

fn socket(protocol: u8, local: SocketAddr, remote: SocketAddr) -> Connection {
    Connection {
        protocol,
        local,
        remote,
    }
}

#[test]
fn a_closed_connection_closes_its_hole() {
    each(|net| {
        net.claim(A, replies(TCP, 5000)).unwrap();
        for (stack, port) in [(KERNEL, 40_000), (A, 5000)] {
            let (here, there) = (net.here(port), net.there(443));
            net.connect(stack, here, there);
            net.send(stack, &tcp(here, there, FIN | ACK)).only_wire();
            net.wait(600);
            net.arrive(&tcp(there, here, FIN | ACK)).only_to(stack);
            net.wait(4);
            net.arrive(&tcp(there, here, ACK)).only_to(stack);
            net.wait(2);
            net.arrive(&tcp(there, here, ACK)).silently(NoFlow);

            net.connect(stack, here, there);
            net.send(stack, &tcp(here, there, RST)).only_wire();
            net.arrive(&tcp(there, here, ACK)).silently(NoFlow);

            net.connect(stack, here, there);
            net.arrive(&tcp(there, here, RST)).only_to(stack);
            net.wait(6);
            net.arrive(&tcp(there, here, ACK)).silently(NoFlow);
        }
    });
}

#[test]
fn no_data_passes_before_the_handshake() {
    each(|net| {
        let (here, there) = (net.here(40_000), net.there(443));
        net.send(KERNEL, &tcp(here, there, SYN)).only_wire();
        net.arrive(&tcp_with(there, here, ACK, &[], b"early"))
            .silently(NoFlow);
        net.wait(31);
        net.arrive(&tcp(there, here, SYN | ACK)).silently(NoFlow);
    });
}

#[test]
fn a_forged_or_corrupt_reset_does_not_end_a_connection() {
    each(|net| {
        net.claim(A, replies(TCP, 5000)).unwrap();
        let (here, there) = (net.here(5000), net.there(443));
        net.connect(A, here, there);
        net.arrive(&corrupt(tcp(there, here, RST)))
            .silently(BadChecksum);
        net.wait(60);
        net.arrive(&tcp(there, here, RST)).only_to(A);
        net.send(A, &tcp(here, there, ACK)).only_wire();
        net.wait(60);
        net.arrive(&tcp(there, here, ACK)).only_to(A);
    });
}

#[test]
fn listings_keep_idle_flows_and_end_the_rest() {
    each(|net| {
        let (kept, gone, there) = (net.here(40_000), net.here(40_001), net.there(443));
        net.connect(KERNEL, kept, there);
        net.connect(KERNEL, gone, there);
        for _ in 0..40 {
            net.now += Duration::from_secs(DAY);
            net.list(&[socket(TCP, kept, there), socket(UDP, kept, there)]);
        }
        net.wait(1000);
        net.list(&[]);
        net.arrive(&tcp(there, kept, ACK)).only_to(KERNEL);
        net.arrive(&udp(there, kept, b"")).only_to(KERNEL);
        net.arrive(&tcp(there, gone, ACK)).silently(NoFlow);
        for _ in 0..2 {
            net.wait(30);
            net.list(&[]);
        }
        net.arrive(&tcp(there, kept, ACK)).silently(NoFlow);
    });
}

#[test]
fn a_new_switch_resets_no_connection() {
    each(|net| {
        let there = net.there(9);
        net.list(&[socket(TCP, net.here(40_000), there)]);
        net.arrive(&tcp_with(there, net.here(40_000), ACK, &[], b"x"))
            .only_to(KERNEL);
        net.send(KERNEL, &tcp(net.here(40_001), there, ACK))
            .only_wire();
        net.arrive(&tcp(there, net.here(40_001), ACK))
            .only_to(KERNEL);

        let late = tcp_with(there, net.here(80), ACK, &[], b"x");
        net.wait(DAY / 24);
        net.arrive(&late).silently(NoFlow);
        net.claim(A, listener(TCP, 80)).unwrap();
        net.arrive(&late).only_to(A);

        net.edit(|it| it.remove_stack(A));
        assert_eq!(
            transport(&net.arrive(&late).only_wire())[4..14],
            [0, 0, 0, 200, 0, 0, 0, 0, 0x50, RST]
        );
        net.arrive(&tcp(there, net.here(80), RST | ACK))
            .silently(NoFlow);
    });
}

#[test]
fn a_service_that_leaves_has_its_peers_reset_in_both_families() {
    each(|net| {
        for local in [Local::SharedV4, Local::SharedV6] {
            net.claim(A, Rule::listener(TCP, local, Some(80))).unwrap();
        }
        net.edit(|it| it.remove_stack(A));
        let late = tcp(net.there(1), net.here(80), ACK);
        assert_eq!(transport(&net.arrive(&late).only_wire())[13], RST);
    });
}

#[test]
fn the_switch_resets_no_connection_of_the_kernels_on_a_port_that_a_service_gave_up() {
    each(|net| {
        let (here, there) = (net.here(40_000), net.there(443));
        let late = tcp(there, here, ACK);
        for _ in 0..2 {
            net.claim(A, replies(TCP, 40_000)).unwrap();
            assert!(net.edit(|it| it.release(A, &replies(TCP, 40_000))));
            assert_eq!(transport(&net.arrive(&late).only_wire())[13], RST);
            net.connect(KERNEL, here, there);
            net.arrive(&tcp(there, here, RST)).only_to(KERNEL);
            net.wait(6);
            net.arrive(&late).silently(NoFlow);
        }
    });
}

#[test]
fn the_kernels_last_word_does_not_take_a_port_back() {
    each(|net| {
        let (here, there) = (net.here(80), net.there(9));
        net.connect(KERNEL, here, there);
        net.send(KERNEL, &tcp(here, there, FIN | ACK)).only_wire();
        net.arrive(&tcp(there, here, FIN | ACK)).only_to(KERNEL);
        net.claim(A, listener(TCP, 80)).unwrap();
        net.send(KERNEL, &tcp(here, there, ACK)).only_wire();
        net.arrive(&tcp(there, here, SYN)).only_to(A);
        net.send(A, &tcp(here, there, SYN | ACK)).only_wire();
    });
}

#[test]
fn a_syn_flood_adds_no_state_and_a_reload_drops_no_connection() {
    each(|net| {
        net.expose(&[listener(TCP, 22)]);
        net.claim(A, listener(TCP, 80)).unwrap();
        for (stack, here) in [(KERNEL, net.here(22)), (A, net.here(80))] {
            for port in 1..100 {
                net.arrive(&tcp(net.there(port), here, SYN)).only_to(stack);
                net.send(stack, &tcp(here, net.there(port), SYN | ACK))
                    .only_wire();
            }
        }
        assert_eq!(net.flows(), 0);

        net.send(KERNEL, &tcp(net.here(22), net.there(1), ACK))
            .only_wire();
        net.expose(&[]);
        net.arrive(&tcp(net.there(1), net.here(22), ACK))
            .only_to(KERNEL);
        net.arrive(&tcp(net.there(2), net.here(22), SYN)).refused();
    });
}

#[test]
fn one_off_queries_neither_pile_up_nor_evict_a_connection() {
    let net = &mut Net::new(false, 1);
    net.connect(KERNEL, net.here(1), net.there(443));
    net.wait(2 * 3600);
    for query in 0..100_000u32 {
        let port = |number: u32| u16::try_from(number).unwrap() + 1;
        let (here, there) = (
            net.here(port(query % 50_000)),
            net.there(port(query / 50_000)),
        );
        net.send(KERNEL, &udp(here, there, b"?")).only_wire();
        net.arrive(&udp(there, here, b"!")).only_to(KERNEL);
        if query % 500 == 0 {
            net.wait(1);
            assert!(net.flows() < 500 * 45);
        }
    }
    net.wait(60);
    assert_eq!(net.flows(), 1);
    net.arrive(&tcp(net.there(443), net.here(1), ACK))
        .only_to(KERNEL);

    let (here, there) = (net.here(1), net.there(1));
    net.arrive(&udp(there, here, b"!")).refused();
    net.send(KERNEL, &udp(here, there, b"?")).only_wire();
    net.arrive(&udp(there, here, b"!")).only_to(KERNEL);
}

#[test]
fn datagrams_cannot_take_the_room_of_the_kernels_connections() {
    each(|net| {
        net.edit(|it| {
            it.set_quotas(Quotas {
                kernel_flows: 1,
                ..Quotas::default()
            })
        });
        net.send(KERNEL, &udp(net.here(1), net.there(53), b""))
            .only_wire();
        net.send(KERNEL, &udp(net.here(2), net.there(53), b""))
            .silently(FlowQuota);
        net.connect(KERNEL, net.here(1), net.there(443));
    });
}

#[test]
fn a_service_inherits_a_port_from_a_closed_socket_but_not_a_live_connection() {
    each(|net| {
        let (here, there) = (net.here(5000), net.there(53));
        net.send(KERNEL, &udp(here, there, b"?")).only_wire();
        net.connect(KERNEL, here, there);
        net.claim(A2, listener(UDP, 5000)).unwrap();
        net.claim(A2, listener(TCP, 5000)).unwrap();
        net.arrive(&udp(there, here, b"!")).only_to(A2);
        net.send(A2, &udp(here, there, b"?")).only_wire();
        net.arrive(&tcp(there, here, ACK)).only_to(KERNEL);
        net.send(A2, &tcp(here, there, RST)).silently(ForeignSource);
    });
}

#[test]
fn a_flow_that_the_kernel_opens_after_a_claim_is_the_kernels() {
    each(|net| {
        let (here, there) = (net.here(5000), net.there(53));
        let (query, reply) = (udp(here, there, b"?"), udp(there, here, b"!"));
        net.claim(A, replies(UDP, 5000)).unwrap();
        net.claim(A, listener(UDP, 5000)).unwrap();
        net.arrive(&reply).only_to(A);

        net.send(KERNEL, &query).only_wire();
        net.arrive(&reply).only_to(KERNEL);
        net.send(A, &query).silently(ForeignSource);
        let error = icmp(net.shared, net.peer, PORT_UNREACHABLE, 0, &reply[14..]);
        net.send(A, &error).silently(ForeignSource);
        net.arrive(&udp(net.there(54), here, b"")).only_to(A);
        assert!(net.edit(|it| it.release(A, &listener(UDP, 5000))));
        net.arrive(&reply).only_to(KERNEL);

        // A new claim has a new proof, so the kernel's socket is gone.
        net.edit(|it| it.remove_stack(A));
        net.claim(B, listener(UDP, 5000)).unwrap();
        net.arrive(&reply).only_to(B);

        net.claim(B, listener(TCP, 5000)).unwrap();
        net.connect(KERNEL, here, there);
        net.arrive(&tcp(there, here, RST)).only_to(KERNEL);
        net.send(B, &tcp(here, there, ACK)).silently(ForeignSource);
    });
}

#[test]
fn a_listener_takes_none_of_the_kernels_connections_on_its_port() {
    each(|net| {
        let here = net.here(5000);
        (1..=10).for_each(|port| net.connect(KERNEL, here, net.there(port)));
        net.claim(A, listener(TCP, 5000)).unwrap();
        (11..=20).for_each(|port| net.connect(KERNEL, here, net.there(port)));
        for port in 1..=20 {
            net.arrive(&tcp_with(net.there(port), here, ACK, &[], b"x"))
                .only_to(KERNEL);
            net.send(A, &tcp(here, net.there(port), RST))
                .silently(ForeignSource);
        }
        net.arrive(&tcp(net.there(21), here, SYN)).only_to(A);
    });
}

#[test]
fn a_peer_cannot_keep_a_flow_alive() {
    each(|net| {
        net.claim(A, replies(UDP, 5000)).unwrap();
        for (stack, port, queries, lifetime) in [
            (KERNEL, 40_000, 1, 30),
            (KERNEL, 40_001, 2, 180),
            (A, 5000, 1, 30),
        ] {
            let (here, there) = (net.here(port), net.there(53));
            let reply = udp(there, here, b"!");
            for _ in 0..queries {
                net.send(stack, &udp(here, there, b"?")).only_wire();
                net.arrive(&reply).only_to(stack);
            }
            for _ in 0..lifetime {
                net.wait(1);
                net.arrive(&reply).only_to(stack);
            }
            net.wait(1);
            assert!(net.arrive(&reply).stacks.is_empty());
        }
    });
}

#[test]
fn the_kernels_port_unreachable_ends_the_flow() {
    each(|net| {
        let reply = udp(net.there(53), net.here(5000), b"!");
        net.send(KERNEL, &udp(net.here(5000), net.there(53), b"?"))
            .only_wire();
        net.send(
            KERNEL,
            &icmp(net.shared, net.peer, PORT_UNREACHABLE, 0, &reply[14..]),
        )
        .only_wire();
        net.arrive(&reply).refused();
    });
}

#[test]
fn flows_outlast_a_lost_address() {
    each(|net| {
        let (shared, other) = (net.shared, net.own);
        net.connect(KERNEL, net.here(40_000), net.there(443));
        net.edit(|it| it.set_addresses(&[other.into()]));
        net.arrive(&tcp(net.there(443), net.here(40_000), ACK))
            .silently(OtherHost);
        net.arrive(&tcp(net.there(443), (other, 40_000).into(), ACK))
            .silently(NoFlow);
        net.edit(|it| it.set_addresses(&[other.into(), shared.into()]));
        net.arrive(&tcp(net.there(443), net.here(40_000), ACK))
            .only_to(KERNEL);
    });
}

#[test]
fn a_million_flows_fit_and_their_memory_comes_back() {
    let net = &mut Net::new(true, 1);
    let sockets = (1..=1000).flat_map(|local| (1..=1000).map(move |remote| (local, remote)));
    let sockets: Vec<_> = sockets
        .map(|(local, remote)| socket(TCP, net.here(local), net.there(remote)))
        .collect();
    net.list(&sockets);
    assert_eq!(net.flows(), 1_000_000);
    assert!(net.workers[0].usage().flow_bytes <= 72 << 20);

    let kept: Vec<_> = sockets.into_iter().step_by(97).collect();
    for _ in 0..2 {
        net.now += Duration::from_secs(30);
        net.list(&kept);
    }
    net.workers[0].expire(net.now);
    assert!(net.flows() > 995_000, "one call does bounded work");
    net.wait(60);
    assert_eq!(net.flows(), kept.len());
    assert!(net.workers[0].usage().flow_bytes <= 2 << 20);
    for socket in kept {
        net.arrive(&tcp(socket.remote, socket.local, ACK))
            .only_to(KERNEL);
    }
}
