//! Ports that nobody has opened, and ports that are open only to some.

use std::time::Instant;

use super::craft::{ACK, RST, transport};
use super::*;

#[test]
fn a_closed_port_refuses_although_the_kernel_listens() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            assert_refused(&net.client, net.server.kernel_echo(family.server(7)));

            let _unlisted = kernel_udp(&net.server, family.server(7));
            let asker = kernel_udp(&net.client, family.client(0));
            asker.connect(family.server(7)).unwrap();
            asker.send(b"anyone?").unwrap();
            let error = asker.recv(&mut [0]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        }
        packet::assert_only_link_upkeep(&probe.outcome().kernel);
    });
}

#[test]
fn closed_drop_says_nothing() {
    isolated(|| {
        let net = Network::model().args("--closed drop").start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            probe.send(&packet::syn(family.client(9), family.server(7)));
            probe.send(&packet::udp(family.client(9), family.server(7), b"anyone?"));
            probe.send(&packet::ip(family.client, family.server, 253, b"anyone?"));
        }
        let Outcome { kernel, wire } = probe.outcome();
        assert_eq!((kernel, wire), (vec![], vec![]));
        assert_eq!(all_drops(&net)["closed_port"], 6);
    });
}

#[test]
fn refusals_keep_to_their_rate() {
    isolated(|| {
        let net = Network::tap().start();
        let probe = Probe::new(&net);
        let (began, mut resets) = (Instant::now(), 0);
        for _ in 0..20 {
            for port in 1..=250 {
                probe.send(&packet::syn(V4.client(9), V4.server(port)));
            }
            let Outcome { kernel, wire } = probe.outcome();
            packet::assert_only_link_upkeep(&kernel);
            assert!(wire.iter().all(|frame| transport(frame).1[13] == RST | ACK));
            resets += wire.len() as u128;
        }
        // Each refusal costs a random share of the budget.
        let allowed = 200..=(250 + began.elapsed().as_millis()) * 5 / 4;
        assert!(allowed.contains(&resets), "{resets} is not in {allowed:?}");
        assert_eq!(all_drops(&net)["closed_port"], 5000);
    });
}

#[test]
fn a_rule_admits_only_the_remote_that_it_names() {
    isolated(|| {
        let net = Network::model()
            .args("--kernel-port tcp:22:192.0.2.2/32 --kernel-port tcp:22:2001:db8::2/128")
            .args("--kernel-port tcp:23:192.0.2.128/25 --kernel-port tcp:23:2001:db8:1::/48")
            .args("--kernel-port udp:123:192.0.2.2:123 --kernel-port udp:123:[2001:db8::2]:123")
            .start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let stranger = ip(family.pick("192.0.2.3", "2001:db8::3"));
            let time = kernel_udp(&net.server, family.server(123));
            let ask = |from| packet::udp(from, family.server(123), b"time?");
            probe.drops(
                "closed_port",
                &packet::syn((stranger, 9), family.server(22)),
            );
            probe.drops("closed_port", &ask((stranger, 123).into()));
            probe.drops("closed_port", &ask(family.client(124)));
            probe.send(&ask(family.client(123)));
            assert_eq!(datagram(|bytes| time.recv(bytes)), b"time?");
        }
        for family in [V4, V6] {
            let open = net.server.kernel_echo(family.server(22));
            check_echo(&net.client.connect(open), 1, 10_000);
            assert_refused(&net.client, net.server.kernel_echo(family.server(23)));
        }
    });
}

#[test]
fn a_protocol_without_ports_is_matched_by_its_number() {
    isolated(|| {
        let net = Network::model().args("--kernel-port proto253").start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let of = |protocol| packet::ip(family.client, family.server, protocol, &[7; 40]);
            assert_eq!(probe.kernel_gets(&of(253)), [net.frame(&of(253))]);
            probe.drops("closed_port", &of(254));
        }
    });
}
