//! Injecting faults.

use std::time::Duration;

use crate::Fault;
use crate::busy::Busy;
use crate::device::Device;
use crate::phy::Phy;
use crate::register_file::RegisterFile;
use crate::reset::Jam;

/// The injected faults that have no better home.
#[derive(Default)]
pub(crate) struct Faults {
    /// The number of accesses after which the card is gone.
    pub(crate) gone_after: Option<u64>,
    pub(crate) jam: Jam,
    pub(crate) completions: Busy,
    pub(crate) nvm_load: Duration,
    pub(crate) dma_start: Duration,
    pub(crate) busy_wire: bool,
    pub(crate) crosstalk: bool,
    pub(crate) managed: bool,
    pub(crate) link_disabled: bool,
    pub(crate) firmware_recovery: bool,
    pub(crate) firmware_silent: bool,
}

impl Device {
    pub(crate) fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::GoneAfter(more) => {
                self.faults.gone_after = Some(self.accesses.saturating_add(more));
            }
            Fault::Returned => {
                self.faults.gone_after = None;
                self.regs = RegisterFile::new();
                self.phy = Phy::new(&self.spec);
                self.semaphores.release_all();
                self.reset(true);
            }
            Fault::TransmitHang => self.tx.hung = true,
            Fault::RubbishModuleReads(reads) => self.cage.rubbish_reads = reads,
            Fault::StaleSemaphores => self.abandon_semaphores(),
            Fault::FirmwareHolds(time) => self.claim_for_firmware(time),
            Fault::SiblingHolds(time) => self.claim_for_sibling(time),
            Fault::LocksHeld(time) => self.lock_for_others(time),
            Fault::LeftDark => self.go_dark(),
            Fault::BusyWire => self.faults.busy_wire = true,
            Fault::MasterDisableStuck => self.faults.jam = Jam::NeedsBufferClear,
            Fault::SlowCompletions(time) => {
                self.faults.jam = Jam::NeedsBufferClear;
                self.faults.completions = Busy::exactly(time, &self.spec.clock);
            }
            Fault::Crosstalk => self.faults.crosstalk = true,
            Fault::Managed => self.faults.managed = true,
            Fault::SlowNvm(time) => self.faults.nvm_load = time,
            Fault::SlowDma(time) => self.faults.dma_start = time,
            Fault::LinkDisabled => {
                self.faults.link_disabled = true;
                self.reset_link();
            }
            Fault::HostResets(time) => self.reset_host(time),
            Fault::Overheat => self.overheat(),
            Fault::CorruptNvm(word) => self.nvm.corrupt(word),
            Fault::NvmWord(word, value) => self.nvm.program(word, value),
            Fault::ModuleByte(offset, value) => {
                self.cage.odd_bytes.insert(offset, value);
            }
            Fault::FirmwareRecovery => self.faults.firmware_recovery = true,
            Fault::FirmwareSilent => self.faults.firmware_silent = true,
        }
    }
}
