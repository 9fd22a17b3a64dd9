//! Each rule, broken on purpose.

use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use usnet_ixgbe_model::{Access, Card, Fault, Kind, MapError, Rule, register_name};

use crate::bench::{
    Bench, CTRL, DATA, ENABLE, EOP, MEMORY, RDT, RS, RXCTRL, SLOTS, SRRCTL, TDH, TDT, TX_BUFFER,
    datagram,
};

#[test]
fn each_wrong_sequence_of_writes_breaks_its_rule() {
    let second_ring = (0x1088, 128);
    let cases: &[(&[(u32, u32)], Rule)] = &[
        (&[(0x7_0000, 0)], Rule::UnknownRegister),
        (&[(0x2, 0)], Rule::UnknownRegister),
        (&[(0xEE80, 0)], Rule::UnknownRegister), // only the X550 has it
        (&[(CTRL, 1 << 26)], Rule::MasterDisable),
        (&[(CTRL, 1 << 2), (CTRL, 1 << 26)], Rule::ResetOrder),
        (&[(0x8120, 0)], Rule::Configuration),
        (&[(0xA20C, 1 << 31)], Rule::Configuration),
        (&[(0xA200, 0), (0xA20C, 1 << 31)], Rule::Configuration),
        (&[(RDT + 0x80, 1)], Rule::QueueOrder),
        (&[(RDT, SLOTS)], Rule::QueueOrder),
        (&[(0x1000, 0x8000)], Rule::QueueOrder),
        (&[(0x10A8, ENABLE)], Rule::QueueOrder),
        (
            &[(0x4A80, 0), (0x6048, 128), (0x6068, ENABLE)],
            Rule::QueueOrder,
        ),
        (&[second_ring, (0x10A8, ENABLE)], Rule::Unmodelled),
        (
            &[second_ring, (SRRCTL + 0x80, 1 << 25), (0x10A8, ENABLE)],
            Rule::Configuration,
        ),
        (
            &[
                second_ring,
                (SRRCTL + 0x80, 1 << 25 | 2),
                (0x18, 0),
                (0x10A8, ENABLE),
            ],
            Rule::Configuration,
        ),
        (&[(RXCTRL, 0), (RXCTRL, 1)], Rule::ReceiveEnable),
        (&[(0x28, 0)], Rule::Semaphore),
        (&[(0x425C, 1 << 30)], Rule::Semaphore),
        (&[(0x14F00, 0)], Rule::Semaphore),
        (&[(0x10160, 2)], Rule::Semaphore),
    ];
    for (writes, rule) in cases {
        let bench = Bench::running();
        bench.write(writes);
        assert_eq!(bench.broken_rules(), [*rule], "{writes:x?}");
    }
}

#[test]
fn a_bad_packet_hangs_its_queue_until_a_reset() {
    let plain = |command, len: u32| [TX_BUFFER, 0, command | len, len << 14];
    let context = [0x1C14, 0, 0x2020_0C00, 0];
    let cases: &[(&[[u32; 4]], Rule)] = &[
        (&[plain(DATA | EOP, 16)], Rule::Descriptor),
        (&[plain(DATA | EOP, 0)], Rule::Descriptor),
        (&[plain(DATA | EOP, 16_000)], Rule::Descriptor),
        (
            &[plain(DATA | RS, 60), plain(DATA | EOP, 60)],
            Rule::Descriptor,
        ),
        (&[plain(DATA, 60), plain(DATA | EOP, 60)], Rule::Descriptor), // PAYLEN
        (&[plain(DATA & !(1 << 25) | EOP, 60)], Rule::Descriptor),
        (&[plain(DATA | EOP, 60); 41], Rule::Descriptor),
        (
            &[[TX_BUFFER, 0, DATA | EOP | 60, 60 << 14 | 1 << 9]],
            Rule::Descriptor,
        ),
        (
            &[context, [TX_BUFFER, 0, DATA | EOP | 40, 40 << 14 | 1 << 9]],
            Rule::Descriptor,
        ),
        (
            &[context, plain(DATA | EOP | 1 << 31, 60)],
            Rule::Descriptor,
        ),
        (&[plain(EOP, 60)], Rule::Unmodelled),
        (&[[0, 0, DATA | EOP | 60, 60 << 14]], Rule::DmaFault),
        (
            &[[MEMORY - 59, 0, DATA | EOP | 60, 60 << 14]],
            Rule::DmaFault,
        ),
    ];
    for (descriptors, rule) in cases {
        let bench = Bench::running();
        bench.submit(descriptors);
        assert_eq!(bench.broken_rules(), [*rule], "{:x?}", descriptors[0]);
        bench.sent();
        bench.send(60);
        assert!(bench.sent().is_empty());
        assert_ne!(bench.card.read(TDH), bench.card.read(TDT));

        bench.reset();
        bench.start();
        bench.send(17);
        assert_eq!(bench.sent(), [[0; 60]]);
        bench.card.assert_clean();
    }
}

#[test]
fn dma_needs_bus_mastering_and_permission() {
    let bench = Bench::running();
    bench.card.set_bus_master(false);
    bench.send(60);
    assert!(bench.sent().is_empty());
    assert_eq!(bench.broken_rules(), [Rule::BusMaster]);

    bench.card.unmap(0, u64::MAX);
    assert_eq!(bench.broken_rules(), []);
    bench
        .card
        .map(bench.memory.as_fd(), 0, 0, MEMORY.into(), Access::Read)
        .unwrap();
    bench.card.set_bus_master(true);
    bench.card.receive(&datagram(60));
    assert!(bench.received(0).is_empty());
    assert_eq!(bench.broken_rules(), [Rule::DmaFault; 2]);

    bench.card.unmap(0, u64::MAX);
    assert_eq!(bench.broken_rules(), [Rule::UnmapWhileRunning; 3]);
}

#[test]
fn receive_dma_must_strip_the_crc_and_have_its_reserved_bits_clear() {
    for dma in [0, 2 | 1 << 20] {
        let bench = Bench::running();
        bench.write(&[(0x2F00, dma)]);
        bench.card.receive(&datagram(60));
        assert_eq!(bench.broken_rules(), [Rule::Configuration]);
    }
}

#[test]
fn firmware_has_its_say() {
    let bench = Bench::cold(Kind::Sfp, |spec| spec.lesm = true);
    bench.card.inject(Fault::Managed);
    bench.write(&[(0x42A0, 0)]);
    assert_eq!(bench.broken_rules(), [Rule::LinkVeto, Rule::Semaphore]);

    bench
        .card
        .inject(Fault::FirmwareHolds(Duration::from_secs(1)));
    assert_eq!([(); 2].map(|()| bench.card.read(0x10140)), [0, 1]);
    bench.claim(2);
    assert_eq!(bench.broken_rules(), [Rule::Semaphore]);
    bench.clock.sleep(Duration::from_secs(1));
    bench.write(&[(0x10160, 0), (0x10160, 2)]);
    bench.card.assert_clean();
}

#[test]
fn the_iommu_refuses_as_vfio_does() {
    let bench = Bench::cold(Kind::Sfp, |spec| {
        (spec.iova_bits, spec.mapping_limit, spec.locked_limit) = (39, 2, MEMORY.into());
    });
    let map = |iova, size| {
        bench
            .card
            .map(bench.memory.as_fd(), 0, iova, size, Access::Read)
    };
    for (iova, size) in [
        (1 << 39, 4096),
        (0xFEDF_F000, 8192),
        (1 << 32, 0),
        (1 << 32, 100),
        (u64::MAX - 4095, 8192),
    ] {
        assert!(
            matches!(map(iova, size), Err(MapError::Invalid)),
            "{iova:#x}"
        );
    }
    assert!(matches!(map(0, 8192), Err(MapError::Overlap)));
    assert!(matches!(map(1 << 32, 8192), Err(MapError::LockedMemory)));
    map((1 << 39) - 4096, 4096).unwrap();
    assert!(matches!(map(0, 4096), Err(MapError::TooMany)));
    bench.card.unmap(1 << 32, 1 << 40);
    assert_eq!(bench.card.mappings(), 1);
    map(0, 4096).unwrap();
}

#[test]
fn nothing_that_a_driver_does_makes_the_model_panic() {
    let end = u32::try_from(Card::BAR_LEN).unwrap();
    let known: Vec<u32> = (0..end)
        .step_by(4)
        .filter(|offset| register_name(*offset).is_some())
        .collect();
    // Single registers and the first of each array, which are the ones with an effect.
    let is_first = |offset: &u32| {
        register_name(*offset).is_some_and(|name| !name.ends_with(']') || name.ends_with("[0]"))
    };
    let telling: Vec<u32> = known.iter().copied().filter(is_first).collect();
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let bench = Bench::cold(random.choice(Kind::ALL).unwrap(), |_| {});
        bench.start();
        let mut frame = datagram(random.u16(42..3000));
        bench.memory.write_all_at(&frame, TX_BUFFER.into()).unwrap();
        for _ in 0..100 {
            let offset = *random
                .choice(if seed % 2 == 0 { &known } else { &telling })
                .unwrap();
            bench.card.write(offset, random.u32(..) >> random.u32(..32));
            bench.card.read(offset);
            frame[random.usize(12..42)] = random.u8(..);
            bench.card.receive(&frame[..random.usize(..=frame.len())]);

            let (ip, l4, len) = (random.u32(..64), random.u32(..64), random.u32(..400));
            let context = [
                14 << 9 | ip,
                0,
                0x2020_0000 | random.u32(..8) << 10,
                random.u32(..200) << 16 | l4 << 8,
            ];
            let segment = random.u32(..2);
            let payload = len.wrapping_sub(segment * (14 + ip + l4));
            let command = DATA | EOP | RS | segment << 31 | random.u32(..2) << 30 | len;
            bench.write(&[(0x6028, 0), (TDH, 0), (TDT, 0), (0x6028, ENABLE)]);
            bench.submit(&[
                context,
                [TX_BUFFER, 0, command, payload << 14 | random.u32(..4) << 8],
            ]);
            bench.sent();
        }
    }
}
