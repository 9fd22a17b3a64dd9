//! Connections outlast whatever happens to the card.

use usnet_hw_tests::rigged::{Event, Rig};
use usnet_hw_tests::*;

use super::{Download, stop_cleanly};

#[track_caller]
fn wait_for_carrier(net: &Network, carrier: bool) {
    eventually("the carrier to follow the link", || {
        net.server.link(KERNEL_INTERFACE).carrier == carrier
    });
    assert_eq!(net.status()["card"]["link_mbps"].is_u64(), carrier);
}

#[test]
fn link_loss_under_load_takes_the_carrier_and_at_most_one_reset() {
    isolated(|| {
        let net = Network::rigged(Rig::default()).start();
        let _echo = net.echo_service(7);
        let mut download = Download::start(&net, 1000);
        download.read_in_place(&net);

        net.inflict(Event::Unplug);
        download.read_what_has_arrived();
        wait_for_carrier(&net, false);
        check_echo(&net.server.connect((SERVER_V4, 7)), 1, 100_000);

        net.inflict(Event::Plug);
        wait_for_carrier(&net, true);
        download.read_in_place(&net);
        assert!(net.card_counter("resets") <= 1);
        stop_cleanly(net);
    });
}

#[test]
fn a_transmit_hang_is_reset_under_a_running_transfer() {
    isolated(|| {
        let net = Network::rigged(Rig::default()).start();
        let mut download = Download::start(&net, 1000);
        download.read_in_place(&net);
        net.inflict(Event::TransmitHang);
        download.read_in_place(&net);
        assert_eq!(net.card_counter("resets"), 1);
        net.daemon().wait_for_log("transmit hangs");
        stop_cleanly(net);
    });
}

#[test]
fn a_card_that_reads_as_all_ones_has_no_carrier_until_it_is_back() {
    isolated(|| {
        let net = Network::rigged(Rig::default()).start();
        let mut download = Download::start(&net, 1000);
        download.read_in_place(&net);

        net.inflict(Event::Vanish);
        wait_for_carrier(&net, false);
        net.daemon().wait_for_log("the device is gone");

        net.inflict(Event::Return);
        wait_for_carrier(&net, true);
        download.read_in_place(&net);
        stop_cleanly(net);
    });
}
