//! `usnetd unbind`.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use usnet_tapdev::{Link, Netlink};
use usnet_vfio::{PciAddress, PciDevice};

use super::binding::{Port, Rebind, rebind};
use super::{Error, Machine, is_bound, siblings};
use crate::config::Nic;
use crate::kernel::record::{self, Record};
use crate::kernel::{self, Takeover};

/// How long udev may take to give a returning interface its name.
const RENAME_TIME: Duration = Duration::from_secs(5);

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

/// The port at `address` if it is bound, and the others that `bind` has taken with it.
fn bound_ports(
    machine: &Machine,
    address: PciAddress,
    state_dir: &Path,
) -> Result<Vec<Port>, Error> {
    let (mut ports, mut waiting, mut seen) = (Vec::new(), vec![address], Vec::new());
    while let Some(next) = waiting.pop() {
        if seen.contains(&next) {
            continue;
        }
        seen.push(next);
        let device = machine.sysfs().device(next)?;
        waiting.extend(siblings(&device)?.iter().map(PciDevice::address));
        let record = match Record::load(state_dir, &Nic::Pci(device.address()))? {
            Some(record) => record,
            None if device.address() == address && is_bound(&device)? => {
                // Some other program's device is not ours to take.
                usnet_ixgbe::identify(device.id()?)
                    .map_err(|error| Error::NotReady(error.to_string()))?;
                Record::new(None)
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
        waiting.extend(record.bond.iter().flat_map(|bond| bond.ports()));
        ports.push(Port { device, record });
    }
    Ok(ports)
}

fn give_all_back(
    named: PciAddress,
    ports: &[Port],
    state_dir: &Path,
    rebind: Rebind<'_>,
    out: &mut impl Write,
) -> Result<(), Error> {
    for port in ports.iter().filter(|port| port.device.address() != named) {
        let tie = match &port.record.bond {
            Some(bond) if bond.ports().any(|it| it == named) => "is in a bond",
            _ => "shares an IOMMU group",
        };
        writeln!(
            out,
            "{} {tie} with {named}, so it goes back too.",
            port.nic()
        )?;
    }
    // Either port's addresses may be on the interface that a daemon left.
    for port in ports {
        kernel::remove_interface(&port.nic())?;
    }
    give_back(&Vec::from_iter(ports), state_dir, rebind)?;
    for port in ports {
        let (nic, driver) = (port.nic(), port.kernel_driver());
        let links = Vec::from_iter(port.record.links().map(ToString::to_string));
        match &*links.join("; ") {
            "" => writeln!(out, "{nic} is back with {driver}.")?,
            links => writeln!(out, "{nic} is back with {driver}: {links}.")?,
        }
    }
    Ok(())
}

/// Gives back as much as it can, and returns the first failure. Then the records stay, for another try.
pub(super) fn give_back(
    ports: &[&Port],
    state_dir: &Path,
    rebind: Rebind<'_>,
) -> Result<(), Error> {
    let (mut netlink, mut cards, mut outcome) = (Netlink::open()?, Vec::new(), Ok(()));
    // In the order in which Linux finds them at boot, so that `eth0` and `eth1` do not trade names.
    let mut ports = ports.to_vec();
    ports.sort_by_key(|port| port.nic().to_string());
    for &port in &ports {
        let mut hand_over = || -> Result<(), Error> {
            rebind(&port.device, port.kernel_driver())?;
            if let Some(former) = &port.record.interface {
                let link = await_interface(&port.device, &former.name, &mut netlink)?;
                cards.push((&port.record, link));
            }
            Ok(())
        };
        outcome = outcome.and(hand_over());
    }
    outcome.and(record::restore(&mut netlink, &cards).map_err(Error::from))?;
    for port in ports {
        Record::remove(state_dir, &port.nic());
    }
    Ok(())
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
