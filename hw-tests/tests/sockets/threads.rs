//! Many threads, blocked on one socket or on many.

use std::io::{Read, Write};
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{fs, thread};

use usnet_hw_tests::*;
use usnet_sockets::Stack;

use crate::kernel_udp;

/// Runs `test` on a stack with a background thread, and on one without.
fn on_both_kinds(test: impl Fn(&Network, &Stack)) {
    isolated(|| {
        let net = Network::tap().start();
        for background in [true, false] {
            let builder = Stack::builder().background_thread(background);
            test(&net, &builder.build().unwrap());
        }
    });
}

/// One field of the status of each thread named `acceptor`.
fn of_acceptors(field: &str) -> impl Iterator<Item = String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    tasks.filter_map(move |task| {
        let status = fs::read_to_string(task.ok()?.path().join("status")).ok()?;
        let mut lines = status.strip_prefix("Name:\tacceptor")?.lines();
        lines.find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
    })
}

fn acceptors_sleeps() -> usize {
    let counts = of_acceptors("voluntary_ctxt_switches:");
    counts.map(|count| count.parse::<usize>().unwrap()).sum()
}

fn is_an_acceptor_running() -> bool {
    of_acceptors("State:").any(|state| state.starts_with('R'))
}

/// Each thread takes one and leaves, so a wake-up that is not passed on leaves some waiting.
#[test]
fn a_burst_reaches_every_thread_that_waits_on_one_socket() {
    on_both_kinds(|net, stack| {
        let listener = stack.tcp_listen("0.0.0.0:7000").unwrap();
        let socket = stack.udp_bind("0.0.0.0:7000").unwrap();
        for host in [&net.client, &net.server] {
            let sender = kernel_udp(host, "0.0.0.0:0");
            thread::scope(|scope| {
                for _ in 0..16 {
                    scope.spawn(|| listener.accept().unwrap().0.write_all(b"!").unwrap());
                    scope.spawn(|| socket.recv(&mut [0]).unwrap());
                    scope.spawn(|| socket.peek(&mut [0]).unwrap());
                }
                thread::sleep(Duration::from_millis(50));
                net.daemon().pause();
                let clients = [(); 16]
                    .map(|()| scope.spawn(|| host.connect((SERVER_V4, 7000)).read_exact(&mut [0])));
                (0..17).for_each(|_| drop(sender.send_to(b"?", (SERVER_V4, 7000))));
                thread::sleep(Duration::from_millis(20));
                net.daemon().resume();
                (clients.into_iter()).for_each(|client| client.join().unwrap().unwrap());
            });
            socket.recv(&mut [0]).unwrap();
        }
    });
}

#[test]
fn a_connection_wakes_one_acceptor_and_not_the_whole_pool() {
    const POOL: usize = 32;
    const CLIENTS: usize = 50;
    isolated(|| {
        let net = Network::tap().start();
        let listener = Stack::global().unwrap().tcp_listen("0.0.0.0:7000").unwrap();
        for _ in 0..POOL {
            let listener = listener.try_clone().unwrap();
            let acceptor = thread::Builder::new().name("acceptor".into());
            (acceptor.spawn(move || listener.incoming().for_each(drop))).unwrap();
        }
        for _ in 0..CLIENTS {
            let mut stream = net.client.connect((SERVER_V4, 7000));
            assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        }
        let sleeps = acceptors_sleeps();
        assert!((1..POOL * CLIENTS / 2).contains(&sleeps), "{sleeps}");
    });
}

#[test]
fn an_idle_acceptor_stays_out_of_a_busy_connections_way() {
    isolated(|| {
        let net = Network::tap().start();
        let stack = Stack::builder().busy_poll(true).build().unwrap();
        let listener = stack.tcp_listen("0.0.0.0:7000").unwrap();
        let accept = move || {
            for stream in listener.incoming().flatten() {
                let echo = thread::Builder::new().name("echo".into());
                (echo.spawn(move || std::io::copy(&mut &stream, &mut &stream))).unwrap();
            }
        };
        (thread::Builder::new().name("acceptor".into()).spawn(accept)).unwrap();
        let busy = net.client.connect((SERVER_V4, 7000));
        eventually("the acceptor to sleep through twenty requests", || {
            let before = (acceptors_sleeps(), is_an_acceptor_running());
            (0..20).for_each(|_| check_echo(&busy, 1, 10));
            before == (acceptors_sleeps(), false) && !is_an_acceptor_running()
        });
        check_echo(&net.client.connect((SERVER_V4, 7000)), 2, 10);
    });
}

#[test]
fn a_reader_and_a_writer_on_each_of_many_connections_all_finish() {
    on_both_kinds(|net, stack| {
        let echo = net.client.kernel_echo((CLIENT_V4, 0));
        let all_open = Barrier::new(48);
        thread::scope(|scope| {
            for seed in 0..48 {
                let all_open = &all_open;
                scope.spawn(move || {
                    let stream = stack.tcp_connect(echo).unwrap();
                    all_open.wait();
                    (0..20).for_each(|_| check_echo(&stream, seed, 64));
                    check_echo(&stream, seed, 200_000);
                });
            }
        });
    });
}

#[test]
fn readers_of_one_stream_share_its_bytes_and_all_see_its_end() {
    on_both_kinds(|net, stack| {
        let listener = stack.tcp_listen("0.0.0.0:7000").unwrap();
        let send = || {
            send_pattern(
                std::net::TcpStream::connect((SERVER_V4, 7000)).unwrap(),
                1,
                2 << 20,
            )
        };
        let writer = net.client.thread(send);
        let ours = listener.accept().unwrap().0;
        thread::scope(|scope| {
            let count = || std::io::copy(&mut &ours, &mut std::io::sink()).unwrap();
            let readers = [(); 8].map(|()| scope.spawn(count));
            writer.join().unwrap();
            let counts = readers.map(|reader| reader.join().unwrap());
            assert_eq!(counts.iter().sum::<u64>(), 2 << 20);
        });
    });
}

#[test]
fn a_blocking_call_leaves_the_threads_unpark_token_alone() {
    on_both_kinds(|net, stack| {
        let [leading, following] =
            [7000, 7001].map(|port| stack.udp_bind((SERVER_V4, port)).unwrap());
        following
            .set_read_timeout(Some(Duration::from_millis(20)))
            .unwrap();
        let sender = kernel_udp(&net.client, "0.0.0.0:0");
        let parked = thread::scope(|scope| {
            scope.spawn(|| leading.recv(&mut [0]).unwrap());
            thread::sleep(Duration::from_millis(50));
            thread::current().unpark();
            following.recv(&mut [0]).unwrap_err();
            let start = Instant::now();
            thread::park_timeout(PATIENCE);
            sender.send_to(b"x", (SERVER_V4, 7000)).unwrap();
            start.elapsed()
        });
        assert!(parked < PATIENCE);
    });
}
