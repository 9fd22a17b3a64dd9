//! `usnetd bind` and `usnetd unbind`.
//!
//! VFIO takes an IOMMU group whole, and a card's two ports are often in one. So both commands move
//! the named port together with its *siblings*: the group's other supported ports.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use usnet_tapdev::{Link, Netlink};
use usnet_vfio::{PciAddress, PciDevice, VFIO_DRIVER};

use super::checks::Level;
use super::{Error, Machine, describe, is_bound, is_virtual, siblings};
use crate::config::Nic;
use crate::kernel::record::{Record, Snapshot};
use crate::kernel::{self, Takeover};

/// How long udev may take to give a returning interface its name.
const RENAME_TIME: Duration = Duration::from_secs(5);

/// Moves a card to a driver. Tests play the kernel's part here.
pub(super) type Rebind<'a> = &'a mut dyn FnMut(&PciDevice, &str) -> Result<(), usnet_vfio::Error>;

fn rebind(card: &PciDevice, driver: &str) -> Result<(), usnet_vfio::Error> {
    card.bind(driver)?;
    if driver == VFIO_DRIVER && card.blockers()?.is_empty() {
        // Some platforms refuse only when a device is opened, which needs the whole group.
        usnet_vfio::Device::open(card.address())?;
    }
    Ok(())
}

/// A port, and how it was before it was bound.
struct Port {
    device: PciDevice,
    record: Record,
}

impl Port {
    fn nic(&self) -> Nic {
        Nic::Pci(self.device.address())
    }

    fn kernel_driver(&self) -> &str {
        let usual = if is_virtual(&self.device) {
            "ixgbevf"
        } else {
            "ixgbe"
        };
        self.record.driver.as_deref().unwrap_or(usual)
    }

    fn give_back(&self, rebind: Rebind<'_>) -> Result<(), Error> {
        rebind(&self.device, self.kernel_driver())?;
        if let Some(before) = &self.record.interface {
            let mut netlink = Netlink::open()?;
            let link = await_interface(&self.device, &before.name, &mut netlink)?;
            before.restore(&mut netlink, &link)?;
        }
        Ok(())
    }
}

/// Checks a card, records its configuration and hands it to vfio-pci.
pub(crate) fn bind(
    address: PciAddress,
    force: bool,
    state_dir: &Path,
    out: &mut impl Write,
) -> Result<(), Error> {
    bind_on(
        &Machine::default(),
        address,
        force,
        state_dir,
        &mut rebind,
        out,
    )
}

pub(super) fn bind_on(
    machine: &Machine,
    address: PciAddress,
    force: bool,
    state_dir: &Path,
    rebind: Rebind<'_>,
    out: &mut impl Write,
) -> Result<(), Error> {
    let card = machine.sysfs().device(address)?;
    let mut devices = siblings(&card)?;
    let blockers = if devices.is_empty() {
        Vec::new()
    } else {
        card.blockers()?
    };
    devices.retain(|sibling| {
        blockers
            .iter()
            .any(|blocker| blocker.address == sibling.address())
    });
    if !is_bound(&card)? {
        devices.push(card.clone());
    }
    if devices.is_empty() {
        return Ok(writeln!(
            out,
            "{address} is bound to {VFIO_DRIVER} already."
        )?);
    }
    let findings = devices.iter().flat_map(|device| machine.check_card(device));
    let mut findings = findings.chain(machine.check_host());
    if let Some(finding) = findings.find(|finding| finding.level == Level::Fails) {
        return Err(Error::NotReady(finding.text));
    }

    let mut ports = Vec::new();
    for device in devices {
        let is_named = device.address() == address;
        if !is_named {
            writeln!(
                out,
                "{} shares an IOMMU group with {address}, so it goes to {VFIO_DRIVER} too, and carries nothing until `usnetd unbind`.",
                describe(&device)?
            )?;
        }
        let interface = device.interface()?;
        let interface = interface.map(|name| snapshot(machine, &name, is_named, force));
        let record = Record::new(device.driver()?, interface.transpose()?);
        ports.push(Port { device, record });
    }
    take_all(&ports, state_dir, rebind)?;
    advise(address, state_dir, out)
}

/// Binds every port, or none.
fn take_all(ports: &[Port], state_dir: &Path, rebind: Rebind<'_>) -> Result<(), Error> {
    for (taken, port) in ports.iter().enumerate() {
        let saved = port.record.save(state_dir, &port.nic());
        let (cause, touched) = match saved.map(|()| rebind(&port.device, VFIO_DRIVER)) {
            Ok(Ok(())) => continue,
            Ok(Err(cause)) => (Box::new(cause.into()), &ports[..=taken]),
            Err(cause) => (Box::new(cause.into()), &ports[..taken]),
        };
        let mut outcome = Ok(());
        for port in touched {
            let undone = match port.record.driver {
                Some(_) => port.give_back(rebind),
                None => port.device.unbind().map_err(Error::from),
            };
            outcome = outcome.and(undone.map(|()| Record::remove(state_dir, &port.nic())));
        }
        return Err(match outcome.map_err(Box::new) {
            Ok(()) => Error::RolledBack(cause),
            Err(rollback) => Error::Stranded { cause, rollback },
        });
    }
    Ok(())
}

fn advise(address: PciAddress, state_dir: &Path, out: &mut impl Write) -> Result<(), Error> {
    writeln!(out, "{address} is bound to {VFIO_DRIVER}.")?;
    let record = Record::load(state_dir, &Nic::Pci(address))?;
    let address_flag = match record.and_then(|record| record.interface) {
        Some(interface) if !interface.addresses.is_empty() => {
            writeln!(out, "`usnetd run` will use what was recorded: {interface}.")?;
            ""
        }
        _ => " --address CIDR",
    };
    writeln!(
        out,
        "The kernel's ports, SSH among them, will be closed unless listed:"
    )?;
    writeln!(
        out,
        "  usnetd run --nic {address}{address_flag} --kernel-port tcp:22"
    )?;
    Ok(writeln!(
        out,
        "`usnetd unbind {address}` gives the card back."
    )?)
}

/// Without `force`, refuses an interface whose loss the operator may not have in mind.
fn snapshot(
    machine: &Machine,
    interface: &str,
    is_named: bool,
    force: bool,
) -> Result<Snapshot, Error> {
    let mut netlink = Netlink::open()?;
    let link = netlink.link(interface)?;
    let snapshot = Snapshot::take(&mut netlink, &link)?;
    let role = if force {
        return Ok(snapshot);
    } else if snapshot.had_default_route {
        "carries the default route".into()
    } else if link.master.is_some() {
        "is a port of a bridge or bond, which `unbind` does not rejoin".into()
    } else if let Some(upper) = machine.upper_interface(interface) {
        format!("carries {upper}, which `unbind` does not make again")
    } else if !is_named && !snapshot.addresses.is_empty() {
        return Err(Error::SiblingInUse(link.name));
    } else {
        return Ok(snapshot);
    };
    let interface = link.name;
    Err(Error::InUse { interface, role })
}

/// Removes what a daemon on `nic` left behind, and gives the card back to the kernel.
pub(crate) fn unbind(nic: &Nic, state_dir: &Path, out: &mut impl Write) -> Result<(), Error> {
    unbind_on(&Machine::default(), nic, state_dir, &mut rebind, out)
}

pub(super) fn unbind_on(
    machine: &Machine,
    nic: &Nic,
    state_dir: &Path,
    rebind: Rebind<'_>,
    out: &mut impl Write,
) -> Result<(), Error> {
    let outcome = match nic {
        Nic::Pci(address) => match bound_ports(machine, *address, state_dir)?.as_slice() {
            [] => None,
            ports => return give_all_back(*address, ports, state_dir, rebind, out),
        },
        Nic::Macvtap(name) => Takeover::undo(name, state_dir)?.then_some("is as it was"),
        Nic::Model(_) | Nic::Tap(_) => {
            kernel::remove_interface(nic)?.then_some("has no interface any more")
        }
    };
    let outcome = outcome.unwrap_or("is not bound, so there is nothing to undo");
    Ok(writeln!(out, "{nic} {outcome}.")?)
}

/// The port at `address` if it is bound, and the siblings that `bind` has taken.
fn bound_ports(
    machine: &Machine,
    address: PciAddress,
    state_dir: &Path,
) -> Result<Vec<Port>, Error> {
    let card = machine.sysfs().device(address)?;
    let mut ports = Vec::new();
    for device in [card.clone()].into_iter().chain(siblings(&card)?) {
        let record = match Record::load(state_dir, &Nic::Pci(device.address()))? {
            Some(record) => record,
            None if device.address() == address && is_bound(&device)? => {
                // Some other program's device is not ours to take.
                usnet_ixgbe::identify(device.id()?)
                    .map_err(|error| Error::NotReady(error.to_string()))?;
                Record::new(None, None)
            }
            None => continue,
        };
        if is_bound(&device)? {
            // The kernel would make us wait for whoever has the group open.
            let node = device.iommu_group()?.node();
            let opened = std::fs::File::open(machine.path(&node));
            if opened.is_err_and(|error| error.kind() == std::io::ErrorKind::ResourceBusy) {
                return Err(usnet_vfio::Error::Busy(node).into());
            }
        }
        ports.push(Port { device, record });
    }
    Ok(ports)
}

/// Gives back as many ports as it can, and returns the first failure.
fn give_all_back(
    named: PciAddress,
    ports: &[Port],
    state_dir: &Path,
    rebind: Rebind<'_>,
    out: &mut impl Write,
) -> Result<(), Error> {
    for port in ports {
        let address = port.device.address();
        if address != named {
            writeln!(
                out,
                "{address} shares an IOMMU group with {named}, so it goes back too."
            )?;
        }
    }
    // Either port's addresses may be on the interface that a daemon left.
    for port in ports {
        kernel::remove_interface(&port.nic())?;
    }
    let mut outcome = Ok(());
    for port in ports {
        if let Err(error) = port.give_back(rebind) {
            outcome = outcome.and(Err(error));
            continue;
        }
        let (nic, driver) = (port.nic(), port.kernel_driver());
        Record::remove(state_dir, &nic);
        match &port.record.interface {
            Some(interface) => writeln!(out, "{nic} is back with {driver}: {interface}.")?,
            None => writeln!(out, "{nic} is back with {driver}.")?,
        }
    }
    outcome
}

/// The card's interface, once it has its former name or has had time to get it.
fn await_interface(card: &PciDevice, former: &str, netlink: &mut Netlink) -> Result<Link, Error> {
    let deadline = Instant::now() + RENAME_TIME;
    loop {
        let name = card.interface()?;
        if name.as_deref() == Some(former) || deadline <= Instant::now() {
            return Ok(netlink.link(&name.ok_or(Error::NoInterface(card.address()))?)?);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}
