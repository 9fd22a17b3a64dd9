//! `cargo driver-faults`: puts faults into the driver, and requires that a test catches each.
//!
//! A copy of the driver gets all of them at once, each behind a switch, so that one build serves.

mod faults;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::faults::{FAULTS, Fault};

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// The folders that the driver's tests are built from.
const FOLDERS: [&str; 3] = ["vfio", "ixgbe", "hw-tests/driver"];

/// The variable that holds the name of the fault to make.
const SWITCH: &str = "USNET_TEST_DRIVER_FAULT";

/// Paths within the workspace, and what is in them.
type Files = BTreeMap<PathBuf, String>;

fn main() -> Result<ExitCode> {
    let copy = Path::new(WORKSPACE).join("target/driver-faults");
    write(&faulty_sources()?, &copy)?;
    let tests = build(&copy)?;

    let mut missed = 0;
    let mut healthy = Vec::new();
    for Fault { name, test, .. } in FAULTS {
        if !healthy.contains(&test) {
            ensure!(passes(&tests, test, "")?, "{test} fails without a fault");
            healthy.push(test);
        }
        let is_missed = passes(&tests, test, name)?;
        missed += usize::from(is_missed);
        println!("{}  {name}", if is_missed { "MISSED" } else { "caught" });
    }
    println!(
        "{} of {} faults were caught",
        FAULTS.len() - missed,
        FAULTS.len()
    );
    Ok(ExitCode::from(u8::from(missed > 0)))
}

/// A workspace of the driver and its tests alone, with every fault in the driver.
fn faulty_sources() -> Result<Files> {
    let mut files = Files::new();
    for path in FOLDERS.into_iter().chain(["Cargo.toml", "Cargo.lock"]) {
        read(Path::new(path), &mut files)?;
    }
    let manifest = file(&mut files, "Cargo.toml")?;
    let (before, members) = manifest.split_once("members = [").context("no members")?;
    let (_, after) = members.split_once(']').context("no end of members")?;
    *manifest = format!("{before}members = {FOLDERS:?}{after}");

    for Fault {
        name,
        file: path,
        right,
        wrong,
        ..
    } in FAULTS
    {
        let source = file(&mut files, &format!("ixgbe/src/{path}"))?;
        ensure!(
            source.matches(right).count() == 1,
            "`{right}` does not occur exactly once in {path}"
        );
        let either = format!("(if crate::has_fault({name:?}) {{ {wrong} }} else {{ {right} }})");
        *source = source.replace(right, &either);
    }
    *file(&mut files, "ixgbe/src/lib.rs")? += &format!(
        "fn has_fault(name: &str) -> bool {{ std::env::var({SWITCH:?}).is_ok_and(|fault| fault == name) }}"
    );
    Ok(files)
}

fn file<'a>(files: &'a mut Files, path: &str) -> Result<&'a mut String> {
    let found = files.get_mut(Path::new(path));
    found.with_context(|| format!("{path} is missing"))
}

fn read(path: &Path, files: &mut Files) -> Result<()> {
    let original = Path::new(WORKSPACE).join(path);
    if original.is_dir() {
        for entry in fs::read_dir(original)? {
            read(&path.join(entry?.file_name()), files)?;
        }
    } else {
        files.insert(path.into(), fs::read_to_string(original)?);
    }
    Ok(())
}

/// Leaves alone what has not changed, so that Cargo does not build it again.
fn write(files: &Files, root: &Path) -> Result<()> {
    for (path, text) in files {
        let path = root.join(path);
        if fs::read_to_string(&path).ok().as_ref() != Some(text) {
            fs::create_dir_all(path.parent().context("no folder")?)?;
            fs::write(path, text)?;
        }
    }
    Ok(())
}

/// Builds the tests, and returns their program.
fn build(root: &Path) -> Result<PathBuf> {
    let output = Command::new(env!("CARGO"))
        .args([
            "test",
            "--offline",
            "--no-run",
            "--color=never",
            "--target-dir=target",
        ])
        .args(["--package=usnet-driver-tests", "--test=driver"])
        .current_dir(root)
        .output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "the faulty driver does not build:\n{log}"
    );
    // Cargo's last words are "Executable tests/driver/main.rs (PATH)".
    let (_, path) = log.rsplit_once('(').context("Cargo names no program")?;
    Ok(root.join(path.trim_end().trim_end_matches(')')))
}

fn passes(tests: &Path, filter: &str, fault: &str) -> Result<bool> {
    let output = Command::new(tests)
        .arg(filter)
        .env(SWITCH, fault)
        .output()?;
    let log = String::from_utf8_lossy(&output.stdout);
    ensure!(
        log.contains("running 1 test\n"),
        "{filter} does not name one test:\n{log}"
    );
    Ok(output.status.success())
}

#[test]
fn every_fault_still_has_its_place_in_the_driver() {
    faulty_sources().unwrap();
}
