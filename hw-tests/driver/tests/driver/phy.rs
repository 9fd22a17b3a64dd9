//! The copper PHY, the link's speed, and loopback.

use usnet_ixgbe::{Alarm, Link, Speed};
use usnet_ixgbe_slot::model::{Fault, Kind};

use crate::bench::{Bench, copper_slots, every_slot, slot, small};
use crate::probe::Probe;

const MSCA: u32 = 0x425C;
const MSRWD: u32 = 0x4260;
const AUTOC: u32 = 0x42A0;
const MACC: u32 = 0x4330;

/// Each write to the PHY: the device, the register and the value.
fn mdio_writes(probe: &Probe) -> Vec<(u32, u32, u32)> {
    let commands = probe.values(MSCA).into_iter();
    let writes = commands.filter(|command| command >> 26 & 3 == 1);
    (writes.zip(probe.values(MSRWD)))
        .map(|(command, value)| (command >> 16 & 0x1F, command & 0xFFFF, value))
        .collect()
}

#[test]
fn each_phy_advertises_10g_1g_and_100m_and_keeps_its_other_bits() {
    let power = (30, 0, 0x0400);
    let own = [
        vec![power, (7, 0xC400, 0x8C00)],
        vec![power, (7, 0xC400, 0x8000)],
        vec![(7, 0x17, 0x4C00)],
    ];
    for (slot, mut expected) in copper_slots(|_| {}).into_iter().zip(own) {
        let probe = Probe::new(slot);
        probe.force(MSRWD, 0xFFFF_0000, 0x0C00_0000);
        probe.start();
        expected.extend([(7, 0x20, 0x1C00), (7, 0x10, 0x0D00), (7, 0, 0x0E00)]);
        assert_eq!(mdio_writes(&probe), expected);
    }
}

#[test]
fn the_second_ports_phy_is_found_and_is_set_up_again_after_a_reset() {
    for slot in copper_slots(|spec| (spec.port, spec.partner) = (1, None)) {
        let probe = Probe::new(slot);
        let mut bench = probe.start();
        assert_eq!(bench.card.alarm(), None);
        let at_start = mdio_writes(&probe).len();
        bench.raise_cause(28);
        bench.card.upkeep().unwrap();
        assert!(at_start > 0 && mdio_writes(&probe).len() == 2 * at_start);
    }
}

#[test]
fn a_phy_that_does_not_answer_is_tried_every_two_seconds() {
    for is_loopback in [false, true] {
        let probe = Probe::on(Kind::X540);
        if !is_loopback {
            probe.card().inject(Fault::LeftDark);
        }
        probe.force(MSRWD, u32::MAX, 0);
        let mut bench = probe.start_with(|config| config.loopback = is_loopback);
        bench.run_for(5);
        assert_eq!(
            probe.notes().matches("cannot set up the link yet").count(),
            3
        );
        assert_eq!(bench.card.link(), Link::Down);
        probe.distort(|_, value| value);
        bench.run_for(2);
        assert!(bench.card.link().is_up());
    }
}

#[test]
fn only_the_x550_has_speeds_between_1g_and_10g() {
    const LINKS: u32 = 0x42A4;
    // Bits 30 to 27: up, two for the speed, and "not a standard speed".
    for (kind, bits, text) in [
        (Kind::X550, 0b1111, "up at 2500 Mbit/s"),
        (Kind::X550, 0b1011, "up at 5000 Mbit/s"),
        (Kind::X540, 0b1111, "up at 10000 Mbit/s"),
        (Kind::X540, 0b1011, "up at 100 Mbit/s"),
        (Kind::X540, 0b1000, "down"),
        (Kind::X540, 0b0110, "down"),
    ] {
        let probe = Probe::on(kind);
        probe.force(LINKS, u32::MAX, bits << 27);
        assert_eq!(probe.start().card.link().to_string(), text);
    }
}

#[test]
fn overheating_is_logged_once_even_if_the_82599s_alarm_is_missed() {
    const EICS: u32 = 0x808;
    for slot in copper_slots(|_| {}) {
        let probe = Probe::new(slot);
        probe.force(EICS, 1 << 24, 0);
        let mut bench = probe.start();
        bench.run_for(1);
        bench.model.inject(Fault::Overheat);
        bench.run_for(3);
        assert_eq!(probe.notes().matches("has overheated").count(), 1);
    }
}

#[test]
fn an_alarm_counts_even_if_the_link_is_still_up() {
    for (slot, cause) in copper_slots(|_| {}).into_iter().zip([23, 23, 24]) {
        let probe = Probe::new(slot);
        let mut bench = probe.start();
        bench.run_for(1);
        probe.force(MSRWD, 1 << 19, u32::MAX);
        let accesses = probe.values(MSCA).len();
        bench.run_for(1);
        assert_eq!(probe.values(MSCA).len(), accesses, "the PHY is polled");
        bench.raise_cause(cause);
        bench.card.upkeep().unwrap();
        assert_eq!(bench.card.alarm(), Some(Alarm::Overheated));
    }
}

#[test]
fn only_the_82599_10gbase_t_asks_its_phy_why_the_link_went_down() {
    for (slot, asks) in every_slot(|_| {}).into_iter().zip([0, 0, 0, 0, 0, 1]) {
        let probe = Probe::new(slot);
        let mut bench = probe.start();
        bench.run_for(1);
        probe.forget_writes();
        bench.model.set_partner(None);
        bench.run_for(1);
        assert_eq!(probe.values(MSCA).len().min(1), asks);
    }
}

#[test]
fn loopback_forces_the_link_up_until_shutdown() {
    for slot in every_slot(|spec| spec.partner = None) {
        let probe = Probe::new(slot);
        let bench = probe.start_with(|config| config.loopback = true);
        assert_eq!(bench.card.link(), Link::Up(Speed::G10));
        assert!(probe.card().link().is_some());
        drop(bench);
        assert_eq!(probe.card().link(), None);

        let bench = probe.start();
        probe.forget_writes();
        drop(bench);
        assert!(probe.values(AUTOC).is_empty() && probe.values(MACC).is_empty());
    }
}

#[test]
fn a_link_that_a_killed_self_test_forced_up_is_let_go() {
    for kind in [Kind::Cx4, Kind::X540] {
        let (slot, mut config) = (slot(kind, |spec| spec.partner = None), small());
        config.loopback = true;
        std::mem::forget(Bench::with(&slot, &config));
        assert_eq!(Bench::on(&slot).card.link(), Link::Down, "{kind:?}");
    }
}

#[test]
fn a_link_mode_is_set_by_a_restart_in_another() {
    const BACKPLANE: u32 = 0xC000_8280;
    const FORCED_UP: u32 = 0xC000_2281;
    let probe = Probe::on(Kind::Backplane);
    probe.start_with(|config| config.loopback = true);
    let steps = [FORCED_UP, BACKPLANE].map(|mode| [mode, mode ^ 0x9000, mode | 0x1000]);
    assert_eq!(probe.values(AUTOC), steps.as_flattened());
    assert!(!probe.notes().contains("going on"));
}
