//! What the library has beyond std.

use std::collections::HashSet;
use std::io::{ErrorKind, Read, Write};
use std::thread;
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::userspace::{TcpListener, TcpStream};
use usnet_sockets::{Keepalive, Stack};

use crate::{connection, failure};

#[test]
fn closures_read_and_write_in_place_for_remote_and_local_peers() {
    isolated(|| {
        let net = Network::tap().start();
        let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
        for host in [&net.client, &net.server] {
            let theirs = host.connect((SERVER_V4, 7000));
            let ours = listener.accept().unwrap().0;
            let peer = thread::spawn(move || {
                expect_pattern(&theirs, 1, 3 << 20);
                send_pattern(&theirs, 2, 3 << 20);
            });
            let (mut written, mut left) = (Pattern::new(1), 3 << 20);
            while left > 0 {
                let fill = |room: &mut [u8]| {
                    let len = room.len().min(left);
                    written.fill(&mut room[..len]);
                    (len, len)
                };
                left -= ours.write_with(fill).unwrap();
            }
            let mut read = Pattern::new(2);
            let mut check_some = |data: &[u8]| {
                let len = data.len().min(5000);
                read.check(&data[..len]);
                (len, len)
            };
            while ours.read_with(&mut check_some).unwrap() > 0 {}
            assert_eq!(read.position(), 3 << 20);
            peer.join().unwrap();
        }
    });
}

#[test]
fn a_socket_call_from_a_closure_fails_instead_of_hanging() {
    isolated(|| {
        let net = Network::tap().start();
        let ((mut ours, mut theirs), (other, _peer)) = (connection(&net), connection(&net));
        theirs.write_all(b"abc").unwrap();
        let nested = ours.read_with(|data| (1, (&other).write(data))).unwrap();
        assert_eq!(failure(nested), ErrorKind::Deadlock);
        let changing = || ours.read_with(|_| (1, other.set_nodelay(true)));
        assert!(std::panic::catch_unwind(changing).is_err());
        assert_eq!(ours.read(&mut [0; 10]).unwrap(), 2);
    });
}

#[test]
fn keepalive_finds_a_peer_that_has_gone() {
    isolated(|| {
        let net = Network::tap().start();
        let (mut ours, _theirs) = connection(&net);
        let brief = Duration::from_millis(100);
        let mut keepalive = Keepalive {
            idle: brief,
            interval: brief,
            probes: 0,
        };
        assert_eq!(
            failure(ours.set_keepalive(Some(keepalive))),
            ErrorKind::InvalidInput
        );
        keepalive.probes = 3;
        net.set_cable(false);
        ours.set_keepalive(Some(keepalive)).unwrap();
        assert_eq!(ours.keepalive().unwrap(), Some(keepalive));
        assert_eq!(failure(ours.read(&mut [0])), ErrorKind::TimedOut);
    });
}

#[test]
fn a_lingering_drop_waits_for_the_peer_or_for_its_time() {
    isolated(|| {
        let net = Network::tap().start();
        for (linger, peer_reads) in [(10 * PATIENCE, true), (Duration::from_millis(50), false)] {
            let (mut ours, mut theirs) = connection(&net);
            ours.set_linger(Some(linger)).unwrap();
            ours.set_write_timeout(Some(Duration::from_millis(50)))
                .unwrap();
            let sent: usize = std::iter::from_fn(|| ours.write(&[0; 1 << 16]).ok()).sum();
            let dropper = thread::spawn(move || drop(ours));
            if peer_reads {
                thread::sleep(Duration::from_millis(100));
                assert!(!dropper.is_finished());
            } else {
                eventually("the drop", || dropper.is_finished());
            }
            assert_eq!(theirs.read_to_end(&mut Vec::new()).unwrap(), sent);
            dropper.join().unwrap();
        }
    });
}

#[test]
fn a_small_backlog_delays_a_burst_and_refuses_nobody() {
    isolated(|| {
        let net = Network::tap().start();
        let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
        listener.set_backlog(16).unwrap();
        let clients: Vec<_> = (0..200)
            .map(|_| {
                net.client.thread(|| {
                    let mut stream = std::net::TcpStream::connect((SERVER_V4, 7000)).unwrap();
                    stream.write_all(b"?").unwrap();
                    stream.read_exact(&mut [0]).unwrap();
                })
            })
            .collect();
        for stream in listener.incoming().take(200) {
            let mut stream = stream.unwrap();
            stream.read_exact(&mut [0]).unwrap();
            stream.write_all(b"!").unwrap();
            thread::sleep(Duration::from_micros(200));
        }
        clients
            .into_iter()
            .for_each(|client| client.join().unwrap());
    });
}

#[test]
fn source_ports_are_distinct_scattered_and_reserved_in_the_kernel() {
    isolated(|| {
        let net = Network::tap().start();
        let _far = net.client.run(|| {
            let listener = std::net::TcpListener::bind((CLIENT_V4, 7000)).unwrap();
            socket2::SockRef::from(&listener).listen(1000).unwrap();
            listener
        });
        let streams: Vec<_> = (0..300)
            .map(|_| TcpStream::connect((CLIENT_V4, 7000)).unwrap())
            .collect();
        let ports: Vec<_> = streams
            .iter()
            .map(|stream| stream.local_addr().unwrap().port())
            .collect();
        assert_eq!(ports.iter().collect::<HashSet<_>>().len(), ports.len());
        let near = ports
            .windows(2)
            .filter(|pair| pair[0].abs_diff(pair[1]) < 16);
        assert!(near.count() < 30);
        for port in ports {
            let taken = std::net::TcpListener::bind((SERVER_V4, port));
            assert_eq!(failure(taken), ErrorKind::AddrInUse);
        }
    });
}

#[test]
fn a_silent_neighbour_holds_up_no_other() {
    isolated(|| {
        let net = Network::tap().start();
        let socket = crate::our_udp("0.0.0.0:0");
        for host in 10..250 {
            (0..10).for_each(|_| {
                drop(socket.send_to(&[0; 1400], (std::net::Ipv4Addr::new(192, 0, 2, host), 9)))
            });
        }
        let theirs = crate::kernel_udp(&net.client, "192.0.2.2:7000");
        socket.send_to(b"first time", "192.0.2.2:7000").unwrap();
        assert_eq!(crate::next_datagram!(theirs).0, b"first time");
    });
}

#[test]
fn a_dropped_stack_delivers_what_was_written_and_gives_everything_back() {
    isolated(|| {
        let net = Network::tap().start();
        let far = net
            .client
            .run(|| std::net::TcpListener::bind((CLIENT_V4, 7000)))
            .unwrap();
        let count = |folder| std::fs::read_dir(folder).unwrap().count();
        let before = count("/proc/self/fd");
        let reader = thread::spawn(move || expect_pattern(far.accept().unwrap().0, 1, 2 << 20));
        let stack = Stack::builder().busy_poll(true).build().unwrap();
        let _ = (
            stack.tcp_listen("[::]:7000").unwrap(),
            stack.udp_bind("[::]:7000").unwrap(),
        );
        send_pattern(stack.tcp_connect((CLIENT_V4, 7000)).unwrap(), 1, 2 << 20);
        drop(stack);
        reader.join().unwrap();
        assert_eq!(count("/proc/self/fd"), before - 1);
    });
}

#[test]
#[ignore = "needs root"]
fn a_low_port_needs_a_grant() {
    isolated(|| {
        std::fs::write(
            "/run/grant.toml",
            "[[grant]]\nuser = 1234\nports = 'tcp:80'",
        )
        .unwrap();
        let net = Network::tap()
            .args("--config /run/grant.toml --allow-group 1234")
            .start();
        let _service = net.server.as_user(1234, 1234).spawn(|| {
            assert_eq!(
                failure(TcpListener::bind("0.0.0.0:81")),
                ErrorKind::PermissionDenied
            );
            services::echo(crate::address("0.0.0.0:80"));
        });
        for host in [&net.client, &net.server] {
            check_echo(&host.connect((SERVER_V4, 80)), 1, 1000);
        }
    });
}
