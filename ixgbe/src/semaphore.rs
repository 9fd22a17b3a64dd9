//! Claims on what the two ports and the firmware share.

use std::time::Duration;

use crate::bus::{Bus, millis};
use crate::{Error, Family, reg};

/// The firmware's claim on a resource is this many bits above the software's.
const FIRMWARE_SHIFT: u32 = 5;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Resource {
    Nvm,
    /// This port's MDIO or I2C bus.
    Phy,
    MacRegisters,
}

impl Resource {
    fn bit(self, bus: &Bus) -> Result<u32, Error> {
        Ok(match self {
            Self::Nvm => 1 << 0,
            Self::Phy if bus.has(reg::STATUS, reg::STATUS_SECOND_PORT)? => 1 << 2,
            Self::Phy => 1 << 1,
            Self::MacRegisters => 1 << 3,
        })
    }
}

/// Runs `work` with `resource` claimed, and releases it whatever the outcome.
pub(crate) fn holding<T>(
    bus: &Bus,
    resource: Resource,
    work: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    let bit = resource.bit(bus)?;
    let patience = match bus.model.family {
        Family::X550 => Duration::from_secs(5),
        _ => Duration::from_secs(1),
    };
    bus.wait(
        "the firmware or the other port to release a semaphore",
        patience,
        || try_claim(bus, bit),
    )?;
    let outcome = work();
    release(bus, bit)?;
    outcome
}

/// Clears the claims of a driver that was killed. A living one lets go within a second.
pub(crate) fn clear_stale(bus: &Bus) -> Result<(), Error> {
    for resource in [Resource::Phy, Resource::Nvm, Resource::MacRegisters] {
        let bit = resource.bit(bus)?;
        if !bus.poll(Duration::from_secs(1), || try_claim(bus, bit))? {
            log::warn!("the card's {resource:?} semaphore stays claimed; taking it as stale");
        }
        release(bus, bit)?;
    }
    Ok(())
}

fn try_claim(bus: &Bus, bit: u32) -> Result<bool, Error> {
    locked(bus, || {
        let claims = bus.read(reg::SW_FW_SYNC)?;
        let is_free = claims & (bit | bit << FIRMWARE_SHIFT) == 0;
        if is_free {
            bus.write(reg::SW_FW_SYNC, claims | bit);
        }
        Ok(is_free)
    })
}

fn release(bus: &Bus, bit: u32) -> Result<(), Error> {
    locked(bus, || bus.clear(reg::SW_FW_SYNC, bit))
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
