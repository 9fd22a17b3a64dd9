//! Looks after a card or a bond: follows its cards, and tells the workers which to use.

use std::time::Duration;

use usnet_packet::ethernet::Mac;

use super::card::Card;
use crate::bond::message::Lacpdu;
use crate::bond::{Bond, Duty};
use crate::daemon::fabric::Fabric;
use crate::worker::Trunk;

/// When addresses are announced after a change of card. A switch may not forward at once.
const ANNOUNCEMENT_DELAYS: [Duration; 3] = [
    Duration::ZERO,
    Duration::from_millis(500),
    Duration::from_secs(2),
];

pub(super) struct TrunkKeeper {
    interface: String,
    pub(super) trunk: Trunk,
    /// The address of all its links.
    pub(super) mac: Mac,
    pub(super) cards: Vec<Card>,
    pub(super) bond: Option<Bond>,
    /// What the workers have been told.
    told: Vec<Duty>,
    has_fallen_back: bool,
    announcements_due: Vec<Duration>,
}

impl TrunkKeeper {
    pub(super) fn new(interface: String, trunk: Trunk, mac: Mac, cards: Vec<Card>) -> Self {
        Self {
            interface,
            bond: trunk.bond.map(|mode| Bond::new(mode, mac, cards.len())),
            told: vec![trunk.first_duty(); cards.len()],
            trunk,
            mac,
            cards,
            has_fallen_back: false,
            announcements_due: Vec::new(),
        }
    }

    pub(super) fn follow_cards(&mut self, now: Duration) {
        self.cards.iter_mut().for_each(Card::follow);
        if let Some(bond) = &mut self.bond {
            for (member, card) in self.cards.iter().enumerate() {
                bond.set_carrier(member, card.has_carrier(), now);
            }
            bond.advance(now);
        }
    }

    /// Takes a message that the switch's card with this number has received, if that is one of ours.
    pub(super) fn receive(&mut self, card: usize, message: Lacpdu, now: Duration) {
        let member = self.trunk.cards.iter().position(|&(ours, _)| ours == card);
        if let (Some(member), Some(bond)) = (member, &mut self.bond) {
            bond.receive(member, message, now);
            bond.advance(now);
        }
    }

    pub(super) fn duties(&self) -> Vec<Duty> {
        match (&self.bond, self.cards[0].has_carrier()) {
            (Some(bond), _) => bond.duties(),
            (None, true) => vec![Duty::Distributing],
            (None, false) => vec![Duty::Standby],
        }
    }

    /// The cards that send at present, each after its number among the switch's.
    pub(super) fn senders(&self) -> impl Iterator<Item = (usize, &Card)> {
        let numbers = self.trunk.cards.iter().map(|&(number, _)| number);
        let all = numbers.zip(&self.cards).zip(self.duties());
        all.filter_map(|(card, duty)| (duty == Duty::Distributing).then_some(card))
    }

    /// Has the workers do as the bond has decided, and sends what it has to say to its partner.
    pub(super) fn direct(&mut self, fabric: &Fabric, now: Duration) {
        let Some(bond) = &mut self.bond else {
            return;
        };
        let (duties, messages) = (bond.duties(), bond.messages(now));
        let had_fallen_back = std::mem::replace(&mut self.has_fallen_back, bond.has_fallen_back());
        if self.has_fallen_back && !had_fallen_back {
            log::warn!(
                "{}: nobody answers LACP, so one card is used at a time; \
                 put the switch's ports in one LACP group, or set bond = \"active-backup\"",
                self.interface
            );
        }
        if duties != self.told {
            self.told.clone_from(&duties);
            let trunk = self.trunk.clone();
            fabric.call_all(move |worker| worker.set_duties(&trunk, &duties));
            self.announcements_due = ANNOUNCEMENT_DELAYS.map(|delay| now + delay).into();
            let names: Vec<_> = self.senders().map(|(_, it)| it.name.to_string()).collect();
            match names.is_empty() {
                true => log::warn!("{} has no card to send by", self.interface),
                false => log::info!("{} sends by {}", self.interface, names.join(" and ")),
            }
        }
        for (member, message) in messages {
            let (card, _) = self.trunk.cards[member];
            // A card gives all that is not IP to its first queue, so that worker hears the partner.
            fabric.workers()[0].post(move |worker| worker.send_lacp(card, message));
        }
    }

    /// The card by which to announce the links' addresses, if that is due.
    pub(super) fn take_announcement(&mut self, now: Duration) -> Option<usize> {
        self.announcements_due.first().filter(|&&due| due <= now)?;
        self.announcements_due.remove(0);
        self.senders().next().map(|(card, _)| card)
    }
}
