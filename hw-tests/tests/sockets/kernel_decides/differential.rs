//! Random set-ups, changed under traffic, with the kernel's own sockets as the oracle.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

use fastrand::Rng;
use usnet_hw_tests::*;
use usnet_sockets::userspace::{TcpStream, UdpSocket};

use super::probes::{Call, Fate, Probe, Wires};
use super::setups::{FAMILIES, Family, PORT_RANGES, PORTS_IN_RANGE, pick};
use super::{await_daemon, change, network, try_ip};

const PROBES_PER_ROUND: u16 = 12;

fn number(variable: &str, default: u16) -> u16 {
    env::var(variable).map_or(default, |value| value.parse().unwrap())
}

/// The client answers for every host on both cables, and says nothing else.
fn populate(net: &Network) {
    for family in &FAMILIES {
        let gateways = family.gateways.iter().map(|(address, _)| address);
        let mut lines = String::from("rule add ipproto tcp sport 1024-65534 blackhole\n");
        for address in family.hosts.iter().chain(gateways) {
            for cable in [CABLE, "cable1"] {
                lines += &format!("address replace {address} dev {cable}\n");
            }
        }
        assert!(try_ip(&net.client, family.flag, &lines));
        change(net, family.flag, &family.first_commands());
    }
}

fn random_probe(rng: &mut Rng, family: &Family, serial: u16) -> Probe {
    let call = pick(
        rng,
        &[
            Call::SendTo,
            Call::ConnectAndSend,
            Call::Connect,
            Call::Accept,
        ],
    );
    let is_bound = call == Call::Accept || (call != Call::Connect && rng.bool());
    let to = match rng.u8(..8) {
        0 if call == Call::SendTo && !family.groups.is_empty() => pick(rng, family.groups),
        1 if call != Call::Accept => pick(rng, &family.sources[..2]),
        _ => pick(rng, family.hosts),
    };
    let mut port = || pick(rng, &PORT_RANGES) + serial % (PORTS_IN_RANGE / 2);
    Probe {
        call,
        port: port(),
        to: (to.parse::<IpAddr>().unwrap(), port()).into(),
        source: is_bound.then(|| pick(rng, family.sources).parse().unwrap()),
        traffic_class: pick(rng, &[0, 0, 0x10]),
    }
}

/// The daemon takes a moment longer to serve a new address than to follow a route.
fn await_addresses(family: &Family) {
    for &source in &family.sources[2..] {
        if std::net::UdpSocket::bind((source, 0)).is_ok() {
            eventually("a new address", || UdpSocket::bind((source, 0)).is_ok());
        }
    }
}

/// Of an IPv6 route's several next hops, newer kernels draw one at random for each connection.
fn is_among_kernels_draws(mut probe: Probe, wires: &Wires, ours: Option<&Fate>) -> bool {
    // Our own packet may come again.
    probe.to.set_port(probe.to.port() + PORTS_IN_RANGE / 2);
    probe.to.is_ipv6()
        && matches!(probe.call, Call::Connect | Call::Accept)
        && (0..64).any(|_| Some(&probe.by_kernel(wires)) == ours)
}

fn compare(net: &Network, seed: u16, rounds: u16) -> BTreeMap<&'static str, usize> {
    let (mut rng, wires) = (Rng::with_seed(seed.into()), Wires::open(net));
    let (mut history, mut seen) = (String::new(), BTreeMap::new());
    for round in 0..rounds {
        let family = &FAMILIES[usize::from(round % 2)];
        let commands: Vec<_> = (0..rng.u8(1..8))
            .map(|_| family.command(&mut rng))
            .collect();
        history.extend(
            commands
                .iter()
                .map(|it| format!("ip {} {it}\n", family.flag)),
        );
        try_ip(&net.server, family.flag, &commands.join("\n"));
        await_daemon();
        await_addresses(family);
        for count in 0..PROBES_PER_ROUND {
            let probe = random_probe(&mut rng, family, round * PROBES_PER_ROUND + count);
            let kernels = probe.by_kernel(&wires);
            let ours = probe.by_library(net, &wires, &kernels);
            let kind = match kernels {
                Fate::Sent { cable: 0, .. } => "first link",
                Fate::Sent { .. } => "second link",
                Fate::OtherInterface => "other interface",
                Fate::Local => "local",
                Fate::Failed(_) => "failed",
            };
            let is_same = ours
                .as_ref()
                .map_or(!kind.ends_with("link"), |it| *it == kernels);
            assert!(
                is_same || is_among_kernels_draws(probe, &wires, ours.as_ref()),
                "{history}{probe:?}\nLinux: {kernels:?}\nours:  {ours:?}"
            );
            *seen.entry(kind).or_default() += 1;
        }
    }
    seen
}

/// `USNET_TEST_SEED` picks other set-ups, and `USNET_TEST_ROUNDS` more of them.
#[test]
#[ignore = "needs iproute2"]
fn random_setups_send_our_packets_where_they_send_the_kernels() {
    isolated_for(Duration::from_secs(600), || {
        let net = network();
        populate(&net);
        net.server
            .sysctl("net.ipv6.conf.usnet1.dad_transmits", "250");
        net.server.sysctl("net.ipv6.conf.usnet1.accept_dad", "1");
        // One connection is kept out of harm's way, and must live through it all. Its peer is no
        // gateway, since those are given wrong MAC addresses.
        net.client.configure(CABLE, &["192.0.2.4/24"]);
        let lines = "route add 192.0.2.4 dev usnet0 table 1\nrule add pref 1 to 192.0.2.4 lookup 1";
        change(&net, "-4", lines);
        let stream = TcpStream::connect(net.client.kernel_echo(([192, 0, 2, 4], 7))).unwrap();
        static IS_OVER: AtomicBool = AtomicBool::new(false);
        let traffic = thread::spawn(move || {
            while !IS_OVER.load(Relaxed) {
                send_pattern(&stream, 1, 3000);
                expect_pattern(&stream, 1, 3000);
                thread::sleep(Duration::from_millis(5));
            }
        });
        let (seed, rounds) = (
            number("USNET_TEST_SEED", 1),
            number("USNET_TEST_ROUNDS", 40),
        );
        let seen = compare(&net, seed, rounds);
        IS_OVER.store(true, Relaxed);
        traffic.join().unwrap();
        eprintln!("{seen:?}");
        assert!(seen.len() >= 4, "the set-ups have too little variety");
    });
}
