//! The [`Waker`] of a thread in a blocking call.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::poller::Poller;
use super::process::Generation;

const RUNNING: u8 = 0;
const WOKEN: u8 = 1;
const PARKED: u8 = 2;
const POLLING: u8 = 3;

thread_local! {
    static CURRENT: RefCell<Arc<Sleeper>> = RefCell::new(Sleeper::new());
}

/// Waking a thread that is not asleep costs no system call.
pub(super) struct Sleeper {
    generation: Generation,
    state: AtomicU8,
    /// Where the thread sleeps while `PARKED`. `thread::park` would use up the program's own token.
    signal: Condvar,
    /// Where the thread sleeps while `POLLING`. Its lock also serves `signal`.
    poller: Mutex<Weak<Poller>>,
}

impl Sleeper {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            generation: Generation::current(),
            state: AtomicU8::new(RUNNING),
            signal: Condvar::new(),
            poller: Mutex::default(),
        })
    }

    /// The calling thread's sleeper. Sockets are also used from the destructors of other thread-locals.
    pub(super) fn current() -> (Arc<Self>, Waker) {
        let sleeper = CURRENT.try_with(|current| {
            let mut current = current.borrow_mut();
            // A thread that did not survive the fork may have been waking this one, under its lock.
            if current.generation != Generation::current() {
                *current = Self::new();
            }
            current.clone()
        });
        let sleeper = sleeper.unwrap_or_else(|_| Self::new());
        (sleeper.clone(), sleeper.into())
    }

    /// Whether it was woken since the last call.
    pub(super) fn take_wake(&self) -> bool {
        self.state.load(Ordering::Relaxed) == WOKEN
            && self.state.swap(RUNNING, Ordering::Acquire) == WOKEN
    }

    /// Sleeps until woken, while another thread drives the stack. It may return early.
    pub(super) fn park(&self, timeout: Option<Duration>) {
        self.sleep(PARKED, || {
            let guard = self.lock();
            if self.state.load(Ordering::Acquire) == PARKED {
                match timeout {
                    Some(timeout) => drop(self.signal.wait_timeout(guard, timeout)),
                    None => drop(self.signal.wait(guard)),
                }
            }
        });
    }

    /// Runs `wait`, which sleeps in `poller`, unless already woken.
    pub(super) fn poll(&self, poller: &Arc<Poller>, wait: impl FnOnce()) {
        *self.lock() = Arc::downgrade(poller);
        self.sleep(POLLING, wait);
    }

    fn lock(&self) -> MutexGuard<'_, Weak<Poller>> {
        self.poller.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn sleep(&self, how: u8, wait: impl FnOnce()) {
        if self.change(RUNNING, how) {
            wait();
            self.change(how, RUNNING);
        }
    }

    fn change(&self, from: u8, to: u8) -> bool {
        (self.state)
            .compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire)
            .is_ok()
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        match self.state.swap(WOKEN, Ordering::AcqRel) {
            PARKED => {
                // Past the lock, the thread either waits already or will see the new state.
                drop(self.lock());
                self.signal.notify_one();
            }
            POLLING => {
                let poller = self.lock();
                if let Some(poller) = poller.upgrade() {
                    poller.interrupt();
                }
            }
            _ => {}
        }
    }
}
