use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use usnet_channel::{DEFAULT_PAGES, Inlet, ServiceEnd};
use usnet_ixgbe::ForeignMemory;
use usnet_packet::{Checksum, Layout, Offload};

use super::*;
use crate::nic::{Frame, SendError};

fn open(adjust: impl FnOnce(&mut model::Spec)) -> (Arc<Slot>, Nic) {
    let mut spec = model::Spec::new(model::Kind::Sfp);
    spec.clock = model::Clock::manual();
    adjust(&mut spec);
    let slot = Slot::new(spec).unwrap();
    let nic = start(
        slot.clone(),
        "on the bench",
        Setup::alone(1, 9000),
        None,
        None,
    )
    .unwrap();
    (slot, nic)
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// TCP over IPv6, with rubbish for a checksum.
fn tcp_frame(to: [u8; 6], payload: &[u8]) -> Vec<u8> {
    let ip_len = u16::try_from(20 + payload.len()).unwrap().to_be_bytes();
    let ip = [
        &[0x86, 0xDD, 0x60, 0, 0, 0],
        &ip_len[..],
        &[6, 64],
        &[0x20; 32],
    ]
    .concat();
    let tcp = [
        0, 1, 0, 2, 0, 0, 0, 0, 0, 0, 0, 1, 0x50, 0x10, 1, 0, 9, 9, 0, 0,
    ];
    [&to[..], &[2; 6], &ip, &tcp, payload].concat()
}

fn pending(frame: &[u8], segment_size: u16) -> Frame<'_> {
    let checksum = Checksum::Pending;
    Frame::private(
        frame,
        Offload {
            checksum,
            segment_size,
        },
    )
}

#[test]
fn frames_leave_finished_whether_the_card_or_the_switch_cuts_them() {
    let (slot, mut nic) = open(|_| {});
    let QueuePair {
        receiver,
        transmitter,
    } = &mut nic.queues[0];
    for (len, segment_size) in [
        (0, 0),
        (8000, 0),
        (900, 1440),
        (65_000, 1440),
        (20_000, 8940),
        (20_000, 63),
        (65_000, 32),
    ] {
        let payload: Vec<u8> = (0..251).cycle().take(len).collect();
        let frame = tcp_frame(nic.mac, &payload);
        transmitter.send(&pending(&frame, segment_size)).unwrap();
        let mut segments = Vec::new();
        while transmitter.flush() | (slot.card().transmit(|sent| segments.push(sent.to_vec())) > 0)
        {
        }

        let mut arrived = Vec::new();
        for segment in segments {
            slot.card().receive(&segment);
            let count = receiver.receive(&mut |batch| {
                let (frame, offload) = batch[0];
                assert!(Layout::parse(frame, frame.len()).unwrap().verify(frame));
                assert_eq!(offload.checksum, Checksum::Verified);
                assert!(segment_size == 0 || frame.len() - 74 <= segment_size.into());
                arrived.extend_from_slice(&frame[74..]);
            });
            assert_eq!(count, 1);
        }
        assert_eq!(arrived, payload);
    }
    slot.card().assert_clean();
}

/// The payload of a finished [`tcp_frame`] for `[4; 6]`, which must be tagged for `vlan`.
fn tagged_payload(sent: &[u8], vlan: u16) -> Vec<u8> {
    let header = [&[4; 6][..], &[2; 6], &[0x81, 0], &vlan.to_be_bytes()].concat();
    let plain = [&header[..12], sent.strip_prefix(&header[..]).unwrap()].concat();
    assert!(Layout::parse(&plain, plain.len()).unwrap().verify(&plain));
    plain[74..].to_vec()
}

#[test]
fn frames_are_tagged_for_their_vlan_whether_the_card_or_the_switch_cuts_them() {
    let (slot, mut nic) = open(|_| {});
    let transmitter = &mut nic.queues[0].transmitter;
    for (len, segment_size) in [(0, 0), (8940, 0), (20_000, 8940), (2000, 63)] {
        let payload: Vec<u8> = (0..251).cycle().take(len).collect();
        let frame = tcp_frame([4; 6], &payload);
        let tagged = pending(&frame, segment_size).on_vlan(4094.try_into().ok());
        transmitter.send(&tagged).unwrap();
        let mut arrived = Vec::new();
        let mut check = |sent: &[u8]| arrived.extend(tagged_payload(sent, 4094));
        while transmitter.flush() | (slot.card().transmit(&mut check) > 0) {}
        assert_eq!(arrived, payload);
    }
    slot.card().assert_clean();
}

#[test]
fn a_full_ring_holds_the_sender_back_and_loses_nothing() {
    let (slot, mut nic) = open(|_| {});
    let (transmitter, frame) = (
        &mut nic.queues[0].transmitter,
        tcp_frame([2; 6], &[0; 1440]),
    );
    let mut accepted = 0;
    while transmitter.has_room() {
        transmitter.send(&pending(&frame, 0)).unwrap();
        accepted += 1;
    }
    assert_eq!(transmitter.send(&pending(&frame, 0)), Err(SendError::Full));
    let bursts = std::iter::repeat_with(|| slot.card().transmit(|_| {}));
    assert_eq!(
        bursts.take_while(|&count| count > 0).sum::<usize>(),
        accepted
    );
    assert!(transmitter.has_room());
}

#[test]
fn nothing_waits_for_a_keeper_that_is_busy_with_the_link() {
    let (slot, mut nic) = open(|spec| spec.module = None);
    let stuck = slot.hold_delays();
    let before = slot.card().accesses();
    slot.card().set_module(Some(model::Module::DualSpeed));
    eventually(|| slot.card().accesses() > before + 40);

    assert_eq!(nic.control.status().link_mbps, None);
    nic.control.set_mtu(1500);
    let QueuePair {
        receiver,
        transmitter,
    } = &mut nic.queues[0];
    assert_eq!(receiver.receive(&mut |_| {}), 0);
    assert!(transmitter.has_room());
    let frame = tcp_frame([2; 6], &[]);
    assert_eq!(
        transmitter.send(&pending(&frame, 0)),
        Err(SendError::LinkDown)
    );

    drop(stuck);
    eventually(|| nic.control.status().link_mbps == Some(10_000));
}

#[test]
fn a_pool_past_the_locked_memory_limit_is_left_unmapped() {
    let limit = Config::default().locked_bytes() as u64 + 4096;
    let (_slot, mut nic) = open(|spec| spec.locked_limit = limit);
    let pool = usnet_vfio::Memory::new(8192).unwrap();
    assert!(nic.control.map_pool(pool.as_fd(), 8192).is_none());
    assert!(nic.control.map_pool(pool.as_fd(), 4096).is_some());
}

#[test]
fn a_card_that_stays_gone_is_given_up_after_thirty_seconds() {
    let (slot, mut nic) = open(|_| {});
    slot.card().inject(model::Fault::GoneAfter(0));
    let gone_at = slot.now();
    eventually(|| {
        slot.sleep(Duration::from_millis(100));
        // This wakes the keeper, whose own sleep is on the real clock.
        nic.control.set_mtu(1500);
        nic.control.status().failure.is_some()
    });
    assert!(slot.now() - gone_at >= Duration::from_secs(30));
    let status = nic.control.status();
    assert!(status.failure.unwrap().contains("the device is gone"));
    assert_eq!(status.link_mbps, None);
}

/// Both ends of a channel whose pages the card may read.
struct Lender {
    service: ServiceEnd,
    inlet: Inlet,
    memory: ForeignMemory,
    /// The address of the last frame offered.
    last_frame: usize,
    vlan: Option<std::num::NonZeroU16>,
}

impl Lender {
    fn new(nic: &mut Nic) -> Self {
        let (end, handover) = usnet_channel::pair(DEFAULT_PAGES).unwrap();
        let (file, len) = handover.memory();
        Self {
            memory: nic.control.map_pool(file, len).unwrap(),
            last_frame: 0,
            vlan: None,
            service: ServiceEnd::open(handover).unwrap(),
            inlet: end.inlet,
        }
    }

    /// Has the service send a frame, and tells whether the card takes it in place.
    fn offer(&mut self, nic: &mut Nic, frame: &[u8], segment_size: u16, tag: usize) -> bool {
        let mut buffer = self.service.allocate(frame.len()).unwrap();
        (self.service.pool().bytes_mut(&mut buffer)).copy_from_slice(frame);
        self.last_frame = self.service.pool().bytes(&buffer).as_ptr().addr();
        (self.service).send(buffer, pending(frame, segment_size).offload());
        self.service.flush();
        let sent = self.inlet.peek().unwrap().unwrap();
        let transmitter = &mut nic.queues[0].transmitter;
        let frame = Frame::shared(&sent, sent.offload()).on_vlan(self.vlan);
        let is_taken = transmitter.send_in_place(&frame, &self.memory, tag);
        drop(self.inlet.lend());
        is_taken
    }
}

fn released(nic: &mut Nic) -> Vec<usize> {
    let mut tags = Vec::new();
    (nic.queues[0].transmitter).released(&mut |tag| tags.push(tag));
    tags
}

/// Flushes, and gives the payloads of the segments that leave, each checked to be for `to`.
fn payload_on_wire(slot: &Slot, nic: &mut Nic, to: [u8; 6]) -> Vec<u8> {
    nic.queues[0].transmitter.flush();
    let (headers, mut payload) = (tcp_frame(to, &[]), Vec::new());
    slot.card().transmit(|segment| {
        assert!(
            Layout::parse(segment, segment.len())
                .unwrap()
                .verify(segment)
        );
        // All up to the ports, but for the IP length.
        assert_eq!(segment[..18], headers[..18]);
        assert_eq!(segment[20..58], headers[20..58]);
        payload.extend_from_slice(&segment[74..]);
    });
    payload
}

#[test]
fn large_frames_leave_from_the_services_pages_which_are_released_afterwards() {
    let (slot, mut nic) = open(|_| {});
    let mut lender = Lender::new(&mut nic);
    for (tag, (len, segment_size)) in [(8900, 0), (65_000, 1440)].into_iter().enumerate() {
        let payload: Vec<u8> = (0..251).cycle().take(len).collect();
        let frame = tcp_frame([4; 6], &payload);
        let before = slot.card().activity().read_only_bytes;
        assert!(lender.offer(&mut nic, &frame, segment_size, tag));
        assert_eq!(released(&mut nic), [0; 0]);
        assert_eq!(payload_on_wire(&slot, &mut nic, [4; 6]), payload);
        assert_eq!(released(&mut nic), [tag]);
        let in_place = slot.card().activity().read_only_bytes - before;
        assert_eq!(in_place, (frame.len() - usnet_channel::HEAD_LEN) as u64);
    }
    let tiny_segments = lender.offer(&mut nic, &tcp_frame([4; 6], &[0; 9000]), 32, 2);
    assert!(!tiny_segments, "the card cannot cut those");
    assert!(nic.control.status().counters.contains(&("tx_in_place", 2)));
    slot.card().assert_clean();
}

#[test]
fn a_frame_that_leaves_from_the_services_pages_is_tagged_too() {
    let (slot, mut nic) = open(|_| {});
    let mut lender = Lender::new(&mut nic);
    lender.vlan = 7.try_into().ok();
    let payload: Vec<u8> = (0..251).cycle().take(20_000).collect();
    assert!(lender.offer(&mut nic, &tcp_frame([4; 6], &payload), 8940, 0));
    nic.queues[0].transmitter.flush();
    let mut arrived = Vec::new();
    (slot.card()).transmit(|sent| arrived.extend(tagged_payload(sent, 7)));
    assert_eq!(arrived, payload);
    slot.card().assert_clean();
}

#[test]
fn a_service_that_rewrites_its_pages_and_dies_spoils_only_its_own_payload() {
    let (slot, mut nic) = open(|_| {});
    let baseline = slot.card().mappings();
    let mut lender = Lender::new(&mut nic);
    assert!(lender.offer(&mut nic, &tcp_frame([4; 6], &[1; 30_000]), 1440, 7));
    let memory = File::options().write(true).open("/proc/self/mem").unwrap();
    let frame = lender.last_frame as u64;
    memory.write_all_at(&[0xA5; 74 + 30_000], frame).unwrap();
    drop(lender);
    assert_eq!(slot.card().mappings(), baseline + 1);

    let payload = payload_on_wire(&slot, &mut nic, [4; 6]);
    let (copied, borrowed) = payload.split_at(usnet_channel::HEAD_LEN - 74);
    assert_eq!(payload.len(), 30_000);
    assert!(copied.iter().all(|&byte| byte == 1) && borrowed.iter().all(|&byte| byte == 0xA5));
    assert_eq!(released(&mut nic), [7]);
    assert_eq!(slot.card().mappings(), baseline);
    slot.card().assert_clean();
}
