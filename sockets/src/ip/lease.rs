//! A stack's right to a port or group, which whatever still has packets to send keeps alive.

use std::net::IpAddr;
use std::sync::Arc;

use usnet_channel::control::Rule;

/// Something that the switch grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Claim {
    Port(Rule),
    /// On the link of this number.
    Group(u8, IpAddr),
}

/// Gives claims back to the switch.
pub(crate) trait LeaseIssuer: Send + Sync + std::panic::RefUnwindSafe {
    /// It is called under any lock.
    fn take_back(&self, claim: Claim);
}

/// A claim, which lasts until its last user drops this.
pub(crate) struct Lease {
    pub(crate) claim: Claim,
    pub(crate) issuer: Arc<dyn LeaseIssuer>,
}

impl Lease {
    pub(crate) fn port(&self) -> Option<u16> {
        match self.claim {
            Claim::Port(rule) => rule.port,
            Claim::Group(..) => None,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.issuer.take_back(self.claim);
    }
}
