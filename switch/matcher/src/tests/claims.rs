//! Who may hold what.

use super::*;

fn in_use(owner: StackId) -> Result<(), ClaimError> {
    Err(ClaimError::InUse { owner })
}

fn is_quota(result: Result<(), ClaimError>) -> bool {
    matches!(result, Err(ClaimError::Quota { .. }))
}

#[test]
fn no_rule_shadows_another_stacks() {
    each(|net| {
        net.claim(A, listener(TCP, 80)).unwrap();
        net.expose(&[listener(TCP, 22)]);
        for (port, owner) in [(80, A), (22, KERNEL)] {
            let wide = listener(TCP, port);
            for rule in [
                wide,
                replies(TCP, port),
                Rule {
                    local: Local::SharedV6,
                    ..wide
                },
                Rule {
                    local: Local::Address(net.shared),
                    ..wide
                },
                Rule {
                    remote: Some(net.peer.into()),
                    remote_port: Some(9),
                    ..wide
                },
                Rule {
                    shard: Some(Shard { index: 0, count: 2 }),
                    ..wide
                },
            ] {
                assert_eq!(net.claim(B, rule), in_use(owner));
                assert_eq!(net.claim(A2, rule), in_use(owner));
            }
        }
        assert_eq!(net.claim(A, listener(TCP, 80)), in_use(A));
        net.claim(B, listener(UDP, 80)).unwrap();
    });
}

#[test]
fn families_and_addresses_have_their_own_ports() {
    each(|net| {
        net.claim(A, Rule::listener(TCP, Local::SharedV4, Some(80)))
            .unwrap();
        net.claim(B, Rule::listener(TCP, Local::SharedV6, Some(80)))
            .unwrap();
        net.claim_own(A2);
        let owner = if net.shared.is_ipv4() { A } else { B };
        net.arrive(&tcp(net.there(9), net.here(80), SYN))
            .only_to(owner);
        net.arrive(&tcp(net.there(9), (net.own, 80).into(), SYN))
            .only_to(A2);
    });
}

#[test]
fn senseless_rules_are_refused() {
    let net = &mut Net::new(false, 1);
    let shard = |index| Some(Shard { index, count: 2 });
    for rule in [
        Rule::listener(TCP, Local::Shared, None),
        listener(TCP, 0),
        listener(47, 80),
        Rule::listener(44, Local::Shared, None),
        Rule {
            shard: shard(2),
            ..listener(TCP, 80)
        },
        Rule {
            shard: shard(0),
            ..replies(TCP, 80)
        },
    ] {
        assert!(
            matches!(net.claim(A, rule), Err(ClaimError::Invalid(_))),
            "{rule:?}"
        );
    }
    let elsewhere = Rule::listener(TCP, Local::Address(net.peer), Some(80));
    assert_eq!(
        net.claim(A, elsewhere),
        Err(ClaimError::AddressNotAvailable(net.peer))
    );
    assert_eq!(
        net.claim(StackId(9), listener(TCP, 80)),
        Err(ClaimError::NoSuchStack)
    );
}

#[test]
fn an_own_address_belongs_to_one_user() {
    each(|net| {
        let (own, shared) = (net.own, net.shared);
        let taken = |address, owner| Err(ClaimError::AddressInUse { address, owner });
        let on_own = |port| Rule::listener(TCP, Local::Address(own), port);
        net.edit(|it| it.claim_address(A, own)).unwrap();
        assert_eq!(net.edit(|it| it.claim_address(B, own)), taken(own, A));
        assert_eq!(
            net.edit(|it| it.claim_address(B, shared)),
            taken(shared, KERNEL)
        );
        assert_eq!(
            net.claim(B, on_own(Some(80))),
            Err(ClaimError::AddressNotAvailable(own))
        );

        net.edit(|it| it.claim_address(A2, own)).unwrap();
        net.claim(A, on_own(Some(80))).unwrap();
        assert_eq!(net.claim(A2, on_own(None)), in_use(A));
        assert!(net.edit(|it| it.release_address(A, own)));
        net.claim(A2, on_own(None)).unwrap();
        net.edit(|it| it.claim_address(A, own)).unwrap();
        assert_eq!(net.claim(A, on_own(Some(80))), in_use(A2));
    });
}

#[test]
fn an_address_that_the_kernel_takes_is_lost_to_its_service() {
    each(|net| {
        net.claim_own(A);
        let own = net.own;
        net.edit(|it| it.set_addresses(&[own.into()]));
        net.claim(A, Rule::listener(TCP, Local::Address(own), Some(22)))
            .unwrap();
        net.arrive(&tcp(net.there(9), (own, 22).into(), SYN))
            .refused();
    });
}

#[test]
fn a_removed_stack_leaves_nothing_behind() {
    each(|net| {
        let (baseline, group) = (net.workers[0].usage(), net.group);
        net.claim_own(A);
        net.claim(A, replies(UDP, 5000)).unwrap();
        net.edit(|it| it.join(A, group)).unwrap();
        net.send(A, &udp(net.here(5000), net.there(53), b"?"))
            .only_wire();
        net.edit(|it| it.remove_stack(A));

        net.claim_own(B);
        net.claim(B, replies(UDP, 5000)).unwrap();
        net.arrive(&udp(net.there(53), net.here(5000), b"!"))
            .silently(NoFlow);
        net.edit(|it| it.remove_stack(B));
        net.wait(10);
        let stacks = baseline.stacks - 2;
        assert_eq!(net.usage(), Usage { stacks, ..baseline });
        assert!(net.registry.table().members.is_empty());
    });
}

#[test]
fn quotas_bind_each_user_alone() {
    each(|net| {
        let quotas = Quotas {
            stacks_per_user: 2,
            rules_per_user: 1,
            flows_per_user: 1,
            addresses_per_user: 0,
            groups_per_user: 0,
            ..Quotas::default()
        };
        let (own, group) = (net.own, net.group);
        net.edit(|it| it.set_user_quotas(1000, quotas));
        assert!(is_quota(net.edit(|it| it.add_stack(StackId(9), 1000))));
        assert!(is_quota(net.edit(|it| it.claim_address(A, own))));
        assert!(is_quota(net.edit(|it| it.join(A, group))));
        net.claim(A, replies(UDP, 5000)).unwrap();
        assert!(is_quota(net.claim(A2, replies(UDP, 5001))));
        net.send(A, &udp(net.here(5000), net.there(1), b""))
            .only_wire();
        net.send(A, &udp(net.here(5000), net.there(2), b""))
            .silently(FlowQuota);

        net.claim(B, replies(UDP, 5001)).unwrap();
        net.send(B, &udp(net.here(5001), net.there(2), b""))
            .only_wire();
        net.wait(45);
        net.send(A, &udp(net.here(5000), net.there(2), b""))
            .only_wire();
        assert!(net.edit(|it| it.release(A, &replies(UDP, 5000))));
        net.claim(A2, replies(UDP, 5002)).unwrap();
    });
}

#[test]
fn shards_divide_connections_alike_after_a_restart() {
    let shard = |index| Rule {
        shard: Some(Shard { index, count: 2 }),
        ..listener(TCP, 80)
    };
    let [one, three] = [1, 3].map(|workers| {
        let net = &mut Net::new(false, workers);
        net.claim(A, shard(0)).unwrap();
        assert_eq!(net.claim(B, shard(1)), in_use(A));
        assert_eq!(net.claim(A2, shard(0)), in_use(A));
        net.claim(A2, shard(1)).unwrap();
        let ports = 30_000..31_000;
        ports
            .flat_map(|port| {
                net.arrive(&tcp(net.there(port), net.here(80), ACK))
                    .receivers()
            })
            .collect::<Vec<_>>()
    });
    assert_eq!((one.len(), &one), (1000, &three));
    assert!((400..600).contains(&one.iter().filter(|&&stack| stack == A).count()));
}

#[test]
fn a_reload_that_conflicts_changes_nothing() {
    each(|net| {
        net.expose(&[listener(TCP, 22)]);
        net.claim(A, listener(TCP, 80)).unwrap();
        let rules = [listener(TCP, 25), listener(TCP, 80)];
        assert_eq!(net.edit(|it| it.set_kernel_rules(&rules)), in_use(A));
        net.arrive(&tcp(net.there(9), net.here(22), SYN))
            .only_to(KERNEL);
        net.arrive(&tcp(net.there(9), net.here(25), SYN)).refused();
    });
}

#[test]
fn rules_and_flows_are_listed_with_their_counts() {
    let net = &mut Net::new(true, 1);
    net.claim(A, listener(TCP, 80)).unwrap();
    net.claim(B, replies(TCP, 5000)).unwrap();
    net.connect(B, net.here(5000), net.there(443));
    net.arrive(&tcp(net.there(443), net.here(5000), ACK))
        .only_to(B);
    net.arrive(&tcp(net.there(9), net.here(80), SYN)).only_to(A);
    net.expose(&[listener(UDP, 53)]);
    net.arrive(&corrupt(udp(net.there(9), net.here(53), b"x")))
        .silently(BadChecksum);
    net.wait(7);

    let matcher = &net.workers[0];
    let mut rules: Vec<_> = matcher
        .rules()
        .map(|info| (info.stack, info.packets, info.flows))
        .collect();
    rules.sort();
    assert_eq!(rules, [(KERNEL, 0, 0), (A, 1, 0), (B, 2, 1)]);
    let flow = FlowInfo {
        stack: B,
        connection: Connection {
            protocol: TCP,
            local: net.here(5000),
            remote: net.there(443),
        },
        state: FlowState::Established,
        idle: Duration::from_secs(7),
        is_exempt: false,
    };
    assert_eq!(matcher.flows(net.now).collect::<Vec<_>>(), [flow]);
}

#[test]
fn a_range_of_the_kernels_is_one_claim_that_gives_up_only_source_ports() {
    each(|net| {
        let range = |first, last| [Exposure::new(listener(UDP, first), Some(last))];
        net.claim(A, listener(UDP, 70)).unwrap();
        let in_use = |owner| Err(ClaimError::InUse { owner });
        assert_eq!(net.edit(|it| it.expose(&range(50, 70))), in_use(A));
        net.edit(|it| it.expose(&range(1000, 61_000))).unwrap();
        assert_eq!(net.usage().rules, 2);
        let datagram = |net: &mut Net, port| net.arrive(&udp(net.there(9), net.here(port), b"?"));
        for port in [1000, 40_000, 61_000] {
            datagram(net, port).only_to(KERNEL);
            assert_eq!(net.claim(B, listener(UDP, port)), in_use(KERNEL));
        }
        datagram(net, 0).refused();
        datagram(net, 999).refused();
        datagram(net, 61_001).refused();
        net.arrive(&tcp(net.there(9), net.here(1000), SYN))
            .refused();
        let to_group = |port| udp(net.there(9), (net.group, port).into(), b"?");
        let (inside, outside) = (to_group(2000), to_group(999));
        net.arrive(&inside).only_to(KERNEL);
        net.arrive(&outside).silently(NoSubscriber);

        net.claim(B, replies(UDP, 40_000)).unwrap();
        datagram(net, 40_000).silently(NoFlow);
        net.send(B, &udp(net.here(40_000), net.there(9), b"!"))
            .only_wire();
        datagram(net, 40_000).only_to(B);

        net.edit(|it| it.expose(&range(1000, 50_000))).unwrap();
        datagram(net, 50_000).only_to(KERNEL);
        datagram(net, 50_001).refused();
    });
}
