//! ARP for IPv4 over Ethernet (RFC 826).

use std::net::Ipv4Addr;

use crate::ETHERNET_LEN;
use crate::ethernet::{self, Mac};

/// The length of a frame, without padding.
pub const FRAME_LEN: usize = 42;

/// The kinds and lengths of the addresses, and the operation's high byte.
const PREAMBLE: [u8; 7] = [0, 1, 0x08, 0x00, 6, 4, 0];
const REQUEST: u8 = 1;
const REPLY: u8 = 2;

/// A request or a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// Whether it is a request.
    pub is_request: bool,
    /// The sender's MAC address.
    pub sender_mac: Mac,
    /// The sender's address, which is unspecified in a probe.
    pub sender: Ipv4Addr,
    /// The target's MAC address, which means nothing in a request.
    pub target_mac: Mac,
    /// The address that is asked for, or answered.
    pub target: Ipv4Addr,
}

impl Message {
    /// The message in a frame whose EtherType is ARP's, if it is well formed.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let rest = frame.get(ETHERNET_LEN..)?.strip_prefix(&PREAMBLE)?;
        let (&operation, rest) = rest.split_first()?;
        let (&sender_mac, rest) = rest.split_first_chunk()?;
        let (&sender, rest) = rest.split_first_chunk::<4>()?;
        let (&target_mac, rest) = rest.split_first_chunk()?;
        let &target = rest.first_chunk::<4>()?;
        let is_valid = matches!(operation, REQUEST | REPLY) && !ethernet::is_group(sender_mac);
        is_valid.then_some(Self {
            is_request: operation == REQUEST,
            sender_mac,
            sender: sender.into(),
            target_mac,
            target: target.into(),
        })
    }

    /// A request for `target`. If that is the `sender`, it announces the address instead.
    pub fn request(sender_mac: Mac, sender: Ipv4Addr, target: Ipv4Addr) -> Self {
        Self {
            is_request: true,
            sender_mac,
            sender,
            target_mac: [0; 6],
            target,
        }
    }

    /// The reply that says that this request's target is at `mac`.
    pub fn reply(&self, mac: Mac) -> Self {
        Self {
            is_request: false,
            sender_mac: mac,
            sender: self.target,
            target_mac: self.sender_mac,
            target: self.sender,
        }
    }

    /// Whether it asks if the target is free (RFC 5227).
    pub fn is_probe(&self) -> bool {
        self.is_request && self.sender.is_unspecified()
    }

    /// Whether it tells the whole link where its sender is.
    pub fn is_announcement(&self) -> bool {
        self.sender == self.target
    }

    /// The frame that takes it from its sender to `destination`.
    pub fn frame(&self, destination: Mac) -> Vec<u8> {
        let operation = if self.is_request { REQUEST } else { REPLY };
        let mut frame = [
            &[0; ETHERNET_LEN][..],
            &PREAMBLE,
            &[operation],
            &self.sender_mac,
            &self.sender.octets(),
            &self.target_mac,
            &self.target.octets(),
        ]
        .concat();
        let header = ethernet::Header {
            destination,
            source: self.sender_mac,
            ether_type: ethernet::ARP,
        };
        header.write(&mut frame);
        frame
    }
}
