//! The workspace's own tests and examples, built to run in the guest.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use crate::debian::run;
use crate::toolbox::PROGRAMS;

/// Builds targets, each given by its kind and name, and puts them on the guest's path.
pub(crate) fn install(targets: &[(&str, &str)]) -> Result<()> {
    if targets.is_empty() {
        return Ok(());
    }
    // With the whole workspace chosen, the features are those that `cargo test` has built already.
    let messages = run(Command::new(env!("CARGO"))
        .args(["build", "--workspace", "--offline"])
        .arg("--message-format=json-render-diagnostics")
        .args(
            targets
                .iter()
                .map(|(kind, name)| format!("--{kind}={name}")),
        )
        .current_dir(env!("CARGO_MANIFEST_DIR")))?;
    for line in messages.lines() {
        let message: Value = serde_json::from_str(line)?;
        if let Some(built) = message["executable"].as_str()
            && let Some((_, name)) = targets
                .iter()
                .find(|(_, name)| message["target"]["name"] == *name)
        {
            fs::copy(built, Path::new(PROGRAMS).join(name))?;
        }
    }
    Ok(())
}
