//! Who may steer the DMA of a space's devices: any safe code, or only the drivers that claim them.
//!
//! A register write can send a device anywhere in its space, so memory there can be trusted to stay
//! as it is only while safe code has no way to write registers.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::container::Container;
use crate::{Device, DmaSpace, Error, Iommu};

/// How many [`Seal`]s a space has, or that it is open.
#[derive(Debug)]
pub(crate) struct Gate(AtomicUsize);

impl Gate {
    /// Nobody knows what an open space's devices have been told, so it stays open for good.
    const OPEN: usize = usize::MAX;

    pub(crate) fn opened() -> Self {
        Self(Self::OPEN.into())
    }

    /// Opens the space, unless it is sealed. Returns whether it is open.
    pub(crate) fn open(&self) -> bool {
        let before = self.0.compare_exchange(0, Self::OPEN, SeqCst, SeqCst);
        matches!(before, Ok(_) | Err(Self::OPEN))
    }
}

/// While this lives, the devices of a [`DmaSpace`] obey only the drivers that [claim](Device::claim)
/// them.
#[derive(Debug)]
pub struct Seal(DmaSpace);

impl Drop for Seal {
    fn drop(&mut self) {
        self.0.gate().0.fetch_sub(1, SeqCst);
    }
}

impl DmaSpace {
    /// Like [`Self::new`], for a space that can be [sealed](Self::seal).
    ///
    /// # Safety
    /// `iommu` must let nothing but the space's devices change the memory that it maps, and safe
    /// code must have no way to steer their DMA while the space is sealed.
    pub unsafe fn sealable(iommu: impl Iommu + 'static, ranges: Vec<RangeInclusive<u64>>) -> Self {
        Self::behind(Gate(0.into()), iommu, ranges)
    }

    pub(crate) fn of_container(container: Container, ranges: Vec<RangeInclusive<u64>>) -> Self {
        // SAFETY: the kernel's IOMMU admits only the container's devices, and each `Device` asks
        // the gate before it does anything that could steer DMA.
        unsafe { Self::sealable(container, ranges) }
    }

    /// Keeps safe code from steering the space's devices. `None` if it has done so already, or if
    /// the space is from [`Self::new`]: then any of its memory may change at any time.
    pub fn seal(&self) -> Option<Seal> {
        let one_more = |seals: usize| (seals < Gate::OPEN - 1).then(|| seals + 1);
        let sealed = self.gate().0.fetch_update(SeqCst, SeqCst, one_more);
        sealed.ok().map(|_| Seal(self.clone()))
    }
}

/// One driver's sole right to a device in a sealed space.
#[derive(Debug)]
pub struct Claim(Arc<Device>);

impl Claim {
    /// A handle that the seal does not hold back.
    pub fn device(&self) -> &Arc<Device> {
        &self.0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.is_claimed().store(false, SeqCst);
    }
}

impl Device {
    /// Seals the device's space, and reserves the device for the caller until the claim is dropped.
    /// `None` if the space [cannot be sealed](DmaSpace::seal).
    ///
    /// # Safety
    /// Through the claim's handle, the caller must let the device write only to memory that the
    /// caller owns and has no reference to. It must stop the device before it drops the claim, and
    /// not steer it afterwards.
    pub unsafe fn claim(&self) -> Result<Option<Claim>, Error> {
        let Some(seal) = self.dma_space().seal() else {
            return Ok(None);
        };
        if self.is_claimed().swap(true, SeqCst) {
            return Err(Error::Claimed);
        }
        Ok(Some(Claim(Arc::new(self.exempt_from(seal)))))
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;
    use crate::{Access, Memory};

    struct NoDevices;

    impl Iommu for NoDevices {
        fn map(&self, _: u64, _: &Memory, _: Access) -> io::Result<()> {
            Ok(())
        }

        fn unmap(&self, _: u64, _: u64) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_space_opens_only_when_its_last_seal_is_gone_and_then_for_good() {
        // SAFETY: there is no device, and the IOMMU does nothing.
        let space = unsafe { DmaSpace::sealable(NoDevices, Vec::new()) };
        for seal in [space.seal().unwrap(), space.seal().unwrap()] {
            assert!(!space.gate().open());
            drop(seal);
        }
        assert!(space.gate().open());
        assert!(space.seal().is_none());
        assert!(space.gate().open());
    }

    #[test]
    fn a_space_that_safe_code_made_cannot_be_sealed() {
        assert!(DmaSpace::new(NoDevices, Vec::new()).seal().is_none());
    }
}
