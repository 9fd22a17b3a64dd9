//! Settings whose effect the software card does not show, such as thresholds and flow control.
//! `cargo vm-test registers` compares them with Linux's and DPDK's; these tests keep them so.

use std::collections::BTreeMap;

use usnet_ixgbe_slot::model::{Kind, register_name};

use crate::bench::every_slot;
use crate::probe::Probe;
use crate::virtual_function::function;

#[track_caller]
fn assert_last_written(probe: &Probe, expected: &[(u32, u32)]) {
    let writes = probe.writes().into_iter();
    let last: BTreeMap<_, _> = writes.map(|write| (write.offset, write.value)).collect();
    for (offset, value) in expected {
        assert_eq!(last.get(offset), Some(value), "at {offset:#x}");
    }
}

#[test]
fn registers_with_other_fields_have_only_these_bits_changed() {
    const READY: u32 = 1 << 3;
    const ENABLED: u32 = 1 << 25;
    /// A register, its name, the bits to set, those to clear, and those that the driver polls.
    const CHANGES: [(u32, &str, u32, u32, u32); 18] = [
        (0x0018, "CTRL_EXT", 0x1001_0000, 0, 0),
        (0x0898, "GPIE", 0xC000_0034, 0, 0),
        (0x0900, "IVAR[0]", 0x8080, 0x7F7F, 0),
        (0x1028, "RXDCTL[0]", 0, 0x4400_0000, ENABLED),
        (0x2200, "DCA_RXCTRL[0]", 0, 0xB000, 0),
        (0x2F00, "RDRXCTL", 0x0600_0002, 0x003E_0000, READY),
        (0x3D00, "FCCFG", 0, 0x18, 0),
        (0x4240, "HLREG0", 0x0407, 0x8000, 0),
        (0x4294, "MFLCN", 0x2, 0xFFC, 0),
        (0x4900, "RTTDCS", 0, 0x40, 0),
        (0x4A80, "DMATXCTL", 0x1, 0, 0),
        (0x5000, "RXCSUM", 0x2000, 0, 0),
        (0x5008, "RFCTL", 0xE0, 0, 0),
        (0x5080, "FCTRL", 0x500, 0x202, 0),
        (0x5088, "VLNCTRL", 0, 0x4000_0000, 0),
        (0x600C, "DCA_TXCTRL[0]", 0, 0x800, 0),
        (0x6028, "TXDCTL[0]", 0x20, 0x047F_7F5F, ENABLED),
        (0x8D00, "SECRXCTRL", 0, 0x2, 0),
    ];
    for before in [0, u32::MAX] {
        let probe = Probe::on(Kind::Sfp);
        let polled = BTreeMap::from(CHANGES.map(|(offset, .., polled)| (offset, polled)));
        probe.distort(move |offset, value| match polled.get(&offset) {
            Some(polled) => value & polled | before & !polled,
            None => value,
        });
        let _card = probe.try_start().unwrap();
        for (offset, name, set, clear, polled) in CHANGES {
            assert_eq!(register_name(offset).unwrap(), name);
            let written = probe.values(offset).pop().unwrap();
            assert_eq!(
                written & !polled,
                (before & !clear | set) & !polled,
                "{name}"
            );
        }
    }
}

#[test]
fn each_card_gets_its_buffers_and_interrupts() {
    // The receive buffer, GPIE's pins and the medium's own interrupt, in the order of the slots.
    let differences = [
        (0x8_0000, 0x4, 1 << 26),
        (0x8_0000, 0, 0),
        (0x8_0000, 0, 0),
        (0x6_0000, 0, 1 << 23),
        (0x6_0000, 0, 1 << 23),
        (0x8_0000, 0x1, 1 << 24),
    ];
    for (slot, (buffer, pins, cause)) in every_slot(|_| {}).into_iter().zip(differences) {
        let probe = Probe::new(slot);
        let _bench = probe.start_with(|config| config.queues = 3);
        let expected = [
            (0x0810, 0xFFFF),              // EIAC
            (0x0820, 0x8000_0028),         // EITR of the first queue
            (0x082C, 0x8000_0028),         // EITR of the other causes
            (0x0880, 0x9010_0000 | cause), // EIMS
            (0x0888, u32::MAX),            // EIMC
            (0x0898, 0xC000_0030 | pins),  // GPIE
            (0x0900, 0x8181_8080),         // IVAR[0]
            (0x0904, 0x8282),              // IVAR[1]
            (0x0A00, 0x8300),              // IVAR_MISC
            (0x0AB4, u32::MAX),            // EIMC_EX[1]
            (0x0AD4, u32::MAX),            // EIAM_EX[1]
            (0x1FE8, 0x0400_0000),         // RXDCTL[63]
            (0x2108, 0x1200_0003),         // SRRCTL[2]
            (0x3260, buffer - 0x6000),     // FCRTH[0]
            (0x3C00, buffer),              // RXPBSIZE[0]
            (0x4268, 0x05F2_0000),         // MAXFRS
            (0x4950, 0x96),                // TXPBTHRESH[0]
            (0x5818, 0x0033_0001),         // MRQC
            (0x5C7C, 0x0100_0201),         // RETA[31]
            (0x6FE8, 0x0400_0000),         // TXDCTL[63]
            (0xCC00, 0x2_8000),            // TXPBSIZE[0]
        ];
        assert_last_written(&probe, &expected);
    }
}

#[test]
fn routing_a_queues_interrupts_spares_its_neighbours() {
    const IVAR: u32 = 0x900;
    let probe = Probe::on(Kind::Cx4);
    probe.force(IVAR, u32::MAX, 0xBFBF_BFBF);
    let _bench = probe.start_with(|config| config.queues = 2);
    assert_eq!(probe.values(IVAR), [0xBFBF_8080, 0x8181_BFBF]);
}

#[test]
fn filter_tables_are_written_to_their_ends() {
    const MPSAR: u32 = 0xA600;
    let probe = Probe::on(Kind::Cx4);
    let _bench = probe.start_with(|config| config.filters.unicast = vec![[2; 6]; 16]);
    // Each of the 17 addresses belongs to the first pool.
    let pools = (0..256).map(|word| (MPSAR + 4 * word, u32::from(word % 2 == 0 && word < 34)));
    assert_last_written(&probe, &Vec::from_iter(pools));
    // RAH[15] and RAH[16], which are in different places.
    assert_last_written(&probe, &[(0x547C, 0x8000_0202), (0xA284, 0x8000_0202)]);
    // The ends of VFTA, PFVLVF, PFVLVFB and PFUTA.
    assert_last_written(
        &probe,
        &[0xA1FC, 0xF1FC, 0xF3FC, 0xF5FC].map(|end| (end, 0)),
    );
}

#[test]
fn an_x540_without_a_sensor_is_not_asked_for_its_temperature() {
    const FWSM: u32 = 0x10148;
    const EIMS: u32 = 0x880;
    let probe = Probe::on(Kind::X540);
    probe.force(FWSM, 1, 0);
    let _bench = probe.start();
    assert_last_written(&probe, &[(EIMS, 0x9010_0000)]);
}

#[test]
fn upkeep_acknowledges_no_interrupt_of_a_queue() {
    const EICR: u32 = 0x800;
    let probe = Probe::on(Kind::Cx4);
    let mut bench = probe.start();
    bench.card.upkeep().unwrap();
    bench.raise_cause(0);
    bench.raise_cause(17);
    bench.card.upkeep().unwrap();
    assert_last_written(&probe, &[(EICR, 1 << 17)]);
}

#[test]
fn firmware_is_told_when_the_driver_leaves() {
    const CTRL_EXT: u32 = 0x18;
    let probe = Probe::on(Kind::Cx4);
    probe.force(CTRL_EXT, u32::MAX, 0x1001_0000);
    drop(probe.start());
    assert_last_written(&probe, &[(CTRL_EXT, 0x1_0000)]);
}

#[test]
fn a_virtual_function_gets_its_queues_and_interrupts() {
    for (queues, psrtype, masked, table) in [(1, 0, 0b1, 0), (2, 1 << 29, 0b11, 0x0100_0100)] {
        let probe = Probe::new(function(Kind::X550, |_| {}));
        let _bench = probe.start_with(|config| config.queues = queues as usize);
        let expected = [
            (0x0108, 1 << queues),   // EIMS
            (0x0114, masked),        // EIAM
            (0x0140, 0x80 | queues), // IVAR_MISC
            (0x0300, psrtype),       // PSRTYPE
            (0x3000, 0x0033_0001),   // MRQC
            (0x3100, 0xDA56_5A6D),   // RSSRK[0]
            (0x323C, table),         // RETA[15]
        ];
        assert_last_written(&probe, &expected);
    }
}
