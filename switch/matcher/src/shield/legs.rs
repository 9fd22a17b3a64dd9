//! What the shield may send. It is held to this as if a peer had taken it over.

use usnet_packet::icmp::{self, Kind};
use usnet_packet::{Checksum, Layout, Offload, ParsedFrame, ethernet};

use super::diversion::connection_of;
use super::{Leg, form};
use crate::address::{Direction, Tuple};
use crate::matcher::Verdict;
use crate::outbound::MIN_SEGMENT_SIZE;
use crate::packet::{Context, Packet};
use crate::tracker::{FlowKey, seconds};
use crate::{Action, DropReason, Matcher, StackId};

impl Matcher {
    pub(crate) fn leg_departs(
        &mut self,
        leg: Leg,
        head: &mut [u8],
        len: usize,
        offload: Offload,
        context: Context,
    ) -> Verdict {
        if leg == Leg::Inner {
            ethernet::set_destination(head, context.mac);
        }
        let frame = match Layout::with_plain(head, len, Some) {
            Some(layout) => ParsedFrame::new(head, layout),
            None if head.len() < len => return Ok(Action::NeedWhole),
            None => ParsedFrame::parse(head).map_err(DropReason::unparsed)?,
        };
        let packet = Packet::new(frame, offload, context)?;
        match leg {
            Leg::Wire => self.wire_leg_departs(packet),
            Leg::Inner => self.inner_leg_departs(packet),
        }
    }

    /// It may send what the kernel's TCP may, but only to other hosts, and never as a service.
    fn wire_leg_departs(&mut self, packet: Packet<'_>) -> Verdict {
        let tuple = connection_of(&packet.frame, Direction::Out).ok_or(DropReason::KernelOnly)?;
        let segment_size = packet.offload.segment_size;
        DropReason::IpOptions.unless(!packet.frame.layout().has_options())?;
        DropReason::BadOffload.unless(!(1..MIN_SEGMENT_SIZE).contains(&segment_size))?;
        let link = packet.context.link;
        DropReason::BadDestination.unless(self.table.is_remote_on(link, packet.destination))?;
        let source = self.table.site(packet.source);
        DropReason::ForeignSource.unless(
            source.is_none_or(|site| site.is_shared()) && self.is_shields(&tuple, packet.context),
        )?;
        self.ip_departs(StackId::KERNEL, packet)
    }

    /// It may send segments of the fixed form, and ask for connections only where a peer may.
    fn inner_leg_departs(&mut self, packet: Packet<'_>) -> Verdict {
        let tuple = connection_of(&packet.frame, Direction::In).ok_or(DropReason::BadInnerForm)?;
        let link = packet.context.link;
        DropReason::BadSource.unless(self.table.is_remote_on(link, packet.source))?;
        DropReason::ForeignSource
            .unless(tuple.local == packet.destination && self.is_shields(&tuple, packet.context))?;
        if packet.kind == Kind::Error {
            let error = icmp::Error::parse(&packet.frame).map_err(DropReason::bad_icmp_error)?;
            let error = form::fixed_error(error).ok_or(DropReason::BadInnerForm)?;
            let rebuilt = error.rebuild(&packet.frame, packet.context.mac);
            return Ok(self
                .outbox
                .build(&rebuilt, Offload::NONE, [StackId::KERNEL]));
        }
        DropReason::BadInnerForm.unless(form::is_fixed(&packet.frame, packet.offload))?;
        if packet.frame.tcp_flags().is_request() {
            DropReason::ClosedPort.unless(self.is_exposed(&tuple))?;
        }
        if packet.offload.checksum != Checksum::Pending && !packet.frame.is_whole() {
            return Ok(Action::NeedWhole);
        }
        Ok(Action::Stack {
            to: StackId::KERNEL,
            layout: packet.frame.layout(),
            checksum: packet.verify()?,
        })
    }

    /// Whether the connection of `tuple` can be one that the shield carries.
    ///
    /// It needs no flow: the wire's may have ended while the kernel has yet to read the last data.
    fn is_shields(&self, tuple: &Tuple, context: Context) -> bool {
        if !self.table.is_remote_on(context.link, tuple.remote) {
            return false;
        }
        let Some(site) = self.table.site(tuple.local) else {
            // A container's address, which the kernel forwards for.
            return tuple.local.is_unicast();
        };
        let port = self.table.port(site, tuple);
        let is_kernels = || {
            let key = FlowKey::new(site, tuple);
            let flow = self.tracker.flows.find(key, seconds(context.now));
            let owner = flow.and_then(|flow| port.owner(&flow));
            owner.is_some_and(|(stack, _)| stack == StackId::KERNEL)
        };
        site.is_shared()
            && (port.service().is_none() || is_kernels())
            && !self.is_exempt(tuple, None, context.now)
    }

    /// Whether the peer of `tuple` may ask the kernel for that connection.
    pub(crate) fn is_exposed(&self, tuple: &Tuple) -> bool {
        let site = self.table.unicast_site(tuple.local);
        let listener = site.and_then(|site| self.table.port(site, tuple).listener());
        listener.is_some_and(|claim| self.table.exposes(claim, tuple.local))
    }
}
