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
    pub(super) fn read(&self, slot: usize, word: Word) -> u64 {
        u64::from_le(self.word(slot, word).read())
    }

    #[inline]
    pub(super) fn write(&self, slot: usize, word: Word, value: u64) {
        self.word(slot, word).write(value.to_le());
    }

    #[inline]
    fn word(&self, slot: usize, word: Word) -> VolatilePtr<'_, u64> {
        let words: NonNull<u64> = self.region.memory().start().cast();
        // SAFETY: the region is page-aligned, lives as long as `self` and holds `mask + 1`
        // descriptors. It is only ever accessed through here.
        unsafe { VolatilePtr::new(words.add(self.wrap(slot) * 2 + word as usize)) }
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
