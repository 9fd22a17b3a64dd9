//! Safe code cannot have the card change a packet that is being read.

use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use usnet_ixgbe::{Card, Device, Packet, Queue};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{Access, Kind};

use crate::bench::{Bench, small, spec};
use crate::frames::{raw, shared_file};

const RDBAL: u32 = 0x1000;
const RDBAH: u32 = 0x1004;
const RDH: u32 = 0x1010;
const RDT: u32 = 0x1018;

/// Receives a frame and keeps it. Then points a receive ring of its own at every page of the pool,
/// and has the card receive another frame into each. Returns how many frames the card took.
fn aim_the_card_at_a_borrowed_packet(bench: &mut Bench) -> u32 {
    const POOL: u64 = 1 << 32;
    const RING: u64 = 1 << 20;
    let frame = raw(bench.card.mac(), 1, 100);
    bench.model.receive(&frame);
    let (Queue { rx, pool, .. }, mut batch) = (&mut bench.queues[0], Vec::<Packet>::new());
    rx.receive(pool, &mut batch, 1);
    let borrowed: &[u8] = &batch[0];

    let ring = shared_file(&[0; 4096]).unwrap();
    let _ = bench
        .model
        .map(ring.as_fd(), 0, RING, 4096, Access::ReadWrite);
    bench.slot.write(RDBAH, 0);
    bench.slot.write(RDBAL, RING.try_into().unwrap());
    let mut taken = 0;
    for page in 0..256 {
        let descriptor = [(POOL + page * 4096).to_le_bytes(), [0; 8]];
        ring.write_all_at(descriptor.as_flattened(), 0).unwrap();
        bench.slot.write(RDH, 0);
        bench.model.poke(RDT, 1);
        bench.model.receive(&raw(bench.card.mac(), 2, 1500));
        let mut status = [0];
        ring.read_exact_at(&mut status, 8).unwrap();
        taken += u32::from(status[0] & 1);
    }
    assert_eq!(std::hint::black_box(borrowed), frame);
    taken
}

#[test]
fn a_card_that_anybody_can_steer_never_reaches_a_packet() {
    let mut bench = Bench::new(Kind::Sfp);
    assert!(bench.queues[0].pool.is_bounced());
    assert_eq!(aim_the_card_at_a_borrowed_packet(&mut bench), 256);
    bench.model.take_violations();
}

#[test]
fn frames_of_one_page_and_of_three_pass_a_claimed_card_uncopied() {
    let mut bench = Bench::on(&Slot::sealed(spec(Kind::Sfp)).unwrap());
    bench.card.set_mtu(9000).unwrap();
    let frames = [60, 9014, 1514].map(|len| raw(bench.card.mac(), len, len));
    frames.iter().for_each(|frame| bench.model.receive(frame));
    assert_eq!(bench.received(0), frames);
    assert_eq!(bench.offer(&frames), 3);
    assert_eq!(bench.sent(), frames);
}

#[test]
fn a_claimed_card_obeys_only_its_driver() {
    let mut bench = Bench::on(&Slot::sealed(spec(Kind::Sfp)).unwrap());
    assert!(!bench.queues[0].pool.is_bounced());
    assert_eq!(aim_the_card_at_a_borrowed_packet(&mut bench), 0);
    assert_eq!(bench.received(0).len(), 63);

    bench.slot.reset().unwrap();
    let second = Card::start(bench.slot.clone(), &small()).err().unwrap();
    assert!(
        second.to_string().contains("is using the device"),
        "{second}"
    );
    bench.assert_passes_traffic();
}
