//! All that rests on an interface moves to `usnet0` and back, as `ip` shows it.

use std::collections::BTreeSet;
use std::time::Instant;

use super::macvtap::cabled_client;
use super::*;

const FLAGS: &str = "--nic macvtap:eth0";
/// Beside the plain addresses and default routes. `side` is another way out.
const SET_UP: &str = "ip link add side type veth peer name far
    ip link set far up
    ip link set side up
    ip address add 198.51.100.1/24 dev side
    ip address add 2001:db8:2::1/64 dev side nodad
    ip address add 192.0.2.9/25 dev eth0 label eth0:web
    ip address add 192.0.2.130 peer 192.0.2.131 dev eth0
    ip address add 192.0.2.161/28 dev eth0 noprefixroute
    ip address add 2001:db8:3::1/64 dev eth0 metric 77 preferred_lft 0 nodad
    ip neighbour add 192.0.2.7 lladdr 02:00:00:00:00:07 dev eth0
    ip neighbour add 2001:db8::7 lladdr 02:00:00:00:00:07 dev eth0 router
    ip neighbour add proxy 2001:db8::8 dev eth0
    ip route change 192.0.2.0/25 dev eth0 proto kernel src 192.0.2.1 initcwnd 20
    ip route add default via 192.0.2.2 table 1000 src 192.0.2.9 mtu lock 1300 congctl reno
    ip route add default via 192.0.2.3 metric 200 proto static
    ip route append default via 192.0.2.4 metric 200
    ip route add 203.0.113.0/28 via 192.0.2.250 dev eth0 onlink realm 5 advmss 1200
    ip route add 203.0.113.16/28 tos 0x10 via inet6 fe80::2 dev eth0
    ip route add 203.0.113.32/28 nexthop via 192.0.2.2 weight 3 nexthop via 198.51.100.2
    ip route add 203.0.113.48/28 via 198.51.100.2 src 192.0.2.1
    ip route add local 203.0.113.64/28 dev eth0
    ip route add 2001:db8:4::/48 from 2001:db8::/64 via 2001:db8::2 pref high table 1000
    ip route add 2001:db8:5::/48 nexthop via 2001:db8::2 nexthop via 2001:db8:2::2 weight 2
    ip route add 192.0.2.240/28 dev eth0
    ip nexthop add id 1 via 192.0.2.241 dev eth0
    ip nexthop add id 2 via 198.51.100.2 dev side
    ip nexthop add id 3 group 1,4/2
    ip nexthop add id 4 group 1/2 type resilient buckets 8
    ip route add 203.0.113.80/28 nhid 1
    ip route add 203.0.113.96/28 nhid 3
    ip rule add priority 10 from 192.0.2.9 lookup 1000
    ip rule add priority 11 iif eth0 fwmark 7 lookup 1000
    ip -6 rule add priority 12 not oif eth0 uidrange 5-6 lookup 1001";
const SHOW: &str = "ip -o address show scope global
    ip neighbour show nud permanent
    ip neighbour show proxy
    ip nexthop show
    ip route show table all
    ip rule show
    ip -6 rule show";

/// The sorted lines of [`SHOW`], without what changes by itself.
fn shown() -> Vec<String> {
    let text = Host::here().script(SHOW).replace("\n\t", " ");
    let lines = text.lines().filter(|line| {
        let is_automatic =
            line.contains("fe80:") && !line.contains("via") || line.contains("ff00:");
        !is_automatic && !line.contains("usmv")
    });
    let mut lines = Vec::from_iter(lines.map(|line| {
        let line = line.split(" unbalanced_time").next().unwrap();
        // An address's line starts with its interface's index.
        let is_address = line.contains(" inet") && !line.contains("via");
        let words = line.split_whitespace().skip(is_address.into());
        words.collect::<Vec<_>>().join(" ")
    }));
    lines.sort();
    lines
}

/// Waits until `ip` shows what it showed `before`, with `eth0` replaced by `interface`.
#[track_caller]
fn await_same(before: &[String], interface: &str) {
    let plain = |lines: &[String]| {
        let marks = [" proto 117", " proto 118", " proto 0x76"];
        let plain = lines.iter().map(|line| {
            let line = line.replace("eth0", interface);
            marks.iter().fold(line, |line, mark| line.replace(mark, ""))
        });
        plain.collect::<BTreeSet<_>>()
    };
    let (expected, deadline) = (plain(before), Instant::now() + PATIENCE);
    eventually("the same configuration", || {
        let found = plain(&shown());
        let (lost, new) = (&expected - &found, &found - &expected);
        let is_in_time = Instant::now() + PATIENCE / 2 < deadline;
        assert!(is_in_time, "lost: {lost:#?}\nnew: {new:#?}");
        found == expected
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn whole_routes_rules_nexthops_and_neighbours_move_and_come_back() {
    isolated(|| {
        let (client, server) = (cabled_client(), Host::here());
        server.script(SET_UP);
        server.sysctl("net.ipv4.conf.eth0.arp_announce", "2");
        let before = shown();

        let daemon = start_daemon(FLAGS);
        await_same(&before, "usnet0");
        assert!(!daemon.log().contains("lacks"), "{}", daemon.log());
        let setting = std::fs::read_to_string("/proc/sys/net/ipv4/conf/usnet0/arp_announce");
        assert_eq!(setting.unwrap(), "2\n");
        check_kernel_reaches(&client, FAR[0].parse::<IpAddr>().unwrap());

        // Linux deletes routes as an interface goes down, and nexthops as it loses its carrier.
        server.script("ip link set usnet0 down");
        await_same(&before, "usnet0");
        stop(&daemon);
        let daemon = start_daemon(FLAGS);
        await_same(&before, "usnet0");

        daemon.kill();
        server.script("usnetd unbind macvtap:eth0");
        await_same(&before, "eth0");
        assert_eq!(shown(), before);
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn addresses_in_the_settings_replace_the_inherited_ones() {
    isolated(|| {
        let (_client, server) = (cabled_client(), Host::here());
        server.script("ip route add 203.0.113.0/24 via 192.0.2.3 table 7");
        stop(&start_daemon(FLAGS));
        let _daemon = start_daemon(&format!("{FLAGS} --address 192.0.2.1/24"));
        let expected = ["192.0.2.0/24 metric 0", "192.0.2.1/24"];
        assert_eq!(configuration("usnet0"), expected);
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn what_cannot_be_carried_over_is_named_first() {
    isolated(|| {
        let (_client, server) = (cabled_client(), Host::here());
        let before = configuration("eth0");
        server.script("ip link add tunnel type vxlan id 1 dstport 4789 dev eth0");
        let refusal = complaint(&server, &format!("run {FLAGS}"));
        assert!(refusal.contains("eth0 carries tunnel"), "{refusal}");
        assert_eq!(configuration("eth0"), before);

        let script = "ip link delete tunnel
            ip address add 192.0.2.9/25 dev eth0 valid_lft 900 preferred_lft 900
            tc qdisc add dev eth0 root handle 1: pfifo
            nft add table inet guard
            nft add chain inet guard input
            nft add rule inet guard input iifname eth0 drop";
        server.script(script);
        let daemon = start_daemon(FLAGS);
        for loss in ["a lease on the address 192.0.2.9", "queueing", "firewall"] {
            daemon.wait_for_log(&format!("not carried over: eth0 has {loss}"));
        }
    });
}

#[test]
fn a_record_of_the_first_version_is_read() {
    isolated(|| {
        std::fs::create_dir_all("/run/usnetd").unwrap();
        let record = include_str!("../../compat/record.json");
        std::fs::write("/run/usnetd/tap:cable.json", record).unwrap();
        let _daemon = start_daemon("--nic tap:cable");
        let expected = [
            "0.0.0.0/0 via 192.0.2.2 metric 100",
            "192.0.2.1/25",
            "192.0.2.200/32 via 192.0.2.3 metric 0",
            "2001:db8::1/64",
            "::/0 via 2001:db8::2 metric 100",
        ];
        assert_eq!(configuration("usnet0"), expected);
        assert_eq!(Host::here().link("usnet0").mtu, 1400);
    });
}
