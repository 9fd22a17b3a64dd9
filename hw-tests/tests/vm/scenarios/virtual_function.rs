//! Virtual functions, whose physical function's driver the software card plays.

use std::net::Ipv6Addr;
use std::time::Duration;

use anyhow::{Result, ensure};
use usnet_hw_tests::{SERVER_V4, check_echo};
use usnet_ixgbe_model::{Fault, Host, Kind, Spec};

use super::dpdk::{Testpmd, answers_pings};
use super::linux::Interface;
use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, Machine, patiently};
use crate::port::Port;

/// The client has never heard of it, so it must ask by multicast.
const NEW_ADDRESS: Ipv6Addr = Ipv6Addr::new(0x2001, 0xDB8, 0, 0, 0, 0, 0, 0x4577);
const HOST_RESET: Fault = Fault::HostResets(Duration::from_secs(1));

/// An untrusted function, one with no address, and a trusted one with an old and slow host.
pub(super) fn machine() -> Machine {
    let mut cards = [Kind::Sfp, Kind::X540, Kind::X550].map(Spec::virtual_function);
    if let [_, Some(careless), Some(old)] = cards.each_mut().map(|spec| spec.host.as_mut()) {
        careless.address = None;
        old.is_trusted = true;
        old.mailbox_version = 1;
        old.reply_delay = Duration::from_millis(5);
    }
    Machine::with(cards)
}

pub(super) fn run(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    checks.require("ixgbevf probes every function", || {
        guest.run("agent kernel-echo 7 & modprobe -a ixgbevf vfio-pci vfio_iommu_type1")
    })?;
    for port in &guest.ports {
        let name = |what| format!("{}: {what}", port.name);
        let interface = checks.require(&name("ixgbevf has link, and pings"), || {
            Interface::up(guest, port)
        })?;
        checks.check(&name("TCP with offloads, on IPv4 and IPv6"), || {
            interface.echoes()
        })?;
        if port.kind == Kind::Sfp {
            checks.check(&name("ixgbevf recovers from a reset of the host"), || {
                reset_host(port)?;
                interface.works_at(10_000)
            })?;
        }
        checks.require(&name("the interface goes down"), || interface.down())?;
    }

    let untrusted = &guest.ports[0];
    checks.check(
        "usnetd serves IPv6 on an untrusted function, through a reset of the host",
        || serve(guest, untrusted),
    )?;

    let testpmd = checks.require("testpmd starts on every function", || {
        // DPDK would pick an address of its own, which the pings could not know.
        let careless = &guest.ports[1];
        careless.card.set_host(Host::assigning(careless.mac));
        Testpmd::start(guest, 2)
    })?;
    for port in &guest.ports {
        checks.check(
            &format!("{}: testpmd answers 20 of 20 pings", port.name),
            || answers_pings(port, 20),
        )?;
    }
    checks.check("testpmd ends", || testpmd.quit())
}

/// Returns once the driver has noticed.
fn reset_host(port: &Port) -> Result<()> {
    let before = port.card.resets();
    port.card.inject(HOST_RESET);
    patiently("the driver to reset the function", || {
        Ok(port.card.resets() > before)
    })
}

fn serve(guest: &Guest, port: &Port) -> Result<()> {
    let address = &port.address;
    let report = guest.run(&format!("usnetd doctor {address}"))?;
    ensure!(report.contains("82599 virtual function"), report);
    guest.run(&format!(
        "usnetd bind {address} && usnetd self-test {address}"
    ))?;
    guest.start_daemon(&format!(
        "usnetd run --nic {address} --workers 2 --address {SERVER_V4}/24 --address {NEW_ADDRESS}/64"
    ))?;
    guest.run("agent echo 7000 > /dev/ttyS0 2>&1 & service=$!")?;
    let stream = port.connect(NEW_ADDRESS.into(), 7000)?;
    check_echo(&stream, 1, 100_000);
    reset_host(port)?;
    check_echo(&stream, 2, 100_000);
    ensure!(
        port.card.activity().spoofed == 0,
        "a frame had another source address"
    );

    guest.run("kill $service")?;
    guest.stop_daemon()?;
    guest
        .run(&format!(
            "usnetd unbind {address} | grep 'back with ixgbevf'"
        ))
        .map(drop)
}
