//! The card's NVM, and the X550's firmware interface to it.

use crate::Spec;
use crate::device::Device;
use crate::register_file::{field, flag, is_set};
use crate::registers::Reg;

const WORDS: usize = 2048;
const CHECKSUM: usize = 0x3F;
const END: u16 = 0xFFFF;
/// The IDs of the analogue settings: a passive cable on each port, then optics on each port.
const SETTINGS: [u16; 4] = [3, 4, 5, 6];

/// Stand-ins for the words that tune the analogue front end, different for each ID.
fn settings(id: u16) -> [u16; 3] {
    [0x0A00 | id, 0x0B00 | id, 0x0C00 | id]
}

pub(crate) struct Nvm(Vec<u16>);

impl Nvm {
    pub(crate) fn new(spec: &Spec) -> Self {
        let mut words = vec![END; WORDS];
        let mut put =
            |at: u16, block: &[u16]| words[at.into()..][..block.len()].copy_from_slice(block);

        put(0x00, &[0x0760]);
        // The firmware section leads to the link state machine's switch and the firmware's version.
        put(0x0F, &[0x100]);
        put(0x102, &[0x110, END, 0x120]);
        put(0x111, &[u16::from(spec.lesm) << 15]);
        put(0x127, &[6]);
        // Any vendor's module is allowed, FCoE is off, and the board may suffer from crosstalk.
        put(0x2C, &[0x0003]);
        put(0x2B, &[0x140]);
        for (n, id) in (0..).zip(SETTINGS) {
            let block = 0x160 + 0x10 * n;
            put(0x141 + 2 * n, &[id, block]);
            put(block + 1, &settings(id));
        }
        // The X550's checksum covers two more words.
        put(0x40, &[0, 0]);

        let sum = words[..CHECKSUM]
            .iter()
            .fold(0, |sum: u16, word| sum.wrapping_add(*word));
        words[CHECKSUM] = 0xBABA_u16.wrapping_sub(sum);
        Self(words)
    }

    /// EEC: present, read in, its size, and access granted as soon as it is requested.
    pub(crate) fn status(written: u32) -> u32 {
        let size = WORDS.ilog2() - 6;
        written & 0x47 | flag(is_set(written, 6), 7) | 0x700 | size << 11
    }

    fn word(&self, address: u32) -> u32 {
        self.0.get(address as usize).copied().unwrap_or(END).into()
    }

    /// What EERD holds after `command` is written to it.
    pub(crate) fn read_command(&self, command: u32) -> u32 {
        match is_set(command, 0) {
            true => self.word(field(command, 15, 2)) << 16 | command & 0xFFFC | 1 << 1,
            false => command & 0xFFFC,
        }
    }

    /// Whose settings the last words written to CORECTL are.
    pub(crate) fn settings_id(&self, written: &[u16; 3]) -> Option<u16> {
        SETTINGS.into_iter().find(|id| settings(*id) == *written)
    }
}

impl Device {
    /// A write to HICR, which runs the command that the driver has put in FLEX_MNG.
    pub(crate) fn run_firmware_command(&mut self, value: u32) {
        const READ_NVM: u32 = 0x31;
        const DISABLE_RECEIVE: u32 = 0xDE;
        const SUCCESS: u32 = 1 << 16;
        const STATUS_VALID: u32 = 1 << 2;

        if !is_set(value, 1) {
            return;
        }
        let command = field(self.regs[Reg::FLEX_MNG], 7, 0);
        match command {
            READ_NVM => {
                let first = self.regs[(Reg::FLEX_MNG, 1)].swap_bytes() / 2;
                let bytes = self.regs[(Reg::FLEX_MNG, 2)].swap_bytes() >> 16;
                let slots = 3..Reg::FLEX_MNG.layout().count;
                for (slot, at) in slots.zip((first..first + bytes / 2).step_by(2)) {
                    self.regs[(Reg::FLEX_MNG, slot)] =
                        self.nvm.word(at + 1) << 16 | self.nvm.word(at);
                }
            }
            DISABLE_RECEIVE => self.write_receive_control(0),
            _ => {}
        }
        self.regs[Reg::FLEX_MNG] = SUCCESS | command;
        self.regs[Reg::HICR] = STATUS_VALID;
    }
}
