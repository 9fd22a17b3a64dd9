//! What is in the cage, by its SFF-8472 identification page.

use super::i2c;
use crate::Error;
use crate::bus::{Bus, millis};
use crate::trace::note;

const IDENTIFIER: u8 = 0;
const IDENTIFIER_SFP: u8 = 0x03;
const CODES_10G: u8 = 3;
const SR: u8 = 1 << 4;
const LR: u8 = 1 << 5;
const LRM_AND_ER: u8 = 0b11 << 6;
const CODES_1G: u8 = 6;
const SX: u8 = 1 << 0;
const LX: u8 = 1 << 1;
const BASE_T: u8 = 1 << 3;
const BX: u8 = 1 << 6;
const CABLE: u8 = 8;
const CABLE_PASSIVE: u8 = 1 << 2;
const CABLE_ACTIVE: u8 = 1 << 3;
/// In units of 100 MBd.
const NOMINAL_RATE: u8 = 12;
const RATE_1G: u8 = 13;
const VENDOR_NAME: std::ops::Range<u8> = 20..36;
const PART_NUMBER: std::ops::Range<u8> = 40..56;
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
    /// It has this identifier instead of an SFP's, perhaps only while it starts.
    Foreign(u8),
}

impl Module {
    /// `None` for an empty cage. Any vendor is accepted.
    pub(super) fn identify(bus: &Bus) -> Result<Option<Self>, Error> {
        match identifier(bus)? {
            Some(IDENTIFIER_SFP) => {}
            other => return Ok(other.map(Self::Foreign)),
        }
        let fields = [
            CODES_10G,
            CODES_1G,
            CABLE,
            CABLE_SPECIFICATION,
            NOMINAL_RATE,
        ];
        let offsets = fields.into_iter().chain(VENDOR_NAME).chain(PART_NUMBER);
        let bytes = offsets.map(|offset| i2c::read_byte(bus, offset));
        let bytes: Option<Vec<u8>> = bytes.collect::<Result<_, _>>()?;
        let Some(&[fast, slow, cable, specification, rate, ref names @ ..]) = bytes.as_deref()
        else {
            return Ok(None);
        };
        let module = Self::classify(fast, slow, cable, specification, rate);
        let (vendor, part) = names.split_at(VENDOR_NAME.len());
        let [vendor, part] = [vendor, part].map(|name| name.trim_ascii().escape_ascii());
        note!(
            bus,
            Info,
            "found {}, \"{part}\" made by \"{vendor}\"",
            module.description()
        );
        let codes = [fast, slow, cable, specification, rate];
        note!(bus, Debug, "its bytes {fields:?} are {codes:02x?}");
        Ok(Some(module))
    }

    fn classify(fast: u8, slow: u8, cable: u8, specification: u8, rate: u8) -> Self {
        let both = |fast_code, slow_code| fast & fast_code != 0 && slow & slow_code != 0;
        if cable & CABLE_PASSIVE != 0 {
            Self::PassiveCable
        } else if cable & CABLE_ACTIVE != 0 && specification & LIMITING != 0 {
            Self::Only10G
        } else if both(SR, SX) || both(LR, LX) {
            Self::DualSpeed
        } else if fast & (SR | LR | LRM_AND_ER) != 0 {
            Self::Only10G
        } else if slow & (SX | LX | BASE_T | BX) != 0 || rate == RATE_1G {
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
            Self::Unknown | Self::Foreign(_) => None,
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::PassiveCable => "a direct-attach cable",
            Self::Only10G => "a 10G module",
            Self::Only1G => "a 1G module",
            Self::DualSpeed => "a 1G/10G module",
            Self::Unknown | Self::Foreign(_) => "a module of unknown type",
        }
    }
}

/// Some modules answer with rubbish while they start.
fn identifier(bus: &Bus) -> Result<Option<u8>, Error> {
    for _ in 0..4 {
        match i2c::read_byte(bus, IDENTIFIER)? {
            answer @ (Some(IDENTIFIER_SFP) | None) => return Ok(answer),
            Some(_) => bus.sleep(millis(10)),
        }
    }
    i2c::read_byte(bus, IDENTIFIER)
}
