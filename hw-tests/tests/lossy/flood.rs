//! More SYNs than a listener has room for.

use std::net::Ipv6Addr;
use std::thread;
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::{Stack, TcpListener};

use crate::{exchange, patient};

/// Beyond the client, which does not forward: answers to it vanish.
const NOBODY: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 1);

#[test]
fn real_clients_connect_during_a_syn_flood() {
    isolated(|| {
        let network = Network::start();
        let listener = TcpListener::bind((SERVER_V6, 8080)).unwrap();
        listener.set_backlog(16).unwrap();
        let (cable, mut ports) = (network.cable(), 1024..);
        let counters = || Stack::global().unwrap().tcp_counters();
        for round in 1..=20 {
            for port in ports.by_ref().take(200) {
                cable.send(&network.frame(&packet::syn((NOBODY, port), (SERVER_V6, 8080))));
            }
            eventually("cookies", || counters().cookies_sent > 0);
            let theirs = network.client.connect((SERVER_V6, 8080));
            exchange(&patient(listener.accept().unwrap().0, theirs), 100_000);
            assert_eq!(counters().cookies_accepted, round);
        }
    });
}

#[test]
fn a_slow_listener_with_a_short_backlog_resets_nobody() {
    isolated(|| {
        let network = Network::start();
        let listener = TcpListener::bind((SERVER_V4, 8080)).unwrap();
        listener.set_backlog(16).unwrap();
        let clients: Vec<_> = (0..200)
            .map(|index| {
                network.client.thread(move || {
                    let stream = std::net::TcpStream::connect((SERVER_V4, 8080)).unwrap();
                    check_echo(&stream, index, 100);
                })
            })
            .collect();
        for stream in listener.incoming().take(clients.len()) {
            let stream = stream.unwrap();
            thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
            thread::sleep(Duration::from_millis(2));
        }
        for client in clients {
            client.join().unwrap();
        }
    });
}
