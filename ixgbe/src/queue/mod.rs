//! The data path: pages, descriptor rings, and the queues that move packets between them.
//!
//! Each ring sits behind a mutex that its queue only ever tries, once per batch. The control half
//! takes it just to stop or start the ring, so that a reset needs no help from the queue's thread.

#[allow(unsafe_code)]
mod buffer;
mod control;
mod interrupt;
mod offload;
mod packet;
mod pool;
#[allow(unsafe_code)]
mod ring;
mod rx;
mod tx;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

pub(crate) use self::control::QueueControl;
pub(crate) use self::interrupt::Interrupt;
pub use self::offload::{IpVersion, Transport, TxOffload};
pub use self::packet::{ForeignMemory, Packet};
pub use self::pool::Pool;
pub use self::rx::RxQueue;
pub use self::tx::TxQueue;
use crate::bus::Bus;
use crate::reg::QueueTables;
use crate::{Config, Device, Error, MacAddress, Stats};

pub(crate) const ETHERNET_HEADER_LEN: usize = 14;
pub(crate) const VLAN_TAG_LEN: usize = 4;

/// A receive queue, a transmit queue and pages for both. Nothing here blocks or makes a system
/// call, except [`RxQueue::wait`].
#[non_exhaustive]
pub struct Queue {
    /// Frames from the wire.
    pub rx: RxQueue,
    /// Frames to the wire.
    pub tx: TxQueue,
    /// Free pages.
    pub pool: Pool,
}

impl Queue {
    pub(crate) fn new(
        port: &Arc<Port>,
        index: u32,
        config: &Config,
    ) -> Result<(Self, QueueControl), Error> {
        let mut pool = Pool::new(port.device.dma_space(), config.pool_pages())?;
        let rx = RxQueue::new(port, index, config.rx_ring, &mut pool)?;
        let tx = TxQueue::new(port, index, config.tx_ring, &pool)?;
        let control = QueueControl::new(port, index, &rx, &tx);
        Ok((Self { rx, tx, pool }, control))
    }
}

/// What the control half and all queues share.
pub(crate) struct Port {
    device: Arc<dyn Device>,
    tables: &'static QueueTables,
    /// A virtual function's address. What it sends to a group comes back to it.
    echoed_source: Option<MacAddress>,
    is_link_up: AtomicBool,
    mtu: AtomicUsize,
    rx_errors: Counter,
    rx_too_long: Counter,
    rx_echoes: Counter,
    tx_invalid: Counter,
    tx_link_down: Counter,
}

impl Port {
    pub(crate) fn new(bus: &Bus, mac: MacAddress, mtu: usize) -> Self {
        Self {
            device: Arc::clone(&bus.device),
            tables: bus.queue_tables(),
            echoed_source: bus.model.is_virtual().then_some(mac),
            is_link_up: false.into(),
            mtu: mtu.into(),
            rx_errors: Counter::default(),
            rx_too_long: Counter::default(),
            rx_echoes: Counter::default(),
            tx_invalid: Counter::default(),
            tx_link_down: Counter::default(),
        }
    }

    pub(crate) fn set_link_up(&self, is_up: bool) {
        self.is_link_up.store(is_up, Relaxed);
    }

    pub(crate) fn set_mtu(&self, mtu: usize) {
        self.mtu.store(mtu, Relaxed);
    }

    pub(crate) fn collect_drops(&self, stats: &mut Stats) {
        stats.rx_errors += self.rx_errors.take();
        stats.rx_too_long += self.rx_too_long.take();
        stats.rx_echoes += self.rx_echoes.take();
        stats.tx_invalid += self.tx_invalid.take();
        stats.tx_link_down += self.tx_link_down.take();
    }

    /// The longest frame without a VLAN tag.
    fn longest_frame(&self) -> usize {
        ETHERNET_HEADER_LEN + self.mtu.load(Relaxed)
    }
}

/// The limit for a frame that starts with `head`, given the limit for one without a VLAN tag.
fn longest_frame_like(head: &[u8], untagged: usize) -> usize {
    match head.get(12..14) {
        Some([0x81, 0x00] | [0x88, 0xA8]) => untagged + VLAN_TAG_LEN,
        _ => untagged,
    }
}

/// Whether `len` is in `shortest..=longest`, which is not empty. It takes one comparison.
#[inline]
fn is_between(len: usize, shortest: usize, longest: usize) -> bool {
    len.wrapping_sub(shortest) <= longest - shortest
}

/// Counts drops. Packets that get through touch none.
#[derive(Default)]
struct Counter(AtomicU64);

impl Counter {
    fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    fn take(&self) -> u64 {
        self.0.swap(0, Relaxed)
    }
}
