//! PCI Express configuration space.

use crate::{Spec, virt};

const LEN: usize = 4096;
const COMMAND: usize = 0x04;
const BUS_MASTER: u8 = 1 << 2;
const POWER: usize = 0x40;
const MSIX: usize = 0x70;
const EXPRESS: usize = 0xA0;
const DEVICE_STATUS: usize = EXPRESS + 10;
/// The top bit of this byte of Device Control starts a function-level reset.
const FUNCTION_RESET: usize = EXPRESS + 9;

pub(crate) struct ConfigSpace {
    bytes: Box<[u8; LEN]>,
    writable: Box<[u8; LEN]>,
}

impl ConfigSpace {
    pub(crate) fn new(spec: &Spec) -> Self {
        let bar0 = 0u32.wrapping_sub(u32::try_from(spec.bar_len()).expect("BAR 0 is small"));
        let vectors = if spec.host.is_some() {
            virt::VECTORS
        } else {
            64
        };
        let words = [
            // Offset, value, writable bits.
            (0x00, u32::from(spec.device_id) << 16 | 0x8086, 0),
            (COMMAND, 0x0010_0000, 0x0546), // has capabilities
            (0x08, 0x0200_0001, 0),         // Ethernet, revision 1
            (0x0C, 0, 0xFF),
            (0x10, 0x4, bar0), // 64-bit memory
            (0x14, 0, u32::MAX),
            (0x20, 0x4, 0xFFFF_C000), // BAR 4 holds the MSI-X table
            (0x24, 0, u32::MAX),
            (0x2C, 0x0000_8086, 0),
            (0x34, 0x40, 0),
            (0x3C, 0x0100, 0xFF), // pin A
            (POWER, 0x0003_7001, 0),
            (POWER + 4, 0, 0x3),
            (MSIX, (vectors - 1) << 16 | 0xA011, 0xC000_0000),
            (MSIX + 4, 0x0004, 0),
            (MSIX + 8, 0x2004, 0),
            (EXPRESS, 0x0002_0010, 0),           // version 2 endpoint
            (EXPRESS + 0x04, 0x1000_8002, 0),    // can reset the function
            (EXPRESS + 0x08, 0x2810, 0x7FFF),    // no transactions pending
            (EXPRESS + 0x0C, 0x0082, 0),         // can do 5 GT/s on 8 lanes
            (EXPRESS + 0x10, 0x0082_0000, 0xFF), // and does
            (EXPRESS + 0x28, 0, 0x1F),
        ];
        let mut space = Self {
            bytes: Box::new([0; LEN]),
            writable: Box::new([0; LEN]),
        };
        for (offset, value, writable) in words {
            space.bytes[offset..][..4].copy_from_slice(&value.to_le_bytes());
            space.writable[offset..][..4].copy_from_slice(&writable.to_le_bytes());
        }
        space
    }

    pub(crate) fn read(&self, offset: usize, data: &mut [u8]) {
        data.fill(0xFF);
        for (byte, stored) in data.iter_mut().zip(self.bytes.iter().skip(offset)) {
            *byte = *stored;
        }
    }

    /// Returns whether the write asks for a function-level reset.
    pub(crate) fn write(&mut self, offset: usize, data: &[u8]) -> bool {
        let mut reset = false;
        for (at, byte) in (offset..LEN).zip(data) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
            reset |= at == FUNCTION_RESET && byte & 0x80 != 0;
        }
        reset
    }

    pub(crate) fn set_transactions_pending(&mut self, pending: bool) {
        self.bytes[DEVICE_STATUS] = u8::from(pending) << 5;
    }

    pub(crate) fn is_bus_master(&self) -> bool {
        self.bytes[COMMAND] & BUS_MASTER != 0
    }

    pub(crate) fn set_bus_master(&mut self, on: bool) {
        self.bytes[COMMAND] = self.bytes[COMMAND] & !BUS_MASTER | if on { BUS_MASTER } else { 0 };
    }
}
