//! The 82599's SFP+ cage: hot plug, analogue settings, laser and the search for a common speed.

use std::time::{Duration, Instant};

use super::autoc::{Autoc, Mode};
use super::module::Module;
use super::{Alarm, Link, board, is_vetoed, read_link};
use crate::bus::{Bus, micros, millis};
use crate::semaphore::{self, Resource};
use crate::trace::note;
use crate::{Error, reg};

/// How often an empty cage is looked into, for boards that raise no interrupt.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

/// How long a dual-speed module stays at each speed while there is no link. The first round finds
/// a prompt partner quickly; later ones allow for the 8 s that a 10G link has been seen to take.
const FIRST_DWELL: Duration = Duration::from_secs(1);
const DWELL_10G: Duration = Duration::from_secs(9);
const DWELL_1G: Duration = Duration::from_secs(3);

pub(super) struct Cage {
    autoc: Autoc,
    has_crosstalk: bool,
    was_present: bool,
    module: Option<Module>,
    /// Speeds tried since the module came. An odd number means that it is at 1G.
    speed_changes: u32,
    /// When to look for a module or to try its other speed.
    next_step: Instant,
}

impl Cage {
    /// Lights the laser, which Linux leaves off. Until a module is known the NVM's settings apply.
    pub(super) fn open(bus: &Bus, autoc: Autoc) -> Result<Self, Error> {
        if bus.has(reg::ESDP, reg::ESDP_LASER_OFF)? {
            set_laser(bus, true)?;
        }
        Ok(Self {
            autoc,
            has_crosstalk: board::has_crosstalk(bus)?,
            was_present: false,
            module: None,
            speed_changes: 0,
            next_step: bus.now(),
        })
    }

    pub(super) fn alarm(&self) -> Option<Alarm> {
        match self.module? {
            Module::Foreign(identifier) => Some(Alarm::NotSfp(identifier)),
            Module::Unknown => Some(Alarm::UnknownModule),
            _ => None,
        }
    }

    pub(super) fn link(&self, bus: &Bus) -> Result<Link, Error> {
        if self.has_crosstalk && !bus.has(reg::ESDP, reg::ESDP_MODULE_PRESENT)? {
            return Ok(Link::Down);
        }
        read_link(bus)
    }

    pub(super) fn tend(&mut self, bus: &Bus, module_changed: bool) -> Result<(), Error> {
        let is_present = bus.has(reg::ESDP, reg::ESDP_MODULE_PRESENT)?;
        if std::mem::replace(&mut self.was_present, is_present) != is_present || module_changed {
            self.module = None;
            self.next_step = bus.now();
        }
        match self.module {
            Some(Module::DualSpeed) if self.link(bus)?.is_up() => {
                // A link that drops gets its time at the same speed first.
                self.next_step = bus.now() + self.dwell();
                Ok(())
            }
            _ if bus.now() < self.next_step => Ok(()),
            Some(Module::DualSpeed) if !is_vetoed(bus)? => {
                self.speed_changes = self.speed_changes.wrapping_add(1);
                self.select_speed(bus)
            }
            Some(Module::Foreign(_)) => self.look(bus),
            Some(_) => Ok(()),
            // Loading the module's settings again could upset a management controller's link.
            None if is_vetoed(bus)? && self.link(bus)?.is_up() => Ok(()),
            None => self.look(bus),
        }
    }

    fn look(&mut self, bus: &Bus) -> Result<(), Error> {
        self.module = Module::identify(bus)?;
        self.next_step = bus.now() + LOOK_INTERVAL;
        let module = match self.module {
            None | Some(Module::Foreign(_)) => return Ok(()),
            Some(module) => module,
        };
        load_analogue_settings(bus, module)?;
        match module {
            _ if is_vetoed(bus)? => Ok(()),
            Module::DualSpeed => {
                self.speed_changes = 0;
                self.select_speed(bus)?;
                // A moment of darkness makes the partner start its own search again.
                set_laser(bus, false)?;
                set_laser(bus, true)
            }
            Module::Only1G => self.autoc.set(bus, Mode::Negotiated1G),
            _ => self.autoc.set(bus, Mode::Serial10G),
        }
    }

    fn select_speed(&mut self, bus: &Bus) -> Result<(), Error> {
        let (rate, mode) = match self.speed_changes % 2 {
            0 => (reg::ESDP_RATE_10G, Mode::Serial10G),
            _ => (0, Mode::Negotiated1G),
        };
        bus.modify(
            reg::ESDP,
            reg::ESDP_RATE_10G,
            reg::ESDP_RATE_IS_OUTPUT | rate,
        )?;
        bus.settle(millis(40))?;
        self.autoc.set(bus, mode)?;
        self.next_step = bus.now() + self.dwell();
        Ok(())
    }

    fn dwell(&self) -> Duration {
        match self.speed_changes {
            0 | 1 => FIRST_DWELL,
            changes if changes % 2 == 0 => DWELL_10G,
            _ => DWELL_1G,
        }
    }
}

fn load_analogue_settings(bus: &Bus, module: Module) -> Result<(), Error> {
    let port = u16::from(bus.is_second_port()?);
    let settings = match module.settings_id() {
        Some(id) => board::analogue_settings(bus, id + port)?,
        None => None,
    };
    let Some(settings) = settings else {
        note!(
            bus,
            Warn,
            "the card has no analogue settings for this module; trying its defaults"
        );
        return Ok(());
    };
    semaphore::holding(bus, Resource::MacRegisters, || {
        settings.iter().try_for_each(|&setting| {
            bus.write(reg::CORECTL, setting.into());
            bus.flush()
        })
    })?;
    // Gives the firmware a turn at the semaphore.
    bus.sleep(millis(10));
    Ok(())
}

fn set_laser(bus: &Bus, on: bool) -> Result<(), Error> {
    if on {
        bus.clear(reg::ESDP, reg::ESDP_LASER_OFF)?;
        bus.settle(millis(100))
    } else if is_managed(bus)? {
        Ok(())
    } else {
        bus.set(reg::ESDP, reg::ESDP_LASER_OFF)?;
        bus.settle(micros(100))
    }
}

/// Whether a management controller's traffic passes through this port.
fn is_managed(bus: &Bus) -> Result<bool, Error> {
    Ok(
        bus.read(reg::FWSM)? & reg::FWSM_MODE == reg::FWSM_MODE_PASS_THROUGH
            && bus.has(reg::MANC, reg::MANC_RECEIVE)?
            && !bus.has(reg::FACTPS, reg::FACTPS_MANAGEMENT_GATED)?,
    )
}
