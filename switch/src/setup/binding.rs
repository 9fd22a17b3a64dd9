//! `usnetd bind`.
//!
//! VFIO takes an IOMMU group whole, and a card's two ports are often in one. So the named port moves
//! together with its *siblings*, the group's other supported ports. The ports of its bond move too.

use std::io::Write;
use std::path::Path;

use usnet_vfio::{PciAddress, PciDevice, VFIO_DRIVER};

use super::checks::Level;
use super::giving_back::give_back;
use super::{Error, Machine, describe, is_bound, is_virtual, siblings};
use crate::config::{Nic, Settings};
use crate::kernel::Takeover;
use crate::kernel::record::{Loss, Record, Severity, Survey};

/// What the operator has agreed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Consent {
    /// Taking a card that the host can do without.
    Harmless,
    /// Cutting the host off, as long as giving the card back mends that.
    Outage,
    Anything,
}

/// Moves a card to a driver. Tests play the kernel's part here.
pub(super) type Rebind<'a> = &'a mut dyn FnMut(&PciDevice, &str) -> Result<(), usnet_vfio::Error>;

pub(super) fn rebind(card: &PciDevice, driver: &str) -> Result<(), usnet_vfio::Error> {
    card.bind(driver)?;
    if driver == VFIO_DRIVER && card.blockers()?.is_empty() {
        // Some platforms refuse only when a device is opened, which needs the whole group.
        usnet_vfio::Device::open(card.address())?;
    }
    Ok(())
}

/// A port, and how it was before it was bound.
pub(super) struct Port {
    pub(super) device: PciDevice,
    pub(super) record: Record,
}

impl Port {
    pub(super) fn nic(&self) -> Nic {
        Nic::Pci(self.device.address())
    }

    pub(super) fn kernel_driver(&self) -> &str {
        let usual = if is_virtual(&self.device) {
            "ixgbevf"
        } else {
            "ixgbe"
        };
        self.record.driver.as_deref().unwrap_or(usual)
    }
}

/// Takes a card, and says what to do next.
pub(crate) fn bind(
    address: PciAddress,
    consent: Consent,
    state_dir: &Path,
    out: &mut impl Write,
) -> Result<(), Error> {
    let machine = Machine::default();
    bind_on(&machine, address, consent, state_dir, &mut rebind, out)
}

/// Checks a card, records its configuration and hands it to vfio-pci.
pub(crate) fn take(
    address: PciAddress,
    consent: Consent,
    state_dir: &Path,
    out: &mut impl Write,
) -> Result<(), Error> {
    let machine = Machine::default();
    take_on(&machine, address, consent, state_dir, &mut rebind, out).map(drop)
}

pub(super) fn bind_on(
    machine: &Machine,
    address: PciAddress,
    consent: Consent,
    state_dir: &Path,
    rebind: Rebind<'_>,
    out: &mut impl Write,
) -> Result<(), Error> {
    match take_on(machine, address, consent, state_dir, rebind, out)? {
        true => advise(address, state_dir, out),
        false => Ok(()),
    }
}

/// Returns whether there was anything to take.
fn take_on(
    machine: &Machine,
    address: PciAddress,
    consent: Consent,
    state_dir: &Path,
    rebind: Rebind<'_>,
    out: &mut impl Write,
) -> Result<bool, Error> {
    let (ports, losses) = survey(machine, address)?;
    if ports.is_empty() {
        writeln!(out, "{address} is bound to {VFIO_DRIVER} already.")?;
        return Ok(false);
    }
    let findings = ports
        .iter()
        .flat_map(|port| machine.check_card(&port.device));
    let mut findings = findings.chain(machine.check_host());
    if let Some(finding) = findings.find(|finding| finding.level == Level::Fails) {
        return Err(Error::NotReady(finding.text));
    }

    let named = ports.iter().find(|port| port.device.address() == address);
    let bond = named.and_then(|port| port.record.bond.as_ref());
    let mut idle = Vec::new();
    for port in ports.iter().filter(|port| port.device.address() != address) {
        let name = describe(&port.device)?;
        match bond.filter(|bond| bond.ports().any(|it| it == port.device.address())) {
            Some(bond) => writeln!(
                out,
                "{name} is in {} with {address}, so it goes to {VFIO_DRIVER} too.",
                bond.interface.name
            )?,
            None => {
                idle.push(port);
                writeln!(
                    out,
                    "{name} shares an IOMMU group with {address}, so it goes to {VFIO_DRIVER} too, and carries nothing unless it is given a link."
                )?;
            }
        }
    }
    for loss in &losses {
        writeln!(
            out,
            "Not carried over: {}.",
            crate::cli::printable(&loss.to_string())
        )?;
    }
    check_consent(consent, &ports, &idle, &losses)?;
    take_all(&ports, state_dir, rebind)?;
    writeln!(out, "{address} is bound to {VFIO_DRIVER}.")?;
    Ok(true)
}

/// The ports that have to move for the card at `address`, which comes last. Changes nothing.
fn survey(machine: &Machine, address: PciAddress) -> Result<(Vec<Port>, Vec<Loss>), Error> {
    let (mut survey, mut ports) = (Survey::begin()?, Vec::new());
    let (mut waiting, mut seen) = (vec![address], Vec::new());
    while let Some(address) = waiting.pop() {
        if seen.contains(&address) {
            continue;
        }
        seen.push(address);
        let device = machine.sysfs().device(address)?;
        for sibling in siblings(&device)?.iter().map(PciDevice::address) {
            let is_in_the_way = device.blockers()?.iter().any(|it| it.address == sibling);
            waiting.extend(is_in_the_way.then_some(sibling));
        }
        if !is_bound(&device)? {
            let record = match device.interface()? {
                Some(name) => survey.record(&name, device.driver()?, &|it| machine.card_of(it))?,
                None => Record::new(device.driver()?),
            };
            waiting.extend(record.bond.iter().flat_map(|bond| bond.ports()));
            ports.insert(0, Port { device, record });
        }
    }
    Ok((ports, survey.losses))
}

/// Refuses what the operator may not have in mind. The `idle` ports get no link of their own accord.
fn check_consent(
    consent: Consent,
    ports: &[Port],
    idle: &[&Port],
    losses: &[Loss],
) -> Result<(), Error> {
    let needs = |loss: &Loss| match loss.severity {
        Severity::Detail => Consent::Harmless,
        Severity::Outage => Consent::Outage,
        Severity::Lasting => Consent::Anything,
    };
    if let Some(loss) = losses.iter().find(|loss| needs(loss) > consent) {
        return Err(Error::WouldLose(loss.to_string()));
    } else if consent > Consent::Harmless {
        return Ok(());
    }
    let mut all = ports.iter().flat_map(|port| port.record.links());
    let mut idle = idle.iter().flat_map(|port| port.record.links());
    if let Some(link) = all.find(|link| link.had_default_route) {
        Err(Error::InUse(link.name.clone()))
    } else if let Some(link) = idle.find(|link| link.addresses().next().is_some()) {
        Err(Error::SiblingInUse(link.name.clone()))
    } else {
        Ok(())
    }
}

/// Binds every port, or none.
fn take_all(ports: &[Port], state_dir: &Path, rebind: Rebind<'_>) -> Result<(), Error> {
    let mut touched = 0;
    let mut take = || {
        for port in ports {
            port.record.save(state_dir, &port.nic())?;
            touched += 1;
            rebind(&port.device, VFIO_DRIVER)?;
        }
        for port in ports {
            port.record.remove_upper_interfaces()?;
        }
        Ok(())
    };
    let Err(cause) = take().map_err(Box::<Error>::new) else {
        return Ok(());
    };
    let touched = ports[..touched].iter();
    let (driven, driverless): (Vec<_>, Vec<_>) = touched.partition(|it| it.record.driver.is_some());
    let mut outcome = give_back(&driven, state_dir, rebind);
    for port in driverless {
        let unbound = port.device.unbind().map_err(Error::from);
        outcome = outcome.and(unbound.map(|()| Record::remove(state_dir, &port.nic())));
    }
    Err(match outcome.map_err(Box::new) {
        Ok(()) => Error::RolledBack(cause),
        Err(rollback) => Error::Stranded { cause, rollback },
    })
}

/// The names of the interfaces whose traffic a daemon with `settings` would take. Changes nothing.
pub(crate) fn affected_interfaces(settings: &Settings) -> Result<Vec<String>, Error> {
    let mut records = Vec::new();
    for nic in settings.links.iter().flat_map(|link| link.nics()) {
        match nic {
            Nic::Pci(address) => {
                let (ports, _) = survey(&Machine::default(), *address)?;
                records.extend(ports.into_iter().map(|port| port.record));
                records.extend(Record::load(&settings.state_dir, nic)?);
            }
            Nic::Macvtap(name) => records.push(Takeover::foresee(name, &settings.state_dir)?.0),
            Nic::Model(_) | Nic::Tap(_) => {}
        }
    }
    let former = records.iter().flat_map(Record::links).map(|it| &it.name);
    let links = settings.links.iter().map(|link| &link.interface);
    let masters = records.iter().filter_map(|record| record.master.as_ref());
    Ok(former.chain(masters).chain(links).cloned().collect())
}

fn advise(address: PciAddress, state_dir: &Path, out: &mut impl Write) -> Result<(), Error> {
    let record = Record::load(state_dir, &Nic::Pci(address))?;
    let links = Vec::from_iter(record.iter().flat_map(Record::links));
    for interface in &links {
        writeln!(out, "`usnetd run` will use what was recorded: {interface}.")?;
    }
    let has_address = links.iter().any(|link| link.addresses().next().is_some());
    let address_flag = if has_address { "" } else { " --address CIDR" };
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
