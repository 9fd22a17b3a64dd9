//! Link as a state: each look at it does whatever the medium needs next, and never waits for it.

mod autoc;
mod copper;
mod i2c;
mod module;
mod nvm;
mod sfp;

use std::fmt;
use std::time::{Duration, Instant};

use self::autoc::{Autoc, Mode};
use self::sfp::Cage;
use crate::bus::Bus;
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

/// Everything between the MAC and the wire.
pub(crate) struct Phy {
    /// Only the 82599 has one.
    autoc: Option<Autoc>,
    is_loopback: bool,
    cage: Option<Cage>,
    /// When to try the set-up, unless it is done.
    set_up_at: Option<Instant>,
    is_forgotten: bool,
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
        })
    }

    /// The card was reset: the next look sets everything up again.
    pub(crate) fn forget(&mut self) {
        self.is_forgotten = true;
    }

    /// Only a card that is gone is an error. Other trouble leaves the link as it is, for a retry.
    pub(crate) fn tend(&mut self, bus: &Bus, module_changed: bool) -> Result<Link, Error> {
        if std::mem::take(&mut self.is_forgotten) {
            self.set_up_at = Some(bus.now());
        }
        match self.advance(bus, module_changed) {
            Ok(()) => {}
            Err(Error::Gone) => return Err(Error::Gone),
            Err(error) => {
                log::warn!("cannot set up the link yet: {error}");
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

    fn advance(&mut self, bus: &Bus, module_changed: bool) -> Result<(), Error> {
        if self.set_up_at.take_if(|at| *at <= bus.now()).is_some() {
            self.set_up(bus)?;
        }
        (self.cage.as_mut()).map_or(Ok(()), |cage| cage.tend(bus, module_changed))
    }

    fn set_up(&mut self, bus: &Bus) -> Result<(), Error> {
        if self.is_loopback {
            log::debug!("looping the MAC back");
            bus.set(reg::HLREG0, reg::HLREG0_LOOPBACK)?;
            return match &self.autoc {
                Some(autoc) => autoc.set(bus, Mode::ForcedUp),
                None => bus.set(reg::MACC, reg::MACC_FORCE_LINK_UP),
            };
        }
        log::debug!("setting up the link");
        if bus.model.medium == Medium::Copper {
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

fn read_link(bus: &Bus) -> Result<Link, Error> {
    // The first read returns a latched, older state.
    bus.read(reg::LINKS)?;
    let links = bus.read(reg::LINKS)?;
    if links & reg::LINKS_UP == 0 {
        return Ok(Link::Down);
    }
    let is_nbase_t = bus.model.family == Family::X550 && links & reg::LINKS_NON_STANDARD_SPEED != 0;
    Ok(match (links >> 28 & 0b11, is_nbase_t) {
        (3, false) => Link::Up(Speed::G10),
        (3, true) => Link::Up(Speed::G2_5),
        (2, _) => Link::Up(Speed::G1),
        (1, false) => Link::Up(Speed::M100),
        (1, true) => Link::Up(Speed::G5),
        _ => Link::Down,
    })
}

/// Whether a management controller that shares the port forbids changes to the link.
fn is_vetoed(bus: &Bus) -> Result<bool, Error> {
    bus.has(reg::MMNGC, reg::MMNGC_VETO)
}
