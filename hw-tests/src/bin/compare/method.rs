//! How a row is measured: both sides in turn, several times, and the round with the median ratio.

use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use usnet_hw_tests::{Host, is_installed};

use crate::distance;
use crate::meter::{Effort, Sample, Unit};

/// For how long one round is repeated at most.
const PATIENCE: Duration = Duration::from_secs(15);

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

/// A row's result, as `--json` prints it. Figures are those of the round with the median ratio,
/// and absent if the row did not run.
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
    /// The [`distance`] of the cores in each round, from the lowest ratio to the highest. It is
    /// absent for a round that was kept although they moved.
    #[serde(default)]
    pub(crate) distances_ns: Vec<Option<u32>>,
    /// How many further rounds were discarded because they moved.
    #[serde(default)]
    pub(crate) discarded: u32,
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
            distances_ns: Vec::new(),
            discarded: 0,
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
        let mut discarded = 0;
        let round = |number| self.steady_round(number, effort, &mut discarded);
        let all_rounds = || (0..rounds).map(round).collect();
        let Ok::<Vec<_>, _>(mut all) = panic::catch_unwind(AssertUnwindSafe(all_rounds)) else {
            return Outcome {
                failed: true,
                ..blank
            };
        };
        all.sort_by(|one, other| one.ratio.total_cmp(&other.ratio));
        let Round {
            ours, peer, ratio, ..
        } = &all[(all.len() - 1) / 2];
        let asides = ours.asides.iter().zip(&peer.asides);
        Outcome {
            ours: Some(ours.value),
            peer: Some(peer.value),
            ratio: Some(*ratio),
            spread: Some([all[0].ratio, all[all.len() - 1].ratio]),
            rounds,
            distances_ns: Vec::from_iter(all.iter().map(|it| Some(it.distance?.subsec_nanos()))),
            discarded,
            ours_cpu_ns: ours.cpu_nanos,
            peer_cpu_ns: peer.cpu_nanos,
            asides: Vec::from_iter(asides.map(|(ours, peer)| (ours.0.into(), ours.1, peer.1))),
            ..blank
        }
    }

    /// Repeats a round, whatever its result, if the cores were moved during it.
    fn steady_round(&self, number: u32, effort: Effort, discarded: &mut u32) -> Round {
        let start = Instant::now();
        loop {
            let round = self.round(number, effort);
            if round.distance.is_some() || effort.quick || start.elapsed() > PATIENCE {
                return round;
            }
            *discarded += 1;
        }
    }

    /// Measures each side on a new host. They take turns to go first, so that drift favours neither.
    fn round(&self, number: u32, effort: Effort) -> Round {
        let sample = |side: fn(Effort) -> Sample| {
            let sample = Host::new("server").run(|| side(effort));
            assert!(sample.value > 0.0, "{}: no work was done", self.name);
            (sample, distance::measure())
        };
        let before = distance::measure();
        let ((ours, after_ours), (peer, after_peer)) = if number.is_multiple_of(2) {
            (sample(self.ours), sample(self.peer))
        } else {
            let peer = sample(self.peer);
            (sample(self.ours), peer)
        };
        Round {
            ratio: match self.unit.lower_is_better {
                true => peer.value / ours.value,
                false => ours.value / peer.value,
            },
            distance: distance::is_steady([before, after_ours, after_peer]).then_some(after_ours),
            ours,
            peer,
        }
    }
}

/// One measurement of each side.
struct Round {
    ours: Sample,
    peer: Sample,
    ratio: f64,
    /// Between the cores, if it was the same before and after each side.
    distance: Option<Duration>,
}
