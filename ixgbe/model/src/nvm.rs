//! The card's NVM, and the X550's firmware interface to it.

use crate::busy::millis;
use crate::device::Device;
use crate::register_file::{field, flag, is_set};
use crate::registers::Reg;
use crate::semaphores::Resource;
use crate::{Kind, Spec};

const WORDS: usize = 4096;
const CHECKSUM: usize = 0x3F;
const END: u16 = 0xFFFF;
/// The bit of HICR that stays set until firmware has done as it was asked.
const COMMAND: u32 = 1 << 1;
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
        // The version of the image.
        put(0x2D, &[0x0389, 0x8000]);
        put(0x2B, &[0x140]);
        for (n, id) in (0..).zip(SETTINGS) {
            let block = 0x160 + 0x10 * n;
            put(0x141 + 2 * n, &[id, block]);
            put(block + 1, &settings(id));
        }
        // The X550's checksum covers two more words.
        put(0x40, &[0x1234, 0x5678]);

        // Words 2 to 14 point to sections, most of which start with their length.
        let mut covered: Vec<usize> = (0..CHECKSUM).collect();
        if spec.kind == Kind::X550 {
            covered.extend([0x40, 0x41]);
        }
        for pointer in 2..=9 {
            let start = 0x100 * pointer;
            let contents: Vec<u16> = (1..0x30).map(|n| start + 3 * n).collect();
            put(pointer, &[start]);
            put(start, &[4]);
            put(start + 1, &contents);
            let start = usize::from(start);
            covered.extend(match (spec.kind, pointer) {
                (Kind::X550, 6) => start..start + 0x24,
                (Kind::X550, 7 | 8) => start..start + 8,
                (Kind::X550, 2) => start + 1..start + 5,
                (Kind::X540 | Kind::X550, 4 | 5) | (_, 2) => 0..0,
                _ => start + 1..start + 5,
            });
        }
        let sum = covered
            .iter()
            .fold(0, |sum: u16, &at| sum.wrapping_add(words[at]));
        words[CHECKSUM] = 0xBABA_u16.wrapping_sub(sum);
        Self(words)
    }

    /// EEC: present, its size, and access granted as soon as it is requested.
    pub(crate) fn status(written: u32) -> u32 {
        let size = WORDS.ilog2() - 6;
        written & 0x47 | flag(is_set(written, 6), 7) | 0x500 | size << 11
    }

    pub(crate) fn corrupt(&mut self, address: u16) {
        if let Some(word) = self.0.get_mut(usize::from(address)) {
            *word ^= 1;
        }
    }

    pub(crate) fn program(&mut self, address: u16, value: u16) {
        let address = usize::from(address);
        if address < CHECKSUM {
            let change = value.wrapping_sub(self.0[address]);
            self.0[CHECKSUM] = self.0[CHECKSUM].wrapping_sub(change);
        }
        if let Some(word) = self.0.get_mut(address) {
            *word = value;
        }
    }

    fn word(&self, address: u32) -> u32 {
        self.0.get(address as usize).copied().unwrap_or(END).into()
    }

    /// What EERD holds after `command` is written to it.
    fn read_command(&self, command: u32) -> u32 {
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
    /// A write to EERD.
    pub(crate) fn write_nvm_command(&mut self, value: u32) {
        self.forbid_during(
            self.operations.nvm_read,
            "EERD was written during a read of the NVM",
        );
        self.regs[Reg::EERD] = self.nvm.read_command(value);
        if is_set(value, 0) {
            self.operations.nvm_read = self.busy_for(millis(500));
        }
    }

    /// HICR: whether firmware takes commands, has one, or has answered.
    pub(crate) fn firmware_status(&self) -> u32 {
        let status = match self.is_busy(self.operations.firmware_command) {
            true => COMMAND,
            false => self.regs[Reg::HICR],
        };
        status | flag(self.spec.kind == Kind::X550, 0)
    }

    /// A write to HICR, which runs the command that the driver has put in FLEX_MNG.
    pub(crate) fn run_firmware_command(&mut self, value: u32) {
        const READ_NVM: u32 = 0x31;
        const DISABLE_RECEIVE: u32 = 0xDE;
        const SUCCESS: u32 = 1 << 16;
        const STATUS_VALID: u32 = 1 << 2;

        if value & COMMAND == 0 {
            return;
        }
        self.require(Resource::Management, "firmware was given a command");
        self.forbid_during(
            self.operations.firmware_command,
            "firmware was given two commands at once",
        );
        if self.faults.firmware_silent {
            self.regs[Reg::HICR] = COMMAND;
            return;
        }
        self.operations.firmware_command = self.busy_for(millis(500));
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
            DISABLE_RECEIVE
                if field(self.regs[(Reg::FLEX_MNG, 1)], 7, 0) == u32::from(self.spec.port) =>
            {
                self.regs[Reg::RXCTRL] = 0;
            }
            _ => {}
        }
        self.regs[Reg::FLEX_MNG] = SUCCESS | command;
        self.regs[Reg::HICR] = STATUS_VALID;
    }
}
