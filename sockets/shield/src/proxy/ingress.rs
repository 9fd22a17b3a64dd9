//! Finding whom a frame is for: a splice, a new one, or nobody.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use usnet_packet::tcp::{ACK, RST, SYN};
use usnet_packet::{Checksum, Offload, ParsedFrame, ethernet, icmp, protocol};
use usnet_tcp::Flow;
use usnet_tcp::proxying::{Offered, Request, Seq};

use super::Proxy;
use crate::admission::Verdict;
use crate::segment::{Header, Segment};
use crate::splice::{Marks, Splice, meaning};
use crate::time::{MILLISECOND, Micros, SECOND};
use crate::{Hop, Leg, Reason};

/// Strangers' segments make us prod the kernel up to 100 times a second, in bursts of as many.
const PROD_COST: Micros = 10 * MILLISECOND;
const PROD_BURST: Micros = SECOND;
/// Connections that came by cookie and wait for the kernel may take this fraction of all.
const WAITING_SHARE: usize = 32;
const WARNING_INTERVAL: Micros = 60 * SECOND;

impl Proxy {
    /// Handles an Ethernet frame from a peer: TCP, or an ICMP error that quotes TCP.
    pub fn receive_from_wire(&mut self, link: u8, frame: &[u8], offload: Offload, now: Duration) {
        self.receive(Leg::Wire, link, frame, offload, now);
    }

    /// Handles an Ethernet frame from the kernel: TCP, or an ICMP error that quotes TCP.
    pub fn receive_from_kernel(&mut self, link: u8, frame: &[u8], offload: Offload, now: Duration) {
        self.receive(Leg::Inner, link, frame, offload, now);
    }

    /// Sends an acknowledgement that an end of a connection from before this proxy must correct.
    /// Its answer shows the number at which it takes a reset.
    fn prod(&mut self, leg: Leg, flow: &Flow, hop: Hop, seq: Seq, ack: Seq) {
        (self.shared).reply(leg, Header::new(ACK, seq, ack).reply(leg, flow, hop));
    }

    #[inline]
    fn receive(&mut self, leg: Leg, link: u8, frame: &[u8], offload: Offload, now: Duration) {
        self.set_time(now);
        let outcome = check(frame, offload).and_then(|frame| {
            let hop = Hop::of(leg, link, &frame);
            match leg {
                _ if !frame.is(protocol::TCP) => self.on_icmp(leg, &frame, hop),
                Leg::Wire => self.on_peers_segment(&frame, hop),
                Leg::Inner => self.on_kernels_segment(&frame, hop),
            }
        });
        if let Err(reason) = outcome {
            self.shared.counters.count(reason);
        }
    }

    fn on_peers_segment(&mut self, frame: &ParsedFrame<'_>, hop: Hop) -> Result<(), Reason> {
        let (time, tos) = (self.shared.time(), frame.traffic_class());
        let (source, destination) = (frame.source(), frame.destination());
        let offered = (self.shared.tcp).offer(time, source, destination, tos, frame.transport());
        if let Offered::Accepted(id) = offered {
            if let Some(&mut key) = self.shared.tcp.context(id) {
                self.splices[key].on_peers_segment(&mut self.shared, id, hop);
                self.dirty.push(key);
            }
            return Ok(());
        }
        let segment = Segment::parse(Leg::Wire, frame).ok_or(Reason::Malformed);
        match (offered, segment) {
            (Offered::Request(request), segment) => self.on_request(request, &segment?, hop),
            (Offered::Unknown, segment) => self.on_stranger(frame, &segment?, hop),
            (_, Ok(segment)) => {
                self.on_rejected(segment.flow, hop);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// The wire leg has counted the segment, and may have an answer or have ended.
    fn on_rejected(&mut self, flow: Flow, hop: Hop) {
        match self.find(&flow) {
            Some(key) => self.dirty.push(key),
            None => self.note_parting(flow, hop, 0),
        }
    }

    fn on_request(&mut self, request: Request, syn: &Segment<'_>, hop: Hop) -> Result<(), Reason> {
        let (flow, now) = (syn.flow, self.shared.now);
        if syn.is_signed {
            return Err(self.on_signed_syn(&flow, Leg::Wire));
        }
        if let Some(key) = self.find(&flow) {
            if !self.splices[key].on_request(&mut self.shared, &request) {
                self.dirty.push(key);
                return Ok(());
            }
            self.remove(key);
        }
        self.check_room()?;
        match self.shared.admission.judge(now, flow.local.port()) {
            Verdict::Ask => self.insert(Splice::asking(now, request, hop, self.inner_iss(&flow))),
            Verdict::Cookie => {
                self.note_parting(flow, hop, 0);
                (self.shared.tcp).send_cookie(&request, self.shared.mtu(hop.link));
            }
            Verdict::Refuse => {
                self.shared.counters.refused += 1;
                let refusal = Header::refusal(request.seq()).reply(Leg::Wire, &flow, hop);
                self.shared.reply(Leg::Wire, refusal);
            }
        }
        Ok(())
    }

    /// A peer's segment that is no SYN, for a flow with no wire leg.
    fn on_stranger(
        &mut self,
        frame: &ParsedFrame<'_>,
        segment: &Segment<'_>,
        hop: Hop,
    ) -> Result<(), Reason> {
        let (flow, now) = (segment.flow, self.shared.now);
        let known = self.find(&flow);
        if segment.has(RST) {
            let key = known.ok_or(Reason::UnknownFromWire)?;
            self.splices[key].on_early_reset(segment.header.seq);
            self.dirty.push(key);
            return Ok(());
        }
        if !segment.has(SYN) && self.shared.admission.expects_cookie(now, flow.local.port()) {
            // No reset: it may be a real client's second segment, whose first will come again.
            let tcp = &self.shared.tcp;
            let request = tcp.redeem(frame.source(), frame.destination(), frame.transport());
            self.on_cookie(&request.ok_or(Reason::UnknownFromWire)?, known, hop)?;
            return self.on_peers_segment(frame, hop);
        }
        (self.shared).reply(Leg::Wire, segment.reset().reply(Leg::Wire, &flow, hop));
        // The kernel may have its half still. Nothing of the peer's goes into the question.
        let prod_at = self.prod_at.max(now);
        if known.is_none() && !segment.has(SYN) && prod_at < now + PROD_BURST {
            self.prod_at = prod_at + PROD_COST;
            self.prod(Leg::Inner, &flow, hop, Seq(0), Seq(0));
        }
        Err(Reason::UnknownFromWire)
    }

    /// `known` is the splice that the flow has already.
    fn on_cookie(
        &mut self,
        request: &Request,
        known: Option<usize>,
        hop: Hop,
    ) -> Result<(), Reason> {
        match known {
            // The peer's repeated SYN found room, after its first had had a cookie.
            Some(key) if self.splices[key].wire.is_none() => self.remove(key),
            Some(_) => return Err(Reason::UnknownFromWire),
            None => self.check_room()?,
        }
        let (key, iss) = (self.splices.vacant_key(), self.inner_iss(&request.flow()));
        let splice = Splice::asking_late(&mut self.shared, key, request, hop, iss);
        let splice = splice.map_err(|_| Reason::TooManyConnections)?;
        self.latest_cookies.push_back((key, splice.wire));
        self.insert(splice);
        // Or a peer whose SYNs netfilter drops could fill the table all the same.
        if self.latest_cookies.len() > self.max_connections.div_ceil(WAITING_SHARE)
            && let Some((key, id)) = self.latest_cookies.pop_front()
            && (self.splices.get(key)).is_some_and(|splice| splice.is_asking_late(id))
        {
            self.shared.counters.inner_timeouts += 1;
            self.remove(key);
        }
        Ok(())
    }

    fn on_kernels_segment(&mut self, frame: &ParsedFrame<'_>, hop: Hop) -> Result<(), Reason> {
        let segment = Segment::parse(Leg::Inner, frame).ok_or(Reason::Malformed)?;
        let (flow, header, route) = (segment.flow, segment.header, (hop, Marks::of(frame)));
        if header.flags.is_request() {
            return self.on_kernels_syn(&segment, route);
        }
        if let Some(key) = self.find(&flow) {
            self.splices[key].on_kernels_segment(&mut self.shared, key, &segment, route);
            self.dirty.push(key);
            return Ok(());
        }
        if !segment.has(RST) {
            (self.shared).reply(Leg::Inner, segment.reset().reply(Leg::Inner, &flow, hop));
        }
        // The peer may have its half still, and will then give away the number for its reset.
        if !segment.has(RST | SYN) {
            self.prod(Leg::Wire, &flow, hop, header.seq - 1, header.ack);
        }
        Err(Reason::UnknownFromKernel)
    }

    fn on_kernels_syn(&mut self, syn: &Segment<'_>, route: (Hop, Marks)) -> Result<(), Reason> {
        let flow = syn.flow;
        if syn.is_signed {
            return Err(self.on_signed_syn(&flow, Leg::Inner));
        }
        if let Some(key) = self.find(&flow) {
            if self.splices[key].on_kernels_syn(&mut self.shared, &syn.header, route) {
                self.dirty.push(key);
                return Ok(());
            }
            self.remove(key);
        }
        self.check_room()?;
        let (key, iss) = (self.splices.vacant_key(), self.inner_iss(&flow));
        let splice = Splice::connecting(&mut self.shared, key, syn, route, iss);
        self.insert(splice.map_err(|_| Reason::TooManyConnections)?);
        Ok(())
    }

    fn check_room(&self) -> Result<(), Reason> {
        let has_room = self.splices.len() < self.max_connections;
        has_room.then_some(()).ok_or(Reason::TooManyConnections)
    }

    #[cold]
    fn on_signed_syn(&mut self, flow: &Flow, leg: Leg) -> Reason {
        if self.shared.now >= self.warn_at {
            self.warn_at = self.shared.now + WARNING_INTERVAL;
            let (from, to) = match leg {
                Leg::Wire => (flow.remote, flow.local),
                Leg::Inner => (flow.local, flow.remote),
            };
            let (port, peer) = (to.port(), flow.remote.ip());
            log::warn!(
                "{from} cannot connect to {to}: the shield cannot pass on a TCP-MD5 or TCP-AO \
                 signature. If the connection is wanted, add --shield-except tcp:{port}:{peer}"
            );
        }
        Reason::SignedSyn
    }

    #[cold]
    fn on_icmp(&mut self, leg: Leg, frame: &ParsedFrame<'_>, hop: Hop) -> Result<(), Reason> {
        let is_error = icmp::Kind::of(frame) == icmp::Kind::Error;
        let error = is_error.then(|| icmp::Error::parse(frame).ok()).flatten();
        let error = error.filter(|error| error.quoted.protocol == protocol::TCP);
        let error = error.ok_or(Reason::Malformed)?;
        let [from_port, to_port] = error.quoted_ports().ok_or(Reason::Malformed)?;
        let from = SocketAddr::new(error.quoted.source, from_port);
        let to = SocketAddr::new(error.quoted.destination, to_port);
        let (local, remote) = match leg {
            Leg::Wire => (from, to),
            Leg::Inner => (to, from),
        };
        let key = self
            .find(&Flow { local, remote })
            .ok_or(Reason::IcmpIgnored)?;
        let (splice, shared) = (&mut self.splices[key], &mut self.shared);
        if leg == Leg::Wire {
            let meaning = meaning(&error).ok_or(Reason::IcmpIgnored)?;
            let (time, quoted) = (shared.time(), &error.quoted_transport);
            (shared.tcp).receive_icmp(time, from.ip(), to.ip(), quoted, meaning);
            splice.on_peers_icmp(shared, frame, hop, error);
        } else {
            splice.on_kernels_icmp(shared, frame, hop, error);
        }
        self.dirty.push(key);
        Ok(())
    }
}

/// The frame, if it is sound and between two single hosts.
#[inline]
fn check(frame: &[u8], offload: Offload) -> Result<ParsedFrame<'_>, Reason> {
    let frame = ParsedFrame::parse(frame).map_err(|_| Reason::Malformed)?;
    let is_host = |address: IpAddr| !address.is_multicast() && !address.is_unspecified();
    let is_group = ethernet::is_group(frame.destination_mac());
    if is_group || !is_host(frame.source()) || !is_host(frame.destination()) {
        Err(Reason::Malformed)
    } else if offload.checksum == Checksum::Unverified && !frame.layout().verify(frame.bytes()) {
        Err(Reason::BadChecksum)
    } else {
        Ok(frame)
    }
}
