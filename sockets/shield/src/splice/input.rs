//! Segments and ICMP errors for a splice.

use usnet_packet::tcp::{ACK, RST, SYN};
use usnet_packet::{IpVersion, Offload, ParsedFrame, icmp};
use usnet_tcp::proxying::Seq;
use usnet_tcp::{ConnectionId, Error, IcmpError, State};

use super::{Marks, Phase, RESET_PATIENCE, Shared, Splice};
use crate::legs::Reply;
use crate::segment::{Segment, TIMESTAMPS_LEN, headers_len};
use crate::time::NEVER;
use crate::{Hop, Leg, Reason};

impl Splice {
    /// The wire leg has accepted a segment that came by `hop`.
    pub(crate) fn on_peers_segment(&mut self, shared: &mut Shared, id: ConnectionId, hop: Hop) {
        self.ingress = hop;
        if matches!(self.phase, Phase::Answering | Phase::Connecting) {
            self.follow_handshake(shared, id);
        }
    }

    /// Any segment of the kernel's but a request for a connection.
    pub(crate) fn on_kernels_segment(
        &mut self,
        shared: &mut Shared,
        key: usize,
        segment: &Segment<'_>,
        (hop, marks): (Hop, Marks),
    ) {
        // A reset may come from netfilter or from no socket, and then shows neither.
        if !segment.has(RST) && (hop, marks) != (self.egress, self.marks) {
            self.follow_kernel(shared, hop, marks);
        }
        let header = &segment.header;
        match (&self.phase, self.wire) {
            (Phase::Asking(_) | Phase::AskingLate, _) => self.on_answer(shared, key, segment),
            (_, Some(id)) if segment.has(RST) => self.on_reset(shared, id, header.seq),
            // The kernel lacks the last segment of its handshake, or had no room for it.
            (Phase::Open, _) if segment.has(SYN) => self.receiver.owe_ack(),
            (Phase::Answering, _) if segment.has(SYN) => {}
            (Phase::Accepting, Some(id)) if header.ack == self.sender.snd_nxt => {
                self.enter(Phase::Open, NEVER);
                self.on_segment_while_open(shared, id, segment);
            }
            (Phase::Open, Some(id)) if segment.has(ACK) && header.ack <= self.sender.snd_nxt => {
                self.on_segment_while_open(shared, id, segment);
            }
            _ => shared.counters.count(Reason::Unacceptable),
        }
    }

    /// The kernel's routes, or the program's options, have changed.
    #[cold]
    pub(super) fn follow_kernel(&mut self, shared: &mut Shared, hop: Hop, marks: Marks) {
        if let Some(id) = self.wire {
            shared.tcp.set_options(id, marks.options());
            shared.tcp.lower_mtu(id, shared.mtu(hop.link));
        }
        self.egress = hop;
        self.marks = marks;
    }

    fn on_segment_while_open(
        &mut self,
        shared: &mut Shared,
        id: ConnectionId,
        segment: &Segment<'_>,
    ) {
        let (now, header) = (shared.now, &segment.header);
        self.heard_at = now;
        // RFC 7323, 4.3: the echo is of the oldest segment that we have yet to acknowledge.
        if let (Some(recent), Some(timestamps)) = (&mut self.recent, header.timestamps)
            && header.seq <= self.receiver.acked
            && Seq(timestamps.value) > Seq(*recent)
        {
            *recent = timestamps.value;
        }
        let freed = self.sender.on_ack(shared.clock(), segment);
        if freed > 0 {
            shared.tcp.consume(id, freed);
        }
        if !segment.is_bare() {
            if shared.tcp.state(id) == State::Closed && !self.receiver.has_fin() {
                return shared.counters.count(Reason::Unacceptable);
            }
            let (wire, mss) = ((&mut shared.tcp, id), self.sender.mss);
            (self.receiver).receive(now, wire, segment, mss, &mut shared.counters);
        } else if header.seq < self.receiver.acked
            && let Some(wire) = shared.tcp.progress(id)
            && self.receiver.on_probe(now, &wire)
        {
            shared.tcp.probe(shared.time(), id);
        }
    }

    #[cold]
    fn on_reset(&mut self, shared: &mut Shared, id: ConnectionId, seq: Seq) {
        if !self.has_socket() || !self.receiver.is_current(seq) {
            return shared.counters.count(Reason::Unacceptable);
        }
        // After a FIN, a reset that our probe drew says only that the closed socket has expired.
        let was_drawn = self.probed_at > self.heard_at;
        match self.phase {
            Phase::Open if was_drawn && self.receiver.has_fin() => {
                shared.tcp.close(id);
                self.enter(Phase::Orphaned, NEVER);
            }
            Phase::Open => self.enter(Phase::Draining, shared.now + RESET_PATIENCE),
            _ => self.finish(),
        }
    }

    /// An error from the wire, which the wire leg has been told. If that failed its connect, the
    /// kernel gets the same error about its own SYN.
    pub(crate) fn on_peers_icmp(
        &mut self,
        shared: &mut Shared,
        frame: &ParsedFrame<'_>,
        hop: Hop,
        error: icmp::Error,
    ) {
        let has_failed = (self.wire).is_some_and(|id| shared.tcp.state(id) == State::Closed);
        if has_failed && matches!(self.phase, Phase::Connecting) {
            let error = requote(error, self.receiver.acked - 1, frame, hop);
            shared.reply(Leg::Inner, error);
            self.finish();
        }
    }

    /// An error from netfilter, or from the kernel as the router of a container.
    pub(crate) fn on_kernels_icmp(
        &mut self,
        shared: &mut Shared,
        frame: &ParsedFrame<'_>,
        hop: Hop,
        error: icmp::Error,
    ) {
        let [.., a, b, c, d] = error.quoted_transport;
        let seq = Seq(u32::from_be_bytes([a, b, c, d]));
        let is_current = seq.is_within(self.sender.snd_una - 1, self.sender.snd_nxt);
        match (&self.phase, meaning(&error).filter(|_| is_current)) {
            (Phase::Open, Some(IcmpError::PacketTooBig { mtu })) => {
                let least = if self.flow.local.is_ipv4() { 576 } else { 1280 };
                let mtu = u16::try_from(mtu).unwrap_or(u16::MAX).max(least);
                let options_len = self.recent.map_or(0, |_| TIMESTAMPS_LEN);
                let mss = mtu - headers_len(&self.flow) - options_len;
                self.sender.on_too_big(shared.clock(), mss);
            }
            (Phase::Asking(request), Some(IcmpError::Unreachable(_))) => {
                shared.reply(Leg::Wire, requote(error, request.seq(), frame, hop));
                self.on_refusal(shared);
            }
            (Phase::AskingLate, Some(IcmpError::Unreachable(_))) => self.on_refusal(shared),
            _ => shared.counters.count(Reason::IcmpIgnored),
        }
    }
}

/// What `error` means to a connection. Which kind of unreachable it is matters only to the end that
/// it is passed on to.
pub(crate) fn meaning(error: &icmp::Error) -> Option<IcmpError> {
    match (error.quoted.version(), error.kind, error.code) {
        (IpVersion::V4, 3, 4) | (IpVersion::V6, 2, _) => {
            Some(IcmpError::PacketTooBig { mtu: error.detail })
        }
        (IpVersion::V4, 3 | 11, _) | (IpVersion::V6, 1 | 3, _) => {
            Some(IcmpError::Unreachable(Error::HostUnreachable))
        }
        _ => None,
    }
}

/// The `error` of `frame`, about the segment numbered `seq` on the other leg.
fn requote(mut error: icmp::Error, seq: Seq, frame: &ParsedFrame<'_>, hop: Hop) -> Reply {
    error.quoted_transport[4..].copy_from_slice(&seq.0.to_be_bytes());
    Reply {
        link: hop.link,
        frame: error.rebuild(frame, frame.destination_mac()),
        offload: Offload::NONE,
    }
}
