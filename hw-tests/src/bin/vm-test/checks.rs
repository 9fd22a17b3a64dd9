//! Running checks and counting their results.

use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use usnet_ixgbe_model::Rule;

use crate::guest::Guest;
use crate::scenarios::Scenario;
use crate::toolbox::Toolbox;

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) passed: usize,
    pub(crate) failed: usize,
}

impl Tally {
    /// Boots the scenario's machine and runs its checks.
    pub(crate) fn run(&mut self, scenario: &Scenario, toolbox: &Toolbox, verbose: bool) {
        let start = Instant::now();
        match Guest::start(toolbox, (scenario.machine)(), verbose) {
            Ok(guest) => {
                let mut checks = Checks {
                    guest: &guest,
                    tally: self,
                };
                let _ = checks
                    .require("the guest boots", || guest.outcome().map(drop))
                    .and_then(|()| (scenario.run)(&guest, &mut checks));
            }
            Err(error) => self.record("QEMU starts", start, Some(&format!("{error:#}"))),
        }
    }

    fn record(&mut self, name: &str, start: Instant, failure: Option<&str>) {
        let verdict = if failure.is_some() { "FAILED" } else { "ok" };
        println!(
            "  {verdict:6} {:5.1} s  {name}",
            start.elapsed().as_secs_f32()
        );
        for line in failure.unwrap_or_default().lines() {
            println!("           {line}");
        }
        self.passed += usize::from(failure.is_none());
        self.failed += usize::from(failure.is_some());
    }
}

/// A check has failed that the rest of its scenario depends on. It has been counted.
pub(crate) struct Abandoned;

pub(crate) type Outcome<T = ()> = Result<T, Abandoned>;

/// The checks of one boot. Each fails if a card saw a DMA fault or a broken rule meanwhile.
pub(crate) struct Checks<'a> {
    guest: &'a Guest,
    tally: &'a mut Tally,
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
        let problems: String = problems.map(|error| format!("{error:#}\n")).collect();
        let failure = (!problems.is_empty()).then(|| problems + &self.guest.logs());
        self.tally.record(name, start, failure.as_deref());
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
            lines.extend(unexcused.map(|violation| format!("{:?} card: {violation}", port.kind)));
        }
        ensure!(lines.is_empty(), lines.join("\n"));
        Ok(())
    }
}
