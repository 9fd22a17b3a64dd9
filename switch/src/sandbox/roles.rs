//! The kinds of thread, and the system calls and capabilities that each needs.
//!
//! None can start a program or a process, make memory executable, open a file for writing, open a
//! raw or packet socket, change its identity or namespaces, or signal another process.

use std::ffi::{c_int, c_long};

use libc::*;
use rustix::thread::CapabilitySet;

use super::filter::{Calls, Test};
use crate::launcher::Child;

/// What a thread is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Talks to clients, and keeps the kernel's interface in order.
    Control,
    /// Hears the kernel's notices of routes, and publishes them.
    RouteFollower,
    /// Forwards frames.
    Worker,
    /// Watches the card's link and resets the card, or plays the software card's cable.
    Card,
    /// Writes one report or capture to its reader.
    Report,
    /// Keeps the list of bans, and saves it.
    Bans,
    /// Attaches endpoints, and answers on the legacy socket.
    Bridge,
    /// Copies a legacy client's frames.
    LegacyStack,
    /// Copies an endpoint's frames.
    Endpoint,
    /// Closes descriptors that may be slow to close, and seals files that may be slow to seal.
    Closer,
}

impl Role {
    /// In the order of their declaration.
    pub(super) const ALL: [Self; 10] = [
        Self::Control,
        Self::RouteFollower,
        Self::Worker,
        Self::Card,
        Self::Report,
        Self::Bans,
        Self::Bridge,
        Self::LegacyStack,
        Self::Endpoint,
        Self::Closer,
    ];

    pub(super) fn capabilities(self) -> CapabilitySet {
        match self {
            // To repair the interface, bind granted ports, and pin services' pages for the card.
            Self::Control => {
                CapabilitySet::NET_ADMIN | CapabilitySet::NET_BIND_SERVICE | CapabilitySet::IPC_LOCK
            }
            Self::RouteFollower => CapabilitySet::empty(),
            // To send to a stack at a path of its own, which is often in a private folder.
            Self::Bridge | Self::Endpoint => CapabilitySet::DAC_OVERRIDE,
            Self::Worker
            | Self::Card
            | Self::Report
            | Self::Bans
            | Self::LegacyStack
            | Self::Closer => CapabilitySet::empty(),
        }
    }

    /// A thread inherits the limits of the one that starts it, so those list its calls too.
    #[rustfmt::skip]
    pub(super) fn calls(self) -> Calls {
        let groups: &[fn(&mut Calls)] = match self {
            Self::Control => &[
                wait, forward, drive_card, talk, start_threads, make_channels, read_files,
                ask_kernel, manage_host, interrupt_closing,
            ],
            Self::RouteFollower => &[wait, talk],
            Self::Worker => &[wait, forward],
            Self::Card => &[wait, drive_card],
            // It looks up the names of users.
            Self::Report => &[wait, talk, read_files, read_tables, interrupt_closing],
            Self::Bans => &[wait, save_bans],
            Self::Bridge => &[
                wait, talk, start_threads, make_channels, ask_kernel, watch_clients,
                interrupt_closing,
            ],
            Self::LegacyStack | Self::Endpoint => &[wait, talk, interrupt_closing],
            Self::Closer => &[wait, talk, interrupt_closing, seal_files, read_tables],
        };
        let mut calls = Calls::default();
        exist(&mut calls);
        for allow in groups {
            allow(&mut calls);
        }
        calls
    }
}

/// What all threads of a child may call. Like a [`Role`], it cannot reach beyond its descriptors.
pub(super) fn of_child(child: Child) -> Calls {
    let mut calls = Calls::default();
    exist(&mut calls);
    match child {
        // It makes no socket and opens no file: a daemon passes it all that it has.
        Child::Shield { .. } => {
            wait(&mut calls);
            talk(&mut calls);
            start_threads(&mut calls);
            calls.allow(&[SYS_accept4, SYS_dup3, SYS_fstat, SYS_fstatfs, SYS_pread64]);
            allow_fcntl(&mut calls, &[F_GET_SEALS, F_ADD_SEALS]);
        }
        Child::Metrics => {
            wait(&mut calls);
            talk(&mut calls);
            calls.allow(&[SYS_accept4, SYS_getsockname, SYS_getpeername]);
            allow_ioctl(&mut calls, &[FIONBIO]);
            // The socket library looks for a daemon that has hung up, and keeps a closed listener's port.
            calls.fail(&[SYS_socket, SYS_bind]);
        }
    }
    calls
}

const VFIO_IOCTLS: u32 = 0x3b00;
const VFIO_IOMMU_UNMAP_DMA: Ioctl = 0x3b72;

#[rustfmt::skip]
const FILE_CALLS: &[c_long] = &[
    SYS_newfstatat, SYS_statx, SYS_getdents64, SYS_readlinkat, SYS_getcwd, SYS_lseek, SYS_fstat,
    #[cfg(target_arch = "x86_64")] SYS_readlink,
    #[cfg(target_arch = "x86_64")] SYS_stat,
    #[cfg(target_arch = "x86_64")] SYS_lstat,
];

/// What any thread needs in order to allocate, lock, log, panic and end.
#[rustfmt::skip]
fn exist(calls: &mut Calls) {
    calls.allow(&[
        SYS_write, SYS_close, SYS_futex, SYS_sched_yield, SYS_clock_gettime, SYS_gettimeofday,
        SYS_getrandom, SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_sched_getaffinity,
        SYS_getpid, SYS_gettid, SYS_sigaltstack, SYS_rt_sigaction, SYS_rt_sigprocmask,
        SYS_rt_sigreturn, SYS_restart_syscall, SYS_exit, SYS_exit_group,
    ]);
    calls.allow_if(SYS_mmap, &[Test::lacks(2, PROT_EXEC)]);
    calls.allow_if(SYS_mprotect, &[Test::lacks(2, PROT_EXEC)]);
    calls.allow_if(SYS_tgkill, &[Test::is(0, std::process::id().cast_signed())]);
    calls.allow_if(SYS_prctl, &[Test::is(0, PR_SET_VMA)]);
    allow_fcntl(calls, &[F_GETFD]);
    // The allocator and the printing of a backtrace look for files, and can do without.
    calls.fail(FILE_CALLS);
    calls.fail(&[SYS_openat, #[cfg(target_arch = "x86_64")] SYS_open]);
}

/// Sleeping, and reading and writing the descriptors that are open already.
#[rustfmt::skip]
fn wait(calls: &mut Calls) {
    calls.allow(&[
        SYS_read, SYS_readv, SYS_writev, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2,
        SYS_ppoll, SYS_nanosleep, SYS_clock_nanosleep,
        #[cfg(target_arch = "x86_64")] SYS_epoll_wait,
        #[cfg(target_arch = "x86_64")] SYS_poll,
    ]);
}

fn forward(calls: &mut Calls) {
    calls.allow_if(SYS_sched_setaffinity, &[Test::is(0, 0)]);
    // Pages are unmapped by whoever is the last to use them.
    allow_ioctl(calls, &[VFIO_IOMMU_UNMAP_DMA]);
}

fn drive_card(calls: &mut Calls) {
    // PCI configuration space is a part of the device's file.
    calls.allow(&[SYS_pread64, SYS_pwrite64]);
    calls.allow_if(SYS_ioctl, &[Test::masked(1, !0xff, VFIO_IOCTLS)]);
    // The software card takes its interrupts' descriptors anew after a reset.
    allow_fcntl(calls, &[F_DUPFD_CLOEXEC]);
}

/// Using sockets that are open already.
#[rustfmt::skip]
fn talk(calls: &mut Calls) {
    calls.allow(&[
        SYS_sendto, SYS_sendmsg, SYS_recvfrom, SYS_recvmsg, SYS_shutdown, SYS_getsockopt,
        SYS_setsockopt,
    ]);
}

/// Starting a thread, and that thread's confining itself.
fn start_threads(calls: &mut Calls) {
    calls.allow(&[SYS_set_robust_list, SYS_rseq, SYS_capget, SYS_capset]);
    calls.allow_if(SYS_clone, &[Test::has(0, CLONE_THREAD)]);
    // No filter can read clone3's flags. Told that it does not exist, the C library uses clone.
    calls.fail(&[SYS_clone3]);
    let add_filter = SECCOMP_SET_MODE_FILTER.cast_signed();
    calls.allow_if(SYS_seccomp, &[Test::is(0, add_filter), Test::is(1, 0)]);
    for option in [PR_SET_NAME, PR_SET_NO_NEW_PRIVS] {
        calls.allow_if(SYS_prctl, &[Test::is(0, option)]);
    }
}

/// Making and opening either end of a connection and of a channel.
#[rustfmt::skip]
fn make_channels(calls: &mut Calls) {
    calls.allow(&[
        SYS_socketpair, SYS_eventfd2, SYS_epoll_create1, SYS_fstat, SYS_fstatfs, SYS_pread64,
    ]);
    allow_fcntl(calls, &[F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC, F_GET_SEALS, F_ADD_SEALS]);
    allow_ioctl(calls, &[FIONBIO, FIONREAD]);
}

fn read_files(calls: &mut Calls) {
    const WRITING: c_int = O_ACCMODE | O_CREAT | O_TRUNC;
    calls.allow(FILE_CALLS);
    calls.allow_if(SYS_openat, &[Test::lacks(2, WRITING)]);
    #[cfg(target_arch = "x86_64")]
    calls.allow_if(SYS_open, &[Test::lacks(1, WRITING)]);
}

/// Listing the kernel's sockets.
fn ask_kernel(calls: &mut Calls) {
    calls.allow(&[SYS_bind, SYS_connect, SYS_getsockname]);
    let diagnostics = [Test::is(0, AF_NETLINK), Test::is(2, NETLINK_SOCK_DIAG)];
    calls.allow_if(SYS_socket, &diagnostics);
}

/// The timer that ends a socket's lingering.
fn interrupt_closing(calls: &mut Calls) {
    calls.allow(&[SYS_timer_create, SYS_timer_settime, SYS_timer_delete]);
}

/// Reading what services publish.
fn read_tables(calls: &mut Calls) {
    calls.allow(&[SYS_pread64]);
    allow_fcntl(calls, &[F_GET_SEALS]);
}

/// Its files are open already.
fn save_bans(calls: &mut Calls) {
    calls.allow(&[SYS_ftruncate, SYS_fdatasync]);
}

fn seal_files(calls: &mut Calls) {
    allow_fcntl(calls, &[F_ADD_SEALS]);
}

fn watch_clients(calls: &mut Calls) {
    calls.allow(&[SYS_pidfd_open]);
    allow_ioctl(calls, &[TIOCOUTQ]);
}

/// Accepting clients, reserving their ports, making their memory, and repairing the interface.
#[rustfmt::skip]
fn manage_host(calls: &mut Calls) {
    calls.allow(&[
        SYS_accept4, SYS_listen, SYS_getpeername, SYS_sendmmsg, SYS_recvmmsg, SYS_dup, SYS_pipe2,
        SYS_memfd_create, SYS_ftruncate, SYS_fallocate, SYS_getuid, SYS_geteuid, SYS_getgid,
        SYS_getegid, SYS_getrusage, SYS_unlinkat,
        #[cfg(target_arch = "x86_64")] SYS_unlink,
    ]);
    // A service that has died no longer locks its table of connections.
    allow_fcntl(calls, &[F_GETLK]);
    calls.allow_if(SYS_prlimit64, &[Test::is(0, 0)]);
    calls.allow_if(SYS_prctl, &[Test::is(0, PR_SET_TIMERSLACK)]);
    calls.allow_if(SYS_socket, &[Test::is(0, AF_UNIX)]);
    for protocol in [NETLINK_ROUTE, NETLINK_NETFILTER, NETLINK_XFRM] {
        calls.allow_if(SYS_socket, &[Test::is(0, AF_NETLINK), Test::is(2, protocol)]);
    }
    for family in [AF_INET, AF_INET6] {
        for kind in [SOCK_STREAM, SOCK_DGRAM] {
            let kind = Test::masked(1, 0xf, kind.cast_unsigned());
            calls.allow_if(SYS_socket, &[Test::is(0, family), kind]);
        }
    }
    allow_ioctl(calls, &[
        TUNSETCARRIER, TUNSETIFF, TUNSETOFFLOAD, TUNSETOWNER, TUNSETPERSIST, TUNSETVNETHDRSZ,
    ]);
}

/// Never all commands: `F_SETOWN` would let a thread signal another process.
fn allow_fcntl(calls: &mut Calls, commands: &[c_int]) {
    for &command in commands {
        calls.allow_if(SYS_fcntl, &[Test::is(1, command)]);
    }
}

#[allow(
    clippy::cast_possible_truncation,
    reason = "the kernel reads 32 bits too"
)]
fn allow_ioctl(calls: &mut Calls, requests: &[Ioctl]) {
    for &request in requests {
        calls.allow_if(SYS_ioctl, &[Test::is(1, request as c_int)]);
    }
}
