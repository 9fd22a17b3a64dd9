use std::io::{ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use super::*;

/// The second link is a bond, since that has no carrier until a cable is up.
const TWO_LINKS: &str = "
    nic = 'tap:a'
    address = '192.0.2.1/25'
    kernel-port = 'tcp:22'
    workers = 2
    [[link]]
    nic = ['tap:b', 'tap:c']
    bond = 'active-backup'
    address = '192.0.2.129/25'";

/// Starts a daemon, whose cables come up so many `milliseconds` after it has logged `news`.
fn start(peer: &Host, shield: bool, news: &str, milliseconds: u64) -> Process {
    let config = format!("shield = {shield}{TWO_LINKS}");
    let daemon = start_daemon(&config, peer, &["a", "b"]);
    daemon.wait_for_log(news);
    thread::sleep(Duration::from_millis(milliseconds));
    for (cable, address) in [("a", "192.0.2.2/25"), ("b", "192.0.2.130/25")] {
        let index = peer.link(cable).index;
        peer.netlink().set_mac(index, CLIENT_MAC).unwrap();
        peer.configure(cable, &[address]);
    }
    eventually("link", || Host::here().link("usnet1").carrier);
    daemon
}

fn shield_pid() -> u32 {
    let pid = eventually_some("the shield", || status()["shield"]["pid"].as_u64());
    pid.try_into().unwrap()
}

#[test]
fn both_ends_are_told_by_their_own_link_even_if_that_is_slow_to_come_up() {
    isolated(|| {
        let peer = Host::new("peer");
        for host in [&Host::here(), &peer] {
            host.sysctl("net.ipv4.conf.all.rp_filter", "1");
        }
        let listener = TcpListener::bind(at("0.0.0.0", KERNEL_PORT)).unwrap();
        let connect = |address| {
            let ends = [
                peer.connect(at(address, KERNEL_PORT)),
                listener.accept().unwrap().0,
            ];
            ends[1].set_read_timeout(Some(PATIENCE)).unwrap();
            ends
        };
        let expect_resets = |ends: [TcpStream; 2]| {
            for mut end in ends {
                let outcome = end.read(&mut [0]).map_err(|error| error.kind());
                assert_eq!(outcome, Err(ErrorKind::ConnectionReset), "{end:?}");
            }
        };

        let daemon = start(&peer, true, "the shield has started", 0);
        let (both, first) = (["192.0.2.1", "192.0.2.129"].map(connect), shield_pid());
        signal(first, Signal::KILL);
        both.into_iter().for_each(expect_resets);
        eventually("another shield", || shield_pid() != first);

        let (ends, second) = (connect("192.0.2.129"), shield_pid());
        daemon.kill();
        signal(second, Signal::KILL);
        eventually("its end", || {
            fs::read_dir(format!("/proc/{second}/fd")).map_or(0, Iterator::count) == 0
        });
        // For 3 s the kernel would keep its answers, while it asks for the peer's MAC address.
        let daemon = start(&peer, true, "the shield has started", 3500);
        expect_resets(ends);

        let ends = connect("192.0.2.129");
        daemon.kill();
        let _daemon = start(&peer, false, "the shield is turned off", 300);
        expect_resets(ends);
    });
}
