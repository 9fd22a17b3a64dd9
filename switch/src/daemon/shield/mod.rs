//! Keeps a shield running: adopts an earlier daemon's or starts one, watches it, and replaces it.
//!
//! The matcher drops the kernel's TCP whenever there is none, so nothing here can expose the kernel.
//! A shield's legs are clients like any other. So when it dies, their published tables have both
//! ends of each connection reset, and killing it is also the way to dismiss it.

mod legs;
mod process;
mod start;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::RecvFlags;
use usnet_channel::control::transport;
use usnet_matcher::StackId;
use usnet_shield::process::tether::{Binary, MAX_THREADS, Report, VERSION};

pub(super) use self::legs::may_ask;
use self::process::{Phase, Process};
pub(super) use self::start::configure;
use super::publication::Publication;
use super::{Daemon, Error, Source, resets};
use crate::config::Settings;
use crate::inspect::report;
use crate::launcher::{Child, Launcher, Restarts, ShieldSocket};

/// How long a shield that is not wanted is kept while a link is down, which would lose the resets.
const LINK_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Shield {
    socket: ShieldSocket,
    /// If not, an earlier daemon has left one, which is to be dismissed.
    is_wanted: bool,
    /// The daemon's own.
    binary: Option<Binary>,
    process: Option<Process>,
    /// The wire leg and the inner leg of each thread, until all have left.
    legs: Vec<[StackId; 2]>,
    /// The wire legs' tables, which outlast them until the next shield has begun.
    tables: Vec<Arc<Publication>>,
    restarts: Restarts,
    failures: u64,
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
            outdated: self.process.as_ref().is_some_and(|it| it.is_outdated),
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
        process.forgive_silence();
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
        process.forgive_silence();
        let outcome = match (process.phase, report) {
            (
                Phase::Greeting,
                Some(Report::Hello {
                    version: VERSION,
                    threads: threads @ 1..=MAX_THREADS,
                    pid,
                    binary,
                }),
            ) => {
                let pid = *process.pid.get_or_insert(pid);
                process.is_outdated = binary != shield.binary;
                process.phase = Phase::Attaching;
                self.attach_shield(threads, pid)
            }
            (Phase::Attaching, Some(Report::Attached)) if shield.is_wanted => {
                process.phase = Phase::Running;
                self.begin_shield()
            }
            (Phase::Attaching, Some(Report::Attached)) => {
                log::warn!("the shield is turned off, which resets its connections");
                process.phase = Phase::Dismissed(Instant::now() + LINK_PATIENCE);
                self.services.fabric.edit(|it| it.set_legs(&shield.legs));
                Ok(())
            }
            (Phase::Running | Phase::Dismissed(_), Some(Report::Alive)) => Ok(()),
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
            process.check(now);
            let is_silent = process.is_silent();
            let are_links_up = || self.links.network().links.iter().all(|it| it.link_up);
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
                Phase::Dismissed(limit) if now >= limit || are_links_up() => {
                    shield.end(launcher, None)
                }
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
                log::error!(
                    "no shield can start: {}",
                    Error::ShieldSocket { path, cause }
                );
                return Ok(());
            }
        };
        let threads = self.settings.workers;
        let launched = launcher.launch(Child::Shield { threads }, &[listener.as_fd()]);
        launched.map_err(Error::Launcher)?;
        shield.process = Some(Process::started(tether));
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
