//! Descriptor memory, and the barriers that order access to it against the card's.

use std::ptr::NonNull;

use usnet_vfio::{DmaRegion, DmaSpace};
use volatile::VolatilePtr;

use crate::Error;

pub(super) const DESCRIPTOR_LEN: usize = 16;

/// A ring of descriptors, each two little-endian 64-bit words. Slot numbers wrap.
pub(super) struct Ring {
    region: DmaRegion,
    mask: usize,
}

impl Ring {
    /// `len` is a power of two.
    pub(super) fn new(space: &DmaSpace, len: usize) -> Result<Self, Error> {
        Ok(Self {
            region: space.allocate(len * DESCRIPTOR_LEN)?,
            mask: len - 1,
        })
    }

    pub(super) fn iova(&self) -> u64 {
        self.region.iova()
    }

    #[inline]
    pub(super) fn space(&self) -> &DmaSpace {
        self.region.space()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.mask + 1
    }

    #[inline]
    pub(super) fn wrap(&self, slot: usize) -> usize {
        slot & self.mask
    }

    /// A slot's number as the head and tail registers have it.
    #[inline]
    pub(super) fn register_value(&self, slot: usize) -> u32 {
        u32::try_from(self.wrap(slot)).unwrap_or(0)
    }

    #[inline]
    pub(super) fn at(&self, slot: usize) -> Descriptor<'_> {
        // SAFETY: a wrapped slot is below the length.
        unsafe { Descriptor::new(self.region.memory().start(), self.wrap(slot)) }
    }

    /// The descriptors from `slot` to where the ring wraps.
    #[inline]
    pub(super) fn run_from(&self, slot: usize) -> impl Iterator<Item = Descriptor<'_>> {
        let start = self.region.memory().start();
        // SAFETY: each slot is below the length.
        (self.wrap(slot)..self.len()).map(move |slot| unsafe { Descriptor::new(start, slot) })
    }
}

/// One slot of a [`Ring`].
#[derive(Clone, Copy)]
pub(super) struct Descriptor<'a>([VolatilePtr<'a, u64>; 2]);

impl Descriptor<'_> {
    /// # Safety
    /// `ring` is the start of a [`Ring`] that outlives the result, and `slot` is below its length.
    #[inline]
    unsafe fn new(ring: NonNull<u8>, slot: usize) -> Self {
        let words: NonNull<u64> = ring.cast();
        // SAFETY: both words are in the ring, which is page-aligned and accessed only like this.
        Self([0, 1].map(|word| unsafe { VolatilePtr::new(words.add(slot * 2 + word)) }))
    }

    #[inline]
    pub(super) fn read(self, word: Word) -> u64 {
        u64::from_le(self.0[word as usize].read())
    }

    #[inline]
    pub(super) fn write(self, word: Word, value: u64) {
        self.0[word as usize].write(value.to_le());
    }

    #[inline]
    pub(super) fn fill(self, [first, second]: [u64; 2]) {
        self.write(Word::First, first);
        self.write(Word::Second, second);
    }
}

#[derive(Clone, Copy)]
pub(super) enum Word {
    /// The buffer's address, until the card overwrites it.
    First = 0,
    /// Lengths, commands and status.
    Second = 1,
}

macro_rules! device_barrier {
    ($arm:literal) => {
        // x86 keeps stores in order, and loads, towards devices too.
        #[cfg(target_arch = "x86_64")]
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        // Arm's fences for threads cover only the inner shareable domain, which a device is not in.
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a barrier changes no register or memory.
        unsafe {
            std::arch::asm!($arm, options(nostack, preserves_flags));
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    };
}

/// Goes between writing descriptors and packets, and the tail write that tells the card of them.
#[inline]
pub(super) fn write_barrier() {
    device_barrier!("dmb oshst");
}

/// Goes between seeing a descriptor done, and touching the rest of it or its packet.
#[inline]
pub(super) fn read_barrier() {
    device_barrier!("dmb oshld");
}
