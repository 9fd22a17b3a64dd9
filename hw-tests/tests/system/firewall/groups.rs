//! Broadcast and multicast go to the stacks that asked, and routers learn who did.

use std::net::{Ipv4Addr, Ipv6Addr};

use smoltcp::wire::IgmpPacket;
use usnet_packet::protocol::{HOP_BY_HOP, IGMP};

use super::craft::{group_frame, icmp, octets, with_extension, with_hop_limit, with_options};
use super::*;

const GROUP_V4: Ipv4Addr = Ipv4Addr::new(233, 252, 0, 1);
const GROUP_V6: Ipv6Addr = Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 0xdb8, 1);

fn group(family: Family) -> IpAddr {
    family.pick(GROUP_V4.into(), GROUP_V6.into())
}

fn wildcard(family: Family, port: u16) -> SocketAddr {
    (ip(family.pick("0.0.0.0", "::")), port).into()
}

/// A socket of each kind joins the group.
macro_rules! join {
    ($net:expr, $socket:expr, $family:expr) => {
        match $family.server {
            IpAddr::V4(address) => $socket.join_multicast_v4(&GROUP_V4, &address),
            IpAddr::V6(_) => {
                $socket.join_multicast_v6(&GROUP_V6, $net.server.link(KERNEL_INTERFACE).index)
            }
        }
        .unwrap()
    };
}

fn to_group(net: &Network, family: Family, to: (IpAddr, u16), payload: &[u8]) -> Vec<u8> {
    group_frame(net, &packet::udp(family.client(9), to, payload))
}

#[test]
fn multicast_reaches_the_kernel_on_exposed_ports_and_services_that_joined() {
    isolated(|| {
        let net = Network::model().args("--kernel-port udp:5353").start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let to = |port| to_group(&net, family, (group(family), port), b"news");
            let [exposed, hidden] =
                [5353, 5354].map(|port| kernel_udp(&net.server, wildcard(family, port)));
            join!(net, exposed, family);
            join!(net, hidden, family);
            probe.cable.send(&to(5353));
            assert_eq!(datagram(|bytes| exposed.recv(bytes)), b"news");
            probe.drops_frames("no_subscriber", &[to(5354)]);

            let port = family.pick(7004, 7006);
            let service = service_udp(wildcard(family, port));
            probe.drops_frames("no_subscriber", &[to(port)]);
            join!(net, service, family);
            probe.cable.send(&to(port));
            assert_eq!(datagram(|bytes| service.recv(bytes)), b"news");
            packet::assert_only_link_upkeep(&probe.outcome().kernel);
        }
    });
}

#[test]
fn broadcast_reaches_exposed_ports_and_wildcard_listeners() {
    isolated(|| {
        let net = Network::model().args("--kernel-port udp:137").start();
        let probe = Probe::new(&net);
        let [exposed, _hidden] = [137, 138].map(|port| kernel_udp(&net.server, wildcard(V4, port)));
        let (service, _narrow) = (
            service_udp(wildcard(V4, 7000)),
            service_udp(V4.server(7001)),
        );
        for address in [ip("255.255.255.255"), ip("192.0.2.255")] {
            let to = |port| to_group(&net, V4, (address, port), b"news");
            probe.cable.send(&to(137));
            assert_eq!(datagram(|bytes| exposed.recv(bytes)), b"news");
            probe.outcome();
            probe.cable.send(&to(7000));
            assert_eq!(datagram(|bytes| service.recv(bytes)), b"news");
            for unwanted in [138, 7001] {
                probe.cable.send(&to(unwanted));
            }
            probe.cable.send(&group_frame(
                &net,
                &packet::ping(V4.client, address, 1, b"all?"),
            ));
            let Outcome { kernel, wire } = probe.outcome();
            assert_eq!((kernel, wire), (vec![], vec![]));
        }
    });
}

/// A router's question about all groups, to be answered within a tenth of a second.
fn general_query(family: Family) -> Vec<u8> {
    let mut igmp = [0x11, 1, 0, 0, 0, 0, 0, 0, 2, 125, 0, 0];
    IgmpPacket::new_unchecked(&mut igmp).fill_checksum();
    let igmp = packet::ip(V4.client, ip("224.0.0.1"), IGMP, &igmp);
    let mld = [&[0, 100, 0, 0][..], &[0; 16], &[2, 125, 0, 0]].concat();
    let mld = icmp(ip("fe80::2"), ip("ff02::1"), [130, 0], &mld);
    let with_router_alert = family.pick(
        with_options(&igmp, &[0x94, 4, 0, 0]),
        with_extension(&mld, HOP_BY_HOP, &[5, 2, 0, 0, 1, 0]),
    );
    with_hop_limit(with_router_alert, 1)
}

#[test]
fn a_routers_query_is_answered_for_a_services_group() {
    const JOINED: u8 = 4;
    const STILL_MEMBER: u8 = 2;
    isolated(|| {
        let net = Network::start();
        let cable = net.cable();
        for family in [V4, V6] {
            let service = service_udp(wildcard(family, 0));
            join!(net, service, family);
            let record = |kind| [&[kind, 0, 0, 0], &octets(group(family))[..]].concat();
            cable.expect("a report of the join", |frame| {
                packet::contains(frame, &record(JOINED))
            });
            cable.send(&group_frame(&net, &general_query(family)));
            cable.expect("an answer to the query", |frame| {
                packet::contains(frame, &record(STILL_MEMBER))
            });
        }
    });
}
