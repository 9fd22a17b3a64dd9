//! The 82599's link mode.

use super::{board, is_vetoed};
use crate::bus::{Bus, millis};
use crate::semaphore::{self, Resource};
use crate::trace::note;
use crate::{Error, reg};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// As the board's maker set it.
    Nvm,
    /// Up with no partner, for loopback.
    ForcedUp,
    Negotiated1G,
    Serial10G,
}

/// AUTOC as the NVM loaded it.
#[derive(Clone, Copy)]
pub(super) struct Autoc(u32);

impl Autoc {
    pub(super) fn save(bus: &Bus) -> Result<Self, Error> {
        // A self-test that was killed may have left the link forced up.
        Ok(Self(bus.read(reg::AUTOC)? & !reg::AUTOC_FORCE_LINK_UP))
    }

    pub(super) fn set(self, bus: &Bus, mode: Mode) -> Result<(), Error> {
        if is_vetoed(bus)? {
            note!(
                bus,
                Debug,
                "a management controller keeps the link mode as it is"
            );
            return Ok(());
        }
        let select = |link_mode: u32| self.0 & !reg::AUTOC_MODE | link_mode << 13;
        let value = match mode {
            Mode::Nvm => self.0,
            Mode::ForcedUp => select(1) | reg::AUTOC_FORCE_LINK_UP,
            Mode::Negotiated1G => select(2),
            Mode::Serial10G => select(3),
        };
        let write = || write_and_reset_pipeline(bus, value);
        if board::firmware_manages_link(bus)? {
            semaphore::holding(bus, Resource::MacRegisters, write)?;
        } else {
            write()?;
        }
        // LINKS is noise until then.
        bus.settle(millis(50))
    }
}

/// A new mode takes effect only when negotiation restarts in another mode first.
fn write_and_reset_pipeline(bus: &Bus, autoc: u32) -> Result<(), Error> {
    bus.write(reg::AUTOC, autoc);
    if bus.has(reg::AUTOC2, reg::AUTOC2_LINK_DISABLED)? {
        bus.clear(reg::AUTOC2, reg::AUTOC2_LINK_DISABLED)?;
        bus.flush()?;
    }
    let restart = autoc | reg::AUTOC_RESTART;
    bus.write(reg::AUTOC, restart ^ reg::AUTOC_MODE_TOP_BIT);
    bus.settle(millis(4))?;
    if !bus.poll(millis(40), || bus.has(reg::ANLP1, reg::ANLP1_STATE))? {
        note!(bus, Debug, "negotiation did not restart; going on");
    }
    bus.write(reg::AUTOC, restart);
    bus.flush()
}
