//! Which card to model, and what may go wrong with it.

use std::time::Duration;

use crate::{Card, Clock, Host, Module};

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
    /// Whether an 82599's backplane lanes lead to a 10GBASE-T PHY. See [`Self::base_t`].
    pub external_phy: bool,
    /// How many MSI-X vectors the machine can spare for the card.
    pub vectors: usize,
    /// For a virtual function, the driver of its physical function. See [`Self::virtual_function`].
    pub host: Option<Host>,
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
            external_phy: false,
            vectors: Card::VECTORS,
            host: None,
        }
    }

    /// A healthy 82599 10GBASE-T.
    pub fn base_t() -> Self {
        Self {
            device_id: 0x151C,
            external_phy: true,
            ..Self::new(Kind::Backplane)
        }
    }

    /// A virtual function of a healthy card of this kind.
    pub fn virtual_function(kind: Kind) -> Self {
        let port = Self::new(kind);
        Self {
            device_id: match kind {
                Kind::X540 => 0x1515,
                Kind::X550 => 0x1565,
                _ => 0x10ED,
            },
            vectors: crate::virt::VECTORS as usize,
            host: Some(Host::assigning(port.mac)),
            ..port
        }
    }

    /// The size of BAR 0 in bytes.
    pub fn bar_len(&self) -> usize {
        if self.host.is_some() {
            16 << 10
        } else {
            Card::BAR_LEN
        }
    }

    /// A healthy card of every kind, and the 82599 10GBASE-T.
    pub fn all() -> Vec<Self> {
        let kinds = Kind::ALL.into_iter().map(Self::new);
        kinds.chain([Self::base_t()]).collect()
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
    /// Master requests never drain. It takes a clearing of the PCIe buffers and two resets.
    MasterDisableStuck,
    /// An empty cage appears to have link.
    Crosstalk,
    /// A management controller shares the port and forbids changes to the link.
    Managed,
    /// For this long, the other port's driver holds every resource but this port's PHY.
    SiblingHolds(Duration),
    /// The other port's driver has the lock on the semaphores for half this time, and firmware has
    /// its own for all of it.
    LocksHeld(Duration),
    /// After each reset, the NVM takes this long to load.
    SlowNvm(Duration),
    /// After each reset, the DMA engine takes this long to start.
    SlowDma(Duration),
    /// Like [`Self::MasterDisableStuck`], with PCIe transactions pending for this long.
    SlowCompletions(Duration),
    /// The 82599's NVM disables the link in AUTOC2.
    LinkDisabled,
    /// A 10GBASE-T PHY overheats, and stays off until the card has [`Self::Returned`].
    Overheat,
    /// This word of the NVM has a bit flipped.
    CorruptNvm(u16),
    /// The X550's firmware is in recovery mode.
    FirmwareRecovery,
    /// The X550's firmware finishes no command.
    FirmwareSilent,
    /// A virtual function's host resets the port, and is away for this long.
    HostResets(Duration),
    /// This word of the NVM has this value. The checksum allows for a change to the first 63 words.
    NvmWord(u16, u16),
    /// This byte of the present module's identification page has this value.
    ModuleByte(u8, u8),
}
