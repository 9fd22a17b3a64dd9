//! Telling systemd that the daemon is ready, alive or stopping.

use std::time::{Duration, Instant};

use sd_notify::NotifyState;

/// The service manager that started the daemon. With none, every call does nothing.
pub(crate) struct Supervisor {
    /// A third of the watchdog's limit, so that one late sign of life does no harm.
    interval: Option<Duration>,
    last: Instant,
}

impl Supervisor {
    pub(crate) fn from_env() -> Self {
        Self {
            interval: sd_notify::watchdog_enabled().map(|limit| limit / 3),
            last: Instant::now(),
        }
    }

    pub(crate) fn ready(&self) {
        send(NotifyState::Ready);
    }

    pub(crate) fn stopping(&self) {
        send(NotifyState::Stopping);
    }

    /// Gives a sign of life if one is due. Call it about once a second.
    pub(crate) fn tick(&mut self, now: Instant) {
        if self
            .interval
            .is_some_and(|interval| self.last + interval <= now)
        {
            self.last = now;
            send(NotifyState::Watchdog);
        }
    }
}

fn send(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        log::warn!("cannot reach the service manager: {error}");
    }
}
