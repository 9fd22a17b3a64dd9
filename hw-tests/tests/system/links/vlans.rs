use std::io::ErrorKind;
use std::net::TcpStream;

use super::*;

fn check_both_links(bridge: &Bridge) {
    let _service = start_echoes();
    let tagged = bridge.host(Some(100), &VLAN_PEER);
    check_echoes(&tagged, &["192.0.2.129", "2001:db8:100::1"]);
    check_echoes(&bridge.host(None, &UNTAGGED_PEER), &["192.0.2.1"]);
    // Segments with a wrong checksum or length would have been made up for by smaller ones.
    let snmp = tagged.run(|| fs::read_to_string("/proc/thread-self/net/snmp").unwrap());
    let tcp = snmp.lines().rfind(|line| line.starts_with("Tcp:")).unwrap();
    assert!(tcp.ends_with(" 0"), "checksum errors: {tcp}");

    let closed = Host::here().kernel_echo(at("192.0.2.129", 23));
    let refusal = tagged.run(|| TcpStream::connect(closed)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    let far = tagged.kernel_echo(at("192.0.2.130", 80));
    check_echo(&Host::here().connect(far), 1, 1000);
}

#[test]
#[ignore = "needs ip"]
fn a_vlan_carries_large_sends_for_the_kernel_and_a_service_behind_the_same_firewall() {
    isolated(|| {
        for (kind, shield) in [("model", false), ("tap", false), ("tap", true)] {
            Host::new("server").run(|| {
                let bridge = Bridge::new();
                let config = format!("nic = '{kind}:a'\nworkers = 2\nshield = {shield}{WITH_VLAN}");
                let daemon = start_daemon(&config, &bridge.0, &["a"]);
                bridge.plug("a");
                check_both_links(&bridge);
                let counters = &status()["card"]["counters"];
                assert!(kind == "tap" || counters["rules_broken"] == 0, "{counters}");
                daemon.kill();
            });
        }
    });
}

#[test]
#[ignore = "needs root and ip"]
fn a_vlan_works_on_a_macvtap() {
    isolated(|| {
        let bridge = Bridge::new();
        Host::here().join("eth0", &bridge.0, "a");
        bridge.plug("a");
        let _daemon = start_daemon(&format!("nic = 'macvtap:eth0'{WITH_VLAN}"), &bridge.0, &[]);
        check_both_links(&bridge);
    });
}

#[test]
fn only_a_configured_tag_is_let_in_and_every_report_names_its_link() {
    isolated(|| {
        let (server, client) = (Host::here(), Host::new("client"));
        client.sysctl("net.ipv6.conf.default.disable_ipv6", "1");
        let config = format!(
            "nic = 'tap:a'\nkernel_port = 'udp:7'{}",
            WITH_VLAN.replace("kernel-", "#")
        );
        let _daemon = start_daemon(&config, &client, &["a"]);
        client.configure("a", &[]);
        let capture = server.start(&mut command("usnetd capture --link vlan100 --port 7"));
        capture.wait_for_log("Capturing");
        let (cable, mac) = (client.wire("a"), server.link("vlan100").mac.unwrap());
        let interfaces = ["usnet0", "vlan100"].map(|name| server.wire(name));
        let send = |tags: &[u32], text: &[u8]| {
            let packet = packet::udp(at("192.0.2.130", 9), at("192.0.2.129", 7), text);
            let tags = Vec::from_iter(tags.iter().flat_map(|tag| tag.to_be_bytes()));
            cable.send(&[&mac[..], &CLIENT_MAC, &tags, &[8, 0], &packet].concat());
        };
        let strangers: [&[u32]; 4] = [
            &[0x8100_0065],
            &[0x8100_0fff],
            &[0x88a8_0064],
            &[0x8100_0064; 2],
        ];
        strangers.iter().for_each(|tags| send(tags, b"stranger"));
        send(&[], b"last");
        send(&[0x8100_a000, 0x8100_e064], b"last");
        for interface in interfaces {
            let before = interface.until("the last", |frame| packet::contains(frame, b"last"));
            packet::assert_only_link_upkeep(&before);
        }

        assert_eq!(status()["drops"]["vlan"], 4);
        capture.wait_for_log("from wire@vlan100  udp 192.0.2.130:9 > 192.0.2.129:7");
        assert!(!capture.log().contains("usnet0"), "{}", capture.log());
        assert!(cli("status").contains("vlan100  VLAN 100 on usnet0  up"));
        let sample = "usnet_link_packets_total{link=\"vlan100\",direction=\"received\"} 2\n";
        assert!(cli("metrics").contains(sample));
    });
}

#[test]
fn a_vlans_mtu_stays_within_its_parents() {
    isolated(|| {
        let server = Host::here();
        let _daemon = start_daemon(
            &format!("nic = 'tap:a'\nmtu = 9000{WITH_VLAN}"),
            &server,
            &[],
        );
        assert_eq!(server.link("vlan100").mtu, 9000);
        for (interface, mtu) in [("usnet0", 1400), ("vlan100", 1500)] {
            server
                .netlink()
                .set_mtu(server.link(interface).index, mtu)
                .unwrap();
            eventually("the VLAN's MTU", || server.link("vlan100").mtu == 1400);
        }
    });
}
