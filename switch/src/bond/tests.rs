//! A bond against scripted partners, on a virtual clock.

use std::net::Ipv6Addr;

use proptest::prelude::*;
use usnet_packet::{Offload, ip, protocol, udp};

use super::Duty::{Collecting, Distributing, Standby};
use super::message::state::*;
use super::message::{End, Message};
use super::*;
use crate::nic::Frame;

const MAC: Mac = [2, 0, 0, 0, 0, 1];
const TICK: Duration = Duration::from_millis(100);
const READY: u8 = ACTIVE | AGGREGATION | IN_SYNC | COLLECTING | DISTRIBUTING;

fn partner(system: u8, port: u16, state: u8) -> Option<End> {
    Some(End {
        system: [system; 6],
        key: 9,
        port,
        state,
        ..End::default()
    })
}

/// A bond of two cards. Each partner repeats, twice a second, the last that it has heard.
struct Bench {
    bond: Bond,
    now: Duration,
    partners: [Option<End>; 2],
    heard: [End; 2],
}

impl Bench {
    fn new(mode: BondMode, partners: [Option<End>; 2]) -> Self {
        let mut bond = Bond::new(mode, MAC, 2);
        (0..2).for_each(|card| bond.set_carrier(card, true, Duration::ZERO));
        Self {
            bond,
            now: Duration::ZERO,
            partners,
            heard: Default::default(),
        }
    }

    fn agreed(state: u8) -> Self {
        let mut bench = Self::new(BondMode::Lacp, [1, 2].map(|port| partner(4, port, state)));
        bench.run(2.0);
        bench
    }

    /// Lets time pass, and tells how many messages each card has sent.
    fn run(&mut self, seconds: f64) -> [usize; 2] {
        let (end, mut sent) = (self.now + Duration::from_secs_f64(seconds), [0; 2]);
        while self.now < end {
            self.now += TICK;
            for card in (0..2).filter(|_| self.now.as_millis().is_multiple_of(500)) {
                if let Some(actor) = self.partners[card] {
                    let partner = self.heard[card];
                    self.bond.receive(card, Lacpdu { actor, partner }, self.now);
                }
            }
            self.bond.advance(self.now);
            for (card, message) in self.bond.messages(self.now) {
                self.heard[card] = message.actor;
                sent[card] += 1;
            }
        }
        sent
    }

    fn after(&mut self, seconds: f64) -> Vec<Duty> {
        self.run(seconds);
        self.bond.duties()
    }

    fn with_carrier(&mut self, card: usize, is_up: bool) -> Vec<Duty> {
        self.bond.set_carrier(card, is_up, self.now);
        self.after(0.1)
    }
}

#[test]
fn active_backup_changes_card_only_when_it_must() {
    let mut bench = Bench::new(BondMode::ActiveBackup, [None; 2]);
    assert_eq!(bench.run(5.0), [0, 0]);
    assert_eq!(bench.bond.duties(), [Distributing, Standby]);
    assert_eq!(bench.with_carrier(0, false), [Standby, Distributing]);
    assert_eq!(bench.with_carrier(0, true), [Standby, Distributing]);
    assert_eq!(bench.with_carrier(1, false), [Distributing, Standby]);
    assert_eq!(bench.with_carrier(0, false), [Standby, Standby]);
}

#[test]
fn messages_go_at_the_rate_that_the_partner_asks_for() {
    let mut bench = Bench::agreed(READY | SHORT_TIMEOUT);
    assert_eq!(bench.bond.duties(), [Distributing; 2]);
    assert_eq!(bench.heard[1].state, READY | SHORT_TIMEOUT);
    bench.partners[1] = partner(4, 2, READY);
    bench.run(1.0);
    assert_eq!(bench.run(90.0), [90, 3]);
}

#[test]
fn a_card_sends_only_once_its_partner_knows_it_and_collects() {
    let mut bench = Bench::agreed(ACTIVE | AGGREGATION);
    assert_eq!(bench.after(10.0), [Standby; 2]);
    bench.partners = [
        partner(4, 1, ACTIVE | AGGREGATION | IN_SYNC),
        partner(4, 2, READY),
    ];
    assert_eq!(bench.after(1.0), [Collecting, Distributing]);

    let stale = Lacpdu {
        actor: partner(4, 2, READY).unwrap(),
        partner: bench.heard[0],
    };
    bench.bond.receive(1, stale, bench.now);
    assert_eq!(bench.bond.duties(), [Collecting, Standby]);
}

#[test]
fn a_partner_is_not_blamed_for_the_time_in_which_nobody_listened() {
    let mut bench = Bench::agreed(READY);
    bench.now += Duration::from_secs(10);
    bench.partners[1] = None;
    assert_eq!(bench.after(0.1), [Distributing; 2]);
    assert_eq!(bench.after(1.1), [Distributing, Standby]);
}

#[test]
fn a_card_is_given_up_with_its_carrier_or_after_three_silent_seconds() {
    let mut bench = Bench::agreed(READY);
    assert_eq!(bench.with_carrier(0, false), [Standby, Distributing]);
    assert_eq!(bench.run(60.0)[0], 0);
    bench.with_carrier(0, true);
    assert_eq!(bench.after(0.8), [Distributing; 2]);

    bench.partners[1] = None;
    assert_eq!(bench.after(2.9), [Distributing; 2]);
    assert_eq!(bench.after(0.1), [Distributing, Standby]);
    assert!(bench.heard[1].has(EXPIRED));
    assert_eq!(bench.after(60.0), [Distributing, Standby]);
    assert!(bench.heard[1].has(DEFAULTED) && !bench.heard[1].has(IN_SYNC));
}

#[test]
fn without_a_partner_one_card_is_used_until_one_speaks() {
    let mut bench = Bench::new(BondMode::Lacp, [None; 2]);
    assert_eq!(bench.after(2.9), [Standby; 2]);
    assert_eq!(bench.after(0.1), [Distributing, Standby]);
    assert_eq!(bench.with_carrier(0, false), [Standby, Distributing]);
    bench.with_carrier(0, true);
    bench.run(5.0);
    bench.partners[0] = partner(4, 1, READY);
    assert_eq!(bench.after(1.0), [Distributing, Standby]);
    assert!(!bench.bond.has_fallen_back());
}

#[test]
fn cards_that_lead_to_different_partners_never_work_together() {
    let another_key = partner(4, 2, READY).map(|end| End { key: 8, ..end });
    let alone = [1, 2].map(|port| partner(4, port, READY & !AGGREGATION));
    let first = partner(4, 1, READY);
    for partners in [[first, partner(6, 2, READY)], [first, another_key], alone] {
        let mut bench = Bench::new(BondMode::Lacp, partners);
        assert_eq!(bench.after(10.0), [Distributing, Standby]);
        assert!(!bench.heard[1].has(IN_SYNC));
        assert_eq!(bench.with_carrier(0, false), [Standby, Distributing]);
        bench.with_carrier(0, true);
        assert_eq!(bench.after(10.0), [Standby, Distributing]);
    }
}

#[test]
fn a_cable_between_the_bonds_own_cards_makes_no_aggregate() {
    let mut bench = Bench::new(BondMode::Lacp, [None; 2]);
    for _ in 0..20 {
        bench.run(0.5);
        bench.partners = [Some(bench.heard[1]), Some(bench.heard[0])];
    }
    assert!(bench.bond.has_fallen_back());
}

#[test]
fn a_partner_that_never_learns_gets_three_messages_a_second() {
    let mut bench = Bench::new(BondMode::Lacp, [None; 2]);
    let message = Lacpdu {
        actor: partner(4, 1, READY).unwrap(),
        partner: End::default(),
    };
    let sent = (0..100).map(|_| {
        bench.bond.receive(0, message, bench.now);
        bench.run(0.1)[0]
    });
    assert_eq!(sent.sum::<usize>(), 30);
}

#[test]
fn a_message_reads_back_unless_it_is_cut_short_or_misaddressed() {
    let bench = Bench::agreed(READY);
    let message = Lacpdu {
        actor: bench.heard[0],
        partner: bench.partners[0].unwrap(),
    };
    let mut frame = message.frame(MAC);
    assert_eq!(Message::parse(&frame), Some(Message::Lacp(message)));
    assert!((0..frame.len()).all(|len| Message::parse(&frame[..len]).is_none()));
    frame[..6].copy_from_slice(&MAC);
    assert_eq!(Message::parse(&frame), None);
}

#[test]
fn flows_spread_evenly_and_stay_on_their_card_when_another_goes() {
    let mut counts = [0; 3];
    for port in 0..3000 {
        let [from, to] = [1, 2].map(|host| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host));
        let pick = |cards: &[usize], payload: &[u8]| {
            let header = ip::Header::new(from.into(), to.into(), protocol::UDP);
            let frame = header.frame(MAC, MAC, &[&udp::header(53, port, payload.len()), payload]);
            pick_card(cards, &Frame::private(&frame, Offload::NONE)).unwrap()
        };
        let card = pick(&[0, 1, 2], b"");
        assert!(card == 1 || pick(&[0, 2], b"another") == card);
        counts[card] += 1;
    }
    assert!(
        counts.iter().all(|count| (900..1100).contains(count)),
        "{counts:?}"
    );
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn whatever_partners_do_one_of_them_gets_all_and_the_bond_recovers(
        steps in prop::collection::vec((0..2usize, any::<bool>(), 3..6u8, any::<u8>(), 0.1..4.0), 0..30)
    ) {
        let mut bench = Bench::agreed(READY);
        for (card, is_up, system, state, seconds) in steps {
            bench.partners[card] = partner(system, 1, state).filter(|_| system > 3);
            bench.with_carrier(card, is_up);
            let duties = bench.after(seconds);
            prop_assert!(is_up || duties[card] == Standby);
            if !duties.contains(&Standby) {
                let [a, b] = [0, 1].map(|card| bench.bond.port(card).unwrap().aggregate());
                prop_assert!(a.is_some() && a == b);
            }
        }
        bench.partners = [1, 2].map(|port| partner(4, port, READY));
        (0..2).for_each(|card| drop(bench.with_carrier(card, true)));
        prop_assert_eq!(bench.after(2.0), [Distributing; 2]);
    }
}
