//! Instants and spans as plain microseconds, as the timer wheel counts them.

use std::time::Duration;

pub(crate) type Micros = u64;

pub(crate) const MILLISECOND: Micros = 1_000;
pub(crate) const SECOND: Micros = 1_000_000;
/// The deadline of a timer that is not running.
pub(crate) const NEVER: Micros = Micros::MAX;

/// Saturates at over a century, so that sums of the result cannot overflow.
pub(crate) fn micros(duration: Duration) -> Micros {
    duration.as_secs().min(u32::MAX.into()) * SECOND + Micros::from(duration.subsec_micros())
}
