//! What a machine and a card need, checked without changing anything.

use rustix::fs::{Access, AtFlags, CWD};
use rustix::process::Resource;
use rustix::thread::CapabilitySet;
use usnet_vfio::{PciDevice, VFIO_DRIVER};

use super::{Error, Machine, describe, is_bound, siblings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Ok,
    /// Works, but not as well as it could.
    Note,
    /// Stops `usnetd run`, but depends on who runs it and where, so it does not stop `bind`.
    FailsRun,
    Fails,
}

/// The outcome of one check. Unless all is well, its text ends with the fix.
#[derive(Debug)]
pub(super) struct Finding {
    pub(super) level: Level,
    pub(super) topic: &'static str,
    pub(super) text: String,
}

type Outcome = (Level, String);

fn ok(text: impl ToString) -> Outcome {
    (Level::Ok, text.to_string())
}

fn fails(text: impl ToString) -> Outcome {
    (Level::Fails, text.to_string())
}

fn findings<const N: usize>(outcomes: [(&'static str, Outcome); N]) -> Vec<Finding> {
    outcomes
        .map(|(topic, (level, text))| Finding { level, topic, text })
        .into()
}

fn has_capability(capability: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}

impl Machine {
    pub(super) fn check_host(&self) -> Vec<Finding> {
        let limit = rustix::process::getrlimit(Resource::Memlock).current;
        let limit = limit.filter(|_| !has_capability(CapabilitySet::IPC_LOCK));
        findings([
            ("IOMMU", self.iommu()),
            ("interrupt remapping", self.interrupt_remapping()),
            ("modules", self.modules()),
            (
                "socket listing",
                socket_listing(usnet_tapdev::calling_sockets().err()),
            ),
            ("permissions", self.permissions()),
            ("locked memory", locked_memory(limit)),
            ("huge pages", self.huge_pages()),
        ])
    }

    pub(super) fn check_card(&self, card: &PciDevice) -> Vec<Finding> {
        let outcome = |result: Result<Outcome, Error>| result.unwrap_or_else(fails);
        findings([
            ("model", outcome(model(card))),
            ("IOMMU group", outcome(group(card))),
            ("driver", outcome(self.driver(card))),
        ])
    }

    fn iommu(&self) -> Outcome {
        match self
            .path("/sys/kernel/iommu_groups")
            .read_dir()
            .map_or(0, Iterator::count)
        {
            0 => fails(
                "the IOMMU is off or missing; enable VT-d or AMD-Vi in the firmware and, on Intel, \
                 boot with intel_iommu=on",
            ),
            groups => ok(format_args!("on, with {groups} groups")),
        }
    }

    fn interrupt_remapping(&self) -> Outcome {
        let waived = self.read("/sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts");
        if !cfg!(target_arch = "x86_64") {
            ok("left to the interrupt controller")
        } else if self.read("/proc/interrupts").contains(" IR-") {
            ok("on")
        } else if waived.trim() == "Y" {
            let text = "off, so the card could forge interrupts; enable it in the firmware";
            (Level::Note, text.into())
        } else {
            fails(
                "interrupt remapping is off; enable it in the firmware and boot without intremap=off",
            )
        }
    }

    fn modules(&self) -> Outcome {
        if !self.sysfs().has_driver(VFIO_DRIVER) {
            fails("vfio-pci is not loaded; run `modprobe vfio-pci`")
        } else if !self.path("/sys/module/vfio_iommu_type1").exists() {
            // BusyBox's modprobe does not load it along with vfio-pci.
            fails(usnet_vfio::Error::NoType1)
        } else if !self.path("/dev/net/tun").exists() {
            fails("/dev/net/tun is missing; run `modprobe tun`")
        } else if !self.path("/dev/vfio/vfio").exists() {
            (Level::FailsRun, usnet_vfio::Error::NoNode.to_string())
        } else {
            ok("vfio-pci, vfio_iommu_type1 and tun are there")
        }
    }

    fn may_open(&self, node: impl AsRef<std::path::Path>) -> bool {
        let access = Access::READ_OK | Access::WRITE_OK;
        rustix::fs::accessat(CWD, self.path(node), access, AtFlags::EACCESS).is_ok()
    }

    fn permissions(&self) -> Outcome {
        let is_shut = |node: &&str| self.path(node).exists() && !self.may_open(node);
        if !has_capability(CapabilitySet::NET_ADMIN) {
            let text = "this user cannot create usnet0; run as root or with CAP_NET_ADMIN";
            (Level::FailsRun, text.into())
        } else if let Some(node) = ["/dev/net/tun", "/dev/vfio/vfio"].into_iter().find(is_shut) {
            (
                Level::FailsRun,
                format!("this user cannot open {node}; run `chmod 666 {node}`"),
            )
        } else {
            ok("this user may create interfaces")
        }
    }

    fn huge_pages(&self) -> Outcome {
        let free = self.read("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
        let (free, needed) = (
            free.trim().parse().unwrap_or(0),
            needed_memory().div_ceil(2 << 20),
        );
        if free >= needed {
            return ok(format_args!(
                "{free} free, of which a worker takes {needed}"
            ));
        }
        let text = format!(
            "{free} free; usnetd works without, but faster with {needed} for each worker: \
             run `sysctl vm.nr_hugepages=64`"
        );
        (Level::Note, text)
    }

    fn driver(&self, card: &PciDevice) -> Result<Outcome, Error> {
        let address = card.address();
        let driver = card.driver()?;
        if driver.as_deref() != Some(VFIO_DRIVER) {
            let driver = driver.as_deref().unwrap_or("none");
            return Ok((
                Level::Note,
                format!("{driver}; to hand it over, run `usnetd bind {address}`"),
            ));
        }
        let node = card.iommu_group()?.node();
        if self.may_open(&node) {
            return Ok(ok(format_args!(
                "vfio-pci; ready for `usnetd run --nic {address}`"
            )));
        }
        let node = node.display();
        Ok((
            Level::FailsRun,
            format!("this user cannot open {node}; run `chown USER {node}`"),
        ))
    }
}

/// The bytes that the driver pins for one worker.
fn needed_memory() -> u64 {
    usnet_ixgbe::Config::default().locked_bytes() as u64
}

pub(super) fn locked_memory(limit: Option<u64>) -> Outcome {
    let needed = needed_memory();
    match limit {
        None => ok("unlimited"),
        Some(limit) if limit >= needed => {
            ok(format_args!("{limit} bytes; a worker needs {needed}"))
        }
        Some(limit) => (
            Level::FailsRun,
            usnet_vfio::Error::LockedMemory { needed, limit }.to_string(),
        ),
    }
}

/// Without it the daemon cannot tell which of the kernel's connections are alive.
fn socket_listing(failure: Option<usnet_tapdev::Error>) -> Outcome {
    match failure {
        None => ok("tcp_diag and udp_diag are there"),
        Some(error) => fails(format_args!("{error}; run `modprobe -a tcp_diag udp_diag`")),
    }
}

fn model(card: &PciDevice) -> Result<Outcome, Error> {
    Ok(
        match (usnet_ixgbe::identify(card.id()?), card.virtual_functions()?) {
            (Err(unsupported), _) => fails(format_args!(
                "{unsupported}; use --nic macvtap:IFACE for it"
            )),
            (Ok(model), 0) if model.is_virtual() => (
                Level::Note,
                format!(
                    "{model}, for up to 2 workers; the host's kernel driver still runs the physical function"
                ),
            ),
            (Ok(model), 0) => ok(model),
            (Ok(_), functions) => fails(format_args!(
                "it has {functions} SR-IOV functions; bind one of those instead, or write 0 to /sys/bus/pci/devices/{}/sriov_numvfs",
                card.address()
            )),
        },
    )
}

fn group(card: &PciDevice) -> Result<Outcome, Error> {
    let (iommu_group, siblings) = (card.iommu_group()?, siblings(card)?);
    let (group, mut blockers) = (iommu_group.number(), card.blockers()?);
    let is_blocked = !blockers.is_empty();
    blockers.retain(|blocker| {
        siblings
            .iter()
            .all(|sibling| sibling.address() != blocker.address)
    });
    if !blockers.is_empty() {
        return Ok(fails(usnet_vfio::Error::NotViable { group, blockers }));
    }
    let regions = iommu_group.reserved_regions()?;
    if let Some(region) = regions.iter().find(|region| region.forbids_vfio()) {
        return Ok(fails(format_args!(
            "the firmware reserves memory {:#x}-{:#x} for this card (RMRR), so VFIO refuses it; \
             update the firmware, switch off its monitoring of this slot, or try another slot",
            region.start, region.end
        )));
    }
    if siblings.is_empty() {
        return Ok(ok(format_args!("{group}, with no other driver in it")));
    }

    let names = siblings
        .iter()
        .map(describe)
        .collect::<Result<Vec<_>, _>>()?;
    let shared = format!("{group}, shared with {}", names.join(", "));
    let address = card.address();
    Ok(match (is_blocked, is_bound(card)?) {
        (true, true) => (
            Level::FailsRun,
            format!("{shared}, which the kernel still has; run `usnetd bind {address}`"),
        ),
        (true, false) => (
            Level::Note,
            format!("{shared}, which `usnetd bind` takes from the kernel too"),
        ),
        (false, _) => (
            Level::Note,
            format!("{shared}; only one process at a time can use the group's ports"),
        ),
    })
}
