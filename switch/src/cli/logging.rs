//! The log: one plain line per event on stderr, at a rate that no peer can turn into a full disk.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use log::{Level, Log, Metadata, Record};

use crate::allowance::Allowance;

/// Each logging statement may write this many lines at once, and then one per [`REFILL`].
const BURST: u32 = 100;
const REFILL: Duration = Duration::from_secs(10);

/// The target of the lines that say who changed the firewall. None of them is left out.
pub(crate) const AUDIT: &str = "usnetd::audit";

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
    let sites = Mutex::default();
    // A program that embeds the daemon may have a logger of its own.
    let _ = log::set_logger(Box::leak(Box::new(Limited { sink, sites })));
}

/// Escapes control characters, so that others' text can neither forge a line nor steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        // The others end a line, or turn the direction of the text after them.
        if character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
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
    sites: Mutex<HashMap<Site, Throttle>>,
}

impl Log for Limited {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.sink.enabled(metadata)
    }

    fn log(&self, record: &Record<'_>) {
        // Whoever asks for debugging output wants all of it.
        if record.level() > Level::Info || record.target() == AUDIT {
            return self.sink.log(record);
        }
        let now = Instant::now();
        let mut sites = self.sites.lock().unwrap_or_else(PoisonError::into_inner);
        let site = sites.entry((record.file_static(), record.line()));
        let skipped = site.or_insert_with(|| Throttle::new(now)).spend(now);
        drop(sites);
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

struct Throttle {
    allowance: Allowance,
    skipped: u64,
}

impl Throttle {
    fn new(now: Instant) -> Self {
        Self {
            allowance: Allowance::new(REFILL, BURST, now),
            skipped: 0,
        }
    }

    /// If a line may be written now, how many were skipped before it.
    fn spend(&mut self, now: Instant) -> Option<u64> {
        if !self.allowance.allows(now) {
            self.skipped += 1;
            return None;
        }
        Some(std::mem::take(&mut self.skipped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_a_burst_and_then_counted() {
        let now = Instant::now();
        let mut throttle = Throttle::new(now);
        assert_eq!((0..1000).filter_map(|_| throttle.spend(now)).count(), 100);
        assert_eq!(throttle.spend(now + REFILL), Some(900));
        assert_eq!(throttle.spend(now + REFILL), None);
    }

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(printable("é\n\x1b[2J"), "é\\n\\u{1b}[2J");
    }
}
