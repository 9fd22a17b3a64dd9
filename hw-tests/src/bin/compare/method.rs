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
    pub(crate) target: Target,
    pub(crate) needs: &'static [Program],
    pub(crate) ours: fn(Effort) -> Sample,
    pub(crate) peer: fn(Effort) -> Sample,
}

/// Rows that answer one question, and so share a table.
pub(crate) struct Group {
    pub(crate) title: &'static str,
    pub(crate) rows: &'static [Row],
}

/// What a row aims for.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    /// At least this ratio.
    Ratio(f64),
    /// The same, in every round.
    RatioInEveryRound(f64),
    /// The same, with at most `cpu` times the peer's processor time.
    RatioAtCost { ratio: f64, cpu: f64 },
    /// A figure that exceeds the peer's by at most this much.
    Excess(f64),
    /// A figure as good as a fixed limit, which stands in for the peer.
    Limit,
}

/// A program without which a row is skipped.
pub(crate) struct Program {
    pub(crate) name: &'static str,
    /// The Debian package that has it.
    pub(crate) package: &'static str,
}

/// A row's result, as `--json` prints it. Figures are medians, and absent if the row did not run.
#[derive(Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) name: String,
    pub(crate) group: String,
    pub(crate) ours: Option<f64>,
    pub(crate) peer: Option<f64>,
    pub(crate) unit: String,
    /// Above 1 where we are better.
    pub(crate) ratio: Option<f64>,
    pub(crate) target: Target,
    /// The lowest and the highest ratio of any round.
    pub(crate) spread: Option<[f64; 2]>,
    pub(crate) rounds: u32,
    /// Processor time of every process involved, for each `cpu_per`.
    pub(crate) ours_cpu_ns: Option<f64>,
    pub(crate) peer_cpu_ns: Option<f64>,
    pub(crate) cpu_per: String,
    /// Further figures: what each is, ours, and the peer's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) asides: Vec<(String, f64, f64)>,
    pub(crate) work: String,
    pub(crate) peer_name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) skipped: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) failed: bool,
}

impl Outcome {
    pub(crate) fn meets_target(&self) -> bool {
        let judge = || {
            Some(match self.target {
                Target::RatioInEveryRound(least) => self.spread?[0] >= least,
                Target::RatioAtCost { ratio, cpu } => {
                    self.ratio? >= ratio && self.ours_cpu_ns? <= cpu * self.peer_cpu_ns?
                }
                Target::Excess(most) => self.ours? - self.peer? <= most,
                Target::Ratio(_) | Target::Limit => self.ratio? >= self.target_ratio()?,
            })
        };
        judge().unwrap_or(false)
    }

    /// The ratio that the target amounts to.
    pub(crate) fn target_ratio(&self) -> Option<f64> {
        match self.target {
            Target::Ratio(ratio)
            | Target::RatioInEveryRound(ratio)
            | Target::RatioAtCost { ratio, .. } => Some(ratio),
            Target::Excess(most) => self.peer.map(|peer| peer / (peer + most)),
            Target::Limit => Some(1.0),
        }
    }

    /// Why there are no figures.
    pub(crate) fn excuse(&self) -> String {
        let skipped = self.skipped.as_ref();
        skipped.map_or("failed".into(), |reason| format!("skipped: {reason}"))
    }
}

impl Row {
    pub(crate) fn measure(&self, group: &Group, rounds: u32, effort: Effort) -> Outcome {
        let blank = Outcome {
            name: self.name.into(),
            unit: self.unit.name.into(),
            target: self.target,
            cpu_per: self.unit.work.into(),
            work: self.work.into(),
            peer_name: self.peer_name.into(),
            group: group.title.into(),
            ours: None,
            peer: None,
            ratio: None,
            spread: None,
            rounds: 0,
            ours_cpu_ns: None,
            peer_cpu_ns: None,
            asides: Vec::new(),
            skipped: None,
            failed: false,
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
        let aside = |side: &[Sample], at: usize| {
            median(&sorted(
                side.iter().filter_map(|it| Some(it.asides.get(at)?.1)),
            ))
        };
        let asides = (ours[0].asides.iter().enumerate()).filter_map(|(at, (name, _))| {
            Some(((*name).into(), aside(&ours, at)?, aside(&peer, at)?))
        });
        Outcome {
            asides: asides.collect(),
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
