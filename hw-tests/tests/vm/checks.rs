//! Running checks and counting their results.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use usnet_ixgbe_model::Rule;

use crate::guest::Guest;
use crate::scenarios::Scenario;
use crate::toolbox::Toolbox;

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) passed: AtomicUsize,
    pub(crate) failed: AtomicUsize,
}

impl Tally {
    /// Boots the scenario's machine and runs its checks.
    pub(crate) fn run(&self, scenario: &Scenario, toolbox: &Toolbox, verbose: bool) {
        let start = Instant::now();
        match Guest::start(toolbox, (scenario.machine)(), verbose) {
            Ok(guest) => {
                let mut checks = Checks {
                    scenario,
                    guest: &guest,
                    tally: self,
                };
                let _ = checks
                    .require("the guest boots", || guest.outcome().map(drop))
                    .and_then(|()| (scenario.run)(&guest, &mut checks));
            }
            Err(error) => self.record(scenario, "QEMU starts", start, &format!("{error:#}")),
        }
    }

    /// Reports a check, which has passed if there are no `problems`.
    fn record(&self, scenario: &Scenario, check: &str, start: Instant, problems: &str) {
        let (verdict, count) = match problems {
            "" => ("ok", &self.passed),
            _ => ("FAILED", &self.failed),
        };
        count.fetch_add(1, Ordering::Relaxed);
        let (name, seconds) = (scenario.name, start.elapsed().as_secs_f32());
        let details: String = problems.lines().flat_map(|line| ["\n    ", line]).collect();
        println!("{verdict:6} {seconds:5.1} s  {name:12}  {check}{details}");
    }
}

/// A check has failed that the rest of its scenario depends on. It has been counted.
pub(crate) struct Abandoned;

pub(crate) type Outcome<T = ()> = Result<T, Abandoned>;

/// The checks of one boot. Each fails if a card saw a DMA fault or a broken rule meanwhile.
pub(crate) struct Checks<'a> {
    scenario: &'a Scenario,
    guest: &'a Guest,
    tally: &'a Tally,
}

impl Checks<'_> {
    /// A check that later ones do not depend on.
    pub(crate) fn check(&mut self, name: &str, body: impl FnOnce() -> Result<()>) -> Outcome {
        let outcome = self.require(name, body);
        if self.guest.is_lost() {
            outcome
        } else {
            Ok(())
        }
    }

    /// A check that later ones depend on.
    pub(crate) fn require<T>(
        &mut self,
        name: &str,
        body: impl FnOnce() -> Result<T>,
    ) -> Outcome<T> {
        let start = Instant::now();
        // The test network's helpers panic, having printed why.
        let result = panic::catch_unwind(AssertUnwindSafe(body))
            .unwrap_or_else(|_| Err(anyhow!("it panicked")));
        let rules = self.guest.excuse(&[]);
        let problems = [result.as_ref().err(), rules.as_ref().err()]
            .into_iter()
            .flatten();
        let mut problems: String = problems.map(|error| format!("{error:#}\n")).collect();
        if !problems.is_empty() {
            problems += &self.guest.logs();
        }
        self.tally.record(self.scenario, name, start, &problems);
        result.map_err(|_| Abandoned)
    }
}

impl Guest {
    /// Forgets the violations so far. Fails if any broke another rule than those `excused`.
    pub(crate) fn excuse(&self, excused: &[Rule]) -> Result<()> {
        let mut lines = Vec::new();
        for port in &self.ports {
            let violations = port.card.take_violations().into_iter();
            let unexcused = violations.filter(|violation| !excused.contains(&violation.rule));
            lines.extend(unexcused.map(|violation| format!("{} card: {violation}", port.name)));
        }
        ensure!(lines.is_empty(), lines.join("\n"));
        Ok(())
    }
}
