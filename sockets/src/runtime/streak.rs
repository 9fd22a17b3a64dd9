//! Tells when a leader does nothing but wake one other thread.
//!
//! That is the lot of an acceptor beside one busy connection. It should then give up the lead, so
//! that the busy thread receives for itself and saves a wake-up on each request.

use std::task::Waker;

const LONG: u8 = 4;

/// The thread that the leader woke last, and how often in a row.
#[derive(Default)]
pub(super) struct Streak {
    waker_address: usize,
    length: u8,
}

impl Streak {
    /// Takes note of whom a batch of frames wakes. Returns whether that one should lead instead.
    pub(super) fn extend(&mut self, woken: &[Waker]) -> bool {
        match woken {
            [] => return false,
            [only] if only.data().addr() == self.waker_address => self.length += 1,
            [.., last] => {
                self.waker_address = last.data().addr();
                self.length = 1;
            }
        }
        self.length %= LONG;
        self.length == 0
    }
}
