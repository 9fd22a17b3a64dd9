//! One card's side of LACP: the receive, periodic, mux and transmit machines of IEEE 802.1AX.
//!
//! A port is always active, and asks for a message every second. It attaches as soon as it is
//! selected: the standard's wait for further ports would only prolong every restart.

use std::time::Duration;

use usnet_packet::ethernet::Mac;

use super::Duty;
use super::message::state::*;
use super::message::{End, FAST_PERIOD, Lacpdu};

const TIMEOUT: Duration = Duration::from_secs(3);
/// The most messages in any [`FAST_PERIOD`].
const BURST: usize = 3;
/// The lowest priority, which leaves every choice to the partner.
const PRIORITY: u16 = u16::MAX;
/// Systems tell bonds apart by address, so all can have one key.
const KEY: u16 = 1;

/// The receive machine's state.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reception {
    /// There is no carrier.
    Disabled,
    /// The partner's last message holds until this time.
    Current(Duration),
    /// A message is overdue, and is awaited until this time.
    Expired(Duration),
    /// The partner does not speak LACP.
    Defaulted,
}

/// What the ports that can work together have in common: the partner's system and key, and its
/// port if that works only alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Aggregate(u16, Mac, u16, Option<u16>);

pub(crate) struct Port {
    /// This end, with the bits of its state that never change.
    own: End,
    reception: Reception,
    partner: Option<End>,
    /// Whether the partner's last message described this end rightly.
    is_known_to_partner: bool,
    is_selected: bool,
    /// Whether the partner's idea of this end is out of date.
    must_correct: bool,
    /// The state in the last message.
    said: u8,
    /// When the last messages were sent, the latest last.
    sent_at: [Option<Duration>; BURST],
}

impl Port {
    pub(super) fn new(system: Mac, number: u16) -> Self {
        Self {
            own: End {
                system_priority: PRIORITY,
                system,
                key: KEY,
                port_priority: PRIORITY,
                port: number,
                state: ACTIVE | SHORT_TIMEOUT | AGGREGATION,
            },
            reception: Reception::Disabled,
            partner: None,
            is_known_to_partner: false,
            is_selected: false,
            must_correct: false,
            said: 0,
            sent_at: [None; BURST],
        }
    }

    pub(super) fn set_enabled(&mut self, is_enabled: bool, now: Duration) {
        self.partner = None;
        self.must_correct = true;
        self.reception = match is_enabled {
            true => Reception::Expired(now + TIMEOUT),
            false => Reception::Disabled,
        };
    }

    pub(super) fn receive(&mut self, message: Lacpdu, now: Duration) {
        // The bond's own message has come round a loop, which an aggregate would close.
        if self.reception == Reception::Disabled || message.actor.system == self.own.system {
            return;
        }
        let checked = ACTIVE | SHORT_TIMEOUT | AGGREGATION | IN_SYNC;
        self.must_correct |= !message.partner.matches(self.actor(), checked);
        self.is_known_to_partner =
            message.partner.matches(self.own, AGGREGATION) || !message.actor.has(AGGREGATION);
        let before = self.aggregate();
        self.partner = Some(message.actor);
        self.is_selected &= self.aggregate() == before;
        self.reception = Reception::Current(now + TIMEOUT);
    }

    /// Keeps the partner from timing out before `time`.
    pub(super) fn wait_until(&mut self, time: Duration) {
        if let Reception::Current(until) | Reception::Expired(until) = &mut self.reception {
            *until = time.max(*until);
        }
    }

    pub(super) fn expire(&mut self, now: Duration) {
        match self.reception {
            Reception::Current(until) if until <= now => {
                self.reception = Reception::Expired(now + TIMEOUT);
                // As the standard has it, which also makes the partner answer at once.
                if let Some(partner) = &mut self.partner {
                    partner.state = partner.state & !IN_SYNC | SHORT_TIMEOUT;
                }
            }
            Reception::Expired(until) if until <= now => {
                self.reception = Reception::Defaulted;
                self.partner = None;
            }
            _ => {}
        }
    }

    pub(super) fn aggregate(&self) -> Option<Aggregate> {
        let partner = self.partner?;
        let alone = (!partner.has(AGGREGATION)).then_some(partner.port);
        Some(Aggregate(
            partner.system_priority,
            partner.system,
            partner.key,
            alone,
        ))
    }

    pub(super) fn is_defaulted(&self) -> bool {
        self.reception == Reception::Defaulted
    }

    pub(super) fn is_partner_in_sync(&self) -> bool {
        self.is_known_to_partner && self.partner.is_some_and(|partner| partner.has(IN_SYNC))
    }

    pub(super) fn is_selected(&self) -> bool {
        self.is_selected
    }

    pub(super) fn set_selected(&mut self, is_selected: bool) {
        self.is_selected = is_selected;
    }

    /// The mux machine, with independent control of collecting and distributing.
    pub(super) fn duty(&self) -> Duty {
        match self.partner {
            _ if !self.is_selected || !self.is_partner_in_sync() => Duty::Standby,
            Some(partner) if partner.has(COLLECTING) => Duty::Distributing,
            _ => Duty::Collecting,
        }
    }

    /// This end, as its next message would describe it.
    pub(crate) fn actor(&self) -> End {
        let bits = [
            (IN_SYNC, self.is_selected),
            (COLLECTING, self.duty() >= Duty::Collecting),
            (DISTRIBUTING, self.duty() == Duty::Distributing),
            (DEFAULTED, self.partner.is_none()),
            (EXPIRED, matches!(self.reception, Reception::Expired(_))),
        ];
        let set = bits.into_iter().filter(|&(_, is_set)| is_set);
        let state = set.fold(self.own.state, |state, (bit, _)| state | bit);
        End { state, ..self.own }
    }

    /// The other end, if it has been heard lately.
    pub(crate) fn partner(&self) -> Option<End> {
        self.partner
    }

    /// The message that is due, if one is.
    pub(super) fn message(&mut self, now: Duration) -> Option<Lacpdu> {
        // A partner that is unknown may be passive, and waiting to be spoken to.
        let period = self.partner.map_or(FAST_PERIOD, |it| it.period());
        let [earliest, .., latest] = self.sent_at;
        let has_passed = |since: Option<Duration>, time| since.is_none_or(|at| at + time <= now);
        let actor = self.actor();
        let is_due = self.must_correct || actor.state != self.said || has_passed(latest, period);
        if self.reception == Reception::Disabled || !is_due || !has_passed(earliest, FAST_PERIOD) {
            return None;
        }
        self.sent_at.rotate_left(1);
        self.sent_at[BURST - 1] = Some(now);
        self.must_correct = false;
        self.said = actor.state;
        let partner = self.partner.unwrap_or_default();
        Some(Lacpdu { actor, partner })
    }
}
