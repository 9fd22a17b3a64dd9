//! The frames that a bond sends for itself. They go ahead of the stacks', or a busy link would
//! starve LACP until the partner gave the card up.

use usnet_matcher::{LinkId, StackId};
use usnet_packet::Offload;

use super::forwarder::{Fate, Forwarder};
use super::{Loss, Origin, Target, Worker};
use crate::bond::message::Lacpdu;
use crate::nic::Frame;

/// Room to announce every address that the host and its services can have.
pub(super) const MAX_WAITING: usize = 1 << 15;

pub(super) struct OwnFrame {
    card: usize,
    link: LinkId,
    bytes: Vec<u8>,
}

impl Worker {
    /// Has this card of `link`'s send finished, untagged frames.
    pub(crate) fn send_own(&mut self, card: usize, link: LinkId, frames: Vec<Vec<u8>>) {
        for frame in frames {
            self.forwarder.queue_own(card, link, frame);
        }
    }

    /// Has this card send `message`, and again if the next is late.
    pub(crate) fn send_lacp(&mut self, card: usize, message: Lacpdu) {
        self.intakes[card].say(message, &mut self.forwarder);
    }

    /// Gives the kernel finished frames of the switch's own, on its interface of `link`.
    pub(crate) fn tell_kernel(&mut self, link: LinkId, frames: &[Vec<u8>]) {
        let exits = &mut self.forwarder.exits;
        exits.outlets.link = link;
        for bytes in frames {
            let frame = Frame::private(bytes, Offload::NONE);
            let fate = exits.send(Target::Stack(StackId::KERNEL), &frame);
            exits.account(Origin::Switch, &frame, fate);
        }
    }
}

impl Forwarder {
    /// Has this card of `link`'s send a finished, untagged frame as soon as it has room.
    pub(super) fn queue_own(&mut self, card: usize, link: LinkId, bytes: Vec<u8>) {
        if self.own_frames.len() < MAX_WAITING {
            self.own_frames.push(OwnFrame { card, link, bytes });
        } else {
            self.exits.drops.lose(Loss::WireFull);
        }
    }

    #[cold]
    pub(super) fn send_own(&mut self) {
        let mut full = Vec::new();
        self.own_frames.retain(|own| {
            if full.contains(&own.card) {
                return true;
            }
            let frame = Frame::private(&own.bytes, Offload::NONE);
            let fate = match self.exits.outlets.wires.send_by(own.card, own.link, frame) {
                Ok(()) => Fate::Sent(Target::Wire),
                Err(Loss::WireFull) => {
                    full.push(own.card);
                    return true;
                }
                Err(loss) => Fate::Lost(Target::Wire, loss),
            };
            self.exits.outlets.link = own.link;
            self.exits.account(Origin::Switch, &frame, fate);
            false
        });
    }
}
