//! Services and the kernel on one address.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{self, Ipv4Addr, Shutdown};
use std::thread;

use smoltcp::wire::{ArpOperation, ArpPacket};
use socket2::{Domain, Socket, Type};
use usnet_hw_tests::*;
use usnet_sockets::{TcpListener, TcpStream};

const MB: u64 = 1_000_000;

#[test]
fn two_services_and_the_kernel_use_one_address_at_once() {
    isolated(|| {
        let net = Network::start();
        let _services = [7001, 7002].map(|port| net.echo_service(port));
        let remote = net.client.kernel_echo((CLIENT_V4, 7003));
        let streams = [
            net.client.connect((SERVER_V4, 7001)),
            net.client.connect((SERVER_V4, 7002)),
            net.server.connect(remote),
        ];
        assert_eq!(streams[2].local_addr().unwrap().ip(), SERVER_V4);
        thread::scope(|scope| {
            for (seed, stream) in (0..).zip(&streams) {
                scope.spawn(move || check_echo(stream, seed, 5 * MB));
            }
        });
    });
}

#[test]
fn a_hundred_megabytes_are_echoed_intact_without_the_kernel() {
    isolated(|| {
        let net = Network::start();
        let example = net.server.start(&mut command("example-echo 0.0.0.0:7007"));
        example.wait_for_log("listening on");
        let stream = net.client.connect((SERVER_V4, 7007));
        let usnet0 = net.usnet0();
        check_echo(&stream, 1, 100 * MB);
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!((&stream).read(&mut [0]).unwrap(), 0);
        packet::assert_only_link_upkeep(&usnet0.drain());
    });
}

#[test]
fn a_service_connects_out_on_either_kind_of_cable() {
    isolated(|| {
        for cable in [Network::model, Network::tap] {
            Host::new("server").run(|| {
                let net = cable().start();
                let remote = net.client.kernel_echo((CLIENT_V4, 7));
                let service = net.server.spawn_with(remote, |remote| {
                    ready();
                    let stream = TcpStream::connect(remote).unwrap();
                    assert_eq!(stream.local_addr().unwrap().ip(), SERVER_V4);
                    check_echo(&stream, 1, 10 * MB);
                });
                service.finish();
            });
        }
    });
}

#[test]
fn a_burst_of_500_connections_is_accepted_without_a_reset() {
    isolated(|| {
        let net = Network::start();
        let _service = net.echo_service(7);
        net.client.connect((SERVER_V4, 7));
        let to = net::SocketAddr::from((SERVER_V4, 7)).into();
        let start_connecting = |_| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
            let error = socket
                .connect(&to)
                .err()
                .and_then(|error| error.raw_os_error());
            assert!(matches!(error, None | Some(libc::EINPROGRESS)), "{error:?}");
            socket
        };
        let burst: Vec<Socket> = net.client.run(|| (0..500).map(start_connecting).collect());
        for (seed, socket) in (0..).zip(&burst) {
            socket.set_nonblocking(false).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            check_echo(socket, seed, 100);
        }
    });
}

#[test]
fn a_port_in_use_is_refused_whoever_holds_it() {
    isolated(|| {
        let net = Network::start();
        let _service = net.echo_service(7001);
        let _kernel = net::TcpListener::bind("0.0.0.0:7002").unwrap();
        let _this_process = TcpListener::bind("0.0.0.0:7003").unwrap();
        for port in 7001..=7003 {
            for address in [Ipv4Addr::UNSPECIFIED, SERVER_V4] {
                let ours = TcpListener::bind((address, port)).unwrap_err();
                let kernels = net::TcpListener::bind((address, port)).unwrap_err();
                assert_eq!([ours.kind(), kernels.kind()], [ErrorKind::AddrInUse; 2]);
            }
        }
        check_echo(&net.client.connect((SERVER_V4, 7001)), 1, 1000);
    });
}

#[test]
fn a_kernel_port_is_closed_unless_it_is_listed() {
    isolated(|| {
        let net = Network::model().args("--kernel-port tcp:22").start();
        let [open, closed] = [22, 23].map(|port| net.server.kernel_echo((SERVER_V4, port)));
        let usnet0 = net.usnet0();
        let refusal = net
            .client
            .run(|| net::TcpStream::connect_timeout(&closed, PATIENCE));
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        packet::assert_only_link_upkeep(&usnet0.drain());
        check_echo(&net.client.connect(open), 1, MB);
    });
}

#[test]
fn data_written_just_before_main_returns_arrives() {
    isolated(|| {
        let net = Network::start();
        let service = net.server.spawn(|| {
            let listener = TcpListener::bind("0.0.0.0:7").unwrap();
            ready();
            send_pattern(listener.accept().unwrap().0, 1, 3 * MB);
        });
        let mut stream = net.client.connect((SERVER_V4, 7));
        expect_pattern(&stream, 1, 3 * MB);
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        drop(stream);
        service.finish();
    });
}

#[test]
fn the_web_example_serves_remote_and_local_clients() {
    isolated(|| {
        let net = Network::start();
        let example = net
            .server
            .start(&mut command("example-http_hello 0.0.0.0:8080"));
        example.wait_for_log("listening on");
        let (client, server) = (&net.client, &net.server);
        for (from, to) in [
            (client, SERVER_V4),
            (server, SERVER_V4),
            (server, Ipv4Addr::LOCALHOST),
        ] {
            let mut stream = from.connect((to, 8080));
            stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
            let response = io::read_to_string(stream).unwrap();
            assert!(
                response.ends_with("\r\n\r\nHello from usnet\n"),
                "{response}"
            );
        }
    });
}

#[test]
fn local_programs_reach_each_other_without_the_wire() {
    isolated(|| {
        let net = Network::start();
        let _service = net.echo_service(7001);
        net.server.kernel_echo((Ipv4Addr::UNSPECIFIED, 7002));
        let cable = net.cable();
        for address in [SERVER_V4, Ipv4Addr::LOCALHOST] {
            check_echo(&net.server.connect((address, 7001)), 1, MB);
            for port in [7001, 7002] {
                check_echo(&TcpStream::connect((address, port)).unwrap(), 2, MB);
            }
            let closed = TcpStream::connect((address, 7003)).unwrap_err();
            assert_eq!(closed.kind(), ErrorKind::ConnectionRefused);
        }
        packet::assert_only_link_upkeep(&frames_so_far(&net, &cable));
    });
}

#[test]
fn arp_and_ping_get_one_answer_however_many_services_run() {
    isolated(|| {
        let net = Network::start();
        let remote = net.client.kernel_echo((CLIENT_V4, 7));
        // Or else the client's own requests would be answered too.
        net.client
            .sysctl("net.ipv4.neigh.cable.delay_first_probe_time", "1000");
        let mut services = Vec::new();
        for count in [0, 1, 4] {
            services.resize_with(count, || {
                net.server.spawn_with(remote, |remote| {
                    // Each one has to learn the client's MAC address for itself.
                    let stream = TcpStream::connect(remote).unwrap();
                    check_echo(&stream, 1, 100);
                    ready();
                    loop {
                        hear::<()>();
                        check_echo(&stream, 2, 100);
                        tell(&());
                    }
                })
            });
            let cable = net.cable();
            cable.send(&packet::arp_request(SERVER_V4));
            cable.send(&net.frame(&packet::ping(CLIENT_V4, SERVER_V4, 1, b"only once")));
            // A stack that has answered this has also seen what came before.
            for service in &services {
                service.tell(&());
                service.hear::<()>();
            }
            let frames = frames_so_far(&net, &cable);
            let arp_replies = frames.iter().filter(|frame| is_arp_reply(frame)).count();
            let pongs = frames
                .iter()
                .filter(|frame| packet::contains(frame, b"only once"))
                .count();
            assert_eq!((arp_replies, pongs), (1, 1), "with {count} services");
        }
    });
}

/// What the card has sent, up to a marker from the switch and then one from the kernel.
fn frames_so_far(net: &Network, cable: &Wire) -> Vec<Vec<u8>> {
    const MARKER: &[u8] = b"that is all";
    cable.send(&net.frame(&packet::ping(CLIENT_V4, SERVER_V4, 2, MARKER)));
    let mut frames = cable.until("the switch's marker", |frame| {
        packet::contains(frame, MARKER)
    });
    let kernel = net::UdpSocket::bind("0.0.0.0:0").unwrap();
    kernel.send_to(MARKER, (CLIENT_V4, 9)).unwrap();
    frames.extend(cable.until("the kernel's marker", |frame| {
        packet::contains(frame, MARKER)
    }));
    frames
}

fn is_arp_reply(frame: &[u8]) -> bool {
    frame[12..14] == [8, 6]
        && ArpPacket::new_unchecked(&frame[14..]).operation() == ArpOperation::Reply
}
