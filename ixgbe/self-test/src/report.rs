//! Running steps, and writing down how each went.

use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::Result;
use usnet_ixgbe::{Config, Device, Trace};

const INDENT: &str = "                    ";

pub(crate) struct Report<'a> {
    clock: Arc<dyn Device>,
    out: &'a mut dyn Write,
    trace: Trace,
    failures: usize,
    /// The first failure to write. The test goes on, so that the card is left as usual.
    written: io::Result<()>,
}

impl<'a> Report<'a> {
    pub(crate) fn new(clock: Arc<dyn Device>, out: &'a mut dyn Write) -> Self {
        Self {
            clock,
            out,
            trace: Trace::default(),
            failures: 0,
            written: Ok(()),
        }
    }

    /// Settings for a card whose steps are to be in the report.
    pub(crate) fn config(&self) -> Config {
        let mut config = Config::default();
        // Short rings wrap sooner, and need less locked memory.
        config.rx_ring = 256;
        config.tx_ring = 128;
        config.spare_pages = 128;
        config.trace = Some(self.trace.clone());
        config
    }

    pub(crate) fn line(&mut self, text: fmt::Arguments<'_>) {
        if self.written.is_ok() {
            self.written = writeln!(self.out, "{text}");
        }
    }

    /// Runs `body`, which may add findings to the list that it is given.
    pub(crate) fn step<T>(
        &mut self,
        name: &str,
        body: impl FnOnce(&mut Vec<String>) -> Result<T>,
    ) -> Option<T> {
        let (started, mut findings) = (self.clock.now(), Vec::new());
        let outcome = body(&mut findings);
        let millis = |time: std::time::Instant| {
            time.saturating_duration_since(started).as_secs_f64() * 1000.0
        };
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        self.line(format_args!(
            "{verdict:6} {:8.1} ms  {name}",
            millis(self.clock.now())
        ));
        for (time, note) in self.trace.take_notes() {
            self.line(format_args!("{INDENT}  at {:.1} ms: {note}", millis(time)));
        }
        for finding in findings {
            self.line(format_args!("{INDENT}  {finding}"));
        }
        if let Err(error) = &outcome {
            self.failures += 1;
            self.line(format_args!("{INDENT}  {error:#}"));
            self.line(format_args!("{INDENT}  the last register accesses:"));
            for access in self.trace.accesses() {
                self.line(format_args!("{INDENT}    {access}"));
            }
        }
        outcome.ok()
    }

    pub(crate) fn finish(mut self) -> io::Result<usize> {
        match self.failures {
            0 => self.line(format_args!("\nEvery step passed.")),
            failures => self.line(format_args!("\nSteps that failed: {failures}.")),
        }
        self.written.map(|()| self.failures)
    }
}
