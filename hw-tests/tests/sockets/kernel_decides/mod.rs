//! A service's packet goes where the same packet of a kernel socket would.
//!
//! ```text
//!  client ─┬─ cable ─── usnet0 ─┐
//!          ├─ cable1 ── usnet1 ─┼─ server
//!          └─ tunnel ── vpn0 ───┘
//! ```

mod cases;
mod differential;
mod late_answers;
mod probes;
mod setups;
mod vpns;

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;

use usnet_channel::control::Client;
use usnet_hw_tests::*;

const SECOND_LINK: &str = r#"
[[link]]
interface = "usnet1"
nic = "tap:cable1"
address = ["198.51.100.1/26", "2001:db8:1::1/64"]
"#;

/// Runs `ip` on `host` for each line, and returns whether they all succeeded.
fn try_ip(host: &Host, family: &str, lines: &str) -> bool {
    // A group of next hops has no family.
    let (groups, others): (Vec<_>, _) = lines.lines().partition(|it| it.contains(" group "));
    let batches = [(family, others), ("", groups)].into_iter();
    let outcomes = batches
        .filter(|(_, lines)| !lines.is_empty())
        .map(|(family, lines)| {
            fs::write("/run/batch", lines.join("\n")).unwrap();
            let line = format!("ip {family} -force -batch /run/batch");
            host.output(&mut command(&line)).status.success()
        });
    outcomes.filter(|has_succeeded| !has_succeeded).count() == 0
}

/// Changes the server, and waits until the daemon has heard.
#[track_caller]
fn change(net: &Network, family: &str, lines: &str) {
    assert!(try_ip(&net.server, family, lines), "{lines}");
    await_daemon();
}

/// The daemon reads the kernel's notices before it answers about a route.
fn await_daemon() {
    let packet = serde_json::json!({"destination": "192.0.2.2", "protocol": 6});
    let query = serde_json::json!({"type": "route", "packet": packet});
    let mut client = Client::connect(Path::new(CONTROL_SOCKET)).unwrap();
    client.call(&query, &[]).unwrap();
}

/// The server has a second link, and a VPN that usnetd does not serve.
fn network() -> Network {
    fs::write("/run/links.toml", SECOND_LINK).unwrap();
    Host::here().sysctl("net.ipv6.conf.default.accept_dad", "0");
    let net = Network::tap().args("--config /run/links.toml").start();
    let cable = net.server.link("cable1").index;
    (net.server
        .netlink()
        .move_to_namespace(cable, net.client.as_fd()))
    .unwrap();
    (net.client).configure("cable1", &["198.51.100.2/26", "2001:db8:1::2/64"]);
    net.server.join("vpn0", &net.client, "tunnel");
    net.client.configure("tunnel", &[]);
    (net.server).configure("vpn0", &["198.51.100.65/28", "2001:db8:2::1/64"]);
    for interface in ["usnet1", "vpn0"] {
        eventually("link", || net.server.link(interface).carrier);
    }
    change(&net, "", "link set vpn0 arp off");
    net
}
