//! Telling the owner how connections stand, at a cost that follows how many have changed.

use std::time::Duration;

use super::{ConnectionId, Entry, Holder, Tcp};
use crate::{Flow, TcpState};

/// How a connection stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Its addresses.
    pub flow: Flow,
    /// Its state.
    pub state: TcpState,
    /// Our oldest sequence number that is not acknowledged.
    pub snd_una: u32,
    /// Our first sequence number that was never sent. The one at which the peer accepts a reset
    /// lies from `snd_una` to this.
    pub snd_nxt: u32,
    /// The next sequence number that we expect, or 0 in SYN-SENT.
    pub rcv_nxt: u32,
    /// The smoothed round-trip time, once it has been measured.
    pub rtt: Option<Duration>,
    /// How many bytes were written and are not acknowledged.
    pub unacknowledged: u32,
    /// How many bytes wait to be read.
    pub unread: u32,
    /// How large `unacknowledged` may be at present.
    pub send_buffer: u32,
    /// How large `unread` may be at present.
    pub receive_buffer: u32,
    /// The most data that one of our segments holds, or 0 in SYN-SENT.
    pub mss: u32,
    /// The mean deviation of the round-trip time (RTTVAR).
    pub rtt_variance: Duration,
    /// How many bytes the peer has room for.
    pub snd_wnd: u32,
    /// How many bytes the peer has been offered room for.
    pub rcv_wnd: u32,
    /// The congestion window, in bytes.
    pub cwnd: u32,
    /// How many packets of data were sent again.
    pub retransmissions: u32,
    /// Whether it waits in a listener's queue.
    pub is_unaccepted: bool,
}

/// The new contents of one row in a table of connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The connection's [`ConnectionId::index`].
    pub index: usize,
    /// The connection, if there is a `status`. Use it only to get the [context](Tcp::context).
    pub id: Option<ConnectionId>,
    /// Nothing, if no connection with that index is on the network. TIME-WAIT does not count.
    pub status: Option<Status>,
}

/// A set of indices.
#[derive(Default)]
pub(super) struct Changed {
    is_listed: Vec<bool>,
    list: Vec<usize>,
}

impl Changed {
    #[inline]
    pub(super) fn insert(&mut self, index: usize) {
        if self.is_listed.get(index) != Some(&true) {
            self.add(index);
        }
    }

    fn add(&mut self, index: usize) {
        if index >= self.is_listed.len() {
            self.is_listed.resize(index + 1, false);
        }
        self.is_listed[index] = true;
        self.list.push(index);
    }

    fn pop(&mut self) -> Option<usize> {
        let index = self.list.pop()?;
        self.is_listed[index] = false;
        Some(index)
    }
}

impl<T> Entry<T> {
    fn status(&self) -> Status {
        Status {
            is_unaccepted: self.holder == Holder::Queue,
            ..self.connection.status()
        }
    }
}

impl<T: Default> Tcp<T> {
    /// How the connection stands, unless it is gone.
    pub fn status(&self, id: ConnectionId) -> Option<Status> {
        self.entry(id).map(Entry::status)
    }

    /// Takes a connection that may have changed since it was last reported, half-open and closing
    /// ones included. Call it until it is dry, after [`Self::transmit`], or never.
    pub fn next_change(&mut self) -> Option<Change> {
        let index = self.changed.pop()?;
        let entry = self.entries.get(index).filter(|entry| entry.is_routed);
        let status = entry.map(Entry::status);
        let id = entry.map(|entry| ConnectionId {
            index,
            serial: entry.serial,
        });
        Some(Change { index, id, status })
    }

    /// How many `connections` are on the network, and how many more in `time_wait`, by those names.
    #[inline]
    pub fn levels(&self) -> [(&'static str, u64); 2] {
        [
            ("connections", self.flows.len() as u64),
            ("time_wait", self.time_wait.len() as u64),
        ]
    }

    /// How many connections are in TIME-WAIT.
    pub fn time_wait_len(&self) -> usize {
        self.time_wait.len()
    }

    /// How much counts against [`Config::memory_limit`](crate::Config::memory_limit).
    pub fn memory_used(&self) -> usize {
        self.shared.pool.resident()
    }
}
