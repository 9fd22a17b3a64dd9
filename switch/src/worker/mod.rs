//! A forwarding thread: one queue pair of the card, some of the stacks, and a matcher.

mod capture;
mod counters;
mod forwarder;
mod inlet;
mod mail;
mod outlets;
mod table;
#[cfg(test)]
mod tests;
mod turns;

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Poll, Token};
use usnet_channel::SwitchEnd;
use usnet_ixgbe::ForeignMemory;
use usnet_matcher::{Matcher, StackId};
use usnet_tapdev::Tap;

pub(crate) use self::capture::{Capture, Filter, Origin, Progress, Record};
pub(crate) use self::counters::{Drops, Loss, Traffic};
pub(crate) use self::forwarder::Fate;
use self::forwarder::{Forwarder, Sender};
use self::inlet::{Inlet, Reader, Source, Stop};
pub(crate) use self::mail::Handle;
use self::mail::Mailbox;
pub(crate) use self::outlets::Target;
use self::outlets::{Outlets, Sink};
use self::table::Table;
use crate::nic::tap::TapWriter;
use crate::nic::{FRAMES_PER_TURN, QueuePair, Receiver};

/// The turns that a departing service gets for what it sent last; enough to empty any ring.
const LAST_TURNS: usize = usnet_channel::MAX_PAGES as usize / FRAMES_PER_TURN;

const WIRE: Token = Token(usize::MAX);
const MAIL: Token = Token(usize::MAX - 1);

/// How a stack is attached.
pub(crate) enum Port {
    Kernel(Tap),
    Channel(Box<SwitchEnd>),
}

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attention {
    /// It gets turns, and last had frames at this time.
    Active(Duration),
    /// It will signal.
    Armed,
    /// It waits for the control thread.
    Paused,
}

struct Stack {
    inlet: Inlet,
    attention: Attention,
}

/// The traffic of one port, from the switch's point of view.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PortTraffic {
    pub(crate) taken: Traffic,
    pub(crate) given: Traffic,
}

pub(crate) struct Worker {
    forwarder: Forwarder,
    wire: Box<dyn Receiver>,
    wire_attention: Attention,
    wire_traffic: Traffic,
    stacks: Table<Stack>,
    /// The active stacks, in the order of their turns.
    queue: Vec<StackId>,
    served: Vec<StackId>,
    poll: Poll,
    mailbox: Mailbox,
    notifier: Notifier,
    epoch: Instant,
    busy_poll: bool,
    running: bool,
}

impl Worker {
    /// A worker whose matcher counts time from `epoch`.
    pub(crate) fn new(
        matcher: Matcher,
        queues: QueuePair,
        notifier: Notifier,
        epoch: Instant,
        busy_poll: bool,
    ) -> io::Result<(Self, Handle)> {
        let poll = Poll::new()?;
        watch(&poll, &queues.receiver, WIRE)?;
        let (handle, mailbox) = mail::mailbox(mio::Waker::new(poll.registry(), MAIL)?);
        let worker = Self {
            forwarder: Forwarder::new(matcher, Outlets::new(queues.transmitter, notifier.clone())),
            wire: queues.receiver,
            wire_attention: Attention::Paused,
            wire_traffic: Traffic::default(),
            stacks: Table::new(),
            queue: Vec::new(),
            served: Vec::new(),
            poll,
            mailbox,
            notifier,
            epoch,
            busy_poll,
            running: true,
        };
        Ok((worker, handle))
    }

    /// Tells it of all the workers, by their numbers.
    pub(crate) fn connect(&mut self, workers: &[Handle]) {
        self.forwarder.exits.outlets.connect(workers);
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

    /// Takes on a stack, which belongs to `user` unless it is the kernel.
    pub(crate) fn attach(&mut self, id: StackId, user: Option<u32>, port: Port) -> io::Result<()> {
        let (source, sink) = match port {
            Port::Channel(end) => (Source::Channel(end.inlet), Sink::Channel(end.outlet)),
            Port::Kernel(tap) => {
                let tap = Arc::new(tap);
                (
                    Source::Reader(Reader::new(Arc::clone(&tap))),
                    Sink::Kernel(TapWriter::new(tap)),
                )
            }
        };
        let inlet = Inlet::new(Sender { id, user }, source);
        watch(&self.poll, &inlet, Token(id.0.into()))?;
        self.forwarder.exits.outlets.add(id, user, sink);
        let attention = Attention::Armed;
        self.stacks.insert(id, Stack { inlet, attention });
        self.activate(id, self.now());
        Ok(())
    }

    /// Notes that another worker has a stack.
    pub(crate) fn attach_elsewhere(&mut self, id: StackId, worker: usize) {
        self.forwarder.exits.outlets.add_elsewhere(id, worker);
    }

    /// Forgets a stack, wherever it is, after forwarding what it has left in its ring.
    pub(crate) fn detach(&mut self, id: StackId) {
        if let Some(Stack { mut inlet, .. }) = self.stacks.remove(id) {
            for _ in 0..LAST_TURNS {
                if !matches!(
                    inlet.take_turn(&mut self.forwarder),
                    Stop::Later | Stop::WantsPool
                ) {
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
        self.forwarder.exits.outlets.remove(id);
        self.forwarder.matcher.remove_stack(id);
    }

    /// Gives a stack turns again after [`Notice::Failed`].
    pub(crate) fn resume(&mut self, id: StackId) {
        if let Some(stack) = self.stacks.get_mut(id) {
            stack.attention = Attention::Armed;
            self.activate(id, self.now());
        }
    }

    /// From now on the card reads a service's large frames from `pool`.
    pub(crate) fn set_pool(&mut self, id: StackId, pool: ForeignMemory) {
        if let Some(stack) = self.stacks.get_mut(id) {
            stack.inlet.pool = Some(pool);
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

    pub(crate) fn stack_traffic(&self) -> impl Iterator<Item = (StackId, PortTraffic)> {
        self.stacks.iter().map(|(id, stack)| {
            let given = self.forwarder.exits.outlets.traffic(id);
            (
                id,
                PortTraffic {
                    taken: stack.inlet.traffic,
                    given,
                },
            )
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
