//! The sockets that are ready in one `Poll`: `epoll`'s ready list, in userspace.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;

use rustix::event::{EventfdFlags, eventfd};
use slab::Slab;

use super::Token;
use super::event::Event;
use crate::engine::observers::{Observer, Ready};

pub(super) struct Queue {
    list: Mutex<List>,
    /// Ends the loop's sleep.
    alarm: OwnedFd,
}

#[derive(Default)]
struct List {
    /// The next event of each registration, which gathers all that happens until it is taken.
    events: Slab<Event>,
    /// Keys of `events`, oldest first. Some may be stale.
    ready: VecDeque<usize>,
    sleep: Sleep,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Sleep {
    #[default]
    Awake,
    /// Awake, and the next sleep is called off.
    Prevented,
    Asleep,
    /// The alarm has been rung.
    Interrupted,
}

impl Queue {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            list: Mutex::default(),
            alarm: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        }))
    }

    pub(super) fn add(self: Arc<Self>, token: Token, wanted: Ready) -> Entry {
        let key = self.list().events.insert(Event::new(token, Ready::NONE));
        Entry {
            queue: self,
            key,
            wanted,
        }
    }

    /// Moves events to `into`, until it holds `limit`.
    pub(super) fn take(&self, into: &mut Vec<Event>, limit: usize) {
        let mut list = self.list();
        while into.len() < limit
            && let Some(key) = list.ready.pop_front()
        {
            if let Some(event) = list.events.get_mut(key)
                && event.ready != Ready::NONE
            {
                into.push(Event::from_stack(
                    event.token,
                    std::mem::take(&mut event.ready),
                ));
            }
        }
    }

    /// Runs `sleep`, which must end when the alarm is readable, unless there is work already.
    pub(super) fn sleep(&self, sleep: impl FnOnce(BorrowedFd<'_>)) {
        let mut list = self.list();
        if list.sleep == Sleep::Awake && list.ready.is_empty() {
            list.sleep = Sleep::Asleep;
            drop(list);
            sleep(self.alarm.as_fd());
            list = self.list();
        }
        if std::mem::take(&mut list.sleep) == Sleep::Interrupted {
            let _ = rustix::io::read(&self.alarm, &mut [0; 8]);
        }
    }

    fn interrupt(&self, list: &mut List) {
        if list.sleep == Sleep::Asleep {
            list.sleep = Sleep::Interrupted;
            // Only a full counter fails, and this one is read after every write.
            let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
        }
    }

    fn list(&self) -> MutexGuard<'_, List> {
        self.list.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for Queue {
    fn wake(self: Arc<Self>) {
        let mut list = self.list();
        match list.sleep {
            Sleep::Awake => list.sleep = Sleep::Prevented,
            _ => self.interrupt(&mut list),
        }
    }
}

/// One socket's place in a queue.
pub(super) struct Entry {
    queue: Arc<Queue>,
    key: usize,
    wanted: Ready,
}

impl Observer for Entry {
    fn notify(&self, changed: Ready, ready: Ready) {
        // As in `epoll`, a connection's end is reported whatever the interest.
        let changed = changed | ready.within(Ready::WRITE_CLOSED);
        if !changed.intersects(self.wanted) || !ready.intersects(self.wanted) {
            return;
        }
        let mut list = self.queue.list();
        let pending = &mut list.events[self.key].ready;
        let was_queued = *pending != Ready::NONE;
        *pending = *pending | ready.within(self.wanted);
        if !was_queued {
            list.ready.push_back(self.key);
            self.queue.interrupt(&mut list);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.queue.list().events.remove(self.key);
    }
}
