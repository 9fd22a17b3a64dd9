//! The IOMMU's limits, memory on loan, and descriptors that lie.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use usnet_ixgbe::{Card, Config, Device, Error, ForeignMemory, Queue};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{Fault, Kind};
use usnet_vfio::{Access, DmaSpace, Iommu, Memory, PciId};

use crate::bench::{Bench, slot, small};
use crate::frames::{pattern, raw, shared_file};

fn borrow(bench: &Bench, len: usize) -> Result<ForeignMemory, Error> {
    let file = shared_file(&pattern(0, 4096)).unwrap();
    file.set_len(len as u64).unwrap();
    ForeignMemory::map(bench.slot.dma_space(), file.as_fd(), len)
}

#[test]
fn ten_thousand_clients_fit_a_39_bit_iommu_with_64_mappings() {
    let slot = slot(Kind::Sfp, |spec| {
        (spec.iova_bits, spec.mapping_limit) = (39, 64)
    });
    let mut config = small();
    config.spare_pages = (512 << 20) / 4096;
    let mut bench = Bench::with(&slot, &config);
    let baseline = bench.model.mappings();

    // Together they are larger than the address space, and the card refuses any outside it.
    let mut clients = VecDeque::new();
    for _ in 0..10_000 {
        clients.truncate(49);
        clients.push_front(borrow(&bench, 64 << 20).unwrap());
    }
    let refusal = loop {
        match borrow(&bench, 4096) {
            Ok(client) => clients.push_front(client),
            Err(error) => break error.to_string(),
        }
    };
    assert!(refusal.contains("dma_entry_limit"), "{refusal}");
    drop(clients);
    assert_eq!(bench.model.mappings(), baseline);
    bench.assert_passes_traffic();
}

#[test]
fn a_low_locked_memory_limit_is_explained() {
    let slot = slot(Kind::Sfp, |spec| spec.locked_limit = 65_536);
    let error = Card::start(slot.clone(), &Config::default())
        .err()
        .unwrap()
        .to_string();
    for part in ["8388608 bytes", "limit is 65536", "ulimit -l"] {
        assert!(error.contains(part), "{error}");
    }
    assert!(!slot.card().is_bus_master());
    assert_eq!(slot.card().mappings(), 0);
}

#[test]
fn at_the_locked_memory_limit_only_the_newcomer_is_refused() {
    let limit = small().locked_bytes() as u64 + 4096;
    let mut bench = Bench::on(&slot(Kind::Sfp, |spec| spec.locked_limit = limit));
    let _first = borrow(&bench, 4096).unwrap();
    assert!(borrow(&bench, 4096).is_err());
    bench.assert_passes_traffic();
}

#[test]
fn foreign_memory_stays_mapped_until_the_card_lets_go() {
    let mut bench = Bench::new(Kind::Sfp);
    let baseline = bench.model.mappings();
    let memory = borrow(&bench, 4096).unwrap();
    bench.model.inject(Fault::TransmitHang);

    let Queue { tx, pool, .. } = &mut bench.queues[0];
    let mut batch = Vec::new();
    for (tag, pieces) in [(1, 2), (2, 38), (3, 37)] {
        let mut packet = pool.copy_of(&raw([2; 6], 0, 60)).unwrap();
        assert!(!packet.attach(&memory, [0..10, 4000..4097], tag));
        assert!(packet.attach(&memory, (0..pieces).map(|at| at..at + 10), tag));
        batch.push(packet);
    }
    drop(memory);
    assert_eq!(tx.send(pool, &mut batch), 2);
    assert!(
        pool.released_tags().eq([2]),
        "it takes too many descriptors"
    );

    bench.run_for(2);
    bench.free_pages();
    assert_eq!(bench.model.mappings(), baseline + 1);
    bench.run_for(4);
    bench.free_pages();
    assert!(bench.queues[0].pool.released_tags().eq([1, 3]));
    assert_eq!(bench.model.mappings(), baseline);
}

/// The files behind a card's mappings, so that a test can write what the card never would.
#[derive(Clone, Default)]
struct Spy(Arc<Mutex<Vec<(u64, std::fs::File)>>>);

impl Iommu for Spy {
    fn map(&self, iova: u64, memory: &Memory, _: Access) -> io::Result<()> {
        let file = memory.as_fd().try_clone_to_owned()?.into();
        self.0.lock().unwrap().push((iova, file));
        Ok(())
    }

    fn unmap(&self, _: u64, _: u64) -> io::Result<()> {
        Ok(())
    }
}

/// A card whose registers work, and whose DMA is the test's to do.
struct Liar(Arc<Slot>, DmaSpace);

impl Device for Liar {
    fn id(&self) -> PciId {
        self.0.id()
    }
    fn read(&self, offset: u32) -> u32 {
        self.0.read(offset)
    }
    fn write(&self, offset: u32, value: u32) {
        self.0.write(offset, value);
    }
    fn read_config(&self, offset: u16) -> Result<u16, Error> {
        self.0.read_config(offset)
    }
    fn set_bus_master(&self, on: bool) -> Result<(), Error> {
        self.0.set_bus_master(on)
    }
    fn set_interrupts(&self, eventfds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        self.0.set_interrupts(eventfds)
    }
    fn reset(&self) -> Result<(), Error> {
        self.0.reset()
    }
    fn dma_space(&self) -> &DmaSpace {
        &self.1
    }
    fn now(&self) -> Instant {
        self.0.now()
    }
    fn sleep(&self, duration: Duration) {
        self.0.sleep(duration);
    }
}

#[test]
fn no_descriptor_makes_the_driver_panic_or_lose_a_page() {
    use std::os::unix::fs::FileExt;

    let (slot, spy) = (slot(Kind::Backplane, |_| {}), Spy::default());
    let liar = Liar(slot.clone(), DmaSpace::new(spy.clone(), vec![0..=u64::MAX]));
    let mut config = small();
    config.mtu = 9000;
    let (mut card, mut queues) = Card::start(Arc::new(liar), &config).unwrap();
    let ring_address =
        u64::from(slot.card().peek(0x1004)) << 32 | u64::from(slot.card().peek(0x1000));
    let mappings = spy.0.lock().unwrap();
    let (_, ring) = mappings
        .iter()
        .find(|(iova, _)| *iova == ring_address)
        .unwrap();

    let Queue { rx, pool, .. } = &mut queues[0];
    let (free, mut random) = (pool.available(), fastrand::Rng::with_seed(2));
    let (mut batch, mut delivered) = (Vec::new(), 0);
    for position in 0..20_000 {
        let len = [0, 13, 60, 3072, 3072, 3072, 3073, random.u64(..1 << 16)][random.usize(..8)];
        let status = 1 | u64::from(random.u32(..)) | len << 32;
        ring.write_all_at(&status.to_le_bytes(), position % 64 * 16 + 8)
            .unwrap();
        delivered += rx.receive(pool, &mut batch, 32);
        for packet in batch.drain(..) {
            assert!((14..=9018).contains(&packet.frame_len()));
            assert!(packet.pages().all(|page| (1..=3072).contains(&page.len())));
            pool.put(packet);
        }
        assert!(pool.available() >= free - 2);
    }
    card.upkeep().unwrap();
    assert!(delivered > 1000 && card.stats().rx_errors > 1000 && card.stats().rx_too_long > 0);
}
