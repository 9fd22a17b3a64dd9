//! A driver on a software card, with the test at the far end of the cable and in charge of time.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use usnet_ixgbe::{Card, Config, Device, MacAddress, Medium, Queue, identify};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{self, Clock, Kind, Spec};

use crate::frames::{bytes_of, raw};

pub(crate) fn spec(kind: Kind) -> Spec {
    let mut spec = Spec::new(kind);
    spec.clock = Clock::manual();
    spec
}

/// Every card that is modelled, each with a clock of its own.
pub(crate) fn every_spec() -> Vec<Spec> {
    let mut specs = Spec::all();
    specs
        .iter_mut()
        .for_each(|spec| spec.clock = Clock::manual());
    specs
}

pub(crate) fn every_slot(adjust: impl Fn(&mut Spec)) -> Vec<Arc<Slot>> {
    let mut specs = every_spec();
    specs.iter_mut().for_each(adjust);
    specs
        .into_iter()
        .map(|spec| Slot::new(spec).unwrap())
        .collect()
}

/// The cards with a 10GBASE-T PHY. The 82599 is the last.
pub(crate) fn copper_slots(adjust: impl Fn(&mut Spec)) -> Vec<Arc<Slot>> {
    let mut slots = every_slot(adjust);
    slots.retain(|slot| identify(slot.id()).unwrap().medium == Medium::Copper);
    assert_eq!(slots.len(), 3);
    slots
}

pub(crate) fn slot(kind: Kind, adjust: impl FnOnce(&mut Spec)) -> Arc<Slot> {
    let mut spec = spec(kind);
    adjust(&mut spec);
    Slot::new(spec).unwrap()
}

/// Short rings, which wrap and fill sooner.
pub(crate) fn small() -> Config {
    let mut config = Config::default();
    (config.rx_ring, config.tx_ring, config.spare_pages) = (64, 64, 128);
    config
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
}

pub(crate) fn is_readable(descriptor: impl AsFd) -> bool {
    let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())).unwrap() == 1
}

/// Checks the card's rules after the driver has shut down.
struct Referee(model::Card);

impl Drop for Referee {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.assert_clean();
        }
    }
}

pub(crate) struct Bench {
    pub(crate) queues: Vec<Queue>,
    pub(crate) card: Card,
    pub(crate) slot: Arc<Slot>,
    pub(crate) model: model::Card,
    _referee: Referee,
}

impl Bench {
    pub(crate) fn new(kind: Kind) -> Self {
        Self::on(&slot(kind, |_| {}))
    }

    pub(crate) fn on(slot: &Arc<Slot>) -> Self {
        Self::with(slot, &small())
    }

    pub(crate) fn with(slot: &Arc<Slot>, config: &Config) -> Self {
        Self::start(slot.clone(), slot, config)
    }

    /// `device` leads to `slot`.
    pub(crate) fn start(device: Arc<dyn Device>, slot: &Arc<Slot>, config: &Config) -> Self {
        let (card, queues) = Card::start(device, config).unwrap();
        Self {
            queues,
            card,
            slot: Arc::clone(slot),
            model: slot.card().clone(),
            _referee: Referee(slot.card().clone()),
        }
    }

    /// Lets time pass, with upkeep as often as the driver asks for it.
    pub(crate) fn run_for(&mut self, seconds: u64) {
        let end = self.slot.now() + Duration::from_secs(seconds);
        while self.slot.now() < end {
            self.slot.sleep(Card::UPKEEP_INTERVAL);
            self.card.upkeep().unwrap();
        }
    }

    /// Sets a bit of the card's interrupt causes, through EICS.
    pub(crate) fn raise_cause(&self, bit: u32) {
        self.model.write(0x808, 1 << bit);
    }

    /// Offers frames to the first queue, and tells how many it put in the ring.
    pub(crate) fn offer(&mut self, frames: &[Vec<u8>]) -> usize {
        let Queue { tx, pool, .. } = &mut self.queues[0];
        let mut batch = frames
            .iter()
            .map(|frame| pool.copy_of(frame).unwrap())
            .collect();
        tx.send(pool, &mut batch)
    }

    /// What has reached the far end of the cable.
    pub(crate) fn sent(&self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        while self.model.transmit(|frame| frames.push(frame.to_vec())) > 0 {}
        frames
    }

    pub(crate) fn received(&mut self, queue: usize) -> Vec<Vec<u8>> {
        let Queue { rx, pool, .. } = &mut self.queues[queue];
        let mut batch = Vec::new();
        rx.receive(pool, &mut batch, usize::MAX);
        batch.iter().map(bytes_of).collect()
    }

    /// The first queue's pages that are in no ring and with nobody else.
    pub(crate) fn free_pages(&mut self) -> usize {
        let Queue { tx, pool, .. } = &mut self.queues[0];
        tx.reclaim(pool);
        pool.available()
    }

    /// A frame from the card's own address, as a virtual function must send.
    pub(crate) fn own_frame(&self, to: MacAddress, len: usize) -> Vec<u8> {
        let mut frame = raw(to, 1, len);
        frame[6..12].copy_from_slice(&self.card.mac());
        frame
    }

    #[track_caller]
    pub(crate) fn assert_passes_traffic(&mut self) {
        assert!(
            self.card.link().is_up(),
            "{}: link is down",
            self.card.model()
        );
        let frame = [self.own_frame(self.card.mac(), 100)];
        self.model.receive(&frame[0]);
        assert_eq!(self.received(0), frame);
        assert_eq!(self.offer(&frame), 1);
        assert_eq!(self.sent(), frame);
    }
}
