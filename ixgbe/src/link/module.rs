//! What is in the cage, by its SFF-8472 identification page.

use super::i2c;
use crate::Error;
use crate::bus::{Bus, millis};

const IDENTIFIER: u8 = 0;
const IDENTIFIER_SFP: u8 = 0x03;
const CODES_10G: u8 = 3;
const SR: u8 = 1 << 4;
const LR: u8 = 1 << 5;
const CODES_1G: u8 = 6;
const SX: u8 = 1 << 0;
const LX: u8 = 1 << 1;
const BASE_T: u8 = 1 << 3;
const CABLE: u8 = 8;
const CABLE_PASSIVE: u8 = 1 << 2;
const CABLE_ACTIVE: u8 = 1 << 3;
const VENDOR_NAME: std::ops::Range<u8> = 20..36;
const CABLE_SPECIFICATION: u8 = 60;
const LIMITING: u8 = 1 << 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Module {
    PassiveCable,
    /// Optics or an active cable.
    Only10G,
    Only1G,
    DualSpeed,
    Unknown,
}

impl Module {
    /// `None` for an empty cage, and for a module that is still starting. Any vendor is accepted.
    pub(super) fn identify(bus: &Bus) -> Result<Option<Self>, Error> {
        if !is_ready(bus)? {
            return Ok(None);
        }
        let fields = [CODES_10G, CODES_1G, CABLE, CABLE_SPECIFICATION];
        let bytes =
            (fields.into_iter().chain(VENDOR_NAME)).map(|offset| i2c::read_byte(bus, offset));
        let bytes: Option<Vec<u8>> = bytes.collect::<Result<_, _>>()?;
        let Some(&[fast, slow, cable, specification, ref vendor @ ..]) = bytes.as_deref() else {
            return Ok(None);
        };
        let module = Self::classify(fast, slow, cable, specification);
        let vendor = vendor.trim_ascii().escape_ascii();
        log::info!("found {}, made by \"{vendor}\"", module.description());
        Ok(Some(module))
    }

    fn classify(fast: u8, slow: u8, cable: u8, specification: u8) -> Self {
        let both = |fast_code, slow_code| fast & fast_code != 0 && slow & slow_code != 0;
        if cable & CABLE_PASSIVE != 0 {
            Self::PassiveCable
        } else if cable & CABLE_ACTIVE != 0 && specification & LIMITING != 0 {
            Self::Only10G
        } else if both(SR, SX) || both(LR, LX) {
            Self::DualSpeed
        } else if fast & (SR | LR) != 0 {
            Self::Only10G
        } else if slow & (SX | LX | BASE_T) != 0 {
            Self::Only1G
        } else {
            Self::Unknown
        }
    }

    /// The key of its analogue settings in the NVM, for the first port. The second's is one more.
    pub(super) fn settings_id(self) -> Option<u16> {
        match self {
            Self::PassiveCable => Some(3),
            Self::Only10G | Self::Only1G | Self::DualSpeed => Some(5),
            Self::Unknown => None,
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::PassiveCable => "a direct-attach cable",
            Self::Only10G => "a 10G module",
            Self::Only1G => "a 1G module",
            Self::DualSpeed => "a 1G/10G module",
            Self::Unknown => "a module of unknown type",
        }
    }
}

/// Some modules answer with rubbish while they start.
fn is_ready(bus: &Bus) -> Result<bool, Error> {
    for _ in 0..5 {
        match i2c::read_byte(bus, IDENTIFIER)? {
            Some(IDENTIFIER_SFP) => return Ok(true),
            Some(_) => bus.sleep(millis(10)),
            None => break,
        }
    }
    Ok(false)
}
