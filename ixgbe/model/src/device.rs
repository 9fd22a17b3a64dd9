//! The state of one port, and the decoding of register accesses.

use std::mem;

use crate::busy::{Busy, Operations};
use crate::faults::Faults;
use crate::interrupts::Interrupts;
use crate::iommu::Iommu;
use crate::link::Link;
use crate::nvm::Nvm;
use crate::pci::ConfigSpace;
use crate::phy::Phy;
use crate::receive::Receiver;
use crate::register_file::{Address, RegisterFile, flag, is_set};
use crate::registers::{Class, Reg};
use crate::reset::MASTER_DISABLE;
use crate::ring::Direction;
use crate::semaphores::Semaphores;
use crate::sfp::Cage;
use crate::transmit::Transmitter;
use crate::violation::Violations;
use crate::virt::VirtualFunction;
use crate::{Kind, Rule, Spec};

/// What the card has done since power-on that its own counters do not show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Activity {
    /// Packets that it cut into segments.
    pub segmented: u64,
    /// Packets whose TCP or UDP checksum it computed.
    pub checksummed: u64,
    /// Bytes that it sent from buffers mapped read-only.
    pub read_only_bytes: u64,
    /// MSI-X messages that it sent.
    pub interrupts: u64,
    /// Packets that named a context for the check of their source.
    pub context_checked: u64,
    /// Frames of a virtual function that it dropped for their source address or VLAN tag.
    pub spoofed: u64,
}

pub(crate) struct Device {
    pub(crate) spec: Spec,
    pub(crate) regs: RegisterFile,
    pub(crate) config: ConfigSpace,
    pub(crate) iommu: Iommu,
    pub(crate) interrupts: Interrupts,
    pub(crate) nvm: Nvm,
    pub(crate) cage: Cage,
    pub(crate) phy: Phy,
    pub(crate) link: Link,
    pub(crate) rx: Receiver,
    pub(crate) tx: Transmitter,
    pub(crate) operations: Operations,
    pub(crate) semaphores: Semaphores,
    /// Unused unless the spec has a host.
    pub(crate) vf: VirtualFunction,
    pub(crate) faults: Faults,
    pub(crate) violations: Violations,
    pub(crate) activity: Activity,
    pub(crate) accesses: u64,
    pub(crate) resets: u64,
    /// Whether a queue has been enabled since the last reset.
    pub(crate) queues_have_run: bool,
    /// Whether something has happened that whoever tends the cable must see.
    pub(crate) cable_news: bool,
    /// The address slot whose RAL was written last, unless an RAH was since.
    last_low_half: Option<usize>,
}

impl Device {
    pub(crate) fn new(spec: Spec, semaphores: Semaphores) -> Self {
        let mut device = Self {
            regs: RegisterFile::new(),
            config: ConfigSpace::new(&spec),
            iommu: Iommu::new(&spec),
            interrupts: Interrupts::new(),
            nvm: Nvm::new(&spec),
            cage: Cage::new(spec.module.filter(|_| spec.kind == Kind::Sfp)),
            phy: Phy::new(&spec),
            link: Link::default(),
            rx: Receiver::default(),
            tx: Transmitter::default(),
            operations: Operations::default(),
            semaphores,
            vf: VirtualFunction::default(),
            faults: Faults::default(),
            violations: Violations::default(),
            activity: Activity::default(),
            accesses: 0,
            resets: 0,
            queues_have_run: false,
            cable_news: false,
            last_low_half: None,
            spec,
        };
        device.reset(true);
        device
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.faults
            .gone_after
            .is_some_and(|limit| self.accesses >= limit)
    }

    pub(crate) fn can_dma(&self) -> bool {
        self.config.is_bus_master() && !self.regs.bit(Reg::CTRL, MASTER_DISABLE) && !self.is_gone()
    }

    /// Checks what holds for every access, and finds the register unless the access is lost.
    fn access(&mut self, verb: &str, offset: u32) -> Option<Address> {
        let gone = self.is_gone();
        self.accesses += 1;
        if gone {
            return None;
        }
        let Some(address) = Address::decode(offset).filter(|address| self.has(address.0)) else {
            self.violations
                .report(Rule::UnknownRegister, format!("{verb} at {offset:#07x}"));
            return None;
        };
        // Intel's own drivers flush the reset and release its semaphore before they pause.
        let exempt = matches!(address.0, Reg::STATUS | Reg::SWSM | Reg::SW_FW_SYNC);
        if !self.is_busy(self.operations.settling) {
            // From here on, accesses need not ask the time.
            self.operations.settling = Busy::default();
        } else if !exempt && self.is_busy(self.operations.pause) {
            let detail = format!("{verb} of {address} within 1 ms of a reset");
            self.violations.report(Rule::ResetPause, detail);
        } else if !exempt && verb == "write" {
            let detail = format!("write of {address} before the card has settled after a reset");
            self.violations.report(Rule::Busy, detail);
        }
        Some(address)
    }

    fn has(&self, reg: Reg) -> bool {
        match reg {
            Reg::CORECTL | Reg::ANLP1 | Reg::AUTOC2 => self.spec.kind.is_82599(),
            Reg::MACC => !self.spec.kind.is_82599(),
            Reg::ERETA | Reg::ETAG_ETYPE => self.spec.kind == Kind::X550,
            _ => true,
        }
    }

    /// What a read would return.
    pub(crate) fn peek(&self, address: Address) -> u32 {
        let (stored, operations) = (self.regs[address], &self.operations);
        match address.0 {
            Reg::CTRL if self.is_busy(operations.reset) => stored | operations.reset_bits,
            Reg::STATUS => {
                u32::from(self.spec.port) << 2
                    | flag(self.link.speed.is_some(), 7)
                    | flag(self.has_master_requests(), 19)
            }
            Reg::ESDP => stored & !(1 << 2) | flag(self.cage.module.is_some(), 2),
            Reg::I2CCTL => self.cage.pins(stored, &self.spec.clock),
            Reg::EEC => Nvm::status(stored) | flag(!self.is_busy(operations.nvm_load), 9),
            Reg::EERD if self.is_busy(operations.nvm_read) => stored & 0xFFFC | 0xDEAD_0000,
            Reg::HICR => self.firmware_status(),
            Reg::MSCA => stored | flag(self.is_busy(operations.mdio), 30),
            Reg::ANLP1 if self.is_busy(operations.negotiation) => 0,
            Reg::RXDCTL => stored ^ flag(self.is_changing(Direction::Receive, address.1), 25),
            Reg::TXDCTL => stored ^ flag(self.is_changing(Direction::Transmit, address.1), 25),
            Reg::LINKS => self.link_status(),
            Reg::MMNGC => flag(self.faults.managed, 0),
            Reg::FWSM => {
                let has_sensor = self.spec.kind == Kind::X540;
                flag(has_sensor, 0)
                    | flag(self.faults.managed, 2)
                    | flag(self.faults.firmware_recovery, 5)
                    | 1 << 15
            }
            Reg::MANC => stored | flag(self.faults.managed, 17),
            Reg::SWSM => self.peek_locks(),
            Reg::SW_FW_SYNC => self.peek_claims(),
            Reg::RDRXCTL => stored & !(1 << 3) | flag(!self.is_busy(operations.dma_start), 3),
            Reg::FDIRCTRL => stored | 1 << 3, // initialisation is done
            Reg::FDIRCMD => stored & !0x3,    // and so is every command
            Reg::SECRXSTAT => 1 << 1 | flag(self.is_receive_halted(), 0),
            Reg::EICR | Reg::EICS | Reg::EIMS | Reg::EIMS_EX => self.interrupts.peek(address),
            _ => stored,
        }
    }

    pub(crate) fn read(&mut self, offset: u32) -> u32 {
        let Some(address) = self.access("read", offset) else {
            return if self.is_gone() {
                u32::MAX
            } else {
                0xDEAD_BEEF
            };
        };
        self.note_read(address);
        let value = self.peek(address);
        match address.0 {
            Reg::SWSM | Reg::SW_FW_SYNC => return self.read_semaphores(address.0),
            Reg::LINKS => return self.read_link_status(),
            Reg::EICR => self.interrupts.write(address, value),
            reg if reg.layout().class == Class::Counter => self.regs.clear_counter(address),
            _ => {}
        }
        value
    }

    pub(crate) fn write(&mut self, offset: u32, value: u32) {
        let Some(address @ Address(reg, index)) = self.access("write", offset) else {
            return;
        };
        self.regs.note_write(address, value);
        let value = value & reg.bits();
        match reg {
            Reg::CTRL => self.write_control(value),
            Reg::GCR_EXT => self.write_bus_control(value),
            Reg::EERD => self.write_nvm_command(value),
            Reg::SWSM => self.write_locks(value),
            Reg::ESDP => self.write_pins(value),
            Reg::RAL | Reg::RAH => self.write_address(address, value),
            Reg::MTQC => self.write_queue_layout(value),
            Reg::SECRXCTRL => self.write_receive_halt(value),
            Reg::HICR => self.run_firmware_command(value),
            Reg::SW_FW_SYNC => self.write_claims(value),
            Reg::I2CCTL => self.write_i2c(value),
            Reg::MSCA => self.write_mdio(value),
            Reg::CORECTL => self.write_analogue(value),
            Reg::AUTOC => self.write_autoc(value),
            Reg::AUTOC2 | Reg::MACC => {
                self.regs[reg] = value;
                self.update_link();
            }
            Reg::EICR
            | Reg::EICS
            | Reg::EICS_EX
            | Reg::EIMS
            | Reg::EIMS_EX
            | Reg::EIMC
            | Reg::EIMC_EX => {
                self.interrupts.write(address, value);
            }
            Reg::RXCTRL => self.write_receive_control(value),
            Reg::RXDCTL => self.write_queue_control(Direction::Receive, index, value),
            Reg::TXDCTL => self.write_queue_control(Direction::Transmit, index, value),
            Reg::RDT => self.write_tail(Direction::Receive, index, value),
            Reg::TDT => self.write_tail(Direction::Transmit, index, value),
            Reg::RDBAL | Reg::RDBAH | Reg::RDLEN | Reg::RDH => {
                self.write_ring_setting(Direction::Receive, address, value);
            }
            Reg::TDBAL | Reg::TDBAH | Reg::TDLEN | Reg::TDH => {
                self.write_ring_setting(Direction::Transmit, address, value);
            }
            _ if matches!(reg.layout().class, Class::Fixed | Class::Counter) => {}
            _ => self.regs[address] = value,
        }
    }

    /// The half of an address with the valid bit must come last, or a mixed address is live.
    fn write_address(&mut self, address @ Address(reg, slot): Address, value: u32) {
        let last_low_half =
            mem::replace(&mut self.last_low_half, (reg == Reg::RAL).then_some(slot));
        if reg == Reg::RAH && is_set(value, 31) && last_low_half != Some(slot) {
            let detail = format!("{address} was made valid before its RAL was written");
            self.violations.report(Rule::Configuration, detail);
        }
        self.regs[address] = value;
    }

    /// Does all the work that has become possible.
    pub(crate) fn run(&mut self) {
        self.run_host();
        self.run_receiver();
        self.run_transmitter();
        if self.config.is_bus_master() && !self.is_gone() {
            self.activity.interrupts += self.interrupts.deliver(&self.regs);
        }
        if self.rx.room_wanted && self.has_room() {
            self.rx.room_wanted = false;
            self.cable_news = true;
        }
    }
}
