//! A verdict in the making, which borrows nothing yet.

use usnet_packet::{ETHERNET_LEN, Layout, Offload, fragment};

use crate::address::Tuple;
use crate::packet::has_ports;
use crate::tables::Keyed;
use crate::verdict::Origin;
use crate::{Delivery, DropReason, StackId, Ticket, Verdict};

pub(crate) type Outcome = Result<Route, DropReason>;

/// Mirrors [`Verdict`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum Route {
    Stack(StackId, Layout, Offload),
    Wire(Layout),
    Handover(StackId, Ticket),
    /// To the stacks listed in the [`Outbox`].
    Deliver(Plan),
    NeedWhole,
    Held,
    Unclaimed(Tuple),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    /// The length of the given frame, or `None` for the one in the [`Outbox`].
    given: Option<usize>,
    offload: Offload,
    ticket: Ticket,
    /// Set if the wire gets the frame too, to a bound on its fragments besides the link's MTU.
    wire: Option<usize>,
    refused: Option<DropReason>,
}

/// The buffers that a [`Delivery`] borrows.
pub(crate) struct Outbox {
    pub(crate) built: Vec<u8>,
    pub(crate) stacks: Vec<StackId>,
    fragments: Vec<u8>,
    keyed: Keyed,
    datagrams: u32,
}

impl Route {
    pub(crate) fn handover(to: StackId, ticket: Ticket) -> Outcome {
        Ok(Self::Handover(
            to,
            ticket.onward().ok_or(DropReason::StackGone)?,
        ))
    }
}

impl Plan {
    const BUILT: Self = Self {
        given: None,
        offload: Offload::NONE,
        ticket: Ticket::SETTLED,
        wire: None,
        refused: None,
    };

    /// The first `len` bytes of the given frame, for the stacks listed.
    pub(crate) fn given(len: usize, offload: Offload) -> Self {
        Self {
            given: Some(len),
            offload,
            ..Self::BUILT
        }
    }

    /// For the wire as well.
    pub(crate) fn and_wire(self) -> Self {
        let wire = Some(usize::MAX);
        Self { wire, ..self }
    }
}

impl Outbox {
    pub(crate) fn new(keyed: Keyed) -> Self {
        Self {
            built: Vec::new(),
            stacks: Vec::new(),
            fragments: Vec::new(),
            keyed,
            datagrams: 0,
        }
    }

    pub(crate) fn deliver(
        &mut self,
        plan: Plan,
        stacks: impl IntoIterator<Item = StackId>,
    ) -> Route {
        self.stacks.clear();
        self.stacks.extend(stacks);
        Route::Deliver(plan)
    }

    /// Sends the first `len` bytes of the given frame, which is finished, to the wire alone.
    pub(crate) fn transmit(&mut self, len: usize) -> Route {
        self.deliver(Plan::given(len, Offload::NONE).and_wire(), [])
    }

    /// Sends the frame just built.
    pub(crate) fn send_built(&mut self, to: Origin, refused: Option<DropReason>) -> Route {
        let plan = Plan {
            refused,
            ..Plan::BUILT
        };
        match to {
            Origin::Wire => self.deliver(plan.and_wire(), []),
            Origin::Stack(stack) => self.deliver(plan, [stack]),
        }
    }

    /// Takes over a `frame` that was made from the given one and then routed. What leads to the
    /// wire is cut to `mtu`, which its sender or receiver has found to be the path's.
    pub(crate) fn adopt(
        &mut self,
        frame: Vec<u8>,
        offload: Offload,
        mtu: usize,
        route: Route,
    ) -> Route {
        let plan = |layout: Layout, offload| Plan::given(layout.frame_len(), offload);
        let mut route = match route {
            Route::Stack(to, layout, offload) => self.deliver(plan(layout, offload), [to]),
            Route::Wire(layout) => self.transmit(layout.frame_len()),
            Route::Handover(to, ticket) => {
                let plan = Plan::given(frame.len(), offload);
                self.deliver(Plan { ticket, ..plan }, [to])
            }
            other => other,
        };
        if let Route::Deliver(plan) = &mut route {
            plan.wire = plan.wire.map(|bound| bound.min(mtu));
            if plan.given.take().is_some() {
                self.built = frame;
            }
        }
        route
    }

    pub(crate) fn verdict<'a>(
        &'a mut self,
        outcome: Outcome,
        frame: &'a [u8],
        mtu: u16,
    ) -> Verdict<'a> {
        match outcome {
            Ok(Route::Stack(to, layout, offload)) => Verdict::Stack {
                to,
                layout,
                offload,
            },
            Ok(Route::Wire(layout)) => Verdict::Wire { layout },
            Ok(Route::Handover(to, ticket)) => Verdict::Handover { to, ticket },
            Ok(Route::Deliver(plan)) => self.carry_out(plan, frame, mtu.into()),
            Ok(Route::NeedWhole) => Verdict::NeedWhole,
            Ok(Route::Held) => Verdict::Held,
            Ok(Route::Unclaimed(tuple)) => Verdict::Unclaimed {
                protocol: tuple.protocol,
                address: tuple.local.ip(),
                port: has_ports(tuple.protocol).then_some(tuple.local_port),
            },
            Err(reason) => Verdict::Drop(reason),
        }
    }

    fn carry_out<'a>(&'a mut self, plan: Plan, given: &'a [u8], mtu: usize) -> Verdict<'a> {
        let frame = plan.given.map_or(&self.built[..], |len| &given[..len]);
        let wire = match plan.wire.map(|bound| bound.min(mtu)) {
            None => [].chunks(1),
            Some(mtu) if frame.len() <= ETHERNET_LEN + mtu => frame.chunks(ETHERNET_LEN + mtu),
            Some(mtu) => {
                let Ok(layout) = Layout::parse(frame, frame.len()) else {
                    return Verdict::Drop(DropReason::TooLong);
                };
                // The switch numbers every datagram that it cuts, so that no stack can make its
                // fragments mix with another's. Each destination sees its own secret offset.
                self.datagrams = self.datagrams.wrapping_add(1);
                let offset = self.keyed.hash(layout.destination(frame).into(), 0) >> 32;
                let id = self.datagrams.wrapping_add(offset as u32);
                self.fragments.clear();
                let stride = fragment(frame, layout, mtu, id, &mut self.fragments);
                self.fragments.chunks(stride)
            }
        };
        Verdict::Deliver(Delivery {
            frame,
            offload: plan.offload,
            stacks: &self.stacks,
            ticket: plan.ticket,
            wire,
            refused: plan.refused,
        })
    }
}
