//! The shield: who gets the kernel's TCP, and what a shield that a peer has taken over can do.

use std::collections::HashSet;

use usnet_packet::tcp::PSH;
use usnet_packet::{ParsedFrame, ip::Header};

use super::*;

const WIRE: StackId = StackId(10);
const INNER: StackId = StackId(11);
const MSS: [u8; 4] = [2, 4, 5, 180];
const BGP: u16 = 179;

/// Runs `scenario` behind a shield of one thread, with SSH and BGP exposed, and BGP exempt.
fn shielded(scenario: impl Fn(&mut Net)) {
    each(|net| {
        net.expose(&[listener(TCP, 22), listener(TCP, BGP), listener(UDP, 53)]);
        net.edit(|registry| {
            registry.raise_shield(&[Exemption::new(BGP..=BGP, None)]);
            registry.add_stack(WIRE, 0).unwrap();
            registry.add_stack(INNER, 0).unwrap();
            registry.set_legs(&[[WIRE, INNER]]);
        });
        scenario(net);
    });
}

/// `frame` with its IP header changed by `edit`.
fn with_header(frame: &[u8], edit: impl FnOnce(&mut Header)) -> Vec<u8> {
    let frame = ParsedFrame::parse(frame).unwrap();
    let mut header = Header::of(&frame);
    edit(&mut header);
    header.frame(PEER_MAC, MAC, &[frame.transport()])
}

/// A segment with the IP header of the fixed form.
fn inner(from: SocketAddr, to: SocketAddr, flags: u8, options: &[u8], data: &[u8]) -> Vec<u8> {
    let segment = tcp_with(from, to, flags, options, data);
    with_header(&segment, |header| header.dont_fragment = true)
}

fn error_about(from: IpAddr, to: IpAddr, kinds: [[u8; 2]; 2], frame: &[u8]) -> Vec<u8> {
    icmp(from, to, kinds, 1400, &frame[14..])
}

fn connection(local: SocketAddr, remote: SocketAddr) -> Connection {
    Connection {
        protocol: TCP,
        local,
        remote,
    }
}

#[test]
fn both_ways_of_a_connection_and_errors_about_it_go_through_the_legs() {
    shielded(|net| {
        let (here, there) = (net.here(40_000), net.there(443));
        let mut syn = tcp(here, there, SYN);
        syn[..6].copy_from_slice(&PEER_MAC);
        assert_eq!(net.send(KERNEL, &syn).only_to(INNER)[..6], PEER_MAC);
        net.arrive(&tcp(there, here, SYN | ACK)).silently(NoFlow);
        net.connect(WIRE, here, there);
        net.send(INNER, &inner(there, here, SYN | ACK, &MSS, &[]))
            .only_to(KERNEL);

        let unreachable = error_about(net.router, net.shared, PORT_UNREACHABLE, &syn);
        net.arrive(&unreachable).only_to(WIRE);
        net.send(INNER, &unreachable).only_to(KERNEL);
        let too_big = error_about(net.router, net.shared, TOO_BIG, &syn);
        net.arrive(&too_big).only_to(WIRE);
        net.send(INNER, &too_big).silently(BadInnerForm);

        let request = tcp(there, net.here(22), SYN);
        net.arrive(&request).only_to(WIRE);
        let rejection = error_about(net.shared, net.peer, PORT_UNREACHABLE, &request);
        net.send(KERNEL, &rejection).only_to(INNER);
        net.send(WIRE, &rejection).only_wire();
        net.arrive(&tcp(there, net.here(23), SYN)).refused();
    });
}

#[test]
fn each_connection_has_one_thread() {
    shielded(|net| {
        let second = [StackId(12), StackId(13)];
        net.edit(|registry| registry.set_legs(&[[WIRE, INNER], second]));
        let threads: HashSet<_> = (1000..1032)
            .map(|port| {
                let (here, there) = (net.here(22), net.there(port));
                let wire = net.arrive(&tcp(there, here, SYN)).receivers();
                let inner = net.send(KERNEL, &tcp(here, there, SYN | ACK)).receivers();
                [wire[0], inner[0]]
            })
            .collect();
        assert_eq!(threads, [[WIRE, INNER], second].into());
    });
}

#[test]
fn without_legs_the_kernels_tcp_is_cut_off() {
    shielded(|net| {
        net.edit(|registry| {
            registry.remove_stack(WIRE);
            registry.remove_stack(INNER);
            registry.add_stack(WIRE, 1000).unwrap();
        });
        let (here, there) = (net.here(22), net.there(5000));
        net.arrive(&tcp(there, here, SYN)).silently(NoShield);
        net.send(KERNEL, &tcp(here, there, ACK)).silently(NoShield);
        net.send(WIRE, &tcp(here, there, ACK))
            .silently(UnclaimedPort);
        net.arrive(&udp(there, net.here(53), b"?")).only_to(KERNEL);
    });
}

#[test]
fn tcp_does_not_slip_past_in_disguise() {
    shielded(|net| {
        let (here, there) = (net.here(22), net.there(5000));
        let long = tcp_with(there, here, ACK, &[], &[7; 2000]);
        let pieces = fragments(&long, 1280, 1);
        assert_eq!(net.arrive(&pieces[0]), Seen::default());
        net.arrive(&pieces[1]).only_to(WIRE);

        let syn = tcp(there, here, SYN);
        let options: &[u8] = match net.peer {
            IpAddr::V4(_) => &[1, 1, 1, 0],
            IpAddr::V6(_) => &[60, 0, 1, 4, 0, 0, 0, 0],
        };
        let mut bare = transport(&syn).to_vec();
        bare[16..18].fill(0);
        net.arrive(&ip_frame(net.peer, net.shared, TCP, 64, options, &bare))
            .only_to(WIRE);
        net.arrive(&tcp_with(there, here, SYN, &[30, 4, 1, 1], &[]))
            .only_to(WIRE);

        net.arrive(&[&[0xff; 6], &syn[6..]].concat())
            .silently(OtherHost);
        net.arrive(&tcp(there, (net.group, 22).into(), SYN))
            .silently(NoSubscriber);
    });
}

#[test]
fn a_datagram_keeps_only_what_programs_go_by() {
    shielded(|net| {
        for (to, payload) in [(net.shared, &b"hello"[..]), (net.group, b"")] {
            let plain = udp(net.there(9), (to, 53).into(), payload);
            let expected = with_header(&plain, |header| {
                header.hop_limit = 7;
                header.traffic_class = 0xb9;
                header.dont_fragment = true;
            });
            let mut marked = with_header(&expected, |header| header.id = 0x1234);
            match to {
                IpAddr::V4(_) => marked[40..42].fill(0),
                IpAddr::V6(_) => marked[17] = 0x34,
            }
            assert_eq!(net.arrive(&marked).only_to(KERNEL), expected);
        }
    });
}

#[test]
fn the_inner_leg_is_held_to_the_fixed_form() {
    shielded(|net| {
        let (here, there) = (net.here(22), net.there(5000));
        let stamps = [1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 2];
        let all = [&MSS[..], &[1, 3, 3, 7], &stamps].concat();
        for (flags, options, data) in [
            (SYN, &all[..], &[][..]),
            (SYN | ACK, &MSS, &[]),
            (ACK | PSH | FIN, &stamps, &[7; 500]),
            (RST, &[], &[]),
        ] {
            net.send(INNER, &inner(there, here, flags, options, data))
                .only_to(KERNEL);
        }
        let sack = [1, 1, 5, 10, 0, 0, 0, 1, 0, 0, 0, 2];
        let ack = inner(there, here, ACK, &[], b"data");
        let at = layout(&ack).transport_offset();
        let spoil = |offset: usize, bits: u8| {
            let mut frame = ack.clone();
            frame[at + offset] |= bits;
            with_header(&frame, |_| {})
        };
        for frame in [
            inner(there, here, ACK, &sack, &[]),
            inner(there, here, ACK, &MSS, &[]),
            inner(there, here, SYN, &[], &[]),
            inner(there, here, SYN, &[2, 4, 0, 88], &[]),
            inner(there, here, SYN, &[2, 4, 5, 180, 1, 1, 4, 2], &[]),
            inner(there, here, SYN, &[2, 4, 5, 180, 1, 3, 3, 15], &[]),
            inner(there, here, SYN, &MSS, b"fast open"),
            inner(there, here, FIN, &[], &[]),
            inner(net.there(0), here, ACK, &[], &[]),
            spoil(12, 0x01),
            spoil(13, 0x20),
            spoil(13, 0x40),
            spoil(19, 0x01),
            with_header(&ack, |header| header.hop_limit = 255),
            with_header(&ack, |header| header.traffic_class = 3),
            udp(there, net.here(53), b"?"),
            fragments(&inner(there, here, ACK, &[], &[7; 2000]), 1280, 1).remove(0),
        ] {
            net.send(INNER, &frame).silently(BadInnerForm);
        }
        let tiny = Offload {
            checksum: Checksum::Pending,
            segment_size: 1,
        };
        net.send_with(INNER, &ack, tiny).silently(BadInnerForm);
        net.send(INNER, &corrupt(ack.clone())).silently(BadChecksum);
        net.send(INNER, &inner(there, net.here(5432), SYN, &MSS, &[]))
            .silently(ClosedPort);
        net.send(INNER, &inner(net.here(5000), here, SYN, &MSS, &[]))
            .silently(BadSource);
    });
}

#[test]
fn neither_leg_speaks_as_a_service_or_to_one() {
    shielded(|net| {
        net.claim(A, listener(TCP, 80)).unwrap();
        net.claim_own(B);
        let (web, own, there) = (net.here(80), (net.own, 80).into(), net.there(5000));
        net.arrive(&tcp(there, web, SYN)).only_to(A);
        for service in [web, own] {
            net.send(WIRE, &tcp(service, there, RST))
                .silently(ForeignSource);
            let about = tcp(there, service, ACK);
            net.send(WIRE, &error_about(net.shared, net.peer, TOO_BIG, &about))
                .silently(ForeignSource);
            net.send(WIRE, &tcp(there, service, SYN))
                .silently(BadDestination);
            net.send(INNER, &inner(there, service, ACK, &[], &[]))
                .silently(ForeignSource);
        }
        net.send(WIRE, &tcp(there, net.here(22), SYN))
            .silently(BadDestination);
        net.send(WIRE, &udp(net.here(53), there, b"!"))
            .silently(KernelOnly);

        // Linux itself may connect from a service's port.
        net.send(KERNEL, &tcp(web, there, SYN)).only_to(INNER);
        net.connect(WIRE, web, there);
    });
}

#[test]
fn an_exemption_is_for_the_listening_port_alone() {
    shielded(|net| {
        let (incoming, outgoing) = (
            connection(net.here(BGP), net.there(5000)),
            connection(net.here(40_000), net.there(BGP)),
        );
        net.arrive(&tcp(incoming.remote, incoming.local, SYN))
            .only_to(KERNEL);
        net.send(KERNEL, &tcp(incoming.local, incoming.remote, SYN | ACK))
            .only_wire();
        net.send(KERNEL, &tcp(incoming.local, incoming.remote, ACK))
            .only_wire();
        net.connect(KERNEL, outgoing.local, outgoing.remote);

        let posing = connection(net.here(22), net.there(BGP));
        net.arrive(&tcp(posing.remote, posing.local, SYN))
            .only_to(WIRE);
        net.send(WIRE, &tcp(posing.local, posing.remote, ACK))
            .only_wire();

        // Nothing changes sides when the ports close, sockets are listed, or a reset is forged.
        net.expose(&[]);
        net.list(&[incoming, outgoing, posing]);
        for Connection { local, remote, .. } in [incoming, outgoing] {
            net.arrive(&tcp(remote, local, RST)).only_to(KERNEL);
            net.wait(10);
            net.arrive(&tcp(remote, local, ACK)).only_to(KERNEL);
            net.send(WIRE, &tcp(local, remote, SYN))
                .silently(ForeignSource);
            net.send(INNER, &inner(remote, local, RST, &[], &[]))
                .silently(ForeignSource);
        }
        net.arrive(&tcp(posing.remote, posing.local, ACK))
            .only_to(WIRE);
    });
}

#[test]
fn an_exemption_may_name_its_peers() {
    shielded(|net| {
        let exemption = Exemption::new(BGP..=BGP, Some(net.router.into()));
        net.edit(|registry| registry.raise_shield(&[exemption]));
        let (here, router) = (net.here(BGP), (net.router, 5000).into());
        net.arrive(&tcp(router, here, SYN)).only_to(KERNEL);
        net.arrive(&tcp(net.there(5000), here, SYN)).only_to(WIRE);
    });
}

#[test]
fn after_a_restart_the_exempt_are_those_that_the_shield_does_not_have() {
    shielded(|net| {
        let outgoing = connection(net.here(40_000), net.there(BGP));
        let on_closed_port = connection(net.here(2222), net.there(BGP));
        let half_open = connection(net.here(22), net.there(BGP));
        let unknown = connection(net.here(40_001), net.there(443));
        net.list(&[outgoing, on_closed_port, half_open, unknown]);
        let now = net.now;
        net.next_worker()
            .recover_exemptions(&[on_closed_port].into(), now);
        for (Connection { local, remote, .. }, receiver) in [
            (outgoing, KERNEL),
            (on_closed_port, WIRE),
            (half_open, WIRE),
            (unknown, WIRE),
        ] {
            net.arrive(&tcp(remote, local, ACK)).only_to(receiver);
        }
    });
}

#[test]
fn a_coalesced_frame_keeps_its_segment_size_whoever_gets_it() {
    shielded(|net| {
        let offload = Offload {
            checksum: Checksum::Pending,
            segment_size: 1000,
        };
        // The switch takes this option out, and so copies the frame.
        for options in [&[][..], &[30, 4, 1, 1]] {
            for (port, receiver) in [(22, WIRE), (BGP, KERNEL)] {
                let frame = tcp_with(net.there(5000), net.here(port), ACK, options, &[7; 4000]);
                let seen = net.arrive_with(&frame, offload);
                assert_eq!(seen.receivers(), [receiver]);
                assert_eq!(seen.stacks[0].2, offload);
            }
        }
    });
}

#[test]
fn a_neighbour_may_have_the_link_local_address_that_is_ours_on_another_link() {
    shielded(|net| {
        let second = net.edit(|it| it.add_link(MAC)).unwrap();
        net.edit(|it| it.set_scopes([(LinkId::FIRST, ip("fe80::1"))]));
        let [here, there] =
            ["[2001:db8::1]:40000", "[fe80::1]:443"].map(|end| end.parse().unwrap());
        let answer = inner(there, here, SYN | ACK, &MSS, &[]);
        net.send(INNER, &answer).silently(BadSource);
        net.link = second;
        net.send(KERNEL, &tcp(here, there, SYN)).only_to(INNER);
        net.connect(WIRE, here, there);
        net.send(INNER, &answer).only_to(KERNEL);
    });
}
