//! The table that turns the card's addresses into the driver's memory.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::{Range, RangeInclusive};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use rustix::io::Errno;

use crate::memory::Memory;
use crate::{Rule, Spec, Violation};

const PAGE: u64 = 4096;
/// Writes to these addresses are interrupts on x86, so they cannot be mapped.
const MSI_WINDOW: Range<u64> = 0xFEE0_0000..0xFEF0_0000;

/// What the card may do with mapped memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only read it.
    Read,
    /// Only write it.
    Write,
    /// Both.
    ReadWrite,
}

/// Why a mapping was refused. It converts to the error that VFIO gives in the same case.
#[derive(Debug, thiserror::Error)]
pub enum MapError {
    /// `EINVAL`.
    #[error("the mapping is not whole pages of the file inside a valid IOVA range")]
    Invalid,
    /// `EEXIST`.
    #[error("the mapping overlaps another")]
    Overlap,
    /// `ENOSPC`.
    #[error("the IOMMU holds no more mappings")]
    TooMany,
    /// `ENOMEM`.
    #[error("the mapping would exceed the locked-memory limit")]
    LockedMemory,
    /// The model could not map the file.
    #[error("cannot map the file: {0}")]
    Io(#[from] io::Error),
}

impl From<MapError> for io::Error {
    fn from(error: MapError) -> Self {
        match error {
            MapError::Invalid => Errno::INVAL.into(),
            MapError::Overlap => Errno::EXIST.into(),
            MapError::TooMany => Errno::NOSPC.into(),
            MapError::LockedMemory => Errno::NOMEM.into(),
            MapError::Io(error) => error,
        }
    }
}

struct Mapping {
    memory: Arc<Memory>,
    offset: u64,
    size: u64,
    access: Access,
}

pub(crate) struct Iommu {
    mappings: BTreeMap<u64, Mapping>,
    /// A guest maps thousands of pages of one file, which is mapped here only once.
    files: HashMap<(u64, u64, bool), Weak<Memory>>,
    last_iova: u64,
    mapping_limit: usize,
    bytes_left: u64,
}

impl Iommu {
    pub(crate) fn new(spec: &Spec) -> Self {
        Self {
            mappings: BTreeMap::new(),
            files: HashMap::new(),
            last_iova: u64::MAX >> (64 - spec.iova_bits.clamp(32, 64)),
            mapping_limit: spec.mapping_limit,
            bytes_left: spec.locked_limit,
        }
    }

    pub(crate) fn ranges(&self) -> [RangeInclusive<u64>; 2] {
        [0..=MSI_WINDOW.start - 1, MSI_WINDOW.end..=self.last_iova]
    }

    pub(crate) fn len(&self) -> usize {
        self.mappings.len()
    }

    pub(crate) fn map(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        iova: u64,
        size: u64,
        access: Access,
    ) -> Result<(), MapError> {
        let last = size.checked_sub(1).and_then(|span| iova.checked_add(span));
        let last = last.ok_or(MapError::Invalid)?;
        let holds = |range: &RangeInclusive<u64>| range.contains(&iova) && range.contains(&last);
        if !(offset | iova | size).is_multiple_of(PAGE) || !self.ranges().iter().any(holds) {
            return Err(MapError::Invalid);
        }
        let below = self.mappings.range(..=last).next_back();
        if below.is_some_and(|(start, mapping)| start + (mapping.size - 1) >= iova) {
            return Err(MapError::Overlap);
        }
        if self.mappings.len() >= self.mapping_limit {
            return Err(MapError::TooMany);
        }
        let bytes_left = self.bytes_left.checked_sub(size);
        let bytes_left = bytes_left.ok_or(MapError::LockedMemory)?;
        let memory = self.open(file, offset.saturating_add(size), access != Access::Read)?;
        self.bytes_left = bytes_left;
        self.mappings.insert(
            iova,
            Mapping {
                memory,
                offset,
                size,
                access,
            },
        );
        Ok(())
    }

    fn open(
        &mut self,
        file: BorrowedFd<'_>,
        needed: u64,
        is_writable: bool,
    ) -> Result<Arc<Memory>, MapError> {
        let stat = rustix::fs::fstat(file).map_err(io::Error::from)?;
        let len = usize::try_from(stat.st_size).map_err(|_| MapError::Invalid)?;
        if (len as u64) < needed {
            return Err(MapError::Invalid);
        }
        let identity = (stat.st_dev, stat.st_ino, is_writable);
        let known = self.files.get(&identity).and_then(Weak::upgrade);
        if let Some(memory) = known.filter(|memory| memory.len() == len) {
            return Ok(memory);
        }
        let memory = Arc::new(Memory::new(file, len, is_writable)?);
        self.files.retain(|_, memory| memory.strong_count() > 0);
        self.files.insert(identity, Arc::downgrade(&memory));
        Ok(memory)
    }

    /// Removes every mapping that starts in `range`.
    pub(crate) fn unmap(&mut self, range: Range<u64>) {
        for (_, mapping) in self.mappings.extract_if(range, |_, _| true) {
            self.bytes_left += mapping.size;
        }
    }

    pub(crate) fn access_at(&self, iova: u64) -> Option<Access> {
        self.find(iova).map(|(mapping, _)| mapping.access)
    }

    /// The mapping that holds `iova`, and how far into it that is.
    fn find(&self, iova: u64) -> Option<(&Mapping, u64)> {
        let (start, mapping) = self.mappings.range(..=iova).next_back()?;
        (iova - start < mapping.size).then_some((mapping, iova - start))
    }

    /// Calls `each` with every mapped piece of `len` bytes at `iova`: where the piece is in memory,
    /// and which of the bytes it holds.
    #[expect(
        clippy::cast_possible_truncation,
        reason = "mappings fit in the address space"
    )]
    fn walk(
        &self,
        iova: u64,
        len: usize,
        access: Access,
        mut each: impl FnMut(&Memory, usize, Range<usize>),
    ) -> Result<(), Violation> {
        let mut done = 0;
        while done < len {
            let at = iova.wrapping_add(done as u64);
            let fault =
                |why| Violation::new(Rule::DmaFault, format!("{access:?} at {at:#x}, {why}"));
            let (mapping, skip) = self.find(at).ok_or_else(|| fault("which is not mapped"))?;
            if mapping.access != access && mapping.access != Access::ReadWrite {
                return Err(fault("which its mapping forbids"));
            }
            let end = len.min(done + (mapping.size - skip) as usize);
            each(&mapping.memory, (mapping.offset + skip) as usize, done..end);
            done = end;
        }
        Ok(())
    }

    pub(crate) fn read(&self, iova: u64, into: &mut [u8]) -> Result<(), Violation> {
        self.walk(iova, into.len(), Access::Read, |memory, offset, part| {
            memory.read(offset, &mut into[part]);
        })
    }

    pub(crate) fn write(&self, iova: u64, from: &[u8]) -> Result<(), Violation> {
        self.walk(iova, from.len(), Access::Write, |memory, offset, part| {
            memory.write(offset, &from[part]);
        })
    }

    /// Writes an aligned word that becomes visible whole, and after all earlier writes.
    pub(crate) fn publish(&self, iova: u64, word: u64) -> Result<(), Violation> {
        self.walk(iova, 8, Access::Write, |memory, offset, _| {
            memory.publish(offset, word)
        })
    }
}
