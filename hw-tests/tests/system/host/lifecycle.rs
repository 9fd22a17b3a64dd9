//! Starting, reloading, restarting and cleaning up.

use std::fs;
use std::os::unix::net::UnixDatagram;

use super::*;

const FLAGS: &str = "--nic tap:cable --address 192.0.2.1/24 --gateway 192.0.2.2";

#[test]
fn a_failed_start_says_why_in_one_line_and_leaves_nothing() {
    isolated(|| {
        let host = Host::here();
        for (flags, expected) in [
            ("--nic ffff:ff:1f.7", "no PCI device"),
            ("--nic macvtap:absent", "no interface absent"),
            ("--nic macvtap:lo", "not an Ethernet interface"),
            ("--nic tap:cable --adress 192.0.2.1/24", "'--address'"),
            (
                "--nic tap:cable --config /run/absent.toml",
                "/run/absent.toml",
            ),
            ("--nic model:cable --interface lo", "not a plain TAP"),
            (
                &format!("{FLAGS} --socket /proc/absent/control"),
                "/proc/absent",
            ),
        ] {
            let line = complaint(&host, &format!("run {flags}"));
            assert!(line.contains(expected), "{line}");
            assert_eq!(interfaces(), ["lo"], "{flags}");
        }
    });
}

#[test]
fn the_interface_outlives_the_daemon_until_it_is_unbound() {
    isolated(|| {
        let host = Host::here();
        let daemon = start_daemon(FLAGS);
        let before = configuration(KERNEL_INTERFACE);
        assert!(complaint(&host, "unbind tap:cable").contains("stop it first"));
        complaint(
            &host,
            "run --nic tap:second --socket /run/second --address 192.0.2.3/24",
        );
        assert_eq!(configuration(KERNEL_INTERFACE), before);
        daemon.kill();
        assert_eq!(configuration(KERNEL_INTERFACE), before);

        // A failed restart with other settings changes nothing, and a good one adds nothing.
        let other = "--nic tap:cable --address 192.0.2.5/24 --gateway 192.0.2.6";
        let failed = format!("usnetd run {other} --socket /proc/absent/control");
        assert!(!host.output(&mut command(&failed)).status.success());
        assert_eq!(configuration(KERNEL_INTERFACE), before);
        stop(&start_daemon(FLAGS));
        assert_eq!(configuration(KERNEL_INTERFACE), before);

        stop(&start_daemon(other));
        let expected = [
            "0.0.0.0/0 via 192.0.2.6 metric 0",
            "192.0.2.0/24 metric 0",
            "192.0.2.5/24",
        ];
        assert_eq!(configuration(KERNEL_INTERFACE), expected);
        host.start(&mut command("usnetd unbind tap:cable")).finish();
        assert_eq!(interfaces(), ["lo"]);
    });
}

#[test]
fn a_reload_opens_and_closes_ports_and_drops_no_connection() {
    isolated(|| {
        let write = |text| fs::write("/run/usnetd.toml", text).unwrap();
        write("kernel-port = 'tcp:22'");
        let net = Network::tap().args("--config /run/usnetd.toml").start();
        let [ssh, web] = [22, 80].map(|port| net.server.kernel_echo((SERVER_V4, port)));
        let session = net.client.connect(ssh);
        assert!(is_refused(&net.client, web));

        write("\nkernel-prot = 'tcp:80'");
        net.daemon().signal(Signal::HUP);
        net.daemon().wait_for_log("/run/usnetd.toml:2: unknown key");
        check_echo(&net.client.connect(ssh), 1, 1000);

        write("kernel-port = 'tcp:80'");
        net.daemon().signal(Signal::HUP);
        check_echo(&net.client.connect(web), 2, 1000);
        eventually("the old port to close", || is_refused(&net.client, ssh));
        check_echo(&session, 3, 1000);
    });
}

#[test]
fn the_service_manager_hears_of_readiness_life_and_the_end() {
    isolated(|| {
        let manager = UnixDatagram::bind("/run/notify").unwrap();
        manager.set_read_timeout(Some(PATIENCE)).unwrap();
        let next = || {
            let mut message = [0; 64];
            let len = manager.recv(&mut message).unwrap();
            String::from_utf8_lossy(&message[..len]).trim().to_owned()
        };
        let host = Host::here().with_env("NOTIFY_SOCKET", "/run/notify");
        let host = host.with_env("WATCHDOG_USEC", "300000");
        let daemon = host.start(&mut command(&format!("usnetd run {FLAGS}")));
        assert_eq!(next(), "READY=1");
        Client::connect(CONTROL_SOCKET.as_ref()).unwrap();
        assert_eq!(next(), "WATCHDOG=1");
        stop(&daemon);
        while next() != "STOPPING=1" {}
    });
}
