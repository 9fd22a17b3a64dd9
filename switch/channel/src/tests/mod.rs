//! Both ends together, and the switch's end against a service that writes anything.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use rustix::event::{Timespec, epoll};
use usnet_packet::{Checksum, MAX_FRAME_LEN, Offload};

use crate::descriptor::Descriptor;
use crate::layout::{Layout, MAX_CHAIN, RingName};
use crate::region::Region;
use crate::*;

mod ring_sets;
mod seals;

fn channel() -> (SwitchEnd, ServiceEnd) {
    let (switch, handover) = pair(MIN_PAGES).unwrap();
    (switch, ServiceEnd::open(handover).unwrap())
}

/// The switch's end, and a service's raw view of the same memory.
fn raw_channel() -> (SwitchEnd, Region) {
    let (switch, handover) = pair(MIN_PAGES).unwrap();
    let layout = Layout::new(MIN_PAGES as usize, 1);
    (
        switch,
        Region::map(handover.descriptors[0].as_fd(), layout).unwrap(),
    )
}

fn write_ring(region: &Region, name: RingName, entries: &[u64]) {
    let ring = region.layout().ring(0, name);
    for (slot, &entry) in region.words()[ring.slots..].iter().zip(entries) {
        slot.store(entry, Relaxed);
    }
    region.words()[ring.produced].store(entries.len() as u64, Relaxed);
}

fn entry(page: usize, offset: usize, len: usize, more: bool) -> u64 {
    let offload = Offload::NONE;
    Descriptor {
        page,
        offset,
        len,
        offload,
        more,
    }
    .encode()
}

fn random_frame(rng: &mut Rng) -> Vec<u8> {
    let longest = [64, 1514, 9000, MAX_FRAME_LEN][rng.usize(..4)];
    let mut frame = vec![0; rng.usize(1..=longest)];
    rng.fill(&mut frame);
    frame
}

fn send(service: &mut ServiceEnd, frame: &[u8], offload: Offload) -> bool {
    let Some(mut buffer) = service.allocate(frame.len()) else {
        return false;
    };
    service.pool().bytes_mut(&mut buffer).copy_from_slice(frame);
    service.send(buffer, offload);
    service.flush();
    true
}

fn flush(switch: &mut SwitchEnd) {
    switch.inlet.flush();
    switch.outlet.flush();
}

fn whole(sent: &Sent<'_>) -> Vec<u8> {
    let mut frame = vec![0; sent.len()];
    sent.copy_to(0, &mut frame);
    frame
}

/// Watches a doorbell as its users do.
struct Watcher(OwnedFd);

impl Watcher {
    fn new(doorbell: impl AsFd) -> Self {
        let poll = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&poll, doorbell, epoll::EventData::new_u64(0), flags).unwrap();
        Self(poll)
    }

    fn rang(&self) -> bool {
        let mut events = [MaybeUninit::uninit()];
        let (events, _) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())).unwrap();
        !events.is_empty()
    }
}

#[test]
fn frames_of_any_length_cross_two_channels_in_order() {
    let mut rng = Rng::with_seed(1);
    let ((mut near, mut sender), (mut far, mut receiver)) = (channel(), channel());
    let offload = Offload {
        checksum: Checksum::Pending,
        segment_size: 1448,
    };
    let mut expected = VecDeque::new();
    let mut held = Vec::new();
    let mut arrived = 0;
    for _ in 0..10_000 {
        let frame = random_frame(&mut rng);
        if send(&mut sender, &frame, offload) {
            expected.push_back(frame);
        }
        while rng.u8(..4) > 0
            && let Some(sent) = near.inlet.peek().unwrap()
            && far.outlet.deliver_sent(&sent, offload).is_ok()
        {
            near.inlet.finish().unwrap();
        }
        flush(&mut near);
        flush(&mut far);
        while rng.u8(..4) > 0
            && let Some((buffer, got)) = receiver.receive()
        {
            assert_eq!(got, offload);
            assert!(receiver.pool().bytes(&buffer) == expected.pop_front().unwrap());
            arrived += 1;
            // Recycling out of order scatters the pages of later frames.
            held.push(buffer);
            if held.len() > 1 {
                receiver.recycle(held.swap_remove(rng.usize(..2)));
            }
        }
        receiver.flush();
    }
    assert!(arrived > 5000, "only {arrived} frames arrived");
}

#[test]
fn a_received_page_goes_back_edited_and_is_used_again() {
    let (mut switch, mut service) = channel();
    for round in (0..=255).cycle().take(4 * MIN_PAGES as usize) {
        switch.outlet.deliver(&[round; 60], Offload::NONE).unwrap();
        flush(&mut switch);
        let (mut buffer, _) = service.receive().unwrap();
        assert!(service.pool().resize(&mut buffer, 61));
        assert!(!service.pool().resize(&mut buffer, PAGE_SIZE + 1));
        service.pool().bytes_mut(&mut buffer)[60] = round;
        service.send(buffer, Offload::NONE);
        service.flush();
        assert_eq!(whole(&switch.inlet.peek().unwrap().unwrap()), [round; 61]);
        switch.inlet.finish().unwrap();
    }
    flush(&mut switch);
    assert!(service.is_drained());
}

#[test]
fn a_service_that_does_not_read_fills_up() {
    let (mut switch, _service) = channel();
    let taken = (0..).take_while(|_| switch.outlet.deliver(&[0; 60], Offload::NONE).is_ok());
    assert_eq!(taken.count(), MIN_PAGES as usize / 2);
    assert_eq!(
        switch.outlet.deliver(&[0; 60], Offload::NONE),
        Err(DeliverError::Full)
    );
}

#[test]
fn lent_pages_return_only_when_repaid() {
    let (mut switch, mut service) = channel();
    send(&mut service, &[7; 9000], Offload::NONE);
    switch.inlet.peek().unwrap().unwrap();
    let loan = switch.inlet.lend();
    flush(&mut switch);
    assert!(!service.is_drained());
    switch.inlet.repay(loan).unwrap();
    flush(&mut switch);
    assert!(service.is_drained());
}

#[test]
fn each_arming_gives_one_signal() {
    let (mut switch, mut service) = channel();
    let (at_switch, at_service) = (Watcher::new(&switch.inlet), Watcher::new(&service));
    for _ in 0..3 {
        assert!(switch.inlet.arm() && service.arm(Wait::Frames));
        for expected in [true, false] {
            send(&mut service, &[0; 60], Offload::NONE);
            assert_eq!(at_switch.rang(), expected);
            assert!(!switch.inlet.arm());
            switch.inlet.peek().unwrap().unwrap();
            switch.inlet.finish().unwrap();
            flush(&mut switch);
            assert!(
                !at_service.rang(),
                "woken for room that it did not wait for"
            );
            switch.outlet.deliver(&[0; 60], Offload::NONE).unwrap();
            flush(&mut switch);
            assert_eq!(at_service.rang(), expected);
            assert!(!service.arm(Wait::Frames));
            let (buffer, _) = service.receive().unwrap();
            service.recycle(buffer);
        }
    }
}

#[test]
fn a_service_can_neither_shrink_the_memory_nor_fill_its_doorbell() {
    let (_switch, handover) = pair(MIN_PAGES).unwrap();
    let [memory, doorbell, _] = handover.descriptors;
    assert!(rustix::fs::ftruncate(memory, 0).is_err());
    assert!(rustix::io::write(doorbell, &(u64::MAX - 1).to_ne_bytes()).is_err());
}

#[test]
fn a_header_rewritten_after_the_check_is_not_the_one_sent() {
    let (mut switch, raw) = raw_channel();
    raw.write(0, &[1; 1000]);
    write_ring(
        &raw,
        RingName::Transmit,
        &[entry(0, 0, 100, true), entry(0, 100, 900, false)],
    );
    let sent = switch.inlet.peek().unwrap().unwrap();
    raw.write(0, &[2; 1000]);
    let expected = [vec![1; HEAD_LEN], vec![2; 1000 - HEAD_LEN]].concat();
    assert_eq!(whole(&sent), expected);

    let (mut other, mut receiver) = channel();
    other.outlet.deliver_sent(&sent, Offload::NONE).unwrap();
    flush(&mut other);
    let (buffer, _) = receiver.receive().unwrap();
    assert_eq!(receiver.pool().bytes(&buffer), expected);
}

#[test]
fn a_service_cannot_vouch_for_a_checksum() {
    let (mut switch, mut service) = channel();
    send(
        &mut service,
        &[0; 60],
        Offload::unsegmented(Checksum::Verified),
    );
    assert_eq!(
        switch.inlet.peek().unwrap().unwrap().offload(),
        Offload::NONE
    );
}

#[test]
fn each_broken_rule_is_named() {
    let pages = MIN_PAGES as usize;
    let cases = [
        (vec![entry(pages, 0, 60, false)], Broken::OutsidePage),
        (
            vec![entry(0, PAGE_SIZE - 59, 60, false)],
            Broken::OutsidePage,
        ),
        (vec![entry(0, 0, 0, true); MAX_CHAIN + 1], Broken::LongChain),
        (
            vec![entry(0, 0, PAGE_SIZE, true); MAX_CHAIN],
            Broken::LongChain,
        ),
        (vec![entry(0, 0, 60, false); pages + 1], Broken::Index),
    ];
    for (entries, expected) in cases {
        let (mut switch, raw) = raw_channel();
        write_ring(&raw, RingName::Transmit, &entries);
        assert_eq!(switch.inlet.peek().err(), Some(expected));
    }
    let (mut switch, raw) = raw_channel();
    write_ring(&raw, RingName::Fill, &[pages as u64]);
    assert_eq!(
        switch.outlet.deliver(&[0; 60], Offload::NONE),
        Err(Broken::OutsidePage.into())
    );
}

#[test]
fn no_ring_contents_make_the_switch_panic_or_leave_the_pool() {
    let (mut taken, mut delivered) = (0, 0);
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let (mut switch, raw) = raw_channel();
        // Mostly plausible entries, or the first check would stop every case.
        let mut entries = |plausible: u64| -> Vec<u64> {
            let masks = [plausible, plausible, plausible, u64::MAX];
            let mask = masks[rng.usize(..4)];
            (0..rng.u32(..MIN_PAGES))
                .map(|_| rng.u64(..) & mask)
                .collect()
        };
        write_ring(&raw, RingName::Transmit, &entries(0xffff_07ff_f7ff_00ff));
        write_ring(&raw, RingName::Fill, &entries(0xff));
        for _ in 0..100 {
            let word = &raw.words()[rng.usize(..raw.words().len())];
            word.store(rng.u64(..) >> rng.u32(..64), Relaxed);
            if let Ok(Some(sent)) = switch.inlet.peek() {
                let spans: Vec<_> = sent.spans(0..sent.len()).collect();
                assert!(spans.iter().all(|span| span.end <= raw.layout().pool_len()));
                assert!(whole(&sent).len() <= MAX_FRAME_LEN);
                taken += u32::from(switch.inlet.finish().is_ok());
            }
            let frame = [0; 9000];
            delivered += u32::from(
                switch
                    .outlet
                    .deliver(&frame[..rng.usize(..9000)], Offload::NONE)
                    .is_ok(),
            );
            flush(&mut switch);
            switch.inlet.arm();
        }
    }
    assert!(
        taken > 1000 && delivered > 1000,
        "{taken} taken, {delivered} delivered"
    );
}

#[test]
fn a_frame_carries_its_link_both_ways_if_the_service_has_asked_for_that() {
    let (mut switch, mut service) = channel();
    switch.outlet.set_link(63);
    switch.outlet.deliver(&[1; 60], Offload::NONE).unwrap();
    flush(&mut switch);
    assert_eq!(service.receive_with_link().unwrap().0, 0);

    switch.carry_links();
    for link in (0..).take(MAX_LINKS) {
        let frame = vec![link; [60, PAGE_SIZE, 9000][usize::from(link) % 3]];
        switch.outlet.set_link(link);
        switch.outlet.deliver(&frame, Offload::NONE).unwrap();
        flush(&mut switch);
        let (came_by, buffer, offload) = service.receive_with_link().unwrap();
        assert_eq!((came_by, service.pool().bytes(&buffer)), (link, &frame[..]));
        service.send_by_link(63 - link, buffer, offload);
        service.flush();
        let sent = switch.inlet.peek().unwrap().unwrap();
        assert_eq!((sent.link(), sent.len()), (63 - link, frame.len()));
        switch.inlet.finish().unwrap();
    }
}

#[test]
fn a_service_can_sleep_through_a_few_acknowledgements_while_it_has_pages_on_offer() {
    let (mut switch, mut service) = channel();
    let doorbell = Watcher::new(&service);
    let mut rings_for = |are_acks: &[bool]| {
        for &is_ack in are_acks {
            switch.outlet.deliver(&[0; 60], Offload::NONE).unwrap();
            if is_ack {
                switch.outlet.note_bare_ack();
            }
        }
        switch.outlet.flush();
        doorbell.rang()
    };
    let mut fall_asleep = |arm: fn(&mut ServiceEnd) -> bool| {
        while let Some((buffer, _)) = service.receive() {
            service.recycle(buffer);
        }
        assert!(arm(&mut service));
    };
    fall_asleep(|service| service.arm(Wait::Frames));
    assert!(rings_for(&[true]));
    for batch in [&[false][..], &[false, true], &[true, false]] {
        fall_asleep(ServiceEnd::arm_except_for_acks);
        assert!(!rings_for(&[true, true]));
        assert!(rings_for(batch));
    }
    fall_asleep(ServiceEnd::arm_except_for_acks);
    assert_eq!((0..).take_while(|_| !rings_for(&[true])).count(), 32);

    // It keeps all but 40 of its pages.
    rings_for(&[false; MIN_PAGES as usize / 2 - 40 - 33]);
    let _kept = Vec::from_iter(std::iter::from_fn(|| service.receive()));
    assert!(service.arm_except_for_acks());
    assert_eq!((0..).take_while(|_| !rings_for(&[true])).count(), 8);
}
