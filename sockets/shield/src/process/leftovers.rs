//! Ends the connections that are older than the shield, however idle they are.
//!
//! A stray ACK makes the kernel's socket answer with its sequence numbers. The proxy takes that for
//! a segment of a connection that it does not know, and resets both ends.

use std::time::Duration;

use usnet_packet::protocol::TCP;
use usnet_packet::{Offload, ip, tcp};

use super::channels::Channels;
use super::tether::Leftover;
use crate::{Leg, Legs};

/// So many in each interval, so that neither the answers nor the resets overflow a queue.
const BATCH: usize = 32;
const INTERVAL: Duration = Duration::from_millis(1);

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
            // A socket does not show its link, and the kernel may refuse its segments on any other.
            let links = Vec::from_iter(channels.links().iter().map(|link| link.number));
            for _ in 0..BATCH {
                let Some(frame) = self.waiting.last().map(stray_ack) else {
                    break;
                };
                let mut send = |&link| channels.send(Leg::Inner, link, &[&frame], Offload::NONE);
                if links.iter().try_for_each(&mut send).is_err() {
                    break;
                }
                self.waiting.pop();
            }
        }
        (!self.waiting.is_empty()).then_some(self.next_batch)
    }
}

/// The switch fills in the MAC addresses.
fn stray_ack(&Leftover { local, remote }: &Leftover) -> Vec<u8> {
    let mut header = [0; 20];
    header[..2].copy_from_slice(&remote.port().to_be_bytes());
    header[2..4].copy_from_slice(&local.port().to_be_bytes());
    header[12..14].copy_from_slice(&[5 << 4, tcp::ACK]);
    ip::Header::new(remote.ip(), local.ip(), TCP).frame([0; 6], [0; 6], &[&header])
}
