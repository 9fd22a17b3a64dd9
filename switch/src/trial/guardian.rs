//! The process that takes the cards, starts the daemon, and undoes both unless it is told not to.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use socket2::Type;

use super::{CONFIRMATION, Error, GUARDIAN_FLAG, INTERVAL, Trial, answers, trial_socket};
use crate::config::Nic;
use crate::setup::{self, Consent};

/// The least time that the daemon gets to start. The trial's own time counts from then.
const START_TIME: Duration = Duration::from_secs(60);
/// How long it may take to stop, before it is killed.
const STOP_TIME: Duration = Duration::from_secs(5);
/// How long a caller may take to say its word.
const WORD_TIME: Duration = Duration::from_millis(500);

/// The socket at which `confirm` finds the guardian.
struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

/// Runs `trial` to its end. It succeeds only if the takeover is confirmed.
pub(crate) fn guard(trial: &Trial) -> Result<(), Error> {
    rustix::process::setsid().map_err(io::Error::from)?;
    // Whoever kills every "usnetd" by name must leave this process to undo the takeover.
    rustix::thread::set_name(c"usnet-guardian").map_err(io::Error::from)?;
    let cancelled = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&cancelled))?;
    }
    signal_hook::flag::register(SIGHUP, Arc::default())?;
    let listener = Listener::bind(trial_socket(&trial.settings.socket))?;

    let mut taken = Vec::new();
    let cause = match take(trial, &mut taken) {
        Err(error) if taken.is_empty() => return Err(error),
        Err(error) => error.to_string(),
        Ok(mut daemon) => {
            let Err(cause) = watch(trial, &mut daemon, &listener, &cancelled) else {
                return Ok(());
            };
            log::warn!("{cause}; undoing the takeover");
            stop(&mut daemon);
            cause
        }
    };
    Err(trial.undo(taken, cause))
}

/// Binds the cards, noting each in `taken`, and starts the daemon.
fn take<'a>(trial: &'a Trial, taken: &mut Vec<&'a Nic>) -> Result<Child, Error> {
    for nic in trial.nics() {
        if let Nic::Pci(address) = nic {
            let state_dir = &trial.settings.state_dir;
            setup::take(*address, Consent::Outage, state_dir, &mut io::stdout())?;
            taken.push(nic);
        }
    }
    let daemon = trial.command()?.args(run_arguments(&trial.args)).spawn()?;
    *taken = trial.nics().collect();
    Ok(daemon)
}

/// Waits for the confirmation, or returns why there will be none.
fn watch(
    trial: &Trial,
    daemon: &mut Child,
    listener: &Listener,
    cancelled: &AtomicBool,
) -> Result<(), String> {
    let start_time = START_TIME.max(trial.period.0);
    let (mut deadline, mut is_ready) = (Instant::now() + start_time, false);
    loop {
        if let Some(status) = daemon.try_wait().map_err(|error| error.to_string())? {
            return Err(format!("the daemon ended ({status})"));
        } else if cancelled.load(Ordering::Relaxed) {
            return Err("the trial was cancelled".into());
        } else if deadline <= Instant::now() {
            return Err(match is_ready {
                true => format!("no `usnetd confirm` came within {}", trial.period),
                false => format!("the daemon did not start within {start_time:?}"),
            });
        }
        if !is_ready && answers(&trial.settings.socket, Type::SEQPACKET) {
            is_ready = true;
            deadline = Instant::now() + trial.period.0;
            log::info!(
                "on trial for {}: log in again, and run `usnetd confirm` in that new login to keep \
                 this; Ctrl-C undoes it now",
                trial.period
            );
        }
        if is_ready && let Some((mut caller, uid)) = listener.confirmation() {
            log::info!("user {uid} has confirmed the takeover");
            let log = trial.settings.socket.with_added_extension("log");
            let _ = writeln!(
                caller,
                "Confirmed. usnetd stays as process {}, and logs to {}. Nothing restarts it, so \
                 move its flags to the systemd unit.",
                daemon.id(),
                log.display()
            );
            return Ok(());
        }
        thread::sleep(INTERVAL);
    }
}

fn stop(daemon: &mut Child) {
    let deadline = Instant::now() + STOP_TIME;
    if let Ok(None) = daemon.try_wait() {
        let _ = kill_process(Pid::from_child(daemon), Signal::TERM);
    }
    while matches!(daemon.try_wait(), Ok(None)) && Instant::now() < deadline {
        thread::sleep(INTERVAL);
    }
    let _ = daemon.kill().and_then(|()| daemon.wait());
}

/// The arguments of `usnetd run`, from the guardian's whole command line.
fn run_arguments(args: &[OsString]) -> Vec<OsString> {
    let (mut given, mut kept) = (args.iter().skip(2), vec!["run".into()]);
    while let Some(argument) = given.next() {
        if argument == "--for" {
            given.next();
        } else if argument != GUARDIAN_FLAG && !argument.as_encoded_bytes().starts_with(b"--for=") {
            kept.push(argument.clone());
        }
    }
    kept
}

impl Listener {
    fn bind(path: PathBuf) -> Result<Self, Error> {
        if answers(&path, Type::STREAM) {
            return Err(Error::AlreadyTrying);
        }
        let _ = fs::remove_file(&path);
        let socket = UnixListener::bind(&path).map_err(Error::file(&path))?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, path })
    }

    /// A caller that has confirmed, with its user: root, or whoever started the trial.
    fn confirmation(&self) -> Option<(UnixStream, u32)> {
        let (mut caller, _) = self.socket.accept().ok()?;
        let uid = rustix::net::sockopt::socket_peercred(&caller).ok()?.uid;
        if !uid.is_root() && uid != rustix::process::geteuid() {
            return None;
        }
        let mut word = [0; CONFIRMATION.len()];
        caller.set_read_timeout(Some(WORD_TIME)).ok()?;
        caller.read_exact(&mut word).ok()?;
        (word == *CONFIRMATION).then_some((caller, uid.as_raw()))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daemon_gets_every_flag_but_the_trials_own() {
        let words = |line: &str| Vec::from_iter(line.split(' ').map(OsString::from));
        for line in [
            "usnetd try --for 1m --nic tap:a --mtu=900 --guardian",
            "usnetd try --nic tap:a --for=1m --mtu=900 --guardian",
        ] {
            let expected = words("run --nic tap:a --mtu=900");
            assert_eq!(run_arguments(&words(line)), expected);
        }
    }
}
