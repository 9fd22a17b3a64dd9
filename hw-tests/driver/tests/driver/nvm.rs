//! NVMs that are damaged or unusual.

use std::sync::Arc;

use usnet_ixgbe_slot::model::{Fault, Kind};

use crate::bench::{Bench, assert_has, slot};
use crate::probe::Probe;
use crate::start::refusal;

const END: u16 = 0xFFFF;

fn programmed(kind: Kind, words: &[(u16, u16)]) -> Arc<Probe> {
    let probe = Probe::on(kind);
    for &(address, value) in words {
        probe.card().inject(Fault::NvmWord(address, value));
    }
    probe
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
fn a_section_counts_only_if_it_ends_inside_the_nvm() {
    // The NVM has 0x1000 words. Word 0xE points to a section, which the checksum leaves out.
    for (start, len, counted) in [
        (0, 0x0760, [false; 3]),
        (0xA00, END, [false; 3]),
        (0xA00, 1, [true; 3]),
        (0xFFD, 2, [true; 3]),
        (0xFFD, 3, [true, false, false]),
    ] {
        for (kind, is_counted) in [Kind::Cx4, Kind::X540, Kind::X550].into_iter().zip(counted) {
            let probe = programmed(kind, &[(0xE, start), (start, len)]);
            assert_eq!(
                probe.try_start().is_err(),
                is_counted,
                "{kind:?} {start:#x}"
            );
        }
    }
}

#[test]
fn a_checksum_that_covers_words_out_of_reach_is_not_checked() {
    for (kind, start, len, is_checked) in [
        (Kind::Cx4, 0x3FFF, END, true),
        (Kind::Cx4, 0x4000, END, false),
        (Kind::Cx4, 0xFFF, 0x3001, false),
        (Kind::X540, 0x4000, END, true),
        (Kind::X550, 0x4000, END, true),
    ] {
        let probe = programmed(kind, &[(0xE, start), (start, len)]);
        probe.card().inject(Fault::CorruptNvm(0));
        assert_eq!(
            probe.try_start().is_err(),
            is_checked,
            "{kind:?} {start:#x}"
        );
    }
}

#[test]
fn the_images_version_is_read_in_either_order() {
    for (first, second, version) in [
        (0x0389, 0x8001, "0x80010389"),
        (0x61C1, 0x0002, "0x61c10002"),
    ] {
        let probe = programmed(Kind::Cx4, &[(0x2D, first), (0x2E, second)]);
        probe.start();
        assert_has(&probe.notes(), &[version]);
    }
}

#[test]
fn an_address_that_is_zero_or_a_group_is_refused() {
    for mac in [[0; 6], [3, 0, 0, 0, 0, 2]] {
        let slot = slot(Kind::Cx4, |spec| spec.mac = mac);
        assert_has(&refusal(&slot), &["no valid MAC address"]);
    }
}

#[test]
fn without_a_sound_list_of_analogue_settings_the_defaults_are_tried() {
    // Word 0x2B points to the list, whose first entry is an ID at 0x141 and a pointer.
    for word in [
        (0x2B, 0),
        (0x2B, 0x4000),
        (0x141, END),
        (0x141, 9),
        (0x142, 0),
    ] {
        let probe = programmed(Kind::Sfp, &[word]);
        if word.1 == END {
            probe.card().inject(Fault::NvmWord(0x143, 3));
        }
        let mut bench = probe.start();
        assert_eq!(bench.model.analogue_settings(), None);
        assert_has(&probe.notes(), &["no analogue settings"]);
        bench.assert_passes_traffic();
    }
}

#[test]
fn a_list_is_not_followed_past_the_last_address() {
    const EERD: u32 = 0x10014;
    let probe = programmed(Kind::Sfp, &[(0x2B, 0x3FFF)]);
    probe.start();
    assert!(
        probe
            .values(EERD)
            .iter()
            .all(|command| command >> 2 < 0x4000)
    );
}

#[test]
fn the_link_mode_is_set_under_a_claim_only_if_firmware_sets_it_too() {
    const SW_FW_SYNC: u32 = 0x10160;
    // Word 0xF leads by way of 0x102 to the switch at 0x111.
    for (word, is_claimed) in [
        ((0x111, 0x8000), true),
        ((0x111, 0x7FFF), false),
        ((0x102, END), false),
        ((0xF, 0), false),
    ] {
        let probe = programmed(Kind::Cx4, &[(0x111, 0x8000), word]);
        probe.start();
        let claims = probe
            .values(SW_FW_SYNC)
            .into_iter()
            .filter(|&claims| claims == 1 << 3);
        // The first is to see whether a killed driver has left one.
        assert_eq!(claims.count(), 1 + usize::from(is_claimed));
    }
}
