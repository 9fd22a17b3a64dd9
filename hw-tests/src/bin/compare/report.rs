//! Results as text and as Markdown.

use crate::method::{Outcome, Target};

pub(crate) fn heading() -> String {
    columns(
        [
            "row",
            "ours",
            "peer",
            "unit",
            "ratio",
            "spread",
            "target",
            "beside it, ours / peer",
        ]
        .map(Into::into),
    )
}

pub(crate) fn line(outcome: &Outcome) -> String {
    match cells(outcome) {
        Some(cells) => columns(cells),
        None => format!("{:<16} {}", outcome.name, outcome.excuse()),
    }
}

fn columns([name, ours, peer, unit, ratio, spread, target, cpu]: [String; 8]) -> String {
    let line = format!(
        "{name:<16} {ours:>7} {peer:>7} {unit:<19} {ratio:>6} {spread:<11} {target:<22} {cpu}"
    );
    line.trim_end().into()
}

/// A table for each group, under its title.
pub(crate) fn markdown(outcomes: &[Outcome]) -> String {
    let groups = outcomes.chunk_by(|a, b| a.group == b.group).map(|group| {
        let heading = match group[0].target {
            Target::Limit => "| Row | Work | Ours | Limit | Unit | |\n|---|---|--:|--:|---|---|\n",
            _ => {
                "| Row | Work | Peer | Ours | Theirs | Unit | Ratio | Spread | Target | Beside it, ours / theirs |\n\
                 |---|---|---|--:|--:|---|--:|---|---|---|\n"
            }
        };
        let rows: String = group.iter().map(markdown_row).collect();
        format!("## {}\n\n{heading}{rows}", group[0].group)
    });
    groups.collect::<Vec<_>>().join("\n")
}

fn markdown_row(outcome: &Outcome) -> String {
    let figures = match (cells(outcome), outcome.target) {
        (None, _) => outcome.excuse(),
        (Some([_, ours, limit, unit, _, _, verdict, _]), Target::Limit) => {
            format!("{ours} | {limit} | {unit} | {verdict}")
        }
        (Some([_, ours, peer, unit, ratio, spread, target, asides]), _) => {
            let name = &outcome.peer_name;
            format!(
                "{name} | {ours} | {peer} | {unit} | **{ratio}** | {spread} | {target} | {asides}"
            )
        }
    };
    format!("| `{}` | {} | {figures} |\n", outcome.name, outcome.work)
}

fn cells(outcome: &Outcome) -> Option<[String; 8]> {
    let [low, high] = outcome.spread?.map(figure);
    Some([
        outcome.name.clone(),
        figure(outcome.ours?),
        figure(outcome.peer?),
        outcome.unit.clone(),
        figure(outcome.ratio?),
        format!("{low}–{high}"),
        target(outcome),
        asides(outcome),
    ])
}

fn target(outcome: &Outcome) -> String {
    let verdict = match outcome.meets_target() {
        true => "met",
        false => "missed",
    };
    match outcome.target {
        Target::Ratio(ratio) => format!("{ratio:.2} {verdict}"),
        Target::RatioInEveryRound(ratio) => format!("{ratio:.2} each round {verdict}"),
        Target::RatioAtCost { ratio, cpu } => format!("{ratio:.2} at {cpu}× CPU {verdict}"),
        Target::Excess(most) => format!("+{most} {} {verdict}", outcome.unit),
        Target::Limit => verdict.into(),
    }
}

fn asides(outcome: &Outcome) -> String {
    let cpu = outcome.ours_cpu_ns.zip(outcome.peer_cpu_ns);
    let cpu = cpu.map(|(ours, peer)| {
        let (scale, unit) = match ours.min(peer) < 1e3 {
            true => (1.0, "ns"),
            false => (1e3, "µs"),
        };
        let name = format!("{unit} of CPU per {}", outcome.cpu_per);
        (name, ours / scale, peer / scale)
    });
    let all = cpu.iter().chain(&outcome.asides);
    let all = all.map(|(name, ours, peer)| format!("{} / {} {name}", figure(*ours), figure(*peer)));
    all.collect::<Vec<_>>().join("; ")
}

/// About three significant digits.
pub(crate) fn figure(value: f64) -> String {
    let decimals = match value {
        100.0.. => 0,
        10.0.. => 1,
        0.1.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}
