//! Lets the answers to the kernel's DHCP requests in.
//!
//! They are not replies on a flow: they come from a server that was asked by broadcast, and may go
//! to an address that the host does not have yet. The transaction number ties them to the request.

use std::time::Duration;

use byteorder::{BE, ByteOrder};
use usnet_packet::IpVersion;
use usnet_packet::protocol::UDP;

use crate::address::Address;
use crate::packet::{Direction, Packet};
use crate::route::{Outcome, Route};
use crate::{Matcher, Place, StackId, Ticket};

const SERVER_V4: u16 = 67;
const CLIENT_V4: u16 = 68;
const CLIENT_V6: u16 = 546;
const SERVER_V6: u16 = 547;
/// The fixed fields of DHCPv4.
const MIN_LEN_V4: usize = 236;
/// How long answers are let in. A client that still waits asks again sooner.
const PATIENCE: Duration = Duration::from_secs(60);

type Transaction = (IpVersion, u32);

/// The kernel's latest requests, each with its deadline.
#[derive(Default)]
pub(crate) struct Transactions([Option<(Duration, Transaction)>; 8]);

impl Transactions {
    pub(crate) fn note_request(&mut self, packet: &Packet<'_>, now: Duration) {
        if let Some(new) = transaction(packet, Direction::Out) {
            let is_other = |slot: &Option<_>| slot.is_none_or(|(_, known)| known != new);
            let slots = self.0.iter_mut();
            let same_or_oldest =
                slots.min_by_key(|slot| (is_other(slot), slot.map(|(deadline, _)| deadline)));
            if let Some(slot) = same_or_oldest {
                *slot = Some((now + PATIENCE, new));
            }
        }
    }

    fn is_pending(&self, transaction: Transaction, now: Duration) -> bool {
        let mut slots = self.0.iter().flatten();
        slots.any(|&(deadline, known)| known == transaction && now < deadline)
    }
}

/// The transaction of a message that a client sends or receives.
fn transaction(packet: &Packet<'_>, direction: Direction) -> Option<Transaction> {
    if !packet.is(UDP) {
        return None;
    }
    let (tuple, version, message) = (
        packet.tuple(direction),
        packet.layout.version(),
        packet.payload(),
    );
    let operation = match direction {
        Direction::Out => 1,
        Direction::In => 2,
    };
    let number = match (version, tuple.local_port, tuple.remote_port) {
        (IpVersion::V4, CLIENT_V4, SERVER_V4)
            if message.len() >= MIN_LEN_V4 && message[0] == operation =>
        {
            BE::read_u32(&message[4..])
        }
        // A DHCPv6 server may answer from any port.
        (IpVersion::V6, CLIENT_V6, port) if port == SERVER_V6 || direction == Direction::In => {
            BE::read_u24(message.get(1..4)?)
        }
        _ => return None,
    };
    Some((version, number))
}

/// Whether this is a host without an address calling for a server, which may be one of the stacks.
pub(crate) fn is_from_unconfigured_host(packet: &Packet<'_>) -> bool {
    packet.source.is_unspecified()
        && packet.destination == Address::BROADCAST
        && packet.is(UDP)
        && packet.tuple(Direction::In).local_port == SERVER_V4
}

impl Matcher {
    /// Routes `packet` if it answers a request of the kernel's.
    pub(crate) fn dhcp_reply_arrives(
        &mut self,
        packet: &Packet<'_>,
        ticket: Ticket,
    ) -> Option<Outcome> {
        let transaction =
            transaction(packet, Direction::In).filter(|_| !packet.layout.has_options())?;
        if self.config.kernel == Place::Elsewhere {
            return Some(Route::handover(StackId::KERNEL, ticket));
        }
        let is_pending = self.dhcp.is_pending(transaction, self.now);
        is_pending.then(|| self.give(StackId::KERNEL, packet))
    }
}
