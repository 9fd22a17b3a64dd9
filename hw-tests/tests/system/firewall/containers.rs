//! A container behind the host's address: masqueraded on its way out, and with a published port.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};

use super::*;

const CONTAINER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
const RULES: &str = "table ip nat {
    chain out { type nat hook postrouting priority 100; oifname usnet0 masquerade; }
    chain in { type nat hook prerouting priority -100; tcp dport 8080 dnat to 198.51.100.2:80; }
}";

fn start_container(net: &Network) -> Host {
    let container = Host::new("container");
    net.server.join("veth0", &container, "eth0");
    net.server.configure("veth0", &["198.51.100.1/24"]);
    container.configure("eth0", &["198.51.100.2/24"]);
    net.server.sysctl("net.ipv4.ip_forward", "1");
    std::fs::write("/run/nat", RULES).unwrap();
    for (host, line) in [
        (&container, "ip route add default via 198.51.100.1"),
        (&net.server, "nft -f /run/nat"),
    ] {
        let output = host.output(&mut command(line));
        assert!(output.status.success(), "{output:?}");
    }
    container
}

/// A new daemon knows only the flows that it lists, as does one whose flows have long been idle.
#[test]
#[ignore = "needs iproute2 and nftables"]
fn translated_flows_last_as_long_as_the_kernel_tracks_them() {
    isolated(|| {
        let mut net = Network::model().args("--kernel-port tcp:8080").start();
        let container = start_container(&net);
        let listener = net
            .client
            .run(|| TcpListener::bind(V4.client(443)).unwrap());
        let mut inside = container.connect(V4.client(443));
        let (mut outside, seen_as) = listener.accept().unwrap();
        assert_eq!(seen_as.ip(), SERVER_V4);

        let asker = kernel_udp(&container, (CONTAINER, 0).into());
        let answerer = kernel_udp(&net.client, V4.client(53));
        asker.send_to(b"query", V4.client(53)).unwrap();
        let (_, asked_from) = answerer.recv_from(&mut [0; 9]).unwrap();

        container.kernel_echo((CONTAINER, 80));
        let published = net.client.connect(V4.server(8080));
        check_echo(&published, 1, 100_000);

        net.kill_daemon();
        net.start_daemon();
        for local in [seen_as, V4.server(8080)] {
            assert_eq!(flow_state(&net, local).as_deref(), Some("established"));
        }
        outside.write_all(b"news").unwrap();
        assert_eq!(datagram(|bytes| inside.read(bytes)), b"news");
        answerer.send_to(b"answer", asked_from).unwrap();
        assert_eq!(datagram(|bytes| asker.recv(bytes)), b"answer");
        check_echo(&published, 2, 100_000);
    });
}
