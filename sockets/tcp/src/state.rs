//! The states of a connection, and the events that lead from one to the next (RFC 9293, 3.3.2).
//!
//! ```text
//!  SYN-SENT ──▶ ESTABLISHED ◀── SYN-RECEIVED
//!         close │         │ FIN
//!               ▼         ▼
//!      FIN-WAIT-1 ─┐     CLOSE-WAIT
//!           ACK │  │ FIN       │ close
//!               ▼  ▼           ▼
//!     FIN-WAIT-2   CLOSING   LAST-ACK
//!           FIN │  │ ACK       │ ACK
//!               ▼  ▼           ▼
//!            TIME-WAIT       CLOSED
//! ```
//!
//! A reset or a timeout leads from any state to CLOSED. LISTEN is a listener, not a connection.

use std::fmt;

/// The state of a connection, as RFC 9293 names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcpState {
    /// Our SYN waits for the peer's.
    SynSent,
    /// We have the peer's SYN, and ours waits for its acknowledgement.
    SynReceived,
    /// Both directions are open.
    Established,
    /// We have closed, and our FIN is not acknowledged.
    FinWait1,
    /// Our FIN is acknowledged, and the peer has not closed.
    FinWait2,
    /// The peer has closed, and we have not.
    CloseWait,
    /// We closed and then the peer did, and our FIN is not acknowledged.
    Closing,
    /// The peer closed and then we did, and our FIN is not acknowledged.
    LastAck,
    /// Both have closed, and the peer may yet repeat its FIN.
    TimeWait,
    /// There is no connection any more.
    Closed,
}

impl TcpState {
    /// The state once the owner has no more to send (RFC 9293, 3.10.4).
    pub(crate) fn after_close(self) -> Self {
        match self {
            Self::Established => Self::FinWait1,
            Self::CloseWait => Self::LastAck,
            other => other,
        }
    }

    /// The state once our FIN is acknowledged (RFC 9293, 3.10.7.4, fifth step).
    pub(crate) fn after_ack_of_fin(self) -> Self {
        match self {
            Self::FinWait1 => Self::FinWait2,
            Self::Closing => Self::TimeWait,
            Self::LastAck => Self::Closed,
            other => other,
        }
    }

    /// The state once the peer's FIN is reached (RFC 9293, 3.10.7.4, eighth step).
    pub(crate) fn after_fin(self) -> Self {
        match self {
            Self::Established => Self::CloseWait,
            Self::FinWait1 => Self::Closing,
            Self::FinWait2 => Self::TimeWait,
            other => other,
        }
    }

    /// Whether the peer may still send data (RFC 9293, 3.10.7.4, seventh step).
    pub(crate) fn takes_text(self) -> bool {
        matches!(self, Self::Established | Self::FinWait1 | Self::FinWait2)
    }

    /// Whether the connection has left the network. TIME-WAIT goes on as a record of the stack's.
    pub(crate) fn is_over(self) -> bool {
        matches!(self, Self::TimeWait | Self::Closed)
    }
}

impl fmt::Display for TcpState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::SynSent => "SYN-SENT",
            Self::SynReceived => "SYN-RECEIVED",
            Self::Established => "ESTABLISHED",
            Self::FinWait1 => "FIN-WAIT-1",
            Self::FinWait2 => "FIN-WAIT-2",
            Self::CloseWait => "CLOSE-WAIT",
            Self::Closing => "CLOSING",
            Self::LastAck => "LAST-ACK",
            Self::TimeWait => "TIME-WAIT",
            Self::Closed => "CLOSED",
        })
    }
}
