//! The log: one plain line per event on stderr, at a rate that no peer can turn into a full disk.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use log::{Level, Log, Metadata, Record};

/// Each logging statement may write this many lines at once, and then one per [`REFILL`].
const BURST: u32 = 100;
const REFILL: Duration = Duration::from_secs(10);

/// Starts logging at the level that `RUST_LOG` gives, or `info`.
pub(super) fn init() {
    let levels = env_logger::Env::default().default_filter_or("info");
    let sink = env_logger::Builder::from_env(levels)
        .filter_module("netlink_packet_route", log::LevelFilter::Off)
        .format(|out, record| {
            let level = record.level().as_str().to_ascii_lowercase();
            writeln!(out, "{level}: {}", printable(&record.args().to_string()))
        })
        .build();
    log::set_max_level(sink.filter());
    let allowances = Mutex::default();
    // A program that embeds the daemon may have a logger of its own.
    let _ = log::set_logger(Box::leak(Box::new(Limited { sink, allowances })));
}

/// Escapes control characters, so that others' text can neither forge a line nor steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// A logging statement, by file and line.
type Site = (Option<&'static str>, Option<u32>);

struct Limited {
    sink: env_logger::Logger,
    allowances: Mutex<HashMap<Site, Allowance>>,
}

impl Log for Limited {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.sink.enabled(metadata)
    }

    fn log(&self, record: &Record<'_>) {
        // Whoever asks for debugging output wants all of it.
        if record.level() > Level::Info {
            return self.sink.log(record);
        }
        let now = Instant::now();
        let skipped = (self
            .allowances
            .lock()
            .unwrap_or_else(PoisonError::into_inner))
        .entry((record.file_static(), record.line()))
        .or_insert_with(|| Allowance::new(now))
        .spend(now);
        match skipped {
            None => {}
            Some(0) => self.sink.log(record),
            Some(count) => self.sink.log(
                &Record::builder()
                    .metadata(record.metadata().clone())
                    .args(format_args!(
                        "{} ({count} like it were left out)",
                        record.args()
                    ))
                    .build(),
            ),
        }
    }

    fn flush(&self) {}
}

struct Allowance {
    /// When the whole burst will be available again.
    full_at: Instant,
    skipped: u64,
}

impl Allowance {
    fn new(now: Instant) -> Self {
        Self {
            full_at: now,
            skipped: 0,
        }
    }

    /// If a line may be written now, how many were skipped before it.
    fn spend(&mut self, now: Instant) -> Option<u64> {
        let full_at = self.full_at.max(now) + REFILL;
        if full_at > now + REFILL * BURST {
            self.skipped += 1;
            return None;
        }
        self.full_at = full_at;
        Some(std::mem::take(&mut self.skipped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_a_burst_and_then_counted() {
        let now = Instant::now();
        let mut allowance = Allowance::new(now);
        assert_eq!((0..1000).filter_map(|_| allowance.spend(now)).count(), 100);
        assert_eq!(allowance.spend(now + REFILL), Some(900));
        assert_eq!(allowance.spend(now + REFILL), None);
    }

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(printable("é\n\x1b[2J"), "é\\n\\u{1b}[2J");
    }
}
