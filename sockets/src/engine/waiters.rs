//! Who waits for a socket.

use std::sync::Arc;
use std::task::Waker;

use usnet_tcp::ConnectionId;

use super::observers::{Observer, Ready};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// What a call waits for.
#[derive(Clone, Copy)]
pub(crate) enum Interest {
    Connection(ConnectionId, Direction),
    /// A listener, a UDP socket or a kernel socket.
    Slot(usize, Direction),
    /// The next connection or datagram of a slot, for a thread. Only one is woken, and it calls
    /// `wake_readers` if it leaves any behind. A task cannot promise that, as it may be cancelled.
    Turn(usize),
    /// Room on the channel.
    Room,
    Anything,
}

/// Any number of threads and tasks, each woken once.
#[derive(Default)]
pub(crate) struct Waiters(Vec<Waker>);

impl Waiters {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn add(&mut self, waker: &Waker) {
        if !self.0.iter().any(|known| known.will_wake(waker)) {
            self.0.reserve_exact(usize::from(self.0.capacity() == 0));
            self.0.push(waker.clone());
        }
    }

    /// Only for a thread's waker: dropping a task's could drop sockets, under the lock.
    pub(crate) fn remove(&mut self, waker: &Waker) {
        self.0.retain(|known| !known.will_wake(waker));
    }

    pub(crate) fn wake(&mut self, woken: &mut Vec<Waker>) {
        woken.append(&mut self.0);
    }
}

#[derive(Default)]
pub(crate) struct BothWays {
    pub(crate) readers: Waiters,
    pub(crate) writers: Waiters,
    pub(super) observers: Vec<Arc<dyn Observer>>,
}

impl BothWays {
    pub(crate) fn of(&mut self, direction: Direction) -> &mut Waiters {
        match direction {
            Direction::Read => &mut self.readers,
            Direction::Write => &mut self.writers,
        }
    }

    pub(crate) fn wake(&mut self, woken: &mut Vec<Waker>) {
        self.readers.wake(woken);
        self.writers.wake(woken);
    }

    pub(super) fn notify(&self, changed: Ready, ready: Ready) {
        for observer in &self.observers {
            observer.notify(changed, ready);
        }
    }
}

/// The waiters of a socket that is no TCP connection of ours.
#[derive(Default)]
pub(crate) struct Slot {
    pub(crate) waiters: BothWays,
    pub(crate) turns: Waiters,
    /// Whether its kernel socket may have something to read, which saves asking the kernel.
    pub(crate) kernel_ready: bool,
}

impl Slot {
    /// Wakes every task, and the thread that came last, whose caches are warmest.
    pub(crate) fn wake_readers(&mut self, woken: &mut Vec<Waker>) {
        self.waiters.readers.wake(woken);
        self.waiters.notify(Ready::READABLE, Ready::READABLE);
        woken.extend(self.turns.0.pop());
    }

    pub(crate) fn wake(&mut self, woken: &mut Vec<Waker>) {
        self.wake_readers(woken);
        self.waiters.writers.wake(woken);
    }
}
