//! Services that die or hang, and things that are missing.

use std::fs;
use std::net::{self, SocketAddr};

use usnet_hw_tests::*;

#[test]
fn a_killed_service_frees_its_port_at_once() {
    isolated(|| {
        let net = Network::start();
        for round in 0..20 {
            let service = net.echo_service(7);
            let to = SocketAddr::from((SERVER_V4, 7));
            let stream = net.client.run(|| net::TcpStream::connect(to)).unwrap();
            check_echo(&stream, round, 1000);
            service.kill();
        }
    });
}

#[test]
fn a_stopped_service_costs_the_others_nothing() {
    isolated(|| {
        let net = Network::start();
        let [stopped, _running] = [7001, 7002].map(|port| net.echo_service(port));
        let waiting = net.client.connect((SERVER_V4, 7001));
        let running = net.client.connect((SERVER_V4, 7002));
        let kernels = net.server.connect(net.client.kernel_echo((CLIENT_V4, 7)));
        let (cable, usnet0) = (net.cable(), net.usnet0());
        let flood = net.frame(&packet::syn((CLIENT_V4, 9), (SERVER_V4, 7001)));
        let datagrams = net::UdpSocket::bind("0.0.0.0:0").unwrap();
        datagrams.send_to(b"", (CLIENT_V4, 9)).unwrap();
        let kernel = SocketAddr::from((SERVER_V4, datagrams.local_addr().unwrap().port()));

        stopped.pause();
        // Far more than its ring holds. Nothing resends a datagram, so a lost one would show.
        for round in 0..100 {
            (0..100).for_each(|_| cable.send(&flood));
            let datagram = format!("datagram {round}.");
            cable.send(&net.frame(&packet::udp((CLIENT_V4, 9), kernel, datagram.as_bytes())));
            usnet0.expect(&datagram, |frame| {
                packet::contains(frame, datagram.as_bytes())
            });
            check_echo(&running, round, 1000);
        }
        check_echo(&running, 1, 2_000_000);
        check_echo(&kernels, 2, 2_000_000);

        let status = net.status();
        let services = status["services"].as_array().unwrap();
        assert_eq!(services.len(), 2, "{status:#}");
        for service in services {
            let dropped = service["received"]["dropped"].as_u64().unwrap();
            assert_eq!(dropped > 0, service["pid"] == stopped.pid(), "{status:#}");
        }
        stopped.resume();
        check_echo(&waiting, 3, 100_000);
    });
}

#[test]
fn without_a_daemon_binding_fails_and_names_the_socket() {
    isolated(|| {
        let error = usnet_sockets::TcpListener::bind("0.0.0.0:7").unwrap_err();
        assert!(error.to_string().contains(CONTROL_SOCKET), "{error}");
        usnet_sockets::TcpListener::bind("127.0.0.1:7").unwrap();

        let mut example = command("example-echo 0.0.0.0:7007");
        let line = refusal(&Host::here(), example.env("USNET_SOCKET", "/run/elsewhere"));
        assert!(line.contains("/run/elsewhere"), "{line}");
    });
}

#[test]
fn a_bad_start_gets_one_line_and_configures_nothing() {
    isolated(|| {
        fs::write("/run/file", "").unwrap();
        for (flags, cause) in [
            ("--nic ffff:ff:1f.7 --address 192.0.2.1/24", "ffff:ff:1f.7"),
            ("--nic floppy:a", "floppy"),
            ("--nic model:cable --adress 192.0.2.1/24", "--adress"),
            ("--nic model:cable --address 192.0.2.300/24", "192.0.2.300"),
            ("--nic model:cable --kernel-port tcp:99999", "99999"),
            (
                "--nic model:cable --address 192.0.2.1/24 --gateway 198.51.100.1",
                "198.51.100.1",
            ),
            (
                "--nic model:cable --address 192.0.2.1/24 --socket /run/file/control",
                "/run/file",
            ),
        ] {
            let line = refusal(&Host::here(), &mut command(&format!("usnetd run {flags}")));
            assert!(line.contains(cause), "{flags}: {line}");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_start_without_permission_says_what_is_needed() {
    isolated(|| {
        let mut daemon = command("usnetd run --nic model:cable --address 192.0.2.1/24");
        let line = refusal(&Host::here().as_user(1234, 1234), &mut daemon);
        assert!(line.contains("root"), "{line}");
    });
}

#[test]
fn a_cable_that_is_down_only_counts_drops() {
    isolated(|| {
        for cable in [Network::model, Network::tap] {
            Host::new("server").run(|| {
                let net = cable().start();
                let service = net.server.spawn(|| {
                    let listener = usnet_sockets::TcpListener::bind("0.0.0.0:7").unwrap();
                    ready();
                    let (stream, _) = listener.accept().unwrap();
                    tell(&"accepted");
                    hear::<()>();
                    send_pattern(stream, 1, 1_000_000);
                });
                let stream = net.client.connect((SERVER_V4, 7));
                service.hear::<String>();

                let drops = || net.status()["drops"]["link_down"].as_u64().unwrap_or(0);
                let before = drops();
                net.set_cable(false);
                service.tell(&());
                eventually("a counted drop", || drops() > before);
                net.set_cable(true);
                expect_pattern(&stream, 1, 1_000_000);
            });
        }
    });
}

/// The one line with which a program refuses to start, having left the host as it was.
#[track_caller]
fn refusal(host: &Host, command: &mut std::process::Command) -> String {
    let program = host.start(command);
    let (status, log) = (program.wait(), program.log());
    assert!(matches!(status.code(), Some(1 | 2)), "{status}: {log}");
    assert_eq!(log.lines().count(), 1, "{log}");
    assert_eq!(
        host.netlink().links().unwrap().len(),
        1,
        "an interface is left"
    );
    assert!(!fs::exists(CONTROL_SOCKET).unwrap());
    log
}
