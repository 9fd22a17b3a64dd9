//! The boots, and what is checked in each.

mod bond;
mod dpdk;
mod in_place;
mod library;
mod linux;
mod operator;
mod pair;
mod registers;
mod systemd;
mod takeover;
mod virtual_function;

use anyhow::Result;
use usnet_ixgbe_model::{Kind, Spec};

use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, Machine};
use crate::port::Port;

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) about: &'static str,
    /// The kind and name of each further Cargo target that the guest runs.
    pub(crate) programs: &'static [(&'static str, &'static str)],
    pub(crate) machine: fn() -> Machine,
    pub(crate) run: fn(&Guest, &mut Checks<'_>) -> Outcome,
}

/// The longest come first, so that all cores finish together.
pub(crate) const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "linux",
        about: "Linux's ixgbe qualifies every kind of software card",
        programs: &[],
        machine: linux::machine,
        run: linux::run,
    },
    Scenario {
        name: "registers",
        about: "where the three drivers set the card up differently",
        programs: &[],
        machine: registers::machine,
        run: registers::run,
    },
    Scenario {
        name: "dpdk",
        about: "DPDK's testpmd qualifies each family through VFIO",
        programs: &[],
        machine: each_family_and_base_t,
        run: dpdk::run,
    },
    Scenario {
        name: "virtual",
        about: "Linux's ixgbevf and DPDK qualify the virtual functions, and usnetd runs on them",
        programs: &[],
        machine: virtual_function::machine,
        run: virtual_function::run,
    },
    Scenario {
        name: "library",
        about: "the self-test, claims on VFIO, and the driver's examples",
        programs: library::PROGRAMS,
        machine: one_of_each_family,
        run: library::run,
    },
    Scenario {
        name: "operator",
        about: "from Linux's driver to usnetd and back, on an 82599",
        programs: &[],
        machine: operator::roomy_machine,
        run: operator::as_root,
    },
    Scenario {
        name: "unprivileged",
        about: "the same on an X550, as a user, with a 39-bit IOMMU and no huge pages",
        programs: &[],
        machine: operator::narrow_machine,
        run: operator::as_user,
    },
    Scenario {
        name: "systemd",
        about: "the packaged unit: boot, reload, an upgrade and the watchdog",
        programs: &[],
        machine: systemd::machine,
        run: systemd::run,
    },
    Scenario {
        name: "takeover",
        about: "a bond and its VLANs, from Linux's drivers to usnetd and back",
        programs: &[],
        machine: takeover::machine,
        run: takeover::run,
    },
    Scenario {
        name: "pair",
        about: "two ports in one IOMMU group, from Linux's driver to usnetd and back",
        programs: &[],
        machine: pair::machine,
        run: pair::run,
    },
    Scenario {
        name: "bond",
        about: "both ports of a card as a bond with a VLAN, against Linux's bonding and 8021q",
        programs: &[],
        machine: bond::machine,
        run: bond::run,
    },
    Scenario {
        name: "no-remapping",
        about: "a machine without interrupt remapping is refused, with the reason",
        programs: &[],
        machine: operator::unsafe_machine,
        run: operator::refused,
    },
];

fn one_of_each_family() -> Machine {
    Machine::with([Kind::Sfp, Kind::X540, Kind::X550].map(Spec::new))
}

fn each_family_and_base_t() -> Machine {
    let mut machine = one_of_each_family();
    machine.cards.push(Spec::base_t());
    machine
}

impl Guest {
    /// Binds every card by hand, whichever driver has it, and reserves huge pages.
    fn hand_cards_to_vfio(&self) -> Result<()> {
        self.run("modprobe -a vfio-pci vfio_iommu_type1 && echo 48 > /proc/sys/vm/nr_hugepages")?;
        for Port { address, .. } in &self.ports {
            let device = format!("/sys/bus/pci/devices/{address}");
            self.run(&format!(
                "echo vfio-pci > {device}/driver_override && \
                 (! test -e {device}/driver || echo {address} > {device}/driver/unbind) && \
                 echo {address} > /sys/bus/pci/drivers_probe"
            ))?;
        }
        Ok(())
    }
}
