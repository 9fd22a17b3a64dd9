//! Single-producer rings of words, and the flag by which either end asks to be woken.
//!
//! Each end keeps its own index privately and only ever stores it, so the other end cannot move
//! it. It loads the other's index when its cached view runs out, and checks it each time.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU64, fence};

/// A ring's place among the shared words. Its indices count entries and never wrap in practice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ring {
    pub(crate) produced: usize,
    pub(crate) consumed: usize,
    pub(crate) slots: usize,
    /// A power of two.
    pub(crate) size: u64,
}

impl Ring {
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "masked to the ring's size")]
    fn slot(self, words: &[AtomicU64], index: u64) -> &AtomicU64 {
        &words[self.slots + (index & (self.size - 1)) as usize]
    }
}

/// The other end published an index that no honest end could have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BadIndex;

#[derive(Debug)]
pub(crate) struct Producer {
    ring: Ring,
    next: u64,
    published: u64,
    known_free: u64,
}

impl Producer {
    pub(crate) fn new(ring: Ring) -> Self {
        Self {
            ring,
            next: 0,
            published: 0,
            known_free: ring.size,
        }
    }

    /// Whether `count` entries fit.
    #[inline]
    pub(crate) fn has_room(&mut self, words: &[AtomicU64], count: usize) -> Result<bool, BadIndex> {
        if self.known_free < count as u64 {
            let consumed = words[self.ring.consumed].load(Acquire);
            let used = self.next.wrapping_sub(consumed);
            self.known_free = self.ring.size.checked_sub(used).ok_or(BadIndex)?;
        }
        Ok(self.known_free >= count as u64)
    }

    /// Writes an entry, for which the caller knows that there is room. It shows after `publish`.
    #[inline]
    pub(crate) fn push(&mut self, words: &[AtomicU64], entry: u64) {
        self.ring.slot(words, self.next).store(entry, Relaxed);
        self.next += 1;
        self.known_free = self.known_free.saturating_sub(1);
    }

    /// How many entries have ever been pushed.
    #[inline]
    pub(crate) fn pushed(&self) -> u64 {
        self.next
    }

    /// Shows the entries pushed so far, and tells whether there were any new ones.
    #[inline]
    pub(crate) fn publish(&mut self, words: &[AtomicU64]) -> bool {
        let news = self.published != self.next;
        if news {
            words[self.ring.produced].store(self.next, Release);
            self.published = self.next;
        }
        news
    }
}

#[derive(Debug)]
pub(crate) struct Consumer {
    ring: Ring,
    next: u64,
    released: u64,
    known_ready: u64,
    shown: u64,
}

impl Consumer {
    pub(crate) fn new(ring: Ring) -> Self {
        Self {
            ring,
            next: 0,
            released: 0,
            known_ready: 0,
            shown: 0,
        }
    }

    /// How many entries have ever been popped.
    #[inline]
    pub(crate) fn popped(&self) -> u64 {
        self.next
    }

    /// Whether `count` entries are known to wait, without another look at the shared memory.
    #[inline]
    pub(crate) fn has_seen(&self, count: usize) -> bool {
        self.known_ready >= count as u64
    }

    /// Whether `count` entries wait.
    #[inline]
    pub(crate) fn has(&mut self, words: &[AtomicU64], count: usize) -> Result<bool, BadIndex> {
        if !self.has_seen(count) {
            let produced = words[self.ring.produced].load(Acquire);
            let ready = produced.wrapping_sub(self.next);
            if ready > self.ring.size {
                return Err(BadIndex);
            }
            self.known_ready = ready;
        }
        Ok(self.has_seen(count))
    }

    #[inline]
    pub(crate) fn pop(&mut self, words: &[AtomicU64]) -> Result<Option<u64>, BadIndex> {
        if !self.has(words, 1)? {
            return Ok(None);
        }
        let entry = self.ring.slot(words, self.next).load(Relaxed);
        self.next += 1;
        self.known_ready -= 1;
        Ok(Some(entry))
    }

    /// Shows each of the next `distance` entries once, as far as they are known to be there. They
    /// are good only as hints: they may change before `pop`.
    #[inline]
    pub(crate) fn look_ahead(&mut self, words: &[AtomicU64], distance: u64, show: impl Fn(u64)) {
        let end = self.next + self.known_ready.min(distance);
        for index in self.shown.max(self.next)..end {
            show(self.ring.slot(words, index).load(Relaxed));
        }
        self.shown = end;
    }

    /// Hands the slots of popped entries back to the producer.
    #[inline]
    pub(crate) fn release(&mut self, words: &[AtomicU64]) {
        if self.released != self.next {
            words[self.ring.consumed].store(self.next, Release);
            self.released = self.next;
        }
    }
}

/// A word that one end raises before it sleeps and the other lowers as it wakes it.
///
/// The sleeper raises the flag, then looks at the rings; the waker publishes, then looks at the
/// flag. With a full fence inside each pair, at least one of them sees what the other did.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flag(usize);

impl Flag {
    pub(crate) const fn at(word: usize) -> Self {
        Self(word)
    }

    /// Asks to be woken for any of `reasons`. The caller must then look at the rings once more.
    pub(crate) fn raise(self, words: &[AtomicU64], reasons: u64) {
        words[self.0].swap(reasons, Relaxed);
        fence(SeqCst);
    }

    pub(crate) fn lower(self, words: &[AtomicU64]) {
        words[self.0].swap(0, Relaxed);
    }

    /// After publishing: whether the other end must be woken for one of `reasons`.
    #[inline]
    pub(crate) fn claim(self, words: &[AtomicU64], reasons: u64) -> bool {
        self.claim_unless(words, reasons, 0)
    }

    /// The same, for news that an end which has raised `exception` can do without.
    #[inline]
    pub(crate) fn claim_unless(self, words: &[AtomicU64], reasons: u64, exception: u64) -> bool {
        fence(SeqCst);
        let raised = words[self.0].load(Relaxed);
        raised & reasons != 0 && raised & exception == 0 && words[self.0].swap(0, Relaxed) != 0
    }
}
