//! `macvtap:IFACE`, on one end of a veth pair. Only root may open a macvtap's device.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};

use super::*;

const FLAGS: &str = "--nic macvtap:eth0 --kernel-port udp:7 --user 900";

/// Gives this host a configured `eth0`, and returns the host at its other end.
pub(super) fn cabled_client() -> Host {
    let (server, client) = (Host::here(), Host::new("client"));
    server.join("eth0", &client, CABLE);
    server.configure("eth0", &["192.0.2.1/25", "2001:db8::1/64"]);
    client.configure(
        CABLE,
        &[
            "192.0.2.2/25",
            "2001:db8::2/64",
            "192.0.2.200/32",
            "2001:db8:1::1/128",
        ],
    );
    for gateway in [CLIENT_V4.into(), CLIENT_V6.into()] {
        let mut route = Route::default_via(server.link("eth0").index, gateway);
        route.metric = 100;
        server.netlink().add_route(&route).unwrap();
    }
    client
}

pub(super) fn state() -> (Vec<String>, Vec<String>, [String; 2]) {
    let sysctls = ["ipv4/conf/eth0/rp_filter", "ipv6/conf/eth0/disable_ipv6"];
    let read = |name| fs::read_to_string(format!("/proc/sys/net/{name}")).unwrap();
    (interfaces(), configuration("eth0"), sysctls.map(read))
}

#[test]
#[ignore = "needs root"]
fn an_interface_is_taken_over_and_given_back() {
    isolated(|| {
        let client = cabled_client();
        let ssh = Host::here().kernel_echo((SERVER_V4, 22));
        let before = state();

        let daemon = start_daemon(&format!("{FLAGS} --cleanup-on-exit"));
        let second = complaint(&Host::here(), "run --nic macvtap:eth0 --socket /run/second");
        assert!(second.contains("stop it first"), "{second}");
        for far in FAR {
            check_kernel_reaches(&client, far.parse::<IpAddr>().unwrap());
        }
        assert!(is_refused(&client, ssh));
        stop(&daemon);
        assert_eq!(state(), before);
        check_echo(&client.connect(ssh), 1, 1000);

        start_daemon(FLAGS).kill();
        Host::here()
            .start(&mut command("usnetd unbind macvtap:eth0"))
            .finish();
        assert_eq!(state(), before);
        check_kernel_reaches(&client, CLIENT_V6);
    });
}

#[test]
#[ignore = "needs root"]
fn nothing_goes_round_the_switch_whether_it_runs_was_stopped_or_was_killed() {
    isolated(|| {
        let client = cabled_client();
        let before = state();
        let (open, closed) = (
            UdpSocket::bind("[::]:7").unwrap(),
            UdpSocket::bind("[::]:9").unwrap(),
        );
        open.set_read_timeout(Some(PATIENCE)).unwrap();
        closed.set_nonblocking(true).unwrap();
        let sender = client.run(|| UdpSocket::bind("[::]:0").unwrap());
        sender.set_broadcast(true).unwrap();
        let send = |port| {
            let broadcast = Ipv4Addr::new(192, 0, 2, 127);
            for to in [SERVER_V4.into(), IpAddr::from(SERVER_V6), broadcast.into()] {
                sender.send_to(b"hello", (to, port)).unwrap();
            }
        };

        let daemon = start_daemon(FLAGS);
        check_kernel_reaches(&client, CLIENT_V4);
        check_kernel_reaches(&client, CLIENT_V6);
        send(9);
        daemon.kill();
        send(9);
        stop(&start_daemon(FLAGS));
        send(9);
        // Nor does a start that fails open the kernel.
        let mut unable = command(&format!("usnetd run {FLAGS} --cpus 1000"));
        assert!(!Host::here().output(&mut unable).status.success());
        send(9);
        let daemon = start_daemon(&format!("{FLAGS} --cleanup-on-exit"));
        send(7);
        open.recv(&mut [0; 8]).unwrap();
        assert!(closed.recv(&mut [0; 8]).is_err());
        stop(&daemon);
        assert_eq!(state(), before);
    });
}
