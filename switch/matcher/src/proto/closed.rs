//! Answers for packets that nobody wants.

use std::time::Duration;

use byteorder::{BE, ByteOrder};
use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::{ETHERNET_LEN, IpVersion};

use crate::inbound::{Owner, is_group_mac};
use crate::packet::{Direction, Packet};
use crate::proto::icmp::{Kind, port_unreachable};
use crate::proto::tcp::{ACK, RST};
use crate::route::{Outcome, Route};
use crate::verdict::Origin;
use crate::{ClosedPorts, DropReason, Matcher};

/// Lets a thousand answers a second through, and 250 at once.
#[derive(Default)]
pub(crate) struct RateLimit {
    /// When all answers so far will have been paid for.
    paid: Duration,
}

impl RateLimit {
    const COST: Duration = Duration::from_millis(1);
    const CREDIT: Duration = Duration::from_millis(250);

    fn has_room(&self, now: Duration) -> bool {
        self.paid < now + Self::CREDIT
    }

    fn spend(&mut self, now: Duration) {
        self.paid = self.paid.max(now) + Self::COST;
    }
}

impl Matcher {
    /// Drops a unicast packet that has no receiver, and tells its sender where that is safe.
    pub(crate) fn refuse(&mut self, packet: &Packet<'_>, owner: Owner, origin: Origin) -> Outcome {
        let flags = packet.flags();
        let is_claimed = matches!(owner, Owner::Unexpected);
        let (reason, deserves_answer) = match Kind::of(packet) {
            Kind::EchoReply => return Err(DropReason::NoFlow),
            Kind::NotIcmp if packet.is(TCP) && flags.is_request() => {
                (DropReason::ClosedPort, flags.are_valid())
            }
            // After a restart this may be a live connection of a service that is not back yet.
            Kind::NotIcmp if packet.is(TCP) => {
                let is_dead = self.rules.is_abandoned(&packet.tuple(Direction::In))
                    && self.addresses.find_shared(packet.destination).is_some();
                (
                    DropReason::NoFlow,
                    is_dead && flags.are_valid() && !flags.any(RST),
                )
            }
            Kind::NotIcmp if is_claimed => return Err(DropReason::NoFlow),
            Kind::NotIcmp => (DropReason::ClosedPort, true),
            _ => return Err(DropReason::UnwantedIcmp),
        };
        reason.unless(deserves_answer && !is_group_mac(packet.bytes))?;
        if !packet.is_whole() {
            return Ok(Route::NeedWhole);
        }
        // A local sender is always told at once, and pays for each answer with its own turn.
        let is_remote = origin == Origin::Wire;
        reason.unless(
            !is_remote
                || self.config.closed == ClosedPorts::Reject && self.refusals.has_room(self.now),
        )?;
        packet.verify()?;
        if is_remote {
            self.refusals.spend(self.now);
        }
        if packet.is(TCP) {
            self.build_reset(packet);
        } else {
            self.build_unreachable(packet);
        }
        Ok(self.outbox.send_built(origin, Some(reason)))
    }

    /// RFC 9293 3.10.7.1.
    fn build_reset(&mut self, packet: &Packet<'_>) {
        let theirs = packet.transport();
        let mut reset = [0; 20];
        reset[..2].copy_from_slice(&theirs[2..4]);
        reset[2..4].copy_from_slice(&theirs[..2]);
        reset[12] = 5 << 4;
        if packet.flags().any(ACK) {
            reset[4..8].copy_from_slice(&theirs[8..12]);
            reset[13] = RST;
        } else {
            let len = u32::try_from(packet.payload_len() + 1).unwrap_or(0);
            BE::write_u32(
                &mut reset[8..],
                BE::read_u32(&theirs[4..]).wrapping_add(len),
            );
            reset[13] = RST | ACK;
        }
        self.build_answer(packet, TCP, &[&reset]);
    }

    /// Quotes as much as every host can receive (RFC 1812 4.3.2.3, RFC 4443 2.4).
    fn build_unreachable(&mut self, packet: &Packet<'_>) {
        let version = packet.layout.version();
        let ([kind, code], pointer) = match version {
            _ if packet.is(UDP) => (port_unreachable(version), 0),
            IpVersion::V4 => ([3, 2], 0),
            IpVersion::V6 => ([4, 1], 6),
        };
        let room = match version {
            IpVersion::V4 => 576 - 28,
            IpVersion::V6 => 1280 - 48,
        };
        let quoted =
            &packet.bytes[ETHERNET_LEN..packet.layout.frame_len().min(ETHERNET_LEN + room)];
        self.build_answer(
            packet,
            version.icmp(),
            &[&[kind, code, 0, 0, 0, 0, 0, pointer], quoted],
        );
    }
}
