//! Two processes on one port, as during a deploy.

use super::*;

const PORT: u16 = 80;

fn claim(net: &mut Net, stack: StackId, sharing: Sharing) -> Result<(), ClaimError> {
    net.edit(|it| it.claim_sharing(stack, listener(TCP, PORT), sharing))
}

fn drain(net: &mut Net, stack: StackId) {
    net.edit(|it| it.set_sharing(stack, &listener(TCP, PORT), Sharing::Draining))
        .unwrap();
}

/// Who gets a segment with `flags` from each of a hundred peers.
fn receivers(net: &mut Net, flags: u8) -> Vec<StackId> {
    let segments = (1..=100).map(|port| tcp(net.there(port), net.here(PORT), flags));
    let segments: Vec<_> = segments.collect();
    segments
        .iter()
        .flat_map(|segment| net.arrive(segment).receivers())
        .collect()
}

#[test]
fn only_one_users_services_share_a_port_and_only_by_consent() {
    let net = &mut Net::new(false, 1);
    let in_use = Err(ClaimError::InUse { owner: A });
    claim(net, A, Sharing::ReusePort).unwrap();
    assert_eq!(claim(net, A2, Sharing::Exclusive), in_use);
    assert_eq!(claim(net, B, Sharing::ReusePort), in_use);
    assert_eq!(claim(net, B, Sharing::Draining), in_use);
    drain(net, A);
    assert_eq!(claim(net, B, Sharing::Exclusive), in_use);
    assert_eq!(net.registry.shared_ports(A), []);

    claim(net, A2, Sharing::Exclusive).unwrap();
    assert_eq!(
        [A, A2].map(|stack| net.registry.shared_ports(stack)),
        [[PORT]; 2]
    );
    let back = net.edit(|it| it.set_sharing(A, &listener(TCP, PORT), Sharing::Exclusive));
    assert_eq!(back, Err(ClaimError::InUse { owner: A2 }));
    let udp = net.edit(|it| it.claim_sharing(A, listener(UDP, PORT), Sharing::ReusePort));
    assert!(matches!(udp, Err(ClaimError::Invalid(_))));
}

#[test]
fn new_connections_go_to_those_that_take_them() {
    each(|net| {
        claim(net, A, Sharing::ReusePort).unwrap();
        claim(net, A2, Sharing::ReusePort).unwrap();
        let takers = receivers(net, SYN);
        assert_eq!(takers.len(), 100);
        assert!((30..70).contains(&takers.iter().filter(|&&stack| stack == A).count()));

        drain(net, A);
        assert_eq!(receivers(net, SYN), [A2; 100]);
        net.send(A, &tcp(net.here(PORT), net.there(1), SYN))
            .silently(UnclaimedPort);
        net.edit(|it| it.remove_stack(A2));
        net.arrive(&tcp(net.there(1), net.here(PORT), SYN))
            .refused();
        assert_eq!(receivers(net, ACK), [A; 100]);
    });
}

#[test]
fn a_segment_always_reaches_the_service_that_has_its_connection() {
    each(|net| {
        claim(net, A, Sharing::Exclusive).unwrap();
        drain(net, A);
        claim(net, A2, Sharing::Exclusive).unwrap();
        let (here, there) = (net.here(PORT), net.there(1));
        let data = tcp_with(there, here, ACK, &[], b"x");
        assert_eq!(net.arrive(&data).receivers(), [A, A2]);
        net.send(A, &tcp(here, there, ACK)).only_wire();
        net.arrive(&data).only_to(A);
        net.wait(6);
        assert_eq!(net.arrive(&data).receivers(), [A, A2]);

        // The peer uses the same port again, before the old connection's flow has expired.
        net.send(A, &tcp(here, there, ACK)).only_wire();
        net.arrive(&tcp(there, here, SYN)).only_to(A2);
        net.send(A2, &tcp(here, there, SYN | ACK)).only_wire();
        assert_eq!(
            (net.arrive(&data).receivers(), net.flows()),
            (vec![A, A2], 0)
        );
    });
}
