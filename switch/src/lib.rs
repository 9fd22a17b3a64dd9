//! A memory-safe L4 switch that shares one network card and address between services and the kernel.
//!
//! This is the `usnetd` program. A control thread (`daemon`) talks to clients and keeps the
//! kernel's interface (`kernel`) in order, while `worker` threads move frames between the card
//! (`nic`), the services and the kernel, as the matcher says. Stacks that know only Unix datagrams
//! are served by the `bridge`, which is a client like any other.

mod allowance;
mod bond;
mod bridge;
mod cli;
mod client_fd;
mod config;
mod daemon;
mod exporter;
mod firewall;
mod inspect;
mod kernel;
mod launcher;
mod lockout;
#[doc(hidden)]
pub mod nic;
mod notify;
mod routing;
mod sandbox;
mod setup;
mod trial;
mod worker;

use std::ffi::OsString;
use std::process::ExitCode;

/// Does what the process's arguments say.
pub fn main() -> ExitCode {
    cli::main(std::env::args_os(), |settings| daemon::run(settings, None))
}

/// Does what `args` say, with `nic` in place of the card that they name. For this project's
/// benchmarks and tests; not a stable interface.
#[doc(hidden)]
pub fn run_on(nic: nic::Nic, args: impl IntoIterator<Item = OsString>) -> ExitCode {
    cli::main(args, |settings| daemon::run(settings, Some(nic)))
}
