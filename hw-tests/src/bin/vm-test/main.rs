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
mod scenarios;
mod toolbox;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};
use usnet_hw_tests::isolated_main;

use crate::checks::Tally;
use crate::scenarios::SCENARIOS;
use crate::toolbox::Toolbox;

/// Runs Linux's, DPDK's and usnet's drivers on the software card, in QEMU.
#[derive(Parser)]
#[command(name = "cargo vm-test")]
struct Arguments {
    /// What to run; everything by default
    #[arg(value_name = "SCENARIO", value_parser = scenario_names())]
    scenarios: Vec<String>,
    /// A qemu-system-x86_64 with vfio-user-pci (10.1 or later), instead of Debian's
    #[arg(long, env = "USNET_TEST_QEMU", value_name = "PATH")]
    qemu: Option<PathBuf>,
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
    if agent::was_called() {
        return agent::main();
    }
    let arguments = Arguments::parse();
    // Only here, outside the private network, can the mirror be reached.
    let toolbox = Toolbox::prepare(arguments.qemu.clone());
    let outcome = toolbox.map(|toolbox| isolated_main(|| exit_code(run(&arguments, &toolbox))));
    exit_code(outcome)
}

fn run(arguments: &Arguments, toolbox: &Toolbox) -> Result<ExitCode> {
    println!("{}", toolbox.versions()?);
    toolbox.furnish_guests()?;
    let mut tally = Tally::default();
    for scenario in SCENARIOS {
        if arguments.scenarios.is_empty()
            || arguments.scenarios.iter().any(|name| name == scenario.name)
        {
            println!("\n{}: {}", scenario.name, scenario.about);
            tally.run(scenario, toolbox, arguments.verbose);
        }
    }
    println!("\n{} passed, {} failed", tally.passed, tally.failed);
    Ok(ExitCode::from(u8::from(tally.failed > 0)))
}

fn exit_code(outcome: Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
