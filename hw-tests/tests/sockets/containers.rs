//! A service in a network namespace of its own has the control socket and nothing else of the host's.

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::path::Path;

use usnet_channel::control::{Client, Rule};
use usnet_hw_tests::*;
use usnet_packet::protocol::{TCP, UDP};
use usnet_sockets::Stack;

use crate::changes::exchange;
use crate::{address, failure, kernel_udp, next_datagram};

#[test]
fn a_container_listens_connects_and_outlives_a_restart() {
    isolated(|| {
        let (mut net, container) = (Network::tap().start(), Host::new("container"));
        let echo = net.client.kernel_echo((CLIENT_V6, 0));
        let (listener, bound, socket, outgoing) = container.run(|| {
            let stack = Stack::builder().build().unwrap();
            assert_eq!(
                failure(stack.tcp_listen("192.0.2.99:1")),
                ErrorKind::AddrNotAvailable
            );
            (
                stack.tcp_listen("[::]:7000").unwrap(),
                stack.tcp_listen("192.0.2.1:0").unwrap(),
                stack.udp_bind("0.0.0.0:7000").unwrap(),
                stack.tcp_connect(echo).unwrap(),
            )
        });
        let theirs = net.client.connect(bound.local_addr().unwrap());
        let ours = bound.accept().unwrap().0;
        for _ in 0..2 {
            exchange(&ours, &theirs);
            check_echo(&outgoing, 1, 1000);
            let remote = net.client.connect((SERVER_V4, 7000));
            exchange(&listener.accept().unwrap().0, &remote);
            let local = container.connect((Ipv4Addr::LOCALHOST, 7000));
            exchange(&listener.accept().unwrap().0, &local);
            let peer = kernel_udp(&net.client, "0.0.0.0:0");
            peer.send_to(b"ping", (SERVER_V4, 7000)).unwrap();
            socket.send_to(b"pong", next_datagram!(socket).1).unwrap();
            assert_eq!(next_datagram!(peer).0, b"pong");

            for port in [7000, outgoing.local_addr().unwrap().port()] {
                let taken = std::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
                assert_eq!(failure(taken), ErrorKind::AddrInUse);
            }
            assert_eq!(
                failure(std::net::UdpSocket::bind("0.0.0.0:7000")),
                ErrorKind::AddrInUse
            );
            net.kill_daemon();
            net.start_daemon();
        }
    });
}

#[test]
fn the_host_joins_a_containers_groups() {
    isolated(|| {
        let (net, group) = (Network::tap().start(), Ipv4Addr::new(233, 252, 0, 1));
        let bind = || Stack::builder().build()?.udp_bind("0.0.0.0:7000");
        let socket = Host::new("container").run(bind).unwrap();
        let is_joined = || {
            std::fs::read_to_string("/proc/net/igmp")
                .unwrap()
                .contains("0100FCE9")
        };
        socket.join_multicast_v4(&group, &SERVER_V4).unwrap();
        assert!(is_joined());
        (kernel_udp(&net.client, "192.0.2.2:0").send_to(b"all", (group, 7000))).unwrap();
        assert_eq!(next_datagram!(socket).0, b"all");
        drop(socket);
        eventually("the host to leave", || !is_joined());
    });
}

#[test]
fn a_container_gets_no_socket_and_no_port_that_the_host_has() {
    isolated(|| {
        let (_net, container) = (Network::tap().start(), Host::new("container"));
        let _taken = std::net::TcpListener::bind("0.0.0.0:7001").unwrap();
        container.run(|| {
            let mut client = Client::connect(Path::new(CONTROL_SOCKET)).unwrap();
            let _channel = client.attach(usnet_channel::MIN_PAGES).unwrap();
            let rules = [TCP, UDP].map(|protocol| Rule::port(protocol, None, 7000));
            assert!(client.claim(&rules, &[]).unwrap().is_empty());
            let stack = Stack::builder().build().unwrap();
            assert_eq!(
                failure(stack.tcp_listen("0.0.0.0:7001")),
                ErrorKind::AddrInUse
            );
        });
    });
}

#[test]
#[ignore = "needs root"]
fn only_the_operator_gets_reports_in_a_container() {
    isolated(|| {
        let _net = Network::tap().args("--allow-group 1234").start();
        let container = Host::new("container");
        let status = |host: &Host| host.output(&mut command("usnetd status"));
        assert!(String::from_utf8_lossy(&status(&container).stdout).contains("192.0.2.1"));
        let refusal = status(&container.as_user(1000, 1234)).stderr;
        assert!(String::from_utf8_lossy(&refusal).contains("the host's network namespace"));
    });
}

#[test]
fn containers_pick_other_ports_than_the_host_has() {
    isolated(|| {
        let (net, container) = (Network::tap().start(), Host::new("container"));
        container.sysctl("net.ipv4.ip_local_port_range", "40000 40019");
        let taken = (40_000..40_005).map(|port| std::net::TcpListener::bind(("::", port)).unwrap());
        let (_taken, echo) = (
            Vec::from_iter(taken),
            net.client.kernel_echo((CLIENT_V4, 0)),
        );
        container.run(|| {
            let stack = Stack::builder().build().unwrap();
            for _ in 0..10 {
                assert!(
                    stack
                        .tcp_listen("[::]:0")
                        .unwrap()
                        .local_addr()
                        .unwrap()
                        .port()
                        >= 40_005
                );
            }
            assert!(
                stack
                    .tcp_connect(echo)
                    .unwrap()
                    .local_addr()
                    .unwrap()
                    .port()
                    >= 40_005
            );
        });
    });
}

#[test]
fn one_container_takes_a_port_over_from_another() {
    isolated(|| {
        let net = Network::tap().start();
        let listen = |reuse_port| {
            let stack = || Stack::builder().reuse_port(reuse_port).build();
            Host::new("container").run(|| stack()?.tcp_listen("0.0.0.0:7000"))
        };
        let old = listen(true).unwrap();
        let theirs = net.client.connect((SERVER_V4, 7000));
        let ours = old.accept().unwrap().0;
        assert_eq!(failure(listen(false)), ErrorKind::AddrInUse);
        let new = listen(true).unwrap();
        drop(old);
        exchange(&ours, &theirs);
        let theirs = net.client.connect((SERVER_V4, 7000));
        exchange(&new.accept().unwrap().0, &theirs);
    });
}

#[test]
#[ignore = "needs root and util-linux"]
fn root_in_a_user_namespace_is_its_user_on_the_host() {
    isolated(|| {
        std::fs::write(
            "/run/grant.toml",
            "[[grant]]\nuser = 1000\nports = [\"tcp:80\"]",
        )
        .unwrap();
        let net = (Network::tap().args("--allow-group 1234 --config /run/grant.toml")).start();
        let user = net.server.as_user(1000, 1234);
        let contained = |port: u16| {
            let namespaces = "--map-root-user --net --pid --fork --kill-child";
            command(&format!("unshare {namespaces} example-echo 0.0.0.0:{port}"))
        };
        let refused = user.output(&mut contained(81));
        assert!(
            String::from_utf8_lossy(&refused.stderr).contains("user 1000 may not have port 81")
        );
        let service = user.start(&mut contained(80));
        let mut stream = net.client.connect(address("192.0.2.1:80"));
        send_pattern(&stream, 1, 1000);
        expect_pattern(&stream, 1, 1000);
        service.kill();
        assert_eq!(
            failure(std::io::Read::read(&mut stream, &mut [0])),
            ErrorKind::ConnectionReset
        );
    });
}
