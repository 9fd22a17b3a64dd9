//! The 10GBASE-T PHY, reached by clause 45 MDIO.

use super::is_vetoed;
use crate::bus::{Bus, millis};
use crate::semaphore::{self, Resource};
use crate::{Error, Family, reg};

/// A PHY register: its device, and its number there.
#[derive(Clone, Copy)]
struct Mdio(u32, u32);

const IDENTIFIER: Mdio = Mdio(1, 2);
const ALARMS: Mdio = Mdio(1, 0x9005);
const OVERHEATED: u32 = 1 << 3;
const VENDOR_CONTROL: Mdio = Mdio(30, 0);
const LOW_POWER: u32 = 1 << 11;
const NEGOTIATION: Mdio = Mdio(7, 0);
const RESTART: u32 = 1 << 9;
const ADVERTISEMENT: Mdio = Mdio(7, 0x10);
const ADVERTISE_100M: u32 = 1 << 8;
const NEXT_PAGE: Mdio = Mdio(7, 0x17);
const NEXT_PAGE_1G: u32 = 1 << 14;
const ADVERTISEMENT_10G: Mdio = Mdio(7, 0x20);
const ADVERTISE_10G: u32 = 1 << 12;
const VENDOR_ADVERTISEMENT: Mdio = Mdio(7, 0xC400);
const ADVERTISE_1G: u32 = 1 << 15;
const ADVERTISE_2_5G_AND_5G: u32 = 0b11 << 10;

#[derive(Clone, Copy)]
enum Cycle {
    Address = 0,
    Write = 1,
    Read = 3,
}

/// Powers the X540's or X550's PHY, which Linux leaves off.
pub(super) fn power_up(bus: &Bus) -> Result<(), Error> {
    Phy::with(bus, |phy| phy.modify(VENDOR_CONTROL, LOW_POWER, 0))
}

/// Has the PHY negotiate 10G, 1G or 100M.
pub(super) fn negotiate(bus: &Bus) -> Result<(), Error> {
    if !bus.is_82599() {
        power_up(bus)?;
    }
    Phy::with(bus, |phy| {
        match bus.model.family {
            Family::I82599 => phy.modify(NEXT_PAGE, 0, NEXT_PAGE_1G)?,
            Family::X540 => phy.modify(VENDOR_ADVERTISEMENT, 0, ADVERTISE_1G)?,
            // Some switches fail to negotiate at all when they are offered 2.5G and 5G.
            Family::X550 => {
                phy.modify(VENDOR_ADVERTISEMENT, ADVERTISE_2_5G_AND_5G, ADVERTISE_1G)?
            }
        }
        phy.modify(ADVERTISEMENT_10G, 0, ADVERTISE_10G)?;
        phy.modify(ADVERTISEMENT, 0, ADVERTISE_100M)?;
        if is_vetoed(bus)? {
            return Ok(());
        }
        phy.modify(NEGOTIATION, 0, RESTART)
    })
}

/// Whether the 82599's PHY has switched itself off.
pub(super) fn is_overheated(bus: &Bus) -> Result<bool, Error> {
    Phy::with(bus, |phy| Ok(phy.read(ALARMS)? & OVERHEATED != 0))
}

struct Phy<'a> {
    bus: &'a Bus,
    address: u32,
}

impl<'a> Phy<'a> {
    /// Claims the PHY, finds its address, and runs `work` on it.
    fn with<T>(bus: &'a Bus, work: impl FnOnce(Self) -> Result<T, Error>) -> Result<T, Error> {
        semaphore::holding(bus, Resource::Phy, || {
            for address in 0..32 {
                let phy = Self { bus, address };
                if !matches!(phy.read(IDENTIFIER)?, 0 | 0xFFFF) {
                    return work(phy);
                }
            }
            Err(Error::Timeout("the copper PHY to answer"))
        })
    }

    fn modify(&self, register: Mdio, clear: u32, set: u32) -> Result<(), Error> {
        let value = self.read(register)? & !clear | set;
        self.bus.write(reg::MSRWD, value);
        self.cycle(register, Cycle::Address)?;
        self.cycle(register, Cycle::Write)
    }

    fn read(&self, register: Mdio) -> Result<u32, Error> {
        self.cycle(register, Cycle::Address)?;
        self.cycle(register, Cycle::Read)?;
        Ok(self.bus.read(reg::MSRWD)? >> 16)
    }

    fn cycle(&self, Mdio(device, number): Mdio, cycle: Cycle) -> Result<(), Error> {
        let command = number | device << 16 | self.address << 21 | (cycle as u32) << 26;
        self.bus.write(reg::MSCA, command | reg::MSCA_BUSY);
        let is_over = || Ok(!self.bus.has(reg::MSCA, reg::MSCA_BUSY)?);
        self.bus.wait("an MDIO cycle", millis(2), is_over)
    }
}
