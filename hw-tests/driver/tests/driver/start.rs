//! Start-up and shutdown.

use std::sync::Arc;
use std::time::Duration;

use usnet_ixgbe::{Card, Config, Device, Error, Link, Pool};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{Fault, Kind};

use crate::bench::{Bench, every_slot, slot, small};

/// Nothing is mapped, and the card has no way to reach memory.
#[track_caller]
fn assert_released(slot: &Slot) {
    assert!(!slot.card().is_bus_master());
    assert_eq!(slot.card().mappings(), 0);
    slot.card().assert_clean();
}

#[test]
fn every_kind_starts_on_either_port_and_leaves_nothing_behind() {
    let on_port = |port| every_slot(|spec| (spec.port, spec.lesm) = (port, port == 1));
    for slot in [0, 1].into_iter().flat_map(on_port) {
        let mut bench = Bench::on(&slot);
        assert_eq!(bench.card.mac(), [0x02, 0x00, 0x00, 0x82, 0x59, 0x90]);
        bench.assert_passes_traffic();
        drop(bench);
        assert_released(&slot);
    }
}

#[test]
fn other_devices_are_refused_by_name_and_untouched() {
    for (id, name) in [
        (0x1558, "8086:1558 (Intel 82599 QSFP+)"),
        (0x10C6, "Intel 82598"),
        (0x15AD, "Intel X552"),
        (0x152E, "virtual function under Hyper-V"),
        (0x1572, "8086:1572 (not an ixgbe card)"),
    ] {
        let slot = slot(Kind::Sfp, |spec| spec.device_id = id);
        let error = Card::start(slot.clone(), &small()).err().unwrap();
        assert!(error.to_string().contains(name), "{error}");
        assert_eq!(slot.card().accesses(), 0);
    }
}

#[test]
fn impossible_settings_are_refused() {
    let refusal = |adjust: fn(&mut Config)| {
        let mut config = small();
        adjust(&mut config);
        Card::start(slot(Kind::Sfp, |_| {}), &config)
            .err()
            .unwrap()
            .to_string()
    };
    assert!(refusal(|config| config.queues = 17).contains("from 1 to 16, not 17"));
    assert!(refusal(|config| config.mtu = 9001).contains("MTU"));
    assert!(refusal(|config| config.rx_ring = 100).contains("power of two"));
    assert!(refusal(|config| config.filters.unicast = vec![[2; 6]; 128]).contains("127"));
    assert!(Pool::new(slot(Kind::Sfp, |_| {}).dma_space(), usize::MAX).is_err());
}

#[test]
fn a_thousand_starts_on_a_busy_wire_all_pass_traffic() {
    let slot = slot(Kind::Backplane, |_| {});
    slot.card().inject(Fault::BusyWire);
    for _ in 0..1000 {
        Bench::on(&slot).assert_passes_traffic();
    }
}

#[test]
fn starts_on_a_card_that_a_killed_driver_left_running() {
    for slot in every_slot(|_| {}) {
        std::mem::forget(Bench::on(&slot));
        slot.card().inject(Fault::StaleSemaphores);
        Bench::on(&slot).assert_passes_traffic();
    }
}

#[test]
fn dma_that_does_not_end_costs_a_second_reset() {
    let slot = slot(Kind::Sfp, |_| {});
    slot.card().inject(Fault::MasterDisableStuck);
    let mut bench = Bench::on(&slot);
    assert_eq!(slot.card().resets(), 2);
    bench.assert_passes_traffic();
}

#[test]
fn a_reset_waits_for_completions_as_long_as_the_bus_allows_them() {
    const DEVICE_CONTROL_2: usize = 0xC8;
    for (range, millis) in [
        (0, 160),
        (6, 215),
        (9, 600),
        (10, 2200),
        (13, 8500),
        (14, 35_000),
    ] {
        let slot = slot(Kind::Sfp, |_| {});
        slot.card().write_config(DEVICE_CONTROL_2, &[range]);
        slot.card()
            .inject(Fault::SlowCompletions(Duration::from_millis(millis)));
        Bench::on(&slot).assert_passes_traffic();
    }
}

#[test]
fn a_card_that_is_slow_after_a_reset_is_waited_for() {
    for fault in [Fault::SlowNvm, Fault::SlowDma] {
        for slot in every_slot(|_| {}) {
            slot.card().inject(fault(Duration::from_millis(900)));
            Bench::on(&slot).assert_passes_traffic();
            slot.card().inject(fault(Duration::from_secs(2)));
            assert!(refusal(&slot).contains("timed out"));
        }
    }
}

#[track_caller]
fn refusal(slot: &Arc<Slot>) -> String {
    let error = Card::start(slot.clone(), &small()).err().unwrap();
    assert_released(slot);
    error.to_string()
}

#[test]
fn a_damaged_nvm_is_refused_wherever_the_checksum_covers_it() {
    // A word, and whether the 82599, X540 and X550 cover it.
    for (word, covered) in [
        (0x00, [true, true, true]),
        (0x3F, [true, true, true]),
        (0x41, [false, false, true]),
        (0x204, [false, false, true]),
        (0x304, [true, true, true]),
        (0x305, [false, false, false]),
        (0x401, [true, false, false]),
        (0x501, [true, false, false]),
        (0x623, [false, false, true]),
        (0x624, [false, false, false]),
        (0x807, [false, false, true]),
        (0x901, [true, true, true]),
    ] {
        for (kind, is_covered) in [Kind::Cx4, Kind::X540, Kind::X550].into_iter().zip(covered) {
            let slot = slot(kind, |_| {});
            slot.card().inject(Fault::CorruptNvm(word));
            if is_covered {
                assert!(refusal(&slot).contains("wrong checksum"));
            } else {
                Bench::on(&slot);
            }
        }
    }
}

#[test]
fn an_x550_whose_firmware_is_in_recovery_mode_is_refused_before_a_reset() {
    let slot = slot(Kind::X550, |_| {});
    slot.card().inject(Fault::FirmwareRecovery);
    assert!(refusal(&slot).contains("recovery mode"));
    assert_eq!(slot.card().resets(), 0);
}

#[test]
fn an_x550_whose_firmware_falls_silent_is_still_stopped() {
    let slot = slot(Kind::X550, |_| {});
    let bench = Bench::on(&slot);
    slot.card().inject(Fault::FirmwareSilent);
    drop(bench);
    assert_eq!(slot.card().resets(), 2);
    assert!(refusal(&slot).contains("firmware to answer"));
}

#[test]
fn too_few_vectors_are_refused_with_the_numbers() {
    let error = refusal(&slot(Kind::Sfp, |spec| spec.vectors = 1));
    assert!(
        error.contains("needs 2 MSI-X vectors, but only 1"),
        "{error}"
    );
    Bench::on(&slot(Kind::Sfp, |spec| spec.vectors = 2)).assert_passes_traffic();
}

#[test]
fn queues_that_outlive_the_card_are_inert() {
    let slot = slot(Kind::Sfp, |_| {});
    let (card, mut queues) = Card::start(slot.clone(), &small()).unwrap();
    drop(card);
    let (queue, accesses) = (&mut queues[0], slot.card().accesses());
    let packet = queue.pool.take(60).unwrap();
    let mut batch = [queue.pool.take(60).unwrap()].into();
    assert_eq!(queue.tx.send(&mut queue.pool, &mut batch), 0);
    assert_eq!(queue.rx.receive(&mut queue.pool, &mut batch, 32), 0);
    assert!(queue.rx.arm());
    assert_eq!(slot.card().accesses(), accesses);

    drop(queues);
    assert_eq!(slot.card().mappings(), 1, "a packet keeps its pool mapped");
    drop(packet);
    assert_released(&slot);
}

#[test]
fn a_card_that_vanishes_at_any_moment_is_reported_gone() {
    let run = |slot: &Arc<Slot>| {
        let (mut card, _queues) = Card::start(slot.clone(), &small())?;
        let outcome = card.upkeep();
        assert_eq!(outcome.is_err(), card.link() == Link::Failed);
        outcome.map(|()| slot.card().accesses())
    };
    for kind in [Kind::Sfp, Kind::X550] {
        let healthy = slot(kind, |_| {});
        let before_shutdown = run(&healthy).unwrap();
        let total = healthy.card().accesses();
        // Densely at first, where the sequence changes fastest.
        for accesses in (0..60).chain((60..total).step_by(usize::try_from(total / 150).unwrap())) {
            let slot = slot(kind, |_| {});
            slot.card().inject(Fault::GoneAfter(accesses));
            let started = slot.now();
            match run(&slot) {
                Err(Error::Gone) => {}
                Ok(_) => assert!(accesses >= before_shutdown, "missed at access {accesses}"),
                Err(error) => panic!("at access {accesses}: {error}"),
            }
            assert!((slot.now() - started).as_secs() < 2);
            assert_released(&slot);
        }
    }
}
