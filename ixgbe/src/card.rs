//! The control half: start-up, upkeep, recovery and shutdown.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use usnet_vfio::DmaSpace;

use crate::bus::Bus;
use crate::function::{self, Function};
use crate::queue::{Interrupt, Port, QueueControl};
use crate::trace::note;
use crate::{
    Alarm, Claim, Config, Device, Error, Filters, Link, MacAddress, Model, Queue, Stats, identify,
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
    function: Box<dyn Function>,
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
        let function = function::open(&bus, config)?;

        note!(
            bus,
            Debug,
            "mapping {} KiB for DMA",
            config.locked_bytes() / 1024
        );
        let port = Arc::new(Port::new(&bus, function.mac(), config.mtu));
        let pairs = (0..)
            .take(config.queues)
            .map(|index| Queue::new(&port, index, config));
        let (queues, controls) = pairs.collect::<Result<(Vec<_>, Vec<_>), _>>()?;

        // DMA is enabled only once this exists, so that its `drop` covers every failure.
        let mut card = Self {
            config: config.clone(),
            function,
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

    /// Its permanent address. A virtual function's is the one that its host assigns, or a random one.
    pub fn mac(&self) -> MacAddress {
        self.function.mac()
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
        self.function.alarm()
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
        if self.link != Link::Failed
            && let Err(error) = self.function.set_mtu(&self.bus, mtu)
        {
            // A host that refuses an MTU turns receive off until it is told one that it allows.
            self.function.set_mtu(&self.bus, self.config.mtu)?;
            return Err(error);
        }
        self.config.mtu = mtu;
        self.port.set_mtu(mtu);
        Ok(())
    }

    /// Changes which frames are received, without stopping traffic.
    pub fn set_filters(&mut self, filters: Filters) -> Result<(), Error> {
        filters.check()?;
        if self.link != Link::Failed
            && let Err(error) = self.function.set_filters(&self.bus, &filters)
        {
            self.function.set_filters(&self.bus, &self.config.filters)?;
            return Err(error);
        }
        self.config.filters = filters;
        Ok(())
    }

    /// Whether it is a virtual function whose host denies it [`Multicast::All`](crate::Multicast).
    /// It then gets only [`Filters::needed_groups`], without which IPv6 does not work.
    pub fn must_list_groups(&self) -> bool {
        self.function.must_list_groups()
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
        self.function.configure(bus, &self.config)?;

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
        self.function.route_interrupts(bus, queue_count)?;

        note!(bus, Debug, "enabling DMA and the queues");
        bus.device.set_bus_master(true)?;
        self.function.start(bus, &mut self.queues)
    }

    fn tend(&mut self) -> Result<(), Error> {
        let trouble = match self.function.poll(&self.bus, &mut self.stats)? {
            None => self.find_stall()?,
            reported => reported,
        };
        if let Some(trouble) = trouble {
            note!(self.bus, Warn, "resetting the card: {trouble}");
            self.restart()?;
            self.function.poll(&self.bus, &mut self.stats)?;
        }
        let link = self.function.tend_link(&self.bus)?;
        self.set_link(link);
        Ok(())
    }

    /// A reason to reset the card, if a transmit queue gives one.
    fn find_stall(&mut self) -> Result<Option<&'static str>, Error> {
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
        self.function.clear_stale(&self.bus)?;
        self.restart()?;
        self.tend()
    }

    /// Stops the queues and the card, then hands back the packets that were waiting.
    fn halt(&mut self) -> Result<(), Error> {
        self.set_link(Link::Down);
        self.queues.iter().for_each(QueueControl::pause);
        let outcome = self.function.reset(&self.bus);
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
        self.function.leave(&self.bus)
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
