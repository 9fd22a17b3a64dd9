//! The host's network, as the switch describes it to its clients.

use std::borrow::Cow;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// The most routes that a [`Network`] lists, so that it fits in one message.
pub const MAX_ROUTES: usize = 512;

/// The state of the kernel's interface on the switch, which every stack shares.
///
/// With several [`links`](Self::links), the other fields describe the first.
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
    /// Every link, in the order of their numbers. An older switch lists none: see
    /// [`all_links`](Self::all_links).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<Link>,
    /// The shared addresses that are on no link: those of other interfaces, and of `local` routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub local: Vec<IpNet>,
}

impl Network {
    /// The [`links`](Self::links), or the one link of a switch that lists none.
    pub fn all_links(&self) -> Cow<'_, [Link]> {
        if !self.links.is_empty() {
            return Cow::Borrowed(&self.links);
        }
        Cow::Owned(vec![Link {
            number: 0,
            interface: self.interface.clone(),
            index: self.index,
            mac: self.mac,
            mtu: self.mtu,
            link_up: self.link_up,
            addresses: self.addresses.clone(),
        }])
    }
}

/// A way to one wire: a card, a bond of cards, or a VLAN on either.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// What stands for it in frames' descriptors: its position in the switch's configuration.
    pub number: u8,
    /// The name of the kernel's interface on it.
    pub interface: String,
    /// That interface's index, which is also the scope of its link-local addresses.
    pub index: u32,
    /// The MAC address that every stack has on it.
    pub mac: [u8; 6],
    /// The longest IP packet on it.
    pub mtu: u16,
    /// Whether it has carrier.
    pub link_up: bool,
    /// The interface's addresses that are ready for use.
    pub addresses: Vec<IpNet>,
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
