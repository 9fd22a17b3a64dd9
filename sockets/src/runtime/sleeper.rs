//! The [`Waker`] of a thread in a blocking call.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use super::poller::Poller;

const RUNNING: u8 = 0;
const WOKEN: u8 = 1;
const PARKED: u8 = 2;
const POLLING: u8 = 3;

thread_local! {
    static CURRENT: Arc<Sleeper> = Sleeper::new();
}

/// Waking a thread that is not asleep costs no system call.
pub(super) struct Sleeper {
    state: AtomicU8,
    thread: Thread,
    /// Where the thread sleeps while `POLLING`.
    poller: Mutex<Weak<Poller>>,
}

impl Sleeper {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            state: AtomicU8::new(RUNNING),
            thread: thread::current(),
            poller: Mutex::default(),
        })
    }

    /// The calling thread's sleeper. Sockets are also used from the destructors of other thread-locals.
    pub(super) fn current() -> (Arc<Self>, Waker) {
        let sleeper = CURRENT.try_with(Arc::clone).unwrap_or_else(|_| Self::new());
        (sleeper.clone(), sleeper.into())
    }

    /// Whether it was woken since the last call.
    pub(super) fn take_wake(&self) -> bool {
        self.state.load(Ordering::Relaxed) == WOKEN
            && self.state.swap(RUNNING, Ordering::Acquire) == WOKEN
    }

    /// Sleeps until woken, while another thread drives the stack. It may return early.
    pub(super) fn park(&self, timeout: Option<Duration>) {
        self.sleep(PARKED, || match timeout {
            Some(timeout) => thread::park_timeout(timeout),
            None => thread::park(),
        });
    }

    /// Runs `wait`, which sleeps in `poller`, unless already woken.
    pub(super) fn poll(&self, poller: &Arc<Poller>, wait: impl FnOnce()) {
        *self.poller.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(poller);
        self.sleep(POLLING, wait);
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
            PARKED => self.thread.unpark(),
            POLLING => {
                let poller = self.poller.lock().unwrap_or_else(PoisonError::into_inner);
                if let Some(poller) = poller.upgrade() {
                    poller.interrupt();
                }
            }
            _ => {}
        }
    }
}
