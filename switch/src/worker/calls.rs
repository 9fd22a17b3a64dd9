//! How other threads reach a worker: with calls that it runs between two turns.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::Wake;

use super::Worker;

pub(super) type Call = Box<dyn FnOnce(&mut Worker) + Send>;

/// Ends a worker's sleep.
pub(super) struct Alarm(pub(super) mio::Waker);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        // A worker that has ended takes the daemon down; there is nobody else to tell.
        let _ = self.0.wake();
    }
}

/// The way to one worker.
#[derive(Clone)]
pub(crate) struct Handle {
    pub(super) calls: Sender<Call>,
    pub(super) alarm: std::task::Waker,
}

impl Handle {
    /// Runs `call` on the worker. Gives nothing if the worker has ended.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Option<T> {
        self.post(call).recv().ok()
    }

    /// [`Self::call`] without the wait, so that several workers can run theirs at once.
    pub(crate) fn post<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Receiver<T> {
        let (answer, answered) = mpsc::sync_channel(1);
        let _ = self
            .calls
            .send(Box::new(move |worker| drop(answer.send(call(worker)))));
        self.alarm.wake_by_ref();
        answered
    }
}
