//! What a socket is ready for, and those who want to hear of every change.

#![cfg_attr(not(all(feature = "mio", feature = "tokio")), allow(dead_code))]

use std::io;
use std::ops::BitOr;
use std::sync::Arc;

use rustix::io::Errno;
use usnet_tcp::{ConnectionId, ListenerId, State, Tcp};

use super::{Connection, Engine};

/// A set of conditions, as `epoll` has them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Ready(u8);

impl Ready {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const READABLE: Self = Self(1);
    pub(crate) const WRITABLE: Self = Self(1 << 1);
    pub(crate) const READ_CLOSED: Self = Self(1 << 2);
    /// A hang-up: `epoll` tells that writing is closed only once reading is too.
    pub(crate) const WRITE_CLOSED: Self = Self(1 << 3);
    pub(crate) const ERROR: Self = Self(1 << 4);

    pub(crate) fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }

    pub(crate) fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub(crate) fn intersects(self, other: Self) -> bool {
        self.within(other) != Self::NONE
    }

    /// Fails with `WouldBlock` unless one of the `wanted` conditions holds.
    pub(crate) fn including(self, wanted: Self) -> io::Result<Self> {
        (self.intersects(wanted).then_some(self)).ok_or_else(|| Errno::AGAIN.into())
    }

    fn of_connection(tcp: &Tcp<Connection>, id: ConnectionId) -> Self {
        let is_over = tcp.state(id) == State::Closed;
        let is_read_closed = tcp.is_read_closed(id);
        Self::READABLE.when(tcp.is_readable(id))
            | Self::WRITABLE.when(tcp.is_writable(id))
            | Self::READ_CLOSED.when(is_read_closed)
            | Self::WRITE_CLOSED.when(is_read_closed && tcp.is_write_closed(id))
            | Self::ERROR.when(is_over && tcp.has_error(id))
    }
}

impl BitOr for Ready {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Unlike a waker, an observer stays until it is removed. It is called with the engine locked, so
/// it must not use a socket.
pub(crate) trait Observer: Send + Sync {
    /// Something has happened in the `changed` directions, and the socket is now `ready`.
    fn notify(&self, changed: Ready, ready: Ready);
}

/// A socket, as the engine knows it.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Connection(ConnectionId),
    /// A slot, and the listener on the link, if any.
    Listener(usize, Option<ListenerId>),
    /// A slot, and the binding on the link, if any.
    Datagrams(usize, Option<usize>),
}

impl Engine {
    /// A kernel socket counts as readable until a read has found it empty.
    pub(crate) fn readiness(&mut self, subject: Subject) -> Ready {
        match subject {
            Subject::Connection(id) => {
                if !self.tcp.is_writable(id) && self.tcp.state(id) == State::Connected {
                    // Room is announced only after a write has been refused.
                    let _ = self.tcp.write_with(id, |_| (0, ()));
                }
                Ready::of_connection(&self.tcp, id)
            }
            Subject::Listener(slot, id) => Ready::READABLE.when(
                self.slots[slot].kernel_ready || id.is_some_and(|id| self.tcp.can_accept(id)),
            ),
            Subject::Datagrams(slot, key) => {
                let binding = key.map(|key| &self.udp.bindings[key]);
                let has_error = binding.is_some_and(|it| it.error.is_some());
                let has_input = has_error || binding.is_some_and(|it| it.peek().is_some());
                let has_room = self.ip.has_room_for_datagram() && !self.ip.has_stalled_sender;
                Ready::READABLE.when(has_input || self.slots[slot].kernel_ready)
                    | Ready::WRITABLE.when(key.is_none() || has_room)
                    | Ready::ERROR.when(has_error)
            }
        }
    }

    /// Adds an observer, and tells it at once what the socket is ready for.
    pub(crate) fn observe(&mut self, subject: Subject, observer: Arc<dyn Observer>) {
        // A UDP socket hears of room only after a send has failed, so it is invited to try one.
        let is_udp = matches!(subject, Subject::Datagrams(..));
        let ready = self.readiness(subject) | Ready::WRITABLE.when(is_udp);
        observer.notify(ready, ready);
        if let Some(observers) = self.observers(subject) {
            observers.reserve_exact(1);
            observers.push(observer);
        }
    }

    pub(crate) fn forget(&mut self, subject: Subject, observer: &Arc<dyn Observer>) {
        if let Some(observers) = self.observers(subject) {
            observers.retain(|known| !Arc::ptr_eq(known, observer));
        }
    }

    fn observers(&mut self, subject: Subject) -> Option<&mut Vec<Arc<dyn Observer>>> {
        let waiters = match subject {
            Subject::Connection(id) => &mut self.tcp.context(id)?.waiters,
            Subject::Listener(slot, _) | Subject::Datagrams(slot, _) => {
                &mut self.slots[slot].waiters
            }
        };
        Some(&mut waiters.observers)
    }

    /// Tells a connection's observers that it has become readable, writable or both.
    pub(super) fn notify_observers(&mut self, id: ConnectionId, readable: bool, writable: bool) {
        let changed = Ready::READABLE.when(readable) | Ready::WRITABLE.when(writable);
        let ready = Ready::of_connection(&self.tcp, id);
        if let Some(connection) = self.tcp.context(id) {
            connection.waiters.notify(changed, ready);
        }
    }
}
