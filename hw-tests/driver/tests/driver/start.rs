//! Start-up and shutdown.

use usnet_ixgbe::{Card, Config, Device, Error, Link, Pool};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{Fault, Kind};

use crate::bench::{Bench, slot, small};

/// Nothing is mapped, and the card has no way to reach memory.
#[track_caller]
fn assert_released(slot: &Slot) {
    assert!(!slot.card().is_bus_master());
    assert_eq!(slot.card().mappings(), 0);
    slot.card().assert_clean();
}

#[test]
fn every_kind_starts_on_either_port_and_leaves_nothing_behind() {
    for (kind, port) in Kind::ALL
        .into_iter()
        .flat_map(|kind| [(kind, 0), (kind, 1)])
    {
        let slot = slot(kind, |spec| (spec.port, spec.lesm) = (port, port == 1));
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
        (0x10ED, "virtual function"),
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
    for kind in Kind::ALL {
        let slot = slot(kind, |_| {});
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
    let run = |slot: &std::sync::Arc<Slot>| {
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
