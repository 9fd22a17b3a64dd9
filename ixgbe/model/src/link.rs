//! When the link is up, and the registers through which a driver brings that about.

use std::mem;
use std::time::Duration;

use crate::busy::{Posted, millis};
use crate::device::Device;
use crate::interrupts::Cause;
use crate::register_file::{field, flag, is_set, low_word};
use crate::registers::Reg;
use crate::semaphores::Resource;
use crate::sfp::CLOCK_OUT;
use crate::{Kind, Module, Rule, Speed};

const FORCE_LINK_UP: u32 = 0;
const RESTART: u32 = 12;
const LASER_OFF: u32 = 3;

#[derive(Default)]
pub(crate) struct Link {
    pub(crate) speed: Option<Speed>,
    /// The speed at which both ends are training, and when they will be done.
    training: Option<(Speed, Duration)>,
    /// The link mode in effect. AUTOC's becomes it only by a pipeline reset.
    mode: u32,
    /// AUTOC's link mode at the last restart.
    last_restart: u32,
    /// Whether that restart was the first of a pipeline reset's two.
    is_resetting_pipeline: bool,
    /// What LINKS held when it was last read, which the next read returns.
    latched: u32,
    /// Whether the last read of LINKS rightly told the driver that the link is down.
    pub(crate) was_seen_down: bool,
    /// The last words written to CORECTL.
    pub(crate) analogue: [u16; 3],
}

/// Rate select floats high unless its pin is an output.
fn selects_high_rate(pins: u32) -> bool {
    is_set(pins, 5) || !is_set(pins, 13)
}

impl Device {
    /// Loads the link settings from the NVM and starts afresh.
    pub(crate) fn reset_link(&mut self) {
        (self.regs[Reg::AUTOC], self.regs[Reg::AUTOC2]) = match self.spec.kind {
            Kind::Sfp => (3 << 13, 2 << 16),               // 10G serial, SFI
            Kind::Backplane => (0xC000_0280 | 4 << 13, 0), // negotiate KX4 or KX
            Kind::Cx4 => (1 << 13 | 2 << 7, 0),            // 10G parallel, CX4
            Kind::X540 | Kind::X550 => (0, 0),
        };
        self.regs[Reg::AUTOC2] |= flag(self.faults.link_disabled, 28);
        self.link.analogue = [0; 3];
        self.link.mode = field(self.regs[Reg::AUTOC], 15, 13);
        self.link.last_restart = self.link.mode;
        self.link.is_resetting_pipeline = false;
        self.restart_link();
    }

    fn restart_link(&mut self) {
        self.link.training = None;
        self.set_link(None);
        self.update_link();
    }

    /// The speed at which the medium, as it is set up now, works with the far end.
    fn workable_speed(&self) -> Option<Speed> {
        let speed = self.spec.partner?;
        let pins = self.regs[Reg::ESDP];
        let works = match (self.spec.kind, self.link.mode, speed) {
            (Kind::X540 | Kind::X550, ..) => self.phy.carries(speed),
            _ if field(self.regs[Reg::AUTOC2], 30, 28) != 0 => false,
            (Kind::Sfp, 3, Speed::G10) | (Kind::Sfp, 0 | 2, Speed::G1) => {
                !is_set(pins, LASER_OFF)
                    && self.cage.module?.carries(speed, selects_high_rate(pins))
            }
            (Kind::Backplane, 4 | 6 | 7, _) if self.spec.external_phy => self.phy.carries(speed),
            (Kind::Backplane, 4 | 6 | 7, Speed::G10) => self.regs.bit(Reg::AUTOC, 31),
            (Kind::Backplane, 4 | 6 | 7, Speed::G1) => self.regs.bit(Reg::AUTOC, 30),
            (Kind::Cx4, 1, Speed::G10) => true,
            _ => false,
        };
        works.then_some(speed)
    }

    /// Follows a change to anything that the link depends on.
    pub(crate) fn update_link(&mut self) {
        let forcing = if self.spec.kind.is_82599() {
            Reg::AUTOC
        } else {
            Reg::MACC
        };
        if self.regs.bit(forcing, FORCE_LINK_UP) {
            self.link.training = None;
            return self.set_link(Some(Speed::G10));
        }
        let workable = self.workable_speed();
        if workable
            != self
                .link
                .training
                .map(|(speed, _)| speed)
                .or(self.link.speed)
        {
            self.set_link(None);
            let done = self.spec.clock.now().saturating_add(self.spec.link_delay);
            self.link.training = workable.map(|speed| (speed, done));
            self.cable_news = true;
            self.run_link_timer();
        }
    }

    pub(crate) fn time_to_link(&self) -> Option<Duration> {
        self.link
            .training
            .map(|(_, done)| done.saturating_sub(self.spec.clock.now()))
    }

    pub(crate) fn run_link_timer(&mut self) {
        if self.time_to_link() == Some(Duration::ZERO) {
            let speed = self.link.training.take().map(|(speed, _)| speed);
            self.set_link(speed);
        }
    }

    fn set_link(&mut self, speed: Option<Speed>) {
        if self.link.speed != speed {
            self.link.speed = speed;
            self.interrupts.raise(Cause::LinkChange);
            if speed.is_none() {
                self.regs.count(Reg::MLFC);
            }
        }
    }

    /// LINKS.
    pub(crate) fn link_status(&self) -> u32 {
        let phantom =
            self.faults.crosstalk && self.spec.kind == Kind::Sfp && self.cage.module.is_none();
        let code = match self.link.speed.or(phantom.then_some(Speed::G10)) {
            None => return 0,
            Some(Speed::M100) => 1,
            Some(Speed::G1) => 2,
            Some(Speed::G10) => 3,
        };
        flag(self.spec.kind == Kind::Backplane, 31) | 1 << 30 | code << 28
    }

    pub(crate) fn read_link_status(&mut self) -> u32 {
        let present = self.link_status();
        let shown = mem::replace(&mut self.link.latched, present);
        self.link.was_seen_down = shown == present && self.link.speed.is_none();
        shown
    }

    /// A write to ESDP.
    pub(crate) fn write_pins(&mut self, value: u32) {
        if selects_high_rate(value) != selects_high_rate(self.regs[Reg::ESDP]) {
            self.operations.rate_select = Posted::InFlight;
        }
        self.regs[Reg::ESDP] = value;
        self.update_link();
    }

    fn respect_veto(&mut self, action: &str) {
        if self.faults.managed {
            self.violations.report(
                Rule::LinkVeto,
                format!("{action} although MMNGC forbids it"),
            );
        }
    }

    pub(crate) fn write_autoc(&mut self, value: u32) {
        self.respect_veto("AUTOC was written");
        if self.spec.lesm {
            self.require(Resource::Mac, "AUTOC was written");
        }
        // Drivers sleep for 40 ms, by a clock that may be a virtual machine's.
        if (self.operations.rate_select).is_younger_than(millis(30), &self.spec.clock) {
            let detail = "AUTOC was written while the module changes its rate";
            self.violations.report(Rule::Busy, detail);
        }
        self.regs[Reg::AUTOC] = value & !(1 << RESTART);
        if is_set(value, RESTART) && self.spec.kind.is_82599() {
            self.restart_in(field(value, 15, 13));
        }
        self.update_link();
    }

    /// A new mode takes effect at a restart that follows one with its top bit inverted.
    fn restart_in(&mut self, mode: u32) {
        let previous = mem::replace(&mut self.link.last_restart, mode);
        let follows_inverse = mode == previous ^ 0b100;
        if follows_inverse {
            self.link.mode = mode;
        } else if mode == previous && mode != self.link.mode {
            let detail = "a new link mode was restarted without inverting AUTOC's bit 15 first";
            self.violations.report(Rule::PipelineReset, detail);
        }
        if follows_inverse && self.link.is_resetting_pipeline {
            let action = "a pipeline reset was ended before negotiation had restarted";
            self.forbid_during(self.operations.negotiation, action);
            self.link.is_resetting_pipeline = false;
        } else {
            self.operations.negotiation = self.busy_for(millis(40));
            self.link.is_resetting_pipeline = true;
        }
        self.regs[Reg::ANLP1] = 1 << 16;
        self.restart_link();
    }

    pub(crate) fn write_analogue(&mut self, value: u32) {
        self.require(Resource::Mac, "CORECTL was written");
        self.link.analogue.rotate_left(1);
        self.link.analogue[2] = low_word(value);
    }

    pub(crate) fn write_i2c(&mut self, value: u32) {
        self.require(Resource::Phy, "I2CCTL was written");
        let old = self.regs[Reg::I2CCTL];
        if is_set(old ^ value, CLOCK_OUT) {
            self.forbid_during(
                self.cage.stretch,
                "the I2C clock moved while the module stretched it",
            );
            if (self.operations.i2c_edge)
                .is_younger_than(Duration::from_micros(4), &self.spec.clock)
            {
                self.violations
                    .report(Rule::Busy, "the I2C clock moved twice within 4 µs");
            }
            self.operations.i2c_edge = Posted::InFlight;
        }
        self.cage.drive(old, value, &self.spec.clock);
        self.regs[Reg::I2CCTL] = value;
    }

    /// A write to MSCA, which starts an MDIO cycle.
    pub(crate) fn write_mdio(&mut self, value: u32) {
        const BUSY: u32 = 30;
        self.regs[Reg::MSCA] = value & !(1 << BUSY);
        if !is_set(value, BUSY) {
            return;
        }
        self.require(Resource::Phy, "an MDIO cycle was started");
        self.forbid_during(
            self.operations.mdio,
            "an MDIO cycle was started during another",
        );
        self.operations.mdio = self.busy_for(millis(1));
        let clause_45 = field(value, 29, 28) == 0;
        let answers = clause_45 && self.phy.answers_at(field(value, 25, 21));
        let device = field(value, 20, 16);
        let outgoing = low_word(self.regs[Reg::MSRWD]);
        match field(value, 27, 26) {
            0 if answers => self.phy.select(device, low_word(value)),
            1 if answers => {
                if self.phy.write(device, outgoing) {
                    self.respect_veto("negotiation was restarted");
                    self.restart_link();
                }
                self.update_link();
            }
            0 | 1 => {}
            _ => {
                let incoming = if answers {
                    self.phy.read(device)
                } else {
                    0xFFFF
                };
                self.regs[Reg::MSRWD] = u32::from(incoming) << 16 | u32::from(outgoing);
            }
        }
    }

    pub(crate) fn set_module(&mut self, module: Option<Module>) {
        if self.spec.kind != Kind::Sfp {
            return;
        }
        self.cage.insert(None);
        self.update_link();
        self.cage.insert(module);
        self.update_link();
        if self.regs.bit(Reg::GPIE, 2) {
            self.interrupts.raise(Cause::Module);
        }
    }

    pub(crate) fn go_dark(&mut self) {
        self.regs[Reg::ESDP] |= 1 << LASER_OFF;
        if !self.spec.kind.is_82599() {
            self.phy.power_down();
        }
        self.update_link();
    }

    pub(crate) fn overheat(&mut self) {
        self.phy.overheat();
        self.update_link();
        if !self.spec.kind.is_82599() {
            self.interrupts.raise(Cause::Temperature);
        } else if self.regs.bit(Reg::GPIE, 0) {
            self.interrupts.raise(Cause::PhyAlarm);
        }
    }
}
