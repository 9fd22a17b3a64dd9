//! The kernel's packets leave by another interface, and their replies come by the card.

use std::net::TcpListener;

use super::*;

/// Joins the two hosts a second time, and has the server send by that way alone.
fn start() -> Network {
    let net = Network::model().args("--closed drop").start();
    for host in [&net.server, &net.client] {
        host.sysctl("net.ipv4.conf.all.rp_filter", "0");
        host.sysctl("net.ipv4.conf.default.rp_filter", "0");
        host.sysctl("net.ipv6.conf.default.accept_dad", "0");
    }
    net.server.join("out", &net.client, "in");
    (net.server).configure("out", &["198.51.100.1/24", "2001:db8:1::1/64"]);
    (net.client).configure("in", &["198.51.100.2/24", "2001:db8:1::2/64"]);
    let routes = "ip route add 192.0.2.2 via 198.51.100.2 src 192.0.2.1
        ip route add 2001:db8::2 via 2001:db8:1::2 src 2001:db8::1";
    net.server.script(routes);
    net
}

fn check_one_datagram_is_answered(net: &Network, family: Family, is_connected: bool) {
    let asker = kernel_udp(&net.server, family.server(0));
    let answerer = kernel_udp(&net.client, family.client(53));
    if is_connected {
        asker.connect(family.client(53)).unwrap();
    }
    asker.send_to(b"query", family.client(53)).unwrap();
    let (_, from) = answerer.recv_from(&mut [0; 9]).unwrap();
    answerer.send_to(b"answer", from).unwrap();
    assert_eq!(datagram(|bytes| asker.recv(bytes)), b"answer");
}

#[test]
#[ignore = "needs iproute2"]
fn connected_sockets_get_their_replies_without_connection_tracking() {
    isolated(|| {
        let net = start();
        for family in [V4, V6] {
            check_one_datagram_is_answered(&net, family, true);
            let echo = net.client.kernel_echo(family.client(0));
            check_echo(&net.server.connect(echo), 1, 100_000);
        }
    });
}

#[test]
#[ignore = "needs iproute2, nftables and ping"]
fn with_connection_tracking_every_first_reply_arrives() {
    isolated(|| {
        let net = start();
        track_connections(&net);
        for family in [V4, V6] {
            for _ in 0..20 {
                check_one_datagram_is_answered(&net, family, false);
            }
            net.server
                .script(&format!("ping -c 1 -W 20 {}", family.client));
        }

        // What stays on the other interface is none of the wire's business.
        let near = SocketAddr::new(ip("198.51.100.2"), 443);
        let _listener = net.client.run(|| TcpListener::bind(near).unwrap());
        let private = net.server.connect(near);
        check_one_datagram_is_answered(&net, V4, false);
        assert_eq!(flow_state(&net, private.local_addr().unwrap()), None);
    });
}

#[test]
#[ignore = "needs iproute2"]
fn an_exposed_port_is_closed_on_another_networks_address() {
    isolated(|| {
        let server = Host::here();
        server.script(
            "ip link add vpn0 up type veth peer name tunnel
            ip address add 198.51.100.1/24 dev vpn0
            ip address add 203.0.113.80/32 dev lo",
        );
        let net = Network::tap().args("--kernel-port tcp:22").start();
        net.client.script("ip route replace default via 192.0.2.1");
        let [private, anycast] = ["198.51.100.1", "203.0.113.80"]
            .map(|address| net.server.kernel_echo((ip(address), 22)));
        check_echo(&net.client.connect(anycast), 1, 100);
        assert_refused(&net.client, private);
    });
}
