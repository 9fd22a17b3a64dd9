//! After start-up the daemon gives up its user, most capabilities and most system calls.
//!
//! [`enter`] leaves the process what all its threads need together. Each thread calls [`confine`]
//! before anything else, and keeps only what its [`Role`] needs.

mod filter;
mod roles;
#[allow(unsafe_code)]
mod sys;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::thread::{CapabilitySet, CapabilitySets, Pid};
use seccompiler::BpfProgram;

use self::filter::Calls;
pub(crate) use self::roles::Role;
use crate::config::{Account, Settings};
use crate::launcher::Child;

/// How long a thread that is older than the sandbox may take to confine itself.
const PATIENCE: Duration = Duration::from_secs(10);

/// Each role's filter, once the sandbox has been entered.
static FILTERS: OnceLock<Vec<[BpfProgram; 2]>> = OnceLock::new();
/// The threads that asked to be confined before then.
static EARLY_THREADS: Mutex<Vec<(Pid, Role)>> = Mutex::new(Vec::new());
/// How it went for the early thread that was signalled last.
static OUTCOME: AtomicU8 = AtomicU8::new(PENDING);
const PENDING: u8 = 0;
const CONFINED: u8 = 1;
const FAILED: u8 = 2;

thread_local! {
    static ROLE: Cell<Option<Role>> = const { Cell::new(None) };
}

/// The daemon could not confine itself, and so does not run.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot become user {uid}: {cause}; start as root, or leave out --user")]
    User { uid: u32, cause: io::Error },
    #[error("cannot drop capabilities: {0}")]
    Capabilities(io::Error),
    #[error("cannot install the seccomp filter: {0}; the kernel needs CONFIG_SECCOMP_FILTER")]
    Filter(#[from] seccompiler::Error),
    #[error("a {0:?} thread did not confine itself; please report this")]
    Thread(Role),
}

/// Confines the whole process, and the threads that have called [`confine`] already.
pub(crate) fn enter(settings: &Settings) -> Result<(), Error> {
    change_user(settings.user)?;
    restrict_process()
}

/// Leaves the launcher as `user`, with no capability and no way for a child to gain one.
pub(crate) fn drop_privileges(user: Option<Account>) -> Result<(), Error> {
    change_user(user)?;
    keep_only(CapabilitySet::empty())?;
    rustix::thread::set_no_new_privs(true).map_err(|cause| Error::Capabilities(cause.into()))
}

/// Leaves a child of the launcher, which must still have one thread, only the calls of its kind.
pub(crate) fn enter_child(child: Child) -> Result<(), Error> {
    let filter = roles::of_child(child).compile();
    // rustix asks the kernel for this, and for the way to its clock, when it first needs either.
    std::hint::black_box(rustix::param::page_size());
    keep_only(CapabilitySet::empty())?;
    sys::handle_signals(confine_early_thread);
    install(
        &filter.map_err(seccompiler::Error::from)?,
        seccompiler::apply_filter,
    )
}

/// Makes `log` the standard error. Without one that becomes the standard output, which leads
/// nowhere in a child, so that whoever reads a daemon's log sees it end with the daemon.
pub(crate) fn log_to(log: Option<OwnedFd>) {
    let nowhere = io::stdout();
    sys::replace_stderr(log.as_ref().map_or(nowhere.as_fd(), AsFd::as_fd));
}

fn change_user(user: Option<Account>) -> Result<(), Error> {
    user.map_or(Ok(()), |account| {
        let uid = account.uid;
        become_user(account).map_err(|cause| Error::User { uid, cause })
    })
}

/// Leaves the calling thread, and those that it starts, only what `role` needs.
///
/// Before [`enter`] it takes effect at that call, since a change of user needs every thread's help.
///
/// # Panics
///
/// If the kernel refuses, so that the thread never does its work unconfined.
pub(crate) fn confine(role: Role) {
    ROLE.set(Some(role));
    sys::accept_signals(role == Role::Control);
    let mut early = EARLY_THREADS.lock().unwrap_or_else(PoisonError::into_inner);
    if FILTERS.get().is_none() {
        return early.push((rustix::thread::gettid(), role));
    }
    drop(early);
    if let Err(error) = restrict_thread(role) {
        panic!("cannot confine a {role:?} thread: {error}");
    }
}

fn restrict_process() -> Result<(), Error> {
    let compile = |calls: Calls| calls.compile().map_err(seccompiler::Error::from);
    let filters = Role::ALL.into_iter().map(|role| compile(role.calls()));
    let filters = filters.collect::<Result<_, _>>()?;
    let all_calls = Role::ALL.into_iter().map(Role::calls);
    let all_calls = compile(all_calls.fold(Calls::default(), Calls::union))?;

    keep_only(Role::ALL.into_iter().map(Role::capabilities).collect())?;
    sys::handle_signals(confine_early_thread);
    install(&all_calls, seccompiler::apply_filter_all_threads)?;

    let mut early = EARLY_THREADS.lock().unwrap_or_else(PoisonError::into_inner);
    FILTERS.get_or_init(|| filters);
    early
        .drain(..)
        .try_for_each(|(thread, role)| have_confined(thread, role))
}

/// It neither allocates nor locks, so a signal handler may call it.
fn restrict_thread(role: Role) -> Result<(), Error> {
    let filters = FILTERS.get().ok_or(Error::Thread(role))?;
    keep_only(role.capabilities())?;
    install(&filters[role as usize], seccompiler::apply_filter)
}

/// Only a thread itself can drop its capabilities, so it is interrupted to do that.
fn have_confined(thread: Pid, role: Role) -> Result<(), Error> {
    OUTCOME.store(PENDING, Ordering::SeqCst);
    sys::interrupt(thread);
    let deadline = Instant::now() + PATIENCE;
    loop {
        match OUTCOME.load(Ordering::SeqCst) {
            CONFINED => return Ok(()),
            PENDING if !sys::is_alive(thread) => return Ok(()),
            PENDING if Instant::now() < deadline => thread::sleep(Duration::from_micros(100)),
            _ => return Err(Error::Thread(role)),
        }
    }
}

extern "C" fn confine_early_thread(_signal: std::ffi::c_int) {
    let outcome = match ROLE.get().map(restrict_thread) {
        Some(Err(_)) => FAILED,
        Some(Ok(())) | None => CONFINED,
    };
    OUTCOME.store(outcome, Ordering::SeqCst);
}

fn install(
    programs: &[BpfProgram],
    apply: fn(seccompiler::BpfProgramRef<'_>) -> seccompiler::Result<()>,
) -> Result<(), Error> {
    if cfg!(fuzzing) {
        // The fuzzer shares the process, and writes files.
        return Ok(());
    }
    Ok(programs.iter().try_for_each(|program| apply(program))?)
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

fn keep_only(wanted: CapabilitySet) -> Result<(), Error> {
    let failed = |cause: rustix::io::Errno| Error::Capabilities(cause.into());
    let held = rustix::thread::capabilities(None).map_err(failed)?;
    let kept = held.permitted & wanted;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    rustix::thread::set_capabilities(None, sets).map_err(failed)
}
