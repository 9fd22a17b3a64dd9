//! Large payloads that the card reads straight from a service's pages.

use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::{fs, io, thread};

use usnet_channel::{DEFAULT_PAGES, PAGE_SIZE};
use usnet_hw_tests::rigged::{Event, Rig};
use usnet_hw_tests::*;
use usnet_ixgbe::Config;

use super::{Download, stop_cleanly};

/// Overwrites every page of a service's channel, as a wild pointer in it might.
fn scribble(service: &Process) {
    let maps = fs::read_to_string(format!("/proc/{}/maps", service.pid())).unwrap();
    let channel = maps.lines().find(|line| line.contains("usnet-channel"));
    let end = channel.unwrap().split([' ', '-']).nth(1).unwrap();
    // The pages end the channel, after its rings.
    let rubbish = vec![0xA5; DEFAULT_PAGES as usize * PAGE_SIZE];
    let pages = u64::from_str_radix(end, 16).unwrap() - rubbish.len() as u64;
    let memory = format!("/proc/{}/mem", service.pid());
    let memory = fs::File::options().write(true).open(memory).unwrap();
    memory.write_all_at(&rubbish, pages).unwrap();
}

#[test]
fn a_service_that_dies_or_rewrites_its_pages_harms_no_other() {
    isolated(|| {
        let net = Network::rigged(Rig::default()).start();
        let mut steady = Download::start(&net, 1000);
        steady.read_in_place(&net);
        let baseline = net.evidence().mappings;

        for (port, scribbles) in [(1001, false), (1002, true), (1003, true)] {
            let mut doomed = Download::start(&net, port);
            doomed.read_until("its pages to be mapped", || {
                net.evidence().mappings > baseline
            });
            doomed.read_in_place(&net);
            thread::scope(|scope| {
                // This keeps its frames coming meanwhile.
                scope.spawn(|| io::copy(&mut &doomed.stream, &mut io::sink()));
                if scribbles {
                    scribble(&doomed.service);
                }
                doomed.service.kill();
                // It fails only if a reset has ended the copying already.
                let _ = doomed.stream.shutdown(Shutdown::Both);
            });
            steady.read_in_place(&net);
            eventually("its pages to be unmapped", || {
                net.evidence().mappings == baseline
            });
        }
        assert!(net.card_counter("tx_in_place") > 0);
        assert_eq!(net.card_counter("resets"), 0);
        stop_cleanly(net);
    });
}

#[test]
fn a_dead_services_pages_stay_mapped_while_a_hung_card_holds_them() {
    isolated(|| {
        let net = Network::rigged(Rig::default()).start();
        let baseline = net.evidence();
        let mut download = Download::start(&net, 1000);
        download.read_in_place(&net);

        net.inflict(Event::TransmitHang);
        let queued = net.card_counter("tx_in_place");
        eventually("a frame to be stuck in the card", || {
            download.read_what_has_arrived();
            net.card_counter("tx_in_place") > queued
        });
        download.service.kill();
        let unmapped = eventually_some("its pages to be unmapped", || {
            Some(net.evidence()).filter(|now| now.mappings == baseline.mappings)
        });
        assert!(unmapped.resets > baseline.resets, "the card still had them");
        Download::start(&net, 1000).read_in_place(&net);
        stop_cleanly(net);
    });
}

#[test]
fn at_the_locked_memory_limit_payloads_are_copied() {
    isolated(|| {
        let rig = Rig {
            locked_limit: Config::default().locked_bytes() as u64,
            ..Rig::default()
        };
        let net = Network::rigged(rig).start();
        let mut download = Download::start(&net, 1000);
        download.read_until("the refusal", || net.daemon().log().contains("ulimit -l"));
        let segmented = net.evidence().segmented;
        download.read_until("the card to cut copied frames", || {
            net.evidence().segmented > segmented + 100
        });
        assert_eq!(net.evidence().read_only_bytes, 0);
        assert_eq!(net.card_counter("tx_in_place"), 0);
        stop_cleanly(net);
    });
}
