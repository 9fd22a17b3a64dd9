//! Resets, and what must come before and after one.

use crate::Rule;
use crate::busy::{Busy, Operations, millis};
use crate::device::Device;
use crate::register_file::is_set;
use crate::registers::Reg;
use crate::semaphores::Resource;

pub(crate) const MASTER_DISABLE: u32 = 2;
const LINK_RESET: u32 = 3;
const SOFTWARE_RESET: u32 = 26;
const CLEAR_BUFFERS: u32 = 30;

/// The way out of master requests that never end.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Jam {
    #[default]
    None,
    NeedsBufferClear,
    NeedsFirstReset,
    NeedsSecondReset,
}

impl Device {
    pub(crate) fn has_master_requests(&self) -> bool {
        !self.regs.bit(Reg::CTRL, MASTER_DISABLE)
            || self.is_busy(self.operations.master_disable)
            || matches!(
                self.faults.jam,
                Jam::NeedsBufferClear | Jam::NeedsFirstReset
            )
    }

    /// A write to GCR_EXT. Without loopback, what is cleared would leave on the wire.
    pub(crate) fn write_bus_control(&mut self, value: u32) {
        self.regs[Reg::GCR_EXT] = value;
        if is_set(value, CLEAR_BUFFERS)
            && self.is_looped_back()
            && self.faults.jam == Jam::NeedsBufferClear
        {
            self.faults.jam = Jam::NeedsFirstReset;
        }
    }

    pub(crate) fn write_control(&mut self, value: u32) {
        let reset_bits = value & (1 << LINK_RESET | 1 << SOFTWARE_RESET);
        if reset_bits == 0 {
            if is_set(value, MASTER_DISABLE) && !self.regs.bit(Reg::CTRL, MASTER_DISABLE) {
                self.operations.master_disable = self.busy_for(millis(80));
            }
            self.regs[Reg::CTRL] = value;
            return;
        }
        if let Some((rule, problem)) = self.obstacle_to_reset(is_set(value, LINK_RESET)) {
            self.violations.report(rule, format!("reset {problem}"));
        }
        // Intel's drivers make their first reset before they know which semaphore is their PHY's.
        if !self.spec.kind.is_82599() && self.queues_have_run {
            self.require(Resource::Phy, "the port was reset");
        }
        let was_jammed = self.faults.jam == Jam::NeedsFirstReset;
        self.resets += 1;
        self.reset(is_set(value, LINK_RESET));
        if was_jammed {
            self.faults.jam = Jam::NeedsSecondReset;
        }

        let clock = &self.spec.clock;
        // Drivers sleep for 50 or 100 ms, by a clock that may be a virtual machine's.
        let settling = if self.spec.kind.is_82599() { 40 } else { 80 };
        self.operations.reset_bits = reset_bits;
        self.operations.reset = Busy::at_most(millis(10), clock);
        self.operations.pause = Busy::exactly(millis(1), clock);
        self.operations.settling = Busy::exactly(millis(settling), clock);
        self.operations.nvm_load = Busy::exactly(self.faults.nvm_load.max(millis(10)), clock);
        self.operations.dma_start = Busy::exactly(self.faults.dma_start.max(millis(10)), clock);
    }

    fn obstacle_to_reset(&self, link_too: bool) -> Option<(Rule, &'static str)> {
        let is_unwarned = self.queues_have_run && !self.regs.bit(Reg::CTRL, MASTER_DISABLE);
        let is_running = self.regs.bit(Reg::RXCTRL, 0)
            || (self.started_queues()).any(|(direction, queue)| self.is_enabled(direction, queue));
        let is_flushing =
            (self.operations.queue_flush).is_younger_than(millis(1), &self.spec.clock);
        Some(
            if is_unwarned || self.is_busy(self.operations.master_disable) {
                (
                    Rule::MasterDisable,
                    "while the card may be in the middle of DMA",
                )
            } else if self.faults.jam == Jam::NeedsBufferClear {
                (
                    Rule::MasterDisable,
                    "with stuck requests in the PCIe buffers",
                )
            } else if self.is_busy(self.faults.completions) {
                (Rule::MasterDisable, "while PCIe transactions are pending")
            } else if self.queues_have_run && is_running {
                (Rule::ResetOrder, "while receive or a queue is on")
            } else if self.queues_have_run && is_flushing {
                (Rule::ResetOrder, "within 1 ms of flushing the queues")
            } else if link_too && self.link.speed.is_some() && !self.link.was_seen_down {
                (Rule::ResetOrder, "of the link while it is up")
            } else {
                return None;
            },
        )
    }

    /// Resets the port. Whatever real cards are not known to clear is left as it was.
    pub(crate) fn reset(&mut self, link_too: bool) {
        self.regs.reset();
        self.interrupts.reset();
        self.rx.reset();
        self.tx.reset();
        self.operations = Operations::default();
        self.queues_have_run = false;
        self.faults.jam = Jam::None;
        self.link.was_seen_down = false;
        let [a, b, c, d, e, f] = self.spec.mac;
        self.regs[Reg::RAL] = u32::from_le_bytes([a, b, c, d]);
        self.regs[Reg::RAH] = u32::from_le_bytes([e, f, 0, 0x80]);
        self.regs[Reg::RXPBSIZE] = self.spec.kind.packet_buffer();
        self.regs[Reg::TXPBSIZE] = 160 << 10;
        if link_too {
            self.reset_link();
        }
        self.update_link();
        if self.spec.host.is_some() {
            self.reset_virtual();
        }
    }

    pub(crate) fn reset_function(&mut self) {
        self.config.set_bus_master(false);
        self.reset(true);
    }
}
