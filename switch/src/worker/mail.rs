//! How other threads reach a worker: calls from the control thread, and batches of frames from
//! other workers. Neither takes a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};

use usnet_matcher::{StackId, Ticket};
use usnet_packet::Offload;

use super::{Loss, Worker};
use crate::nic::Frame;

/// The batches that one worker may have on their way to another.
const BATCHES_IN_FLIGHT: usize = 32;
/// A batch is closed once it holds this many bytes.
const BATCH_BYTES: usize = 128 * 1024;

pub(super) enum Mail {
    Call(Box<dyn FnOnce(&mut Worker) + Send>),
    Frames(Batch),
}

/// Wakes a worker, with a system call only if it sleeps.
struct Alarm {
    asleep: AtomicBool,
    waker: mio::Waker,
}

/// The sending side of a worker's mailbox.
#[derive(Clone)]
pub(crate) struct Handle {
    mail: Sender<Mail>,
    alarm: Arc<Alarm>,
}

impl Handle {
    /// Runs `call` on the worker, between two turns. Gives nothing if the worker has ended.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Option<T> {
        let (answer, answered) = mpsc::sync_channel(1);
        self.post(Mail::Call(Box::new(move |worker| {
            drop(answer.send(call(worker)))
        })));
        answered.recv().ok()
    }

    fn post(&self, mail: Mail) {
        // A worker that has ended takes the daemon down; there is nobody else to tell.
        let _ = self.mail.send(mail);
        fence(Ordering::SeqCst);
        if self.alarm.asleep.load(Ordering::Relaxed)
            && self.alarm.asleep.swap(false, Ordering::Relaxed)
        {
            let _ = self.alarm.waker.wake();
        }
    }
}

/// The receiving side.
pub(super) struct Mailbox {
    mail: Receiver<Mail>,
    alarm: Arc<Alarm>,
    seen_early: Option<Mail>,
}

pub(super) fn mailbox(waker: mio::Waker) -> (Handle, Mailbox) {
    let (sender, mail) = mpsc::channel();
    let asleep = AtomicBool::new(false);
    let alarm = Arc::new(Alarm { asleep, waker });
    let handle = Handle {
        mail: sender,
        alarm: Arc::clone(&alarm),
    };
    (
        handle,
        Mailbox {
            mail,
            alarm,
            seen_early: None,
        },
    )
}

impl Mailbox {
    pub(super) fn take(&mut self) -> Option<Mail> {
        self.seen_early.take().or_else(|| self.mail.try_recv().ok())
    }

    /// Asks to be woken by the next mail. Returns false if some waits already.
    pub(super) fn arm(&mut self) -> bool {
        self.alarm.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.seen_early = self.take();
        self.seen_early.is_none()
    }

    pub(super) fn disarm(&self) {
        self.alarm.asleep.store(false, Ordering::Relaxed);
    }
}

/// What goes with a frame that is handed to another worker.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub(super) to: StackId,
    pub(super) ticket: Ticket,
    pub(super) offload: Offload,
    len: usize,
}

/// Frames for another worker. It returns to its sender, so its memory is allocated once.
pub(super) struct Batch {
    bytes: Vec<u8>,
    labels: Vec<Label>,
    home: SyncSender<Batch>,
}

impl Batch {
    pub(super) fn unpack(mut self, mut each: impl FnMut(Label, &[u8])) {
        let mut rest = &self.bytes[..];
        for label in self.labels.drain(..) {
            each(label, rest.split_off(..label.len).unwrap_or_default());
        }
        self.bytes.clear();
        let _ = self.home.clone().try_send(self);
    }
}

/// One worker's way to another.
pub(super) struct Courier {
    worker: Handle,
    open: Option<Batch>,
    spares: Receiver<Batch>,
}

impl Courier {
    pub(super) fn new(worker: Handle) -> Self {
        let (home, spares) = mpsc::sync_channel(BATCHES_IN_FLIGHT);
        for _ in 0..BATCHES_IN_FLIGHT {
            let (bytes, labels) = (Vec::new(), Vec::new());
            let _ = home.try_send(Batch {
                bytes,
                labels,
                home: home.clone(),
            });
        }
        Self {
            worker,
            open: None,
            spares,
        }
    }

    pub(super) fn push(
        &mut self,
        to: StackId,
        ticket: Ticket,
        frame: &Frame<'_>,
    ) -> Result<(), Loss> {
        let batch = match &mut self.open {
            Some(batch) => batch,
            none => none.insert(self.spares.try_recv().map_err(|_| Loss::WorkerBusy)?),
        };
        let (start, len, offload) = (batch.bytes.len(), frame.len(), frame.offload());
        batch.bytes.resize(start + len, 0);
        frame.copy_to(0, &mut batch.bytes[start..]);
        batch.labels.push(Label {
            to,
            ticket,
            offload,
            len,
        });
        if batch.bytes.len() >= BATCH_BYTES {
            self.post();
        }
        Ok(())
    }

    /// Ends a turn. With the last spare gone, the batch stays open so that later turns fill it;
    /// the result tells whether one does.
    pub(super) fn flush(&mut self) -> bool {
        if self
            .open
            .as_ref()
            .is_some_and(|batch| !batch.labels.is_empty())
        {
            let Ok(next) = self.spares.try_recv() else {
                return true;
            };
            self.post();
            self.open = Some(next);
        }
        false
    }

    fn post(&mut self) {
        if let Some(batch) = self.open.take() {
            self.worker.post(Mail::Frames(batch));
        }
    }
}
