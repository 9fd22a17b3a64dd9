//! A forwarding thread. It has a queue pair of the card, a queue of the kernel's interface, a way
//! into every service and a matcher, so it delivers each frame that it receives.

mod by_stack;
mod calls;
mod capture;
mod counters;
mod forwarder;
mod inlet;
mod outlets;
mod selection;
#[cfg(test)]
mod tests;
mod turns;

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Poll, Token};
use usnet_ixgbe::ForeignMemory;
use usnet_matcher::{Matcher, StackId, Table};

use self::by_stack::ByStack;
pub(crate) use self::calls::Handle;
use self::calls::{Alarm, Call};
pub(crate) use self::capture::{Capture, Origin, Progress, Record};
pub(crate) use self::counters::{Drops, Loss, PortTraffic, Traffic};
pub(crate) use self::forwarder::Fate;
use self::forwarder::Forwarder;
pub(crate) use self::inlet::Source;
use self::inlet::{Inlet, Stop};
use self::outlets::Outlets;
pub(crate) use self::outlets::{Sink, Target};
pub(crate) use self::selection::{Ports, Protocol, Selection, any_of};
use crate::nic::{FRAMES_PER_TURN, QueuePair, Receiver};

/// The turns that a departing service gets for what it sent last; enough to empty any ring.
const LAST_TURNS: usize = usnet_channel::MAX_PAGES as usize / FRAMES_PER_TURN;

const WIRE: Token = Token(usize::MAX);
const ALARM: Token = Token(usize::MAX - 1);

/// What a worker has to tell the control thread.
pub(crate) enum Notice {
    /// A stack's port cannot be used again, for this cause.
    Failed(StackId, String),
    /// A service would gain from [`Worker::set_pool`].
    WantsPool(StackId),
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
    wire: Box<dyn Receiver>,
    wire_attention: Attention,
    wire_traffic: Traffic,
    /// The stacks that send by this worker.
    inlets: ByStack<Inlet>,
    /// The active ones, in the order of their turns.
    queue: Vec<StackId>,
    served: Vec<StackId>,
    poll: Poll,
    calls: mpsc::Receiver<Call>,
    notifier: Notifier,
    epoch: Instant,
    busy_poll: bool,
    running: bool,
}

impl Worker {
    /// A worker for each queue pair. All start with `table`, and count time from `epoch`.
    pub(crate) fn for_queues(
        queues: Vec<QueuePair>,
        table: &Arc<Table>,
        notifier: &Notifier,
        epoch: Instant,
        busy_poll: bool,
    ) -> io::Result<Vec<(Self, Handle)>> {
        let (mut polls, mut alarms) = (Vec::new(), Vec::new());
        for queues in &queues {
            let poll = Poll::new()?;
            watch(&poll, &queues.receiver, WIRE)?;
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
            let worker = Self {
                forwarder: Forwarder::new(
                    matcher,
                    Outlets::new(queues.transmitter, notifier.clone()),
                ),
                wire: queues.receiver,
                wire_attention: Attention::Paused,
                wire_traffic: Traffic::default(),
                inlets: ByStack::new(),
                queue: Vec::new(),
                served: Vec::new(),
                poll,
                calls,
                notifier: notifier.clone(),
                epoch,
                busy_poll,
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
        self.wire_attention = Attention::Active(self.now());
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
        watch(&self.poll, &inlet, Token(id.0.into()))?;
        self.inlets.insert(id, inlet);
        self.activate(id, self.now());
        Ok(())
    }

    /// Forwards what a stack has left in its ring, and then takes no more from it.
    pub(crate) fn remove_inlet(&mut self, id: StackId) {
        let Some(mut inlet) = self.inlets.remove(id) else {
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
        self.queue.retain(|&other| other != id);
        for (_, loan) in &mut self.forwarder.loans {
            loan.take_if(|(owner, _)| *owner == id);
        }
    }

    /// Gives a stack turns again after [`Notice::Failed`].
    pub(crate) fn resume(&mut self, id: StackId) {
        if let Some(inlet) = self
            .inlets
            .get_mut(id)
            .filter(|it| it.attention == Attention::Paused)
        {
            inlet.attention = Attention::Armed;
            self.activate(id, self.now());
        }
    }

    /// From now on the card reads a service's large frames from `pool`.
    pub(crate) fn set_pool(&mut self, id: StackId, pool: ForeignMemory) {
        if let Some(inlet) = self.inlets.get_mut(id) {
            inlet.pool = Some(pool);
        }
    }

    pub(crate) fn capture(&mut self, capture: Capture) {
        self.forwarder.exits.captures.push(capture);
    }

    pub(crate) fn stop(&mut self) {
        self.running = false;
    }

    pub(crate) fn drops(&self) -> &Drops {
        &self.forwarder.exits.drops
    }

    pub(crate) fn wire_traffic(&self) -> PortTraffic {
        PortTraffic {
            taken: self.wire_traffic,
            given: self.forwarder.exits.outlets.wire_traffic,
        }
    }

    /// This worker's part of each stack's traffic.
    pub(crate) fn stack_traffic(&self) -> impl Iterator<Item = (StackId, PortTraffic)> {
        self.forwarder.exits.outlets.traffic().map(|(id, given)| {
            let taken = self
                .inlets
                .get(id)
                .map(|inlet| inlet.traffic)
                .unwrap_or_default();
            (id, PortTraffic { taken, given })
        })
    }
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
