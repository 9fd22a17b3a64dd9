//! A socket's tie to a registry.

use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};

use rustix::io::Errno;

use super::poll::queue_of;
use super::stand_in::StandIn;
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
        let (observer, has_loop): (Arc<dyn Observer>, _) = match queue_of(registry, stack) {
            Some((queue, drives)) => (Arc::new(queue.add(token, conditions(interests))), drives),
            None => (
                Arc::new(StandIn::new(registry, subject, token, interests)?),
                false,
            ),
        };
        (stack.runtime())
            .subscribe(has_loop, |engine| engine.observe(subject, observer.clone()))?;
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
