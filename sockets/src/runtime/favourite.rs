//! Tells when a leader does nothing but wake one other thread.
//!
//! That is the lot of an acceptor beside one busy connection. It should then give up the lead, so
//! that the busy thread receives for itself and saves a wake-up on each request.

use std::task::Waker;

const STREAK: u8 = 4;

/// The thread that the leader woke last, and how often in a row.
#[derive(Default)]
pub(super) struct Favourite {
    address: usize,
    streak: u8,
}

impl Favourite {
    /// Takes note of whom a batch of frames wakes. Returns whether that one should lead instead.
    pub(super) fn should_lead(&mut self, woken: &[Waker]) -> bool {
        match woken {
            [] => return false,
            [only] if only.data().addr() == self.address => self.streak += 1,
            [.., last] => (self.address, self.streak) = (last.data().addr(), 1),
        }
        if self.streak < STREAK {
            return false;
        }
        self.streak = 0;
        true
    }
}
