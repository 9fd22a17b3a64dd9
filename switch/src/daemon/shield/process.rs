//! The daemon's view of one shield: how far it has come, and whether it still answers.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use socket2::Socket;
use usnet_channel::control::transport;
use usnet_shield::process::tether::Order;

use crate::launcher::Found;

/// How often a shield is asked whether it is alive.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// After this many checks without a word it counts as hung. Checks are counted, and not seconds, so
/// that a pause of the whole machine is not held against it.
const MAX_SILENT_CHECKS: u32 = 5;

pub(super) struct Process {
    pub(super) tether: Socket,
    pub(super) pid: Option<u32>,
    pub(super) is_adopted: bool,
    /// Whether it runs another binary than the daemon, as after an upgrade.
    pub(super) is_outdated: bool,
    pub(super) phase: Phase,
    next_check: Instant,
    silent_checks: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Greeting,
    Attaching,
    Running,
    /// It is not wanted, and is killed when all links are up, or else at this time.
    Dismissed(Instant),
    /// It is being killed. Hanging up now would make its legs leave before it has died, without
    /// the resets.
    Ending,
}

impl Process {
    pub(super) fn started(tether: Socket) -> Self {
        Self {
            tether,
            pid: None,
            is_adopted: false,
            is_outdated: false,
            phase: Phase::Greeting,
            next_check: Instant::now() + CHECK_INTERVAL,
            silent_checks: 0,
        }
    }

    /// It has read what peers sent, so the process that operators may kill is not its to name.
    pub(super) fn adopted(found: Found) -> Self {
        Self {
            pid: Some(found.pid.as_raw_pid().cast_unsigned()),
            is_adopted: true,
            ..Self::started(found.tether)
        }
    }

    pub(super) fn order(&self, order: Order, descriptors: &[OwnedFd]) -> io::Result<()> {
        let descriptors = Vec::from_iter(descriptors.iter().map(AsFd::as_fd));
        transport::send(&self.tether, &order, &descriptors)
    }

    /// Counts a check if one is due, and sends it if the shield is ready for that.
    pub(super) fn check(&mut self, now: Instant) {
        if now < self.next_check {
            return;
        }
        self.next_check = now + CHECK_INTERVAL;
        self.silent_checks += 1;
        if matches!(self.phase, Phase::Running | Phase::Dismissed(_)) {
            // A failure to send shows as silence.
            let _ = self.order(Order::Check, &[]);
        }
    }

    pub(super) fn is_silent(&self) -> bool {
        self.silent_checks > MAX_SILENT_CHECKS
    }

    pub(super) fn forgive_silence(&mut self) {
        self.silent_checks = 0;
    }
}
