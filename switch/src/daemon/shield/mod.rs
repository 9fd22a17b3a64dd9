//! Keeps a shield running: adopts an earlier daemon's or starts one, watches it, and replaces it.
//!
//! The matcher drops the kernel's TCP whenever there is none, so nothing here can expose the kernel.
//! A shield's legs are clients like any other. So when it dies, their published tables have both
//! ends of each connection reset, and killing it is also the way to dismiss it.

mod legs;
mod start;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::RecvFlags;
use socket2::Socket;
use usnet_channel::control::transport;
use usnet_matcher::StackId;
use usnet_shield::process::tether::{MAX_THREADS, Order, Report, VERSION};

pub(super) use self::legs::may_ask;
pub(super) use self::start::configure;
use super::publication::Publication;
use super::{Daemon, Error, Source, resets};
use crate::config::Settings;
use crate::inspect::report;
use crate::launcher::{Child, Launcher, Restarts, ShieldSocket};

/// How often a shield is asked whether it is alive.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// After this many checks without a word it counts as hung. Checks are counted, and not seconds, so
/// that a pause of the whole machine is not held against it.
const MAX_SILENT_CHECKS: u32 = 5;

pub(super) struct Shield {
    socket: ShieldSocket,
    /// If not, an earlier daemon has left one, which is to be dismissed.
    is_wanted: bool,
    process: Option<Process>,
    /// The wire leg and the inner leg of each thread, until all have left.
    legs: Vec<[StackId; 2]>,
    /// The wire legs' tables, which outlast them until the next shield has begun.
    tables: Vec<Arc<Publication>>,
    restarts: Restarts,
    failures: u64,
}

struct Process {
    tether: Socket,
    pid: Option<u32>,
    is_adopted: bool,
    phase: Phase,
    next_check: Instant,
    silent_checks: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Greeting,
    Attaching,
    Running,
    /// It is being killed. Hanging up now would make its legs leave before it has died, without
    /// the resets.
    Ending,
}

impl Process {
    fn new(tether: Socket, is_adopted: bool) -> Self {
        Self {
            tether,
            pid: None,
            is_adopted,
            phase: Phase::Greeting,
            next_check: Instant::now() + CHECK_INTERVAL,
            silent_checks: 0,
        }
    }

    fn order(&self, order: Order, descriptors: &[OwnedFd]) -> io::Result<()> {
        let descriptors = Vec::from_iter(descriptors.iter().map(AsFd::as_fd));
        transport::send(&self.tether, &order, &descriptors)
    }

    /// Counts a check if one is due.
    fn is_due(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_check;
        if is_due {
            self.next_check = now + CHECK_INTERVAL;
            self.silent_checks += 1;
        }
        is_due
    }
}

impl Shield {
    pub(super) fn report(&self, settings: &Settings) -> Option<report::Shield> {
        let running = self
            .process
            .as_ref()
            .filter(|it| it.phase == Phase::Running);
        self.is_wanted.then(|| report::Shield {
            running: running.is_some(),
            pid: running.and_then(|it| it.pid),
            threads: running.map_or(0, |_| self.legs.len()),
            failures: self.failures,
            exemptions: Vec::from_iter(settings.shield_exemptions.iter().map(ToString::to_string)),
        })
    }

    /// Has the process killed. A `cause` counts as a failure.
    fn end(&mut self, launcher: &Launcher, cause: Option<&str>) {
        let Some(process) = self.process.as_mut().filter(|it| it.phase != Phase::Ending) else {
            return;
        };
        process.phase = Phase::Ending;
        process.silent_checks = 0;
        if let Some(cause) = cause.filter(|_| self.is_wanted) {
            log::error!("the shield {cause}; resetting its connections, and starting another");
            self.failures += 1;
        }
        // If the launcher has gone, that shows when the next shield is due.
        let _ = launcher.stop_shield();
    }
}

impl Daemon {
    /// Deals with one message from the shield, and tells whether more may wait.
    pub(super) fn heed_shield(&mut self) -> bool {
        let (Some(shield), Some(launcher)) = (&mut self.shield, &self.launcher) else {
            return false;
        };
        let process = shield.process.as_mut();
        let Some(process) = process.filter(|it| it.phase != Phase::Ending) else {
            return false;
        };
        let mut buffer = [0; 256];
        let report = match transport::receive(&process.tether, &mut buffer, RecvFlags::DONTWAIT) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Ok(packet) if !packet.bytes.is_empty() => serde_json::from_slice(packet.bytes).ok(),
            _ => {
                shield.end(launcher, Some("has died"));
                return false;
            }
        };
        process.silent_checks = 0;
        let outcome = match (process.phase, report) {
            (
                Phase::Greeting,
                Some(Report::Hello {
                    version: VERSION,
                    threads: threads @ 1..=MAX_THREADS,
                    pid,
                }),
            ) => {
                process.pid = Some(pid);
                process.phase = Phase::Attaching;
                self.attach_shield(threads, pid)
            }
            (Phase::Attaching, Some(Report::Attached)) => {
                process.phase = Phase::Running;
                self.begin_shield()
            }
            (Phase::Running, Some(Report::Alive)) => Ok(()),
            _ => Err(io::Error::other("it is of another version")),
        };
        if let Err(error) = outcome {
            self.end_shield(Some(&format!("cannot be used ({error})")));
        }
        true
    }

    /// Checks on the shield, clears up after one that has ended, and starts the next when it is due.
    pub(super) fn tend_shield(&mut self, now: Instant) -> Result<(), Error> {
        let (Some(shield), Some(launcher)) = (&mut self.shield, &self.launcher) else {
            return Ok(());
        };
        let legs = shield.legs.as_flattened();
        let present = legs.iter().filter(|&&leg| self.services.get(leg).is_some());
        let present = Vec::from_iter(present.copied());
        if let Some(process) = &mut shield.process {
            let is_due = process.is_due(now);
            let is_silent = process.silent_checks > MAX_SILENT_CHECKS;
            match process.phase {
                Phase::Ending if present.is_empty() => {
                    shield.process = None;
                    shield.legs.clear();
                    shield.socket.remove();
                    self.services.fabric.edit(|registry| registry.set_legs(&[]));
                }
                Phase::Ending if is_silent => {
                    present.iter().for_each(|&it| self.services.remove(it))
                }
                Phase::Ending => {}
                _ if is_silent => shield.end(launcher, Some("does not answer")),
                _ if present.len() < legs.len() => {
                    shield.end(launcher, Some("has left the switch"))
                }
                // A failure to send shows as silence.
                Phase::Running if is_due => drop(process.order(Order::Check, &[])),
                _ => {}
            }
        }
        if shield.process.is_none() && shield.is_wanted && shield.restarts.allows(now) {
            shield.restarts.record(now);
            self.launch_shield()?;
        }
        Ok(())
    }

    fn launch_shield(&mut self) -> Result<(), Error> {
        let (Some(shield), Some(launcher)) = (&mut self.shield, &self.launcher) else {
            return Ok(());
        };
        let (listener, tether) = match shield.socket.listen() {
            Ok(sockets) => sockets,
            Err(cause) => {
                let path = shield.socket.path();
                log::error!("no shield can start: {}", Error::Socket { path, cause });
                return Ok(());
            }
        };
        let threads = self.settings.workers;
        let launched = launcher.launch(Child::Shield { threads }, &[listener.as_fd()]);
        launched.map_err(Error::Launcher)?;
        shield.process = Some(Process::new(tether, false));
        Ok(self.watch_shield()?)
    }

    /// Begins to listen to the shield, if there is one.
    pub(super) fn watch_shield(&self) -> io::Result<()> {
        let process = self.shield.as_ref().and_then(|it| it.process.as_ref());
        process.map_or(Ok(()), |it| self.watch(Source::Shield, &it.tether))
    }

    fn end_shield(&mut self, cause: Option<&str>) {
        if let (Some(shield), Some(launcher)) = (&mut self.shield, &self.launcher) {
            shield.end(launcher, cause);
        }
    }

    /// Kills the shield on the way out, and stays until its connections have been reset.
    pub(super) fn dismiss_shield(&mut self) {
        self.end_shield(None);
        let Some(shield) = self.shield.take() else {
            return;
        };
        shield.socket.remove();
        let legs = shield.legs.as_flattened();
        let deadline = Instant::now() + resets::PATIENCE;
        while legs.iter().any(|&leg| self.services.get(leg).is_some()) && Instant::now() < deadline
        {
            std::thread::sleep(resets::INTERVAL);
            self.services.remove_dead();
            self.services.advance_departures(Instant::now());
        }
    }
}
