//! The task that drives a stack for a runtime's sockets.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::Poll;

use ::tokio::runtime::{self, Handle};
use ::tokio::task::{self, AbortHandle};

use crate::error::Error;
use crate::runtime::event_loop::{EventLoop, Turn};
use crate::runtime::process::ProcessLocal;
use crate::stack::Stack;

static REACTORS: ProcessLocal<Mutex<Vec<Weak<Reactor>>>> = ProcessLocal::new();

/// The task that drives one stack on one runtime. It ends with the last socket.
pub(super) struct Reactor {
    runtime: runtime::Id,
    stack: Stack,
    task: AbortHandle,
}

impl Reactor {
    pub(super) fn current(stack: &Stack) -> io::Result<Arc<Self>> {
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
