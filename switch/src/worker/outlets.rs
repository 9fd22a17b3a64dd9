//! Everywhere that a worker can put a frame: the wire, its own stacks, and other workers.

use std::time::Duration;

use usnet_channel::{DeliverError, Sent};
use usnet_ixgbe::ForeignMemory;
use usnet_matcher::{StackId, Ticket};

use super::mail::{Courier, Handle};
use super::table::Table;
use super::{Loss, Notice, Notifier, Traffic};
use crate::nic::tap::TapWriter;
use crate::nic::{Bytes, Frame, SendError, Transmitter};

/// How long a service's frames wait for another of the same user to make room. When cores are
/// scarce the receiver may simply not be running, and TCP would take a loss for congestion.
const PATIENCE: Duration = Duration::from_millis(10);

/// Where a frame is to go.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    Wire,
    /// A stack of this worker.
    Stack(StackId),
    /// A stack of another worker, which matches the frame again.
    Elsewhere(StackId, Ticket),
}

pub(super) enum Sink {
    Channel(usnet_channel::Outlet),
    Kernel(TapWriter),
    Broken,
}

impl Sink {
    /// Sends with a system call.
    #[inline(never)]
    fn write(&mut self, frame: Frame<'_>) -> Result<(), Loss> {
        match self {
            Self::Kernel(tap) => tap.send(&frame).map_err(|error| match error {
                SendError::Invalid => Loss::Unsendable,
                SendError::LinkDown | SendError::Full => Loss::KernelDown,
            }),
            Self::Channel(_) | Self::Broken => Err(Loss::ServiceGone),
        }
    }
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
    wire: Box<dyn Transmitter>,
    wire_needs_flush: bool,
    pub(super) wire_traffic: Traffic,
    stacks: Table<Outlet>,
    unflushed: Vec<StackId>,
    /// The worker of each stack that is not this one's.
    homes: Table<usize>,
    couriers: Vec<Courier>,
    notifier: Notifier,
}

impl Outlets {
    pub(super) fn new(wire: Box<dyn Transmitter>, notifier: Notifier) -> Self {
        Self {
            wire,
            wire_needs_flush: false,
            wire_traffic: Traffic::default(),
            stacks: Table::new(),
            unflushed: Vec::new(),
            homes: Table::new(),
            couriers: Vec::new(),
            notifier,
        }
    }

    pub(super) fn connect(&mut self, workers: &[Handle]) {
        self.couriers = workers.iter().cloned().map(Courier::new).collect();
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

    pub(super) fn add_elsewhere(&mut self, id: StackId, worker: usize) {
        self.homes.insert(id, worker);
    }

    pub(super) fn remove(&mut self, id: StackId) {
        self.stacks.remove(id);
        self.homes.remove(id);
    }

    pub(super) fn traffic(&self, id: StackId) -> Traffic {
        self.stacks
            .get(id)
            .map(|outlet| outlet.traffic)
            .unwrap_or_default()
    }

    /// The way to `stack`, whichever worker has it.
    pub(super) fn target(&self, stack: StackId, ticket: Ticket) -> Target {
        match self.homes.get(stack) {
            Some(_) => Target::Elsewhere(stack, ticket),
            None => Target::Stack(stack),
        }
    }

    /// All but the way into a channel is out of line, and gets a copy of `frame`, so that on that
    /// way it can stay in registers.
    #[inline(always)]
    pub(super) fn send(&mut self, target: Target, frame: &Frame<'_>) -> Result<(), Loss> {
        match target {
            Target::Stack(id) => self.send_to_stack(id, frame),
            Target::Wire => self.send_to_wire(*frame),
            Target::Elsewhere(id, ticket) => self.hand_over(id, ticket, *frame),
        }
    }

    #[inline(never)]
    fn hand_over(&mut self, id: StackId, ticket: Ticket, frame: Frame<'_>) -> Result<(), Loss> {
        let home = self.homes.get(id);
        let worker = home.and_then(|&home| self.couriers.get_mut(home));
        worker.ok_or(Loss::ServiceGone)?.push(id, ticket, &frame)
    }

    #[inline(never)]
    fn send_to_wire(&mut self, frame: Frame<'_>) -> Result<(), Loss> {
        if !self.wire.has_room() {
            return Err(Loss::WireFull);
        }
        self.wire.send(&frame).map_err(|error| match error {
            SendError::LinkDown => Loss::LinkDown,
            SendError::Full => Loss::WireFull,
            SendError::Invalid => Loss::Unsendable,
        })?;
        self.wire_needs_flush = true;
        self.wire_traffic.count(frame.len());
        Ok(())
    }

    /// See [`Transmitter::send_in_place`].
    pub(super) fn send_in_place(
        &mut self,
        sent: &Sent<'_>,
        pool: &ForeignMemory,
        tag: usize,
    ) -> bool {
        let queued = self.wire.send_in_place(sent, pool, tag);
        if queued {
            self.wire_needs_flush = true;
            self.wire_traffic.count(sent.len());
        }
        queued
    }

    /// See [`Transmitter::released`].
    pub(super) fn released(&mut self, mut each: impl FnMut(usize)) {
        self.wire.released(&mut each);
    }

    #[inline(always)]
    fn send_to_stack(&mut self, id: StackId, frame: &Frame<'_>) -> Result<(), Loss> {
        let outlet = self.stacks.get_mut(id).ok_or(Loss::ServiceGone)?;
        if let Sink::Channel(channel) = &mut outlet.sink {
            let delivered = match frame.bytes {
                Bytes::Private(bytes) => channel.deliver(bytes, frame.offload()),
                Bytes::Shared(sent) => channel.deliver_sent(sent, frame.offload()),
            };
            match delivered {
                Ok(()) => {}
                Err(DeliverError::Full) => return Err(Loss::ServiceFull),
                Err(DeliverError::Broken(cause)) => {
                    outlet.sink = Sink::Broken;
                    self.notifier.tell(Notice::Failed(id, cause.to_string()));
                    return Err(Loss::ServiceGone);
                }
            }
            if !std::mem::replace(&mut outlet.needs_flush, true) {
                self.unflushed.push(id);
            }
        } else {
            outlet.sink.write(*frame)?;
        }
        outlet.full_since = None;
        outlet.traffic.count(frame.len());
        Ok(())
    }

    /// Whether a stack of `user` should keep a frame that met `loss`, and try again.
    ///
    /// It may wait for the card and for workers, which always make progress, but not for another
    /// user's service, which could hold it up for good.
    pub(super) fn is_worth_waiting(
        &mut self,
        target: Target,
        loss: Loss,
        user: Option<u32>,
        now: Duration,
    ) -> bool {
        match (target, loss) {
            (_, Loss::WireFull | Loss::WorkerBusy) => true,
            (Target::Stack(id), Loss::ServiceFull) => {
                self.stacks.get_mut(id).is_some_and(|outlet| {
                    outlet.user == user && now < *outlet.full_since.get_or_insert(now) + PATIENCE
                })
            }
            _ => false,
        }
    }

    /// Counts a frame against the port that could not take it.
    pub(super) fn blame(&mut self, target: Target) {
        match target {
            Target::Wire => self.wire_traffic.dropped += 1,
            Target::Stack(id) => {
                if let Some(outlet) = self.stacks.get_mut(id) {
                    outlet.traffic.dropped += 1;
                }
            }
            Target::Elsewhere(..) => {}
        }
    }

    /// Ends a turn, and tells whether anything is left for the next.
    pub(super) fn flush(&mut self) -> bool {
        for id in self.unflushed.drain(..) {
            if let Some(outlet) = self.stacks.get_mut(id) {
                outlet.needs_flush = false;
                if let Sink::Channel(channel) = &mut outlet.sink {
                    channel.flush();
                }
            }
        }
        self.wire_needs_flush = self.wire_needs_flush && self.wire.flush();
        self.couriers
            .iter_mut()
            .fold(self.wire_needs_flush, |left, courier| {
                courier.flush() | left
            })
    }
}
