//! The way from a link to the wire: its tag, and the card that is to send.

use std::num::NonZeroU16;

use usnet_ixgbe::ForeignMemory;
use usnet_matcher::LinkId;

use super::{Loss, PortTraffic, Trunk};
use crate::bond::{Duty, pick_card};
use crate::nic::{Frame, SendError, Transmitter};

/// A service's pages as each card may read them, by the card's number.
pub(crate) type Pools = Vec<Option<ForeignMemory>>;

/// One worker's transmit queues.
pub(super) struct Wires {
    cards: Vec<Card>,
    links: Vec<Link>,
}

struct Card {
    transmitter: Box<dyn Transmitter>,
    needs_flush: bool,
}

#[derive(Clone, Default)]
struct Link {
    vlan: Option<NonZeroU16>,
    /// The cards that send for it at present.
    cards: Vec<usize>,
    traffic: PortTraffic,
}

impl Wires {
    /// `transmitters` are in the order of the cards' numbers.
    pub(super) fn new(transmitters: Vec<Box<dyn Transmitter>>, trunks: &[Trunk]) -> Self {
        let cards = transmitters.into_iter().map(|transmitter| Card {
            transmitter,
            needs_flush: false,
        });
        let mut wires = Self {
            cards: cards.collect(),
            links: vec![Link::default(); trunks.iter().flat_map(Trunk::links).count()],
        };
        for trunk in trunks {
            wires.set_duties(trunk, &vec![trunk.first_duty(); trunk.cards.len()]);
            for &(id, link) in &trunk.vlans {
                wires.links[usize::from(link.0)].vlan = Some(id);
            }
        }
        wires
    }

    pub(super) fn set_duties(&mut self, trunk: &Trunk, duties: &[Duty]) {
        let cards = trunk.cards.iter().zip(duties);
        let sending = cards.filter(|&(_, &duty)| duty == Duty::Distributing);
        let sending: Vec<usize> = sending.map(|(&(card, _), _)| card).collect();
        for link in trunk.links() {
            self.links[usize::from(link.0)].cards.clone_from(&sending);
        }
    }

    /// The traffic of each link, in the order of their numbers.
    pub(super) fn traffic(&self) -> impl Iterator<Item = PortTraffic> {
        self.links.iter().map(|link| link.traffic)
    }

    #[inline]
    pub(super) fn traffic_mut(&mut self, link: LinkId) -> Option<&mut PortTraffic> {
        Some(&mut self.links.get_mut(usize::from(link.0))?.traffic)
    }

    #[inline(always)]
    fn card_for(&self, link: LinkId, frame: &Frame<'_>) -> Option<usize> {
        match &self.links.get(usize::from(link.0))?.cards[..] {
            &[only] => Some(only),
            cards => pick_card(cards, frame),
        }
    }

    #[inline(never)]
    pub(super) fn send(&mut self, link: LinkId, frame: Frame<'_>) -> Result<(), Loss> {
        let card = self.card_for(link, &frame).ok_or(Loss::LinkDown)?;
        self.send_by(card, link, frame)
    }

    /// Sends by this card of `link`'s, whatever its duty.
    #[inline(always)]
    pub(super) fn send_by(
        &mut self,
        card: usize,
        link: LinkId,
        frame: Frame<'_>,
    ) -> Result<(), Loss> {
        let (link, card) = (&mut self.links[usize::from(link.0)], &mut self.cards[card]);
        if !card.transmitter.has_room() {
            return Err(Loss::WireFull);
        }
        let sent = card.transmitter.send(&frame.on_vlan(link.vlan));
        sent.map_err(|error| match error {
            SendError::LinkDown => Loss::LinkDown,
            SendError::Full => Loss::WireFull,
            SendError::Invalid => Loss::Unsendable,
        })?;
        card.needs_flush = true;
        link.traffic.given.count(frame.len());
        Ok(())
    }

    /// See [`Transmitter::send_in_place`].
    pub(super) fn send_in_place(
        &mut self,
        link: LinkId,
        frame: Frame<'_>,
        pools: &Pools,
        tag: usize,
    ) -> bool {
        let Some(card) = self.card_for(link, &frame) else {
            return false;
        };
        let Some(Some(pool)) = pools.get(card) else {
            return false;
        };
        let (link, card) = (&mut self.links[usize::from(link.0)], &mut self.cards[card]);
        let queued = (card.transmitter).send_in_place(&frame.on_vlan(link.vlan), pool, tag);
        if queued {
            card.needs_flush = true;
            link.traffic.given.count(frame.len());
        }
        queued
    }

    /// See [`Transmitter::released`].
    pub(super) fn released(&mut self, mut each: impl FnMut(usize)) {
        for card in &mut self.cards {
            card.transmitter.released(&mut each);
        }
    }

    /// Tells whether any card has frames left for another call.
    #[inline]
    pub(super) fn flush(&mut self) -> bool {
        let mut unfinished = false;
        for card in self.cards.iter_mut().filter(|card| card.needs_flush) {
            card.needs_flush = card.transmitter.flush();
            unfinished |= card.needs_flush;
        }
        unfinished
    }
}
