//! A thread that sleeps on descriptors, and ends with its handle.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use crate::sandbox::{self, Role};

/// Dropping it stops the thread, and waits for it.
pub(super) struct Background {
    alarm: Arc<Alarm>,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    pub(super) fn spawn(
        name: &str,
        body: impl FnOnce(&Alarm) + Send + 'static,
    ) -> io::Result<Self> {
        let alarm = Arc::new(Alarm {
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            is_stopped: AtomicBool::new(false),
        });
        let theirs = Arc::clone(&alarm);
        let builder = thread::Builder::new().name(name.into());
        let thread = Some(builder.spawn(move || {
            sandbox::confine(Role::Card);
            body(&theirs);
        })?);
        Ok(Self { alarm, thread })
    }

    pub(super) fn wake(&self) {
        // It fails only when the counter is full, which wakes the thread as well.
        let _ = rustix::io::write(&self.alarm.bell, &1u64.to_ne_bytes());
    }

    pub(super) fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.alarm.is_stopped.store(true, Ordering::Release);
        self.wake();
        if let Some(thread) = self.thread.take() {
            // A panic has been reported where it happened.
            let _ = thread.join();
        }
    }
}

/// The thread's end of a [`Background`].
pub(super) struct Alarm {
    bell: OwnedFd,
    is_stopped: AtomicBool,
}

impl Alarm {
    /// Sleeps until a descriptor is readable, the time is up or the thread is woken. Returns false
    /// when it is to end.
    pub(super) fn sleep(&self, watched: &[BorrowedFd<'_>], timeout: Option<Duration>) -> bool {
        let all = [self.bell.as_fd()]
            .into_iter()
            .chain(watched.iter().copied());
        let mut all: Vec<_> = all
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        // An interrupted sleep is only a short one.
        if poll(&mut all, timeout.as_ref()).is_ok() && !all[0].revents().is_empty() {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
        !self.is_stopped.load(Ordering::Acquire)
    }
}
