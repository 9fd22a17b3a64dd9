//! Ends the connections that are older than the shield, however idle they are.
//!
//! A stray ACK makes an end answer with its sequence numbers. The proxy takes that for a segment of
//! a connection that it does not know, and resets both ends.

use std::time::Duration;

use usnet_channel::control::Link;
use usnet_packet::Offload;
use usnet_packet::ethernet::Mac;
use usnet_packet::tcp::stray_ack;

use super::channels::Channels;
use super::tether::Leftover;
use crate::{Full, Leg, Legs};

/// So many in each interval, so that neither the answers nor the resets overflow a queue.
const BATCH: usize = 32;
const INTERVAL: Duration = Duration::from_millis(1);
/// Between two rounds, since Linux answers at most two stray segments of a connection in a second.
const PAUSE: Duration = Duration::from_millis(600);
/// Stands for a MAC address that the switch fills in.
const ANY: Mac = [0; 6];

#[derive(Default)]
pub(super) struct Leftovers {
    /// Kept until a round has passed with every link up. A card takes seconds to find its link after
    /// a restart, and what was sent meanwhile is lost.
    all: Vec<Leftover>,
    /// How many of them this round has asked about.
    asked: usize,
    next_batch: Duration,
    /// The numbers of the links without carrier.
    links_down: Vec<u8>,
}

impl Leftovers {
    pub(super) fn extend(&mut self, leftovers: Vec<Leftover>) {
        self.all.extend(leftovers);
    }

    /// Begins another round if one of `links` has come up.
    pub(super) fn follow(&mut self, links: &[Link], now: Duration) {
        let down = Vec::from_iter(links.iter().filter(|it| !it.link_up).map(|it| it.number));
        if !self.all.is_empty() && self.links_down.iter().any(|link| !down.contains(link)) {
            self.asked = 0;
            self.next_batch = now + PAUSE;
        }
        self.links_down = down;
    }

    /// Sends the stray ACKs that are due, and returns when the next are.
    pub(super) fn prod(&mut self, now: Duration, channels: &mut Channels) -> Option<Duration> {
        if self.asked < self.all.len() && now >= self.next_batch {
            self.next_batch = now + INTERVAL;
            let batch = self.all[self.asked..].iter().take(BATCH);
            self.asked += batch.take_while(|&&it| prod(it, channels).is_ok()).count();
            if self.asked == self.all.len() && self.links_down.is_empty() {
                *self = Self::default();
            }
        }
        (self.asked < self.all.len()).then_some(self.next_batch)
    }
}

fn prod(leftover: Leftover, channels: &mut Channels) -> Result<(), Full> {
    match leftover {
        // A socket does not show its link, and the kernel may refuse its segments on any other.
        Leftover::Socket { local, remote } => {
            let frame = stray_ack((ANY, remote), (ANY, local), 0);
            let links = Vec::from_iter(channels.links().iter().map(|link| link.number));
            let send = |link| channels.send(Leg::Inner, link, &[&frame], Offload::NONE);
            links.into_iter().try_for_each(send)
        }
        Leftover::Peer {
            local,
            remote,
            link,
            next_hop,
            snd_una,
        } => {
            let frame = stray_ack((ANY, local), (next_hop, remote), snd_una.wrapping_sub(1));
            channels.send(Leg::Wire, link, &[&frame], Offload::NONE)
        }
    }
}
