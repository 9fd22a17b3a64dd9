//! The X550's firmware, which stands between a driver and parts of the card.

use crate::bus::{Bus, millis};
use crate::semaphore::{self, Resource};
use crate::{Error, Family, reg};

const READ_NVM: u8 = 0x31;
const DISABLE_RECEIVE: u8 = 0xDE;
/// Stands for a checksum that firmware need not check.
const NO_CHECKSUM: u8 = 0xFF;
/// The word of FLEX_MNG at which data from the NVM starts.
const NVM_DATA: u32 = 3;
/// The most words that one command reads.
pub(crate) const LONGEST_READ: u16 = 512;

/// Refuses a card whose firmware has given up on its NVM.
pub(crate) fn check(bus: &Bus) -> Result<(), Error> {
    if bus.model.family == Family::X550 && bus.has(reg::FWSM, reg::FWSM_RECOVERY)? {
        return Err(Error::Nvm("has put its firmware in recovery mode"));
    }
    Ok(())
}

/// Asks firmware to turn receive off, as Intel's drivers do.
pub(crate) fn disable_receive(bus: &Bus) -> Result<(), Error> {
    let port = u8::from(bus.is_second_port()?);
    let request = [[DISABLE_RECEIVE, 1, 0, NO_CHECKSUM], [port, 0, 0, 0]];
    semaphore::holding(bus, Resource::Commands, || run(bus, &request))
}

/// Reads up to [`LONGEST_READ`] words. The caller holds the NVM.
pub(crate) fn read_nvm(bus: &Bus, first: u32, count: u16) -> Result<Vec<u16>, Error> {
    let [len_high, len_low] = (2 * count).to_be_bytes();
    let request = [
        [READ_NVM, 0, 6, NO_CHECKSUM],
        (2 * first).to_be_bytes(),
        [len_high, len_low, 0, 0],
        [0; 4],
    ];
    semaphore::holding(bus, Resource::Commands, || {
        run(bus, &request)?;
        let mut words = Vec::new();
        for index in 0..u32::from(count.div_ceil(2)) {
            let [a, b, c, d] = bus.read(reg::FLEX_MNG.at(NVM_DATA + index))?.to_le_bytes();
            words.extend([[a, b], [c, d]].map(u16::from_le_bytes));
        }
        words.truncate(count.into());
        Ok(words)
    })
}

fn run(bus: &Bus, request: &[[u8; 4]]) -> Result<(), Error> {
    const ANSWER: &str = "the card's firmware to answer";
    bus.set(reg::FWSTS, reg::FWSTS_WAS_RESET)?;
    if !bus.has(reg::HICR, reg::HICR_ENABLED)? {
        return Err(Error::Timeout(ANSWER));
    }
    for (register, bytes) in reg::FLEX_MNG.iter().zip(request) {
        bus.write(register, u32::from_le_bytes(*bytes));
    }
    bus.set(reg::HICR, reg::HICR_COMMAND)?;
    bus.wait(ANSWER, millis(500), || {
        Ok(bus.read(reg::HICR)? & (reg::HICR_COMMAND | reg::HICR_ANSWERED) == reg::HICR_ANSWERED)
    })
}
