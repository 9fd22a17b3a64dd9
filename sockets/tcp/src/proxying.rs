//! What a proxy needs beyond the socket calls, to carry a connection on to a third party.
//!
//! A proxy has no listeners. It hands segments to [`Tcp::offer`](crate::Tcp::offer), and decides on
//! each [`Request`] when it has asked the third party. It then works on the connection's own
//! queues, so that data is held once.

use std::time::Duration;

use crate::segment::Header;
pub use crate::seq::Seq;
pub use crate::wheel::Wheel;
use crate::{ConnectionId, Error, Flow};

/// What became of a segment.
#[derive(Debug)]
#[non_exhaustive]
pub enum Offered {
    /// A connection took it.
    Accepted(ConnectionId),
    /// It was malformed, out of place in its connection, or for TIME-WAIT. It has been counted, and
    /// an answer may be waiting.
    Rejected,
    /// It asks for a new connection, and has had no answer.
    Request(Request),
    /// It belongs to no connection, and has had no answer.
    Unknown,
}

/// A peer's SYN.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) flow: Flow,
    pub(crate) syn: Header,
    /// The cookie that answered it, if that has come back.
    pub(crate) cookie: Option<Seq>,
}

impl Request {
    /// The connection that it asks for.
    pub fn flow(&self) -> Flow {
        self.flow
    }

    /// Its sequence number.
    pub fn seq(&self) -> Seq {
        self.syn.seq
    }
}

/// How far a connection has come in each direction.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Whether the handshake is under way.
    pub is_opening: bool,
    /// Whether it has left the network.
    pub is_over: bool,
    /// Why, if it failed.
    pub error: Option<Error>,
    /// How many bytes wait to be read.
    pub unread: u32,
    /// Whether the peer's FIN follows them.
    pub has_fin: bool,
    /// How many bytes were written and are not acknowledged.
    pub unacknowledged: u32,
    /// Whether the peer has acknowledged all, a FIN included.
    pub is_flushed: bool,
    /// How many more bytes should be written.
    pub room: u32,
    /// What `room` would be with nothing unacknowledged.
    pub send_buffer: u32,
    /// Whether the peer owes an acknowledgement: it has room for something that it lacks.
    pub is_awaited: bool,
    /// Whether a retransmission has timed out in an open window, with no progress since.
    pub is_overdue: bool,
    /// When the peer's last acceptable segment came.
    pub heard_at: Duration,
}
