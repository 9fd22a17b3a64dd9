//! How tasks wait for a socket.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};

use ::tokio::io::Interest;
use ::tokio::sync::Notify;
use ::tokio::task::coop;
use rustix::io::Errno;

use super::pollers::{Latest, Pollers};
use super::reactor::Reactor;
use crate::engine::Direction;
use crate::engine::observers::Ready;
use crate::error::would_block;
use crate::runtime::Mode;

/// A socket whose readiness can be waited for.
pub(super) trait Readiness {
    /// Whether an event always follows a send that has found no room.
    const TELLS_OF_ROOM: bool = true;

    /// What the socket is ready for, if that includes something `wanted`. If not, this fails with
    /// `WouldBlock`, and the waker of `mode` hears of the next event in `direction`.
    fn readiness(&self, mode: Mode<'_>, direction: Direction, wanted: Ready) -> io::Result<Ready>;
}

/// A socket's tie to the runtime on which it was made.
pub(super) struct Registration {
    pub(super) reactor: Arc<Reactor>,
    waiters: OnceLock<(Arc<Waiters>, Waker)>,
    pub(super) readers: Pollers,
    pub(super) writers: Pollers,
}

/// The futures that wait on one socket. The engine knows them as one waker, so that a future which
/// is dropped leaves nothing behind.
#[derive(Default)]
struct Waiters {
    futures: Notify,
    /// How many events there have been.
    events: AtomicU64,
    cleared: [Cleared; 2],
}

/// One direction's readiness after a caller of `try_io` has found it of no use, as one does who
/// peeks for a whole header. It then counts as absent until the next event.
#[derive(Default)]
struct Cleared {
    until_event: AtomicU64,
    poller: Latest,
}

impl Waiters {
    fn is_cleared(&self, direction: Direction) -> bool {
        self.events.load(SeqCst) < self.cleared[direction as usize].until_event.load(SeqCst)
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.events.fetch_add(1, SeqCst);
        self.futures.notify_waiters();
        self.cleared
            .iter()
            .for_each(|cleared| cleared.poller.wake_now());
    }
}

impl Registration {
    pub(super) fn new(reactor: Arc<Reactor>) -> Self {
        Self {
            reactor,
            waiters: OnceLock::new(),
            readers: Pollers::default(),
            writers: Pollers::default(),
        }
    }

    fn waiters(&self) -> &(Arc<Waiters>, Waker) {
        self.waiters.get_or_init(|| {
            let waiters = Arc::<Waiters>::default();
            (waiters.clone(), waiters.into())
        })
    }

    /// Repeats `call` until it does not fail with `WouldBlock`.
    pub(super) async fn wait<T>(
        &self,
        mut call: impl FnMut(Mode<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        let (waiters, waker) = self.waiters();
        loop {
            coop::consume_budget().await;
            let woken = waiters.futures.notified();
            let result = call(Mode::Task(waker));
            if !would_block(&result) {
                return result;
            }
            woken.await;
        }
    }

    /// Waits until `socket` is ready for something in `interest`.
    pub(super) async fn ready(
        &self,
        socket: &impl Readiness,
        interest: Interest,
    ) -> io::Result<::tokio::io::Ready> {
        let ready = self.wait(|mode| self.ready_in(mode, socket, interest));
        ready.await.map(to_tokio)
    }

    fn ready_in(
        &self,
        mode: Mode<'_>,
        socket: &impl Readiness,
        interest: Interest,
    ) -> io::Result<Ready> {
        let (waiters, _) = self.waiters();
        let open = conditions(interest).filter(|&(direction, _)| !waiters.is_cleared(direction));
        let all_wanted = (open.clone()).fold(Ready::NONE, |all, (_, wanted)| all | wanted);
        for (direction, wanted) in open {
            let ready = socket.readiness(mode, direction, wanted);
            if !would_block(&ready) {
                return Ok(ready?.within(all_wanted));
            }
        }
        Err(Errno::AGAIN.into())
    }

    /// Polls for readiness in one direction.
    pub(super) fn poll_ready(
        &self,
        context: &mut Context<'_>,
        socket: &impl Readiness,
        direction: Direction,
    ) -> Poll<io::Result<()>> {
        if let Some((waiters, _)) = self.waiters.get()
            && waiters.is_cleared(direction)
        {
            let poller = &waiters.cleared[direction as usize].poller;
            drop(poller.replace(Some(context.waker().clone())));
            if waiters.is_cleared(direction) {
                return Poll::Pending;
            }
        }
        let (pollers, wanted) = match direction {
            Direction::Read => (&self.readers, Ready::READABLE),
            Direction::Write => (&self.writers, Ready::WRITABLE),
        };
        pollers.poll(context, |mode| {
            socket.readiness(mode, direction, wanted).map(drop)
        })
    }

    /// Makes `call` if `socket` is ready, and clears that readiness if it fails with `WouldBlock`.
    pub(super) fn try_io<T, S: Readiness>(
        &self,
        socket: &S,
        interest: Interest,
        call: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let (waiters, waker) = self.waiters();
        let next_event = waiters.events.load(SeqCst) + 1;
        // Asked for first, so that no event is missed between the look, the call and the clearing.
        for (direction, _) in conditions(interest) {
            let _ = socket.readiness(Mode::Task(waker), direction, Ready::NONE);
        }
        let ready = self.ready_in(Mode::Now, socket, interest)?;
        let result = call();
        // No event follows a close, so that is never cleared.
        if would_block(&result) && !ready.intersects(Ready::READ_CLOSED | Ready::WRITE_CLOSED) {
            for (direction, _) in conditions(interest) {
                if direction == Direction::Read || S::TELLS_OF_ROOM {
                    let cleared = &waiters.cleared[direction as usize];
                    cleared.until_event.fetch_max(next_event, SeqCst);
                }
            }
        }
        result
    }

    /// Makes `call` whenever `socket` is ready, until it does not fail with `WouldBlock`.
    pub(super) async fn async_io<T>(
        &self,
        socket: &impl Readiness,
        interest: Interest,
        mut call: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            self.ready(socket, interest).await?;
            let result = self.try_io(socket, interest, &mut call);
            if !would_block(&result) {
                return result;
            }
        }
    }
}

/// What satisfies `interest`, for each direction that it concerns. An error wakes readers.
fn conditions(interest: Interest) -> impl Iterator<Item = (Direction, Ready)> + Clone {
    let input = Ready::READABLE.when(interest.is_readable())
        | Ready::READ_CLOSED.when(interest.is_readable() || interest.is_priority())
        | Ready::ERROR.when(interest.is_error());
    let output = (Ready::WRITABLE | Ready::WRITE_CLOSED).when(interest.is_writable());
    let both = [(Direction::Read, input), (Direction::Write, output)];
    both.into_iter()
        .filter(|&(_, wanted)| wanted != Ready::NONE)
}

fn to_tokio(ready: Ready) -> ::tokio::io::Ready {
    use ::tokio::io::Ready as Theirs;
    let conditions = [
        (Ready::READABLE, Theirs::READABLE),
        (Ready::READ_CLOSED, Theirs::READ_CLOSED),
        (Ready::WRITABLE, Theirs::WRITABLE),
        (Ready::WRITE_CLOSED, Theirs::WRITE_CLOSED),
        (Ready::ERROR, Theirs::ERROR),
    ];
    (conditions.into_iter())
        .filter(|&(ours, _)| ready.intersects(ours))
        .fold(Theirs::EMPTY, |all, (_, theirs)| all | theirs)
}

/// Gives a socket with `inner` and `registration` fields the methods that wait for readiness.
macro_rules! readiness_methods {
    ($poll_readable:ident, $poll_writable:ident) => {
        /// Waits until the socket is ready for something in `interest`.
        pub async fn ready(&self, interest: Interest) -> io::Result<::tokio::io::Ready> {
            self.registration.ready(&self.inner, interest).await
        }

        /// Waits until it is worth trying to receive.
        pub async fn readable(&self) -> io::Result<()> {
            self.ready(Interest::READABLE).await.map(drop)
        }

        /// Waits until it is worth trying to send.
        pub async fn writable(&self) -> io::Result<()> {
            self.ready(Interest::WRITABLE).await.map(drop)
        }

        /// Polls for [`readable`](Self::readable).
        pub fn $poll_readable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
            (self.registration).poll_ready(context, &self.inner, Direction::Read)
        }

        /// Polls for [`writable`](Self::writable).
        pub fn $poll_writable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
            (self.registration).poll_ready(context, &self.inner, Direction::Write)
        }

        /// Makes `call` if the socket is ready for `interest`, and otherwise fails with
        /// `WouldBlock`. If `call` does, the socket counts as not ready until its next event.
        pub fn try_io<R>(
            &self,
            interest: Interest,
            call: impl FnOnce() -> io::Result<R>,
        ) -> io::Result<R> {
            self.registration.try_io(&self.inner, interest, call)
        }

        /// Waits for `interest` and makes `call`, until that does not fail with `WouldBlock`.
        pub async fn async_io<R>(
            &self,
            interest: Interest,
            call: impl FnMut() -> io::Result<R>,
        ) -> io::Result<R> {
            self.registration
                .async_io(&self.inner, interest, call)
                .await
        }
    };
}

pub(super) use readiness_methods;
