//! The two ways out, and the replies that wait for them.

use std::collections::VecDeque;

use usnet_packet::ethernet::Mac;
use usnet_packet::{Offload, ParsedFrame};

/// One side of the proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    /// Towards the peers.
    Wire,
    /// Towards the kernel.
    Inner,
}

/// A leg has no room at present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

/// Takes outgoing frames.
pub trait Legs {
    /// Copies out the Ethernet frame that `parts` make up, whole or not at all.
    fn send(&mut self, leg: Leg, link: u8, parts: &[&[u8]], offload: Offload) -> Result<(), Full>;
}

/// Where a connection's frames enter or leave the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hop {
    /// The number of the link.
    pub link: u8,
    /// The host's address on it.
    pub local: Mac,
    /// The address of the peer, or of the router before it.
    pub next_hop: Mac,
}

impl Hop {
    /// The hop of a `frame` that came from `leg`.
    pub(crate) fn of(leg: Leg, link: u8, frame: &ParsedFrame<'_>) -> Self {
        let (local, next_hop) = match leg {
            Leg::Wire => (frame.destination_mac(), frame.source_mac()),
            Leg::Inner => (frame.source_mac(), frame.destination_mac()),
        };
        Self {
            link,
            local,
            next_hop,
        }
    }
}

/// A frame that no splice will send again.
pub(crate) struct Reply {
    pub(crate) link: u8,
    pub(crate) frame: Vec<u8>,
    pub(crate) offload: Offload,
}

/// The replies that wait for each leg.
#[derive(Default)]
pub(crate) struct Outbox([VecDeque<Reply>; 2]);

impl Outbox {
    const CAPACITY: usize = 4096;

    pub(crate) fn push(&mut self, leg: Leg, reply: Reply) -> Result<(), Full> {
        let queue = &mut self.0[leg as usize];
        let has_room = queue.len() < Self::CAPACITY;
        has_room.then(|| queue.push_back(reply)).ok_or(Full)
    }

    pub(crate) fn flush(&mut self, leg: Leg, legs: &mut impl Legs) -> Result<(), Full> {
        let queue = &mut self.0[leg as usize];
        while let Some(reply) = queue.front() {
            legs.send(leg, reply.link, &[&reply.frame], reply.offload)?;
            queue.pop_front();
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(VecDeque::is_empty)
    }
}
