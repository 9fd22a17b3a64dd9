//! The semaphores, which a port shares with its sibling and the firmware.

use std::time::Duration;

use usnet_ixgbe::{Device, Family, identify};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{Fault, Kind, Module};

use crate::bench::{Bench, assert_has, every_slot, every_spec, slot};
use crate::probe::Probe;

const SWSM: u32 = 0x10140;
const SW_FW_SYNC: u32 = 0x10160;

#[test]
fn others_get_their_time_with_a_semaphore() {
    for fault in [Fault::SiblingHolds, Fault::FirmwareHolds] {
        for slot in every_slot(|spec| spec.lesm = true) {
            let time = match identify(slot.id()).unwrap().family {
                Family::X550 => Duration::from_secs(4),
                _ => Duration::from_millis(900),
            };
            let started = slot.now();
            slot.card().inject(fault(time));
            Bench::on(&slot).assert_passes_traffic();
            assert!(slot.now() - started > time);
        }
    }
}

#[test]
fn others_get_their_time_with_the_locks() {
    for slot in every_slot(|_| {}) {
        slot.card()
            .inject(Fault::LocksHeld(Duration::from_millis(90)));
        Bench::on(&slot).assert_passes_traffic();
        assert_eq!(
            [SWSM, SW_FW_SYNC].map(|offset| slot.card().peek(offset)),
            [0, 0]
        );
    }
}

#[test]
fn a_semaphore_that_sticks_later_does_not_stop_a_recovery() {
    let forever = Duration::MAX;
    for fault in [
        Fault::StaleSemaphores,
        Fault::FirmwareHolds(forever),
        Fault::SiblingHolds(forever),
    ] {
        for slot in every_slot(|spec| spec.lesm = true) {
            let mut bench = Bench::on(&slot);
            bench.model.inject(fault);
            bench.raise_cause(28);
            bench.card.upkeep().unwrap();
            assert_eq!(bench.card.stats().resets, 1);
            bench.assert_passes_traffic();
        }
    }
}

#[test]
fn stuck_firmware_delays_a_new_module_by_seconds() {
    let mut bench = Bench::new(Kind::Sfp);
    bench.model.inject(Fault::FirmwareHolds(Duration::MAX));
    bench.model.set_module(Some(Module::Sr));
    let started = bench.slot.now();
    bench.card.upkeep().unwrap();
    assert!(bench.slot.now() - started < Duration::from_secs(3));
    assert_eq!(bench.model.analogue_settings(), Some(5));
}

#[test]
fn one_port_starts_and_stops_while_the_other_runs() {
    for spec in every_spec() {
        let slots = Slot::pair(spec).unwrap();
        let mut first = Bench::on(&slots[0]);
        let mut second = Bench::on(&slots[1]);
        assert_ne!(first.card.mac(), second.card.mac());
        first.assert_passes_traffic();
        drop(first);
        second.assert_passes_traffic();
    }
}

#[test]
fn a_port_waits_for_the_claims_that_concern_it_and_no_others() {
    for (kind, port, heeded) in [
        (Kind::Cx4, 0, &[0, 1, 3, 5, 6, 8][..]),
        (Kind::Cx4, 1, &[0, 2, 3, 5, 7, 8]),
        (Kind::X550, 0, &[0, 1, 3, 4, 5, 6, 8, 10]),
    ] {
        let delays = |bit: &u32| {
            let probe = Probe::new(slot(kind, |spec| spec.port = port));
            probe.force(SW_FW_SYNC, 1 << bit, u32::MAX);
            probe.try_start().unwrap();
            probe.notes().contains("semaphore has been held")
        };
        assert_eq!((0..=10).filter(delays).collect::<Vec<_>>(), heeded);
    }
}

#[test]
fn a_killed_drivers_claims_are_released_for_the_firmware() {
    for slot in every_slot(|_| {}) {
        slot.card().inject(Fault::StaleSemaphores);
        let bench = Bench::on(&slot);
        // What is left is the claim on the other port's PHY.
        assert_eq!(bench.model.peek(SW_FW_SYNC), 1 << 2);
    }
}

#[test]
fn a_lock_that_cannot_be_broken_stops_start_up() {
    for (kind, register, lock, state) in [
        (Kind::Cx4, SWSM, 1, 1),
        (Kind::Cx4, SWSM, 2, 0),
        (Kind::X540, SW_FW_SYNC, 1 << 31, 1 << 31),
    ] {
        let probe = Probe::on(kind);
        probe.force(register, lock, state);
        assert_has(&probe.refusal(), &["the lock on the card's semaphores"]);
    }
}
