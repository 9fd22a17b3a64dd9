//! Children, signals and the end of a process.

#![expect(unsafe_code, reason = "std has no fork, exit handlers or signal masks")]

use std::io::{ErrorKind, Read, Write};
use std::sync::{Arc, Barrier, OnceLock};
use std::{fs, io, panic, process, thread};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use usnet_hw_tests::*;
use usnet_sockets::Stack;
use usnet_sockets::userspace::{TcpListener, TcpStream, UdpSocket};

use crate::{connection, failure, kernel_udp, next_datagram, our_udp};

#[test]
fn a_program_that_is_started_inherits_no_descriptor() {
    isolated(|| {
        let net = Network::tap().start();
        let inherited = || {
            net.server.spawn(|| {
                loop {
                    ready();
                    hear::<()>();
                }
            })
        };
        let before = inherited();
        let echo = net.client.kernel_echo((CLIENT_V4, 0));
        let (accepted, outgoing) = (connection(&net), TcpStream::connect(echo).unwrap());
        let listener = TcpListener::bind("[::]:7000").unwrap();
        let _local = (TcpStream::connect("127.0.0.1:7000"), listener.accept());
        let _others = (accepted, our_udp("[::]:7000"));
        let after = inherited();
        eventually("the same descriptors", || {
            after.open_descriptors() == before.open_descriptors()
        });
        assert_eq!(after.mappings(), before.mappings());
        check_echo(&outgoing, 1, 1000);
    });
}

#[test]
fn a_forked_child_gets_a_stack_of_its_own_and_cannot_harm_its_parents() {
    isolated(|| {
        let net = Network::tap().start();
        let echo = net.client.kernel_echo((CLIENT_V4, 0));
        let explicit = Stack::builder().build().unwrap();
        let stream = TcpStream::connect(echo).unwrap();
        let listener = explicit.tcp_listen("0.0.0.0:7000").unwrap();
        let socket = our_udp("0.0.0.0:7000");
        // SAFETY: the C library keeps its allocator usable in the child, which never returns.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            let passed = panic::catch_unwind(panic::AssertUnwindSafe(move || {
                assert_eq!(failure((&stream).write(b"x")), ErrorKind::Unsupported);
                assert_eq!(failure(listener.accept()), ErrorKind::Unsupported);
                assert_eq!(failure(explicit.udp_bind("[::]:0")), ErrorKind::Unsupported);
                drop((stream, listener, socket, explicit));
                check_echo(&TcpStream::connect(echo).unwrap(), 1, 1000);
            }));
            process::exit(passed.is_err().into());
        };
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));

        check_echo(&stream, 2, 100_000);
        for host in [&net.client, &net.server] {
            let theirs = host.connect((SERVER_V4, 7000));
            assert_eq!(listener.accept().unwrap().1, theirs.local_addr().unwrap());
            let sender = kernel_udp(host, "0.0.0.0:0");
            sender.send_to(b"alive", (SERVER_V4, 7000)).unwrap();
            assert_eq!(next_datagram!(socket).0, b"alive");
        }
    });
}

#[test]
fn a_child_that_is_forked_in_the_middle_of_other_threads_calls_does_not_hang() {
    isolated(|| {
        let net = Network::tap().start();
        let echo = net.client.kernel_echo((CLIENT_V4, 0));
        let stack = Stack::global().unwrap();
        let (stream, listener) = (
            TcpStream::connect(echo).unwrap(),
            TcpListener::bind("[::]:0").unwrap(),
        );
        let socket = our_udp("0.0.0.0:0");
        let (busy, connecting) = (stream.try_clone().unwrap(), socket.try_clone().unwrap());
        let barrier = Arc::new(Barrier::new(2));
        let holder = barrier.clone();
        // One thread holds the stack's lock, and another soon waits for it under a socket's own.
        let writer =
            thread::spawn(move || busy.write_with(|_| (0, [holder.wait(), holder.wait()])));
        barrier.wait();
        let start = Arc::new(Barrier::new(2));
        let started = start.clone();
        let connector = thread::spawn(move || {
            started.wait();
            connecting.connect(echo)
        });
        start.wait();

        // SAFETY: the C library keeps its allocator usable in the child, which never returns.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            let passed = panic::catch_unwind(panic::AssertUnwindSafe(move || {
                let failures = [
                    failure((&stream).read(&mut [0])),
                    failure(stream.peer_addr()),
                    failure(stream.nodelay()),
                    failure(stream.set_ttl(1)),
                    failure(stream.take_error()),
                    failure(stream.send_buffer_size()),
                    failure(listener.set_backlog(1)),
                    failure(listener.set_ttl(1)),
                    failure(socket.local_addr()),
                    failure(socket.set_broadcast(true)),
                    failure(socket.set_multicast_ttl_v4(2)),
                    failure(socket.take_error()),
                    failure(socket.send_to(b"x", echo)),
                    failure(socket.recv_batch(|_| ())),
                    failure(stack.tcp_connect(echo)),
                ];
                assert_eq!(failures, failures.map(|_| ErrorKind::Unsupported));
                eprintln!(
                    "{stream:?} {listener:?} {socket:?} {stack:?} {:?}",
                    stack.counters()
                );
                drop((stream, listener, socket, stack));
                check_echo(&TcpStream::connect(echo).unwrap(), 1, 1000);
            }));
            process::exit(passed.is_err().into());
        };
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        barrier.wait();
        writer.join().unwrap().unwrap();
        connector.join().unwrap().unwrap();
        check_echo(&stream, 2, 1000);
    });
}

#[test]
fn the_background_thread_takes_no_signal() {
    isolated(|| {
        let blocked = |status: &str| {
            let (_, rest) = status.split_once("SigBlk:\t").unwrap();
            u64::from_str_radix(&rest[..16], 16).unwrap() >> (libc::SIGTERM - 1) & 1 == 1
        };
        let _socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let background = fs::read_dir("/proc/self/task").unwrap().find_map(|task| {
            let status = fs::read_to_string(task.ok()?.path().join("status")).ok()?;
            status.starts_with("Name:\tusnet\n").then_some(status)
        });
        assert!(blocked(&background.unwrap()));
        assert!(!blocked(
            &fs::read_to_string("/proc/thread-self/status").unwrap()
        ));
    });
}

#[test]
fn exit_delivers_what_was_written_while_other_threads_still_wait() {
    isolated(|| {
        let net = Network::tap().start();
        let service = net.server.spawn(|| {
            let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
            ready();
            let [idle, busy] = [(); 2].map(|()| listener.accept().unwrap().0);
            thread::spawn(move || panic!("{:?}", (&idle).read(&mut [0])));
            thread::spawn(move || panic!("{:?}", listener.accept()));
            send_pattern(&busy, 1, 3 << 20);
            process::exit(0);
        });
        let [mut idle, mut busy] = [(); 2].map(|()| net.client.connect((SERVER_V4, 7000)));
        expect_pattern(&busy, 1, 3 << 20);
        assert_eq!(busy.read(&mut [0]).unwrap(), 0);
        assert_eq!(idle.read(&mut [0]).unwrap(), 0);
        service.finish();
    });
}

#[test]
fn exit_waits_for_a_peer_that_keeps_reading() {
    const PIECE: usize = 20_000;
    isolated(|| {
        let net = Network::tap().start();
        net.client.sysctl("net.ipv4.tcp_rmem", "4096 8192 8192");
        let service = net.server.spawn(|| {
            let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
            ready();
            listener
                .accept()
                .unwrap()
                .0
                .write_all(&[7; 3 * PIECE])
                .unwrap();
            process::exit(0);
        });
        let mut stream = net.client.connect((SERVER_V4, 7000));
        for pause in [0, 6, 6] {
            thread::sleep(std::time::Duration::from_secs(pause));
            stream.read_exact(&mut [0; PIECE]).unwrap();
        }
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        service.finish();
    });
}

#[test]
fn an_exit_handler_can_still_use_a_socket() {
    static STREAM: OnceLock<TcpStream> = OnceLock::new();
    extern "C" fn say_goodbye() {
        if let Some(mut stream) = STREAM.get() {
            stream.write_all(b"goodbye").unwrap();
        }
    }
    isolated(|| {
        let net = Network::tap().start();
        let service = net.server.spawn(|| {
            // Handlers run in reverse, so this one follows any that the first socket could add.
            // SAFETY: the function takes no arguments, lives as long as the program and does not unwind.
            unsafe { libc::atexit(say_goodbye) };
            let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
            ready();
            STREAM.set(listener.accept().unwrap().0).unwrap();
        });
        let stream = net.client.connect((SERVER_V4, 7000));
        assert_eq!(io::read_to_string(stream).unwrap(), "goodbye");
        service.finish();
    });
}

#[test]
fn closing_needs_no_new_memory() {
    const CONNECTIONS: usize = 200;
    isolated(|| {
        let net = Network::tap().start();
        let service = net.server.spawn(|| {
            let limit = |bytes| {
                let (current, maximum) = (Some(bytes), None);
                setrlimit(Resource::Data, Rlimit { current, maximum }).unwrap();
            };
            limit(512 << 20);
            let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
            ready();
            let streams: Vec<_> = listener
                .incoming()
                .take(CONNECTIONS)
                .map(Result::unwrap)
                .collect();
            tell(&());
            hear::<()>();
            streams
                .iter()
                .for_each(|stream| send_pattern(stream, 1, 10_000));
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let used = status
                .split_once("VmData:")
                .unwrap()
                .1
                .split_whitespace()
                .next();
            // What is left is for the allocator's own small needs: 5 KiB a connection.
            limit((used.unwrap().parse::<u64>().unwrap() + 1024) << 10);
            drop((streams, listener));
            tell(&());
        });
        let streams = [(); CONNECTIONS].map(|()| net.client.connect((SERVER_V4, 7000)));
        service.hear::<()>();
        // Nothing can leave, so every connection closes with its data unsent.
        net.daemon().pause();
        service.tell(&());
        service.hear::<()>();
        net.daemon().resume();
        for mut stream in streams {
            expect_pattern(&stream, 1, 10_000);
            assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        }
        service.finish();
    });
}
