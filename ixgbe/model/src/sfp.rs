//! The SFP+ cage: modules, and the I2C slave through which they identify themselves.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::busy::Busy;
use crate::register_file::{flag, is_set};
use crate::{Clock, Speed};

/// What can be plugged into the cage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Module {
    /// A passive copper cable.
    DirectAttach,
    /// An active, limiting copper cable.
    ActiveCable,
    /// Intel's 10GBASE-SR optics.
    Sr,
    /// Another vendor's 10GBASE-SR optics.
    ThirdPartySr,
    /// Optics for both 10GBASE-SR and 1000BASE-SX, chosen by the rate-select pin.
    DualSpeed,
    /// 1000BASE-SX optics.
    Sx,
    /// 1000BASE-BX optics, which tell their speed only by their nominal rate.
    Bx,
    /// 10GBASE-ER optics.
    Er,
    /// 10G optics that claim no standard.
    Nonstandard,
    /// Something that fits the cage, and identifies itself as another form factor.
    NotSfp,
}

impl Module {
    pub(crate) fn carries(self, speed: Speed, high_rate_selected: bool) -> bool {
        match (self, speed) {
            (_, Speed::M100) => false,
            (Self::DirectAttach, _) => true,
            (Self::DualSpeed, _) => high_rate_selected == (speed == Speed::G10),
            (Self::NotSfp, _) => false,
            (Self::Sx | Self::Bx, _) => speed == Speed::G1,
            (
                Self::ActiveCable | Self::Sr | Self::ThirdPartySr | Self::Er | Self::Nonstandard,
                _,
            ) => speed == Speed::G10,
        }
    }

    /// The identification page, laid out as in SFF-8472.
    fn page(self) -> [u8; 256] {
        let mut page = [0; 256];
        page[..2].copy_from_slice(&[0x03, 0x04]);
        match self {
            Self::DirectAttach => page[8] = 0x04,
            Self::ActiveCable => (page[8], page[60]) = (0x08, 0x04),
            Self::Sr | Self::ThirdPartySr => page[3] = 0x10,
            Self::DualSpeed => (page[3], page[6]) = (0x10, 0x01),
            Self::Sx => page[6] = 0x01,
            Self::Bx => page[12] = 0x0D,
            Self::Er => page[3] = 0x80,
            Self::Nonstandard => page[12] = 0x67,
            Self::NotSfp => page[0] = 0x0D,
        }
        let (vendor, oui) = match self {
            Self::ThirdPartySr => (b"OEM             ", [0x02, 0x00, 0x00]),
            _ => (b"Intel Corp      ", [0x00, 0x1B, 0x21]),
        };
        page[20..36].copy_from_slice(vendor);
        page[37..40].copy_from_slice(&oui);
        page[40..56].copy_from_slice(b"SOFTWARE-MODULE ");
        page[63] = page[..63]
            .iter()
            .fold(0, |sum, byte| sum.wrapping_add(*byte));
        page
    }
}

pub(crate) const CLOCK_OUT: u32 = 1;
const DATA_OUT: u32 = 3;
const ADDRESS: u8 = 0xA0;

/// What the byte now on the bus is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Idle,
    Address,
    Offset,
    /// The module sends.
    Data,
}

#[derive(Default)]
pub(crate) struct Cage {
    pub(crate) module: Option<Module>,
    pub(crate) rubbish_reads: u32,
    /// Where the module's page differs from that of its kind.
    pub(crate) odd_bytes: BTreeMap<u8, u8>,
    /// The module holds the clock low before the first bit of each byte that it sends.
    pub(crate) stretch: Busy,
    phase: Phase,
    /// Rising clock edges in this byte: eight for the bits and one for the acknowledgement.
    clocks: u8,
    byte: u8,
    offset: u8,
    pulls_data_low: bool,
}

impl Cage {
    pub(crate) fn new(module: Option<Module>) -> Self {
        Self {
            module,
            ..Self::default()
        }
    }

    pub(crate) fn insert(&mut self, module: Option<Module>) {
        *self = Self {
            module,
            rubbish_reads: self.rubbish_reads,
            ..Self::default()
        };
    }

    /// I2CCTL as read: each input pin shows its line, which either side can pull low.
    pub(crate) fn pins(&self, driven: u32, clock: &Clock) -> u32 {
        let is_ready = !self.stretch.is_on(clock);
        let data = is_set(driven, DATA_OUT) && !(self.pulls_data_low && is_ready);
        driven & !0b101 | flag(is_set(driven, CLOCK_OUT) && is_ready, 0) | flag(data, 2)
    }

    /// The driver has changed I2CCTL from `old` to `new`.
    pub(crate) fn drive(&mut self, old: u32, new: u32, clock: &Clock) {
        let Some(module) = self.module else { return };
        let data = is_set(new, DATA_OUT);
        match (is_set(old, CLOCK_OUT), is_set(new, CLOCK_OUT)) {
            // Data falling while the clock is high is a start, and rising is a stop.
            (true, true) if data != is_set(old, DATA_OUT) => {
                self.phase = if data { Phase::Idle } else { Phase::Address };
                (self.clocks, self.pulls_data_low) = (0, false);
            }
            _ if self.phase == Phase::Idle => {}
            (false, true) => {
                if (self.phase, self.clocks) == (Phase::Data, 0) {
                    self.stretch = Busy::at_most(Duration::from_micros(500), clock);
                }
                self.sample(data);
            }
            (true, false) => self.shift(module),
            _ => {}
        }
    }

    fn sample(&mut self, data: bool) {
        self.clocks += 1;
        match (self.phase, self.clocks) {
            (Phase::Data, 9) if data => self.phase = Phase::Idle,
            (Phase::Address | Phase::Offset, ..=8) => self.byte = self.byte << 1 | u8::from(data),
            _ => {}
        }
    }

    fn shift(&mut self, module: Module) {
        if self.clocks == 9 {
            self.clocks = 0;
            self.next_byte(module);
        }
        if (self.phase, self.clocks) == (Phase::Address, 8) && self.byte & !1 != ADDRESS {
            self.phase = Phase::Idle;
        }
        self.pulls_data_low = match self.phase {
            Phase::Idle => false,
            Phase::Address | Phase::Offset => self.clocks == 8,
            Phase::Data => self.clocks < 8 && self.byte << self.clocks & 0x80 == 0,
        };
    }

    fn next_byte(&mut self, module: Module) {
        match self.phase {
            Phase::Address if self.byte == ADDRESS => self.phase = Phase::Offset,
            // The page is read-only, so nothing after the offset is acknowledged.
            Phase::Offset => (self.offset, self.phase) = (self.byte, Phase::Idle),
            _ => {
                self.phase = Phase::Data;
                self.byte = match (self.rubbish_reads, self.odd_bytes.get(&self.offset)) {
                    (0, Some(&byte)) => byte,
                    (0, None) => module.page()[usize::from(self.offset)],
                    _ => 0x5A,
                };
                self.rubbish_reads = self.rubbish_reads.saturating_sub(1);
                self.offset = self.offset.wrapping_add(1);
            }
        }
    }
}
