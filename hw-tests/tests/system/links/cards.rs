use std::io::{ErrorKind, Read};

use super::*;

const TWO_CARDS: &str = "
    nic = 'model:a'
    address = '192.0.2.1/25'
    kernel-port = 'tcp:22'
    workers = 2
    [[link]]
    nic = 'tap:b'
    address = '192.0.2.129/25'";

/// Hands the cable `b` from `first` to `second`, and gives both their addresses.
fn plug_in(first: &Host, second: &Host) {
    let index = first.link("b").index;
    first
        .netlink()
        .move_to_namespace(index, second.as_fd())
        .unwrap();
    for (host, cable, address) in [
        (first, "a", "192.0.2.2/25"),
        (second, "b", "192.0.2.130/25"),
    ] {
        host.netlink()
            .set_mac(host.link(cable).index, CLIENT_MAC)
            .unwrap();
        host.configure(cable, &[address]);
    }
}

fn interfaces() -> Vec<String> {
    let links = Host::here().netlink().links().unwrap().into_iter();
    let ours = links.filter(|link| link.alias.is_some());
    ours.map(|link| link.name).collect()
}

#[test]
fn one_listener_serves_two_cards_through_a_restart_and_the_failure_of_one() {
    isolated(|| {
        let (first, second) = (Host::new("first"), Host::new("second"));
        let daemon = start_daemon(TWO_CARDS, &first, &["a", "b"]);
        plug_in(&first, &second);
        let service = start_echoes();
        check_echoes(&first, &["192.0.2.1"]);
        check_echoes(&second, &["192.0.2.129"]);

        let streams =
            [KERNEL_PORT, SERVICE_PORT].map(|port| second.connect(at("192.0.2.129", port)));
        streams.iter().for_each(|it| check_echo(it, 1, 100));
        daemon.kill();
        let daemon = start_daemon(TWO_CARDS, &first, &["a", "b"]);
        plug_in(&first, &second);
        first.netlink().delete_link(first.link("a").index).unwrap();
        daemon.wait_for_log("model:a is out of use");
        eventually("no carrier", || !Host::here().link("usnet0").carrier);
        streams.iter().for_each(|it| check_echo(it, 2, 100));

        service.kill();
        let end = (&streams[1]).read(&mut [0]).unwrap_err();
        assert_eq!(end.kind(), ErrorKind::ConnectionReset);
        second
            .netlink()
            .delete_link(second.link("b").index)
            .unwrap();
        assert!(!daemon.wait().success());
    });
}

#[test]
fn every_interface_stays_for_a_restart_until_it_is_no_link_or_its_card_is_unbound() {
    isolated(|| {
        let run = |config: &str| {
            let daemon = start_daemon(config, &Host::here(), &[]);
            daemon.signal(Signal::TERM);
            daemon.finish();
            interfaces()
        };
        let bond = "nic = ['tap:a', 'tap:b']\nbond = 'lacp'";
        let all = format!("{bond}{WITH_VLAN}\n[[link]]\nnic = 'tap:c'");
        assert_eq!(run(&all), ["usnet0", "vlan100", "usnet2"]);
        cli("unbind tap:b");
        assert_eq!(interfaces(), ["usnet2"]);
        run(&all);
        assert_eq!(run(bond), ["usnet2", "usnet0"]);
        assert_eq!(run(&format!("cleanup-on-exit = true\n{all}")), [""; 0]);
    });
}
