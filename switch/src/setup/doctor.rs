//! `usnetd doctor`.

use std::io::{self, Write};

use usnet_vfio::{PciAddress, PciDevice};

use super::checks::{Finding, Level};
use super::{Error, Machine};

/// Reports on the machine, and on one card or all of them. Fails if `usnetd run` would.
pub(crate) fn doctor(
    machine: &Machine,
    address: Option<PciAddress>,
    out: &mut impl Write,
) -> Result<(), Error> {
    let mut cards = match address {
        Some(address) => vec![machine.sysfs().device(address)?],
        None => machine.sysfs().devices()?,
    };
    cards.retain(|card| address.is_some() || card.is_network().unwrap_or(false));

    writeln!(out, "This machine")?;
    let mut failures = report(&machine.check_host(), out)?;
    let mut examined = false;
    for card in &cards {
        writeln!(out, "\n{}", title(card)?)?;
        let mut findings = machine.check_card(card);
        if address.is_none() && usnet_ixgbe::identify(card.id()?).is_err() {
            // Nobody asked for this card, so it is listed, and no more.
            findings.truncate(1);
            findings[0].level = Level::Note;
        } else {
            examined = true;
        }
        failures += report(&findings, out)?;
    }
    if !examined {
        writeln!(out, "\nCards")?;
        let finding = Finding {
            level: Level::Fails,
            topic: "model",
            text: "no Intel 82599, X540 or X550 is here; --nic macvtap:IFACE runs on any other \
                   card, and --nic model:NAME on none"
                .into(),
        };
        failures += report(&[finding], out)?;
    }
    match failures {
        0 => Ok(()),
        _ => Err(Error::Unhealthy(failures)),
    }
}

fn title(card: &PciDevice) -> Result<String, Error> {
    let interface = card
        .interface()?
        .map(|name| format!(" {}", name.escape_debug()));
    Ok(format!(
        "{} [{}]{}",
        card.address(),
        card.id()?,
        interface.unwrap_or_default()
    ))
}

/// Prints the findings and counts the failures.
fn report(findings: &[Finding], out: &mut impl Write) -> io::Result<usize> {
    let mut failures = 0;
    for Finding { level, topic, text } in findings {
        let mark = match level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::FailsRun | Level::Fails => {
                failures += 1;
                "FAIL"
            }
        };
        writeln!(out, "  {mark:<4}  {topic:<19}  {text}")?;
    }
    Ok(failures)
}
