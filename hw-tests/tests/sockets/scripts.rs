//! The blocking stream against std's, through every way that a connection can end.

use std::convert::identity;

use usnet_hw_tests::*;
use usnet_sockets::userspace;

use crate::script::{self, Call, End, Step, play_on};

pub(crate) fn reset(mut stream: std::net::TcpStream) {
    stream.call(Call::Reset).unwrap();
}

fn compare(scripts: &[Vec<Step>]) {
    script::compare(
        || Network::tap().start(),
        |peer| play_on!(std::net, scripts, peer, identity),
        |peer| play_on!(userspace, scripts, peer, identity),
    );
}

#[test]
fn every_pair_of_endings_with_and_without_unread_data() {
    isolated(|| compare(&script::pairs_of_endings()));
}

#[test]
fn random_sequences() {
    isolated(|| compare(&script::random_scripts()));
}
