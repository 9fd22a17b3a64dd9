//! Starts the daemon's children, which its sandbox forbids it to do itself.
//!
//! The launcher is this same program, started before the sandbox is entered. It runs as the daemon's
//! user without capabilities, can only start and stop a [`Child`], and ends with the daemon.

mod process;
mod restarts;
mod shield_socket;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use usnet_channel::control::transport;

pub(crate) use self::process::run_if_asked;
pub(crate) use self::restarts::Restarts;
pub(crate) use self::shield_socket::{Found, ShieldSocket};
use crate::config::Account;

/// The first argument of the launcher and its children. The second names them, for `ps`.
const FLAG: &str = "--as";
const LAUNCHER: &str = "launcher";

/// A part of the daemon that runs as a sandboxed process of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Child {
    /// Takes the listening socket at which daemons find it. It outlives the launcher.
    Shield { threads: usize },
    /// Takes the bound socket for scrapers, and two control connections.
    Metrics,
}

impl Child {
    fn name(self) -> &'static str {
        match self {
            Self::Shield { .. } => "shield",
            Self::Metrics => "metrics",
        }
    }
}

/// The launcher's first message.
#[derive(Serialize, Deserialize)]
struct Brief {
    /// The user and group to become.
    account: Option<(u32, u32)>,
    /// The process of a shield that an earlier daemon has left.
    earlier_shield: Option<i32>,
}

#[derive(Serialize, Deserialize)]
enum Order {
    Start(Child),
    StopShield,
}

/// The daemon's way to the launcher. No call waits.
pub(crate) struct Launcher(Socket);

impl Launcher {
    /// Starts the launcher, which must come before the sandbox.
    pub(crate) fn start(user: Option<Account>, earlier_shield: Option<i32>) -> io::Result<Self> {
        let brief = Brief {
            account: user.map(|user| (user.uid, user.gid)),
            earlier_shield,
        };
        let (socket, _) = spawn(LAUNCHER, &brief, &[])?;
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    /// Starts `child` with `descriptors`, after killing any earlier one of its kind. If it fails to
    /// start, they are closed, just as when it ends. An error means that the launcher has gone.
    pub(crate) fn launch(&self, child: Child, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        transport::send(&self.0, &Order::Start(child), descriptors)
    }

    /// Kills the shield, whether this launcher has started it or an earlier one.
    pub(crate) fn stop_shield(&self) -> io::Result<()> {
        transport::send(&self.0, &Order::StopShield, &[])
    }
}

/// Runs this program as `name`. Its standard input is a socket, on which `message` waits.
fn spawn(
    name: &str,
    message: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<(Socket, std::process::Child)> {
    let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
    transport::send(&ours, message, descriptors)?;
    let logging = std::env::vars_os().filter(|(it, _)| it == "RUST_LOG" || it == "RUST_BACKTRACE");
    // Unlike the path that it was started by, this stays the same program through an upgrade.
    let process = Command::new("/proc/self/exe")
        .arg0("usnetd")
        .args([FLAG, name])
        .current_dir("/")
        .env_clear()
        .envs(logging)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        // Ctrl-C is meant for the daemon alone.
        .process_group(0)
        .spawn()?;
    Ok((ours, process))
}
