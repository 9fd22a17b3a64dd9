//! Ten times the usual size, within a cap on memory. `--nocapture` shows the figures.

use std::net::Ipv4Addr;
use std::time::Instant;

use rustix::process::{Resource, getrlimit, setrlimit};

use super::*;

fn report(what: &str, net: &Network, began: Instant, cap_mib: u64) {
    let mib = net.daemon().resident_bytes() >> 20;
    println!(
        "{what}: {:.1?}, and the daemon holds {mib} MiB",
        began.elapsed()
    );
    assert!(mib < cap_mib);
}

#[test]
fn a_thousand_services_each_get_their_own() {
    isolated(|| {
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files).unwrap();
        let net = Network::tap().start();
        let (began, idle) = (Instant::now(), net.daemon().open_descriptors());
        let mut services: Vec<_> = (2000..3000).map(|port| (port, Raw::on_udp(port))).collect();
        let cable = net.cable();
        for (port, _) in &services {
            cable.send(&net.frame(&packet::udp(
                (CLIENT_V4, 9),
                (SERVER_V4, *port),
                &port.to_be_bytes(),
            )));
        }
        for (port, service) in &mut services {
            assert!(service.receive().ends_with(&port.to_be_bytes()));
        }
        report("1,000 services", &net, began, 100);
        drop(services);
        eventually("all to be freed", || {
            net.daemon().open_descriptors() <= idle
        });
    });
}

#[test]
fn a_million_flows_fit_and_leave_with_their_service() {
    const FLOWS: u32 = 1_000_000;
    isolated(|| {
        let net = with_config("[[quota]]\nflows = 1000000").start();
        let (mut control, mut rule) = (
            Client::connect(CONTROL_SOCKET.as_ref()).unwrap(),
            Rule::port(UDP, None, 53),
        );
        let channel = control.attach(usnet_channel::MAX_PAGES).unwrap();
        let mut stack = Raw {
            control,
            channel,
            reservations: Vec::new(),
        };
        rule.replies_only = true;
        stack.claim(rule).unwrap();
        // Frames are matched before they are lost, and nobody has to refuse a million of them.
        net.set_cable(false);
        let remote = |flow: u32| {
            let [_, host, high, low] = flow.to_be_bytes();
            (
                Ipv4Addr::new(192, 0, 2, 100 + host),
                u16::from_be_bytes([high, low]),
            )
        };
        let began = Instant::now();
        for flow in (0..)
            .filter(|&flow| remote(flow).1 != 0)
            .take(FLOWS as usize)
        {
            stack.send(&packet::udp((SERVER_V4, 53), remote(flow), b""));
        }
        eventually("the last flow", || stack.channel.is_drained());
        assert_eq!(net.status()["flows"], FLOWS);
        report("1,000,000 flows", &net, began, 200);

        net.set_cable(true);
        let cable = net.cable();
        cable.send(&net.frame(&packet::udp(remote(2 * FLOWS), (SERVER_V4, 53), b"unasked")));
        cable.send(&net.frame(&packet::udp(remote(FLOWS), (SERVER_V4, 53), b"reply")));
        assert!(stack.receive().ends_with(b"reply"));
        drop(stack);
        eventually("the flows to go", || net.status()["flows"] == 0);
    });
}
