//! Neighbour discovery, autoconfiguration, and hosts with several addresses.

use std::net::{Ipv6Addr, SocketAddrV6};

use usnet_packet::protocol::ICMPV6;
use usnet_tapdev::Route;

use super::craft::{fragments, group_frame, icmp, octets, transport, with_hop_limit};
use super::*;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

/// How duplicate address detection stands for each of a host's IPv6 addresses on an interface.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Detection {
    Running,
    Passed,
    Failed,
}

fn detections(host: &Host, interface: &str) -> Vec<(Ipv6Addr, Detection)> {
    let table = host.run(|| std::fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap());
    let rows = table.lines().filter(|row| row.ends_with(interface));
    let parse = |row: &str| {
        let field = |index| u128::from_str_radix(row.split_whitespace().nth(index).unwrap(), 16);
        let detection = match u32::try_from(field(4).unwrap()).unwrap() {
            flags if flags & libc::IFA_F_DADFAILED != 0 => Detection::Failed,
            flags if flags & libc::IFA_F_TENTATIVE != 0 => Detection::Running,
            _ => Detection::Passed,
        };
        (field(0).unwrap().into(), detection)
    };
    rows.map(parse).collect()
}

/// Waits until detection has ended for an address of which `is_it` holds.
fn detected(
    host: &Host,
    interface: &str,
    is_it: impl Fn(Ipv6Addr) -> bool,
) -> (Ipv6Addr, Detection) {
    eventually_some("duplicate address detection", || {
        let mut all = detections(host, interface).into_iter();
        all.find(|&(address, detection)| is_it(address) && detection != Detection::Running)
    })
}

/// Adds an address with duplicate address detection, which [`Host::configure`] skips.
fn add_tentative(host: &Host, interface: &str, address: Ipv6Addr) {
    let line = format!("ip address add {address}/64 dev {interface}");
    host.start(&mut command(&line)).finish();
}

fn is_about(frame: &[u8], kind: u8, target: Ipv6Addr) -> bool {
    let (protocol, message) = transport(frame);
    protocol == ICMPV6 && message[0] == kind && message[8..].starts_with(&target.octets())
}

fn solicitation(target: Ipv6Addr, hop_limit: u8) -> Vec<u8> {
    let group = Ipv6Addr::from_bits(0xff02 << 112 | 0x1_ff00_0000 | target.to_bits() & 0xff_ffff);
    let body = [&[0; 4][..], &target.octets(), &[1, 1], &CLIENT_MAC].concat();
    with_hop_limit(
        icmp(V6.client, group.into(), [SOLICITATION, 0], &body),
        hop_limit,
    )
}

/// Offers 2001:db8:1::/64 for autoconfiguration, and `fe80::2` as the default router.
fn router_advertisement(hop_limit: u8) -> Vec<u8> {
    let fixed = [64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
    let prefix = [3, 4, 64, 0xc0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    let body = [
        &fixed[..],
        &prefix,
        &octets(ip("2001:db8:1::")),
        &[1, 1],
        &CLIENT_MAC,
    ]
    .concat();
    with_hop_limit(
        icmp(ip("fe80::2"), ip("ff02::1"), [134, 0], &body),
        hop_limit,
    )
}

#[test]
fn the_kernel_and_services_work_on_global_and_link_local_addresses() {
    isolated(|| {
        let net = Network::model().args("--kernel-port tcp:22").start();
        let any = Ipv6Addr::UNSPECIFIED;
        net.server.kernel_echo((any, 22));
        let _service = net.server.spawn_with((any, 7000).into(), services::echo);
        let (link_local, _) = detected(&net.server, KERNEL_INTERFACE, |it| {
            it.is_unicast_link_local()
        });
        for address in [SERVER_V6, link_local] {
            for port in [22, 7000] {
                let to = SocketAddrV6::new(address, port, 0, net.client.link(CABLE).index);
                check_echo(&net.client.connect(to), 1, 100_000);
            }
        }
        let remote = net.client.kernel_echo(V6.client(7));
        check_echo(&net.server.connect(remote), 2, 100_000);
        check_echo(
            &usnet_sockets::TcpStream::connect(remote).unwrap(),
            3,
            100_000,
        );
    });
}

#[test]
fn local_programs_reach_each_other_without_the_wire() {
    isolated(|| {
        let net = Network::start();
        net.server.kernel_echo(V6.server(22));
        let _service = net.server.spawn_with(V6.server(7000), services::echo);
        let probe = Probe::new(&net);
        for to in [V6.server(22), V6.server(7000)] {
            check_echo(&net.server.connect(to), 1, 100_000);
            check_echo(&usnet_sockets::TcpStream::connect(to).unwrap(), 2, 100_000);
        }
        let closed = usnet_sockets::TcpStream::connect(V6.server(7001)).unwrap_err();
        assert_eq!(closed.kind(), ErrorKind::ConnectionRefused);
        packet::assert_only_link_upkeep(&probe.outcome().wire);
    });
}

#[test]
fn a_solicitation_and_a_ping_get_one_answer_however_many_services_run() {
    isolated(|| {
        let net = Network::start();
        let remote = net.client.kernel_echo(V6.client(7));
        // Or else the client's own solicitations would be answered too.
        net.client
            .sysctl("net.ipv6.neigh.cable.delay_first_probe_time", "1000");
        let probe = Probe::new(&net);
        let mut services = Vec::new();
        for count in [0, 1, 4] {
            services.resize_with(count, || {
                net.server.spawn_with(remote, |remote| {
                    // Each one has to learn the client's MAC address for itself.
                    let stream = usnet_sockets::TcpStream::connect(remote).unwrap();
                    loop {
                        check_echo(&stream, 1, 100);
                        ready();
                        hear::<()>();
                    }
                })
            });
            let cable = net.cable();
            cable.send(&group_frame(&net, &solicitation(SERVER_V6, 255)));
            probe.send(&packet::ping(V6.client, V6.server, 1, b"only once"));
            // A stack that has answered this has also seen what came before.
            for service in &services {
                service.tell(&());
                service.hear::<()>();
            }
            probe.outcome();
            let frames = cable.drain();
            let answers = frames
                .iter()
                .filter(|frame| is_about(frame, ADVERTISEMENT, SERVER_V6));
            let pongs = frames
                .iter()
                .filter(|frame| packet::contains(frame, b"only once"));
            assert_eq!((answers.count(), pongs.count()), (1, 1), "{count} services");
        }
    });
}

#[test]
fn a_router_advertisement_configures_the_kernel_and_services() {
    isolated(|| {
        let net = Network::model().without_addresses().start();
        // Only the advertised default route leads to the client's global address.
        let _service = net
            .server
            .spawn_with((Ipv6Addr::UNSPECIFIED, 7000).into(), services::echo);
        net.client.configure(CABLE, &["fe80::2/64"]);
        // Or else its neighbour advertisements would say that it has stopped being a router.
        net.client.sysctl("net.ipv6.conf.cable.forwarding", "1");
        let route = Route::on_link(
            net.client.link(CABLE).index,
            "2001:db8:1::/64".parse().unwrap(),
        );
        net.client.netlink().add_route(&route).unwrap();

        net.cable()
            .send(&group_frame(&net, &router_advertisement(255)));
        let (address, detection) = detected(&net.server, KERNEL_INTERFACE, |it| {
            it.segments()[..3] == [0x2001, 0xdb8, 1]
        });
        assert_eq!(detection, Detection::Passed);
        check_echo(
            &net.server.connect(net.client.kernel_echo(V6.client(7))),
            1,
            100_000,
        );
        check_echo(&net.client.connect((address, 7000)), 2, 100_000);
    });
}

#[test]
fn neighbour_discovery_from_afar_or_in_fragments_is_dropped() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        let framed = |packets: &[Vec<u8>]| {
            Vec::from_iter(packets.iter().map(|packet| group_frame(&net, packet)))
        };
        let usnet0 = net.usnet0();
        for packet in [router_advertisement(254), solicitation(SERVER_V6, 254)] {
            probe.drops_frames("bad_link_control", &framed(&[packet]));
        }
        let pieces = fragments(&router_advertisement(255), 1, 24);
        probe.drops_frames("bad_link_control", &framed(&pieces));
        let is_forged = |frame: &Vec<u8>| {
            frame[12..14] == [0x86, 0xdd] && (frame[21] == 254 || transport(frame).1[0] == 134)
        };
        assert!(!usnet0.drain().iter().any(is_forged));
    });
}

#[test]
#[ignore = "needs iproute2"]
fn a_duplicate_address_is_detected_from_either_side() {
    isolated(|| {
        let net = Network::start();
        let _service = net.server.spawn_with(V6.server(7000), services::echo);
        let attempt = |host, interface, address| {
            add_tentative(host, interface, address);
            detected(host, interface, |it| it == address).1
        };
        let ours = |address| attempt(&net.server, KERNEL_INTERFACE, address);
        assert_eq!(ours("2001:db8::7".parse().unwrap()), Detection::Passed);
        assert_eq!(ours(CLIENT_V6), Detection::Failed);

        // The kernel still lists that address, but the switch must know it for the client's.
        check_echo(&net.client.connect(V6.server(7000)), 1, 1000);

        net.client.sysctl("net.ipv6.conf.cable.accept_dad", "1");
        assert_eq!(attempt(&net.client, CABLE, SERVER_V6), Detection::Failed);
    });
}

#[test]
#[ignore = "needs iproute2"]
fn no_address_fails_detection_while_the_link_flaps() {
    isolated(|| {
        let net = Network::start();
        let _service = net
            .server
            .spawn_with((Ipv6Addr::UNSPECIFIED, 7000).into(), services::echo);
        let added: Vec<_> = (0..10)
            .map(|n| Ipv6Addr::from_bits(SERVER_V6.to_bits() + 16 + n))
            .collect();
        for &address in &added {
            add_tentative(&net.server, KERNEL_INTERFACE, address);
            for up in [false, true] {
                net.set_cable(up);
                eventually("the carrier to follow", || {
                    net.server.link(KERNEL_INTERFACE).carrier == up
                });
            }
        }
        for (address, _) in detections(&net.server, KERNEL_INTERFACE) {
            let (_, detection) = detected(&net.server, KERNEL_INTERFACE, |it| it == address);
            assert_eq!(detection, Detection::Passed, "{address}");
        }
        for address in [SERVER_V6, added[9]] {
            check_echo(&net.client.connect((address, 7000)), 1, 1000);
        }
    });
}

#[test]
fn each_of_several_addresses_serves_and_has_its_own_flows() {
    isolated(|| {
        let net = Network::model()
            .args("--kernel-port tcp:22 --address 192.0.2.11/24 --address 2001:db8::11/64")
            .start();
        net.server
            .configure(KERNEL_INTERFACE, &["192.0.2.12/24", "2001:db8::12/64"]);
        net.server.kernel_echo((Ipv6Addr::UNSPECIFIED, 22));
        let _service = net
            .server
            .spawn_with((Ipv6Addr::UNSPECIFIED, 7000).into(), services::echo);
        let others = [
            (V4, "192.0.2.11"),
            (V4, "192.0.2.12"),
            (V6, "2001:db8::11"),
            (V6, "2001:db8::12"),
        ];
        let probe = Probe::new(&net);
        for (family, other) in others {
            await_address(&net, ip(other));
            let flow = UdpFlow::open(&net, family);
            probe.drops(
                "closed_port",
                &packet::udp(flow.there, (ip(other), flow.here.port()), b""),
            );
        }
        for (_, other) in others {
            for port in [22, 7000] {
                check_echo(&net.client.connect((ip(other), port)), 1, 1000);
            }
        }
    });
}
