//! The wakers of `poll_*` calls, which unlike futures never say that they have stopped waiting.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::task::{Context, Poll, Wake, Waker, ready};

use ::tokio::task::coop;

use crate::error::would_block;
use crate::runtime::Mode;

/// Those who poll one direction of a socket.
///
/// Mostly that is one task, whose waker goes straight to the engine. Of any others only the latest
/// is kept, as in Tokio.
#[derive(Default)]
pub(super) struct Pollers {
    /// The address of the first waker's data, or 0.
    first: AtomicUsize,
    others: OnceLock<(Arc<Latest>, Waker)>,
}

/// The waker of the last task that polled.
#[derive(Default)]
pub(super) struct Latest(Mutex<Option<Waker>>);

impl Latest {
    pub(super) fn replace(&self, waker: Option<Waker>) -> Option<Waker> {
        let mut latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *latest, waker)
    }

    pub(super) fn wake_now(&self) {
        if let Some(waker) = self.replace(None) {
            waker.wake();
        }
    }
}

impl Wake for Latest {
    fn wake(self: Arc<Self>) {
        self.wake_now();
    }
}

impl Pollers {
    /// Makes `call` once, and has the task woken if it fails with `WouldBlock`.
    pub(super) fn poll<T>(
        &self,
        context: &mut Context<'_>,
        call: impl FnOnce(Mode<'_>) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        let budget = ready!(coop::poll_proceed(context));
        let waker = match context.waker() {
            first if first.data().addr() == self.first.load(Relaxed) => first,
            other => self.admit(other),
        };
        let result = call(Mode::Task(waker));
        if would_block(&result) {
            return Poll::Pending;
        }
        budget.made_progress();
        Poll::Ready(result)
    }

    /// Returns what the engine is to wake for `waker`'s sake.
    fn admit<'a>(&'a self, waker: &'a Waker) -> &'a Waker {
        let address = waker.data().addr();
        if self
            .first
            .compare_exchange(0, address, Relaxed, Relaxed)
            .is_ok()
        {
            return waker;
        }
        let (latest, stand_in) = self.others.get_or_init(|| {
            let latest = Arc::<Latest>::default();
            (latest.clone(), latest.into())
        });
        drop(latest.replace(Some(waker.clone())));
        stand_in
    }
}
