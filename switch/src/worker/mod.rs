//! A forwarding thread. It has a queue pair of every card, a queue of each of the kernel's
//! interfaces, a way into every service and a matcher, so it delivers each frame that it receives.

mod by_id;
mod calls;
mod capture;
mod coalescing;
mod counters;
mod forwarder;
mod inlet;
mod intake;
mod outlets;
mod own_frames;
mod selection;
#[cfg(test)]
mod tests;
mod trunk;
mod turns;
mod wires;

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Poll, Token};
use usnet_matcher::{LinkId, Matcher, StackId, Table};

use self::by_id::ById;
pub(crate) use self::calls::Handle;
use self::calls::{Alarm, Call};
pub(crate) use self::capture::{Capture, Origin, Progress, Record};
pub(crate) use self::counters::{Drops, Loss, PortTraffic, Traffic};
pub(crate) use self::forwarder::Fate;
use self::forwarder::Forwarder;
pub(crate) use self::inlet::Source;
use self::inlet::{Inlet, InletId, Stop};
use self::intake::Intake;
use self::outlets::Outlets;
pub(crate) use self::outlets::{SHIELD_USER, Sink, Target};
pub(crate) use self::selection::{Ports, Protocol, Selection, any_of};
pub(crate) use self::trunk::Trunk;
pub(crate) use self::wires::Pools;
use self::wires::Wires;
use crate::bond::Duty;
use crate::bond::message::Lacpdu;
use crate::nic::{FRAMES_PER_TURN, QueuePair};

/// The turns that a departing service gets for what it sent last; enough to empty any ring.
const LAST_TURNS: usize = usnet_channel::MAX_PAGES as usize / FRAMES_PER_TURN;

/// The tokens of inlets are their numbers, and those of cards theirs counted from this.
const FIRST_CARD: usize = 1 << 20;
const ALARM: Token = Token(usize::MAX);

/// What a worker has to tell the control thread.
pub(crate) enum Notice {
    /// A stack's port cannot be used again, for this cause.
    Failed(StackId, String),
    /// A service would gain from [`Worker::set_pools`].
    WantsPool(StackId),
    /// The card with this number has heard from its partner.
    Lacp(usize, Lacpdu),
    /// The worker's thread is ending.
    Ended,
}

/// The way to the control thread.
#[derive(Clone)]
pub(crate) struct Notifier {
    pub(crate) notices: mpsc::Sender<Notice>,
    pub(crate) waker: Arc<mio::Waker>,
}

impl Notifier {
    fn tell(&self, notice: Notice) {
        // Either fails only when the control thread is on its way out.
        let _ = self.notices.send(notice);
        let _ = self.waker.wake();
    }
}

/// How a worker attends to a source of frames.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attention {
    /// It gets turns, and last had frames at this time.
    Active(Duration),
    /// It will signal.
    Armed,
    /// It waits for the control thread.
    Paused,
}

pub(crate) struct Worker {
    forwarder: Forwarder,
    /// One for each card, in the order of their numbers.
    intakes: Vec<Intake>,
    /// The stacks that send by this worker.
    inlets: ById<InletId, Inlet>,
    /// The active ones, in the order of their turns.
    queue: Vec<InletId>,
    served: Vec<InletId>,
    poll: Poll,
    calls: mpsc::Receiver<Call>,
    notifier: Notifier,
    epoch: Instant,
    busy_poll: bool,
    /// Whether the worker means to sleep after this turn, and so arms every port that is empty.
    is_drowsy: bool,
    running: bool,
}

impl Worker {
    /// A worker for each list of `queues`, which has a pair of every card of the `trunks`, in order.
    /// All start with `table`, and count time from `epoch`.
    pub(crate) fn for_queues(
        queues: Vec<Vec<QueuePair>>,
        trunks: &[Trunk],
        table: &Arc<Table>,
        notifier: &Notifier,
        epoch: Instant,
        busy_poll: bool,
    ) -> io::Result<Vec<(Self, Handle)>> {
        let (mut polls, mut alarms) = (Vec::new(), Vec::new());
        for queues in &queues {
            let poll = Poll::new()?;
            for (card, pair) in queues.iter().enumerate() {
                watch(&poll, &pair.receiver, Token(FIRST_CARD + card))?;
            }
            alarms.push(Waker::from(Arc::new(Alarm(mio::Waker::new(
                poll.registry(),
                ALARM,
            )?))));
            polls.push(poll);
        }
        let matchers = Matcher::for_workers(table, alarms.clone());
        let parts = queues.into_iter().zip(matchers).zip(polls).zip(alarms);
        let workers = parts.map(|(((queues, matcher), poll), alarm)| {
            let (sender, calls) = mpsc::channel();
            let cards = trunks
                .iter()
                .flat_map(|trunk| trunk.cards.iter().map(move |card| (trunk, card)));
            let halves = cards.zip(queues).map(|((trunk, &(card, mac)), pair)| {
                (
                    Intake::new(pair.receiver, trunk, card, mac),
                    pair.transmitter,
                )
            });
            let (intakes, transmitters) = halves.unzip();
            let worker = Self {
                forwarder: Forwarder::new(
                    matcher,
                    Outlets::new(Wires::new(transmitters, trunks), notifier.clone()),
                ),
                intakes,
                inlets: ById::new(),
                queue: Vec::new(),
                served: Vec::new(),
                poll,
                calls,
                notifier: notifier.clone(),
                epoch,
                busy_poll,
                is_drowsy: false,
                running: true,
            };
            (
                worker,
                Handle {
                    calls: sender,
                    alarm,
                },
            )
        });
        Ok(workers.collect())
    }

    /// Begins to take frames from the wire.
    pub(crate) fn open_wire(&mut self) {
        let now = self.now();
        for intake in &mut self.intakes {
            intake.attention = Attention::Active(now);
        }
    }

    /// Gives each card of a bond its duty.
    pub(crate) fn set_duties(&mut self, trunk: &Trunk, duties: &[Duty]) {
        self.forwarder.exits.outlets.wires.set_duties(trunk, duties);
        for (&(card, _), &duty) in trunk.cards.iter().zip(duties) {
            self.intakes[card].set_duty(duty);
        }
    }

    /// Forwards the replies that came before the switch had heard of their flows.
    pub(crate) fn forward_early_replies(&mut self) {
        let now = self.now();
        for (link, frame, offload) in self.forwarder.matcher.early_replies(now) {
            self.forwarder.forward_from_wire(link, &[(&frame, offload)]);
        }
    }

    /// Gives stacks frames that the switch has built, each as if it had come by a link.
    pub(crate) fn give(&mut self, frames: &[(StackId, LinkId, Vec<u8>)]) {
        for (stack, link, bytes) in frames {
            self.forwarder.give(*stack, *link, bytes);
        }
    }

    pub(crate) fn matcher(&mut self) -> &mut Matcher {
        &mut self.forwarder.matcher
    }

    /// The time, as its matcher counts it.
    pub(crate) fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// Begins to deliver to a stack, which belongs to `user` unless it is the kernel.
    pub(crate) fn add_outlet(&mut self, id: StackId, user: Option<u32>, sink: Sink) {
        self.forwarder.exits.outlets.add(id, user, sink);
    }

    pub(crate) fn remove_outlet(&mut self, id: StackId) {
        self.forwarder.exits.outlets.remove(id);
    }

    /// Begins to take what a stack sends.
    pub(crate) fn add_inlet(
        &mut self,
        id: StackId,
        user: Option<u32>,
        source: Source,
    ) -> io::Result<()> {
        let inlet = Inlet::new(id, user, source);
        let id = inlet.id();
        watch(&self.poll, &inlet, Token(id.0))?;
        self.inlets.insert(id, inlet);
        self.activate(id, self.now());
        Ok(())
    }

    /// Forwards what a service has left in its ring, and then takes no more from it.
    pub(crate) fn remove_inlet(&mut self, id: StackId) {
        let Some(mut inlet) = self.inlets.remove(InletId::service(id)) else {
            return;
        };
        for _ in 0..LAST_TURNS {
            if let (_, Stop::Empty | Stop::Failed(_)) = inlet.take_turn(&mut self.forwarder) {
                break;
            }
        }
        inlet.abandon(&mut self.forwarder.exits.drops);
        // Closing would not do: the service may still hold the same open file.
        let _ = self
            .poll
            .registry()
            .deregister(&mut SourceFd(&inlet.as_fd().as_raw_fd()));
        self.queue.retain(|&other| other != inlet.id());
        for (_, loan) in &mut self.forwarder.loans {
            loan.take_if(|(owner, _)| *owner == id);
        }
    }

    /// Gives the kernel's interfaces turns again after [`Notice::Failed`].
    pub(crate) fn resume_kernel(&mut self) {
        for id in kernel_inlets() {
            if let Some(inlet) = self.inlets.get_mut(id)
                && inlet.attention == Attention::Paused
            {
                inlet.attention = Attention::Armed;
                self.activate(id, self.now());
            }
        }
    }

    /// From now on the cards read a service's large frames from `pools`.
    pub(crate) fn set_pools(&mut self, id: StackId, pools: Pools) {
        if let Some(inlet) = self.inlets.get_mut(InletId::service(id)) {
            inlet.pools = pools;
        }
    }

    pub(crate) fn capture(&mut self, capture: Capture) {
        self.forwarder.exits.captures.push(capture);
    }

    /// Replaces the stacks that the capture with this `progress` wants.
    pub(crate) fn retarget_capture(&mut self, progress: &Arc<Progress>, stacks: Vec<StackId>) {
        let mut captures = self.forwarder.exits.captures.iter_mut();
        if let Some(capture) = captures.find(|it| Arc::ptr_eq(&it.progress, progress)) {
            capture.selection.stacks = stacks;
        }
    }

    pub(crate) fn stop(&mut self) {
        self.running = false;
    }

    pub(crate) fn drops(&self) -> &Drops {
        &self.forwarder.exits.drops
    }

    /// This worker's part of each link's traffic on the wire, in the order of their numbers.
    pub(crate) fn wire_traffic(&self) -> Vec<PortTraffic> {
        self.forwarder.exits.outlets.wires.traffic().collect()
    }

    /// This worker's part of each stack's traffic.
    pub(crate) fn stack_traffic(&self) -> impl Iterator<Item = (StackId, PortTraffic)> {
        self.forwarder.exits.outlets.traffic().map(|(id, given)| {
            let inlets = match id {
                StackId::KERNEL => kernel_inlets().collect(),
                service => vec![InletId::service(service)],
            };
            let mut taken = Traffic::default();
            for inlet in inlets.into_iter().filter_map(|id| self.inlets.get(id)) {
                taken += inlet.traffic;
            }
            (id, PortTraffic { taken, given })
        })
    }
}

fn kernel_inlets() -> impl Iterator<Item = InletId> {
    let links = (0..).take(usnet_channel::MAX_LINKS).map(LinkId);
    links.map(InletId::kernel)
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.notifier.tell(Notice::Ended);
    }
}

fn watch(poll: &Poll, source: &impl AsFd, token: Token) -> io::Result<()> {
    let descriptor = source.as_fd().as_raw_fd();
    poll.registry()
        .register(&mut SourceFd(&descriptor), token, Interest::READABLE)
}
