//! One port served by several stacks, and threads kept on their CPUs.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::mpsc;
use std::{fs, thread};

use rustix::thread::{CpuSet, sched_getaffinity};
use usnet_hw_tests::*;
use usnet_sockets::userspace::TcpListener;
use usnet_sockets::{Datagram, Stack};

use crate::{failure, kernel_udp, next_datagram};

#[test]
fn four_shards_on_four_workers_share_a_port_also_after_a_restart() {
    isolated(|| {
        let mut net = Network::model().args("--workers 4").start();
        let ((accepted, tcp_shards), (received, udp_shards)) = (mpsc::channel(), mpsc::channel());
        let stacks = Stack::builder().build_shards(4).unwrap();
        for (shard, stack) in stacks.iter().enumerate() {
            let (listener, accepted) = (stack.tcp_listen("[::]:7000").unwrap(), accepted.clone());
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    accepted.send(shard).unwrap();
                    thread::spawn(move || io::copy(&mut &stream, &mut &stream));
                }
            });
            let (socket, received) = (stack.udp_bind("[::]:7000").unwrap(), received.clone());
            thread::spawn(move || {
                let serve = |datagram: Datagram<'_>| {
                    received.send(shard).unwrap();
                    datagram.reply();
                };
                while socket.recv_batch(|batch| batch.for_each(serve)).is_ok() {}
            });
        }
        let streams = [(); 64].map(|()| net.client.connect((SERVER_V4, 7000)));
        for (seed, stream) in (0..).zip(&streams) {
            check_echo(stream, seed, 20_000);
            let socket = kernel_udp(&net.client, "[::]:0");
            socket.send_to(b"which?", (SERVER_V6, 7000)).unwrap();
            assert_eq!(next_datagram!(socket).0, b"which?");
        }
        for shards in [&tcp_shards, &udp_shards] {
            assert_eq!(shards.try_iter().collect::<HashSet<_>>().len(), 4);
        }
        check_echo(&net.server.connect((SERVER_V4, 7000)), 1, 1000);

        net.kill_daemon();
        net.start_daemon();
        (streams.iter()).for_each(|stream| check_echo(stream, 1, 100));
    });
}

#[test]
fn copies_of_one_program_share_a_port_by_their_environment() {
    isolated(|| {
        let net = Network::tap().start();
        let _copies = ["0/2", "1/2"].map(|shard| {
            net.server.with_env("USNET_SHARD", shard).spawn(|| {
                let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
                ready();
                let name = std::env::var("USNET_SHARD").unwrap();
                for mut stream in listener.incoming().flatten() {
                    io::Write::write_all(&mut stream, name.as_bytes()).unwrap();
                }
            })
        });
        let ask = |_| io::read_to_string(net.client.connect((SERVER_V4, 7000))).unwrap();
        assert_eq!((0..40).map(ask).collect::<HashSet<_>>().len(), 2);
        let whole = TcpListener::bind("0.0.0.0:7000");
        assert_eq!(failure(whole), ErrorKind::AddrInUse);
    });
}

#[test]
fn each_shard_keeps_to_its_cpu() {
    isolated(|| {
        let _net = Network::tap().start();
        let cpus_of = |set: CpuSet| (0..CpuSet::MAX_CPU).filter(move |&cpu| set.is_set(cpu));
        let own = || Vec::from_iter(cpus_of(sched_getaffinity(None).unwrap()));
        let cpus = [own()[0], own().pop().unwrap()];
        let stacks = Stack::builder().cpus(cpus).build_shards(2).unwrap();
        let statuses = fs::read_dir("/proc/self/task").unwrap();
        let statuses: Vec<_> = statuses
            .filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok())
            .filter(|status| status.starts_with("Name:\tusnet\n"))
            .collect();
        for (stack, cpu) in stacks.iter().zip(cpus) {
            let line = format!("Cpus_allowed_list:\t{cpu}\n");
            assert!(statuses.iter().any(|status| status.contains(&line)));
            stack.pin_thread().unwrap();
            assert_eq!(own(), [cpu]);
        }
        let refusal = Stack::builder().cpus([1 << 20]).build().unwrap_err();
        assert!(refusal.to_string().contains("1048576"), "{refusal}");
    });
}
