//! Puts the changes of all workers in one order.
//!
//! A worker records a change before it lets the frame that caused it go, and catches up before it
//! judges a frame. So whichever worker gets an answer knows of the request.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::time::Duration;

use super::{Change, Tracker};
use crate::DropReason;

/// A worker that sleeps is woken when it is this many changes behind.
const WAKE_AT: usize = 512;
/// With a worker this far behind, no change is made. That bounds the memory to 4 MiB for each.
const MAX_BEHIND: usize = 1 << 16;

type Entry = (Change, Duration);

/// One worker's way to the journal.
pub(crate) struct Journal {
    worker: usize,
    is_behind: Arc<Flag>,
    readers: Arc<Mutex<Vec<Reader>>>,
    /// Trades places with this worker's `Reader::unread`, so that the lock is held only briefly.
    taken: Vec<Entry>,
}

struct Reader {
    unread: Vec<Entry>,
    is_behind: Arc<Flag>,
    waker: Waker,
}

/// Has a cache line to itself, which stays with its reader until there is a change.
#[derive(Default)]
#[repr(align(64))]
struct Flag(AtomicBool);

impl Journal {
    /// One for each worker, which its waker brings to call [`Self::catch_up`].
    pub(crate) fn for_workers(wakers: Vec<Waker>) -> Vec<Self> {
        let flags: Vec<Arc<Flag>> = wakers.iter().map(|_| Arc::default()).collect();
        let readers = wakers.into_iter().zip(&flags).map(|(waker, flag)| Reader {
            unread: Vec::new(),
            is_behind: Arc::clone(flag),
            waker,
        });
        let readers = Arc::new(Mutex::new(readers.collect()));
        let journals = flags
            .into_iter()
            .enumerate()
            .map(|(worker, is_behind)| Self {
                worker,
                is_behind,
                readers: Arc::clone(&readers),
                taken: Vec::new(),
            });
        journals.collect()
    }

    /// Makes in `tracker` the changes that other workers have recorded.
    #[inline(always)]
    pub(crate) fn catch_up(&mut self, tracker: &mut Tracker) {
        if self.is_behind.0.load(Ordering::Acquire) {
            // With nothing to record, nothing can fail.
            let _ = self.exchange(tracker, None);
        }
    }

    /// Makes a change in `tracker`, and sees to it that every other worker makes it too.
    #[inline]
    pub(crate) fn record(
        &mut self,
        tracker: &mut Tracker,
        change: Change,
        now: Duration,
    ) -> Result<(), DropReason> {
        self.exchange(tracker, Some((change, now)))
    }

    #[cold]
    fn exchange(&mut self, tracker: &mut Tracker, entry: Option<Entry>) -> Result<(), DropReason> {
        let mut readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::swap(&mut readers[self.worker].unread, &mut self.taken);
        self.is_behind.0.store(false, Ordering::Relaxed);
        let has_room = readers
            .iter()
            .all(|reader| reader.unread.len() < MAX_BEHIND);
        let entry = entry.filter(|_| has_room);
        let mut sleepers = Vec::new();
        for (worker, reader) in readers.iter_mut().enumerate() {
            let Some(entry) = entry.as_ref().filter(|_| worker != self.worker) else {
                continue;
            };
            reader.unread.push(entry.clone());
            match reader.unread.len() {
                1 => reader.is_behind.0.store(true, Ordering::Release),
                WAKE_AT => sleepers.push(reader.waker.clone()),
                _ => {}
            }
        }
        drop(readers);

        sleepers.into_iter().for_each(Waker::wake);
        for (change, now) in self.taken.drain(..) {
            // The worker that asked for a change has dealt with its failure.
            let _ = tracker.apply(change, now);
        }
        self.taken.shrink_to(2 * WAKE_AT);
        let (change, now) = entry.ok_or(DropReason::WorkerBusy)?;
        tracker.apply(change, now)
    }
}
