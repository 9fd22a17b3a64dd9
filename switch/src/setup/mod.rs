//! An operator's first five minutes: `usnetd doctor`, `bind`, `self-test` and `unbind`.

mod binding;
mod checks;
mod doctor;
mod giving_back;
mod self_test;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use usnet_vfio::{PciAddress, PciDevice, Sysfs, VFIO_DRIVER};

pub(crate) use self::binding::{Consent, affected_interfaces, bind, take};
pub(crate) use self::doctor::doctor;
pub(crate) use self::giving_back::unbind;
pub(crate) use self::self_test::self_test;
use crate::kernel;

/// A card cannot be taken, or given back.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Sysfs(#[from] usnet_vfio::Error),
    #[error(transparent)]
    Kernel(#[from] kernel::Error),
    #[error(transparent)]
    Network(#[from] usnet_tapdev::Error),
    #[error("cannot write the report: {0}")]
    Output(#[from] std::io::Error),
    #[error("checks failed: {0}; each is marked FAIL above, with its fix")]
    Unhealthy(usize),
    #[error("{0}; `usnetd doctor` checks the card and the machine")]
    Open(usnet_ixgbe::Error),
    #[error("the card failed its self-test; put the whole output in a bug report")]
    SelfTest,
    #[error("nothing was changed: {0}")]
    NotReady(String),
    #[error(
        "{0} carries the default route, and binding it would cut this host off until `usnetd run`; \
         even then the kernel's ports, SSH among them, are closed unless listed (--kernel-port \
         tcp:22); use `usnetd try`, which undoes a mistake, or give --force to go ahead"
    )]
    InUse(String),
    #[error("nothing was changed: {0}; `usnetd bind --force` goes ahead all the same")]
    WouldLose(String),
    #[error(
        "nothing was changed: {0} has addresses, which would stop working; give --force to go ahead, or move the card to a slot that isolates its ports"
    )]
    SiblingInUse(String),
    #[error("{0}; the card is back as it was")]
    RolledBack(Box<Error>),
    #[error("{cause}; giving the card back failed too ({rollback}); try `usnetd unbind`")]
    Stranded {
        cause: Box<Error>,
        rollback: Box<Error>,
    },
    #[error("{0} has its driver back but no interface; see the kernel log, then unbind again")]
    NoInterface(PciAddress),
}

/// The machine's files. Tests put them under another root.
#[derive(Debug)]
pub(crate) struct Machine {
    root: PathBuf,
}

impl Default for Machine {
    fn default() -> Self {
        Self { root: "/".into() }
    }
}

impl Machine {
    fn path(&self, absolute: impl AsRef<std::path::Path>) -> PathBuf {
        let absolute = absolute.as_ref();
        self.root
            .join(absolute.strip_prefix("/").unwrap_or(absolute))
    }

    /// A file's text, or nothing if it cannot be read.
    fn read(&self, absolute: &str) -> String {
        std::fs::read_to_string(self.path(absolute)).unwrap_or_default()
    }

    /// The supported card that has this interface.
    fn card_of(&self, interface: &str) -> Option<PciAddress> {
        let mut cards = self.sysfs().devices().ok()?.into_iter();
        let card =
            cards.find(|card| card.interface().ok().flatten().as_deref() == Some(interface))?;
        is_supported(&card).then(|| card.address())
    }

    fn sysfs(&self) -> Sysfs {
        Sysfs::at(self.path("/sys"))
    }
}

fn is_bound(card: &PciDevice) -> Result<bool, Error> {
    Ok(card.driver()?.as_deref() == Some(VFIO_DRIVER))
}

fn is_supported(card: &PciDevice) -> bool {
    card.id().is_ok_and(|id| usnet_ixgbe::identify(id).is_ok())
}

fn is_virtual(card: &PciDevice) -> bool {
    card.id()
        .is_ok_and(|id| usnet_ixgbe::identify(id).is_ok_and(usnet_ixgbe::Model::is_virtual))
}

/// The other supported ports in a card's IOMMU group, if it has one. A virtual function needs its
/// physical one to stay with the kernel, so they are never siblings.
fn siblings(card: &PciDevice) -> Result<Vec<PciDevice>, Error> {
    let mut members = match card.iommu_group() {
        Err(usnet_vfio::Error::NoIommu(_)) => Vec::new(),
        group => group?.members()?,
    };
    members.retain(|member| {
        member.address() != card.address()
            && is_supported(member)
            && is_virtual(member) == is_virtual(card)
    });
    Ok(members)
}

/// A port's address, with its interface if it has one.
fn describe(port: &PciDevice) -> Result<String, Error> {
    Ok(match port.interface()? {
        Some(name) => format!("{} ({})", port.address(), name.escape_debug()),
        None => port.address().to_string(),
    })
}
