//! The ratios as a chart: a bar from parity for each row, with its spread and its target.

use crate::method::{Outcome, Target};
use crate::report::figure;

/// The scale is logarithmic, so that twice as good and half as good are equally long.
const TICKS: [f64; 7] = [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0];
const TICK_WIDTH: f64 = 72.0;
const LEFT: f64 = 150.0;
const TOP: f64 = 60.0;
const ROW_HEIGHT: f64 = 26.0;
const WIDTH: f64 = 900.0;

const STYLE: &str = "text{font:13px sans-serif;fill:#1f2328;dominant-baseline:middle}\
    .note{fill:#59636e;font-size:12px}.end{text-anchor:end}.middle{text-anchor:middle}\
    .grid{stroke:#d1d9e0}.mark{stroke:#1f2328}.met{fill:#54aeff}.missed{fill:#fb8f44}";

/// Rows that have only a limit for a peer are left out.
pub(crate) fn svg(outcomes: &[Outcome]) -> String {
    let has_peer = |outcome: &&Outcome| !matches!(outcome.target, Target::Limit);
    let outcomes: Vec<_> = outcomes.iter().filter(has_peer).collect();
    let bottom = TOP + ROW_HEIGHT * outcomes.len() as f64;
    let height = bottom + 32.0;
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img">"#
        ),
        format!(r#"<style>{STYLE}</style><rect width="100%" height="100%" fill="white"/>"#),
        text(
            16.0,
            20.0,
            "",
            "How many times better usnet is than its peer",
        ),
        text(
            16.0,
            40.0,
            "note",
            "Bar: the median, orange if it misses the target ◆. Line: lowest to highest round.",
        ),
    ];
    for tick in TICKS {
        let (x, class) = (position(tick), if tick == 1.0 { "mark" } else { "grid" });
        lines.push(format!(
            r#"<path class="{class}" d="M{x} {TOP}V{bottom}"/>"#
        ));
        lines.push(text(x, bottom + 14.0, "note middle", &format!("{tick}×")));
    }
    for (index, outcome) in outcomes.iter().enumerate() {
        lines.extend(row(outcome, TOP + ROW_HEIGHT * (index as f64 + 0.5)));
    }
    lines.join("\n") + "\n</svg>\n"
}

fn row(outcome: &Outcome, y: f64) -> Vec<String> {
    let name = text(LEFT - 14.0, y, "end", &outcome.name);
    let right = position(f64::MAX);
    let (Some(ratio), Some(spread), Some(target)) =
        (outcome.ratio, outcome.spread, outcome.target_ratio())
    else {
        return vec![name, text(right + 66.0, y, "note", &outcome.excuse())];
    };
    let [parity, end, target] = [1.0, ratio, target].map(position);
    let [low, high] = spread.map(position);
    let class = if outcome.meets_target() {
        "met"
    } else {
        "missed"
    };
    vec![
        name,
        format!(
            r#"<path class="{class}" d="M{parity} {}H{end}v16H{parity}z"/>"#,
            y - 8.0
        ),
        format!(r#"<path class="mark" d="M{low} {y}H{high}"/>"#),
        format!(r#"<path d="M{target} {}l5 5l-5 5l-5-5z"/>"#, y - 5.0),
        text(right + 56.0, y, "end", &format!("{}×", figure(ratio))),
        text(right + 66.0, y, "note", &outcome.peer_name),
    ]
}

/// Ratios beyond the scale end at its edge.
fn position(ratio: f64) -> f64 {
    let ratio = ratio.clamp(TICKS[0], TICKS[TICKS.len() - 1]);
    (LEFT + (ratio / TICKS[0]).log2() * TICK_WIDTH).round()
}

fn text(x: f64, y: f64, class: &str, words: &str) -> String {
    let words = words
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    format!(r#"<text x="{x}" y="{y}" class="{class}">{words}</text>"#)
}
