//! A `Poll` that drives the stack and waits for the kernel's descriptors too.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fmt, io};

use rustix::event::{PollFd, PollFlags};

use super::event::Event;
use super::queue::Queue;
use super::{Events, Registry};
use crate::runtime::event_loop::{EventLoop, Turn};
use crate::runtime::process::ProcessLocal;
use crate::stack::Stack;

/// How long a loop that is busy with the stack's sockets goes without asking about the kernel's.
const KERNEL_INTERVAL: Duration = Duration::from_micros(50);

/// A socket that registers is shown only a [`Registry`], and finds the rest of the `Poll` here.
static POLLS: ProcessLocal<RwLock<Vec<Arc<Shared>>>> = ProcessLocal::new();

struct Shared {
    epoll: RawFd,
    queue: Arc<Queue>,
    /// The stack that the loop drives: that of the first socket. Any other drives itself.
    stack: OnceLock<Stack>,
}

/// The queue for sockets of `stack`, if `registry` is that of a [`Poll`], and whether that drives
/// this stack.
pub(super) fn queue_of(registry: &Registry, stack: &Stack) -> Option<(Arc<Queue>, bool)> {
    let polls = POLLS.get().read().unwrap_or_else(PoisonError::into_inner);
    let poll = (polls.iter()).find(|poll| poll.epoll == registry.as_raw_fd())?;
    let driven = poll.stack.get_or_init(|| stack.clone()).runtime();
    Some((poll.queue.clone(), std::ptr::eq(driven, stack.runtime())))
}

/// Waits for events, with the methods of [`mio::Poll`].
///
/// While traffic is dense, what the loop writes between two polls is sent together: at the next
/// poll, after 64 calls, or after 2 ms, whichever comes first.
pub struct Poll {
    kernel: ::mio::Poll,
    kernel_due: Instant,
    /// Whether the kernel's events left no room last time, so that the stack's now come first.
    crowded_out: bool,
    shared: Arc<Shared>,
    waker: Waker,
    event_loop: Option<EventLoop<Stack>>,
}

impl Poll {
    /// A poll with nothing registered.
    pub fn new() -> io::Result<Self> {
        let (kernel, queue) = (::mio::Poll::new()?, Queue::new()?);
        let shared = Arc::new(Shared {
            epoll: kernel.as_raw_fd(),
            queue: queue.clone(),
            stack: OnceLock::new(),
        });
        (POLLS.get().write().unwrap_or_else(PoisonError::into_inner)).push(shared.clone());
        Ok(Self {
            kernel,
            kernel_due: Instant::now(),
            crowded_out: false,
            shared,
            waker: queue.into(),
            event_loop: None,
        })
    }

    /// Where sources are registered, the kernel's and the stack's alike.
    pub fn registry(&self) -> &Registry {
        self.kernel.registry()
    }

    /// Replaces `events` with the next ones, waiting for at most `timeout`.
    pub fn poll(&mut self, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
        events.clear();
        if events.capacity() == 0 {
            let message = "there is no room for events: give Events a capacity above zero";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let mut now = Instant::now();
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        loop {
            if self.event_loop.is_none() {
                self.event_loop = self.shared.stack.get().cloned().map(EventLoop::new);
            }
            let turn = self
                .event_loop
                .as_mut()
                .map_or(Ok(Turn::Sleep), EventLoop::turn)?;
            let left = deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(now));
            self.collect(events, now, left.is_zero())?;
            if !events.is_empty() || left.is_zero() {
                return Ok(());
            }
            match (turn, &self.event_loop) {
                (Turn::Busy | Turn::Sparse, _) => {}
                (Turn::Idle, Some(event_loop)) => event_loop.yield_now(),
                _ => self.sleep(left, now),
            }
            now = Instant::now();
        }
    }

    /// The kernel is asked when that is due, and before a poll gives nothing for the `last` time.
    fn collect(&mut self, events: &mut Events, now: Instant, last: bool) -> io::Result<()> {
        let (queue, limit) = (&self.shared.queue, events.capacity());
        let kernel_is_due = now >= self.kernel_due;
        if std::mem::take(&mut self.crowded_out) || !kernel_is_due {
            queue.take(&mut events.list, limit);
            if !events.is_empty() || !(last || kernel_is_due) {
                return Ok(());
            }
        }
        (self.kernel).poll(&mut events.from_kernel, Some(Duration::ZERO))?;
        (events.list).extend(events.from_kernel.iter().map(Event::from_kernel));
        if events.is_empty() {
            self.kernel_due = now + KERNEL_INTERVAL;
        }
        self.crowded_out = events.list.len() == limit;
        queue.take(&mut events.list, limit);
        Ok(())
    }

    fn sleep(&mut self, timeout: Duration, now: Instant) {
        let epoll = self.kernel.registry().as_fd();
        let mut kernel_ready = false;
        let mut sleep = |doorbell: Option<BorrowedFd<'_>>, limit: Duration| {
            self.shared.queue.sleep(|alarm| {
                let sources = [epoll, alarm, doorbell.unwrap_or(alarm)];
                let mut sources = sources.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
                let timeout = timeout.min(limit).try_into().ok();
                // A signal only makes the loop go round once more.
                let _ = rustix::event::poll(&mut sources, timeout.as_ref());
                kernel_ready = !sources[0].revents().is_empty();
            });
        };
        match &self.event_loop {
            Some(event_loop) => event_loop.sleep(&self.waker, sleep),
            None => sleep(None, Duration::MAX),
        }
        if kernel_ready {
            self.kernel_due = now;
        }
    }
}

impl Drop for Poll {
    fn drop(&mut self) {
        let mut polls = POLLS.get().write().unwrap_or_else(PoisonError::into_inner);
        polls.retain(|poll| !Arc::ptr_eq(poll, &self.shared));
    }
}

impl fmt::Debug for Poll {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kernel.fmt(formatter)
    }
}
