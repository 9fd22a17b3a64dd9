//! A socket's tie to a registry.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use super::poll::queue_of;
use super::unix::SourceFd;
use super::{Interest, Registry, Token};
use crate::engine::observers::{Observer, Ready, Subject};
use crate::runtime::Mode;
use crate::stack::Stack;

/// Empty while the socket is not registered.
#[derive(Default)]
pub(super) struct Registration(Option<Observation>);

struct Observation {
    stack: Stack,
    subject: Subject,
    observer: Arc<dyn Observer>,
    room_waker: OnceLock<Waker>,
}

impl Registration {
    pub(super) fn register(
        &mut self,
        (stack, subject): (&Stack, Subject),
        registry: &Registry,
        token: Token,
        interests: Interest,
    ) -> io::Result<()> {
        if self.0.is_some() {
            return Err(Errno::EXIST.into());
        }
        let observer: Arc<dyn Observer> = match queue_of(registry, stack) {
            Some(queue) => Arc::new(queue.add(token, conditions(interests))),
            None => Arc::new(Signals::new(registry, token, interests)?),
        };
        (stack.runtime()).subscribe(|engine| engine.observe(subject, observer.clone()))?;
        self.0 = Some(Observation {
            stack: stack.clone(),
            subject,
            observer,
            room_waker: OnceLock::new(),
        });
        Ok(())
    }

    pub(super) fn deregister(&mut self) -> io::Result<()> {
        self.0.take().map(drop).ok_or_else(|| Errno::NOENT.into())
    }

    /// A socket that will hear of local peers by an event need not ask the kernel on every call.
    pub(super) fn mode(&self) -> Mode<'static> {
        self.0.as_ref().map_or(Mode::Now, |_| Mode::Observed)
    }

    /// A waker that reports the socket as writable.
    pub(super) fn room_waker(&self) -> Option<&Waker> {
        let observation = self.0.as_ref()?;
        let new = || Arc::new(Room(Arc::downgrade(&observation.observer))).into();
        Some(observation.room_waker.get_or_init(new))
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        let runtime = self.stack.runtime();
        if !runtime.is_inherited() {
            runtime.inspect(|engine| engine.forget(self.subject, &self.observer));
        }
    }
}

/// What `epoll` reports for these interests.
fn conditions(interests: Interest) -> Ready {
    (Ready::READABLE | Ready::READ_CLOSED).when(interests.is_readable())
        | Ready::WRITABLE.when(interests.is_writable())
        | Ready::WRITE_CLOSED
        | Ready::ERROR
}

struct Room(Weak<dyn Observer>);

impl Wake for Room {
    fn wake(self: Arc<Self>) {
        if let Some(observer) = self.0.upgrade() {
            observer.notify(Ready::WRITABLE, Ready::WRITABLE);
        }
    }
}

/// An eventfd for each direction, which stand for the socket in mio's own `Poll`.
///
/// Every write to an eventfd is a readable edge, and every read a writable one.
struct Signals {
    readable: Option<OwnedFd>,
    writable: Option<OwnedFd>,
}

impl Signals {
    /// An eventfd with this count is not writable, as a socket that still connects must not be.
    const FULL: u64 = u64::MAX - 1;

    fn new(registry: &Registry, token: Token, interests: Interest) -> io::Result<Self> {
        let signal = |interest, count: u64| -> io::Result<OwnedFd> {
            let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            rustix::io::write(&signal, &count.to_ne_bytes())?;
            registry.register(&mut SourceFd(&signal.as_raw_fd()), token, interest)?;
            Ok(signal)
        };
        let readable = (interests.is_readable()).then(|| signal(Interest::READABLE, 0));
        let writable = (interests.is_writable()).then(|| signal(Interest::WRITABLE, Self::FULL));
        Ok(Self {
            readable: readable.transpose()?,
            writable: writable.transpose()?,
        })
    }
}

impl Observer for Signals {
    fn notify(&self, changed: Ready, ready: Ready) {
        // Only a full counter fails, and the read then empties it.
        let add_one = |signal| rustix::io::write(signal, &1u64.to_ne_bytes());
        let happened = |condition| changed.within(ready).intersects(condition);
        if let (Some(signal), true) = (&self.readable, happened(Ready::READABLE)) {
            let _ = add_one(signal);
        }
        if let (Some(signal), true) = (&self.writable, happened(Ready::WRITABLE)) {
            let _ = add_one(signal);
            let _ = rustix::io::read(signal, &mut [0; 8]);
        }
    }
}
