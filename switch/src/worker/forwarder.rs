//! Asks the matcher about each frame, and does as it says.

use std::collections::VecDeque;
use std::time::Duration;

use slab::Slab;
use usnet_channel::{Loan, Sent};
use usnet_matcher::{Action, DropReason, LinkId, Matcher, StackId};
use usnet_packet::{MAX_FRAME_LEN, Offload, ethernet};

use super::capture::{Capture, Origin};
use super::coalescing::{coalesce, may_coalesce};
use super::outlets::{Outlets, Target};
use super::own_frames::OwnFrame;
use super::{Drops, Loss, Pools, Traffic};
use crate::nic::{Arrival, Frame};

const _: () = assert!(usnet_channel::HEAD_LEN >= usnet_matcher::HEAD_LEN);

/// From this length on, the card reads a frame from its service's pages. Below it, copying is cheaper.
pub(super) const IN_PLACE_LEN: usize = 2 * usnet_channel::PAGE_SIZE;

/// The stack that sent a frame.
pub(super) struct Sender {
    pub(super) id: StackId,
    /// None for the kernel.
    pub(super) user: Option<u32>,
    /// The link that its latest frame is to leave by.
    pub(super) link: LinkId,
    /// What its last frame became, as far as the wire has had no room for it: at most the fragments
    /// of one datagram. The stack's next frame waits behind them.
    pub(super) backlog: VecDeque<Vec<u8>>,
}

/// What became of a frame.
#[derive(Clone, Copy)]
pub(crate) enum Fate {
    Sent(Target),
    /// It goes to the wire from its service's pages, which must now be entered in the loans.
    Lent,
    Lost(Target, Loss),
    Refused(DropReason),
    /// It went to this many stacks, and perhaps to the wire.
    Copied {
        stacks: usize,
        wire: bool,
    },
    /// The switch answered it, or made another frame of it.
    Handled,
    /// It is a fragment, and waits for the rest.
    Held,
}

/// A stack's frame has to wait for room. Offer it again.
pub(super) struct Blocked;

pub(super) struct Forwarder {
    pub(super) matcher: Matcher,
    pub(super) exits: Exits,
    /// The pages that the card is reading, by tag, and whose they are unless that service has left.
    pub(super) loans: Slab<Option<(StackId, Loan)>>,
    pub(super) own_frames: Vec<OwnFrame>,
    whole: Box<[u8]>,
    joined: Vec<u8>,
}

/// The outlets, and the accounts of what went through them and what did not.
pub(super) struct Exits {
    pub(super) outlets: Outlets,
    pub(super) drops: Drops,
    pub(super) captures: Vec<Capture>,
    /// What the switch built from the current frame, to be captured after it.
    built: Vec<(Vec<u8>, Fate)>,
    /// What became of each copy of the current frame, while there are captures.
    copies: Vec<Fate>,
    /// The time of this turn.
    pub(super) now: Duration,
}

impl Forwarder {
    pub(super) fn new(matcher: Matcher, outlets: Outlets) -> Self {
        let exits = Exits {
            outlets,
            drops: Drops::default(),
            captures: Vec::new(),
            built: Vec::new(),
            copies: Vec::new(),
            now: Duration::ZERO,
        };
        Self {
            matcher,
            exits,
            loans: Slab::new(),
            own_frames: Vec::new(),
            whole: vec![0; MAX_FRAME_LEN].into(),
            joined: Vec::new(),
        }
    }

    pub(super) fn forward_from_wire(&mut self, link: LinkId, batch: &[Arrival<'_>]) {
        (self.matcher).look_ahead(batch.iter().map(|&(bytes, _)| bytes));
        if !may_coalesce(batch) {
            return self.forward_each(link, batch);
        }
        let mut joined = std::mem::take(&mut self.joined);
        let (mut packets, mut bytes) = (0, 0);
        coalesce(batch, &mut joined, |arrival| {
            packets += 1;
            bytes += arrival.0.len();
            self.forward_each(link, &[arrival]);
        });
        self.joined = joined;
        // The link's counters are of what was on its wire.
        if let Some(total) = self.exits.outlets.wires.traffic_mut(link) {
            let on_wire: usize = batch.iter().map(|(bytes, _)| bytes.len()).sum();
            total.taken.packets += (batch.len() - packets) as u64;
            total.taken.bytes += (on_wire - bytes) as u64;
        }
    }

    #[inline(never)]
    fn forward_each(&mut self, link: LinkId, batch: &[Arrival<'_>]) {
        self.exits.outlets.link = link;
        let mut traffic = Traffic::default();
        for &(bytes, offload) in batch {
            let frame = Frame::private(bytes, offload);
            let fate = match self.matcher.arrive(link, bytes, offload, self.exits.now) {
                Err(DropReason::Vlan) => self.forward_tagged(bytes, offload),
                verdict => self.obey(verdict, frame, None),
            };
            self.exits.account(Origin::Wire, &frame, fate);
            traffic.count_taken(bytes.len(), fate);
        }
        if let Some(total) = self.exits.outlets.wires.traffic_mut(link) {
            total.taken += traffic;
        }
    }

    /// Accounts for a frame from the wire that has met its `fate` below the matcher.
    pub(super) fn settle(&mut self, link: LinkId, (bytes, offload): Arrival<'_>, fate: Fate) {
        self.exits.outlets.link = link;
        (self.exits).account(Origin::Wire, &Frame::private(bytes, offload), fate);
        if let Some(total) = self.exits.outlets.wires.traffic_mut(link) {
            total.taken.count_taken(bytes.len(), fate);
        }
    }

    /// A tag for VLAN 0 only gives a priority, so its frame is as good as untagged.
    #[cold]
    fn forward_tagged(&mut self, bytes: &[u8], offload: Offload) -> Fate {
        let Some(once) = ethernet::without_priority_tag(bytes) else {
            return Fate::Refused(DropReason::Vlan);
        };
        // A provider's bridge may have put its own before the customer's.
        let untagged = ethernet::without_priority_tag(&once).unwrap_or(once);
        let verdict =
            self.matcher
                .arrive(self.exits.outlets.link, &untagged, offload, self.exits.now);
        self.obey(verdict, Frame::private(&untagged, offload), None)
    }

    /// Forwards a stack's frame that is all in private memory.
    #[inline(never)]
    pub(super) fn forward_whole(
        &mut self,
        sender: &mut Sender,
        bytes: &mut [u8],
        offload: Offload,
    ) -> Result<Fate, Blocked> {
        self.exits.outlets.link = sender.link;
        let (len, now) = (bytes.len(), self.exits.now);
        let verdict = self
            .matcher
            .depart(sender.id, sender.link, bytes, len, offload, now);
        let frame = Frame::private(bytes, offload);
        let fate = self.obey(verdict, frame, Some(sender));
        self.exits.account_or_wait(sender, &frame, fate)
    }

    /// Forwards a service's frame. Most are decided by their head, and the rest of them is copied
    /// once, to where it is going, or not at all if the card has one of `pools`.
    #[inline]
    pub(super) fn forward_sent(
        &mut self,
        sender: &mut Sender,
        sent: &mut Sent<'_>,
        pools: &Pools,
    ) -> Result<Fate, Blocked> {
        let link = LinkId(sent.link());
        sender.link = link;
        self.exits.outlets.link = link;
        let (len, offload, now) = (sent.len(), sent.offload(), self.exits.now);
        let verdict = self
            .matcher
            .depart(sender.id, link, sent.head_mut(), len, offload, now);
        match verdict {
            Ok(Action::Stack { layout, .. } | Action::Wire { layout }) => {
                sent.truncate(layout.frame_len())
            }
            Ok(Action::NeedWhole) => return self.forward_copy(sender, sent),
            _ => {}
        }
        let frame = Frame::shared(sent, offload);
        let fate = match verdict {
            Ok(Action::Wire { layout })
                if len >= IN_PLACE_LEN
                    && self.exits.outlets.wires.send_in_place(
                        link,
                        frame.parsed(layout),
                        pools,
                        self.loans.vacant_key(),
                    ) =>
            {
                Fate::Lent
            }
            _ => self.obey(verdict, frame, Some(sender)),
        };
        self.exits.account_or_wait(sender, &frame, fate)
    }

    #[inline(never)]
    fn forward_copy(&mut self, sender: &mut Sender, sent: &Sent<'_>) -> Result<Fate, Blocked> {
        let mut whole = std::mem::take(&mut self.whole);
        let bytes = &mut whole[..sent.len()];
        sent.copy_to(0, bytes);
        let result = self.forward_whole(sender, bytes, sent.offload());
        self.whole = whole;
        result
    }

    pub(super) fn give(&mut self, to: StackId, link: LinkId, bytes: &[u8]) {
        self.exits.outlets.link = link;
        let frame = Frame::private(bytes, Offload::NONE);
        let fate = self.exits.send(Target::Stack(to), &frame);
        self.exits.account(Origin::Switch, &frame, fate);
    }

    /// Puts a stack's backlog on the wire, as far as there is room. Tells whether any has gone.
    pub(super) fn forward_backlog(&mut self, sender: &mut Sender) -> bool {
        self.exits.outlets.link = sender.link;
        let before = sender.backlog.len();
        while let Some(bytes) = sender.backlog.front() {
            match self
                .exits
                .send(Target::Wire, &Frame::private(bytes, Offload::NONE))
            {
                Fate::Lost(_, Loss::WireFull) => break,
                fate => self.exits.count(fate),
            }
            sender.backlog.pop_front();
        }
        sender.backlog.len() < before
    }

    #[inline(always)]
    fn obey(
        &mut self,
        verdict: Result<Action, DropReason>,
        frame: Frame<'_>,
        sender: Option<&mut Sender>,
    ) -> Fate {
        match verdict {
            Ok(Action::Stack {
                to,
                layout,
                checksum,
            }) => self.exits.send(
                Target::Stack(to),
                &frame.parsed(layout).with_checksum(checksum),
            ),
            Ok(Action::Wire { layout }) => self.exits.send(Target::Wire, &frame.parsed(layout)),
            Ok(Action::Outbox) => self.send_outbox(sender),
            Ok(Action::Held) => Fate::Held,
            Ok(_) => Fate::Refused(DropReason::Malformed),
            Err(reason) => Fate::Refused(reason),
        }
    }

    /// What the wire has no room for joins the backlog of the `sender`, or without one is lost.
    #[inline(never)]
    fn send_outbox(&mut self, mut sender: Option<&mut Sender>) -> Fate {
        let outbox = self.matcher.outbox();
        let (frame, offload) = outbox.frame();
        let copies = outbox
            .stacks()
            .iter()
            .map(|&stack| (Target::Stack(stack), frame, offload));
        let for_wire = outbox
            .wire()
            .map(|bytes| (Target::Wire, bytes, Offload::NONE));
        for (target, bytes, offload) in copies.chain(for_wire) {
            let fate = match (target, &mut sender) {
                (Target::Wire, Some(sender)) => {
                    sender.backlog.push_back(bytes.to_vec());
                    Fate::Sent(target)
                }
                _ => self.exits.send(target, &Frame::private(bytes, offload)),
            };
            self.exits.count(fate);
            if !self.exits.captures.is_empty() {
                match outbox.is_built() {
                    true => self.exits.built.push((bytes.to_vec(), fate)),
                    false => self.exits.copies.push(fate),
                }
            }
        }
        match outbox.refused() {
            Some(reason) => Fate::Refused(reason),
            None if outbox.is_built() => Fate::Handled,
            None => Fate::Copied {
                stacks: outbox.stacks().len(),
                wire: outbox.wire().len() > 0,
            },
        }
    }
}

impl Exits {
    #[inline(always)]
    pub(super) fn send(&mut self, target: Target, frame: &Frame<'_>) -> Fate {
        match self.outlets.send(target, frame) {
            Ok(()) => Fate::Sent(target),
            Err(loss) => Fate::Lost(target, loss),
        }
    }

    /// A stack can be made to wait, unlike the wire, which would go on delivering.
    #[inline(always)]
    fn account_or_wait(
        &mut self,
        sender: &Sender,
        frame: &Frame<'_>,
        fate: Fate,
    ) -> Result<Fate, Blocked> {
        match fate {
            Fate::Refused(DropReason::WorkerBusy) => Err(Blocked),
            Fate::Lost(target, loss)
                if self
                    .outlets
                    .is_worth_waiting(target, loss, sender.user, self.now) =>
            {
                Err(Blocked)
            }
            _ => {
                self.account(Origin::Stack(sender.id), frame, fate);
                Ok(fate)
            }
        }
    }

    #[inline(always)]
    pub(super) fn account(&mut self, origin: Origin, frame: &Frame<'_>, fate: Fate) {
        self.count(fate);
        if !self.captures.is_empty() {
            self.capture(origin, *frame, fate);
        }
    }

    #[inline(always)]
    fn count(&mut self, fate: Fate) {
        match fate {
            Fate::Refused(reason) => self.drops.refuse(reason),
            Fate::Lost(target, loss) => {
                self.outlets.blame(target);
                self.drops.lose(loss);
            }
            _ => {}
        }
    }

    #[cold]
    fn capture(&mut self, origin: Origin, frame: Frame<'_>, fate: Fate) {
        self.captures.retain(|capture| !capture.has_ended());
        for capture in &mut self.captures {
            capture.record(
                self.now,
                self.outlets.link,
                origin,
                &frame,
                fate,
                &self.copies,
            );
            for (bytes, fate) in &self.built {
                capture.record(
                    self.now,
                    self.outlets.link,
                    Origin::Switch,
                    &Frame::private(bytes, Offload::NONE),
                    *fate,
                    &[],
                );
            }
        }
        self.built.clear();
        self.copies.clear();
    }
}
