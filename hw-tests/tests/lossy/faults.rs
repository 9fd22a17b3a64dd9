//! Loss, delay, reordering, duplication, full rings and stalled readers.

use std::io::{ErrorKind, Write};
use std::thread;
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::Stack;

use crate::{accept, connect, exchange, patient};

/// Whichever end connects, and in either family, every byte arrives both ways.
fn survive(network: &Network, faults: Faults, len: u64) {
    let path = Path::behind(&network.client, faults);
    exchange(&connect(&path, FAR_V4), len);
    exchange(&accept(&path, SERVER_V6), len);
    let lost = path.tally().lost;
    assert_eq!(lost.map(|count| count > 0), [faults.loss > 0.0; 2]);
}

#[test]
fn loss_on_a_short_path() {
    isolated(|| {
        let faults = Faults {
            loss: 0.02,
            ..Faults::default()
        };
        survive(&Network::tap().start(), faults, 4 << 20);
    });
}

#[test]
fn loss_on_a_long_path() {
    isolated(|| {
        let faults = Faults {
            loss: 0.01,
            delay: Duration::from_millis(10),
            ..Faults::default()
        };
        survive(&Network::start(), faults, 1 << 20);
    });
}

#[test]
fn reordering_and_duplication() {
    isolated(|| {
        let faults = Faults {
            reordering: 0.2,
            duplication: 0.05,
            delay: Duration::from_millis(2),
            ..Faults::default()
        };
        survive(&Network::tap().start(), faults, 1 << 20);
    });
}

#[test]
fn all_faults_at_once() {
    isolated(|| {
        let faults = Faults {
            loss: 0.03,
            reordering: 0.1,
            duplication: 0.05,
            delay: Duration::from_millis(1),
            ..Faults::default()
        };
        survive(&Network::start(), faults, 512 << 10);
    });
}

#[test]
fn loss_with_a_peer_that_has_no_sack_or_window_scaling() {
    isolated(|| {
        let network = Network::tap().start();
        let faults = Faults {
            loss: 0.01,
            ..Faults::default()
        };
        let path = Path::behind(&network.client, faults);
        path.far.sysctl("net.ipv4.tcp_sack", "0");
        path.far.sysctl("net.ipv4.tcp_window_scaling", "0");
        exchange(&accept(&path, SERVER_V4), 1 << 20);
        assert!(path.tally().lost.iter().all(|&count| count > 0));
    });
}

#[test]
fn short_connections_survive_the_loss_of_handshakes_and_fins() {
    isolated(|| {
        let network = Network::tap().start();
        let faults = Faults {
            loss: 0.04,
            duplication: 0.05,
            ..Faults::default()
        };
        let path = Path::behind(&network.client, faults);
        thread::scope(|scope| {
            for _ in 0..30 {
                scope.spawn(|| exchange(&connect(&path, FAR_V6), 2000));
                scope.spawn(|| exchange(&accept(&path, SERVER_V4), 2000));
            }
        });
        assert!(path.tally().lost.iter().all(|&count| count > 0));
    });
}

#[test]
fn a_full_ring_holds_senders_back() {
    const FIRST_FLIGHT: u64 = 10 * 1460;
    isolated(|| {
        let network = Network::tap().start();
        // Each segment takes a page, so the first flights need more pages than there are.
        let stack = Stack::builder().offloads(false).build().unwrap();
        let listener = stack.tcp_listen((SERVER_V4, 8080)).unwrap();
        let count = usnet_channel::DEFAULT_PAGES / 10 + 1;
        let open = |_| {
            let theirs = network.client.connect((SERVER_V4, 8080));
            patient(listener.accept().unwrap().0, theirs)
        };
        let all: Vec<_> = (0..count).map(open).collect();

        network.daemon().signal(Signal::STOP);
        for (seed, (ours, _)) in (0..).zip(&all) {
            send_pattern(ours, seed, FIRST_FLIGHT);
        }
        network.daemon().signal(Signal::CONT);
        for (seed, (_, theirs)) in (0..).zip(&all) {
            expect_pattern(theirs, seed, FIRST_FLIGHT);
        }
    });
}

#[test]
fn stalled_readers_get_everything_once_they_read() {
    isolated(|| {
        let network = Network::tap().start();
        let faults = Faults {
            loss: 0.02,
            ..Faults::default()
        };
        let path = Path::behind(&network.client, faults);
        let (ours, theirs) = connect(&path, FAR_V4);
        let stall = Some(Duration::from_millis(700));
        ours.set_write_timeout(stall).unwrap();
        theirs.set_write_timeout(stall).unwrap();
        let lengths = [fill(&ours), fill(&theirs)];
        expect_pattern(&theirs, 1, lengths[0]);
        expect_pattern(&ours, 1, lengths[1]);
    });
}

/// Writes until the writes time out, and returns how much was taken.
fn fill(mut stream: impl Write) -> u64 {
    let (mut pattern, mut block, mut total) = (Pattern::new(1), vec![0; 1 << 16], 0);
    loop {
        pattern.fill(&mut block);
        let mut rest = &block[..];
        while !rest.is_empty() {
            match stream.write(rest) {
                Ok(len) => (rest, total) = (&rest[len..], total + len as u64),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return total,
                Err(error) => panic!("{error}"),
            }
        }
        assert!(total < 64 << 20, "nothing holds the writer back");
    }
}
