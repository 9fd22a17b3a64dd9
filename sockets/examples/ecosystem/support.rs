//! What these examples share.

use std::error::Error;
use std::process::ExitCode;

pub(crate) type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// Runs `main` on the program's arguments, and reports a failure in one line.
pub(crate) fn run(main: impl AsyncFnOnce(&[&str]) -> Outcome) -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let outcome = runtime
        .map_err(Into::into)
        .and_then(|runtime| runtime.block_on(main(&arguments)));
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    let causes = std::iter::successors(Some(&*error as &dyn Error), |&error| error.source());
    eprintln!(
        "{}",
        causes
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(": ")
    );
    ExitCode::FAILURE
}
