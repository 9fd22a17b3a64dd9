//! Turning a connection into an [`Unaccepted`], and back.

use super::opening::Opening;
use super::{Connection, Shared};
use crate::handshake::{self, Agreement, Origin};
use crate::receiver::DUE;
use crate::seq::count;
use crate::timestamps::Timestamps;
use crate::{Error, Options, TcpState, Unaccepted};

impl Connection {
    /// Ends the connection here, without a word to the peer. Data out of order is left behind.
    pub(crate) fn export(&mut self, shared: &mut Shared) -> Option<Unaccepted> {
        if self.is_over() {
            return None;
        }
        let (sender, receiver) = (&self.sender, &self.receiver);
        let mut data = vec![0; receiver.unread() as usize];
        receiver.peek(&mut data);
        let agreement = Agreement {
            irs: receiver.rcv_nxt - u32::from(receiver.has_fin) - count(data.len()) - 1,
            snd_wnd: sender.snd_wnd,
            rcv_wnd: receiver.rcv_wnd(),
            snd_shift: sender.window_shift,
            rcv_shift: receiver.window_shift,
            peer_mss: Some(sender.agreed_mss()),
            link_mss: 0,
            sack: receiver.sack,
            timestamps: self.timestamps.is_some(),
            ecn: self.uses_ecn,
        };
        let timestamps = self
            .timestamps
            .map(|timestamps| timestamps.option(shared.now));
        let unaccepted = Unaccepted {
            flow: self.flow,
            iss: sender.snd_nxt - 1,
            agreement,
            timestamps: timestamps.unwrap_or_default(),
            is_established: !self.is_opening(),
            has_fin: receiver.has_fin,
            data,
        };
        self.end(shared, None);
        Some(unaccepted)
    }

    /// A connection that speaks at its first turn, so that the switch learns who has it now. If
    /// there is no memory for its data, the peer is reset.
    pub(crate) fn import(
        shared: &mut Shared,
        options: Options,
        unaccepted: &Unaccepted,
    ) -> Result<Self, Error> {
        let (now, flow) = (shared.now, unaccepted.flow);
        let agreement = Agreement {
            link_mss: handshake::link_mss(&shared.config, &flow),
            ..unaccepted.agreement
        };
        let origin = Origin {
            iss: unaccepted.iss,
            timestamp_offset: 0,
        };
        let mut connection = Self::open(shared, flow, options, origin, None);
        let mut opening = Opening::new(agreement.syn_ack(origin.iss), origin);
        // The other stack has sent it too, so the answer measures nothing.
        opening.sends = 1;
        connection.opening = Some(Box::new(opening));
        connection.state = TcpState::SynReceived;
        connection.apply(&agreement);
        connection.timestamps =
            (agreement.timestamps).then(|| Timestamps::resume(now, unaccepted.timestamps));
        if unaccepted.is_established {
            connection.establish(now);
            connection.receiver.ack_at = DUE;
            if !(connection.receiver).restore(
                &mut shared.pool,
                &unaccepted.data,
                unaccepted.has_fin,
            ) {
                connection.abandon(shared);
                return Err(Error::OutOfMemory);
            }
        }
        if unaccepted.has_fin {
            connection.state = connection.state.after_fin();
        }
        Ok(connection)
    }
}
