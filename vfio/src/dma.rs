//! The memory that a device can reach.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::iova::IovaAllocator;
use crate::seal::Gate;
use crate::{Error, Memory};

/// What a device may do with a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only read it.
    Read,
    /// Read and write it.
    ReadWrite,
}

/// Translates a device's addresses: a VFIO container, or a simulation of one.
pub trait Iommu: Send + Sync {
    /// Lets the device reach all of `memory` at `iova`. Fails with VFIO's error numbers.
    fn map(&self, iova: u64, memory: &Memory, access: Access) -> io::Result<()>;

    /// Undoes one call of [`Self::map`].
    fn unmap(&self, iova: u64, len: u64) -> io::Result<()>;

    /// The bytes that mappings may pin.
    fn locked_limit(&self) -> u64 {
        getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX)
    }
}

/// The address space of one or more devices. Clones are equal, and refer to the same space.
#[derive(Clone)]
pub struct DmaSpace(Arc<Space<dyn Iommu>>);

struct Space<I: ?Sized> {
    addresses: Mutex<IovaAllocator>,
    gate: Gate,
    iommu: I,
}

impl DmaSpace {
    /// An empty space behind `iommu`, which can translate the addresses in `ranges`. It cannot
    /// be [sealed](Self::seal), because `iommu` is free to do anything with the memory.
    pub fn new(iommu: impl Iommu + 'static, ranges: Vec<RangeInclusive<u64>>) -> Self {
        Self::behind(Gate::opened(), iommu, ranges)
    }

    pub(crate) fn behind(
        gate: Gate,
        iommu: impl Iommu + 'static,
        ranges: Vec<RangeInclusive<u64>>,
    ) -> Self {
        let addresses = Mutex::new(IovaAllocator::new(ranges));
        Self(Arc::new(Space {
            addresses,
            gate,
            iommu,
        }))
    }

    pub(crate) fn gate(&self) -> &Gate {
        &self.0.gate
    }

    /// At least `len` zeroed bytes that the device may read and write.
    pub fn allocate(&self, len: usize) -> Result<DmaRegion, Error> {
        self.map(Memory::new(len)?)
    }

    /// Maps `memory` in one piece. The device can write to it only if this process can.
    pub fn map(&self, memory: Memory) -> Result<DmaRegion, Error> {
        let len = memory.size() as u64;
        let mut addresses = self.addresses();
        let iova = addresses.allocate(len).ok_or(Error::NoAddressSpace(len))?;
        if let Err(cause) = self.0.iommu.map(iova, &memory, memory.access()) {
            let (needed, limit) = (addresses.bytes_in_use(), self.0.iommu.locked_limit());
            addresses.free(iova);
            return Err(match Errno::from_io_error(&cause) {
                Some(Errno::NOMEM) if limit != u64::MAX => Error::LockedMemory { needed, limit },
                Some(Errno::NOSPC) => Error::TooManyMappings,
                _ => Error::during("map memory for DMA")(cause),
            });
        }
        Ok(DmaRegion {
            space: self.clone(),
            iova,
            memory,
        })
    }

    fn addresses(&self) -> MutexGuard<'_, IovaAllocator> {
        let addresses = self.0.addresses.lock();
        addresses.unwrap_or_else(PoisonError::into_inner)
    }
}

impl PartialEq for DmaSpace {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for DmaSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DmaSpace").finish_non_exhaustive()
    }
}

/// Memory that a device can reach for as long as this value lives.
#[derive(Debug)]
pub struct DmaRegion {
    space: DmaSpace,
    iova: u64,
    memory: Memory,
}

impl DmaRegion {
    /// The device's address for the first byte.
    #[inline]
    pub fn iova(&self) -> u64 {
        self.iova
    }

    /// This process's view of it.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The space in which [`Self::iova`] has its meaning.
    #[inline]
    pub fn space(&self) -> &DmaSpace {
        &self.space
    }
}

impl Drop for DmaRegion {
    fn drop(&mut self) {
        let iommu = &self.space.0.iommu;
        match iommu.unmap(self.iova, self.memory.size() as u64) {
            Ok(()) => self.space.addresses().free(self.iova),
            // The kernel keeps the pages pinned, so nothing else will be put in them.
            Err(cause) => log::error!("cannot unmap DMA memory at {:#x}: {cause}", self.iova),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Refusing(Errno);

    impl Iommu for Refusing {
        fn map(&self, _: u64, _: &Memory, _: Access) -> io::Result<()> {
            Err(self.0.into())
        }

        fn unmap(&self, _: u64, _: u64) -> io::Result<()> {
            Ok(())
        }

        fn locked_limit(&self) -> u64 {
            u64::MAX
        }
    }

    #[test]
    fn only_a_limit_that_is_set_is_blamed() {
        for (errno, message) in [
            (Errno::NOMEM, "cannot map memory"),
            (Errno::NOSPC, "dma_entry_limit"),
        ] {
            let space = DmaSpace::new(Refusing(errno), vec![0..=u64::MAX]);
            let error = space.allocate(1).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
            assert_eq!(format!("{space:?}"), "DmaSpace { .. }");
        }
    }
}
