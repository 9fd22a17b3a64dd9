//! Operations that take time, and what a driver must not do meanwhile.
//!
//! Their true durations are unknown. Each lasts for a few polls, because DPDK gives up on some after
//! ten, or for as long as Intel's drivers would wait, because they sleep through others.

use std::time::Duration;

use crate::device::Device;
use crate::register_file::Address;
use crate::registers::Reg;
use crate::ring::Direction;
use crate::{Clock, Rule};

pub(crate) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// One operation. By default it is over.
#[derive(Clone, Copy, Default)]
pub(crate) struct Busy {
    polls_left: u32,
    until: Duration,
}

impl Busy {
    /// Over at the third poll, or after `limit`.
    pub(crate) fn at_most(limit: Duration, clock: &Clock) -> Self {
        Self {
            polls_left: 3,
            ..Self::exactly(limit, clock)
        }
    }

    /// Over after `time`, however often it is polled.
    pub(crate) fn exactly(time: Duration, clock: &Clock) -> Self {
        Self {
            polls_left: u32::MAX,
            until: clock.now().saturating_add(time),
        }
    }

    pub(crate) fn is_on(self, clock: &Clock) -> bool {
        self.polls_left > 0 && clock.now() < self.until
    }

    pub(crate) fn poll(&mut self) {
        self.polls_left = self.polls_left.saturating_sub(1);
    }
}

/// A write that needs time to act. The bus may hold it back until the next read.
#[derive(Clone, Copy, Default)]
pub(crate) enum Posted {
    #[default]
    Never,
    InFlight,
    Landed(Duration),
}

impl Posted {
    fn land(&mut self, clock: &Clock) {
        if matches!(self, Self::InFlight) {
            *self = Self::Landed(clock.now());
        }
    }

    pub(crate) fn is_younger_than(self, time: Duration, clock: &Clock) -> bool {
        match self {
            Self::Never => false,
            Self::InFlight => true,
            Self::Landed(at) => clock.now() < at + time,
        }
    }
}

/// All that is under way. A reset ends it.
#[derive(Default)]
pub(crate) struct Operations {
    /// The reset bits of CTRL, which read as set during `reset`.
    pub(crate) reset_bits: u32,
    pub(crate) reset: Busy,
    /// Only STATUS and the semaphores may be accessed.
    pub(crate) pause: Busy,
    /// Only the semaphores may be written.
    pub(crate) settling: Busy,
    pub(crate) nvm_load: Busy,
    pub(crate) dma_start: Busy,
    pub(crate) master_disable: Busy,
    pub(crate) receive_halt: Busy,
    pub(crate) mdio: Busy,
    pub(crate) nvm_read: Busy,
    pub(crate) firmware_command: Busy,
    pub(crate) negotiation: Busy,
    pub(crate) queue_flush: Posted,
    pub(crate) rate_select: Posted,
    pub(crate) i2c_edge: Posted,
    queues: QueueChanges,
}

/// Each queue's last change between enabled and disabled, by direction.
struct QueueChanges([[Busy; 128]; 2]);

impl Default for QueueChanges {
    fn default() -> Self {
        Self([[Busy::default(); 128]; 2])
    }
}

impl Operations {
    pub(crate) fn queue(&mut self, direction: Direction, queue: usize) -> &mut Busy {
        &mut self.queues.0[direction as usize][queue]
    }
}

impl Device {
    pub(crate) fn busy_for(&self, limit: Duration) -> Busy {
        Busy::at_most(limit, &self.spec.clock)
    }

    pub(crate) fn is_busy(&self, operation: Busy) -> bool {
        operation.is_on(&self.spec.clock)
    }

    pub(crate) fn is_changing(&self, direction: Direction, queue: usize) -> bool {
        self.is_busy(self.operations.queues.0[direction as usize][queue])
    }

    pub(crate) fn forbid_during(&mut self, operation: Busy, action: &str) {
        if self.is_busy(operation) {
            self.violations.report(Rule::Busy, action);
        }
    }

    /// A read pushes earlier writes to the card, and brings what it polls closer to its end.
    pub(crate) fn note_read(&mut self, Address(reg, index): Address) {
        let (operations, clock) = (&mut self.operations, &self.spec.clock);
        operations.queue_flush.land(clock);
        operations.rate_select.land(clock);
        operations.i2c_edge.land(clock);
        match reg {
            Reg::CTRL => operations.reset.poll(),
            Reg::STATUS => operations.master_disable.poll(),
            Reg::SECRXSTAT => operations.receive_halt.poll(),
            Reg::MSCA => operations.mdio.poll(),
            Reg::EERD => operations.nvm_read.poll(),
            Reg::HICR => operations.firmware_command.poll(),
            Reg::ANLP1 => operations.negotiation.poll(),
            Reg::I2CCTL => self.cage.stretch.poll(),
            Reg::RXDCTL => operations.queue(Direction::Receive, index).poll(),
            Reg::TXDCTL => operations.queue(Direction::Transmit, index).poll(),
            Reg::MSRWD => {
                self.forbid_during(self.operations.mdio, "MSRWD was read during an MDIO cycle");
            }
            Reg::RAL | Reg::RAH | Reg::AUTOC => {
                let action = "the address or AUTOC was read before the NVM had loaded";
                self.forbid_during(self.operations.nvm_load, action);
            }
            _ => {}
        }
    }
}
