//! `usnetd bind` and `usnetd unbind`.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use usnet_tapdev::{Link, Netlink};
use usnet_vfio::{PciAddress, PciDevice, VFIO_DRIVER};

use super::checks::Level;
use super::{Error, Machine};
use crate::config::Nic;
use crate::kernel::record::{Record, Snapshot};
use crate::kernel::{self, Takeover};

/// The driver of every supported card, for one that was bound without a record.
const KERNEL_DRIVER: &str = "ixgbe";
/// How long udev may take to give a returning interface its name.
const RENAME_TIME: Duration = Duration::from_secs(5);

/// Moves a card to a driver. Tests play the kernel's part here.
pub(super) type Rebind<'a> = &'a mut dyn FnMut(&PciDevice, &str) -> Result<(), usnet_vfio::Error>;

fn rebind(card: &PciDevice, driver: &str) -> Result<(), usnet_vfio::Error> {
    card.bind(driver)?;
    if driver == VFIO_DRIVER {
        // Some platforms refuse only when the device is opened.
        usnet_vfio::Device::open(card.address())?;
    }
    Ok(())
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
    let (card, nic) = (machine.sysfs().device(address)?, Nic::Pci(address));
    let driver = card.driver()?;
    if driver.as_deref() == Some(VFIO_DRIVER) {
        return Ok(writeln!(
            out,
            "{address} is bound to {VFIO_DRIVER} already."
        )?);
    }
    let mut findings = machine
        .check_card(&card)
        .into_iter()
        .chain(machine.check_host());
    if let Some(finding) = findings.find(|finding| finding.level == Level::Fails) {
        return Err(Error::NotReady(finding.text));
    }
    let interface = card
        .interface()?
        .map(|name| snapshot(&name, force))
        .transpose()?;
    let record = Record::new(driver, interface);
    record.save(state_dir, &nic)?;

    if let Err(cause) = rebind(&card, VFIO_DRIVER) {
        let cause = Box::new(cause.into());
        let rollback = match &record.driver {
            Some(_) => give_back(&card, &record, rebind),
            None => card.unbind().map_err(Error::from),
        };
        if let Err(rollback) = rollback.map_err(Box::new) {
            return Err(Error::Stranded { cause, rollback });
        }
        Record::remove(state_dir, &nic);
        return Err(Error::RolledBack(cause));
    }

    writeln!(out, "{address} is bound to {VFIO_DRIVER}.")?;
    let address_flag = match &record.interface {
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

fn snapshot(interface: &str, force: bool) -> Result<Snapshot, Error> {
    let mut netlink = Netlink::open()?;
    let link = netlink.link(interface)?;
    let snapshot = Snapshot::take(&mut netlink, &link)?;
    let role = match (snapshot.had_default_route, link.master) {
        (true, _) if !force => "carries the default route",
        (_, Some(_)) if !force => "is a port of a bridge or bond, which `unbind` does not rejoin",
        _ => return Ok(snapshot),
    };
    Err(Error::InUse {
        interface: link.name,
        role,
    })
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
        Nic::Pci(address) => unbind_card(machine, *address, state_dir, rebind)?,
        Nic::Macvtap(name) => Takeover::undo(name, state_dir)?.then(|| "is as it was".into()),
        Nic::Model(_) | Nic::Tap(_) => {
            kernel::remove_interface(nic)?.then(|| "has no interface any more".into())
        }
    };
    let outcome = outcome
        .as_deref()
        .unwrap_or("is not bound, so there is nothing to undo");
    Ok(writeln!(out, "{nic} {outcome}.")?)
}

fn unbind_card(
    machine: &Machine,
    address: PciAddress,
    state_dir: &Path,
    rebind: Rebind<'_>,
) -> Result<Option<String>, Error> {
    let (card, nic) = (machine.sysfs().device(address)?, Nic::Pci(address));
    let record = Record::load(state_dir, &nic)?;
    if card.driver()?.as_deref() == Some(VFIO_DRIVER) {
        // The kernel would make us wait for whoever has the card open.
        let node = card.iommu_group()?.node();
        let opened = std::fs::File::open(machine.path(&node));
        if opened.is_err_and(|error| error.kind() == std::io::ErrorKind::ResourceBusy) {
            return Err(usnet_vfio::Error::Busy(node).into());
        }
    } else if record.is_none() {
        return Ok(None);
    }
    if record.is_none() {
        // Some other program's device is not ours to take.
        usnet_ixgbe::identify(card.id()?).map_err(|error| Error::NotReady(error.to_string()))?;
    }
    kernel::remove_interface(&nic)?;
    let record = record.unwrap_or_else(|| Record::new(None, None));
    give_back(&card, &record, rebind)?;
    Record::remove(state_dir, &nic);
    let driver = record.driver.as_deref().unwrap_or(KERNEL_DRIVER);
    Ok(Some(match record.interface {
        Some(interface) => format!("is back with {driver}: {interface}"),
        None => format!("is back with {driver}"),
    }))
}

fn give_back(card: &PciDevice, record: &Record, rebind: Rebind<'_>) -> Result<(), Error> {
    rebind(card, record.driver.as_deref().unwrap_or(KERNEL_DRIVER))?;
    if let Some(before) = &record.interface {
        let mut netlink = Netlink::open()?;
        let link = await_interface(card, &before.name, &mut netlink)?;
        before.restore(&mut netlink, &link)?;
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
