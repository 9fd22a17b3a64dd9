//! Answers for packets that nobody wants.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use usnet_packet::icmp::{self, Kind};
use usnet_packet::protocol::TCP;
use usnet_packet::{ethernet, tcp};

use crate::address::{Address, Direction};
use crate::keyed::Keyed;
use crate::matcher::Verdict;
use crate::packet::{Origin, Packet};
use crate::table::{Port, Site};
use crate::{Action, ClosedPorts, DropReason, Matcher};

/// Lets about a thousand answers a second through, and about 250 at once.
///
/// Each costs a secret, random amount. If the cost were fixed, a stranger could count the answers
/// that are left, and so learn whether a forged packet had found an open port (CVE-2020-25705).
pub(crate) struct Budget {
    /// The microsecond at which all answers so far will have been paid for.
    paid: AtomicU64,
    keyed: Keyed,
}

impl Budget {
    const MAX_COST: u64 = 2000;
    const CREDIT: u64 = 250_000;

    pub(crate) fn new(keyed: Keyed) -> Self {
        let paid = AtomicU64::new(0);
        Self { paid, keyed }
    }

    fn has_room(&self, now: Duration) -> bool {
        self.paid.load(Relaxed) < microseconds(now) + Self::CREDIT
    }

    fn spend(&self, now: Duration) {
        let start = self
            .paid
            .fetch_max(microseconds(now), Relaxed)
            .max(microseconds(now));
        let cost = 1 + self.keyed.hash(Address::BROADCAST, start) % Self::MAX_COST;
        self.paid.fetch_add(cost, Relaxed);
    }
}

fn microseconds(time: Duration) -> u64 {
    time.as_secs() * 1_000_000 + u64::from(time.subsec_micros())
}

impl Matcher {
    /// Drops a unicast packet that has no receiver, and tells its sender where that is safe.
    pub(crate) fn refuse(&mut self, packet: Packet<'_>, site: Site) -> Verdict {
        let (tuple, flags, context) = (
            packet.tuple(Direction::In),
            packet.frame.tcp_flags(),
            packet.context,
        );
        let takes_replies = || {
            let port = self.table.port(site, &tuple);
            port.find(|claim| !claim.is_listener() && claim.hears(&tuple))
                .is_some()
        };
        let (reason, deserves_answer) = match packet.kind {
            Kind::EchoReply(_) => (DropReason::NoFlow, false),
            Kind::NotIcmp if flags.is_request() => (DropReason::ClosedPort, flags.are_valid()),
            // Unless a service has given the port up, this may be a live connection of one that is
            // not back yet after a restart.
            Kind::NotIcmp if packet.frame.is(TCP) => {
                let abandoned = Port::new(Some(&self.table.abandoned_ports), tuple);
                let is_dead = site.is_shared()
                    && self
                        .tracker
                        .last_abandoned(&self.table, tuple.local_port)
                        .is_some()
                    && abandoned.find(|claim| claim.hears(&tuple)).is_some();
                (
                    DropReason::NoFlow,
                    is_dead && flags.are_valid() && !flags.any(tcp::RST),
                )
            }
            // An error would be taken for one about the service's socket, which is open.
            Kind::NotIcmp if takes_replies() => (DropReason::NoFlow, false),
            Kind::NotIcmp => (DropReason::ClosedPort, true),
            _ => (DropReason::UnwantedIcmp, false),
        };
        // A local sender is always told at once, and pays for each answer with its own turn.
        let is_remote = context.origin == Origin::Wire;
        let may_answer = self.table.closed == ClosedPorts::Reject
            && !ethernet::is_group(packet.frame.destination_mac())
            && self.shared.refusals.has_room(context.now);
        reason.unless(deserves_answer && (may_answer || !is_remote))?;
        if !packet.frame.is_whole() {
            return Ok(Action::NeedWhole);
        }
        packet.verify()?;
        if is_remote {
            self.shared.refusals.spend(context.now);
        }
        let answer = match packet.frame.is(TCP) {
            true => tcp::reset(&packet.frame, context.mac),
            false => icmp::unreachable(&packet.frame, context.mac),
        };
        self.answer(&answer, context, Some(reason))
    }
}
