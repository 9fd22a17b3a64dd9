use std::net::UdpSocket;

use usnet_channel::MIN_PAGES;
use usnet_channel::control::Client;

use super::*;

#[test]
#[ignore = "needs ip"]
fn connections_outlive_either_cable_and_one_card_of_an_active_backup_bond() {
    isolated(|| {
        let bridge = Bridge::new();
        let config = format!("nic = ['model:a', 'model:b']\nbond = 'active-backup'{WITH_VLAN}");
        let daemon = start_daemon(&config, &bridge.0, &["a", "b"]);
        bridge.plug("a");
        await_cards(["active", "down"]);
        bridge.plug("b");
        await_cards(["active", "standby"]);
        let _service = start_echoes();

        let tagged = bridge.host(Some(100), &VLAN_PEER);
        let streams = [
            tagged.connect(at("192.0.2.129", SERVICE_PORT)),
            tagged.connect(at("2001:db8:100::1", KERNEL_PORT)),
            (bridge.host(None, &UNTAGGED_PEER)).connect(at("2001:db8::1", SERVICE_PORT)),
        ];
        let check = || streams.iter().for_each(|it| check_echo(it, 1, 30_000));
        check();
        assert!(status()["drops"]["standby"].as_u64().unwrap() > 0);

        bridge.pull("a");
        await_cards(["down", "active"]);
        check();
        bridge.plug("a");
        await_cards(["standby", "active"]);
        bridge
            .0
            .netlink()
            .delete_link(bridge.0.link("b").index)
            .unwrap();
        await_cards(["active", "failed"]);
        check();
        assert!(daemon.is_running());
    });
}

#[test]
#[ignore = "needs ip"]
fn every_address_is_announced_on_its_own_link_by_the_card_that_takes_over() {
    isolated(|| {
        let (bridge, idle) = (Bridge::new(), Host::new("idle"));
        let config = format!("nic = ['tap:a', 'tap:b']\nbond = 'active-backup'{WITH_VLAN}");
        let _daemon = start_daemon(&config, &bridge.0, &["a", "b"]);
        // Nothing that the first card sends reaches the bridge.
        let first = bridge.0.link("a").index;
        bridge
            .0
            .netlink()
            .move_to_namespace(first, idle.as_fd())
            .unwrap();
        idle.configure("a", &[]);
        await_cards(["active", "down"]);
        bridge.plug("b");
        let mut owner = Client::connect(CONTROL_SOCKET.as_ref()).unwrap();
        let _channel = owner.attach(MIN_PAGES).unwrap();
        owner.add_address([192, 0, 2, 200].into()).unwrap();
        let hosts = [None, Some(100)].map(|vlan| bridge.host(vlan, &[]));
        let [untagged, tagged] = hosts.each_ref().map(|host| host.wire(CABLE));
        let reports = [(); 2].map(|()| hosts[1].wire(CABLE));
        let member = UdpSocket::bind("0.0.0.0:0").unwrap();
        (member.join_multicast_v4(&[239, 1, 2, 3].into(), &[192, 0, 2, 129].into())).unwrap();

        ip(&idle, "link set dev a down");
        let mac = Host::here().link("usnet0").mac.unwrap();
        let announces = |frame: &[u8], host: u8| {
            let sender = [&mac[..], &[192, 0, 2, host], &[0; 6], &[192, 0, 2, host]].concat();
            frame.get(22..42) == Some(&sender)
        };
        tagged.expect("the VLAN's address", |frame| announces(frame, 129));
        let v6: Ipv6Addr = "2001:db8:100::1".parse().unwrap();
        tagged.expect("its advertisement", |frame| {
            frame.get(54) == Some(&136) && frame.get(62..78) == Some(&v6.octets())
        });
        tagged.expect("the service's address", |frame| announces(frame, 200));
        untagged.expect("the first link's address", |frame| announces(frame, 1));
        let between = untagged.until("its repetition", |frame| announces(frame, 1));
        assert!(!between.iter().any(|frame| announces(frame, 200)));

        // Records of type 2 give the present state, which only a query brings about.
        reports[0].expect("an IGMP report", |frame| {
            packet::contains(frame, &[2, 0, 0, 0, 239, 1, 2, 3])
        });
        reports[1].expect("an MLD report", |frame| {
            frame.get(62) == Some(&143) && frame[70] == 2
        });
    });
}

const SLOW: [u8; 14] = [1, 0x80, 0xc2, 0, 0, 2, 2, 0, 0, 0, 0, 2, 0x88, 0x09];

fn slow_frame(parts: &[&[u8]]) -> Vec<u8> {
    let mut frame = [&SLOW[..], &parts.concat()].concat();
    frame.resize(124, 0);
    frame
}

/// Plays a switch's port that agrees to everything, and never speaks first.
fn answer_lacp(cable: &Wire, port: u8) -> ! {
    // Passive, with a short timeout, aggregating, in sync, collecting and distributing.
    let actor = [
        1, 20, 0, 1, 2, 0, 0, 0, 0, 2, 0, 9, 0, 1, 0, port, 0x3e, 0, 0, 0,
    ];
    loop {
        if let Some(heard) = cable.recv(PATIENCE)
            && heard[12..16] == [0x88, 0x09, 1, 1]
        {
            cable.send(&slow_frame(&[
                &[1, 1],
                &actor,
                &[2, 20],
                &heard[18..36],
                &[3, 16],
            ]));
        }
    }
}

#[test]
fn an_lacp_bond_agrees_with_its_partner_spreads_flows_and_answers_markers() {
    isolated(|| {
        let partner = Host::new("partner");
        let config = "nic = ['model:a', 'model:b']\nbond = 'lacp'\naddress = '192.0.2.1/24'";
        let _daemon = start_daemon(config, &partner, &["a", "b"]);
        let cables = [("a", 1), ("b", 2)].map(|(name, port)| {
            partner.configure(name, &[]);
            let cable = partner.wire(name);
            thread::spawn(move || answer_lacp(&cable, port));
            partner.wire(name)
        });
        await_cards(["active", "active"]);
        assert_eq!(status()["links"][0]["link_mbps"], 20_000);
        assert!(cli("status").contains("partner 02:00:00:00:00:02, key 9, port 2: "));
        assert!(cli("metrics").contains("lacp_in_sync{link=\"usnet0\",card=\"model:b\"} 1\n"));

        // Each closed port is asked by both cables, and both resets must take the same.
        let mac = Host::here().link("usnet0").mac.unwrap();
        for (port, cable) in (1..=16).flat_map(|port| cables.iter().map(move |it| (port, it))) {
            let syn = packet::syn((CLIENT_V4, 9), (SERVER_V4, port));
            cable.send(&[&mac[..], &CLIENT_MAC, &[8, 0], &syn].concat());
        }
        let mut resets = [Vec::new(), Vec::new()];
        eventually("every reset", || {
            for (ports, cable) in resets.iter_mut().zip(&cables) {
                let frames = cable.drain().into_iter();
                let frames = frames.filter(|it| it[6..14] == [&mac[..], &[8, 0]].concat());
                ports.extend(frames.map(|frame| frame[35]));
            }
            resets.concat().len() == 32
        });
        assert!(resets.iter().all(|ports| !ports.is_empty()), "{resets:?}");
        assert!(
            resets[0].iter().all(|port| !resets[1].contains(port)),
            "{resets:?}"
        );

        let marker = slow_frame(&[&[2, 1, 1, 16], b"the question"]);
        cables[1].send(&marker);
        cables[1].expect("a response", |frame| {
            frame[14..].starts_with(b"\x02\x01\x02\x10the question")
        });
        (0..200).for_each(|_| cables[1].send(&marker));
        eventually("drops", || {
            status()["drops"]["bad_lacp"].as_u64().unwrap() > 0
        });
    });
}
