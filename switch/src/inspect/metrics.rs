//! A status in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};

use super::report::{Program, Shield, Status};
use crate::cli::printable;
use crate::worker::Traffic;

/// How many ports have series of their own.
const MAX_PORTS: usize = 1024;

pub(crate) fn write(status: &Status, out: &mut impl Write) -> io::Result<()> {
    switch(status, out)?;
    status.shield.iter().try_for_each(|it| shield(it, out))?;
    traffic(status, out)?;
    super::links::metrics(&status.links, out)?;
    programs(&status.programs, out)
}

/// The metric that `usnetd metrics` keeps for old dashboards, although Prometheus's rules want bytes.
/// Settings with `--metrics` are newer than its deprecation, so they go without it.
pub(super) fn write_deprecated(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let bits = u64::from(status.card.link_mbps.unwrap_or(0)) * 1_000_000;
    let help = "Deprecated: use usnet_link_speed_bytes.";
    Family::begin(out, "link_bits_per_second", help)?.sample(&[], bits)
}

fn switch(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let mbps = status.card.link_mbps;
    #[rustfmt::skip]
    let gauges: [(&str, &str, &dyn Display); _] = [
        ("uptime_seconds", "Time since the daemon started.", &status.uptime_seconds),
        ("link_up", "Whether the first link is up.", &u8::from(mbps.is_some())),
        ("services", "Attached services.", &status.services.len()),
        ("rules", "Claimed and exposed ports.", &status.claims),
        ("flows", "Reply flows in the tables.", &status.flows),
        ("bans", "Banned networks.", &status.firewall.bans),
        ("opened_ports", "Rules that `usnetd open` has added.", &status.firewall.opened.len()),
        ("fragment_bytes", "Memory that holds unfinished datagrams.", &status.fragment_bytes),
    ];
    for (name, help, value) in gauges {
        Family::begin(out, name, help)?.sample(&[], value)?;
    }
    Family::begin(out, "drops_total", "Frames dropped for each reason.")?.samples(
        &[],
        "reason",
        &status.drops,
    )?;
    Family::begin(out, "card_events_total", "The card's own counters.")?.samples(
        &[],
        "counter",
        &status.card.counters,
    )
}

fn shield(shield: &Shield, out: &mut impl Write) -> io::Result<()> {
    let help = "Whether the shield runs. If not, the kernel's TCP is cut off.";
    Family::begin(out, "shield_up", help)?.sample(&[], u8::from(shield.running))?;
    let help = "Shields that have died, hung or been of no use.";
    Family::begin(out, "shield_failures_total", help)?.sample(&[], shield.failures)
}

fn traffic(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let mut per_port = |name, help, value: fn(Traffic) -> u64| {
        let mut family = Family::begin(out, name, help)?;
        for (port, counters) in status.ports().take(MAX_PORTS) {
            for (direction, traffic) in [("received", counters.received), ("sent", counters.sent)] {
                family.sample(&[("port", &port), ("direction", direction)], value(traffic))?;
            }
        }
        io::Result::Ok(())
    };
    per_port("packets_total", "Frames through each port.", |it| {
        it.packets
    })?;
    per_port("bytes_total", "Bytes through each port.", |it| it.bytes)?;
    per_port("port_drops_total", "Frames dropped at each port.", |it| {
        it.dropped
    })
}

fn programs(programs: &[Program], out: &mut impl Write) -> io::Result<()> {
    let uids = programs
        .iter()
        .map(|it| it.uid.map_or_else(String::new, |uid| uid.to_string()));
    let uids = Vec::from_iter(uids);
    let labelled = (programs.iter().zip(&uids))
        .map(|(program, uid)| (program, [("program", &*program.name), ("uid", &**uid)]));
    let mut family = Family::begin(out, "program_stacks", "Attached stacks of each program.")?;
    for (program, labels) in labelled.clone() {
        family.sample(&labels, program.stacks)?;
    }
    let mut per_program = |name, help, label, values: fn(&Program) -> &BTreeMap<String, u64>| {
        let mut family = Family::begin(out, name, help)?;
        (labelled.clone()).try_for_each(|(it, labels)| family.samples(&labels, label, values(it)))
    };
    let help = "What has happened in each program's TCP.";
    per_program("program_events_total", help, "event", |it| &it.events)?;
    let help = "Packets that each program's stack has dropped.";
    per_program("program_drops_total", help, "reason", |it| &it.drops)?;
    let help = "What each program has now, such as connections.";
    per_program("program_level", help, "level", |it| &it.levels)
}

/// The samples of one metric, which must stand together.
pub(super) struct Family<'a, W> {
    out: &'a mut W,
    name: &'static str,
}

impl<'a, W: Write> Family<'a, W> {
    /// By Prometheus's convention, the name tells a counter from a gauge.
    pub(super) fn begin(out: &'a mut W, name: &'static str, help: &str) -> io::Result<Self> {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        writeln!(
            out,
            "# HELP usnet_{name} {help}\n# TYPE usnet_{name} {kind}"
        )?;
        Ok(Self { out, name })
    }

    pub(super) fn sample(
        &mut self,
        labels: &[(&str, &str)],
        value: impl Display,
    ) -> io::Result<()> {
        write!(self.out, "usnet_{}", self.name)?;
        for (index, (label, text)) in labels.iter().enumerate() {
            let text = printable(text).replace('\\', r"\\").replace('"', "\\\"");
            write!(
                self.out,
                "{}{label}=\"{text}\"",
                if index == 0 { '{' } else { ',' }
            )?;
        }
        writeln!(
            self.out,
            "{} {value}",
            if labels.is_empty() { "" } else { "}" }
        )
    }

    /// A sample for each of `values`, with its key as one more `label`.
    pub(super) fn samples(
        &mut self,
        labels: &[(&str, &str)],
        label: &str,
        values: &BTreeMap<String, u64>,
    ) -> io::Result<()> {
        (values.iter())
            .try_for_each(|(key, value)| self.sample(&[labels, &[(label, key)]].concat(), value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect::report::Service;

    #[test]
    fn a_process_name_cannot_forge_a_sample() {
        let mut status = Status::default();
        let name = "a\"} 1\nup\\".into();
        status.services.push(Service {
            id: 3,
            name,
            ..Service::default()
        });
        let mut text = Vec::new();
        write(&status, &mut text).unwrap();
        let text = String::from_utf8(text).unwrap();
        let sample = r#"usnet_bytes_total{port="a\"} 1\\nup\\#3",direction="sent"} 0"#;
        assert!(text.lines().any(|line| line == sample), "{text}");
        assert!(
            text.lines()
                .all(|line| line.starts_with("usnet_") || line.starts_with("# "))
        );
    }
}
