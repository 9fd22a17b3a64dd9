//! `usnetd try` and `usnetd confirm`: a takeover that is undone unless somebody confirms it.
//!
//! ```text
//!  terminal ── try ┄┄ guardian ── usnetd run
//!               ▲        │  ▲
//!               └── log ─┘  └── socket ── confirm
//! ```
//!
//! The guardian does all the work, in a session of its own and writing only to a file. So neither
//! the terminal's death nor a terminal that has stopped reading can hold it up. `try` shows that file.

mod guardian;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use signal_hook::consts::SIGINT;
use socket2::{Domain, SockAddr, Socket, Type};
use usnet_matcher::PrefixSet;

pub(crate) use self::guardian::guard;
use crate::config::{Nic, Period, Settings};
use crate::{lockout, setup};

/// The flag with which `try` starts the guardian, after its own arguments.
pub(crate) const GUARDIAN_FLAG: &str = "--guardian";
/// What `confirm` sends, so that a mere connection confirms nothing.
const CONFIRMATION: &[u8; 8] = b"confirm\n";
/// How often a process is looked at while it is waited for.
const INTERVAL: Duration = Duration::from_millis(50);
/// How often giving a card back is tried, a second apart.
const UNDO_ATTEMPTS: usize = 5;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("a running usnetd answers at {}; stop it, or choose another --socket", .0.display())]
    AlreadyRunning(PathBuf),
    #[error(
        "another trial is under way; `usnetd confirm` keeps it, and it ends by itself otherwise"
    )]
    AlreadyTrying,
    #[error("no trial is under way at {}: it was confirmed or undone, or has another --socket", .0.display())]
    NoTrial(PathBuf),
    #[error("cannot use {}: {cause}; run as root, or give another --socket", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("the trial was not confirmed: it has just been undone, or another user started it")]
    NotConfirmed,
    #[error("{0}, so the takeover was undone")]
    Undone(String),
    #[error("{cause}, and the takeover could not be undone; try `usnetd unbind {nic}`")]
    Stranded { cause: String, nic: Nic },
    #[error("the trial has ended without a takeover; its log is {}", .0.display())]
    Ended(PathBuf),
    #[error(transparent)]
    Setup(#[from] setup::Error),
    #[error(transparent)]
    Network(#[from] usnet_tapdev::Error),
    #[error("the trial lacks a process, a signal or its output: {0}")]
    Io(#[from] io::Error),
}

/// What `usnetd try` was told.
pub(crate) struct Trial {
    pub(crate) settings: Settings,
    pub(crate) period: Period,
    /// The whole command line, from the program's name on.
    pub(crate) args: Vec<OsString>,
}

impl Trial {
    /// Starts the guardian, and shows its log until it has kept or undone the takeover.
    pub(crate) fn run(&self, out: &mut impl Write) -> Result<(), Error> {
        let socket = &self.settings.socket;
        if answers(socket, Type::SEQPACKET) {
            return Err(Error::AlreadyRunning(socket.clone()));
        } else if answers(&trial_socket(socket), Type::STREAM) {
            return Err(Error::AlreadyTrying);
        }
        let taken = setup::affected_interfaces(&self.settings)?;
        // The daemon warns of the bans, once it has read them.
        lockout::warn(&self.settings, &PrefixSet::default(), &taken)?;

        let interrupted = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(SIGINT, Arc::clone(&interrupted))?;
        let path = socket.with_added_extension("log");
        let (writer, mut log) = create_log(&path).map_err(Error::file(&path))?;
        if self.settings.shield {
            // Said now, since the terminal may show nothing later.
            log::warn!(
                "the shield resets the kernel's open connections on this card, SSH logins among \
                 them; if this one ends or freezes, the trial goes on: log in again, and run \
                 `usnetd confirm` within {}",
                self.period
            );
        }
        let mut guardian = self.command()?;
        guardian.args(&self.args[1..]).arg(GUARDIAN_FLAG);
        let mut guardian = (guardian.stdout(writer.try_clone()?).stderr(writer)).spawn()?;
        let pid = Pid::from_child(&guardian);
        let status = loop {
            let status = guardian.try_wait()?;
            if status.is_none() && interrupted.swap(false, Ordering::Relaxed) {
                kill_process(pid, Signal::TERM).map_err(io::Error::from)?;
            }
            io::copy(&mut log, out).and_then(|_| out.flush())?;
            match status {
                Some(status) => break status,
                None => thread::sleep(INTERVAL),
            }
        };
        match status.code() {
            Some(0) => Ok(()),
            Some(1) => Err(Error::Ended(path)),
            // It was killed, or has panicked.
            _ => {
                // The daemon is in the guardian's process group, if it has been started.
                let _ = kill_process_group(pid, Signal::KILL);
                Err(self.undo(self.nics(), format!("the guardian ended ({status})")))
            }
        }
    }

    fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.settings.links.iter().flat_map(|link| link.nics())
    }

    /// This program, without arguments yet.
    fn command(&self) -> io::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg0(&self.args[0]).stdin(Stdio::null());
        Ok(command)
    }

    /// Gives `nics` back, and returns the error that tells how that went.
    fn undo<'a>(&self, nics: impl IntoIterator<Item = &'a Nic>, cause: String) -> Error {
        let unbind = |nic: &Nic| -> io::Result<ExitStatus> {
            let mut unbind = self.command()?;
            unbind.args(["unbind", &nic.to_string(), "--state-dir"]);
            unbind.arg(&self.settings.state_dir).status()
        };
        let mut left = Vec::from_iter(nics);
        for attempt in 0..UNDO_ATTEMPTS {
            if attempt > 0 && !left.is_empty() {
                thread::sleep(Duration::from_secs(1));
            }
            left.retain(|nic| !unbind(nic).is_ok_and(|status| status.success()));
        }
        match left.first() {
            None => Error::Undone(cause),
            Some(&nic) => Error::Stranded {
                cause,
                nic: nic.clone(),
            },
        }
    }
}

/// Keeps the takeover of the daemon whose control socket this is.
pub(crate) fn confirm(socket: &Path, out: &mut impl Write) -> Result<(), Error> {
    let path = trial_socket(socket);
    let mut guardian = UnixStream::connect(&path).map_err(|cause| match cause.kind() {
        io::ErrorKind::PermissionDenied => Error::File { path, cause },
        _ => Error::NoTrial(socket.into()),
    })?;
    // The guardian answers once the daemon is ready, or hangs up as it undoes the takeover.
    let mut answer = String::new();
    let asked = guardian.write_all(CONFIRMATION);
    match asked.and_then(|()| guardian.read_to_string(&mut answer)) {
        Ok(1..) => Ok(out.write_all(answer.as_bytes())?),
        _ => Err(Error::NotConfirmed),
    }
}

impl Error {
    fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.into();
        |cause| Self::File { path, cause }
    }
}

fn trial_socket(control_socket: &Path) -> PathBuf {
    control_socket.with_added_extension("trial")
}

fn answers(socket: &Path, kind: Type) -> bool {
    let connect =
        || Socket::new(Domain::UNIX, kind.nonblocking(), None)?.connect(&SockAddr::unix(socket)?);
    connect().is_ok()
}

/// A new file, opened for appending and for reading.
fn create_log(path: &Path) -> io::Result<(File, File)> {
    fs::create_dir_all(path.parent().unwrap_or(Path::new("/")))?;
    // What is there may be a link that another user has put in the way.
    let _ = fs::remove_file(path);
    let mut options = File::options();
    let writer = options
        .append(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    Ok((writer, File::open(path)?))
}
