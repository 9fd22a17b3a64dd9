//! When a service dies, the daemon resets its peers.

use std::io::{ErrorKind, Read, Write};
use std::net::{self, IpAddr, SocketAddr};
use std::thread;

use usnet_hw_tests::*;

/// With `--closed drop` and peers that send nothing, only the daemon's resets can end them.
fn silent_network(workers: usize) -> Network {
    Network::tap()
        .args(&format!("--closed drop --workers {workers}"))
        .start()
}

#[track_caller]
fn assert_reset(mut stream: &net::TcpStream) {
    let ending = std::io::copy(&mut stream, &mut std::io::sink());
    assert_eq!(
        ending.map_err(|error| error.kind()),
        Err(ErrorKind::ConnectionReset)
    );
}

fn echo_on_both_families(net: &Network) -> Process {
    net.server
        .spawn_with("[::]:7".parse().unwrap(), services::echo)
}

#[test]
fn idle_peers_are_reset_whatever_the_signal() {
    isolated(|| {
        let net = silent_network(4);
        let bystander = net.echo_service(8);
        let unharmed = net.client.connect((SERVER_V4, 8));
        for signal in [Signal::KILL, Signal::TERM] {
            let service = echo_on_both_families(&net);
            let addresses = [IpAddr::from(SERVER_V4), SERVER_V6.into()].repeat(50);
            let streams = Vec::from_iter(addresses.iter().map(|&ip| net.client.connect((ip, 7))));
            streams.iter().for_each(exchange_a_byte);
            service.signal(signal);
            streams.iter().for_each(assert_reset);
            service.wait();
        }
        check_echo(&unharmed, 1, 1000);
        drop(bystander);
    });
}

fn exchange_a_byte(mut stream: &net::TcpStream) {
    stream.write_all(b"x").unwrap();
    stream.read_exact(&mut [0]).unwrap();
}

#[test]
fn peers_that_only_read_a_busy_service_are_reset() {
    fn pour() {
        let listener = usnet_sockets::TcpListener::bind("0.0.0.0:19").unwrap();
        ready();
        for stream in listener.incoming() {
            let stream = stream.unwrap();
            thread::spawn(move || std::io::copy(&mut std::io::repeat(7), &mut &stream));
        }
    }
    isolated(|| {
        let net = silent_network(1);
        for _ in 0..3 {
            let service = net.server.spawn(pour);
            // The first is not read for now, so that its window closes.
            let streams = [(); 5].map(|()| net.client.connect((SERVER_V4, 19)));
            thread::scope(|scope| {
                for mut stream in &streams[1..] {
                    stream.read_exact(&mut vec![0; 300_000]).unwrap();
                    scope.spawn(move || assert_reset(stream));
                }
                service.kill();
            });
            assert_reset(&streams[0]);
        }
    });
}

#[test]
fn servers_that_a_service_had_connected_to_are_reset_also_after_the_daemon_has_restarted() {
    fn connect_and_echo(server: SocketAddr) {
        let stream = usnet_sockets::TcpStream::connect(server).unwrap();
        ready();
        std::io::copy(&mut &stream, &mut &stream).unwrap();
    }
    isolated(|| {
        let mut net = silent_network(1);
        let listener = net
            .client
            .run(|| net::TcpListener::bind("0.0.0.0:9"))
            .unwrap();
        let service = net
            .server
            .spawn_with((CLIENT_V4, 9).into(), connect_and_echo);
        let (stream, _) = listener.accept().unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        net.kill_daemon();
        net.start_daemon();
        exchange_a_byte(&stream);
        service.kill();
        assert_reset(&stream);
    });
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    #[expect(unsafe_code, reason = "std has no fork")]
    fn fork_and_echo() {
        let listener = usnet_sockets::TcpListener::bind("0.0.0.0:7").unwrap();
        // SAFETY: the child only sleeps, until its namespace ends.
        unsafe {
            if libc::fork() == 0 {
                loop {
                    libc::pause();
                }
            }
        }
        ready();
        let (stream, _) = listener.accept().unwrap();
        std::io::copy(&mut &stream, &mut &stream).unwrap();
    }
    isolated(|| {
        let net = silent_network(1);
        let service = net.server.spawn(fork_and_echo);
        let stream = net.client.connect((SERVER_V4, 7));
        exchange_a_byte(&stream);
        service.kill();
        assert_reset(&stream);
    });
}
