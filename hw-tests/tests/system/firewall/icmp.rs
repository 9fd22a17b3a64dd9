//! Ping, and the errors that path MTU discovery and "connection refused" depend on.

use std::io::Write;
use std::net::TcpListener;
use std::thread;

use smoltcp::wire::Icmpv4Packet;
use socket2::{Domain, Socket, Type};
use usnet_packet::protocol::{ICMP, ICMPV6};
use usnet_tapdev::Route;

use super::craft::{header_len, icmp, octets, transport, with_hop_limit};
use super::*;

/// Pings from a host's kernel, which checks the reply's checksum and puts its fragments together.
#[track_caller]
fn ping(host: &Host, to: IpAddr, len: usize) {
    let (domain, protocol, request, reply) = match to {
        IpAddr::V4(_) => (Domain::IPV4, ICMP, 8, 0),
        IpAddr::V6(_) => (Domain::IPV6, ICMPV6, 128, 129),
    };
    let socket = host.run(|| Socket::new(domain, Type::RAW, Some(i32::from(protocol).into())));
    let socket = UdpSocket::from(socket.unwrap());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut message = [&[request, 0, 0, 0, 0, 7, 0, 1], &pattern(1, len)[..]].concat();
    // For IPv6 the kernel writes its own.
    Icmpv4Packet::new_unchecked(&mut message).fill_checksum();
    socket.send_to(&message, (to, 0)).unwrap();
    let answer = loop {
        let mut bytes = datagram(|bytes| socket.recv(bytes));
        bytes.drain(..if to.is_ipv4() { 20 } else { 0 });
        if bytes[0] == reply {
            break bytes;
        }
    };
    assert!(answer[4..] == message[4..]);
    assert!(to.is_ipv6() || Icmpv4Packet::new_unchecked(&answer).verify_checksum());
}

#[test]
fn the_switch_answers_ping_without_the_kernel() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            for len in [0, 57, 1400, 4000, 65_507] {
                ping(&net.client, family.server, len);
            }
        }
        packet::assert_only_link_upkeep(&probe.outcome().kernel);
    });
}

#[test]
fn the_kernel_gets_replies_to_its_own_pings_only() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            ping(&net.server, family.client, 56);
            ping(&net.server, family.client, 4000);
            let reply = family.pick([0, 0], [129, 0]);
            probe.drops(
                "no_flow",
                &icmp(family.client, family.server, reply, &[0, 8, 0, 1]),
            );
        }
    });
}

#[test]
fn port_unreachable_reaches_the_socket_that_sent() {
    isolated(|| {
        let net = Network::start();
        for family in [V4, V6] {
            let kernel = kernel_udp(&net.server, family.server(0));
            kernel.connect(family.client(9)).unwrap();
            kernel.send(b"anyone?").unwrap();
            let service = service_udp(family.server(0));
            service.connect(family.client(9)).unwrap();
            service.send(b"anyone?").unwrap();
            for result in [kernel.recv(&mut [0]), service.recv(&mut [0])] {
                assert_eq!(result.unwrap_err().kind(), ErrorKind::ConnectionRefused);
            }
        }
    });
}

#[test]
fn an_error_is_rebuilt_if_it_quotes_a_live_flow_and_dropped_if_not() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let flow = UdpFlow::open(&net, family);
            let error = |kind, word: [u8; 4], quoted: &[u8]| {
                icmp(
                    family.client,
                    family.server,
                    kind,
                    &[&word, quoted].concat(),
                )
            };
            let (expired, too_big) = family.pick(([11, 0], [3, 4]), ([3, 0], [2, 0]));
            let sent = packet::udp(flow.here, flow.there, b"smuggled");

            let got = probe.kernel_gets(&error(expired, *b"junk", &sent));
            let (_, message) = transport(&got[0]);
            let quoted = &message[8 + header_len(&sent)..];
            assert_eq!((&message[..2], &message[4..8]), (&expired[..], &[0; 4][..]));
            assert_eq!(quoted, &sent[header_len(&sent)..][..8]);

            let unknown = packet::udp(flow.here, family.client(9), b"");
            probe.drops(
                "unknown_icmp_error",
                &error(too_big, [0, 0, 5, 0], &unknown),
            );
            probe.drops("unwanted_icmp", &error(too_big, [0, 0, 0, 20], &sent));
            probe.drops(
                "malformed",
                &error(expired, [0; 4], &sent[..header_len(&sent) + 4]),
            );
        }
    });
}

#[test]
fn redirects_and_curiosities_never_reach_the_kernel() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        let flow = UdpFlow::open(&net, V4);
        let body = [
            &[192, 0, 2, 3],
            &packet::udp(flow.here, flow.there, b"")[..],
        ]
        .concat();
        // Source quench, redirect, router advertisement, timestamp, and extended echo.
        for kind in [4, 5, 9, 13, 42] {
            probe.drops(
                "unwanted_icmp",
                &icmp(V4.client, V4.server, [kind, 0], &body),
            );
        }
        let body = [vec![0; 4], octets(ip("fe80::3")), octets(V6.client)].concat();
        // Redirect, and node information.
        for kind in [137, 139] {
            let message = icmp(ip("fe80::2"), V6.server, [kind, 0], &body);
            probe.drops("unwanted_icmp", &with_hop_limit(message, 255));
        }
    });
}

/// Makes the client a router, whose link to a further host carries 1,280 bytes. That host does not
/// know of the limit, so only the router's errors can tell the server.
fn behind_a_narrow_hop() -> (Network, Host) {
    let net = Network::model()
        .without_addresses()
        .args(&format!("--address {SERVER_V4}/25 --gateway {CLIENT_V4}"))
        .args(&format!("--address {SERVER_V6}/64 --gateway {CLIENT_V6}"))
        .start();
    let (router, far) = (&net.client, Host::new("far"));
    router.join("narrow", &far, "wide");
    router
        .netlink()
        .set_mtu(router.link("narrow").index, 1280)
        .unwrap();
    router.configure("narrow", &["192.0.2.129/25", "2001:db8:1::1/64"]);
    router.sysctl("net.ipv4.ip_forward", "1");
    router.sysctl("net.ipv6.conf.all.forwarding", "1");
    far.configure("wide", &["192.0.2.130/25", "2001:db8:1::2/64"]);
    for gateway in ["192.0.2.129", "2001:db8:1::1"] {
        let route = Route::default_via(far.link("wide").index, ip(gateway));
        far.netlink().add_route(&route).unwrap();
    }
    (net, far)
}

fn upload_through_a_narrow_hop<S: Write>(connect: fn(SocketAddr) -> S) {
    const LEN: u64 = 1 << 20;
    let (net, far) = behind_a_narrow_hop();
    for address in [ip("192.0.2.130"), ip("2001:db8:1::2")] {
        let listener = far.run(|| TcpListener::bind((address, 80))).unwrap();
        let cable = net.cable();
        let receiver = thread::spawn(move || {
            let (stream, _) = listener.accept().unwrap();
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            expect_pattern(stream, 1, LEN);
        });
        send_pattern(connect((address, 80).into()), 1, LEN);
        receiver.join().unwrap();
        cable.expect("a frame too big for the hop", |frame| frame.len() == 1514);
    }
}

#[test]
fn the_kernel_discovers_the_path_mtu() {
    isolated(|| upload_through_a_narrow_hop(|to| TcpStream::connect(to).unwrap()));
}

#[test]
fn a_service_discovers_the_path_mtu() {
    isolated(|| upload_through_a_narrow_hop(|to| usnet_sockets::TcpStream::connect(to).unwrap()));
}
