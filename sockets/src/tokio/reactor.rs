//! How tasks wait for sockets, and the task that drives the stack for them.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::task::{Poll, Wake, Waker};

use ::tokio::io::{Interest, Ready};
use ::tokio::runtime::{self, Handle};
use ::tokio::sync::Notify;
use ::tokio::task::{self, AbortHandle, coop};

use super::pollers::Pollers;
use crate::engine::observers;
use crate::error::{Error, would_block};
use crate::runtime::Mode;
use crate::runtime::event_loop::{EventLoop, Turn};
use crate::runtime::process::ProcessLocal;
use crate::stack::Stack;

static REACTORS: ProcessLocal<Mutex<Vec<Weak<Reactor>>>> = ProcessLocal::new();

/// The task that drives one stack on one runtime. It ends with the last socket.
struct Reactor {
    runtime: runtime::Id,
    stack: Stack,
    task: AbortHandle,
}

impl Reactor {
    fn current(stack: &Stack) -> io::Result<Arc<Self>> {
        if !stack.runtime().settings.background_thread {
            return Err(Error::Settings("Tokio's sockets need the background thread").into());
        }
        let runtime = Handle::try_current().map_err(io::Error::other)?;
        let mut reactors = REACTORS
            .get()
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        reactors.retain(|reactor| reactor.strong_count() > 0);
        let known = reactors.iter().filter_map(Weak::upgrade).find(|known| {
            known.runtime == runtime.id() && std::ptr::eq(known.stack.runtime(), stack.runtime())
        });
        Ok(known.unwrap_or_else(|| {
            let reactor = Arc::new(Self {
                runtime: runtime.id(),
                stack: stack.clone(),
                task: (runtime.spawn(drive(EventLoop::new(stack.clone())))).abort_handle(),
            });
            reactors.push(Arc::downgrade(&reactor));
            reactor
        }))
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn drive(mut event_loop: EventLoop<Stack>) {
    while let Ok(turn) = event_loop.turn() {
        match turn {
            Turn::Busy => {}
            Turn::Idle => event_loop.yield_now(),
            Turn::Sleep => {
                rest(&event_loop).await;
                continue;
            }
        }
        // Tokio resumes a task that yields after the others that are ready, and after its own I/O.
        task::yield_now().await;
    }
}

async fn rest(event_loop: &EventLoop<Stack>) {
    let mut has_rested = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_rested, true) {
            return Poll::Ready(());
        }
        event_loop.rest(context.waker());
        Poll::Pending
    })
    .await;
}

/// A socket's tie to the runtime on which it was made.
pub(super) struct Registration {
    _reactor: Arc<Reactor>,
    waiters: OnceLock<(Arc<Waiters>, Waker)>,
    pub(super) readers: Pollers,
    pub(super) writers: Pollers,
}

/// The futures that wait on one socket. The engine knows them as one waker, so that a future which
/// is dropped leaves nothing behind.
#[derive(Default)]
struct Waiters(Notify);

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.0.notify_waiters();
    }
}

impl Registration {
    pub(super) fn new(stack: &Stack) -> io::Result<Self> {
        Ok(Self {
            _reactor: Reactor::current(stack)?,
            waiters: OnceLock::new(),
            readers: Pollers::default(),
            writers: Pollers::default(),
        })
    }

    /// Repeats `call` until it does not fail with `WouldBlock`.
    pub(super) async fn wait<T>(
        &self,
        mut call: impl FnMut(Mode<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        let (waiters, waker) = self.waiters.get_or_init(|| {
            let waiters = Arc::<Waiters>::default();
            (waiters.clone(), waiters.into())
        });
        loop {
            coop::consume_budget().await;
            let woken = waiters.0.notified();
            let result = call(Mode::Task(waker));
            if !would_block(&result) {
                return result;
            }
            woken.await;
        }
    }

    /// Waits until `ready_in` succeeds for a condition in `interest`.
    pub(super) async fn ready(
        &self,
        interest: Interest,
        ready_in: impl Fn(Mode<'_>, observers::Ready) -> io::Result<observers::Ready>,
    ) -> io::Result<Ready> {
        let (reads, writes) = (interest.is_readable(), interest.is_writable());
        let input = observers::Ready::READABLE.when(reads)
            | observers::Ready::ERROR.when(interest.is_error());
        let output = observers::Ready::WRITABLE;
        let ready = self.wait(|mode| match (reads || interest.is_error(), writes) {
            (true, true) => match ready_in(mode, input) {
                unread if would_block(&unread) => ready_in(mode, output),
                ready => ready,
            },
            (false, true) => ready_in(mode, output),
            (_, false) => ready_in(mode, input),
        });
        let ready = ready.await?;
        let conditions = [
            (reads, observers::Ready::READABLE, Ready::READABLE),
            (reads, observers::Ready::READ_CLOSED, Ready::READ_CLOSED),
            (writes, observers::Ready::WRITABLE, Ready::WRITABLE),
            (writes, observers::Ready::WRITE_CLOSED, Ready::WRITE_CLOSED),
            (interest.is_error(), observers::Ready::ERROR, Ready::ERROR),
        ];
        Ok((conditions.into_iter())
            .filter(|&(wanted, ours, _)| wanted && ready.intersects(ours))
            .fold(Ready::EMPTY, |all, (.., theirs)| all | theirs))
    }
}
