//! What the 82599's NVM says about the board's link.

use crate::Error;
use crate::bus::Bus;
use crate::nvm::{END, REACH, word};

const FIRMWARE_POINTER: u16 = 0x0F;
const MODULE_LIST_POINTER: u16 = 0x2B;
const CAPABILITIES: u16 = 0x2C;
const CAPABILITY_NO_CROSSTALK: u16 = 1 << 7;
const LINK_STATE_MACHINE_ON: u16 = 1 << 15;

/// Far more than any real list holds.
const LONGEST_LIST: u16 = 1024;

/// Whether the firmware's link state machine (LESM) also writes AUTOC.
pub(super) fn firmware_manages_link(bus: &Bus) -> Result<bool, Error> {
    let Some(firmware) = pointer(bus, FIRMWARE_POINTER)? else {
        return Ok(false);
    };
    let Some(parameters) = pointer(bus, firmware + 2)? else {
        return Ok(false);
    };
    Ok(word(bus, parameters + 1)? & LINK_STATE_MACHINE_ON != 0)
}

/// Whether an empty cage on this board can pick up link from the other port.
pub(super) fn has_crosstalk(bus: &Bus) -> Result<bool, Error> {
    Ok(word(bus, CAPABILITIES)? & CAPABILITY_NO_CROSSTALK == 0)
}

/// The board's CORECTL values for a kind of module, if it has a well-formed list of them.
pub(super) fn analogue_settings(bus: &Bus, id: u16) -> Result<Option<Vec<u16>>, Error> {
    let Some(list) = pointer(bus, MODULE_LIST_POINTER)? else {
        return Ok(None);
    };
    for entry in (list + 1..list + LONGEST_LIST).step_by(2) {
        match word(bus, entry)? {
            END => break,
            found if found == id => {
                let block = pointer(bus, entry + 1)?;
                return block.map_or(Ok(None), |block| words_until_end(bus, block + 1));
            }
            _ => {}
        }
    }
    Ok(None)
}

fn words_until_end(bus: &Bus, first: u16) -> Result<Option<Vec<u16>>, Error> {
    let mut words = Vec::new();
    for address in first..first + LONGEST_LIST {
        match word(bus, address)? {
            END => return Ok(Some(words)),
            value => words.push(value),
        }
    }
    Ok(None)
}

fn pointer(bus: &Bus, address: u16) -> Result<Option<u16>, Error> {
    let target = word(bus, address)?;
    Ok((1..REACH).contains(&target).then_some(target))
}
