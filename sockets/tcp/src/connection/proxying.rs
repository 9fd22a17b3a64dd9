//! A proxy's calls on a connection.

use std::time::Duration;

use super::{Connection, Shared};
use crate::proxying::Progress;

impl Connection {
    pub(crate) fn progress(&mut self, shared: &Shared) -> Progress {
        self.sender.tune(shared.allowance());
        Progress {
            is_opening: self.is_opening(),
            is_over: self.is_over(),
            error: self.error,
            unread: self.receiver.unread(),
            has_fin: self.receiver.has_fin,
            unacknowledged: self.sender.queued(),
            is_flushed: self.error.is_none() && self.is_flushed(),
            room: self.sender.room(),
            send_buffer: self.sender.capacity,
            is_awaited: !self.is_over() && self.sender.is_awaited(),
            is_overdue: !self.is_over() && self.sender.is_overdue(),
            heard_at: Duration::from_micros(self.heard_at),
        }
    }

    pub(crate) fn unread_at(&self, offset: u32, len: u16) -> [&[u8]; 2] {
        self.receiver.unread_at(offset, len)
    }

    pub(crate) fn consume(&mut self, shared: &mut Shared, len: u32) {
        self.receiver.consume(&mut shared.pool, len);
        if self.is_idle {
            self.receiver.shrink();
        }
    }

    pub(crate) fn place(&mut self, shared: &mut Shared, gap: u32, data: &[u8]) -> usize {
        match self.is_write_closed() || self.is_opening() {
            true => 0,
            false => self.sender.place(&mut shared.pool, gap, data),
        }
    }

    pub(crate) fn join_placed(&mut self, len: u32) {
        if !self.is_write_closed() {
            self.sender.join_placed(len);
        }
    }

    pub(crate) fn probe(&mut self, shared: &mut Shared) {
        match &mut self.opening {
            Some(opening) => {
                opening.is_due = true;
                opening.is_repeated_by_owner = true;
                self.waiting_since = shared.now;
            }
            None => self.owes_probe = true,
        }
    }
}
