//! Both ports of a card in one IOMMU group.

use anyhow::{Result, ensure};
use usnet_hw_tests::{CABLE, CLIENT_V4, SERVER_V4, check_echo};
use usnet_ixgbe_model::{Kind, Spec};

use super::linux::Interface;
use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, Machine};

/// Linux trusts the two ports of an 82599 to be isolated, but not those of this X540.
pub(super) fn machine() -> Machine {
    Machine {
        two_ports: true,
        ..Machine::with([Spec::new(Kind::X540)])
    }
}

pub(super) fn run(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    let (first, second) = (&guest.ports[0].address, &guest.ports[1].address);
    let ping = format!("ping -c 1 -W 2 {CLIENT_V4}");
    let interface = checks.require("Linux's driver has both, and uses the second", || {
        guest.run("modprobe -a ixgbe vfio-pci vfio_iommu_type1")?;
        Interface::up(guest, &guest.ports[1])
    })?;
    checks.check("doctor tells what bind will do to the sibling", || {
        let report = guest.run(&format!("usnetd doctor {first}"))?;
        ensure!(
            report.contains(&format!("shared with {second} (eth1)")),
            report
        );
        Ok(())
    })?;
    checks.check(
        "bind takes a sibling's addresses, or a macvlan, only with --force",
        || {
            guest.is_refused(&format!("usnetd bind {first}"), "eth1 has addresses")?;
            guest.run("modprobe macvlan && ip link add link eth0 name upper type macvlan")?;
            guest.is_refused(&format!("usnetd bind {second}"), "eth0 carries upper")?;
            interface.works_at(10_000)
        },
    )?;
    checks.require("bind takes both, and says so first", || {
        let report = guest.run(&format!("usnetd bind --force {first}"))?;
        ensure!(
            report.starts_with(&format!("{second} (eth1) shares")),
            report
        );
        guest.run("! ls /sys/class/net | grep eth && usnetd doctor")
    })?;
    checks.require(
        "usnetd runs on either, and keeps others from the sibling",
        || {
            for (used, idle) in [(first, second), (second, first)] {
                guest.start_daemon(&format!(
                    "usnetd run --nic {used} --address {SERVER_V4}/24 --cleanup-on-exit"
                ))?;
                guest.wait_for(&ping)?;
                ensure!(
                    guest.has_logged(&format!("{idle} shares an IOMMU group")),
                    "it did not mention {idle}"
                );
                guest.is_refused(
                    &format!("usnetd unbind {idle}"),
                    "another in its IOMMU group",
                )?;
                guest.stop_daemon()?;
            }
            Ok(())
        },
    )?;
    checks.require("one listener serves both, as two links", || {
        as_two_links(guest)
    })?;
    checks.check(
        "the self-test measures packets a second between them",
        || {
            guest.ports[0].cable_to(Some(&guest.ports[1]));
            guest.ports[1].cable_to(Some(&guest.ports[0]));
            let report = guest.run(&format!("usnetd self-test {first} {second}"));
            guest.ports.iter().for_each(|port| port.cable_to(None));
            let report = report?;
            ensure!(
                report.matches("frames of 64 bytes a second").count() == 2,
                report
            );
            Ok(())
        },
    )?;
    checks.check("unbind of one gives Linux both, as they were", || {
        let report = guest.run(&format!("usnetd unbind {first}"))?;
        ensure!(report.starts_with(&format!("{second} shares")), report);
        guest.run("test -e /sys/class/net/eth0")?;
        interface.works_at(10_000)
    })
}

/// Each port has a client of its own, so an answer by the wrong port never arrives.
fn as_two_links(guest: &Guest) -> Result<()> {
    let (first, second) = (&guest.ports[0], &guest.ports[1]);
    second.client.configure(CABLE, &["198.51.100.2/24"]);
    guest.run(&format!(
        r#"printf '[[link]]\nnic = "{}"\naddress = "198.51.100.1/24"\n' > /tmp/links.toml"#,
        second.address
    ))?;
    guest.start_daemon(&format!(
        "usnetd run --config /tmp/links.toml --nic {} --address {SERVER_V4}/24 --cleanup-on-exit",
        first.address
    ))?;
    let service = guest.spawn("agent echo 7000")?;
    for (port, server) in [(first, SERVER_V4), (second, [198, 51, 100, 1].into())] {
        check_echo(&port.connect(server.into(), 7000)?, 1, 100_000);
    }
    guest.wait_for(&format!(
        "ping -c 1 -W 2 {CLIENT_V4} && ping -c 1 -W 2 198.51.100.2"
    ))?;
    guest.run(&format!("kill {service}"))?;
    guest.stop_daemon()
}
