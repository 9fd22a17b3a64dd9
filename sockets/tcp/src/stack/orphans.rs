//! Takes memory back from closed connections, which a peer can keep alive a byte at a time.

use super::Tcp;
use crate::Error;
use crate::time::{Micros, SECOND};

/// How long a closed connection may take over its data although memory is short.
const GRACE: Micros = 30 * SECOND;
/// The search looks at every connection, so it is not repeated sooner.
const INTERVAL: Micros = SECOND;

impl<T: Default> Tcp<T> {
    /// Resets closed connections that hold data, oldest first, while memory is short. Those within
    /// their grace are spared, unless they alone hold twice the limit.
    #[cold]
    pub(super) fn shed_orphans(&mut self) {
        let now = self.shared.now;
        self.shed_at = now + INTERVAL;
        let mut orphans: Vec<_> = (self.entries.iter())
            .map(|(index, entry)| (index, &entry.connection))
            .filter(|(_, connection)| connection.is_orphan && connection.undelivered() > 0)
            .map(|(index, connection)| (connection.orphaned_at, index, connection.undelivered()))
            .collect();
        orphans.sort_unstable();
        let mut held: usize = orphans.iter().map(|&(.., len)| len).sum();
        for (since, index, len) in orphans {
            let is_spared = now < since + GRACE && held / 2 <= self.shared.config.memory_limit;
            if is_spared || !self.shared.is_short_of_memory() {
                break;
            }
            held -= len;
            self.shared.counters.orphans_reset += 1;
            self.visit(index, |connection, shared| {
                connection.abort(shared, Error::ConnectionAborted);
            });
        }
    }
}
