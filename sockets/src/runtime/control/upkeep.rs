//! The work with the daemon that no caller waits for, and when it is due.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::engine::{Claim, LeaseIssuer};
use crate::runtime::nanoseconds;
use crate::runtime::poller::Poller;

/// It may be used under any lock.
pub(in crate::runtime) struct Upkeep {
    due: AtomicU64,
    /// Claims whose last lease was dropped.
    returned: Mutex<Vec<Claim>>,
    /// Where the thread that does the work sleeps.
    sleeper: Arc<Poller>,
}

impl Upkeep {
    pub(in crate::runtime) fn new(sleeper: Arc<Poller>) -> Self {
        Self {
            due: AtomicU64::new(u64::MAX),
            returned: Mutex::default(),
            sleeper,
        }
    }

    pub(in crate::runtime) fn due(&self) -> Duration {
        Duration::from_nanos(self.due.load(Ordering::Acquire))
    }

    pub(in crate::runtime) fn schedule(&self, at: Duration) {
        if self.due.fetch_min(nanoseconds(at), Ordering::AcqRel) > nanoseconds(at) {
            self.sleeper.interrupt();
        }
    }

    /// Only for the thread that does the work, which needs no wake-up.
    pub(in crate::runtime) fn postpone(&self, until: Duration) {
        self.due.swap(nanoseconds(until), Ordering::AcqRel);
    }

    pub(super) fn cancel(&self) {
        self.due.swap(u64::MAX, Ordering::AcqRel);
    }

    pub(super) fn returned(&self) -> MutexGuard<'_, Vec<Claim>> {
        self.returned.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl LeaseIssuer for Upkeep {
    fn take_back(&self, claim: Claim) {
        self.returned().push(claim);
        self.schedule(Duration::ZERO);
    }
}
