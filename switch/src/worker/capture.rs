//! Copies of frames for `usnetd capture`. When the recorder falls behind, frames are missed; the
//! worker never waits for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::time::Duration;

use usnet_matcher::{LinkId, StackId};

use super::{Fate, Selection, any_of};
use crate::nic::Frame;

/// How much memory the frames that wait for one recorder may take.
const MAX_BACKLOG: usize = 16 << 20;

/// Where a frame entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Wire,
    Stack(StackId),
    /// The switch built it.
    Switch,
}

pub(crate) struct Record {
    /// As the workers count it.
    pub(crate) time: Duration,
    pub(crate) link: LinkId,
    pub(crate) origin: Origin,
    pub(crate) fate: Fate,
    /// Of the whole frame, of which `bytes` are the start.
    pub(crate) len: usize,
    pub(crate) bytes: Vec<u8>,
}

impl Record {
    /// The memory that a record of a frame of `len` bytes takes.
    pub(crate) fn cost(len: usize) -> usize {
        size_of::<Self>() + len
    }
}

/// What the workers and a recorder share.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) backlog: AtomicUsize,
    pub(crate) missed: AtomicU64,
    pub(crate) ended: AtomicBool,
}

/// A worker's line to one recorder.
#[derive(Clone)]
pub(crate) struct Capture {
    pub(crate) selection: Selection,
    pub(crate) snap_length: usize,
    pub(crate) records: Sender<Record>,
    pub(crate) progress: Arc<Progress>,
}

impl Capture {
    pub(super) fn has_ended(&self) -> bool {
        self.progress.ended.load(Relaxed)
    }

    /// `copies` are the fates of the frame's copies, if it went to several receivers.
    pub(super) fn record(
        &mut self,
        time: Duration,
        link: LinkId,
        origin: Origin,
        frame: &Frame<'_>,
        fate: Fate,
        copies: &[Fate],
    ) {
        let fates = copies.iter().copied().chain([fate]);
        let is_on_link = any_of(&self.selection.links, |&wanted| wanted == link);
        if !is_on_link || !self.selection.admits(origin, frame, fates) {
            return;
        }
        if self.progress.backlog.load(Relaxed) > MAX_BACKLOG {
            self.progress.missed.fetch_add(1, Relaxed);
            return;
        }
        let mut bytes = vec![0; frame.len().min(self.snap_length)];
        frame.copy_to(0, &mut bytes);
        self.progress
            .backlog
            .fetch_add(Record::cost(bytes.len()), Relaxed);
        let _ = self.records.send(Record {
            time,
            link,
            origin,
            fate,
            len: frame.len(),
            bytes,
        });
    }
}
