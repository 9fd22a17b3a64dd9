//! Everywhere that a worker can put a frame: the wire, and every stack.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use usnet_channel::DeliverError;
use usnet_matcher::{LinkId, StackId};

use super::by_id::ById;
use super::wires::Wires;
use super::{Loss, Notice, Notifier, Traffic};
use crate::nic::tap::TapWriter;
use crate::nic::{Bytes, Frame, SendError, Transmitter};

/// How long a service's frames wait for another of the same user to make room. When cores are
/// scarce the receiver may simply not be running, and TCP would take a loss for congestion.
const PATIENCE: Duration = Duration::from_millis(10);

/// Stands for the user of the shield's legs, and is no user's number. The kernel waits for them as
/// services of one user wait for each other.
pub(crate) const SHIELD_USER: u32 = u32::MAX;

/// Where a frame is to go.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    Wire,
    Stack(StackId),
}

/// A worker's way into a stack.
pub(crate) enum Sink {
    Channel(usnet_channel::Outlet),
    /// A channel with fewer ring sets than there are workers.
    SharedChannel(Arc<Mutex<usnet_channel::Outlet>>),
    /// The interface of each link, in the order of their numbers.
    Kernel(Vec<TapWriter>),
    /// A service that has yet to offer its first page.
    Unstarted,
    Broken,
}

/// Why a stack did not take a frame, and if its channel is of no more use, how it broke.
type Failure = (Loss, Option<usnet_channel::Broken>);

impl Sink {
    /// All but the way into a channel is out of line, and gets a copy of `frame`, so that on that
    /// way it can stay in registers.
    #[inline(always)]
    fn send(&mut self, link: LinkId, frame: &Frame<'_>) -> Result<(), Failure> {
        match self {
            Self::Channel(channel) => deliver(channel, link, frame),
            _ => self.send_slowly(link, *frame),
        }
    }

    #[inline(never)]
    fn send_slowly(&mut self, link: LinkId, frame: Frame<'_>) -> Result<(), Failure> {
        match self {
            Self::SharedChannel(channel) => deliver(
                &mut channel.lock().unwrap_or_else(PoisonError::into_inner),
                link,
                &frame,
            ),
            Self::Kernel(taps) => taps
                .get_mut(usize::from(link.0))
                .ok_or((Loss::KernelDown, None))?
                .send(&frame)
                .map_err(|error| match error {
                    SendError::Invalid => (Loss::Unsendable, None),
                    SendError::LinkDown | SendError::Full => (Loss::KernelDown, None),
                }),
            Self::Unstarted => Err((Loss::ServiceFull, None)),
            Self::Channel(_) | Self::Broken => Err((Loss::ServiceGone, None)),
        }
    }

    fn flush(&mut self) {
        match self {
            Self::Channel(channel) => channel.flush(),
            Self::SharedChannel(channel) => channel
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .flush(),
            Self::Kernel(_) | Self::Unstarted | Self::Broken => {}
        }
    }
}

#[inline(always)]
fn deliver(
    channel: &mut usnet_channel::Outlet,
    link: LinkId,
    frame: &Frame<'_>,
) -> Result<(), Failure> {
    channel.set_link(link.0);
    let delivered = match frame.bytes {
        Bytes::Private(bytes) => channel.deliver(bytes, frame.offload()),
        Bytes::Shared(sent) => channel.deliver_sent(sent, frame.offload()),
    };
    if delivered.is_ok() && frame.is_bare_ack() {
        channel.note_bare_ack();
    }
    delivered.map_err(|error| match error {
        DeliverError::Full => (Loss::ServiceFull, None),
        DeliverError::Broken(cause) => (Loss::ServiceGone, Some(cause)),
    })
}

struct Outlet {
    sink: Sink,
    user: Option<u32>,
    traffic: Traffic,
    needs_flush: bool,
    /// When a sender first found it full, if it has taken nothing since.
    full_since: Option<Duration>,
}

pub(super) struct Outlets {
    /// The link of the frame in hand. It says which wire or interface of the kernel's the frame
    /// and its answers go to, and is what a service is told.
    pub(super) link: LinkId,
    pub(super) wires: Wires,
    stacks: ById<StackId, Outlet>,
    unflushed: Vec<StackId>,
    notifier: Notifier,
}

impl Outlets {
    pub(super) fn new(wires: Wires, notifier: Notifier) -> Self {
        Self {
            link: LinkId::FIRST,
            wires,
            stacks: ById::new(),
            unflushed: Vec::new(),
            notifier,
        }
    }

    pub(super) fn add(&mut self, id: StackId, user: Option<u32>, sink: Sink) {
        let outlet = Outlet {
            sink,
            user,
            traffic: Traffic::default(),
            needs_flush: false,
            full_since: None,
        };
        self.stacks.insert(id, outlet);
    }

    pub(super) fn remove(&mut self, id: StackId) {
        self.stacks.remove(id);
    }

    pub(super) fn traffic(&self) -> impl Iterator<Item = (StackId, Traffic)> {
        self.stacks.iter().map(|(id, outlet)| (id, outlet.traffic))
    }

    #[inline(always)]
    pub(super) fn send(&mut self, target: Target, frame: &Frame<'_>) -> Result<(), Loss> {
        match target {
            Target::Stack(id) => self.send_to_stack(id, frame),
            Target::Wire => self.wires.send(self.link, *frame),
        }
    }

    #[inline(always)]
    fn send_to_stack(&mut self, id: StackId, frame: &Frame<'_>) -> Result<(), Loss> {
        let outlet = self.stacks.get_mut(id).ok_or(Loss::ServiceGone)?;
        if let Err((loss, broken)) = outlet.sink.send(self.link, frame) {
            if let Some(cause) = broken {
                outlet.sink = Sink::Broken;
                self.notifier.tell(Notice::Failed(id, cause.to_string()));
            }
            return Err(loss);
        }
        if !std::mem::replace(&mut outlet.needs_flush, true) {
            self.unflushed.push(id);
        }
        outlet.full_since = None;
        outlet.traffic.count(frame.len());
        Ok(())
    }

    /// Whether a stack of `user` should keep a frame that met `loss`, and try again.
    ///
    /// It may wait for the card, which always makes progress, but not for another user's service,
    /// which could hold it up for good.
    pub(super) fn is_worth_waiting(
        &mut self,
        target: Target,
        loss: Loss,
        user: Option<u32>,
        now: Duration,
    ) -> bool {
        match (target, loss) {
            (_, Loss::WireFull) => true,
            (Target::Stack(id), Loss::ServiceFull) => {
                self.stacks.get_mut(id).is_some_and(|outlet| {
                    // The kernel has no user, and waits only for the shield.
                    outlet.user == user.or(Some(SHIELD_USER))
                        && now < *outlet.full_since.get_or_insert(now) + PATIENCE
                })
            }
            _ => false,
        }
    }

    /// Counts a frame against the port that could not take it.
    pub(super) fn blame(&mut self, target: Target) {
        match target {
            Target::Wire => {
                if let Some(traffic) = self.wires.traffic_mut(self.link) {
                    traffic.given.dropped += 1;
                }
            }
            Target::Stack(id) => {
                if let Some(outlet) = self.stacks.get_mut(id) {
                    outlet.traffic.dropped += 1;
                }
            }
        }
    }

    /// Ends a turn, and tells whether anything is left for the next.
    pub(super) fn flush(&mut self) -> bool {
        for id in self.unflushed.drain(..) {
            if let Some(outlet) = self.stacks.get_mut(id) {
                outlet.needs_flush = false;
                outlet.sink.flush();
            }
        }
        self.wires.flush()
    }
}
