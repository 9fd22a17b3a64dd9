//! Keeps the table from which usnetd resets our peers, should this process die.

use usnet_channel::connections::{Connection as Row, State};
use usnet_tcp::{Status, TcpState};

use super::Engine;

impl Engine {
    /// Rewrites the row of each connection that has changed.
    #[inline]
    pub(super) fn publish_changes(&mut self) {
        let Some(table) = &self.table else {
            return;
        };
        while let Some(change) = self.tcp.next_change() {
            let connection = change.id.and_then(|id| self.tcp.context(id));
            match (change.status.as_ref().and_then(row), connection) {
                (Some(mut row), Some(connection)) => {
                    let next_hop = self.ip.known_next_hop(row.remote.ip(), &connection.path);
                    row.next_hop = next_hop.unwrap_or_default();
                    table.set(change.index, &row);
                }
                _ => table.clear(change.index),
            }
        }
    }
}

#[inline]
fn row(status: &Status) -> Option<Row> {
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
    let mut row = Row::new(status.flow.local, status.flow.remote, state);
    row.snd_una = status.snd_una;
    row.snd_nxt = status.snd_nxt;
    row.rcv_nxt = status.rcv_nxt;
    row.rtt = status.rtt;
    row.unacknowledged = status.unacknowledged;
    row.unread = status.unread;
    Some(row)
}
