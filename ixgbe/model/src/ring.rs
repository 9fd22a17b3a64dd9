//! Descriptor rings, and the order in which a driver must set them up.

use std::ops::Range;

use crate::busy::{Posted, millis};
use crate::device::Device;
use crate::iommu::Iommu;
use crate::register_file::{Address, field, is_set};
use crate::registers::Reg;
use crate::reset::Jam;
use crate::{Rule, Violation};

const ENABLE: u32 = 25;
const FLUSH: u32 = 26;
const DESCRIPTOR_LEN: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Receive,
    Transmit,
}

/// The registers that describe a ring.
struct RingRegisters {
    base: [Reg; 2],
    len: Reg,
    head: Reg,
    tail: Reg,
    control: Reg,
}

impl Direction {
    fn registers(self) -> RingRegisters {
        use Reg::{RDBAH, RDBAL, RDH, RDLEN, RDT, RXDCTL, TDBAH, TDBAL, TDH, TDLEN, TDT, TXDCTL};
        let [low, high, len, head, tail, control] = match self {
            Self::Receive => [RDBAL, RDBAH, RDLEN, RDH, RDT, RXDCTL],
            Self::Transmit => [TDBAL, TDBAH, TDLEN, TDH, TDT, TXDCTL],
        };
        RingRegisters {
            base: [low, high],
            len,
            head,
            tail,
            control,
        }
    }
}

/// A ring as its registers describe it now. The card owns from `head` up to `tail`.
#[derive(Clone, Copy)]
pub(crate) struct Ring {
    base: u64,
    len: u32,
    pub(crate) head: u32,
    tail: u32,
}

impl Ring {
    fn is_valid(&self) -> bool {
        self.head < self.len && self.tail < self.len
    }

    /// How many descriptors the card owns.
    pub(crate) fn owned(&self) -> usize {
        match self.is_valid() {
            true => ((self.tail + self.len - self.head) % self.len) as usize,
            false => 0,
        }
    }

    pub(crate) fn head_address(&self) -> u64 {
        self.base
            .wrapping_add(u64::from(self.head * DESCRIPTOR_LEN))
    }

    /// Reads the four words of the descriptor at the head.
    pub(crate) fn fetch(&self, iommu: &Iommu) -> Result<[u32; 4], Violation> {
        let mut words = [[0; 4]; 4];
        iommu.read(self.head_address(), words.as_flattened_mut())?;
        Ok(words.map(u32::from_le_bytes))
    }

    pub(crate) fn advance(&mut self) {
        self.head = (self.head + 1) % self.len;
    }
}

/// Two words of a descriptor as one.
pub(crate) fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// The numbers of the bits that are set in `bits`, lowest first.
pub(crate) fn set_bits(mut bits: u128) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then_some(bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}

impl Device {
    pub(crate) fn ring(&self, direction: Direction, queue: usize) -> Ring {
        let regs = direction.registers();
        Ring {
            base: self.regs.pair(regs.base, queue),
            len: self.regs[(regs.len, queue)] / DESCRIPTOR_LEN,
            head: self.regs[(regs.head, queue)],
            tail: self.regs[(regs.tail, queue)],
        }
    }

    pub(crate) fn is_enabled(&self, direction: Direction, queue: usize) -> bool {
        self.regs
            .bit((direction.registers().control, queue), ENABLE)
    }

    /// A write to a ring's address, length or head.
    pub(crate) fn write_ring_setting(
        &mut self,
        direction: Direction,
        address: Address,
        value: u32,
    ) {
        if self.is_in_use(direction, address.1) && self.regs[address] != value {
            self.violations.report(
                Rule::QueueOrder,
                format!("{address} changed while its queue is in use"),
            );
        }
        self.regs[address] = value;
    }

    pub(crate) fn write_tail(&mut self, direction: Direction, queue: usize, value: u32) {
        let address = Address(direction.registers().tail, queue);
        let ring = self.ring(direction, queue);
        if !self.is_enabled(direction, queue) && value != 0 {
            // The card ignores this write, so the queue would start empty.
            return self.violations.report(
                Rule::QueueOrder,
                format!("{address} moved before its queue is enabled"),
            );
        }
        if value != 0 && self.is_changing(direction, queue) {
            // The write still lands: Linux's register test counts on that.
            let detail = format!("{address} moved before its queue has started");
            self.violations.report(Rule::QueueOrder, detail);
        }
        if value != 0 && value >= ring.len {
            self.violations.report(
                Rule::QueueOrder,
                format!("{address} points past the end of its ring"),
            );
        }
        if value != ring.head && self.is_enabled(direction, queue) && !self.config.is_bus_master() {
            self.violations.report(
                Rule::BusMaster,
                format!("{address} moved while bus mastering is off"),
            );
        }
        self.regs[address] = value;
        if direction == Direction::Transmit {
            self.tx.waiting |= 1 << queue;
        }
    }

    pub(crate) fn write_queue_control(&mut self, direction: Direction, queue: usize, value: u32) {
        let address = Address(direction.registers().control, queue);
        let enable = is_set(value, ENABLE);
        if enable != self.is_enabled(direction, queue) {
            let change = self.busy_for(millis(if enable { 10 } else { 32 }));
            *self.operations.queue(direction, queue) = change;
        }
        if is_set(value, FLUSH) {
            self.operations.queue_flush = Posted::InFlight;
        }
        if enable && !self.is_enabled(direction, queue) {
            self.queues_have_run = true;
            self.tx.restart(direction, queue);
            if let Some((rule, problem)) = self.obstacle_to_start(direction, queue) {
                self.violations.report(
                    rule,
                    format!("{address} enables its queue although {problem}"),
                );
            }
        }
        self.regs[address] = value & !(1 << FLUSH);
        if direction == Direction::Receive {
            self.rx.enabled = self.rx.enabled & !(1 << queue) | u128::from(enable) << queue;
            self.rx.started |= self.rx.enabled;
        }
    }

    fn obstacle_to_start(
        &self,
        direction: Direction,
        queue: usize,
    ) -> Option<(Rule, &'static str)> {
        let receive = direction == Direction::Receive;
        let buffers = self.regs[(Reg::SRRCTL, queue)];
        if self.is_busy(self.operations.dma_start) {
            Some((Rule::Busy, "the DMA engine has not started"))
        } else if self.faults.jam == Jam::NeedsSecondReset {
            Some((
                Rule::MasterDisable,
                "stuck requests call for a second reset",
            ))
        } else if !self.ring(direction, queue).is_valid() {
            Some((
                Rule::QueueOrder,
                "the ring has no length, or its head or tail lies outside it",
            ))
        } else if !receive {
            let is_off = !self.regs.bit(Reg::DMATXCTL, 0);
            is_off.then_some((Rule::QueueOrder, "DMATXCTL has transmit off"))
        } else if field(buffers, 27, 25) != 1 {
            Some((
                Rule::Unmodelled,
                "SRRCTL does not choose advanced descriptors with one buffer",
            ))
        } else if !(1..=16).contains(&field(buffers, 4, 0)) {
            Some((
                Rule::Configuration,
                "the buffer size in SRRCTL is not 1 to 16 KiB",
            ))
        } else if self.regs.bit((Reg::DCA_RXCTRL, queue), 12) && !self.regs.bit(Reg::CTRL_EXT, 16) {
            Some((
                Rule::Configuration,
                "its writes would bypass the CPU's caches (no-snoop)",
            ))
        } else {
            None
        }
    }

    /// The queues that have been enabled since the last reset.
    pub(crate) fn started_queues(&self) -> impl Iterator<Item = (Direction, usize)> + use<> {
        let receiving = set_bits(self.rx.started).map(|queue| (Direction::Receive, queue));
        let sending = set_bits(self.tx.started).map(|queue| (Direction::Transmit, queue));
        receiving.chain(sending)
    }

    /// Whether the card may touch a queue's ring: it is enabled, or has not stopped yet.
    fn is_in_use(&self, direction: Direction, queue: usize) -> bool {
        self.is_enabled(direction, queue) || self.is_changing(direction, queue)
    }

    pub(crate) fn unmap(&mut self, range: Range<u64>) {
        for (direction, queue) in self.started_queues() {
            let base = self.ring(direction, queue).base;
            if range.contains(&base)
                && self.can_dma()
                && self.is_in_use(direction, queue)
                && self.iommu.access_at(base).is_some()
            {
                let detail =
                    format!("the ring of {direction:?} queue {queue} was unmapped while in use");
                self.violations.report(Rule::UnmapWhileRunning, detail);
            }
        }
        self.iommu.unmap(range);
    }
}
