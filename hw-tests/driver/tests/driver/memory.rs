//! The IOMMU's limits, and memory on loan.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use usnet_ixgbe::{Card, Config, Device, Error, ForeignMemory, Queue};
use usnet_ixgbe_slot::model::{Fault, Kind};

use crate::bench::{Bench, slot, small};
use crate::frames::{pattern, raw, shared_file};

pub(crate) fn borrow(bench: &Bench, len: usize) -> Result<ForeignMemory, Error> {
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

#[test]
fn a_card_pins_exactly_what_its_settings_say() {
    let mut config = small();
    (config.queues, config.rx_ring, config.tx_ring) = (3, 512, 1024);
    let needed = config.locked_bytes() as u64;
    for (limit, is_enough) in [(needed, true), (needed - 1, false)] {
        let slot = slot(Kind::Backplane, |spec| spec.locked_limit = limit);
        assert_eq!(Card::start(slot, &config).is_ok(), is_enough);
    }
    let mut bench = Bench::with(&slot(Kind::Backplane, |_| {}), &config);
    assert_eq!(bench.free_pages(), config.tx_ring + config.spare_pages);
}
