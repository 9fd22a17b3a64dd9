//! The ports on which the kernel can be reached.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use crate::address::Address;
use crate::table::Claim;
use crate::{ClaimError, Registry, Role, Rule, StackId};

/// A listener of the kernel's, on one port or on a range of them. A range costs what one port does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Exposure {
    rule: Rule,
    last_port: Option<u16>,
}

impl Exposure {
    /// `rule`, for each port from its own up to `last_port`, if that is higher.
    pub fn new(rule: Rule, last_port: Option<u16>) -> Self {
        let last_port = last_port.filter(|&last| rule.port.is_some_and(|first| first < last));
        Self { rule, last_port }
    }

    fn of(claim: &Claim) -> Self {
        Self::new(claim.rule, claim.last_port)
    }
}

impl Registry {
    /// Replaces the ports on which the kernel can be reached, or fails and changes nothing.
    ///
    /// Connections to a port that is no longer exposed go on as flows.
    pub fn expose(&mut self, exposures: &[Exposure]) -> Result<(), ClaimError> {
        let mut wanted = Vec::new();
        for &Exposure { rule, last_port } in exposures {
            if rule.role != Role::Listener || rule.shard.is_some() {
                return Err(ClaimError::Invalid(
                    "the kernel's rules must be plain listeners",
                ));
            }
            let claim = Claim {
                last_port,
                ..self.describe(StackId::KERNEL, rule)?
            };
            self.check(&claim)?;
            wanted.push(claim);
        }
        let held = self.table.shared_ports.iter().copied();
        let held = Vec::from_iter(held.filter(|claim| claim.stack == StackId::KERNEL));
        let mut present: HashSet<_> = held.iter().map(Exposure::of).collect();
        for claim in wanted {
            if present.insert(Exposure::of(&claim)) {
                self.insert(None, claim);
            }
        }
        let kept: HashSet<_> = exposures.iter().collect();
        for claim in held {
            if !kept.contains(&Exposure::of(&claim)) {
                self.withdraw(None, claim);
            }
        }
        Ok(())
    }

    /// Tells which of the shared addresses are on networks that no link leads to, such as a VPN's.
    /// A program that listens there does not mean the wire, so only a rule that names such an
    /// address exposes it.
    pub fn set_other_networks(&mut self, addresses: &[IpAddr]) {
        let addresses = addresses.iter().copied().map(Address::from);
        self.edit().of_other_networks = Arc::new(addresses.collect());
    }

    /// [`Self::expose`] for single ports.
    pub fn set_kernel_rules(&mut self, rules: &[Rule]) -> Result<(), ClaimError> {
        let exposures = rules.iter().map(|&rule| Exposure::new(rule, None));
        self.expose(&Vec::from_iter(exposures))
    }
}
