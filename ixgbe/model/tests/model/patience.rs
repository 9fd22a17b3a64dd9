//! Each busy period and each rule of the semaphores, cut short on purpose and then sat out.

use std::time::Duration;

use usnet_ixgbe_model::{Card, Clock, Fault, Kind, Rule, Spec};

use crate::bench::{
    Bench, CTRL, ENABLE, LINKS, RXCTRL, RXDCTL, SECRXCTRL, STATUS, SW_FW_SYNC, SWSM, TDT, TXDCTL,
};

const ESDP: u32 = 0x20;
const I2CCTL: u32 = 0x28;
const MSCA: u32 = 0x425C;
const AUTOC: u32 = 0x42A0;
const EERD: u32 = 0x10014;
const RESTART: u32 = 1 << 12;
const PHY: u32 = 1 << 1;

type Step = fn(&Bench);

#[test]
fn each_step_that_comes_too_soon_breaks_a_rule() {
    let reset: Step = |bench| {
        bench.stop();
        bench.hurry(&[(CTRL, 1 << 26)]);
    };
    let mdio: Step = |bench| bench.hurry(&[(MSCA, 1 << 30)]);
    // What starts the operation, how many milliseconds it may take, and what must wait for it.
    let cases: &[(Step, u64, Step, Rule)] = &[
        (
            reset,
            1,
            |bench| _ = bench.card.read(CTRL),
            Rule::ResetPause,
        ),
        (
            |bench| {
                bench.stop();
                bench.hurry(&[(CTRL, 1 << 26)]);
                bench.clock.sleep(Duration::from_millis(10));
            },
            40,
            |bench| bench.hurry(&[(0x888, !0)]),
            Rule::Busy,
        ),
        (
            |bench| {
                bench.card.inject(Fault::SlowNvm(Duration::from_secs(1)));
                bench.reset();
            },
            900,
            |bench| _ = bench.card.read(0xA200),
            Rule::Busy,
        ),
        (
            |bench| {
                bench.stop();
                bench.hurry(&[(CTRL, 0), (CTRL, 1 << 2)]);
            },
            80,
            |bench| bench.hurry(&[(CTRL, 1 << 26)]),
            Rule::MasterDisable,
        ),
        (
            |bench| {
                bench.stop();
                bench.write(&[(TXDCTL, 1 << 26)]);
            },
            1,
            |bench| bench.hurry(&[(CTRL, 1 << 26)]),
            Rule::ResetOrder,
        ),
        (
            |bench| bench.hurry(&[(0x6048, 128), (TXDCTL + 0x40, ENABLE)]),
            10,
            |bench| bench.hurry(&[(TDT + 0x40, 1)]),
            Rule::QueueOrder,
        ),
        (
            |bench| bench.hurry(&[(RXDCTL, 0)]),
            32,
            |bench| bench.hurry(&[(0x1000, 0x8000)]),
            Rule::QueueOrder,
        ),
        (
            |bench| bench.hurry(&[(RXCTRL, 0), (SECRXCTRL, 2)]),
            40,
            |bench| bench.hurry(&[(RXCTRL, 1)]),
            Rule::ReceiveEnable,
        ),
        (mdio, 1, mdio, Rule::Busy),
        (mdio, 1, |bench| _ = bench.card.read(MSCA + 4), Rule::Busy),
        (mdio, 1, |bench| bench.hurry(&[(SW_FW_SYNC, 0)]), Rule::Busy),
        (
            |bench| bench.hurry(&[(EERD, 1)]),
            500,
            |bench| bench.hurry(&[(EERD, 5)]),
            Rule::Busy,
        ),
        (
            |bench| {
                bench.hurry(&[(I2CCTL, 0x8)]);
                bench.card.read(STATUS);
            },
            1,
            |bench| bench.hurry(&[(I2CCTL, 0xA)]),
            Rule::Busy,
        ),
        (
            |bench| bench.hurry(&[(AUTOC, 6 << 13 | RESTART)]),
            40,
            |bench| bench.hurry(&[(AUTOC, 2 << 13 | RESTART)]),
            Rule::Busy,
        ),
        (
            |bench| {
                bench.hurry(&[(ESDP, 1 << 13)]);
                bench.card.read(STATUS);
            },
            40,
            |bench| bench.hurry(&[(AUTOC, 2 << 13)]),
            Rule::Busy,
        ),
        (
            |bench| bench.card.inject(Fault::SiblingHolds(Duration::MAX)),
            1000,
            |bench| bench.hurry(&[(SW_FW_SYNC, PHY)]),
            Rule::Semaphore,
        ),
        (
            |bench| bench.card.inject(Fault::FirmwareHolds(Duration::MAX)),
            1000,
            |bench| bench.claim(1),
            Rule::Semaphore,
        ),
        (
            |bench| {
                bench.hurry(&[(SWSM, 0)]);
                bench.card.inject(Fault::LocksHeld(Duration::MAX));
            },
            100,
            |bench| bench.hurry(&[(SWSM, 0)]),
            Rule::Semaphore,
        ),
    ];
    for (case, &(begin, time, go_on, rule)) in cases.iter().enumerate() {
        for (pause, broken) in [(0, vec![rule]), (time, vec![])] {
            let bench = Bench::running();
            bench.claim(PHY);
            // Without link, nothing reads the descriptors that some cases make up.
            bench.card.set_partner(None);
            begin(&bench);
            bench.clock.sleep(Duration::from_millis(pause));
            go_on(&bench);
            assert_eq!(bench.broken_rules(), broken, "case {case} after {pause} ms");
        }
    }
}

#[test]
fn a_pause_counts_only_from_the_read_that_flushes_its_write() {
    let bench = Bench::running();
    bench.hurry(&[(ESDP, 1 << 13)]);
    bench.clock.sleep(Duration::from_secs(1));
    bench.hurry(&[(AUTOC, 2 << 13)]);
    assert_eq!(bench.broken_rules(), [Rule::Busy]);
}

#[test]
fn the_first_read_of_links_is_stale_and_must_not_decide_a_link_reset() {
    let bench = Bench::cold(Kind::Sfp, |_| {});
    assert_eq!(bench.card.read(LINKS), 0);
    bench.hurry(&[(CTRL, 1 << 3)]);
    assert_eq!(bench.broken_rules(), [Rule::ResetOrder]);
}

#[test]
fn a_new_link_mode_needs_the_inverted_restart() {
    let bench = Bench::running();
    bench.hurry(&[(AUTOC, 2 << 13 | RESTART); 2]);
    assert_eq!(bench.broken_rules(), [Rule::PipelineReset]);
}

#[test]
fn a_byte_counter_clears_when_its_high_half_is_read() {
    let bench = Bench::running();
    bench.send(60);
    let reads = [0x4090, 0x4090, 0x4094, 0x4090].map(|offset| bench.card.read(offset));
    assert_eq!(reads, [64, 64, 0, 0]);
}

#[test]
fn the_two_ports_share_their_semaphores() {
    let mut spec = Spec::new(Kind::Sfp);
    spec.clock = Clock::manual();
    let [first, second] = Card::pair(spec).unwrap();
    assert_eq!([first.read(SWSM), second.read(SWSM)], [0, 1]);
    second.write(SWSM, 0);
    assert_eq!(second.violations()[0].rule, Rule::Semaphore);
    first.assert_clean();
}
