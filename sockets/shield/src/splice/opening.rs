//! The two handshakes. Neither end gets an answer that the other has not given.

use usnet_packet::tcp::{ACK, RST, SYN};
use usnet_tcp::proxying::{Request, Seq};
use usnet_tcp::{ConnectionId, Error};

use super::{Marks, Phase, Shared, Splice};
use crate::inner::{Receiver, WINDOW_SHIFT};
use crate::segment::{Header, Segment, TIMESTAMPS_LEN, headers_len};
use crate::time::{MILLISECOND, Micros, NEVER, SECOND};
use crate::{Hop, Leg, Reason};

/// How long the peer's SYN waits for a silent kernel. A later repeat asks again.
const ASKING_LIMIT: Micros = 3 * SECOND;
/// However often a peer repeats its SYN, the kernel sees ours no more often than this.
const MIN_SYN_INTERVAL: Micros = 200 * MILLISECOND;
/// How long we repeat a SYN for a peer that is connected already: as long as Linux would repeat its
/// own answer.
const HANDSHAKE_LIMIT: Micros = 63 * SECOND;
/// How many of our SYNs may follow each other at once, each after a reset for an old socket.
const MAX_HASTY_SYNS: u8 = 3;
/// RFC 9293, 3.7.1.
const DEFAULT_MSS: u16 = 536;
/// The least that `TCP_MAXSEG` takes.
const MIN_MSS: u16 = 88;

impl Splice {
    /// For a peer's SYN that [`crate::admission::Admission`] has let through.
    pub(crate) fn asking(now: Micros, request: Request, hop: Hop, iss: Seq) -> Self {
        let flow = request.flow();
        Self {
            phase_until: now + ASKING_LIMIT,
            is_unproven: true,
            syn_at: now,
            probed_at: now,
            ..Self::new(now, flow, hop, iss, Phase::Asking(Box::new(request)))
        }
    }

    /// For a peer that has returned a cookie.
    pub(crate) fn asking_late(
        shared: &mut Shared,
        key: usize,
        request: &Request,
        hop: Hop,
        iss: Seq,
    ) -> Result<Self, Error> {
        let (now, mtu) = (shared.now, shared.mtu(hop.link));
        let mut options = Marks::default().options();
        let id = (shared.tcp).admit(shared.time(), request, mtu, options, key)?;
        // Netfilter may yet turn this peer away, so it gets no window beyond the cookie's.
        options.receive_buffer = Some(0);
        shared.tcp.set_options(id, options);
        Ok(Self {
            wire: Some(id),
            phase_until: now + HANDSHAKE_LIMIT,
            syn_at: now,
            ..Self::new(now, request.flow(), hop, iss, Phase::AskingLate)
        })
    }

    /// Whether its wire leg is `id`, which came by cookie and still waits for the kernel.
    pub(crate) fn is_asking_late(&self, id: Option<ConnectionId>) -> bool {
        self.wire == id && matches!(self.phase, Phase::AskingLate)
    }

    /// For the kernel's `syn`. Data on it is not taken: the kernel sends that again.
    pub(crate) fn connecting(
        shared: &mut Shared,
        key: usize,
        syn: &Segment<'_>,
        (hop, marks): (Hop, Marks),
        iss: Seq,
    ) -> Result<Self, Error> {
        let mut splice = Self::new(shared.now, syn.flow, hop, iss, Phase::Connecting);
        splice.marks = marks;
        let (time, mtu) = (shared.time(), splice.synchronize(shared, &syn.header));
        let id = (shared.tcp).connect_for_proxy(time, syn.flow, mtu, marks.options(), key)?;
        splice.wire = Some(id);
        Ok(splice)
    }

    /// Sets both halves up by the kernel's SYN. Returns the MTU for the wire leg, which the kernel's
    /// MSS lowers for a narrow route, a clamp in netfilter or `TCP_MAXSEG`.
    fn synchronize(&mut self, shared: &Shared, syn: &Header) -> u16 {
        let mss = syn.mss.unwrap_or(DEFAULT_MSS).max(MIN_MSS);
        self.recent = syn.timestamps.map(|timestamps| timestamps.value);
        let options_len = self.recent.map_or(0, |_| TIMESTAMPS_LEN);
        let shift = syn.window_shift.unwrap_or(0);
        let inner_mss = mss.min(self.link_mss(shared)) - options_len;
        self.sender.synchronize(syn.window, shift, inner_mss);
        self.receiver = Receiver::new(syn.seq, syn.window_shift.is_some());
        (shared.mtu(self.egress.link)).min(mss.saturating_add(headers_len(&self.flow)))
    }

    fn link_mss(&self, shared: &Shared) -> u16 {
        let mtu = shared.mtu(self.ingress.link);
        mtu.saturating_sub(headers_len(&self.flow)).max(DEFAULT_MSS)
    }

    /// Our SYN, or our answer to the kernel's. Nothing in it comes from the peer.
    pub(super) fn syn(&self, shared: &Shared) -> Header {
        let iss = self.sender.snd_una - 1;
        let mut syn = match self.phase {
            Phase::Accepting => Header::new(SYN | ACK, iss, self.receiver.acked),
            _ => Header::new(SYN, iss, Seq(0)),
        };
        syn.window = Receiver::FIRST_WINDOW;
        syn.mss = Some(self.link_mss(shared));
        syn.window_shift = self.receiver.is_scaled().then_some(WINDOW_SHIFT);
        syn.timestamps = self.timestamps(shared);
        syn
    }

    pub(super) fn on_syn_sent(&mut self, now: Micros) {
        self.syn_at = match self.phase {
            Phase::Asking(_) => NEVER,
            _ => now + (MIN_SYN_INTERVAL << self.syns.min(6)),
        };
        self.syns = self.syns.saturating_add(1);
    }

    /// The peer has sent a SYN, though there is no wire leg. Returns whether the splice must make
    /// way for a new one.
    pub(crate) fn on_request(&mut self, shared: &mut Shared, request: &Request) -> bool {
        match &mut self.phase {
            Phase::Asking(held) => {
                **held = request.clone();
                if shared.now >= self.probed_at + MIN_SYN_INTERVAL {
                    self.probed_at = shared.now;
                    self.syn_at = shared.now;
                    self.phase_until = shared.now + ASKING_LIMIT;
                    return false;
                }
            }
            // The kernel still lacks data, or the end of it.
            Phase::Open | Phase::Accepting | Phase::AskingLate => {}
            // If the kernel has a socket left, the new SYN will find and reset it.
            _ => return true,
        }
        shared.counters.count(Reason::EarlySyn);
        false
    }

    /// The peer has sent a reset numbered `seq`, though there is no wire leg.
    pub(crate) fn on_early_reset(&mut self, seq: Seq) {
        if matches!(&self.phase, Phase::Asking(request) if request.seq() + 1 == seq) {
            self.finish();
        }
    }

    /// The kernel has sent a SYN. Returns whether it is a repeat, rather than a new socket's.
    pub(crate) fn on_kernels_syn(
        &mut self,
        shared: &mut Shared,
        syn: &Header,
        (hop, marks): (Hop, Marks),
    ) -> bool {
        let is_repeat = syn.seq + 1 == self.receiver.acked;
        match (&self.phase, self.wire) {
            (Phase::Connecting, Some(id)) if is_repeat => {
                self.follow_kernel(shared, hop, marks);
                shared.tcp.probe(shared.time(), id);
            }
            (Phase::Accepting, _) if is_repeat => self.syn_at = shared.now,
            (Phase::Open, _) if is_repeat => shared.counters.count(Reason::Unacceptable),
            _ => return false,
        }
        if is_repeat && let (Some(recent), Some(timestamps)) = (&mut self.recent, syn.timestamps) {
            *recent = timestamps.value;
        }
        true
    }

    /// RFC 9293, 3.10.7.3: what the kernel says to our SYN.
    pub(super) fn on_answer(&mut self, shared: &mut Shared, key: usize, segment: &Segment<'_>) {
        let fits = segment.has(ACK) && segment.header.ack == self.sender.snd_nxt;
        if fits && segment.has(SYN) {
            return self.on_acceptance(shared, key, &segment.header);
        } else if fits && segment.has(RST) {
            if let Phase::Asking(request) = &self.phase {
                let refusal = Header::refusal(request.seq());
                shared.reply(Leg::Wire, refusal.reply(Leg::Wire, &self.flow, self.egress));
            }
            return self.on_refusal(shared);
        }
        shared.counters.count(Reason::Unacceptable);
        // It comes from what is left of the flow's last connection, which a reset clears away.
        if !fits && !segment.has(RST) {
            let reset = segment.reset().reply(Leg::Inner, &self.flow, self.ingress);
            shared.reply(Leg::Inner, reset);
            if self.syns < MAX_HASTY_SYNS {
                self.syn_at = shared.now;
            }
        }
    }

    pub(super) fn on_refusal(&mut self, shared: &mut Shared) {
        shared.counters.refused += 1;
        (shared.admission).note_refusal(shared.now, self.flow.local.port());
        self.finish();
    }

    fn on_acceptance(&mut self, shared: &mut Shared, key: usize, syn: &Header) {
        (shared.admission).note_acceptance(shared.now, self.flow.local.port());
        let (time, mtu) = (shared.time(), self.synchronize(shared, syn));
        if let Phase::Asking(request) = &self.phase {
            let options = self.marks.options();
            self.wire = shared.tcp.admit(time, request, mtu, options, key).ok();
            match self.wire {
                Some(_) => self.enter(Phase::Answering, NEVER),
                None => self.enter(Phase::Resetting, NEVER),
            }
        } else if let Some(id) = self.wire {
            shared.tcp.lower_mtu(id, mtu);
            shared.tcp.set_options(id, self.marks.options());
            self.open_incoming(shared);
        }
    }

    /// Owes the kernel the last segment of its handshake.
    fn open_incoming(&mut self, shared: &mut Shared) {
        shared.counters.incoming += 1;
        self.leave_admission(shared);
        self.receiver.owe_ack();
        self.enter(Phase::Open, NEVER);
    }

    /// Acts on the end of the wire leg's handshake. It must follow each segment, since a later
    /// reset would hide that there was a connection.
    pub(super) fn follow_handshake(&mut self, shared: &mut Shared, id: ConnectionId) {
        let Some(wire) = shared.tcp.progress(id).filter(|wire| !wire.is_opening) else {
            return;
        };
        match (&self.phase, wire.error) {
            (Phase::Answering, None) => self.open_incoming(shared),
            (Phase::Connecting, None) => {
                shared.counters.outgoing += 1;
                self.enter(Phase::Accepting, shared.now + HANDSHAKE_LIMIT);
                self.syn_at = shared.now;
            }
            // The kernel has stopped repeating its SYN, so nobody waits for the news.
            (Phase::Connecting, Some(Error::TimedOut)) => self.finish(),
            _ => self.abort(),
        }
    }
}
