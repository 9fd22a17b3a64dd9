//! Reports as aligned text.

use std::fmt::Display;
use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::report::Flows;
use crate::cli::printable;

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
