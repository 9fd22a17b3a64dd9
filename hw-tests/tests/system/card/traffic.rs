//! What the card's features do for a service.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;
use std::{fs, thread};

use usnet_channel::DEFAULT_PAGES;
use usnet_channel::control::{Client, Rule};
use usnet_hw_tests::rigged::Rig;
use usnet_hw_tests::*;
use usnet_packet::Offload;
use usnet_packet::protocol::UDP;
use usnet_sockets::UdpSocket;

use super::stop_cleanly;

const GROUP: Ipv4Addr = Ipv4Addr::new(233, 252, 0, 1);

/// Tells the test of each datagram for port 9, and sends it back.
fn udp_witness() {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 9)).unwrap();
    socket.join_multicast_v4(&GROUP, &SERVER_V4).unwrap();
    ready();
    let mut buffer = vec![0; 65_536];
    loop {
        let (len, from) = socket.recv_from(&mut buffer).unwrap();
        socket.send_to(&buffer[..len], from).unwrap();
        tell(&String::from_utf8_lossy(&buffer[..len]));
    }
}

fn datagram(net: &Network, to: Ipv4Addr, text: &str) -> Vec<u8> {
    net.frame(&packet::udp((CLIENT_V4, 9000), (to, 9), text.as_bytes()))
}

fn set_mtu(host: &Host, interface: &str, mtu: u32) {
    let index = host.link(interface).index;
    host.netlink().set_mtu(index, mtu).unwrap();
}

#[test]
fn full_size_frames_pass_at_each_mtu_and_longer_ones_are_counted() {
    isolated(|| {
        let net = Network::model().args("--mtu 9000").start();
        set_mtu(&net.client, CABLE, 9100);
        let (service, cable) = (net.server.spawn(udp_witness), net.cable());
        let full = "x".repeat(9000 - 28);
        cable.send(&datagram(&net, SERVER_V4, &format!("{full}y")));
        cable.send(&datagram(&net, SERVER_V4, &full));
        assert_eq!(service.hear::<String>(), full);
        cable.expect("the echo in one frame", |frame| frame.len() == 9014);
        eventually("the count", || net.card_counter("rx_too_long") == 1);

        let _echo = net.echo_service(7);
        check_echo(&net.client.connect((SERVER_V4, 7)), 1, 2 << 20);

        set_mtu(&net.server, KERNEL_INTERFACE, 1500);
        eventually("the card to follow the interface's MTU", || {
            cable.send(&datagram(&net, SERVER_V4, &full[..1473]));
            net.card_counter("rx_too_long") > 1
        });
        cable.send(&datagram(&net, SERVER_V4, &"z".repeat(1472)));
        cable.expect("the echo in one frame", |frame| {
            frame.len() == 1514 && frame.ends_with(b"zzz")
        });
        assert_eq!(net.card_counter("rules_broken"), 0);
    });
}

#[test]
fn an_mtu_below_ethernets_limits_only_what_is_sent() {
    isolated(|| {
        let net = Network::model().args("--mtu 1400").start();
        let (service, cable) = (net.server.spawn(udp_witness), net.cable());
        let full = "x".repeat(1500 - 28);
        for mtu in [1400, 1300] {
            set_mtu(&net.server, KERNEL_INTERFACE, mtu);
            eventually("the daemon to follow", || {
                net.cli("status").contains(&format!("MTU {mtu}"))
            });
            cable.send(&datagram(&net, SERVER_V4, &full));
            assert_eq!(service.hear::<String>(), full);
            let echo = cable.expect("the echo", |frame| packet::contains(frame, b"xxxxxxxx"));
            assert!(echo.len() <= 14 + 1400);
        }
    });
}

#[test]
fn udp_without_a_checksum_arrives_and_corrupt_udp_does_not() {
    isolated(|| {
        let net = Network::start();
        let (service, cable) = (net.server.spawn(udp_witness), net.cable());
        let mut corrupt = datagram(&net, SERVER_V4, "corrupt");
        corrupt[42] ^= 1;
        let mut unchecked = datagram(&net, SERVER_V4, "unchecked");
        unchecked[40..42].fill(0);
        cable.send(&corrupt);
        cable.send(&unchecked);
        assert_eq!(service.hear::<String>(), "unchecked");
    });
}

#[test]
fn the_card_passes_multicast_and_filters_out_other_stations_frames() {
    isolated(|| {
        let net = Network::start();
        let (service, cable) = (net.server.spawn(udp_witness), net.cable());
        let mut stray = datagram(&net, SERVER_V4, "stray");
        stray[5] ^= 1;
        let mut multicast = datagram(&net, GROUP, "multicast");
        multicast[..6].copy_from_slice(&[0x01, 0x00, 0x5E, 0x7C, 0, 1]);
        cable.send(&stray);
        cable.send(&multicast);
        assert_eq!(service.hear::<String>(), "multicast");

        // Finding the server by IPv6 takes a solicitation to a multicast address.
        let address = SocketAddr::from((SERVER_V6, 7));
        let _echo = net.server.spawn_with(address, services::echo);
        check_echo(&net.client.connect(address), 1, 1000);
    });
}

#[test]
fn a_services_odd_lengths_are_counted_and_do_not_stop_ten_thousand_frames() {
    isolated(|| {
        let net = Network::start();
        let mut control = Client::connect(CONTROL_SOCKET.as_ref()).unwrap();
        let mut channel = control.attach(DEFAULT_PAGES).unwrap();
        let _port = control.claim(&[Rule::port(UDP, None, 9)], &[]).unwrap();
        let mut send = |frame: &[u8]| {
            let mut buffer = eventually_some("room", || channel.allocate(frame.len()));
            channel.pool().bytes_mut(&mut buffer).copy_from_slice(frame);
            channel.send(buffer, Offload::NONE);
            channel.flush();
        };
        let frame = |payload: &[u8]| {
            let packet = packet::udp((SERVER_V4, 9), (CLIENT_V4, 9), payload);
            [&CLIENT_MAC[..], &net.server_mac(), &[0x08, 0], &packet].concat()
        };

        let cable = net.cable();
        for len in [1, 13, 14, 16] {
            send(&frame(&[])[..len]);
        }
        send(&frame(&[b'y'; 1473]));
        send(&frame(&[b'x'; 17]));
        let is_padded = |sent: &[u8]| sent.len() == 60 && sent.ends_with(b"xxx\0");
        let before = cable.until("the short frame", is_padded);
        let fragments = before.iter().filter(|sent| !packet::is_link_upkeep(sent));
        assert!(fragments.map(Vec::len).eq([1514, 60]));
        // In hundreds, which the capture's buffer holds.
        for hundred in 0..100 {
            let frames = (0..100).map(|one| frame(format!("{hundred:9}{one:9}").as_bytes()));
            frames.clone().for_each(|frame| send(&frame));
            frames.for_each(|frame| drop(cable.expect("each frame", |sent| sent == frame)));
        }
        assert_eq!(net.status()["services"][0]["sent"]["dropped"], 4);
        assert_eq!(net.card_counter("resets"), 0);
    });
}

/// How often each sleeping worker's thread has been given a processor.
fn worker_wakeups(daemon: &Process) -> Vec<u64> {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap();
    let statuses =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok());
    let switches = |status: String| {
        let counts = status.lines().filter(|line| line.contains("ctxt_switches"));
        let count = |line: &str| line.rsplit('\t').next().unwrap().parse::<u64>().unwrap();
        let is_asleep = status.contains("State:\tS");
        is_asleep.then(|| counts.map(count).sum())
    };
    let workers = statuses.filter(|status| status.starts_with("Name:\tworker"));
    workers.filter_map(switches).collect()
}

#[test]
fn idle_workers_sleep_until_rss_and_msi_x_bring_each_its_flows() {
    isolated(|| {
        let rig = Rig {
            workers: 4,
            ..Rig::default()
        };
        let net = Network::rigged(rig).start();
        let _echo = net.echo_service(7);
        eventually("every worker to sleep on", || {
            let before = worker_wakeups(net.daemon());
            thread::sleep(Duration::from_millis(300));
            before.len() == 4 && worker_wakeups(net.daemon()) == before
        });

        let before = net.evidence();
        for seed in 0..64 {
            check_echo(&net.client.connect((SERVER_V4, 7)), seed, 1000);
        }
        let after = net.evidence();
        assert!(after.interrupts > before.interrupts);
        for queue in 0..4 {
            assert_ne!(after.receive_heads[queue], before.receive_heads[queue]);
        }
        stop_cleanly(net);
    });
}

#[test]
fn a_stream_reaches_the_kernel_in_frames_longer_than_the_wires() {
    isolated(|| {
        let net = Network::model().args("--kernel-port tcp:7").start();
        net.server.kernel_echo((SERVER_V4, 7));
        net.server.kernel_echo((SERVER_V6, 7));
        for server in [SocketAddr::from((SERVER_V4, 7)), (SERVER_V6, 7).into()] {
            let usnet0 = net.usnet0();
            eventually("a joined frame", || {
                check_echo(&net.client.connect(server), 1, 500_000);
                usnet0.drain().iter().any(|frame| frame.len() > 1514)
            });
        }
    });
}
