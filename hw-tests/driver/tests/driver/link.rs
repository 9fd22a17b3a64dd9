//! Link, modules and PHYs.

use std::time::Duration;

use usnet_ixgbe::{Alarm, Device, Link, Speed};
use usnet_ixgbe_slot::model::{self, Fault, Kind, Module};

use crate::bench::{Bench, copper_slots, every_slot, is_readable, slot, small};
use crate::frames::raw;

#[test]
fn start_up_does_not_wait_for_a_slow_link() {
    for slot in every_slot(|spec| spec.link_delay = Duration::from_secs(8)) {
        let started = slot.now();
        let mut bench = Bench::on(&slot);
        assert!(slot.now() - started < Duration::from_secs(1));
        assert_eq!(bench.card.link(), Link::Down);
        bench.run_for(9);
        bench.assert_passes_traffic();
    }
}

#[test]
fn without_link_frames_are_counted_and_a_change_interrupts() {
    let mut bench = Bench::on(&slot(Kind::Sfp, |spec| spec.partner = None));
    let free = bench.free_pages();
    assert_eq!(bench.offer(&vec![raw([2; 6], 0, 60); 5]), 0);
    bench.run_for(60);
    let stats = bench.card.stats();
    assert_eq!((stats.tx_link_down, stats.resets), (5, 0));
    assert_eq!(bench.free_pages(), free);

    for partner in [Some(model::Speed::G10), None, Some(model::Speed::G10)] {
        assert!(!is_readable(&bench.card));
        bench.model.set_partner(partner);
        assert!(is_readable(&bench.card));
        bench.card.upkeep().unwrap();
        assert_eq!(bench.card.link().is_up(), partner.is_some());
    }
    assert_eq!(bench.card.stats().link_changes, 3);
    bench.assert_passes_traffic();
}

#[test]
fn each_module_gets_its_settings_and_speed() {
    for port in [0, 1] {
        for (module, settings, partner, speed) in [
            (Module::DirectAttach, 3, model::Speed::G10, Speed::G10),
            (Module::ActiveCable, 5, model::Speed::G10, Speed::G10),
            (Module::Sr, 5, model::Speed::G10, Speed::G10),
            (Module::Er, 5, model::Speed::G10, Speed::G10),
            (Module::Bx, 5, model::Speed::G1, Speed::G1),
            (Module::Sx, 5, model::Speed::G1, Speed::G1),
            (Module::DualSpeed, 5, model::Speed::G10, Speed::G10),
            (Module::DualSpeed, 5, model::Speed::G1, Speed::G1),
        ] {
            let mut bench = Bench::on(&slot(Kind::Sfp, |spec| {
                (spec.port, spec.module, spec.partner) = (port, Some(module), Some(partner));
            }));
            bench.run_for(2);
            assert_eq!(bench.card.link(), Link::Up(speed), "{module:?}");
            assert_eq!(bench.card.alarm(), None);
            assert_eq!(
                bench.model.analogue_settings(),
                Some(settings + u16::from(port))
            );
            bench.assert_passes_traffic();
        }
    }
}

#[test]
fn a_dual_speed_module_follows_a_slow_partner_that_changes_speed() {
    let mut bench = Bench::on(&slot(Kind::Sfp, |spec| {
        (spec.module, spec.link_delay) = (Some(Module::DualSpeed), Duration::from_secs(2));
    }));
    for (partner, speed) in [
        (model::Speed::G10, Speed::G10),
        (model::Speed::G1, Speed::G1),
        (model::Speed::G10, Speed::G10),
    ] {
        bench.model.set_partner(Some(partner));
        bench.run_for(15);
        assert_eq!(bench.card.link(), Link::Up(speed));
    }
    assert_eq!(bench.card.stats().link_changes, 5);
}

#[test]
fn third_party_optics_plugged_into_a_dark_port_come_up() {
    let slot = slot(Kind::Sfp, |spec| spec.module = None);
    slot.card().inject(Fault::LeftDark);
    let mut bench = Bench::on(&slot);
    bench.run_for(5);
    assert_eq!(bench.card.link(), Link::Down);

    bench.model.inject(Fault::RubbishModuleReads(2));
    bench.model.set_module(Some(Module::ThirdPartySr));
    assert!(is_readable(&bench.card));
    bench.card.upkeep().unwrap();
    assert_eq!(bench.model.analogue_settings(), Some(5));
    bench.assert_passes_traffic();

    // Swapped between two looks, so that only the interrupt tells.
    bench.model.set_module(Some(Module::DirectAttach));
    bench.run_for(1);
    assert_eq!(bench.model.analogue_settings(), Some(3));
    assert_eq!(bench.card.stats().resets, 0);
}

#[test]
fn crosstalk_in_an_empty_cage_is_not_link() {
    let slot = slot(Kind::Sfp, |spec| spec.module = None);
    slot.card().inject(Fault::Crosstalk);
    assert_eq!(Bench::on(&slot).card.link(), Link::Down);
}

#[test]
fn copper_that_linux_powered_down_negotiates_each_speed() {
    for (partner, speed) in [
        (model::Speed::G10, Speed::G10),
        (model::Speed::G1, Speed::G1),
        (model::Speed::M100, Speed::M100),
    ] {
        for slot in copper_slots(|spec| spec.partner = Some(partner)) {
            slot.card().inject(Fault::LeftDark);
            assert_eq!(Bench::on(&slot).card.link(), Link::Up(speed));
        }
    }
}

#[test]
fn loopback_powers_the_phy() {
    for kind in [Kind::X540, Kind::X550] {
        let (slot, mut config) = (slot(kind, |_| {}), small());
        slot.card().inject(Fault::LeftDark);
        config.loopback = true;
        drop(Bench::with(&slot, &config));
        assert_eq!(slot.card().link(), Some(model::Speed::G10));
    }
}

#[test]
fn overheating_is_reported_until_the_link_is_back() {
    for slot in copper_slots(|_| {}) {
        let mut bench = Bench::on(&slot);
        bench.run_for(1);
        assert_eq!(bench.card.alarm(), None);
        bench.model.inject(Fault::Overheat);
        bench.run_for(5);
        assert_eq!(bench.card.link(), Link::Down);
        assert_eq!(bench.card.alarm(), Some(Alarm::Overheated));

        bench.model.inject(Fault::GoneAfter(0));
        bench.card.upkeep().unwrap_err();
        bench.model.inject(Fault::Returned);
        bench.run_for(3);
        assert_eq!(bench.card.alarm(), None);
    }
}

#[test]
fn the_82599s_phy_is_asked_whether_it_has_overheated() {
    let slot = copper_slots(|_| {}).pop().unwrap();
    let mut bench = Bench::on(&slot);
    bench.model.set_partner(None);
    bench.raise_cause(24);
    bench.run_for(1);
    assert_eq!(bench.card.alarm(), None);
    drop(bench);
    slot.card().inject(Fault::Overheat);
    assert_eq!(Bench::on(&slot).card.alarm(), Some(Alarm::Overheated));
}

#[test]
fn odd_modules_are_reported_until_they_are_replaced() {
    let mut bench = Bench::new(Kind::Sfp);
    for (module, alarm, is_up) in [
        (Some(Module::NotSfp), Some(Alarm::NotSfp(0x0D)), false),
        (None, None, false),
        (Some(Module::Nonstandard), Some(Alarm::UnknownModule), true),
        (Some(Module::Sr), None, true),
    ] {
        bench.model.set_module(module);
        bench.run_for(5);
        assert_eq!(
            (bench.card.alarm(), bench.card.link().is_up()),
            (alarm, is_up)
        );
    }
}

#[test]
fn a_module_that_starts_slowly_is_looked_at_again() {
    let slot = slot(Kind::Sfp, |spec| spec.module = Some(Module::Sr));
    slot.card().inject(Fault::RubbishModuleReads(12));
    let mut bench = Bench::on(&slot);
    assert_eq!(bench.model.analogue_settings(), None);
    bench.run_for(5);
    assert_eq!(
        (bench.model.analogue_settings(), bench.card.alarm()),
        (Some(5), None)
    );
}

#[test]
fn a_link_that_the_nvm_disables_is_enabled() {
    for kind in [Kind::Sfp, Kind::Backplane] {
        let slot = slot(kind, |_| {});
        slot.card().inject(Fault::LinkDisabled);
        assert_eq!(slot.card().link(), None);
        Bench::on(&slot).assert_passes_traffic();
    }
}

#[test]
fn a_management_controller_keeps_its_link() {
    for slot in every_slot(|_| {}) {
        // The controller's link is up already; the card's rules forbid touching it.
        drop(Bench::on(&slot));
        slot.card().inject(Fault::Managed);
        let mut bench = Bench::on(&slot);
        bench.run_for(3);
        bench.assert_passes_traffic();
    }
}

#[test]
fn a_management_controllers_dual_speed_link_stays_at_its_speed() {
    let slot = slot(Kind::Sfp, |spec| {
        (spec.module, spec.partner) = (Some(Module::DualSpeed), Some(model::Speed::G1));
    });
    Bench::on(&slot).run_for(2);
    slot.card().inject(Fault::Managed);
    assert_eq!(Bench::on(&slot).card.link(), Link::Up(Speed::G1));
}

/// Two such drivers, back to back, would otherwise blink at each other for ever.
#[test]
fn the_partners_light_returning_is_not_a_new_module() {
    let mut bench = Bench::on(&slot(Kind::Sfp, |spec| {
        (spec.module, spec.link_delay) = (Some(Module::DualSpeed), Duration::from_millis(500));
    }));
    bench.run_for(1);
    bench.raise_cause(25);
    bench.card.upkeep().unwrap();
    assert_eq!(bench.card.link(), Link::Up(Speed::G10));
}
