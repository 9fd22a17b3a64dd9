//! `cargo compare`: usnet's speed beside its peers', measured in turn on the same cores.

mod blocking;
mod chart;
mod distance;
mod driver;
mod event_loop;
mod everyday;
mod flood;
mod frames;
mod idle;
mod meeting;
mod memif;
mod meter;
mod method;
mod report;
mod restart;
mod ring;
mod rows;
mod server;
mod shield;
mod site;
mod switch;
mod tcp;
mod web;
mod wrk;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};

use crate::meter::Effort;
use crate::method::Outcome;

/// Measures usnet and a peer in turn. A ratio above 1 means that usnet is better.
#[derive(Parser)]
#[command(name = "cargo compare", bin_name = "cargo compare")]
struct Options {
    /// The rows to measure [default: all]
    #[arg(value_name = "ROW", value_parser = row_names(), ignore_case = true)]
    rows: Vec<String>,
    /// Print JSON
    #[arg(long, group = "format")]
    json: bool,
    /// Print a Markdown table
    #[arg(long, group = "format")]
    markdown: bool,
    /// Print a chart of the ratios
    #[arg(long, group = "format")]
    svg: bool,
    /// Measure nothing, and print the results saved from --json
    #[arg(long, value_name = "FILE", conflicts_with_all = ["rows", "quick", "rounds", "seconds"])]
    from: Option<PathBuf>,
    /// How often each side is measured
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// How long each measurement lasts
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..=20))]
    seconds: u64,
    /// Only check that the rows run: one short round, whose figures mean little
    #[arg(long, conflicts_with_all = ["rounds", "seconds"])]
    quick: bool,
}

fn row_names() -> PossibleValuesParser {
    PossibleValuesParser::new(
        rows::all().map(|(_, row)| PossibleValue::new(row.name).help(row.work)),
    )
}

fn main() -> ExitCode {
    if std::env::var_os(driver::WORKLOAD).is_some() {
        driver::workload();
        return ExitCode::SUCCESS;
    }
    usnet_hw_tests::isolated_main_with(server::napi::serve_requests, || {
        compare(&Options::parse()).unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        })
    })
}

fn compare(options: &Options) -> Result<ExitCode> {
    let as_text = !(options.json || options.markdown || options.svg);
    // The text table doubles as a sign of progress when the output is in another format.
    let show = |line: String| match (as_text, &options.from) {
        (true, _) => println!("{line}"),
        (false, None) => eprintln!("{line}"),
        (false, Some(_)) => {}
    };
    let outcomes: Box<dyn Iterator<Item = Outcome>> = match &options.from {
        Some(path) => Box::new(load(path)?.into_iter()),
        None => Box::new(measure(options)?),
    };
    show(report::heading());
    let outcomes: Vec<_> = outcomes.inspect(|row| show(report::line(row))).collect();

    if options.json {
        println!("{}", serde_json::to_string_pretty(&outcomes)?);
    } else if options.markdown {
        print!("{}", report::markdown(&outcomes));
    } else if options.svg {
        print!("{}", chart::svg(&outcomes));
    }
    let failed = outcomes.iter().any(|outcome| outcome.failed);
    Ok(ExitCode::from(u8::from(failed)))
}

fn measure(options: &Options) -> Result<impl Iterator<Item = Outcome>> {
    meter::keep_to_two_cores()?;
    if cfg!(debug_assertions) {
        eprintln!("This is not a release build, so its figures mean little.");
    }
    let (rounds, duration) = match options.quick {
        true => (1, Duration::from_millis(200)),
        false => (options.rounds, Duration::from_secs(options.seconds)),
    };
    let effort = Effort {
        duration,
        quick: options.quick,
    };
    let named = |name: &str| {
        options
            .rows
            .iter()
            .any(|row| row.eq_ignore_ascii_case(name))
    };
    let wanted = rows::all().filter(move |(_, row)| options.rows.is_empty() || named(row.name));
    Ok(wanted.map(move |(group, row)| row.measure(group, rounds, effort)))
}

fn load(path: &Path) -> Result<Vec<Outcome>> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{} is not the output of --json", path.display()))
}
