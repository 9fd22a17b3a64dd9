//! Link loss, transmit hangs and cards that vanish.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use usnet_ixgbe::{Card, Device, Error, Filters, Link, Queue};
use usnet_ixgbe_slot::model::{Fault, Kind, Speed};

use crate::bench::{Bench, every_slot, is_readable};
use crate::frames::{self, flows, raw};
use crate::probe::Probe;

fn burst() -> Vec<Vec<u8>> {
    vec![raw([2; 6], 0, 1000); 100]
}

#[test]
fn link_loss_with_a_full_ring_costs_one_reset_and_no_page() {
    for slot in every_slot(|_| {}) {
        let mut bench = Bench::on(&slot);
        let free = bench.free_pages();
        bench.model.set_partner(None);
        assert_eq!(bench.offer(&burst()), 63);
        for _ in 0..30 {
            bench.run_for(1);
            bench.offer(&burst());
        }
        assert_eq!(bench.free_pages(), free);
        bench.model.set_partner(Some(Speed::G10));
        bench.run_for(1);
        let stats = bench.card.stats();
        assert_eq!((stats.resets, stats.tx_link_down), (1, 63 + 30 * 100));
        bench.assert_passes_traffic();
    }
}

#[test]
fn a_transmit_hang_is_reset_and_the_settings_and_totals_survive() {
    for slot in every_slot(|_| {}) {
        let mut bench = Bench::on(&slot);
        bench.card.set_mtu(9000).unwrap();
        bench.assert_passes_traffic();
        let free = bench.free_pages();
        bench.model.inject(Fault::TransmitHang);
        bench.offer(&burst());
        bench.run_for(3);
        assert_eq!(bench.card.stats().resets, 0);

        bench.queues[0].rx.wait(Duration::ZERO);
        bench.run_for(3);
        assert!(
            is_readable(&bench.queues[0].rx),
            "a sleeping queue must arm again"
        );
        let stats = bench.card.stats();
        assert_eq!(
            (stats.resets, stats.rx_packets, stats.tx_packets),
            (1, 1, 1)
        );
        assert_eq!(bench.free_pages(), free);
        bench.assert_passes_traffic();
        bench.model.receive(&raw(bench.card.mac(), 0, 9014));
        assert_eq!(bench.received(0).len(), 1);
    }
}

#[test]
fn an_ecc_error_interrupts_and_costs_one_reset() {
    let mut bench = Bench::new(Kind::Sfp);
    bench.card.upkeep().unwrap();
    bench.raise_cause(28);
    assert!(is_readable(&bench.card));
    bench.run_for(5);
    assert_eq!(bench.card.stats().resets, 1);
    bench.assert_passes_traffic();
}

#[test]
fn an_offload_is_described_to_the_card_again_after_a_reset() {
    let mut bench = Bench::new(Kind::Sfp);
    let frame = frames::tcp([2; 6], flows()[0], &[7; 100]);
    for _ in 0..2 {
        let Queue { tx, pool, .. } = &mut bench.queues[0];
        let mut packet = pool.copy_of(&frame).unwrap();
        frames::offload(&mut packet, None);
        tx.send(pool, &mut vec![packet]);
        assert_eq!(bench.sent().concat(), frame);
        bench.raise_cause(28);
        bench.card.upkeep().unwrap();
    }
}

#[test]
fn a_full_ring_that_moves_is_not_a_hang() {
    let mut bench = Bench::new(Kind::Sfp);
    for round in 0..30 {
        // A different number each time, or the head would seem to stand still.
        while bench.offer(&vec![raw([2; 6], 0, 1000 + 17 * round); 100]) > 0 {}
        bench.run_for(1);
        bench.model.transmit(|_| {});
    }
    assert_eq!(bench.card.stats().resets, 0);
}

#[test]
fn a_card_that_vanishes_and_returns_is_started_again() {
    for slot in every_slot(|_| {}) {
        let mut bench = Bench::on(&slot);
        let free = bench.free_pages();
        bench.model.inject(Fault::GoneAfter(0));
        bench.offer(&burst());
        assert!(matches!(bench.card.upkeep(), Err(Error::Gone)));
        assert_eq!(bench.card.link(), Link::Failed);
        assert_eq!(bench.offer(&burst()), 0);
        assert_eq!(bench.free_pages(), free);

        bench.model.inject(Fault::Returned);
        bench.run_for(3);
        bench.assert_passes_traffic();
        assert_eq!(bench.card.stats().rx_packets, 0, "all ones is not a count");
    }
}

#[test]
fn resets_do_not_trouble_a_queue_on_another_thread() {
    let mut bench = Bench::new(Kind::Backplane);
    let free = bench.free_pages();
    let mut queue = bench.queues.remove(0);
    let (is_over, forwarded) = (AtomicBool::new(false), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (Queue { rx, tx, pool, .. }, mut batch) = (&mut queue, Vec::new());
            while !is_over.load(Ordering::Relaxed) {
                rx.receive(pool, &mut batch, 32);
                forwarded.fetch_add(tx.send(pool, &mut batch), Ordering::Relaxed);
                rx.wait(Duration::from_micros(100));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for _ in 0..20 {
                bench.model.inject(Fault::TransmitHang);
                let resets = bench.card.stats().resets;
                let deadline = Instant::now() + Duration::from_secs(120);
                while bench.card.stats().resets == resets {
                    assert!(Instant::now() < deadline, "there was no reset");
                    std::thread::sleep(Duration::from_millis(1));
                    bench.model.receive(&raw(bench.card.mac(), 0, 60));
                    bench.run_for(6);
                }
            }
        }));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    assert!(forwarded.into_inner() >= 20);
    bench.queues.push(queue);
    bench.received(0);
    bench.sent();
    assert_eq!(bench.free_pages(), free);
    bench.assert_passes_traffic();
}

#[test]
fn a_stall_may_last_four_seconds_with_link_and_one_without() {
    for (partner, seconds) in [(Some(Speed::G10), 4), (None, 1)] {
        let mut bench = Bench::new(Kind::Backplane);
        bench.model.inject(Fault::TransmitHang);
        bench.offer(&burst()[..1]);
        bench.model.set_partner(partner);
        bench.card.upkeep().unwrap();
        for (millis, resets) in [(seconds * 1000 - 1, 0), (1, 1)] {
            bench.slot.sleep(Duration::from_millis(millis));
            bench.card.upkeep().unwrap();
            assert_eq!(bench.card.stats().resets, resets);
        }
    }
}

#[test]
fn a_reset_counts_as_dropped_only_what_has_not_left() {
    let mut bench = Bench::new(Kind::Backplane);
    bench.offer(&burst()[..5]);
    assert_eq!(bench.sent().len(), 5);
    bench.raise_cause(28);
    bench.card.upkeep().unwrap();
    assert_eq!(bench.card.stats().tx_link_down, 0);
}

#[test]
fn a_failed_card_is_left_alone_for_two_seconds_and_then_gets_the_new_settings() {
    let mut bench = Bench::new(Kind::X540);
    assert_eq!(bench.card.failed_for(), None);
    bench.model.inject(Fault::GoneAfter(0));
    bench.card.upkeep().unwrap_err();
    bench.model.inject(Fault::Returned);
    bench.model.inject(Fault::StaleSemaphores);

    let (accesses, nearly) = (bench.model.accesses(), Duration::from_millis(1999));
    let mut filters = Filters::default();
    filters.promiscuous = true;
    bench.card.set_filters(filters).unwrap();
    bench.card.set_mtu(9000).unwrap();
    bench.slot.sleep(nearly);
    bench.card.upkeep().unwrap();
    assert_eq!(bench.model.accesses(), accesses);
    assert_eq!(bench.card.failed_for(), Some(nearly));

    bench.slot.sleep(Duration::from_millis(1));
    bench.card.upkeep().unwrap();
    assert_eq!(bench.card.failed_for(), None);
    assert_eq!(bench.model.peek(0x10160) & 0b1011, 0, "a claim is stale");
    bench.model.receive(&raw([4; 6], 0, 9014));
    assert_eq!(bench.received(0).len(), 1);
}

#[test]
fn a_moment_of_all_ones_is_neither_a_failure_nor_believed() {
    for lapse in [2, 5] {
        let probe = Probe::on(Kind::Backplane);
        let (mut bench, mut reads) = (probe.start(), 0);
        probe.distort(move |_, value| {
            reads += 1;
            if reads <= lapse { u32::MAX } else { value }
        });
        bench.card.upkeep().unwrap();
        assert_eq!(bench.card.stats().resets, 0);
    }
}

#[test]
fn waiting_lasts_until_there_is_news() {
    let waits: [fn(&mut Bench); 2] = [
        |bench| bench.queues[0].rx.wait(Card::UPKEEP_INTERVAL),
        |bench| bench.card.wait(),
    ];
    for wait in waits {
        let mut bench = Bench::new(Kind::Backplane);
        bench.card.upkeep().unwrap();
        bench.queues[0].rx.wait(Duration::ZERO);
        let (model, frame) = (bench.model.clone(), raw(bench.card.mac(), 0, 60));
        let (started, delay) = (Instant::now(), Duration::from_millis(20));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(delay);
                model.receive(&frame);
                model.set_partner(None);
            });
            wait(&mut bench);
            assert!(started.elapsed() >= delay);
        });
    }
}
