//! How much unread data the receive window allows.

use crate::time::Micros;

/// What a reader gets before it has shown that it keeps up.
const INITIAL_SIZE: u32 = 128 << 10;
/// Twice the rate of a 10G link. A window beyond that only pushes waiting data out of the cache.
const AMPLE_BYTES_PER_MICRO: u64 = 2500;

/// RCV.BUFF of RFC 9293, 3.8.6.2.2. It is a number only: memory is taken as data arrives.
pub(super) struct BufferSize {
    pub(super) current: u32,
    /// The bounds of tuning while there is memory enough.
    min: u32,
    max: u32,
    tuned_at: Micros,
    read_since_tuning: u32,
}

impl BufferSize {
    /// A size that is `fixed`, or else tuned up to `max`.
    pub(super) fn new(fixed: Option<u32>, max: u32) -> Self {
        let min = fixed.unwrap_or(INITIAL_SIZE.min(max));
        Self {
            current: min,
            min,
            max: fixed.unwrap_or(max),
            tuned_at: 0,
            read_since_tuning: 0,
        }
    }

    pub(super) fn on_read(&mut self, len: u32) {
        self.read_since_tuning = self.read_since_tuning.saturating_add(len);
    }

    /// Grows to three times what the reader takes in a `period`, which is not 0.
    pub(super) fn tune(&mut self, now: Micros, period: Micros) {
        let elapsed = now - self.tuned_at;
        if elapsed >= period {
            let wanted = 3 * u64::from(self.read_since_tuning) * period / elapsed;
            let wanted = wanted.min(AMPLE_BYTES_PER_MICRO * period);
            let wanted = u32::try_from(wanted).unwrap_or(u32::MAX);
            self.set(now, wanted.clamp(self.current.max(self.min), self.max));
        }
    }

    /// Returns to the first size, or to `allowance` if that is less.
    pub(super) fn restrict(&mut self, now: Micros, allowance: u32) {
        self.set(now, self.min.min(allowance));
    }

    fn set(&mut self, now: Micros, size: u32) {
        self.current = size;
        self.tuned_at = now;
        self.read_since_tuning = 0;
    }
}
