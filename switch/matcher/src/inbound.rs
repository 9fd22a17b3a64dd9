//! The way in: from the wire, or from another stack, to a packet's owner.
//!
//! What every packet of a service passes through is inlined by force, so that its fields stay in
//! registers. All else is run out of line.

use usnet_packet::icmp::{self, Kind};
use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::tcp::{self, FIN, RST};
use usnet_packet::udp::{self, Dhcp};
use usnet_packet::{Checksum, Offload, ParsedFrame, ethernet};

use crate::address::{Address, Direction, Tuple};
use crate::forwarding::tracked_quote;
use crate::matcher::Verdict;
use crate::packet::{Context, Origin, Packet};
use crate::table::{Claim, ClaimId, Site};
use crate::tracker::{Change, FlowKey, Update, seconds};
use crate::{Action, DropReason, Matcher, StackId};

impl Matcher {
    pub(crate) fn any_frame_arrives(
        &mut self,
        frame: &[u8],
        offload: Offload,
        context: Context,
    ) -> Verdict {
        let header = ethernet::Header::parse(frame).ok_or(DropReason::Malformed)?;
        DropReason::OtherHost.unless(is_for_link(header.destination, context))?;
        if header.ether_type == ethernet::ARP {
            return self.arp_arrives(frame, context);
        }
        DropReason::Vlan.unless(!header.is_tagged())?;
        let frame = ParsedFrame::parse(frame).map_err(DropReason::unparsed)?;
        self.ip_arrives(frame, offload, context)
    }

    #[inline(always)]
    pub(crate) fn ip_arrives(
        &mut self,
        frame: ParsedFrame<'_>,
        offload: Offload,
        context: Context,
    ) -> Verdict {
        DropReason::OtherHost.unless(is_for_link(frame.destination_mac(), context))?;
        let packet = Packet::new(frame, offload, context)?;
        match packet.kind {
            Kind::Neighbor => self.out_of_line(move |it| it.ndp_arrives(packet)),
            Kind::GroupQuery => self.out_of_line(move |it| it.group_query_arrives(packet)),
            Kind::GroupReport => Err(DropReason::UnwantedIcmp),
            _ if self.table.is_remote_on(context.link, packet.source)
                || is_call_for_dhcp(packet) =>
            {
                self.deliver(
                    packet,
                    self.table.unicast_site_on(context.link, packet.destination),
                )
            }
            _ => Err(DropReason::BadSource),
        }
    }

    /// Finds the receivers of a packet whose source has been accepted. `site` is its destination's,
    /// if that is one of this host's unicast addresses.
    #[inline(always)]
    pub(crate) fn deliver(&mut self, packet: Packet<'_>, site: Option<Site>) -> Verdict {
        if self.table.screens(&packet) {
            self.out_of_line(move |it| it.screen(packet))?;
        }
        let layout = packet.frame.layout();
        match site {
            _ if layout.has_options() || layout.is_fragment() => {
                self.out_of_line(move |it| it.rebuild(packet))
            }
            Some(site) if packet.kind == Kind::Error => {
                self.out_of_line(move |it| it.deliver_icmp_error(packet, site))
            }
            Some(site) => self.deliver_unicast(packet, site),
            None => self.out_of_line(move |it| it.deliver_elsewhere(packet)),
        }
    }

    /// No stack sees a fragment, an IP option or what follows a datagram: it gets the plain packet
    /// that they amount to.
    fn rebuild(&mut self, packet: Packet<'_>) -> Verdict {
        let layout = packet.frame.layout();
        DropReason::IpOptions.unless(layout.may_skip_options(packet.frame.bytes()))?;
        DropReason::BadChecksum.unless(layout.verify_header(packet.frame.bytes()))?;
        let site = self.destination_site(&packet);
        DropReason::OtherHost.unless(site.is_some() || self.table.is_group(packet.destination))?;
        let deliver = |matcher: &mut Self, plain: Packet<'_>| match plain.kind {
            // These are genuine only as they come off the link, not out of fragments (RFC 6980).
            Kind::Neighbor | Kind::GroupQuery | Kind::GroupReport => {
                Err(DropReason::BadLinkControl)
            }
            _ => matcher.deliver(plain, site),
        };
        if layout.is_fragment() {
            return self.reassemble(packet, deliver);
        }
        let frame = layout.without_options(packet.frame.bytes());
        // A card may have summed what follows a datagram, or its length.
        let is_misjudged = layout.has_surplus() && packet.offload.checksum == Checksum::Verified;
        let offload = match is_misjudged {
            true => Offload::NONE,
            false => packet.offload,
        };
        let plain = Packet::rebuilt(&frame, offload, packet.context)?;
        let action = deliver(self, plain)?;
        self.adopt(plain, action)
    }

    /// A packet is its flow's owner's, or else its port's listener's, or else nobody's.
    #[inline(always)]
    fn deliver_unicast(&mut self, packet: Packet<'_>, site: Site) -> Verdict {
        let tuple = packet.tuple(Direction::In);
        let (key, port) = (FlowKey::new(site, &tuple), self.table.port(site, &tuple));
        let (flags, has_payload) = (packet.frame.tcp_flags(), packet.frame.payload_len() > 0);
        if matches!(packet.kind, Kind::NotIcmp | Kind::EchoReply(_))
            && let Some(flow) = self.tracker.flows.find(key, seconds(packet.context.now))
            && let Some(state) = flow.state.after_receiving(flags, has_payload)
            && let Some((stack, claim)) = port.owner(&flow)
        {
            let counter = claim.map(Claim::counter);
            let action = match state == flow.state {
                true => self.give(stack, packet),
                false => self.out_of_line(move |it| it.give_and_advance(stack, packet, site)),
            }?;
            return Ok(self.count(counter, action));
        }
        let Some(claim) = port.listener() else {
            return self.out_of_line(move |it| it.deliver_unowned(packet, site));
        };
        let (stack, counter) = (claim.stack, claim.counter());
        let action = if claim.has_sharers {
            return self.out_of_line(move |it| it.deliver_to_sharers(packet, site));
        } else if stack == StackId::KERNEL {
            self.out_of_line(move |it| it.deliver_to_exposed_port(packet, site))?
        } else {
            self.give(stack, packet)?
        };
        Ok(self.count(Some(counter), action))
    }

    /// Counts a packet that has been let in under a claim.
    #[inline(always)]
    fn count(&mut self, counter: Option<(usize, ClaimId)>, action: Action) -> Action {
        if let Some((index, claim)) = counter
            && !matches!(action, Action::NeedWhole)
            && let Some((counted, count)) = self.packets.get_mut(index)
        {
            // The counter may have been an earlier claim's.
            if *counted != claim {
                (*counted, *count) = (claim, 0);
            }
            *count += 1;
        }
        action
    }

    /// Services check packets themselves.
    #[inline(always)]
    fn give(&mut self, to: StackId, packet: Packet<'_>) -> Verdict {
        if to == StackId::KERNEL {
            return self.out_of_line(move |it| it.give_to_kernel(packet));
        }
        Ok(Action::Stack {
            to,
            layout: packet.frame.layout(),
            checksum: packet.offload.checksum,
        })
    }

    pub(crate) fn give_to_kernel(&mut self, packet: Packet<'_>) -> Verdict {
        if !packet.frame.is_whole() {
            return Ok(Action::NeedWhole);
        }
        let (to, layout) = (StackId::KERNEL, packet.frame.layout());
        let checksum = packet.verify_for_kernel()?;
        if packet.frame.is(TCP)
            && let Some(mut sanitized) =
                tcp::sanitize(&packet.frame).map_err(DropReason::bad_segment)?
        {
            if checksum != Checksum::Pending {
                layout.finish_checksum(&mut sanitized);
            }
            let offload = Offload {
                checksum,
                ..packet.offload
            };
            return Ok(self.outbox.build(&sanitized, offload, Some(to)));
        }
        Ok(Action::Stack {
            to,
            layout,
            checksum,
        })
    }

    /// Gives its owner a packet that changes the state of its flow.
    fn give_and_advance(&mut self, to: StackId, packet: Packet<'_>, site: Site) -> Verdict {
        let flags = packet.frame.tcp_flags();
        // A segment that the service will find corrupt must not end its flow.
        if to != StackId::KERNEL && packet.context.origin == Origin::Wire && flags.any(FIN | RST) {
            packet.verify()?;
        }
        let action = self.give(to, packet)?;
        if action != Action::NeedWhole {
            let key = FlowKey::new(site, &packet.tuple(Direction::In));
            let update = Update::Received(flags, packet.frame.payload_len() > 0);
            self.record(Change::Flow(key, update), packet.context.now)?;
        }
        Ok(action)
    }

    fn deliver_to_exposed_port(&mut self, packet: Packet<'_>, site: Site) -> Verdict {
        match packet.kind {
            _ if self.table.of_other_networks.contains(&packet.destination)
                && !self.is_exposed(&packet.tuple(Direction::In)) =>
            {
                self.deliver_unowned(packet, site)
            }
            // The kernel would silently drop what comes from an address of its own.
            _ if self.table.is_shared(packet.source) => self.refuse(packet, site),
            Kind::NotIcmp | Kind::EchoRequest(_) => self.give_to_kernel(packet),
            _ => Err(DropReason::UnwantedIcmp),
        }
    }

    /// Delivers a segment of a connection that none of the port's services has lately sent on.
    fn deliver_to_sharers(&mut self, packet: Packet<'_>, site: Site) -> Verdict {
        let port = self.table.port(site, &packet.tuple(Direction::In));
        let sharers = port.sharers(packet.frame.tcp_flags().is_request());
        if sharers.len() > 1 && !packet.frame.is_whole() {
            return Ok(Action::NeedWhole);
        }
        let (stacks, counters): (Vec<_>, Vec<_>) =
            sharers.iter().map(|it| (it.stack, it.counter())).unzip();
        let action = match stacks[..] {
            [] => return self.refuse(packet, site),
            [only] => self.give(only, packet)?,
            _ => self
                .outbox
                .copy(packet.frame.bytes(), packet.offload, stacks),
        };
        Ok(counters
            .into_iter()
            .fold(action, |action, counter| self.count(Some(counter), action)))
    }

    fn deliver_unowned(&mut self, packet: Packet<'_>, site: Site) -> Verdict {
        if matches!(packet.kind, Kind::EchoRequest(_)) && !site.is_forwarded() {
            packet.verify()?;
            let reply = icmp::echo_reply(&packet.frame, packet.context.mac);
            self.answer(&reply, packet.context, None)
        } else if self.answers_dhcp(&packet) || self.is_on_tracked_ports(&packet) {
            self.give_to_kernel(packet)
        } else {
            self.keep_stray(&packet);
            // The switch does not speak for an address that the kernel only forwards for.
            DropReason::NoFlow.unless(!site.is_forwarded())?;
            self.refuse(packet, site)
        }
    }

    /// Rebuilds an error for the stack that sent the packet that it quotes.
    fn deliver_icmp_error(&mut self, packet: Packet<'_>, site: Site) -> Verdict {
        packet.verify()?;
        let error = icmp::Error::parse(&packet.frame).map_err(DropReason::bad_icmp_error)?;
        let tuple = Tuple::quoted(&error, Direction::Out);
        let can_have_flow = matches!(error.quoted_kind(), Kind::NotIcmp | Kind::EchoRequest(_));
        DropReason::UnknownIcmpError.unless(can_have_flow && tuple.local == packet.destination)?;
        let port = self.table.port(site, &tuple);
        let flow = self
            .tracker
            .flows
            .find(FlowKey::new(site, &tuple), seconds(packet.context.now));
        let stacks = match (flow.and_then(|flow| port.owner(&flow)), port.listener()) {
            (Some((stack, _)), _) => vec![stack],
            (_, Some(claim)) if claim.has_sharers => {
                port.sharers(false).iter().map(|it| it.stack).collect()
            }
            // A listener has no flows to go by, except that the kernel's connections have.
            (_, Some(claim))
                if claim.stack != StackId::KERNEL
                    || tuple.protocol != TCP && self.table.exposes(claim, tuple.local) =>
            {
                vec![claim.stack]
            }
            _ if self.is_kernels(&tracked_quote(&error), packet.context.now) => {
                vec![StackId::KERNEL]
            }
            _ => return Err(DropReason::UnknownIcmpError),
        };
        let rebuilt = error.rebuild(&packet.frame, packet.context.mac);
        Ok(self.outbox.build(&rebuilt, Offload::NONE, stacks))
    }

    /// Whether `packet` answers a DHCP request of the kernel's. Such an answer is on no flow: its
    /// server was asked by broadcast, and it may be for an address that the host does not have yet.
    pub(crate) fn answers_dhcp(&self, packet: &Packet<'_>) -> bool {
        let Some(Dhcp::Reply(number)) = Dhcp::parse(&packet.frame) else {
            return false;
        };
        let transaction = (packet.frame.layout().version(), number);
        self.tracker.awaits_dhcp(transaction, packet.context.now)
    }
}

#[inline(always)]
fn is_for_link(destination: ethernet::Mac, context: Context) -> bool {
    destination == context.mac || ethernet::is_group(destination)
}

/// Whether this is a host without an address calling for a server, which may be one of the stacks.
#[inline(always)]
fn is_call_for_dhcp(packet: Packet<'_>) -> bool {
    packet.source.is_unspecified()
        && packet.destination == Address::BROADCAST
        && packet.frame.is(UDP)
        && packet.tuple(Direction::In).local_port == udp::DHCP_SERVER
}
