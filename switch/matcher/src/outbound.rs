//! Frames that a stack sends.

use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::{Checksum, Datagram, ETHERNET_LEN, Layout, MAX_FRAME_LEN, Offload};

use crate::address::Tuple;
use crate::inbound::reassemble;
use crate::matcher::seconds;
use crate::packet::{Direction, Packet, has_ports};
use crate::proto::arp;
use crate::proto::icmp::{Kind, Quote};
use crate::proto::tcp::SYN;
use crate::route::{Outcome, Route};
use crate::tables::{FlowKey, HolderId, Site};
use crate::verdict::Origin;
use crate::{DropReason, FlowState, Matcher, StackId, Ticket};

impl Matcher {
    pub(crate) fn depart(
        &mut self,
        from: StackId,
        head: &mut [u8],
        len: usize,
        offload: Offload,
    ) -> Outcome {
        DropReason::StackGone.unless(self.stacks.is_here(from))?;
        DropReason::TooLong.unless(len <= MAX_FRAME_LEN)?;
        let (is_whole, end) = (head.len() >= len, head.len().min(len));
        let head = &mut head[..end];
        DropReason::Malformed.unless(head.len() >= ETHERNET_LEN)?;
        head[6..12].copy_from_slice(&self.config.mac);
        let offload = Origin::Stack(from).trusted_part(offload);
        let layout = match Layout::parse(head, len) {
            Ok(layout)
                if has_ports(layout.protocol())
                    && !layout.has_options()
                    && !layout.is_fragment() =>
            {
                layout
            }
            _ if !is_whole => return Ok(Route::NeedWhole),
            Ok(layout) if layout.is_fragment() => {
                return self.fragment_departs(from, head, layout, offload);
            }
            Ok(layout) => layout,
            Err(_) if arp::is_arp(head) => return self.arp_departs(from, head),
            Err(_) if from == StackId::KERNEL && offload == Offload::NONE => {
                return Ok(self.outbox.transmit(len));
            }
            Err(error) => return Err(DropReason::unparsed(error, head)),
        };
        self.send(from, head, layout, offload)
    }

    /// Only a whole datagram shows whose port it is from, so it is put together and cut again.
    fn fragment_departs(
        &mut self,
        from: StackId,
        frame: &[u8],
        layout: Layout,
        offload: Offload,
    ) -> Outcome {
        let packet = Packet::new(frame, layout, offload)?;
        let datagram = reassemble(
            &mut self.departing_fragments,
            from.0.into(),
            &packet,
            self.now,
        )?;
        let Some(Datagram { mut frame, mtu }) = datagram else {
            return Ok(Route::Held);
        };
        let layout = Packet::parse(&frame, Offload::NONE)?.layout;
        DropReason::BadFragment.unless(!layout.is_fragment())?;
        let route = self.send(from, &mut frame, layout, Offload::NONE)?;
        Ok(self.outbox.adopt(frame, Offload::NONE, mtu, route))
    }

    fn send(
        &mut self,
        from: StackId,
        head: &mut [u8],
        layout: Layout,
        mut offload: Offload,
    ) -> Outcome {
        let packet = Packet::new(head, layout, offload)?;
        let (kind, destination) = (Kind::of(&packet), packet.destination);
        if kind == Kind::Neighbor {
            return self.neighbor_message_departs(from, head, layout);
        }
        let site = self.addresses.find(destination);
        let is_local = site.is_some_and(|site| !site.is_broadcast());
        let is_group = !is_local && (site.is_some() || destination.is_multicast());
        if from != StackId::KERNEL {
            DropReason::KernelOnly.unless(kind != Kind::Membership)?;
            DropReason::IpOptions.unless(!layout.has_options())?;
            DropReason::BadOffload.unless(has_usable_segment_size(offload))?;
            DropReason::BadDestination.unless(if is_group {
                !packet.is(TCP)
            } else {
                destination.is_unicast()
            })?;
        }
        let fits = longest_piece(&packet) <= ETHERNET_LEN + usize::from(self.config.mtu);
        let is_ordinary = packet.has_ports() && fits && !is_group;
        if is_local {
            head[..6].copy_from_slice(&self.config.mac);
        } else if !is_ordinary {
            DropReason::TooLong.unless(fits || !packet.is(TCP))?;
            DropReason::BadOffload.unless(offload.segment_size == 0)?;
            if !packet.is_whole() {
                return Ok(Route::NeedWhole);
            }
            if packet.offload.checksum == Checksum::Pending {
                layout.finish_checksum(head);
            }
            offload = Offload::NONE;
        }

        let packet = Packet::new(head, layout, offload)?;
        if from == StackId::KERNEL {
            self.follow_kernel(&packet, kind, is_group)?;
        } else if let Some(unclaimed) = self.authorize(from, &packet, kind, is_group)? {
            return Ok(Route::Unclaimed(unclaimed));
        }
        if is_local {
            self.receive(&packet, Ticket::new(Origin::Stack(from)))
        } else if is_group {
            Ok(self.group_packet_departs(from, &packet))
        } else if is_ordinary {
            Ok(Route::Wire(layout))
        } else {
            Ok(self.outbox.transmit(layout.frame_len()))
        }
    }

    /// Checks that a service may send `packet` and lets the replies in, or says what it must claim.
    fn authorize(
        &mut self,
        from: StackId,
        packet: &Packet<'_>,
        kind: Kind,
        is_group: bool,
    ) -> Result<Option<Tuple>, DropReason> {
        let site = self
            .addresses
            .usable_by(from, packet.source)
            .ok_or(DropReason::ForeignSource)?;
        match kind {
            Kind::Error => {
                // An error about another stack's packet would end that stack's connection.
                let quoted = Quote::parse(packet)?.tuple(Direction::In);
                let key = FlowKey::new(site, &quoted);
                let flow = self.flows.find(key, seconds(self.now));
                let rival = flow.filter(|flow| flow.stack == StackId::KERNEL);
                let rule = self.rules.sender(from, site.space, &quoted);
                let has_port = rule
                    .is_some_and(|rule| rival.is_none_or(|flow| self.gives_way(flow, key, rule)));
                let is_its_own = quoted.local == packet.source
                    && (self.addresses.holders(site) == [from] || has_port);
                return DropReason::ForeignSource.unless(is_its_own).map(|()| None);
            }
            Kind::Redirect => return Err(DropReason::KernelOnly),
            _ => {}
        }
        let tuple = packet.tuple(Direction::Out);
        let Some(rule) = self.rules.sender(from, site.space, &tuple) else {
            return Ok(Some(tuple));
        };
        let mut holder = (!rule.is_listener()).then_some(rule.holder);
        let key = FlowKey::new(site, &tuple);
        match self.flows.find(key, seconds(self.now)) {
            // A flow stays with the rule that opened it, whatever the service has claimed since.
            Some(flow) if flow.stack == from => holder = Some(flow.holder),
            Some(flow) => {
                DropReason::ForeignSource.unless(self.gives_way(flow, key, rule))?;
                self.flows.remove(key);
            }
            None => {}
        }
        if let Some(holder) = holder
            && !is_group
            && matches!(kind, Kind::NotIcmp | Kind::EchoRequest)
        {
            self.track(site, packet, holder)?;
        }
        Ok(None)
    }

    /// Opens and closes the kernel's flows by what it sends.
    fn follow_kernel(
        &mut self,
        packet: &Packet<'_>,
        kind: Kind,
        is_group: bool,
    ) -> Result<(), DropReason> {
        self.dhcp.note_request(packet, self.now);
        let Some(site) = self
            .addresses
            .find_shared(packet.source)
            .filter(|_| !is_group)
        else {
            return Ok(());
        };
        if kind == Kind::Error
            && let Ok(quote) = Quote::parse(packet)
            && quote.says_port_is_closed()
            && let quoted @ Tuple { protocol: UDP, .. } = quote.tuple(Direction::In)
        {
            self.flows.remove(FlowKey::new(site, &quoted));
        }
        if !packet.has_ports() && kind != Kind::EchoRequest {
            return Ok(());
        }
        let tuple = packet.tuple(Direction::Out);
        let holder = HolderId::kernel(tuple.protocol);
        if packet.flags().is_request() {
            self.rules.note_in_use(tuple.local_port);
        }
        if kind == Kind::EchoRequest
            || self
                .rules
                .sender(StackId::KERNEL, site.space, &tuple)
                .is_none()
        {
            self.track(site, packet, holder)?;
            // Any other segment may be the last word of a connection from before the claim.
            if (packet.is(UDP) || packet.flags().is_request())
                && let Some(serial) = self.rules.latest_claim(site.space, &tuple)
            {
                self.flows.outrank(FlowKey::new(site, &tuple), serial);
            }
            return Ok(());
        }
        // An exposed port needs no flows, and a flood must add none. Finished handshakes get one if
        // there is room, so that they outlive the rule.
        if packet.is(TCP) && packet.flags().any(SYN) {
            self.flows.remove(FlowKey::new(site, &tuple));
        } else if packet.is(TCP) {
            let _ = self.track(site, packet, holder);
        }
        Ok(())
    }

    fn track(
        &mut self,
        site: Site,
        packet: &Packet<'_>,
        holder: HolderId,
    ) -> Result<(), DropReason> {
        let key = FlowKey::new(site, &packet.tuple(Direction::Out));
        self.flows
            .update(key, holder, &self.limits, seconds(self.now), |state| {
                FlowState::after_sending(state, key.protocol, packet.flags())
            })
    }
}

/// The length of the longest frame that `packet` puts on the wire.
#[inline]
pub(crate) fn longest_piece(packet: &Packet<'_>) -> usize {
    let payload = match packet.offload.segment_size {
        0 => packet.payload_len(),
        size => packet.payload_len().min(size.into()),
    };
    packet.layout.payload_offset() + payload
}

/// Bounds the number of frames that one of a service's turns into.
#[inline]
pub(crate) fn has_usable_segment_size(offload: Offload) -> bool {
    !(1..32).contains(&offload.segment_size)
}
