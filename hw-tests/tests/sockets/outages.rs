//! What was written arrives, while a neighbour is silent or the daemon is stopped or away.

use std::io::{self, ErrorKind};
use std::time::Duration;
use std::{process, thread};

use usnet_hw_tests::*;
use usnet_sockets::userspace::{TcpListener, TcpStream, UdpSocket};

use crate::{connection, failure, kernel_udp, next_datagram, our_udp};

fn set_client_answers_arp(net: &Network, answers: bool) {
    let value = if answers { "0" } else { "8" };
    net.client.sysctl("net.ipv4.conf.all.arp_ignore", value);
}

#[test]
fn a_datagram_for_an_unknown_neighbour_outlives_its_socket() {
    isolated(|| {
        let net = Network::tap().start();
        let theirs = kernel_udp(&net.client, "[::]:7000");
        let send_and_close = |text: &[u8], to: std::net::IpAddr| {
            our_udp("[::]:7001").send_to(text, (to, 7000)).unwrap();
        };
        set_client_answers_arp(&net, false);
        send_and_close(b"late", CLIENT_V4.into());
        set_client_answers_arp(&net, true);
        // Each of these binds the port that the last has only just closed.
        send_and_close(b"unknown", CLIENT_V6.into());
        for _ in 0..100 {
            send_and_close(b"known", CLIENT_V6.into());
        }
        assert_eq!(next_datagram!(theirs).0, b"late");
        assert_eq!(next_datagram!(theirs).0, b"unknown");
        for _ in 0..100 {
            assert_eq!(next_datagram!(theirs).0, b"known");
        }
        eventually("the port", || {
            std::net::UdpSocket::bind("[::]:7001").is_ok()
        });
    });
}

#[test]
fn a_datagram_for_an_unknown_neighbour_outlives_its_process() {
    isolated(|| {
        let net = Network::tap().start();
        let theirs = kernel_udp(&net.client, "0.0.0.0:7000");
        for drops_first in [false, true] {
            set_client_answers_arp(&net, false);
            let service = net.server.spawn_with(drops_first, |drops_first| {
                let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
                socket.send_to(&[1; 3000], (CLIENT_V4, 7000)).unwrap();
                let _kept = (!drops_first).then_some(socket);
                ready();
                process::exit(0);
            });
            set_client_answers_arp(&net, true);
            assert_eq!(next_datagram!(theirs).0, [1; 3000]);
            service.finish();
        }
    });
}

#[test]
fn a_neighbour_that_was_silent_is_not_held_to_it() {
    isolated(|| {
        let net = Network::tap().start();
        let echo = net.client.kernel_echo((CLIENT_V4, 0));
        set_client_answers_arp(&net, false);
        let kernels = failure(std::net::TcpStream::connect(echo));
        assert_eq!(failure(TcpStream::connect(echo)), kernels);
        set_client_answers_arp(&net, true);
        check_echo(&TcpStream::connect(echo).unwrap(), 1, 1000);
    });
}

#[test]
fn a_daemon_that_is_stopped_for_twelve_seconds_costs_no_connection() {
    isolated(|| {
        let net = Network::tap().start();
        let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
        let open = |_| {
            (
                net.client.connect((SERVER_V4, 7000)),
                listener.accept().unwrap().0,
            )
        };
        let connections: Vec<_> = (0..400).map(open).collect();
        let echo = net.client.kernel_echo((CLIENT_V4, 0));
        let (socket, local) = (our_udp("0.0.0.0:7000"), our_udp("127.0.0.1:0"));

        net.daemon().pause();
        let pending = thread::spawn(move || TcpStream::connect(echo));
        for (theirs, ours) in &connections {
            send_pattern(theirs, 1, 100);
            send_pattern(ours, 2, 100);
        }
        // Timeouts, closes and the background thread's wake-ups do not wait for the daemon.
        let hasty = TcpStream::connect_timeout(&echo, Duration::from_millis(50));
        assert_eq!(failure(hasty), ErrorKind::TimedOut);
        drop(socket);
        local.send_to(b"x", local.local_addr().unwrap()).unwrap();
        assert_eq!(next_datagram!(local).0, b"x");
        thread::sleep(Duration::from_secs(12));
        net.daemon().resume();

        check_echo(&pending.join().unwrap().unwrap(), 3, 1000);
        for (theirs, ours) in &connections {
            expect_pattern(ours, 1, 100);
            expect_pattern(theirs, 2, 100);
        }
        our_udp("0.0.0.0:7000");
    });
}

#[test]
fn what_is_written_before_an_exit_survives_a_restart_of_the_daemon() {
    isolated(|| {
        let mut net = Network::tap().start();
        let service = net.server.spawn(|| {
            let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
            ready();
            let accepted = listener.accept().unwrap().0;
            let outgoing = TcpStream::connect((CLIENT_V4, 7000)).unwrap();
            tell(&());
            hear::<()>();
            send_pattern(&accepted, 1, 10_000);
            send_pattern(&outgoing, 1, 10_000);
            drop((listener, accepted));
            tell(&());
            process::exit(0);
        });
        let remote = net
            .client
            .run(|| std::net::TcpListener::bind("0.0.0.0:7000"))
            .unwrap();
        let streams = [
            net.client.connect((SERVER_V4, 7000)),
            remote.accept().unwrap().0,
        ];
        service.hear::<()>();
        net.kill_daemon();
        service.tell(&());
        service.hear::<()>();
        net.start_daemon();
        for stream in streams {
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            expect_pattern(&stream, 1, 10_000);
            assert_eq!(io::read_to_string(stream).unwrap(), "");
        }
        service.finish();
    });
}

#[test]
fn a_port_can_be_bound_again_at_once() {
    isolated(|| {
        let net = Network::tap().start();
        let _lasting = connection(&net);
        for _ in 0..10 {
            let service = net.server.spawn(|| {
                let _sockets = (
                    TcpListener::bind("[::]:7000").unwrap(),
                    our_udp("[::]:7000"),
                );
                ready();
                hear::<()>();
            });
            service.kill();
            for _ in 0..2 {
                let _sockets = (
                    TcpListener::bind("[::]:7000").unwrap(),
                    our_udp("[::]:7000"),
                );
            }
        }
    });
}

#[test]
fn a_new_daemon_that_does_not_answer_holds_up_no_local_traffic() {
    use socket2::{Domain, SockAddr, Socket, Type};
    isolated(|| {
        let mut net = Network::tap().start();
        let (_attached, local) = (our_udp("0.0.0.0:0"), our_udp("127.0.0.1:0"));
        net.kill_daemon();
        std::fs::remove_file(CONTROL_SOCKET).unwrap();
        let mute = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        mute.bind(&SockAddr::unix(CONTROL_SOCKET).unwrap()).unwrap();
        mute.listen(8).unwrap();
        let (unanswered, _) = mute.accept().unwrap();
        local.send_to(b"x", local.local_addr().unwrap()).unwrap();
        assert_eq!(next_datagram!(local).0, b"x");
        // A thread that had waited for the answer would have hung up before it saw the datagram.
        unanswered.send(b"late").unwrap();
    });
}
