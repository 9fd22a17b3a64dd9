//! Rows for the connections of `usnet-tcp`.

use usnet_tcp::{Status, TcpState};

use super::{Connection, State};

impl Connection {
    /// The row for a connection, unless it is over. Its `next_hop` and `link` are left for the caller.
    #[inline]
    pub fn of(status: &Status) -> Option<Self> {
        let state = match status.state {
            TcpState::SynSent => State::SynSent,
            TcpState::SynReceived => State::SynReceived,
            TcpState::Established => State::Established,
            TcpState::FinWait1 => State::FinWait1,
            TcpState::FinWait2 => State::FinWait2,
            TcpState::CloseWait => State::CloseWait,
            TcpState::Closing => State::Closing,
            TcpState::LastAck => State::LastAck,
            TcpState::TimeWait | TcpState::Closed => return None,
        };
        Some(Self {
            snd_una: status.snd_una,
            snd_nxt: status.snd_nxt,
            rcv_nxt: status.rcv_nxt,
            rtt: status.rtt,
            rtt_variance: status.rtt_variance,
            unacknowledged: status.unacknowledged,
            unread: status.unread,
            snd_wnd: status.snd_wnd,
            rcv_wnd: status.rcv_wnd,
            cwnd: status.cwnd,
            mss: status.mss.try_into().unwrap_or(u16::MAX),
            retransmissions: status.retransmissions,
            is_unaccepted: status.is_unaccepted,
            ..Self::new(status.flow.local, status.flow.remote, state)
        })
    }
}
