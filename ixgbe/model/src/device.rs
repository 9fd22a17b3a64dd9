//! The state of one port, the decoding of register accesses, and resets.

use std::time::Duration;

use crate::interrupts::Interrupts;
use crate::iommu::Iommu;
use crate::link::Link;
use crate::nvm::Nvm;
use crate::pci::ConfigSpace;
use crate::phy::Phy;
use crate::receive::Receiver;
use crate::register_file::{Address, RegisterFile, flag, is_set};
use crate::registers::{Class, Reg};
use crate::ring::Direction;
use crate::sfp::Cage;
use crate::transmit::Transmitter;
use crate::violation::Violations;
use crate::{Fault, Kind, Rule, Spec};

const MASTER_DISABLE: u32 = 2;
const LINK_RESET: u32 = 3;
const SOFTWARE_RESET: u32 = 26;
const RESET_PAUSE: Duration = Duration::from_millis(1);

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
}

/// The injected faults that have no better home.
#[derive(Default)]
pub(crate) struct Faults {
    /// The number of accesses after which the card is gone.
    gone_after: Option<u64>,
    master_disable_stuck: bool,
    pub(crate) busy_wire: bool,
    pub(crate) crosstalk: bool,
    pub(crate) managed: bool,
    /// The resources that firmware holds, and until when.
    pub(crate) firmware_claim: (u32, Duration),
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
    pub(crate) faults: Faults,
    pub(crate) violations: Violations,
    pub(crate) activity: Activity,
    pub(crate) accesses: u64,
    pub(crate) resets: u64,
    /// Whether a queue has been enabled since the last reset.
    pub(crate) queues_have_run: bool,
    /// Whether something has happened that whoever tends the cable must see.
    pub(crate) cable_news: bool,
    pause_ends: Option<Duration>,
}

impl Device {
    pub(crate) fn new(spec: Spec) -> Self {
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
            faults: Faults::default(),
            violations: Violations::default(),
            activity: Activity::default(),
            accesses: 0,
            resets: 0,
            queues_have_run: false,
            cable_news: false,
            pause_ends: None,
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
        self.pause_ends = self.pause_ends.filter(|end| self.spec.clock.now() < *end);
        // Intel's own drivers flush the reset and release its semaphore before they pause.
        let exempt = matches!(address.0, Reg::STATUS | Reg::SWSM | Reg::SW_FW_SYNC);
        if self.pause_ends.is_some() && !exempt {
            self.violations.report(
                Rule::ResetPause,
                format!("{verb} of {address} within 1 ms of a reset"),
            );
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
        let stored = self.regs[address];
        match address.0 {
            Reg::STATUS => {
                let disabled = self.regs.bit(Reg::CTRL, MASTER_DISABLE);
                let requests = !disabled || self.faults.master_disable_stuck;
                u32::from(self.spec.port) << 2
                    | flag(self.link.speed.is_some(), 7)
                    | flag(requests, 19)
            }
            Reg::ESDP => stored & !(1 << 2) | flag(self.cage.module.is_some(), 2),
            Reg::I2CCTL => self.cage.pins(stored),
            Reg::EEC => Nvm::status(stored),
            Reg::HICR => stored | flag(self.spec.kind == Kind::X550, 0),
            Reg::LINKS => self.link_status(),
            Reg::MMNGC => flag(self.faults.managed, 0),
            Reg::FWSM => 1 << 15 | flag(self.faults.managed, 2),
            Reg::MANC => stored | flag(self.faults.managed, 17),
            Reg::SW_FW_SYNC => stored | self.firmware_holds() << 5,
            Reg::RDRXCTL | Reg::FDIRCTRL => stored | 1 << 3, // initialisation is done
            Reg::FDIRCMD => stored & !0x3,                   // and so is every command
            Reg::SECRXSTAT => 1 << 1 | flag(self.regs.bit(Reg::SECRXCTRL, 1), 0),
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
        let value = self.peek(address);
        match address.0 {
            // The read that finds one of these locks free takes it.
            Reg::SWSM => self.regs[address] |= 1,
            Reg::SW_FW_SYNC => self.regs[address] |= flag(!self.spec.kind.is_82599(), 31),
            Reg::EICR => self.interrupts.write(address, value),
            reg if reg.layout().class == Class::Counter => self.regs[address] = 0,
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
            Reg::EERD => self.regs[reg] = self.nvm.read_command(value),
            Reg::HICR => self.run_firmware_command(value),
            Reg::SW_FW_SYNC => self.write_claims(value),
            Reg::I2CCTL => self.write_i2c(value),
            Reg::MSCA => self.write_mdio(value),
            Reg::CORECTL => self.write_analogue(value),
            Reg::AUTOC => self.write_autoc(value),
            Reg::ESDP | Reg::AUTOC2 | Reg::MACC => {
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

    fn write_control(&mut self, value: u32) {
        if !is_set(value, LINK_RESET) && !is_set(value, SOFTWARE_RESET) {
            self.regs[Reg::CTRL] = value;
            return;
        }
        if self.queues_have_run && !self.regs.bit(Reg::CTRL, MASTER_DISABLE) {
            self.violations.report(
                Rule::MasterDisable,
                "reset while the card may be in the middle of DMA",
            );
        }
        self.resets += 1;
        self.reset(is_set(value, LINK_RESET));
        self.pause_ends = Some(self.spec.clock.now() + RESET_PAUSE);
    }

    /// Resets the port. Whatever real cards are not known to clear is left as it was.
    pub(crate) fn reset(&mut self, link_too: bool) {
        self.regs.reset();
        self.interrupts.reset();
        self.rx.reset();
        self.tx.reset();
        self.queues_have_run = false;
        self.faults.master_disable_stuck = false;
        let [a, b, c, d, e, f] = self.spec.mac;
        self.regs[Reg::RAL] = u32::from_le_bytes([a, b, c, d]);
        self.regs[Reg::RAH] = u32::from_le_bytes([e, f, 0, 0x80]);
        self.regs[Reg::RXPBSIZE] = self.spec.kind.packet_buffer();
        self.regs[Reg::TXPBSIZE] = 160 << 10;
        if link_too {
            self.reset_link();
        }
        self.update_link();
    }

    pub(crate) fn reset_function(&mut self) {
        self.config.set_bus_master(false);
        self.reset(true);
        self.pause_ends = None;
    }

    /// Does all the work that has become possible.
    pub(crate) fn run(&mut self) {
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

    pub(crate) fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::GoneAfter(more) => {
                self.faults.gone_after = Some(self.accesses.saturating_add(more))
            }
            Fault::Returned => {
                self.faults.gone_after = None;
                self.regs = RegisterFile::new();
                self.phy = Phy::new(&self.spec);
                self.reset(true);
            }
            Fault::TransmitHang => self.tx.hung = true,
            Fault::RubbishModuleReads(reads) => self.cage.rubbish_reads = reads,
            Fault::StaleSemaphores => self.abandon_semaphores(),
            Fault::FirmwareHolds(time) => self.claim_for_firmware(time),
            Fault::LeftDark => self.go_dark(),
            Fault::BusyWire => self.faults.busy_wire = true,
            Fault::MasterDisableStuck => self.faults.master_disable_stuck = true,
            Fault::Crosstalk => self.faults.crosstalk = true,
            Fault::Managed => self.faults.managed = true,
        }
    }
}
