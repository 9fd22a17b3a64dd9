//! What shapes a packet where its route is silent. The kernel announces no change of these.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv6Net};
use usnet_channel::control::routing::Spread;
use usnet_tapdev::Netlink;

#[derive(Default)]
pub(super) struct Defaults {
    /// The files of `/proc/sys/net` that have been read so far.
    settings: HashMap<String, String>,
    /// The IPv6 addresses and labelled prefixes, once they have been read.
    source_hints: Option<Vec<Ipv6Net>>,
}

impl Defaults {
    fn setting<T: FromStr>(&mut self, name: String) -> Option<T> {
        let read = |name: &String| std::fs::read_to_string(format!("/proc/sys/net/{name}"));
        let text = self.settings.entry(name);
        let text = text.or_insert_with_key(|name| read(name).unwrap_or_default());
        text.trim().parse().ok()
    }

    pub(super) fn hop_limit(&mut self, destination: IpAddr, interface: &str) -> Option<u8> {
        self.setting(match destination {
            IpAddr::V4(_) => "ipv4/ip_default_ttl".into(),
            IpAddr::V6(_) => format!("ipv6/conf/{interface}/hop_limit"),
        })
    }

    /// IPv6 has an MTU of its own on each interface, which routers may lower.
    pub(super) fn mtu(&mut self, destination: IpAddr, interface: &str) -> Option<u32> {
        let name = destination
            .is_ipv6()
            .then(|| format!("ipv6/conf/{interface}/mtu"));
        self.setting(name?)
    }

    /// What picks one of several next hops.
    pub(super) fn multipath_spread(&mut self, destination: IpAddr) -> Spread {
        let family = if destination.is_ipv4() {
            "ipv4"
        } else {
            "ipv6"
        };
        match self.setting(format!("{family}/fib_multipath_hash_policy")) {
            Some(0_u8) => Spread::ByAddress,
            _ => Spread::ByFlow,
        }
    }

    /// The destinations for which the kernel chooses the same source as for `destination`, if their
    /// route is the same: those with its label, and as many bits in common with each address.
    pub(super) fn with_same_source(
        &mut self,
        netlink: &mut Netlink,
        destination: Ipv6Addr,
    ) -> IpNet {
        if self.source_hints.is_none() {
            self.source_hints = read_source_hints(netlink).ok();
        }
        let deciding_bits = |hint: &Ipv6Net| {
            let common = (hint.addr().to_bits() ^ destination.to_bits()).leading_zeros();
            hint.prefix_len()
                .min(u8::try_from(common + 1).unwrap_or(u8::MAX))
        };
        let hints = self.source_hints.iter().flatten();
        IpNet::new_assert(
            destination.into(),
            hints.map(deciding_bits).max().unwrap_or(128),
        )
    }
}

fn read_source_hints(netlink: &mut Netlink) -> usnet_tapdev::Result<Vec<Ipv6Net>> {
    let addresses = netlink.addresses()?.into_iter();
    let addresses = addresses.map(|address| IpNet::from(address.net.addr()));
    let hints = addresses.chain(netlink.labelled_prefixes()?);
    let ipv6 = hints.filter_map(|hint| match hint {
        IpNet::V4(_) => None,
        IpNet::V6(hint) => Some(hint),
    });
    Ok(ipv6.collect())
}
