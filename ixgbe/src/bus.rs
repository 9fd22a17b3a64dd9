//! Register access for the control half: reads notice a vanished card, and waits have deadlines.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::reg::{self, QueueTables, Reg, Table};
use crate::{Device, Error, Family, Model, Trace};

pub(crate) const fn micros(count: u64) -> Duration {
    Duration::from_micros(count)
}

pub(crate) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A device that is known to be a supported card.
pub(crate) struct Bus {
    pub(crate) device: Arc<dyn Device>,
    pub(crate) model: Model,
    pub(crate) trace: Option<Trace>,
}

impl Bus {
    pub(crate) fn is_82599(&self) -> bool {
        self.model.family == Family::I82599
    }

    pub(crate) fn queue_tables(&self) -> &'static QueueTables {
        match self.model.is_virtual() {
            true => &reg::vf::QUEUES,
            false => &reg::QUEUES,
        }
    }

    pub(crate) fn is_second_port(&self) -> Result<bool, Error> {
        self.has(reg::STATUS, reg::STATUS_SECOND_PORT)
    }

    /// A card that is gone reads as all ones, which would pass for "link up" and for "done".
    pub(crate) fn read(&self, register: Reg) -> Result<u32, Error> {
        let value = self.read_once(register);
        if value != u32::MAX {
            return Ok(value);
        }
        for attempt in 0..5 {
            if self.read_once(reg::STATUS) != u32::MAX {
                // After a lapse, the first answer was not the register's.
                let lapsed = attempt > 0;
                return Ok(if lapsed {
                    self.read_once(register)
                } else {
                    value
                });
            }
            self.sleep(millis(3));
        }
        Err(Error::Gone)
    }

    fn read_once(&self, register: Reg) -> u32 {
        let value = self.device.read(register.0);
        self.record("read", register, value);
        value
    }

    fn record(&self, verb: &'static str, register: Reg, value: u32) {
        if let Some(trace) = &self.trace {
            trace.access(verb, register, value);
        }
    }

    pub(crate) fn has(&self, register: Reg, bits: u32) -> Result<bool, Error> {
        Ok(self.read(register)? & bits != 0)
    }

    pub(crate) fn write(&self, register: Reg, value: u32) {
        self.device.write(register.0, value);
        self.record("write", register, value);
    }

    /// Writes `values` to the first registers of a table, and zero to the rest.
    pub(crate) fn write_table(&self, table: Table, values: &[u32]) {
        for (index, register) in table.iter().enumerate() {
            self.write(register, values.get(index).copied().unwrap_or(0));
        }
    }

    pub(crate) fn modify(&self, register: Reg, clear: u32, set: u32) -> Result<(), Error> {
        self.write(register, self.read(register)? & !clear | set);
        Ok(())
    }

    pub(crate) fn set(&self, register: Reg, bits: u32) -> Result<(), Error> {
        self.modify(register, 0, bits)
    }

    pub(crate) fn clear(&self, register: Reg, bits: u32) -> Result<(), Error> {
        self.modify(register, bits, 0)
    }

    /// Pushes earlier writes to the card.
    pub(crate) fn flush(&self) -> Result<(), Error> {
        self.read(reg::STATUS).map(drop)
    }

    /// Gives the card `duration` to act on earlier writes.
    pub(crate) fn settle(&self, duration: Duration) -> Result<(), Error> {
        self.flush()?;
        self.sleep(duration);
        Ok(())
    }

    pub(crate) fn now(&self) -> Instant {
        self.device.now()
    }

    pub(crate) fn sleep(&self, duration: Duration) {
        self.device.sleep(duration);
    }

    /// Whether `condition` came true within `limit`. It gets a last chance after the deadline, so
    /// that a thread that was descheduled does not blame the card.
    pub(crate) fn poll(
        &self,
        limit: Duration,
        mut condition: impl FnMut() -> Result<bool, Error>,
    ) -> Result<bool, Error> {
        let deadline = self.now() + limit;
        let mut pause = micros(5);
        loop {
            let is_late = self.now() >= deadline;
            if condition()? {
                return Ok(true);
            } else if is_late {
                return Ok(false);
            }
            self.sleep(pause);
            pause = (pause * 2).min(limit / 16).max(micros(1));
        }
    }

    /// Like [`Self::poll`], where running out of time is an error.
    pub(crate) fn wait(
        &self,
        what: &'static str,
        limit: Duration,
        condition: impl FnMut() -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let in_time = self.poll(limit, condition)?;
        in_time.then_some(()).ok_or(Error::Timeout(what))
    }
}
