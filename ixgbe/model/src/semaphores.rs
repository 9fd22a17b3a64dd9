//! The locks that the two ports and the firmware share.

use std::time::Duration;

use crate::Rule;
use crate::device::Device;
use crate::register_file::flag;
use crate::registers::Reg;

const SOFTWARE_CLAIMS: u32 = 0xF;
const FIRMWARE_CLAIMS: u32 = 0x1F << 5;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Resource {
    /// This port's PHY, or its module's I2C bus.
    Phy,
    /// The MAC registers that both ports use.
    Mac,
}

impl Device {
    pub(crate) fn require(&mut self, resource: Resource, action: &str) {
        let bit = match resource {
            Resource::Phy => 1 + u32::from(self.spec.port & 1),
            Resource::Mac => 3,
        };
        if !self.regs.bit(Reg::SW_FW_SYNC, bit) {
            self.violations.report(
                Rule::Semaphore,
                format!("{action} without the {resource:?} semaphore"),
            );
        }
    }

    pub(crate) fn write_claims(&mut self, value: u32) {
        let old = self.regs[Reg::SW_FW_SYNC];
        let second_lock = match self.spec.kind.is_82599() {
            true => self.regs.bit(Reg::SWSM, 1),
            false => self.regs.bit(Reg::SW_FW_SYNC, 31),
        };
        let claimed = value & !old & SOFTWARE_CLAIMS;
        if claimed != 0 && !(self.regs.bit(Reg::SWSM, 0) && second_lock) {
            self.violations.report(
                Rule::Semaphore,
                "a resource was claimed without both locks on SW_FW_SYNC",
            );
        }
        if claimed & self.firmware_holds() != 0 {
            self.violations.report(
                Rule::Semaphore,
                "a resource was claimed while firmware held it",
            );
        }
        self.regs[Reg::SW_FW_SYNC] = value & !FIRMWARE_CLAIMS;
    }

    pub(crate) fn firmware_holds(&self) -> u32 {
        let (resources, until) = self.faults.firmware_claim;
        if self.spec.clock.now() < until {
            resources
        } else {
            0
        }
    }

    pub(crate) fn claim_for_firmware(&mut self, time: Duration) {
        let free = !self.regs[Reg::SW_FW_SYNC] & SOFTWARE_CLAIMS;
        self.faults.firmware_claim = (free, self.spec.clock.now().saturating_add(time));
    }

    pub(crate) fn abandon_semaphores(&mut self) {
        let is_82599 = self.spec.kind.is_82599();
        self.regs[Reg::SWSM] = 1 | flag(is_82599, 1);
        self.regs[Reg::SW_FW_SYNC] = SOFTWARE_CLAIMS | flag(!is_82599, 31);
    }
}
