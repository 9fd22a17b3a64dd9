//! Several cards, VLANs and bonds, behind an Ethernet switch that is a Linux bridge.
//!
//! ```text
//!  usnetd ═══ cables ═══ bridge ── a port that adds and removes one tag ── host
//! ```

mod bonds;
mod cards;
mod firewall;
mod shielded;
mod vlans;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::{fs, thread};

use rustix::event::{PollFd, PollFlags, poll};
use serde_json::Value;
use usnet_hw_tests::*;
use usnet_tapdev::{Tap, TapOptions};

const CONFIG: &str = "/run/usnetd.toml";
/// The kernel echoes on this port, which is exposed, and a service on the next.
const KERNEL_PORT: u16 = 22;
const SERVICE_PORT: u16 = 7000;

/// The first link's addresses, and a VLAN on it.
const WITH_VLAN: &str = "
    address = ['192.0.2.1/25', '2001:db8::1/64']
    kernel-port = 'tcp:22'
    [[link]]
    interface = 'vlan100'
    on = 'usnet0'
    vlan = 100
    address = ['192.0.2.129/25', '2001:db8:100::1/64']";
const UNTAGGED_PEER: [&str; 2] = ["192.0.2.2/25", "2001:db8::2/64"];
const VLAN_PEER: [&str; 2] = ["192.0.2.130/25", "2001:db8:100::2/64"];

fn ip(host: &Host, arguments: &str) {
    let output = host.output(&mut command(&format!("ip {arguments}")));
    assert!(output.status.success(), "ip {arguments}: {output:?}");
}

fn at(address: &str, port: u16) -> SocketAddr {
    (address.parse::<IpAddr>().unwrap(), port).into()
}

fn cli(arguments: &str) -> String {
    let output = Host::here().output(&mut command(&format!("usnetd {arguments}")));
    assert!(output.status.success(), "usnetd {arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn status() -> Value {
    serde_json::from_str(&cli("status --json")).unwrap()
}

/// Starts the daemon, and moves the far end of each of its `cables` to `host`.
fn start_daemon(config: &str, host: &Host, cables: &[&str]) -> Process {
    fs::write(CONFIG, config).unwrap();
    let server = Host::here();
    server.sysctl("net.ipv6.conf.default.accept_dad", "0");
    let daemon = server.start(&mut command(&format!("usnetd run --config {CONFIG}")));
    daemon.wait_for_log("the control socket is");
    for cable in cables {
        let index = server.link(cable).index;
        server
            .netlink()
            .move_to_namespace(index, host.as_fd())
            .unwrap();
    }
    daemon
}

/// Starts an echo server on the kernel, and a service with one wildcard listener.
fn start_echoes() -> Process {
    Host::here().kernel_echo((Ipv6Addr::UNSPECIFIED, KERNEL_PORT));
    Host::here().spawn_with((Ipv6Addr::UNSPECIFIED, SERVICE_PORT).into(), services::echo)
}

/// Checks both echo servers at each of `addresses`, with enough data for segmentation.
#[track_caller]
fn check_echoes(client: &Host, addresses: &[&str]) {
    for address in addresses {
        for port in [KERNEL_PORT, SERVICE_PORT] {
            check_echo(&client.connect(at(address, port)), 1, 100_000);
        }
    }
}

/// Waits until the first link's cards are in these states.
#[track_caller]
fn await_cards(states: [&str; 2]) {
    eventually(&format!("cards that are {states:?}"), || {
        let cards = &status()["links"][0]["cards"];
        [&cards[0]["state"], &cards[1]["state"]] == states
    });
}

/// A switch, which learns where addresses are and lets tags through.
struct Bridge(Host);

impl Bridge {
    fn new() -> Self {
        let host = Host::new("bridge");
        host.sysctl("net.ipv6.conf.default.disable_ipv6", "1");
        ip(&host, "link add bridge0 up type bridge mcast_snooping 0");
        Self(host)
    }

    fn plug(&self, cable: &str) {
        ip(&self.0, &format!("link set dev {cable} master bridge0 up"));
    }

    fn pull(&self, cable: &str) {
        ip(&self.0, &format!("link set dev {cable} down"));
    }

    /// A host on `vlan`, or with none, on the untagged link. Its frames pass a TAP without
    /// offloads, so Linux finishes them on the way out and checks them on the way in.
    fn host(&self, vlan: Option<u16>, addresses: &[&str]) -> Host {
        let (host, name) = (Host::new("peer"), format!("port{}", vlan.unwrap_or(0)));
        let open = |host: &Host, name| host.run(|| Tap::open(name, TapOptions::default()).unwrap());
        let (port, inner) = (open(&self.0, &name), open(&host, CABLE));
        self.plug(&name);
        host.configure(CABLE, addresses);
        let tag = vlan.map_or(Vec::new(), |id| [[0x81, 0], id.to_be_bytes()].concat());
        thread::spawn(move || carry(&port, &inner, &tag));
        host
    }
}

/// Moves frames both ways. They have `tag` at the `port`, and none at the `inner` end.
fn carry(port: &Tap, inner: &Tap, tag: &[u8]) -> ! {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let _ = poll(
            &mut [port, inner].map(|tap| PollFd::new(tap, PollFlags::IN)),
            None,
        );
        if let Ok((len, _)) = port.recv(&mut buffer)
            && let Some(rest) = buffer[12..len].strip_prefix(tag)
            && !rest.starts_with(&[0x81, 0])
        {
            let _ = inner.send(&[&buffer[..12], rest].concat());
        }
        if let Ok((len, _)) = inner.recv(&mut buffer) {
            let _ = port.send(&[&buffer[..12], tag, &buffer[12..len]].concat());
        }
    }
}
