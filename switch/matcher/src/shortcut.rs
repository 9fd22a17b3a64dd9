//! The fast path: plain TCP and UDP of services, when there is nothing to do but pass it on.
//!
//! It never decides otherwise than the full path would, and leaves all the rest to it.
//! Everything is inlined by force, so that a packet's fields stay in registers: one closure left
//! out of line costs a hundred instructions.

use std::hint::black_box;
use std::time::Duration;

use byteorder::{BE, ByteOrder, LE};
use usnet_packet::{ETHERNET_LEN, Layout, MAX_FRAME_LEN, Offload};

use crate::address::Tuple;
use crate::matcher::seconds;
use crate::outbound::{has_usable_segment_size, longest_piece};
use crate::packet::{Direction, Packet};
use crate::tables::{Addressee, FlowKey, Passage};
use crate::verdict::Origin;
use crate::{Matcher, Place, StackId, Ticket, Verdict};

/// About as many cache misses as a core can have in flight.
const LOOK_AHEAD: usize = 32;

impl Matcher {
    /// Fetches the flows of a batch of frames that [`Self::handle_wire`] is about to get.
    ///
    /// With very many flows their cache misses then overlap. With few it does nothing.
    #[inline]
    pub fn look_ahead<'a>(&self, frames: impl IntoIterator<Item = &'a [u8]>) {
        if self.flows.fit_in_cache() {
            return;
        }
        // Safe Rust has no prefetch. Loads do as well, if they stand close enough together.
        let mut slots = frames.into_iter().filter_map(|frame| {
            let key = Layout::with_plain(
                frame,
                frame.len(),
                #[inline(always)]
                |layout| self.arriving_key(frame, layout),
            );
            Some(self.flows.first_slot(key?))
        });
        while let Some(first) = slots.next() {
            let mut batch = [first; LOOK_AHEAD];
            for (place, slot) in batch[1..].iter_mut().zip(&mut slots) {
                *place = slot;
            }
            black_box(batch.iter().filter(|slot| slot.is_some()).count());
        }
    }

    /// The common case of [`Self::handle_wire`]: the service of this worker that gets the frame,
    /// and its length without padding. Any other frame is left untouched.
    ///
    /// Unlike a [`Verdict`], this stays in registers. Read back from memory, it would wait for all
    /// earlier stores, such as those to another core's cache lines.
    #[inline(always)]
    pub fn try_wire(
        &mut self,
        frame: &[u8],
        offload: Offload,
        now: Duration,
    ) -> Option<(StackId, usize)> {
        let ticket = Ticket::new(Origin::Wire);
        Layout::with_plain(
            frame,
            frame.len(),
            #[inline(always)]
            |layout| match self.pass_in(&Packet::new(frame, layout, offload).ok()?, ticket, now)? {
                Verdict::Stack { to, .. } => Some((to, layout.frame_len())),
                _ => None,
            },
        )
    }

    #[inline(always)]
    fn arriving_key(&self, frame: &[u8], layout: Layout) -> Option<FlowKey> {
        let packet = Packet::new(frame, layout, Offload::NONE).ok()?;
        self.possible_flow(&ends(&packet, Direction::In))
    }

    #[inline(always)]
    pub(crate) fn shortcut_in(
        &mut self,
        frame: &[u8],
        offload: Offload,
        ticket: Ticket,
        now: Duration,
    ) -> Option<Verdict<'static>> {
        let offload = ticket.origin.trusted_part(offload);
        Layout::with_plain(
            frame,
            frame.len(),
            #[inline(always)]
            |layout| self.pass_in(&Packet::new(frame, layout, offload).ok()?, ticket, now),
        )
    }

    /// `head` has its MAC addresses corrected if there is a verdict.
    #[inline(always)]
    pub(crate) fn shortcut_out(
        &mut self,
        from: StackId,
        head: &mut [u8],
        len: usize,
        offload: Offload,
        now: Duration,
    ) -> Option<Verdict<'static>> {
        if from == StackId::KERNEL || len > MAX_FRAME_LEN || !has_usable_segment_size(offload) {
            return None;
        }
        let offload = Origin::Stack(from).trusted_part(offload);
        let verdict = Layout::with_plain(
            head,
            len,
            #[inline(always)]
            |layout| self.pass_out(from, &Packet::new(head, layout, offload).ok()?, now),
        )?;
        head[6..12].copy_from_slice(&self.config.mac);
        if !matches!(verdict, Verdict::Wire { .. }) {
            head[..6].copy_from_slice(&self.config.mac);
        }
        Some(verdict)
    }

    #[inline(always)]
    fn pass_in(
        &mut self,
        packet: &Packet<'_>,
        ticket: Ticket,
        now: Duration,
    ) -> Option<Verdict<'static>> {
        let is_for_us = (LE::read_u64(packet.bytes) ^ self.mac_word) << 16 == 0;
        if !is_for_us || ticket.origin == Origin::Wire && !self.addresses.is_remote(packet.source) {
            return None;
        }
        self.pass_to_service(packet, ticket, now)
    }

    #[inline(always)]
    fn pass_out(
        &mut self,
        from: StackId,
        packet: &Packet<'_>,
        now: Duration,
    ) -> Option<Verdict<'static>> {
        let is_for_wire = self.addresses.is_remote(packet.destination);
        if is_for_wire && longest_piece(packet) > ETHERNET_LEN + usize::from(self.config.mtu) {
            return None;
        }
        let tuple = ends(packet, Direction::Out);
        let passage = match self.possible_flow(&tuple) {
            Some(key) => self.flows.pass_out(key, from, packet.flags(), seconds(now)),
            None => Passage::NoFlow,
        };
        let may_send = match passage {
            Passage::Steady(_) => true,
            Passage::Undecided => false,
            // Who would get the reply may send.
            Passage::NoFlow => self
                .addressee(&tuple)
                .is_some_and(|it| it.stack == from && it.place == Place::Here),
        };
        match (may_send, is_for_wire) {
            (false, _) => None,
            (true, true) => Some(Verdict::Wire {
                layout: packet.layout,
            }),
            (true, false) => self.pass_to_service(packet, Ticket::new(Origin::Stack(from)), now),
        }
    }

    #[inline(always)]
    fn pass_to_service(
        &mut self,
        packet: &Packet<'_>,
        ticket: Ticket,
        now: Duration,
    ) -> Option<Verdict<'static>> {
        let tuple = ends(packet, Direction::In);
        let passage = match self.possible_flow(&tuple) {
            Some(key) => self.flows.pass_in(key, packet.flags(), seconds(now)),
            None => Passage::NoFlow,
        };
        let to = match passage {
            Passage::Steady(stack) => stack,
            Passage::Undecided => return None,
            Passage::NoFlow => {
                let addressee = self.addressee(&tuple)?;
                let to = addressee.stack;
                if addressee.place == Place::Elsewhere {
                    let ticket = ticket.onward()?;
                    return Some(Verdict::Handover { to, ticket });
                }
                self.flows.count_packet(addressee.holder);
                to
            }
        };
        Some(Verdict::Stack {
            to,
            layout: packet.layout,
            offload: packet.offload,
        })
    }

    /// The key of `tuple`'s flow, unless it is plain without a search that there is none.
    #[inline(always)]
    fn possible_flow(&self, tuple: &Tuple) -> Option<FlowKey> {
        if !self.flows.any_on(tuple.local_port) {
            return None;
        }
        Some(FlowKey::new(self.addresses.find(tuple.local)?, tuple))
    }

    #[inline(always)]
    fn addressee(&mut self, tuple: &Tuple) -> Option<Addressee> {
        match self.rules.recall(tuple) {
            Some(addressee) => Some(*addressee),
            // A copy made here keeps the tuple in registers on the common path.
            None => self.find_addressee(Tuple { ..*tuple }),
        }
    }

    #[cold]
    #[inline(never)]
    fn find_addressee(&mut self, tuple: Tuple) -> Option<Addressee> {
        let site = self.addresses.find(tuple.local)?;
        self.rules.addressee(site.space, &tuple)
    }
}

/// [`Packet::tuple`] for a packet that is known to have ports.
#[inline(always)]
fn ends(packet: &Packet<'_>, direction: Direction) -> Tuple {
    let header = &packet.bytes[packet.layout.transport_offset()..];
    let ports = [BE::read_u16(header), BE::read_u16(&header[2..])];
    let addresses = [packet.source, packet.destination];
    Tuple::between(direction, packet.layout.protocol(), addresses, ports)
}
