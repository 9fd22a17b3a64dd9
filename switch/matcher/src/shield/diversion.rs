//! Gives the shield the TCP that is on its way to the kernel or from it.

use usnet_packet::icmp::{self, Kind};
use usnet_packet::protocol::TCP;
use usnet_packet::{ETHERNET_LEN, Offload, ParsedFrame, ethernet, ip, udp};

use super::Leg;
use crate::address::{Direction, Tuple};
use crate::matcher::Verdict;
use crate::packet::{Context, Origin, Packet};
use crate::{Action, DropReason, Matcher, StackId};

impl Matcher {
    /// Revises the `action` on a frame from the wire, if it gives the kernel anything.
    ///
    /// It comes after all else, so it sees fragments put together and options taken out, and no
    /// way to the kernel leads around it.
    pub(crate) fn shield_kernel(
        &mut self,
        action: Action,
        frame: &[u8],
        context: Context,
    ) -> Verdict {
        if let Action::Stack {
            layout, checksum, ..
        } = action
        {
            let frame = ParsedFrame::new(frame, layout);
            if let Some(to) = self.tcp_receiver(&frame, context)? {
                return Ok(Action::Stack {
                    to,
                    layout,
                    checksum,
                });
            }
            // Only TCP has a segment size.
            let offload = Offload::unsegmented(checksum);
            let _ = self.outbox.copy(frame.bytes(), offload, [StackId::KERNEL]);
        }
        if !self.outbox.stacks().contains(&StackId::KERNEL) {
            return Ok(action);
        }
        // ARP has no IP header, and a group query must keep its router alert.
        let frame = ParsedFrame::parse(self.outbox.frame().0).ok();
        let Some(frame) = frame.filter(|frame| !is_group_query(frame)) else {
            return Ok(Action::Outbox);
        };
        if let Some(to) = self.tcp_receiver(&frame, context)? {
            self.outbox.redirect(to);
            return Ok(Action::Outbox);
        }
        let (layout, lacks_checksum) = (frame.layout(), udp::lacks_checksum(&frame));
        DropReason::IpOptions.unless(!layout.has_options())?;
        let header = self.own_header(&frame);
        let bytes = self.outbox.frame_mut();
        let len = layout.frame_len() - layout.transport_offset();
        header.write(len, &mut bytes[ETHERNET_LEN..]);
        if lacks_checksum {
            layout.finish_checksum(bytes);
        }
        Ok(Action::Outbox)
    }

    /// Who gets `frame`, if it is TCP or an error about that: the wire leg, unless it is exempt.
    fn tcp_receiver(
        &self,
        frame: &ParsedFrame<'_>,
        context: Context,
    ) -> Result<Option<StackId>, DropReason> {
        let Some(tuple) = connection_of(frame, Direction::In) else {
            return Ok(None);
        };
        DropReason::OtherHost.unless(!ethernet::is_group(frame.destination_mac()))?;
        let request = frame.tcp_flags().is_request().then_some(Direction::In);
        match self.is_exempt(&tuple, request, context.now) {
            true => Ok(Some(StackId::KERNEL)),
            false => self.table.leg_for(Leg::Wire, &tuple).map(Some),
        }
    }

    /// The IP header of `frame`, with only the fields that programs and routers go by.
    fn own_header(&self, frame: &ParsedFrame<'_>) -> ip::Header {
        let mut header = ip::Header::of(frame);
        // The kernel may have to cut the datagram up for a container, so it needs some number.
        let key = &self.shared.id_key;
        let hash = key.hash(header.source.into(), 1 << 16 | u64::from(header.id));
        header.id = match header.dont_fragment {
            true => 0,
            false => (hash >> 48) as u16,
        };
        header
    }

    /// Follows a packet that is sent in the kernel's name, or else gives it to the inner leg.
    pub(crate) fn kernel_departs(
        &mut self,
        packet: Packet<'_>,
        is_group: bool,
    ) -> Result<Option<Action>, DropReason> {
        let is_behind_shield = self.table.shield.is_some()
            && packet.context.origin == Origin::Stack(StackId::KERNEL)
            && (self.table).is_remote_on(packet.context.link, packet.destination);
        let tuple = is_behind_shield.then(|| connection_of(&packet.frame, Direction::Out));
        let Some(tuple) = tuple.flatten() else {
            return self.follow_kernel(packet, is_group, false).map(|()| None);
        };
        let request = (packet.frame.tcp_flags().is_request()).then_some(Direction::Out);
        if self.is_exempt(&tuple, request, packet.context.now) {
            return self.follow_kernel(packet, is_group, true).map(|()| None);
        }
        let to = self.table.leg_for(Leg::Inner, &tuple)?;
        // Linux may connect from a service's port. The wire leg may only once that has a flow.
        let site = request.and_then(|_| self.table.unicast_site(tuple.local));
        if site.is_some_and(|site| self.table.port(site, &tuple).service().is_some()) {
            self.follow_kernel(packet, is_group, false)?;
        }
        Ok(Some(Action::Stack {
            to,
            layout: packet.frame.layout(),
            checksum: packet.offload.checksum,
        }))
    }
}

/// The TCP connection that `frame` is on, or that it is an error about.
pub(super) fn connection_of(frame: &ParsedFrame<'_>, direction: Direction) -> Option<Tuple> {
    if frame.is(TCP) {
        return Some(Tuple::of(frame, direction));
    }
    let error = (Kind::of(frame) == Kind::Error).then(|| icmp::Error::parse(frame));
    let error = error?.ok().filter(|error| error.quoted.protocol == TCP)?;
    Some(Tuple::quoted(
        &error,
        match direction {
            Direction::In => Direction::Out,
            Direction::Out => Direction::In,
        },
    ))
}

fn is_group_query(frame: &ParsedFrame<'_>) -> bool {
    Kind::of(frame) == Kind::GroupQuery
}
