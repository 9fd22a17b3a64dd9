//! Keeps the table from which usnetd lists our connections and counters, and resets our peers
//! should this process die.

use usnet_channel::connections::{Connection as Row, Statistic};

use super::Engine;
use crate::counters::Counters;

/// The statistics that the table holds. They change with connections and mishaps, and not with
/// each segment, so comparing them costs less than writing them.
pub(super) struct Statistics {
    events: usnet_tcp::Counters,
    drops: Counters,
    levels: [(&'static str, u64); 2],
}

impl Engine {
    /// Rewrites the row of each connection that has changed, and the statistics if they have.
    #[inline]
    pub(super) fn publish_changes(&mut self) {
        let Some(table) = &self.table else {
            return;
        };
        while let Some(change) = self.tcp.next_change() {
            let connection = change.id.and_then(|id| self.tcp.context(id));
            match (change.status.as_ref().and_then(Row::of), connection) {
                (Some(mut row), Some(connection)) => {
                    if let Some(egress) = connection.path.last_egress() {
                        row.next_hop = egress.to;
                        row.link = egress.link;
                    }
                    table.set(change.index, &row);
                }
                _ => table.clear(change.index),
            }
        }
        let (events, drops, levels) = (self.tcp.counters(), &self.ip.counters, self.tcp.levels());
        let is_current = |published: &Statistics| {
            published.events == *events
                && published.drops == *drops
                && published.levels.map(|(_, level)| level) == levels.map(|(_, level)| level)
        };
        if !self.published.as_ref().is_some_and(is_current) {
            table.set_statistics(Statistic::Event, events.named());
            table.set_statistics(Statistic::Drop, drops.named());
            table.set_statistics(Statistic::Level, levels);
            self.published = Some(Statistics {
                events: *events,
                drops: drops.clone(),
                levels,
            });
        }
    }
}
