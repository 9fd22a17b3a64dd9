//! Readiness events, from the kernel and from the stack alike.

use std::{fmt, slice};

pub use ::mio::event::Source;

use super::Token;
use crate::engine::observers::Ready;

/// The readiness of one source, with the methods of [`mio::event::Event`].
#[derive(Clone)]
pub struct Event {
    pub(super) token: Token,
    pub(super) ready: Ready,
    is_priority: bool,
}

impl Event {
    pub(super) fn new(token: Token, ready: Ready) -> Self {
        Self {
            token,
            ready,
            is_priority: false,
        }
    }

    /// Reads the flags as mio reads those of `epoll`: a hang-up closes both directions, and an error
    /// the writing one.
    pub(super) fn from_stack(token: Token, ready: Ready) -> Self {
        let read_closed = Ready::READ_CLOSED.when(ready.intersects(Ready::WRITE_CLOSED));
        let write_closed = Ready::WRITE_CLOSED.when(ready.intersects(Ready::ERROR));
        Self::new(token, ready | read_closed | write_closed)
    }

    pub(super) fn from_kernel(event: &::mio::event::Event) -> Self {
        Self {
            token: event.token(),
            ready: Ready::READABLE.when(event.is_readable())
                | Ready::WRITABLE.when(event.is_writable())
                | Ready::READ_CLOSED.when(event.is_read_closed())
                | Ready::WRITE_CLOSED.when(event.is_write_closed())
                | Ready::ERROR.when(event.is_error()),
            is_priority: event.is_priority(),
        }
    }

    /// The token with which the source was registered.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Whether a read or an accept is worth trying.
    pub fn is_readable(&self) -> bool {
        self.ready.intersects(Ready::READABLE)
    }

    /// Whether a write is worth trying, or a connect has ended.
    pub fn is_writable(&self) -> bool {
        self.ready.intersects(Ready::WRITABLE)
    }

    /// Whether the source is known to have failed.
    pub fn is_error(&self) -> bool {
        self.ready.intersects(Ready::ERROR)
    }

    /// Whether reads are known to reach the end of the stream.
    pub fn is_read_closed(&self) -> bool {
        self.ready.intersects(Ready::READ_CLOSED)
    }

    /// Whether writes are known to fail.
    pub fn is_write_closed(&self) -> bool {
        self.ready.intersects(Ready::WRITE_CLOSED)
    }

    /// Whether a kernel descriptor has urgent data.
    pub fn is_priority(&self) -> bool {
        self.is_priority
    }

    /// Whether asynchronous I/O has completed, which Linux never reports.
    pub fn is_aio(&self) -> bool {
        false
    }

    /// Whether list I/O has completed, which Linux never reports.
    pub fn is_lio(&self) -> bool {
        false
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Event"))
            .field("token", &self.token)
            .field("readable", &self.is_readable())
            .field("writable", &self.is_writable())
            .field("error", &self.is_error())
            .field("read_closed", &self.is_read_closed())
            .field("write_closed", &self.is_write_closed())
            .field("priority", &self.is_priority)
            .finish()
    }
}

/// The events of one [`poll`](super::Poll::poll), with the methods of [`mio::Events`].
#[derive(Debug)]
pub struct Events {
    pub(super) list: Vec<Event>,
    pub(super) from_kernel: ::mio::Events,
}

/// An iterator over [`Events`].
pub type Iter<'a> = slice::Iter<'a, Event>;

impl Events {
    /// Room for `capacity` events. Those that do not fit are kept for the next poll.
    pub fn with_capacity(capacity: usize) -> Self {
        Self {
            list: Vec::with_capacity(capacity),
            from_kernel: ::mio::Events::with_capacity(capacity),
        }
    }

    /// The most events that one poll gives.
    pub fn capacity(&self) -> usize {
        self.from_kernel.capacity()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// The events.
    pub fn iter(&self) -> Iter<'_> {
        self.list.iter()
    }

    /// Removes them all, as each poll does first.
    pub fn clear(&mut self) {
        self.list.clear();
    }
}

impl<'a> IntoIterator for &'a Events {
    type Item = &'a Event;
    type IntoIter = Iter<'a>;

    fn into_iter(self) -> Iter<'a> {
        self.iter()
    }
}
