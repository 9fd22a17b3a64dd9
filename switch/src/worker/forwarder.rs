//! Asks the matcher about each frame, and does as it says.

use std::time::Duration;

use slab::Slab;
use usnet_channel::{Loan, Sent};
use usnet_ixgbe::ForeignMemory;
use usnet_matcher::{Delivery, DropReason, Matcher, StackId, Verdict};
use usnet_packet::{MAX_FRAME_LEN, Offload};

use super::capture::{Capture, Origin};
use super::mail::Label;
use super::outlets::{Outlets, Target};
use super::{Drops, Loss, Traffic};
use crate::nic::{Arrival, Frame};

const _: () = assert!(usnet_channel::HEAD_LEN >= usnet_matcher::HEAD_LEN);

/// From this length on, the card reads a frame from its service's pages. Below it, copying is cheaper.
pub(super) const IN_PLACE_LEN: usize = 2 * usnet_channel::PAGE_SIZE;

/// The stack that sent a frame.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    pub(super) id: StackId,
    /// None for the kernel.
    pub(super) user: Option<u32>,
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
        stacks: u16,
        wire: bool,
    },
    /// The switch answered it, or made another frame of it.
    Handled,
    /// It is a fragment, and waits for the rest.
    Held,
}

/// A stack's frame has to wait for room. Offer it again.
#[derive(Clone, Copy)]
pub(super) struct Blocked;

/// What a verdict leaves to do with the frame itself.
enum Step {
    /// Send this much of it, with this offload if not its own.
    Send(Target, usize, Option<Offload>),
    NeedWhole,
    Done(Fate),
}

pub(super) struct Forwarder {
    pub(super) matcher: Matcher,
    pub(super) exits: Exits,
    /// The pages that the card is reading, by tag, and whose they are unless that service has left.
    pub(super) loans: Slab<Option<(StackId, Loan)>>,
    whole: Box<[u8]>,
}

/// The outlets, and the accounts of what went through them and what did not.
pub(super) struct Exits {
    pub(super) outlets: Outlets,
    pub(super) drops: Drops,
    pub(super) captures: Vec<Capture>,
    /// What the switch made of the current frame, to be captured after it.
    made: Vec<(Vec<u8>, Fate)>,
    /// The time of this turn.
    pub(super) now: Duration,
}

impl Forwarder {
    pub(super) fn new(matcher: Matcher, outlets: Outlets) -> Self {
        let exits = Exits {
            outlets,
            drops: Drops::default(),
            captures: Vec::new(),
            made: Vec::new(),
            now: Duration::ZERO,
        };
        let whole = vec![0; MAX_FRAME_LEN].into();
        Self {
            matcher,
            exits,
            loans: Slab::new(),
            whole,
        }
    }

    pub(super) fn forward_from_wire(&mut self, batch: &[Arrival<'_>]) -> Traffic {
        let mut traffic = Traffic::default();
        (self.matcher).look_ahead(batch.iter().map(|&(frame, _)| frame));
        for &(frame, offload) in batch {
            let Some((to, len)) = self.matcher.try_wire(frame, offload, self.exits.now) else {
                traffic.count_taken(frame.len(), self.forward_unusual(frame, offload));
                continue;
            };
            let fate =
                (self.exits).send(Target::Stack(to), &Frame::private(&frame[..len], offload));
            (self.exits).account(Origin::Wire, &Frame::private(frame, offload), fate);
            traffic.count(frame.len());
        }
        traffic
    }

    #[inline(never)]
    fn forward_unusual(&mut self, frame: &[u8], offload: Offload) -> Fate {
        let verdict = self.matcher.handle_wire(frame, offload, self.exits.now);
        let step = self.exits.obey(verdict, frame.as_ptr());
        let fate = self.exits.finish(step, frame, offload);
        (self.exits).account(Origin::Wire, &Frame::private(frame, offload), fate)
    }

    pub(super) fn forward_from_worker(&mut self, label: Label, frame: &[u8]) {
        let Label {
            to,
            ticket,
            offload,
            ..
        } = label;
        let verdict = self
            .matcher
            .handle_handover(to, ticket, frame, offload, self.exits.now);
        let step = self.exits.obey(verdict, frame.as_ptr());
        let fate = self.exits.finish(step, frame, offload);
        // The first worker has captured it as on its way.
        if !matches!(fate, Fate::Sent(_)) {
            self.exits
                .account(Origin::Switch, &Frame::private(frame, offload), fate);
        }
    }

    /// Forwards a stack's frame that is all in private memory.
    pub(super) fn forward_whole(
        &mut self,
        sender: Sender,
        frame: &mut [u8],
        offload: Offload,
    ) -> Result<Fate, Blocked> {
        let (len, place) = (frame.len(), frame.as_ptr());
        let verdict = self
            .matcher
            .handle_stack(sender.id, frame, len, offload, self.exits.now);
        let step = self.exits.obey(verdict, place);
        let fate = self.exits.finish(step, frame, offload);
        self.exits
            .account_or_wait(sender, &Frame::private(frame, offload), fate)
    }

    /// Forwards a service's frame, unless its way is blocked. Most are decided by their head, and
    /// the rest of them is copied once, to where it is going, or not at all if the card has `pool`.
    #[inline]
    pub(super) fn forward_sent(
        &mut self,
        sender: Sender,
        sent: &mut Sent<'_>,
        pool: Option<&ForeignMemory>,
    ) -> Option<Fate> {
        let (len, mut offload, place) = (sent.len(), sent.offload(), sent.head().as_ptr());
        let verdict =
            self.matcher
                .handle_stack(sender.id, sent.head_mut(), len, offload, self.exits.now);
        let fate = match self.exits.obey(verdict, place) {
            Step::Send(target, len, new_offload) => {
                sent.truncate(len);
                offload = new_offload.unwrap_or(offload);
                let in_place =
                    pool.filter(|_| len >= IN_PLACE_LEN && matches!(target, Target::Wire));
                if in_place.is_some_and(|pool| {
                    self.exits
                        .outlets
                        .send_in_place(sent, pool, self.loans.vacant_key())
                }) {
                    Fate::Lent
                } else {
                    self.exits.send(target, &Frame::shared(sent, offload))
                }
            }
            Step::NeedWhole => return self.forward_copy(sender, sent).ok(),
            Step::Done(fate) => fate,
        };
        self.exits
            .account_or_wait(sender, &Frame::shared(sent, offload), fate)
            .ok()
    }

    #[inline(never)]
    fn forward_copy(&mut self, sender: Sender, sent: &Sent<'_>) -> Result<Fate, Blocked> {
        let mut whole = std::mem::take(&mut self.whole);
        let frame = &mut whole[..sent.len()];
        sent.copy_to(0, frame);
        let result = self.forward_whole(sender, frame, sent.offload());
        self.whole = whole;
        result
    }
}

impl Exits {
    /// Does all of a verdict that needs only the verdict, which ends its borrow of the frame.
    /// `given` is where that frame lies, to tell it from one that the switch made.
    #[inline]
    fn obey(&mut self, verdict: Verdict<'_>, given: *const u8) -> Step {
        match verdict {
            Verdict::Stack {
                to,
                layout,
                offload,
            } => Step::Send(Target::Stack(to), layout.frame_len(), Some(offload)),
            Verdict::Wire { layout } => Step::Send(Target::Wire, layout.frame_len(), None),
            Verdict::Handover { to, ticket } => {
                Step::Send(Target::Elsewhere(to, ticket), usize::MAX, None)
            }
            Verdict::Deliver(delivery) => Step::Done(self.deliver(delivery, given)),
            Verdict::NeedWhole => Step::NeedWhole,
            Verdict::Held => Step::Done(Fate::Held),
            Verdict::Unclaimed { .. } => Step::Done(Fate::Refused(DropReason::UnclaimedPort)),
            Verdict::Drop(reason) => Step::Done(Fate::Refused(reason)),
        }
    }

    /// Takes the step with a frame that is all in private memory.
    #[inline]
    fn finish(&mut self, step: Step, frame: &[u8], offload: Offload) -> Fate {
        match step {
            Step::Send(target, len, new_offload) => {
                let frame = frame.get(..len).unwrap_or(frame);
                self.send(
                    target,
                    &Frame::private(frame, new_offload.unwrap_or(offload)),
                )
            }
            Step::Done(fate) => fate,
            Step::NeedWhole => Fate::Refused(DropReason::UnclaimedPort),
        }
    }

    #[inline(always)]
    fn send(&mut self, target: Target, frame: &Frame<'_>) -> Fate {
        match self.outlets.send(target, frame) {
            Ok(()) => Fate::Sent(target),
            Err(loss) => Fate::Lost(target, loss),
        }
    }

    #[inline(never)]
    fn deliver(&mut self, delivery: Delivery<'_>, given: *const u8) -> Fate {
        let (mut stacks, mut wire) = (0, false);
        let frame = Frame::private(delivery.frame, delivery.offload);
        for &stack in delivery.stacks {
            let target = self.outlets.target(stack, delivery.ticket);
            stacks += u16::from(self.send_copy(target, &frame, given));
        }
        for frame in delivery.wire {
            wire |= self.send_copy(Target::Wire, &Frame::private(frame, Offload::NONE), given);
        }
        match delivery.refused {
            Some(reason) => Fate::Refused(reason),
            None if stacks > 0 || wire => Fate::Copied { stacks, wire },
            None => Fate::Handled,
        }
    }

    /// Sends one frame of a delivery, and tells whether it is the `given` one.
    fn send_copy(&mut self, target: Target, frame: &Frame<'_>, given: *const u8) -> bool {
        let fate = self.send(target, frame);
        self.count(fate);
        let is_given = frame.head().as_ptr() == given;
        if !is_given && !self.captures.is_empty() {
            self.made.push((frame.head().to_vec(), fate));
        }
        is_given
    }

    /// A stack can be made to wait, unlike the wire, which would go on delivering.
    #[inline]
    fn account_or_wait(
        &mut self,
        sender: Sender,
        frame: &Frame<'_>,
        fate: Fate,
    ) -> Result<Fate, Blocked> {
        match fate {
            Fate::Lost(target, loss)
                if self
                    .outlets
                    .is_worth_waiting(target, loss, sender.user, self.now) =>
            {
                Err(Blocked)
            }
            _ => Ok(self.account(Origin::Stack(sender.id), frame, fate)),
        }
    }

    #[inline(always)]
    pub(super) fn account(&mut self, origin: Origin, frame: &Frame<'_>, fate: Fate) -> Fate {
        self.count(fate);
        if !self.captures.is_empty() {
            self.capture(origin, *frame, fate);
        }
        fate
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
        for capture in &self.captures {
            capture.record(self.now, origin, &frame, fate);
            for (bytes, fate) in &self.made {
                capture.record(
                    self.now,
                    Origin::Switch,
                    &Frame::private(bytes, Offload::NONE),
                    *fate,
                );
            }
        }
        self.made.clear();
    }
}
