//! `usnet0` follows the card and the administrator, and survives network managers.

use std::net::UdpSocket;

use usnet_tapdev::Address;

use super::*;

#[test]
fn the_carrier_follows_the_link() {
    isolated(|| {
        let net = Network::start();
        let mut client = Client::connect(CONTROL_SOCKET.as_ref()).unwrap();
        for up in [false, true] {
            net.set_cable(up);
            eventually("carrier", || {
                net.server.link(KERNEL_INTERFACE).carrier == up
            });
            await_network(&mut client, |network| network.link_up == up);
        }
        check_kernel_reaches(&net.client, CLIENT_V6);
    });
}

#[test]
fn an_older_daemons_interface_with_one_queue_is_adopted_with_its_addresses() {
    isolated(|| {
        let options = usnet_tapdev::TapOptions {
            persistent: true,
            offloads: true,
        };
        let mut net = Network::tap().args("--workers 4").start();
        net.stop_daemon();
        let mut netlink = net.server.netlink();
        netlink
            .delete_link(net.server.link(KERNEL_INTERFACE).index)
            .unwrap();
        drop(usnet_tapdev::Tap::open(KERNEL_INTERFACE, options).unwrap());
        net.server.configure(KERNEL_INTERFACE, &["198.51.100.1/24"]);
        let index = net.server.link(KERNEL_INTERFACE).index;

        net.start_daemon();
        check_kernel_reaches(&net.client, CLIENT_V4);
        assert_eq!(net.server.link(KERNEL_INTERFACE).index, index);
        assert!(configuration(KERNEL_INTERFACE).contains(&"198.51.100.1/24".into()));
    });
}

#[test]
fn whatever_is_taken_from_the_interface_comes_back() {
    type Damage = fn(&mut Netlink, u32);
    let damages: [Damage; 6] = [
        |netlink, link| netlink.set_mac(link, [2, 0, 0, 0, 0, 9]).unwrap(),
        |netlink, link| netlink.set_up(link, false).unwrap(),
        |netlink, link| {
            for route in netlink.routes().unwrap() {
                if route.link == Some(link) && route.gateway.is_some() {
                    netlink.delete_route(&route).unwrap();
                }
            }
        },
        flush_addresses,
        |netlink, link| {
            netlink.set_up(link, false).unwrap();
            netlink.set_name(link, "other").unwrap();
        },
        |netlink, link| netlink.delete_link(link).unwrap(),
    ];
    isolated(|| {
        let net = Network::tap().start();
        let mut service = Client::connect(CONTROL_SOCKET.as_ref()).unwrap();
        // The third is the link-local one.
        await_network(&mut service, |network| network.addresses.len() == 3);
        let is_whole = || {
            let mut netlink = net.server.netlink();
            let Some(link) = netlink.find_link(KERNEL_INTERFACE).unwrap() else {
                return false;
            };
            let addresses = netlink.addresses().unwrap().into_iter();
            let routes = configuration(KERNEL_INTERFACE).into_iter();
            link.mac == Some(net.server_mac())
                && addresses
                    .filter(|address| address.link == link.index)
                    .count()
                    == 3
                && routes.filter(|line| line.contains("/0 via")).count() == 2
        };
        for damage in damages {
            damage(
                &mut net.server.netlink(),
                net.server.link(KERNEL_INTERFACE).index,
            );
            eventually("the repair", is_whole);
            check_kernel_reaches(&net.client, CLIENT_V4);
            check_kernel_reaches(&net.client, CLIENT_V6);
        }
        net.daemon()
            .wait_for_log("restored the route to 0.0.0.0/0 via 192.0.2.2");
    });
}

/// udev may do this to a new interface.
#[test]
fn the_wire_sees_only_the_cards_mac_address_whatever_the_interface_is_given() {
    isolated(|| {
        let net = Network::start();
        let (cable, index) = (net.cable(), net.server.link(KERNEL_INTERFACE).index);
        let socket = UdpSocket::bind((SERVER_V4, 0)).unwrap();
        socket.set_broadcast(true).unwrap();
        // Standing still, the daemon cannot repair the address before the kernel uses it.
        net.daemon().pause();
        let stranger = [2, 0, 0, 0, 0, 9];
        net.server.netlink().set_mac(index, stranger).unwrap();
        socket.send_to(b"marker", "192.0.2.255:9").unwrap();
        net.daemon().resume();
        let frame = cable.expect("the datagram", |frame| frame.get(42..48) == Some(b"marker"));
        assert_eq!(frame[6..12], net.server_mac());
        net.daemon().wait_for_log("restored the card's MAC address");
        check_kernel_reaches(&net.client, CLIENT_V4);
    });
}

fn flush_addresses(netlink: &mut Netlink, link: u32) {
    for address in netlink.addresses().unwrap() {
        if address.link == link {
            netlink.delete_address(&address).unwrap();
        }
    }
}

#[test]
fn repairs_back_off_when_something_keeps_undoing_them() {
    isolated(|| {
        let daemon = start_daemon("--nic tap:cable --address 192.0.2.1/24");
        let index = Host::here().link(KERNEL_INTERFACE).index;
        eventually("a pause", || {
            flush_addresses(&mut Host::here().netlink(), index);
            daemon.log().contains("keeps being changed")
        });
        eventually("a later repair", || {
            configuration(KERNEL_INTERFACE) == ["192.0.2.0/24 metric 0", "192.0.2.1/24"]
        });
    });
}

#[test]
fn our_routes_win_over_older_and_newer_ones() {
    isolated(|| {
        let host = Host::here();
        host.join("old", &host, "other-end");
        host.configure("other-end", &[]);
        host.configure("old", &["192.0.2.9/25", "2001:db8::9/64"]);
        let (mut netlink, old) = (host.netlink(), host.link("old").index);
        let rivals = [CLIENT_V4.into(), CLIENT_V6.into()].map(|ip| Route::default_via(old, ip));
        rivals
            .iter()
            .for_each(|route| netlink.add_route(route).unwrap());
        let before = configuration("old");

        let daemon = start_daemon(
            "--nic tap:cable --address 192.0.2.1/25 --gateway 192.0.2.2 \
             --address 2001:db8::1/64 --gateway 2001:db8::2 --cleanup-on-exit",
        );
        let leads = |interface| {
            let mut targets = FAR.into_iter().chain(["192.0.2.2", "2001:db8::2"]);
            targets.all(|ip| {
                let route = host.netlink().route_to(ip.parse().unwrap()).unwrap();
                route.link == Some(host.link(interface).index)
            })
        };
        assert!(leads(KERNEL_INTERFACE));
        netlink.delete_route(&rivals[0]).unwrap();
        netlink.add_route(&rivals[0]).unwrap();
        eventually("first place again", || leads(KERNEL_INTERFACE));
        stop(&daemon);
        assert!(leads("old"));
        assert_eq!(configuration("old"), before);
    });
}

#[test]
fn services_hear_of_new_addresses_routes_and_mtus() {
    isolated(|| {
        let net = Network::start();
        let mut client = Client::connect(CONTROL_SOCKET.as_ref()).unwrap();
        let (mut netlink, index) = (
            net.server.netlink(),
            net.server.link(KERNEL_INTERFACE).index,
        );
        let address = Address::new(index, "192.0.2.7/24".parse().unwrap());
        let route = Route::on_link(index, "2001:db8:7::/64".parse().unwrap());
        netlink.add_address(&address).unwrap();
        netlink.add_route(&route).unwrap();
        netlink.set_mtu(index, 1400).unwrap();
        await_network(&mut client, |network| {
            network.mtu == 1400
                && network.addresses.contains(&address.net)
                && network
                    .routes
                    .iter()
                    .any(|r| r.shared && r.destination == route.destination)
        });
        netlink.delete_address(&address).unwrap();
        await_network(&mut client, |network| {
            !network.addresses.contains(&address.net)
        });
    });
}
