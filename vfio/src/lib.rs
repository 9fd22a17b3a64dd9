//! Safe access to a PCI device through Linux's VFIO.
//!
//! - [`Sysfs`] finds devices, tells whether their IOMMU group can be used, and binds them to drivers.
//! - [`Device`] is an open function: its registers, configuration space and MSI-X vectors.
//! - [`DmaSpace`] is all the memory that a device can reach. It hands out [`DmaRegion`]s at
//!   addresses of its own choosing, and works on any [`Iommu`], a simulated one included.
//! - A [`Seal`] keeps safe code from steering DMA, so that a driver with a [`Claim`] can lend out
//!   references to that memory.
//!
//! Everything is released on drop, and a region leaves the IOMMU before its memory is freed.

mod address;
mod container;
mod device;
mod dma;
mod error;
#[allow(unsafe_code)]
mod ioctl;
mod iova;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod seal;
mod sysfs;

pub use address::{ParseAddressError, PciAddress, PciId};
pub use device::Device;
pub use dma::{Access, DmaRegion, DmaSpace, Iommu};
pub use error::Error;
pub use memory::Memory;
pub use seal::{Claim, Seal};
pub use sysfs::{Blocker, IommuGroup, PciDevice, ReservedRegion, Sysfs};

/// The kernel driver that a device must be bound to.
pub const VFIO_DRIVER: &str = "vfio-pci";
