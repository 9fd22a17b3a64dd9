//! Start-up and shutdown.

use std::sync::Arc;
use std::time::Duration;

use usnet_ixgbe::{Card, Config, Device, Error, Link, Pool, identify};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{Fault, Kind};
use usnet_vfio::PciId;

use crate::bench::{Bench, assert_has, every_slot, slot, small};
use crate::probe::Probe;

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
        assert!(!bench.card.must_list_groups());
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
        (0x154F, "Intel 82599 LS"),
        (0x15C4, "Intel X553"),
        (0x57B0, "Intel E610"),
        (0x15C5, "virtual function of an X552 or X553"),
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
fn a_device_id_means_something_only_for_intel() {
    for (vendor, device, name) in [
        (0x8086, 0x10FB, "82599 SFP+"),
        (0x8086, 0x10F8, "82599 backplane"),
        (0x8086, 0x10F9, "82599 CX4"),
        (0x8086, 0x1560, "X540 copper"),
        (0x15B3, 0x10FB, "not an ixgbe card"),
        (0x15B3, 0x1558, "not an ixgbe card"),
    ] {
        let text = match identify(PciId { vendor, device }) {
            Ok(model) => model.to_string(),
            Err(refusal) => refusal.to_string(),
        };
        assert_has(&text, &[name]);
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
    assert!(refusal(|config| config.spare_pages = 31).contains("from 32 to 1048576"));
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
fn completions_that_never_come_are_given_up_soon_after_their_timeout() {
    const DEVICE_CONTROL_2: usize = 0xC8;
    const GCR_EXT: u32 = 0x11050;
    for (fault, control, millis) in [
        (Fault::MasterDisableStuck, 0x0E, 0),
        (Fault::SlowCompletions(Duration::MAX), 0x00, 88),
        (Fault::SlowCompletions(Duration::MAX), 0x1A, 2200),
    ] {
        let probe = Probe::on(Kind::Cx4);
        probe.card().write_config(DEVICE_CONTROL_2, &[control]);
        probe.card().inject(fault);
        let started = probe.now();
        probe.try_start().unwrap();
        assert_eq!(probe.values(GCR_EXT), [1 << 30, 0]);
        // Master disable has had its 80 ms first.
        let waited = (probe.writes_to(GCR_EXT)[0].time - started).as_millis() - 80;
        assert!(
            (millis..millis * 17 / 16 + 20).contains(&waited),
            "{waited}"
        );
    }
}

#[test]
fn a_reset_that_does_not_end_is_reported() {
    const CTRL: u32 = 0;
    for bit in [3, 26] {
        let probe = Probe::on(Kind::Cx4);
        probe.force(CTRL, 1 << bit, u32::MAX);
        assert_has(&probe.refusal(), &["the reset to end"]);
    }
}

#[test]
fn a_long_wait_neither_spins_nor_overshoots() {
    let slot = slot(Kind::Cx4, |_| {});
    let run = |millis| {
        let (started, accesses) = (slot.now(), slot.card().accesses());
        (slot.card()).inject(Fault::SlowNvm(Duration::from_millis(millis)));
        let _bench = Bench::on(&slot);
        (slot.now() - started, slot.card().accesses() - accesses)
    };
    let (usual, slow) = (run(0), run(750));
    assert!(slow.0 - usual.0 < Duration::from_millis(780));
    assert!(slow.1 < usual.1 + 50);
}

#[test]
fn an_error_of_the_firmware_is_logged_with_its_number() {
    const FWSM: u32 = 0x10148;
    let probe = Probe::on(Kind::X540);
    drop(probe.start());
    assert!(!probe.notes().contains("reports error"));
    probe.force(FWSM, 0x21 << 19, u32::MAX);
    drop(probe.start());
    assert_has(&probe.notes(), &["firmware reports error 33\n"]);
}

#[test]
fn the_x550s_firmware_is_asked_to_turn_receive_off() {
    const FLEX_MNG: u32 = 0x15800;
    const FWSTS: u32 = 0x15F0C;
    let probe = Probe::on(Kind::X550);
    let bench = probe.start();
    assert!(!probe.values(FLEX_MNG).contains(&0xFF00_01DE));
    probe.forget_writes();
    drop(bench);
    assert_eq!(probe.values(FLEX_MNG), [0xFF00_01DE]);
    assert_eq!(probe.values(FWSTS), [1 << 9]);
}

#[test]
fn the_x550s_firmware_has_answered_only_when_it_says_so_and_is_idle() {
    const HICR: u32 = 0x15F00;
    for (bit, state) in [(1, 0), (2, 2), (4, 0)] {
        let probe = Probe::on(Kind::X550);
        probe.force(HICR, bit, state);
        assert_has(&probe.refusal(), &["firmware to answer"]);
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
pub(crate) fn refusal(slot: &Arc<Slot>) -> String {
    let error = Card::start(slot.clone(), &small()).err().unwrap();
    assert_released(slot);
    error.to_string()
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
