//! The link, and each injected fault.

use std::time::Duration;

use usnet_ixgbe_model::{Fault, Kind, Module, Rule, Speed};

use crate::bench::{Bench, CTRL, LINKS, RXCTRL, datagram};

const ESDP: u32 = 0x20;
const AUTOC: u32 = 0x42A0;

#[test]
fn a_slow_link_holds_frames_back_until_it_is_up() {
    let delay = Duration::from_secs(8);
    let bench = Bench::cold(Kind::Sfp, |spec| spec.link_delay = delay);
    bench.start();
    bench.send(60);
    assert_eq!(
        (bench.card.poll(), bench.card.read(LINKS)),
        (Some(delay), 0)
    );
    assert!(bench.sent().is_empty());
    bench.clock.sleep(delay);
    assert_eq!((bench.card.poll(), bench.poll(LINKS)), (None, 0x7000_0000));
    assert_eq!(bench.sent().len(), 1);
}

#[test]
fn darkness_outlasts_every_reset() {
    for kind in [Kind::Sfp, Kind::X540, Kind::X550] {
        let bench = Bench::cold(kind, |_| {});
        assert_eq!(bench.card.link(), Some(Speed::G10));
        bench.card.inject(Fault::LeftDark);
        bench.card.reset_function();
        bench.reset();
        assert_eq!(bench.card.link(), None);
    }
}

#[test]
fn a_dual_speed_module_needs_both_the_mode_and_the_rate() {
    let bench = Bench::cold(Kind::Sfp, |spec| {
        (spec.module, spec.partner) = (Some(Module::DualSpeed), Some(Speed::G1))
    });
    // The mode counts only from a pipeline reset.
    for (offset, value) in [
        (AUTOC, 2 << 13),
        (ESDP, 1 << 13),
        (AUTOC, 6 << 13 | 1 << 12),
        (AUTOC, 2 << 13 | 1 << 12),
    ] {
        assert_eq!(bench.card.link(), None);
        bench.card.write(offset, value);
    }
    assert_eq!(bench.card.link(), Some(Speed::G1));
    bench.card.write(ESDP, 1 << 13 | 1 << 5);
    assert_eq!(bench.card.link(), None);
}

#[test]
fn crosstalk_fakes_a_link_in_an_empty_cage() {
    let bench = Bench::cold(Kind::Sfp, |spec| spec.module = None);
    assert_eq!(bench.card.read(LINKS), 0);
    bench.card.inject(Fault::Crosstalk);
    assert_eq!(
        (bench.poll(LINKS), bench.card.read(ESDP) & 4),
        (0x7000_0000, 0)
    );
}

#[test]
fn a_card_goes_after_exactly_so_many_accesses_and_may_return() {
    let bench = Bench::running();
    bench.card.inject(Fault::GoneAfter(2));
    assert_eq!([(); 3].map(|()| bench.card.read(RXCTRL)), [1, 1, u32::MAX]);
    let mut vendor = [0; 2];
    bench.card.read_config(0, &mut vendor);
    assert_eq!(vendor, [0xFF; 2]);
    bench.card.receive(&datagram(60));
    assert!(bench.received(0).is_empty());
    bench.card.inject(Fault::Returned);
    assert_eq!(bench.card.read(RXCTRL), 0);
}

#[test]
fn hangs_last_until_a_reset() {
    let bench = Bench::running();
    for fault in [
        Fault::BusyWire,
        Fault::TransmitHang,
        Fault::MasterDisableStuck,
    ] {
        bench.card.inject(fault);
    }
    bench.write(&[(RXCTRL, 0), (RXCTRL, 1)]);
    assert_eq!(bench.broken_rules(), [Rule::ReceiveEnable]);
    let works = || {
        bench.card.receive(&datagram(60));
        bench.send(60);
        bench.card.write(CTRL, 1 << 2);
        [
            bench.received(0).len() == 1,
            bench.sent().len() == 1,
            bench.poll(0x8) & 1 << 19 == 0,
        ]
    };
    assert_eq!(works(), [false; 3]);
    bench.reset();
    bench.start();
    assert_eq!(works(), [true; 3]);
}

#[test]
fn stale_semaphores_and_rubbish_in_the_tables_outlast_a_reset() {
    let bench = Bench::cold(Kind::X540, |_| {});
    bench.card.inject(Fault::StaleSemaphores);
    bench.card.reset_function();
    assert_eq!(
        [0x10140, 0x10160].map(|offset| bench.card.peek(offset)),
        [1, 0x8000_000F]
    );
    assert!(
        [0x5200, 0xA20C, 0xF400]
            .iter()
            .all(|offset| bench.card.read(*offset) >> 31 == 1)
    );
}
