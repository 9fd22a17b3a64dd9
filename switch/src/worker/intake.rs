//! Takes frames from a card, and finds their links. Tags and bonding end here, below the matcher.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use usnet_matcher::{DropReason, LinkId};
use usnet_packet::ethernet::{self, Mac};

use super::forwarder::{Fate, Forwarder};
use super::{Attention, Notice, Notifier, Trunk};
use crate::allowance::Allowance;
use crate::bond::Duty;
use crate::bond::message::{Message, SLOW_PROTOCOLS};
use crate::config::BondMode;
use crate::nic::{Arrival, Receiver};

/// IEEE 802.3 allows ten frames of the slow protocols a second. More must not reach the control thread.
const SLOW_INTERVAL: Duration = Duration::from_millis(100);
const SLOW_BURST: u32 = 20;

/// One worker's receive queue of one card.
pub(super) struct Intake {
    receiver: Box<dyn Receiver>,
    pub(super) attention: Attention,
    link: LinkId,
    /// None for a card on its own without VLANs, whose frames all go straight to the matcher.
    sorter: Option<Sorter>,
}

struct Sorter {
    trunk: Trunk,
    card: usize,
    mac: Mac,
    duty: Duty,
    slow_frames: Allowance,
    untagged: Vec<u8>,
}

impl Intake {
    /// For the card with this number and address, which is one of `trunk`'s.
    pub(super) fn new(receiver: Box<dyn Receiver>, trunk: &Trunk, card: usize, mac: Mac) -> Self {
        let sorter = (trunk.bond.is_some() || !trunk.vlans.is_empty()).then(|| Sorter {
            trunk: trunk.clone(),
            card,
            mac,
            duty: trunk.first_duty(),
            slow_frames: Allowance::new(SLOW_INTERVAL, SLOW_BURST, Instant::now()),
            untagged: Vec::new(),
        });
        Self {
            receiver,
            attention: Attention::Paused,
            link: trunk.link,
            sorter,
        }
    }

    pub(super) fn set_duty(&mut self, duty: Duty) {
        if let Some(sorter) = &mut self.sorter {
            sorter.duty = duty;
        }
    }

    /// Tells whether any frame has come.
    #[inline]
    pub(super) fn take_turn(&mut self, forwarder: &mut Forwarder, notifier: &Notifier) -> bool {
        let count = self.receiver.receive(&mut |batch| match &mut self.sorter {
            None => forwarder.forward_from_wire(self.link, batch),
            Some(sorter) => sorter.forward(batch, forwarder, notifier),
        });
        count > 0
    }

    /// Asks for a signal at the next frame. False if one waits already.
    pub(super) fn arm(&mut self) -> bool {
        self.receiver.arm()
    }
}

impl AsFd for Intake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }
}

impl Sorter {
    fn forward(&mut self, batch: &[Arrival<'_>], forwarder: &mut Forwarder, notifier: &Notifier) {
        let link = self.trunk.link;
        let speaks_lacp = self.trunk.bond == Some(BondMode::Lacp);
        for run in batch.chunk_by(|a, b| ether_type(a) == ether_type(b)) {
            match ether_type(&run[0]) {
                Some(SLOW_PROTOCOLS) if speaks_lacp => {
                    for &arrival in run {
                        let fate = self.heed(arrival.0, forwarder, notifier);
                        forwarder.settle(link, arrival, fate);
                    }
                }
                _ if self.duty == Duty::Standby => {
                    for &arrival in run {
                        forwarder.settle(link, arrival, Fate::Refused(DropReason::Standby));
                    }
                }
                Some(ethernet::IPV4 | ethernet::IPV6) => forwarder.forward_from_wire(link, run),
                _ => run.iter().for_each(|&it| self.untag(it, forwarder)),
            }
        }
    }

    /// A tag that names no link stays, for the matcher to refuse.
    fn untag(&mut self, (frame, offload): Arrival<'_>, forwarder: &mut Forwarder) {
        if let Some((id, parts)) = ethernet::split_at_tag(frame)
            && let Some(&(_, link)) = self.trunk.vlans.iter().find(|(it, _)| it.get() == id)
        {
            self.untagged.clear();
            parts.iter().for_each(|&part| self.untagged.extend(part));
            forwarder.forward_from_wire(link, &[(&self.untagged, offload)]);
        } else {
            forwarder.forward_from_wire(self.trunk.link, &[(frame, offload)]);
        }
    }

    /// Deals with a frame of the slow protocols. The control thread never sees its bytes.
    #[cold]
    fn heed(&mut self, frame: &[u8], forwarder: &mut Forwarder, notifier: &Notifier) -> Fate {
        match Message::parse(frame).filter(|_| self.slow_frames.allows(Instant::now())) {
            Some(Message::Lacp(message)) => notifier.tell(Notice::Lacp(self.card, message)),
            Some(Message::Marker(marker)) => {
                let response = marker.response(self.mac);
                forwarder.queue_own(self.card, self.trunk.link, response);
            }
            None => return Fate::Refused(DropReason::BadLacp),
        }
        Fate::Handled
    }
}

#[inline]
fn ether_type((frame, _): &Arrival<'_>) -> Option<u16> {
    Some(ethernet::Header::parse(frame)?.ether_type)
}
