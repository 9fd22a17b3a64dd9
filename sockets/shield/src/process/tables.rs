//! What one thread publishes: its statistics, and each connection as each of its legs has it.
//!
//! From these rows the daemon resets both ends if the shield dies.

use std::io;

use usnet_channel::connections::{Connection as Row, State, Statistic, Table};

use crate::{Counters, Proxy, Summary};

pub(super) struct Tables {
    pub(super) wire: Table,
    pub(super) inner: Table,
    /// The statistics in the wire leg's table. Comparing them costs less than writing them.
    published: Option<(Counters, usnet_tcp::Counters, [usize; 2])>,
}

impl Tables {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            wire: Table::new()?,
            inner: Table::new()?,
            published: None,
        })
    }

    pub(super) fn update(&mut self, proxy: &mut Proxy) {
        while let Some((index, summary)) = proxy.next_change() {
            for (table, row) in [
                (&self.wire, summary.as_ref().and_then(wire_row)),
                (&self.inner, summary.as_ref().and_then(inner_row)),
            ] {
                match row {
                    Some(row) => table.set(index, &row),
                    None => table.clear(index),
                }
            }
        }
        let (own, wire) = (proxy.counters(), proxy.wire_counters());
        let levels = [proxy.connections(), proxy.memory_used()];
        let current = Some((*own, *wire, levels));
        if self.published != current {
            self.published = current;
            let levels = LEVELS.into_iter().zip(levels.map(|level| level as u64));
            let events = own.events().chain(wire.named());
            self.wire.set_statistics(Statistic::Event, events);
            self.wire.set_statistics(Statistic::Drop, own.drops());
            self.wire.set_statistics(Statistic::Level, levels);
        }
    }
}

const LEVELS: [&str; 2] = ["connections", "memory_bytes"];

fn wire_row(summary: &Summary) -> Option<Row> {
    let mut row = Row::of(summary.wire.as_ref()?)?;
    row.next_hop = summary.hop.next_hop;
    row.link = summary.hop.link;
    Some(row)
}

/// The inner leg speaks as the peer. Whatever its state, the kernel's socket must be told.
fn inner_row(summary: &Summary) -> Option<Row> {
    let numbers = summary.inner?;
    let mut row = Row::new(summary.flow.remote, summary.flow.local, State::Established);
    row.next_hop = summary.hop.local;
    row.link = summary.inner_link;
    row.snd_una = numbers.snd_una;
    row.snd_nxt = numbers.snd_nxt;
    row.rcv_nxt = numbers.rcv_nxt;
    Some(row)
}
