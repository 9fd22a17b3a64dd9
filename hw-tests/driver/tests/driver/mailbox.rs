//! What a virtual function says to its host, and what it makes of odd answers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use usnet_ixgbe::{Card, Device, Error, Filters, Multicast};
use usnet_ixgbe_slot::model::{Fault, Host, Kind, Speed};

use crate::bench::{Bench, assert_has, small};
use crate::probe::Probe;
use crate::virtual_function::{ASSIGNED, function, host};

const MESSAGE: u32 = 0x200;
const MAILBOX: u32 = 0x2FC;
const KNOWN: u32 = 1 << 29;
const SUCCESS: u32 = 1 << 31;

// Requests.
const RESET: u32 = 1;
const FRAME_SIZE: u32 = 5;
const QUEUES: u32 = 9;
const CAST_MODE: u32 = 0xC;
const LINK_STATE: u32 = 0x10;

fn under(adjust: impl FnOnce(&mut Host)) -> Arc<Probe> {
    Probe::new(function(Kind::X540, adjust))
}

/// Changes each reply to `request`. `edit` gets a word's number and its value.
fn edit_reply(probe: &Probe, request: u32, edit: impl Fn(u32, u32) -> u32 + Send + 'static) {
    let mut kind = 0;
    probe.distort(move |offset, value| {
        if offset == MESSAGE {
            kind = value & 0xFFFF;
        }
        match offset {
            MESSAGE..0x240 if kind == request => edit((offset - MESSAGE) / 4, value),
            _ => value,
        }
    });
}

fn refuse(probe: &Probe, request: u32) {
    edit_reply(probe, request, |word, value| {
        if word == 0 { value & !SUCCESS } else { value }
    });
}

#[test]
fn only_the_requests_of_the_agreed_version_are_made() {
    for (version, requests) in [
        (0, &[1, 8, 8, 8, 5, 6, 3][..]),
        (1, &[1, 8, 8, 8, 9, 5, 6, 3]),
        (2, &[1, 8, 8, 9, 5, 6, 0xC, 3, 0x10]),
        (3, &[1, 8, 9, 5, 6, 0xC, 3, 0x10]),
    ] {
        let probe = under(|host| host.mailbox_version = version);
        let _bench = probe.start();
        assert_eq!(probe.values(MESSAGE), requests);
        // Take the mailbox, send, take it again, and acknowledge.
        assert_eq!(probe.values(MAILBOX), [4, 1, 4, 2].repeat(requests.len()));
    }
}

#[test]
fn groups_are_hashed_as_the_host_says() {
    for (hash_type, hash) in (0..).zip([0x341, 0x682, 0xD04, 0x412]) {
        let probe = under(|_| {});
        edit_reply(
            &probe,
            RESET,
            move |word, value| if word == 3 { hash_type } else { value },
        );
        let mut bench = probe.start();
        let mut filters = Filters::default();
        filters.multicast = Multicast::Groups(vec![[0x33, 0x33, 0, 0, 0x12, 0x34]; 2]);
        bench.card.set_filters(filters).unwrap();
        let last = [MESSAGE, MESSAGE + 4].map(|word| probe.values(word).pop().unwrap());
        assert_eq!(last, [1 << 16 | 3, hash]);
    }
}

#[test]
fn an_address_is_taken_only_if_it_is_granted_and_valid() {
    let mut first_bytes = BTreeSet::new();
    for address in [[0; 6], [3, 0, 0, 0, 0, 2], ASSIGNED].repeat(4) {
        let probe = under(|host| (host.address, host.is_trusted) = (Some(address), true));
        if address == ASSIGNED {
            refuse(&probe, RESET);
        }
        let mac = probe.start().card.mac();
        assert!(mac != address && mac[0] & 3 == 2, "{mac:x?}");
        first_bytes.insert(mac[0]);
    }
    assert!(first_bytes.len() > 1);
}

#[test]
fn a_refused_question_has_the_modest_answer() {
    let mut config = small();
    config.queues = 2;
    let probe = under(|_| {});
    refuse(&probe, QUEUES);
    let error = Card::start(probe, &config).err().unwrap();
    assert_has(&error.to_string(), &["from 1 to 1"]);

    let probe = under(|host| host.is_trusted = true);
    refuse(&probe, CAST_MODE);
    assert!(probe.start().card.must_list_groups());

    let probe = under(|host| host.allows_link = false);
    refuse(&probe, LINK_STATE);
    assert!(probe.start().card.link().is_up());
}

#[test]
fn after_a_reply_that_does_not_fit_the_function_is_reset() {
    // The host no longer knows the function, or keeps answering something else.
    for (change, requests) in [(KNOWN, 1), (0x100, 3)] {
        let probe = under(|_| {});
        let mut bench = probe.start();
        probe.forget_writes();
        edit_reply(&probe, FRAME_SIZE, move |word, value| {
            value ^ if word == 0 { change } else { 0 }
        });
        assert!(matches!(bench.card.set_mtu(1400), Err(Error::HostDown)));
        // It also tries to go back to the old MTU.
        assert_eq!(probe.values(MESSAGE).len(), 2 * requests);
        probe.distort(|_, value| value);
        bench.run_for(2);
        assert_eq!(bench.card.stats().resets, 1);
    }
}

#[test]
fn a_notice_is_read_before_a_request_takes_its_place() {
    for (notice, resets) in [(KNOWN, 0), (0, 1)] {
        let probe = under(|host| host.reply_delay = Duration::from_millis(1));
        let mut bench = probe.start();
        bench.model.set_partner(Some(Speed::G1));
        edit_reply(&probe, 0x100, move |_, value| value & !KNOWN | notice);
        probe.forget_writes();
        bench.card.set_mtu(1400).unwrap();
        assert_eq!(probe.values(MESSAGE), [FRAME_SIZE]);
        probe.distort(|_, value| value);
        bench.run_for(1);
        assert_eq!(bench.card.stats().resets, resets);
    }
}

#[test]
fn being_forgotten_is_remembered_past_a_later_notice() {
    let mut bench = Bench::on(&function(Kind::X540, |_| {}));
    bench.model.set_host(host(|_| {}));
    bench.card.set_mtu(1400).unwrap_err();
    bench.run_for(1);
    assert_eq!(bench.card.stats().resets, 1);

    // A reset of the host shows in one read of the mailbox only, which a request may make.
    let probe = under(|_| {});
    let (mut bench, mut was_reset) = (probe.start(), 1 << 7);
    probe.distort(move |offset, value| match offset {
        MAILBOX => value | std::mem::take(&mut was_reset),
        _ => value,
    });
    bench.card.set_mtu(1400).unwrap();
    bench.run_for(1);
    assert_eq!(bench.card.stats().resets, 1);
}

#[test]
fn nothing_is_sent_while_the_host_resets_or_keeps_the_mailbox() {
    for (bit, state) in [(1 << 2, 0), (1 << 6, u32::MAX), (1 << 7, u32::MAX)] {
        let probe = under(|_| {});
        probe.force(MAILBOX, bit, state);
        assert_has(&probe.refusal(), &["does not answer"]);
        assert_eq!(probe.values(MESSAGE), []);
    }
    let mut bench = Bench::on(&function(Kind::X540, |_| {}));
    bench.model.inject(Fault::HostResets(Duration::MAX));
    assert!(matches!(bench.card.upkeep(), Err(Error::HostDown)));
}

#[test]
fn a_byte_counter_may_carry_between_its_halves_and_wrap() {
    const LOW: u32 = 0x1020;
    const HIGH: u32 = 0x1024;
    let probe = under(|_| {});
    let mut bench = probe.start();
    // The high half, the low half, and both again if the high one has changed.
    let mut count = |reads: &'static [u32]| {
        let (before, mut reads) = (bench.card.stats().rx_bytes, reads.iter());
        probe.distort(move |offset, value| match offset {
            LOW | HIGH => *reads.next().unwrap(),
            _ => value,
        });
        bench.card.upkeep().unwrap();
        bench.card.stats().rx_bytes - before
    };
    count(&[0xF, 0xFFFF_FFF0, 0xF]);
    assert_eq!(count(&[0xF, 0xFFFF_FFFE, 0, 0x10]), 0x20);
    assert_eq!(count(&[3, 0x11, 3]), 0x3_0000_0001);
}

#[test]
fn an_82599s_new_link_must_last_half_a_millisecond() {
    for (kind, micros) in [(Kind::Sfp, [0, 500, 0]), (Kind::X540, [0; 3])] {
        let mut bench = Bench::on(&function(kind, |_| {}));
        let pauses = [None, Some(Speed::G10), Some(Speed::G10)].map(|partner| {
            bench.model.set_partner(partner);
            let started = bench.slot.now();
            bench.card.upkeep().unwrap();
            (bench.slot.now() - started).as_micros()
        });
        assert_eq!(pauses, micros);
    }
}
