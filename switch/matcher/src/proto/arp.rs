//! ARP (RFC 826).
//!
//! The kernel answers for the shared addresses, and the switch for those of services, so each
//! request gets one reply however many stacks there are.

use std::net::{IpAddr, Ipv4Addr};

use byteorder::{BE, ByteOrder};
use usnet_packet::Offload;

use crate::address::Address;
use crate::inbound::is_group_mac;
use crate::route::{Outcome, Plan, Route};
use crate::verdict::Origin;
use crate::{DropReason, Matcher, StackId};

const LEN: usize = 42;
/// The EtherType, the kinds and lengths of the addresses, and the operation's high byte.
const PREAMBLE: [u8; 9] = [0x08, 0x06, 0, 1, 0x08, 0x00, 6, 4, 0];
const REQUEST: u8 = 1;
const REPLY: u8 = 2;

const OPERATION: usize = 21;
const SENDER_MAC: usize = 22;
const SENDER_IP: usize = 28;
const TARGET_MAC: usize = 32;
const TARGET_IP: usize = 38;

struct Arp {
    is_request: bool,
    sender: Address,
    target: Address,
}

pub(crate) fn is_arp(frame: &[u8]) -> bool {
    frame[12..14] == PREAMBLE[..2]
}

impl Arp {
    fn parse(frame: &[u8]) -> Result<Self, DropReason> {
        DropReason::BadLinkControl.unless(
            frame.len() >= LEN
                && frame[12..OPERATION] == PREAMBLE
                && matches!(frame[OPERATION], REQUEST | REPLY)
                && !is_group_mac(&frame[SENDER_MAC..]),
        )?;
        let address = |at| IpAddr::V4(Ipv4Addr::from(BE::read_u32(&frame[at..]))).into();
        let arp = Self {
            is_request: frame[OPERATION] == REQUEST,
            sender: address(SENDER_IP),
            target: address(TARGET_IP),
        };
        DropReason::BadLinkControl.unless(arp.sender.is_unicast() || arp.is_probe())?;
        Ok(arp)
    }

    /// Whether it asks if the target is free (RFC 5227).
    fn is_probe(&self) -> bool {
        self.is_request && self.sender.is_unspecified()
    }

    /// Whether it wants an answer, rather than announcing its sender.
    fn is_question(&self) -> bool {
        self.is_request && self.sender != self.target
    }
}

impl Matcher {
    pub(crate) fn arp_arrives(&mut self, frame: &[u8]) -> Outcome {
        let arp = Arp::parse(frame)?;
        let plan = Plan::given(LEN, Offload::NONE);
        Ok(match self.addresses.find_unicast(arp.target) {
            Some(site) if site.is_own() && arp.is_question() => {
                self.answer_arp(frame, Origin::Wire)
            }
            // The kernel may have the address before the switch hears of it, or be probing for it.
            None if arp.is_question() => self.outbox.deliver(plan, [StackId::KERNEL]),
            _ => self.outbox.deliver(plan, self.stacks.ids()),
        })
    }

    pub(crate) fn arp_departs(&mut self, from: StackId, frame: &mut [u8]) -> Outcome {
        let arp = Arp::parse(frame)?;
        if from != StackId::KERNEL {
            let sender = (!arp.is_probe()).then_some(arp.sender);
            self.check_speaker(from, sender, arp.target, arp.is_question())?;
        }
        let target = self.addresses.find_unicast(arp.target);
        let is_for_the_switch = target.is_some_and(|site| from != StackId::KERNEL || site.is_own());
        if is_for_the_switch && arp.is_question() && !arp.is_probe() {
            return Ok(self.answer_arp(frame, Origin::Stack(from)));
        }
        frame[SENDER_MAC..SENDER_IP].copy_from_slice(&self.config.mac);
        Ok(self.outbox.transmit(LEN))
    }

    /// A service may ask from any address that it can use, but speak only for those of its own.
    /// Without a `sender` it is probing, and so speaks for the `target`.
    pub(super) fn check_speaker(
        &self,
        from: StackId,
        sender: Option<Address>,
        target: Address,
        asks: bool,
    ) -> Result<(), DropReason> {
        DropReason::ForgedNeighbor.unless(match sender {
            Some(sender) if asks => self.addresses.usable_by(from, sender).is_some(),
            _ => self.addresses.is_own_of(from, sender.unwrap_or(target)),
        })
    }

    fn answer_arp(&mut self, request: &[u8], to: Origin) -> Route {
        let mac = &self.config.mac[..];
        let parts = [
            &request[SENDER_MAC..SENDER_IP],
            mac,
            &PREAMBLE,
            &[REPLY],
            mac,
            &request[TARGET_IP..LEN],
            &request[SENDER_MAC..TARGET_MAC],
        ];
        self.outbox.built.clear();
        self.outbox.built.extend(parts.into_iter().flatten());
        self.outbox.send_built(to, None)
    }
}
