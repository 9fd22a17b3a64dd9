//! The driver's only view of the world.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use usnet_vfio::{DmaSpace, PciAddress, PciId, Sysfs};

use crate::{Claim, Error, identify};

/// A PCI function, and the clock by which its delays are measured.
pub trait Device: Send + Sync {
    /// What it is.
    fn id(&self) -> PciId;

    /// Reads the register at a byte offset in BAR 0.
    fn read(&self, offset: u32) -> u32;

    /// Writes the register at a byte offset in BAR 0. A device that is [claimed](Self::claim)
    /// ignores this.
    fn write(&self, offset: u32, value: u32);

    /// Reads a 16-bit register of configuration space.
    fn read_config(&self, offset: u16) -> Result<u16, Error>;

    /// Allows or forbids DMA.
    fn set_bus_master(&self, on: bool) -> Result<(), Error>;

    /// Has MSI-X vector `n` signal the `n`th eventfd.
    fn set_interrupts(&self, eventfds: &[BorrowedFd<'_>]) -> Result<(), Error>;

    /// Resets the function from the bus's side.
    fn reset(&self) -> Result<(), Error>;

    /// The memory that it can reach.
    fn dma_space(&self) -> &DmaSpace;

    /// Reserves the device for one [`Card`](crate::Card), which then uses only the claim.
    ///
    /// Without a claim, safe code could point the card's DMA at a packet that is being read. The
    /// driver works all the same, but keeps packets in private memory and copies them to and from
    /// the card.
    fn claim(&self) -> Result<Option<Claim>, Error> {
        Ok(None)
    }

    /// The present time.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Lets at least `duration` pass.
    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}

/// Opens a supported card that is bound to vfio-pci. Any other device is refused untouched.
pub fn open(address: PciAddress) -> Result<Arc<dyn Device>, Error> {
    identify(Sysfs::default().device(address)?.id()?)?;
    Ok(Arc::new(usnet_vfio::Device::open(address)?))
}

/// Like [`open`], for cards that are to share one address space. Only this way can a process have
/// two ports of one IOMMU group.
pub fn open_together(addresses: &[PciAddress]) -> Result<Vec<Arc<dyn Device>>, Error> {
    for &address in addresses {
        identify(Sysfs::default().device(address)?.id()?)?;
    }
    let devices = usnet_vfio::Device::open_together(addresses)?.into_iter();
    Ok(devices.map(|device| Arc::new(device) as _).collect())
}

impl Device for usnet_vfio::Device {
    fn id(&self) -> PciId {
        self.id()
    }

    fn read(&self, offset: u32) -> u32 {
        self.read(offset)
    }

    fn write(&self, offset: u32, value: u32) {
        self.write(offset, value);
    }

    fn read_config(&self, offset: u16) -> Result<u16, Error> {
        Ok(self.read_config(offset)?)
    }

    fn set_bus_master(&self, on: bool) -> Result<(), Error> {
        Ok(self.set_bus_master(on)?)
    }

    fn set_interrupts(&self, eventfds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        Ok(self.set_interrupts(eventfds)?)
    }

    fn reset(&self) -> Result<(), Error> {
        Ok(self.reset()?)
    }

    fn dma_space(&self) -> &DmaSpace {
        self.dma_space()
    }

    fn claim(&self) -> Result<Option<Claim>, Error> {
        Claim::on(self)
    }
}
