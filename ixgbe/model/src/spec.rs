//! Which card to model, and what may go wrong with it.

use std::time::Duration;

use crate::{Clock, Module};

/// A controller and its medium.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// 82599 with an SFP+ cage, as on the X520.
    Sfp,
    /// 82599 on a KX4 backplane.
    Backplane,
    /// 82599 with a CX4 connector.
    Cx4,
    /// X540 with its copper PHY.
    X540,
    /// X550 with its copper PHY.
    X550,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 5] = [
        Self::Sfp,
        Self::Backplane,
        Self::Cx4,
        Self::X540,
        Self::X550,
    ];

    fn device_id(self) -> u16 {
        match self {
            Self::Sfp => 0x10FB,
            Self::Backplane => 0x10F7,
            Self::Cx4 => 0x10F9,
            Self::X540 => 0x1528,
            Self::X550 => 0x1563,
        }
    }

    pub(crate) fn is_82599(self) -> bool {
        !matches!(self, Self::X540 | Self::X550)
    }

    /// The size of the receive packet buffer in bytes.
    pub(crate) fn packet_buffer(self) -> u32 {
        if self.is_82599() {
            512 << 10
        } else {
            384 << 10
        }
    }
}

/// The speed of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speed {
    /// 100 Mbit/s.
    M100,
    /// 1 Gbit/s.
    G1,
    /// 10 Gbit/s.
    G10,
}

/// A card and the machine around it, at power-on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Spec {
    /// The controller and medium.
    pub kind: Kind,
    /// The PCI device ID. It changes nothing but configuration space.
    pub device_id: u16,
    /// Which of the controller's two ports this is.
    pub port: u8,
    /// The address in the NVM.
    pub mac: [u8; 6],
    /// The source of time.
    pub clock: Clock,
    /// What is in the cage. Only [`Kind::Sfp`] has one.
    pub module: Option<Module>,
    /// The speed of the far end, or `None` with no cable.
    pub partner: Option<Speed>,
    /// How long the link takes to come up once everything is right.
    pub link_delay: Duration,
    /// Whether firmware runs its link state machine, so that AUTOC needs the MAC semaphore.
    pub lesm: bool,
    /// The width of the IOMMU's addresses.
    pub iova_bits: u32,
    /// How many mappings the IOMMU holds, like `dma_entry_limit`.
    pub mapping_limit: usize,
    /// How many bytes may be mapped, like `RLIMIT_MEMLOCK`.
    pub locked_limit: u64,
}

impl Spec {
    /// A healthy card of this kind, cabled to a 10G partner, on the real clock.
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            device_id: kind.device_id(),
            port: 0,
            mac: [0x02, 0x00, 0x00, 0x82, 0x59, 0x90],
            clock: Clock::real(),
            module: Some(Module::DirectAttach),
            partner: Some(Speed::G10),
            link_delay: Duration::ZERO,
            lesm: false,
            iova_bits: 48,
            mapping_limit: 65_535,
            locked_limit: u64::MAX,
        }
    }
}

/// Something that real cards do to their drivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// After this many more register accesses the card falls off the bus: reads give all ones,
    /// writes are lost and DMA stops.
    GoneAfter(u64),
    /// A card that had gone is back, as after power-on but with its PCI set-up intact.
    Returned,
    /// Transmission stops until the next reset.
    TransmitHang,
    /// The module answers this many reads with rubbish, as some do while they boot.
    RubbishModuleReads(u32),
    /// Every software semaphore is left held, as by a driver that was killed.
    StaleSemaphores,
    /// For this long, firmware holds every resource that software does not hold now.
    FirmwareHolds(Duration),
    /// The laser is off and the copper PHY is powered down, as Linux leaves them.
    LeftDark,
    /// Traffic is always arriving, so an 82599 wedges until its next reset if receive is turned on
    /// while the security path runs.
    BusyWire,
    /// Master requests never drain, until the next reset.
    MasterDisableStuck,
    /// An empty cage appears to have link.
    Crosstalk,
    /// A management controller shares the port and forbids changes to the link.
    Managed,
}
