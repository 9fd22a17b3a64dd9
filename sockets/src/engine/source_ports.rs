//! The ports from which TCP connects.
//!
//! On the shared addresses each is reserved in the kernel and claimed from the switch, which takes
//! system calls. So they come in batches, and a port serves many peers. A batch is used for a short
//! while only, so that an observer cannot learn the ports.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use usnet_channel::control::MAX_RULES;

use super::Lease;

/// Linux's default range, for addresses that the kernel does not have.
const EPHEMERAL: RangeInclusive<u16> = 32_768..=60_999;
const LIFETIME: Duration = Duration::from_secs(30);
const SMALLEST_BATCH: usize = 16;
/// With this many tries the pool grows once about nine ports in ten lead to the same peer.
pub(crate) const TRIES: usize = 32;

struct Port {
    number: u16,
    lease: Arc<Lease>,
    until: Duration,
}

/// The oldest first.
#[derive(Default)]
pub(crate) struct SourcePorts(VecDeque<Port>);

impl SourcePorts {
    pub(crate) fn pick(&self) -> Option<(u16, &Arc<Lease>)> {
        let port = &self.0[(crate::random() as usize).checked_rem(self.0.len())?];
        Some((port.number, &port.lease))
    }

    pub(crate) fn next_batch_len(&self) -> usize {
        self.0.len().clamp(SMALLEST_BATCH, MAX_RULES)
    }

    pub(crate) fn add(&mut self, now: Duration, lease: Arc<Lease>) {
        let Some(number) = lease.port() else { return };
        self.0.push_back(Port {
            number,
            lease,
            until: now + LIFETIME,
        });
    }

    /// Retires old ports, each of which is given up with its last connection. Returns when to call again.
    pub(crate) fn expire(&mut self, now: Duration) -> Option<Duration> {
        while self.0.front()?.until <= now {
            self.0.pop_front();
        }
        Some(self.0.front()?.until)
    }
}

/// Any port of an address that is the stack's alone.
pub(crate) fn random_port() -> u16 {
    let offset = crate::random() % u32::from(EPHEMERAL.end() - EPHEMERAL.start() + 1);
    EPHEMERAL.start() + u16::try_from(offset).unwrap_or_default()
}
