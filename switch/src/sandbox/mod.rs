//! After start-up the daemon gives up its user, most capabilities and most system calls.

mod filter;
#[allow(unsafe_code)]
mod sys;

use std::io;

use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::config::{Account, Settings};

/// The daemon could not confine itself, and so does not run.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot become user {uid}: {cause}; start as root, or leave out --user")]
    User { uid: u32, cause: io::Error },
    #[error("cannot drop capabilities: {0}")]
    Capabilities(io::Error),
    #[error("cannot install the seccomp filter: {0}; the kernel needs CONFIG_SECCOMP_FILTER")]
    Filter(#[from] seccompiler::Error),
}

/// Confines the whole process. The calling thread, and those it starts later, keep the few
/// capabilities that the daemon needs; with a change of user, other threads keep none.
pub(crate) fn enter(settings: &Settings) -> Result<(), Error> {
    if let Some(account) = settings.user {
        let uid = account.uid;
        become_user(account).map_err(|cause| Error::User { uid, cause })?;
    }
    keep_only(needed(settings)).map_err(Error::Capabilities)?;
    if cfg!(fuzzing) {
        // The fuzzer shares the process, and writes files.
        return Ok(());
    }
    sys::report_forbidden_calls();
    Ok(filter::install()?)
}

fn needed(settings: &Settings) -> CapabilitySet {
    // To repair the interface, bind granted ports, and pin services' pages for the card.
    let mut set =
        CapabilitySet::NET_ADMIN | CapabilitySet::NET_BIND_SERVICE | CapabilitySet::IPC_LOCK;
    // Datagram clients are answered at paths of their own, often in private folders.
    let answers_by_path = settings.legacy_socket.is_some() || !settings.endpoints.is_empty();
    set.set(CapabilitySet::DAC_OVERRIDE, answers_by_path);
    set
}

fn become_user(account: Account) -> io::Result<()> {
    let (uid, gid) = (rustix::process::getuid(), rustix::process::getgid());
    if (uid.as_raw(), gid.as_raw()) == (account.uid, account.gid) {
        return Ok(());
    }
    rustix::thread::set_keep_capabilities(true)?;
    sys::set_identity(account)?;
    Ok(rustix::thread::set_keep_capabilities(false)?)
}

fn keep_only(wanted: CapabilitySet) -> io::Result<()> {
    let kept = rustix::thread::capabilities(None)?.permitted & wanted;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}
