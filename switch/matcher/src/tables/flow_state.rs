//! The life of a flow.
//!
//! Sequence numbers are not tracked, so what arrives is taken as a hint and what the stack sends as
//! the truth. A forged reset starts a short countdown, which the stack's next segment stops.

use usnet_packet::protocol::TCP;

use crate::proto::tcp::{ACK, FIN, Flags, RST, SYN};

/// How far a flow has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FlowState {
    /// TCP: the stack has sent a SYN.
    Opening,
    /// TCP: open both ways.
    Established,
    /// TCP: the stack has closed its half.
    SentFin,
    /// TCP: the peer has closed its half.
    ReceivedFin,
    /// TCP: both halves are closed.
    Closed,
    /// TCP: a reset has arrived.
    Reset,
    /// Datagrams: nothing has come back yet.
    Unreplied,
    /// Datagrams: the stack has had an answer.
    Replied,
    /// Datagrams: the stack has sent more after an answer.
    Stream,
    /// Datagrams: the kernel has a socket connected to the peer.
    Connected,
}

impl FlowState {
    /// A name for tables and JSON.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Opening => "opening",
            Self::Established => "established",
            Self::SentFin => "sent_fin",
            Self::ReceivedFin => "received_fin",
            Self::Closed => "closed",
            Self::Reset => "reset",
            Self::Unreplied => "unreplied",
            Self::Replied => "replied",
            Self::Stream => "stream",
            Self::Connected => "connected",
        }
    }

    /// The seconds that a flow lasts without traffic.
    #[inline]
    pub(crate) fn timeout(self) -> u32 {
        match self {
            Self::Closed | Self::Reset => 5,
            Self::Opening | Self::Unreplied | Self::Replied => 30,
            Self::Stream => 180,
            Self::Established | Self::SentFin | Self::ReceivedFin | Self::Connected => 30 * 86_400,
        }
    }

    /// Whether the flow lasts as long as its socket, however idle.
    pub(crate) fn follows_socket(self) -> bool {
        matches!(
            self,
            Self::Established | Self::SentFin | Self::ReceivedFin | Self::Connected
        )
    }

    /// Whether the flow's socket is likely to be gone, and its port somebody else's.
    pub(crate) fn may_be_stale(self) -> bool {
        !self.follows_socket() && self != Self::Opening
    }

    /// Whether arriving packets keep the flow alive.
    pub(crate) fn is_open(self) -> bool {
        !matches!(self, Self::Opening | Self::Closed | Self::Reset)
    }

    /// Whether a packet with `flags` certainly arrives without changing anything.
    #[inline]
    pub(crate) fn stays_on_receiving(self, flags: Flags) -> bool {
        matches!(self, Self::Established | Self::Replied | Self::Stream)
            && !flags.any(SYN | FIN | RST)
    }

    /// Whether a packet with `flags` certainly leaves without changing anything.
    #[inline]
    pub(crate) fn stays_on_sending(self, flags: Flags) -> bool {
        matches!(self, Self::Established | Self::Unreplied | Self::Stream)
            && !flags.any(SYN | FIN | RST)
    }

    /// The state after the stack has sent a packet, or `None` if that ends the flow.
    pub(crate) fn after_sending(state: Option<Self>, protocol: u8, flags: Flags) -> Option<Self> {
        Some(match state {
            None if protocol != TCP => Self::Unreplied,
            Some(Self::Replied) => Self::Stream,
            _ if flags.any(RST) => return None,
            _ if flags.is_request() => Self::Opening,
            _ if flags.any(SYN) => Self::Established,
            Some(Self::ReceivedFin | Self::Closed) if flags.any(FIN) => Self::Closed,
            _ if flags.any(FIN) => Self::SentFin,
            None | Some(Self::Opening | Self::Reset) => Self::Established,
            Some(state) => state,
        })
    }

    /// The state after a packet has arrived, or `None` if the packet is no part of this flow.
    pub(crate) fn after_receiving(self, flags: Flags, has_payload: bool) -> Option<Self> {
        Some(match self {
            Self::Unreplied => Self::Replied,
            Self::Closed if flags.any(RST) => self,
            _ if flags.any(RST) => Self::Reset,
            // A bare ACK comes from a peer that remembers an older connection.
            Self::Opening if flags.any(SYN) => self,
            Self::Opening if flags.any(ACK) && !flags.any(FIN) && !has_payload => self,
            Self::Opening => return None,
            // A new connection needs a listener, even on the ports of an old one.
            _ if flags.is_request() => return None,
            Self::Established if flags.any(FIN) => Self::ReceivedFin,
            Self::SentFin if flags.any(FIN) => Self::Closed,
            _ => self,
        })
    }

    /// The state once the kernel has listed the flow's socket as live.
    pub(crate) fn after_listing(state: Option<Self>, protocol: u8) -> Self {
        match state {
            _ if protocol != TCP => Self::Connected,
            None | Some(Self::Reset) => Self::Established,
            Some(state) => state,
        }
    }
}
