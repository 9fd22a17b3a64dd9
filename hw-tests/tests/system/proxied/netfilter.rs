//! The host's rules still decide, and still lead to containers.

use std::net::Ipv4Addr;

use super::*;

const CONTAINER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
const NAT: &str = "table ip nat {
    chain out { type nat hook postrouting priority 100; oifname usnet0 masquerade; }
    chain in { type nat hook prerouting priority -100; iifname usnet0 tcp dport 8001 dnat to 198.51.100.2:80; }
}";

#[test]
#[ignore = "needs nftables"]
fn dropping_and_rejecting_give_their_own_errors() {
    use ErrorKind::{ConnectionRefused, HostUnreachable, PermissionDenied, TimedOut};
    as_on_linux(|site| {
        for way in site.ways() {
            let _listener = way.listen();
            way.dial(PORT, PATIENCE).unwrap();
            let prohibited = if way.address.is_ipv4() {
                HostUnreachable
            } else {
                PermissionDenied
            };
            for (verdict, expected) in [
                ("drop", TimedOut),
                ("reject", ConnectionRefused),
                ("reject with tcp reset", ConnectionRefused),
                ("reject with icmpx admin-prohibited", prohibited),
            ] {
                set_rules(
                    way.to,
                    &filter("input", &format!("tcp dport {PORT} {verdict}")),
                );
                let limit = if expected == TimedOut {
                    Duration::from_millis(200)
                } else {
                    PATIENCE
                };
                let outcome = way
                    .dial(PORT, limit)
                    .map(drop)
                    .map_err(|error| error.kind());
                assert_eq!(outcome, Err(expected), "{verdict} at {}", way.address);
            }
            set_rules(way.to, "");
        }
    });
}

#[test]
#[ignore = "needs nftables"]
fn a_strict_stateful_firewall_finds_nothing_invalid() {
    as_on_linux(|site| {
        let rules = format!(
            "meta l4proto != tcp accept
            ct state invalid tcp flags & rst == 0 counter drop
            ct state established accept
            ct state new tcp dport {PORT} accept
            drop"
        );
        set_rules(&site.server, &filter("input", &rules));
        for way in site.ways() {
            let [caller, callee] = way.pair();
            transfer(&caller, &callee, 1 << 20);
            transfer(&callee, &caller, 1 << 20);
            let [ours, theirs] = if way.is_incoming {
                [callee, caller]
            } else {
                [caller, callee]
            };
            drop(ours);
            assert_eq!(next_read(&theirs), Ok(0));
        }
        let rules = run(&site.server, &mut command("nft list ruleset"));
        assert!(rules.contains("counter packets 0 "), "{rules}");
    });
}

/// The server's and the client's ends of a published port's connection, and of a masqueraded one.
fn connect_container(site: &Site, prepare: impl Fn(&Host)) -> [[TcpStream; 2]; 2] {
    let container = Host::new("container");
    site.server.join("veth0", &container, "eth0");
    site.server.configure("veth0", &["198.51.100.1/24"]);
    container.configure("eth0", &["198.51.100.2/24"]);
    run(
        &container,
        &mut command("ip route add default via 198.51.100.1"),
    );
    site.server.sysctl("net.ipv4.ip_forward", "1");
    set_rules(&site.server, NAT);
    prepare(&container);

    let [incoming, outgoing, ..] = site.ways();
    let refusal = incoming.dial(PORT + 1, PATIENCE).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    let listener = container
        .run(|| TcpListener::bind((CONTAINER, 80)))
        .unwrap();
    let caller = incoming.dial(PORT + 1, PATIENCE).unwrap();
    let (published, seen_as) = listener.accept().unwrap();
    assert_eq!(seen_as, caller.local_addr().unwrap());

    let listener = outgoing.listen();
    let masqueraded = container.connect((CLIENT_V4, PORT));
    let (callee, seen_as) = listener.accept().unwrap();
    assert_eq!(seen_as.ip(), SERVER_V4);
    [
        [published, caller].map(patient),
        [masqueraded, callee].map(patient),
    ]
}

fn exchange(pairs: &[[TcpStream; 2]], len: u64) {
    for [ours, theirs] in pairs {
        for [from, to] in [[ours, theirs], [theirs, ours]] {
            transfer(from, to, len);
            from.shutdown(Shutdown::Write).unwrap();
            assert_eq!(next_read(to), Ok(0));
        }
    }
}

#[test]
#[ignore = "needs iproute2 and nftables"]
fn a_container_behind_a_narrow_link_is_served() {
    as_on_linux(|site| {
        // The container does not know, so only the host's "too big" can tell.
        let narrow = "ip route change 198.51.100.0/24 dev veth0 mtu 1300";
        let pairs = connect_container(site, |_| drop(run(&site.server, &mut command(narrow))));
        exchange(&pairs, 1 << 20);
    });
}

#[test]
#[ignore = "needs iproute2 and nftables"]
fn loss_between_the_shield_and_a_container_is_repaired() {
    as_on_linux(|site| {
        let pairs = connect_container(site, |_| {});
        let lossy = filter("forward", "numgen inc mod 23 == 0 counter drop");
        set_rules(&site.server, &format!("{NAT}\n{lossy}"));
        exchange(&pairs, 2 << 20);
        let rules = run(&site.server, &mut command("nft list ruleset"));
        assert!(!rules.contains("counter packets 0 "), "{rules}");
    });
}
