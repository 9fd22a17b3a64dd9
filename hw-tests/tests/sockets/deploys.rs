//! A new process takes a port over from an old one.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{self, SocketAddr};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{process, thread};

use usnet_channel::control::{Client, Code, Error, Request, Rule};
use usnet_hw_tests::*;
use usnet_sockets::Stack;
use usnet_sockets::userspace::{TcpListener, TcpStream};

use crate::changes::exchange;
use crate::failure;

const PORT: u16 = 7000;
const TCP: u8 = 6;

/// To the daemon, a stack is as good as a process.
fn listen(reuse_port: bool) -> io::Result<TcpListener> {
    let stack = Stack::builder().reuse_port(reuse_port).build()?;
    stack.tcp_listen(("::", PORT))
}

fn connect(net: &Network) -> net::TcpStream {
    let stream = net
        .client
        .run(|| net::TcpStream::connect((SERVER_V4, PORT)))
        .unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn open(net: &Network, listener: &TcpListener) -> (TcpStream, net::TcpStream) {
    let theirs = connect(net);
    (listener.accept().unwrap().0, theirs)
}

fn echo_all(listener: TcpListener) {
    for stream in listener.incoming().flatten() {
        thread::spawn(move || io::copy(&mut &stream, &mut &stream));
    }
}

#[test]
fn a_port_can_be_bound_once_its_listener_has_closed_while_its_connections_finish() {
    isolated(|| {
        let mut net = Network::tap().start();
        let old = listen(false).unwrap();
        let before = open(&net, &old);
        for reuse_port in [false, true] {
            assert_eq!(failure(listen(reuse_port)), ErrorKind::AddrInUse);
        }
        drop(old);
        let refused = net
            .client
            .run(|| net::TcpStream::connect((SERVER_V4, PORT)));
        assert_eq!(failure(refused), ErrorKind::ConnectionRefused);
        net.kill_daemon();
        net.start_daemon();
        exchange(&before.0, &before.1);

        let new = listen(false).unwrap();
        let after = open(&net, &new);
        for restarts in [false, true, false] {
            if restarts {
                net.kill_daemon();
                net.start_daemon();
            }
            for (ours, theirs) in [&before, &after, &open(&net, &new)] {
                exchange(ours, theirs);
            }
        }
    });
}

#[test]
fn a_process_can_listen_again_on_a_port_that_it_is_draining() {
    isolated(|| {
        let net = Network::tap().start();
        let mut connections = Vec::new();
        for _ in 0..3 {
            connections.push(open(&net, &TcpListener::bind(("::", PORT)).unwrap()));
            (connections.iter()).for_each(|(ours, theirs)| exchange(ours, theirs));
        }
    });
}

#[test]
fn listeners_that_reuse_a_port_each_get_some_of_its_clients() {
    isolated(|| {
        let net = Network::tap().start();
        let listeners = [(); 2].map(|()| listen(true).unwrap());
        assert_eq!(failure(listen(false)), ErrorKind::AddrInUse);
        let _clients = [(); 60].map(|()| connect(&net));
        let mut accepted = [Vec::new(), Vec::new()];
        eventually("every connection", || {
            for (listener, streams) in listeners.iter().zip(&mut accepted) {
                listener.set_nonblocking(true).unwrap();
                streams.extend(listener.incoming().map_while(Result::ok));
            }
            accepted[0].len() + accepted[1].len() == 60
        });
        assert!(accepted.iter().all(|streams| !streams.is_empty()));
    });
}

#[test]
fn the_old_listeners_queue_goes_to_the_new_one() {
    isolated(|| {
        let net = Network::tap().start();
        let server = net.server.with_env("USNET_REUSE_PORT", "on");
        for exits in [false, true] {
            let old = server.spawn_with(exits, |exits| {
                let listener = TcpListener::bind(("::", PORT)).unwrap();
                ready();
                hear::<()>();
                if exits {
                    process::exit(0);
                }
                drop(listener);
            });
            let queued = [(); 20].map(|()| connect(&net));
            queued
                .iter()
                .step_by(2)
                .for_each(|it| send_pattern(it, 1, 3000));
            let _new = server.spawn(|| {
                let listener = TcpListener::bind(("::", PORT)).unwrap();
                ready();
                echo_all(listener);
            });
            old.tell(&());
            old.finish();
            queued
                .iter()
                .step_by(2)
                .for_each(|it| expect_pattern(it, 1, 3000));
            queued.iter().for_each(|it| check_echo(it, 2, 100_000));
        }
    });
}

#[test]
fn a_queue_is_handed_over_although_the_daemon_is_stopped_for_a_while() {
    isolated(|| {
        let net = Network::tap().start();
        let old = listen(true).unwrap();
        let queued = [(); 5].map(|()| connect(&net));
        let new = listen(true).unwrap();
        thread::spawn(move || echo_all(new));
        net.daemon().pause();
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_secs(3));
                net.daemon().resume();
            });
            drop(old);
        });
        queued.iter().for_each(|it| check_echo(it, 1, 1000));
    });
}

#[test]
fn two_old_listeners_that_close_together_lose_neither_queue() {
    isolated(|| {
        let net = Network::tap().start();
        // It attaches first, so that the daemon offers each old listener's queue to the other.
        let successor = Stack::builder().reuse_port(true).build().unwrap();
        let old = [(); 2].map(|()| listen(true).unwrap());
        let queued = [(); 40].map(|()| connect(&net));
        let new = successor.tcp_listen(("::", PORT)).unwrap();
        thread::spawn(move || echo_all(new));
        let together = &std::sync::Barrier::new(2);
        thread::scope(|scope| {
            for listener in old {
                scope.spawn(move || {
                    together.wait();
                    drop(listener);
                });
            }
        });
        queued.iter().for_each(|it| check_echo(it, 1, 1000));
    });
}

#[test]
fn a_queue_that_nobody_can_take_is_reset() {
    isolated(|| {
        let net = Network::tap().start();
        let first = listen(true).unwrap();
        let _draining = open(&net, &first);
        drop(first);
        let second = listen(true).unwrap();
        let (_accepted, queued) = (open(&net, &second), connect(&net));
        drop(second);
        assert_eq!(
            failure(io::read_to_string(queued)),
            ErrorKind::ConnectionReset
        );
    });
}

#[test]
fn a_port_that_could_be_shared_but_is_not_resets_unknown_connections() {
    isolated(|| {
        let mut net = Network::tap().start();
        let service = net.echo_service(PORT);
        let stream = connect(&net);
        check_echo(&stream, 1, 10);
        // With the daemon gone too, nobody tells the peer of the service's end.
        service.pause();
        net.kill_daemon();
        service.kill();
        net.start_daemon();
        let _listener = listen(true).unwrap();
        send_pattern(&stream, 1, 10);
        assert_eq!(
            failure(io::read_to_string(stream)),
            ErrorKind::ConnectionReset
        );
    });
}

#[test]
fn draining_gives_no_right_to_a_port_or_to_anothers_descriptors() {
    isolated(|| {
        let _net = Network::tap().start();
        let _kernels = net::TcpListener::bind(("::", PORT)).unwrap();
        let mut client = Client::connect(Path::new(CONTROL_SOCKET)).unwrap();
        let _channel = client.attach(usnet_channel::MIN_PAGES).unwrap();
        let code = |result| match result {
            Err(Error::Refused(refusal)) => refusal.code,
            other => panic!("{other:?}"),
        };
        let mut rule = Rule::port(TCP, None, PORT);
        rule.draining = true;
        assert_eq!(code(client.claim(&[rule], &[])), Code::InUse);
        rule.port = Some(PORT + 1);
        client.claim(&[rule], &[]).unwrap();
        let _successor = TcpListener::bind(("::", PORT + 1)).unwrap();
        let (pipe, _) = io::pipe().unwrap();
        let passed = [std::os::fd::AsFd::as_fd(&pipe)];
        assert_eq!(
            code(client.call(&Request::HandOver { rule }, &passed)),
            Code::Invalid
        );
    });
}

#[test]
#[ignore = "needs root"]
fn a_granted_port_is_deployed_in_the_same_way() {
    isolated(|| {
        let grants =
            "[[grant]]\nuser = 1234\nports = 'tcp:80'\n[[grant]]\nuser = 1235\nports = 'tcp:80'";
        std::fs::write("/run/grant.toml", grants).unwrap();
        let net = Network::tap()
            .args("--config /run/grant.toml --allow-group 1234")
            .start();
        let user = |uid| {
            net.server
                .as_user(uid, 1234)
                .with_env("USNET_REUSE_PORT", "on")
        };
        let old = user(1234).spawn(|| {
            let _listener = TcpListener::bind("[::]:80").unwrap();
            ready();
            hear::<()>();
        });
        let queued = net.client.connect((SERVER_V4, 80));
        let stranger = user(1235).spawn(|| {
            assert_eq!(failure(TcpListener::bind("[::]:80")), ErrorKind::AddrInUse);
            ready();
        });
        stranger.finish();
        let _new = user(1234).spawn(|| services::echo(crate::address("[::]:80")));
        old.tell(&());
        old.finish();
        check_echo(&queued, 1, 1000);
        check_echo(&net.client.connect((SERVER_V4, 80)), 1, 1000);
    });
}

/// Answers one request on each connection. Told to stop, it closes its listener over a full queue.
fn web_server() {
    const ANSWER: &[u8] = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
    let listener = TcpListener::bind(("::", PORT)).unwrap();
    let (is_stopping, served) = (&AtomicBool::new(false), &AtomicUsize::new(0));
    ready();
    thread::scope(|scope| {
        scope.spawn(|| {
            eventually("requests", || served.load(Relaxed) >= 200);
            tell(&());
            hear::<()>();
            is_stopping.store(true, Relaxed);
        });
        while !is_stopping.load(Relaxed) {
            let mut stream = listener.accept().unwrap().0;
            scope.spawn(move || {
                let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
                if lines.any(|line| line.is_empty()) && stream.write_all(ANSWER).is_ok() {
                    served.fetch_add(1, Relaxed);
                }
            });
        }
        thread::sleep(Duration::from_millis(20));
        drop(listener);
    });
}

#[test]
#[ignore = "needs wrk"]
fn deploys_under_wrk_refuse_and_reset_nothing() {
    isolated(|| {
        let net = Network::tap().start();
        let server = net.server.with_env("USNET_REUSE_PORT", "on");
        let mut old = server.spawn(web_server);
        let url = format!("http://{}/", SocketAddr::from((SERVER_V4, PORT)));
        let wrk = (net.client).start(&mut command(&format!(
            "wrk -t1 -c32 -d100s --timeout 100s {url}"
        )));
        old.hear::<()>();
        for _ in 0..5 {
            let new = server.spawn(web_server);
            new.hear::<()>();
            old.tell(&());
            old.finish();
            old = new;
        }
        wrk.signal(Signal::INT);
        wrk.finish();
        let report = wrk.log();
        assert!(
            report.contains("requests in") && !report.contains("Socket errors"),
            "{report}"
        );
    });
}
