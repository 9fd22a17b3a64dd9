//! The host's network, as the switch describes it to its clients.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// The most routes that a [`Network`] lists, so that it fits in one message.
pub const MAX_ROUTES: usize = 512;

/// The state of the kernel's interface on the switch, which every stack shares.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Network {
    /// The interface's name, usually `usnet0`.
    pub interface: String,
    /// The interface's index, which is also the scope of its link-local addresses.
    pub index: u32,
    /// The card's MAC address.
    pub mac: [u8; 6],
    /// The longest IP packet on the wire.
    pub mtu: u16,
    /// Whether the card has link.
    pub link_up: bool,
    /// The shared addresses that are ready for use.
    pub addresses: Vec<IpNet>,
    /// The kernel's routes, through this interface and through others.
    pub routes: Vec<Route>,
    /// Whether closed ports give no answer. A client should then send no ICMP error either.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drops_closed: bool,
}

/// One of the kernel's routes. The longest prefix wins, and then the lowest metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Route {
    /// The addresses that it leads to.
    pub destination: IpNet,
    /// The next hop, unless the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// Its cost.
    pub metric: u32,
    /// Whether it goes through the switch. If not, only the kernel can use it.
    pub shared: bool,
}

impl Route {
    /// A route with these fields.
    pub fn new(destination: IpNet, gateway: Option<IpAddr>, metric: u32, shared: bool) -> Self {
        Self {
            destination,
            gateway,
            metric,
            shared,
        }
    }
}
