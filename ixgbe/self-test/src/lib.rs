//! Tests a card with the driver, and writes a report that is enough to mend a fault from afar.
//! `usnetd self-test` runs it.
//!
//! The report names the card, its firmware and its module, and times each step. After a failure it
//! lists the last register accesses. It holds no Ethernet or IP address of the host, and no serial number.

#![forbid(unsafe_code)]

mod cable;
/// For the driver's own tests, and not stable.
#[doc(hidden)]
pub mod frames;
mod loopback;
mod report;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use usnet_ixgbe::{Card, Device, Model, Queue, identify};

use crate::loopback::{CHECKS, Loopback};
use crate::report::Report;

/// A copper link can take this long.
const LINK_PATIENCE: Duration = Duration::from_secs(10);

// Offsets in configuration space.
const REVISION: u16 = 0x08;
const SUBSYSTEM_VENDOR: u16 = 0x2C;
const SUBSYSTEM: u16 = 0x2E;
const LINK_STATUS: u16 = 0xB2;

/// Tests each port, writes the report to `out`, and returns how many steps failed.
///
/// One port sends nothing on its cable. Two must be cabled to each other: each then floods the
/// other for a second, to measure packets a second.
pub fn run(ports: &[Arc<dyn Device>], out: &mut dyn Write) -> io::Result<usize> {
    let Some(first) = ports.first() else {
        return Err(io::Error::other("there is no port to test"));
    };
    let mut report = Report::new(Arc::clone(first), out);
    let system = rustix::system::uname();
    let [release, machine] =
        [system.release(), system.machine()].map(|name| name.to_string_lossy());
    report.line(format_args!(
        "usnet {} on Linux {release}, {machine}",
        env!("CARGO_PKG_VERSION")
    ));

    for (number, device) in (1..).zip(ports) {
        report.line(format_args!("\nPort {number}"));
        if report
            .step("identify it", |findings| {
                describe(device.as_ref()).map(|text| findings.push(text))
            })
            .is_some()
        {
            test_in_loopback(device, &mut report);
        }
    }
    report.line(format_args!("\nOn the wire"));
    let mut running = Vec::new();
    for (number, device) in (1..).zip(ports) {
        let config = report.config();
        let start = |_: &mut _| Ok(Card::start(Arc::clone(device), &config)?);
        running.extend(report.step(&format!("start port {number}"), start).map(
            |(card, queues)| Running {
                number,
                card,
                queues,
            },
        ));
    }
    for Running { number, card, .. } in &mut running {
        let watch = |findings: &mut _| watch_link(card, first.as_ref(), findings);
        report.step(&format!("watch port {number}'s link"), watch);
    }
    if let [one, other] = running.as_mut_slice() {
        for _ in 0..2 {
            let name = format!("port {} floods port {}", one.number, other.number);
            report.step(&name, |findings| {
                cable::flood(one, other, first.as_ref(), findings)
            });
            std::mem::swap(one, other);
        }
    }
    report.finish()
}

/// A port that has been started on the wire.
struct Running {
    number: usize,
    card: Card,
    queues: Vec<Queue>,
}

fn describe(device: &dyn Device) -> Result<String> {
    let (id, model) = (device.id(), identify(device.id())?);
    let [revision, vendor, subsystem, link] = [REVISION, SUBSYSTEM_VENDOR, SUBSYSTEM, LINK_STATUS]
        .map(|offset| device.read_config(offset));
    let (revision, link) = (revision? & 0xFF, link?);
    Ok(format!(
        "{model}, {id}, subsystem {:04x}:{:04x}, revision {revision}, PCIe generation {} x{}",
        vendor?,
        subsystem?,
        link & 0xF,
        link >> 4 & 0x3F
    ))
}

fn test_in_loopback(device: &Arc<dyn Device>, report: &mut Report<'_>) {
    if identify(device.id()).is_ok_and(Model::is_virtual) {
        return report.line(format_args!("skipped: a virtual function has no loopback"));
    }
    let config = report.config();
    let Some(mut port) = report.step("start it in loopback", |_| {
        Loopback::start(Arc::clone(device), config)
    }) else {
        return;
    };
    for (name, check) in CHECKS {
        report.step(name, |_| check(&mut port));
    }
    report.step("read the counters", |findings| {
        let totals = port.stats()?.named().filter(|&(_, total)| total > 0);
        findings.extend(totals.map(|(name, total)| format!("{name} {total}")));
        Ok(())
    });
}

/// Link is reported, not required: there may be no cable.
fn watch_link(card: &mut Card, clock: &dyn Device, findings: &mut Vec<String>) -> Result<()> {
    let deadline = clock.now() + LINK_PATIENCE;
    while !card.link().is_up() && clock.now() < deadline {
        clock.sleep(Duration::from_millis(100));
        card.upkeep()?;
    }
    findings.push(format!("the link is {}", card.link()));
    match card.alarm() {
        Some(alarm) if !card.link().is_up() => bail!(alarm),
        _ => Ok(()),
    }
}
