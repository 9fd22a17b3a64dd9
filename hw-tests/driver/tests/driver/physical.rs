//! The loopback checks on a real card, with a report fit for a bug report:
//!
//! ```text
//! USNET_TEST_NIC=0000:03:00.0 cargo test -p usnet-driver-tests --test card
//! ```
//!
//! The card must be bound to vfio-pci. It needs no cable, and nothing is sent on one.

mod frames;
mod loopback;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use usnet_ixgbe::{Card, Config, Device};

use crate::loopback::{CHECKS, Loopback};

/// A copper link can take this long.
const LINK_PATIENCE: Duration = Duration::from_secs(10);

fn main() -> ExitCode {
    let address = std::env::var("USNET_TEST_NIC").unwrap_or_default();
    if address.trim().is_empty() {
        println!("physical card: SKIPPED; set USNET_TEST_NIC to the PCI address of one");
        return ExitCode::SUCCESS;
    }
    env_logger::Builder::new()
        .filter_level(log::LevelFilter::Debug)
        .target(env_logger::Target::Stdout)
        .format(|out, record| writeln!(out, "           {}", record.args()))
        .init();
    match run(&address) {
        Ok(()) => {
            println!("physical card: PASSED");
            ExitCode::SUCCESS
        }
        Err(error) => {
            println!("physical card: FAILED: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(address: &str) -> Result<()> {
    let system = rustix::system::uname();
    let (release, machine) = (
        system.release().to_string_lossy(),
        system.machine().to_string_lossy(),
    );
    println!(
        "usnet {} on Linux {release}, {machine}",
        env!("CARGO_PKG_VERSION")
    );

    let device = step(&format!("open {address}"), || {
        Ok(usnet_ixgbe::open(address.parse()?)?)
    })?;
    let mut port = step("start in loopback", || Loopback::start(Arc::clone(&device)))?;
    step("only the driver can steer the card", || {
        // Clearing RXCTRL would fail every check below.
        device.write(0x3000, 0);
        ensure!(device.reset().is_err(), "the card could be reset");
        ensure!(
            Card::start(Arc::clone(&device), &Config::default()).is_err(),
            "it has two drivers"
        );
        Ok(())
    })?;
    let outcomes = CHECKS.map(|(name, check)| step(name, || check(&mut port)));
    step("read the counters", || {
        log::info!("{:?}", port.stats()?);
        Ok(())
    })?;
    drop(port);
    step("start again, on the wire", || watch_link(device))?;

    let failed = outcomes.iter().filter(|outcome| outcome.is_err()).count();
    ensure!(failed == 0, "{failed} of {} checks", CHECKS.len());
    Ok(())
}

/// Runs the medium's own set-up, which loopback skips. Link itself is reported, not required.
fn watch_link(device: Arc<dyn Device>) -> Result<()> {
    let (mut card, _queues) = Card::start(device, &Config::default())?;
    let started = Instant::now();
    while !card.link().is_up() && started.elapsed() < LINK_PATIENCE {
        card.wait();
        card.upkeep()?;
    }
    log::info!(
        "after {:.1?} the link is {}",
        started.elapsed(),
        card.link()
    );
    Ok(())
}

fn step<T>(name: &str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    println!("{name}");
    let started = Instant::now();
    let outcome = body();
    match &outcome {
        Ok(_) => println!("    ok     {:.1?}", started.elapsed()),
        Err(error) => println!("    FAILED {error:#}"),
    }
    outcome
}
