//! Timers, and taking turns on the link.

use std::time::Duration;

use super::Tcp;
use crate::connection::{Reply, Turn};
use crate::segment::Outgoing;
use crate::time::{MILLISECOND, Micros, NEVER, micros};
use crate::{Blocked, Link};

/// The longest that a bare acknowledgement is left waiting. It may be a probe, or bring a cookie.
const ACK_PATIENCE: Micros = 64 * MILLISECOND;

impl<T: Default> Tcp<T> {
    /// Runs the timers that are due, and sends until there is nothing left or the link is full.
    pub fn transmit(&mut self, now: Duration, link: &mut impl Link<T>) {
        self.set_time(now);
        self.run_timers();
        while self.send_replies(link)
            && let Some(id) = self.dirty.pop_front()
        {
            let Some(entry) = self.entry_mut(id) else {
                continue;
            };
            entry.is_dirty = false;
            // Whatever changes a connection, but for reading and its end, also earns it a turn.
            self.changed.insert(id.index);
            let turn = self.contain(id.index, |entry, shared| {
                (entry.connection).transmit(shared, link, &mut entry.context)
            });
            if !self.settle(id.index) {
                continue;
            }
            let entry = &mut self.entries[id.index];
            self.timers.set_by(id.index, entry.connection.deadline());
            self.waiting_for_acks -= usize::from(entry.waits_for_ack);
            entry.waits_for_ack = entry.connection.waits_for_ack(self.shared.now);
            self.waiting_for_acks += usize::from(entry.waits_for_ack);
            match turn {
                Some(Ok(Turn::More)) => self.mark_dirty(id.index),
                // To the back, or it would take all the room that a slow link ever has.
                Some(Err(Blocked::Full)) => return self.mark_dirty(id.index),
                Some(Err(Blocked::Unresolved)) if !entry.is_unresolved => {
                    entry.is_unresolved = true;
                    self.unresolved.push(id);
                }
                _ => {}
            }
        }
    }

    /// Whether [`Self::transmit`] may have something to send right now.
    pub fn wants_transmit(&self) -> bool {
        !self.dirty.is_empty() || !self.shared.replies.is_empty()
    }

    /// When [`Self::transmit`] next has a timer to run.
    pub fn deadline(&self) -> Option<Duration> {
        let buffers = self.shared.pool.deadline();
        let deadline = (self.timers.deadline().min(self.time_wait.deadline())).min(buffers);
        (deadline != NEVER).then(|| Duration::from_micros(deadline))
    }

    /// Whether [bare acknowledgements](usnet_packet::tcp::is_bare_ack) can wait for the
    /// [deadline](Self::deadline), which spares a sleeping owner a wake-up after each reply.
    ///
    /// An owner that lets them wait receives them before it transmits, and tells the stack with
    /// [`Self::set_ack_lag`].
    pub fn can_acks_wait(&self) -> bool {
        self.waiting_for_acks == 0
            && !self.wants_transmit()
            && !self.shared.pool.is_under_pressure()
            && self.timers.deadline() <= self.shared.now + ACK_PATIENCE
    }

    /// Says how long the bare acknowledgements that follow may have waited, so that this does not
    /// count as a part of the round trip.
    pub fn set_ack_lag(&mut self, lag: Duration) {
        self.shared.ack_lag = micros(lag);
    }

    /// Gives another turn to the connections that met [`Blocked::Unresolved`].
    pub fn retry_unresolved(&mut self) {
        for id in std::mem::take(&mut self.unresolved) {
            if let Some(entry) = self.entry_mut(id) {
                entry.is_unresolved = false;
                self.mark_dirty(id.index);
            }
        }
    }

    fn run_timers(&mut self) {
        let now = self.shared.now;
        self.shared.pool.trim(now);
        self.time_wait.expire(now);
        if self.shared.pool.is_under_pressure() && now >= self.relieve_at {
            self.relieve_pressure();
        }
        while let Some(index) =
            (self.timers).pop_or_defer(now, |index| self.entries[index].connection.deadline())
        {
            if self.entries[index].connection.deadline() <= now {
                self.visit(index, |connection, shared| connection.on_timer(shared));
            }
            // Set here as well, since a full link may deny the connection its turn.
            if let Some(entry) = self.entries.get(index).filter(|entry| entry.is_routed) {
                (self.timers).set_by(index, entry.connection.deadline().max(now + 1));
            }
        }
    }

    /// Returns whether the link has room for more.
    fn send_replies(&mut self, link: &mut impl Link<T>) -> bool {
        while let Some(Reply { flow, ip, header }) = self.shared.replies.front() {
            match link.send(None, &Outgoing::new(flow, *ip, header, 0).without_data()) {
                Ok(()) => {}
                Err(Blocked::Full) => return false,
                Err(_) => self.shared.counters.replies_dropped += 1,
            }
            self.shared.replies.pop_front();
        }
        true
    }
}
