//! Takes frames from a card, and finds their links. Tags and bonding end here, below the matcher.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use usnet_matcher::{DropReason, LinkId};
use usnet_packet::ethernet::{self, Mac};

use super::forwarder::{Fate, Forwarder};
use super::{Attention, Notice, Notifier, Trunk};
use crate::allowance::Allowance;
use crate::bond::Duty;
use crate::bond::message::{Lacpdu, Message, SLOW_PROTOCOLS};
use crate::config::BondMode;
use crate::nic::{Arrival, FRAMES_PER_TURN, Receiver};

/// IEEE 802.3 allows ten frames of the slow protocols a second. More must not reach the control thread.
const SLOW_INTERVAL: Duration = Duration::from_millis(100);
const SLOW_BURST: u32 = 20;
/// How late the control thread's next message may be before the worker repeats the last.
const LACP_PATIENCE: Duration = Duration::from_millis(300);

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
    /// The control thread's last message under the present duty, and when it came.
    said: Option<(Lacpdu, Duration)>,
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
            said: None,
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
        if let Some(sorter) = self.sorter.as_mut().filter(|it| it.duty != duty) {
            sorter.duty = duty;
            sorter.said = None;
        }
    }

    pub(super) fn say(&mut self, message: Lacpdu, forwarder: &mut Forwarder) {
        if let Some(sorter) = &mut self.sorter {
            sorter.said = Some((message, forwarder.exits.now));
            forwarder.queue_own(sorter.card, self.link, message.frame(sorter.mac));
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
                _ => (run.chunk_by(|a, b| vlan(a) == vlan(b)))
                    .for_each(|run| self.untag(run, forwarder)),
            }
        }
    }

    /// Forwards frames of one VLAN together, so that they can be coalesced. A tag that names no link
    /// stays, for the matcher to refuse.
    fn untag(&mut self, run: &[Arrival<'_>], forwarder: &mut Forwarder) {
        let id = vlan(&run[0]);
        let Some(&(_, link)) = (self.trunk.vlans.iter()).find(|(it, _)| Some(it.get()) == id)
        else {
            return forwarder.forward_from_wire(self.trunk.link, run);
        };
        for run in run.chunks(FRAMES_PER_TURN) {
            let mut ends = [0; FRAMES_PER_TURN + 1];
            self.untagged.clear();
            for ((frame, _), end) in run.iter().zip(&mut ends[1..]) {
                let parts = ethernet::split_at_tag(frame).unwrap_or_default().1;
                parts.iter().for_each(|&part| self.untagged.extend(part));
                *end = self.untagged.len();
            }
            let mut batch = [run[0]; FRAMES_PER_TURN];
            for (at, &(_, offload)) in run.iter().enumerate() {
                batch[at] = (&self.untagged[ends[at]..ends[at + 1]], offload);
            }
            forwarder.forward_from_wire(link, &batch[..run.len()]);
        }
    }

    /// Deals with a frame of the slow protocols. The control thread never sees its bytes.
    #[cold]
    fn heed(&mut self, frame: &[u8], forwarder: &mut Forwarder, notifier: &Notifier) -> Fate {
        match Message::parse(frame).filter(|_| self.slow_frames.allows(Instant::now())) {
            Some(Message::Lacp(heard)) => {
                notifier.tell(Notice::Lacp(self.card, heard));
                // Listing a huge table can keep that thread for longer than the partner waits.
                if let Some((said, at)) = self.said
                    && forwarder.exits.now > at + heard.actor.period() + LACP_PATIENCE
                {
                    forwarder.queue_own(self.card, self.trunk.link, said.frame(self.mac));
                }
            }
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

fn vlan((frame, _): &Arrival<'_>) -> Option<u16> {
    Some(ethernet::split_at_tag(frame)?.0)
}
