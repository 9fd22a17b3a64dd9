//! The task that drives a stack for a runtime's sockets.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::panic::{self, RefUnwindSafe};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::Poll;

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;
use ::tokio::runtime::{self, Handle};
use ::tokio::task::{self, AbortHandle};
use rustix::io::Errno;

use crate::error::Error;
use crate::runtime::PATIENCE;
use crate::runtime::event_loop::{EventLoop, Turn};
use crate::runtime::process::ProcessLocal;
use crate::stack::Stack;
use crate::tcp::BATCHES;
use crate::way::RouteUnknown;

/// A runtime, and the address of a stack.
type Key = (runtime::Id, usize);
type Reactors = Vec<(Key, Weak<Reactor>)>;

static REACTORS: ProcessLocal<Mutex<Reactors>> = ProcessLocal::new();

/// The task that drives one stack on one runtime. It ends with the last socket.
pub(super) struct Reactor {
    runtime: runtime::Id,
    stack: Stack,
    task: AbortHandle,
    /// Held while source ports are fetched, so that a burst of connects fetches them once.
    fetching: Arc<::tokio::sync::Mutex<()>>,
}

// The mutex guards no data, so a panic cannot leave it half changed.
impl RefUnwindSafe for Reactor {}

impl Reactor {
    pub(super) fn current(stack: &Stack) -> io::Result<Arc<Self>> {
        if !stack.runtime().settings.background_thread {
            return Err(Error::Settings("Tokio's sockets need the background thread").into());
        }
        let runtime = Handle::try_current().map_err(io::Error::other)?;
        let key = (runtime.id(), std::ptr::from_ref(stack.runtime()).addr());
        let mut reactors = (REACTORS.get().lock()).unwrap_or_else(PoisonError::into_inner);
        reactors.retain(|(_, reactor)| reactor.strong_count() > 0);
        // Another stack's is never upgraded, because dropping that could wait for its peers.
        let mut ours = reactors.iter().filter(|(known, _)| *known == key);
        if let Some(known) = ours.find_map(|(_, reactor)| reactor.upgrade()) {
            return Ok(known);
        }
        let task = drive(
            EventLoop::new(stack.clone()),
            stack.runtime().settings.tokio_io,
        );
        let reactor = Arc::new(Self {
            runtime: runtime.id(),
            stack: stack.clone(),
            task: runtime.spawn(task).abort_handle(),
            fetching: Arc::default(),
        });
        reactors.push((key, Arc::downgrade(&reactor)));
        Ok(reactor)
    }

    /// The reactor of the same stack for the caller's runtime. Mostly that is this one, and then no
    /// lock is taken that shards would share.
    pub(super) fn on_current_runtime(self: &Arc<Self>) -> io::Result<Arc<Self>> {
        match Handle::try_current() {
            Ok(runtime) if runtime.id() == self.runtime => Ok(self.clone()),
            _ => Self::current(&self.stack),
        }
    }

    /// Repeats `start` while it fails with `WouldBlock` for lack of source ports. Those come from
    /// the daemon, which may be slow, so a blocking thread fetches them.
    pub(super) async fn with_source_ports<T>(
        self: &Arc<Self>,
        start: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        let mut turn = None;
        // Only every other round fetches. The one before it sees whether another task just has.
        let mut batches = 0;
        while batches <= BATCHES {
            let lacks_route = match start() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    error.get_ref().is_some_and(|it| it.is::<RouteUnknown>())
                }
                started => return started,
            };
            let Some(held) = turn.take() else {
                turn = Some(self.fetching.clone().lock_owned().await);
                continue;
            };
            batches += usize::from(!lacks_route);
            let reactor = self.clone();
            let fetch = move || match lacks_route {
                true => (reactor.stack.await_routes(PATIENCE), held),
                false => (reactor.stack.add_source_ports(PATIENCE), held),
            };
            task::spawn_blocking(fetch).await?.0?;
        }
        Err(Errno::ADDRNOTAVAIL.into())
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn drive(mut event_loop: EventLoop<Stack>, has_io: Option<bool>) {
    let doorbell = event_loop.watch_doorbell(|doorbell| register(doorbell, has_io));
    while let Ok(turn) = event_loop.turn() {
        match turn {
            Turn::Busy => {}
            Turn::Idle => event_loop.yield_now(),
            Turn::Sparse | Turn::Sleep => {
                rest(&event_loop, doorbell.as_ref()).await;
                continue;
            }
        }
        // Tokio resumes a task that yields after the others that are ready, and after its own I/O.
        task::yield_now().await;
    }
}

/// Has the runtime's own sleep end when the doorbell rings, unless it was built without I/O.
#[allow(
    deprecated,
    reason = "it is unsound only for a descriptor that is not owned"
)]
fn register(doorbell: BorrowedFd<'_>, has_io: Option<bool>) -> Option<AsyncFd<OwnedFd>> {
    thread_local! {
        /// Tokio tells that a runtime has no I/O only by a panic, and one message of that is enough.
        static WITHOUT_IO: Cell<Option<runtime::Id>> = const { Cell::new(None) };
    }
    let runtime = Some(Handle::current().id());
    if !has_io.unwrap_or(cfg!(panic = "unwind") && WITHOUT_IO.get() != runtime) {
        return None;
    }
    let doorbell = doorbell.try_clone_to_owned().ok()?;
    let register = || AsyncFd::with_interest(doorbell, Interest::READABLE).ok();
    let registered = panic::catch_unwind(register);
    registered.inspect_err(|_| WITHOUT_IO.set(runtime)).ok()?
}

async fn rest(event_loop: &EventLoop<Stack>, doorbell: Option<&AsyncFd<OwnedFd>>) {
    let mut has_rested = false;
    poll_fn(|context| {
        // A ring from before the doorbell is armed is stale, and the turn answers any later one.
        while let Some(Poll::Ready(Ok(mut rung))) = doorbell.map(|it| it.poll_read_ready(context)) {
            rung.clear_ready();
        }
        if std::mem::replace(&mut has_rested, true) {
            return Poll::Ready(());
        }
        event_loop.rest(context.waker());
        Poll::Pending
    })
    .await;
}
