//! The kernel's tunnels through the switch, with offloads on.

use std::net::Ipv4Addr;

use usnet_hw_tests::*;

const SERVER_INSIDE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);

fn ip(host: &Host, arguments: &str) {
    let output = host.output(&mut command(&format!("ip {arguments}")));
    assert!(output.status.success(), "{output:?}");
}

/// The checksum that Linux leaves pending is that of the TCP inside, not that of the UDP outside.
#[test]
#[ignore = "needs ip"]
fn tcp_crosses_vxlan_with_and_without_an_outer_checksum() {
    isolated(|| {
        let net = Network::model().args("--kernel-port udp:4789").start();
        let kinds = [
            (SERVER_V4.to_string(), CLIENT_V4.to_string(), "udpcsum"),
            (SERVER_V4.to_string(), CLIENT_V4.to_string(), "noudpcsum"),
            (SERVER_V6.to_string(), CLIENT_V6.to_string(), ""),
        ];
        for (port, (server, client, checksum)) in (7..).zip(kinds) {
            let ends = [
                (&net.server, client, "198.51.100.1/24"),
                (&net.client, server, "198.51.100.2/24"),
            ];
            for (host, remote, inside) in &ends {
                let kind = format!("vxlan id 1 remote {remote} dstport 4789 {checksum}");
                ip(host, &format!("link add inside mtu 1400 type {kind}"));
                host.configure("inside", &[inside]);
            }
            let echo = net.server.kernel_echo((SERVER_INSIDE, port));
            check_echo(&net.client.connect(echo), 1, 1_000_000);
            for (host, ..) in ends {
                ip(host, "link delete inside");
            }
        }
    });
}
