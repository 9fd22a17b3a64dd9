//! Copies of frames for `usnetd capture`. When the recorder falls behind, frames are missed; the
//! worker never waits for it.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use usnet_matcher::StackId;
use usnet_packet::{ParsedFrame, arp, ethernet};

use super::Fate;
use crate::nic::Frame;

/// How much memory the frames that wait for one recorder may take.
const MAX_BACKLOG: usize = 16 << 20;

/// Which frames to record.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Filter {
    pub(crate) port: Option<u16>,
    pub(crate) host: Option<IpAddr>,
}

impl Filter {
    fn admits(self, frame: &Frame<'_>) -> bool {
        let head = frame.head();
        let Some(layout) = frame.layout() else {
            return self.port.is_none() && self.host.is_none_or(|host| is_arp_about(head, host));
        };
        let parsed = ParsedFrame::new(head, layout);
        self.host
            .is_none_or(|host| [parsed.source(), parsed.destination()].contains(&host))
            && self.port.is_none_or(|port| {
                parsed
                    .ports()
                    .or(parsed.first_fragment_ports())
                    .is_some_and(|ports| ports.contains(&port))
            })
    }
}

fn is_arp_about(frame: &[u8], host: IpAddr) -> bool {
    let is_arp = ethernet::Header::parse(frame).is_some_and(|it| it.ether_type == ethernet::ARP);
    let message = arp::Message::parse(frame).filter(|_| is_arp);
    message.is_some_and(|it| host == it.sender || host == it.target)
}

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
    pub(crate) origin: Origin,
    pub(crate) fate: Fate,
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
    pub(crate) filter: Filter,
    pub(crate) records: Sender<Record>,
    pub(crate) progress: Arc<Progress>,
}

impl Capture {
    pub(super) fn has_ended(&self) -> bool {
        self.progress.ended.load(Relaxed)
    }

    pub(super) fn record(&self, time: Duration, origin: Origin, frame: &Frame<'_>, fate: Fate) {
        if !self.filter.admits(frame) {
            return;
        }
        if self.progress.backlog.load(Relaxed) > MAX_BACKLOG {
            self.progress.missed.fetch_add(1, Relaxed);
            return;
        }
        let mut bytes = vec![0; frame.len()];
        frame.copy_to(0, &mut bytes);
        self.progress
            .backlog
            .fetch_add(Record::cost(bytes.len()), Relaxed);
        let _ = self.records.send(Record {
            time,
            origin,
            fate,
            bytes,
        });
    }
}
