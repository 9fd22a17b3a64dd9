//! Queueing for an owner that has promised room to a third party, whose data may come out of order.

use super::Sender;
use crate::buffers::ChunkPool;

impl Sender {
    /// Puts `data` in the queue `gap` bytes past its end, whatever its capacity. Returns for how
    /// much there was memory.
    pub(crate) fn place(&mut self, pool: &mut ChunkPool, gap: u32, data: &[u8]) -> usize {
        if gap > 0 {
            return data.len() * usize::from(self.queue.write_ahead(pool, gap, data));
        }
        let taken = self.queue.push(pool, data);
        self.is_starved |= taken < data.len() && self.queued() > 0;
        taken
    }

    /// Appends up to `len` bytes that were placed behind a gap, now filled.
    pub(crate) fn join_placed(&mut self, len: u32) {
        self.queue.extend(len.min(self.queue.written_ahead()));
    }

    pub(crate) fn is_awaited(&self) -> bool {
        !self.is_flushed() && self.snd_wnd > 0
    }

    pub(crate) fn is_overdue(&self) -> bool {
        self.timers.timeouts > 0 && self.snd_wnd > 0
    }
}
