//! The 82599's SFP+ cage, step by step.

use std::sync::Arc;

use usnet_ixgbe::Alarm;
use usnet_ixgbe_slot::model::{Fault, Kind, Module};

use crate::bench::{Bench, assert_has, slot};
use crate::probe::Probe;

const ESDP: u32 = 0x20;
const LASER_OFF: u32 = 1 << 3;
const RATE_10G: u32 = 1 << 5;
const I2CCTL: u32 = 0x28;
const AUTOC: u32 = 0x42A0;

/// A cage with no cable in it.
fn dark(module: Option<Module>) -> Arc<Probe> {
    Probe::new(slot(Kind::Sfp, |spec| {
        (spec.module, spec.partner) = (module, None)
    }))
}

#[test]
fn a_module_is_known_by_the_standards_that_it_claims() {
    /// The offset and value of each byte that makes a claim.
    type Page = &'static [(u8, u8)];
    let claims: [(&str, &[Page]); 5] = [
        ("a direct-attach cable", &[&[(8, 0x04)]]),
        (
            "a 1G/10G module",
            &[&[(3, 0x10), (6, 0x01)], &[(3, 0x20), (6, 0x02)]],
        ),
        (
            "a 10G module",
            &[
                &[(3, 0x20)],
                &[(3, 0x40)],
                &[(3, 0x10), (6, 0x02)],
                &[(8, 0x08), (60, 0x04)],
            ],
        ),
        ("a 1G module", &[&[(6, 0x02)], &[(6, 0x08)], &[(6, 0x40)]]),
        (
            "a module of unknown type",
            &[
                &[(3, 0x0F), (6, 0x04)],
                &[(8, 0x08), (60, 0x01)],
                &[(60, 0x04)],
            ],
        ),
    ];
    for (description, pages) in claims {
        for page in pages {
            let probe = dark(Some(Module::Nonstandard));
            for &(offset, value) in *page {
                probe.card().inject(Fault::ModuleByte(offset, value));
            }
            probe.start();
            assert_has(&probe.notes(), &[&format!("found {description},")]);
        }
    }
}

#[test]
fn a_modules_identifier_is_read_five_times_before_rubbish_is_believed() {
    for (reads, alarm) in [(4, None), (5, Some(Alarm::NotSfp(0x5A)))] {
        let probe = Probe::on(Kind::Sfp);
        probe.card().inject(Fault::RubbishModuleReads(reads));
        assert_eq!(probe.start().card.alarm(), alarm);
    }
}

#[test]
fn an_empty_cage_is_asked_every_two_seconds_and_its_bus_left_idle() {
    const CLOCK: u32 = 1 << 1;
    const DATA: u32 = 1 << 3;
    let probe = dark(None);
    let mut bench = probe.start();
    probe.forget_writes();
    bench.run_for(1);
    assert_eq!(probe.values(I2CCTL), []);
    bench.run_for(1);
    let lines = probe.values(I2CCTL);
    let falls = lines
        .windows(2)
        .filter(|pair| pair[0] & !pair[1] & CLOCK != 0);
    assert_eq!(falls.count(), 1 + 9 + 9, "start, address and bus clear");
    assert_eq!(lines.last().unwrap() & (CLOCK | DATA), CLOCK | DATA);
}

#[test]
fn a_module_is_noticed_by_its_pin_on_a_board_without_the_interrupt() {
    const EICS: u32 = 0x808;
    let probe = dark(None);
    probe.force(EICS, 1 << 26, 0);
    let mut bench = probe.start();
    bench.model.set_module(Some(Module::Sr));
    bench.card.upkeep().unwrap();
    assert_eq!(bench.model.analogue_settings(), Some(5));
}

#[test]
fn a_module_of_one_speed_is_left_alone_while_it_has_no_link() {
    let probe = dark(Some(Module::Sr));
    let mut bench = probe.start();
    probe.forget_writes();
    bench.run_for(5);
    assert!(
        [ESDP, I2CCTL, AUTOC]
            .iter()
            .all(|&at| probe.values(at).is_empty())
    );
}

#[test]
fn a_dual_speed_module_tries_each_speed_briefly_and_then_at_length() {
    let probe = dark(Some(Module::DualSpeed));
    probe.start().run_for(28);
    let mut rates = probe.writes_to(ESDP);
    rates.dedup_by_key(|write| write.value & RATE_10G);
    let dwells = rates.windows(2).map(|pair| {
        let seconds = (pair[1].time - pair[0].time).as_secs();
        (pair[0].value & RATE_10G != 0, seconds)
    });
    let expected = [
        (true, 1),
        (false, 1),
        (true, 9),
        (false, 3),
        (true, 9),
        (false, 3),
    ];
    assert_eq!(Vec::from_iter(dwells), expected);
}

#[test]
fn a_dual_speed_link_that_drops_gets_time_at_its_speed() {
    let probe = Probe::new(slot(Kind::Sfp, |spec| {
        spec.module = Some(Module::DualSpeed)
    }));
    let mut bench = probe.start();
    bench.run_for(5);
    probe.forget_writes();
    bench.model.set_partner(None);
    bench.card.upkeep().unwrap();
    assert_eq!(probe.values(ESDP), []);
}

#[test]
fn the_laser_blinks_unless_a_management_controllers_traffic_passes() {
    const FWSM: u32 = 0x10148;
    const MANC: u32 = 0x5820;
    const FACTPS: u32 = 0x10150;
    for (mode, receives, is_gated, blinks) in [
        (2, true, false, false),
        (3, true, false, true),
        (2, false, false, true),
        (2, true, true, true),
    ] {
        let probe = dark(Some(Module::DualSpeed));
        probe.distort(move |offset, value| match offset {
            FWSM => value | mode << 1,
            MANC => u32::from(receives) << 17,
            FACTPS => u32::from(is_gated) << 29,
            _ => value,
        });
        probe.start();
        let pins = probe.values(ESDP);
        assert_eq!(pins.iter().any(|pins| pins & LASER_OFF != 0), blinks);
        assert_eq!(pins.last().unwrap() & LASER_OFF, 0);
    }
}

#[test]
fn under_a_veto_a_module_is_read_only_without_link_and_keeps_its_speed() {
    let lit = Probe::on(Kind::Sfp);
    for (probe, has_link) in [(lit, true), (dark(Some(Module::DualSpeed)), false)] {
        probe.card().inject(Fault::Managed);
        probe.start().run_for(5);
        assert_eq!(probe.values(I2CCTL).is_empty(), has_link);
        assert_eq!(probe.values(ESDP), []);
    }
}

#[test]
fn link_in_an_empty_cage_is_believed_if_the_board_has_no_crosstalk() {
    let slot = slot(Kind::Sfp, |spec| spec.module = None);
    slot.card().inject(Fault::Crosstalk);
    slot.card().inject(Fault::NvmWord(0x2C, 1 << 7));
    assert!(Bench::on(&slot).card.link().is_up());
}
