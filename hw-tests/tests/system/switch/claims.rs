//! What a service may take, and what it may send.

use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};

use socket2::{Domain, Socket, Type};
use usnet_channel::control::Shard;

use super::*;

const OWN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 70);

fn bound_tcp(port: u16) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket
        .bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into())
        .unwrap();
    socket
}

fn on_ipv4(protocol: u8, port: u16) -> Rule {
    Rule::port(protocol, Some(Ipv4Addr::UNSPECIFIED.into()), port)
}

#[test]
fn a_proof_must_hold_all_that_is_claimed() {
    isolated(|| {
        let net = Network::tap().start();
        let mut stack = Raw::attach();
        let rule = on_ipv4(TCP, 80);
        let denied = Err(Code::Denied);

        let foreign = net.client.run(|| TcpListener::bind("0.0.0.0:80").unwrap());
        assert_eq!(stack.prove(rule, &foreign), denied, "another namespace");
        assert_eq!(stack.prove(rule, &bound_tcp(81)), denied, "another port");
        assert_eq!(
            stack.prove(rule, &UdpSocket::bind("0.0.0.0:80").unwrap()),
            denied,
            "another protocol"
        );
        assert_eq!(
            stack.prove(rule, &TcpListener::bind("127.0.0.1:80").unwrap()),
            denied,
            "another address"
        );
        assert_eq!(
            stack.prove(Rule::port(TCP, None, 80), &bound_tcp(80)),
            denied,
            "one family of two"
        );
        assert_eq!(
            stack.prove(rule, &tempfile::tempfile().unwrap()),
            denied,
            "no socket"
        );

        let tied = bound_tcp(80);
        tied.bind_device(Some(b"lo")).unwrap();
        assert_eq!(stack.prove(rule, &tied), denied, "one interface");

        // Linux lets a listener bind over a socket that only waits there.
        let lurker = bound_tcp(80);
        let listener = TcpListener::bind("0.0.0.0:80").unwrap();
        assert_eq!(stack.prove(rule, &lurker), denied, "shared with a listener");
        let mut share = rule;
        share.shard = Some(Shard { index: 0, count: 1 });
        assert_eq!(stack.prove(share, &lurker), denied, "as a shard");
        let mapped = Rule::port(TCP, Some(SERVER_V4.to_ipv6_mapped().into()), 80);
        assert_eq!(stack.prove(mapped, &lurker), denied, "as a mapped address");
        lurker.set_reuse_address(false).unwrap();
        assert_eq!(stack.prove(rule, &lurker), denied, "no longer reusable");

        let caller = std::net::TcpStream::connect((SERVER_V4, 80)).unwrap();
        let (accepted, _) = listener.accept().unwrap();
        assert_eq!(
            stack.prove(Rule::port(TCP, Some(SERVER_V4.into()), 80), &accepted),
            denied,
            "accepted"
        );

        // A socket goes on naming the port of a connection that it no longer has.
        let source = caller.local_addr().unwrap();
        rustix::net::connect_unspec(&caller).unwrap();
        assert_eq!(caller.local_addr().unwrap().port(), source.port());
        assert_eq!(
            stack.prove(on_ipv4(TCP, source.port()), &caller),
            denied,
            "stale"
        );

        assert_eq!(stack.prove(rule, &listener), Ok(()));

        let alone = bound_tcp(82);
        alone.set_reuse_address(false).unwrap();
        assert_eq!(stack.prove(on_ipv4(TCP, 82), &alone), Ok(()));
        assert!(!alone.reuse_address().unwrap());
    });
}

#[test]
fn an_ipv6_proof_does_not_hold_a_mapped_address() {
    isolated(|| {
        let _net = Network::tap().start();
        let _kernels = UdpSocket::bind("0.0.0.0:5000").unwrap();
        let proof = Socket::new(Domain::IPV6, Type::DGRAM, None).unwrap();
        proof.set_only_v6(true).unwrap();
        let address = SocketAddr::from((Ipv6Addr::UNSPECIFIED, 5000));
        proof.bind(&address.into()).unwrap();
        let rule = Rule::port(UDP, Some(SERVER_V4.to_ipv6_mapped().into()), 5000);
        assert_eq!(Raw::attach().prove(rule, &proof), Err(Code::Denied));
    });
}

#[test]
fn no_rule_shadows_anothers_or_the_kernels() {
    isolated(|| {
        let _net = Network::tap().args("--kernel-port udp:123").start();
        let mut owner = Raw::on_udp(53);
        // Even when the owner has let go of the kernel's reservation.
        owner.reservations.clear();
        let mut other = Raw::attach();
        for port in [53, 123] {
            let mut narrow = Rule::port(UDP, Some(SERVER_V4.into()), port);
            assert_eq!(other.claim(narrow), Err(Code::InUse));
            (narrow.remote, narrow.remote_port) = (Some("192.0.2.2/32".parse().unwrap()), Some(9));
            assert_eq!(other.claim(narrow), Err(Code::InUse));
        }
        let _kernels = UdpSocket::bind("0.0.0.0:68").unwrap();
        assert_eq!(other.claim(Rule::port(UDP, None, 68)), Err(Code::InUse));

        let rules = [Rule::port(UDP, None, 54), Rule::port(UDP, None, 53)];
        assert_eq!(
            code(other.control.claim(&rules, &[])).err(),
            Some(Code::InUse)
        );
        assert_eq!(
            owner.claim(rules[0]),
            Ok(()),
            "a refused claim left a part behind"
        );
    });
}

#[test]
fn a_service_sends_only_as_itself() {
    isolated(|| {
        let net = Network::tap().start();
        let (_victim, mut stack) = (Raw::on_udp(53), Raw::on_udp(5000));
        let (cable, to) = (net.cable(), (CLIENT_V4, 9));
        stack.send(&packet::udp((SERVER_V4, 53), to, b"forged"));
        stack.send(&packet::udp((SERVER_V4, 40_000), to, b"forged"));
        stack.send(&packet::udp((OWN, 5000), to, b"forged"));
        // An ARP request in the client's name.
        stack.send_frame(&packet::arp_request(OWN));
        stack.send_frame(&to_client(
            [2; 6],
            &packet::udp((SERVER_V4, 5000), to, b"honest"),
        ));

        let first = cable.expect("a datagram", |frame| {
            assert!(!packet::contains(frame, &OWN.octets()));
            !packet::is_link_upkeep(frame)
        });
        assert!(packet::contains(&first, b"honest"));
        assert_eq!(first[6..12], net.server_mac());
        let counts = ["unclaimed_port", "foreign_source", "forged_neighbor"]
            .map(|reason| drops(&net, reason));
        assert_eq!(counts, [2, 1, 1]);
    });
}

#[test]
fn a_replies_only_rule_admits_only_replies() {
    isolated(|| {
        let net = Network::tap().start();
        let mut stack = Raw::attach();
        let mut rule = Rule::port(UDP, None, 5000);
        rule.replies_only = true;
        stack.claim(rule).unwrap();
        let (asked, stranger) = (client_udp(&net, 53), client_udp(&net, 54));
        stack.send(&packet::udp((SERVER_V4, 5000), (CLIENT_V4, 53), b"query"));
        let (_, from) = next_datagram(&asked);
        stranger.send_to(b"unasked", from).unwrap();
        asked.send_to(b"reply", from).unwrap();
        assert!(stack.receive().ends_with(b"reply"));
    });
}

#[test]
fn services_with_addresses_of_their_own_reach_each_other_and_the_kernel() {
    isolated(|| {
        let net = Network::tap().args("--kernel-port udp:123").start();
        let (mut own, mut shared) = (Raw::attach(), Raw::on_udp(53));
        own.control.add_address(OWN.into()).unwrap();
        own.claim(Rule::protocol(UDP, Some(OWN.into()))).unwrap();
        assert_eq!(
            code(shared.control.add_address(SERVER_V4.into())).err(),
            Some(Code::InUse)
        );
        let (kernel, cable) = (UdpSocket::bind("0.0.0.0:123").unwrap(), net.cable());
        kernel.set_read_timeout(Some(PATIENCE)).unwrap();

        own.send(&packet::udp((OWN, 1), (SERVER_V4, 53), b"local one"));
        assert!(shared.receive().ends_with(b"local one"));
        shared.send(&packet::udp((SERVER_V4, 53), (OWN, 1), b"local two"));
        assert!(own.receive().ends_with(b"local two"));
        own.send(&packet::udp((OWN, 1), (SERVER_V4, 123), b"local three"));
        assert_eq!(
            next_datagram(&kernel),
            (b"local three".into(), (OWN, 1).into())
        );
        kernel.send_to(b"local four", (OWN, 1)).unwrap();
        assert!(own.receive().ends_with(b"local four"));

        client_udp(&net, 9).send_to(b"remote", (OWN, 2)).unwrap();
        assert!(own.receive().ends_with(b"remote"));
        packet::assert_only_link_upkeep(&cable.drain());
    });
}

#[test]
#[ignore = "needs root"]
fn privilege_comes_from_linux_or_from_a_grant() {
    isolated(|| {
        let grant = "[[grant]]\nuser = 1001\nports = ['tcp:80']\naddresses = ['192.0.2.64/28']";
        let _net = with_config(grant).args("--allow-group 2000").start();
        let outsider = as_user(1000, 1000, || {
            Client::connect(CONTROL_SOCKET.as_ref()).unwrap_err()
        });
        assert!(outsider.to_string().contains("--allow-group"), "{outsider}");

        let mut plain = as_user(1000, 2000, Raw::attach);
        assert_eq!(plain.claim(Rule::port(TCP, None, 80)), Err(Code::Denied));
        assert_eq!(plain.claim(Rule::protocol(132, None)), Err(Code::Denied));
        assert_eq!(
            code(plain.control.add_address(OWN.into())),
            Err(Code::Denied)
        );
        assert_eq!(plain.claim(Rule::port(TCP, None, 8080)), Ok(()));
        let mut share = Rule::port(TCP, None, 8081);
        share.shard = Some(Shard { index: 0, count: 1 });
        assert_eq!(plain.claim(share), Err(Code::Denied));

        let mut granted = as_user(1001, 2000, Raw::attach);
        assert_eq!(granted.claim(Rule::port(TCP, None, 443)), Err(Code::Denied));
        assert_eq!(granted.claim(Rule::port(TCP, None, 80)), Ok(()));
        assert_eq!(
            code(granted.control.add_address([192, 0, 2, 80].into())),
            Err(Code::Denied)
        );
        assert_eq!(code(granted.control.add_address(OWN.into())), Ok(()));
        assert_eq!(
            plain.claim(Rule::port(UDP, Some(OWN.into()), 5000)),
            Err(Code::NoSuchAddress)
        );
    });
}

#[test]
fn quotas_bound_what_a_user_holds() {
    isolated(|| {
        let net = with_config("[[quota]]\nchannels = 2\nclaims = 2\nflows = 5").start();
        let (mut first, mut second) = (Raw::on_udp(1), Raw::attach());
        let connect = || code(Client::connect(CONTROL_SOCKET.as_ref()));
        assert_eq!(
            code(connect().unwrap().attach(MIN_PAGES)).err(),
            Some(Code::Quota)
        );

        let mut rule = Rule::port(UDP, None, 2);
        rule.replies_only = true;
        second.claim(rule).unwrap();
        assert_eq!(first.claim(Rule::port(UDP, None, 3)), Err(Code::Quota));
        for port in 1..=8 {
            second.send(&packet::udp((SERVER_V4, 2), (CLIENT_V4, port), b""));
        }
        eventually("three flows too many", || drops(&net, "flow_quota") == 3);

        let connections: Vec<_> = (0..100).map(|_| connect()).collect();
        assert_eq!(
            connections.last().unwrap().as_ref().err(),
            Some(&Code::Quota)
        );
    });
}
