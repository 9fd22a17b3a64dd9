//! Links whose keys are each valid, and do not go together or with another link's.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;
use usnet_channel::MAX_LINKS;

use super::link::DEFAULT_MTU;
use super::values::suggest;
use super::{Link, LinkKind, Nic, is_link_local};

/// The most cards in one bond.
const MAX_MEMBERS: usize = 8;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkConflict {
    #[error("a link needs either `nic`, or `on` and `vlan`")]
    NoCard,
    #[error(
        "several cards make a bond: set `bond` to \"lacp\" or \"active-backup\", or give each a [[link]] of its own"
    )]
    NoBondMode,
    #[error(
        "a VLAN has no `nic` or `bond`: give those to another link, and name its interface with `on`"
    )]
    VlanWithCards,
    #[error("`on` makes this link a VLAN; give its number with `vlan`")]
    NoVlanId,
    #[error("a VLAN needs `on`, the interface of the link that carries it")]
    NoParent,
    #[error("no link has the interface {on}; {hint}")]
    UnknownParent { on: String, hint: String },
    #[error("{0} is a VLAN, and cannot carry one; name the interface of a card or a bond")]
    NestedVlan(String),
    #[error(
        "a VLAN's MTU of {mtu} is above the {limit} of {on}; lower it, or give {on} `mtu = {mtu}`"
    )]
    MtuAboveParent { mtu: u32, on: String, limit: u32 },
    #[error("{0} cannot be in a bond; let the kernel bond its interfaces, and give macvtap:BOND")]
    BondedMacvtap(Nic),
    #[error("a bond has at most {MAX_MEMBERS} cards")]
    TooManyMembers,
    #[error("there can be at most {MAX_LINKS} links")]
    TooManyLinks,
    #[error("{what} is given twice; each needs its own")]
    Duplicate { key: &'static str, what: String },
    #[error("gateway {0} is in none of the addresses' networks; check it and their prefix lengths")]
    GatewayOffLink(IpAddr),
    #[error("gateway {0} is one of this host's addresses; give the router's")]
    GatewayIsOurs(IpAddr),
    #[error("gateways {0} and {1} are of one family; give one for IPv4 and one for IPv6")]
    TwoGateways(IpAddr, IpAddr),
    #[error("IPv6 needs an MTU of at least 1280, not {0}")]
    MtuTooSmallForIpv6(u32),
}

impl LinkConflict {
    /// The key to look at first.
    pub(super) fn key(&self) -> &'static str {
        match self {
            Self::NoCard
            | Self::NoBondMode
            | Self::VlanWithCards
            | Self::BondedMacvtap(_)
            | Self::TooManyMembers
            | Self::TooManyLinks => "nic",
            Self::NoVlanId | Self::UnknownParent { .. } | Self::NestedVlan(_) => "on",
            Self::NoParent => "vlan",
            Self::GatewayOffLink(_) | Self::GatewayIsOurs(_) | Self::TwoGateways(..) => "gateway",
            Self::MtuAboveParent { .. } | Self::MtuTooSmallForIpv6(_) => "mtu",
            Self::Duplicate { key, .. } => key,
        }
    }
}

/// Finds the first conflict, and the position of the link that has it.
pub(super) fn check(links: &[Link]) -> Result<(), (usize, LinkConflict)> {
    if links.len() > MAX_LINKS {
        return Err((MAX_LINKS, LinkConflict::TooManyLinks));
    }
    let mut taken = HashSet::new();
    for (position, link) in links.iter().enumerate() {
        check_kind(link, links)
            .and_then(|()| check_unique(link, &mut taken))
            .and_then(|()| check_mtu(link, links))
            .and_then(|()| check_gateways(link))
            .map_err(|conflict| (position, conflict))?;
    }
    Ok(())
}

fn check_kind(link: &Link, links: &[Link]) -> Result<(), LinkConflict> {
    match (&link.kind, link.parent(links)) {
        (LinkKind::Bond { members, .. }, _) if members.len() > MAX_MEMBERS => {
            Err(LinkConflict::TooManyMembers)
        }
        (LinkKind::Bond { members, .. }, _) => {
            let macvtap = members.iter().find(|nic| matches!(nic, Nic::Macvtap(_)));
            macvtap.map_or(Ok(()), |nic| Err(LinkConflict::BondedMacvtap(nic.clone())))
        }
        (LinkKind::Vlan { on, .. }, Some(parent)) if links[parent].nics().is_empty() => {
            Err(LinkConflict::NestedVlan(on.clone()))
        }
        (LinkKind::Vlan { on, .. }, None) => {
            let carriers = links.iter().filter(|link| !link.nics().is_empty());
            let names: Vec<&str> = carriers.map(|link| &*link.interface).collect();
            let hint = match names.is_empty() {
                true => "add one with `nic`".into(),
                false => suggest(on, &names),
            };
            let on = on.clone();
            Err(LinkConflict::UnknownParent { on, hint })
        }
        _ => Ok(()),
    }
}

/// Adds to `taken` the descriptions of what no two links can have.
fn check_unique(link: &Link, taken: &mut HashSet<String>) -> Result<(), LinkConflict> {
    let mut wanted = Vec::new();
    for nic in link.nics() {
        wanted.push(("nic", format!("card {nic}")));
        wanted.extend((nic.interface()).map(|name| ("nic", format!("interface name {name}"))));
    }
    wanted.push(("interface", format!("interface name {}", link.interface)));
    if let LinkKind::Vlan { .. } = link.kind {
        wanted.push(("vlan", link.kind.to_string()));
    }
    wanted.extend(link.addresses.iter().map(|net| match net.addr() {
        ip if is_link_local(ip) => ("address", format!("address {ip}%{}", link.interface)),
        ip => ("address", format!("address {ip}")),
    }));
    let mut wanted = wanted.into_iter();
    match wanted.find(|(_, what)| !taken.insert(what.clone())) {
        Some((key, what)) => Err(LinkConflict::Duplicate { key, what }),
        None => Ok(()),
    }
}

fn check_mtu(link: &Link, links: &[Link]) -> Result<(), LinkConflict> {
    let parent = link.parent(links).map(|position| &links[position]);
    if let (Some(mtu), Some(parent)) = (link.mtu, parent) {
        let limit = parent.mtu.unwrap_or(DEFAULT_MTU);
        if mtu > limit {
            let on = parent.interface.clone();
            return Err(LinkConflict::MtuAboveParent { mtu, on, limit });
        }
    }
    match link.mtu.or(parent.and_then(|parent| parent.mtu)) {
        Some(mtu @ ..1280) if link.addresses.iter().any(|net| net.addr().is_ipv6()) => {
            Err(LinkConflict::MtuTooSmallForIpv6(mtu))
        }
        _ => Ok(()),
    }
}

fn check_gateways(link: &Link) -> Result<(), LinkConflict> {
    for (at, &gateway) in link.gateways.iter().enumerate() {
        let same_family = |ip: &IpAddr| ip.is_ipv4() == gateway.is_ipv4();
        if let Some(other) = link.gateways[..at].iter().copied().find(same_family) {
            return Err(LinkConflict::TwoGateways(other, gateway));
        }
        let mut nets = link.addresses.clone();
        nets.retain(|net| same_family(&net.addr()));
        if nets.iter().any(|net| net.addr() == gateway) {
            return Err(LinkConflict::GatewayIsOurs(gateway));
        }
        // A host with a lone /32 or /128 has its router outside its network.
        let reaches =
            |net: &IpNet| net.contains(&gateway) || net.prefix_len() == net.max_prefix_len();
        if !nets.is_empty() && !is_link_local(gateway) && !nets.iter().any(reaches) {
            return Err(LinkConflict::GatewayOffLink(gateway));
        }
    }
    Ok(())
}
