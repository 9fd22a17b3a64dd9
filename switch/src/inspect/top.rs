//! `usnetd top`: rates from one status to the next, with a graph of each port's recent past.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal, Write};
use std::num::NonZeroU64;
use std::time::Duration;

use super::Error;
use super::report::{Counters, Status};
use super::status::headline;
use super::tables::{Table, list};

const INTERVAL: Duration = Duration::from_secs(1);
const HISTORY: usize = 20;
/// The busiest services fit a small terminal.
const SERVICE_ROWS: usize = 16;
const REASONS_SHOWN: usize = 4;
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
        let before: BTreeMap<String, Counters> = rows_of(&self.last).collect();
        let mut past = std::mem::take(&mut self.history);
        let mut rows = Vec::new();
        for (name, now) in rows_of(&status) {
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
        let first_service = rows.len() - status.services.len();
        rows[first_service..].sort_by(|a, b| recent(&b.2).total_cmp(&recent(&a.2)));

        let mut table = Table::new(&[
            "PORT",
            ">IN/s",
            ">bit/s",
            ">OUT/s",
            ">bit/s",
            ">DROP/s",
            "PACKETS, LAST 20 s",
        ]);
        for (name, rates, history) in rows.iter().take(first_service + SERVICE_ROWS) {
            let [a, b, c, d, e] = rates.map(scaled);
            table.push(&[name, &a, &b, &c, &d, &e, &graph(history)]);
        }
        let is_shield_down = status.shield.as_ref().is_some_and(|shield| !shield.running);
        let shield = if is_shield_down { ", shield DOWN" } else { "" };
        let drops = drop_rates(&self.last, &status, seconds);
        writeln!(
            out,
            "{}; services {}, flows {}{shield}\n",
            headline(&status),
            status.services.len(),
            status.flows
        )?;
        self.history = rows
            .into_iter()
            .map(|(name, _, history)| (name, history))
            .collect();
        self.last = status;
        table.write(out)?;
        match drops.is_empty() {
            true => Ok(()),
            false => writeln!(out, "\nDropped/s: {}", list(drops.iter(), REASONS_SHOWN)),
        }
    }
}

/// Each link if there are several, and then the ports, of which the services come last.
fn rows_of(status: &Status) -> impl Iterator<Item = (String, Counters)> {
    let links = status.links.iter().filter(|_| status.links.len() > 1);
    let links = links.map(|link| (format!("wire {}", link.interface), link.counters));
    links.chain(status.ports())
}

/// The reasons for which frames were dropped between two statuses, the commonest first.
fn drop_rates(before: &Status, now: &Status, seconds: f64) -> Vec<String> {
    let gains = now.drops.iter().map(|(reason, count)| {
        let earlier = before.drops.get(reason).copied().unwrap_or(0);
        (count.saturating_sub(earlier), reason)
    });
    let mut gains = Vec::from_iter(gains.filter(|&(gain, _)| gain > 0));
    gains.sort_unstable();
    let rates = gains.into_iter().rev();
    let text = |(gain, reason)| format!("{reason} {}", scaled(gain as f64 / seconds).trim());
    rates.map(text).collect()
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
            *status.drops.entry("banned".into()).or_default() += 6;
            status.drops.insert("vlan".into(), 1);
            screen.clear();
            view.advance(status.clone(), &mut screen).unwrap();
        }
        let screen = String::from_utf8(screen).unwrap();
        assert!(screen.ends_with("\nDropped/s: banned 3\n"), "{screen}");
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
