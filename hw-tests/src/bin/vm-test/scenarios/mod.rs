//! The boots, and what is checked in each.

mod dpdk;
mod linux;

use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, Machine};

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) about: &'static str,
    pub(crate) machine: fn() -> Machine,
    pub(crate) run: fn(&Guest, &mut Checks<'_>) -> Outcome,
}

pub(crate) const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "linux",
        about: "Linux's ixgbe qualifies every kind of software card",
        machine: linux::machine,
        run: linux::run,
    },
    Scenario {
        name: "dpdk",
        about: "DPDK's testpmd qualifies them through VFIO",
        machine: dpdk::machine,
        run: dpdk::run,
    },
];
