//! What is particular to each protocol.

pub(crate) mod arp;
pub(crate) mod closed;
pub(crate) mod dhcp;
mod emit;
mod group;
pub(crate) mod icmp;
mod neighbor;
pub(crate) mod tcp;
