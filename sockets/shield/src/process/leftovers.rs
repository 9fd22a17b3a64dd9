//! Ends the connections that are older than the shield, however idle they are.
//!
//! A stray ACK makes an end answer with its sequence numbers. The proxy takes that for a segment of
//! a connection that it does not know, and resets both ends.

use std::net::SocketAddr;
use std::time::Duration;

use usnet_packet::ethernet::Mac;
use usnet_packet::protocol::TCP;
use usnet_packet::{Offload, ip, tcp};

use super::channels::Channels;
use super::tether::Leftover;
use crate::{Full, Leg, Legs};

/// So many in each interval, so that neither the answers nor the resets overflow a queue.
const BATCH: usize = 32;
const INTERVAL: Duration = Duration::from_millis(1);
/// Stands for a MAC address that the switch fills in.
const ANY: Mac = [0; 6];

#[derive(Default)]
pub(super) struct Leftovers {
    waiting: Vec<Leftover>,
    next_batch: Duration,
}

impl Leftovers {
    pub(super) fn extend(&mut self, leftovers: Vec<Leftover>) {
        self.waiting.extend(leftovers);
    }

    /// Sends the stray ACKs that are due, and returns when the next are.
    pub(super) fn prod(&mut self, now: Duration, channels: &mut Channels) -> Option<Duration> {
        if !self.waiting.is_empty() && now >= self.next_batch {
            self.next_batch = now + INTERVAL;
            for _ in 0..BATCH {
                self.waiting.pop_if(|&mut it| prod(it, channels).is_ok());
            }
        }
        (!self.waiting.is_empty()).then_some(self.next_batch)
    }
}

fn prod(leftover: Leftover, channels: &mut Channels) -> Result<(), Full> {
    match leftover {
        // A socket does not show its link, and the kernel may refuse its segments on any other.
        Leftover::Socket { local, remote } => {
            let frame = stray_ack(remote, local, ANY, 0);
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
            let frame = stray_ack(local, remote, next_hop, snd_una.wrapping_sub(1));
            channels.send(Leg::Wire, link, &[&frame], Offload::NONE)
        }
    }
}

fn stray_ack(from: SocketAddr, to: SocketAddr, next_hop: Mac, sequence: u32) -> Vec<u8> {
    let mut header = [0; 20];
    header[..2].copy_from_slice(&from.port().to_be_bytes());
    header[2..4].copy_from_slice(&to.port().to_be_bytes());
    header[4..8].copy_from_slice(&sequence.to_be_bytes());
    header[12..14].copy_from_slice(&[5 << 4, tcp::ACK]);
    ip::Header::new(from.ip(), to.ip(), TCP).frame(ANY, next_hop, &[&header])
}
