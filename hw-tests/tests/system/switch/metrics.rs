//! `--metrics`, as scrapers meet it.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::{Pid, kill_process};

use super::*;

const REQUEST: &[u8] = b"GET /metrics HTTP/1.1\r\nHost: server\r\n\r\n";

/// The response, or as much of it as came.
fn ask(host: &Host, to: impl Into<SocketAddr>, request: &[u8]) -> String {
    let (to, mut response) = (to.into(), String::new());
    if let Ok(mut stream) = host.run(|| TcpStream::connect_timeout(&to, PATIENCE)) {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let _ = stream.write_all(request);
        let _ = stream.read_to_string(&mut response);
    }
    response
}

/// Waits for a page that has `text`.
fn scrape(host: &Host, to: impl Into<SocketAddr> + Copy, text: &str) -> String {
    eventually_some(text, || {
        let response = ask(host, to, REQUEST);
        let (head, page) = response.split_once("\r\n\r\n")?;
        assert!(head.contains(&format!("Content-Length: {}\r\n", page.len())));
        (head.starts_with("HTTP/1.1 200") && page.contains(text)).then(|| page.into())
    })
}

fn exporter() -> Option<(Pid, String)> {
    process("usnetd-metrics")
}

/// The process id and the `/proc` status of a living process with this name.
fn process(name: &str) -> Option<(Pid, String)> {
    std::fs::read_dir("/proc").unwrap().find_map(|entry| {
        let path = entry.ok()?.path();
        let pid = Pid::from_raw(path.file_name()?.to_str()?.parse().ok()?)?;
        let status = std::fs::read_to_string(path.join("status")).ok()?;
        let is_it = status.starts_with(&format!("Name:\t{name}")) && !status.contains("zombie");
        is_it.then_some((pid, status))
    })
}

#[test]
fn scrapers_on_the_wire_meet_neither_the_daemon_nor_the_kernel() {
    isolated(|| {
        let net = Network::tap().args("--metrics [::]:910").start();
        scrape(&net.server, ([127, 0, 0, 1], 910), "usnet_link_up");
        let usnet0 = net.usnet0();
        scrape(&net.client, (SERVER_V6, 910), "usnet_link_up");
        let echo = net.echo_service(7);
        check_echo(&net.client.connect((SERVER_V4, 7)), 1, 10);
        echo.kill();
        scrape(
            &net.client,
            (SERVER_V4, 910),
            "uid=\"0\",event=\"accepts\"} 1\n",
        );
        packet::assert_only_link_upkeep(&usnet0.drain());
        let (_, status) = exporter().unwrap();
        for line in ["Seccomp:\t2", "CapPrm:\t0000000000000000", "NoNewPrivs:\t1"] {
            assert!(status.contains(line), "{status}");
        }
    });
}

#[test]
fn the_exporter_outlasts_bad_scrapers_returns_if_killed_and_leaves_with_the_daemon() {
    isolated(|| {
        let mut net = Network::tap().args("--metrics 192.0.2.1:9100").start();
        let address = (SERVER_V4, 9100);
        scrape(&net.client, address, "usnet_link_up");
        let (first, _) = exporter().unwrap();
        let silent = Vec::from_iter((0..100).map(|_| net.client.connect(address)));
        assert!(ask(&net.client, address, b"\x16\x03\x01\0\0").starts_with("HTTP/1.1 400"));
        assert!(ask(&net.client, address, &[b'G'; 9000]).starts_with("HTTP/1.1 431"));
        assert!(ask(&net.client, address, REQUEST).starts_with("HTTP/1.1 200"));
        assert_eq!((&silent[0]).read(&mut [0]).unwrap(), 0);
        assert_eq!(exporter().unwrap().0, first);

        kill_process(first, Signal::KILL).unwrap();
        eventually("another", || exporter().is_some_and(|it| it.0 != first));
        scrape(&net.client, address, "usnet_link_up");
        net.kill_daemon();
        eventually("the exporter's end", || exporter().is_none());

        // A squatter must not keep the host off the network.
        let squatter = net
            .server
            .run(|| TcpListener::bind("0.0.0.0:9100").unwrap());
        net.start_daemon();
        net.daemon()
            .wait_for_log("cannot serve metrics at 192.0.2.1:9100");
        drop(squatter);
        scrape(&net.client, address, "usnet_link_up");
    });
}

#[test]
fn a_hung_exporter_is_replaced_and_the_next_ends_cleanly_by_itself() {
    isolated(|| {
        let net = Network::tap().args("--metrics :9100").start();
        scrape(&net.client, (SERVER_V4, 9100), "usnet_link_up");
        let (hung, _) = exporter().unwrap();
        kill_process(hung, Signal::STOP).unwrap();
        eventually("another", || exporter().is_some_and(|it| it.0 != hung));
        scrape(&net.client, (SERVER_V4, 9100), "usnet_link_up");

        // Otherwise the launcher would often kill it first.
        kill_process(process("usnetd-launcher").unwrap().0, Signal::KILL).unwrap();
        net.daemon().signal(Signal::KILL);
        eventually("the exporter's end", || exporter().is_none());
        net.daemon().wait();
        let log = net.daemon().log();
        assert!(
            !log.contains("sandbox forbids") && !log.contains("has gone"),
            "{log}"
        );
    });
}

#[test]
fn settings_without_an_exporter_keep_the_deprecated_metric() {
    isolated(|| {
        let page = Network::tap().start().cli("metrics");
        assert!(page.contains("\nusnet_link_bits_per_second 1"), "{page}");
    });
}

#[test]
fn the_kernel_serves_a_port_that_the_operator_has_opened_to_it() {
    isolated(|| {
        let net = Network::tap()
            .args("--metrics :9100 --kernel-port tcp:9100")
            .start();
        scrape(&net.client, (SERVER_V4, 9100), "usnet_link_up");
    });
}

#[test]
fn an_address_that_the_host_lacks_stops_a_first_start() {
    isolated(|| {
        let line = "usnetd run --nic tap:wire --address 192.0.2.1/24 --metrics 192.0.2.7:9100";
        let output = Host::new("server").output(&mut command(line));
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && log.contains("cannot serve metrics"),
            "{log}"
        );
    });
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_and_the_alert_rules() {
    isolated(|| {
        let net = Network::tap()
            .shield()
            .args("--metrics 127.0.0.1:9100")
            .start();
        // Escaped, the first two look the same.
        let _stacks = [&b"a\nb"[..], b"a\\nb", b"\"} 1\xff\\"].map(|name| {
            std::fs::write("/proc/self/comm", name).unwrap();
            let stack = usnet_sockets::StackBuilder::default().control_socket(CONTROL_SOCKET);
            stack.build().unwrap()
        });
        let page = scrape(&net.server, ([127, 0, 0, 1], 9100), "program=\"\\\"} 1");
        let mut series = std::collections::HashSet::new();
        for line in page.lines().filter(|line| !line.starts_with('#')) {
            assert!(
                series.insert(line.rsplit_once(' ').unwrap().0),
                "{line} twice"
            );
        }
        std::fs::write("/run/page", &page).unwrap();
        let dist = concat!(env!("CARGO_MANIFEST_DIR"), "/../switch/dist");
        std::fs::write("/run/printed", net.cli("metrics")).unwrap();
        let checks = "promtool check metrics < /run/page && promtool check metrics < /run/printed \
            && promtool check rules alerts.yml && promtool test rules alerts.test.yml";
        (net.server
            .start(command("sh -c").arg(checks).current_dir(dist)))
        .finish();

        let rules = std::fs::read_to_string(format!("{dist}/alerts.yml")).unwrap();
        let expressions = rules.lines().filter(|line| line.contains("expr:"));
        for word in expressions.flat_map(|line| line.split([' ', '(', '[', '{', '}'])) {
            let is_ours =
                word.starts_with("usnet_") || word.contains("=\"") && !word.contains("job");
            assert!(!is_ours || page.contains(word), "{word} is not exported");
        }
    });
}
