//! `usnetd top`: rates from one status to the next, with a graph of each port's recent past.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal, Write};
use std::num::NonZeroU64;
use std::time::Duration;

use super::Error;
use super::report::{Counters, Status};
use super::tables::{Table, headline};

const INTERVAL: Duration = Duration::from_secs(1);
const HISTORY: usize = 20;
/// The wire, the kernel and the busiest services fit a small terminal.
const ROWS: usize = 20;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

pub(super) fn run(
    status: impl Fn() -> Result<Status, Error>,
    screens: Option<NonZeroU64>,
    out: &mut impl Write,
) -> Result<(), Error> {
    let mut view = View {
        last: status()?,
        history: BTreeMap::new(),
    };
    let separator = if io::stdout().is_terminal() {
        CLEAR_SCREEN
    } else {
        "\n"
    };
    for _ in 0..screens.map_or(u64::MAX, NonZeroU64::get) {
        std::thread::sleep(INTERVAL);
        let status = status()?;
        write!(out, "{separator}")?;
        view.advance(status, out)?;
        out.flush()?;
    }
    Ok(())
}

struct View {
    last: Status,
    /// Each port's packets per second, oldest first.
    history: BTreeMap<String, VecDeque<f64>>,
}

impl View {
    fn advance(&mut self, status: Status, out: &mut impl Write) -> io::Result<()> {
        let seconds = (status.uptime_seconds - self.last.uptime_seconds).max(1e-3);
        let before: BTreeMap<String, Counters> = self.last.ports().collect();
        let mut past = std::mem::take(&mut self.history);
        let mut rows = Vec::new();
        for (name, now) in status.ports() {
            let then = before.get(&name).copied().unwrap_or_default();
            let rate = |of: fn(Counters) -> u64| of(now).saturating_sub(of(then)) as f64 / seconds;
            let rates = [
                rate(|port| port.received.packets),
                rate(|port| port.received.bytes) * 8.0,
                rate(|port| port.sent.packets),
                rate(|port| port.sent.bytes) * 8.0,
                rate(|port| port.received.dropped + port.sent.dropped),
            ];
            let mut history = past
                .remove(&name)
                .unwrap_or_else(|| vec![0.0; HISTORY].into());
            history.pop_front();
            history.push_back(rates[0] + rates[2]);
            rows.push((name, rates, history));
        }
        let recent = |history: &VecDeque<f64>| history.iter().sum::<f64>();
        rows[2..].sort_by(|a, b| recent(&b.2).total_cmp(&recent(&a.2)));

        let mut table = Table::new(&[
            "PORT",
            ">IN/s",
            ">bit/s",
            ">OUT/s",
            ">bit/s",
            ">DROP/s",
            "PACKETS, LAST 20 s",
        ]);
        for (name, rates, history) in rows.iter().take(ROWS) {
            let [a, b, c, d, e] = rates.map(scaled);
            table.push(&[name, &a, &b, &c, &d, &e, &graph(history)]);
        }
        writeln!(
            out,
            "{}; services {}, flows {}\n",
            headline(&status),
            status.services.len(),
            status.flows
        )?;
        self.history = rows
            .into_iter()
            .map(|(name, _, history)| (name, history))
            .collect();
        self.last = status;
        table.write(out)
    }
}

/// A rate in a fixed width, so that the columns stand still.
fn scaled(rate: f64) -> String {
    match [(1e9, 'G'), (1e6, 'M'), (1e3, 'k')]
        .into_iter()
        .find(|(unit, _)| rate >= unit * 0.9995)
    {
        Some((unit, prefix)) => format!("{:5.1}{prefix}", rate / unit),
        None => format!("{rate:6.0}"),
    }
}

fn graph(history: &VecDeque<f64>) -> String {
    let peak = history.iter().copied().fold(1.0, f64::max);
    let bar = |rate: &f64| {
        let mut bars = "·▁▂▃▄▅▆▇█".chars().zip(0u8..);
        bars.find(|&(_, eighths)| rate * 8.0 <= peak * f64::from(eighths))
            .map_or('█', |(bar, _)| bar)
    };
    history.iter().map(bar).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_per_second_of_the_daemons_clock() {
        let mut view = View {
            last: Status::default(),
            history: BTreeMap::new(),
        };
        let (mut status, mut screen) = (Status::default(), Vec::new());
        for packets in [8000, 4000] {
            status.uptime_seconds += 2.0;
            status.wire.received.packets += packets;
            status.wire.received.bytes += packets * 1000;
            screen.clear();
            view.advance(status.clone(), &mut screen).unwrap();
        }
        let screen = String::from_utf8(screen).unwrap();
        let wire: Vec<_> = screen.lines().nth(3).unwrap().split_whitespace().collect();
        assert_eq!(
            wire,
            [
                "wire",
                "2.0k",
                "16.0M",
                "0",
                "0",
                "0",
                "··················█▄"
            ]
        );
    }
}
