//! The earlier interface, in which each matcher has its own registry and flows, and hands frames
//! over to the worker of their stack. The daemon does not use it.

#![expect(deprecated, reason = "this is their implementation")]

mod control;
mod types;

use std::collections::BTreeSet;
use std::task::Waker;
use std::time::Duration;

use usnet_packet::{Layout, Offload, ParsedFrame, icmp, tcp};

pub use self::types::{Config, Delivery, Place, Ticket, Verdict};
use crate::address::{Direction, Tuple};
use crate::packet::{Origin, Packet};
use crate::tracker::{FlowKey, seconds};
use crate::{Action, DropReason, LinkId, Matcher, Registry, StackId};

pub(crate) struct Standalone {
    registry: Registry,
    elsewhere: BTreeSet<StackId>,
    /// The receivers that the last [`Delivery`] lists.
    receivers: Vec<StackId>,
}

impl Ticket {
    fn new(origin: Origin) -> Self {
        Self {
            origin,
            hops: 0,
            settled: false,
        }
    }

    /// Two hops are enough: to the kernel's worker, and on to the owner's.
    fn onward(self) -> Option<Self> {
        let hops = self.hops + 1;
        (hops <= 2).then_some(Self { hops, ..self })
    }

    fn hand_to(self, to: StackId) -> Verdict<'static> {
        let handover = |ticket| Verdict::Handover { to, ticket };
        self.onward()
            .map_or(Verdict::Drop(DropReason::StackGone), handover)
    }
}

impl Matcher {
    /// A matcher that knows only the kernel, and no address.
    #[deprecated(note = "use `Registry::new` and `Matcher::for_workers`")]
    pub fn new(config: Config) -> Self {
        let mut registry = Registry::new(config.mac, config.secret);
        registry.set_mtu(LinkId::FIRST, config.mtu);
        registry.set_closed_ports(config.closed);
        registry.set_quotas(config.quotas);
        let mut matcher =
            Self::for_workers(&registry.table(), vec![Waker::noop().clone()]).remove(0);
        let elsewhere = (config.kernel == Place::Elsewhere).then_some(StackId::KERNEL);
        matcher.standalone = Some(Box::new(Standalone {
            registry,
            elsewhere: elsewhere.into_iter().collect(),
            receivers: Vec::new(),
        }));
        matcher
    }

    /// Judges a frame from the wire.
    #[deprecated(note = "use `arrive`")]
    pub fn handle_wire<'a>(
        &'a mut self,
        frame: &'a [u8],
        offload: Offload,
        now: Duration,
    ) -> Verdict<'a> {
        self.handle_handover(
            StackId::KERNEL,
            Ticket::new(Origin::Wire),
            frame,
            offload,
            now,
        )
    }

    /// The service of this worker that gets a plain TCP or UDP frame, and its length without
    /// padding. Any other frame is left for [`Self::handle_wire`].
    #[deprecated(note = "use `arrive`")]
    pub fn try_wire(
        &mut self,
        frame: &[u8],
        offload: Offload,
        now: Duration,
    ) -> Option<(StackId, usize)> {
        let layout = Layout::with_plain(frame, frame.len(), Some)?;
        let tuple = Tuple::of(&ParsedFrame::new(frame, layout), Direction::In);
        let site = self.table.site(tuple.local)?;
        let (port, key) = (self.table.port(site, &tuple), FlowKey::new(site, &tuple));
        let owner = self
            .tracker
            .flows
            .find(key, seconds(now))
            .and_then(|flow| port.owner(&flow));
        let stack = owner
            .map(|(stack, _)| stack)
            .or(port.listener().map(|claim| claim.stack))?;
        let has_flags = ParsedFrame::new(frame, layout)
            .tcp_flags()
            .any(tcp::SYN | tcp::FIN | tcp::RST);
        if stack == StackId::KERNEL || !self.is_here(stack) || has_flags && owner.is_some() {
            return None;
        }
        match self.handle_wire(frame, offload, now) {
            Verdict::Stack { to, .. } if to != StackId::KERNEL => Some((to, layout.frame_len())),
            _ => None,
        }
    }

    /// Judges a frame of `len` bytes that a stack of this worker sends. See [`Self::depart`].
    #[deprecated(note = "use `depart`")]
    pub fn handle_stack<'a>(
        &'a mut self,
        from: StackId,
        head: &'a mut [u8],
        len: usize,
        offload: Offload,
        now: Duration,
    ) -> Verdict<'a> {
        if !self.is_here(from) {
            return Verdict::Drop(DropReason::StackGone);
        }
        let verdict = self.depart(from, LinkId::FIRST, head, len, offload, now);
        if let (Err(DropReason::UnclaimedPort), Ok(layout)) = (verdict, Layout::parse(head, len))
            && !layout.is_fragment()
        {
            return Verdict::Unclaimed {
                protocol: layout.protocol(),
                address: layout.source(head),
                port: ParsedFrame::new(head, layout)
                    .ports()
                    .map(|[source, _]| source),
            };
        }
        let is_unowned = verdict == Err(DropReason::NoFlow) || self.is_refusal(verdict);
        self.translate(
            verdict,
            is_unowned,
            Ticket::new(Origin::Stack(from)),
            offload,
        )
    }

    /// Judges a whole frame that another worker has handed over for the stack `to`.
    #[deprecated(note = "matchers from `for_workers` hand no frames over")]
    pub fn handle_handover<'a>(
        &'a mut self,
        to: StackId,
        ticket: Ticket,
        frame: &'a [u8],
        offload: Offload,
        now: Duration,
    ) -> Verdict<'a> {
        let is_plain = Layout::with_plain(frame, frame.len(), Some).is_some();
        let verdict = match ticket.origin {
            _ if ticket.settled => {
                let is_here = DropReason::StackGone.unless(self.is_here(to));
                is_here.map(|()| self.outbox.copy(frame, offload, [to]))
            }
            Origin::Wire if !is_plain && ticket.hops == 0 && !self.is_here(StackId::KERNEL) => {
                return ticket.hand_to(StackId::KERNEL);
            }
            Origin::Wire => self.arrive(LinkId::FIRST, frame, offload, now),
            origin => self.begin(origin, LinkId::FIRST, now).and_then(|context| {
                let packet = Packet::rebuilt(frame, offload, context)?;
                self.deliver(packet, self.table.unicast_site(packet.destination))
            }),
        };
        let is_unowned = verdict.is_err() || self.is_refusal(verdict);
        self.translate(verdict, is_unowned, ticket, offload)
    }

    fn is_here(&self, stack: StackId) -> bool {
        let exists = stack == StackId::KERNEL || self.table.services.contains_key(&stack);
        exists
            && !self
                .standalone
                .as_ref()
                .is_some_and(|it| it.elsewhere.contains(&stack))
    }

    fn is_refusal(&self, verdict: crate::matcher::Verdict) -> bool {
        verdict == Ok(Action::Outbox) && self.outbox.refused().is_some()
    }

    /// A frame that `is_unowned` here may be on a flow of the kernel's, which only its worker knows.
    fn translate(
        &mut self,
        verdict: crate::matcher::Verdict,
        is_unowned: bool,
        ticket: Ticket,
        offload: Offload,
    ) -> Verdict<'_> {
        if is_unowned && ticket.hops == 0 && !self.is_here(StackId::KERNEL) {
            return ticket.hand_to(StackId::KERNEL);
        }
        match verdict {
            Ok(Action::Stack { to, .. }) if !self.is_here(to) => ticket.hand_to(to),
            Ok(Action::Stack {
                to,
                layout,
                checksum,
            }) => Verdict::Stack {
                to,
                layout,
                offload: Offload {
                    checksum,
                    ..offload
                },
            },
            Ok(Action::Wire { layout }) => Verdict::Wire { layout },
            Ok(Action::Outbox) => Verdict::Deliver(self.delivery(ticket)),
            Ok(Action::NeedWhole) => Verdict::NeedWhole,
            Ok(Action::Held) => Verdict::Held,
            Err(reason) => Verdict::Drop(reason),
        }
    }

    fn delivery(&mut self, ticket: Ticket) -> Delivery<'_> {
        let ((frame, offload), mut stacks) = (self.outbox.frame(), self.outbox.stacks());
        let is_link_control = ParsedFrame::parse(frame)
            .ok()
            .is_none_or(|it| icmp::Kind::of(&it) == icmp::Kind::Neighbor);
        // Only a service's own worker knows which neighbours it has asked for.
        if is_link_control
            && !ticket.settled
            && !self.outbox.is_built()
            && stacks.contains(&StackId::KERNEL)
            && let Some(standalone) = &mut self.standalone
        {
            standalone.receivers = [StackId::KERNEL].into();
            standalone.receivers.extend(self.table.services.keys());
            standalone.receivers.sort_unstable();
            stacks = &standalone.receivers;
        }
        // What was rebuilt for a stack of another worker has yet to meet that worker's flows.
        let is_open = self.outbox.is_built() && self.outbox.refused().is_none() && !is_link_control;
        let onward = ticket
            .onward()
            .filter(|_| is_open && stacks.len() == 1 && ticket.origin != Origin::Stack(stacks[0]));
        Delivery {
            frame,
            offload,
            stacks,
            ticket: onward.unwrap_or(Ticket {
                settled: true,
                ..ticket
            }),
            wire: self.outbox.wire(),
            refused: self.outbox.refused(),
        }
    }
}
