//! Results as text and as Markdown.

use crate::method::Outcome;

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
            "CPU, ours / peer",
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
        "{name:<16} {ours:>7} {peer:>7} {unit:<19} {ratio:>6} {spread:<11} {target:<11} {cpu}"
    );
    line.trim_end().into()
}

pub(crate) fn markdown(outcomes: &[Outcome]) -> String {
    let row = |outcome: &Outcome| {
        let Outcome {
            name,
            work,
            peer_name,
            target,
            ..
        } = outcome;
        let figures = match cells(outcome) {
            Some([_, ours, peer, unit, ratio, spread, target, cpu]) => {
                format!("{ours} | {peer} | {unit} | **{ratio}** | {spread} | {target} | {cpu}")
            }
            None => format!("{} | | | | | {target:.2} |", outcome.excuse()),
        };
        format!("| `{name}` | {work} | {peer_name} | {figures} |\n")
    };
    let heading = "| Row | Work | Peer | Ours | Theirs | Unit | Ratio | Spread | Target | CPU, ours / theirs |\n\
                   |---|---|---|--:|--:|---|--:|---|---|---|\n";
    heading.to_owned() + &outcomes.iter().map(row).collect::<String>()
}

fn cells(outcome: &Outcome) -> Option<[String; 8]> {
    let [low, high] = outcome.spread?.map(figure);
    let verdict = if outcome.meets_target() {
        "met"
    } else {
        "missed"
    };
    let cpu = outcome.ours_cpu_ns.zip(outcome.peer_cpu_ns);
    let cpu = cpu.map(|(ours, peer)| {
        let (scale, unit) = if ours.min(peer) < 1e3 {
            (1.0, "ns")
        } else {
            (1e3, "µs")
        };
        let [ours, peer] = [ours, peer].map(|nanos| figure(nanos / scale));
        format!("{ours} / {peer} {unit} per {}", outcome.cpu_per)
    });
    Some([
        outcome.name.clone(),
        figure(outcome.ours?),
        figure(outcome.peer?),
        outcome.unit.clone(),
        figure(outcome.ratio?),
        format!("{low}–{high}"),
        format!("{:.2} {verdict}", outcome.target),
        cpu.unwrap_or_default(),
    ])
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
