//! Frames through the card.

use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use rustix::event::{EventfdFlags, eventfd};

use crate::bench::{Bench, DATA, EOP, RDT, RS, SLOTS, SRRCTL, TDH, TDT, TX_BUFFER, datagram};

const MRQC: u32 = 0x5818;

fn is_signalled(eventfd: impl AsFd) -> bool {
    rustix::io::read(eventfd, &mut [0; 8]).is_ok()
}

/// Turns RSS on with the usual key, and sends entry 0x78 alone to queue 1.
fn set_up_rss(bench: &Bench) {
    let key: [u32; 10] = [
        0x6D5A_56DA,
        0x255B_0EC2,
        0x4167_253D,
        0x43A3_8FB0,
        0xD0CA_2BCB,
        0xAE7B_30B4,
        0x77CB_2DA3,
        0x8030_F20C,
        0x6A42_B73B,
        0xBEAC_01FA,
    ];
    for (offset, word) in (0x5C80..).step_by(4).zip(key) {
        bench.card.write(offset, word.swap_bytes());
    }
    for entry in (0..128).step_by(4) {
        bench.card.write(0x5C00 + entry, u32::from(entry == 0x78));
    }
    bench.card.write(MRQC, 1 << 22 | 1 << 17 | 1);
}

#[test]
fn rss_gives_the_published_hashes() {
    let bench = Bench::running();
    set_up_rss(&bench);
    bench.card.receive(&datagram(60));
    bench.card.write(MRQC, 1 << 17 | 1);
    bench.card.receive(&datagram(60));
    // Both checksums are flagged, UDP's only for being absent.
    assert_eq!(bench.received(1), [[0x217, 0x51CC_C178, 0xC000_0063, 60]]);
    assert_eq!(bench.received(0), [[0x212, 0x323E_8FC2, 0xC000_0063, 60]]);
}

#[test]
fn a_full_queue_stalls_the_others_unless_it_drops() {
    for drops in [false, true] {
        let bench = Bench::running();
        bench
            .card
            .write(SRRCTL, u32::from(drops) << 28 | 1 << 25 | 2);
        for _ in 0..1000 {
            bench.card.receive(&datagram(1024));
        }
        assert!(!bench.card.has_room());
        set_up_rss(&bench);
        bench.card.receive(&datagram(60));
        assert_eq!(bench.received(1).len(), usize::from(drops));

        let [missed, dropped] = [0x3FA0, 0x1430].map(|counter| bench.card.read(counter));
        let lost = 1000 - (SLOTS - 1);
        assert_eq!(
            (missed, dropped),
            if drops {
                (0, lost)
            } else {
                (lost - 512 + 1, 0)
            }
        );
    }
}

#[test]
fn the_cable_is_told_of_room_and_of_frames() {
    let bench = Bench::running();
    bench.card.write(SRRCTL, 1 << 28 | 1 << 25 | 2);
    bench.card.write(RDT, 0);
    assert!(!bench.card.has_room());
    for news in [
        |bench: &Bench| bench.card.write(RDT, 1),
        |bench: &Bench| bench.send(60),
    ] {
        bench.card.poll();
        assert!(!is_signalled(bench.card.cable_event()));
        news(&bench);
        assert!(is_signalled(bench.card.cable_event()));
    }
}

#[test]
fn an_untended_cable_backs_the_ring_up() {
    let bench = Bench::running();
    (0..30).for_each(|_| bench.send(8192));
    assert_eq!([TDH, TDT].map(|offset| bench.card.read(offset)), [20, 30]);
    assert_eq!([(); 3].map(|()| bench.sent().len()), [20, 10, 0]);
}

#[test]
fn long_frames_are_counted_or_span_descriptors() {
    let bench = Bench::running();
    bench.card.receive(&datagram(1515));
    assert_eq!([(); 2].map(|()| bench.card.read(0x40AC)), [1, 0]);
    bench.write(&[(0x4240, 0x407), (0x4268, 9018 << 16)]);
    bench.card.receive(&datagram(3000));
    let pieces: Vec<_> = bench
        .received(0)
        .iter()
        .map(|words| (words[2] & 3, words[3]))
        .collect();
    assert_eq!(pieces, [(1, 2048), (3, 952)]);
}

#[test]
fn counters_stick_at_their_maximum() {
    let bench = Bench::running();
    let counters = [(0x4074, u32::MAX), (0x4088, u32::MAX), (0x408C, 0xF)];
    for (offset, maximum) in counters {
        bench.card.poke(offset, maximum);
    }
    bench.card.receive(&datagram(60));
    assert_eq!(
        counters.map(|(offset, _)| (offset, bench.card.read(offset))),
        counters
    );
}

#[test]
fn segments_get_their_own_lengths_numbers_and_flags() {
    let bench = Bench::running();
    let mut packet = datagram(54 + 250);
    packet[38..48].copy_from_slice(&[0xFF, 0xFF, 0xFF, 0xF0, 0, 0, 0, 0, 0x50, 0x99]);
    bench
        .memory
        .write_all_at(&packet, TX_BUFFER.into())
        .unwrap();
    bench.submit(&[
        [0x1C14, 0, 0x2020_0C00, 100 << 16 | 20 << 8],
        [
            TX_BUFFER,
            0,
            DATA | EOP | RS | 1 << 31 | 304,
            250 << 14 | 0x300,
        ],
    ]);
    // The low bytes of the IP length, the IP identifier and the sequence number, then TCP's flags.
    let fields: Vec<_> = bench
        .sent()
        .iter()
        .map(|frame| [17, 19, 41, 47].map(|at| frame[at]))
        .collect();
    assert_eq!(
        fields,
        [
            [140, 0, 0xF0, 0x90],
            [140, 1, 0x54, 0x10],
            [90, 2, 0xB8, 0x19]
        ]
    );
}

#[test]
fn vlan_tags_are_inserted_filtered_and_stripped() {
    let bench = Bench::running();
    bench
        .memory
        .write_all_at(&datagram(60), TX_BUFFER.into())
        .unwrap();
    bench.submit(&[
        [5 << 16, 0, 0x2020_0000, 0],
        [TX_BUFFER, 0, DATA | EOP | 1 << 30 | 60, 60 << 14],
    ]);
    let tagged = bench.sent().remove(0);
    assert_eq!(tagged[12..18], [0x81, 0, 0, 5, 0x08, 0]);
    for members in [0, 1 << 5] {
        bench.write(&[
            (0x5088, 1 << 30),
            (0xA000, members),
            (0x1028, 1 << 30 | 1 << 25),
        ]);
        bench.card.receive(&tagged);
    }
    assert_eq!(
        bench
            .received(0)
            .iter()
            .map(|words| words[3])
            .collect::<Vec<_>>(),
        [5 << 16 | 60]
    );
}

#[test]
fn a_vector_masks_itself_and_fires_late_when_unmasked() {
    let bench = Bench::running();
    let vector = eventfd(0, EventfdFlags::NONBLOCK).unwrap();
    bench.card.set_vector(3, Some(vector.try_clone().unwrap()));
    let unmask = (0xAA0, 1 << 3);
    bench.write(&[
        (0x898, 1 << 30 | 1 << 4),
        (0x900, 0x83),
        (0x810, 0xFFFF),
        (0xAD0, !0),
        unmask,
    ]);
    for expected in [true, false] {
        bench.card.receive(&datagram(60));
        assert_eq!(is_signalled(&vector), expected);
    }
    for expected in [true, false] {
        bench.write(&[unmask]);
        assert_eq!(is_signalled(&vector), expected);
    }
}
