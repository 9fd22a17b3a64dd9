//! The daemon as a part of its host: interfaces, routes, settings, privileges.

mod confinement;
mod devices;
mod dhcp;
mod lifecycle;
mod macvtap;
mod records;
mod trials;
mod tunnels;
mod upkeep;

use std::net::{IpAddr, SocketAddr, TcpStream};

use usnet_channel::control::Client;
use usnet_hw_tests::*;
use usnet_tapdev::{Netlink, Route};

/// Addresses that only a default route leads to, once the IPv4 network is a /25.
const FAR: [&str; 2] = ["192.0.2.200", "2001:db8:1::1"];

/// An interface's addresses and routes, sorted, without those that Linux makes by itself.
fn configuration(interface: &str) -> Vec<String> {
    let mut netlink = Netlink::open().unwrap();
    let Some(link) = netlink.find_link(interface).unwrap() else {
        return Vec::new();
    };
    let addresses = netlink.addresses().unwrap().into_iter();
    let addresses = addresses.filter(|address| address.link == link.index);
    let routes = netlink.routes().unwrap().into_iter();
    let routes =
        routes.filter(|route| route.link == Some(link.index) && route.protocol != Route::BY_KERNEL);
    let mut lines: Vec<String> = addresses
        .map(|address| address.net.to_string())
        .filter(|text| !text.starts_with("fe80"))
        .chain(routes.map(|route| format!("{route} metric {}", route.metric)))
        .collect();
    lines.sort();
    lines
}

fn interfaces() -> Vec<String> {
    let links = Netlink::open().unwrap().links().unwrap();
    links.into_iter().map(|link| link.name).collect()
}

/// Checks that the server's kernel can talk to `peer` on the `client` host.
fn check_kernel_reaches(client: &Host, peer: impl Into<IpAddr>) {
    let echo = client.kernel_echo((peer.into(), 0));
    check_echo(&Host::here().connect(echo), 1, 200_000);
}

fn is_refused(client: &Host, server: SocketAddr) -> bool {
    let attempt = client.run(|| TcpStream::connect_timeout(&server, PATIENCE));
    attempt.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}

/// Runs a `usnetd` command that must fail, and returns its one line of complaint.
fn complaint(host: &Host, arguments: &str) -> String {
    let output = host.output(&mut command(&format!("usnetd {arguments}")));
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{}: {errors}",
        output.status
    );
    assert_eq!(errors.lines().count(), 1, "{errors}");
    errors
}

/// Starts a daemon outside a [`Network`], and waits until it is ready.
fn start_daemon(flags: &str) -> Process {
    let daemon = Host::here().start(&mut command(&format!("usnetd run {flags}")));
    eventually("the daemon", || {
        assert!(daemon.is_running(), "{}", daemon.log());
        Client::connect(CONTROL_SOCKET.as_ref()).is_ok()
    });
    daemon
}

fn stop(daemon: &Process) {
    daemon.signal(Signal::TERM);
    daemon.finish();
}

/// Waits until the daemon has told `client` of a network for which `condition` holds.
fn await_network(client: &mut Client, condition: impl Fn(&usnet_channel::Network) -> bool) {
    eventually("news of the network", || {
        client.take_change().unwrap();
        condition(client.network())
    });
}
