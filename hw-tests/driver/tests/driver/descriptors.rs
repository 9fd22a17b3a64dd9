//! Descriptors, with the test in the card's place: it reads those sent, and forges those received.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use usnet_ixgbe::{Packet, Queue};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{Fault, Kind};
use usnet_vfio::{Access, DmaSpace, Iommu, Memory};

use crate::bench::{Bench, slot};
use crate::frames::{self, flows};
use crate::packets::checksummed;
use crate::probe::Probe;
use crate::virtual_function::function;

const DONE: u64 = 1;
const LAST: u64 = DONE | 1 << 1;
const BAD: u64 = 1 << 29;

/// Keeps the file behind each mapping, and shows the card none.
#[derive(Clone, Default)]
struct Spy(Arc<Mutex<Vec<(u64, File)>>>);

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

/// A driver with an MTU of 9000, and the ring whose registers start at `base`.
fn start_with_ring(slot: Arc<Slot>, base: u32) -> (Bench, File) {
    let spy = Spy::default();
    let probe = Probe::in_space(DmaSpace::new(spy.clone(), vec![0..=u64::MAX]), slot);
    let bench = probe.start_with(|config| config.mtu = 9000);
    let [low, high] = [base, base + 4].map(|offset| u64::from(probe.values(offset)[0]));
    let mut mappings = spy.0.lock().unwrap();
    let ring = mappings
        .drain(..)
        .find(|(iova, _)| *iova == high << 32 | low);
    (bench, ring.unwrap().1)
}

fn descriptor(ring: &File, slot: u64) -> [u64; 2] {
    let mut words = [[0; 8]; 2];
    ring.read_exact_at(words.as_flattened_mut(), slot * 16)
        .unwrap();
    words.map(u64::from_le_bytes)
}

struct Forger {
    bench: Bench,
    ring: File,
    next: u64,
}

impl Forger {
    fn new() -> Self {
        let (bench, ring) = start_with_ring(slot(Kind::Backplane, |_| {}), 0x1000);
        Self {
            bench,
            ring,
            next: 0,
        }
    }

    fn write_back(&mut self, rss: u64, flags: u64, len: u64) {
        let words = [rss, flags | len << 32].map(u64::to_le_bytes);
        self.ring
            .write_all_at(words.as_flattened(), self.next % 64 * 16)
            .unwrap();
        self.next += 1;
    }

    fn receive(&mut self) -> Vec<Packet> {
        let (Queue { rx, pool, .. }, mut batch) = (&mut self.bench.queues[0], Vec::new());
        rx.receive(pool, &mut batch, 32);
        batch
    }
}

#[test]
fn a_frame_is_delivered_only_if_all_its_descriptors_make_sense() {
    const FULL: (u64, u64) = (DONE, 3072);
    // The descriptors, and the frame's length or the counter of its drop.
    let cases: [(&[_], Result<usize, &str>); 13] = [
        (&[(LAST, 14)], Ok(14)),
        (&[(LAST, 3072)], Ok(3072)),
        (&[(LAST | 0xFFFF << 48, 60)], Ok(60)),
        (&[FULL, (LAST, 1)], Ok(3073)),
        (&[FULL, FULL, (LAST, 2870)], Ok(9014)),
        (&[FULL, FULL, (LAST, 2871)], Err("rx_too_long")),
        (&[FULL, FULL, FULL, FULL, (LAST, 60)], Err("rx_too_long")),
        (&[(LAST, 13)], Err("rx_errors")),
        (&[(LAST, 3073)], Err("rx_errors")),
        (&[(LAST | BAD, 60)], Err("rx_errors")),
        (&[FULL, (LAST | BAD, 60)], Err("rx_errors")),
        (&[FULL, (LAST, 0)], Err("rx_errors")),
        (&[(DONE, 3071), (LAST, 60)], Err("rx_errors")),
    ];
    let mut forger = Forger::new();
    forger.bench.card.upkeep().unwrap();
    for has_pages_at_hand in [true, false] {
        for (descriptors, expected) in cases {
            let pool = &mut forger.bench.queues[0].pool;
            if !has_pages_at_hand {
                drop(pool.split_off(usize::MAX));
            }
            let before = forger.bench.card.stats();
            for &(flags, len) in descriptors {
                forger.write_back(0, flags, len);
            }
            let frames = forger.receive();
            forger.bench.card.upkeep().unwrap();
            let totals = forger.bench.card.stats().named().zip(before.named());
            let drops = totals.filter(|(after, before)| after.1 == before.1 + 1);
            let outcomes = frames.iter().map(|frame| Ok(frame.frame_len()));
            let outcomes = outcomes.chain(drops.map(|((name, _), _)| Err(name)));
            assert_eq!(Vec::from_iter(outcomes), [expected], "{descriptors:x?}");
        }
    }
}

#[test]
fn the_last_descriptor_tells_of_the_checksum_and_the_hash() {
    const CHECKED: u64 = 1 << 5;
    let mut forger = Forger::new();
    for (flags, rss_type, is_verified) in [
        (CHECKED, 1, true),
        (0, 0, false),
        (CHECKED | 1 << 30, 8, false),
        (CHECKED | 1 << 31, 0, false),
    ] {
        let rss = 0x1234_5678_FFFF_FFF0 | rss_type;
        forger.write_back(rss, LAST | flags, 60);
        forger.write_back(0, DONE, 3072);
        forger.write_back(rss, LAST | flags, 60);
        let findings = (forger.receive().into_iter())
            .map(|frame| (frame.is_checksum_verified(), frame.rss_hash()));
        let hash = (rss_type != 0).then_some(0x1234_5678);
        assert_eq!(Vec::from_iter(findings), [(is_verified, hash); 2]);
    }
}

#[test]
fn a_card_that_claims_the_whole_ring_is_not_followed_round_it() {
    let mut forger = Forger::new();
    (0..64).for_each(|_| forger.write_back(0, LAST, 60));
    assert_eq!(forger.bench.received(0).len(), 63);
}

#[test]
fn no_descriptor_makes_the_driver_panic_or_lose_a_page() {
    let mut forger = Forger::new();
    let (free, mut random) = (forger.bench.free_pages(), fastrand::Rng::with_seed(2));
    let mut delivered = 0;
    for _ in 0..20_000 {
        let len = [0, 13, 60, 3072, 3072, 3072, 3073, random.u64(..1 << 16)][random.usize(..8)];
        forger.write_back(0, DONE | u64::from(random.u32(..)), len);
        for packet in forger.receive() {
            assert!((14..=9018).contains(&packet.frame_len()));
            assert!(packet.pages().all(|page| (1..=3072).contains(&page.len())));
            forger.bench.queues[0].pool.put(packet);
            delivered += 1;
        }
        assert!(forger.bench.queues[0].pool.available() >= free - 2);
    }
    forger.bench.card.upkeep().unwrap();
    let stats = forger.bench.card.stats();
    assert!(delivered > 1000 && stats.rx_errors > 1000 && stats.rx_too_long > 0);
}

#[test]
fn a_report_is_requested_every_32_descriptors_and_after_a_batch() {
    const REPORT: u64 = 1 << 27;
    let (mut bench, ring) = start_with_ring(slot(Kind::Backplane, |_| {}), 0x6000);
    bench.model.inject(Fault::TransmitHang);
    let Queue { tx, pool, .. } = &mut bench.queues[0];
    let mut batch = (0..40).map(|_| checksummed(pool)).collect();
    tx.send(pool, &mut batch);
    let reports = (0..64).filter(|&slot| descriptor(&ring, slot)[1] & REPORT != 0);
    assert_eq!(Vec::from_iter(reports), [31, 40]);
}

#[test]
fn a_virtual_functions_plain_frames_name_the_second_context() {
    let (mut bench, ring) = start_with_ring(function(Kind::X540, |_| {}), 0x2000);
    bench.model.inject(Fault::TransmitHang);
    let Queue { tx, pool, .. } = &mut bench.queues[0];
    let short = frames::tcp([2; 6], flows()[0], &[]);
    let mut batch = [(); 2].map(|()| pool.copy_of(&short).unwrap());
    frames::offload(&mut batch[1], None);
    tx.send(pool, &mut batch.into());
    // Each context, and then its frame, padded to 60 bytes.
    assert_eq!(descriptor(&ring, 0), [0x1C00, 0x0010_2020_1800]);
    assert_eq!(descriptor(&ring, 1)[1], 0x000F_0090_2330_003C);
    assert_eq!(descriptor(&ring, 2), [0x1C14, 0x2020_0C00]);
    assert_eq!(descriptor(&ring, 3)[1], 0x000F_0280_2B30_003C);
}
