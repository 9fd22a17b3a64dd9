//! Timers, and taking turns on the two legs.

use std::collections::HashMap;
use std::time::Duration;

use slab::Slab;
use usnet_packet::{ETHERNET_LEN, ip, protocol};
use usnet_tcp::{Blocked, Error, Event, Flow, Link, Packet};

use super::Proxy;
use crate::splice::Splice;
use crate::time::NEVER;
use crate::{Full, Hop, Leg, Legs};

impl Proxy {
    /// Runs the timers that are due, and sends until there is nothing left or the legs are full.
    /// Returns when it next has a timer to run.
    pub fn poll(&mut self, now: Duration, legs: &mut impl Legs) -> Option<Duration> {
        self.set_time(now);
        while let Some(key) = self.timers.pop(self.shared.now) {
            self.dirty.push(key);
        }
        // The wire goes first, so that no data for a peer waits behind acknowledgements.
        self.transmit_on_wire(legs);
        self.collect_events();
        let _ = self.take_turns(legs);
        if self.shared.tcp.wants_transmit() {
            self.transmit_on_wire(legs);
            self.collect_events();
        }
        if !self.parting.is_empty() && !self.shared.tcp.wants_transmit() {
            self.parting.clear();
            self.parting.shrink_to(super::MAX_PARTING / 64);
        }
        let inner = Some(self.timers.deadline()).filter(|&deadline| deadline != NEVER);
        let deadlines = [inner.map(Duration::from_micros), self.shared.tcp.deadline()];
        deadlines.into_iter().flatten().min()
    }

    /// Whether [`Self::poll`] has work that waits for no timer, at most for room on a leg.
    pub fn wants_transmit(&self) -> bool {
        !self.dirty.is_empty() || !self.shared.outbox.is_empty() || self.shared.tcp.wants_transmit()
    }

    fn transmit_on_wire(&mut self, legs: &mut impl Legs) {
        let _ = self.shared.outbox.flush(Leg::Wire, legs);
        let mut link = WireLink {
            legs,
            splices: &self.splices,
            flows: &self.flows,
            parting: &self.parting,
        };
        self.shared.tcp.transmit(self.shared.time(), &mut link);
    }

    fn collect_events(&mut self) {
        while let Some(event) = self.shared.tcp.next_event() {
            match event {
                Event::Ready { id, .. } => {
                    if let Some(&mut key) = self.shared.tcp.context(id) {
                        self.dirty.push(key);
                    }
                }
                Event::Released { id, context, .. } => {
                    let splice = self.splices.get_mut(context);
                    if let Some(splice) = splice.filter(|splice| splice.wire == Some(id)) {
                        splice.finish();
                        self.dirty.push(context);
                    }
                }
                Event::Acceptable(_) => {}
            }
        }
    }

    fn take_turns(&mut self, legs: &mut impl Legs) -> Result<(), Full> {
        self.shared.outbox.flush(Leg::Inner, legs)?;
        while let Some(key) = self.dirty.pop() {
            let Some(splice) = self.splices.get_mut(key) else {
                continue;
            };
            self.changed.push(key);
            let turn = splice.take_turn(&mut self.shared, legs);
            // To the back, or it would take all the room that the leg ever has.
            let deadline = turn.inspect_err(|_| self.dirty.push(key))?;
            match splice.is_done() {
                true => self.remove(key),
                false => self.timers.set_by(key, deadline),
            }
        }
        Ok(())
    }
}

/// Puts the wire legs' packets in frames.
struct WireLink<'a, L> {
    legs: &'a mut L,
    splices: &'a Slab<Splice>,
    flows: &'a HashMap<Flow, usize>,
    parting: &'a HashMap<Flow, Hop>,
}

impl<L: Legs> Link<usize> for WireLink<'_, L> {
    fn send(&mut self, key: Option<&mut usize>, packet: &Packet<'_>) -> Result<(), Blocked> {
        let flow = packet.flow;
        let key = key.as_deref().or_else(|| self.flows.get(flow));
        let splice = key.and_then(|&key| self.splices.get(key));
        let hop = splice
            .map(|splice| &splice.egress)
            .or_else(|| self.parting.get(flow));
        let hop = hop.ok_or(Blocked::Unreachable(Error::HostUnreachable))?;
        let mut ethernet = [0; ETHERNET_LEN];
        let ip = ip::Header::new(flow.local.ip(), flow.remote.ip(), protocol::TCP);
        ip.ethernet(hop.local, hop.next_hop).write(&mut ethernet);
        let parts = [
            &ethernet,
            packet.headers,
            packet.payload[0],
            packet.payload[1],
        ];
        (self.legs.send(Leg::Wire, hop.link, &parts, packet.offload)).map_err(|Full| Blocked::Full)
    }
}
