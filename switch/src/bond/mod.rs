//! Which of a bond's cards carry frames. Carrier, messages and the time go in; there is no I/O.
//!
//! Tell a [`Bond`] what has happened, then [`advance`](Bond::advance) it, apply its
//! [`duties`](Bond::duties), and only then send its [`messages`](Bond::messages), which promise
//! those duties to the partner.

pub(crate) mod message;
mod port;
mod spread;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::time::Duration;

use usnet_packet::ethernet::Mac;

use self::message::{FAST_PERIOD, Lacpdu};
pub(crate) use self::port::Port;
pub(crate) use self::spread::pick_card;
use crate::config::BondMode;

/// What a card does for its bond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Duty {
    /// Nothing: what it receives is dropped.
    Standby,
    /// It receives, and will send once its partner receives too.
    Collecting,
    /// It receives and sends.
    Distributing,
}

pub(crate) struct Bond {
    has_carrier: Vec<bool>,
    /// LACP's view of each card. An active-backup bond has none.
    ports: Vec<Port>,
    /// The one card in use, in an active-backup bond or while no partner speaks LACP.
    lone: Option<usize>,
    advanced_at: Duration,
}

impl Bond {
    /// A bond of this many `cards`, none of which has carrier yet.
    pub(crate) fn new(mode: BondMode, mac: Mac, cards: usize) -> Self {
        let ports = (1..).take(cards).map(|number| Port::new(mac, number));
        Self {
            has_carrier: vec![false; cards],
            ports: match mode {
                BondMode::Lacp => ports.collect(),
                BondMode::ActiveBackup => Vec::new(),
            },
            lone: None,
            advanced_at: Duration::ZERO,
        }
    }

    pub(crate) fn set_carrier(&mut self, card: usize, is_up: bool, now: Duration) {
        let has_changed = std::mem::replace(&mut self.has_carrier[card], is_up) != is_up;
        if let Some(port) = self.ports.get_mut(card).filter(|_| has_changed) {
            port.set_enabled(is_up, now);
        }
    }

    pub(crate) fn receive(&mut self, card: usize, message: Lacpdu, now: Duration) {
        if let Some(port) = self.ports.get_mut(card) {
            port.receive(message, now);
        }
    }

    /// Lets timers run out, and chooses the cards to use. Call it several times a second.
    pub(crate) fn advance(&mut self, now: Duration) {
        // If the caller has been held up, what the partner said meanwhile is yet to be read.
        if now > std::mem::replace(&mut self.advanced_at, now) + FAST_PERIOD {
            (self.ports.iter_mut()).for_each(|port| port.wait_until(now + FAST_PERIOD));
        }
        self.ports.iter_mut().for_each(|port| port.expire(now));
        let best = self.best_port().and_then(Port::aggregate);
        for port in &mut self.ports {
            port.set_selected(best.is_some() && port.aggregate() == best);
        }
        // A card that comes back does not take over again, as each change loses frames.
        let may_go_alone = |&card: &usize| match self.ports.get(card) {
            Some(port) => best.is_none() && port.is_defaulted(),
            None => self.has_carrier[card],
        };
        let mut candidates = self.lone.into_iter().chain(0..self.has_carrier.len());
        self.lone = candidates.find(may_go_alone);
    }

    /// A port of the aggregate to use. Cards that lead to different partners cannot work together.
    fn best_port(&self) -> Option<&Port> {
        let merit = |port: &Port| {
            let together = || (self.ports.iter()).filter(|it| it.aggregate() == port.aggregate());
            let ready = together().filter(|it| it.is_partner_in_sync()).count();
            (ready, together().any(Port::is_selected), together().count())
        };
        let heard = self.ports.iter().filter(|port| port.aggregate().is_some());
        heard.min_by_key(|port| Reverse(merit(port)))
    }

    /// What each card is to do.
    pub(crate) fn duties(&self) -> Vec<Duty> {
        let duty = |card| match self.ports.get(card) {
            _ if self.lone == Some(card) => Duty::Distributing,
            Some(port) => port.duty(),
            None => Duty::Standby,
        };
        (0..self.has_carrier.len()).map(duty).collect()
    }

    /// The messages that are due, each with the card that is to send it.
    pub(crate) fn messages(&mut self, now: Duration) -> Vec<(usize, Lacpdu)> {
        let ports = self.ports.iter_mut().enumerate();
        let due = ports.filter_map(|(card, port)| Some((card, port.message(now)?)));
        due.collect()
    }

    /// LACP's view of a card, if the bond speaks that.
    pub(crate) fn port(&self, card: usize) -> Option<&Port> {
        self.ports.get(card)
    }

    /// Whether an LACP bond has found no partner, and uses one card as active-backup would.
    pub(crate) fn has_fallen_back(&self) -> bool {
        !self.ports.is_empty() && self.lone.is_some()
    }
}
