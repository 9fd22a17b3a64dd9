//! A splice's turn: it looks at the wire leg and the time, and tells the kernel what is due.

use usnet_packet::tcp::{ACK, FIN, PSH, RST};
use usnet_packet::{Checksum, Offload};
use usnet_tcp::ConnectionId;
use usnet_tcp::proxying::Progress;

use super::{Phase, RESET_PATIENCE, Shared, Splice};
use crate::inner::Burst;
use crate::segment::{Header, Timestamps};
use crate::time::{Micros, NEVER, SECOND, micros};
use crate::{Full, Leg, Legs};

/// Linux drops some sockets without a word, so a quiet one is asked this often.
const PROBE_INTERVAL: Micros = 60 * SECOND;
/// The peer may be silent because the way to it has changed. Only a frame of the kernel's shows the
/// new way, and the kernel doubts a neighbour only while it sends to it, so it is asked this often.
const REROUTE_INTERVAL: Micros = SECOND;
/// As long as Linux tries. It takes a vanished container, or a netfilter rule, to get there.
const SILENCE_LIMIT: Micros = 924 * SECOND;

impl Splice {
    /// Returns when it next needs a turn, unless something happens before. A frame that the leg
    /// did not take changes no state.
    pub(crate) fn take_turn(
        &mut self,
        shared: &mut Shared,
        legs: &mut impl Legs,
    ) -> Result<Micros, Full> {
        let mut deadline = NEVER;
        match (&self.phase, self.wire) {
            (Phase::Answering | Phase::Connecting, Some(id)) => self.follow_handshake(shared, id),
            (Phase::Open, Some(id)) => deadline = self.relay(shared, id, legs)?,
            (Phase::Draining, Some(id)) => {
                let wire = shared.tcp.progress(id);
                if wire.is_none_or(|wire| wire.unacknowledged == 0) {
                    self.finish();
                }
            }
            _ => {}
        }
        if shared.now >= self.phase_until {
            self.abort();
        }
        if shared.now >= self.syn_at {
            self.send(&self.syn(shared), [&[]; 2], legs)?;
            self.on_syn_sent(shared.now);
        }
        if let Phase::Resetting = self.phase {
            let reset = Header::new(RST | ACK, self.sender.bare_seq(), self.receiver.acked);
            self.send(&reset, [&[]; 2], legs)?;
            self.finish();
        }
        Ok(deadline.min(self.phase_until).min(self.syn_at))
    }

    /// The turn of an open splice.
    fn relay(
        &mut self,
        shared: &mut Shared,
        id: ConnectionId,
        legs: &mut impl Legs,
    ) -> Result<Micros, Full> {
        let now = shared.now;
        let Some(wire) = shared.tcp.progress(id) else {
            self.abort();
            return Ok(NEVER);
        };
        self.run_timers(shared, &wire);
        while let Some(burst) = self.sender.plan(&wire) {
            self.send_burst(shared, (id, &wire), &burst, legs)?;
        }
        while self.receiver.owes_ack(now, &wire) {
            self.send(&self.acknowledgement(shared, &wire), [&[]; 2], legs)?;
            self.receiver.on_announced(now, &wire, true);
        }
        if self.owes_probe {
            // The kernel answers an old sequence number, and takes nothing else from the segment.
            let mut probe = self.acknowledgement(shared, &wire);
            probe.seq = self.sender.snd_una - 1;
            probe.ack = self.receiver.acked;
            self.send(&probe, [&[]; 2], legs)?;
            self.owes_probe = false;
        }
        self.sender.arm_timer(now, &wire);

        if wire.error.is_some() {
            self.phase_until = self.phase_until.min(now + RESET_PATIENCE);
            if self.sender.is_flushed(&wire) {
                self.abort();
            }
        } else if wire.is_over && self.sender.is_fin_acked() && self.receiver.is_fin_acked() {
            self.finish();
        } else if now >= self.heard_at + SILENCE_LIMIT {
            shared.counters.inner_timeouts += 1;
            self.abort();
        }
        Ok((self.sender.timeout_at.min(self.receiver.deadline(&wire))).min(self.probe_at(&wire)))
    }

    fn probe_at(&self, wire: &Progress) -> Micros {
        let quiet_since = self.heard_at.max(self.probed_at);
        let reroute_at = match wire.is_awaited {
            true => quiet_since.max(micros(wire.heard_at)) + REROUTE_INTERVAL,
            false => NEVER,
        };
        reroute_at.min(quiet_since + PROBE_INTERVAL)
    }

    fn run_timers(&mut self, shared: &Shared, wire: &Progress) {
        if shared.now >= self.sender.timeout_at {
            self.owes_probe |= self.sender.on_timeout(shared.clock());
        }
        if shared.now >= self.probe_at(wire) {
            self.probed_at = shared.now;
            self.owes_probe = true;
        }
    }

    fn send_burst(
        &mut self,
        shared: &mut Shared,
        (id, wire): (ConnectionId, &Progress),
        burst: &Burst,
        legs: &mut impl Legs,
    ) -> Result<(), Full> {
        let mut header = self.acknowledgement(shared, wire);
        header.seq = burst.seq;
        if burst.len > 0 && burst.offset + u32::from(burst.len) == wire.unread {
            header.flags.0 |= PSH;
        }
        if burst.has_fin {
            header.flags.0 |= FIN;
        }
        self.send(
            &header,
            shared.tcp.unread_at(id, burst.offset, burst.len),
            legs,
        )?;
        shared.counters.inner_retransmissions += u64::from(burst.is_resend);
        self.sender.on_sent(burst);
        self.receiver.on_announced(shared.now, wire, false);
        Ok(())
    }

    /// The header that every segment after the handshake starts from.
    fn acknowledgement(&self, shared: &Shared, wire: &Progress) -> Header {
        let (ack, window) = self.receiver.announcement(shared.now, wire);
        Header {
            window,
            timestamps: self.timestamps(shared),
            ..Header::new(ACK, self.sender.bare_seq(), ack)
        }
    }

    pub(super) fn timestamps(&self, shared: &Shared) -> Option<Timestamps> {
        let value = shared.clock();
        self.recent.map(|echo| Timestamps { value, echo })
    }

    fn send(&self, header: &Header, data: [&[u8]; 2], legs: &mut impl Legs) -> Result<(), Full> {
        let (len, mss) = (data[0].len() + data[1].len(), self.sender.mss);
        let headers = header.write(Leg::Inner, &self.flow, self.ingress, len);
        let offload = Offload {
            checksum: Checksum::Pending,
            // The kernel cuts the frame up by this if it forwards it to a container.
            segment_size: if len > mss.into() { mss } else { 0 },
        };
        let parts = [headers.bytes(), data[0], data[1]];
        legs.send(Leg::Inner, self.ingress.link, &parts, offload)
    }
}
