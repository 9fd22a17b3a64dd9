//! `[[filter]]`, `usnetd open` and `usnetd close`.

use std::fs;

use serde_json::json;

use super::bans::attempt;
use super::*;

const CONFIG: &str = "/run/usnetd.toml";

fn start(config: &str, flags: &str) -> Network {
    fs::write(CONFIG, config).unwrap();
    let flags = format!("--config {CONFIG} {flags}");
    Network::model().args(&flags).start()
}

fn reload(net: &Network, config: &str) {
    let count = || net.daemon().log().matches("reloaded the settings").count();
    let before = count();
    fs::write(CONFIG, config).unwrap();
    net.daemon().signal(Signal::HUP);
    eventually("the reload", || count() > before);
}

fn hold_for_everybody_across_a_reload(flags: &str) {
    let config =
        |rule| format!("kernel-port = 'ssh'\n[[filter]]\nports = ['7/tcp', 'TCP:22']\n{rule}");
    let net = start(&config("allow = '192.0.2.0/24'"), flags);
    let _service = net.echo_service(7);
    net.server
        .kernel_echo((std::net::Ipv6Addr::UNSPECIFIED, 22));
    let streams = [7, 22].map(|port| net.client.connect(V4.server(port)));
    for port in [7, 22] {
        await_drop(
            &net,
            "filtered",
            &packet::syn(V6.client(9), V6.server(port)),
        );
    }
    reload(&net, &config("deny = '192.0.2.66'"));
    streams.iter().for_each(|stream| check_echo(stream, 1, 100));
    check_echo(&net.client.connect(V6.server(22)), 2, 100);
    let denied = packet::syn((ip("192.0.2.66"), 9), V4.server(22));
    await_drop(&net, "filtered", &denied);
    assert!(
        net.cli("status")
            .contains("tcp:7, tcp:22: deny 192.0.2.66/32")
    );

    // Without ports it shuts everybody out, and the host can still call out.
    reload(&net, "[[filter]]\nallow = []");
    await_drop(&net, "filtered", &packet::syn(V4.client(9), V4.server(7)));
    let far = net.client.kernel_echo(V4.client(0));
    check_echo(&net.server.connect(far), 3, 100);
    check_echo(&usnet_sockets::TcpStream::connect(far).unwrap(), 4, 100);
}

#[test]
fn filters_hold_for_services_and_the_kernel_across_a_reload() {
    isolated(|| hold_for_everybody_across_a_reload(""));
}

#[test]
fn filters_hold_for_the_shield_across_a_reload() {
    isolated(|| hold_for_everybody_across_a_reload("--shield"));
}

#[test]
fn all_workers_share_one_rate_for_each_peer() {
    isolated(|| {
        let net = start(
            "[[filter]]\nnew-per-second = 1",
            "--workers 4 --closed drop",
        );
        let (cable, began) = (net.cable(), std::time::Instant::now());
        for (peer, ports) in [("192.0.2.66", 1..201), ("192.0.2.67", 1..2)] {
            for port in ports {
                cable.send(&net.frame(&packet::syn((ip(peer), port), V4.server(80))));
            }
        }
        let passed = eventually_some("every request's verdict", || {
            let drops = all_drops(&net);
            let [passed, limited] = ["closed_port", "rate_limited"].map(|it| drops[it].as_u64());
            passed.filter(|passed| Some(201 - passed) == limited)
        });
        assert!(
            (2..=2 + began.elapsed().as_secs()).contains(&passed),
            "{passed}"
        );
    });
}

#[test]
fn opened_ports_outlive_a_reload_and_not_a_restart() {
    isolated(|| {
        let config = "kernel-port = ['tcp:22', 'tcp:1000-61000']";
        let mut net = start(config, "");
        for port in [22, 80, 81, 61_000] {
            net.server
                .kernel_echo((std::net::Ipv6Addr::UNSPECIFIED, port));
        }
        let ports = |net: &Network| net.status()["kernel"]["ports"].take();
        assert_refused(&net.client, V4.server(80));
        net.cli("open 80/tcp --from 192.0.2.0/24 --for 1h");
        net.cli("open TCP:81 --for 1s");
        net.daemon().wait_for_log(") opened tcp:81 for 1s");
        net.daemon()
            .wait_for_log("the opening of tcp:81 has run out");
        assert_refused(&net.client, V4.server(81));
        assert_refused(&net.client, V6.server(80));
        assert!(
            net.cli("status")
                .contains("Opened     tcp:80:192.0.2.0/24 for ")
        );

        let stream = net.client.connect(V4.server(22));
        net.cli("close tcp:ssh tcp:2000");
        assert_refused(&net.client, V4.server(22));
        check_echo(&stream, 1, 100);
        let left = ["tcp:1000-1999", "tcp:2001-61000", "tcp:80:192.0.2.0/24"];
        assert_eq!(ports(&net), json!(left));
        reload(&net, config);
        for port in [22, 80, 61_000] {
            check_echo(&net.client.connect(V4.server(port)), 2, 100);
        }
        // Linux gives this connection a port in the range.
        let far = net.client.kernel_echo(V4.client(0));
        let outgoing = usnet_sockets::TcpStream::connect(far).unwrap();
        check_echo(&outgoing, 3, 100);

        let _service = net.echo_service(7);
        let (succeeded, errors) = attempt(&net.server, &mut command("usnetd open tcp:1-9"));
        assert!(
            !succeeded && errors.contains("in use by a service"),
            "{errors}"
        );
        net.kill_daemon();
        net.start_daemon();
        assert_eq!(ports(&net), json!(["tcp:22", "tcp:1000-61000"]));
        check_echo(&net.client.connect(V4.server(61_000)), 4, 100);
        check_echo(&outgoing, 5, 100);
    });
}

#[test]
fn a_range_waits_for_services_to_come_back_after_a_restart() {
    isolated(|| {
        let mut net = start("kernel-port = 'tcp:1000-61000'", "");
        net.kill_daemon();
        net.start_daemon();
        let (cable, segment) = (
            net.cable(),
            craft::tcp(V4.client(9), V4.server(40_000), craft::ACK, &[], &[]),
        );
        let frame = net.frame(&segment);
        eventually("the kernel's reset", || {
            cable.send(&frame);
            let mut frames = cable.drain().into_iter();
            frames.any(|it| !packet::is_link_upkeep(&it) && craft::transport(&it).0 == TCP)
        });
        // By the daemon's own clock, so a slow machine only makes this longer.
        let uptime = net.status()["uptime_seconds"].as_f64().unwrap();
        assert!(uptime >= 1.0, "{uptime}");
    });
}

#[test]
fn closing_the_port_of_ones_own_login_is_warned_of() {
    isolated(|| {
        let net = start("kernel-port = 'tcp:20-30'", "");
        let login = (net.server).with_env("SSH_CONNECTION", "198.51.100.7 40000 192.0.2.1 22");
        for (port, is_own) in [(21, false), (22, true)] {
            let (succeeded, errors) =
                attempt(&login, &mut command(&format!("usnetd close tcp:{port}")));
            assert!(succeeded, "{errors}");
            assert_eq!(errors.contains("logged in by SSH"), is_own, "{errors}");
        }
    });
}
