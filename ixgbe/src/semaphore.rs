//! Claims on what the two ports and the firmware share.

use std::time::Duration;

use crate::bus::{Bus, millis};
use crate::trace::note;
use crate::{Error, Family, reg};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Resource {
    Nvm,
    /// This port's MDIO or I2C bus.
    Phy,
    MacRegisters,
    /// The X550's interface for commands to its firmware.
    Commands,
}

/// A resource's bits in SW_FW_SYNC.
#[derive(Clone, Copy)]
struct Bits {
    software: u32,
    /// Set while the firmware or the hardware uses it.
    firmware: u32,
}

impl Resource {
    fn bits(self, bus: &Bus) -> Result<Bits, Error> {
        let (software, firmware) = match self {
            Self::Nvm if bus.is_82599() => (1 << 0, 1 << 5),
            // The hardware sets bit 4 while it updates the flash.
            Self::Nvm => (1 << 0, 1 << 5 | 1 << 4),
            Self::Phy if bus.is_second_port()? => (1 << 2, 1 << 7),
            Self::Phy => (1 << 1, 1 << 6),
            Self::MacRegisters => (1 << 3, 1 << 8),
            Self::Commands => (1 << 10, 0),
        };
        Ok(Bits { software, firmware })
    }
}

/// Runs `work` with `resource` claimed, and releases it whatever the outcome.
pub(crate) fn holding<T>(
    bus: &Bus,
    resource: Resource,
    work: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    let bits = resource.bits(bus)?;
    let patience = match bus.model.family {
        Family::X550 => Duration::from_secs(5),
        _ => Duration::from_secs(1),
    };
    if !bus.poll(patience, || try_claim(bus, bits))? {
        note!(
            bus,
            Warn,
            "the card's {resource:?} semaphore has been held for {patience:?}; taking it"
        );
        seize(bus, bits)?;
    }
    let outcome = work();
    locked(bus, || bus.clear(reg::SW_FW_SYNC, bits.software))?;
    outcome
}

/// Clears the claims of a driver that was killed, which would keep the firmware waiting.
pub(crate) fn clear_stale(bus: &Bus) -> Result<(), Error> {
    let resources = [Resource::Phy, Resource::Nvm, Resource::MacRegisters];
    (resources.into_iter()).try_for_each(|resource| holding(bus, resource, || Ok(())))
}

fn try_claim(bus: &Bus, bits: Bits) -> Result<bool, Error> {
    locked(bus, || {
        let claims = bus.read(reg::SW_FW_SYNC)?;
        let is_free = claims & (bits.software | bits.firmware) == 0;
        if is_free {
            bus.write(reg::SW_FW_SYNC, claims | bits.software);
        }
        Ok(is_free)
    })
}

/// Takes a resource from a holder that must be dead. Only the 82599 lets a driver clear the
/// firmware's claim: on the others it is ignored.
fn seize(bus: &Bus, bits: Bits) -> Result<(), Error> {
    let firmware = if bus.is_82599() { bits.firmware } else { 0 };
    locked(bus, || {
        bus.clear(reg::SW_FW_SYNC, bits.software | firmware)?;
        bus.set(reg::SW_FW_SYNC, bits.software)
    })
}

/// Runs `work` under the two locks that guard the claims: one between the ports' drivers, and one
/// between them and the firmware.
fn locked<T>(bus: &Bus, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    // They are only ever held for microseconds, so a holder that stays is dead.
    if !lock(bus)? {
        unlock(bus)?;
        if !lock(bus)? {
            unlock(bus)?;
            return Err(Error::Timeout("the lock on the card's semaphores"));
        }
    }
    let outcome = work();
    unlock(bus)?;
    outcome
}

fn lock(bus: &Bus) -> Result<bool, Error> {
    // SMBI and REGSMP are taken by the read that finds them clear.
    let against_drivers = || Ok(!bus.has(reg::SWSM, reg::SWSM_SMBI)?);
    let against_firmware = || {
        if bus.is_82599() {
            bus.set(reg::SWSM, reg::SWSM_SWESMBI)?;
            bus.has(reg::SWSM, reg::SWSM_SWESMBI)
        } else {
            Ok(!bus.has(reg::SW_FW_SYNC, reg::SW_FW_SYNC_REGSMP)?)
        }
    };
    Ok(bus.poll(millis(100), against_drivers)? && bus.poll(millis(100), against_firmware)?)
}

fn unlock(bus: &Bus) -> Result<(), Error> {
    if !bus.is_82599() {
        bus.clear(reg::SW_FW_SYNC, reg::SW_FW_SYNC_REGSMP)?;
    }
    bus.clear(reg::SWSM, reg::SWSM_SMBI | reg::SWSM_SWESMBI)?;
    bus.flush()
}
