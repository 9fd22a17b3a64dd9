//! What is meant for a VPN is never on the wire.

use std::io::{Read, Write};
use std::net::Ipv6Addr;

use usnet_hw_tests::*;
use usnet_sockets::Stack;

use super::cases::{FAR, with_far_host};
use super::{await_daemon, change, network, try_ip};
use crate::{address, our_udp};

const VPN: &str = "route add 203.0.113.0/24 dev vpn0 table 52\nrule add lookup 52";

fn dropped(stack: &Stack, reason: &str) -> u64 {
    let mut counters = stack.counters().into_iter();
    counters.find(|&(name, _)| name == reason).unwrap().1
}

#[test]
#[ignore = "needs iproute2"]
fn what_is_meant_for_a_vpn_is_never_on_the_wire() {
    isolated(|| {
        let net = with_far_host();
        let own = Stack::builder().address("192.0.2.9/24".parse().unwrap());
        let echo = net.client.kernel_echo((FAR, 7));
        for stack in [Stack::global().unwrap(), own.build().unwrap()] {
            let (mut open, socket) = (
                stack.tcp_connect(echo).unwrap(),
                stack.udp_bind("0.0.0.0:0").unwrap(),
            );
            open.write_all(b"hello").unwrap();
            open.read_exact(&mut [0; 5]).unwrap();
            socket.connect(echo).unwrap();

            change(&net, "-4", VPN);
            let cable = net.cable();
            open.write_all(b"secret").unwrap();
            for error in [
                stack.tcp_connect(echo).unwrap_err(),
                socket.send(b"secret").unwrap_err(),
                socket.send_to(b"secret", (FAR, 9)).unwrap_err(),
            ] {
                assert!(
                    error.to_string().contains("USNET_OTHER_INTERFACES"),
                    "{error}"
                );
            }
            eventually("the drop", || dropped(&stack, "other_interface") > 0);
            socket.send_to(b"marker", (CLIENT_V4, 9)).unwrap();
            let before = cable.until("the marker", |frame| packet::contains(frame, b"marker"));
            assert!(
                !before
                    .iter()
                    .any(|frame| packet::contains(frame, b"secret"))
            );

            change(&net, "-4", "rule del lookup 52\nroute flush table 52");
            open.read_exact(&mut [0; 6]).unwrap();
        }
    });
}

/// It goes by the list of routes, as a service does that was built with an earlier library.
#[test]
#[ignore = "needs iproute2"]
fn a_stack_that_does_not_ask_the_kernel_keeps_out_of_a_vpns_prefixes() {
    isolated(|| {
        let net = network();
        let own = Stack::builder().address("192.0.2.9/24".parse().unwrap());
        let stack = own.gateway(CLIENT_V6.into()).build().unwrap();
        let socket = stack.udp_bind("0.0.0.0:0").unwrap();
        let sent = || {
            [5, 130, 200].map(|it| {
                socket
                    .send_to(b"x", address(&format!("203.0.113.{it}:9")))
                    .is_ok()
            })
        };
        for (lines, expected) in [
            ("route add 203.0.113.0/25 via 192.0.2.2", [true; 3]),
            (VPN, [false; 3]),
            (
                "route add throw 203.0.113.192/26 table 52",
                [false, false, true],
            ),
            ("rule del lookup 52", [true; 3]),
            ("rule add to 203.0.113.128/26 prohibit", [true, false, true]),
            (
                "route add default dev vpn0 table 51\nrule add not fwmark 51 lookup 51\n\
                 rule add lookup main suppress_prefixlength 0",
                [true, false, false],
            ),
        ] {
            change(&net, "-4", lines);
            eventually(lines, || sent() == expected);
        }
    });
}

#[test]
#[ignore = "needs iproute2"]
fn what_an_ipsec_policy_covers_is_not_sent_in_the_clear() {
    isolated(|| {
        let net = Network::tap().start();
        let socket = our_udp("0.0.0.0:0");
        let send = |to| socket.send_to(b"x", address(to));
        send("203.0.113.5:9").unwrap();
        let lines = "xfrm policy add dir out dst 203.0.113.0/25 priority 9 \
                     tmpl src 192.0.2.1 dst 192.0.2.2 proto esp mode tunnel\n\
                     xfrm policy add dir out dst 203.0.113.0/25 proto udp dport 500 priority 1\n\
                     xfrm policy add dir out src 192.0.2.1 dst 203.0.113.200 action block";
        change(&net, "", lines);
        send("203.0.113.128:9").unwrap();
        send("203.0.113.5:500").unwrap();
        assert!(
            send("203.0.113.5:9")
                .unwrap_err()
                .to_string()
                .contains("tunnel")
        );
        assert_eq!(
            send("203.0.113.200:9").unwrap_err().raw_os_error(),
            Some(libc::EPERM)
        );
        assert!(net.cli("route 203.0.113.5").contains("IPsec"));
        change(&net, "", "xfrm policy setdefault out block");
        send("203.0.113.5:500").unwrap();
        let refusal = send("203.0.113.128:9").unwrap_err();
        assert_eq!(refusal.raw_os_error(), Some(libc::EPERM));
        change(
            &net,
            "",
            "xfrm policy flush\nxfrm policy setdefault out accept",
        );
        send("203.0.113.5:9").unwrap();
    });
}

#[test]
#[ignore = "needs iproute2"]
fn a_vpn_without_carrier_keeps_its_routes_unless_the_kernel_ignores_them() {
    isolated(|| {
        let net = network();
        change(&net, "-4", "route add 203.0.113.0/24 dev vpn0");
        assert!(try_ip(&net.client, "", "link set tunnel down"));
        eventually("the route to know", || {
            let routes = net.server.output(&mut command("ip route")).stdout;
            packet::contains(&routes, b"linkdown")
        });
        let socket = our_udp("0.0.0.0:0");
        assert!(socket.send_to(b"x", (FAR, 9)).is_err());
        net.server
            .sysctl("net.ipv4.conf.vpn0.ignore_routes_with_linkdown", "1");
        await_daemon();
        socket.send_to(b"x", (FAR, 9)).unwrap();
    });
}

#[test]
#[ignore = "needs iproute2"]
fn a_large_table_is_followed_to_its_last_route() {
    isolated(|| {
        let net = network();
        let socket = our_udp("[::]:0");
        let far = |number: u16| Ipv6Addr::new(0x2001, 0xdb8, 0x8000 + number, 0, 0, 0, 0, 1);
        socket.send_to(b"x", (far(0), 9)).unwrap();
        let routes = (0..20_000)
            .step_by(2)
            .map(|it| format!("route add {}/48 dev vpn0\n", far(it)));
        change(&net, "-6", &routes.collect::<String>());
        for number in [0, 1, 2, 9_999, 19_997, 19_998] {
            // Unlike a send, this waits for the answer however long the daemon takes.
            assert_eq!(socket.connect((far(number), 9)).is_ok(), number % 2 == 1);
        }
    });
}
