//! `usnetd status` as text: a line for each part of the switch, and then tables.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use super::links;
use super::report::{ABANDONED, EXPORTER_USER, KERNEL, OUTDATED_SHIELD, Program, Status, label};
use super::tables::{Table, list};
use crate::cli::printable;
use crate::config::user_name;
use crate::firewall::{Summary, for_period};
use crate::worker::Drops;

/// A service may have hundreds of ports, and a host as many routes. `--json` lists them all.
const MOST_SHOWN: usize = 6;

/// The card and its link in a line, or with several which links are down.
pub(super) fn headline(status: &Status) -> String {
    if links::are_worth_listing(status) {
        let down = status.links.iter().filter(|link| link.link_mbps.is_none());
        let down = Vec::from_iter(down.map(|link| &link.interface));
        let cards: usize = status.links.iter().map(|link| link.cards.len()).sum();
        let state = match down.is_empty() {
            true => "all up".into(),
            false => format!("DOWN: {}", list(down.iter(), MOST_SHOWN)),
        };
        return printable(&format!(
            "cards {cards}, links {}, {state}",
            status.links.len()
        ));
    }
    let link = status
        .card
        .link_mbps
        .map_or("DOWN".into(), |mbps| format!("up, {mbps} Mbit/s"));
    printable(&format!("{}, link {link}", status.card.description))
}

pub(super) fn write(status: &Status, out: &mut impl Write) -> io::Result<()> {
    summary(status, out)?;
    firewall(&status.firewall, out)?;
    if links::are_worth_listing(status) {
        links::tables(&status.links, out)?;
    }
    stacks(status, out)?;
    traffic(status, out)?;
    drops(status, out)?;
    programs(&status.programs, out)?;
    card_counters(status, out)
}

fn summary(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let Status {
        card,
        interface,
        workers,
        claims,
        flows,
        uptime_seconds,
        ..
    } = status;
    let addresses = list(interface.addresses.iter(), usize::MAX);
    if links::are_worth_listing(status) {
        writeln!(out, "Wire       {}", headline(status))?;
    } else {
        let (name, mac, mtu) = (printable(&interface.name), &card.mac, interface.mtu);
        writeln!(out, "Card       {}", headline(status))?;
        writeln!(
            out,
            "Interface  {name}, {mac}, MTU {mtu}, addresses {addresses}"
        )?;
    }
    writeln!(
        out,
        "Routes     {}",
        list(interface.routes.iter(), MOST_SHOWN)
    )?;
    writeln!(
        out,
        "Switch     up {uptime_seconds:.0} s, workers {workers}, rules {claims}, flows {flows}"
    )?;
    if let Some(shield) = &status.shield {
        let state = match shield.pid {
            Some(pid) => format!("up, process {pid}, threads {}", shield.threads),
            None => "DOWN, so the kernel's TCP is cut off".into(),
        };
        let (failures, exempt) = (shield.failures, list(shield.exemptions.iter(), usize::MAX));
        writeln!(
            out,
            "Shield     {state}, failures {failures}, except {exempt}"
        )?;
        if shield.outdated {
            writeln!(out, "           It runs {OUTDATED_SHIELD}.")?;
        }
    }
    if let Some(address) = status.metrics {
        writeln!(out, "Metrics    http://{address}/metrics")?;
    }
    Ok(())
}

fn stacks(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let mut owners = Table::new(&["STACK", ">PID", "USER", "PORTS"]);
    owners.push(&[
        &KERNEL,
        &"-",
        &"-",
        &list(status.kernel.ports.iter(), usize::MAX),
    ]);
    for service in &status.services {
        let pid = service.pid.map_or("-".into(), |pid| pid.to_string());
        let user = (service.user.clone()).unwrap_or_else(|| user_id(Some(service.uid)));
        let held: Vec<_> = service
            .addresses
            .iter()
            .map(ToString::to_string)
            .chain(service.ports.iter().cloned())
            .collect();
        owners.push(&[
            &label(&service.name, service.id),
            &pid,
            &user,
            &list(held.iter(), MOST_SHOWN),
        ]);
    }
    owners.write_if_any(out)
}

fn traffic(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let mut traffic = Table::new(&[
        "PORT",
        ">RECEIVED",
        ">BYTES",
        ">DROPPED",
        ">SENT",
        ">BYTES",
        ">DROPPED",
    ]);
    for (name, counters) in status.ports() {
        let (rx, tx) = (counters.received, counters.sent);
        traffic.push(&[
            &name,
            &rx.packets,
            &rx.bytes,
            &rx.dropped,
            &tx.packets,
            &tx.bytes,
            &tx.dropped,
        ]);
    }
    traffic.write_if_any(out)
}

fn drops(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let mut drops = Table::new(&["DROPPED AS", ">FRAMES", "WHY"]);
    let reasons = Drops::default();
    for (name, explanation) in reasons
        .iter()
        .map(|(name, explanation, _)| (name, explanation))
        .chain([ABANDONED])
    {
        if let Some(count @ 1..) = status.drops.get(name) {
            drops.push(&[&name, count, &explanation]);
        }
    }
    drops.write_if_any(out)
}

fn card_counters(status: &Status, out: &mut impl Write) -> io::Result<()> {
    if links::are_worth_listing(status) {
        return links::card_counters(&status.links, out);
    }
    let mut counters = Table::new(&["CARD COUNTER", ">VALUE"]);
    for (name, value) in status.card.counters.iter().filter(|(_, value)| **value > 0) {
        counters.push(&[name, value]);
    }
    counters.write_if_any(out)
}

/// The counters of the services' own stacks that are not zero.
fn programs(programs: &[Program], out: &mut impl Write) -> io::Result<()> {
    let mut table = Table::new(&[
        "PROGRAM",
        ">UID",
        ">CONNECTIONS",
        "TCP EVENTS",
        "DROPPED AS",
    ]);
    let counts = |totals: &BTreeMap<String, u64>| {
        let occurred = totals.iter().filter(|(_, count)| **count > 0);
        let counts = Vec::from_iter(occurred.map(|(name, count)| format!("{name} {count}")));
        list(counts.iter(), MOST_SHOWN)
    };
    for program in programs.iter().filter(|program| program.stacks > 0) {
        table.push(&[
            &program.name,
            &user_id(program.uid),
            program.levels.get("connections").unwrap_or(&0),
            &counts(&program.events),
            &counts(&program.drops),
        ]);
    }
    table.write_if_any(out)
}

fn user_id(uid: Option<u32>) -> String {
    (uid.filter(|&uid| uid != EXPORTER_USER)).map_or("-".into(), |uid| uid.to_string())
}

fn firewall(summary: &Summary, out: &mut impl Write) -> io::Result<()> {
    for filter in &summary.filters {
        writeln!(out, "Filter     {}", printable(filter))?;
    }
    if summary.bans > 0 {
        writeln!(out, "Bans       {}; `usnetd bans` lists them", summary.bans)?;
    }
    for opened in &summary.opened {
        let user = user_name(opened.uid).unwrap_or_else(|| opened.uid.to_string());
        let left = for_period(opened.seconds_left.map(Duration::from_secs));
        let line = format!("{}{left}, by {user}", opened.port);
        writeln!(out, "Opened     {}", printable(&line))?;
    }
    Ok(())
}
