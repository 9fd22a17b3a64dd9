//! The links: what each is made of, and what its interface is given.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::Deserialize;

use super::Nic;
use super::file::{deserialize_from_str, one_or_many};
use super::link_conflicts::LinkConflict;
use super::values::{BadValue, Cidr, Interface, Mtu, Unicast, choose, number};

/// The MTU of a link that is given none, and had none before.
pub(crate) const DEFAULT_MTU: u32 = 1500;

/// A way to one wire, with an interface of the kernel's on it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Link {
    /// The name of the kernel's interface.
    pub(crate) interface: String,
    pub(crate) kind: LinkKind,
    pub(crate) addresses: Vec<IpNet>,
    pub(crate) gateways: Vec<IpAddr>,
    pub(crate) mtu: Option<u32>,
}

/// What a link is made of.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LinkKind {
    Card(Nic),
    /// At least one card. All take the MAC address of the first.
    Bond {
        mode: BondMode,
        members: Vec<Nic>,
    },
    /// `on` is the interface of a card's or a bond's link.
    Vlan {
        on: String,
        id: u16,
    },
}

impl Link {
    /// The cards that it drives itself. A VLAN has none.
    pub(crate) fn nics(&self) -> &[Nic] {
        match &self.kind {
            LinkKind::Card(nic) => std::slice::from_ref(nic),
            LinkKind::Bond { members, .. } => members,
            LinkKind::Vlan { .. } => &[],
        }
    }

    /// The position among `links` of the one that carries this VLAN.
    pub(crate) fn parent(&self, links: &[Self]) -> Option<usize> {
        let LinkKind::Vlan { on, .. } = &self.kind else {
            return None;
        };
        links.iter().position(|link| link.interface == *on)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} as {}", self.kind, self.interface)?;
        for net in &self.addresses {
            write!(f, ", address {net}")?;
        }
        for ip in &self.gateways {
            write!(f, ", gateway {ip}")?;
        }
        Ok(())
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Card(nic) => nic.fmt(f),
            Self::Bond { mode, members } => {
                let members: Vec<_> = members.iter().map(Nic::to_string).collect();
                write!(f, "{mode} bond of {}", members.join(" and "))
            }
            Self::Vlan { on, id } => write!(f, "VLAN {id} on {on}"),
        }
    }
}

/// How a bond uses its cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BondMode {
    /// One at a time, and the next when it loses its link.
    ActiveBackup,
    /// All that the switch at the other end agrees to (IEEE 802.1AX).
    Lacp,
}

impl FromStr for BondMode {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let modes = [
            ("lacp", Self::Lacp),
            ("active-backup", Self::ActiveBackup),
            // Linux's name for LACP.
            ("802.3ad", Self::Lacp),
        ];
        choose("kind of bond", text, &modes)
    }
}

impl fmt::Display for BondMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ActiveBackup => "active-backup",
            Self::Lacp => "lacp",
        })
    }
}

/// IEEE 802.1Q reserves 0, for a tag that only gives a priority, and 4095.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct VlanId(u16);

impl FromStr for VlanId {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        number("a VLAN", text, 1..=4094).map(Self)
    }
}

deserialize_from_str!(BondMode, VlanId);

/// A link as it was given: in a `[[link]]` table, or by the top-level keys and the flags.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LinkEntry {
    pub(super) interface: Option<Interface>,
    #[serde(deserialize_with = "one_or_many")]
    pub(super) nic: Vec<Nic>,
    pub(super) bond: Option<BondMode>,
    pub(super) on: Option<Interface>,
    pub(super) vlan: Option<VlanId>,
    #[serde(deserialize_with = "one_or_many")]
    pub(super) address: Vec<Cidr>,
    #[serde(deserialize_with = "one_or_many")]
    pub(super) gateway: Vec<Unicast>,
    pub(super) mtu: Option<Mtu>,
}

impl LinkEntry {
    /// The link that this describes, which is to have this `number`.
    pub(super) fn into_link(self, number: usize) -> Result<Link, LinkConflict> {
        let kind = match (self.on, self.vlan, self.bond, &self.nic[..]) {
            (Some(Interface(on)), Some(VlanId(id)), None, []) => LinkKind::Vlan { on, id },
            (Some(_), Some(_), ..) | (None, Some(_), _, [_, ..]) => {
                return Err(LinkConflict::VlanWithCards);
            }
            (Some(_), None, ..) => return Err(LinkConflict::NoVlanId),
            (None, Some(_), ..) => return Err(LinkConflict::NoParent),
            (None, None, _, []) => return Err(LinkConflict::NoCard),
            (None, None, None, [nic]) => LinkKind::Card(nic.clone()),
            (None, None, None, _) => return Err(LinkConflict::NoBondMode),
            (None, None, Some(mode), _) => LinkKind::Bond {
                mode,
                members: self.nic,
            },
        };
        Ok(Link {
            interface: (self.interface).map_or_else(|| format!("usnet{number}"), |name| name.0),
            kind,
            addresses: self.address.iter().map(|address| address.0).collect(),
            gateways: self.gateway.iter().map(|gateway| gateway.0).collect(),
            mtu: self.mtu.map(|mtu| mtu.0),
        })
    }
}
