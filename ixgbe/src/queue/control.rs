//! The control half's hold on a queue pair.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::buffer::CAPACITY;
use super::ring::{DESCRIPTOR_LEN, Ring};
use super::rx::RxRing;
use super::tx::TxRing;
use super::{Interrupt, Port, RxQueue, TxQueue};
use crate::Error;
use crate::bus::{Bus, millis};
use crate::reg::{self, RingTables};

/// Fetch descriptors 32 ahead, and write one back only where a report is requested.
const TX_THRESHOLDS: u32 = 32;

/// It keeps the rings and their packets alive for as long as the card may use them.
pub(crate) struct QueueControl {
    index: u32,
    port: Arc<Port>,
    rx: Arc<Mutex<RxRing>>,
    tx: Arc<Mutex<TxRing>>,
    interrupt: Arc<Interrupt>,
    /// Where the transmit head has stood, with work behind it, and since when.
    stall: Option<(u32, Instant)>,
}

impl QueueControl {
    pub(super) fn new(port: &Arc<Port>, index: u32, rx: &RxQueue, tx: &TxQueue) -> Self {
        Self {
            index,
            port: Arc::clone(port),
            rx: Arc::clone(&rx.ring),
            tx: Arc::clone(&tx.ring),
            interrupt: Arc::clone(&rx.interrupt),
            stall: None,
        }
    }

    /// Starts both rings on a card that has just been reset.
    pub(crate) fn start(&mut self, bus: &Bus) -> Result<(), Error> {
        self.stall = None;
        self.start_tx(bus)?;
        self.start_rx(bus)?;
        // The reset masked the vector of a thread that may be asleep.
        self.interrupt.raise();
        Ok(())
    }

    /// On return, the queues touch no register until the next [`Self::start`].
    pub(crate) fn pause(&self) {
        lock(&self.rx).is_running = false;
        lock(&self.tx).is_running = false;
    }

    /// Lets the queue's thread have back what was waiting to be sent. DMA must have stopped.
    pub(crate) fn abandon_packets(&self) {
        self.port.tx_link_down.add(lock(&self.tx).abandon());
        self.interrupt.raise();
    }

    /// For how long transmit has had work and made no progress.
    pub(crate) fn stalled_for(&mut self, bus: &Bus) -> Result<Duration, Error> {
        let head = bus.read(self.port.tables.tx.head.at(self.index))?;
        let tail = bus.read(self.port.tables.tx.tail.at(self.index))?;
        let now = bus.now();
        self.stall = match self.stall {
            _ if head == tail => None,
            Some((position, since)) if position == head => Some((head, since)),
            _ => Some((head, now)),
        };
        Ok(self.stall.map_or(Duration::ZERO, |(_, since)| now - since))
    }

    fn start_tx(&self, bus: &Bus) -> Result<(), Error> {
        let mut ring = lock(&self.tx);
        self.place(bus, &self.port.tables.tx, &ring.descriptors);
        bus.clear(
            self.port.tables.dca_txctrl.at(self.index),
            reg::DCA_TXCTRL_RELAXED,
        )?;
        if bus.model.is_virtual() {
            ring.load_plain_context();
        } else {
            // No rate limit.
            bus.write(reg::RTTDQSEL, self.index);
            bus.write(reg::RTTBCNRC, 0);
        }
        self.enable(
            bus,
            &self.port.tables.tx,
            reg::TXDCTL_THRESHOLDS,
            TX_THRESHOLDS,
        )?;
        ring.is_running = true;
        Ok(())
    }

    fn start_rx(&self, bus: &Bus) -> Result<(), Error> {
        let mut ring = lock(&self.rx);
        ring.rewind();
        self.place(bus, &self.port.tables.rx, &ring.descriptors);
        // Without dropping, one full ring would hold up all the others.
        let buffers = reg::SRRCTL_ONE_BUFFER | reg::SRRCTL_DROP_WHEN_EMPTY;
        bus.write(
            self.port.tables.srrctl.at(self.index),
            buffers | halves(CAPACITY as u64 / 1024).0,
        );
        bus.clear(
            self.port.tables.dca_rxctrl.at(self.index),
            reg::DCA_RXCTRL_RELAXED,
        )?;
        // The only tag that a virtual function gets is that of a VLAN that its host has put it in.
        let strip = if bus.model.is_virtual() {
            reg::RXDCTL_STRIP_VLAN
        } else {
            0
        };
        self.enable(bus, &self.port.tables.rx, reg::RXDCTL_STRIP_VLAN, strip)?;
        // The card ignores a tail written before the ring is enabled.
        bus.write(self.port.tables.rx.tail.at(self.index), ring.tail());
        ring.is_running = true;
        Ok(())
    }

    fn place(&self, bus: &Bus, tables: &RingTables, ring: &Ring) {
        let (low, high) = halves(ring.iova());
        bus.write(tables.base_low.at(self.index), low);
        bus.write(tables.base_high.at(self.index), high);
        bus.write(
            tables.len.at(self.index),
            halves((ring.len() * DESCRIPTOR_LEN) as u64).0,
        );
        bus.write(tables.head.at(self.index), 0);
        bus.write(tables.tail.at(self.index), 0);
    }

    fn enable(&self, bus: &Bus, tables: &RingTables, clear: u32, set: u32) -> Result<(), Error> {
        let control = tables.control.at(self.index);
        bus.modify(control, clear | reg::RING_FLUSH, set | reg::RING_ENABLE)?;
        let has_started = || bus.has(control, reg::RING_ENABLE);
        bus.wait("a queue to start", millis(100), has_started)
    }
}

impl AsFd for QueueControl {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.interrupt.as_fd()
    }
}

/// A ring must be stopped even if its queue's thread has panicked.
fn lock<T>(ring: &Mutex<T>) -> MutexGuard<'_, T> {
    ring.lock().unwrap_or_else(PoisonError::into_inner)
}

fn halves(value: u64) -> (u32, u32) {
    ((value & 0xFFFF_FFFF) as u32, (value >> 32) as u32)
}
