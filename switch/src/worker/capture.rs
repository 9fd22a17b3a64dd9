//! Copies of frames for `usnetd capture`. When the recorder falls behind, frames are missed; the
//! worker never waits for it.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use usnet_matcher::StackId;
use usnet_packet::{Layout, protocol};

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
        let Ok(layout) = Layout::parse(head, frame.len()) else {
            return self.port.is_none() && self.host.is_none_or(|host| is_arp_about(head, host));
        };
        let has_ports =
            matches!(layout.protocol(), protocol::TCP | protocol::UDP) && !layout.is_fragment();
        let ports = head
            .get(layout.transport_offset()..)
            .filter(|_| has_ports)
            .unwrap_or_default();
        self.host
            .is_none_or(|host| [layout.source(head), layout.destination(head)].contains(&host))
            && self.port.is_none_or(|port| {
                ports
                    .chunks(2)
                    .take(2)
                    .any(|bytes| bytes == port.to_be_bytes())
            })
    }
}

fn is_arp_about(frame: &[u8], host: IpAddr) -> bool {
    let IpAddr::V4(host) = host else {
        return false;
    };
    let (sender, target) = (frame.get(28..32), frame.get(38..42));
    frame.get(12..14) == Some(&[0x08, 0x06]) && [sender, target].contains(&Some(&host.octets()))
}

/// Where a frame entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Wire,
    Stack(StackId),
    /// The switch made it, or passed it from one worker to another.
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
