//! Work that a client can make wait for good, done on threads that nobody else waits for: closing
//! what it has passed, and sealing its channel.
//!
//! A client is not served while it has an errand, and counts against its user's quota until the
//! last has ended. That bounds the threads, and the descriptors that they hold.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use usnet_matcher::StackId;

use crate::sandbox::{self, Role};

/// How long a thread waits for another errand before it ends.
const IDLE_TIME: Duration = Duration::from_secs(1);

type Work = Box<dyn FnOnce() + Send>;

pub(super) struct Errands {
    shared: Arc<Shared>,
    finished: mpsc::Receiver<StackId>,
    /// For each client that has errands, its user and their number.
    running: HashMap<StackId, (u32, usize)>,
}

struct Shared {
    queue: Mutex<Queue>,
    has_work: Condvar,
    finished: mpsc::Sender<StackId>,
    control_thread: Arc<mio::Waker>,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(StackId, Work)>,
    /// The threads that have no errand in hand.
    free_threads: usize,
}

impl Errands {
    /// `control_thread` is woken whenever [`Self::next_finished`] has news.
    pub(super) fn new(control_thread: Arc<mio::Waker>) -> Self {
        let (sender, finished) = mpsc::channel();
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            has_work: Condvar::new(),
            finished: sender,
            control_thread,
        });
        Self {
            shared,
            finished,
            running: HashMap::new(),
        }
    }

    pub(super) fn run(&mut self, client: StackId, user: u32, work: impl FnOnce() + Send + 'static) {
        self.running.entry(client).or_insert((user, 0)).1 += 1;
        self.shared
            .lock()
            .waiting
            .push_back((client, Box::new(work)));
        self.shared.has_work.notify_one();
        self.start_threads();
    }

    /// Gives every waiting errand a thread, so that none waits behind another. Where Linux refuses
    /// one, the next call tries again.
    pub(super) fn start_threads(&self) {
        let mut queue = self.shared.lock();
        while queue.free_threads < queue.waiting.len() {
            let shared = Arc::clone(&self.shared);
            let builder = thread::Builder::new().name("errand".into());
            if builder.spawn(move || shared.run_errands()).is_err() {
                return;
            }
            queue.free_threads += 1;
        }
    }

    /// A client one of whose errands has ended.
    pub(super) fn next_finished(&mut self) -> Option<StackId> {
        let client = self.finished.try_recv().ok()?;
        match self.running.get_mut(&client) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => drop(self.running.remove(&client)),
        }
        Some(client)
    }

    /// How many errands `client` has.
    pub(super) fn count(&self, client: StackId) -> usize {
        self.running.get(&client).map_or(0, |&(_, count)| count)
    }

    /// The clients of `user` that have errands.
    pub(super) fn clients_of(&self, user: u32) -> impl Iterator<Item = StackId> {
        let running = self.running.iter();
        running.filter_map(move |(&client, &(its_user, _))| (its_user == user).then_some(client))
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run_errands(&self) {
        sandbox::confine(Role::Closer);
        while let Some((client, work)) = self.next_errand() {
            work();
            self.lock().free_threads += 1;
            let _ = self.finished.send(client);
            let _ = self.control_thread.wake();
        }
    }

    /// Either way the calling thread is no longer free.
    fn next_errand(&self) -> Option<(StackId, Work)> {
        let is_empty = |queue: &mut Queue| queue.waiting.is_empty();
        let waited = self
            .has_work
            .wait_timeout_while(self.lock(), IDLE_TIME, is_empty);
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        queue.free_threads -= 1;
        queue.waiting.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errands_that_are_stuck_hold_up_no_other_and_count_until_they_end() {
        let poll = mio::Poll::new().unwrap();
        let waker = mio::Waker::new(poll.registry(), mio::Token(0)).unwrap();
        let mut errands = Errands::new(Arc::new(waker));
        let next_finished = |errands: &mut Errands| loop {
            match errands.next_finished() {
                Some(client) => return client,
                None => thread::sleep(Duration::from_millis(1)),
            }
        };
        let (stuck, other) = (StackId(1), StackId(2));
        let mut obstacles = Vec::new();
        for _ in 0..5 {
            let (obstacle, waiter) = mpsc::channel::<()>();
            obstacles.push(obstacle);
            errands.run(stuck, 1000, move || assert!(waiter.recv().is_err()));
            errands.run(other, 1000, || {});
            assert_eq!(next_finished(&mut errands), other);
        }
        assert_eq!(Vec::from_iter(errands.clients_of(1000)), [stuck]);
        for left in (0..5).rev() {
            obstacles.pop();
            assert_eq!(next_finished(&mut errands), stuck);
            assert_eq!(errands.count(stuck), left);
        }
    }
}
