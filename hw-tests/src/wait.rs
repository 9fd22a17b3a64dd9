//! Waiting for a condition rather than for a length of time.

use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before a test gives up. Generous, because test machines are busy.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Waits until `condition` holds. `what` completes the sentence "gave up waiting for".
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_some(what, || condition().then_some(()));
}

/// Waits until `attempt` gives a value. `what` completes the sentence "gave up waiting for".
#[track_caller]
pub fn eventually_some<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        if let Some(value) = attempt() {
            return value;
        }
        assert!(waited < PATIENCE, "gave up waiting for {what}");
        thread::sleep((waited / 4).clamp(Duration::from_micros(200), Duration::from_millis(50)));
    }
}
