//! What a bond or a VLAN is made from, and what else is attached to an interface.

use std::io;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use netlink_sys::protocols::NETLINK_NETFILTER;
use serde::{Deserialize, Serialize};

use super::raw::{Attributes, Raw, number_at};
use super::{Netlink, exchange, open_socket};
use crate::error::Context;
use crate::{Link, Mac, Result};

const NEW_LINK: u16 = 16;
const GET_LINK: u16 = 18;
const GET_QDISC: u16 = 38;
/// nftables' requests for its chains and for its rules.
const GET_FIREWALL: [u16; 2] = [0x0a04, 0x0a07];
const LINK_HEADER_LEN: usize = 16;
const QDISC_HEADER_LEN: usize = 20;
/// The places of fields in those headers.
const INDEX: usize = 4;
const QDISC_HANDLE: usize = 8;

// The attributes of a link.
const NAME: u16 = 3;
const LOWER: u16 = 5;
const MASTER: u16 = 10;
const INFO: u16 = 18;
const LOWER_NAMESPACE: u16 = 37;
const XDP: u16 = 43;
const PERMANENT_MAC: u16 = 54;
// Within `INFO`, and within `XDP`.
const KIND: u16 = 1;
const OPTIONS: u16 = 2;
const XDP_ATTACHED: u16 = 2;
// The options of each kind.
const BOND_MODE: u16 = 1;
const BOND_ARP_INTERVAL: u16 = 7;
const BOND_PRIMARY: u16 = 11;
/// The active port, and the state of the aggregator.
const BOND_REPORTS: [u16; 2] = [2, 23];
const VLAN_ID: u16 = 1;
const VLAN_FLAGS: u16 = 2;
/// The flags that Linux knows. It lists them with a mask of all ones, and refuses that.
const VLAN_FLAG_MASK: u32 = 0x1f;
const VLAN_PROTOCOL: u16 = 5;
const VXLAN_LOWER: u16 = 3;

/// The kind of an interface with all its options, from which it can be made again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    kind: String,
    options: Attributes,
}

impl Definition {
    /// Its number, if it is a VLAN with the usual tag of IEEE 802.1Q.
    pub fn vlan(&self) -> Option<u16> {
        let id = *self.option("vlan", VLAN_ID)?.first_chunk()?;
        (self.option("vlan", VLAN_PROTOCOL)? == [0x81, 0]).then(|| u16::from_ne_bytes(id))
    }

    /// Linux's number for its mode, if it is a bond.
    pub fn bond_mode(&self) -> Option<u8> {
        self.option("bond", BOND_MODE)?.first().copied()
    }

    /// The index of the port that a bond prefers.
    pub fn primary(&self) -> Option<u32> {
        number_at(self.option("bond", BOND_PRIMARY)?, 0)
    }

    /// Whether it is a bond that tests its ports by ARP.
    pub fn monitors_by_arp(&self) -> bool {
        (self.option("bond", BOND_ARP_INTERVAL)).is_some_and(|interval| interval != [0; 4])
    }

    fn option(&self, kind: &str, option: u16) -> Option<&[u8]> {
        self.options.get(option).filter(|_| self.kind == kind)
    }

    fn message(&self, index: u32, mut attributes: Attributes, options: &Attributes) -> Raw {
        let mut info = Attributes::default();
        info.set_text(KIND, &self.kind);
        info.set_nested(OPTIONS, options);
        attributes.set_nested(INFO, &info);
        Raw::new(NEW_LINK, &header(index), &attributes)
    }
}

/// What [`Link`] does not tell of an interface.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LinkDetails {
    /// What it is made from.
    pub definition: Definition,
    /// The interface that it rests on, as a VLAN does.
    pub lower: Option<u32>,
    /// The address that its card was made with.
    pub permanent_mac: Option<Mac>,
    /// Whether an XDP program is attached.
    pub has_xdp: bool,
}

impl LinkDetails {
    fn of(attributes: &Attributes) -> Self {
        let info = attributes.nested(INFO);
        let kind = info.text(KIND).unwrap_or_default().to_owned();
        let options = info.nested(OPTIONS);
        let lower = match &*kind {
            _ if attributes.get(LOWER_NAMESPACE).is_some() => None,
            // Its "lower" interface is its peer.
            "veth" => None,
            "vxlan" => options.number(VXLAN_LOWER),
            _ => attributes.number(LOWER),
        };
        let xdp = attributes.nested(XDP);
        Self {
            definition: Definition { kind, options },
            lower,
            permanent_mac: (attributes.get(PERMANENT_MAC)).and_then(|mac| mac.try_into().ok()),
            has_xdp: xdp.get(XDP_ATTACHED).is_some_and(|mode| mode != [0]),
        }
    }
}

fn header(index: u32) -> [u8; LINK_HEADER_LEN] {
    let mut header = [0; LINK_HEADER_LEN];
    header[INDEX..INDEX + 4].copy_from_slice(&index.to_ne_bytes());
    header
}

impl Netlink {
    /// More about the interface with this index.
    pub fn link_details(&mut self, index: u32) -> Result<LinkDetails> {
        let replies = self.request(Raw::bare(GET_LINK, &header(index)), 0);
        let replies = replies.doing(format_args!("look up interface {index}"))?;
        let attributes = replies
            .first()
            .and_then(|it| it.payload.get(LINK_HEADER_LEN..));
        Ok(LinkDetails::of(&Attributes::parse(
            attributes.unwrap_or_default(),
        )))
    }

    /// Makes a VLAN on the interface `lower`.
    pub fn add_vlan(&mut self, name: &str, lower: u32, definition: &Definition) -> Result<Link> {
        let mut attributes = Attributes::default();
        attributes.set(LOWER, lower.to_ne_bytes());
        let mut options = definition.options.clone();
        if let Some(flags) = options.number(VLAN_FLAGS) {
            let masked = [flags, VLAN_FLAG_MASK].map(u32::to_ne_bytes);
            options.set(VLAN_FLAGS, masked.concat());
        }
        self.create(name, definition, attributes, &options)
    }

    /// Makes a bond without ports. `primary` stands in for the definition's own.
    pub fn add_bond(
        &mut self,
        name: &str,
        definition: &Definition,
        primary: Option<u32>,
    ) -> Result<Link> {
        let mut wanted = definition.options.clone();
        wanted.remove(&BOND_REPORTS);
        wanted.remove(&[BOND_PRIMARY]);
        if let Some(index) = primary {
            wanted.set(BOND_PRIMARY, index.to_ne_bytes());
        }
        let mut mode = wanted.clone();
        mode.0.retain(|&(kind, _)| kind == BOND_MODE);
        let link = self.create(name, definition, Attributes::default(), &mode)?;
        // Linux lists the options of every mode, and refuses to be given those of another.
        for option in wanted.0 {
            let present = self.link_details(link.index)?.definition.options;
            if !present.0.contains(&option) {
                let action = format!("set option {} of the bond {name}", option.0);
                let options = Attributes(vec![option]);
                let message = definition.message(link.index, Attributes::default(), &options);
                self.request(message, 0).doing(action)?;
            }
        }
        Ok(link)
    }

    fn create(
        &mut self,
        name: &str,
        definition: &Definition,
        mut attributes: Attributes,
        options: &Attributes,
    ) -> Result<Link> {
        attributes.set_text(NAME, name);
        let message = definition.message(0, attributes, options);
        self.request(message, NLM_F_CREATE | NLM_F_EXCL)
            .doing(format_args!("create {} interface {name}", definition.kind))?;
        self.link(name)
    }

    /// Makes an interface a port of a bridge or a bond. For a bond it must be down.
    pub fn set_master(&mut self, index: u32, master: &Link) -> Result<()> {
        let attributes = Attributes(vec![(MASTER, master.index.to_ne_bytes().into())]);
        let result = self.request(Raw::new(NEW_LINK, &header(index), &attributes), 0);
        (result.map(drop)).doing(format_args!("add interface {index} to {}", master.name))
    }

    /// Whether somebody has given an interface a queueing discipline, as `tc` does.
    pub fn has_traffic_control(&mut self, index: u32) -> Result<bool> {
        let listed = self.list_raw(GET_QDISC, &[0; QDISC_HEADER_LEN]);
        let listed = listed.doing("list queueing disciplines")?;
        // Those that the kernel attaches by itself have no handle.
        Ok(listed.iter().any(|(header, _)| {
            number_at(header, INDEX) == Some(index) && number_at(header, QDISC_HANDLE) != Some(0)
        }))
    }
}

/// Whether a chain or a rule of nftables, or of iptables on top of it, has an interface's name.
pub fn firewall_names(interface: &str) -> Result<bool> {
    let (socket, name) = (open_socket(NETLINK_NETFILTER)?, [interface, "\0"].concat());
    let mut is_named = false;
    for (sequence, request) in (1..).zip(GET_FIREWALL) {
        let request = Raw::bare(request, &[0; 4]);
        let listed = exchange(&socket, sequence, request, NLM_F_DUMP, |reply: Raw| {
            // A name starts an attribute's value, and so follows a byte that no name has.
            let is_it = |at: &[u8]| !at[0].is_ascii_graphic() && at[1..] == *name.as_bytes();
            is_named |= reply.payload.windows(1 + name.len()).any(is_it);
        });
        match listed {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            listed => listed.doing("list the firewall's rules")?,
        }
    }
    Ok(is_named)
}
