//! Set-ups that real hosts have.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

use usnet_hw_tests::*;
use usnet_packet::{ETHERNET_LEN, ParsedFrame};
use usnet_sockets::Stack;
use usnet_sockets::userspace::{TcpListener, TcpStream};

use super::probes::{Call, Fate, Probe, Wires};
use super::{change, network, try_ip};
use crate::changes::exchange;
use crate::{address, kernel_udp, next_datagram, our_udp};

/// A host beyond the gateway, which the client plays.
pub(super) const FAR: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 5);

pub(super) fn with_far_host() -> Network {
    let net = network();
    net.client.configure("lo", &["203.0.113.5/32"]);
    (net.client.netlink())
        .add_route(&usnet_tapdev::Route::default_via(
            net.client.link(CABLE).index,
            SERVER_V4.into(),
        ))
        .unwrap();
    net
}

fn connect_from_far(net: &Network, to: SocketAddr) -> std::net::TcpStream {
    net.client
        .run(|| {
            let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)?;
            socket.bind(&SocketAddr::from((FAR, 0)).into())?;
            socket.connect_timeout(&to.into(), PATIENCE)?;
            socket
                .set_read_timeout(Some(PATIENCE))
                .map(|()| socket.into())
        })
        .unwrap()
}

#[test]
#[ignore = "needs iproute2"]
fn clients_are_served_by_a_default_route_in_another_table() {
    isolated(|| {
        let net = with_far_host();
        let lines = "route add default via 192.0.2.2 table 10\nrule add from 192.0.2.1 lookup 10\n\
                     route replace unreachable 203.0.113.0/24";
        change(&net, "-4", lines);
        let (_service, ours) = (net.echo_service(7), our_udp("0.0.0.0:7"));
        check_echo(&connect_from_far(&net, (SERVER_V4, 7).into()), 1, 10_000);
        let theirs = kernel_udp(&net.client, "203.0.113.5:0");
        theirs.send_to(b"ping", (SERVER_V4, 7)).unwrap();
        (ours.recv_batch(|batch| batch.for_each(usnet_sockets::Datagram::reply))).unwrap();
        assert_eq!(next_datagram!(theirs).0, b"ping");
    });
}

#[test]
#[ignore = "needs iproute2"]
fn a_routes_mtu_holds_for_open_connections_and_new_ones() {
    isolated(|| {
        let net = with_far_host();
        let stack = Stack::builder().offloads(false).build().unwrap();
        let listener = stack.tcp_listen("0.0.0.0:7").unwrap();
        let accept = || {
            let theirs = connect_from_far(&net, (SERVER_V4, 7).into());
            (listener.accept().unwrap().0, theirs)
        };
        let old = accept();
        exchange(&old.0, &old.1);
        change(
            &net,
            "-4",
            "route add 203.0.113.0/24 via 192.0.2.2 mtu 1300",
        );
        let new = accept();
        assert!(socket2::SockRef::from(&new.1).tcp_mss().unwrap() <= 1260);
        for (ours, theirs) in [old, new] {
            let cable = net.cable();
            exchange(&ours, &theirs);
            let longest = cable.drain().iter().map(Vec::len).max();
            assert_eq!(longest, Some(ETHERNET_LEN + 1300));
        }
    });
}

#[test]
#[ignore = "needs iproute2"]
fn addresses_on_loopback_and_of_local_routes_are_served_and_used() {
    isolated(|| {
        let net = with_far_host();
        let lines = "address add 198.51.100.80/32 dev lo\nroute add local 198.51.100.128/25 dev lo\n\
                     route add 203.0.113.0/24 via 192.0.2.2 src 198.51.100.80";
        change(&net, "-4", lines);
        let _service = net.echo_service(7);
        let bound = eventually_some("the range", || TcpListener::bind("198.51.100.255:8").ok());
        for to in ["198.51.100.80:7", "198.51.100.200:7"].map(address) {
            check_echo(&net.client.connect(to), 1, 10_000);
        }
        let theirs = net.client.connect(bound.local_addr().unwrap());
        exchange(&bound.accept().unwrap().0, &theirs);
        let outgoing = TcpStream::connect(net.client.kernel_echo((FAR, 7))).unwrap();
        assert_eq!(
            outgoing.local_addr().unwrap().ip().to_string(),
            "198.51.100.80"
        );
        check_echo(&outgoing, 2, 10_000);
    });
}

#[test]
#[ignore = "needs iproute2"]
fn one_listener_serves_every_link_and_keeps_their_scopes_apart() {
    isolated(|| {
        let net = network();
        let lines = "address add fe80::3/64 dev cable\naddress add fe80::3/64 dev cable1";
        assert!(try_ip(&net.client, "-6", lines));
        let lines = "address add fe80::1/64 dev usnet0\naddress add fe80::1/64 dev usnet1";
        change(&net, "-6", lines);
        let (listener, socket) = (TcpListener::bind("[::]:7").unwrap(), our_udp("[::]:7"));
        for to in ["192.0.2.1:7", "198.51.100.1:7", "[2001:db8:1::1]:7"].map(address) {
            let theirs = net.client.connect(to);
            exchange(&listener.accept().unwrap().0, &theirs);
        }
        let (group, second) = (
            Ipv4Addr::new(233, 252, 0, 1),
            Ipv4Addr::new(198, 51, 100, 1),
        );
        socket.join_multicast_v4(&group, &second).unwrap();
        (kernel_udp(&net.client, "198.51.100.2:0").send_to(b"all", (group, 7))).unwrap();
        assert_eq!(next_datagram!(socket).0, b"all");
        let scoped = |ip: &str, port, scope| SocketAddrV6::new(ip.parse().unwrap(), port, 0, scope);
        for (interface, cable) in [("usnet0", CABLE), ("usnet1", "cable1")] {
            let (here, there) = (
                net.server.link(interface).index,
                net.client.link(cable).index,
            );
            let theirs = net.client.connect(scoped("fe80::1", 7, there));
            let (ours, peer) = listener.accept().unwrap();
            assert!(matches!(peer, SocketAddr::V6(peer) if peer.scope_id() == here));
            exchange(&ours, &theirs);

            let theirs = kernel_udp(&net.client, &scoped("fe80::3", 9, there).to_string());
            theirs
                .send_to(b"ping", scoped("fe80::1", 7, there))
                .unwrap();
            let (_, from) = next_datagram!(socket);
            assert_eq!(from, scoped("fe80::3", 9, here).into());
            socket.send_to(b"pong", from).unwrap();
            assert_eq!(next_datagram!(theirs).0, b"pong");

            net.client.kernel_echo(scoped("fe80::3", 9, there));
            check_echo(&TcpStream::connect(from).unwrap(), 1, 1000);
        }
    });
}

#[test]
#[ignore = "needs iproute2"]
fn the_hash_of_ports_picks_the_kernels_next_hop() {
    isolated(|| {
        let net = network();
        net.server.sysctl("net.ipv4.fib_multipath_hash_policy", "1");
        let route = "route add 203.0.113.0/24 nexthop via 192.0.2.2 nexthop via 192.0.2.3\n\
                     neighbour add 192.0.2.3 dev usnet0 lladdr 02:00:00:00:00:03";
        change(&net, "-4", route);
        let wires = Wires::open(&net);
        let macs = (5000..5032).map(|port| {
            let probe = Probe {
                call: Call::SendTo,
                source: Some(SERVER_V4.into()),
                port,
                to: (FAR, port).into(),
                traffic_class: 0,
            };
            let kernels = probe.by_kernel(&wires);
            assert_eq!(
                probe.by_library(&net, &wires, &kernels).as_ref(),
                Some(&kernels)
            );
            match kernels {
                Fate::Sent { macs, .. } => macs,
                other => panic!("{other:?}"),
            }
        });
        assert_eq!(std::collections::HashSet::<_>::from_iter(macs).len(), 2);
    });
}

#[test]
#[ignore = "needs iproute2 and root"]
fn a_service_is_routed_as_its_user() {
    isolated(|| {
        let net = Network::tap().args("--allow-group 1234").start();
        change(&net, "-4", "rule add uidrange 1000-1000 prohibit");
        let echo = net.client.kernel_echo((CLIENT_V4, 7));
        for (user, errno) in [(1000, Some(libc::EACCES)), (1001, None)] {
            let service = net.server.as_user(user, 1234).spawn_with(echo, |echo| {
                ready();
                tell(
                    &TcpStream::connect(echo)
                        .err()
                        .and_then(|it| it.raw_os_error()),
                );
            });
            assert_eq!(service.hear::<Option<i32>>(), errno);
        }
    });
}

#[test]
#[ignore = "needs iproute2"]
fn new_clients_need_no_word_from_the_daemon() {
    isolated(|| {
        let net = Network::tap().start();
        let (_listener, cable) = (TcpListener::bind("0.0.0.0:7").unwrap(), net.cable());
        let is_answered = |host: u8| {
            let from = SocketAddr::from(([203, 0, 113, host], 4000));
            cable.send(&net.frame(&packet::syn(from, (SERVER_V4, 7))));
            let is_its = |it: ParsedFrame<'_>| it.destination() == from.ip();
            cable.expect("an answer", |frame| {
                ParsedFrame::parse(frame).is_ok_and(is_its)
            });
        };
        is_answered(0);
        // The control thread would be woken for each question.
        let switches = || {
            let path = format!("/proc/{0}/task/{0}/status", net.daemon().pid());
            let status = std::fs::read_to_string(path).unwrap();
            let line = status.lines().find(|it| it.starts_with("voluntary_ctxt"));
            line.unwrap()
                .split('\t')
                .nth(1)
                .unwrap()
                .parse::<u128>()
                .unwrap()
        };
        let (before, began) = (switches(), std::time::Instant::now());
        (1..=255).for_each(is_answered);
        let ticks = began.elapsed().as_millis() / 20;
        assert!(switches() - before < 50 + ticks);
    });
}

#[test]
#[ignore = "needs iproute2"]
fn the_route_command_shows_the_answer_and_its_reason() {
    isolated(|| {
        let net = network();
        let lines = "route add 203.0.113.0/24 dev vpn0 table 52\nrule add uidrange 7-7 lookup 52\n\
                     route add 203.0.113.0/25 via 198.51.100.2 mtu 1300\n\
                     rule add ipproto udp dport 53 prohibit";
        change(&net, "-4", lines);
        let ask = |flags: &str| -> serde_json::Value {
            serde_json::from_str(&net.cli(&format!("route --json {flags}"))).unwrap()
        };
        let answer = ask("203.0.113.5");
        for (field, value) in [
            ("verdict", "link"),
            ("interface", "usnet1"),
            ("source", "198.51.100.1"),
            ("next_hop", "198.51.100.2"),
            ("route", "203.0.113.0/25"),
        ] {
            assert_eq!(answer[field], value);
        }
        assert_eq!(answer["mtu"], 1300);
        assert_eq!(ask("203.0.113.5 --from 192.0.2.1")["source"], "192.0.2.1");
        assert_eq!(
            ask("203.0.113.5 --protocol UDP --port 53")["errno"],
            libc::EACCES
        );
        assert_eq!(ask("203.0.113.5 --port 53/udp")["errno"], libc::EACCES);
        assert_eq!(ask("192.0.2.1")["verdict"], "local");
        assert_eq!(ask("fe80::9%usnet1")["interface"], "usnet1");
        let text = net.cli("route 203.0.113.5 --user 7");
        assert!(
            text.contains("refused") && text.contains("table 52 leads to vpn0"),
            "{text}"
        );
    });
}
