//! The kernel's stack carries remote traffic only when the user asked for that.

use std::io::ErrorKind;
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::Stack;
use usnet_sockets::userspace::{TcpListener, TcpStream, UdpSocket};

use crate::oracle::linux_pair;
use crate::{address, failure, kernel_udp, next_datagram, our_udp};

/// A host behind a second interface of the server.
fn side_host(net: &Network) -> Host {
    let side = Host::new("side");
    net.server.join("other", &side, "side");
    net.server.configure("other", &["2001:db8:5::1/64"]);
    side.configure("side", &["2001:db8:5::2/64"]);
    side
}

#[test]
fn other_interfaces_are_closed_by_default() {
    isolated(|| {
        let net = Network::tap().start();
        let side = side_host(&net);
        let (listener, socket) = (
            TcpListener::bind("[::]:7000").unwrap(),
            our_udp("[::]:7000"),
        );
        let (echo, other) = (
            side.kernel_echo(address("[2001:db8:5::2]:0")),
            "[2001:db8:5::1]:7000",
        );
        let explains = |error: std::io::Error| error.to_string().contains("USNET_OTHER_INTERFACES");
        eventually("the route", || {
            TcpStream::connect_timeout(&echo, Duration::from_millis(50)).is_err_and(explains)
        });
        assert!(socket.send_to(b"x", echo).is_err_and(explains));
        assert!(TcpListener::bind("[2001:db8:5::1]:7001").is_err_and(explains));

        // The kernel has dealt with the side's packets by the time that a later one is answered.
        let attempt = side.run(|| {
            std::net::TcpStream::connect_timeout(&address(other), Duration::from_millis(100))
        });
        assert_eq!(failure(attempt), ErrorKind::TimedOut);
        kernel_udp(&side, "[::]:0")
            .send_to(b"remote", other)
            .unwrap();
        check_echo(
            &side.connect(net.server.kernel_echo(address("[2001:db8:5::1]:0"))),
            1,
            10,
        );
        kernel_udp(&net.server, "[::]:0")
            .send_to(b"local", other)
            .unwrap();
        assert_eq!(next_datagram!(socket).0, b"local");
        let local = TcpStream::connect(other).unwrap();
        assert_eq!(listener.accept().unwrap().1, local.local_addr().unwrap());
    });
}

#[test]
fn a_service_without_privilege_serves_no_other_interface_either() {
    isolated(|| {
        let net = Network::tap().start();
        let side = side_host(&net);
        let listener = net.server.run(|| {
            let mut capabilities = rustix::thread::capabilities(None).unwrap();
            capabilities.effective = rustix::thread::CapabilitySet::empty();
            rustix::thread::set_capabilities(None, capabilities).unwrap();
            TcpListener::bind("[::]:7000").unwrap()
        });
        let to = address("[2001:db8:5::1]:7000");
        // Whether this connects depends on the kernel's version.
        let _remote =
            side.run(|| std::net::TcpStream::connect_timeout(&to, Duration::from_secs(2)));
        let local =
            socket2::Socket::new(socket2::Domain::IPV6, socket2::Type::STREAM, None).unwrap();
        local.bind(&address("[2001:db8::1]:7001").into()).unwrap();
        local.connect(&to.into()).unwrap();
        assert_eq!(listener.accept().unwrap().1, address("[2001:db8::1]:7001"));
    });
}

#[test]
fn other_interfaces_go_by_the_kernel_when_allowed() {
    isolated(|| {
        let net = Network::tap().start();
        let side = side_host(&net);
        let stack = Stack::builder().other_interfaces(true).build().unwrap();
        let echo = side.kernel_echo(address("[2001:db8:5::2]:0"));
        let connect = || {
            stack
                .tcp_connect_timeout(&echo, Duration::from_millis(50))
                .ok()
        };
        check_echo(&eventually_some("the route", connect), 1, 10_000);
        for (bound, port) in [("[::]:7000", 7000), ("[2001:db8:5::1]:7001", 7001)] {
            let listener = stack.tcp_listen(bound).unwrap();
            let theirs = side.connect(address(&format!("[2001:db8:5::1]:{port}")));
            assert_eq!(listener.accept().unwrap().1, theirs.local_addr().unwrap());
        }
    });
}

#[test]
fn without_a_daemon_only_loopback_works() {
    isolated(|| {
        let (server, peer) = linux_pair();
        let echo = peer.kernel_echo((CLIENT_V4, 0));
        server.run(|| {
            let names_the_socket =
                |error: std::io::Error| error.to_string().contains(CONTROL_SOCKET);
            assert!(TcpStream::connect(echo).is_err_and(names_the_socket));
            assert!(UdpSocket::bind("0.0.0.0:0").is_err_and(names_the_socket));
            let listener = TcpListener::bind("localhost:0").unwrap();
            let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            send_pattern(&client, 1, 1000);
            expect_pattern(&listener.accept().unwrap().0, 1, 1000);
        });
    });
}

#[test]
fn the_fallback_runs_the_same_program_without_a_daemon() {
    isolated(|| {
        let (server, peer) = linux_pair();
        let service = server.with_env("USNET_FALLBACK", "kernel").spawn(|| {
            services::echo(address("0.0.0.0:7"));
        });
        check_echo(&peer.connect((SERVER_V4, 7)), 1, 100_000);
        drop(service);
    });
}

#[test]
fn services_on_addresses_of_their_own_reach_each_other_and_the_client() {
    isolated(|| {
        let net = Network::start();
        let own = net
            .server
            .with_env("USNET_ADDRESS", "192.0.2.7/24,2001:db8::7/64");
        let _service = own.spawn(|| services::echo(address("[::]:7")));
        let _shared = net.echo_service(7);
        let second = Stack::builder().address("192.0.2.8/24".parse().unwrap());
        let second = second.build().unwrap();
        for to in ["192.0.2.7:7", "[2001:db8::7]:7"].map(address) {
            check_echo(&net.client.connect(to), 1, 100_000);
            check_echo(&TcpStream::connect(to).unwrap(), 2, 100_000);
            check_echo(&net.server.connect(to), 3, 100_000);
        }
        for to in ["192.0.2.7:7", "192.0.2.1:7"] {
            check_echo(&second.tcp_connect(to).unwrap(), 4, 1 << 20);
        }
        assert_eq!(
            failure(second.tcp_listen("192.0.2.1:8")),
            ErrorKind::AddrNotAvailable
        );
    });
}
