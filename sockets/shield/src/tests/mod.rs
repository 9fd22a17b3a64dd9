//! The proxy between two stacks of `usnet-tcp`, of which one plays the kernel, on a virtual clock.

mod limits;
mod meanings;
mod reported;
mod simulation;
mod world;

use std::net::Shutdown;
use std::time::Duration;

use usnet_packet::tcp::{ACK, FIN, PSH, RST, SYN};
use usnet_tcp::{Error, Options, State};

use self::world::{End, Stream, World};
use crate::{Leg, Reason, Settings};

const ENDS: [End; 2] = [End::Peer, End::Kernel];

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn options(change: impl FnOnce(&mut Options)) -> Options {
    let mut options = Options::default();
    change(&mut options);
    options
}

fn settings(change: impl FnOnce(&mut Settings)) -> Settings {
    let mut settings = Settings::default();
    change(&mut settings);
    settings
}
