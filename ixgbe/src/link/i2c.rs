//! The I2C bus to an SFP+ module, driven bit by bit at 100 kHz.

use crate::bus::{Bus, micros};
use crate::semaphore::{self, Resource};
use crate::{Error, reg};

const MODULE_WRITE: u8 = 0xA0;
const MODULE_READ: u8 = 0xA1;

/// Reads a byte of the module's identification page. `None` if nothing answers.
pub(super) fn read_byte(bus: &Bus, offset: u8) -> Result<Option<u8>, Error> {
    semaphore::holding(bus, Resource::Phy, || {
        let wires = Wires(bus);
        let byte = wires.read_byte(offset)?;
        if byte.is_none() {
            wires.clear()?;
        }
        wires.stop()?;
        Ok(byte)
    })
}

/// Between its methods the clock is low, unless the bus is idle.
struct Wires<'a>(&'a Bus);

impl Wires<'_> {
    fn read_byte(&self, offset: u8) -> Result<Option<u8>, Error> {
        self.start()?;
        if !(self.send(MODULE_WRITE)? && self.send(offset)?) {
            return Ok(None);
        }
        self.start()?;
        if !self.send(MODULE_READ)? {
            return Ok(None);
        }
        Ok(Some(self.exchange(0xFF)?.0))
    }

    fn send(&self, byte: u8) -> Result<bool, Error> {
        Ok(self.exchange(byte)?.1)
    }

    /// Clocks a byte and its acknowledgement. A one leaves the line to the module.
    fn exchange(&self, sent: u8) -> Result<(u8, bool), Error> {
        let mut seen = 0;
        for bit in (0..8).rev() {
            seen |= u8::from(self.clock(sent >> bit & 1 != 0)?) << bit;
        }
        Ok((seen, !self.clock(true)?))
    }

    fn clock(&self, data: bool) -> Result<bool, Error> {
        self.drive(reg::I2CCTL_DATA_OUT, data)?;
        self.raise_clock()?;
        let seen = self.0.has(reg::I2CCTL, reg::I2CCTL_DATA_IN)?;
        self.drive(reg::I2CCTL_CLOCK_OUT, false)?;
        Ok(seen)
    }

    fn start(&self) -> Result<(), Error> {
        self.drive(reg::I2CCTL_DATA_OUT, true)?;
        self.raise_clock()?;
        self.drive(reg::I2CCTL_DATA_OUT, false)?;
        self.drive(reg::I2CCTL_CLOCK_OUT, false)
    }

    fn stop(&self) -> Result<(), Error> {
        self.drive(reg::I2CCTL_DATA_OUT, false)?;
        self.raise_clock()?;
        self.drive(reg::I2CCTL_DATA_OUT, true)
    }

    /// Nine clocks end whatever a confused module was sending.
    fn clear(&self) -> Result<(), Error> {
        self.exchange(0xFF).map(drop)
    }

    /// A module may hold the clock low for a while. One that never lets go fails to acknowledge.
    fn raise_clock(&self) -> Result<(), Error> {
        let is_high = || self.0.has(reg::I2CCTL, reg::I2CCTL_CLOCK_IN);
        self.drive(reg::I2CCTL_CLOCK_OUT, true)?;
        if !is_high()? {
            self.0.poll(micros(1000), is_high)?;
            self.0.sleep(micros(5));
        }
        Ok(())
    }

    fn drive(&self, line: u32, high: bool) -> Result<(), Error> {
        self.0
            .modify(reg::I2CCTL, line, if high { line } else { 0 })?;
        self.0.settle(micros(5))
    }
}
