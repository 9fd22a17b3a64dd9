//! A service's end of a channel, with no stack on top.

use std::hint;

use usnet_channel::ServiceEnd;

use crate::meter::{self, Effort};

/// Frames between flushes, as in `testpmd`'s bursts.
pub(crate) const BATCH: u64 = 32;
/// Batches between looks at the clock.
const BATCHES_PER_STEP: usize = 32;

/// Receives frames on the second core for the measurement, and has `check` verify each.
pub(crate) fn receive(end: &mut ServiceEnd, effort: Effort, mut check: impl FnMut(&[u8])) {
    meter::pin_to_core(1);
    let mut batch = || {
        let mut count = 0;
        while count < BATCH
            && let Some((buffer, _)) = end.receive()
        {
            check(end.pool().bytes(&buffer));
            end.recycle(buffer);
            count += 1;
        }
        end.flush();
        if count == 0 {
            hint::spin_loop();
        }
        count
    };
    meter::work(effort, || (0..BATCHES_PER_STEP).map(|_| batch()).sum());
}
