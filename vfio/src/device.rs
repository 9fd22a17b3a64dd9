//! An open PCI function.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use vfio_bindings::bindings::vfio::{VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX};

use crate::container::Container;
use crate::memory::Bar;
use crate::{DmaSpace, Error, PciAddress, PciDevice, PciId, Seal, Sysfs, ioctl};

const COMMAND: u16 = 4;
const COMMAND_MEMORY: u16 = 1 << 1;
const COMMAND_BUS_MASTER: u16 = 1 << 2;

/// A PCI function bound to vfio-pci, with BAR 0 mapped. Dropping it stops its DMA.
///
/// Writing a register, allowing DMA and resetting can each send the device anywhere in its
/// [`DmaSpace`]. So they are refused while the space is [sealed](DmaSpace::seal), and once one of
/// them has been done it can be sealed no more.
#[derive(Debug)]
pub struct Device {
    function: Arc<Function>,
    /// Only the handle of a [`Claim`](crate::Claim) has one.
    exemption: Option<Seal>,
}

#[derive(Debug)]
struct Function {
    id: PciId,
    bar: Bar,
    config_offset: u64,
    file: File,
    dma: DmaSpace,
    is_claimed: AtomicBool,
}

impl Device {
    /// Opens and resets the function at `address`, in an address space of its own.
    pub fn open(address: PciAddress) -> Result<Self, Error> {
        let device = Self::open_together(&[address])?.pop();
        device.ok_or(Error::NoSuchDevice(address))
    }

    /// Opens functions that share one [`DmaSpace`], so that each can send what another received.
    pub fn open_together(addresses: &[PciAddress]) -> Result<Vec<Self>, Error> {
        // Two handles on one function could each be claimed.
        if let Some(at) = (1..addresses.len()).find(|&at| addresses[..at].contains(&addresses[at]))
        {
            return Err(Error::NamedTwice(addresses[at]));
        }
        let sysfs = Sysfs::default();
        let entries = addresses.iter().map(|&address| sysfs.device(address));
        let entries = entries.collect::<Result<Vec<_>, _>>()?;
        let container = Container::open(&entries)?;
        let files = entries.iter().map(|entry| container.open_device(entry));
        let files = files.collect::<Result<Vec<_>, _>>()?;
        let dma = container.into_dma_space()?;
        (entries.iter().zip(files))
            .map(|(entry, file)| Self::new(entry, file, dma.clone()))
            .collect()
    }

    fn new(entry: &PciDevice, file: File, dma: DmaSpace) -> Result<Self, Error> {
        let region = |index| {
            ioctl::region_info(&file, index).map_err(Error::during("list the device's regions"))
        };
        let registers = region(VFIO_PCI_BAR0_REGION_INDEX)?;
        let len = usize::try_from(registers.size).unwrap_or(usize::MAX);
        let function = Function {
            id: entry.id()?,
            bar: Bar::map(file.as_fd(), registers.offset, len)
                .map_err(Error::during("map the device's registers"))?,
            config_offset: region(VFIO_PCI_CONFIG_REGION_INDEX)?.offset,
            file,
            dma,
            is_claimed: false.into(),
        };
        function.set_bus_master(false)?;
        Ok(Self {
            function: Arc::new(function),
            exemption: None,
        })
    }

    /// What it is.
    pub fn id(&self) -> PciId {
        self.function.id
    }

    /// The memory that it can reach.
    pub fn dma_space(&self) -> &DmaSpace {
        &self.function.dma
    }

    /// Reads the register at a byte offset in BAR 0.
    pub fn read(&self, offset: u32) -> u32 {
        self.function.bar.read(offset)
    }

    /// Writes the register at a byte offset in BAR 0. In a sealed space it logs an error instead.
    pub fn write(&self, offset: u32, value: u32) {
        match self.permit_steering() {
            Ok(()) => self.function.bar.write(offset, value),
            Err(error) => log::error!("not writing register {offset:#x}: {error}"),
        }
    }

    /// Reads a 16-bit register of configuration space.
    pub fn read_config(&self, offset: u16) -> Result<u16, Error> {
        self.function.read_config(offset)
    }

    /// Allows or forbids DMA, and with it MSI-X.
    pub fn set_bus_master(&self, on: bool) -> Result<(), Error> {
        if on {
            self.permit_steering()?;
        }
        self.function.set_bus_master(on)
    }

    /// Has MSI-X vector `n` signal the `n`th eventfd, in place of any given before.
    pub fn set_interrupts(&self, eventfds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        let file = &self.function.file;
        // Vectors cannot be added while MSI-X is on. This fails, harmlessly, if it is off.
        let _: io::Result<i32> = ioctl::set_msix(file, &[]);
        if eventfds.is_empty() {
            return Ok(());
        }
        check_vectors(eventfds.len(), ioctl::set_msix(file, eventfds))
    }

    /// Resets the function.
    pub fn reset(&self) -> Result<(), Error> {
        // Between the two halves of a ring's address, a reset would leave half of it.
        self.permit_steering()?;
        ioctl::reset(&self.function.file).map_err(Error::during("reset the device"))
    }

    #[inline]
    fn permit_steering(&self) -> Result<(), Error> {
        if self.exemption.is_some() || self.function.dma.gate().open() {
            return Ok(());
        }
        Err(Error::Claimed)
    }

    pub(crate) fn is_claimed(&self) -> &AtomicBool {
        &self.function.is_claimed
    }

    pub(crate) fn exempt_from(&self, seal: Seal) -> Self {
        Self {
            function: Arc::clone(&self.function),
            exemption: Some(seal),
        }
    }
}

impl Function {
    fn read_config(&self, offset: u16) -> Result<u16, Error> {
        let mut bytes = [0; 2];
        (self.file)
            .read_exact_at(&mut bytes, self.config_offset + u64::from(offset))
            .map_err(Error::during("read configuration space"))?;
        Ok(u16::from_le_bytes(bytes))
    }

    fn set_bus_master(&self, on: bool) -> Result<(), Error> {
        let others = match self.read_config(COMMAND)? {
            // The device is not answering.
            u16::MAX => 0,
            command => command & !COMMAND_BUS_MASTER,
        };
        // Memory decoding stays on: without it, touching the BAR raises SIGBUS.
        let command = others | COMMAND_MEMORY | if on { COMMAND_BUS_MASTER } else { 0 };
        let position = self.config_offset + u64::from(COMMAND);
        (self.file.write_all_at(&command.to_le_bytes(), position))
            .map_err(Error::during("set bus mastering"))
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // Should this fail, the kernel still does it when the descriptor closes.
        let _ = self.set_bus_master(false);
    }
}

/// Makes sense of the kernel's answer to a request for `wanted` vectors.
fn check_vectors(wanted: usize, answer: io::Result<i32>) -> Result<(), Error> {
    let answer = answer.map_err(Error::during("set up MSI-X"))?;
    match answer.unsigned_abs() as usize {
        0 => Ok(()),
        available => Err(Error::TooFewVectors { wanted, available }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_of_fewer_vectors_is_a_failure() {
        assert!(check_vectors(5, Ok(0)).is_ok());
        let error = check_vectors(5, Ok(2)).unwrap_err().to_string();
        assert!(
            error.contains("needs 5 MSI-X vectors, but only 2"),
            "{error}"
        );
    }
}
