//! How a row is measured: both sides in turn, several times, and the median of their ratios.

use std::panic::{self, AssertUnwindSafe};

use serde::{Deserialize, Serialize};
use usnet_hw_tests::{Host, is_installed};

use crate::meter::{Effort, Sample, Unit};

/// One comparison.
pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) work: &'static str,
    pub(crate) peer_name: &'static str,
    pub(crate) unit: Unit,
    /// The least ratio that we aim for.
    pub(crate) target: f64,
    pub(crate) needs: &'static [Program],
    pub(crate) ours: fn(Effort) -> Sample,
    pub(crate) peer: fn(Effort) -> Sample,
}

/// A program without which a row is skipped.
pub(crate) struct Program {
    pub(crate) name: &'static str,
    /// The Debian package that has it.
    pub(crate) package: &'static str,
}

/// A row's result, as `--json` prints it. Figures are medians, and absent if the row did not run.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) name: String,
    pub(crate) ours: Option<f64>,
    pub(crate) peer: Option<f64>,
    pub(crate) unit: String,
    /// Above 1 where we are better.
    pub(crate) ratio: Option<f64>,
    pub(crate) target: f64,
    /// The lowest and the highest ratio of any round.
    pub(crate) spread: Option<[f64; 2]>,
    pub(crate) rounds: u32,
    /// Processor time of every process involved, for each `cpu_per`.
    pub(crate) ours_cpu_ns: Option<f64>,
    pub(crate) peer_cpu_ns: Option<f64>,
    pub(crate) cpu_per: String,
    pub(crate) work: String,
    pub(crate) peer_name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) skipped: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) failed: bool,
}

impl Outcome {
    pub(crate) fn meets_target(&self) -> bool {
        self.ratio.is_some_and(|ratio| ratio >= self.target)
    }

    /// Why there are no figures.
    pub(crate) fn excuse(&self) -> String {
        let skipped = self.skipped.as_ref();
        skipped.map_or("failed".into(), |reason| format!("skipped: {reason}"))
    }
}

impl Row {
    pub(crate) fn measure(&self, rounds: u32, effort: Effort) -> Outcome {
        let blank = Outcome {
            name: self.name.into(),
            unit: self.unit.name.into(),
            target: self.target,
            cpu_per: self.unit.work.into(),
            work: self.work.into(),
            peer_name: self.peer_name.into(),
            ..Outcome::default()
        };
        if let Some(missing) = self
            .needs
            .iter()
            .find(|program| !is_installed(program.name))
        {
            let skipped = Some(format!("needs the package {}", missing.package));
            return Outcome { skipped, ..blank };
        }
        let all_rounds = || (0..rounds).map(|round| self.round(round, effort)).unzip();
        let Ok::<(Vec<_>, Vec<_>), _>((ours, peer)) =
            panic::catch_unwind(AssertUnwindSafe(all_rounds))
        else {
            return Outcome {
                failed: true,
                ..blank
            };
        };

        let ratio = |(ours, peer): (&Sample, &Sample)| match self.unit.lower_is_better {
            true => peer.value / ours.value,
            false => ours.value / peer.value,
        };
        let ratios = sorted(ours.iter().zip(&peer).map(ratio));
        let value = |side: &[Sample]| median(&sorted(side.iter().map(|sample| sample.value)));
        let cpu =
            |side: &[Sample]| median(&sorted(side.iter().filter_map(|sample| sample.cpu_nanos)));
        Outcome {
            ours: value(&ours),
            peer: value(&peer),
            ratio: median(&ratios),
            spread: Some([ratios[0], ratios[ratios.len() - 1]]),
            rounds,
            ours_cpu_ns: cpu(&ours),
            peer_cpu_ns: cpu(&peer),
            ..blank
        }
    }

    /// Measures each side on a new host. They take turns to go first, so that drift favours neither.
    fn round(&self, round: u32, effort: Effort) -> (Sample, Sample) {
        let sample = |side: fn(Effort) -> Sample| {
            let sample = Host::new("server").run(|| side(effort));
            assert!(sample.value > 0.0, "{}: no work was done", self.name);
            sample
        };
        if round.is_multiple_of(2) {
            (sample(self.ours), sample(self.peer))
        } else {
            let peer = sample(self.peer);
            (sample(self.ours), peer)
        }
    }
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn median(sorted: &[f64]) -> Option<f64> {
    let last = sorted.len().checked_sub(1)?;
    Some(sorted[last / 2].midpoint(sorted[last.div_ceil(2)]))
}
