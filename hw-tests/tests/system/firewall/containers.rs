//! A container: behind the host's address and with a published port, or with a routed address.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};

use socket2::{Domain, Protocol, Socket, Type};

use super::*;

const CONTAINER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
const CONTAINER_V6: &str = "2001:db8:1::2";
const RULES: &str = "table ip nat {
    chain out { type nat hook postrouting priority 100; oifname usnet0 masquerade; }
    chain in { type nat hook prerouting priority -100; tcp dport 8080 dnat to 198.51.100.2:80; }
}";

fn start_container(net: &Network) -> Host {
    let container = Host::new("container");
    net.server.sysctl("net.ipv4.ip_forward", "1");
    net.server.sysctl("net.ipv6.conf.all.forwarding", "1");
    net.server.sysctl("net.ipv6.conf.default.accept_dad", "0");
    net.server.join("veth0", &container, "eth0");
    (net.server).configure("veth0", &["198.51.100.1/24", "2001:db8:1::1/64"]);
    container.configure("eth0", &["198.51.100.2/24", "2001:db8:1::2/64"]);
    let routes = "ip route add default via 198.51.100.1
        ip route add default via 2001:db8:1::1";
    container.script(routes);
    container
}

fn start_masqueraded(net: &Network) -> Host {
    std::fs::write("/run/nat", RULES).unwrap();
    net.server.script("nft -f /run/nat");
    start_container(net)
}

fn route_to_container(net: &Network) {
    let routes = "ip route add 198.51.100.0/24 via 192.0.2.1
        ip route add 2001:db8:1::/64 via 2001:db8::1";
    net.client.script(routes);
}

/// No socket of the host's stands for these, so only the shield's own table can tell their ends.
#[test]
#[ignore = "needs iproute2 and nftables"]
fn shielded_connections_outlive_the_daemon_and_are_reset_with_the_shield() {
    isolated(|| {
        let builder = Network::model().args("--kernel-port tcp:8080");
        let mut net = builder.shield().start();
        let container = start_masqueraded(&net);
        let remote = net.client.kernel_echo(V4.client(443));
        container.kernel_echo((CONTAINER, 80));
        let streams = [
            container.connect(remote),
            net.client.connect(V4.server(8080)),
        ];
        streams.iter().for_each(|it| check_echo(it, 1, 100_000));
        net.kill_daemon();
        net.start_daemon();
        streams.iter().for_each(|it| check_echo(it, 2, 100_000));
        net.signal_shield(Signal::KILL);
        for mut stream in streams {
            let error = stream.read(&mut [0]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
    });
}

#[test]
#[ignore = "needs iproute2 and nftables"]
fn a_routed_container_is_behind_the_shield_too() {
    isolated(|| {
        let mut net = Network::model().shield().start();
        let container = start_container(&net);
        route_to_container(&net);
        let streams =
            [V4, V6].map(|family| container.connect(net.client.kernel_echo(family.client(443))));
        streams.iter().for_each(|it| check_echo(it, 1, 100_000));
        net.kill_daemon();
        net.start_daemon();
        route_to_container(&net);
        streams.iter().for_each(|it| check_echo(it, 2, 100_000));
        net.signal_shield(Signal::KILL);
        for mut stream in streams {
            let error = stream.read(&mut [0]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
    });
}

/// Not even when the port has closed, and neither the daemon nor the shield remembers the peer.
#[test]
#[ignore = "needs iproute2 and nftables"]
fn a_peer_that_calls_a_published_port_from_an_exempt_one_stays_behind_the_shield() {
    isolated(|| {
        let config = "/run/usnetd.toml";
        std::fs::write(config, "kernel-port = 'tcp:8080'").unwrap();
        let flags = format!("--config {config} --shield-except tcp:179");
        let mut net = Network::model().args(&flags).shield().start();
        start_masqueraded(&net).kernel_echo((CONTAINER, 80));
        let mut stream = net.client.connect_from(V4.client(179), V4.server(8080));
        check_echo(&stream, 1, 100);

        let shield = net.shield_pid();
        net.kill_daemon();
        signal(shield, Signal::KILL);
        std::fs::write(config, "").unwrap();
        net.start_daemon();
        let usnet0 = net.usnet0();
        let written = stream.write_all(b"unshielded");
        let error = written.and_then(|()| stream.read(&mut [0])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        assert!(
            !usnet0
                .drain()
                .iter()
                .any(|frame| packet::contains(frame, b"unshielded"))
        );
    });
}

/// A new daemon knows only the flows that it lists, as does one whose flows have long been idle.
#[test]
#[ignore = "needs iproute2 and nftables"]
fn translated_flows_last_as_long_as_the_kernel_tracks_them() {
    isolated(|| {
        let mut net = Network::model().args("--kernel-port tcp:8080").start();
        let container = start_masqueraded(&net);
        let listener = net
            .client
            .run(|| TcpListener::bind(V4.client(443)).unwrap());
        let mut inside = container.connect(V4.client(443));
        let (mut outside, seen_as) = listener.accept().unwrap();
        assert_eq!(seen_as.ip(), SERVER_V4);

        let asker = kernel_udp(&container, (CONTAINER, 0).into());
        let answerer = kernel_udp(&net.client, V4.client(53));
        asker.send_to(b"query", V4.client(53)).unwrap();
        let (_, asked_from) = answerer.recv_from(&mut [0; 9]).unwrap();

        container.kernel_echo((CONTAINER, 80));
        let published = net.client.connect(V4.server(8080));
        check_echo(&published, 1, 100_000);

        net.kill_daemon();
        net.start_daemon();
        for local in [seen_as, V4.server(8080)] {
            assert_eq!(flow_state(&net, local).as_deref(), Some("established"));
        }
        outside.write_all(b"news").unwrap();
        assert_eq!(datagram(|bytes| inside.read(bytes)), b"news");
        answerer.send_to(b"answer", asked_from).unwrap();
        assert_eq!(datagram(|bytes| asker.recv(bytes)), b"answer");
        check_echo(&published, 2, 100_000);
    });
}

#[test]
#[ignore = "needs iproute2 and nftables"]
fn a_routed_container_reaches_the_wire_and_cannot_be_reached() {
    isolated(|| {
        let mut net = Network::model().args("--kernel-port tcp:80").start();
        let container = start_container(&net);
        route_to_container(&net);
        let echoes = [V4, V6].map(|family| net.client.kernel_echo(family.client(0)));
        for echo in echoes {
            check_echo(&container.connect(echo), 1, 100_000);
        }
        let probe = Probe::new(&net);
        probe.drops("no_flow", &packet::syn(V4.client(9), (CONTAINER, 80)));
        let address = ip(CONTAINER_V6);
        probe.drops("no_flow", &packet::syn(V6.client(9), (address, 80)));

        // Only connection tracking can tell a new daemon of a forwarded connection.
        track_connections(&net);
        let ends = [V4, V6].map(|family| {
            let there = family.client(443);
            let listener = net.client.run(|| TcpListener::bind(there).unwrap());
            (container.connect(there), listener.accept().unwrap().0)
        });
        net.kill_daemon();
        net.start_daemon();
        route_to_container(&net);
        for (mut inside, mut outside) in ends {
            let state = flow_state(&net, inside.local_addr().unwrap());
            assert_eq!(state.as_deref(), Some("established"));
            outside.write_all(b"news").unwrap();
            assert_eq!(datagram(|bytes| inside.read(bytes)), b"news");
        }
    });
}

#[test]
#[ignore = "needs iproute2 and nftables"]
fn a_containers_other_protocols_are_answered_and_the_hosts_are_not() {
    const FOR_EXPERIMENTS: [u8; 2] = [253, 254];
    let open = |host: &Host, protocol: u8, peer: Ipv4Addr| {
        let protocol = Some(Protocol::from(i32::from(protocol)));
        let socket = host.run(|| Socket::new(Domain::IPV4, Type::RAW, protocol).unwrap());
        socket.connect(&SocketAddr::from((peer, 0)).into()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    };
    let receive = |mut socket: &Socket| datagram(|bytes| socket.read(bytes))[20..].to_vec();
    isolated(|| {
        let mut net = Network::start();
        let container = start_masqueraded(&net);
        let [hosts, containers] = FOR_EXPERIMENTS;
        let outside = FOR_EXPERIMENTS.map(|protocol| open(&net.client, protocol, SERVER_V4));
        let inside = open(&container, containers, CLIENT_V4);
        open(&net.server, hosts, CLIENT_V4).send(b"call").unwrap();
        inside.send(b"call").unwrap();
        assert_eq!(outside.each_ref().map(receive), [b"call"; 2]);
        let answer = |protocol| packet::ip(CLIENT_V4, SERVER_V4, protocol, b"answer");
        for _ in 0..2 {
            net.cable().send(&net.frame(&answer(containers)));
            assert_eq!(receive(&inside), b"answer");
            let probe = Probe::new(&net);
            probe.drops("closed_port", &answer(hosts));
            net.kill_daemon();
            net.start_daemon();
        }
    });
}
