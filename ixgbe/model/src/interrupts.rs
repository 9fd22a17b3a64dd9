//! Interrupt causes, masks and MSI-X vectors.

use std::os::fd::OwnedFd;

use crate::Card;
use crate::register_file::{Address, RegisterFile, halves};
use crate::registers::Reg;
use crate::ring::{Direction, set_bits};

/// A cause that belongs to no queue, as its bit in EICR.
#[derive(Clone, Copy)]
pub(crate) enum Cause {
    ReceiveOverrun = 17,
    LinkChange = 20,
    /// The X540's and X550's own sensor.
    Temperature = 23,
    /// Pin 0, to which the 82599's external PHY signals.
    PhyAlarm = 24,
    Module = 26,
}

/// Every register here is a window on one set of bits: the 64 queue vectors, and above them the
/// other causes.
type Bits = u128;
const QUEUES: Bits = u64::MAX as Bits;

const MULTIPLE_VECTORS: u32 = 4;
const AUTO_MASK: u32 = 30;

pub(crate) struct Interrupts {
    causes: Bits,
    /// The causes for which no message has been sent yet.
    unsent: Bits,
    enabled: Bits,
    vectors: [Option<OwnedFd>; Card::VECTORS],
}

impl Interrupts {
    pub(crate) fn new() -> Self {
        Self {
            causes: 0,
            unsent: 0,
            enabled: 0,
            vectors: [const { None }; Card::VECTORS],
        }
    }

    pub(crate) fn reset(&mut self) {
        self.causes = 0;
        self.unsent = 0;
        self.enabled = 0;
    }

    pub(crate) fn connect(&mut self, vector: usize, eventfd: Option<OwnedFd>) {
        if let Some(slot) = self.vectors.get_mut(vector) {
            *slot = eventfd;
        }
    }

    pub(crate) fn peek(&self, Address(reg, index): Address) -> u32 {
        let bits = if matches!(reg, Reg::EICR | Reg::EICS) {
            self.causes
        } else {
            self.enabled
        };
        let [queues, others] =
            [bits & QUEUES, bits >> 64].map(|half| halves(half.try_into().unwrap_or(0)));
        match reg {
            Reg::EIMS_EX => queues[index],
            _ => queues[0] & 0xFFFF | others[0],
        }
    }

    pub(crate) fn write(&mut self, Address(reg, index): Address, value: u32) {
        let bits = match reg {
            Reg::EICS_EX | Reg::EIMS_EX | Reg::EIMC_EX => Bits::from(value) << (32 * index),
            _ => widen(value),
        };
        match reg {
            Reg::EICS | Reg::EICS_EX => self.set(bits),
            Reg::EIMS | Reg::EIMS_EX => {
                self.unsent |= self.causes & bits & !self.enabled;
                self.enabled |= bits;
            }
            Reg::EIMC | Reg::EIMC_EX => self.enabled &= !bits,
            _ => {
                self.causes &= !bits;
                self.unsent &= !bits;
            }
        }
    }

    fn set(&mut self, bits: Bits) {
        self.causes |= bits;
        self.unsent |= bits;
    }

    pub(crate) fn raise(&mut self, cause: Cause) {
        self.set(widen(1 << cause as u32));
    }

    pub(crate) fn raise_queue(&mut self, regs: &RegisterFile, direction: Direction, queue: usize) {
        self.raise_routed(regs.byte(Reg::IVAR, 2 * queue + direction as usize));
    }

    /// Raises the vector in an entry of IVAR.
    pub(crate) fn raise_routed(&mut self, entry: u8) {
        if let Some(vector) = routed_to(entry) {
            self.set(1 << vector);
        }
    }

    /// Sends a message for each cause that is new and not masked, and returns how many.
    pub(crate) fn deliver(&mut self, regs: &RegisterFile) -> u64 {
        let due = self.unsent & self.enabled;
        if due == 0 || !regs.bit(Reg::GPIE, MULTIPLE_VECTORS) {
            return 0;
        }
        let mut messages = 0;
        let other = routed_to(regs.byte(Reg::IVAR_MISC, 1)).filter(|_| due > QUEUES);
        for vector in set_bits(due & QUEUES).chain(other) {
            if let Some(eventfd) = &self.vectors[vector] {
                signal(eventfd);
                messages += 1;
            }
        }
        self.unsent &= !due;
        // Vectors from 16 up have no bit in EIAC and always clear themselves.
        self.causes &= !(due & (widen(regs[Reg::EIAC]) | QUEUES & !0xFFFF));
        if regs.bit(Reg::GPIE, AUTO_MASK) {
            let extended =
                Bits::from(regs[(Reg::EIAM_EX, 1)]) << 32 | Bits::from(regs[Reg::EIAM_EX]);
            self.enabled &= !(due & (extended | widen(regs[Reg::EIAM])));
        }
        messages
    }
}

/// The bits that a 32-bit register stands for: 16 vectors, then the other causes.
fn widen(value: u32) -> Bits {
    Bits::from(value & 0xFFFF) | Bits::from(value & 0x7FFF_0000) << 64
}

/// The vector in an entry of IVAR, if the entry is valid.
fn routed_to(entry: u8) -> Option<usize> {
    (entry & 0x80 != 0).then_some(usize::from(entry & 0x3F))
}

pub(crate) fn signal(eventfd: &OwnedFd) {
    // This fails only when the count is at its maximum, which wakes the reader just as well.
    let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
}
