//! The way out: whether a stack may send a frame, and the flow that lets the replies in.

use usnet_packet::icmp::{self, Kind};
use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::tcp::{FIN, RST, SYN};
use usnet_packet::udp::Dhcp;
use usnet_packet::{ETHERNET_LEN, Offload, ParsedFrame, ethernet};

use crate::address::{Direction, Tuple};
use crate::matcher::Verdict;
use crate::packet::{Context, Packet};
use crate::table::Site;
use crate::tracker::{Change, Flow, FlowKey, Holder, Opener, Update, seconds};
use crate::{Action, DropReason, FlowState, Matcher, Sharing, StackId};

/// Bounds the number of frames that one of a service's turns into.
pub(crate) const MIN_SEGMENT_SIZE: u16 = 32;

impl Matcher {
    pub(crate) fn any_frame_departs(
        &mut self,
        from: StackId,
        head: &[u8],
        len: usize,
        offload: Offload,
        context: Context,
    ) -> Verdict {
        let Some(frame) = head.get(..len) else {
            return Ok(Action::NeedWhole);
        };
        let header = ethernet::Header::parse(frame).ok_or(DropReason::Malformed)?;
        let packet = match ParsedFrame::parse(frame) {
            Ok(frame) => Packet::new(frame, offload, context)?,
            Err(_) if header.ether_type == ethernet::ARP => {
                return self.arp_departs(from, frame, header.destination, context);
            }
            Err(_) if from == StackId::KERNEL && offload == Offload::NONE => {
                return self.transmit(frame, offload, context);
            }
            Err(_) if header.is_tagged() => return Err(DropReason::Vlan),
            Err(error) => return Err(DropReason::unparsed(error)),
        };
        // `packet` ends with its datagram, but what the kernel puts after that must leave too.
        if from == StackId::KERNEL && packet.frame.layout().has_surplus() {
            self.follow_kernel(packet, self.table.is_group(packet.destination), false)?;
            DropReason::BadOffload.unless(offload == Offload::NONE)?;
            DropReason::TooLong.unless(len <= ETHERNET_LEN + usize::from(context.mtu))?;
            return self.transmit(frame, offload, context);
        }
        let judge = |matcher: &mut Self, packet: Packet<'_>| match packet.kind {
            Kind::Neighbor => matcher.ndp_departs(from, packet),
            _ if packet.frame.layout().has_surplus() => Err(DropReason::Malformed),
            _ => matcher.ip_departs(from, packet),
        };
        // Only a whole datagram shows whose port it is from, so it is put together and cut again.
        match packet.frame.layout().is_fragment() {
            true => self.reassemble(packet, judge),
            false => judge(self, packet),
        }
    }

    #[inline(always)]
    pub(crate) fn ip_departs(&mut self, from: StackId, packet: Packet<'_>) -> Verdict {
        let (layout, segment_size) = (packet.frame.layout(), packet.offload.segment_size);
        let destination = self.table.site_on(packet.context.link, packet.destination);
        let local = destination.filter(|&site| site != Site::BROADCAST);
        let is_group = destination == Some(Site::BROADCAST) || packet.destination.is_multicast();
        if from != StackId::KERNEL {
            let is_kernels = matches!(
                packet.kind,
                Kind::GroupQuery | Kind::GroupReport | Kind::Redirect
            );
            DropReason::KernelOnly.unless(!is_kernels)?;
            DropReason::IpOptions.unless(!layout.has_options())?;
            DropReason::BadOffload.unless(!(1..MIN_SEGMENT_SIZE).contains(&segment_size))?;
            DropReason::BadDestination.unless(match is_group {
                true => !packet.frame.is(TCP),
                false => packet.destination.is_unicast(),
            })?;
        }
        // Anything else for the wire has to be finished, cut or copied by the switch.
        let is_ordinary =
            packet.frame.ports().is_some() && !is_group && fits(&packet, packet.context.mtu);
        if local.is_none() && !is_ordinary {
            let link = self.table.link(packet.context.link)?;
            DropReason::TooLong.unless(!packet.frame.is(TCP) || fits(&packet, link.mtu))?;
            DropReason::BadOffload.unless(segment_size == 0)?;
            if !packet.frame.is_whole() {
                return Ok(Action::NeedWhole);
            }
        }
        match from {
            StackId::KERNEL => {
                let diverted = self.out_of_line(move |it| it.kernel_departs(packet, is_group))?;
                if let Some(action) = diverted {
                    return Ok(action);
                }
            }
            service => self.authorize(service, packet, is_group)?,
        }
        if self.table.bans(packet.destination)
            && (local.is_none() && !is_group)
            && let Some(action) = self.out_of_line(move |it| it.cut_off(packet))?
        {
            return Ok(action);
        }
        match local {
            Some(_) => self.deliver(packet, local),
            None if is_ordinary => Ok(Action::Wire { layout }),
            None if is_group => self.out_of_line(move |it| it.group_packet_departs(from, packet)),
            None => self.out_of_line(move |it| {
                it.transmit(packet.frame.bytes(), packet.offload, packet.context)
            }),
        }
    }

    /// Checks that a service may send `packet`, and lets the replies in.
    #[inline(always)]
    fn authorize(
        &mut self,
        from: StackId,
        packet: Packet<'_>,
        is_group: bool,
    ) -> Result<(), DropReason> {
        let site = self
            .table
            .unicast_site_on(packet.context.link, packet.source)
            .ok_or(DropReason::ForeignSource)?;
        if packet.kind == Kind::Error {
            return self.out_of_line(move |it| it.authorize_icmp_error(from, packet, site));
        }
        let tuple = packet.tuple(Direction::Out);
        let port = self.table.port(site, &tuple);
        let Some(mut claim) = port.sender(from) else {
            DropReason::ForeignSource.unless(self.table.may_use(from, site))?;
            return Err(DropReason::UnclaimedPort);
        };
        let flow = self
            .tracker
            .flows
            .find(FlowKey::new(site, &tuple), seconds(packet.context.now));
        let owner = match &flow {
            Some(flow) => port.owner(flow),
            None => None,
        };
        match owner {
            // A flow stays with the claim that opened it, whatever the service has claimed since.
            Some((stack, Some(opener))) if stack == from => claim = opener,
            Some((_, Some(sharer))) if sharer.has_sharers && claim.has_sharers => {}
            Some(_) => return Err(DropReason::ForeignSource),
            None => {}
        }
        let (holder, user) = (Holder::service(claim), claim.user);
        if claim.has_sharers {
            let is_draining = claim.sharing == Sharing::Draining;
            DropReason::UnclaimedPort
                .unless(!is_draining || !packet.frame.tcp_flags().is_request())?;
            let opener = Opener::new(&self.table, holder, user);
            return self.out_of_line(move |it| it.steer(packet, site, opener));
        }
        let expects_reply =
            !is_group && matches!(packet.kind, Kind::NotIcmp | Kind::EchoRequest(_));
        if !expects_reply || claim.is_listener() && !self.table.needs_flow(&packet, flow.is_some())
        {
            return Ok(());
        }
        self.track(packet, site, flow, holder, user)
    }

    /// An error about another stack's packet would end that stack's connection.
    fn authorize_icmp_error(
        &self,
        from: StackId,
        packet: Packet<'_>,
        site: Site,
    ) -> Result<(), DropReason> {
        DropReason::ForeignSource.unless(self.table.may_use(from, site))?;
        let error = icmp::Error::parse(&packet.frame).map_err(DropReason::bad_icmp_error)?;
        let quoted = Tuple::quoted(&error, Direction::In);
        let port = self.table.port(site, &quoted);
        let flow = self
            .tracker
            .flows
            .find(FlowKey::new(site, &quoted), seconds(packet.context.now));
        let owner = flow.and_then(|flow| port.owner(&flow));
        let has_port = port.sender(from).is_some() && owner.is_none_or(|(stack, _)| stack == from);
        let has_address = self
            .table
            .own_address(site)
            .is_some_and(|own| own.stacks == [from]);
        DropReason::ForeignSource.unless(quoted.local == packet.source && (has_port || has_address))
    }

    /// Notes which of the services that share a port has a connection, so that the others need not
    /// see its segments. A flood of requests adds no flow, and all goes on if there is no room.
    fn steer(&mut self, packet: Packet<'_>, site: Site, opener: Opener) -> Result<(), DropReason> {
        let (key, now) = (
            FlowKey::new(site, &packet.tuple(Direction::Out)),
            packet.context.now,
        );
        let is_midway = !packet.frame.tcp_flags().any(SYN | FIN | RST);
        let update = match self.tracker.flows.find(key, seconds(now)) {
            None if !is_midway => return Ok(()),
            Some(_) if !is_midway => Update::Closed,
            Some(flow) if flow.holder == opener.holder && seconds(now) <= flow.since => {
                return Ok(());
            }
            _ => Update::Steered(opener),
        };
        match self.record(Change::Flow(key, update), now) {
            Err(DropReason::FlowQuota) => Ok(()),
            result => result,
        }
    }

    /// Opens and closes the kernel's flows by what it sends.
    pub(crate) fn follow_kernel(
        &mut self,
        packet: Packet<'_>,
        is_group: bool,
        is_exempt: bool,
    ) -> Result<(), DropReason> {
        let now = packet.context.now;
        if let Some(Dhcp::Request(number)) = Dhcp::parse(&packet.frame) {
            let transaction = (packet.frame.layout().version(), number);
            self.record(Change::DhcpRequested(transaction), now)?;
        }
        let site = self.table.site(packet.source);
        if is_group || site.is_some_and(|site| !site.is_shared()) {
            return Ok(());
        }
        let tuple = match packet.kind {
            Kind::EchoRequest(_) => packet.tuple(Direction::Out),
            Kind::NotIcmp if packet.frame.ports().is_some() => packet.tuple(Direction::Out),
            Kind::Error => match icmp::Error::parse(&packet.frame) {
                Ok(error) if error.is_port_unreachable() && error.quoted.protocol == UDP => {
                    Tuple::quoted(&error, Direction::In)
                }
                _ => return Ok(()),
            },
            _ => return Ok(()),
        };
        let Some(site) = site else {
            return self.follow_forwarded(packet, tuple);
        };
        let (key, port) = (FlowKey::new(site, &tuple), self.table.port(site, &tuple));
        let flow = self.tracker.flows.find(key, seconds(now));
        let is_request = packet.frame.tcp_flags().is_request();
        // Only a flow can say that a connection to a peer's port is exempt from the shield.
        let is_exposed = packet.kind == Kind::NotIcmp
            && (port.sender(StackId::KERNEL)).is_some_and(|it| self.table.exposes(it, tuple.local))
            && !(is_exempt && is_request)
            && !self.table.needs_flow(&packet, false);
        let holder = match flow.filter(|flow| flow.holder.is_kernel()) {
            // This may be the last word of a connection from before a service claimed the port.
            Some(flow) if packet.frame.is(TCP) && !is_request => flow.holder,
            _ => Holder::kernel(port.service()).exempt_if(is_exempt),
        };
        if is_request
            && let Some(claim) = self.tracker.last_abandoned(&self.table, tuple.local_port)
        {
            self.record(Change::Reused(tuple.local_port, claim), now)?;
        }
        // An exposed port needs no flows, and a flood must add none. Finished handshakes get one if
        // there is room, so that they outlive the rule.
        if packet.kind == Kind::Error || is_exposed && packet.frame.tcp_flags().any(SYN) {
            if flow.is_some_and(|flow| flow.holder.is_kernel()) {
                self.record(Change::Flow(key, Update::Closed), now)?;
            }
        } else if !is_exposed {
            self.track(packet, site, flow, holder, None)?;
        } else if packet.frame.is(TCP) {
            let _ = self.track(packet, site, flow, holder, None);
        }
        Ok(())
    }

    /// Makes the flow of `packet`, which is `flow` so far, `holder`'s and up to date.
    #[inline(always)]
    fn track(
        &mut self,
        packet: Packet<'_>,
        site: Site,
        flow: Option<Flow>,
        holder: Holder,
        user: Option<u32>,
    ) -> Result<(), DropReason> {
        let key = FlowKey::new(site, &packet.tuple(Direction::Out));
        let (flags, now) = (packet.frame.tcp_flags(), packet.context.now);
        let state = flow.map(|flow| flow.state);
        let is_current =
            flow.is_none_or(|flow| flow.holder == holder && seconds(now) <= flow.since);
        if is_current && FlowState::after_sending(state, key.protocol, flags) == state {
            return Ok(());
        }
        self.out_of_line(move |it| {
            let update = Update::Sent(Opener::new(&it.table, holder, user), flags);
            it.record(Change::Flow(key, update), now)
        })
    }
}

/// Whether the longest frame that `packet` puts on the wire fits `mtu`.
#[inline(always)]
fn fits(packet: &Packet<'_>, mtu: u16) -> bool {
    let payload_len = match packet.offload.segment_size {
        0 => packet.frame.payload_len(),
        size => packet.frame.payload_len().min(size.into()),
    };
    packet.frame.layout().payload_offset() + payload_len <= ETHERNET_LEN + usize::from(mtu)
}
