//! The system calls that the running daemon may make.
//!
//! It cannot start a program or a process, make memory executable, open a file for writing, open a
//! raw or packet socket, change its identity or namespaces, or signal another process.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long};

use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

#[rustfmt::skip]
const ALWAYS: &[c_long] = &[
    // Descriptors.
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_lseek, SYS_close,
    SYS_fcntl, SYS_dup, SYS_pipe2, SYS_eventfd2, SYS_memfd_create, SYS_ftruncate, SYS_fallocate,
    SYS_pidfd_open,
    // Waiting.
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_ppoll, SYS_futex,
    SYS_nanosleep, SYS_clock_nanosleep, SYS_sched_yield, SYS_restart_syscall,
    // Sockets.
    SYS_accept4, SYS_bind, SYS_listen, SYS_connect, SYS_shutdown, SYS_socketpair, SYS_sendto,
    SYS_sendmsg, SYS_sendmmsg, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_getsockname,
    SYS_getpeername, SYS_getsockopt, SYS_setsockopt,
    // Looking at files, and removing its own sockets.
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_getdents64, SYS_readlinkat, SYS_getcwd,
    SYS_unlinkat,
    // Memory.
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
    // Threads and signals.
    SYS_clone3, SYS_set_robust_list, SYS_rseq, SYS_sched_getaffinity, SYS_sched_setaffinity,
    SYS_sigaltstack, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_exit,
    SYS_exit_group,
    // Facts about itself.
    SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getrandom,
    SYS_getrusage, SYS_clock_gettime, SYS_gettimeofday,
];

/// Older forms of those calls, which later architectures lack.
#[cfg(target_arch = "x86_64")]
const OLDER: &[c_long] = &[
    SYS_epoll_wait,
    SYS_poll,
    SYS_readlink,
    SYS_stat,
    SYS_lstat,
    SYS_unlink,
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER: &[c_long] = &[];

const ALL_BITS: u32 = u32::MAX;
const WRITING: c_int = O_ACCMODE | O_CREAT | O_TRUNC;
const VFIO_IOCTLS: u32 = 0x3b00;

/// A test of one argument: its position, the bits that count, and the value that they must have.
type Test = (u8, u32, u32);

/// Calls that are allowed if their arguments pass every test of one of their entries.
fn conditional() -> Vec<(c_long, Vec<Test>)> {
    let is = |position, value: c_int| (position, ALL_BITS, value.cast_unsigned());
    let lacks = |position, bits: c_int| (position, bits.cast_unsigned(), 0);
    let thread = CLONE_THREAD.cast_unsigned();
    let mut calls = vec![
        (SYS_mmap, vec![lacks(2, PROT_EXEC)]),
        (SYS_mprotect, vec![lacks(2, PROT_EXEC)]),
        (SYS_openat, vec![lacks(2, WRITING)]),
        #[cfg(target_arch = "x86_64")]
        (SYS_open, vec![lacks(1, WRITING)]),
        (SYS_clone, vec![(0, thread, thread)]),
        (SYS_tgkill, vec![(0, ALL_BITS, std::process::id())]),
        (SYS_prlimit64, vec![is(0, 0)]),
        (SYS_prctl, vec![is(0, PR_SET_NAME)]),
        (SYS_prctl, vec![is(0, PR_SET_TIMERSLACK)]),
        (SYS_prctl, vec![is(0, PR_SET_VMA)]),
        (SYS_socket, vec![is(0, AF_UNIX)]),
        (SYS_socket, vec![is(0, AF_NETLINK), is(2, NETLINK_ROUTE)]),
        (
            SYS_socket,
            vec![is(0, AF_NETLINK), is(2, NETLINK_SOCK_DIAG)],
        ),
        (SYS_ioctl, vec![(1, !0xff, VFIO_IOCTLS)]),
    ];
    for family in [AF_INET, AF_INET6] {
        for kind in [SOCK_STREAM, SOCK_DGRAM] {
            calls.push((
                SYS_socket,
                vec![is(0, family), (1, 0xf, kind.cast_unsigned())],
            ));
        }
    }
    let taps = [
        TUNSETCARRIER,
        TUNSETIFF,
        TUNSETOFFLOAD,
        TUNSETOWNER,
        TUNSETPERSIST,
        TUNSETVNETHDRSZ,
    ];
    for request in taps.into_iter().chain([FIONBIO, FIONREAD, TIOCOUTQ]) {
        #[allow(
            clippy::cast_possible_truncation,
            reason = "the kernel reads 32 bits too"
        )]
        calls.push((SYS_ioctl, vec![(1, ALL_BITS, request as u32)]));
    }
    calls
}

/// Installs the filter on every thread, for good.
pub(super) fn install() -> Result<(), seccompiler::Error> {
    let mut allowed: BTreeMap<c_long, Vec<SeccompRule>> = ALWAYS
        .iter()
        .chain(OLDER)
        .map(|&call| (call, Vec::new()))
        .collect();
    for (call, tests) in conditional() {
        let conditions = tests.into_iter().map(|(position, mask, value)| {
            let operator = SeccompCmpOp::MaskedEq(mask.into());
            SeccompCondition::new(position, SeccompCmpArgLen::Dword, operator, value.into())
        });
        let rule = SeccompRule::new(conditions.collect::<Result<_, _>>()?)?;
        allowed.entry(call).or_default().push(rule);
    }
    // No filter can read clone3's flags. Told that it does not exist, the C library uses clone.
    let missing = SeccompAction::Errno(ENOSYS.cast_unsigned());
    let programs = [
        compile(
            [(SYS_clone3, Vec::new())].into(),
            missing,
            SeccompAction::Allow,
        )?,
        compile(allowed, SeccompAction::Allow, SeccompAction::Trap)?,
    ];
    programs
        .iter()
        .try_for_each(|program| seccompiler::apply_filter_all_threads(program))
}

fn compile(
    rules: BTreeMap<c_long, Vec<SeccompRule>>,
    on_match: SeccompAction,
    otherwise: SeccompAction,
) -> Result<BpfProgram, BackendError> {
    SeccompFilter::new(
        rules,
        otherwise,
        on_match,
        std::env::consts::ARCH.try_into()?,
    )?
    .try_into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;
    use std::sync::mpsc;
    use std::{env, fs, thread};

    use rustix::net::{AddressFamily, SocketType};

    use super::*;

    const ATTEMPT: &str = "USNET_TEST_ATTEMPT";

    /// Makes the attempt on a thread that is older than the filter.
    fn attempt(what: String) {
        let (start, started) = mpsc::channel();
        let older = thread::spawn(move || {
            started.recv().unwrap();
            match &*what {
                "write" => drop(fs::write("/dev/null", "")),
                "packet" => drop(rustix::net::socket(
                    AddressFamily::PACKET,
                    SocketType::RAW,
                    None,
                )),
                "program" => drop(Command::new("true").status()),
                _ => drop(
                    thread::spawn(|| fs::read("/proc/self/stat").unwrap())
                        .join()
                        .unwrap(),
                ),
            }
        });
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)
            .unwrap();
        crate::sandbox::sys::report_forbidden_calls();
        install().unwrap();
        start.send(()).unwrap();
        older.join().unwrap();
    }

    #[test]
    fn a_forbidden_call_on_any_thread_is_named_and_fatal() {
        if let Ok(what) = env::var(ATTEMPT) {
            return attempt(what);
        }
        let run = |what| {
            let mut child = Command::new(env::current_exe().unwrap());
            child
                .arg("a_forbidden_call_on_any_thread")
                .env(ATTEMPT, what)
                .output()
                .unwrap()
        };
        assert!(run("read").status.success());
        for what in ["write", "packet", "program"] {
            assert_eq!(run(what).status.signal(), Some(SIGSYS), "{what}");
        }
        let report = String::from_utf8(run("packet").stderr).unwrap();
        assert!(
            report.contains(&format!("system call {SYS_socket};")),
            "{report}"
        );
    }
}
