//! A probe between the driver and the software card. It records writes, and can falsify reads to
//! show states that the card does not model.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use usnet_ixgbe::{Card, Config, Device, Error, Trace};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{self, Kind};
use usnet_vfio::{DmaSpace, PciId};

use crate::bench::{Bench, slot, small};

/// Given a register's offset and value, returns what the driver reads.
type Distortion = Box<dyn FnMut(u32, u32) -> u32 + Send>;

#[derive(Clone, Copy)]
pub(crate) struct Write {
    pub(crate) time: Instant,
    pub(crate) offset: u32,
    pub(crate) value: u32,
}

pub(crate) struct Probe {
    pub(crate) trace: Trace,
    slot: Arc<Slot>,
    space: DmaSpace,
    writes: Mutex<Vec<Write>>,
    distortion: Mutex<Distortion>,
}

impl Probe {
    pub(crate) fn on(kind: Kind) -> Arc<Self> {
        Self::new(slot(kind, |_| {}))
    }

    pub(crate) fn new(slot: Arc<Slot>) -> Arc<Self> {
        Self::in_space(slot.dma_space().clone(), slot)
    }

    /// The driver maps its memory in `space`, whether or not the card can reach that.
    pub(crate) fn in_space(space: DmaSpace, slot: Arc<Slot>) -> Arc<Self> {
        Arc::new(Self {
            trace: Trace::default(),
            slot,
            space,
            writes: Mutex::default(),
            distortion: Mutex::new(Box::new(|_, value| value)),
        })
    }

    pub(crate) fn card(&self) -> &model::Card {
        self.slot.card()
    }

    pub(crate) fn start(self: &Arc<Self>) -> Bench {
        self.start_with(|_| {})
    }

    pub(crate) fn start_with(self: &Arc<Self>, adjust: impl FnOnce(&mut Config)) -> Bench {
        Bench::start(self.clone(), &self.slot, &self.config(adjust))
    }

    /// Starts without the card's rules, which a driver that is lied to cannot keep.
    pub(crate) fn try_start(self: &Arc<Self>) -> Result<Card, Error> {
        Card::start(self.clone(), &self.config(|_| {})).map(|(card, _)| card)
    }

    #[track_caller]
    pub(crate) fn refusal(self: &Arc<Self>) -> String {
        self.try_start().err().unwrap().to_string()
    }

    fn config(&self, adjust: impl FnOnce(&mut Config)) -> Config {
        let mut config = small();
        config.trace = Some(self.trace.clone());
        adjust(&mut config);
        config
    }

    /// What the driver has noted since the last call, a line for each note.
    pub(crate) fn notes(&self) -> String {
        let notes = self.trace.take_notes().into_iter();
        notes.map(|(_, note)| note + "\n").collect()
    }

    /// Replaces any earlier distortion.
    pub(crate) fn distort(&self, distortion: impl FnMut(u32, u32) -> u32 + Send + 'static) {
        *self.distortion.lock().unwrap() = Box::new(distortion);
    }

    /// Makes the bits in `mask` of one register read as they are in `state`.
    pub(crate) fn force(&self, register: u32, mask: u32, state: u32) {
        self.distort(move |offset, value| match offset == register {
            true => value & !mask | state & mask,
            false => value,
        });
    }

    pub(crate) fn writes(&self) -> Vec<Write> {
        self.writes.lock().unwrap().clone()
    }

    pub(crate) fn writes_to(&self, register: u32) -> Vec<Write> {
        let mut writes = self.writes();
        writes.retain(|write| write.offset == register);
        writes
    }

    /// The values written to a register, in order.
    pub(crate) fn values(&self, register: u32) -> Vec<u32> {
        let writes = self.writes_to(register).into_iter();
        writes.map(|write| write.value).collect()
    }

    pub(crate) fn forget_writes(&self) {
        self.writes.lock().unwrap().clear();
    }
}

impl Device for Probe {
    fn id(&self) -> PciId {
        self.slot.id()
    }

    fn read(&self, offset: u32) -> u32 {
        self.distortion.lock().unwrap()(offset, self.slot.read(offset))
    }

    fn write(&self, offset: u32, value: u32) {
        let time = self.now();
        self.writes.lock().unwrap().push(Write {
            time,
            offset,
            value,
        });
        self.slot.write(offset, value);
    }

    fn read_config(&self, offset: u16) -> Result<u16, Error> {
        self.slot.read_config(offset)
    }

    fn set_bus_master(&self, on: bool) -> Result<(), Error> {
        self.slot.set_bus_master(on)
    }

    fn set_interrupts(&self, eventfds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        self.slot.set_interrupts(eventfds)
    }

    fn reset(&self) -> Result<(), Error> {
        self.slot.reset()
    }

    fn dma_space(&self) -> &DmaSpace {
        &self.space
    }

    fn now(&self) -> Instant {
        self.slot.now()
    }

    fn sleep(&self, duration: Duration) {
        self.slot.sleep(duration);
    }
}
