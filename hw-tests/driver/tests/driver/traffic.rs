//! Odd frames, full rings and counters.

use usnet_ixgbe::{Filters, IpVersion, Multicast, Queue, Transport, TxOffload};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::Kind;

use crate::bench::{Bench, slot, small, spec};
use crate::frames::{self, flows, pattern, raw};

#[test]
fn odd_lengths_do_not_stop_ten_thousand_frames() {
    let mut bench = Bench::new(Kind::Sfp);
    let free = bench.free_pages();
    assert_eq!(
        bench.offer(&[0, 13, 14, 16, 59, 1515].map(|len| raw([2; 6], 0, len))),
        3
    );
    assert!(bench.sent().iter().map(Vec::len).eq([60; 3]));
    for round in 0..200 {
        let frames: Vec<_> = (0..50).map(|at| raw([2; 6], round * 50 + at, 64)).collect();
        assert_eq!(bench.offer(&frames), 50);
        assert_eq!(bench.sent(), frames);
    }
    bench.run_for(10);
    let stats = bench.card.stats();
    assert_eq!(
        (stats.tx_invalid, stats.tx_packets, stats.resets),
        (3, 10_003, 0)
    );
    assert_eq!(bench.free_pages(), free);
}

#[test]
fn no_length_or_offload_request_hangs_the_queue() {
    let mut bench = Bench::new(Kind::Sfp);
    let (free, mut random) = (bench.free_pages(), fastrand::Rng::with_seed(1));
    let mut accepted = 0;
    for _ in 0..1500 {
        let Queue { tx, pool, .. } = &mut bench.queues[0];
        let mut batch = Vec::new();
        for _ in 0..random.usize(1..4) {
            let longest = random.choice([80, 1600, 20_000, 130_000]).unwrap();
            let mut packet = pool.take(random.usize(..longest)).unwrap();
            let segments = Transport::TcpSegments {
                header_len: random.u8(..70),
                segment_size: random.u16(..1600),
            };
            let transport = random.choice([Transport::Udp, Transport::Tcp, segments, segments]);
            if random.bool() {
                packet.set_offload(TxOffload {
                    ethernet_len: random.choice([0, 14, 14, 18, 200]).unwrap(),
                    ip_len: random.choice([0, 20, 40, 40, 300, 600]).unwrap(),
                    ip: random.choice([IpVersion::V4, IpVersion::V6]).unwrap(),
                    transport: transport.unwrap(),
                });
            }
            batch.push(packet);
        }
        for _ in 0..4 {
            accepted += tx.send(pool, &mut batch);
            while bench
                .model
                .transmit(|frame| assert!((60..=1518).contains(&frame.len())))
                > 0
            {}
        }
        assert!(batch.is_empty());
    }
    // The headers are rubbish, which the card's rules may object to, but it must not have stopped.
    bench.model.take_violations();
    assert!(accepted > 500);
    assert_eq!(bench.free_pages(), free);
    bench.assert_passes_traffic();
}

#[test]
fn udp_without_a_checksum_is_delivered_for_software_to_judge() {
    let mut bench = Bench::new(Kind::Sfp);
    let mut unchecked = frames::udp(bench.card.mac(), flows()[0], &pattern(0, 100));
    let mut corrupt = unchecked.clone();
    unchecked[40..42].fill(0);
    corrupt[60] ^= 1;
    bench.model.receive(&unchecked);
    bench.model.receive(&corrupt);

    let (Queue { rx, pool, .. }, mut batch) = (&mut bench.queues[0], Vec::new());
    rx.receive(pool, &mut batch, 32);
    assert!(batch.iter().all(|packet| !packet.is_checksum_verified()));
    assert!(batch.iter().map(frames::bytes_of).eq([unchecked, corrupt]));
}

#[test]
fn a_queue_that_nobody_reads_holds_up_no_other() {
    let mut config = small();
    config.queues = 2;
    let mut bench = Bench::with(&slot(Kind::Sfp, |_| {}), &config);
    let (mut from, to) = flows()[0];
    let mut delivered = 0;
    for port in 0..2000 {
        from.set_port(port);
        bench
            .model
            .receive(&frames::tcp(bench.card.mac(), (from, to), &[0; 1400]));
        delivered += bench.received(1).len() as u64;
    }
    bench.run_for(1);
    let stats = bench.card.stats();
    assert!(delivered > 900);
    assert_eq!((stats.rx_packets, stats.rx_missed), (2000, 0));
    assert_eq!(stats.rx_ring_full, 2000 - delivered - 63);
}

#[test]
fn the_mtu_is_exact_both_ways_and_longer_frames_are_counted() {
    let mut bench = Bench::new(Kind::Sfp);
    for (round, mtu) in (1..).zip([576, 1500, 3058, 3059, 9000]) {
        bench.card.set_mtu(mtu).unwrap();
        let mut frames = [14, 18, 15, 100].map(|extra| raw(bench.card.mac(), mtu, mtu + extra));
        frames[1][12..14].copy_from_slice(&[0x81, 0x00]);
        frames.iter().for_each(|frame| bench.model.receive(frame));
        assert_eq!(bench.received(0), frames[..2]);
        assert_eq!(bench.offer(&frames), 2);
        assert_eq!(bench.sent(), frames[..2]);
        bench.run_for(1);
        let stats = bench.card.stats();
        assert_eq!(
            (stats.rx_too_long, stats.tx_invalid),
            (2 * round, 2 * round)
        );
    }
}

#[test]
fn a_jumbo_frame_read_a_page_at_a_time_arrives_whole() {
    let mut bench = Bench::new(Kind::Sfp);
    bench.card.set_mtu(9000).unwrap();
    // Enough of them to meet the end of the ring at every offset.
    for seed in 0..70 {
        let frame = raw(bench.card.mac(), seed, 9014);
        bench.model.receive(&frame);
        let (Queue { rx, pool, .. }, mut batch) = (&mut bench.queues[0], Vec::new());
        assert_eq!([(); 3].map(|()| rx.receive(pool, &mut batch, 1)), [0, 0, 1]);
        assert_eq!(frames::bytes_of(&batch[0]), frame);
    }
}

#[test]
fn frames_wait_in_the_ring_while_the_pool_is_empty() {
    let mut bench = Bench::new(Kind::Sfp);
    let hoard: Vec<_> = std::iter::from_fn(|| bench.queues[0].pool.take(0)).collect();
    bench.model.receive(&raw(bench.card.mac(), 0, 60));
    assert_eq!(bench.received(0).len(), 0);
    drop(hoard);
    assert_eq!(bench.received(0).len(), 1);
}

#[test]
fn totals_outgrow_the_cards_counters() {
    let mut bench = Bench::new(Kind::Sfp);
    let (good_packets, good_bytes_high, missed) = (0x4074, 0x408C, 0x3FA0);
    for _ in 0..3 {
        bench.model.poke(good_packets, u32::MAX);
        bench.model.poke(good_bytes_high, 0xF);
        bench.model.poke(missed, 1 << 31);
        bench.card.upkeep().unwrap();
    }
    let stats = bench.card.stats();
    assert_eq!(stats.rx_packets, 3 * u64::from(u32::MAX));
    assert_eq!((stats.rx_bytes, stats.rx_missed), (45 << 32, 3 << 31));
}

#[test]
fn only_cards_in_one_address_space_send_each_others_packets() {
    let slots = Slot::together(vec![spec(Kind::Sfp), spec(Kind::X550)]).unwrap();
    let (mut first, sibling) = (Bench::on(&slots[0]), Bench::on(&slots[1]));
    let free = first.free_pages();
    for (mut other, expected) in [(sibling, 1), (Bench::new(Kind::Sfp), 0)] {
        let frame = raw(first.card.mac(), 0, 60);
        first.model.receive(&frame);
        let (Queue { rx, pool, .. }, mut batch) = (&mut first.queues[0], Vec::new());
        rx.receive(pool, &mut batch, 32);
        assert_eq!(other.queues[0].tx.send(pool, &mut batch), expected);
        assert_eq!(other.sent(), vec![frame; expected]);
        other.free_pages();
        assert_eq!(first.free_pages(), free);
    }
}

#[test]
fn each_counter_of_the_card_adds_to_its_total() {
    let mut bench = Bench::new(Kind::Backplane);
    let counters: [(&str, &[u32]); 9] = [
        ("rx_packets", &[0x4074]),
        ("rx_bytes", &[0x4088]),
        ("rx_missed", &[0x3FA0, 0x3FBC]),
        ("rx_ring_full", &[0x1430, 0x17F0]),
        ("rx_errors", &[0x4000, 0x4040, 0x40A4, 0x40A8, 0x40B0]),
        ("rx_too_long", &[0x40AC]),
        ("tx_packets", &[0x4080]),
        ("tx_bytes", &[0x4090]),
        ("link_faults", &[0x4034, 0x4038]),
    ];
    bench.card.upkeep().unwrap();
    for (name, registers) in counters {
        let before = bench.card.stats();
        registers.iter().for_each(|&at| bench.model.poke(at, 7));
        bench.card.upkeep().unwrap();
        let changes = (bench.card.stats().named().zip(before.named()))
            .map(|((name, after), (_, before))| (name, after - before))
            .filter(|&(_, change)| change > 0);
        assert_eq!(
            Vec::from_iter(changes),
            [(name, 7 * registers.len() as u64)]
        );
    }
}

#[test]
fn exactly_the_listed_groups_are_heard() {
    let mut bench = Bench::new(Kind::Backplane);
    let group = |number: u16| {
        let [low, high] = (number << 4).to_le_bytes();
        [0x33, 0x33, 0, 0, low, high]
    };
    let mut filters = Filters::default();
    let listed = [0, 31, 32, 0x5A7, 0x5A7, 0xFFF];
    filters.multicast = Multicast::Groups(listed.map(group).into());
    bench.card.set_filters(filters).unwrap();
    for number in listed.into_iter().chain([1, 30, 33, 0x5A6, 0x7FF]) {
        bench.model.receive(&raw(group(number), 0, 60));
        assert_eq!(bench.received(0).len() == 1, listed.contains(&number));
    }
}

#[test]
fn a_batch_grows_by_no_more_than_the_limit_and_an_empty_ring_is_not_written_to() {
    let mut bench = Bench::new(Kind::Backplane);
    let frames: Vec<_> = (0..50).map(|at| raw(bench.card.mac(), at, 60)).collect();
    frames.iter().for_each(|frame| bench.model.receive(frame));
    let (Queue { rx, pool, .. }, mut batch) = (&mut bench.queues[0], Vec::new());
    assert!(!rx.arm());
    let counts = [0, 3, 40, 40].map(|limit| rx.receive(pool, &mut batch, limit));
    assert_eq!(counts, [0, 3, 40, 7]);
    assert!(batch.iter().map(frames::bytes_of).eq(frames));

    assert!(rx.arm());
    let accesses = bench.model.accesses();
    assert_eq!((bench.received(0).len(), bench.offer(&[])), (0, 0));
    assert_eq!(bench.model.accesses(), accesses);
}
