//! The time that the model lives in.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// Real time, or time that passes only when someone sleeps. Clones tell the same time.
#[derive(Clone, Debug)]
pub struct Clock(Source);

#[derive(Clone, Debug)]
enum Source {
    Real(Instant),
    Manual(Arc<AtomicU64>),
}

impl Clock {
    /// The machine's monotonic clock.
    pub fn real() -> Self {
        Self(Source::Real(Instant::now()))
    }

    /// A clock that stands still except in [`sleep`](Self::sleep).
    pub fn manual() -> Self {
        Self(Source::Manual(Arc::default()))
    }

    /// The time since the clock was made.
    pub fn now(&self) -> Duration {
        match &self.0 {
            Source::Real(start) => start.elapsed(),
            Source::Manual(nanos) => Duration::from_nanos(nanos.load(Ordering::Relaxed)),
        }
    }

    /// Lets `duration` pass: a real clock blocks the thread, a manual one jumps ahead.
    pub fn sleep(&self, duration: Duration) {
        match &self.0 {
            Source::Real(_) => std::thread::sleep(duration),
            Source::Manual(nanos) => {
                let step = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
                nanos.fetch_add(step, Ordering::Relaxed);
            }
        }
    }
}
