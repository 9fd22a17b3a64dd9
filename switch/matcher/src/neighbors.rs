//! ARP and IPv6 neighbour discovery, which are divided among the stacks alike.
//!
//! The kernel answers for the shared addresses, and the switch for those of services, so each
//! request gets one reply however many stacks there are. A service hears only from the neighbours
//! that it has asked for, on the link where it asked, so that a busy link does not wake it.

use std::net::{IpAddr, Ipv6Addr};

use usnet_packet::ethernet::Mac;
use usnet_packet::{Offload, arp, ndp};

use crate::address::Address;
use crate::matcher::Verdict;
use crate::packet::{Context, Packet};
use crate::table::Site;
use crate::tracker::{Change, Neighbor};
use crate::{Action, DropReason, Matcher, StackId};

impl Matcher {
    pub(crate) fn arp_arrives(&mut self, frame: &[u8], context: Context) -> Verdict {
        let (message, [sender, target]) = parse_arp(frame)?;
        let is_question = message.is_request && !message.is_announcement();
        let site = self.table.unicast_site(target);
        if is_question && site.is_some_and(|site| !site.is_shared()) {
            return self.answer_arp(&message, context);
        }
        // The answer to a probe is for no address.
        let concerns_us = site.is_some() || message.is_announcement() || target.is_unspecified();
        let frame = &frame[..arp::FRAME_LEN];
        Ok(self.spread_news(frame, concerns_us.then_some((context.link, sender))))
    }

    pub(crate) fn arp_departs(
        &mut self,
        from: StackId,
        frame: &[u8],
        to: Mac,
        context: Context,
    ) -> Verdict {
        let (mut message, [sender, target]) = parse_arp(frame)?;
        let is_question = message.is_request && !message.is_announcement() && !message.is_probe();
        let subject = if message.is_probe() { target } else { sender };
        self.check_speaker(from, subject, is_question)?;
        let site = self.table.unicast_site(target);
        if is_question && site.is_some_and(|site| from != StackId::KERNEL || !site.is_shared()) {
            return self.answer_arp(&message, context);
        }
        if message.is_request {
            self.note_question(from, target, context)?;
        }
        message.sender_mac = context.mac;
        self.transmit(&message.frame(to), Offload::NONE, context)
    }

    pub(crate) fn ndp_arrives(&mut self, packet: Packet<'_>) -> Verdict {
        let message = ndp::Message::parse(&packet.frame).ok_or(DropReason::BadLinkControl)?;
        let link = packet.context.link;
        let is_ours = self.table.site_on(link, packet.destination).is_some();
        DropReason::OtherHost.unless(is_ours || packet.destination.is_multicast())?;
        packet.verify_for_kernel()?;
        let neighbor = match message.kind {
            ndp::Kind::RouterSolicitation => return Err(DropReason::UnwantedIcmp),
            // The switch follows the kernel's routes, so services have no use for routers' messages.
            ndp::Kind::RouterAdvertisement => None,
            ndp::Kind::Solicitation(target) => {
                match self.table.site_on(link, IpAddr::V6(target).into()) {
                    Some(site) if !site.is_shared() => return self.advertise(&packet, target),
                    site => site.map(|_| packet.source),
                }
            }
            ndp::Kind::Advertisement(target) => Some(IpAddr::V6(target).into()),
        };
        Ok(self.spread_news(packet.frame.bytes(), neighbor.map(|it| (link, it))))
    }

    /// What goes to the wire never comes back to a stack, so none can fail the kernel's own probe
    /// for a duplicate address.
    pub(crate) fn ndp_departs(&mut self, from: StackId, packet: Packet<'_>) -> Verdict {
        let message = ndp::Message::parse(&packet.frame).ok_or(DropReason::BadLinkControl)?;
        let context = packet.context;
        match message.kind {
            ndp::Kind::Solicitation(asked) => {
                let (target, is_probe) = (IpAddr::V6(asked).into(), packet.source.is_unspecified());
                let subject = if is_probe { target } else { packet.source };
                self.check_speaker(from, subject, !is_probe)?;
                if !is_probe && self.table.site_on(context.link, target).is_some() {
                    return self.advertise(&packet, asked);
                }
                self.note_question(from, target, context)?;
            }
            ndp::Kind::Advertisement(target) => {
                self.check_speaker(from, IpAddr::V6(target).into(), false)?;
                self.check_speaker(from, packet.source, true)?;
            }
            _ => DropReason::KernelOnly.unless(from == StackId::KERNEL)?,
        }
        let mut frame = packet.frame.bytes().to_vec();
        if let Some((_, at)) = message.mac {
            frame[at..at + 6].copy_from_slice(&context.mac);
        }
        packet.frame.layout().finish_checksum(&mut frame);
        self.transmit(&frame, Offload::NONE, context)
    }

    /// A service may ask from any address that it can use, but speak only for those of its own.
    fn check_speaker(
        &self,
        from: StackId,
        address: Address,
        only_asks: bool,
    ) -> Result<(), DropReason> {
        let may_speak =
            |site: Site| self.table.may_use(from, site) && (only_asks || !site.is_shared());
        DropReason::ForgedNeighbor
            .unless(from == StackId::KERNEL || self.table.site(address).is_some_and(may_speak))
    }

    fn note_question(
        &mut self,
        from: StackId,
        neighbor: Address,
        context: Context,
    ) -> Result<(), DropReason> {
        let neighbor = (context.link, neighbor);
        if from == StackId::KERNEL || self.tracker.has_asked_for(from, neighbor) {
            return Ok(());
        }
        self.record(Change::Asked(from, neighbor), context.now)
    }

    /// Gives `frame` to the kernel, which may have an address before the switch hears of it. If the
    /// frame tells this host where a `neighbor` is, the services that have asked get it too.
    fn spread_news(&mut self, frame: &[u8], neighbor: Option<Neighbor>) -> Action {
        let askers = neighbor
            .into_iter()
            .flat_map(|neighbor| self.tracker.askers_for(neighbor));
        let services = askers.filter(|stack| self.table.services.contains_key(stack));
        self.outbox.copy(
            frame,
            Offload::NONE,
            [StackId::KERNEL].into_iter().chain(services),
        )
    }

    fn answer_arp(&mut self, request: &arp::Message, context: Context) -> Verdict {
        let reply = request.reply(context.mac).frame(request.sender_mac);
        self.answer(&reply, context, None)
    }

    fn advertise(&mut self, solicitation: &Packet<'_>, target: Ipv6Addr) -> Verdict {
        let asker = match solicitation.frame.source() {
            IpAddr::V6(source) => Some((solicitation.frame.source_mac(), source)),
            IpAddr::V4(_) => None,
        };
        let context = solicitation.context;
        self.answer(
            &ndp::advertisement(context.mac, target, asker),
            context,
            None,
        )
    }
}

/// The message, with its sender and its target.
fn parse_arp(frame: &[u8]) -> Result<(arp::Message, [Address; 2]), DropReason> {
    let message = arp::Message::parse(frame).ok_or(DropReason::BadLinkControl)?;
    let ends = [message.sender, message.target].map(|address| Address::from(IpAddr::V4(address)));
    DropReason::BadLinkControl.unless(ends[0].is_unicast() || message.is_probe())?;
    Ok((message, ends))
}
