//! The record that a bug report carries.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use usnet_ixgbe_slot::model::{Fault, Kind};

use crate::probe::Probe;
use crate::virtual_function::function;

#[test]
fn exactly_the_registers_that_could_identify_a_host_are_hidden() {
    let cases: [(_, &[Range<u32>]); 3] = [
        // MTA and the low address slots, RSSRK, the other slots, and EERD or FLEX_MNG.
        (
            Probe::on(Kind::Cx4),
            &[
                0x5200..0x5480,
                0x5C80..0x5CA8,
                0xA200..0xA600,
                0x10014..0x10018,
            ],
        ),
        (
            Probe::on(Kind::X550),
            &[
                0x5200..0x5480,
                0x5C80..0x5CA8,
                0xA200..0xA600,
                0x15800..0x15F00,
            ],
        ),
        // A message after its first word, and RSSRK.
        (
            Probe::new(function(Kind::X550, |_| {})),
            &[0x204..0x240, 0x3100..0x3128],
        ),
    ];
    for (probe, private) in cases {
        let lines = Arc::new(Mutex::new(BTreeSet::new()));
        let (trace, seen, mut blocks) = (probe.trace.clone(), Arc::clone(&lines), BTreeSet::new());
        // A look at the first read in each block of registers sees some of every table.
        probe.distort(move |offset, value| {
            if blocks.insert(offset / 0x80) {
                seen.lock().unwrap().extend(trace.accesses());
            }
            value
        });
        probe.start();
        let lines = lines.lock().unwrap();
        assert!(lines.iter().any(|line| line.contains("(private)")));
        for line in lines.iter() {
            let offset = u32::from_str_radix(&line[8..13], 16).unwrap();
            let is_private = private.iter().any(|range| range.contains(&offset));
            // All ones is shown anywhere, since it may mean that the card is gone.
            let is_hidden = is_private && !line.contains("0xffffffff");
            assert_eq!(line.contains("(private)"), is_hidden, "{line}");
        }
    }
}

#[test]
fn it_keeps_the_last_48_accesses_and_counts_repeats() {
    let probe = Probe::on(Kind::Cx4);
    let mut bench = probe.start();
    bench.model.inject(Fault::GoneAfter(0));
    bench.card.upkeep().unwrap_err();
    let accesses = probe.trace.accesses();
    assert_eq!(accesses.len(), 48);
    let last = [
        "read  0x00808 0xffffffff",
        "read  0x00008 0xffffffff, 5 times",
    ];
    assert_eq!(accesses[46..], last);
}
