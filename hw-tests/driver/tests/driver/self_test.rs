//! The self-test, and what its report holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use usnet_ixgbe::Device;
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{Fault, Kind, Module, Spec};

use crate::bench::{assert_has, every_slot, slot, spec};

/// The number of failed steps, and the report.
pub(crate) fn run(slots: &[Arc<Slot>]) -> (usize, String) {
    let ports: Vec<Arc<dyn Device>> = slots.iter().map(|slot| slot.clone() as _).collect();
    let mut out = Vec::new();
    let failures = usnet_ixgbe_self_test::run(&ports, &mut out).unwrap();
    (failures, String::from_utf8(out).unwrap())
}

#[test]
fn every_kind_of_card_passes_the_loopback_checks_and_sends_nothing() {
    for slot in every_slot(|_| {}) {
        let (failures, report) = run(std::slice::from_ref(&slot));
        assert_eq!(failures, 0, "{report}");
        assert_has(
            &report,
            &[
                &slot.id().to_string(),
                "PCIe generation 2 x8",
                "image is 0x80000389",
                "up at 10000",
            ],
        );
        assert_eq!(slot.card().transmit(|_| {}), 0);
        slot.card().assert_clean();
    }
}

#[test]
fn the_module_is_named_and_a_wrong_one_fails() {
    let (failures, report) = run(&[slot(Kind::Sfp, |spec| spec.partner = None)]);
    assert_eq!(failures, 0, "{report}");
    assert_has(
        &report,
        &[
            "\"SOFTWARE-MODULE\" made by \"Intel Corp\"",
            "the link is down",
        ],
    );

    let (failures, report) = run(&[slot(Kind::Sfp, |spec| spec.module = Some(Module::NotSfp))]);
    assert_eq!(failures, 1, "{report}");
    assert_has(&report, &["is no SFP+"]);
}

#[test]
fn a_failure_comes_with_its_step_and_the_accesses_before_it() {
    let slot = slot(Kind::X540, |_| {});
    slot.card().inject(Fault::SlowNvm(Duration::from_secs(60)));
    let (failures, report) = run(&[slot]);
    assert_eq!(failures, 2, "{report}");
    assert_has(
        &report,
        &[
            "ms: waiting for the card to load its NVM",
            "timed out",
            "write 0x00888 0xffffffff",
            "read  0x10010 0x00003500, ",
        ],
    );
}

#[test]
fn no_report_holds_the_cards_address() {
    let mut hidden = 0;
    for accesses in (300..1500).step_by(30) {
        let slot = slot(Kind::Backplane, |spec| {
            spec.mac = [0x02, 0xA1, 0xB2, 0xC3, 0xD4, 0xE5]
        });
        slot.card().inject(Fault::GoneAfter(accesses));
        let (_, report) = run(&[slot]);
        assert!(
            !report.contains("c3b2a1") && !report.contains("e5d4"),
            "{report}"
        );
        hidden += report.matches("0x05400 (private)").count();
    }
    assert!(hidden > 0);
}

#[test]
fn two_ports_without_a_cable_between_them_flood_nothing() {
    let slots = Slot::pair(spec(Kind::Backplane)).unwrap();
    let (failures, report) = run(&slots);
    assert_eq!(failures, 2, "{report}");
    assert_has(&report, &["cable the two ports to each other"]);
    assert!(slots[0].card().transmit(|_| {}) <= 50);
}

#[test]
fn two_ports_with_a_cable_are_measured_both_ways() {
    let slots = Slot::pair(Spec::new(Kind::Backplane)).unwrap();
    let (cards, is_over) = ([slots[0].card(), slots[1].card()], AtomicBool::new(false));
    let (failures, report) = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                cards[0].transmit(|frame| cards[1].receive(frame));
                cards[1].transmit(|frame| cards[0].receive(frame));
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(&slots)));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap()
    });
    assert_eq!(failures, 0, "{report}");
    assert_eq!(report.matches("frames of 64 bytes a second").count(), 2);
}
