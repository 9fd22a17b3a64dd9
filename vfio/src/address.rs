//! Where a PCI function is, and what it is.

use std::fmt;
use std::str::FromStr;

/// The address of a PCI function. Parses from `0000:03:00.0` or `03:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    slot: u32,
    function: u32,
}

/// Text that is not a PCI address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a PCI address; write it like 0000:03:00.0 or 03:00.0, as lspci does")]
pub struct ParseAddressError(String);

impl PciAddress {
    fn parse(text: &str) -> Option<Self> {
        let field = |digits: &str, max: u32| {
            let is_hex = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
            let value = u32::from_str_radix(digits, 16).ok()?;
            (is_hex && value <= max).then_some(value)
        };
        let (rest, function) = text.rsplit_once('.')?;
        let (rest, slot) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: field(domain, u32::MAX)?,
            bus: field(bus, 0xFF)?,
            slot: field(slot, 0x1F)?,
            function: field(function, 7)?,
        })
    }
}

impl FromStr for PciAddress {
    type Err = ParseAddressError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text.trim()).ok_or_else(|| ParseAddressError(text.to_owned()))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!(
            "{:04x}:{:02x}:{:02x}.{:x}",
            self.domain, self.bus, self.slot, self.function
        ))
    }
}

/// The make and model of a PCI function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PciId {
    /// The vendor ID.
    pub vendor: u16,
    /// The vendor's device ID.
    pub device: u16,
}

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:04x}:{:04x}", self.vendor, self.device))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_prints_as_sysfs_has_it() {
        for (typed, printed) in [
            ("0000:3b:00.1", "0000:3b:00.1"),
            ("3B:00.1", "0000:3b:00.1"),
            (" 3:0.1\r\n", "0000:03:00.1"),
            ("10000:AF:1f.7", "10000:af:1f.7"),
        ] {
            assert_eq!(typed.parse::<PciAddress>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in [
            "",
            "eth0",
            "03:00",
            "03:00.8",
            "03:20.0",
            "100:00.0",
            "+3:00.0",
            ":03:00.0",
            "0:0:3:0.0",
            "../03:00.0",
            "8086:10fb",
        ] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
