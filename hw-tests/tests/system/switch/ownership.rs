//! A port has one owner, and a service hears only what is its own, on any number of workers.

use std::net::{Ipv4Addr, TcpListener, TcpStream};

use socket2::{Domain, Socket, Type};
use usnet_packet::{arp, ethernet};

use super::*;

#[test]
fn a_listener_leaves_the_kernels_connections_from_its_port_alone() {
    const PORT: u16 = 5000;
    isolated(|| {
        let net = Network::model().args("--workers 4").start();
        let sockets = (0..20).map(|_| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.set_reuse_address(true).unwrap();
            socket
                .bind(&SocketAddr::from((SERVER_V4, PORT)).into())
                .unwrap();
            socket
        });
        let mut sockets = sockets.collect::<Vec<_>>().into_iter().zip(7000..);
        let connect = |(socket, port): (Socket, u16)| {
            let remote = net.client.kernel_echo((CLIENT_V4, port));
            socket.connect_timeout(&remote.into(), PATIENCE).unwrap();
            TcpStream::from(socket)
        };
        let mut streams: Vec<_> = sockets.by_ref().take(10).map(connect).collect();
        let _service = net.echo_service(PORT);
        streams.extend(sockets.map(connect));

        streams.push(net.client.connect((SERVER_V4, PORT)));
        for (stream, seed) in streams.iter().zip(0..) {
            check_echo(stream, seed, 20_000);
        }
    });
}

#[test]
fn a_port_stays_taken_in_the_kernel_for_as_long_as_its_claim_lasts() {
    isolated(|| {
        let _net = Network::tap().start();
        let any = |port| (Ipv4Addr::UNSPECIFIED, port);
        let on_ipv4 = |protocol, port| Rule::port(protocol, Some(any(port).0.into()), port);
        let are_free = || {
            [
                TcpListener::bind(any(80)).is_ok(),
                UdpSocket::bind(any(53)).is_ok(),
                UdpSocket::bind(any(54)).is_ok(),
            ]
        };
        let rules = [on_ipv4(TCP, 80), on_ipv4(UDP, 53), on_ipv4(UDP, 54)];
        let mut stack = Raw::attach();
        for is_released in [true, false] {
            stack
                .prove(rules[0], &TcpListener::bind(any(80)).unwrap())
                .unwrap();
            stack
                .prove(rules[1], &UdpSocket::bind(any(53)).unwrap())
                .unwrap();
            stack.claim(rules[2]).unwrap();
            stack.reservations.clear();
            assert_eq!(are_free(), [false; 3]);
            if is_released {
                stack.control.release(&rules).unwrap();
            } else {
                // A successor that has been greeted finds them free.
                drop(stack);
                stack = Raw::attach();
            }
            assert_eq!(are_free(), [true; 3]);
        }
    });
}

#[test]
fn one_users_proofs_leave_the_daemon_its_descriptors() {
    use rustix::process::{Resource, Rlimit, setrlimit};
    isolated(|| {
        let limit = Some(400);
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: limit,
                maximum: limit,
            },
        )
        .unwrap();
        let _net = Network::tap().start();
        let mut stack = Raw::attach();
        let claim = |port| stack.claim(Rule::port(UDP, None, port));
        let results: Vec<_> = (5000..5101).map(claim).collect();
        assert_eq!(results[99..], [Ok(()), Err(Code::Quota)]);
        stack
            .control
            .release(&[Rule::port(UDP, None, 5000)])
            .unwrap();
        Raw::on_udp(5100);
    });
}

#[test]
fn other_hosts_arp_reaches_no_service() {
    isolated(|| {
        let net = Network::tap().start();
        let (mut stack, cable) = (Raw::on_udp(53), net.cable());
        let host = |number: u8| Ipv4Addr::new(192, 0, 2, number);
        for number in 10..60 {
            let question = arp::Message::request(CLIENT_MAC, host(number), host(99));
            let announcement = arp::Message::request(CLIENT_MAC, host(number), host(number));
            for message in [question, announcement] {
                cable.send(&message.frame(ethernet::BROADCAST));
                cable.send(&message.reply(CLIENT_MAC).frame(ethernet::BROADCAST));
            }
        }
        cable.send(&net.frame(&packet::udp((CLIENT_V4, 9), (SERVER_V4, 53), b"marker")));
        let (first, _) = eventually_some("a frame", || stack.channel.receive());
        assert!(stack.channel.pool().bytes(&first).ends_with(b"marker"));
    });
}
