//! Pools, packets, and what each takes of a transmit ring.

use usnet_ixgbe::{Device, IpVersion, Packet, Pool, Queue, Transport, TxOffload};
use usnet_ixgbe_slot::model::{Fault, Kind};

use crate::bench::{Bench, slot};
use crate::frames::{self, flows, raw};
use crate::memory::borrow;

const PAGE: usize = Packet::PAGE_CAPACITY;

fn pool(pages: usize) -> Pool {
    Pool::new(slot(Kind::Cx4, |_| {}).dma_space(), pages).unwrap()
}

pub(crate) fn checksummed(pool: &mut Pool) -> Packet {
    let mut packet = pool
        .copy_of(&frames::tcp([2; 6], flows()[0], &[7; 100]))
        .unwrap();
    frames::offload(&mut packet, None);
    packet
}

#[test]
fn each_page_starts_a_cache_line_later_than_the_last() {
    let mut pool = pool(20);
    let packets: Vec<_> = std::iter::from_fn(|| pool.take(1)).collect();
    let mut starts: Vec<_> = packets.iter().map(|page| page.as_ptr().addr()).collect();
    starts.sort_unstable();
    let offsets = starts.iter().map(|start| start % 4096);
    assert!(offsets.eq((0..1024).step_by(64).cycle().take(20)));
}

#[test]
fn a_packet_takes_as_many_pages_as_it_needs_or_none() {
    let mut large = pool(100);
    for (len, pages) in [(0, 1), (PAGE, 1), (PAGE + 1, 2), (256 << 10, 86)] {
        let packet = large.take(len).unwrap();
        assert_eq!(
            (packet.descriptors(), packet.is_chained()),
            (pages, pages > 1)
        );
        assert_eq!(format!("{packet:?}"), format!("Packet({len} bytes)"));
        assert_eq!(large.available(), 100 - pages);
    }
    assert!(large.take((256 << 10) + 1).is_none());

    let mut small = pool(3);
    assert!(small.take(3 * PAGE + 1).is_none());
    // The second time, the pages have been dropped and not gathered.
    assert!(small.take(3 * PAGE).is_some() && small.take(3 * PAGE).is_some());
}

#[test]
fn pages_go_back_to_their_own_region_bare() {
    let (mut first, mut other) = (pool(10), pool(10));
    let mut second = first.split_off(4);
    assert_eq!([first.available(), second.available()], [6, 4]);

    second.put(checksummed(&mut first));
    assert_eq!(second.take(60).unwrap().descriptors(), 1);
    assert_eq!([second.available(), first.available()], [5, 5]);
    for len in [60, PAGE + 1] {
        second.put(other.take(len).unwrap());
        second.put_all(&mut vec![other.take(len).unwrap()]);
        assert_eq!([second.available(), other.available()], [5, 10]);
    }
    second.put_all(&mut vec![first.take(PAGE + 1).unwrap()]);
    second.put_all(&mut vec![first.take(60).unwrap()]);
    assert_eq!([first.available(), second.available()], [2, 8]);
}

#[test]
fn a_foreign_range_takes_a_descriptor_for_each_15_kib() {
    let mut bench = Bench::new(Kind::Cx4);
    let memory = borrow(&bench, 1 << 16).unwrap();
    for (len, descriptors) in [(15 << 10, 3), ((15 << 10) + 1, 4), (1 << 16, 7)] {
        let mut packet = checksummed(&mut bench.queues[0].pool);
        assert!(packet.attach(&memory, Some((1 << 16) - len..1 << 16), 1));
        assert!(!packet.attach(&memory, Some(0..1), 2));
        assert_eq!(
            (packet.descriptors(), packet.frame_len()),
            (descriptors, 154 + len)
        );
    }
}

#[test]
fn a_frame_that_cannot_be_padded_must_have_17_bytes() {
    let mut bench = Bench::new(Kind::Cx4);
    let memory = borrow(&bench, 4096).unwrap();
    let foreign = borrow(&Bench::new(Kind::Cx4), 4096).unwrap();
    for (memory, len, sent) in [(&memory, 2, 0), (&memory, 3, 1), (&foreign, 3, 0)] {
        let Queue { tx, pool, .. } = &mut bench.queues[0];
        let mut packet = pool.copy_of(&raw([2; 6], 0, 14)).unwrap();
        assert!(packet.attach(memory, Some(0..len), 1));
        assert_eq!(tx.send(pool, &mut vec![packet]), sent);
    }
    assert_eq!(bench.sent()[0][14..17], frames::pattern(0, 4096)[..3]);
}

#[test]
fn a_short_frame_is_segmented_without_its_padding() {
    let mut bench = Bench::new(Kind::Cx4);
    let Queue { tx, pool, .. } = &mut bench.queues[0];
    let mut packet = pool
        .copy_of(&frames::tcp([2; 6], flows()[0], &[7]))
        .unwrap();
    frames::offload(&mut packet, Some(1400));
    tx.send(pool, &mut vec![packet]);
    let sent = bench.sent();
    assert_eq!(
        frames::verified_payload(&sent[0], flows()[0], 1),
        Some(&[7][..])
    );
}

#[test]
fn the_ring_fills_to_its_last_descriptor_and_the_rest_keep_their_order() {
    let mut bench = Bench::new(Kind::Cx4);
    bench.card.set_mtu(9000).unwrap();
    let Queue { tx, pool, .. } = &mut bench.queues[0];
    assert_eq!((tx.room(), tx.is_link_up()), (63, true));
    // The two share a context, which takes one descriptor.
    let mut batch = vec![checksummed(pool), checksummed(pool)];
    assert_eq!((tx.send(pool, &mut batch), tx.room()), (2, 60));

    let frames: Vec<_> = (0..23).map(|seed| raw([2; 6], seed, 9000)).collect();
    batch.extend(frames.iter().map(|frame| pool.copy_of(frame).unwrap()));
    assert_eq!((tx.send(pool, &mut batch), tx.room()), (21, 0));
    assert!(batch.iter().map(frames::bytes_of).eq(frames[21..].to_vec()));
    assert_eq!(bench.sent()[2..], frames[..21]);
    bench.free_pages();
    assert_eq!(bench.queues[0].tx.room(), 63);
}

#[test]
fn a_new_context_needs_room_too() {
    let mut bench = Bench::new(Kind::Cx4);
    bench.model.inject(Fault::TransmitHang);
    assert_eq!(bench.offer(&vec![raw([2; 6], 0, 60); 62]), 62);
    let Queue { tx, pool, .. } = &mut bench.queues[0];
    let mut batch = vec![checksummed(pool)];
    assert_eq!((tx.send(pool, &mut batch), batch.len()), (0, 1));
}

#[test]
fn either_kind_of_vlan_tag_allows_four_more_bytes() {
    let mut bench = Bench::new(Kind::Cx4);
    for tag in [0x8100_u16, 0x88A8] {
        for (len, sent) in [(1518, 1), (1519, 0)] {
            let mut frame = raw([2; 6], 0, len);
            frame[12..14].copy_from_slice(&tag.to_be_bytes());
            assert_eq!(bench.offer(&[frame]), sent);
        }
    }
}

#[test]
fn whatever_was_sent_comes_back_as_bare_pages_of_its_own_region() {
    let mut bench = Bench::new(Kind::Cx4);
    bench.card.set_mtu(9000).unwrap();
    let mut other = Pool::new(bench.card.dma_space(), 8).unwrap();
    let (free, mut random) = (bench.free_pages(), fastrand::Rng::with_seed(3));
    for _ in 0..60 {
        let Queue { tx, pool, .. } = &mut bench.queues[0];
        let mut batch: Vec<_> = (0..random.usize(1..4))
            .map(|_| match random.u8(..6) {
                0 => checksummed(pool),
                1 => pool.copy_of(&raw([2; 6], 0, 9000)).unwrap(),
                2 => other.copy_of(&raw([2; 6], 0, 60)).unwrap(),
                _ => pool.copy_of(&raw([2; 6], 0, 60)).unwrap(),
            })
            .collect();
        tx.send(pool, &mut batch);
        tx.reclaim(if random.bool() {
            &mut *pool
        } else {
            &mut other
        });
        assert_eq!([pool.available(), other.available()], [free, 8]);
        let mut pages: Vec<_> = (0..5).map(|_| pool.take(60).unwrap()).collect();
        assert!(pages.iter().all(|page| page.descriptors() == 1));
        pool.put_all(&mut pages);
        bench.sent();
    }
}

#[test]
fn another_cards_page_is_not_sent_whichever_pool_comes_with_it() {
    let (mut bench, mut other) = (Bench::new(Kind::Cx4), pool(2));
    let Queue { tx, pool, .. } = &mut bench.queues[0];
    let [first, second] = [(); 2].map(|()| other.take(60).unwrap());
    assert_eq!(tx.send(pool, &mut vec![first]), 0);
    assert_eq!(tx.send(&mut other, &mut vec![second]), 0);
}

#[test]
fn an_offload_is_possible_within_the_cards_limits() {
    use IpVersion::{V4, V6};
    use Transport::{Tcp, Udp};
    let cut = |header_len, segment_size| Transport::TcpSegments {
        header_len,
        segment_size,
    };
    // Each request is at a limit, and the next just beyond it.
    for pair in [
        [(14, V4, 20, Udp, 42), (14, V4, 20, Udp, 41)],
        [(18, V6, 40, Tcp, 78), (18, V6, 40, Tcp, 77)],
        [(14, V4, 20, Udp, 999), (13, V4, 20, Udp, 999)],
        [(127, V4, 20, Udp, 999), (128, V4, 20, Udp, 999)],
        [(14, V4, 511, Udp, 999), (14, V4, 512, Udp, 999)],
        [(14, V6, 40, Udp, 999), (14, V6, 39, Udp, 999)],
        [
            (14, V4, 20, cut(20, 64), 999),
            (14, V4, 20, cut(20, 63), 999),
        ],
        [
            (14, V4, 20, cut(60, 64), 999),
            (14, V4, 20, cut(61, 64), 999),
        ],
        [
            (14, V6, 206, cut(20, 64), 999),
            (14, V6, 207, cut(20, 64), 999),
        ],
        [(14, V4, 20, cut(20, 64), 55), (14, V4, 20, cut(20, 64), 54)],
        [
            (14, V4, 20, cut(20, 64), 0x3FFFF),
            (14, V4, 20, cut(20, 64), 0x40000),
        ],
    ] {
        let verdicts = pair.map(|(ethernet_len, ip, ip_len, transport, len)| {
            TxOffload {
                ethernet_len,
                ip_len,
                ip,
                transport,
            }
            .is_possible(len)
        });
        assert_eq!(verdicts, [true, false], "{pair:?}");
    }
}

#[test]
fn segments_must_fit_the_mtu() {
    let mut bench = Bench::new(Kind::Cx4);
    for (size, sent) in [(1460, 1), (1461, 0)] {
        let Queue { tx, pool, .. } = &mut bench.queues[0];
        let mut packet = pool
            .copy_of(&frames::tcp([2; 6], flows()[0], &[7; 2000]))
            .unwrap();
        frames::offload(&mut packet, Some(size));
        assert_eq!(tx.send(pool, &mut vec![packet]), sent);
    }
}
