//! The control half: start-up, upkeep, recovery and shutdown.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use usnet_vfio::DmaSpace;

use crate::bus::Bus;
use crate::link::Phy;
use crate::queue::{Interrupt, Port, QueueControl};
use crate::reset::reset;
use crate::trace::note;
use crate::{
    Alarm, Claim, Config, Device, Error, Filters, Link, MacAddress, Model, Queue, Stats, filters,
    firmware, identify, nvm, reg, semaphore, setup,
};

/// How often a card that has failed is tried again.
const REVIVAL_INTERVAL: Duration = Duration::from_secs(2);

/// A running port. Its methods may block for a second or so, but never hold up its [`Queue`]s.
///
/// Dropping it stops the card. The queues then stay empty, and their memory is unmapped with the
/// last of them.
pub struct Card {
    bus: Bus,
    config: Config,
    mac: MacAddress,
    phy: Phy,
    link: Link,
    stats: Stats,
    port: Arc<Port>,
    queues: Vec<QueueControl>,
    events: Interrupt,
    next_revival: Instant,
    failed_at: Option<Instant>,
    _claim: Option<Claim>,
}

impl Card {
    /// The longest time to leave between calls of [`Self::upkeep`].
    pub const UPKEEP_INTERVAL: Duration = Duration::from_millis(500);

    /// Resets and configures `device`. It does not wait for link.
    pub fn start(device: Arc<dyn Device>, config: &Config) -> Result<(Self, Vec<Queue>), Error> {
        config.check()?;
        let claim = device.claim()?;
        let device = claim.as_ref().map_or(device, Claim::device);
        let model = identify(device.id())?;
        let trace = config.trace.clone();
        let bus = Bus {
            device,
            model,
            trace,
        };
        note!(bus, Debug, "starting {} ({model})", bus.device.id());
        bus.device.set_bus_master(false)?;
        firmware::check(&bus)?;
        note!(bus, Debug, "clearing stale semaphores");
        semaphore::clear_stale(&bus)?;
        reset(&bus)?;
        note!(bus, Debug, "checking the NVM");
        nvm::check(&bus)?;

        note!(
            bus,
            Debug,
            "mapping {} KiB for DMA",
            config.locked_bytes() / 1024
        );
        let port = Arc::new(Port::new(Arc::clone(&bus.device), config.mtu));
        let pairs = (0..)
            .take(config.queues)
            .map(|index| Queue::new(&port, index, config));
        let (queues, controls) = pairs.collect::<Result<(Vec<_>, Vec<_>), _>>()?;

        // DMA is enabled only once this exists, so that its `drop` covers every failure.
        let mut card = Self {
            config: config.clone(),
            mac: filters::permanent_address(&bus)?,
            phy: Phy::new(&bus, config.loopback)?,
            link: Link::Down,
            stats: Stats::default(),
            port,
            queues: controls,
            events: Interrupt::new()?,
            next_revival: bus.now(),
            failed_at: None,
            _claim: claim,
            bus,
        };
        card.bring_up()?;
        card.tend()?;
        Ok((card, queues))
    }

    /// What kind of card it is.
    pub fn model(&self) -> Model {
        self.bus.model
    }

    /// Its permanent address.
    pub fn mac(&self) -> MacAddress {
        self.mac
    }

    /// The memory that it can reach, for more pools and for foreign memory.
    pub fn dma_space(&self) -> &DmaSpace {
        self.bus.device.dma_space()
    }

    /// The link as of the last [`Self::upkeep`].
    pub fn link(&self) -> Link {
        self.link
    }

    /// What keeps the link down, or may, if the card knows. It is logged when it arises.
    pub fn alarm(&self) -> Option<Alarm> {
        self.phy.alarm()
    }

    /// For how long the link has been [`Link::Failed`], if it is.
    pub fn failed_for(&self) -> Option<Duration> {
        self.failed_at.map(|at| self.bus.now() - at)
    }

    /// The totals as of the last [`Self::upkeep`].
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// Changes the longest packet that is sent and received, without stopping traffic.
    pub fn set_mtu(&mut self, mtu: usize) -> Result<(), Error> {
        Config::check_mtu(mtu)?;
        self.config.mtu = mtu;
        self.port.set_mtu(mtu);
        if self.link != Link::Failed {
            setup::frame_size(&self.bus, mtu);
        }
        Ok(())
    }

    /// Changes which frames are received, without stopping traffic.
    pub fn set_filters(&mut self, filters: Filters) -> Result<(), Error> {
        filters.check()?;
        self.config.filters = filters;
        match self.link {
            Link::Failed => Ok(()),
            _ => self.config.filters.apply(&self.bus, self.mac),
        }
    }

    /// Sleeps until [`Self::upkeep`] is due. To wait for other things too, poll the card's
    /// descriptor for [`Self::UPKEEP_INTERVAL`] instead.
    pub fn wait(&self) {
        self.events.wait(Self::UPKEEP_INTERVAL);
    }

    /// Follows the link and the module, collects the counters, and resets the card if it is stuck.
    ///
    /// After an error the link is [`Link::Failed`] and DMA is off. Keep calling: the card is
    /// started again as soon as it answers.
    pub fn upkeep(&mut self) -> Result<(), Error> {
        self.events.clear();
        let outcome = match self.link {
            Link::Failed if self.bus.now() < self.next_revival => Ok(()),
            Link::Failed => self.revive(),
            _ => self.tend(),
        };
        if outcome.is_err() {
            self.fail();
        } else if self.link != Link::Failed {
            self.failed_at = None;
        }
        self.port.collect_drops(&mut self.stats);
        outcome
    }

    /// Takes a card from reset to moving packets.
    fn bring_up(&mut self) -> Result<(), Error> {
        let bus = &self.bus;
        note!(bus, Debug, "setting filters, and clearing counters");
        filters::clear_unused(bus)?;
        self.config.filters.apply(bus, self.mac)?;
        Stats::default().collect(bus)?;

        note!(bus, Debug, "configuring the MAC, transmit, receive and RSS");
        setup::mac(bus, self.config.mtu)?;
        setup::transmit(bus)?;
        setup::receive(bus, &self.config)?;

        note!(
            bus,
            Debug,
            "setting up {} MSI-X vectors",
            self.queues.len() + 1
        );
        let mut vectors: Vec<_> = self.queues.iter().map(QueueControl::as_fd).collect();
        let queue_count = u32::try_from(vectors.len()).unwrap_or(0);
        vectors.push(self.events.as_fd());
        bus.device.set_interrupts(&vectors)?;
        setup::interrupts(bus, queue_count)?;

        note!(bus, Debug, "enabling DMA and the queues");
        bus.device.set_bus_master(true)?;
        bus.set(reg::DMATXCTL, reg::DMATXCTL_ENABLE)?;
        for queue in &mut self.queues {
            queue.start(bus)?;
        }
        setup::enable_receive(bus)?;
        self.phy.forget();
        Ok(())
    }

    fn tend(&mut self) -> Result<(), Error> {
        let events = setup::take_events(&self.bus)?;
        self.stats.collect(&self.bus)?;
        if let Some(trouble) = self.diagnose(events)? {
            note!(self.bus, Warn, "resetting the card: {trouble}");
            self.restart()?;
            setup::take_events(&self.bus)?;
        }
        let link = self.phy.tend(&self.bus, events)?;
        self.set_link(link);
        Ok(())
    }

    /// A reason to reset the card, if there is one.
    fn diagnose(&mut self, events: u32) -> Result<Option<&'static str>, Error> {
        if events & reg::CAUSE_ECC != 0 {
            return Ok(Some("it reports an uncorrectable memory error"));
        }
        for queue in &mut self.queues {
            // Without link nothing is sent, and nothing more is queued: one reset returns it all.
            let (patience, trouble) = match self.link {
                Link::Up(_) => (Duration::from_secs(4), "transmit hangs"),
                _ => (
                    Duration::from_secs(1),
                    "the link went down with packets waiting",
                ),
            };
            if queue.stalled_for(&self.bus)? >= patience {
                return Ok(Some(trouble));
            }
        }
        Ok(None)
    }

    fn restart(&mut self) -> Result<(), Error> {
        self.stats.resets += 1;
        self.halt()?;
        self.bring_up()
    }

    fn revive(&mut self) -> Result<(), Error> {
        self.bus.flush()?;
        note!(self.bus, Warn, "the card answers; starting it again");
        if let Err(error) = self.bus.device.reset() {
            note!(self.bus, Warn, "{error}");
        }
        semaphore::clear_stale(&self.bus)?;
        self.restart()?;
        self.tend()
    }

    /// Stops the queues and the card, then hands back the packets that were waiting.
    fn halt(&mut self) -> Result<(), Error> {
        self.set_link(Link::Down);
        self.queues.iter().for_each(QueueControl::pause);
        let outcome = reset(&self.bus);
        self.cut_off();
        outcome
    }

    fn fail(&mut self) {
        self.set_link(Link::Failed);
        self.failed_at.get_or_insert(self.bus.now());
        self.next_revival = self.bus.now() + REVIVAL_INTERVAL;
        self.queues.iter().for_each(QueueControl::pause);
        self.cut_off();
    }

    /// Ends DMA from the bus's side, which works whatever state the card is in.
    fn cut_off(&self) {
        if let Err(error) = self.bus.device.set_bus_master(false) {
            note!(self.bus, Warn, "{error}");
        }
        self.queues.iter().for_each(QueueControl::abandon_packets);
    }

    fn set_link(&mut self, link: Link) {
        self.stats.link_changes += u64::from(link.is_up() != self.link.is_up());
        self.link = link;
        self.port.set_link_up(link.is_up());
    }

    fn shut_down(&mut self) -> Result<(), Error> {
        // What led up to a failure matters more than the shutdown that follows it.
        self.bus.trace = None;
        note!(self.bus, Debug, "shutting down");
        self.halt()?;
        self.phy.leave(&self.bus)?;
        self.bus.clear(reg::CTRL_EXT, reg::CTRL_EXT_DRIVER_LOADED)
    }
}

/// Readable when the link or the module has changed, and [`Card::upkeep`] should run at once.
impl AsFd for Card {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            note!(
                self.bus,
                Warn,
                "the card did not shut down cleanly: {error}"
            );
        }
    }
}
