//! What three drivers have written to the card by the time that traffic flows.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result, ensure};
use usnet_hw_tests::{CLIENT_V4, SERVER_V4};
use usnet_ixgbe_model::{Card, Fault, register_name};

use super::dpdk::{Testpmd, answers_pings};
use super::linux::Interface;
use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, Machine};
use crate::port::Port;

/// Must name each register in which usnet differs from both other drivers.
const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/driver.md");
const SECTION: &str = "## Registers beside Linux and DPDK";

/// Addresses, positions, keys and commands: their last value says nothing about the set-up.
const TRANSIENT: &str = "RDBAL RDBAH RDH RDT TDBAL TDBAH TDH TDT RSSRK EICR EICS EICS_EX EIMS EIMS_EX \
    EIMC EIMC_EX I2CCTL MSCA MSRWD EEC EERD SWSM SW_FW_SYNC HICR FWSTS FLEX_MNG RTTDQSEL SYSTIML SYSTIMH \
    FDIRHASH FDIRCMD";

const QUEUES: u32 = 2;

pub(super) fn machine() -> Machine {
    Machine {
        cpus: QUEUES,
        ..super::one_of_each_family()
    }
}

pub(super) fn run(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    let linux = checks.require("traffic flows under Linux", || {
        guest.run("modprobe ixgbe")?;
        let states = each_port(guest, |port| {
            let interface = Interface::up(guest, port)?;
            let state = State::of(&port.card);
            interface.down().map(|()| state)
        })?;
        guest.run("rmmod ixgbe").map(|_| states)
    })?;
    let dpdk = checks.require("traffic flows under DPDK", || {
        power_cycle(guest);
        let testpmd = Testpmd::start(guest, QUEUES)?;
        let states = each_port(guest, |port| {
            answers_pings(port, 1).map(|()| State::of(&port.card))
        })?;
        testpmd.quit().map(|()| states)
    })?;
    let ours = checks.require("traffic flows under usnetd", || {
        power_cycle(guest);
        each_port(guest, |port| {
            guest.start_daemon(&format!(
                "usnetd run --nic {} --address {SERVER_V4}/24 --workers {QUEUES} --cleanup-on-exit",
                port.address
            ))?;
            guest.wait_for(&format!("ping -c 1 -W 2 {CLIENT_V4}"))?;
            let state = State::of(&port.card);
            guest.stop_daemon().map(|()| state)
        })
    })?;
    for (n, port) in guest.ports.iter().enumerate() {
        let name = format!(
            "{:?}: docs/driver.md explains where usnet differs from both",
            port.kind
        );
        checks.check(&name, || {
            compare([&linux[n], &dpdk[n], &ours[n]], guest.verbose)
        })?;
    }
    Ok(())
}

fn each_port(guest: &Guest, measure: impl Fn(&Port) -> Result<State>) -> Result<Vec<State>> {
    guest.ports.iter().map(measure).collect()
}

/// No driver may profit from the tables that the one before has cleared.
fn power_cycle(guest: &Guest) {
    for port in &guest.ports {
        port.card.inject(Fault::Returned);
    }
}

/// What each register holds, and which of them the driver wrote.
struct State {
    values: BTreeMap<u32, u32>,
    written: BTreeSet<u32>,
}

impl State {
    fn of(card: &Card) -> Self {
        let offsets = (0..).step_by(4).take(Card::BAR_LEN / 4);
        let offsets = offsets.filter(|offset| register_name(*offset).is_some());
        Self {
            values: offsets.map(|offset| (offset, card.peek(offset))).collect(),
            written: card.written().into_keys().collect(),
        }
    }

    /// A value that the driver did not write is in brackets.
    fn show(&self, offset: u32) -> String {
        let value = self.values[&offset];
        match self.written.contains(&offset) {
            true => format!(" {value:08x} "),
            false => format!("({value:08x})"),
        }
    }
}

/// Tabulates the registers whose values differ, with a star where usnet stands alone. An array has
/// one row: the first element with a star, or else the first that differs.
fn compare(states: [&State; 3], verbose: bool) -> Result<()> {
    let mut rows = BTreeMap::new();
    let written: BTreeSet<u32> = states
        .iter()
        .flat_map(|state| &state.written)
        .copied()
        .collect();
    for offset in written {
        let element = register_name(offset).unwrap_or_default();
        let register = element.split('[').next().unwrap_or_default().to_owned();
        let [linux, dpdk, ours] = states.map(|state| state.values[&offset]);
        if (linux, dpdk) != (ours, ours) && !TRANSIENT.split(' ').any(|name| name == register) {
            let is_alone = ours != linux && ours != dpdk;
            let row = rows
                .entry(register)
                .or_insert((is_alone, element.clone(), offset));
            if is_alone && !row.0 {
                *row = (is_alone, element, offset);
            }
        }
    }

    let manual = fs::read_to_string(MANUAL).context(MANUAL)?;
    let (_, section) = manual.split_once(SECTION).unwrap_or_default();
    let explanations = section.split("\n## ").next().unwrap_or_default();
    let is_explained = |register: &str| {
        explanations
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .any(|word| word == register)
    };
    let mut unexplained = Vec::new();
    let mut table = format!("    {:16} {:10} {:10} {}", "", " Linux", " DPDK", " usnet");
    for (register, (is_alone, element, offset)) in rows {
        let mark = if is_alone { " *" } else { "" };
        let values = states.map(|state| state.show(offset)).join(" ");
        table += &format!("\n    {element:16} {values}{mark}");
        if is_alone && !is_explained(&register) {
            unexplained.push(register);
        }
    }
    if verbose || !unexplained.is_empty() {
        println!("{table}");
    }
    ensure!(
        unexplained.is_empty(),
        "mend or explain {}",
        unexplained.join(", ")
    );
    Ok(())
}
