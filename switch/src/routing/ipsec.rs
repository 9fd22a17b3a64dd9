//! A VPN that has policies in place of routes. The kernel cannot be asked about one packet here, so
//! these are the only rules of its that the daemon applies itself.

use std::net::IpAddr;

use usnet_tapdev::{IpsecAction, IpsecPolicy, RouteKey, ipsec_blocks_by_default, ipsec_policies};

use super::boundaries::Boundaries;

#[derive(Default)]
pub(super) struct Ipsec {
    /// The first that matches wins. Of two that Linux might apply, that is the stricter.
    policies: Vec<IpsecPolicy>,
    blocks_by_default: bool,
    pub(super) boundaries: Boundaries,
    /// The policies could not be read, so any packet may have one.
    pub(super) is_unknown: bool,
}

impl Ipsec {
    pub(super) fn read() -> Self {
        let mut ipsec = Self::default();
        match (ipsec_policies(), ipsec_blocks_by_default()) {
            (Ok(policies), Ok(blocks)) => {
                ipsec.policies = policies;
                ipsec.blocks_by_default = blocks;
            }
            (Err(error), _) | (_, Err(error)) => {
                log::warn!("{error}; services send nothing meanwhile");
                ipsec.is_unknown = true;
            }
        }
        ipsec.policies.sort_by_key(|it| (it.priority, it.action));
        for policy in &ipsec.policies {
            ipsec.boundaries.add(policy.selector);
        }
        ipsec
    }

    pub(super) fn action(&self, key: &RouteKey, source: IpAddr, interface: u32) -> IpsecAction {
        let mut policies = self.policies.iter();
        match policies.find(|it| it.matches(key, source, interface)) {
            _ if self.is_unknown => IpsecAction::Block,
            None if self.blocks_by_default => IpsecAction::Block,
            policy => policy.map_or(IpsecAction::Bypass, |it| it.action),
        }
    }
}
