//! The two things that the sandbox needs of the C library.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};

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

/// Makes a forbidden system call say its number before the process ends.
pub(super) fn report_forbidden_calls() {
    // SAFETY: all zeros is a valid `sigaction`. The handler has the signature that SA_SIGINFO
    // asks for, and neither allocates nor locks.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = report as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND | libc::SA_NODEFER;
        libc::sigaction(libc::SIGSYS, &raw const action, std::ptr::null_mut());
    }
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
    let mut line = io::Cursor::new([0; 128]);
    let _ = writeln!(
        line,
        "usnetd: the sandbox forbids system call {call}; please report this, with `strace -f` output"
    );
    let len = usize::try_from(line.position()).unwrap_or(0);
    let _ = rustix::io::write(io::stderr(), &line.get_ref()[..len]);
    // SAFETY: `raise` may be called from a handler. The action is the default again: to end.
    unsafe { libc::raise(libc::SIGSYS) };
}
