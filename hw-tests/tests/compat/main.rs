//! What worked with the released version works with today's daemon. `.ci/compat` runs these.

use std::net::{IpAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use usnet_channel::control::Client;
use usnet_hw_tests::*;

/// A file of the released sources, in which the examples have been built.
fn released(path: &str) -> PathBuf {
    let sources = env::var_os("USNET_TEST_RELEASED").expect("run these tests with .ci/compat");
    Path::new(&sources).join(path)
}

fn start_example(net: &Network, name: &str) -> Process {
    let program = released("target/debug/examples").join(name);
    let example = net.server.start(Command::new(program).arg("[::]:7000"));
    example.wait_for_log("listening on");
    example
}

/// Uses enough source ports that every worker gets some.
fn check_both_echo(net: &Network, server: IpAddr) {
    for seed in 0..16 {
        check_echo(&net.client.connect((server, 7000)), seed, 200_000);
        let socket = net.client.run(|| UdpSocket::bind("[::]:0").unwrap());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send_to(b"hello", (server, 7000)).unwrap();
        let mut answer = [0; 16];
        let len = socket.recv(&mut answer).unwrap();
        assert_eq!(&answer[..len], b"hello");
    }
}

fn check_released_services(workers: usize) {
    let flags = format!("--workers {workers}");
    let mut net = Network::model().args(&flags).start();
    let _services = ["echo", "udp_echo"].map(|name| start_example(&net, name));
    check_both_echo(&net, SERVER_V4.into());
    check_both_echo(&net, SERVER_V6.into());

    let connection = net.client.connect((SERVER_V4, 7000));
    check_echo(&connection, 1, 1000);
    net.kill_daemon();
    net.start_daemon();
    check_echo(&connection, 2, 200_000);
}

#[test]
fn released_services_run_on_one_worker_and_outlive_a_restart() {
    isolated(|| check_released_services(1));
}

#[test]
fn released_services_run_on_four_workers_and_outlive_a_restart() {
    isolated(|| check_released_services(4));
}

/// Starts a daemon, and returns the network that it describes to clients.
fn start_daemon(flags: &str) -> (Process, usnet_channel::Network) {
    let daemon = Host::here().start(&mut command(&format!("usnetd run {flags}")));
    let client = eventually_some("the daemon", || {
        assert!(daemon.is_running(), "{}", daemon.log());
        Client::connect(CONTROL_SOCKET.as_ref()).ok()
    });
    (daemon, client.network().clone())
}

fn assert_has(network: &usnet_channel::Network, addresses: &[&str], routes: &[(&str, &str)]) {
    for address in addresses {
        let address = address.parse().unwrap();
        assert!(network.addresses.contains(&address), "{network:?}");
    }
    for (destination, gateway) in routes {
        let wanted = (destination.parse().unwrap(), gateway.parse().ok());
        let mut routes = network.routes.iter();
        let is_there = routes.any(|route| (route.destination, route.gateway) == wanted);
        assert!(is_there, "{network:?}");
    }
}

#[test]
fn the_released_example_config_is_read() {
    isolated(|| {
        let example = fs::read_to_string(released("switch/dist/example.toml")).unwrap();
        let text = format!("user = '900:901'\ncpus = [0]\n{example}");
        fs::write("/run/usnetd.toml", text).unwrap();
        let mut check = command("usnetd run --config /run/usnetd.toml --check");
        let output = Host::here().output(&mut check);
        assert!(output.status.success(), "{output:?}");

        fs::write("/run/usnetd.toml", example).unwrap();
        let (_daemon, network) = start_daemon("--config /run/usnetd.toml --nic tap:cable");
        let routes = [("0.0.0.0/0", "192.0.2.254"), ("::/0", "fe80::1")];
        assert_has(&network, &["192.0.2.1/24", "2001:db8::1/64"], &routes);
    });
}

#[test]
fn every_released_key_is_read() {
    isolated(|| {
        fs::write("/run/usnetd.toml", include_str!("every_key.toml")).unwrap();
        let (_daemon, network) = start_daemon("--config /run/usnetd.toml");
        assert_eq!((&*network.interface, network.mtu), ("usnet7", 1400));
        assert_has(&network, &["192.0.2.1/24"], &[("::/0", "2001:db8::2")]);
        for socket in ["/run/usnetd.socket", "/run/usnetd/unikernel"] {
            assert!(fs::exists(socket).unwrap(), "{socket}");
        }
    });
}

/// The released daemon wrote `record.json`, as it took over an interface.
#[test]
fn a_released_bind_record_is_read() {
    isolated(|| {
        fs::create_dir_all("/run/usnetd").unwrap();
        fs::write("/run/usnetd/tap:cable.json", include_str!("record.json")).unwrap();
        let (_daemon, network) = start_daemon("--nic tap:cable");
        assert_eq!(network.mtu, 1400);
        let routes = [
            ("0.0.0.0/0", "192.0.2.2"),
            ("192.0.2.200/32", "192.0.2.3"),
            ("::/0", "2001:db8::2"),
        ];
        assert_has(&network, &["192.0.2.1/25", "2001:db8::1/64"], &routes);
    });
}
