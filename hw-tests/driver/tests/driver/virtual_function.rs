//! Virtual functions, under each kind of host.

use std::sync::Arc;
use std::time::Duration;

use usnet_ixgbe::{Card, Config, Device, Error, Filters, Link, MacAddress, Multicast, Queue};
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::{Clock, Fault, Host, Kind, Spec, Speed};

use crate::bench::{Bench, assert_has, is_readable, small};
use crate::frames::{self, flows, pattern, raw};
use crate::self_test;

const FAMILIES: [Kind; 3] = [Kind::Sfp, Kind::X540, Kind::X550];
pub(crate) const ASSIGNED: MacAddress = [2, 0, 0, 0xF, 0, 1];
const OTHER: MacAddress = [2, 0, 0, 0xF, 0, 2];

pub(crate) fn host(adjust: impl FnOnce(&mut Host)) -> Host {
    let mut host = Host::assigning(ASSIGNED);
    adjust(&mut host);
    host
}

pub(crate) fn function(kind: Kind, adjust: impl FnOnce(&mut Host)) -> Arc<Slot> {
    let mut spec = Spec::virtual_function(kind);
    spec.clock = Clock::manual();
    spec.host = Some(host(adjust));
    Slot::new(spec).unwrap()
}

fn refusal(slot: Arc<Slot>, adjust: impl FnOnce(&mut Config)) -> String {
    let mut config = small();
    adjust(&mut config);
    Card::start(slot, &config).err().unwrap().to_string()
}

fn filters(adjust: impl FnOnce(&mut Filters)) -> Filters {
    let mut filters = Filters::default();
    adjust(&mut filters);
    filters
}

fn groups(count: u8) -> Vec<MacAddress> {
    (0..count)
        .map(|number| [0x33, 0x33, 0xFF, 0, 0x48, number])
        .collect()
}

impl Bench {
    fn hears(&mut self, to: MacAddress) -> bool {
        self.model.receive(&raw(to, 0, 60));
        !self.received(0).is_empty()
    }
}

#[test]
fn each_family_runs_under_each_version_of_the_mailbox() {
    for kind in FAMILIES {
        for version in 0..=3 {
            let slot = function(kind, |host| host.mailbox_version = version);
            let mut bench = Bench::on(&slot);
            assert_eq!(bench.card.mac(), ASSIGNED);
            assert!(bench.card.model().to_string().ends_with("virtual function"));
            for _ in 0..100 {
                bench.assert_passes_traffic();
            }
            bench.run_for(10);
            let stats = bench.card.stats();
            assert_eq!(
                (stats.rx_packets, stats.rx_bytes, stats.resets),
                (100, 10_400, 0)
            );
            assert_eq!((stats.tx_packets, stats.tx_bytes), (100, 10_400));
            assert_eq!(bench.model.activity().context_checked, 100);
            drop(bench);
            assert_eq!(
                (slot.card().is_bus_master(), slot.card().mappings()),
                (false, 0)
            );
        }
    }
}

#[test]
fn plain_and_segmented_frames_each_keep_their_context() {
    let mut bench = Bench::on(&function(Kind::Sfp, |_| {}));
    let plain = bench.own_frame(OTHER, 40);
    assert_eq!(bench.offer(&vec![bench.own_frame(OTHER, 60); 40]), 40);
    bench.sent();
    let mut long = frames::tcp(OTHER, flows()[0], &pattern(0, 2800));
    long[6..12].copy_from_slice(&ASSIGNED);
    for _ in 0..2 {
        let Queue { tx, pool, .. } = &mut bench.queues[0];
        let mut batch = [&long, &plain].map(|frame| pool.copy_of(frame).unwrap());
        frames::offload(&mut batch[0], Some(1400));
        tx.send(pool, &mut batch.into());
        let sent = bench.sent();
        assert!(sent.iter().map(Vec::len).eq([1454, 1454, 60]));
        assert!(frames::verified_payload(&sent[1], flows()[0], 1400).is_some());
    }
    assert_eq!(bench.model.activity().context_checked, 44);
}

#[test]
fn two_queues_each_get_flows_and_an_interrupt() {
    let mut config = small();
    config.queues = 2;
    for kind in FAMILIES {
        let mut bench = Bench::with(&function(kind, |_| {}), &config);
        let (mut from, to) = flows()[0];
        let mut counts = [0; 2];
        for port in 0..40 {
            for queue in &mut bench.queues {
                queue.rx.wait(Duration::ZERO);
                assert!(queue.rx.arm());
            }
            from.set_port(port * 1021);
            bench.model.receive(&frames::tcp(ASSIGNED, (from, to), &[]));
            for (queue, count) in counts.iter_mut().enumerate() {
                let is_signalled = is_readable(&bench.queues[queue].rx);
                assert_eq!(bench.received(queue).len(), usize::from(is_signalled));
                *count += usize::from(is_signalled);
            }
        }
        assert!(
            counts[0] > 5 && counts[1] > 5 && counts[0] + counts[1] == 40,
            "{counts:?}"
        );
    }
}

#[test]
fn what_a_function_cannot_have_is_refused_with_the_reason() {
    let usual = || function(Kind::Sfp, |_| {});
    let old = function(Kind::X540, |host| host.mailbox_version = 0);
    let with_dcb = function(Kind::X540, |host| host.traffic_classes = 4);
    let old_and_jumbo = function(Kind::Sfp, |host| {
        (host.mailbox_version, host.mtu) = (0, 9000)
    });
    for (error, reason) in [
        (
            refusal(usual(), |config| config.queues = 3),
            "from 1 to 2, not 3",
        ),
        (
            refusal(old, |config| config.queues = 2),
            "from 1 to 1, not 2",
        ),
        (refusal(with_dcb, |_| {}), "DCB"),
        (refusal(old_and_jumbo, |_| {}), "this MTU"),
        (
            refusal(usual(), |config| config.loopback = true),
            "loopback",
        ),
        (
            refusal(usual(), |config| config.filters.promiscuous = true),
            "promiscuous",
        ),
        (
            refusal(usual(), |config| config.filters.unicast = vec![OTHER]),
            "trust on",
        ),
    ] {
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn an_untrusted_function_hears_only_the_groups_that_it_lists() {
    for version in [1, 3] {
        let mut bench = Bench::on(&function(Kind::X540, |host| host.mailbox_version = version));
        assert!(bench.card.must_list_groups());
        assert!(bench.hears([0xFF; 6]) && !bench.hears(groups(1)[0]));
        for count in [29, 30] {
            bench
                .card
                .set_filters(filters(|filters| filters.needed_groups = groups(count)))
                .unwrap();
            let heard = groups(31)
                .into_iter()
                .take_while(|&group| bench.hears(group));
            assert_eq!(heard.count(), usize::from(count));
        }
        let too_many = filters(|filters| filters.multicast = Multicast::Groups(groups(31)));
        let error = bench.card.set_filters(too_many).unwrap_err();
        assert!(error.to_string().contains("to 30, not 31"), "{error}");
        assert!(bench.hears(groups(1)[0]));
    }
}

#[test]
fn a_trusted_function_gets_what_it_asks_for() {
    let mut bench = Bench::on(&function(Kind::X550, |host| host.is_trusted = true));
    let (stranger, group) = ([2; 6], groups(40)[39]);
    for (filters, expected) in [
        (Filters::default(), [false, false, true]),
        (
            filters(|filters| filters.unicast = vec![OTHER, [4; 6]]),
            [true, false, true],
        ),
        (
            filters(|filters| filters.multicast = Multicast::Groups(groups(30))),
            [false; 3],
        ),
        (
            filters(|filters| filters.multicast = Multicast::Groups(groups(31))),
            [false, false, true],
        ),
        (filters(|filters| filters.promiscuous = true), [true; 3]),
    ] {
        bench.card.set_filters(filters).unwrap();
        assert!(!bench.card.must_list_groups());
        assert_eq!([OTHER, stranger, group].map(|to| bench.hears(to)), expected);
    }
}

#[test]
fn its_own_broadcasts_do_not_come_back() {
    let mut bench = Bench::on(&function(Kind::Sfp, |_| {}));
    let (free, strangers) = (bench.free_pages(), [raw([0xFF; 6], 0, 60)]);
    bench.offer(&[bench.own_frame([0xFF; 6], 60)]);
    bench.model.receive(&strangers[0]);
    assert_eq!(bench.received(0), strangers);
    bench.run_for(1);
    assert_eq!(
        (bench.card.stats().rx_echoes, bench.free_pages()),
        (1, free)
    );
}

#[test]
fn without_an_assigned_address_it_picks_one_and_keeps_it_through_resets() {
    let slot = function(Kind::Sfp, |host| host.address = None);
    let mut bench = Bench::on(&slot);
    let mac = bench.card.mac();
    assert_eq!(mac[0] & 3, 2);
    bench.assert_passes_traffic();
    bench.model.inject(Fault::HostResets(Duration::ZERO));
    bench.run_for(1);
    assert_eq!((bench.card.mac(), bench.card.stats().resets), (mac, 1));
    bench.assert_passes_traffic();
    drop(bench);
    assert_ne!(Bench::on(&slot).card.mac(), mac);
}

#[test]
fn a_port_vlan_is_invisible() {
    let mut bench = Bench::on(&function(Kind::X540, |host| host.port_vlan = Some(100)));
    let frame = [bench.own_frame(ASSIGNED, 1514)];
    bench.offer(&frame);
    let tagged = bench.sent().remove(0);
    assert_eq!(tagged[12..16], [0x81, 0, 0, 100]);
    bench.model.receive(&tagged);
    assert_eq!(bench.received(0), frame);
}

#[test]
fn jumbo_frames_on_an_82599_need_a_host_that_has_them() {
    for (host_mtu, is_allowed) in [(1500, false), (9000, true)] {
        let mut bench = Bench::on(&function(Kind::Sfp, |host| host.mtu = host_mtu));
        assert_eq!(bench.card.set_mtu(9000).is_ok(), is_allowed);
        bench.model.receive(&raw(ASSIGNED, 0, 9014));
        assert_eq!(bench.received(0).len(), usize::from(is_allowed));
        bench.assert_passes_traffic();
    }
}

#[test]
fn late_replies_are_waited_for_up_to_a_second() {
    let late = |millis| {
        function(Kind::X550, |host| {
            host.reply_delay = Duration::from_millis(millis)
        })
    };
    Bench::on(&late(900)).assert_passes_traffic();
    assert!(refusal(late(1500), |_| {}).contains("does not answer"));
}

#[test]
fn a_request_that_the_host_writes_over_is_sent_again() {
    let mut spec = Spec::virtual_function(Kind::X540);
    spec.clock = Clock::manual();
    spec.link_delay = Duration::from_millis(100);
    spec.host = Some(host(|host| host.reply_delay = Duration::from_millis(500)));
    let mut bench = Bench::on(&Slot::new(spec).unwrap());
    // The host announces the link while the request waits.
    bench.model.set_partner(Some(Speed::G1));
    bench.card.set_mtu(9000).unwrap();
    bench.run_for(1);
    bench.model.receive(&raw(ASSIGNED, 0, 9014));
    assert_eq!((bench.received(0).len(), bench.card.stats().resets), (1, 0));
}

#[test]
fn the_link_follows_the_cable_and_the_hosts_operator() {
    let mut bench = Bench::on(&function(Kind::Sfp, |_| {}));
    for partner in [None, Some(Speed::G10)] {
        bench.card.upkeep().unwrap();
        assert!(!is_readable(&bench.card));
        bench.model.set_partner(partner);
        assert!(is_readable(&bench.card));
        bench.card.upkeep().unwrap();
        assert_eq!(bench.card.link().is_up(), partner.is_some());
    }
    assert_eq!(bench.card.stats().resets, 0);
    for allows_link in [false, true] {
        bench
            .model
            .set_host(host(|host| host.allows_link = allows_link));
        bench.run_for(1);
        assert_eq!(bench.card.link().is_up(), allows_link);
    }
    bench.assert_passes_traffic();
}

#[test]
fn a_reset_of_the_host_under_traffic_loses_no_page_setting_or_total() {
    for kind in FAMILIES {
        let mut bench = Bench::on(&function(kind, |_| {}));
        bench
            .card
            .set_filters(filters(|filters| filters.needed_groups = groups(1)))
            .unwrap();
        let (free, burst) = (bench.free_pages(), vec![bench.own_frame(OTHER, 1000); 10]);
        bench.assert_passes_traffic();
        bench.run_for(1);
        bench.model.receive(&raw(ASSIGNED, 0, 60));
        bench
            .model
            .inject(Fault::HostResets(Duration::from_secs(5)));
        assert_eq!((bench.offer(&burst), bench.received(0).len()), (10, 1));
        assert!(matches!(bench.card.upkeep(), Err(Error::HostDown)));
        for _ in 0..20 {
            if bench.card.link() == Link::Failed {
                bench.offer(&burst);
                bench.slot.sleep(Card::UPKEEP_INTERVAL);
                let _ = bench.card.upkeep();
            }
        }
        assert_eq!(
            (bench.card.stats().rx_packets, bench.free_pages()),
            (1, free)
        );
        bench.assert_passes_traffic();
        assert!(bench.hears(groups(1)[0]));
    }
}

#[test]
fn a_new_assigned_address_stops_the_function_and_says_why() {
    let mut bench = Bench::on(&function(Kind::X540, |_| {}));
    bench
        .model
        .set_host(host(|host| host.address = Some(OTHER)));
    let error = bench.card.upkeep().unwrap_err();
    assert!(error.to_string().contains("assigned another"), "{error}");
}

#[test]
fn the_self_test_skips_loopback() {
    let (failures, report) = self_test::run(&[function(Kind::X550, |_| {})]);
    assert_eq!(failures, 0, "{report}");
    assert_has(
        &report,
        &["X550 virtual function", "skipped", "V1_3", "up at 10000"],
    );
}
