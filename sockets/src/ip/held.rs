//! Packets that no socket would send again, while they wait for their route or neighbour.

use std::collections::HashMap;
use std::sync::Arc;

use usnet_channel::control::routing::{Neighbour, RouteQuery};

use super::inquiry::Asker;
use super::lease::Lease;
use super::{Ip, Outgoing, QUEUE_LIMIT};
use crate::counters::Dropped;

/// The most bytes that wait for one neighbour, as in Linux.
const NEIGHBOUR_QUEUE_LIMIT: usize = 212_992;
/// The most bytes that wait for their routes.
const ROUTE_QUEUE_LIMIT: usize = QUEUE_LIMIT / 4;
/// The most neighbours that have packets waiting, which is as many as Linux keeps.
const MAX_QUEUES: usize = 1024;
/// What a packet counts for beyond its bytes.
const OVERHEAD: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Awaited {
    Route,
    Neighbour(Neighbour),
}

/// A packet that has yet to be routed.
pub(super) enum Unrouted {
    /// A socket's datagram, with its payload.
    Datagram(Outgoing, Vec<u8>),
    /// A frame that answers a stranger's, complete but for its MAC addresses.
    Reply(RouteQuery, Vec<u8>),
}

impl Unrouted {
    pub(super) fn asker(&self) -> Asker {
        match self {
            Self::Datagram(..) => Asker::Socket,
            Self::Reply(..) => Asker::Stranger,
        }
    }

    fn cost(&self) -> usize {
        let (Self::Datagram(_, bytes) | Self::Reply(_, bytes)) = self;
        bytes.len() + OVERHEAD
    }
}

#[derive(Default)]
struct Queue {
    packets: Vec<Unrouted>,
    bytes: usize,
    /// The ports of closed sockets that sent some of these.
    leases: Vec<Arc<Lease>>,
}

#[derive(Default)]
pub(super) struct Held {
    queues: HashMap<Awaited, Queue>,
    bytes: usize,
}

impl Held {
    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Keeps `lease` with each queue that has a datagram from its port.
    pub(super) fn keep(&mut self, lease: &Arc<Lease>) {
        let is_its = |packet: &Unrouted| matches!(packet, Unrouted::Datagram(it, _) if Some(it.from.port()) == lease.port());
        for queue in self.queues.values_mut() {
            if queue.packets.iter().any(is_its) {
                queue.leases.push(lease.clone());
            }
        }
    }

    fn take(&mut self, awaited: Awaited) -> Queue {
        let queue = self.queues.remove(&awaited).unwrap_or_default();
        self.bytes -= queue.bytes;
        queue
    }
}

impl Ip {
    /// Whether any one send surely has room to wait for its route.
    pub(crate) fn can_hold_for_route(&self) -> bool {
        let queue = self.held.queues.get(&Awaited::Route);
        queue.is_none_or(|it| it.bytes <= ROUTE_QUEUE_LIMIT * 3 / 4)
    }

    /// When too much waits, the longest queue gives way to a socket's packet. A stranger's gets
    /// only the first half of any room.
    pub(super) fn hold(&mut self, awaited: Awaited, packet: Unrouted) {
        let share = 1 + usize::from(packet.asker() == Asker::Stranger);
        let limit = match awaited {
            Awaited::Route => ROUTE_QUEUE_LIMIT,
            Awaited::Neighbour(_) => NEIGHBOUR_QUEUE_LIMIT,
        };
        let queued = self.held.queues.get(&awaited).map_or(0, |it| it.bytes);
        let is_full = |held: &Held| {
            let is_new = !held.queues.contains_key(&awaited);
            held.bytes + packet.cost() > QUEUE_LIMIT / share
                || (is_new && held.queues.len() >= MAX_QUEUES / share)
        };
        if queued + packet.cost() > limit / share || (share > 1 && is_full(&self.held)) {
            return self.counters.count(Dropped::SendQueueFull);
        }
        while is_full(&self.held)
            && let Some((&longest, _)) = self.held.queues.iter().max_by_key(|(_, it)| it.bytes)
        {
            self.give_up(longest);
        }
        let queue = self.held.queues.entry(awaited).or_default();
        queue.bytes += packet.cost();
        self.held.bytes += packet.cost();
        queue.packets.push(packet);
    }

    /// Routes anew what has waited for `awaited`, since the routes may have changed meanwhile.
    pub(super) fn release(&mut self, awaited: Awaited) {
        let queue = self.held.take(awaited);
        for packet in queue.packets {
            self.send_unrouted(packet);
        }
        for lease in &queue.leases {
            self.keep_until_sent(lease);
        }
    }

    pub(super) fn release_all(&mut self) {
        for awaited in Vec::from_iter(self.held.queues.keys().copied()) {
            self.release(awaited);
        }
    }

    pub(super) fn give_up(&mut self, awaited: Awaited) {
        for _ in self.held.take(awaited).packets {
            self.counters.count(match awaited {
                Awaited::Route => Dropped::NoRoute,
                Awaited::Neighbour(_) => Dropped::NoNeighbour,
            });
        }
    }
}
