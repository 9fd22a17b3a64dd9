//! The life of a flow.
//!
//! Sequence numbers are not tracked, so what arrives is taken as a hint and what the stack sends as
//! the truth. A forged reset starts a short countdown, which the stack's next segment stops.
//! Nothing that arrives makes a flow last longer.

use usnet_packet::protocol::TCP;
use usnet_packet::tcp::{ACK, FIN, Flags, RST, SYN};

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
    /// TCP: of the services that share the port, this one has lately sent on the connection.
    Steered,
    /// The kernel has told of the flow, as its connection tracking does.
    Tracked,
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
            Self::Steered => "steered",
            Self::Tracked => "tracked",
        }
    }

    /// The seconds that a flow lasts after the stack has sent on it, or after it has ended.
    #[inline]
    pub(crate) fn timeout(self) -> u32 {
        match self {
            Self::Closed | Self::Reset | Self::Steered => 5,
            Self::Opening | Self::Unreplied | Self::Replied => 30,
            // Two of the kernel's listings.
            Self::Tracked => 70,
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

    /// Whether the connection is over, and the flow stays only for stragglers.
    pub(crate) fn has_ended(self) -> bool {
        matches!(self, Self::Closed | Self::Reset)
    }

    /// The state after the stack has sent a packet, or `None` if that ends the flow.
    #[inline]
    pub(crate) fn after_sending(state: Option<Self>, protocol: u8, flags: Flags) -> Option<Self> {
        Some(match state {
            None if protocol != TCP => Self::Unreplied,
            Some(Self::Replied) => Self::Stream,
            _ if flags.any(RST) => return None,
            _ if flags.is_request() => Self::Opening,
            _ if flags.any(SYN) => Self::Established,
            Some(Self::ReceivedFin | Self::Closed) if flags.any(FIN) => Self::Closed,
            _ if flags.any(FIN) => Self::SentFin,
            None | Some(Self::Opening | Self::Reset | Self::Steered) => Self::Established,
            Some(Self::Tracked) if protocol == TCP => Self::Established,
            Some(state) => state,
        })
    }

    /// The state after a packet has arrived, or `None` if the packet is no part of this flow.
    #[inline]
    pub(crate) fn after_receiving(self, flags: Flags, has_payload: bool) -> Option<Self> {
        Some(match self {
            Self::Unreplied => Self::Replied,
            Self::Opening if flags.any(RST) => Self::Reset,
            // A bare ACK comes from a peer that remembers an older connection.
            Self::Opening if flags.any(SYN) => self,
            Self::Opening if flags.any(ACK) && !flags.any(FIN) && !has_payload => self,
            Self::Opening => return None,
            _ if !flags.any(SYN | FIN | RST) => self,
            // A new connection needs a listener, even on the ports of an old one.
            _ if flags.is_request() => return None,
            Self::Closed | Self::Steered => self,
            _ if flags.any(RST) => Self::Reset,
            Self::Established if flags.any(FIN) => Self::ReceivedFin,
            Self::SentFin if flags.any(FIN) => Self::Closed,
            _ => self,
        })
    }

    /// The state once the kernel has listed the flow's socket as live.
    pub(crate) fn after_listing(state: Option<Self>, protocol: u8) -> Self {
        match state {
            _ if protocol != TCP => Self::Connected,
            None | Some(Self::Reset | Self::Tracked) => Self::Established,
            Some(state) => state,
        }
    }

    /// The state once the kernel's connection tracking has listed the flow. It remembers datagrams
    /// for longer than their socket may have lasted.
    pub(crate) fn after_tracking(state: Option<Self>, protocol: u8) -> Self {
        match protocol {
            TCP => Self::after_listing(state, protocol),
            _ => Self::Tracked,
        }
    }
}
