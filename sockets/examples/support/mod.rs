//! What the examples share.

use std::process::ExitCode;
use std::{env, io};

/// Runs `serve` on the address that is the first argument, and reports a failure in one line.
pub(crate) fn run(default_address: &str, serve: fn(&str) -> io::Result<()>) -> ExitCode {
    let address = env::args()
        .nth(1)
        .unwrap_or_else(|| default_address.to_owned());
    match serve(&address) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("cannot serve on {address}: {error}");
            ExitCode::FAILURE
        }
    }
}
