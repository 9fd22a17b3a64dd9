//! The driver without the daemon: the self-test, claims, and the examples.

use anyhow::ensure;
use usnet_hw_tests::{CABLE, CLIENT_V4, SERVER_V4, packet};

use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, patiently};

pub(super) const PROGRAMS: &[(&str, &str)] = &[
    ("test", "claims"),
    ("example", "generator"),
    ("example", "forwarder"),
];

pub(super) fn run(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    checks.require("the cards go to vfio-pci", || guest.hand_cards_to_vfio())?;
    for port in &guest.ports {
        checks.check(&format!("{}: usnetd self-test", port.name), || {
            let report = guest.run(&format!("usnetd self-test {}", port.address))?;
            ensure!(report.ends_with("Every step passed."), report);
            Ok(())
        })?;
    }
    let (first, second) = (&guest.ports[0], &guest.ports[1]);
    checks.check("only its driver can steer a claimed card", || {
        guest
            .run(&format!(
                "USNET_TEST_NIC={} claims | grep PASSED",
                second.address
            ))
            .map(drop)
    })?;
    checks.check("the generator's frames all arrive", || {
        const COUNT: u64 = 5000;
        let arrived = || first.client.counters(CABLE).rx_packets;
        let before = arrived();
        guest.run(&format!("generator {} --count {COUNT}", first.address))?;
        patiently("the frames", || Ok(arrived() >= before + COUNT))?;
        ensure!(
            arrived() == before + COUNT,
            "{} arrived",
            arrived() - before
        );
        Ok(())
    })?;
    checks.check("the forwarder joins two cards", || {
        let forwarder = guest.spawn(&format!("forwarder {} {}", first.address, second.address))?;
        for (from, to) in [(first, second), (second, first)] {
            let wire = to.client.wire(CABLE);
            patiently("a forwarded frame", || {
                from.inject(
                    [2; 6],
                    &packet::udp((CLIENT_V4, 9), (SERVER_V4, 9), b"across"),
                );
                Ok(wire
                    .drain()
                    .iter()
                    .any(|frame| packet::contains(frame, b"across")))
            })?;
        }
        guest
            .run(&format!("kill {forwarder} && ! wait {forwarder}"))
            .map(drop)
    })
}
