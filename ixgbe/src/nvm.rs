//! The card's configuration memory. It is never written.

use std::ops::Range;

use crate::bus::{Bus, millis};
use crate::semaphore::{self, Resource};
use crate::trace::note;
use crate::{Error, Family, firmware, reg};

/// An erased word, which also ends a list.
pub(crate) const END: u16 = 0xFFFF;
/// EERD has 14 address bits.
pub(crate) const REACH: u16 = 1 << 14;
const IMAGE_VERSION: Range<u32> = 0x2D..0x2F;
/// What the words under the checksum add up to, the checksum among them.
const SUM: u16 = 0xBABA;

/// Refuses a card whose NVM is damaged, as it would run on rubbish.
pub(crate) fn check(bus: &Bus) -> Result<(), Error> {
    let version = image_version(bus)?;
    note!(bus, Debug, "the firmware image is {version:#010x}");
    match sum(bus)? {
        Some(SUM) => Ok(()),
        Some(_) => Err(Error::Nvm("has a wrong checksum")),
        None => {
            note!(
                bus,
                Debug,
                "a section of the NVM is out of reach; not checking its checksum"
            );
            Ok(())
        }
    }
}

/// The number that `ethtool -i` shows. Its halves come in either order, and a mark tells which.
fn image_version(bus: &Bus) -> Result<u32, Error> {
    let halves = read(bus, IMAGE_VERSION)?;
    let (first, second) = (u32::from(halves[0]), u32::from(halves[1]));
    Ok(match second & 0x8000 {
        0 => first << 16 | second,
        _ => second << 16 | first,
    })
}

/// Adds up the header and the sections that it points to. Each family has its own choice of them.
fn sum(bus: &Bus) -> Result<Option<u16>, Error> {
    let family = bus.model.family;
    let header = read(bus, 0..if family == Family::X550 { 0x42 } else { 0x40 })?;
    let size = 64 << (bus.read(reg::EEC)? >> 11 & 0xF);
    let mut words = header.clone();
    for (index, &pointer) in header.iter().enumerate() {
        let start = u32::from(pointer);
        let fixed_len = match (family, index) {
            _ if matches!(pointer, 0 | END) => continue,
            (Family::I82599, 3..=0xE) => None,
            _ if start >= size => continue,
            (Family::X550, 6) => Some(0x24),
            (Family::X550, 7 | 8) => Some(8),
            (Family::X550, 2) | (_, 3 | 6..=0xE) => None,
            _ => continue,
        };
        let section = match fixed_len {
            Some(len) => start..start + len,
            None if !is_in_reach(bus, start + 1) => return Ok(None),
            None => match word(bus, pointer)? {
                END => continue,
                len if family != Family::I82599 && start + u32::from(len) >= size => continue,
                len => start + 1..start + 1 + u32::from(len),
            },
        };
        if !is_in_reach(bus, section.end) {
            return Ok(None);
        }
        words.extend(read(bus, section)?);
    }
    Ok(Some(words.into_iter().fold(0, u16::wrapping_add)))
}

fn is_in_reach(bus: &Bus, end: u32) -> bool {
    bus.model.family == Family::X550 || end <= REACH.into()
}

/// The word at `address`, or [`END`] if that is out of reach.
pub(crate) fn word(bus: &Bus, address: u16) -> Result<u16, Error> {
    let address = u32::from(address);
    match is_in_reach(bus, address + 1) {
        true => Ok(read(bus, address..address + 1)?[0]),
        false => Ok(END),
    }
}

/// Reads in pieces, so that the other port never waits long for the semaphore.
fn read(bus: &Bus, addresses: Range<u32>) -> Result<Vec<u16>, Error> {
    let mut words = Vec::new();
    for first in addresses.clone().step_by(firmware::LONGEST_READ.into()) {
        let left = u16::try_from(addresses.end - first).unwrap_or(u16::MAX);
        let count = left.min(firmware::LONGEST_READ);
        let by_register = || {
            (first..)
                .take(count.into())
                .map(|address| read_eerd(bus, address))
                .collect()
        };
        let by_firmware = || firmware::read_nvm(bus, first, count);
        let piece: Vec<u16> = match bus.model.family {
            Family::I82599 => by_register()?,
            Family::X540 => semaphore::holding(bus, Resource::Nvm, by_register)?,
            Family::X550 => semaphore::holding(bus, Resource::Nvm, by_firmware)?,
        };
        words.extend(piece);
    }
    Ok(words)
}

fn read_eerd(bus: &Bus, address: u32) -> Result<u16, Error> {
    bus.write(reg::EERD, address << 2 | reg::EERD_START);
    let is_done = || bus.has(reg::EERD, reg::EERD_DONE);
    bus.wait("a word of the NVM", millis(500), is_done)?;
    Ok((bus.read(reg::EERD)? >> 16) as u16)
}
