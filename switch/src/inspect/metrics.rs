//! A status in Prometheus's text format.

use std::fmt::Display;
use std::io::{self, Write};

use super::report::Status;
use crate::cli::printable;
use crate::worker::Traffic;

pub(super) fn write(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let mbps = status.card.link_mbps;
    let gauges: [(&str, &str, &dyn Display); 7] = [
        (
            "uptime_seconds",
            "Time since the daemon started.",
            &status.uptime_seconds,
        ),
        (
            "link_up",
            "Whether the card has link.",
            &u8::from(mbps.is_some()),
        ),
        (
            "link_bits_per_second",
            "The link's speed.",
            &(u64::from(mbps.unwrap_or(0)) * 1_000_000),
        ),
        ("services", "Attached services.", &status.services.len()),
        ("rules", "Claimed and exposed ports.", &status.claims),
        ("flows", "Reply flows in the tables.", &status.flows),
        (
            "fragment_bytes",
            "Memory that holds unfinished datagrams.",
            &status.fragment_bytes,
        ),
    ];
    for (name, help, value) in gauges {
        family(out, name, "gauge", help, [(String::new(), value)])?;
    }

    let per_port = |value: fn(Traffic) -> u64| {
        status.ports().flat_map(move |(port, counters)| {
            [("received", counters.received), ("sent", counters.sent)].map(
                |(direction, traffic)| {
                    (
                        labels(&[("port", &port), ("direction", direction)]),
                        value(traffic),
                    )
                },
            )
        })
    };
    family(
        out,
        "packets_total",
        "counter",
        "Frames through each port.",
        per_port(|traffic| traffic.packets),
    )?;
    family(
        out,
        "bytes_total",
        "counter",
        "Bytes through each port.",
        per_port(|traffic| traffic.bytes),
    )?;
    family(
        out,
        "port_drops_total",
        "counter",
        "Frames dropped at each port.",
        per_port(|traffic| traffic.dropped),
    )?;

    let drops = status
        .drops
        .iter()
        .map(|(reason, count)| (labels(&[("reason", reason)]), count));
    family(
        out,
        "drops_total",
        "counter",
        "Frames dropped for each reason.",
        drops,
    )?;
    let counters = status
        .card
        .counters
        .iter()
        .map(|(name, count)| (labels(&[("counter", name)]), count));
    family(
        out,
        "card_events_total",
        "counter",
        "The card's own counters.",
        counters,
    )
}

fn family(
    out: &mut impl Write,
    name: &str,
    kind: &str,
    help: &str,
    samples: impl IntoIterator<Item = (String, impl Display)>,
) -> io::Result<()> {
    writeln!(
        out,
        "# HELP usnet_{name} {help}\n# TYPE usnet_{name} {kind}"
    )?;
    samples
        .into_iter()
        .try_for_each(|(labels, value)| writeln!(out, "usnet_{name}{labels} {value}"))
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let pairs = pairs.iter().map(|(name, value)| {
        format!(
            "{name}=\"{}\"",
            printable(value).replace('\\', r"\\").replace('"', "\\\"")
        )
    });
    format!("{{{}}}", pairs.collect::<Vec<_>>().join(","))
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
