//! A service's receive rings, one for each ring set, read in turns.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;

use crate::ring::{Consumer, Ring};

/// One ring set's receive ring.
#[derive(Debug)]
pub(crate) struct Receiver {
    pub(crate) set: usize,
    pub(crate) ring: Consumer,
}

/// A ring's turn covers the entries that it held when the turn began. So a busy ring cannot shut
/// the others out, and no turn ends inside a frame, because the switch publishes only whole ones.
#[derive(Debug)]
pub(crate) struct Receivers {
    pub(crate) current: Receiver,
    /// The other rings, the one that has waited longest first.
    pub(crate) waiting: VecDeque<Receiver>,
}

impl Receivers {
    pub(crate) fn new(sets: usize, ring_of: impl Fn(usize) -> Ring) -> Self {
        let receiver = |set| Receiver {
            set,
            ring: Consumer::new(ring_of(set)),
        };
        Self {
            current: receiver(0),
            waiting: (1..sets).map(receiver).collect(),
        }
    }

    /// Whether an entry waits on any ring. If so, the current ring has one.
    #[inline]
    pub(crate) fn has_entry(&mut self, words: &[AtomicU64]) -> bool {
        self.current.ring.has_seen(1)
            || (!self.waiting.is_empty() && self.pass_turn(words))
            || self.current.ring.has(words, 1) == Ok(true)
    }

    /// Gives the turn to the next of the other rings that has an entry, if one has.
    fn pass_turn(&mut self, words: &[AtomicU64]) -> bool {
        let has_entry = |receiver: &mut Receiver| receiver.ring.has(words, 1) == Ok(true);
        let Some(next) = self.waiting.iter_mut().position(has_entry) else {
            return false;
        };
        std::mem::swap(&mut self.current, &mut self.waiting[next]);
        self.waiting.rotate_left(next + 1);
        true
    }
}
