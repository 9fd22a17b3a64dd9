//! The command line.

#[cfg(test)]
mod generated;
mod logging;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Args, Parser};
use usnet_vfio::PciAddress;

pub(crate) use self::logging::{AUDIT, printable};
use crate::config::{DEFAULT_STATE_DIR, Nic, Options, Period, Settings};
use crate::firewall;
use crate::inspect;
use crate::launcher::{self, ShieldSocket};
use crate::setup::{self, Consent, Machine};
use crate::trial::{self, Trial};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The exit status for a command line that cannot be understood. Any other failure gives 1.
const USAGE: u8 = 2;

/// A memory-safe switch that shares one network card and address between services and the kernel
#[derive(Debug, Parser)]
#[command(name = "usnetd", version, disable_help_subcommand = true)]
enum Command {
    /// Drive a card, and switch its frames between services and the kernel
    Run {
        #[command(flatten)]
        options: Box<Options>,
        /// Check the flags and the file, and exit
        #[arg(long)]
        check: bool,
    },
    /// Bind and run, and undo both unless `usnetd confirm` comes in time
    Try {
        #[command(flatten)]
        options: Box<Options>,
        /// How long to wait for the confirmation
        #[arg(long = "for", value_name = "DURATION", default_value = "2m")]
        period: Period,
        /// Be the process that does the work, away from the terminal
        #[arg(long, hide = true)]
        guardian: bool,
    },
    /// Keep what `usnetd try` has started; type it in a new login
    Confirm {
        /// The daemon's control socket [default: $USNET_SOCKET, or /run/usnetd/control]
        #[arg(long, value_name = "PATH")]
        socket: Option<PathBuf>,
    },
    /// List the cards and check that this machine can run them; changes nothing
    Doctor {
        /// Check only this card
        #[arg(value_name = "PCI")]
        address: Option<PciAddress>,
    },
    /// Record a card's bond, VLANs, addresses, routes and rules, and hand it to vfio-pci
    Bind {
        /// The card's address, such as 0000:03:00.0
        #[arg(value_name = "PCI")]
        address: PciAddress,
        /// Go ahead although the card carries the default route or an interface that would be lost,
        /// is in a bridge, or although the other port of its IOMMU group has addresses
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        records: Records,
    },
    /// Test a bound card with the driver, and print a report for a bug report
    SelfTest {
        /// One port, which sends nothing; or two with a cable between them, to measure packets a second
        #[arg(value_name = "PCI", required = true, num_args = 1..=2)]
        addresses: Vec<PciAddress>,
    },
    /// Remove what usnetd configured, and give a card back to the kernel as it was
    Unbind {
        /// The card's PCI address, or whatever else --nic was
        nic: Nic,
        #[command(flatten)]
        records: Records,
    },
    #[command(flatten)]
    Inspect(inspect::Command),
    #[command(flatten)]
    Firewall(firewall::Command),
}

#[derive(Debug, Args)]
struct Records {
    /// Where the card's former configuration is kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    state_dir: PathBuf,
}

/// Does what `args` say, with `daemon` standing for `usnetd run`. A failure is one line on stderr.
pub(crate) fn main<E: std::error::Error + 'static>(
    args: impl IntoIterator<Item = OsString>,
    daemon: impl FnOnce(Settings) -> Result<(), E>,
) -> ExitCode {
    let args = Vec::from_iter(args);
    if let Some(child) = launcher::run_if_asked(&args) {
        logging::init();
        return conclude(child());
    }
    let command = match Command::try_parse_from(&args) {
        Ok(command) => command,
        Err(error) if is_help(&error) => error.exit(),
        Err(error) => return fail(&summarize(&error), ExitCode::from(USAGE)),
    };
    logging::init();
    conclude(execute(command, args, daemon))
}

fn conclude(outcome: Outcome) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => fail(&error.to_string(), ExitCode::FAILURE),
    }
}

fn execute<E: std::error::Error + 'static>(
    command: Command,
    args: Vec<OsString>,
    daemon: impl FnOnce(Settings) -> Result<(), E>,
) -> Outcome {
    let out = &mut io::stdout();
    match command {
        Command::Run { options, check } => {
            let settings = Settings::load(*options)?;
            if check {
                writeln!(out, "The settings are valid: {settings}")?;
            } else {
                daemon(settings)?;
            }
        }
        Command::Try {
            options,
            period,
            guardian,
        } => {
            let settings = Settings::load(*options)?;
            let trial = Trial {
                settings,
                period,
                args,
            };
            match guardian {
                true => trial::guard(&trial)?,
                false => trial.run(out)?,
            }
        }
        Command::Confirm { socket } => {
            let socket = socket.unwrap_or_else(usnet_channel::control::socket_path);
            trial::confirm(&socket, out)?;
        }
        Command::Doctor { address } => setup::doctor(&Machine::default(), address, out)?,
        Command::Bind {
            address,
            force,
            records,
        } => {
            let consent = if force {
                Consent::Anything
            } else {
                Consent::Harmless
            };
            setup::bind(address, consent, &records.state_dir, out)?;
        }
        Command::SelfTest { addresses } => setup::self_test(&addresses, out)?,
        Command::Unbind { nic, records } => {
            setup::unbind(&nic, &records.state_dir, out)?;
            let cleared = ShieldSocket::clear(&records.state_dir, &nic);
            if cleared.map_err(|error| format!("cannot stop the shield: {error}; run as root"))? {
                writeln!(out, "Stopped the shield. Its connections will time out.")?;
            }
        }
        Command::Inspect(command) => inspect::run(command)?,
        Command::Firewall(command) => firewall::run(command)?,
    }
    Ok(())
}

fn is_help(error: &clap::Error) -> bool {
    !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
}

/// Clap's message and tips on one line, without the usage text.
fn summarize(error: &clap::Error) -> String {
    let text = error.to_string();
    let parts = text.trim_start_matches("error: ").split("\n\n");
    let parts = parts.filter(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    let parts = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "));
    parts.collect::<Vec<_>>().join("; ")
}

fn fail(message: &str, status: ExitCode) -> ExitCode {
    let _ = writeln!(io::stderr(), "usnetd: {}", logging::printable(message));
    status
}
