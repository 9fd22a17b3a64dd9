//! What the holder of a channel's descriptors can do with them, and what safe code cannot.

use rustix::fs::{FallocateFlags, SealFlags};
use rustix::io::{Errno, pwrite};

use super::*;

fn duplicate(handover: &Handover) -> Handover {
    Handover {
        pages: handover.pages,
        descriptors: (handover.descriptors.each_ref()).map(|held| held.try_clone().unwrap()),
    }
}

fn set_produced(memory: impl AsFd, name: RingName, count: u64) -> rustix::io::Result<usize> {
    let word = Layout::new(MIN_PAGES as usize, 1).ring(0, name).produced;
    pwrite(memory, &count.to_ne_bytes(), 8 * word as u64)
}

fn punch(memory: impl AsFd) -> rustix::io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    rustix::fs::fallocate(memory, flags, 0, 1 << 20)
}

#[test]
fn an_open_channel_can_be_neither_written_nor_opened_through_another_descriptor() {
    let (_switch, handover) = pair(MIN_PAGES).unwrap();
    let copy = duplicate(&handover);
    let _service = ServiceEnd::open(handover).unwrap();
    assert_eq!(pwrite(copy.memory().0, b"x", 1 << 19), Err(Errno::PERM));
    assert_eq!(punch(copy.memory().0), Err(Errno::PERM));
    assert!(ServiceEnd::open(copy).is_err());
}

#[test]
fn a_channel_with_forged_counts_does_not_open() {
    for name in RingName::ALL {
        let (_switch, handover) = pair(MIN_PAGES).unwrap();
        set_produced(handover.memory().0, name, 2).unwrap();
        assert!(ServiceEnd::open(handover).is_err());
    }
}

#[test]
fn counts_that_the_switch_has_acted_on_cannot_be_wiped() {
    let (mut switch, handover) = pair(MIN_PAGES).unwrap();
    let memory = handover.memory().0;
    set_produced(memory, RingName::Fill, 200).unwrap();
    switch.outlet.deliver(&[0; 60], Offload::NONE).unwrap();
    assert_eq!(set_produced(memory, RingName::Fill, 0), Err(Errno::PERM));
}

#[test]
fn a_file_that_cannot_be_sealed_is_neither_opened_nor_served() {
    let (mut switch, handover) = pair(MIN_PAGES).unwrap();
    let copy = duplicate(&handover);
    rustix::fs::fcntl_add_seals(copy.memory().0, SealFlags::SEAL).unwrap();
    assert!(ServiceEnd::open(handover).is_err());
    set_produced(copy.memory().0, RingName::Transmit, 1).unwrap();
    assert_eq!(switch.inlet.peek().err(), Some(Broken::Unsealable));
}

#[test]
fn the_switch_seals_for_a_service_that_does_not() {
    let shape = Shape::new(MIN_PAGES, 1, 0).unwrap();
    let (mut channel, descriptors) = Channel::new(shape).unwrap();
    let raw = Region::map(descriptors[0].as_fd(), shape.layout().unwrap()).unwrap();
    write_ring(&raw, RingName::Fill, &[0]);
    assert!(channel.awaits_start() && !channel.is_sealed());
    let mut ends = channel.start().unwrap();
    assert_eq!(punch(&descriptors[0]), Err(Errno::PERM));
    ends[0].outlet.deliver(&[0; 60], Offload::NONE).unwrap();
}

#[test]
fn a_loan_frees_no_page_of_another_channel() {
    let ((mut near, mut lender), (mut far, mut other)) = (channel(), channel());
    send(&mut lender, &[0; 60], Offload::NONE);
    send(&mut other, &[0; 60], Offload::NONE);
    near.inlet.peek().unwrap().unwrap();
    far.inlet.repay(near.inlet.lend()).unwrap();
    flush(&mut far);
    assert!(!other.is_drained());
}
