//! Link as a state: each look at it does whatever the medium needs next, and never waits for it.

mod autoc;
mod board;
mod copper;
mod i2c;
mod module;
mod sfp;

use std::fmt;
use std::time::{Duration, Instant};

use self::autoc::{Autoc, Mode};
use self::sfp::Cage;
use crate::bus::Bus;
use crate::trace::note;
use crate::{Error, Family, Medium, reg};

/// How long to leave a set-up that failed before trying it again.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Whether frames can be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// They can.
    Up(Speed),
    /// The card works, but has no link.
    Down,
    /// The card is gone or does not start.
    Failed,
}

impl Link {
    /// Whether it is [`Link::Up`].
    pub fn is_up(self) -> bool {
        matches!(self, Self::Up(_))
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Up(speed) => write!(f, "up at {} Mbit/s", speed.megabits()),
            Self::Down => f.write_str("down"),
            Self::Failed => f.write_str("down: the card has failed"),
        }
    }
}

/// A link's speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speed {
    /// 100 Mbit/s.
    M100 = 100,
    /// 1 Gbit/s.
    G1 = 1000,
    /// 2.5 Gbit/s.
    G2_5 = 2500,
    /// 5 Gbit/s.
    G5 = 5000,
    /// 10 Gbit/s.
    G10 = 10_000,
}

impl Speed {
    /// In Mbit/s.
    pub fn megabits(self) -> u32 {
        self as u32
    }
}

/// Trouble with a port that its operator must see to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Alarm {
    /// The 10GBASE-T PHY has switched itself off.
    #[error(
        "the card has overheated and stopped its link; improve its cooling, then power the machine off and on"
    )]
    Overheated,
    /// The module has this identifier, which is not that of an SFP or SFP+.
    #[error("the module in the cage is no SFP+ (its identifier is {0:#04x}); replace it")]
    NotSfp(u8),
    /// The module claims no standard that the card knows.
    #[error(
        "the module is of no known 1G or 10G type; trying 10G, so replace it if the link stays down"
    )]
    UnknownModule,
}

/// Everything between the MAC and the wire.
pub(crate) struct Phy {
    /// Only the 82599 has one.
    autoc: Option<Autoc>,
    is_loopback: bool,
    cage: Option<Cage>,
    /// When to try the set-up, unless it is done.
    set_up_at: Option<Instant>,
    is_forgotten: bool,
    is_overheated: bool,
}

impl Phy {
    /// To be called after the first reset, while the card still has its NVM's settings.
    pub(crate) fn new(bus: &Bus, is_loopback: bool) -> Result<Self, Error> {
        Ok(Self {
            autoc: bus.is_82599().then(|| Autoc::save(bus)).transpose()?,
            is_loopback,
            cage: None,
            set_up_at: None,
            is_forgotten: true,
            is_overheated: false,
        })
    }

    /// The card was reset: the next look sets everything up again.
    pub(crate) fn forget(&mut self) {
        self.is_forgotten = true;
    }

    pub(crate) fn alarm(&self) -> Option<Alarm> {
        let of_module = self.cage.as_ref().and_then(Cage::alarm);
        of_module.or(self.is_overheated.then_some(Alarm::Overheated))
    }

    /// Acts on the interrupt causes in `events`. Only a card that is gone is an error: other
    /// trouble leaves the link as it is, for a retry.
    pub(crate) fn tend(&mut self, bus: &Bus, events: u32) -> Result<Link, Error> {
        let before = self.alarm();
        let link = self.look(bus, events)?;
        if link.is_up() && events & (reg::CAUSE_TEMPERATURE | reg::CAUSE_PHY_ALARM) == 0 {
            self.is_overheated = false;
        }
        if let Some(alarm) = self.alarm().filter(|&alarm| Some(alarm) != before) {
            note!(bus, Error, "{alarm}");
        }
        Ok(link)
    }

    fn look(&mut self, bus: &Bus, events: u32) -> Result<Link, Error> {
        if std::mem::take(&mut self.is_forgotten) {
            self.set_up_at = Some(bus.now());
        }
        match self.advance(bus, events) {
            Ok(()) => {}
            Err(Error::Gone) => return Err(Error::Gone),
            Err(error) => {
                note!(bus, Warn, "cannot set up the link yet: {error}");
                self.cage = None;
                self.set_up_at = Some(bus.now() + RETRY_INTERVAL);
            }
        }
        match &self.cage {
            _ if self.is_loopback && self.set_up_at.is_none() => Ok(Link::Up(Speed::G10)),
            _ if self.is_loopback => Ok(Link::Down),
            Some(cage) => cage.link(bus),
            None => read_link(bus),
        }
    }

    /// Undoes what a reset would not, for the next driver.
    pub(crate) fn leave(&self, bus: &Bus) -> Result<(), Error> {
        match &self.autoc {
            _ if !self.is_loopback => Ok(()),
            Some(autoc) => autoc.set(bus, Mode::Nvm),
            None => bus.clear(reg::MACC, reg::MACC_FORCE_LINK_UP),
        }
    }

    fn advance(&mut self, bus: &Bus, events: u32) -> Result<(), Error> {
        self.is_overheated |= events & reg::CAUSE_TEMPERATURE != 0;
        // The 82599's two PHYs share the alarm pin, so a lost link may be the only sign.
        if has_external_phy(bus) && events & (reg::CAUSE_PHY_ALARM | reg::CAUSE_LINK) != 0 {
            self.is_overheated |= copper::is_overheated(bus)?;
        }
        let module_changed = events & reg::CAUSE_MODULE != 0;
        if self.set_up_at.take_if(|at| *at <= bus.now()).is_some() {
            self.set_up(bus)?;
        }
        (self.cage.as_mut()).map_or(Ok(()), |cage| cage.tend(bus, module_changed))
    }

    fn set_up(&mut self, bus: &Bus) -> Result<(), Error> {
        if self.is_loopback {
            note!(bus, Debug, "looping the MAC back");
            if !bus.is_82599() {
                // Whether loopback needs a powered PHY is unknown, and it does no harm.
                copper::power_up(bus)?;
            }
            bus.set(reg::HLREG0, reg::HLREG0_LOOPBACK)?;
            return match &self.autoc {
                Some(autoc) => autoc.set(bus, Mode::ForcedUp),
                None => bus.set(reg::MACC, reg::MACC_FORCE_LINK_UP),
            };
        }
        note!(bus, Debug, "setting up the link");
        if bus.model.medium == Medium::Copper {
            // Only the 82599's PHY still knows of an alarm from before the reset.
            self.is_overheated |= has_external_phy(bus) && copper::is_overheated(bus)?;
            copper::negotiate(bus)?;
        }
        match self.autoc {
            Some(autoc) if bus.model.medium == Medium::Sfp => {
                self.cage = Some(Cage::open(bus, autoc)?);
                Ok(())
            }
            Some(autoc) => autoc.set(bus, Mode::Nvm),
            None => Ok(()),
        }
    }
}

pub(crate) fn read_link(bus: &Bus) -> Result<Link, Error> {
    // The first read returns a latched, older state.
    bus.read(reg::LINKS).map(drop)?;
    Ok(decode(bus, bus.read(reg::LINKS)?))
}

pub(crate) fn decode(bus: &Bus, links: u32) -> Link {
    if links & reg::LINKS_UP == 0 {
        return Link::Down;
    }
    let is_nbase_t = bus.model.family == Family::X550 && links & reg::LINKS_NON_STANDARD_SPEED != 0;
    match (links >> 28 & 0b11, is_nbase_t) {
        (3, false) => Link::Up(Speed::G10),
        (3, true) => Link::Up(Speed::G2_5),
        (2, _) => Link::Up(Speed::G1),
        (1, false) => Link::Up(Speed::M100),
        (1, true) => Link::Up(Speed::G5),
        _ => Link::Down,
    }
}

fn has_external_phy(bus: &Bus) -> bool {
    bus.is_82599() && bus.model.medium == Medium::Copper
}

/// Whether a management controller that shares the port forbids changes to the link.
fn is_vetoed(bus: &Bus) -> Result<bool, Error> {
    bus.has(reg::MMNGC, reg::MMNGC_VETO)
}
