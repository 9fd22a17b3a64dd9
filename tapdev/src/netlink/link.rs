//! Interfaces.

use std::fmt::Arguments;
use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, Nla};
use netlink_packet_route::RouteNetlinkMessage::{self, DelLink, GetLink, NewLink, SetLink};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoMacVtap, InfoTun, InfoVeth, LinkAttribute, LinkFlags, LinkInfo,
    LinkMessage, MacVtapMode,
};

use super::Netlink;
use crate::error::Context;
use crate::{Error, Mac, Result, check_name};

/// A network interface, as it was when asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// The number by which addresses, routes and requests name it.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// A free-form description.
    pub alias: Option<String>,
    /// Its Ethernet address, if it has one.
    pub mac: Option<Mac>,
    /// The longest IP packet that it carries.
    pub mtu: u32,
    /// Whether it is switched on.
    pub up: bool,
    /// Whether it is switched on and its cable is plugged in.
    pub carrier: bool,
    /// The kind of a virtual interface, such as `tun`, `veth` or `macvtap`.
    pub kind: Option<String>,
    /// The bridge or bond that it is a port of.
    pub master: Option<u32>,
    /// Frames that the kernel received on it.
    pub rx_packets: u64,
    /// Frames that the kernel sent on it.
    pub tx_packets: u64,
    /// Bytes that the kernel received on it.
    pub rx_bytes: u64,
    /// Bytes that the kernel sent on it.
    pub tx_bytes: u64,
    /// For a TAP interface with several queues, how many are open.
    pub open_queues: usize,
}

impl Link {
    fn parse(message: RouteNetlinkMessage) -> Option<Self> {
        let NewLink(message) = message else {
            return None;
        };
        let mut link = Self {
            index: message.header.index,
            up: message.header.flags.contains(LinkFlags::Up),
            carrier: message.header.flags.contains(LinkFlags::LowerUp),
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Address(bytes) => link.mac = bytes.try_into().ok(),
                LinkAttribute::IfAlias(alias) => link.alias = Some(alias),
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Controller(index) => link.master = Some(index),
                LinkAttribute::Stats64(stats) => {
                    (link.rx_packets, link.rx_bytes) = (stats.rx_packets, stats.rx_bytes);
                    (link.tx_packets, link.tx_bytes) = (stats.tx_packets, stats.tx_bytes);
                }
                LinkAttribute::LinkInfo(infos) => {
                    for info in infos {
                        match info {
                            LinkInfo::Kind(kind) => link.kind = Some(kind.to_string()),
                            LinkInfo::Data(InfoData::Tun(tun)) => {
                                link.open_queues = tun.iter().filter_map(queue_count).sum();
                            }
                            _ => {}
                        }
                    }
                }
                _ => {}
            }
        }
        Some(link)
    }
}

/// The number in an attribute that counts a TAP's queues, whether in use or set aside.
fn queue_count(attribute: &InfoTun) -> Option<usize> {
    const IFLA_TUN_NUM_QUEUES: u16 = 8;
    const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;
    let mut count = [0; size_of::<u32>()];
    let is_count = matches!(
        attribute.kind(),
        IFLA_TUN_NUM_QUEUES | IFLA_TUN_NUM_DISABLED_QUEUES
    );
    (is_count && attribute.value_len() == count.len()).then(|| {
        attribute.emit_value(&mut count);
        u32::from_ne_bytes(count) as usize
    })
}

fn by_index(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}

fn by_name(name: &str) -> Result<LinkMessage> {
    check_name(name)?;
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.into()));
    Ok(message)
}

impl Netlink {
    /// All interfaces.
    pub fn links(&mut self) -> Result<Vec<Link>> {
        let messages = self.dump(&GetLink(by_index(0))).doing("list interfaces")?;
        Ok(messages.into_iter().filter_map(Link::parse).collect())
    }

    /// The interface `name`, if there is one.
    pub fn find_link(&mut self, name: &str) -> Result<Option<Link>> {
        match self.request(GetLink(by_name(name)?), 0) {
            Ok(messages) => Ok(messages.into_iter().find_map(Link::parse)),
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            Err(error) => Err(error).doing(format_args!("look up interface {name}")),
        }
    }

    /// The interface `name`, which must exist.
    pub fn link(&mut self, name: &str) -> Result<Link> {
        self.find_link(name)?
            .ok_or_else(|| Error::NoSuchLink(name.to_owned()))
    }

    /// Switches an interface on or off.
    pub fn set_up(&mut self, index: u32, up: bool) -> Result<()> {
        self.set_flag(index, LinkFlags::Up, up)
    }

    /// Makes an interface accept every multicast frame, or only those of groups that it joined.
    pub fn set_all_multicast(&mut self, index: u32, on: bool) -> Result<()> {
        self.set_flag(index, LinkFlags::Allmulti, on)
    }

    fn set_flag(&mut self, index: u32, flag: LinkFlags, on: bool) -> Result<()> {
        let mut message = by_index(index);
        message.header.change_mask = flag;
        message.header.flags.set(flag, on);
        let verb = if on { "set" } else { "clear" };
        let result = self.request(SetLink(message), 0).map(drop);
        result.doing(format_args!("{verb} the flag {flag} on interface {index}"))
    }

    /// Renames an interface. Before Linux 6.2 it must be down.
    pub fn set_name(&mut self, index: u32, name: &str) -> Result<()> {
        let attribute = LinkAttribute::IfName(name.into());
        self.set(index, attribute, format_args!("the name {name}"))
    }

    /// Sets the description that `ip link` shows.
    pub fn set_alias(&mut self, index: u32, alias: &str) -> Result<()> {
        let attribute = LinkAttribute::IfAlias(alias.into());
        self.set(index, attribute, format_args!("the description"))
    }

    /// Sets an interface's MTU.
    pub fn set_mtu(&mut self, index: u32, mtu: u32) -> Result<()> {
        self.set(index, LinkAttribute::Mtu(mtu), format_args!("MTU {mtu}"))
    }

    /// Sets an interface's Ethernet address.
    pub fn set_mac(&mut self, index: u32, mac: Mac) -> Result<()> {
        let attribute = LinkAttribute::Address(mac.to_vec());
        self.set(index, attribute, format_args!("the MAC address"))
    }

    /// Sets how many frames may wait to leave an interface: for a TAP, to be received from it.
    pub fn set_queue_len(&mut self, index: u32, frames: u32) -> Result<()> {
        let attribute = LinkAttribute::TxQueueLen(frames);
        self.set(index, attribute, format_args!("the queue length"))
    }

    /// Moves an interface to another network namespace, where it arrives down and unconfigured.
    pub fn move_to_namespace(&mut self, index: u32, namespace: BorrowedFd<'_>) -> Result<()> {
        let attribute = LinkAttribute::NetNsFd(namespace.as_raw_fd());
        self.set(index, attribute, format_args!("the namespace"))
    }

    fn set(&mut self, index: u32, attribute: LinkAttribute, what: Arguments<'_>) -> Result<()> {
        let mut message = by_index(index);
        message.attributes.push(attribute);
        let result = self.request(SetLink(message), 0).map(drop);
        result.doing(format_args!("set {what} on interface {index}"))
    }

    /// Deletes a virtual interface, with its addresses and routes, unless it is gone already.
    pub fn delete_link(&mut self, index: u32) -> Result<()> {
        self.ensure(DelLink(by_index(index)), 0, libc::ENODEV)
            .doing(format_args!("delete interface {index}"))
    }

    /// Creates two interfaces joined by a cable.
    pub fn add_veth(&mut self, name: &str, peer: &str) -> Result<(Link, Link)> {
        let data = InfoData::Veth(InfoVeth::Peer(by_name(peer)?));
        let link = self.add(name, InfoKind::Veth, Some(data), None)?;
        Ok((link, self.link(peer)?))
    }

    /// Creates a macvtap in passthru mode, which gets every frame that arrives on `lower`.
    pub fn add_macvtap(&mut self, name: &str, lower: u32) -> Result<Link> {
        let data = InfoData::MacVtap(vec![InfoMacVtap::Mode(MacVtapMode::Passthrough)]);
        self.add(name, InfoKind::MacVtap, Some(data), Some(lower))
    }

    fn add(
        &mut self,
        name: &str,
        kind: InfoKind,
        data: Option<InfoData>,
        lower: Option<u32>,
    ) -> Result<Link> {
        let action = format!("create {kind} interface {name}");
        let mut info = vec![LinkInfo::Kind(kind)];
        info.extend(data.map(LinkInfo::Data));
        let mut message = by_name(name)?;
        message.attributes.push(LinkAttribute::LinkInfo(info));
        message.attributes.extend(lower.map(LinkAttribute::Link));
        self.request(NewLink(message), NLM_F_CREATE | NLM_F_EXCL)
            .doing(action)?;
        self.link(name)
    }
}
