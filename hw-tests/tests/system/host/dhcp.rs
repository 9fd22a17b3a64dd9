//! DHCP on `usnet0`, behind the firewall.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::fs::PermissionsExt;

use super::*;

const REQUEST: u8 = 1;
const REPLY: u8 = 2;

const SCRIPT: &str = r#"#!/bin/sh
case $1 in
    deconfig) ip -4 address flush dev "$interface" ;;
    bound | renew) ip address replace "$ip/$mask" dev "$interface" && echo "event $1 $ip" ;;
esac
"#;

fn serve(net: &Network, address: &str) -> Process {
    let server = net.client.start(&mut command(&format!(
        "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --leasefile-ro \
         --interface={CABLE} --dhcp-authoritative --dhcp-range={address},{address},2m"
    )));
    server.wait_for_log("IP range");
    server
}

#[test]
#[ignore = "needs udhcpc, dnsmasq and ip"]
fn an_unmodified_client_gets_renews_and_changes_its_lease() {
    isolated(|| {
        let net = Network::model().without_addresses().start();
        let mut service = Client::connect(CONTROL_SOCKET.as_ref()).unwrap();
        let mut await_lease = |lease: &str| {
            await_network(&mut service, |network| {
                let v4 = network.addresses.iter().filter(|net| net.addr().is_ipv4());
                v4.map(ToString::to_string).eq([lease])
            });
            check_kernel_reaches(&net.client, CLIENT_V4);
        };
        fs::write("/run/script", SCRIPT).unwrap();
        fs::set_permissions("/run/script", fs::Permissions::from_mode(0o755)).unwrap();

        let server = serve(&net, "192.0.2.50");
        let client = net
            .server
            .start(&mut command("udhcpc -f -T 1 -A 1 -i usnet0 -s /run/script"));
        await_lease("192.0.2.50/24");
        client.signal(Signal::USR1);
        client.wait_for_log("event renew 192.0.2.50");

        server.kill();
        let _server = serve(&net, "192.0.2.60");
        client.signal(Signal::USR1);
        await_lease("192.0.2.60/24");
    });
}

fn message(operation: u8, transaction: u8) -> [u8; 300] {
    let mut message = [0; 300];
    (message[0], message[7]) = (operation, transaction);
    message
}

/// A client rebinds when most of its lease has passed, which is too long to wait for.
#[test]
fn only_the_answer_to_a_broadcast_rebinding_passes() {
    isolated(|| {
        let net = Network::start();
        let bind = |port| {
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap();
            socket.set_broadcast(true).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket
        };
        let (client, server) = (bind(68), net.client.run(|| bind(67)));
        let everybody = Route::on_link(
            net.client.link(CABLE).index,
            "255.255.255.255/32".parse().unwrap(),
        );
        net.client.netlink().add_route(&everybody).unwrap();
        for (transaction, answer_to) in [(1, SERVER_V4), (2, Ipv4Addr::BROADCAST)] {
            let request = message(REQUEST, transaction);
            client.send_to(&request, (Ipv4Addr::BROADCAST, 67)).unwrap();
            server.recv(&mut [0; 300]).unwrap();
            for answered in [99, transaction] {
                let reply = message(REPLY, answered);
                server.send_to(&reply, (answer_to, 68)).unwrap();
            }
            let mut first = [0; 300];
            client.recv(&mut first).unwrap();
            assert_eq!(first, message(REPLY, transaction));
        }
    });
}
