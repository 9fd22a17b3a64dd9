use std::io::{ErrorKind, Read};

use super::*;

#[test]
#[ignore = "needs ip"]
fn filters_and_bans_hold_on_a_second_link() {
    isolated(|| {
        for shield in [false, true] {
            Host::new("server").run(|| {
                let bridge = Bridge::new();
                let filter = "[[filter]]\ndeny = '2001:db8:100::2'";
                let config =
                    format!("nic = 'tap:a'\nworkers = 2\nshield = {shield}{WITH_VLAN}\n{filter}");
                let daemon = start_daemon(&config, &bridge.0, &["a"]);
                bridge.plug("a");
                let _service = start_echoes();
                check_firewall(&bridge.host(Some(100), &VLAN_PEER));
                daemon.kill();
            });
        }
    });
}

fn check_firewall(peer: &Host) {
    let streams = [KERNEL_PORT, SERVICE_PORT].map(|port| peer.connect(at("192.0.2.129", port)));
    streams.iter().for_each(|stream| check_echo(stream, 1, 100));

    let denied = peer.run(|| std::net::UdpSocket::bind(at("2001:db8:100::2", 0)).unwrap());
    denied.send_to(b"", at("2001:db8:100::1", 7)).unwrap();
    eventually("a filtered datagram", || status()["drops"]["filtered"] != 0);

    // The connections are idle, so their resets have to find the link by themselves.
    cli("ban 192.0.2.130");
    for mut stream in streams {
        let error = stream.read(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    cli("unban 192.0.2.130");
    check_echoes(peer, &["192.0.2.129"]);
}
