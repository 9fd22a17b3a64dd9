//! The semaphores, which a port shares with its sibling and the firmware.

use std::time::Duration;

use usnet_ixgbe::{Device, Family, identify};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{Fault, Kind, Module};

use crate::bench::{Bench, every_slot, every_spec};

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
