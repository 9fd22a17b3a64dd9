//! The physical function, which has the whole port.

use std::mem;

use crate::bus::Bus;
use crate::function::Function;
use crate::link::Phy;
use crate::queue::QueueControl;
use crate::reset::reset;
use crate::trace::note;
use crate::{
    Alarm, Config, Error, Filters, Link, MacAddress, Stats, filters, firmware, nvm, reg, semaphore,
    setup,
};

pub(crate) struct Physical {
    mac: MacAddress,
    phy: Phy,
    /// The interrupt causes that the PHY has not heard of yet.
    events: u32,
}

impl Physical {
    pub(crate) fn open(bus: &Bus, config: &Config) -> Result<Self, Error> {
        firmware::check(bus)?;
        note!(bus, Debug, "clearing stale semaphores");
        semaphore::clear_stale(bus)?;
        reset(bus)?;
        note!(bus, Debug, "checking the NVM");
        nvm::check(bus)?;
        Ok(Self {
            mac: filters::permanent_address(bus)?,
            phy: Phy::new(bus, config.loopback)?,
            events: 0,
        })
    }
}

impl Function for Physical {
    fn mac(&self) -> MacAddress {
        self.mac
    }

    fn configure(&mut self, bus: &Bus, config: &Config) -> Result<(), Error> {
        note!(bus, Debug, "setting filters, and clearing counters");
        filters::clear_unused(bus)?;
        config.filters.apply(bus, self.mac)?;
        Stats::default().collect(bus)?;

        note!(bus, Debug, "configuring the MAC, transmit, receive and RSS");
        setup::mac(bus, config.mtu)?;
        setup::transmit(bus)?;
        setup::receive(bus, config)
    }

    fn route_interrupts(&self, bus: &Bus, queues: u32) -> Result<(), Error> {
        setup::interrupts(bus, queues)
    }

    fn start(&mut self, bus: &Bus, queues: &mut [QueueControl]) -> Result<(), Error> {
        bus.set(reg::DMATXCTL, reg::DMATXCTL_ENABLE)?;
        queues.iter_mut().try_for_each(|queue| queue.start(bus))?;
        setup::enable_receive(bus)?;
        self.phy.forget();
        Ok(())
    }

    fn poll(&mut self, bus: &Bus, stats: &mut Stats) -> Result<Option<&'static str>, Error> {
        let events = setup::take_events(bus)?;
        self.events |= events;
        stats.collect(bus)?;
        Ok((events & reg::CAUSE_ECC != 0).then_some("it reports an uncorrectable memory error"))
    }

    fn tend_link(&mut self, bus: &Bus) -> Result<Link, Error> {
        self.phy.tend(bus, mem::take(&mut self.events))
    }

    fn set_mtu(&mut self, bus: &Bus, mtu: usize) -> Result<(), Error> {
        setup::frame_size(bus, mtu);
        Ok(())
    }

    fn set_filters(&mut self, bus: &Bus, filters: &Filters) -> Result<(), Error> {
        filters.apply(bus, self.mac)
    }

    fn reset(&mut self, bus: &Bus) -> Result<(), Error> {
        reset(bus)
    }

    fn clear_stale(&self, bus: &Bus) -> Result<(), Error> {
        semaphore::clear_stale(bus)
    }

    fn leave(&self, bus: &Bus) -> Result<(), Error> {
        self.phy.leave(bus)?;
        bus.clear(reg::CTRL_EXT, reg::CTRL_EXT_DRIVER_LOADED)
    }

    fn alarm(&self) -> Option<Alarm> {
        self.phy.alarm()
    }
}
