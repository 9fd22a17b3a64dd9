//! Takes memory back from connections that a peer could otherwise keep full for nothing.

use super::Tcp;
use crate::Error;
use crate::time::{Micros, SECOND};

/// How long a closed connection may take over its data although memory is short.
const ORPHAN_GRACE: Micros = 30 * SECOND;
/// How long data may wait behind a hole. An honest peer has tried several times by then.
const REASSEMBLY_GRACE: Micros = 5 * SECOND;
/// The search looks at every connection, so it is not repeated sooner.
const INTERVAL: Micros = SECOND;

impl<T: Default> Tcp<T> {
    /// Drops what has waited long for reassembly. Then, while memory is still short, resets closed
    /// connections that hold data past their grace, oldest first.
    #[cold]
    pub(super) fn relieve_pressure(&mut self) {
        let now = self.shared.now;
        self.relieve_at = now + INTERVAL;
        let mut orphans = Vec::new();
        for (index, entry) in &mut self.entries {
            let connection = &mut entry.connection;
            if let Some(time) = now.checked_sub(REASSEMBLY_GRACE) {
                connection.drop_reassembly_stalled_since(&mut self.shared, time);
            }
            let is_overdue = now.saturating_sub(connection.orphaned_at) >= ORPHAN_GRACE;
            if is_overdue && connection.has_undelivered() {
                orphans.push((connection.orphaned_at, index));
            }
        }
        orphans.sort_unstable();
        for (_, index) in orphans {
            if !self.shared.pool.is_under_pressure() {
                break;
            }
            self.shared.counters.orphans_reset += 1;
            self.visit(index, |connection, shared| {
                connection.abort(shared, Error::ConnectionAborted);
            });
        }
    }
}
