//! An operator's first five minutes: `usnetd doctor`, `bind` and `unbind`.

mod binding;
mod checks;
mod doctor;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use usnet_vfio::{PciAddress, Sysfs};

pub(crate) use self::binding::{bind, unbind};
pub(crate) use self::doctor::doctor;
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
    #[error("nothing was changed: {0}")]
    NotReady(String),
    #[error(
        "{interface} {role}, and binding it would cut this host off until `usnetd run`; even then \
         the kernel's ports, SSH among them, are closed unless listed (--kernel-port tcp:22); \
         give --force to go ahead"
    )]
    InUse {
        interface: String,
        role: &'static str,
    },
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

    fn sysfs(&self) -> Sysfs {
        Sysfs::at(self.path("/sys"))
    }
}
