//! What the sandbox needs of the C library: a change of identity or of the log, and signals.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::thread::Pid;

use super::ROLE;
use crate::config::Account;

/// Changes every thread's identity. Linux changes one thread's; the C library tells the others.
pub(super) fn set_identity(Account { uid, gid }: Account) -> io::Result<()> {
    // SAFETY: an empty list is not read, and the other arguments are integers.
    let changed = unsafe {
        libc::setgroups(0, std::ptr::null()) == 0
            && libc::setresgid(gid, gid, gid) == 0
            && libc::setresuid(uid, uid, uid) == 0
    };
    changed.then_some(()).ok_or_else(io::Error::last_os_error)
}

pub(super) fn replace_stderr(with: BorrowedFd<'_>) {
    // SAFETY: the arguments are integers, and the standard error stays an open descriptor.
    unsafe { libc::dup3(with.as_raw_fd(), libc::STDERR_FILENO, 0) };
}

/// Makes [`interrupt`] run `on_interrupt`, which must neither allocate nor lock, and makes a
/// forbidden system call say its number before the process ends.
pub(super) fn handle_signals(on_interrupt: extern "C" fn(c_int)) {
    let once = libc::SA_SIGINFO | libc::SA_RESETHAND | libc::SA_NODEFER;
    for (signal, handler, flags) in [
        (
            libc::SIGRTMIN(),
            on_interrupt as *const (),
            libc::SA_RESTART,
        ),
        (libc::SIGSYS, report as *const (), once),
    ] {
        // SAFETY: all zeros is a valid `sigaction`. Each handler has the signature that its flags
        // ask for, and neither allocates nor locks.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = handler as usize;
            action.sa_flags = flags;
            libc::sigaction(signal, &raw const action, std::ptr::null_mut());
        }
    }
}

/// Lets the sandbox's signals reach the calling thread, and the operator's only if it
/// `is_control`, since their handler makes a call that other threads may not.
pub(super) fn accept_signals(is_control: bool) {
    let operators = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM];
    // SAFETY: the set is initialised before it is read, and lives through every call.
    unsafe {
        let mut blocked: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&raw mut blocked);
        for signal in operators.into_iter().filter(|_| !is_control) {
            libc::sigaddset(&raw mut blocked, signal);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const blocked, std::ptr::null_mut());
    }
}

/// Has a thread of this process run the handler that [`handle_signals`] was given.
pub(super) fn interrupt(thread: Pid) {
    signal_thread(thread, libc::SIGRTMIN());
}

pub(super) fn is_alive(thread: Pid) -> bool {
    signal_thread(thread, 0)
}

fn signal_thread(thread: Pid, signal: c_int) -> bool {
    let (process, thread) = (std::process::id(), thread.as_raw_pid());
    // SAFETY: the arguments are integers, and the signal is none or has a handler.
    unsafe { libc::syscall(libc::SYS_tgkill, process, thread, signal) == 0 }
}

/// The start of `siginfo_t` for SIGSYS.
#[repr(C)]
struct Violation {
    header: [c_int; 3],
    address: *const c_void,
    call: c_int,
}

extern "C" fn report(_signal: c_int, info: *const Violation, _context: *const c_void) {
    // SAFETY: the kernel passes a whole `siginfo_t`, which is longer than `Violation`.
    let call = unsafe { (*info).call };
    let mut line = io::Cursor::new([0; 192]);
    let _ = write!(line, "usnetd: the sandbox forbids system call {call}");
    if let Some(role) = ROLE.get() {
        let _ = write!(line, " to a {role:?} thread");
    }
    let _ = writeln!(line, "; please report this, with `strace -f` output");
    let len = usize::try_from(line.position()).unwrap_or(0);
    let _ = rustix::io::write(io::stderr(), &line.get_ref()[..len]);
    // SAFETY: `raise` may be called from a handler. The action is the default again: to end.
    unsafe { libc::raise(libc::SIGSYS) };
}
