//! `cargo vm-test`: the software card as a PCIe device of a QEMU guest with an IOMMU.
//!
//! A driver and a model by the same hands could share a misreading and still agree. So Linux's and
//! DPDK's drivers first qualify the model, under its strict rules. Then `usnetd` drives it through
//! the guest's real VFIO.
//!
//! ```text
//!  client ── cable ── software card ──vfio-user── QEMU: IOMMU, Debian's kernel, a driver
//! ```

mod agent;
mod checks;
mod debian;
mod guest;
mod port;
mod programs;
mod scenarios;
mod toolbox;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;
use std::{env, thread};

use anyhow::Result;
use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};
use usnet_hw_tests::isolated_main;

use crate::checks::Tally;
use crate::scenarios::{SCENARIOS, Scenario};
use crate::toolbox::Toolbox;

/// Runs Linux's, DPDK's and usnet's drivers on the software card, in QEMU.
#[derive(Parser)]
#[command(bin_name = "cargo vm-test")]
struct Arguments {
    /// Given by the alias, and not by a plain `cargo test`
    #[arg(long, hide = true)]
    boot: bool,
    /// What to run; everything by default
    #[arg(value_name = "SCENARIO", value_parser = scenario_names())]
    scenarios: Vec<String>,
    /// A qemu-system-x86_64 with vfio-user-pci (10.1 or later), instead of Debian's
    #[arg(long, env = "USNET_TEST_QEMU", value_name = "PATH")]
    qemu: Option<PathBuf>,
    /// How many guests run at once [default: one for each core]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Show the guest's commands and their output
    #[arg(long, short)]
    verbose: bool,
}

fn scenario_names() -> PossibleValuesParser {
    let values = SCENARIOS
        .iter()
        .map(|scenario| PossibleValue::new(scenario.name).help(scenario.about));
    PossibleValuesParser::new(values)
}

fn main() -> ExitCode {
    match agent::program_name().as_str() {
        agent::NAME => agent::main(),
        "usnetd" => usnetd::main(),
        _ if env::args_os().any(|argument| argument == "--boot") => {
            exit_code(prepare_and_run(&Arguments::parse()))
        }
        _ => {
            eprintln!("virtual machine: SKIPPED; run `cargo vm-test`");
            ExitCode::SUCCESS
        }
    }
}

fn prepare_and_run(arguments: &Arguments) -> Result<ExitCode> {
    // This may have to download, which cannot be done in the private network.
    let toolbox = Toolbox::prepare(arguments.qemu.clone())?;
    Ok(isolated_main(|| exit_code(run(arguments, &toolbox))))
}

fn run(arguments: &Arguments, toolbox: &Toolbox) -> Result<ExitCode> {
    let is_chosen = |scenario: &&Scenario| {
        arguments.scenarios.is_empty()
            || arguments.scenarios.iter().any(|name| name == scenario.name)
    };
    let scenarios = SCENARIOS.iter().filter(is_chosen);
    println!("{}", toolbox.versions()?);
    toolbox.furnish_guests()?;
    let targets = scenarios.clone().flat_map(|scenario| scenario.programs);
    programs::install(&targets.copied().collect::<Vec<_>>())?;

    let jobs = arguments
        .jobs
        .map_or_else(thread::available_parallelism, Ok)?;
    let (start, tally, waiting) = (Instant::now(), Tally::default(), Mutex::new(scenarios));
    let next = || waiting.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..jobs.get() {
            scope.spawn(|| {
                while let Some(scenario) = next() {
                    tally.run(scenario, toolbox, arguments.verbose);
                }
            });
        }
    });
    let (passed, failed) = (tally.passed.into_inner(), tally.failed.into_inner());
    println!(
        "\n{passed} passed, {failed} failed, in {:.0?}",
        start.elapsed()
    );
    Ok(ExitCode::from(u8::from(failed > 0)))
}

fn exit_code(outcome: Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
