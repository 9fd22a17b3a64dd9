//! IP addresses of interfaces.

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage::{self, DelAddress, GetAddress, NewAddress};
use netlink_packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage, CacheInfo,
};

use super::{Netlink, family};
use crate::Result;
use crate::error::Context;

const FOREVER: u32 = u32::MAX;

/// An IP address on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Address {
    /// The index of the interface.
    pub link: u32,
    /// The address, and the length of its network's prefix.
    pub net: IpNet,
    /// False while duplicate address detection runs, and after it has failed.
    pub usable: bool,
    /// Whether that detection has found the address to be another host's.
    pub duplicate: bool,
    /// Whether new connections should prefer another address.
    pub deprecated: bool,
    /// The seconds until it expires, if it does.
    pub lifetime: Option<u32>,
    /// A mark of who added it, or 0. Kept since Linux 5.18.
    pub protocol: u8,
}

impl Address {
    /// A permanent address.
    pub fn new(link: u32, net: IpNet) -> Self {
        Self {
            link,
            net,
            usable: true,
            duplicate: false,
            deprecated: false,
            lifetime: None,
            protocol: 0,
        }
    }

    fn parse(message: RouteNetlinkMessage) -> Option<Self> {
        let NewAddress(AddressMessage {
            header, attributes, ..
        }) = message
        else {
            return None;
        };
        let (mut ip, mut lifetime, mut protocol) = (None, None, 0);
        for attribute in attributes {
            match attribute {
                // Where both are present, `Address` is the peer of a point-to-point link.
                AddressAttribute::Local(local) => ip = Some(local),
                AddressAttribute::Address(address) => ip = ip.or(Some(address)),
                AddressAttribute::CacheInfo(times) if times.ifa_valid != FOREVER => {
                    lifetime = Some(times.ifa_valid);
                }
                AddressAttribute::Protocol(mark) => protocol = mark.into(),
                _ => {}
            }
        }
        let unusable = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
        Some(Self {
            link: header.index,
            net: IpNet::new(ip?, header.prefix_len).ok()?,
            usable: !header.flags.intersects(unusable),
            duplicate: header.flags.contains(AddressHeaderFlags::Dadfailed),
            deprecated: header.flags.contains(AddressHeaderFlags::Deprecated),
            lifetime,
            protocol,
        })
    }

    pub(super) fn message(&self) -> AddressMessage {
        let mut message = self.key();
        let attributes = &mut message.attributes;
        attributes.push(AddressAttribute::Protocol(self.protocol.into()));
        match self.net {
            IpNet::V4(net) if net.prefix_len() < 31 => {
                attributes.push(AddressAttribute::Broadcast(net.broadcast()));
            }
            IpNet::V4(_) => {}
            IpNet::V6(_) => attributes.push(AddressAttribute::Flags(AddressFlags::Nodad)),
        }
        if let Some(seconds) = self.lifetime {
            let mut times = CacheInfo::default();
            (times.ifa_valid, times.ifa_preferred) = (seconds.max(1), seconds);
            attributes.push(AddressAttribute::CacheInfo(times));
        }
        message
    }

    fn key(&self) -> AddressMessage {
        let ip = self.net.addr();
        let mut message = AddressMessage::default();
        message.header.family = family(ip);
        message.header.prefix_len = self.net.prefix_len();
        message.header.index = self.link;
        message.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
        message
    }
}

impl Netlink {
    /// The addresses of all interfaces.
    pub fn addresses(&mut self) -> Result<Vec<Address>> {
        let request = GetAddress(AddressMessage::default());
        let messages = self.dump(&request).doing("list addresses")?;
        Ok(messages.into_iter().filter_map(Address::parse).collect())
    }

    /// Adds or renews an address. It skips duplicate address detection, and so is usable at once.
    pub fn add_address(&mut self, address: &Address) -> Result<()> {
        let result = self.request(NewAddress(address.message()), NLM_F_CREATE | NLM_F_REPLACE);
        result
            .map(drop)
            .doing(format_args!("add address {}", address.net))
    }

    /// Deletes an address, unless it is gone already.
    pub fn delete_address(&mut self, address: &Address) -> Result<()> {
        self.ensure(DelAddress(address.key()), 0, libc::EADDRNOTAVAIL)
            .doing(format_args!("delete address {}", address.net))
    }
}
