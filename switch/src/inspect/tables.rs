//! Reports as aligned text.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use unicode_width::UnicodeWidthStr;

use super::links;
use super::report::{ABANDONED, EXPORTER_USER, Flows, KERNEL, Program, Status, label};
use crate::cli::printable;
use crate::config::user_name;
use crate::firewall::{Summary, for_period};
use crate::worker::Drops;

/// A service may have hundreds of ports, and a host as many routes. `--json` lists them all.
const MOST_SHOWN: usize = 6;

/// Rows under a header. A heading that begins with `>` makes its column a right-aligned one.
pub(super) struct Table {
    header: &'static [&'static str],
    rows: Vec<Vec<String>>,
    /// Those of the rows written so far.
    widths: Vec<usize>,
}

impl Table {
    pub(super) fn new(header: &'static [&'static str]) -> Self {
        let headings = header
            .iter()
            .map(|heading| heading.trim_start_matches('>').into());
        Self {
            header,
            rows: vec![headings.collect()],
            widths: vec![0; header.len()],
        }
    }

    pub(super) fn push(&mut self, cells: &[&dyn Display]) {
        self.rows.push(
            cells
                .iter()
                .map(|cell| printable(&cell.to_string()))
                .collect(),
        );
    }

    /// Writes the rows, and forgets them. Any that follow are at least as wide.
    pub(super) fn write(&mut self, out: &mut impl Write) -> io::Result<()> {
        for row in &self.rows {
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.width().max(*width);
            }
        }
        for row in self.rows.drain(..) {
            let cells =
                row.iter()
                    .zip(&self.widths)
                    .zip(self.header)
                    .map(|((cell, width), heading)| {
                        let padding = " ".repeat(width - cell.width());
                        if heading.starts_with('>') {
                            padding + cell
                        } else {
                            cell.clone() + &padding
                        }
                    });
            writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }

    /// Writes it after a blank line, unless it has no rows.
    pub(super) fn write_if_any(&mut self, out: &mut impl Write) -> io::Result<()> {
        if self.rows.len() == 1 {
            return Ok(());
        }
        writeln!(out)?;
        self.write(out)
    }
}

/// The card and its link, in a line.
pub(super) fn headline(status: &Status) -> String {
    let link = status
        .card
        .link_mbps
        .map_or("DOWN".into(), |mbps| format!("up, {mbps} Mbit/s"));
    printable(&format!("{}, link {link}", status.card.description))
}

pub(super) fn status(status: &Status, out: &mut impl Write) -> io::Result<()> {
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
    writeln!(out, "Card       {}", headline(status))?;
    writeln!(
        out,
        "Interface  {}, {}, MTU {}, addresses {addresses}",
        printable(&interface.name),
        card.mac,
        interface.mtu
    )?;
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
    }

    firewall(&status.firewall, out)?;

    if links::are_worth_listing(status) {
        links::tables(&status.links, out)?;
    }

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
    owners.write_if_any(out)?;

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
    traffic.write_if_any(out)?;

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
    drops.write_if_any(out)?;

    programs(&status.programs, out)?;

    if links::are_worth_listing(status) {
        return links::card_counters(&status.links, out);
    }
    let mut counters = Table::new(&["CARD COUNTER", ">VALUE"]);
    for (name, value) in card.counters.iter().filter(|(_, value)| **value > 0) {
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

pub(super) fn flows(report: &Flows, out: &mut impl Write) -> io::Result<()> {
    let mut rules = Table::new(&[
        "RULE OF", "PROTOCOL", "LOCAL", "REMOTE", "ACCEPTS", ">PACKETS", ">FLOWS",
    ]);
    for rule in &report.rules {
        rules.push(&[
            &rule.owner,
            &rule.protocol,
            &rule.local,
            &rule.remote,
            &rule.accepts,
            &rule.packets,
            &rule.flows,
        ]);
    }
    rules.write(out)?;
    let mut flows = Table::new(&["FLOW OF", "PROTOCOL", "LOCAL", "REMOTE", "STATE", ">IDLE"]);
    for flow in &report.flows {
        let idle = format!("{} s", flow.idle_seconds);
        flows.push(&[
            &flow.owner,
            &flow.protocol,
            &flow.local,
            &flow.remote,
            &flow.state,
            &idle,
        ]);
    }
    flows.write_if_any(out)
}

pub(super) fn list(items: impl ExactSizeIterator<Item: Display>, most: usize) -> String {
    let hidden = items.len().saturating_sub(most);
    let shown = items
        .take(most)
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ");
    match hidden {
        0 if shown.is_empty() => "none".into(),
        0 => shown,
        _ => format!("{shown} and {hidden} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_a_service_calls_itself() {
        let mut table = Table::new(&["NAME", ">PID"]);
        table.push(&[&"网络", &7]);
        table.push(&[&"a\n\x1b", &12345]);
        table.push(&[&"\u{202e}", &1]);
        let mut text = Vec::new();
        table.write(&mut text).unwrap();
        let expected =
            "NAME         PID\n网络           7\na\\n\\u{1b}  12345\n\\u{202e}       1\n";
        assert_eq!(String::from_utf8(text).unwrap(), expected);
    }
}
