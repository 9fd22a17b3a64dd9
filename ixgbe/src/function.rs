//! What differs between a port's physical function and a virtual one. Their queues are the same.

use crate::bus::Bus;
use crate::physical::Physical;
use crate::queue::QueueControl;
use crate::virt::Virtual;
use crate::{Alarm, Config, Error, Filters, Link, MacAddress, Stats};

/// The steps of start-up and upkeep, in the order in which a [`Card`](crate::Card) takes them.
pub(crate) trait Function: Send + Sync {
    fn mac(&self) -> MacAddress;

    /// Tells a freshly reset function all but its queues and interrupts.
    fn configure(&mut self, bus: &Bus, config: &Config) -> Result<(), Error>;

    /// Gives queue pair `n` vector `n`, and everything else the next vector.
    fn route_interrupts(&self, bus: &Bus, queues: u32) -> Result<(), Error>;

    fn start(&mut self, bus: &Bus, queues: &mut [QueueControl]) -> Result<(), Error>;

    /// Takes in events and counters. Returns a reason for a reset, if there is one.
    fn poll(&mut self, bus: &Bus, stats: &mut Stats) -> Result<Option<&'static str>, Error>;

    /// Does what the link needs next, and returns its state.
    fn tend_link(&mut self, bus: &Bus) -> Result<Link, Error>;

    fn set_mtu(&mut self, bus: &Bus, mtu: usize) -> Result<(), Error>;

    fn set_filters(&mut self, bus: &Bus, filters: &Filters) -> Result<(), Error>;

    /// From any state to a quiet, freshly reset function.
    fn reset(&mut self, bus: &Bus) -> Result<(), Error>;

    /// Releases what was held when the function failed.
    fn clear_stale(&self, _bus: &Bus) -> Result<(), Error> {
        Ok(())
    }

    /// After the last reset, undoes what that has not, for the next driver.
    fn leave(&self, _bus: &Bus) -> Result<(), Error> {
        Ok(())
    }

    fn alarm(&self) -> Option<Alarm> {
        None
    }

    fn must_list_groups(&self) -> bool {
        false
    }
}

/// Resets the function for the first time, and learns what it is.
pub(crate) fn open(bus: &Bus, config: &Config) -> Result<Box<dyn Function>, Error> {
    Ok(match bus.model.is_virtual() {
        true => Box::new(Virtual::open(bus, config)?),
        false => Box::new(Physical::open(bus, config)?),
    })
}
