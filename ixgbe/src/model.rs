//! The cards that this driver accepts.

use std::fmt;

use usnet_vfio::PciId;

const INTEL: u16 = 0x8086;

/// A generation of controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// The 82599, sold as X520.
    I82599,
    /// The X540.
    X540,
    /// The X550.
    X550,
}

/// What a port is connected through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Medium {
    /// A cage for optics or a direct-attach cable.
    Sfp,
    /// KX, KX4, KR or XAUI.
    Backplane,
    /// 10GBASE-CX4.
    Cx4,
    /// 10GBASE-T.
    Copper,
    /// A virtual function, which is not told.
    Virtual,
}

/// A supported kind of card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Model {
    /// Its controller.
    pub family: Family,
    /// Its connector.
    pub medium: Medium,
}

impl Model {
    /// Whether it is an SR-IOV virtual function.
    pub fn is_virtual(self) -> bool {
        self.medium == Medium::Virtual
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = match self.family {
            Family::I82599 => "82599",
            Family::X540 => "X540",
            Family::X550 => "X550",
        };
        let medium = match self.medium {
            Medium::Sfp => "SFP+",
            Medium::Backplane => "backplane",
            Medium::Cx4 => "CX4",
            Medium::Copper => "copper",
            Medium::Virtual => "virtual function",
        };
        f.pad(&format!("{family} {medium}"))
    }
}

/// A device that this driver refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{id} ({}) is not supported; the driver takes Intel 82599 (SFP+, backplane, CX4, 10GBASE-T), X540 and X550 ports and their virtual functions",
    self.name().unwrap_or("not an ixgbe card")
)]
pub struct Unsupported {
    id: PciId,
}

impl Unsupported {
    /// The device's name, if it is a relative of the supported ones.
    pub fn name(&self) -> Option<&'static str> {
        let name = match self.id.device {
            0x1558 => "Intel 82599 QSFP+",
            0x154F => "Intel 82599 LS",
            0x10B6
            | 0x10C6..=0x10C8
            | 0x10DB
            | 0x10DD
            | 0x10E1
            | 0x10EC
            | 0x10F1
            | 0x10F4
            | 0x1508
            | 0x150B => "Intel 82598",
            0x15AA..=0x15AE | 0x15B0 => "Intel X552",
            0x15C2..=0x15C4 | 0x15C6..=0x15C8 | 0x15CA | 0x15CC | 0x15CE | 0x15E4 | 0x15E5 => {
                "Intel X553"
            }
            0x57AE..=0x57B2 => "Intel E610",
            0x152E | 0x1530 | 0x1564 | 0x15A9 => "a virtual function under Hyper-V",
            0x15A8 | 0x15B4 | 0x15C5 => "a virtual function of an X552 or X553",
            _ => return None,
        };
        (self.id.vendor == INTEL).then_some(name)
    }
}

/// Tells which supported card has this ID.
pub fn identify(id: PciId) -> Result<Model, Unsupported> {
    let (family, medium) = match (id.vendor, id.device) {
        (INTEL, 0x10FB | 0x154D | 0x1557 | 0x1507 | 0x1529 | 0x154A) => {
            (Family::I82599, Medium::Sfp)
        }
        (INTEL, 0x10F7 | 0x10F8 | 0x10FC | 0x1514 | 0x1517 | 0x152A) => {
            (Family::I82599, Medium::Backplane)
        }
        (INTEL, 0x10F9) => (Family::I82599, Medium::Cx4),
        (INTEL, 0x151C) => (Family::I82599, Medium::Copper),
        (INTEL, 0x1528 | 0x1560) => (Family::X540, Medium::Copper),
        (INTEL, 0x1563 | 0x15D1) => (Family::X550, Medium::Copper),
        (INTEL, 0x10ED) => (Family::I82599, Medium::Virtual),
        (INTEL, 0x1515) => (Family::X540, Medium::Virtual),
        (INTEL, 0x1565) => (Family::X550, Medium::Virtual),
        _ => return Err(Unsupported { id }),
    };
    Ok(Model { family, medium })
}
